//! Runs a few threads' calls in every order that loom finds, and judges each run by the model.
#![allow(dead_code)]

#[path = "../../../tests/support/model.rs"]
pub mod model;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use itertools::Itertools;
use loom::sync::atomic::AtomicU64;
use model::{Model, Shape};
use tickgate_loom::{Clock, Denied, Grant, Limiter, Policy};

/// The delay, or else the wait.
pub type Answer = Result<Duration, Option<Duration>>;

pub fn answer(decision: Result<Grant, Denied>) -> Answer {
    decision
        .map(|grant| grant.delay())
        .map_err(|denied| denied.retry_after())
}

/// The `reserve` of a new [`Limiter`].
pub fn shipped(policy: Policy, time: Time) -> impl Fn(u64, Duration) -> Answer {
    let limiter = Limiter::with_clock(policy, time.clock());
    move |cost, max_wait| answer(limiter.reserve(cost, max_wait))
}

pub fn every_algorithm(amount: u64) -> [Model; 7] {
    [
        Shape::Token { burst: amount },
        Shape::Leaky { capacity: amount },
        Shape::Fixed,
        Shape::Aligned,
        Shape::Sliding,
        Shape::Sliced { slices: 2 },
        Shape::Log,
    ]
    .map(|shape| Model::new(shape, amount, Duration::from_secs(1)))
}

fn has_history(model: &Model) -> bool {
    matches!(model.shape, Shape::Sliced { .. } | Shape::Log)
}

/// A call with a ring or a cache has too many steps to try every order of them in a test run.
pub fn preemptions(model: &Model) -> Option<usize> {
    let has_cache = matches!(model.shape, Shape::Calendar { .. });
    has_history(model).then_some(2).or(has_cache.then_some(3))
}

loom::thread_local!(static READING: Cell<u64> = Cell::new(0));

/// Milliseconds in a loom atomic, so that time can move between any two steps of a thread.
#[derive(Clone, Default)]
pub struct Time(Arc<AtomicU64>);

impl Time {
    pub fn advance(&self, millis: u64) {
        self.0.fetch_add(millis, SeqCst);
    }

    /// An update, because loom lets a plain load see an old value and a real clock does not.
    pub fn read(&self) -> Duration {
        let millis = self.0.fetch_add(0, SeqCst);
        READING.with(|reading| reading.set(millis));
        Duration::from_millis(millis)
    }

    pub fn clock(&self) -> Clock {
        let time = self.clone();
        Clock::from_fn(move || time.read())
    }

    /// What the clock last told this thread.
    pub fn last_reading() -> Duration {
        Duration::from_millis(READING.with(Cell::get))
    }
}

/// Runs `check` in every interleaving, once for each order in which `threads` can be started:
/// loom can miss orders of a load and a CAS that another spawn order reaches. Returns all that
/// `check` returned. `preemptions` bounds how often a run interrupts a thread that could go on.
pub fn explore<T: Ord + Send + 'static>(
    threads: usize,
    preemptions: Option<usize>,
    check: impl Fn(Spawner) -> T + Send + Sync + 'static,
) -> BTreeSet<T> {
    let (check, seen) = (Arc::new(check), Arc::new(Mutex::new(BTreeSet::new())));
    for order in (0..threads).permutations(threads) {
        let (check, seen) = (check.clone(), seen.clone());
        let mut builder = loom::model::Builder::new();
        builder.max_branches = 10_000;
        builder.preemption_bound = preemptions;
        builder.check(move || {
            let outcome = check(Spawner(order.clone()));
            seen.lock().unwrap().insert(outcome);
        });
    }
    std::mem::take(&mut seen.lock().unwrap())
}

pub struct Spawner(Vec<usize>);

impl Spawner {
    /// Runs `work` for each thread's index, and returns the results by index.
    pub fn run<T: 'static>(self, work: impl Fn(usize) -> T + 'static) -> Vec<T> {
        let work = std::rc::Rc::new(work);
        let spawn = |index| {
            let work = work.clone();
            (index, loom::thread::spawn(move || work(index)))
        };
        let handles = self
            .0
            .into_iter()
            .map(spawn)
            .sorted_by_key(|(index, _)| *index);
        handles.map(|(_, handle)| handle.join().unwrap()).collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Take(u64),
    Reserve(u64),
    Advance(u64),
}

impl Op {
    /// The cost and the longest wait, if it is a call.
    fn request(self) -> Option<(u64, Duration)> {
        match self {
            Op::Take(cost) => Some((cost, Duration::ZERO)),
            Op::Reserve(cost) => Some((cost, Duration::from_secs(60))),
            Op::Advance(_) => None,
        }
    }
}

