//! What the test files share. Each uses its own part.
#![allow(dead_code)]

pub mod account;
pub mod cases;
pub mod limits;
pub mod model;
pub mod policies;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tickgate::{Clock, Limiter, ManualClock, Policy};

pub const NANO: Duration = Duration::from_nanos(1);
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const DAY: Duration = Duration::from_secs(86_400);

pub fn policy(text: &str) -> Policy {
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

pub fn limiter(text: &str) -> (Limiter, ManualClock) {
    let time = ManualClock::new();
    (Limiter::with_clock(policy(text), time.clock()), time)
}

/// Runs `work` on that many threads at once, and returns what each returned.
pub fn on_threads<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let start = std::sync::Barrier::new(threads);
    let run = |index| {
        start.wait();
        work(index)
    };
    std::thread::scope(|scope| {
        let handles: Vec<_> = (0..threads)
            .map(|index| scope.spawn(move || run(index)))
            .collect();
        handles
            .into_iter()
            .map(|handle| handle.join().unwrap())
            .collect()
    })
}

/// A clock that counts `countdown` down at each reading, and panics at the one that makes it zero.
pub fn failing_clock(countdown: Arc<AtomicU64>, clock: Clock) -> Clock {
    Clock::from_fn(move || {
        let left = countdown.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        if left == Ok(1) {
            // This skips the panic hook, and so prints nothing.
            std::panic::resume_unwind(Box::new("the clock failed on purpose"));
        }
        clock.now()
    })
}
