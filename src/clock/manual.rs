//! The clock for tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::source::Clock;
use crate::time::Nanos;

/// A clock that moves only when told to, for tests and replays. Clones share one reading.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{Limiter, ManualClock};
///
/// let time = ManualClock::new();
/// let limiter = Limiter::with_clock("10/s".parse()?, time.clock());
/// limiter.try_acquire(10)?;
/// time.advance(Duration::from_millis(300));
/// assert_eq!(limiter.available(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// Starts at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// The clock to hand to a limiter.
    pub fn clock(&self) -> Clock {
        let time = self.clone();
        Clock::from_fn(move || time.now())
    }

    /// The current reading.
    pub fn now(&self) -> Duration {
        Nanos(self.0.load(Ordering::SeqCst)).into()
    }

    /// Moves the reading forward.
    pub fn advance(&self, by: Duration) {
        let later = |now| Some((Nanos(now) + by.into()).min(Nanos::MAX).0);
        _ = self
            .0
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, later);
    }

    /// Sets the reading, which may go backwards.
    pub fn set(&self, to: Duration) {
        self.0.store(Nanos::from(to).0, Ordering::SeqCst);
    }
}
