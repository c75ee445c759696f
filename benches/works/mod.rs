//! What is timed. A work is the same job done by several contenders; the first is the yardstick.

mod budgets;
mod concurrency;
mod exact;
mod hot_path;
#[cfg(feature = "tower")]
mod http;
mod keyed;
mod matrix;
pub mod peers;
mod sharded;

use std::cell::Cell;
use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tickgate::{Clock, Limiter};

/// The contender that does a work without any limiter. What the others add to it is reported too.
pub const WORK_ALONE: &str = "the work alone";

pub struct Work {
    pub name: String,
    pub contenders: Vec<Contender>,
}

pub struct Contender {
    pub name: String,
    /// Makes that many calls on each thread, and returns the time until the last one is done.
    pub time: Box<dyn Fn(u64) -> Duration>,
}

impl Contender {
    /// For calls on one thread that need their subject to themselves. `build` is run when first
    /// timed, and each call that it returns must give true.
    #[cfg(feature = "tokio")]
    fn alone<F: FnMut(u64) -> bool + 'static>(
        name: &str,
        build: impl FnOnce() -> F + 'static,
    ) -> Self {
        let call = std::cell::LazyCell::new(|| std::cell::RefCell::new(build()));
        let time = move |calls| {
            let (mut call, start) = (call.borrow_mut(), Instant::now());
            assert!((0..calls).all(&mut *call));
            start.elapsed()
        };
        Self {
            name: name.to_owned(),
            time: Box::new(time),
        }
    }
}

pub fn all() -> Vec<Work> {
    [
        exact::works(),
        hot_path::works(),
        sharded::works(),
        keyed::works(),
        budgets::works(),
        concurrency::works(),
        matrix::works(),
        #[cfg(feature = "tower")]
        http::works(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// What the names of the works to run must contain.
#[allow(dead_code, reason = "criterion reads its own arguments")]
pub fn filter() -> String {
    let mut args = std::env::args().skip(1);
    args.find(|arg| arg != "--bench").unwrap_or_default()
}

fn algorithm(policy: &str) -> &str {
    policy.split(' ').next().unwrap()
}

pub fn limiter(text: &str) -> Limiter {
    Limiter::with_clock(text.parse().unwrap(), Clock::monotonic())
}

/// The output of a future that needs no wait.
#[cfg(feature = "tokio")]
#[inline(always)]
fn at_once<F: Future>(future: F) -> F::Output {
    use std::task::{Context, Poll, Waker};

    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("it had to wait"),
    }
}

/// 1, 2, 4 and so on, up to the number of cores.
pub fn thread_counts() -> impl Iterator<Item = usize> {
    let cores = std::thread::available_parallelism().unwrap().get();
    std::iter::successors(Some(1), move |&count| {
        (count < cores).then_some(cores.min(count * 2))
    })
}

/// Prepares a job on each thread, starts them together, and times them until the last is done.
pub fn on_threads<T: Send, J: FnOnce() -> T>(
    threads: usize,
    prepare: impl Fn(usize) -> J + Sync,
) -> (Duration, Vec<T>) {
    // Left alone, the OS often runs short-lived threads on one core, where they never contend.
    let cores = core_affinity::get_core_ids().unwrap();
    let ready = AtomicUsize::new(0);
    let run = |index: usize| {
        core_affinity::set_for_current(cores[index]);
        let job = prepare(index);
        ready.fetch_add(1, Ordering::SeqCst);
        while ready.load(Ordering::SeqCst) < threads {
            std::hint::spin_loop();
        }
        let start = Instant::now();
        let result = job();
        (start, Instant::now(), result)
    };
    let runs: Vec<_> = std::thread::scope(|scope| {
        let handles: Vec<_> = (0..threads)
            .map(|index| scope.spawn(move || run(index)))
            .collect();
        handles
            .into_iter()
            .map(|handle| handle.join().unwrap())
            .collect()
    });
    let start = runs.iter().map(|run| run.0).min().unwrap();
    let end = runs.iter().map(|run| run.1).max().unwrap();
    (end - start, runs.into_iter().map(|run| run.2).collect())
}

/// How a work is run, and which answers it must get.
#[derive(Clone, Copy)]
pub struct Load {
    pub threads: usize,
    /// The least and the greatest share of a thread's calls that may pass.
    pub passing: (f64, f64),
}

impl Load {
    pub fn admit(threads: usize) -> Self {
        Self {
            threads,
            passing: (1.0, 1.0),
        }
    }

    pub fn refuse(threads: usize) -> Self {
        Self {
            threads,
            passing: (0.0, 0.0),
        }
    }

    pub fn work(self, name: &str, contenders: impl IntoIterator<Item = Contender>) -> Work {
        Work {
            name: format!("{name}, {} thread(s)", self.threads),
            contenders: contenders.into_iter().collect(),
        }
    }

    /// `call` gets the subject, the thread's index and the call's number, and tells whether the
    /// call passed. The subject is built when first timed, so a filtered-out work costs nothing.
    pub fn contender<S: Send + Sync + 'static>(
        self,
        name: &str,
        build: impl FnOnce() -> S + Send + 'static,
        call: impl Fn(&S, usize, u64) -> bool + Sync + 'static,
    ) -> Contender {
        let (subject, label) = (LazyLock::new(build), name.to_owned());
        // The numbers go on from run to run, or a large table would be timed on its cached part.
        let calls_made = Cell::new(0);
        let time = move |calls| {
            let (subject, call) = (&*subject, &call);
            let first = calls_made.replace(calls_made.get() + calls);
            let (time, passed) = on_threads(self.threads, |thread| {
                move || {
                    (first..first + calls)
                        .filter(|&number| call(black_box(subject), thread, number))
                        .count()
                }
            });
            let share = passed.iter().sum::<usize>() as f64 / (calls as f64 * self.threads as f64);
            // A mix of answers has no steady share until the burst is long spent.
            let is_settling = self.passing.0 < self.passing.1 && time < Duration::from_millis(18);
            assert!(
                is_settling || (self.passing.0..=self.passing.1).contains(&share),
                "{label}: {share} of {calls} passed"
            );
            time
        };
        Contender {
            name: name.to_owned(),
            time: Box::new(time),
        }
    }
}
