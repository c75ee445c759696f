//! What a log makes of a state and a history.
//!
//! The history can change under a reader, who then throws its answer away. So nothing here may
//! panic or loop on entries that make no sense, and the arithmetic wraps.

use super::{Entry, Handover, History, Log, Release};
use crate::algorithm::{Algorithm, Booking, Request, Standing, State};
use crate::time::{Moment, Nanos};

/// Leaves the ticks room to add. Reaching it takes 70,000 resets that are each booked a year ahead.
const MOST_SKIPPED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Held {
    /// Its tick is the log's own, like every other here.
    now: Moment,
    skipped: u64,
    newest: Entry,
    place: u64,
    /// What the newest entry held before this call.
    count: u64,
    /// How many entries hold permits now, counting back from the newest.
    live: u64,
    /// The running total of the entry before those.
    released: u64,
}

/// A log together with its history.
#[derive(Clone, Copy)]
pub(crate) struct LogOver<'a, H> {
    pub(super) log: &'a Log,
    pub(super) history: H,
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
    fn time_until(&self, held: &Held, tick: u64) -> Nanos {
        self.log
            .grid
            .start_of(tick.saturating_sub(held.skipped))
            .since(held.now.time)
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

        booked.newest.total = held.newest.total.wrapping_add(count);
        booked
    }

    /// Adds permits that another log held until a tick of the clock, whether or not they fit.
    pub fn adopt(&self, held: Held, count: u64, expiry: u64) -> Held {
        let expiry = expiry + held.skipped;
        let start = expiry
            .saturating_sub(self.log.length + 1)
            .max(held.now.tick);
        let room = self
            .log
            .fullest()
            .saturating_sub(self.add(held, 0, start, expiry).count);
        self.add(held, count.min(room), start, expiry)
    }

    /// The count of each entry that holds permits and its expiry by the clock, oldest first. The
    /// last is the newest entry, even if that is empty.
    pub fn holdings(&self, held: Held) -> impl DoubleEndedIterator<Item = (u64, u64)> {
        (0..held.live).rev().map(move |age| {
            let entry = self.entry(&held, age);
            let before = if age == self.log.place.max {
                // What came before has left the ring, so assume the worst.
                entry.total.wrapping_sub(self.log.fullest())
            } else {
                self.entry(&held, age + 1).total
            };
            (
                entry.total.wrapping_sub(before),
                entry.expiry.saturating_sub(held.skipped),
            )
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

    /// Where a booking's permits are, if they are still held.
    pub fn release(&self, held: Held, booking: Booking) -> Option<Release> {
        let log = self.log;
        let age = held.place.wrapping_sub(log.place.unpack(booking.after)) & log.place.max;
        let then = log.grid.locate(booking.time).tick + held.skipped;
        let expiry = then + log.expiry.ahead_of(then, booking.after);
        // A period later, the place may be another entry's.
        let same = (expiry..expiry + log.length).contains(&self.entry(&held, age).expiry);
        (same && expiry > held.now.tick).then(|| self.release_from(held, age))
    }

    pub fn release_from(&self, held: Held, age: u64) -> Release {
        Release {
            place: held.place.wrapping_sub(age),
            entry: self.entry(&held, age),
            older: held.live.min(self.log.place.max).saturating_sub(age),
        }
    }

    /// What [`History::skipped`] must become for a reset to end the entries that were booked
    /// ahead. Their expiries cannot go back, so the log's time goes forward.
    pub fn skip_reservations(&self, held: Held) -> Option<u64> {
        let ahead = held.newest.expiry.saturating_sub(held.now.tick);
        let is_booked_ahead = ahead > self.log.length + 1 || held.live > self.log.place.max;
        Some(held.skipped + ahead).filter(|&skipped| is_booked_ahead && skipped < MOST_SKIPPED)
    }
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
        let newest = Entry {
            expiry: earliest.wrapping_add(log.expiry.ahead_of(earliest, state)),
            total: before.total.wrapping_add(count),
        };
        let (mut now, skipped) = (log.grid.locate(now), self.history.skipped());
        now.tick += skipped;
        let mut held = Held {
            now,
            skipped,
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
            (tick, false, self.time_until(&held, tick).0)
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
        let used = held.newest.total.wrapping_sub(held.released);
        // An entry that was booked ahead and emptied still holds whatever joins it before its time.
        let unheld = if used == 0 { self.log.length + 1 } else { 0 };
        let until_new = self.time_until(&held, held.newest.expiry.saturating_sub(unheld));
        Standing::whole(self.log.amount.saturating_sub(used), until_new)
    }
}
