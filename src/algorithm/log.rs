//! The sliding log and the sliced window, which is a log whose ticks are slices.
//!
//! Calls in one tick share an entry. The state is the newest entry, `low bits of its tick |
//! its place in the ring | low bits of its running total`, and a [`History`] has the older ones.
//!
//! The history can change under a reader, who then throws its answer away. So nothing here may
//! panic or loop on entries that make no sense, and the arithmetic wraps.

use super::word::Field;
use super::{Algorithm, Booking, Request, Standing, State, end_under};
use crate::policy::Rate;
use crate::time::{Grid, Moment, Nanos};

/// Up to this amount a log has an entry for every permit, and so needs no coarse tick.
pub(crate) const EXACT_AMOUNT: u64 = 10_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Log {
    amount: u64,
    grid: Grid,
    /// Ticks in a period.
    length: u64,
    sliced: bool,
    total: Field,
    place: Field,
    expiry: Field,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// The tick at whose start its permits come back.
    pub expiry: u64,
    /// The permits in this entry and all before it. Wraps.
    pub total: u64,
}

/// The entries behind the newest, in a ring of [`Log::places`] places that starts out zeroed.
pub(crate) trait History {
    fn entry(&self, place: u64) -> Entry;

    /// A tick near the expiry of the newest entry, which is at `place`.
    fn anchor(&self, place: u64) -> u64;

    /// A guess at the place of the oldest entry that still holds permits.
    fn cursor(&self) -> u64;
}

/// What the history must be told before the state moves on to a new entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handover {
    pub place: u64,
    pub entry: Entry,
    /// For the next place, if the one there is too far behind.
    pub anchor: Option<u64>,
    pub cursor: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Held {
    now: Moment,
    newest: Entry,
    place: u64,
    count: u64,
    /// How many entries hold permits now, counting back from the newest.
    live: u64,
    /// The running total of the entry before those.
    released: u64,
}

impl Held {
    #[inline(always)]
    fn used(&self) -> u64 {
        self.newest.total.wrapping_sub(self.released)
    }
}

impl Log {
    pub fn sliced(rate: Rate, widest: u64, slices: u64) -> Self {
        Self::new(rate, widest, slices, true)
    }

    /// Takes the finest decimal tick, from a microsecond, at which the state's part of it does
    /// not come round for 32 periods.
    pub fn exact(rate: Rate, widest: u64) -> Self {
        let period = rate.nanos().0;
        let most = Field::lowest(2 * widest)
            .then(widest.max(3))
            .then_rest()
            .max
            / 32;
        let length = (3..18)
            .map(|power| 10_u64.pow(power))
            .find(|tick| period / tick <= most)
            .filter(|&tick| widest <= EXACT_AMOUNT && period.is_multiple_of(tick))
            .map_or(1000, |tick| period / tick);
        Self::new(rate, widest, length, false)
    }

    fn new(rate: Rate, widest: u64, length: u64, sliced: bool) -> Self {
        // With a bit to spare, for `has_come_round`.
        let total = Field::lowest(2 * widest);
        // A place for each entry that can be live at once, and one for the total before them.
        let place = total.then(widest.min(length + 1).max(3));
        Self {
            amount: rate.amount(),
            grid: Grid::new(rate.nanos(), length),
            length,
            sliced,
            total,
            place,
            expiry: place.then_rest(),
        }
    }

    /// The tick here at which permits come back that `old` held until `expiry`.
    pub fn expiry_after(&self, old: &Self, expiry: u64, now: Nanos) -> u64 {
        let period = |log: &Self| log.grid.start_of(log.length);
        let start = expiry.saturating_sub(old.length + u64::from(old.sliced));
        let held = (old.grid.start_of(start), old.grid.start_of(expiry));
        self.grid
            .round_up(end_under(period(self), period(old), held, now))
    }

    /// The one entry that holds `standing`'s permits for as long as any of them is held.
    pub fn summary(&self, standing: Standing, now: Nanos) -> (u64, u64) {
        (
            self.amount - standing.remaining(),
            self.grid.round_up(now + standing.reset_after()),
        )
    }

    /// What stays the same in a state while calls join its entry.
    pub fn entry_of(&self, state: State) -> (u64, u64) {
        (self.place.unpack(state), self.expiry.unpack(state))
    }

    /// The most that an entry counts. That shuts the log by itself, so more would change nothing.
    #[inline(always)]
    fn fullest(&self) -> u64 {
        self.total.max / 2
    }

    /// A power of two.
    pub fn places(&self) -> usize {
        self.place.max as usize + 1
    }

