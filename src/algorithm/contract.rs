//! What every algorithm provides.

use smallvec::SmallVec;

use super::history::{Append, Batch, History, NoHistory};
use super::refund::Refund;
use super::state::State;
use crate::time::Nanos;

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

    /// Accepts a delay that the caller and the algorithm both allow, or tells by how much it is
    /// too long.
    #[inline]
    pub(super) fn accept(self, delay: Nanos, max_delay: Nanos) -> Result<Nanos, Nanos> {
        match delay.since(self.max_wait.min(max_delay)) {
            Nanos::ZERO => Ok(delay),
            wait => Err(wait),
        }
    }
}

/// What is left of a limit at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remaining {
    /// The largest cost that would pass.
    pub permits: u64,
    /// The time until the limit is as new.
    pub reset_after: Nanos,
}

impl Remaining {
    pub const NONE: Self = Self::new(0, Nanos::ZERO);
    pub const UNLIMITED: Self = Self::new(u64::MAX, Nanos::ZERO);

    #[inline]
    pub const fn new(permits: u64, reset_after: Nanos) -> Self {
        Self {
            permits,
            reset_after,
        }
    }

    /// With `permits` more.
    #[inline]
    pub fn plus(self, permits: u64) -> Self {
        Self::new(self.permits.saturating_add(permits), self.reset_after)
    }

    /// Whether nothing would be lost if the state were forgotten.
    #[inline]
    pub fn is_idle(self) -> bool {
        self.reset_after == Nanos::ZERO
    }
}

/// What a booking writes.
#[derive(Clone, Copy)]
pub(crate) enum Update {
    /// A new state.
    State(State),
    /// A new state, once [`Algorithm::append`] has put a log's newest entry in its history. The
    /// number is how many entries hold permits.
    Append(State, u64),
    /// The expiry of permits that a log's history has no room for, so that it must be rebuilt.
    Grow(u64),
}

/// An algorithm's answer to a request.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// A cost of zero, which passes and changes nothing.
    Free,
    Book {
        update: Update,
        delay: Nanos,
    },
    Wait(Nanos),
    /// The cost is more than the policy ever allows at once.
    TooLarge,
}

/// An owned copy of all that a limit has used, for the operations that are not decisions.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub state: State,
    /// A log's permits, oldest first. It is empty for every other algorithm.
    pub batches: SmallVec<[Batch; 2]>,
}

impl From<State> for Usage {
    #[inline]
    fn from(state: State) -> Self {
        Self {
            state,
            batches: SmallVec::new(),
        }
    }
}

/// Permits that count until a time. This is usage in terms that outlast a word's layout, and
/// `docs/design.md` says what each algorithm makes of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spent {
    pub until: Nanos,
    pub count: u64,
}

/// The figures of a rule that do not depend on its state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// The largest cost that can ever pass.
    pub max_cost: u64,
    pub period: Nanos,
    /// The longest that the whole allowance takes to come back.
    pub refill: Nanos,
    /// The longest delay that a reservation can get.
    pub max_delay: Nanos,
}

/// A booking that an algorithm has found a time for.
pub(crate) struct Booking<V> {
    pub after: V,
    pub update: Update,
    pub delay: Nanos,
}

/// How long a permit that is older than a new, shorter period still counts. It lets a change that
/// is undone at once forget nothing.
pub(super) fn grace(period: Nanos) -> Nanos {
    Nanos(period.0 / 8).min(Nanos::MILLISECOND.times(100))
}

/// A rate-limiting algorithm. Any 60 bits must be safe to decode, because a reader that has lost
/// a race decodes nonsense before it finds out.
pub(crate) trait Algorithm {
    /// The state as seen at one reading, with whatever has expired by then dropped.
    type View: Copy;

    /// Whether the state can outgrow the word.
    const HAS_HISTORY: bool = false;

    /// How many bits a count may take, in a rule that is built for it.
    const COUNT_BITS: u32 = 42;

