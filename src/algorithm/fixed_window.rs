//! The fixed window, opened by a call or aligned to the clock.
//!
//! The state is the last window that holds a booking: `end tick | opened late | used`.

use super::contract::{
    Algorithm, Booking, Bounds, Remaining, Request, Spent, Update, Usage, grace,
};
use super::history::History;
use super::refund::Refund;
use super::state::{Field, Horizon, State};
use crate::policy::Rate;
use crate::time::{Grid, Moment, Nanos};

/// Time cut into numbered ticks, which need not be equally long. The first three methods are as on
/// [`Grid`].
pub(crate) trait Ticks {
    fn locate(&self, time: Nanos) -> Moment;

    fn tick_at(&self, time: Nanos) -> u64;

    fn start_of(&self, tick: u64) -> Nanos;

    /// The end of the first window that ends at `end` or later and has any time in it. A zone that
    /// crosses the date line skips a day, whose permits must not be booked.
    #[inline(always)]
    fn skip_empty(&self, end: u64) -> u64 {
        end
    }

    /// Whether periods of the same length start at the same times on both.
    fn is_in_phase_with(&self, _other: &Self) -> bool {
        true
    }

    /// The time `count` periods after `time`.
    fn after_periods(&self, time: Nanos, period: Nanos, count: u64) -> Nanos {
        time + period.times(count)
    }
}

impl Ticks for Grid {
    #[inline(always)]
    fn locate(&self, time: Nanos) -> Moment {
        Grid::locate(self, time)
    }

    #[inline(always)]
    fn tick_at(&self, time: Nanos) -> u64 {
        Grid::tick_at(self, time)
    }

    #[inline(always)]
    fn start_of(&self, tick: u64) -> Nanos {
        Grid::start_of(self, tick)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct FixedWindow<T = Grid> {
    bounds: Bounds,
    grid: T,
    /// Ticks in a window. An aligned window is one tick.
    length: u64,
    /// The most ticks ahead that a window can end. Anything further is the wrapped past.
    furthest: u64,
    used: Field,
    late: Field,
    end: Field,
}

#[derive(Clone, Copy, Debug, PartialEq)]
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
        let grid = Grid::new(rate.nanos(), length);
        Self::on(grid, rate, rate.nanos(), length, used, |span| {
            grid.tick_at(span)
        })
    }
}

impl<T: Ticks> FixedWindow<T> {
    /// A window of `length` ticks, which lasts at most `refill`. `ticks_in` tells how many whole
    /// ticks a span can hold.
    pub(super) fn on(
        grid: T,
        rate: Rate,
        refill: Nanos,
        length: u64,
        used: Field,
        ticks_in: impl FnOnce(Nanos) -> u64,
    ) -> Self {
        let late = used.then((length > 1).into());
        let (period, end) = (rate.nanos(), late.then_rest());
        let horizon = Horizon::new(period, refill, period.times(end.max / length));
        Self {
            bounds: Bounds {
                max_cost: rate.amount(),
                period,
                refill,
                max_delay: horizon.max_delay,
            },
            grid,
            length,
            furthest: ticks_in(horizon.furthest) + 2,
            used,
            late,
            end,
        }
    }

    /// If no window holds a booking, this is the one that a call would open.
    #[inline(always)]
    fn window(&self, state: State, now: Nanos) -> Window {
        let now = self.grid.locate(now);
        let left = self.end.ahead_of(now.tick, state);
        let (left, late, used) = if state != State::FRESH && (1..=self.furthest).contains(&left) {
            (left, self.late.unpack(state) == 1, self.used.unpack(state))
        } else {
            let late = now.inside && self.length > 1;
            (self.length + u64::from(late), late, 0)
        };
        Window {
            now,
            end: now.tick + left,
            late,
            used,
        }
    }

    #[inline(always)]
    fn state(&self, window: Window) -> State {
        self.end.pack(window.end) | self.late.pack(window.late.into()) | self.used.pack(window.used)
    }

    #[inline(always)]
    fn opening(&self, window: Window) -> u64 {
        window
            .end
            .saturating_sub(self.length + u64::from(window.late))
    }