    #[inline(always)]
    pub fn over<H: History>(&self, history: H) -> LogOver<'_, H> {
        LogOver { log: self, history }
    }
}

/// A log together with its history.
#[derive(Clone, Copy)]
pub(crate) struct LogOver<'a, H> {
    log: &'a Log,
    history: H,
}

impl<H: History> LogOver<'_, H> {
    /// The entry `age` places behind the newest.
    #[inline(always)]
    fn entry(&self, held: &Held, age: u64) -> Entry {
        match age {
            0 => held.newest,
            _ => self.history.entry(held.place.wrapping_sub(age)),
        }
    }

    /// How many entries in a row, from the newest and at most `most`, pass `test`. It tries
    /// `guess` and one fewer, which in steady traffic is the answer, and then bisects.
    #[inline(always)]
    fn run(&self, held: &Held, most: u64, guess: u64, test: impl Fn(Entry) -> bool) -> u64 {
        let (mut low, mut high) = if !self.passes(held, guess, &test) {
            if self.passes(held, guess - 1, &test) {
                return guess - 1;
            }
            (0, guess - 1)
        } else if guess == most || !self.passes(held, guess + 1, &test) {
            return guess;
        } else {
            (guess + 1, most)
        };
        while low < high {
            let middle = high - (high - low) / 2;
            if self.passes(held, middle, &test) {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        low
    }

    #[inline(always)]
    fn passes(&self, held: &Held, count: u64, test: impl Fn(Entry) -> bool) -> bool {
        count == 0 || test(self.entry(held, count - 1))
    }

    #[inline(always)]
    fn outruns_anchor(&self, place: u64, expiry: u64) -> bool {
        expiry.saturating_sub(self.history.anchor(place)) > self.log.expiry.max / 16
    }

    /// Adds `count` permits that are taken in tick `start` and come back at `expiry`.
    #[inline(always)]
    fn add(&self, held: Held, count: u64, start: u64, expiry: u64) -> Held {
        let mut booked = held;
        if expiry > held.newest.expiry {
            booked.newest.expiry = expiry;
            // Refunds leave entries that are live but empty. The newest is used again, and if
            // others fill the ring, its permits are held as long as these.
            let reusable = held.count == 0 && !self.outruns_anchor(held.place, expiry);
            if !reusable && self.entry(&held, self.log.place.max - 1).expiry <= start {
                (booked.place, booked.count) = (held.place + 1, 0);
            }
        }
        let count = count.min(self.log.fullest().saturating_sub(booked.count));
        booked.count += count;
        booked.newest.total = held.newest.total.wrapping_add(count);
        booked
    }

    /// Adds permits that another log held, whether or not they fit.
    pub fn adopt(&self, held: Held, count: u64, expiry: u64) -> Held {
        let start = expiry
            .saturating_sub(self.log.length + 1)
            .max(held.now.tick);
        self.add(held, count, start, expiry)
    }

    /// The count and expiry of each entry that holds permits, oldest first. The last is the
    /// newest entry, even if that is empty.
    pub fn holdings(&self, held: Held) -> impl DoubleEndedIterator<Item = (u64, u64)> {
        (0..held.live).rev().map(move |age| {
            let entry = self.entry(&held, age);
            let before = if age == self.log.place.max {
                // What came before has left the ring, so assume the worst.
                entry.total.wrapping_sub(self.log.fullest())
            } else {
                self.entry(&held, age + 1).total
            };
            (entry.total.wrapping_sub(before), entry.expiry)
        })
    }

    /// What the history needs before `booked` can replace `held`, if it starts a new entry.
    #[inline(always)]
    pub fn handover(&self, held: Held, booked: Held) -> Option<Handover> {
        (booked.place != held.place).then(|| Handover {
            place: held.place,
            entry: held.newest,
            anchor: self
                .outruns_anchor(booked.place, booked.newest.expiry)
                .then_some(booked.newest.expiry),
            cursor: booked.place.wrapping_sub(held.live),
        })
    }

    /// Whether the state's bits of the total may have gone round to those in `held`. Within one
    /// entry only refunds make room for that, and they raise the total before it this far.
    #[inline(always)]
    pub fn has_come_round(&self, held: Held) -> bool {
        let gained = self.entry(&held, 1).total.wrapping_sub(held.newest.total);
        gained.cast_signed() > self.log.fullest().cast_signed()
    }

    /// Whether it is certain that no more than the amount is held.
    pub fn is_within(&self, held: Held) -> bool {
        held.live <= self.log.place.max && held.used() <= self.log.amount
    }

    /// Where a booking's permits are, if they are still held.
    pub fn release(&self, held: Held, booking: Booking) -> Option<Release> {
        let log = self.log;
        let age = held.place.wrapping_sub(log.place.unpack(booking.after)) & log.place.max;
        let then = log.grid.locate(booking.time).tick;
        let expiry = then + log.expiry.ahead_of(then, booking.after);
        // A period later, the place may be another entry's.
        let same = (expiry..expiry + log.length).contains(&self.entry(&held, age).expiry);
        (same && expiry > held.now.tick).then(|| self.release_from(held, age))
    }

    pub fn release_from(&self, held: Held, age: u64) -> Release {
        let (entry, before) = (self.entry(&held, age), self.entry(&held, age + 1));
        Release {
            place: held.place.wrapping_sub(age),
            total: entry.total,
            older: held.live.min(self.log.place.max).saturating_sub(age),
            latest: before.expiry.min(entry.expiry.saturating_sub(1)),
        }
    }
}

/// An entry that permits are to leave. They do when the totals of the entries before it rise, so
/// no number ever goes back, and the state need not change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Release {
    pub place: u64,
    pub total: u64,
    /// How many entries before it count.
    pub older: u64,
    /// None of those expires after this, and every entry that takes over one's place does.
    pub latest: u64,
}

