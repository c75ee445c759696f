//! The token bucket and the leaky bucket, both as the generic cell rate algorithm (GCRA).
//!
//! The state is the theoretical arrival time (TAT): the time at which everything taken so far has
//! been paid off. Its distance from now is the debt, which is the tokens missing from a token
//! bucket and the level of a leaky one. Time is counted in units of about a nanosecond, chosen so
//! that a permit is a whole number of them.

use super::contract::{Algorithm, Booking, Bounds, Remaining, Request, Spent, Update, Usage};
use super::history::History;
use super::refund::Refund;
use super::state::{Field, Horizon, State};
use crate::policy::Rate;
use crate::time::{Grid, Nanos, Ratio};

const TAT: Field = Field::new(0, State::BITS - 1);
/// Set if the last booking was a reservation. Debt above the burst may also come from settling or
/// from a change of policy, and then it has no booked times that a refund must keep clear of.
const RESERVED: Field = Field::new(State::BITS - 1, 1);

#[derive(Clone, Debug)]
pub(crate) struct Bucket {
    bounds: Bounds,
    units: Grid,
    /// Units in a permit.
    permit: u64,
    permits_per_unit: Ratio,
    /// The burst or the capacity, in units.
    size: u64,
    /// The largest debt that the state can hold. A TAT further ahead is the wrapped past.
    max_debt: u64,
    is_leaky: bool,
}

/// The bucket at one clock reading. The reading and the debt are in units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    now: u64,
    debt: u64,
    is_reserved: bool,
}

impl Bucket {
    pub fn token(rate: Rate, burst: u64) -> Self {
        let (period, permit) = (rate.nanos(), units_per_permit(rate));
        let units = Grid::new(period, rate.amount() * permit);
        let refill = units.start_of(burst * permit);
        let horizon = Horizon::new(period, refill, units.start_of(TAT.max));
        Self {
            bounds: Bounds {
                max_cost: burst,
                period,
                refill,
                max_delay: horizon.max_delay,
            },
            units,
            permit,
            permits_per_unit: Ratio::new(1, permit),
            size: burst * permit,
            // Both the reading and this length were rounded down.
            max_debt: units.tick_at(horizon.furthest) + 2,
            is_leaky: false,
        }
    }

    pub fn leaky(rate: Rate, capacity: u64) -> Self {
        Self {
            is_leaky: true,
            ..Self::token(rate, capacity)
        }
    }

    pub fn is_leaky(&self) -> bool {
        self.is_leaky
    }

    #[inline(always)]
    fn level(&self, state: State, now: Nanos) -> Level {
        let now = self.units.tick_at(now);
        let ahead = TAT.ahead_of(now, state);
        let is_paid = ahead > self.max_debt || state == State::FRESH;
        Level {
            now,
            debt: if is_paid { 0 } else { ahead },
            is_reserved: RESERVED.unpack(state) == 1,
        }
    }

    /// Even an empty level packs to its own time and not to [`State::FRESH`]. A call that loaded
    /// the fresh state and then stalled could otherwise book at its old reading (the ABA problem).
    #[inline(always)]
    fn state(&self, level: Level) -> State {
        let tat = TAT.pack(level.now.wrapping_add(level.debt));
        // Once in each wrap a TAT is zero, which would read as fresh. It then moves a unit later.
        tat.max(State((level.debt > 0).into())) | RESERVED.pack(level.is_reserved.into())
    }

    /// The debt up to which a booking starts at once. Debt beyond it is a wait.
    #[inline]
    fn tolerance(&self) -> u64 {
        if self.is_leaky { 0 } else { self.size }
    }

    /// The units until a call of `cost` units may start.
    #[inline(always)]
    fn delay(&self, debt: u64, cost: u64) -> u64 {
        if self.is_leaky {
            debt
        } else {
            (debt + cost).saturating_sub(self.size)
        }
    }

    /// The units in `permits`. It saturates above any debt, so that sums cannot overflow.
    fn units_in(&self, permits: u64) -> u64 {
        permits.saturating_mul(self.permit).min(TAT.max)
    }

