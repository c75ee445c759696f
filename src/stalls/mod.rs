//! Seeded runs in which any call may stall at any atomic access while many others come and go.
//! loom tries every order of a few calls. This reaches the faults that take a dozen.
//!
//! A stall runs the other calls on the same thread, so a decision that waited for a stalled call
//! would never return. The table has four slots and one floor.

pub(crate) mod atomic;
mod ledger;
#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "../../tests/support/model.rs"]
mod model;

use std::cell::{Cell, RefCell};
use std::fmt::{self, Write};
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::time::Duration;

use fastrand::{bool, u8, u64, usize};
use ledger::Ledger;
use model::{Model, Shape};

use crate::clock::Clock;
use crate::decision::Grant;
use crate::keyed::KeyedLimiter;
use crate::operations::Handle;
use crate::policy::Policy;
use crate::sync::try_lock;

/// How many calls can be under way at once. It is less than the number of slots.
const DEPTH: usize = 3;
const MOST_CALLS: usize = 150;

thread_local! {
    static RUN: RefCell<Option<Rc<Run>>> = const { RefCell::new(None) };
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Tick,
    Decision,
    Refund,
    Pause,
    Change,
    Reset,
}

/// A call that is under way.
struct Call {
    kind: Kind,
    last_reading: Duration,
}

struct Run {
    limiter: KeyedLimiter<usize, BuildHasherDefault<DefaultHasher>>,
    model: Model,
    /// The model's policy and a stricter one. No mix of the two may admit more than the first.
    policies: [Policy; 2],
    /// The kinds of call that this run makes, some of them several times over.
    kinds: Vec<Kind>,
    has_reservations: bool,
    has_own_policies: bool,
    ledgers: RefCell<Vec<Ledger>>,
    /// For each key, the end of the pauses that have been set in full.
    paused_until: RefCell<Vec<Duration>>,
    /// With their keys and their numbers in the ledgers.
    grants: RefCell<Vec<(usize, usize, Grant)>>,
    under_way: RefCell<Vec<Call>>,
    calls: Cell<usize>,
    /// What has happened, to show if the run fails.
    trace: RefCell<String>,
}

fn stall() {
    let Some(run) = RUN.with_borrow(Clone::clone) else {
        return;
    };
    if u8(..70) == 0 && run.under_way.borrow().len() < DEPTH && run.calls.get() < MOST_CALLS {
        (0..usize(1..9)).for_each(|_| run.call());
    }
}

fn read_clock() -> Duration {
    stall();
    if let Some(run) = RUN.with_borrow(Clone::clone) {
        run.under_way.borrow_mut().last_mut().unwrap().last_reading = NOW.get();
    }
    NOW.get()
}

fn pick<T: Copy>(items: &[T]) -> T {
    items[usize(..items.len())]
}

fn some_time() -> Duration {
    Duration::from_millis(pick(&[1, 1, 100, 500, u64(..1500)]))
}

impl Run {
    fn new() -> Self {
        let amount: u64 = pick(&[1, 1, 2, 3, 7, 12]);
        let algorithm = usize(..8);
        let (has_reservations, refunds) = (bool(), pick(&[0, 7, 14]));
        // When a bucket's rate changes, reservations keep their times and some debt is kept as a
        // time. The bound on a span holds for neither, so those runs keep to one rate.
        let is_bucket = algorithm < 2;
        let lower = if is_bucket && (has_reservations || refunds > 0) {
            amount
        } else {
            amount.div_ceil(2)
        };
        let [model, stricter] = [amount, lower].map(|amount| {
            let shapes = [
                Shape::Token { burst: amount },
                Shape::Leaky { capacity: amount },
                Shape::Fixed,
                Shape::Aligned,
                Shape::Sliding,
                Shape::Sliced { slices: 4 },
                Shape::Log,
                Shape::Log,
            ];
            Model::new(shapes[algorithm], amount, Duration::from_secs(1))
        });
        let policies = [&model, &stricter].map(|model| model.text().parse().unwrap());
        let limiter = KeyedLimiter::with_clock(policies[0], 1, Clock::from_fn(read_clock));
        let keys = pick(&[1, 6, 8]);
        let weights = [
            (Kind::Tick, 8),
            (Kind::Decision, 20),
            (Kind::Refund, refunds),
            (Kind::Pause, pick(&[0, 0, 2])),
            (Kind::Change, pick(&[0, 3])),
            (Kind::Reset, pick(&[0, 1])),
        ];
        Self {
            limiter: limiter.unwrap().with_hasher(Default::default()),
            policies,
            kinds: weights.map(|(kind, weight)| vec![kind; weight]).concat(),
            has_reservations,
            has_own_policies: u8(..3) == 0,
            ledgers: vec![Ledger::new(model.clone()); keys].into(),
            model,
            paused_until: vec![Duration::ZERO; keys].into(),
            grants: RefCell::default(),
            under_way: RefCell::default(),
            calls: Cell::new(0),
            trace: RefCell::default(),
        }
    }

    fn note(&self, event: fmt::Arguments<'_>) {
        let (indent, now) = (4 * self.under_way.borrow().len(), NOW.get());
        _ = writeln!(self.trace.borrow_mut(), "{:indent$}{now:?} {event}", "");
    }

