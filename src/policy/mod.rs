//! Policies, valid by construction.

#[cfg(feature = "calendar")]
mod calendar;
mod rate;
mod text;

use std::fmt;
use std::time::Duration;

#[cfg(feature = "calendar")]
pub(crate) use calendar::Calendar;
#[cfg(feature = "calendar")]
pub use calendar::CalendarPeriod;
pub use rate::Rate;

use crate::clock::Clock;
use crate::error::{Error, bail};
use crate::time::Nanos;

const MAX_PER_SECOND: u64 = 100_000_000_000;
const MAX_BUCKET: u64 = 1_000_000_000_000_000;
const MAX_REFILL: Nanos = Nanos::YEAR.times(10);
const MAX_SLICES: u64 = 1000;
/// The largest amounts that fit in the state word beside a time. The sliding window stores two
/// counts, so it holds less. An aligned window's time is only the window's number, so it holds more.
const MAX_ALIGNED: u64 = (1 << 42) - 1;
const MAX_ONE_COUNT: u64 = (1 << 32) - 1;
const MAX_TWO_COUNTS: u64 = (1 << 20) - 1;

/// An algorithm with its limits, made by a constructor or parsed from text.
///
/// ```
/// use tickgate::{Policy, Rate};
///
/// let policy = Policy::token_bucket(Rate::per_second(100), 20)?;
/// assert_eq!(policy, "100/s burst 20".parse()?);
/// assert_eq!(policy.to_string(), "token_bucket 100/s burst 20");
/// # Ok::<(), tickgate::Error>(())
/// ```
///
/// # Text form
///
/// A policy is written `[ALGORITHM] AMOUNT/PERIOD [OPTION NUMBER]`, or `unlimited`, or `blocked`.
///
/// - The algorithm is named like its constructor, and is `token_bucket` if left out. So `15/min`
///   can admit 29 calls in its first minute. For a hard cap, write `sliding_log 15/min`.
/// - `burst` defaults to the amount.
/// - `capacity` defaults to a long queue: 100,000 permits at `100/s`, 86,400 at `1/s` and 100 at
///   `1/h`. It is always at least a minute's worth.
/// - `slices` defaults to 10, or fewer if slices would be shorter than 1 ms.
/// - A calendar window's option is `zone NAME`, and defaults to UTC.
/// - A bucket's amount may be a fraction: `2.5/min` is `5/2min`, with a burst of 3.
///
/// # Errors
///
/// Every constructor refuses a zero, a period outside 1 ms to 366 days, and anything beyond the
/// range that it states.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Policy(pub(crate) Kind);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    TokenBucket {
        rate: Rate,
        burst: u64,
    },
    LeakyBucket {
        rate: Rate,
        capacity: u64,
    },
    FixedWindow(Rate),
    AlignedWindow(Rate),
    #[cfg(feature = "calendar")]
    CalendarWindow {
        amount: u64,
        calendar: Calendar,
    },
    SlidingWindow(Rate),
    SlicedWindow {
        rate: Rate,
        slices: u64,
    },
    SlidingLog(Rate),
    Unlimited,
    Blocked,
}

impl Policy {
    /// Holds up to `burst` permits, and gains them continuously at `rate`.
    ///
    /// Up to 10¹¹ permits a second, and a burst of up to 10¹⁵ that refills within 10 years.
    pub fn token_bucket(rate: Rate, burst: u64) -> Result<Self, Error> {
        check_bucket(rate, "a burst", burst)?;
        Ok(Self(Kind::TokenBucket { rate, burst }))
    }

    /// A queue of up to `capacity` permits that drains evenly at `rate`. `try_acquire` passes
    /// only when it is empty; `reserve` joins it.
    ///
    /// The range is the token bucket's.
    pub fn leaky_bucket(rate: Rate, capacity: u64) -> Result<Self, Error> {
        check_bucket(rate, "a capacity", capacity)?;
        Ok(Self(Kind::LeakyBucket { rate, capacity }))
    }

    /// The first admitted call opens a window of one period, with the amount in it.
    ///
    /// Up to 2³² − 1 permits a period.
    pub fn fixed_window(rate: Rate) -> Result<Self, Error> {
        Self(Kind::FixedWindow(rate)).check_window(rate)
    }

    /// A fixed window that starts at multiples of the period. On the default clock, those are UTC
    /// minutes, hours and days.
    ///
    /// Up to 2⁴² − 1 permits a period.
    pub fn aligned_window(rate: Rate) -> Result<Self, Error> {
        Self(Kind::AlignedWindow(rate)).check_window(rate)
    }

