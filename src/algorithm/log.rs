//! The sliding log, and the sliced window, which is a log whose ticks are slices.
//!
//! Calls in one tick share an entry. The state is the newest entry, `expiry | place | count`, and
//! a [`History`] has the older ones. The expiry counts from the history's base, and the place is
//! where the entry will go in the ring. A log with one entry needs no history.
//!
//! The history can change under a reader, who then throws its answer away. So a decision must not
//! panic or loop on entries that make no sense, and its arithmetic wraps.

use smallvec::SmallVec;

use super::contract::{
    Algorithm, Booking, Bounds, Remaining, Request, Spent, Update, Usage, grace,
};
use super::history::{Append, Batch, Entry, History, coarsen};
use super::refund::Refund;
use super::state::{Field, State};
use crate::policy::Rate;
use crate::time::{Grid, Moment, Nanos};

/// Up to this amount a log can have an entry for every permit, and so needs no coarse tick.
pub(crate) const EXACT_AMOUNT: u64 = 10_000;
/// A merged log keeps this many batches. New keys copy it, so it has to be short.
const MERGED_BATCHES: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Log {
    bounds: Bounds,
    grid: Grid,
    /// Ticks in a period.
    length: u64,
    is_sliced: bool,
    count: Field,
}

/// The log at one clock reading: its newest entry, and how far back entries still count.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tail {
    now: Moment,
    newest: Entry,
    place: u64,
    /// The permits in the newest entry.
    count: u64,
    /// How many entries hold permits now, counting back from the newest.
    live: u64,
    /// The running total of the entry before those.
    released: u64,
    /// The oldest of those, if there are any.
    oldest: Entry,
}

impl Tail {
    /// The entry `age` places behind the newest.
    #[inline(always)]
    fn entry(&self, history: &impl History, age: u64) -> Entry {
        match age {
            0 => self.newest,
            _ => history.entry(self.place.wrapping_sub(age)),
        }
    }

    /// How many entries in a row, from the newest and at most `most`, pass `test`.
    ///
    /// It looks first at the two entries below `most`, because in steady traffic the answer has
    /// moved by one at most, and then bisects.
    #[inline(never)]
    fn count_while(
        newest: Entry,
        place: u64,
        history: &impl History,
        (least, most): (u64, u64),
        test: impl Fn(Entry) -> bool,
    ) -> u64 {
        let (mut low, mut high, mut near_probes) = (least, most, 2);
        while low < high {
            let probe = if near_probes > 0 {
                high
            } else {
                high - (high - low) / 2
            };
            near_probes -= 1;
            if test(if probe == 1 {
                newest
            } else {
                history.entry(place.wrapping_sub(probe - 1))
            }) {
                low = probe;
            } else {
                high = probe - 1;
            }
        }
        low
    }
}

impl Log {
    pub fn sliced(rate: Rate, slices: u64) -> Self {
        Self::new(rate, slices, true)
    }

    /// Ticks are microseconds in the exact range, and otherwise a thousandth of the period.
    pub fn exact(rate: Rate) -> Self {
        let period = rate.nanos().0;
        let is_exact = rate.amount() <= EXACT_AMOUNT && period.is_multiple_of(1000);
        Self::new(rate, if is_exact { period / 1000 } else { 1000 }, false)
    }

    fn new(rate: Rate, length: u64, is_sliced: bool) -> Self {
        let grid = Grid::new(rate.nanos(), length);
        Self {
            bounds: Bounds {
                max_cost: rate.amount(),
                period: rate.nanos(),
                refill: grid.start_of(length + 1),
                max_delay: Nanos::YEAR,
            },
            grid,
            length,
            is_sliced,
            count: Field::lowest(rate.amount()),
        }
    }

    /// The fields of the place and the expiry, whose widths follow the size of the ring.
    #[inline(always)]
    fn fields(&self, places: u64) -> (Field, Field) {
        let place = self.count.then_bits(places.max(1).trailing_zeros());
        (place, place.then_rest())
    }