impl<H: History> Algorithm for LogOver<'_, H> {
    type Usage = Held;

    #[inline(always)]
    fn unpack(&self, state: State, now: Nanos) -> Held {
        let log = self.log;
        let place = log.place.unpack(state);
        let (before, anchor) = (
            self.history.entry(place.wrapping_sub(1)),
            self.history.anchor(place),
        );
        let count = log.total.ahead_of(before.total, state);
        // The expiry is never far past its anchor, but a stalled thread's can be far before it.
        let earliest = anchor.wrapping_sub(log.expiry.max / 8 * 7);
        let mut newest = Entry {
            expiry: earliest.wrapping_add(log.expiry.ahead_of(earliest, state)),
            total: before.total.wrapping_add(count),
        };
        if count == 0 {
            // Or the calls that join a cancelled reservation would be held as long as it was.
            let lowest = anchor
                .saturating_sub(log.expiry.max / 2)
                .max(before.expiry.wrapping_add(1));
            newest.expiry = newest.expiry.min(lowest);
        }
        let now = log.grid.locate(now);
        let mut held = Held {
            now,
            newest,
            place,
            count,
            live: 0,
            released: 0,
        };
        let guess = place.wrapping_sub(self.history.cursor()).wrapping_add(1) & log.place.max;
        let places = log.place.max + 1;
        held.live = self.run(&held, places, guess, |entry| entry.expiry > now.tick);
        // Reservations can push entries out of the ring before they expire. Then nothing is free.
        held.released = if held.live == places {
            newest.total.wrapping_sub(log.amount)
        } else {
            self.entry(&held, held.live).total
        };
        held
    }

    #[inline(always)]
    fn pack(&self, held: Held) -> State {
        let log = self.log;
        log.expiry.pack(held.newest.expiry)
            | log.place.pack(held.place)
            | log.total.pack(held.newest.total)
    }

    #[inline(always)]
    fn max_cost(&self) -> u64 {
        self.log.amount
    }

    #[inline(always)]
    fn book(&self, held: Held, cost: u64) -> (Held, u64) {
        let log = self.log;
        let total = held.newest.total.wrapping_add(cost);
        let fits_after = |released: u64| total.wrapping_sub(released) <= log.amount;
        let (tick, late, delay) = if fits_after(held.released) {
            (held.now.tick, held.now.inside, 0)
        } else {
            // The call waits for the oldest entry whose expiry makes room. Each booking needs
            // at least as much to expire as the one before, so none overtakes another.
            let enough = self.run(&held, held.live, held.live, |entry| fits_after(entry.total));
            let tick = self.entry(&held, enough.saturating_sub(1)).expiry;
            (tick, false, log.grid.start_of(tick).since(held.now.time).0)
        };
        let expiry = tick.wrapping_add(log.length + u64::from(late || log.sliced));
        (self.add(held, cost, tick, expiry), delay)
    }

    #[inline(always)]
    fn max_delay(&self, request: Request) -> u64 {
        request.max_wait.min(Nanos::YEAR).0
    }

    #[inline(always)]
    fn standing(&self, held: Held) -> Standing {
        let used = held.used();
        // An entry that was booked ahead and emptied still holds whatever joins it before its time.
        let unheld = if used == 0 { self.log.length + 1 } else { 0 };
        let last = self
            .log
            .grid
            .start_of(held.newest.expiry.saturating_sub(unheld));
        Standing::whole(
            self.log.amount.saturating_sub(used),
            last.since(held.now.time),
        )
    }
}