    /// A fixed window that starts at local midnight each day, week, month or year. `zone` is an
    /// IANA name in any letter case, such as `Europe/Berlin` or `UTC`.
    ///
    /// Up to 2⁴² − 1 permits a period. The limiter's clock must count from the Unix epoch, as the
    /// default one for this policy does. A zone's rules are read from the host once in a process.
    ///
    /// ```
    /// use tickgate::{CalendarPeriod, Policy};
    ///
    /// let policy = Policy::calendar_window(1000, CalendarPeriod::Month, "europe/berlin")?;
    /// assert_eq!(policy.to_string(), "calendar_window 1000/month zone Europe/Berlin");
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    #[cfg(feature = "calendar")]
    pub fn calendar_window(amount: u64, period: CalendarPeriod, zone: &str) -> Result<Self, Error> {
        let calendar = Calendar::new(period, zone)?;
        let rate = Rate::new(amount, calendar.longest().into());
        Self(Kind::CalendarWindow { amount, calendar }).check_window(rate)
    }

    /// Counts the current window in full, and lets the previous one fade out. A quarter of the way
    /// into a window, 75% of the previous one's permits still count.
    ///
    /// Up to 2²⁰ − 1 permits a period.
    pub fn sliding_window(rate: Rate) -> Result<Self, Error> {
        Self(Kind::SlidingWindow(rate)).check_window(rate)
    }

    /// Cuts the period into `slices`, and holds a permit until a period after its slice ends.
    ///
    /// Up to 2³² − 1 permits a period, in up to 1,000 slices of 1 ms or more.
    pub fn sliced_window(rate: Rate, slices: u64) -> Result<Self, Error> {
        let policy = Self(Kind::SlicedWindow { rate, slices }).check_window(rate)?;
        check_not_zero("a slice count", slices)?;
        let most = most_slices(rate);
        if slices > most {
            bail!(
                InvalidPolicy,
                "sliced_window takes up to {MAX_SLICES} slices of 1 ms or more, so at most {most} \
                 for {rate}; use fewer, or sliding_log"
            );
        }
        Ok(policy)
    }

    /// Holds each permit for one period, so that no span of that length has more than the amount.
    ///
    /// Up to 2²⁰ − 1 permits a period. Above 10,000, a permit may be held up to a thousandth of
    /// the period longer.
    pub fn sliding_log(rate: Rate) -> Result<Self, Error> {
        Self(Kind::SlidingLog(rate)).check_window(rate)
    }

    /// Passes everything.
    pub const fn unlimited() -> Self {
        Self(Kind::Unlimited)
    }

    /// Refuses every cost but zero.
    pub const fn blocked() -> Self {
        Self(Kind::Blocked)
    }

    /// The rate, unless the policy is `unlimited` or `blocked`. A calendar month counts as 31 days
    /// here, and a calendar year as 366.
    pub const fn rate(self) -> Option<Rate> {
        match self.0 {
            Kind::TokenBucket { rate, .. }
            | Kind::LeakyBucket { rate, .. }
            | Kind::FixedWindow(rate)
            | Kind::AlignedWindow(rate)
            | Kind::SlidingWindow(rate)
            | Kind::SlicedWindow { rate, .. }
            | Kind::SlidingLog(rate) => Some(rate),
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { amount, calendar } => Some(Rate::new(
                amount,
                Duration::from_nanos(calendar.longest().0),
            )),
            Kind::Unlimited | Kind::Blocked => None,
        }
    }

    /// The largest cost that can ever pass: the burst, the capacity or a window's amount.
    pub fn max_cost(self) -> u64 {
        match self.0 {
            Kind::TokenBucket { burst: size, .. } | Kind::LeakyBucket { capacity: size, .. } => {
                size
            }
            Kind::Unlimited => u64::MAX,
            _ => self.rate().map_or(0, Rate::amount),
        }
    }

    /// An upper bound on the permits that the policy admits in any span of this length.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::Policy;
    ///
    /// let second = Duration::from_secs(1);
    /// assert_eq!("100/s burst 20".parse::<Policy>()?.allowance(second), 120);
    /// assert_eq!("fixed_window 100/s".parse::<Policy>()?.allowance(second), 200);
    /// assert_eq!("sliding_log 100/s".parse::<Policy>()?.allowance(second), 100);
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    pub fn allowance(self, span: Duration) -> u64 {
        let Some(rate) = self.rate() else {
            return self.max_cost();
        };
        let (amount, period) = (u128::from(rate.amount()), rate.period().as_nanos());
        let span = u128::from(Nanos::from(span).0);
        let most = match self.0 {
            Kind::TokenBucket { .. } | Kind::LeakyBucket { .. } => {
                (amount * span).div_ceil(period) + u128::from(self.max_cost())
            }
            Kind::SlicedWindow { .. } | Kind::SlidingLog(_) => amount * span.div_ceil(period),
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { calendar, .. } => {
                amount * u128::from(calendar.most_windows_in(Nanos(span as u64)))
            }
            _ => amount * (span.div_ceil(period) + 1),
        };
        most.try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn default_clock(self) -> Clock {
        match self.0 {
            Kind::AlignedWindow(_) => Clock::wall(),
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { .. } => Clock::wall(),
            // The limiter may get any algorithm later.
            Kind::Unlimited | Kind::Blocked => Clock::monotonic_from_epoch(),
            _ => Clock::monotonic(),
        }
    }

    pub(crate) fn algorithm(self) -> &'static str {
        match self.0 {
            Kind::TokenBucket { .. } => "token_bucket",
            Kind::LeakyBucket { .. } => "leaky_bucket",
            Kind::FixedWindow(_) => "fixed_window",
            Kind::AlignedWindow(_) => "aligned_window",
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { .. } => "calendar_window",
            Kind::SlidingWindow(_) => "sliding_window",
            Kind::SlicedWindow { .. } => "sliced_window",
            Kind::SlidingLog(_) => "sliding_log",
            Kind::Unlimited => "unlimited",
            Kind::Blocked => "blocked",
        }
    }

