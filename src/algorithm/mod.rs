//! The rules, as pure functions of the parameters, the state, the time and the cost.

mod bucket;
mod fixed_window;
mod log;
mod sliding_window;
mod word;

use std::num::NonZeroU64;

pub(crate) use bucket::Bucket;
pub(crate) use fixed_window::FixedWindow;
#[cfg(feature = "redis")]
pub(crate) use log::EXACT_AMOUNT;
pub(crate) use log::{Entry, Handover, Held, History, Log, LogOver, Release};
pub(crate) use sliding_window::SlidingWindow;
pub(crate) use word::State;

use crate::policy::{Kind, Policy};
use crate::time::{Nanos, Pace, Wide};

/// A policy, worked out into the parameters of its algorithm.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    Bucket(Bucket),
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    Log(Log),
    Unlimited,
    Blocked,
}

/// A CPU may read its counter while the load before it is still on its way, so a reading can be
/// older than the word by about a cache miss.
const SKEW: Nanos = Nanos(2000);

impl Rule {
    /// A window's counts get room for `widest`, the largest amount that the limiter has had, so
    /// that what was used under that policy still fits.
    pub fn new(policy: Policy, widest: u64) -> Self {
        match policy.0 {
            Kind::TokenBucket { rate, burst } => Self::Bucket(Bucket::token(rate, burst)),
            Kind::LeakyBucket { rate, capacity } => Self::Bucket(Bucket::leaky(rate, capacity)),
            Kind::FixedWindow(rate) => Self::FixedWindow(FixedWindow::anchored(rate, widest)),
            Kind::AlignedWindow(rate) => Self::FixedWindow(FixedWindow::aligned(rate, widest)),
            Kind::SlidingWindow(rate) => Self::SlidingWindow(SlidingWindow::new(rate, widest)),
            Kind::SlicedWindow { rate, slices } => Self::Log(Log::sliced(rate, widest, slices)),
            Kind::SlidingLog(rate) => Self::Log(Log::exact(rate, widest)),
            Kind::Unlimited => Self::Unlimited,
            Kind::Blocked => Self::Blocked,
        }
    }

    /// A wait of fewer units than this may be owed to [`SKEW`] alone: a window opened just after
    /// the reading, or a bucket holds too little to cover the difference.
    pub fn doubtful_wait(&self) -> u64 {
        match self {
            Self::Bucket(bucket) => bucket.uncovered(SKEW),
            Self::FixedWindow(_) | Self::SlidingWindow(_) => SKEW.0,
            _ => 0,
        }
    }

    /// How far ahead a booking can start.
    pub fn horizon(&self) -> Nanos {
        match self {
            Self::Bucket(Bucket { ahead, .. })
            | Self::FixedWindow(FixedWindow { ahead, .. })
            | Self::SlidingWindow(SlidingWindow { ahead, .. }) => *ahead,
            _ => Nanos::YEAR,
        }
    }
}

/// Permits to give back, and what is known of the call that took them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refund {
    pub amount: u64,
    pub booking: Booking,
    /// At least the permits that other refunds have given back since.
    pub others: u64,
    /// Whether anyone may have booked ahead on this limiter.
    pub reservations: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Booking {
    pub cost: u64,
    pub time: Nanos,
    pub before: State,
    pub after: State,
}

/// A state moved to another policy. `Err` holds the most that the word can, which is too little.
pub(crate) type Carried = Result<State, State>;

/// When permits that were taken at `start` or later, and held until `end`, come back if the period
/// changes `now`. A shorter one starts from now, so that changing it back again forgets nothing.
fn end_under(new: Nanos, old: Nanos, (start, end): (Nanos, Nanos), now: Nanos) -> Nanos {
    if new >= old {
        end + new.since(old)
    } else {
        end.min(start.max(now) + new)
    }
}

/// One call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub cost: u64,
    pub max_wait: Nanos,
}

impl Request {
    #[inline]
    pub fn now(cost: u64) -> Self {
        Self {
            cost,
            max_wait: Nanos::ZERO,
        }
    }
}

/// What [`Algorithm::decide`] makes of a request. Times are in the units of the standing's pace.
pub(crate) enum Verdict<U> {
    /// A cost of zero, which passes and changes nothing.
    Free,
    Book {
        booked: U,
        delay: u64,
    },
    /// `None` means never.
    Refuse {
        wait: Option<NonZeroU64>,
    },
}

/// What an algorithm must say for itself. Its times are in the units of its standing's pace.
pub(crate) trait Algorithm {
    /// The state as seen at one reading, with whatever has expired by then dropped.
    type Usage: Copy;

    fn unpack(&self, state: State, now: Nanos) -> Self::Usage;

    fn pack(&self, usage: Self::Usage) -> State;

    /// The largest cost that can ever pass.
    fn max_cost(&self) -> u64;

    /// Adds `cost`, from 1 to [`Self::max_cost`], at the first time that it fits behind every
    /// earlier booking, and tells the delay until then.
    fn book(&self, usage: Self::Usage, cost: u64) -> (Self::Usage, u64);

    /// The longest delay that `request` can be given.
    fn max_delay(&self, request: Request) -> u64;

    fn standing(&self, usage: Self::Usage) -> Standing;

    #[inline(always)]
    fn decide(&self, usage: Self::Usage, request: Request) -> Verdict<Self::Usage> {
        if request.cost == 0 {
            return Verdict::Free;
        }
        if request.cost > self.max_cost() {
            return Verdict::Refuse { wait: None };
        }
        let (booked, delay) = self.book(usage, request.cost);
        match NonZeroU64::new(delay.saturating_sub(self.max_delay(request))) {
            None => Verdict::Book { booked, delay },
            wait => Verdict::Refuse { wait },
        }
    }
}

/// How much is left and for how long, with the divisions not yet done.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standing {
    /// What can be taken now, in parts of a permit.
    spare: Wide,
    parts_per_permit: u64,
    /// Units until the limiter is as new.
    until_new: u64,
    pub pace: Pace,
}

impl Standing {
    pub const EMPTY: Self = Self::whole(0, Nanos::ZERO);
    pub const ENDLESS: Self = Self::whole(u64::MAX, Nanos::ZERO);

    /// For an algorithm that counts whole permits and nanoseconds.
    #[inline]
    pub const fn whole(remaining: u64, until_new: Nanos) -> Self {
        Self {
            spare: Wide::new(remaining as u128),
            parts_per_permit: 1,
            until_new: until_new.0,
            pace: Pace::NANOS,
        }
    }

    #[inline]
    pub fn remaining(&self) -> u64 {
        // A 128-bit division is a call, and only a long sliding window needs one.
        match u64::try_from(self.spare.get()) {
            Ok(spare) => spare / self.parts_per_permit,
            Err(_) => (self.spare.get() / u128::from(self.parts_per_permit)) as u64,
        }
    }

    /// With `permits` more to spare.
    #[inline]
    pub fn plus(mut self, permits: u64) -> Self {
        self.spare =
            Wide::new(self.spare.get() + u128::from(permits) * u128::from(self.parts_per_permit));
        self
    }

    #[inline]
    pub fn is_new(&self) -> bool {
        self.until_new == 0
    }

    #[inline]
    pub fn reset_after(&self) -> Nanos {
        self.pace.time_for(self.until_new)
    }
}
