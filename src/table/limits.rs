//! A rate limit for each key: finding its slot, and choosing whose slot a new key takes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::floors::Floors;
use super::slots::{Claim, Slot, Slots, WIDTH, revoke};
use crate::algorithm::{
    Algorithm, Bounds, NoHistory, Remaining, Request, Rule, Update, Verdict, dispatch,
};
use crate::clock::Clock;
use crate::decision::{Decision, Grant};
use crate::engine::{Cell, Change, Config, Initial, Packed, Shared, Snapshot, Step, Word};
use crate::error::Error;
use crate::policy::Policy;
use crate::sync::{AtomicU64, thread};
use crate::time::Nanos;

/// How many slots a call looks at for idle histories, while the budget for them is short.
const SLOTS_TO_SWEEP: u64 = 16;
/// How many stretches of that many slots it goes through, if it finds no history at all.
const STRETCHES_TO_SWEEP: usize = 32;

/// Which keys a new one may evict when that raises a floor.
#[derive(Clone, Copy, PartialEq)]
enum Victims {
    Any,
    /// None that is on the heap or has its own policy, because that could leave a floor that is not
    /// one word.
    Plain,
}

pub(crate) struct Table {
    pub shared: Shared,
    slots: Slots,
    pub floors: Floors,
    /// How far the search for idle histories has got.
    sweep_hand: AtomicU64,
}

impl Table {
    pub fn new(policy: Policy, capacity: usize, clock: Clock) -> Result<Self, Error> {
        let slots = Slots::new(capacity)?;
        let floors = Floors::new(capacity, slots.len())?;
        Ok(Self {
            shared: Shared::new(policy, clock, slots.len() + floors.len()),
            slots,
            floors,
            sweep_hand: AtomicU64::new(0),
        })
    }

    #[inline]
    fn cell<'a>(&'a self, slot: Slot<'a>, key: u64) -> Cell<'a> {
        Cell {
            shared: &self.shared,
            word: slot.word,
            index: slot.index,
            key,
            tenant: Some(slot.tenant),
        }
    }

    /// The cell of whichever key has the slot.
    #[inline]
    fn tenant_of<'a>(&'a self, slot: Slot<'a>) -> Option<Cell<'a>> {
        let key = slot.tenant.load(Acquire);
        (key != 0).then(|| self.cell(slot, key))
    }