    #[inline(always)]
    fn is_open(&self, window: Window) -> bool {
        self.opening(window) <= window.now.tick
    }

    /// How many windows `used` permits fill. It is more than one only after a change of policy.
    fn windows_for(&self, used: u64) -> u64 {
        used.div_ceil(self.bounds.max_cost).max(1)
    }

    /// The end of a window that a call opened under `old`, if its period changes `now`.
    ///
    /// The window keeps its opening, so that changing back and forth cannot keep it from ending.
    /// Under a shorter period it lasts for as many periods as its count fills.
    fn end_after_change(&self, old: &Self, was: Window, now: Nanos) -> Nanos {
        let (end, period) = (old.grid.start_of(was.end), self.bounds.period);
        let opening = end.since(old.bounds.period.times(old.windows_for(was.used)));
        if period > old.bounds.period {
            end.max(opening + period)
        } else {
            let filled = opening + period.times(self.windows_for(was.used));
            end.min(filled.max(now + grace(period)))
        }
    }
}

impl<T: Ticks> Algorithm for FixedWindow<T> {
    type View = Window;

    #[inline]
    fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    #[inline(always)]
    fn view(&self, state: State, _: &impl History, now: Nanos) -> Window {
        self.window(state, now)
    }

    #[inline(always)]
    fn remaining(&self, window: Window) -> Remaining {
        let (permits, busy_until) = match (self.is_open(window), window.used) {
            (true, 0) => return Remaining::new(self.bounds.max_cost, Nanos::ZERO),
            (true, used) => (self.bounds.max_cost.saturating_sub(used), window.end),
            (false, 0) => (0, self.opening(window)),
            (false, _) => (0, window.end),
        };
        Remaining::new(
            permits,
            self.grid.start_of(busy_until).since(window.now.time),
        )
    }

    #[inline(always)]
    fn book(
        &self,
        mut window: Window,
        _: &impl History,
        request: Request,
    ) -> Result<Booking<Window>, Nanos> {
        window.used += request.cost;
        if window.used > self.bounds.max_cost {
            (window.end, window.late, window.used) =
                (window.end + self.length, false, request.cost);
        }
        let mut delay = Nanos::ZERO;
        if !self.is_open(window) {
            let opening = self.grid.start_of(self.opening(window));
            delay = request.accept(opening.since(window.now.time), self.bounds.max_delay)?;
            window.end = self.grid.skip_empty(window.end);
        }
        Ok(Booking {
            after: window,
            update: Update::State(self.state(window)),
            delay,
        })
    }

    /// The state has only the last window. A refund for an earlier one stays open until the later
    /// ones are cancelled. So does the refund of the call that opened a reserved window, because
    /// it alone knows how full the window before was.
    fn refund(&self, usage: &mut Usage, now: Nanos, refund: &mut Refund) {
        let mut window = self.window(usage.state, now);
        let is_reserved = !self.is_open(window);
        let Some(time) = refund.counted_at(now) else {
            refund.is_open = false;
            return;
        };
        let is_own = (self.opening(window)..window.end).contains(&self.grid.tick_at(time))
            || self.grid.start_of(window.end) == refund.end;
        if !is_own {
            refund.is_open = is_reserved;
            return;
        }
        refund.take_from(&mut window.used);
        let is_earlier = |before: &State| {
            let before = self.window(*before, now);
            is_reserved && (before.end < window.end || self.is_open(before))
        };
        let earlier = refund.before.filter(is_earlier);
        refund.is_open = earlier.is_some() && window.used > 0;
        usage.state = match earlier {
            Some(earlier) if window.used == 0 => earlier,
            // An emptied window ends now. It is stored as full, so that a call that stalled with an
            // earlier clock reading cannot book in it.
            None if window.used == 0 && !is_reserved => self.state(Window {
                end: window.now.tick,
                used: self.bounds.max_cost,
                ..window
            }),
            _ => self.state(window),
        };
    }

    fn has_periods_of(&self, old: &Self) -> bool {
        self.bounds.period == old.bounds.period && self.grid.is_in_phase_with(&old.grid)
    }

