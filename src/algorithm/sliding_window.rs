//! The sliding window by weight.
//!
//! The state is the last window that holds a booking: `window number | previous | current`.
//! Weights are kept whole by counting a permit as one part for each nanosecond of the period.

use super::word::{Field, Horizon};
use super::{Algorithm, Carried, Refund, Request, Standing, State};
use crate::policy::Rate;
use crate::time::{Grid, Moment, Nanos, Pace, Wide};

#[derive(Clone, Copy, Debug)]
pub(crate) struct SlidingWindow {
    amount: u64,
    period: Nanos,
    grid: Grid,
    /// The most windows ahead that the state can point. Anything further is the wrapped past.
    reach: u64,
    pub(super) ahead: Nanos,
    current: Field,
    previous: Field,
    number: Field,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    now: Moment,
    number: u64,
    previous: u64,
    current: u64,
}

impl SlidingWindow {
    pub fn new(rate: Rate, widest: u64) -> Self {
        let (amount, period) = (rate.amount(), rate.nanos());
        let current = Field::lowest(widest);
        let previous = current.then(widest);
        let number = previous.then_rest();
        let horizon = Horizon::new(period, period, period.times(number.max));
        Self {
            amount,
            period,
            grid: Grid::new(period, 1),
            reach: horizon.reach.0 / period.0,
            ahead: horizon.ahead,
            current,
            previous,
            number,
        }
    }

    /// Nanoseconds from now to the window's end: more than a period if it has yet to open.
    #[inline(always)]
    fn left(&self, counts: Counts) -> u64 {
        (counts.number + 1) * self.period.0 - counts.now.time.0
    }

    /// Only into the window that the permits came from, which may by now be the previous one.
    pub fn refund(&self, state: State, now: Nanos, refund: Refund) -> State {
        let (mut counts, booking) = (self.unpack(state, now), refund.booking);
        if state == booking.after && refund.amount == booking.cost {
            return booking.before;
        }
        let count = match counts
            .number
            .wrapping_sub(self.unpack(booking.after, booking.time).number)
        {
            0 => &mut counts.current,
            1 => &mut counts.previous,
            _ => return state,
        };
        *count = count.saturating_sub(refund.amount);
        self.pack(counts)
    }

    /// Under another period, all that weighs now becomes the current window's.
    pub fn carry(&self, old: &Self, state: State, now: Nanos) -> Carried {
        let mut counts = old.unpack(state, now);
        if counts.previous + counts.current == 0 && counts.number == counts.now.tick {
            return Ok(State::FRESH);
        }
        if self.period != old.period {
            let weight = parts(counts.previous, old.left(counts).min(old.period.0))
                .div_ceil(old.period.0.into());
            let on_the_way = (counts.number - counts.now.tick) * old.current.max;
            counts.current = self
                .current
                .max
                .min(counts.current + weight as u64 + on_the_way);
            counts.previous = 0;
            counts.number = self
                .grid
                .locate(old.period.times(counts.number).max(now))
                .tick;
        }
        let last = self.grid.locate(now + self.ahead).tick;
        if counts.number > last {
            return Err(self.pack(Counts {
                number: last,
                ..counts
            }));
        }
        Ok(self.pack(counts))
    }
}

#[inline(always)]
fn parts(permits: u64, nanos: u64) -> u128 {
    u128::from(permits) * u128::from(nanos)
}

impl Algorithm for SlidingWindow {
    type Usage = Counts;

    #[inline(always)]
    fn unpack(&self, state: State, now: Nanos) -> Counts {
        let now = self.grid.locate(now);
        let (ahead, current) = (
            self.number.ahead_of(now.tick, state),
            self.current.unpack(state),
        );
        let (number, previous, current) = if ahead <= self.reach && state != State::FRESH {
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
    fn pack(&self, counts: Counts) -> State {
        self.number.pack(counts.number)
            | self.previous.pack(counts.previous)
            | self.current.pack(counts.current)
    }

    #[inline(always)]
    fn max_cost(&self) -> u64 {
        self.amount
    }

    #[inline(always)]
    fn book(&self, mut counts: Counts, cost: u64) -> (Counts, u64) {
        if counts.number == counts.now.tick
            && counts.previous + counts.current + cost <= self.amount
        {
            // It fits whatever the weight.
            counts.current += cost;
            return (counts, 0);
        }
        // Moves on, twice at most, while the call would not fit in a window's last nanosecond.
        let room = loop {
            let room = self.amount.checked_sub(counts.current + cost);
            match room.map(|permits| parts(permits, self.period.0)) {
                Some(room) if room >= parts(counts.previous, 1) => break room,
                _ => {
                    (counts.number, counts.previous, counts.current) =
                        (counts.number + 1, counts.current, 0)
                }
            }
        };
        counts.current += cost;
        let left = self.left(counts);
        let open_for = left.min(self.period.0);
        if parts(counts.previous, open_for) <= room {
            return (counts, left - open_for);
        }
        // The call fits once no more than this is left of the window.
        let fits_for = (room / u128::from(counts.previous)) as u64;
        (counts, left - fits_for)
    }

    #[inline(always)]
    fn max_delay(&self, request: Request) -> u64 {
        request.max_wait.min(self.ahead).0
    }

    #[inline(always)]
    fn standing(&self, counts: Counts) -> Standing {
        let room = parts(self.amount.saturating_sub(counts.current), self.period.0);
        let left = self.left(counts);
        let spare = room.saturating_sub(parts(counts.previous, left));
        Standing {
            spare: Wide::new(if left > self.period.0 { 0 } else { spare }),
            parts_per_permit: self.period.0,
            until_new: match (counts.previous, counts.current) {
                // Refunds can empty a reserved window, which still stands for those before it.
                (0, 0) => left.saturating_sub(self.period.0),
                (_, 0) => left,
                _ => left + self.period.0,
            },
            pace: Pace::NANOS,
        }
    }
}