    /// The units that are paid off between the level's reading and a later `time`.
    fn units_until(&self, level: Level, time: Nanos) -> u64 {
        self.units.tick_at(time).wrapping_sub(level.now)
    }

    /// The state with `debt`, or with as much of it as can be booked ahead.
    fn with_debt(&self, level: Level, debt: u64) -> State {
        let most = self.size + self.units.tick_at(self.bounds.max_delay);
        self.state(Level {
            debt: debt.min(most.max(level.debt)),
            is_reserved: self.has_reservations(level),
            ..level
        })
    }

    #[inline]
    fn has_reservations(&self, level: Level) -> bool {
        level.is_reserved && level.debt > self.tolerance()
    }

    /// The debt just after a refund's grant was booked on `before`, and how much of that was the
    /// time until the end of a pause.
    fn debt_when_booked(&self, before: Level, refund: &Refund) -> (u64, u64) {
        let without_pause = before.debt + self.units_in(refund.cost);
        let until_end = refund.end.since(refund.decided + Nanos(1));
        let debt = without_pause.max(self.units.tick_at(until_end) + 1);
        (debt, debt - without_pause)
    }

    /// Adds `permits` back, up to the burst, unless reservations are ahead.
    #[inline]
    pub fn add_back(&self, state: State, now: Nanos, permits: u64) -> Option<State> {
        let level = self.level(state, now);
        (!self.has_reservations(level)).then(|| match level.debt {
            0 => state,
            debt => self.state(Level {
                debt: debt.saturating_sub(self.units_in(permits)),
                is_reserved: false,
                ..level
            }),
        })
    }

    /// The state with its last booking marked as a reservation.
    pub fn as_reserved(&self, state: State) -> State {
        state | RESERVED.pack(1)
    }

    /// Takes `permits` whether or not they are there.
    pub fn overdraw(&self, state: State, now: Nanos, permits: u64) -> State {
        let level = self.level(state, now);
        self.with_debt(level, level.debt + self.units_in(permits))
    }

    /// The bucket with at least `permits` missing from it.
    pub fn short_of(&self, state: State, now: Nanos, permits: u64) -> State {
        let (level, missing) = (
            self.level(state, now),
            self.units_in(permits).min(self.size),
        );
        if level.debt >= missing {
            return state;
        }
        self.with_debt(level, missing)
    }

    /// The bucket as if it had held no more than `cost` when a pause ended, so that one call
    /// passes then and the rest follow at the rate. `now` is not before `end`.
    pub fn after_pause(&self, state: State, now: Nanos, end: Nanos, cost: u64) -> State {
        let level = self.level(state, now);
        let elapsed = now.since(end).min(self.bounds.refill);
        let paid = self.units_in(cost) + self.units.tick_at(elapsed);
        match self.tolerance().checked_sub(paid) {
            Some(debt) if debt >= level.debt && elapsed < self.bounds.refill => {
                self.with_debt(level, debt)
            }
            _ => state,
        }
    }

    /// How long until `cost` passes, if `queued` permits go first.
    pub fn time_behind(&self, state: State, now: Nanos, queued: u64, cost: u64) -> Nanos {
        let debt = self.level(state, now).debt + self.units_in(queued);
        self.units
            .start_of(self.delay(debt, self.units_in(cost).min(self.size)))
    }

    /// How long until a leaky bucket has room for `cost`, if `queued` permits go first.
    pub fn time_until_room(&self, state: State, now: Nanos, queued: u64, cost: u64) -> Nanos {
        let level = self.level(state, now).debt + self.units_in(queued) + self.units_in(cost);
        self.units.start_of(level.saturating_sub(self.size))
    }
}