    /// The state for a newest entry, unless its count or its expiry does not fit.
    #[inline(always)]
    fn state(&self, places: u64, base: u64, place: u64, batch: Batch) -> Option<State> {
        let ((place_field, expiry), offset) =
            (self.fields(places), batch.expiry.wrapping_sub(base));
        (offset <= expiry.max && batch.count <= self.count.max)
            .then(|| expiry.pack(offset) | place_field.pack(place) | self.count.pack(batch.count))
    }

    /// The place of the entry that the word holds, and that entry.
    #[inline(always)]
    fn newest(&self, state: State, history: &impl History) -> (u64, Entry) {
        let (place, expiry) = self.fields(history.places());
        let place = place.unpack(state);
        let newest = Entry {
            expiry: history.base().wrapping_add(expiry.unpack(state)),
            total: history
                .entry(place.wrapping_sub(1))
                .total
                .wrapping_add(self.count.unpack(state)),
        };
        (place, newest)
    }

    /// When permits that are used at `start` come back.
    #[inline(always)]
    fn expiry_of(&self, start: Moment) -> u64 {
        start.tick + self.length + u64::from(start.inside || self.is_sliced)
    }

    /// The tick in which permits that come back at `expiry` were used.
    #[inline]
    fn start_tick(&self, expiry: u64) -> u64 {
        expiry.saturating_sub(self.length + u64::from(self.is_sliced))
    }

    #[inline(always)]
    fn remaining_of(&self, used: u64, last_expiry: u64, now: Moment) -> Remaining {
        // Nobody overtakes a reservation.
        let is_booked_ahead = last_expiry > self.expiry_of(now);
        let permits = if is_booked_ahead {
            0
        } else {
            self.bounds.max_cost.saturating_sub(used)
        };
        Remaining::new(permits, self.grid.start_of(last_expiry).since(now.time))
    }

    /// When permits that come back at `expiry` under `old` do so under this rule.
    fn restated_expiry(&self, old: &Self, expiry: u64, now: Nanos) -> u64 {
        let expiry_of = |log: &Self, start| log.expiry_of(log.grid.locate(start));
        let latest_start = old
            .grid
            .start_of(expiry.saturating_sub(old.length))
            .since(Nanos(old.is_sliced.into()));
        if expiry > expiry_of(old, now) {
            // A reservation must stay beyond the current tick. Inside it, it would be taken for a
            // call already made, and a change back to finer ticks would free its permits early.
            expiry_of(self, latest_start).max(expiry_of(self, now) + 1)
        } else {
            expiry_of(self, latest_start.min(now))
        }
    }

    fn live<'a>(&self, usage: &'a Usage, now: Nanos) -> &'a [Batch] {
        let tick = self.grid.tick_at(now);
        &usage.batches[usage.batches.partition_point(|batch| batch.expiry <= tick)..]
    }
}

/// Adds a batch that comes back no sooner than the others.
fn push(usage: &mut Usage, batch: Batch) {
    match usage.batches.last_mut() {
        _ if batch.count == 0 => {}
        Some(last) if last.expiry >= batch.expiry => {
            last.count = last.count.wrapping_add(batch.count)
        }
        _ => usage.batches.push(batch),
    }
}

impl Algorithm for Log {
    type View = Tail;

    const HAS_HISTORY: bool = true;

    const COUNT_BITS: u32 = 62;

    #[inline]
    fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    #[inline(always)]
    fn view(&self, state: State, history: &impl History, now: Nanos) -> Tail {
        let place_field = self.fields(history.places()).0;
        let (place, newest) = self.newest(state, history);
        let mut tail = Tail {
            now: self.grid.locate(now),
            newest,
            place,
            count: self.count.unpack(state),
            live: 0,
            released: 0,
            oldest: newest,
        };
        // The oldest place has always expired, and gives the total before the others.
        let most = place_field.max.max(1);
        let guess = place.wrapping_sub(history.cursor()).wrapping_add(1) & place_field.max;
        let (tick, mut live) = (tail.now.tick, guess);
        let is_live = move |entry: Entry| entry.expiry > tick;
        let (mut oldest, mut expired) = (
            tail.entry(history, live.saturating_sub(1)),
            tail.entry(history, live),
        );
        let (is_too_many, is_too_few) = (
            live > 0 && !is_live(oldest),
            live < most && is_live(expired),
        );
        if is_too_many || is_too_few {
            let range = if is_too_many {
                (0, live - 1)
            } else {
                (live + 1, most)
            };
            live = Tail::count_while(newest, place, history, range, is_live);
            (oldest, expired) = (
                tail.entry(history, live.saturating_sub(1)),
                tail.entry(history, live),
            );
        }
        (tail.live, tail.oldest, tail.released) = (live, oldest, expired.total);
        tail
    }

