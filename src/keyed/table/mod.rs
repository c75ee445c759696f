//! The slots that keys live in, each a fingerprint and a word, and how a key finds its own.

mod claim;

use std::hint::select_unpredictable;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::error::{Error, bail};
use crate::gate::{Gate, STIR, Shared, Tenancy};
use crate::state::{Miss, Step, Word};
use crate::sync::{AtomicU64, Latch};
use crate::terms::MAX_BYTES;
use crate::view::Intent;
use crate::{Clock, Policy};

/// Slots in a row, which is a cache line. Under loom a table is one row of two.
const WIDTH: usize = if cfg!(tickgate_loom) { 2 } else { 4 };
/// Rows that a key may live in. At full capacity a fifth of rows are full, and 0.2⁹ is 5 × 10⁻⁷.
const PROBES: usize = if cfg!(tickgate_loom) { 1 } else { 9 };
const BYTES_A_KEY: u64 = 32;
/// With its account, a stripe takes one of those bytes.
const KEYS_A_STRIPE: usize = 48;

/// Never used. A key takes the first such slot on its way, so none lives beyond one.
const VACANT: u64 = 0;
/// Free only to a claim.
const NOBODY: u64 = 1;

#[derive(Default)]
#[repr(align(64))]
struct Row {
    keys: [AtomicU64; WIDTH],
    words: [Word; WIDTH],
}

/// The limiter for keys that find no slot.
#[derive(Default)]
struct Stripe {
    word: Word,
    calls: AtomicU64,
    /// How many keys have begun to move from it into a slot.
    moves: AtomicU64,
}

enum Search {
    Found(usize),
    Vacant(usize),
    Full,
}

pub(crate) struct Table {
    pub shared: Shared,
    /// A prime number of them, so that any stride visits different ones.
    rows: Box<[Row]>,
    stripes: Box<[Stripe]>,
    /// Set before a stripe is first charged. Until then a new key need not fetch its own.
    has_overflowed: Latch,
}

impl Table {
    pub fn new(policy: Policy, capacity: usize, clock: Clock) -> Result<Self, Error> {
        let most = MAX_BYTES.min(isize::MAX as u64) / BYTES_A_KEY;
        if !(1..=most).contains(&(capacity as u64)) {
            bail!(
                "the capacity must be from 1 to {most} keys, not {capacity}; give the most keys that are active at once"
            );
        }
        let is_prime = |n: &usize| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
        let fit = capacity * (BYTES_A_KEY as usize - 1) / 64;
        let rows = (PROBES..=fit)
            .rev()
            .chain(PROBES..)
            .find(is_prime)
            .unwrap_or(PROBES);
        let stripes = (capacity / KEYS_A_STRIPE).max(1);
        Ok(Self {
            shared: Shared::new(policy, clock, rows * WIDTH + stripes, stripes)?,
            rows: (0..rows).map(|_| Row::default()).collect(),
            stripes: (0..stripes).map(|_| Stripe::default()).collect(),
            has_overflowed: Latch::default(),
        })
    }

    /// Stirred, because fast hashers leave runs of keys in a pattern that crowds rows. One bit is
    /// then set, so that it names no free slot.
    #[inline]
    pub fn fingerprint(hash: u64) -> u64 {
        (hash ^ hash >> 32).wrapping_mul(STIR) | (NOBODY + 1)
    }

    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        ((u128::from(key) * self.rows.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn probes(&self, key: u64) -> impl Iterator<Item = usize> + Clone {
        let (rows, mut row) = (self.rows.len(), self.home(key));
        let stride = 1 + ((u64::from((key >> 5) as u32) * (rows as u64 - 1)) >> 32) as usize;
        (0..PROBES).map(move |_| {
            let next = (row + stride).checked_sub(rows).unwrap_or(row + stride);
            std::mem::replace(&mut row, next)
        })
    }

    #[inline(always)]
    fn slot(&self, index: usize, key: u64) -> Gate<'_> {
        self.slot_at(index / WIDTH, index % WIDTH, key)
    }

    #[inline(always)]
    fn slot_at(&self, row: usize, place: usize, key: u64) -> Gate<'_> {
        let (index, row) = (row * WIDTH + place, &self.rows[row]);
        Gate {
            shared: &self.shared,
            word: &row.words[place],
            index,
            key,
            tenancy: Tenancy::Slot(&row.keys[place]),
        }
    }

