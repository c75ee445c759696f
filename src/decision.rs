//! The two answers. Both carry raw figures and divide only when asked.

use std::fmt;
use std::time::Duration;

use crate::algorithm::{Booking, Standing};
use crate::ledger::Stamp;
use crate::time::Nanos;

pub(crate) type Decision = Result<Grant, Denied>;

/// Permits that were taken. Dropping a grant gives nothing back.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{Limiter, ManualClock};
///
/// let limiter = Limiter::with_clock("10/s".parse()?, ManualClock::new().clock());
/// let grant = limiter.try_acquire(4)?;
/// assert_eq!(grant.remaining(), 6);
/// assert_eq!(grant.reset_after(), Duration::from_millis(400));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Grant {
    pub(crate) standing: Standing,
    /// In the algorithm's units.
    pub(crate) delay: u64,
    pub(crate) receipt: Receipt,
}

/// What a refund needs to know. The default belongs to no limiter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Receipt {
    /// The limiter and the key.
    pub owner: u64,
    /// The limiter's word that was charged, counting from one.
    pub word: Option<std::num::NonZeroUsize>,
    pub stamp: Stamp,
    pub booking: Booking,
}

impl Grant {
    /// One that charged no word, and so gives nothing back.
    #[inline]
    pub(crate) fn unbooked(standing: Standing, owner: u64, cost: u64) -> Self {
        let booking = Booking {
            cost,
            ..Booking::default()
        };
        let receipt = Receipt {
            owner,
            booking,
            ..Receipt::default()
        };
        Self {
            standing,
            delay: 0,
            receipt,
        }
    }

    /// How many permits were taken.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.receipt.booking.cost
    }

    /// How long after the decision the permits may be used. Zero unless they were reserved ahead.
    #[inline]
    pub fn delay(&self) -> Duration {
        self.standing.pace.time_for(self.delay).into()
    }

    /// The largest cost that would have passed straight after this call.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.standing.remaining()
    }

    /// How long after the decision the limiter is as new, if nothing more is taken.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.standing.reset_after().into()
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant")
            .field("cost", &self.cost())
            .field("delay", &self.delay())
            .field("remaining", &self.remaining())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

/// A refusal. It took nothing.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{Limiter, ManualClock};
///
/// let limiter = Limiter::with_clock("10/s".parse()?, ManualClock::new().clock());
/// limiter.try_acquire(9)?;
/// let denied = limiter.try_acquire(3).unwrap_err();
/// assert_eq!(denied.retry_after(), Some(Duration::from_millis(200)));
/// assert_eq!(denied.to_string(), "rate limit reached; retry after 200ms");
/// assert_eq!(limiter.try_acquire(11).unwrap_err().retry_after(), None);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct Denied {
    pub(crate) standing: Standing,
    /// In the algorithm's units.
    pub(crate) wait: Option<std::num::NonZeroU64>,
}

impl Denied {
    /// A refusal in nanoseconds, with a wait of at least one unless it is never.
    #[inline]
    pub(crate) fn new(remaining: u64, until_new: Nanos, wait: Option<Nanos>) -> Self {
        let wait = wait.and_then(|wait| wait.0.max(1).try_into().ok());
        Self {
            standing: Standing::whole(remaining, until_new),
            wait,
        }
    }

    /// Whether waiting that long may be of use.
    #[inline]
    pub(crate) fn clears_within(&self, max_wait: Duration) -> bool {
        self.retry_after().is_some_and(|wait| wait <= max_wait)
    }

    /// The shortest wait after which the same call passes, if nobody else takes permits.
    /// `None` means never: the cost is more than the policy allows at once.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        Some(self.standing.pace.time_for(self.wait?.get()).into())
    }

    /// The largest cost that would have passed instead.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.standing.remaining()
    }

    /// How long after the decision the limiter is as new, if nothing more is taken.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.standing.reset_after().into()
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied")
            .field("retry_after", &self.retry_after())
            .field("remaining", &self.remaining())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.retry_after() {
            Some(wait) => write!(f, "rate limit reached; retry after {wait:?}"),
            None => f.write_str("the cost is more than the rate limit ever allows at once"),
        }
    }
}

impl std::error::Error for Denied {}