    /// Whether a call of this kind could need a lock that a stalled call has.
    fn would_wait(&self, kind: Kind) -> bool {
        let under_way = self.under_way.borrow();
        let is_stalled = |kind| under_way.iter().any(|call| call.kind == kind);
        match kind {
            Kind::Tick | Kind::Decision => false,
            // A bucket's refund takes no lock, unless there are reservations, pauses or resets.
            Kind::Refund
                if self.model.is_bucket()
                    && !self.has_reservations
                    && !self.kinds.contains(&Kind::Pause)
                    && !self.kinds.contains(&Kind::Reset) =>
            {
                false
            }
            _ if try_lock(&self.limiter.table.shared.queues).is_none() => true,
            Kind::Pause => is_stalled(Kind::Reset),
            Kind::Refund => is_stalled(Kind::Refund) || is_stalled(Kind::Reset),
            Kind::Change => is_stalled(Kind::Change),
            // A ledger could not tell which side of a reset a stalled call was on.
            Kind::Reset => !under_way.is_empty(),
        }
    }

    fn call(&self) {
        self.calls.set(self.calls.get() + 1);
        let (kind, key) = (pick(&self.kinds), usize(..self.ledgers.borrow().len()));
        if self.would_wait(kind) {
            return;
        }
        self.under_way.borrow_mut().push(Call {
            kind,
            last_reading: NOW.get(),
        });
        match kind {
            Kind::Tick => NOW.set(NOW.get() + some_time()),
            Kind::Decision => self.reserve(key),
            Kind::Refund => self.refund(),
            Kind::Pause => self.pause(key),
            Kind::Change => {
                let [usual, stricter] = self.policies;
                let policy = pick(&[usual, usual, stricter, Policy::blocked()]);
                self.limiter.set_policy(policy).unwrap();
                self.note(format_args!("changed to {policy}"));
            }
            Kind::Reset => {
                self.paused_until.borrow_mut()[key] = Duration::ZERO;
                self.limiter.reset(&key);
                self.note(format_args!("reset {key}"));
                self.grants.borrow_mut().retain(|(of, ..)| *of != key);
                self.ledgers.borrow_mut()[key] = Ledger::new(self.model.clone());
            }
        }
        self.under_way.borrow_mut().pop();
    }

    fn key(&self, key: usize) -> Handle<'_> {
        let handle = self.limiter.key(&key);
        if self.has_own_policies && bool() {
            let policy = pick(&self.policies);
            self.note(format_args!("{key} names {policy}"));
            handle.with_policy(policy)
        } else {
            handle
        }
    }

    fn reserve(&self, key: usize) {
        let cost = pick(&[1, u64(1..=self.model.amount)]);
        let max_wait = if self.has_reservations && bool() {
            Duration::MAX
        } else {
            Duration::ZERO
        };
        let paused_until = self.paused_until.borrow()[key];
        if let Ok(grant) = self.key(key).reserve(cost, max_wait) {
            let start = self.under_way.borrow().last().unwrap().last_reading + grant.delay();
            let number = self.ledgers.borrow_mut()[key].record(start, cost);
            self.note(format_args!("{key}.{number} took {cost} at {start:?}"));
            // A call may read the clock in a pause, and stall until the pause is over and forgotten.
            let goes_ahead = start.max(NOW.get());
            assert!(goes_ahead >= paused_until, "a call passed during a pause");
            self.grants.borrow_mut().push((key, number, grant));
        }
    }

    fn refund(&self) {
        let Some(newest) = self.grants.borrow().len().checked_sub(1) else {
            return;
        };
        let (key, number, grant) = self
            .grants
            .borrow_mut()
            .remove(newest.saturating_sub(usize(..3)));
        self.key(key).refund(grant);
        self.note(format_args!("refunded {key}.{number}"));
        self.ledgers.borrow_mut()[key].refund(number, NOW.get());
    }

    fn pause(&self, key: usize) {
        let (start, duration) = (NOW.get(), some_time());
        self.key(key).pause_for(duration);
        self.note(format_args!("paused {key} for {duration:?}"));
        let paused_until = &mut self.paused_until.borrow_mut()[key];
        *paused_until = (start + duration).max(*paused_until);
    }
}

fn check(seed: u64) {
    fastrand::seed(seed);
    NOW.set(Duration::from_secs(1000));
    let run = Rc::new(Run::new());
    let policy = run.policies[0];
    RUN.set(Some(run.clone()));
    for _ in 0..40 {
        run.call();
        for (key, ledger) in run.ledgers.borrow().iter().enumerate() {
            assert!(ledger.is_never_over(), "{policy} gave {key} too much");
        }
    }
    RUN.set(None);
    run.limiter.set_policy(policy).unwrap();
    NOW.set(NOW.get() + Duration::from_secs(1000));
    for key in 0..run.ledgers.borrow().len() {
        let available = run.limiter.available(&key);
        assert_eq!(available, run.model.amount, "{policy} stayed shut");
    }
    // Four new keys fit without an eviction only if no slot was lost.
    let evictions = run.limiter.overflowed_calls();
    (100..104).for_each(|key| _ = run.limiter.try_acquire(&key, 1).unwrap());
    assert_eq!(run.limiter.overflowed_calls(), evictions, "{policy}");
}

#[test]
fn no_stall_gains_a_permit_or_shuts_a_key_for_good() {
    atomic::BEFORE_ACCESS.set(stall);
    let seeds = std::env::var("STALL_SEEDS").map_or(20_000, |seeds| seeds.parse().unwrap());
    let fails = |&seed: &u64| {
        let has_failed = std::panic::catch_unwind(|| check(seed)).is_err();
        RUN.take()
            .inspect(|run| println!("seed {seed}:\n{}", run.trace.borrow()));
        has_failed
    };
    let failed: Vec<_> = (0..seeds).filter(fails).take(20).collect();
    assert!(failed.is_empty(), "seeds {failed:?}");
}