    #[inline(always)]
    fn remaining(&self, tail: Tail) -> Remaining {
        let used = tail.newest.total.wrapping_sub(tail.released);
        self.remaining_of(used, tail.newest.expiry, tail.now)
    }

    #[inline(always)]
    fn book(
        &self,
        tail: Tail,
        history: &impl History,
        request: Request,
    ) -> Result<Booking<Tail>, Nanos> {
        let total = tail.newest.total.wrapping_add(request.cost);
        let amount = self.bounds.max_cost;
        let fits_after = move |released: u64| total.wrapping_sub(released) <= amount;
        let (mut expiry, mut delay) = (self.expiry_of(tail.now), Nanos::ZERO);
        if !fits_after(tail.released) || tail.newest.expiry > expiry {
            let mut start = self.start_tick(tail.newest.expiry);
            if !fits_after(tail.released) {
                // The call waits for the oldest entry whose expiry makes room.
                let mut freeing = tail.oldest;
                if !fits_after(freeing.total) {
                    let enough = Tail::count_while(
                        tail.newest,
                        tail.place,
                        history,
                        (0, tail.live),
                        move |entry| fits_after(entry.total),
                    );
                    freeing = tail.entry(history, enough.saturating_sub(1));
                }
                start = start.max(freeing.expiry);
            }
            let wait = self.grid.start_of(start).since(tail.now.time);
            delay = request.accept(wait, self.bounds.max_delay)?;
            expiry = start.wrapping_add(self.length + u64::from(self.is_sliced));
        }

        let (places, base) = (history.places(), history.base());
        let has_expired = |age| tail.entry(history, age).expiry <= tail.now.tick;
        let batch = Batch {
            expiry,
            count: request.cost,
        };
        let update = if expiry == tail.newest.expiry {
            let count = tail.count + request.cost;
            self.state(places, base, tail.place, Batch { expiry, count })
                .map(Update::State)
        } else if tail.count == 0 || (places == 0 && has_expired(0)) {
            self.state(places, base, tail.place, batch)
                .map(Update::State)
        } else if places > 0 && has_expired(places - 2) {
            self.state(places, base, tail.place + 1, batch)
                .map(|state| Update::Append(state, tail.live))
        } else {
            None
        };
        Ok(Booking {
            after: Tail {
                newest: Entry { expiry, total },
                ..tail
            },
            update: update.unwrap_or(Update::Grow(expiry)),
            delay,
        })
    }

    #[inline]
    fn append(&self, state: State, history: &impl History, live: u64) -> Option<Append> {
        let (place, entry) = self.newest(state, history);
        let cursor = (place + 1).wrapping_sub(live);
        Some(Append {
            place,
            entry,
            cursor,
        })
    }

    fn usage(&self, state: State, history: &impl History, now: Nanos) -> Usage {
        let (tail, mut usage) = (self.view(state, history, now), Usage::default());
        usage.batches.reserve(tail.live as usize + 1);
        let mut before = tail.released;
        for age in (0..tail.live).rev() {
            let Entry { expiry, total } = tail.entry(history, age);
            let count = total.wrapping_sub(std::mem::replace(&mut before, total));
            push(&mut usage, Batch { expiry, count });
        }
        usage
    }

    fn pack(&self, usage: &Usage) -> Option<State> {
        match *usage.batches {
            [] => Some(usage.state),
            [only] => self.state(0, 0, 0, only),
            _ => None,
        }
    }