    fn bounds(&self) -> &Bounds;

    fn view(&self, state: State, history: &impl History, now: Nanos) -> Self::View;

    fn remaining(&self, view: Self::View) -> Remaining;

    /// Books a cost from 1 to the largest at the first time that it fits behind every earlier
    /// booking. If that is too far ahead, the error is the wait until it no longer is.
    fn book(
        &self,
        view: Self::View,
        history: &impl History,
        request: Request,
    ) -> Result<Booking<Self::View>, Nanos>;

    /// Gives back as much of `refund` as can come back now, and records there whether more may.
    fn refund(&self, usage: &mut Usage, now: Nanos, refund: &mut Refund);

    /// Restates what was used under `old`, for a change of policy at `now`.
    fn migrate(&self, old: &Self, usage: &Usage, now: Nanos) -> Usage;

    /// The least usage that is as strict as both, or `None` if `floor` already is.
    fn merge(&self, floor: &Usage, other: &Usage, now: Nanos) -> Option<Usage>;

    /// States a `usage` that is not idle in times and counts, earliest first.
    fn export(&self, usage: &Usage, now: Nanos) -> Vec<Spent>;

    /// The reverse of [`Self::export`], for a list whose last time is after `now`. A time that is
    /// not on the grid is rounded up. `is_continuous` is false if the clock has gone back since.
    fn import(&self, spent: &[Spent], now: Nanos, is_continuous: bool) -> Usage;

    /// The answer to `request`, and what remains after it.
    #[inline(always)]
    fn decide(
        &self,
        state: State,
        history: &impl History,
        now: Nanos,
        request: Request,
    ) -> (Verdict, Remaining) {
        let view = self.view(state, history, now);
        let verdict = match request.cost {
            0 => Verdict::Free,
            cost if cost > self.bounds().max_cost => Verdict::TooLarge,
            _ => match self.book(view, history, request) {
                Ok(Booking {
                    after,
                    update,
                    delay,
                }) => return (Verdict::Book { update, delay }, self.remaining(after)),
                Err(wait) => Verdict::Wait(wait),
            },
        };
        (verdict, self.remaining(view))
    }

    /// What the history must be told before `state` is replaced by an [`Update::Append`].
    #[inline]
    fn append(&self, _state: State, _history: &impl History, _live: u64) -> Option<Append> {
        None
    }

    /// What a floor must keep of an evicted key that has used `usage`. `floor` tells what the key
    /// would start from now.
    #[inline]
    fn left_on_eviction(&self, usage: Usage, _floor: impl FnOnce() -> Usage, _now: Nanos) -> Usage {
        usage
    }

    /// Whether a clock reading from before `state` was written can only be stricter than a fresh
    /// one. That is not so if the state may have forgotten something since, or can wrap in a stall.
    #[inline]
    fn is_stricter_earlier(&self, state: State) -> bool {
        !Self::HAS_HISTORY && state != State::FRESH && self.bounds().max_delay == Nanos::YEAR
    }

    /// Whether a change from `old` leaves every period starting and ending where it did.
    fn has_periods_of(&self, old: &Self) -> bool {
        self.bounds().period == old.bounds().period
    }

    /// The time `count` periods after `time`.
    fn after_periods(&self, time: Nanos, count: u64) -> Nanos {
        time + self.bounds().period.times(count)
    }

    /// Copies what is used at `now` out of a word and its history.
    #[inline]
    fn usage(&self, state: State, _history: &impl History, _now: Nanos) -> Usage {
        state.into()
    }

    /// The state that holds `usage` with no history, if there is one.
    #[inline]
    fn pack(&self, usage: &Usage) -> Option<State> {
        Some(usage.state)
    }

    #[inline]
    fn remaining_after(&self, usage: &Usage, now: Nanos) -> Remaining {
        self.remaining(self.view(usage.state, &NoHistory, now))
    }
}