    fn after_periods(&self, time: Nanos, count: u64) -> Nanos {
        self.grid.after_periods(time, self.bounds.period, count)
    }

    fn migrate(&self, old: &Self, usage: &Usage, now: Nanos) -> Usage {
        let (was, mut window) = (old.window(usage.state, now), self.window(State::FRESH, now));
        let is_same_period = self.has_periods_of(old);
        let end = if is_same_period {
            old.grid.start_of(was.end)
        } else if self.length > 1 {
            self.end_after_change(old, was, now)
        } else {
            old.grid.start_of(old.opening(was)).max(now) + Nanos(1)
        };
        let last = now + self.bounds.max_delay + self.bounds.period;
        window.end = self.grid.tick_at(end.min(last).since(Nanos(1))) + 1;
        window.late =
            self.length > 1 && old.is_open(was) && window.end > window.now.tick + self.length;
        window.used = was.used;
        let reserved_ticks = old.opening(was).saturating_sub(was.now.tick);
        if !is_same_period && reserved_ticks > 0 && was.used <= old.bounds.max_cost {
            // The windows on the way to a reserved one may fall in the same new one.
            let on_the_way = reserved_ticks.div_ceil(old.length);
            window.used += on_the_way
                .saturating_mul(old.bounds.max_cost)
                .min(self.used.max);
        }
        window.used = window.used.min(self.used.max);
        self.state(window).into()
    }

    /// A key that comes back joins the floor's window, which may end just after its own last one
    /// did. Three of its windows would then meet in one period. So the floor's window opens no
    /// earlier than the eviction that starts it, and counts every window that ends inside it, even
    /// one that is over.
    fn left_on_eviction(&self, key: Usage, floor: impl FnOnce() -> Usage, now: Nanos) -> Usage {
        if self.length == 1 {
            return key;
        }
        let [mut joined, own] = [floor().state, key.state].map(|state| self.window(state, now));
        let is_idle = |window| self.remaining(window).is_idle();
        let opening = self.opening(joined);
        if own.end > joined.end && !is_idle(own) {
            return key;
        }
        let ends_inside = !is_idle(joined)
            && key.state != State::FRESH
            && (1..=joined.end - opening).contains(&self.end.ahead_of(opening, key.state));
        if is_idle(own) && !ends_inside {
            return Usage::default();
        }
        joined.used = joined.used.max(self.used.unpack(key.state));
        self.state(joined).into()
    }

    fn merge(&self, floor: &Usage, other: &Usage, now: Nanos) -> Option<Usage> {
        let [floor, other] = [floor, other].map(|usage| self.window(usage.state, now));
        let is_idle = |window: Window| window.used == 0 && self.is_open(window);
        let (earlier, mut merged) = match (is_idle(floor), is_idle(other)) {
            (_, true) => return None,
            (true, _) => return Some(self.state(other).into()),
            _ if other.end > floor.end => (floor, other),
            _ => (other, floor),
        };
        if earlier.end > self.opening(merged) {
            merged.used = merged.used.max(earlier.used);
        }
        (merged != floor).then(|| self.state(merged).into())
    }

    fn export(&self, usage: &Usage, now: Nanos) -> Vec<Spent> {
        let window = self.window(usage.state, now);
        let spent = |tick, count| Spent {
            until: self.grid.start_of(tick),
            count,
        };
        let shut = (!self.is_open(window)).then(|| spent(self.opening(window), 0));
        shut.into_iter()
            .chain([spent(window.end, window.used)])
            .collect()
    }

    fn import(&self, spent: &[Spent], now: Nanos, _: bool) -> Usage {
        let (mut window, last) = (self.window(State::FRESH, now), spent[spent.len() - 1]);
        let opens_by = match spent {
            [shut, _, ..] => self.grid.tick_at(shut.until),
            _ => window.now.tick,
        };
        window.end = self.grid.tick_at(last.until.since(Nanos(1))) + 1;
        window.late = self.length > 1 && window.end > opens_by + self.length;
        window.used = last.count.min(self.used.max);
        self.state(window).into()
    }
}
