//! The token bucket and the leaky bucket.
//!
//! Time and permits share one unit, about a nanosecond's worth of the rate. The state is a
//! single point on that scale: when everything taken so far has been paid off. Its distance from
//! now is the debt, which is the tokens missing from a token bucket and the level of a leaky one.

use super::word::{Field, Horizon};
use super::{Algorithm, Carried, Refund, Request, Standing, State};
use crate::policy::Rate;
use crate::time::{Nanos, Pace, Wide};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket {
    pace: Pace,
    /// Units in a permit.
    permit: u64,
    /// The burst or capacity, in permits.
    size: u64,
    /// The largest debt that the state can hold. Anything further ahead is the wrapped past.
    reach: u64,
    pub(super) ahead: Nanos,
    /// How long the whole size takes to refill or drain.
    turnover: Nanos,
    leaky: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    now: u64,
    debt: u64,
}

impl Bucket {
    pub fn token(rate: Rate, burst: u64) -> Self {
        let permit = units_per_permit(rate);
        let pace = Pace::new(rate.amount() * permit, rate.nanos());
        let refill = pace.time_for(burst * permit);
        let horizon = Horizon::new(rate.nanos(), refill, pace.time_for(Field::WHOLE.max));
        Self {
            pace,
            permit,
            size: burst,
            // Both the reading and this length were rounded down.
            reach: pace.units_in(horizon.reach) + 2,
            ahead: horizon.ahead,
            turnover: refill,
            leaky: false,
        }
    }

    pub fn leaky(rate: Rate, capacity: u64) -> Self {
        Self {
            leaky: true,
            ..Self::token(rate, capacity)
        }
    }

    /// The units in `time`, unless the bucket can spare that much at once.
    pub(super) fn uncovered(&self, time: Nanos) -> u64 {
        let units = self.pace.units_in(time);
        if self.allowed_debt() < units {
            units
        } else {
            0
        }
    }

    /// Debt beyond this is a queue of reservations.
    fn allowed_debt(&self) -> u64 {
        if self.leaky {
            0
        } else {
            self.size * self.permit
        }
    }

    /// A bucket that cannot fill past its burst less `permits`.
    pub fn short_of(&self, level: Level, permits: u64) -> Level {
        let debt = level.debt.max(permits.min(self.size) * self.permit);
        Level { debt, ..level }
    }

    pub fn is_leaky(&self) -> bool {
        self.leaky
    }

    fn behind(&self, state: State, now: Nanos, queued: u64) -> Level {
        let level = self.unpack(state, now);
        let debt = level.debt + queued.saturating_mul(self.permit).min(Field::WHOLE.max);
        Level { debt, ..level }
    }

    /// How long until `cost` passes, behind `queued` permits.
    pub fn time_behind(&self, state: State, now: Nanos, queued: u64, cost: u64) -> Nanos {
        self.pace.time_for(
            self.book(self.behind(state, now, queued), cost.min(self.size))
                .1,
        )
    }

    /// How long until a leaky bucket has room for `cost` behind `queued` permits.
    pub fn overflow_behind(&self, state: State, now: Nanos, queued: u64, cost: u64) -> Nanos {
        let room = self.size.saturating_sub(cost) * self.permit;
        let level = if self.leaky {
            self.behind(state, now, queued).debt
        } else {
            0
        };
        self.pace.time_for(level.saturating_sub(room))
    }

    /// Permits can come back only as far as the debt has stayed above them ever since, for a
    /// bucket that filled up in between would have spilled them.
    pub fn refund(&self, state: State, now: Nanos, refund: Refund) -> State {
        let (level, booking) = (self.unpack(state, now), refund.booking);
        let (booked, delay) = self.book(self.unpack(booking.before, booking.time), booking.cost);
        let elapsed = if now > booking.time {
            level.now.wrapping_sub(booked.now)
        } else {
            0
        };
        let left = booked.debt.saturating_sub(elapsed);
        // Later reservations keep their times, so freeing an earlier one would book theirs twice.
        if refund.reservations && level.debt > self.allowed_debt() && state != booking.after {
            return state;
        }
        let own = (booking.cost * self.permit).saturating_sub(elapsed.saturating_sub(delay));
        let lowest = left
            .saturating_sub(refund.others.saturating_mul(self.permit))
            .max(own);
        match (refund.amount * self.permit).min(lowest).min(level.debt) {
            0 => state,
            // Paid off as of now. The fresh state is what a call that stalled earlier may have seen.
            back if back == level.debt => Field::WHOLE.pack(level.now),
            back => self.pack(Level {
                debt: level.debt - back,
                ..level
            }),
        }
    }

    /// Keeps the debt in permits, rounded up.
    pub fn carry(&self, old: &Self, state: State, now: Nanos) -> Carried {
        let owed = u128::from(old.unpack(state, now).debt) * u128::from(self.permit);
        let most = self.size * self.permit + self.pace.units_in(self.ahead);
        let pack = |debt| {
            self.pack(Level {
                now: self.pace.units_in(now),
                debt,
            })
        };
        match owed.div_ceil(old.permit.into()) {
            0 => Ok(State::FRESH),
            debt if debt <= most.into() => Ok(pack(debt as u64)),
            _ => Err(pack(most)),
        }
    }
}

/// Makes a unit one to two nanoseconds, or one permit at rates above a permit a nanosecond.
/// Where it can, it also makes a millisecond whole units, so that calls at whole milliseconds
/// meet no rounding at all.
fn units_per_permit(rate: Rate) -> u64 {
    let period = rate.nanos().0;
    let finest = (period / rate.amount()).max(1);
    let millis = period / Nanos::MILLISECOND.0;
    if period.is_multiple_of(Nanos::MILLISECOND.0) && millis <= finest {
        finest - finest % millis
    } else {
        finest
    }
}

impl Algorithm for Bucket {
    type Usage = Level;

    #[inline(always)]
    fn unpack(&self, state: State, now: Nanos) -> Level {
        let now = self.pace.units_in(now);
        let ahead = Field::WHOLE.ahead_of(now, state);
        let paid = ahead > self.reach || state == State::FRESH;
        let debt = if paid { 0 } else { ahead };
        Level { now, debt }
    }

    #[inline(always)]
    fn pack(&self, level: Level) -> State {
        // Once a wrap the point falls on the fresh state, and moves a unit against the caller.
        State(
            Field::WHOLE
                .pack(level.now.wrapping_add(level.debt))
                .0
                .max(1),
        )
    }

    #[inline(always)]
    fn max_cost(&self) -> u64 {
        self.size
    }

    #[inline(always)]
    fn book(&self, level: Level, cost: u64) -> (Level, u64) {
        let debt = level.debt + cost * self.permit;
        let delay = if self.leaky {
            level.debt
        } else {
            debt.saturating_sub(self.size * self.permit)
        };
        (Level { debt, ..level }, delay)
    }

    #[inline(always)]
    fn max_delay(&self, request: Request) -> u64 {
        if self.leaky {
            let wanted = self.pace.units_in(request.max_wait.min(self.turnover));
            wanted.min((self.size - request.cost) * self.permit)
        } else {
            self.pace.units_in(request.max_wait.min(self.ahead))
        }
    }

    #[inline(always)]
    fn standing(&self, level: Level) -> Standing {
        let draining = self.leaky && level.debt > 0;
        let room = (self.size * self.permit).saturating_sub(level.debt);
        Standing {
            spare: Wide::new(if draining { 0 } else { room.into() }),
            parts_per_permit: self.permit,
            until_new: level.debt,
            pace: self.pace,
        }
    }
}