/// What the main thread does alone, and then what each thread does at once.
#[derive(Clone, Copy)]
pub struct Race {
    pub first: &'static [Op],
    pub threads: &'static [&'static [Op]],
}

#[derive(Clone, Copy, Debug)]
struct Call {
    request: (u64, Duration),
    reading: Duration,
    answer: Answer,
}

impl Race {
    /// Asserts that each run's answers are the model's for some order of its calls, going by
    /// their own clock readings, none older than that of a booking before it. Only an admission
    /// by a one-word algorithm may have an older one, and then it must be right by both. Asserts
    /// too that every outcome of calls made one at a time was seen.
    /// `build` returns the `reserve` to check.
    pub fn check<R>(self, model: Model, build: fn(Policy, Time) -> R)
    where
        R: Fn(u64, Duration) -> Answer + 'static,
    {
        let text = model.text();
        let legal = self.one_at_a_time(&model);
        let policy: Policy = text.parse().unwrap();
        let seen = explore(self.threads.len(), preemptions(&model), move |spawner| {
            let time = Time::default();
            let reserve = build(policy, time.clone());
            let perform = std::rc::Rc::new(move |ops: &[Op]| {
                let mut calls = Vec::new();
                for &op in ops {
                    if let Some(request) = op.request() {
                        let answer = reserve(request.0, request.1);
                        calls.push(Call {
                            request,
                            reading: Time::last_reading(),
                            answer,
                        });
                    } else if let Op::Advance(millis) = op {
                        time.advance(millis);
                    }
                }
                calls
            });
            let (first, racer) = (perform(self.first), perform.clone());
            let raced = spawner.run(move |index| racer(self.threads[index]));
            // These would show a state that the race left wrong.
            let last = perform(&[Op::Reserve(1), Op::Reserve(policy.max_cost())]);
            let explains = |order: Vec<(usize, Call)>| {
                let (mut model, mut by_readings) = (model.clone(), model.clone());
                let mut calls = first
                    .iter()
                    .chain(order.iter().map(|(_, call)| call))
                    .chain(&last);
                let mut latest = Duration::ZERO;
                calls.all(|call| {
                    let (now, (cost, max_wait)) = (call.reading.max(latest), call.request);
                    let may_be_old = call.answer == Ok(Duration::ZERO) && !has_history(&model);
                    if let Ok(delay) = call.answer {
                        latest = now;
                        by_readings.record(call.reading + delay, cost);
                    }
                    (call.reading == now || may_be_old)
                        && model.reserve(now, cost, max_wait) == call.answer
                }) && by_readings.is_never_over()
            };
            assert!(
                interleavings(&raced).any(explains),
                "no order explains {policy}: {first:?}, {raced:?}, {last:?}"
            );
            raced
                .iter()
                .map(|calls| calls.iter().map(|call| call.answer).collect_vec())
                .collect_vec()
        });
        let missed = legal.difference(&seen).collect_vec();
        assert!(missed.is_empty(), "{text} never gave {missed:?}");
    }

    fn one_at_a_time(self, model: &Model) -> BTreeSet<Vec<Vec<Answer>>> {
        let threads = self.threads.iter().map(|ops| ops.to_vec()).collect_vec();
        let outcome = |order: Vec<(usize, Op)>| {
            let (mut model, mut now) = (model.clone(), Duration::ZERO);
            let mut answers = vec![Vec::new(); threads.len() + 1];
            for (thread, op) in self
                .first
                .iter()
                .map(|&op| (threads.len(), op))
                .chain(order)
            {
                if let Some((cost, max_wait)) = op.request() {
                    answers[thread].push(model.reserve(now, cost, max_wait));
                } else if let Op::Advance(millis) = op {
                    now += Duration::from_millis(millis);
                }
            }
            answers.pop();
            answers
        };
        interleavings(&threads).map(outcome).collect()
    }
}

/// Every merge of the threads' items that keeps each thread's own order.
pub fn interleavings<T: Copy>(threads: &[Vec<T>]) -> impl Iterator<Item = Vec<(usize, T)>> {
    let owners = threads
        .iter()
        .enumerate()
        .flat_map(|(thread, items)| vec![thread; items.len()]);
    let count = owners.clone().count();
    owners.permutations(count).unique().map(move |order| {
        let mut items = threads.iter().map(|items| items.iter()).collect_vec();
        order
            .into_iter()
            .map(|thread| (thread, *items[thread].next().unwrap()))
            .collect()
    })
}
