//! The fixed window, opened by a call or aligned to the clock.
//!
//! The state is the last window that holds a booking: `end tick | opened late | used`.

use super::word::{Field, Horizon};
use super::{Algorithm, Carried, Refund, Request, Standing, State, end_under};
use crate::policy::Rate;
use crate::time::{Grid, Moment, Nanos};

#[derive(Clone, Copy, Debug)]
pub(crate) struct FixedWindow {
    amount: u64,
    grid: Grid,
    /// Ticks in a window. An aligned window is one tick.
    length: u64,
    /// The most ticks ahead that a window can end. Anything further is the wrapped past.
    reach: u64,
    pub(super) ahead: Nanos,
    used: Field,
    late: Field,
    end: Field,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    now: Moment,
    end: u64,
    /// It opened inside a tick, so its end was rounded up and it is one tick longer. Without
    /// this, a window just opened would look like one reserved for the next tick.
    late: bool,
    used: u64,
}

impl FixedWindow {
    pub fn aligned(rate: Rate, widest: u64) -> Self {
        Self::new(rate, 1, Field::lowest(widest))
    }

    /// Takes the finest decimal tick that does not wrap, but at least 1,000 to a window.
    pub fn anchored(rate: Rate, widest: u64) -> Self {
        let (period, used) = (rate.nanos(), Field::lowest(widest));
        let finest = Horizon::ample_wrap(period).0 / used.then(1).then_rest().max;
        let tick = 10_u64.pow((finest.max(1).ilog10() + 1).min((period.0 / 1000).ilog10()));
        let divides = period.0.is_multiple_of(tick);
        Self::new(rate, if divides { period.0 / tick } else { 1000 }, used)
    }

    fn new(rate: Rate, length: u64, used: Field) -> Self {
        let late = used.then((length > 1).into());
        let (period, end) = (rate.nanos(), late.then_rest());
        let grid = Grid::new(period, length);
        let horizon = Horizon::new(period, period, period.times(end.max / length));
        Self {
            amount: rate.amount(),
            grid,
            length,
            reach: grid.locate(horizon.reach).tick + 2,
            ahead: horizon.ahead,
            used,
            late,
            end,
        }
    }

    #[inline(always)]
    fn opening(&self, window: Window) -> u64 {
        window
            .end
            .saturating_sub(self.length + u64::from(window.late))
    }

    /// Only into the window that the permits came from.
    pub fn refund(&self, state: State, now: Nanos, refund: Refund) -> State {
        let (mut window, booking) = (self.unpack(state, now), refund.booking);
        if window.used == 0 || window.end != self.unpack(booking.after, booking.time).end {
            return state;
        }
        window.used = window.used.saturating_sub(refund.amount);
        if window.used == 0 && self.opening(window) > window.now.tick {
            // The reserved window is gone, and the one before it is the last again. Only the
            // call that moved on from that one knows how full it was.
            let earlier = self.unpack(booking.before, now);
            if earlier.used == 0 || earlier.end < window.end {
                return self.pack(earlier);
            }
            (window.end, window.late, window.used) = (window.end - self.length, false, self.amount);
        }
        self.pack(window)
    }

    pub fn carry(&self, old: &Self, state: State, now: Nanos) -> Carried {
        let (was, mut window) = (old.unpack(state, now), self.unpack(State::FRESH, now));
        if was.used == 0 {
            return Ok(State::FRESH);
        }
        let reserved = old.opening(was).saturating_sub(was.now.tick);
        let (period, old_period) = (
            self.grid.start_of(self.length),
            old.grid.start_of(old.length),
        );
        let opened = old.grid.start_of(old.opening(was));
        window.used = was.used;
        if self.length > 1 {
            window.end = self.grid.round_up(end_under(
                period,
                old_period,
                (opened, old.grid.start_of(was.end)),
                now,
            ));
            window.late = reserved == 0 && window.end > window.now.tick + self.length;
        } else {
            window.end = self.grid.locate(opened.max(now)).tick + 1;
            if period != old_period {
                // The windows on the way to a reserved one may fall in the same new one.
                window.used = self.used.max.min(
                    was.used
                        .saturating_add(reserved.saturating_mul(old.used.max)),
                );
            }
        }
        let last = self.grid.round_up(now + self.ahead + period);
        if window.end > last {
            return Err(self.pack(Window {
                end: last,
                ..window
            }));
        }
        Ok(self.pack(window))
    }
}

impl Algorithm for FixedWindow {
    type Usage = Window;

    #[inline(always)]
    fn unpack(&self, state: State, now: Nanos) -> Window {
        let now = self.grid.locate(now);
        let (used, left) = (self.used.unpack(state), self.end.ahead_of(now.tick, state));
        let (left, late, used) = if used > 0 && (1..=self.reach).contains(&left) {
            (left, self.late.unpack(state) == 1, used)
        } else {
            let late = now.inside && self.length > 1;
            (self.length + u64::from(late), late, 0)
        };
        let end = now.tick + left;
        Window {
            now,
            end,
            late,
            used,
        }
    }

    #[inline(always)]
    fn pack(&self, window: Window) -> State {
        self.end.pack(window.end) | self.late.pack(window.late.into()) | self.used.pack(window.used)
    }

    #[inline(always)]
    fn max_cost(&self) -> u64 {
        self.amount
    }

    #[inline(always)]
    fn book(&self, mut window: Window, cost: u64) -> (Window, u64) {
        window.used += cost;
        if window.used > self.amount {
            (window.end, window.late, window.used) = (window.end + self.length, false, cost);
        }
        let opening = self.opening(window);
        if opening <= window.now.tick {
            return (window, 0);
        }
        (window, self.grid.start_of(opening).since(window.now.time).0)
    }

    #[inline(always)]
    fn max_delay(&self, request: Request) -> u64 {
        request.max_wait.min(self.ahead).0
    }

    #[inline(always)]
    fn standing(&self, window: Window) -> Standing {
        if window.used == 0 {
            return Standing::whole(self.amount, Nanos::ZERO);
        }
        let open = self.opening(window) <= window.now.tick;
        let remaining = if open {
            self.amount.saturating_sub(window.used)
        } else {
            0
        };
        Standing::whole(
            remaining,
            self.grid.start_of(window.end).since(window.now.time),
        )
    }
}
