//! The calendar window, which is an aligned window whose ticks are days, weeks, months or years.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::fixed_window::{FixedWindow, Ticks};
use super::state::{Field, State};
use crate::policy::{Calendar, Rate};
use crate::sync::AtomicU64;
use crate::time::{Moment, Nanos};

/// Every zone's offset has been whole quarters of an hour since 1980. A window that does not start
/// and end on one is never cached.
const QUARTER: Nanos = Nanos::MINUTE.times(15);
const START: Field = Field::new(0, 24);
const LENGTH: Field = Field::new(24, 16);
const TICK: Field = Field::new(40, 20);

/// One window of the calendar.
#[derive(Clone, Copy, PartialEq)]
struct Extent {
    tick: u64,
    start: Nanos,
    length: Nanos,
}

impl Extent {
    fn pack(self) -> State {
        TICK.pack(self.tick)
            | LENGTH.pack(self.length.0 / QUARTER.0)
            | START.pack(self.start.0 / QUARTER.0)
    }

    #[inline(always)]
    fn unpack(word: State) -> Self {
        Self {
            tick: TICK.unpack(word),
            start: Nanos(START.unpack(word) * QUARTER.0),
            length: Nanos(LENGTH.unpack(word) * QUARTER.0),
        }
    }

    #[inline(always)]
    fn contains(self, time: Nanos) -> bool {
        time.0.wrapping_sub(self.start.0) < self.length.0
    }
}

/// A calendar that remembers the window of the last call, so that the next needs no arithmetic.
pub(crate) struct CalendarTicks {
    calendar: Calendar,
    /// A packed [`Extent`]. Each value that it ever holds is a whole, true fact about the
    /// calendar, so an old one does no harm and `Relaxed` is enough. Zero says that window 0 is
    /// over at time zero.
    cache: AtomicU64,
}

impl CalendarTicks {
    fn new(calendar: Calendar) -> Self {
        let cache = AtomicU64::new(0);
        Self { calendar, cache }
    }

    #[inline(always)]
    fn cached(&self) -> Extent {
        Extent::unpack(State(self.cache.load(Relaxed)))
    }

    #[cold]
    #[inline(never)]
    fn find_and_cache(&self, time: Nanos) -> u64 {
        let tick = self.calendar.window_at(time);
        let start = self.calendar.start_of(tick);
        let length = self.calendar.start_of(tick + 1).since(start);
        let extent = Extent {
            tick,
            start,
            length,
        };
        if Extent::unpack(extent.pack()) == extent {
            self.cache.store(extent.pack().0, Relaxed);
        }
        tick
    }
}

impl Ticks for CalendarTicks {
    #[inline(always)]
    fn locate(&self, time: Nanos) -> Moment {
        let cached = self.cached();
        let tick = if cached.contains(time) {
            cached.tick
        } else {
            self.find_and_cache(time)
        };
        // Only a window of several ticks asks whether a reading is inside one.
        let inside = false;
        Moment { time, tick, inside }
    }

    /// This is asked about other times than the present, so it leaves the cache as it is.
    fn tick_at(&self, time: Nanos) -> u64 {
        match self.cached() {
            cached if cached.contains(time) => cached.tick,
            _ => self.calendar.window_at(time),
        }
    }

    #[inline(always)]
    fn start_of(&self, tick: u64) -> Nanos {
        match self.cached() {
            cached if tick == cached.tick + 1 => Nanos(cached.start.0 + cached.length.0),
            _ => self.calendar.start_of(tick),
        }
    }

    #[inline(never)]
    fn skip_empty(&self, end: u64) -> u64 {
        self.tick_at(self.start_of(end - 1)) + 1
    }

    fn is_in_phase_with(&self, other: &Self) -> bool {
        self.calendar == other.calendar
    }

    fn after_periods(&self, time: Nanos, _: Nanos, count: u64) -> Nanos {
        time.max(self.start_of(self.tick_at(time).saturating_add(count)))
    }
}

impl Clone for CalendarTicks {
    fn clone(&self) -> Self {
        Self::new(self.calendar)
    }
}

impl fmt::Debug for CalendarTicks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.calendar.fmt(f)
    }
}

impl FixedWindow<CalendarTicks> {
    pub fn calendar(amount: u64, calendar: Calendar, widest: u64) -> Self {
        let rate = Rate::new(amount, calendar.longest().into());
        let refill = calendar.longest() + calendar.clock_change();
        let ticks_in = |span| calendar.most_windows_in(span);
        let ticks = CalendarTicks::new(calendar);
        Self::on(ticks, rate, refill, 1, Field::lowest(widest), ticks_in)
    }
}
