//! The public clock, and the sources that it can read.

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::counter::{Counter, Hardware, os_monotonic, os_wall};
use super::host::counter_is_trusted;
use crate::time::Nanos;

/// `None` on a host whose counter cannot be trusted.
static COUNTER: LazyLock<Option<Counter<Hardware>>> =
    LazyLock::new(|| counter_is_trusted().then(Counter::calibrate));

/// A source of time for a limiter. Readings stop at 292 years after the clock's zero.
///
/// ```
/// use tickgate::{Clock, Limiter};
///
/// // Windows that a change to the system's time does not move.
/// let limiter = Limiter::with_clock("aligned_window 100/s".parse()?, Clock::monotonic());
/// assert!(limiter.try_acquire(1).is_ok());
/// # Ok::<(), tickgate::Error>(())
/// ```
#[derive(Clone)]
pub struct Clock {
    source: Source,
    zero: Zero,
}

/// What a clock counts from.
#[derive(Clone, Copy)]
enum Zero {
    UnixEpoch,
    Midnight,
    Unknown,
}

#[derive(Clone)]
enum Source {
    /// With what is added to each reading.
    Monotonic(&'static Counter<Hardware>, Nanos),
    Wall(&'static Counter<Hardware>),
    Function(Arc<dyn Fn() -> Duration + Send + Sync>),
}

impl Clock {
    /// The process's one monotonic clock, whose zero is the UTC midnight before it was first asked
    /// for. It never goes back.
    ///
    /// It reads the CPU's counter wherever that can be trusted, and stays within a few microseconds
    /// of the operating system's clock. Elsewhere it asks the operating system. The first call
    /// calibrates the counter, which takes about a millisecond and at most 200, so build limiters
    /// at start-up.
    pub fn monotonic() -> Self {
        Self::real(
            |counter| Source::Monotonic(counter, Nanos::ZERO),
            os_monotonic,
            Zero::Midnight,
        )
    }

    /// The monotonic clock, counted from the Unix epoch. It suits any algorithm: it never steps,
    /// and its days are the calendar's.
    pub(crate) fn monotonic_from_epoch() -> Self {
        let zero = Self::monotonic().unix_zero().unwrap_or_default();
        Self::real(
            |counter| Source::Monotonic(counter, zero),
            move || os_monotonic() + zero,
            Zero::Midnight,
        )
    }

    /// The wall clock, whose zero is the Unix epoch. Aligned windows on it are UTC minutes, hours
    /// and days.
    ///
    /// It costs what [`monotonic`](Self::monotonic) does, and follows a change to the system's
    /// time within 10 ms.
    pub fn wall() -> Self {
        Self::real(Source::Wall, os_wall, Zero::UnixEpoch)
    }

    fn real(
        on_counter: impl FnOnce(&'static Counter<Hardware>) -> Source,
        ask_os: impl Fn() -> Nanos + Send + Sync + 'static,
        zero: Zero,
    ) -> Self {
        Self {
            source: COUNTER.as_ref().map_or_else(
                || Source::Function(Arc::new(move || ask_os().into())),
                on_counter,
            ),
            zero,
        }
    }

    /// tokio's clock, from now. It follows `tokio::time::pause`, so tests need not sleep.
    #[cfg(feature = "tokio")]
    pub fn tokio() -> Self {
        let zero = tokio::time::Instant::now();
        Self::from_fn(move || zero.elapsed())
    }

    /// A clock of your own: `read` returns the time since any fixed zero.
    ///
    /// ```
    /// use std::time::Instant;
    ///
    /// let zero = Instant::now();
    /// let clock = tickgate::Clock::from_fn(move || zero.elapsed());
    /// assert!(clock.now() <= zero.elapsed());
    /// ```
    pub fn from_fn(read: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self {
            source: Source::Function(Arc::new(read)),
            zero: Zero::Unknown,
        }
    }

    /// The time since this clock's zero.
    #[inline]
    pub fn now(&self) -> Duration {
        self.read().into()
    }

    /// The Unix time at which this clock read zero, unless it is the program's own.
    pub(crate) fn unix_zero(&self) -> Option<Nanos> {
        match self.zero {
            Zero::UnixEpoch => Some(Nanos::ZERO),
            Zero::Unknown => None,
            Zero::Midnight => {
                // A stall between the two readings lowers the difference, so the highest is best.
                let zero = (0..3).map(|_| os_wall().since(self.read())).max()?;
                // An error of measurement must not move a window's edge off its grid.
                let past_midnight = Nanos((zero + Nanos::MILLISECOND).0 % Nanos::DAY.0);
                Some(if past_midnight <= Nanos::MILLISECOND.times(2) {
                    (zero + Nanos::MILLISECOND).since(past_midnight)
                } else {
                    zero
                })
            }
        }
    }

    /// Whether both are the process's monotonic clock, on the CPU's counter.
    #[inline]
    pub(crate) fn is_same_counter(&self, other: &Self) -> bool {
        matches!(
            (&self.source, &other.source),
            (Source::Monotonic(_, one), Source::Monotonic(_, other)) if one == other
        )
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> Nanos {
        match &self.source {
            Source::Monotonic(counter, zero) => Nanos(counter.monotonic().0 + zero.0),
            Source::Wall(counter) => counter.wall(),
            Source::Function(read) => read_custom(&**read),
        }
    }
}

/// Kept out of line, so that it does not weigh on calls that read the counter.
#[inline(never)]
fn read_custom(read: &dyn Fn() -> Duration) -> Nanos {
    read().into()
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").field("now", &self.now()).finish()
    }
}
