//! The one place that knows every algorithm.

use std::any::Any;

use super::bucket::Bucket;
#[cfg(feature = "calendar")]
use super::calendar::CalendarTicks;
use super::contract::{Algorithm, Bounds, Remaining, Request, Spent, Update, Usage, Verdict};
use super::fixed_window::FixedWindow;
use super::history::{Batch, History, NoHistory};
use super::log::Log;
use super::refund::Refund;
use super::sliding_window::SlidingWindow;
use super::state::State;
use crate::policy::{Kind, Policy, Rate};
use crate::time::Nanos;

/// A policy, worked out into the parameters of its algorithm.
#[derive(Clone, Debug)]
pub(crate) enum Rule {
    Bucket(Bucket),
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    Log(Log),
    #[cfg(feature = "calendar")]
    Calendar(FixedWindow<CalendarTicks>),
}

/// Evaluates `$body` with `$algorithm` bound to the rule's [`Algorithm`].
macro_rules! dispatch {
    ($rule:expr, $algorithm:ident => $body:expr) => {
        match $rule {
            Rule::Bucket($algorithm) => $body,
            Rule::FixedWindow($algorithm) => $body,
            Rule::SlidingWindow($algorithm) => $body,
            Rule::Log($algorithm) => $body,
            #[cfg(feature = "calendar")]
            Rule::Calendar($algorithm) => $body,
        }
    };
}
pub(crate) use dispatch;

impl Rule {
    /// A window's counts get room for `widest`, the largest amount that the limit has had, so
    /// that what was used under that policy still fits.
    pub fn new(policy: Policy, widest: u64) -> Self {
        // A key may have had a larger amount under another algorithm, which would leave no room for time.
        let widest = widest.min(policy.largest_amount());
        match policy.0 {
            Kind::TokenBucket { rate, burst } => Self::Bucket(Bucket::token(rate, burst)),
            Kind::LeakyBucket { rate, capacity } => Self::Bucket(Bucket::leaky(rate, capacity)),
            Kind::FixedWindow(rate) => Self::FixedWindow(FixedWindow::anchored(rate, widest)),
            Kind::AlignedWindow(rate) => Self::FixedWindow(FixedWindow::aligned(rate, widest)),
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { amount, calendar } => {
                Self::Calendar(FixedWindow::calendar(amount, calendar, widest))
            }
            Kind::SlidingWindow(rate) => Self::SlidingWindow(SlidingWindow::new(rate, widest)),
            Kind::SlicedWindow { rate, slices } => Self::Log(Log::sliced(rate, slices)),
            Kind::SlidingLog(rate) => Self::Log(Log::exact(rate)),
            // Nothing is ever booked under these, so any rule will do.
            Kind::Unlimited | Kind::Blocked => Self::Bucket(Bucket::token(Rate::per_second(1), 1)),
        }
    }

    /// For the few operations that treat buckets differently.
    #[inline]
    pub fn as_bucket(&self) -> Option<&Bucket> {
        self.downcast()
    }

    #[inline]
    pub fn is_bucket(&self) -> bool {
        self.as_bucket().is_some()
    }

    #[inline]
    pub fn is_token_bucket(&self) -> bool {
        self.as_bucket().is_some_and(|bucket| !bucket.is_leaky())
    }

    pub fn is_leaky_bucket(&self) -> bool {
        self.as_bucket().is_some_and(Bucket::is_leaky)
    }

    pub fn left_on_eviction(
        &self,
        usage: Usage,
        floor: impl FnOnce() -> Usage,
        now: Nanos,
    ) -> Usage {
        dispatch!(self, algorithm => algorithm.left_on_eviction(usage, floor, now))
    }