    fn key_at(&self, index: usize) -> &AtomicU64 {
        &self.rows[index / WIDTH].keys[index % WIDTH]
    }

    fn stripe(&self, stripe: usize, key: u64) -> Gate<'_> {
        let (word, index) = (&self.stripes[stripe].word, self.rows.len() * WIDTH + stripe);
        Gate {
            shared: &self.shared,
            word,
            index,
            key,
            tenancy: Tenancy::Overflow,
        }
    }

    /// The key's slot, if it has one or can take a vacant one.
    #[inline(always)]
    pub fn gate(&self, key: u64, intent: Intent) -> Result<Gate<'_>, Miss> {
        let (row, place) = match self.at_home(key) {
            Some(found) => found,
            None => self
                .away_from_home(key, intent)
                .map(|index| (index / WIDTH, index % WIDTH))?,
        };
        Ok(self.slot_at(row, place, key))
    }

    #[inline(always)]
    fn at_home(&self, key: u64) -> Option<(usize, usize)> {
        let home = self.home(key);
        // A branch on which slot it is would be mispredicted.
        let pick = |place, (other, found): (usize, &AtomicU64)| {
            select_unpredictable(found.load(Relaxed) == key, other, place)
        };
        let place = self.rows[home].keys.iter().enumerate().fold(WIDTH, pick);
        (place < WIDTH).then_some((home, place))
    }

    #[cold]
    fn away_from_home(&self, key: u64, intent: Intent) -> Result<usize, Miss> {
        match self.locate(key, intent) {
            Search::Found(index) => Ok(index),
            Search::Vacant(_) => Err(Miss::Unusual),
            Search::Full => Err(Miss::NoSlot),
        }
    }

    /// Runs `operation` on the key's word, and again if that turns out to be the wrong one.
    #[inline]
    pub fn with_gate<T>(
        &self,
        key: u64,
        intent: Intent,
        mut operation: impl FnMut(Gate<'_>) -> Option<T>,
    ) -> T {
        loop {
            let outcome = match self.locate(key, intent) {
                // Checked again for the reason given in `Gate::attempt`.
                Search::Found(index) => {
                    let gate = self.slot(index, key);
                    operation(gate).filter(|_| intent == Intent::Peek || gate.is_tenant())
                }
                Search::Vacant(index) => operation(self.slot(index, VACANT)),
                Search::Full if intent == Intent::Peek => {
                    operation(self.stripe(self.shared.ledger.stripe(key), key))
                }
                Search::Full => self.without_slot(key, &mut operation),
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// Gives the key the vacant slot that it finds, if the intent is to take. Threads with the
    /// same key come to the same one, so this needs no claim.
    #[inline]
    fn locate(&self, key: u64, intent: Intent) -> Search {
        loop {
            match self.search(key, |_| true) {
                Search::Vacant(index) if intent == Intent::Take => {
                    if self
                        .key_at(index)
                        .compare_exchange(VACANT, key, AcqRel, Acquire)
                        .is_ok()
                    {
                        return Search::Found(index);
                    }
                }
                search => return search,
            }
        }
    }

    /// Looks for the key, passing over each claim for it that `pass` agrees to.
    #[inline(always)]
    fn search(&self, key: u64, pass: impl Fn(usize) -> bool) -> Search {
        for at in self.probes(key) {
            let row = &self.rows[at];
            for place in 0..WIDTH {
                let (index, found) = (at * WIDTH + place, row.keys[place].load(Acquire));
                if found == VACANT {
                    return Search::Vacant(index);
                }
                // The second look at the key is for a claim that ended between the first and the word.
                if found == key
                    && !(row.words[place].load().is_claimed() && pass(index))
                    && row.keys[place].load(Acquire) == key
                {
                    return Search::Found(index);
                }
            }
        }
        Search::Full
    }

    /// Leaves no slot vacant, so that every key starts from its stripe.
    pub fn lower_all_to(&self, remaining: u64) {
        self.has_overflowed.set();
        for key in self.rows.iter().flat_map(|row| &row.keys) {
            _ = key.compare_exchange(VACANT, NOBODY, Relaxed, Relaxed);
        }
        self.stripes()
            .for_each(|stripe| _ = stripe.update(|view| view.lower_to(remaining)));
    }

    fn stripes(&self) -> impl Iterator<Item = Gate<'_>> + Clone {
        (0..self.stripes.len()).map(|stripe| self.stripe(stripe, NOBODY))
    }

    fn slots(&self) -> impl Iterator<Item = Gate<'_>> + Clone {
        (0..self.rows.len() * WIDTH).map(|index| self.slot(index, self.key_at(index).load(Relaxed)))
    }

    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.shared.set_policy(
            policy,
            self.stripes()
                .chain(self.slots())
                .map(|gate| (gate.index, gate.word)),
        )
    }

    pub fn live_keys(&self) -> usize {
        let is_live = |gate: &Gate<'_>| {
            gate.key > NOBODY
                && gate.update(|view| view.when_idle(Step::Leave(false), true)) == Some(true)
        };
        self.slots().filter(is_live).count()
    }

    pub fn overflowed_calls(&self) -> u64 {
        self.stripes
            .iter()
            .map(|stripe| stripe.calls.load(Relaxed))
            .sum()
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use std::collections::HashSet;
    use std::time::Duration;

    use super::*;
    use crate::ManualClock;
    use crate::algorithm::Request;
    use crate::limit::Limit;

    fn table() -> (Table, ManualClock, impl Iterator<Item = u64> + Clone) {
        let time = ManualClock::new();
        let mut rng = fastrand::Rng::with_seed(1);
        let keys = std::iter::repeat_with(move || Table::fingerprint(rng.u64(..)));
        (
            Table::new("1/ms".parse().unwrap(), 1000, time.clock()).unwrap(),
            time,
            keys,
        )
    }

    #[test]
    fn fingerprints_of_patterned_hashes_differ_in_both_halves_and_name_no_free_slot() {
        let hashes = (1..=1000).flat_map(|number| [number, number << 32, number << 32 | number]);
        let keys: Vec<_> = hashes.map(Table::fingerprint).collect();
        assert!(keys.iter().all(|key| key & 2 != 0));
        assert_eq!(
            keys.iter()
                .map(|key| key >> 32)
                .collect::<HashSet<_>>()
                .len(),
            3000
        );
        let stripes = (0..1000).map(|number| Table::fingerprint(number << 32) as u32);
        assert_eq!(stripes.collect::<HashSet<_>>().len(), 1000);
    }

    #[test]
    fn the_short_way_finds_every_key_and_most_at_home_and_a_look_takes_no_slot() {
        let (table, _time, keys) = table();
        let mut at_home = 0;
        for key in keys.take(1000) {
            assert!(table.gate(key, Intent::Peek).is_err());
            assert!(table.gate(key, Intent::Take).is_ok_and(Gate::is_tenant));
            assert!(table.gate(key, Intent::Peek).is_ok_and(Gate::is_tenant));
            at_home += usize::from(table.at_home(key).is_some());
        }
        assert!(at_home > 900, "{at_home}");
    }

    #[test]
    fn keys_that_are_idle_between_their_calls_stop_taking_each_others_slots() {
        let (table, time, keys) = table();
        let call = |key| {
            time.advance(Duration::from_millis(1));
            let had_slot = table.gate(key, Intent::Peek).is_ok();
            Limit::Key(&table, key).reserve(Request::now(1)).unwrap();
            had_slot
        };
        keys.clone()
            .skip(1000)
            .take(10_000)
            .for_each(|key| _ = call(key));
        let kept = (0..100).map(|_| keys.clone().take(1000).filter(|&key| call(key)).count());
        assert!(kept.max() >= Some(995));
    }
}
