//! The two answers to a call: [`Grant`] and [`Denied`].

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use crate::algorithm::{Remaining, State, Verdict};
use crate::time::Nanos;

pub(crate) type Decision = Result<Grant, Denied>;

/// Whether a decision takes the permits, or only looks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    Take,
    Peek,
}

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
    pub(crate) cost: u64,
    pub(crate) delay: Nanos,
    pub(crate) remaining: Remaining,
    pub(crate) receipt: Receipt,
}

/// What a refund needs to know about a booking.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    /// Names the limiter and the key. Zero is nobody.
    pub owner: u64,
    /// The clock reading of the decision.
    pub decided: Nanos,
    /// The state that the permits were booked on.
    pub before: State,
    /// The high half is the limiter's refund epoch at the time, and the low half is the layout of
    /// `before`. Packing them makes every field a `u64`, so the compiler keeps a grant in registers.
    pub stamp: NonZeroU64,
}

impl Receipt {
    /// For a grant that no limiter will take back.
    pub const NONE: Self = Self {
        owner: 0,
        decided: Nanos::ZERO,
        before: State::FRESH,
        stamp: NonZeroU64::MAX,
    };

    #[inline]
    pub fn stamp(epoch: u32, layout: NonZeroU32) -> NonZeroU64 {
        NonZeroU64::from(layout) | u64::from(epoch) << 32
    }

    pub fn epoch(self) -> u32 {
        (self.stamp.get() >> 32) as u32
    }

    /// Names the rule that `before` is in.
    pub fn layout(self) -> NonZeroU32 {
        NonZeroU32::new(self.stamp.get() as u32).unwrap_or(NonZeroU32::MAX)
    }
}

impl Grant {
    /// A grant that cannot be refunded or settled.
    #[inline]
    pub(crate) fn unbooked(cost: u64, remaining: Remaining) -> Self {
        Self {
            cost,
            delay: Nanos::ZERO,
            remaining,
            receipt: Receipt::NONE,
        }
    }

    /// The answer that an algorithm's verdict gives. A caller who only looked has taken nothing.
    #[inline(always)]
    pub(crate) fn from_verdict(
        (verdict, remaining): (Verdict, Remaining),
        cost: u64,
        intent: Intent,
        mut receipt: Receipt,
    ) -> Decision {
        let delay = match verdict {
            Verdict::Free => Nanos::ZERO,
            Verdict::Book { delay, .. } => delay,
            Verdict::Wait(wait) => return Err(Denied::new(Reason::Spent, wait, remaining)),
            Verdict::TooLarge => return Err(Denied::never(Reason::CostTooLarge, remaining)),
        };
        let is_taken = u64::from(intent == Intent::Take);
        receipt.owner *= is_taken;
        Ok(Self {
            cost: cost * is_taken,
            delay,
            remaining,
            receipt,
        })
    }

    /// How many permits were taken. It is zero for the answer to a `peek`.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// How long after the decision the permits may be used. Zero unless they were reserved ahead.
    #[inline]
    pub fn delay(&self) -> Duration {
        self.delay.into()
    }

    /// The largest cost that would have passed straight after this call.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining.permits
    }

    /// How long after the decision the whole allowance is back, if nothing more is taken.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.remaining.reset_after.into()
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

/// Why a call was refused, from [`Denied::reason`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u64)]
pub enum Reason {
    /// Too few permits are left.
    Spent,
    /// The limit is paused.
    Paused,
    /// Other callers are waiting, and they go first.
    Queued,
    /// The queue has no room for another waiter.
    QueueFull,
    /// The cost is more than the policy ever allows at once.
    CostTooLarge,
    /// The policy is `blocked`.
    Blocked,
    /// The key was given a policy whose algorithm is not the limiter's.
    WrongAlgorithm,
    /// The key has as many calls in flight as it may, or other callers are waiting for its places.
    TooManyInFlight,
    /// A [`ConcurrencyLimiter`](crate::ConcurrencyLimiter) has no room for the key until another
    /// key's calls have all ended.
    TooManyKeys,
    /// The Redis server did not answer, and the call was a `peek` or the limiter is set to
    /// `Outage::Closed`.
    Unreachable,
}

