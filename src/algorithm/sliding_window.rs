//! The sliding window by weight.
//!
//! The state is the last window that holds a booking: `window number | previous | current`.
//! Weights are kept whole by counting a permit as one part for each nanosecond of the period.

use super::contract::{Algorithm, Booking, Bounds, Remaining, Request, Spent, Update, Usage};
use super::history::History;
use super::refund::Refund;
use super::state::{Field, Horizon, State};
use crate::policy::Rate;
use crate::time::{Grid, Moment, Nanos};

#[derive(Clone, Debug)]
pub(crate) struct SlidingWindow {
    bounds: Bounds,
    /// A tick is a window.
    grid: Grid,
    /// The most windows ahead that the state can point. Anything further is the wrapped past.
    furthest: u64,
    current: Field,
    previous: Field,
    number: Field,
}

/// The window that is open at one clock reading, or a later one that is reserved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Counts {
    now: Moment,
    number: u64,
    previous: u64,
    current: u64,
}

impl SlidingWindow {
    pub fn new(rate: Rate, widest: u64) -> Self {
        let period = rate.nanos();
        let current = Field::lowest(widest);
        let previous = current.then(widest);
        let number = previous.then_rest();
        let horizon = Horizon::new(period, period, period.times(number.max));
        Self {
            bounds: Bounds {
                max_cost: rate.amount(),
                period,
                refill: period.times(2),
                max_delay: horizon.max_delay,
            },
            grid: Grid::new(period, 1),
            furthest: horizon.furthest.0 / period.0,
            current,
            previous,
            number,
        }
    }

    #[inline(always)]
    fn counts(&self, state: State, now: Nanos) -> Counts {
        let now = self.grid.locate(now);
        let (ahead, current) = (
            self.number.ahead_of(now.tick, state),
            self.current.unpack(state),
        );
        let (number, previous, current) = if ahead <= self.furthest && state != State::FRESH {
            (now.tick + ahead, self.previous.unpack(state), current)
        } else if ahead == self.number.max {
            (now.tick, current, 0)
        } else {
            (now.tick, 0, 0)
        };
        Counts {
            now,
            number,
            previous,
            current,
        }
    }

    #[inline(always)]
    fn state(&self, counts: Counts) -> State {
        self.number.pack(counts.number)
            | self.previous.pack(counts.previous)
            | self.current.pack(counts.current)
    }

    /// Nanoseconds from now to the window's end: more than a period if it has yet to open.
    #[inline(always)]
    fn left(&self, counts: Counts) -> u64 {
        (counts.number + 1) * self.bounds.period.0 - counts.now.time.0
    }

    /// What the previous window weighs when `left` of this one remains, rounded up.
    #[inline(always)]
    fn weight(&self, previous: u64, left: u64) -> u64 {
        match previous.checked_mul(left) {
            Some(parts) => {
                let permits = self.grid.locate(Nanos(parts));
                permits.tick + u64::from(permits.inside)
            }
            None => parts(previous, left).div_ceil(self.bounds.period.0.into()) as u64,
        }
    }

    /// The number of the window that counts a refund's permits.
    fn number_of(&self, refund: &Refund, now: Nanos) -> Option<u64> {
        let (counted_at, own) = (refund.counted_at(now)?, self.grid.tick_at(refund.start));
        match refund.carried_by() {
            Some(change) if self.grid.start_of(own + 2) != refund.end => {
                let was_previous = refund.end.since(change.at) <= change.old_period;
                self.grid
                    .tick_at(counted_at)
                    .checked_sub(was_previous.into())
            }
            _ => Some(own),
        }
    }
}

#[inline]
fn parts(permits: u64, nanos: u64) -> u128 {
    u128::from(permits) * u128::from(nanos)
}

/// `parts / permits`. A 128-bit division is a call, and only a long window needs one.
#[inline]
fn nanos_in(parts: u128, permits: u64) -> u64 {
    match u64::try_from(parts) {
        Ok(parts) => parts / permits,
        Err(_) => (parts / u128::from(permits)) as u64,
    }
}

impl Algorithm for SlidingWindow {
    type View = Counts;

    const COUNT_BITS: u32 = 24;

    #[inline]
    fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    #[inline(always)]
    fn view(&self, state: State, _: &impl History, now: Nanos) -> Counts {
        self.counts(state, now)
    }

    #[inline(always)]
    fn remaining(&self, counts: Counts) -> Remaining {
        let (left, period) = (self.left(counts), self.bounds.period.0);
        let permits = if left > period {
            0
        } else {
            let used = counts.current + self.weight(counts.previous, left);
            self.bounds.max_cost.saturating_sub(used)
        };
        let reset_after = match (counts.previous, counts.current) {
            // Refunds can empty a reserved window. The limit is still shut until that opens.
            (0, 0) => left.saturating_sub(period),
            (_, 0) => left,
            _ => left + period,
        };
        Remaining::new(permits, Nanos(reset_after))
    }