/// Makes a unit one to two nanoseconds, or one permit at rates above a permit a nanosecond.
/// Where it can, it also makes a millisecond whole units, so that calls at whole milliseconds
/// meet no rounding at all.
fn units_per_permit(rate: Rate) -> u64 {
    let period = rate.nanos().0;
    let finest = (period / rate.amount()).max(1);
    let millis = period / Nanos::MILLISECOND.0;
    let is_whole = period.is_multiple_of(rate.amount());
    if !is_whole && period.is_multiple_of(Nanos::MILLISECOND.0) && millis <= finest {
        finest - finest % millis
    } else {
        finest
    }
}

impl Algorithm for Bucket {
    type View = Level;

    #[inline]
    fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    #[inline(always)]
    fn view(&self, state: State, _: &impl History, now: Nanos) -> Level {
        self.level(state, now)
    }

    #[inline(always)]
    fn remaining(&self, level: Level) -> Remaining {
        let is_draining = self.is_leaky && level.debt > 0;
        let room = if is_draining {
            0
        } else {
            self.size.saturating_sub(level.debt)
        };
        Remaining::new(
            self.permits_per_unit.floor(room),
            self.units.start_of(level.debt),
        )
    }

    #[inline(always)]
    fn book(
        &self,
        level: Level,
        _: &impl History,
        request: Request,
    ) -> Result<Booking<Level>, Nanos> {
        let cost = request.cost * self.permit;
        let units = self.delay(level.debt, cost);
        let mut delay = Nanos::ZERO;
        if units > 0 {
            let allowed = if request.max_wait == Nanos::ZERO {
                0
            } else if self.is_leaky {
                let wanted = request.max_wait.min(self.bounds.refill);
                self.units.tick_at(wanted).min(self.size - cost)
            } else {
                self.units
                    .tick_at(request.max_wait.min(self.bounds.max_delay))
            };
            if units > allowed {
                return Err(self.units.start_of(units - allowed));
            }
            delay = self.units.start_of(units);
        }
        let after = Level {
            now: level.now,
            debt: level.debt + cost,
            is_reserved: units > 0,
        };
        Ok(Booking {
            after,
            update: Update::State(self.state(after)),
            delay,
        })
    }

    /// Reservations keep their times, so while any is ahead, the TAT may move back only as far as
    /// that books no time twice. For a token bucket that is the refund less what was booked
    /// behind it, as in Go's `x/time/rate`. A leaky bucket has no slack, and takes permits back
    /// only from the end of its queue.
    ///
    /// What has come back from among the reservations leaves a gap: the TAT has moved and their
    /// times have not. So the gaps are added to the debt to tell where the last of them lies, and
    /// a refund stays open for as long as its gap matters. What it is still owed comes back when
    /// nothing is left behind it.
    ///
    /// [`Self::add_back`] leaves no record. So what it has returned since a grant that has already
    /// started is missed from what is behind that grant, and the grant can return that much more.
    fn refund(&self, usage: &mut Usage, now: Nanos, refund: &mut Refund) {
        let mut level = self.level(usage.state, now);
        let owed = self.units_in(refund.amount).saturating_sub(refund.returned);
        let gaps = refund.gaps.saturating_add(refund.returned).min(TAT.max);
        let was_reserved = refund.is_retry
            || self.has_reservations(Level {
                debt: level.debt + gaps,
                is_reserved: level.is_reserved || gaps > 0,
                ..level
            });
        let mut unused_pause = 0;
        let back = if !was_reserved {
            owed
        } else if self.is_leaky && refund.start == refund.decided && self.has_reservations(level) {
            // The call never queued, so the whole queue is behind it, whatever the TAT suggests.
            0
        } else if let Some(before) = refund.before {
            let before = self.level(before, refund.decided);
            let (booked, pause) = self.debt_when_booked(before, refund);
            let tat_gain = level
                .now
                .wrapping_add(level.debt + gaps)
                .wrapping_sub(before.now.wrapping_add(booked));
            let behind = tat_gain.cast_signed().max(0).cast_unsigned();
            if behind == 0 && refund.amount == refund.cost {
                level.is_reserved = self.has_reservations(before) || tat_gain != 0;
                if refund.start > now {
                    unused_pause = pause;
                }
            }
            if behind > 0 && (self.is_leaky || refund.is_retry) {
                0
            } else {
                owed.saturating_sub(behind)
            }
        } else {
            // The policy has changed since, so there is no telling what is behind it.
            0
        };
        refund.returned += back;
        let keeps_its_time = was_reserved && refund.amount < refund.cost && refund.start > now;
        // Less than a burst was booked behind a gap. Until that is paid off too, the refunds of
        // those bookings need the gap to tell what lies behind them.
        let matters_until = match refund.returned {
            0 => refund.end,
            _ => refund.end + self.bounds.refill,
        };
        refund.is_open =
            (back < owed || keeps_its_time) && level.debt > back && matters_until > now;
        if back > 0 && level.debt > 0 {
            level.debt = level.debt.saturating_sub(back + unused_pause);
            usage.state = self.state(level);
        }
    }