    /// Whether a limit can change from this policy to `next`. Call it on the limit's latest
    /// policy other than `blocked` and `unlimited`.
    #[inline]
    pub(crate) fn may_change_to(self, next: Self) -> bool {
        self.rate().is_none()
            || next.rate().is_none()
            || std::mem::discriminant(&self.0) == std::mem::discriminant(&next.0)
    }

    pub(crate) fn check_change_to(self, next: Self) -> Result<(), Error> {
        if !self.may_change_to(next) {
            bail!(
                IncompatiblePolicy,
                "the algorithm is {}, and cannot become {}; keep the algorithm, or build a new limiter",
                self.algorithm(),
                next.algorithm()
            );
        }
        Ok(())
    }

    /// The largest amount that this algorithm's state can count.
    pub(crate) fn largest_amount(self) -> u64 {
        match self.0 {
            Kind::AlignedWindow(_) => MAX_ALIGNED,
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { .. } => MAX_ALIGNED,
            Kind::FixedWindow(_) | Kind::SlicedWindow { .. } => MAX_ONE_COUNT,
            Kind::SlidingWindow(_) | Kind::SlidingLog(_) => MAX_TWO_COUNTS,
            _ => u64::MAX,
        }
    }

    fn check_window(self, rate: Rate) -> Result<Self, Error> {
        check_rate(rate)?;
        let most = self.largest_amount();
        if rate.amount() > most {
            let instead = match rate.amount() {
                ..=MAX_ONE_COUNT => "sliced_window or token_bucket",
                amount if amount <= MAX_ALIGNED => "aligned_window or token_bucket",
                _ => "token_bucket, or count in larger permits",
            };
            bail!(
                InvalidPolicy,
                "{} holds at most {most} permits a period; use {instead}",
                self.algorithm()
            );
        }
        Ok(self)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Policy({self})")
    }
}

/// A queue that callers do not overflow in ordinary use. It holds a minute's worth, and at slower
/// rates 100,000 permits or a day's worth, but at least 100 where those drain within ten years.
pub(crate) fn default_capacity(rate: Rate) -> u64 {
    let drained_in = |time: Nanos| {
        let permits =
            u128::from(rate.amount()) * u128::from(time.0) / u128::from(rate.nanos().0.max(1));
        permits.min(MAX_BUCKET.into()) as u64
    };
    let callers = drained_in(Nanos::DAY)
        .clamp(100, 100_000)
        .min(drained_in(MAX_REFILL));
    callers.max(drained_in(Nanos::MINUTE)).max(rate.amount())
}

fn most_slices(rate: Rate) -> u64 {
    MAX_SLICES.min(rate.nanos().0 / Nanos::MILLISECOND.0)
}

fn check_not_zero(what: &str, number: u64) -> Result<(), Error> {
    if number == 0 {
        bail!(
            InvalidPolicy,
            "{what} of zero could mean no limit or no permits; write `unlimited`, `blocked` or \
             a number from 1"
        );
    }
    Ok(())
}

fn check_rate(rate: Rate) -> Result<(), Error> {
    check_not_zero("an amount", rate.amount())?;
    if !(Nanos::MILLISECOND..=Nanos::YEAR).contains(&rate.nanos()) {
        bail!(
            InvalidPolicy,
            "the period must be from 1 ms to 366 days, not {}; scale the amount and the period \
             together, as in `1000/ms` for `1/us`",
            humantime::format_duration(rate.period())
        );
    }
    Ok(())
}

fn check_bucket(rate: Rate, option: &str, size: u64) -> Result<(), Error> {
    check_rate(rate)?;
    check_not_zero(option, size)?;
    let (amount, period) = (u128::from(rate.amount()), rate.period().as_nanos());
    if amount * u128::from(Nanos::SECOND.0) > u128::from(MAX_PER_SECOND) * period {
        bail!(
            InvalidPolicy,
            "a bucket gains at most {MAX_PER_SECOND} permits a second, and {rate} is more; count \
             in larger permits, or write `unlimited`"
        );
    }
    let most = (amount * u128::from(MAX_REFILL.0) / period).min(MAX_BUCKET.into());
    if u128::from(size) > most {
        bail!(
            InvalidPolicy,
            "a bucket holds at most {MAX_BUCKET} permits and must turn over within 10 years; at \
             {rate} write {option} of at most {most}"
        );
    }
    Ok(())
}