/// A refusal. It took nothing.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{Limiter, ManualClock, Reason};
///
/// let limiter = Limiter::with_clock("10/s".parse()?, ManualClock::new().clock());
/// limiter.try_acquire(9)?;
/// let denied = limiter.try_acquire(3).unwrap_err();
/// assert_eq!(denied.reason(), Reason::Spent);
/// assert_eq!(denied.retry_after(), Some(Duration::from_millis(200)));
/// assert_eq!(denied.to_string(), "rate limit reached; retry after 200ms");
/// assert_eq!(limiter.try_acquire(11).unwrap_err().retry_after(), None);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct Denied {
    pub(crate) reason: Reason,
    /// If waiting does not help, this is [`Nanos::MAX`], or zero after [`Self::for_waiter`].
    pub(crate) wait: Nanos,
    pub(crate) remaining: Remaining,
}

impl Denied {
    /// A refusal that ends after `wait`, or after a nanosecond if that is zero.
    #[inline]
    pub(crate) fn new(reason: Reason, wait: Nanos, remaining: Remaining) -> Self {
        Self {
            reason,
            wait: wait.max(Nanos(1)),
            remaining,
        }
    }

    /// A refusal that no wait ends.
    #[inline]
    pub(crate) fn never(reason: Reason, remaining: Remaining) -> Self {
        Self::new(reason, Nanos::MAX, remaining)
    }

    /// Marks a refusal of a waiting call, so that its message suggests `acquire_in_parts` if the
    /// cost was too large.
    #[inline]
    pub(crate) fn for_waiter(mut self) -> Self {
        if self.reason == Reason::CostTooLarge {
            self.wait = Nanos::ZERO;
        }
        self
    }

    /// Whether the call could pass after a wait of at most `max_wait`.
    #[inline]
    pub(crate) fn clears_within(&self, max_wait: Duration) -> bool {
        self.retry_after().is_some_and(|wait| wait <= max_wait)
    }

    /// Why the call was refused.
    #[inline]
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The shortest wait after which the same call passes, if nobody else takes permits. While
    /// callers are queued on a window or a log, it is only a lower bound.
    ///
    /// `None` means that waiting does not help, or that the wait depends on when calls in flight
    /// end. [`reason`](Self::reason) tells which.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        match self.reason {
            Reason::CostTooLarge | Reason::Blocked | Reason::WrongAlgorithm => None,
            Reason::TooManyInFlight | Reason::TooManyKeys => None,
            _ => Some(self.wait.into()),
        }
    }

    /// The largest cost that would have passed instead.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining.permits
    }

    /// How long after the decision the whole allowance is back, if nothing more is taken.
    /// For calls in flight that is not known, and this is zero.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.remaining.reset_after.into()
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied")
            .field("reason", &self.reason)
            .field("retry_after", &self.retry_after())
            .field("remaining", &self.remaining())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.reason {
            Reason::Spent => "rate limit reached",
            Reason::Paused => "the rate limit is paused",
            Reason::Queued => "other callers are waiting for the rate limit",
            Reason::QueueFull => "the rate limit's queue is full",
            Reason::CostTooLarge => "the cost is more than the rate limit ever allows at once",
            Reason::Blocked => "the rate limit's policy is `blocked`",
            Reason::WrongAlgorithm => {
                "the key's policy has another algorithm than its limiter's; use the same one"
            }
            Reason::TooManyInFlight => "too many calls are in flight",
            Reason::TooManyKeys => "too many keys have calls in flight; raise the capacity",
            Reason::Unreachable => "the rate limit's Redis server was not reached",
        })?;
        match self.retry_after() {
            Some(wait) => write!(f, "; retry after {wait:?}"),
            None if self.wait == Nanos::ZERO => {
                f.write_str("; `acquire_in_parts` waits for any cost")
            }
            None => Ok(()),
        }
    }
}

impl std::error::Error for Denied {}