    #[inline(always)]
    fn book(
        &self,
        mut counts: Counts,
        _: &impl History,
        request: Request,
    ) -> Result<Booking<Counts>, Nanos> {
        let (amount, period, cost) = (self.bounds.max_cost, self.bounds.period.0, request.cost);
        let fits_at_any_weight = counts.previous + counts.current + cost <= amount;
        let mut delay = Nanos::ZERO;
        if counts.number != counts.now.tick || !fits_at_any_weight {
            // Moves on, twice at most, while the call would not fit in a window's last nanosecond.
            let room = loop {
                let room = amount.checked_sub(counts.current + cost);
                match room.map(|permits| parts(permits, period)) {
                    Some(room) if room >= parts(counts.previous, 1) => break room,
                    _ => {
                        counts.number += 1;
                        (counts.previous, counts.current) = (counts.current, 0);
                    }
                }
            };
            let left = self.left(counts);
            // The call fits once no more than this is left of the window.
            let mut fits_for = left.min(period);
            if parts(counts.previous, fits_for) > room {
                fits_for = nanos_in(room, counts.previous);
            }
            delay = request.accept(Nanos(left - fits_for), self.bounds.max_delay)?;
        }
        counts.current += cost;
        Ok(Booking {
            after: counts,
            update: Update::State(self.state(counts)),
            delay,
        })
    }

    /// The state has only the last two windows. A refund for an earlier one stays open until the
    /// later ones are cancelled. So does the refund of the call that opened a reserved window,
    /// because it alone knows the counts before that.
    fn refund(&self, usage: &mut Usage, now: Nanos, refund: &mut Refund) {
        let mut counts = self.counts(usage.state, now);
        let Some(own) = self.number_of(refund, now) else {
            refund.is_open = false;
            return;
        };
        match counts.number.wrapping_sub(own) {
            0 => refund.take_from(&mut counts.current),
            1 => refund.take_from(&mut counts.previous),
            _ => {
                refund.is_open = counts.number > counts.now.tick;
                return;
            }
        }
        let before = refund.before.map(|before| self.counts(before, now));
        let earlier = before.filter(|before| before.number < own);
        refund.is_open = earlier.is_some();
        if let Some(mut earlier) = earlier.filter(|_| counts.number == own && counts.current == 0) {
            if earlier.number + 1 == own {
                earlier.current = counts.previous;
            }
            (counts, refund.is_open) = (earlier, false);
        }
        usage.state = self.state(counts);
    }

    /// Under another period the current count stays current, and the previous one is scaled so
    /// that it weighs now what it did.
    fn migrate(&self, old: &Self, usage: &Usage, now: Nanos) -> Usage {
        let was = old.counts(usage.state, now);
        let mut counts = Counts {
            now: self.grid.locate(now),
            ..was
        };
        if self.bounds.period != old.bounds.period {
            let old_period = old.bounds.period;
            counts.number = self.grid.tick_at(old_period.times(was.number).max(now));
            let left = self.left(counts).min(self.bounds.period.0);
            let weight = old.weight(was.previous, old.left(was).min(old_period.0));
            let previous = (parts(weight, self.bounds.period.0) / u128::from(left))
                .min(self.previous.max.into());
            counts.previous = previous as u64;
            // What the previous count cannot hold goes in the current one, and so do the windows
            // on the way to a reserved one.
            counts.current += weight.saturating_sub(self.weight(counts.previous, left))
                + (was.number - was.now.tick) * old.bounds.max_cost;
        }
        counts.number = counts
            .number
            .min(self.grid.tick_at(now + self.bounds.max_delay));
        counts.previous = counts.previous.min(self.previous.max);
        counts.current = counts.current.min(self.current.max);
        self.state(counts).into()
    }

    fn merge(&self, floor: &Usage, other: &Usage, now: Nanos) -> Option<Usage> {
        let [floor, other] = [floor, other].map(|usage| self.counts(usage.state, now));
        let (earlier, mut merged) = if other.number > floor.number {
            (floor, other)
        } else {
            (other, floor)
        };
        match merged.number - earlier.number {
            0 => {
                merged.previous = merged.previous.max(earlier.previous);
                merged.current = merged.current.max(earlier.current);
            }
            1 => merged.previous = merged.previous.max(earlier.current),
            _ => {}
        }
        (merged != floor).then(|| self.state(merged).into())
    }

    fn export(&self, usage: &Usage, now: Nanos) -> Vec<Spent> {
        let counts = self.counts(usage.state, now);
        let spent = |windows, count| Spent {
            until: self.grid.start_of(counts.number + windows),
            count,
        };
        vec![spent(1, counts.previous), spent(2, counts.current)]
    }

    /// Rounding up to another grid can turn the open window into a reserved one, which would shut
    /// out even a light user. What it weighs now then counts as just taken instead.
    fn import(&self, spent: &[Spent], now: Nanos, is_continuous: bool) -> Usage {
        let (period, last) = (self.bounds.period, spent[spent.len() - 1]);
        let (end, previous, current) = match spent {
            _ if last.until <= now + period => (last.until, last.count, 0),
            [.., before, _] => (last.until.since(period), before.count, last.count),
            _ => (last.until.since(period), 0, last.count),
        };
        let (number, left) = (self.grid.round_up(end) - 1, end.since(now));
        let now = self.grid.locate(now);
        let (number, previous, current) = if is_continuous && left <= period && number > now.tick {
            (now.tick, 0, current + self.weight(previous, left.0))
        } else {
            (number, previous, current)
        };
        let counts = Counts {
            now,
            number,
            previous: previous.min(self.previous.max),
            current: current.min(self.current.max),
        };
        self.state(counts).into()
    }
}
