use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use super::counter::{Counter, Hardware};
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
/// // Windows counted from the start of the process, not from the Unix epoch.
/// let limiter = Limiter::with_clock("aligned_window 100/s".parse()?, Clock::monotonic());
/// assert!(limiter.try_acquire(1).is_ok());
/// # Ok::<(), tickgate::Error>(())
/// ```
#[derive(Clone)]
pub struct Clock {
    source: Source,
}

#[derive(Clone)]
enum Source {
    Monotonic(&'static Counter<Hardware>),
    Wall(&'static Counter<Hardware>),
    Function(Arc<dyn Fn() -> Duration + Send + Sync>),
}

impl Clock {
    /// The process's one monotonic clock, whose zero is about when it was first asked for. It never
    /// goes back.
    ///
    /// It reads the CPU's counter wherever that can be trusted, and stays within a few microseconds
    /// of the operating system's clock. Elsewhere it asks the operating system. The first call
    /// calibrates the counter, which takes about a millisecond and at most 200, so build limiters
    /// at start-up.
    pub fn monotonic() -> Self {
        static ZERO: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self::real(Source::Monotonic, || ZERO.elapsed())
    }

    /// The wall clock, whose zero is the Unix epoch. Aligned windows on it are UTC minutes, hours
    /// and days.
    ///
    /// It costs what [`monotonic`](Self::monotonic) does, and follows a change to the system's
    /// time within 10 ms.
    pub fn wall() -> Self {
        Self::real(Source::Wall, || {
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
        })
    }

    fn real(
        on_counter: fn(&'static Counter<Hardware>) -> Source,
        ask_os: fn() -> Duration,
    ) -> Self {
        Self {
            source: COUNTER
                .as_ref()
                .map_or_else(|| Source::Function(Arc::new(ask_os)), on_counter),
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
        }
    }

    /// The time since this clock's zero.
    #[inline]
    pub fn now(&self) -> Duration {
        self.read().into()
    }

    /// Whether both are the process's monotonic clock, on the CPU's counter.
    #[inline]
    pub(crate) fn is_same_counter(&self, other: &Self) -> bool {
        matches!(
            (&self.source, &other.source),
            (Source::Monotonic(_), Source::Monotonic(_))
        )
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> Nanos {
        match &self.source {
            Source::Monotonic(counter) => counter.monotonic(),
            Source::Wall(counter) => counter.wall(),
            Source::Function(read) => call(&**read),
        }
    }
}

#[inline(never)]
fn call(read: &dyn Fn() -> Duration) -> Nanos {
    read().into()
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").field("now", &self.now()).finish()
    }
}
