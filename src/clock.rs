//! Where readings come from. The only file that names quanta.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use crate::time::{Nanos, Ratio};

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
    /// It keeps pace with real time, so the OS's coarse clock can stand in for it.
    is_real: bool,
}

#[derive(Clone)]
enum Source {
    Counter(Counter),
    Function(Arc<dyn Fn() -> Duration + Send + Sync>),
}

impl Clock {
    /// The process's one monotonic clock, whose zero is the first call of this function.
    ///
    /// It reads the CPU's time-stamp counter, except on a Linux whose kernel does not itself keep
    /// time by that counter, where it asks the OS. The first call calibrates the counter, which
    /// takes about a millisecond and at most 200, so build limiters at start-up.
    pub fn monotonic() -> Self {
        static PROCESS: LazyLock<Clock> = LazyLock::new(|| {
            if Counter::is_trusted() {
                Clock {
                    source: Source::Counter(Counter::calibrate()),
                    is_real: true,
                }
            } else {
                let zero = Instant::now();
                Clock {
                    is_real: true,
                    ..Clock::from_fn(move || zero.elapsed())
                }
            }
        });
        PROCESS.clone()
    }

    /// The wall clock, whose zero is the Unix epoch. Aligned windows on it are UTC minutes, hours
    /// and days.
    pub fn wall() -> Self {
        Self {
            is_real: true,
            ..Self::from_fn(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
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
            is_real: false,
        }
    }

    /// The time since this clock's zero.
    #[inline]
    pub fn now(&self) -> Duration {
        self.read().into()
    }

    pub(crate) fn coarse(&self) -> Option<Coarse> {
        Coarse::new().filter(|_| self.is_real)
    }

    #[inline]
    pub(crate) fn read(&self) -> Nanos {
        match &self.source {
            Source::Counter(counter) => counter.read(),
            Source::Function(read) => read().into(),
        }
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").field("now", &self.now()).finish()
    }
}

#[derive(Clone)]
struct Counter {
    clock: quanta::Clock,
    zero: u64,
    /// quanta's calibration, kept here because its own conversion is a call that cannot be inlined.
    nanos_per_count: Ratio,
}

impl Counter {
    /// quanta goes by CPUID alone. The kernel also tests that the cores' counters agree.
    fn is_trusted() -> bool {
        const CLOCKSOURCE: &str =
            "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        !cfg!(target_os = "linux")
            || std::fs::read_to_string(CLOCKSOURCE).is_ok_and(|name| name.trim() == "tsc")
    }

    fn calibrate() -> Self {
        const COUNTS: u64 = 1 << 32;
        let clock = quanta::Clock::new();
        Self {
            zero: clock.raw(),
            nanos_per_count: Ratio::new(clock.delta_as_nanos(0, COUNTS), COUNTS),
            clock,
        }
    }

    #[inline]
    fn read(&self) -> Nanos {
        let counts = self.clock.raw().saturating_sub(self.zero);
        Nanos(self.nanos_per_count.floor(counts))
    }
}

/// Linux's clock that moves once a scheduler tick, and costs a third of the counter to read.
#[derive(Clone, Copy)]
pub(crate) struct Coarse {
    pub tick: Nanos,
}

#[cfg(target_os = "linux")]
impl Coarse {
    const ID: rustix::time::ClockId = rustix::time::ClockId::MonotonicCoarse;

    fn new() -> Option<Self> {
        Some(Self {
            tick: Self::nanos(rustix::time::clock_getres(Self::ID)),
        })
    }

    #[inline]
    pub fn read() -> Nanos {
        Self::nanos(rustix::time::clock_gettime(Self::ID))
    }

    #[inline]
    fn nanos(time: rustix::time::Timespec) -> Nanos {
        Nanos(time.tv_sec as u64 * Nanos::SECOND.0 + time.tv_nsec as u64)
    }
}

#[cfg(not(target_os = "linux"))]
impl Coarse {
    fn new() -> Option<Self> {
        None
    }

    pub fn read() -> Nanos {
        unreachable!("there is no coarse clock")
    }
}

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