    #[inline]
    fn downcast<A: 'static>(&self) -> Option<&A> {
        dispatch!(self, algorithm => (algorithm as &dyn Any).downcast_ref())
    }

    #[inline]
    pub fn bounds(&self) -> &Bounds {
        dispatch!(self, algorithm => algorithm.bounds())
    }

    #[inline]
    pub fn has_history(&self) -> bool {
        fn of<A: Algorithm>(_: &A) -> bool {
            A::HAS_HISTORY
        }
        dispatch!(self, algorithm => of(algorithm))
    }

    #[inline]
    pub fn usage(&self, state: State, history: &impl History, now: Nanos) -> Usage {
        dispatch!(self, algorithm => algorithm.usage(state, history, now))
    }

    #[inline]
    pub fn pack(&self, usage: &Usage) -> Option<State> {
        dispatch!(self, algorithm => algorithm.pack(usage))
    }

    #[inline]
    pub fn remaining_after(&self, usage: &Usage, now: Nanos) -> Remaining {
        dispatch!(self, algorithm => algorithm.remaining_after(usage, now))
    }

    pub fn has_periods_of(&self, old: &Self) -> bool {
        dispatch!(self, algorithm => match old.downcast() {
            Some(old) => algorithm.has_periods_of(old),
            None => algorithm.bounds().period == old.bounds().period,
        })
    }

    pub fn after_periods(&self, time: Nanos, count: u64) -> Nanos {
        dispatch!(self, algorithm => algorithm.after_periods(time, count))
    }

    pub fn refund(&self, usage: &mut Usage, now: Nanos, refund: &mut Refund) {
        dispatch!(self, algorithm => algorithm.refund(usage, now, refund));
    }

    #[inline]
    pub fn merge(&self, floor: &Usage, other: &Usage, now: Nanos) -> Option<Usage> {
        dispatch!(self, algorithm => algorithm.merge(floor, other, now))
    }

    /// Whether the state has counts, whose width follows the largest amount.
    pub fn has_counts(&self) -> bool {
        !self.is_bucket() && !self.has_history()
    }

    /// The largest count that a rule of this algorithm can be built for.
    pub fn most_counted(&self) -> u64 {
        fn of<A: Algorithm>(_: &A) -> u64 {
            (1 << A::COUNT_BITS) - 1
        }
        dispatch!(self, algorithm => of(algorithm))
    }

    /// `usage` in times and counts, or `None` if it is idle.
    pub fn export(&self, usage: &Usage, now: Nanos) -> Option<Vec<Spent>> {
        let is_idle = self.remaining_after(usage, now).is_idle();
        (!is_idle).then(|| dispatch!(self, algorithm => algorithm.export(usage, now)))
    }

    /// The reverse of [`Self::export`], or `None` if all has come back by `now`.
    pub fn import(&self, spent: &mut [Spent], now: Nanos, is_continuous: bool) -> Option<Usage> {
        spent.last().filter(|last| last.until > now)?;
        // A time that is further ahead than any booking would wrap, and read as the past.
        let furthest = now + self.bounds().max_delay + self.bounds().refill;
        for spent in &mut *spent {
            spent.until = spent.until.min(furthest);
        }
        let usage = dispatch!(self, algorithm => algorithm.import(spent, now, is_continuous));
        (!self.remaining_after(&usage, now).is_idle()).then_some(usage)
    }

    /// As [`Self::merge`], but it takes either side as it is if that covers the other. Merging
    /// would make a log coarser.
    pub fn stricter(&self, one: Usage, other: Usage, now: Nanos) -> Usage {
        if self.remaining_after(&one, now).is_idle() || self.merge(&other, &one, now).is_none() {
            return other;
        }
        self.merge(&one, &other, now).unwrap_or(one)
    }

    /// As [`Algorithm::migrate`], from a rule of any algorithm.
    pub fn migrate(&self, old: &Self, usage: &Usage, now: Nanos) -> Usage {
        let remaining = old.remaining_after(usage, now);
        if remaining.is_idle() {
            return Usage::default();
        }
        dispatch!(self, algorithm => match old.downcast() {
            Some(old) => algorithm.migrate(old, usage, now),
            None => rebook(algorithm, old.bounds().max_cost - remaining.permits, now),
        })
    }
}

/// Carries `used` permits over from another algorithm, as if they had just been taken. Only a key
/// of a limiter that has never had a rate can change its algorithm.
fn rebook(algorithm: &impl Algorithm, used: u64, now: Nanos) -> Usage {
    let request = Request::now(used.min(algorithm.bounds().max_cost));
    match algorithm.decide(State::FRESH, &NoHistory, now, request).0 {
        Verdict::Book { update, .. } => match update {
            Update::State(state) | Update::Append(state, _) => {
                algorithm.usage(state, &NoHistory, now)
            }
            Update::Grow(expiry) => Usage {
                state: State::FRESH,
                batches: [Batch {
                    expiry,
                    count: request.cost,
                }]
                .into_iter()
                .collect(),
            },
        },
        _ => Usage::default(),
    }
}