    /// The cell that has the key's fingerprint. The slot may be changing hands, so whoever loads its
    /// word must then check that it is still the key's.
    #[inline(always)]
    pub fn find(&self, key: u64) -> Option<Cell<'_>> {
        let slot = self
            .slots
            .find_at_home(key)
            .or_else(|| self.find_away(key))?;
        Some(self.cell(slot, key))
    }

    #[cold]
    fn find_away(&self, key: u64) -> Option<Slot<'_>> {
        self.slots.find_map(key, Some)
    }

    /// Runs `operation` on the key's limit. A key that has no slot starts from its floor, under
    /// `policy` or else the default, and gets a slot only if the operation writes.
    #[inline]
    pub fn update<T>(
        &self,
        key: u64,
        policy: Option<Policy>,
        mut operation: impl FnMut(&Snapshot<'_>) -> Step<T>,
    ) -> T {
        if self.shared.budget.is_short() {
            self.free_idle_histories();
        }
        loop {
            let outcome = self
                .slots
                .find_map(key, |slot| self.cell(slot, key).update(&mut operation));
            if let Some(outcome) = outcome.or_else(|| self.insert(key, policy, &mut operation)) {
                return outcome;
            }
        }
    }

    /// Takes permits for a key that has no slot, in the usual case: its floor is one word, and it
    /// has no hold. `decide` is run on a word of its own, which then becomes the key's. `None` means
    /// that there is more to this call, and that nothing was taken.
    #[inline(always)]
    pub fn try_insert(
        &self,
        key: u64,
        cost: u64,
        decide: impl FnOnce(Cell<'_>) -> Decision,
    ) -> Option<Grant> {
        let (shared, loaded) = (&self.shared, &mut None);
        let default = shared.configs.current_in(loaded);
        let floor = self
            .floors
            .plain(shared, key, default)
            .filter(|_| default.is_metered)?;
        let now = shared.clock.read();
        let (verdict, _) = dispatch!(&default.rule, algorithm => algorithm.decide(floor, &NoHistory, now, Request::now(cost)));
        if !matches!(
            verdict,
            Verdict::Book {
                update: Update::State(_),
                ..
            }
        ) || shared.budget.is_short()
        {
            return None;
        }
        let claim = self.claim_for(key, now, Victims::Plain)?;
        // The key may have come and been evicted since the first look, so look at its floor again.
        let floor = self
            .floors
            .plain(shared, key, default)
            .filter(|_| shared.holds.get(key).is_over(now))?;
        let (word, cell) = (
            default.word(key, floor).into_atomic(),
            self.cell(claim.slot, key),
        );
        let grant = decide(Cell {
            word: Word(&word),
            tenant: None,
            ..cell
        })
        .ok()?;
        claim
            .publish(cell.install(Initial::Word(Word(&word).load())))
            .then_some(grant)
    }

    /// Claims a slot for the key, unless the key turns out to have one.
    fn claim_for(&self, key: u64, now: Nanos, victims: Victims) -> Option<Claim<'_>> {
        let is_live = |slot: Slot<'_>| self.cell(slot, key).migrate().is_some();
        self.claim(key, now, victims)
            .filter(|claim| claim.assign(key, is_live))
    }

    /// The policy to start the key under, if it has no slot and the caller names none. It may have
    /// been evicted under its own slow policy, and the default would give those permits back early.
    pub fn presumed_policy(&self, key: u64) -> Option<Policy> {
        self.floors.longest_lasting(&self.shared, key)
    }

    /// Runs `operation` for a key that has no slot, and gives it one if the operation writes. `None`
    /// asks for another search, because the key may have a slot by now.
    #[inline]
    fn insert<T>(
        &self,
        key: u64,
        policy: Option<Policy>,
        operation: &mut impl FnMut(&Snapshot<'_>) -> Step<T>,
    ) -> Option<T> {
        let now = self.shared.clock.read();
        let read_clock = || self.shared.clock.read();
        // The floor may be newer than `now`, so that reading only tells whether a slot is needed.
        if let (_, None) = self.run_on_floor(key, policy, now, || now, operation)?
            && let (outcome, None) = self.run_on_floor(key, policy, now, read_clock, operation)?
        {
            return Some(outcome);
        }
        let claim = self.claim_for(key, now, Victims::Any)?;
        // The key may have come and been evicted since the first look, so look at its floor again.
        let (outcome, initial) = self.run_on_floor(key, policy, now, read_clock, operation)?;
        let Some(initial) = initial else {
            return Some(outcome);
        };
        let word = self.cell(claim.slot, key).install(initial);
        claim.publish(word).then_some(outcome)
    }

    /// Runs `operation` on the state that the key would start from. If it writes, this also returns
    /// the state to give the key's slot. `None` means that the operation must be run again.
    #[inline]
    fn run_on_floor<T>(
        &self,
        key: u64,
        policy: Option<Policy>,
        earlier: Nanos,
        read_clock: impl FnOnce() -> Nanos,
        operation: &mut impl FnMut(&Snapshot<'_>) -> Step<T>,
    ) -> Option<(T, Option<Initial>)> {
        let default = self.shared.configs.current();
        let policy = policy.filter(|&policy| policy.rate().is_some() && default.accepts(policy));
        let own = policy.map(|policy| self.shared.configs.own(policy, default.widest));
        let config: &Arc<Config> = own.as_ref().unwrap_or(&default);
        let (usage, now) = self
            .floors
            .start(&self.shared, key, config, earlier, read_clock);
        match Snapshot::detached(&self.shared, key, (&default, config), usage, now, operation) {
            Step::Return(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Claims the slot on the key's way whose loss hurts least: a vacant or idle one, or one whose
    /// key is no higher than its floor, or else the one that leaves its floor lowest.
    #[inline]
    fn claim(&self, key: u64, now: Nanos, victims: Victims) -> Option<Claim<'_>> {
        // The search starts at a random slot, and now and then past the home row. Otherwise keys
        // that are idle between their calls would keep taking one slot from each other.
        let home = self.slots.probes(key).next()? * WIDTH;
        let words = (home..home + WIDTH).map(|index| self.slots.slot(index).word.load().bits());
        let random = (words
            .fold(key, |sum, word| sum ^ word)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 58) as usize;
        let skipped = usize::from(random < WIDTH);
        let probes = self.slots.probes(key);
        let (mut best, loaded) = (None, &mut None);
        let default = self.shared.configs.current_in(loaded);
        for row in probes.clone().skip(skipped).chain(probes.take(skipped)) {
            let slots =
                (0..WIDTH).map(|turn| self.slots.slot(row * WIDTH + (turn + random) % WIDTH));
            for slot in slots.clone() {
                if slot.word.load() == Packed::VACANT
                    && slot
                        .word
                        .compare_and_swap(Packed::VACANT, Packed::CLAIMED)
                        .is_ok()
                {
                    return Some(self.slots.claimed(slot));
                }
            }
            for slot in slots {
                let quick = dispatch!(&default.rule, algorithm => self.evict_plain(algorithm, default, slot, now));
                match quick.unwrap_or_else(|| self.evict(slot, now, 0.0)) {
                    Ok(claim) => return Some(claim),
                    Err(harm) if best.is_none_or(|(least, _)| harm < least) => {
                        best = Some((harm, slot))
                    }
                    Err(_) => {}
                }
            }
        }
        let is_plain = |seen: Packed| !seen.is_sealed() && !seen.is_own();
        if victims == Victims::Plain && best.is_some_and(|(_, slot)| !is_plain(slot.word.load())) {
            return None;
        }
        let claim = best.and_then(|(harm, slot)| self.evict(slot, now, harm.min(f64::MAX)).ok());
        if claim.is_none() {
            // Every slot on the way is changing hands.
            thread::yield_now();
        }
        claim
    }

    /// As [`Self::evict`] with no harm allowed, for a key and a floor that are each all in one word.
    /// `None` means that [`Self::evict`] must be asked.
    #[inline(always)]
    fn evict_plain<'a>(
        &'a self,
        algorithm: &impl Algorithm,
        default: &Config,
        slot: Slot<'a>,
        now: Nanos,
    ) -> Option<Result<Claim<'a>, f64>> {
        let (cell, seen) = (self.tenant_of(slot)?, slot.word.load());
        let state = cell
            .plain_state(seen, default)
            .filter(|_| algorithm.bounds().max_delay == Nanos::YEAR)?;
        let usage = |state| algorithm.usage(state, &NoHistory, now);
        let floor = usage(self.floors.plain(&self.shared, cell.key, default)?);
        let left = algorithm.left_on_eviction(usage(state), || floor.clone(), now);
        let is_idle = algorithm.remaining_after(&left, now).is_idle();
        if !is_idle && let Some(raised) = algorithm.merge(&floor, &left, now) {
            return Some(Err(harm_of(
                algorithm.remaining_after(&raised, now),
                algorithm.bounds(),
                default.rule.is_bucket(),
            )));
        }
        slot.word.compare_and_swap(seen, Packed::CLAIMED).ok()?;
        if !is_idle {
            self.floors.count_eviction(cell.key);
        }
        Some(Ok(self.slots.claimed(slot)))
    }

    /// Takes the slot from its key, unless that does more than `most` harm. The error is the harm
    /// that it would do.
    ///
    /// `now` may be older than the word. That makes a key look more used and never less, unless
    /// its time field is short enough to wrap during a stall, so then the clock is read again.
    #[inline(never)]
    fn evict<'a>(&'a self, slot: Slot<'a>, now: Nanos, most: f64) -> Result<Claim<'a>, f64> {
        let read_clock = |victim: &Snapshot<'_>| {
            if victim.config.has_long_horizon() {
                now
            } else {
                self.shared.clock.read()
            }
        };
        let evict = |victim: &Snapshot<'_>| {
            let floor = || {
                self.floors
                    .start(&self.shared, victim.key, victim.config, victim.now, || {
                        victim.now
                    })
                    .0
            };
            let usage = victim
                .rule()
                .left_on_eviction(victim.usage(), floor, victim.now);
            let is_idle = victim.rule().remaining_after(&usage, victim.now).is_idle();
            if !is_idle {
                let (rule, raised) = (victim.rule(), self.floors.raised_by(victim, &usage));
                let harm = raised.map_or(0.0, |floor| {
                    harm_of(
                        rule.remaining_after(&floor, victim.now),
                        rule.bounds(),
                        rule.is_bucket(),
                    )
                });
                if harm > most {
                    return Step::Return(Err(harm));
                }
                // The floor rises before the slot is given up. In the other order the key could
                // come back in between, and find neither its slot nor its usage.
                if harm > 0.0 && !(victim.is_intact() && self.floors.raise(victim, &usage)) {
                    return Step::Retry;
                }
            }
            victim
                .claim()
                .map(|()| Ok((victim.key, is_idle, victim.is_on_heap())))
        };
        let cell = self.tenant_of(slot).ok_or(f64::INFINITY)?;
        let (key, was_idle, was_on_heap) =
            cell.update_at(read_clock, evict).ok_or(f64::INFINITY)??;
        if was_on_heap {
            // The claim was made on the heap's word. The slot's own is sealed, so nobody else writes it.
            slot.word.store(Packed::CLAIMED);
            cell.free_heap();
        }
        if !was_idle {
            self.floors.count_eviction(key);
        }
        Ok(self.slots.claimed(slot))
    }

    /// Frees the histories of a few idle keys, and shrinks those that are mostly empty, so that
    /// the budget goes to keys that need it.
    #[cold]
    fn free_idle_histories(&self) {
        let now = self.shared.clock.read();
        let shrink = |key: &Snapshot<'_>| match key.remaining() {
            remaining if remaining.is_idle() => Step::Return(true),
            remaining if key.has_oversized_ring(remaining) => key.edit(|_| false),
            _ => Step::Return(false),
        };
        // A sparse table has long stretches with no history, which are quick to pass over.
        for _ in 0..STRETCHES_TO_SWEEP {
            let first = self.sweep_hand.fetch_add(SLOTS_TO_SWEEP, Relaxed);
            let mut has_found = false;
            for turn in first..first + SLOTS_TO_SWEEP {
                let slot = self.slots.slot((turn % self.slots.len() as u64) as usize);
                if slot.word.load().is_sealed()
                    && let Some(cell) = self.tenant_of(slot)
                {
                    has_found = true;
                    if cell.update(shrink) == Some(true) {
                        drop(self.evict(slot, now, 0.0));
                    }
                }
            }
            if has_found {
                return;
            }
        }
    }

    /// The floors, which every key that has no slot starts from.
    pub fn floors(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.floors.len()).map(|number| self.floors.cell(&self.shared, number))
    }

    pub fn change(&self, change: Change) -> Result<(), Error> {
        self.shared.change(change, || {
            self.floors().for_each(|floor| _ = floor.migrate());
            for slot in (0..self.slots.len()).map(|index| self.slots.slot(index)) {
                // A claim may be about to publish a state under the old config. If the slot
                // changes hands after this look, the new claim sees the new config.
                if !revoke(slot) {
                    self.tenant_of(slot).and_then(Cell::migrate);
                }
            }
        })
    }

    /// The cell of each key that has a slot.
    pub fn keys(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.slots.len()).filter_map(|index| self.tenant_of(self.slots.slot(index)))
    }

    pub fn evictions(&self) -> u64 {
        self.floors.evictions()
    }
}

/// The harm of raising a floor so that it leaves `remaining`. It is above zero, and is
/// more for a floor that is higher or lasts longer.
///
/// A new key inherits permits from the floors of every policy. So how long a floor lasts is
/// measured against its own rule, or keys with a short period would always be the ones evicted, and
/// their floor would soon be far above the others.
#[inline]
fn harm_of(remaining: Remaining, bounds: &Bounds, is_bucket: bool) -> f64 {
    // These all fit an `i64`, which converts to a float in one instruction.
    let float = |number: u64| number as i64 as f64;
    let (most, used) = (
        float(bounds.max_cost),
        float(bounds.max_cost - remaining.permits),
    );
    // A bucket gives `used` back in that share of its refill time. A window may need all of it.
    let share = if is_bucket { used.max(1.0) } else { most };
    (used * used + 1.0) * (float(remaining.reset_after.0) + 1.0) * most
        / ((float(bounds.refill.0) + 1.0) * share)
}