    fn remaining_after(&self, usage: &Usage, now: Nanos) -> Remaining {
        let live = self.live(usage, now);
        let used = live
            .iter()
            .fold(0, |sum: u64, batch| sum.wrapping_add(batch.count));
        let last_expiry = live.last().map_or(0, |batch| batch.expiry);
        self.remaining_of(used, last_expiry, self.grid.locate(now))
    }

    /// The permits are in the batch of their own expiry, or in the next if that was joined to it.
    fn refund(&self, usage: &mut Usage, now: Nanos, refund: &mut Refund) {
        refund.is_open = false;
        let (expiry, tick) = (
            self.expiry_of(self.grid.locate(refund.start)),
            self.grid.tick_at(now),
        );
        let index = usage.batches.partition_point(|batch| batch.expiry < expiry);
        let is_counted = refund.counted_at(now).is_some() && expiry > tick;
        // A booking for the end of a pause drops the batches that expire by then.
        let last_start = usage
            .batches
            .last()
            .map_or(0, |last| self.start_tick(last.expiry));
        let is_own =
            |batch: &&mut Batch| is_counted && (batch.expiry == expiry || last_start < expiry);
        let Some(batch) = usage.batches.get_mut(index).filter(is_own) else {
            return;
        };
        refund.take_from(&mut batch.count);
        if batch.count == 0 {
            usage.batches.remove(index);
        }
        // This state is used only if the log is now empty. It is full until now, so that a call
        // that stalled with an earlier clock reading cannot book in it.
        let just_expired = Batch {
            expiry: tick,
            count: self.bounds.max_cost,
        };
        usage.state = self.state(0, 0, 0, just_expired).unwrap_or(State::FRESH);
    }

    /// Each permit is held for the new period from the time that it was used.
    fn migrate(&self, old: &Self, usage: &Usage, now: Nanos) -> Usage {
        let (mut migrated, soon) = (Usage::default(), now + grace(self.bounds.period));
        for &Batch { expiry, count } in old.live(usage, now) {
            let at_least = self.grid.round_up(old.grid.start_of(expiry).min(soon));
            let expiry = self.restated_expiry(old, expiry, now).max(at_least);
            push(&mut migrated, Batch { expiry, count });
        }
        migrated
    }

    /// At each moment to come, the merged log holds as many permits as the fuller of the two.
    fn merge(&self, floor: &Usage, other: &Usage, now: Nanos) -> Option<Usage> {
        let mut logs = [floor, other].map(|usage| (self.live(usage, now), 0_u64));
        let (mut batches, mut held, mut is_covered) = (SmallVec::<[Batch; 16]>::new(), 0, true);
        // From the last expiry back, with the permits that each log holds until then.
        while let Some(expiry) = logs
            .iter()
            .filter_map(|(log, _)| Some(log.last()?.expiry))
            .max()
        {
            for (log, sum) in &mut logs {
                if let Some((last, rest)) =
                    log.split_last().filter(|(last, _)| last.expiry == expiry)
                {
                    (*log, *sum) = (rest, sum.saturating_add(last.count));
                }
            }
            let [(_, by_floor), (_, by_other)] = logs;
            is_covered &= by_other <= by_floor;
            let count = by_floor.max(by_other) - held;
            held += count;
            batches.extend((count > 0).then_some(Batch { expiry, count }));
        }
        (!is_covered).then(|| {
            batches.reverse();
            let kept = coarsen(&mut batches, MERGED_BATCHES);
            Usage {
                state: State::FRESH,
                batches: SmallVec::from_slice(&batches[..kept]),
            }
        })
    }

    fn export(&self, usage: &Usage, now: Nanos) -> Vec<Spent> {
        let spent = |batch: &Batch| Spent {
            until: self.grid.start_of(batch.expiry),
            count: batch.count,
        };
        self.live(usage, now).iter().map(spent).collect()
    }

    fn import(&self, spent: &[Spent], now: Nanos, _: bool) -> Usage {
        let mut usage = Usage::default();
        for &Spent { until, count } in spent.iter().filter(|spent| spent.until > now) {
            let expiry = self.grid.round_up(until);
            push(&mut usage, Batch { expiry, count });
        }
        usage
    }
}