    /// Debt is kept in permits, as far as the slower policy pays that off within both policies'
    /// refill times. Debt beyond that is kept as a time. So a change to a much slower rate leaves
    /// no long wait, and changing straight back restores the same debt. By way of a third policy,
    /// debt that was kept as a time can come back as fewer permits.
    fn migrate(&self, old: &Self, usage: &Usage, now: Nanos) -> Usage {
        let debt = old.level(usage.state, now).debt;
        let rate = |bucket: &Self| {
            let period = bucket.bounds.period;
            (bucket.units.tick_at(period) / bucket.permit) as f64 / period.0 as f64
        };
        let (slow, fast) = if rate(self) < rate(old) {
            (self, old)
        } else {
            (old, self)
        };
        let mut slow_size = slow.bounds.max_cost as f64;
        if self.is_leaky {
            // A large capacity must not justify a long wait, so it counts as one period's worth.
            slow_size = slow_size.min(rate(slow) * slow.bounds.period.0 as f64 + 0.5);
        }
        // This is infinite for equal rates. It is only a threshold, so it need not be exact.
        let most_in_permits = slow_size / (1.0 - rate(slow) / rate(fast));
        let in_permits = debt.min(old.units_in(most_in_permits as u64));
        let as_time = old
            .units
            .start_of(debt - in_permits)
            .min(self.bounds.max_delay);
        let debt = (u128::from(in_permits) * u128::from(self.permit)).div_ceil(old.permit.into())
            + u128::from(self.units.round_up(as_time));
        let debt = debt.try_into().unwrap_or(u64::MAX);
        self.with_debt(self.level(State::FRESH, now), debt).into()
    }

    #[inline]
    fn merge(&self, floor: &Usage, other: &Usage, now: Nanos) -> Option<Usage> {
        let debt = |usage: &Usage| self.level(usage.state, now).debt;
        (debt(other) > debt(floor)).then(|| other.state.into())
    }

    fn export(&self, usage: &Usage, now: Nanos) -> Vec<Spent> {
        let level = self.level(usage.state, now);
        // The debt counts from the start of the current unit, which may be 2 ns before now.
        let latest = now + self.units.start_of(level.debt);
        let is_paid = |time: &Nanos| self.units_until(level, *time) >= level.debt;
        let sooner = [2, 1].map(|by| latest.since(Nanos(by)).max(now));
        let until = sooner.into_iter().find(is_paid).unwrap_or(latest);
        // Above a permit a nanosecond, that time pays for a few more than were taken.
        let count = (self.units_until(level, until) - level.debt) / self.permit;
        vec![Spent { until, count }]
    }

    fn import(&self, spent: &[Spent], now: Nanos, _: bool) -> Usage {
        let (level, last) = (self.level(State::FRESH, now), spent[spent.len() - 1]);
        let rounded_up = self.units_until(level, last.until.since(Nanos(1))) + 1;
        let paid = self.units_until(level, last.until).max(rounded_up);
        self.with_debt(level, paid.saturating_sub(self.units_in(last.count)))
            .into()
    }
}
