//! Where the usage of evicted keys goes, so that none is ever forgiven.
//!
//! Each key has a floor, which it shares with about one in every 48 keys of capacity. An evicted
//! key's usage is merged into its floor by maximum, and a key that has no slot starts from there.
//! This is the Space-Saving algorithm, with a counter for each group of keys.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::slots::{allocate, scale};
use crate::algorithm::{State, Usage};
use crate::engine::{Cell, Config, Packed, Shared, Snapshot, Step, Word};
use crate::error::Error;
use crate::policy::Policy;
use crate::sync::{ArcSwapOption, AtomicU64, LazyArray};
use crate::time::Nanos;

const KEYS_A_FLOOR: usize = 48;

/// The floor for keys that had their own policy. Each policy has its own, because each gives
/// permits back at its own rate.
type OwnFloor = (Arc<Config>, Usage);

pub(crate) struct Floors {
    /// The floors under the default policy.
    words: Box<[AtomicU64]>,
    /// The index of the first of them among the limiter's words.
    first_index: usize,
    /// For each floor number, the floors under keys' own policies.
    own: LazyArray<ArcSwapOption<Vec<OwnFloor>>>,
    /// Nonzero once `own` may have anything in it. It is set before the first write there.
    has_own: AtomicU64,
    /// Spread over the floors so that threads seldom write the same count.
    evictions: Box<[AtomicU64]>,
}

impl Floors {
    pub fn new(capacity: usize, first_index: usize) -> Result<Self, Error> {
        let count = (capacity / KEYS_A_FLOOR).max(1);
        Ok(Self {
            words: allocate(count)?,
            first_index,
            own: LazyArray::new(count),
            has_own: AtomicU64::new(0),
            evictions: allocate(count.min(256))?,
        })
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Uses other bits of the fingerprint than the row does, so that a row's keys have different
    /// floors.
    #[inline]
    fn number(&self, key: u64) -> usize {
        Self::number_among(key, self.words.len())
    }

    /// The key's floor in a table that has `count`. Saved files rely on this.
    #[inline]
    pub fn number_among(key: u64, count: usize) -> usize {
        scale(key.rotate_left(31), count)
    }

    /// The floors here that have any of the keys of floor `number` in a table that has `count`.
    pub fn covering(&self, number: u32, count: u32) -> Range<usize> {
        let (number, count, own) = (u64::from(number), u64::from(count), self.len() as u64);
        (number * own / count) as usize..((number + 1) * own).div_ceil(count) as usize
    }

    /// What floor `number` holds for keys that had their own policy.
    pub fn own(&self, number: usize) -> Vec<OwnFloor> {
        let floors = self.own.get(number).map(ArcSwapOption::load);
        floors
            .and_then(|floors| floors.as_deref().cloned())
            .unwrap_or_default()
    }

    #[inline]
    pub fn cell<'a>(&'a self, shared: &'a Shared, number: usize) -> Cell<'a> {
        Cell {
            shared,
            word: Word(&self.words[number]),
            index: self.first_index + number,
            key: 0,
            tenant: None,
        }
    }

    /// The key's floor, if that is all in one word under `default`, as it usually is.
    #[inline]
    pub fn plain(&self, shared: &Shared, key: u64, default: &Config) -> Option<State> {
        let number = self.number(key);
        let has_own = self.has_own.load(Acquire) != 0
            && self.own.get(number).is_some_and(|own| own.load().is_some());
        let cell = self.cell(shared, number);
        cell.plain_state(cell.word.load(), default)
            .filter(|_| !has_own)
    }

    /// The key's floor under the default policy, and the config that it is stated in.
    #[inline]
    fn default_floor<T>(
        &self,
        shared: &Shared,
        key: u64,
        now: Nanos,
        read: impl Fn(&Arc<Config>, Usage) -> T,
    ) -> T {
        let cell = self.cell(shared, self.number(key));
        let floor = cell.update_at(
            |_| now,
            |floor| Step::Return(read(floor.config, floor.usage())),
        );
        floor.expect("a floor is never evicted")
    }

    /// What a key that has no slot starts from under `config`, and the time that this holds for.
    ///
    /// The floors are loaded as of `earlier`, and only then is the clock read. A floor drops what
    /// has expired, so a reading from before it was loaded could find too little used.
    #[inline]
    pub fn start(
        &self,
        shared: &Shared,
        key: u64,
        config: &Config,
        earlier: Nanos,
        read_clock: impl FnOnce() -> Nanos,
    ) -> (Usage, Nanos) {
        let number = self.number(key);
        // The floor's config is kept only if its rule differs, to spare the reference count.
        let (from, mut start) = match Word(&self.words[number]).load() {
            Packed::VACANT => (None, Usage::default()),
            _ => self.default_floor(shared, key, earlier, |from, usage| {
                ((!from.is_same_rule(config)).then(|| from.clone()), usage)
            }),
        };
        let own = self.own.get(number).map(ArcSwapOption::load);
        let now = read_clock();
        if let Some(from) = from {
            start = from.migrate(config, &start, now);
        }
        if let Some(own) = own.as_ref().and_then(|own| own.as_ref()) {
            for (from, usage) in own.iter() {
                let usage = from.migrate(config, usage, now);
                start = config.rule.merge(&start, &usage, now).unwrap_or(start);
            }
        }
        (start, now)
    }

    /// The policy of the key's floor that lasts longest, unless that is the default policy's.
    pub fn longest_lasting(&self, shared: &Shared, key: u64) -> Option<Policy> {
        let floors = self.own.get(self.number(key))?.load();
        let (floors, now) = (floors.as_deref()?, shared.clock.read());
        let lasts = |config: &Arc<Config>, usage: &Usage| {
            config.rule.remaining_after(usage, now).reset_after
        };
        let (config, usage) = floors
            .iter()
            .max_by_key(|(config, usage)| lasts(config, usage))?;
        let default = self.default_floor(shared, key, now, |config, usage| lasts(config, &usage));
        (lasts(config, usage) > default).then_some(config.policy)
    }

    /// The floor that evicting `victim` would leave, or `None` if it would not rise.
    #[inline]
    pub fn raised_by(&self, victim: &Snapshot<'_>, usage: &Usage) -> Option<Usage> {
        let merge = |floor: &Usage| victim.rule().merge(floor, usage, victim.now);
        if !victim.config.is_own() {
            return self.default_floor(victim.shared, victim.key, victim.now, |config, floor| {
                // A floor that has moved to a newer config cannot be read by the victim's rule,
                // and might seem to cover it.
                if config.number == victim.config.number {
                    merge(&floor)
                } else {
                    Some(usage.clone())
                }
            });
        }
        let floors = self
            .own
            .get(self.number(victim.key))
            .map(ArcSwapOption::load);
        let floors = floors.as_ref().and_then(|floors| floors.as_deref());
        let mut floors = floors.into_iter().flatten();
        match floors.find(|(config, _)| config.is_same_rule(victim.config)) {
            Some((_, floor)) => merge(floor),
            None => merge(&Usage::default()),
        }
    }

    /// Merges a key's usage into its floor. It fails if the default policy has just changed.
    pub fn raise(&self, victim: &Snapshot<'_>, usage: &Usage) -> bool {
        let (rule, now, number) = (victim.rule(), victim.now, self.number(victim.key));
        if victim.config.is_own() {
            if self.raised_by(victim, usage).is_some() {
                self.raise_own(number, victim.config, usage, now);
            }
            return true;
        }
        let raise = |floor: &Snapshot<'_>| {
            if floor.config.number != victim.config.number {
                return Step::Return(false);
            }
            match rule.merge(&floor.usage(), usage, now) {
                Some(merged) => floor.edit(|usage| *usage = merged).map(|()| true),
                None => Step::Return(true),
            }
        };
        self.cell(victim.shared, number).update_at(|_| now, raise) == Some(true)
    }

    /// Merges `usage` into what floor `number` holds for keys under their own `config`.
    pub fn raise_own(&self, number: usize, config: &Arc<Config>, usage: &Usage, now: Nanos) {
        self.has_own.store(1, Release);
        self.own.get_or_allocate(number).rcu(|floors| {
            let mut floors = floors.as_deref().cloned().unwrap_or_default();
            floors.retain(|(config, usage)| !config.rule.remaining_after(usage, now).is_idle());
            match floors
                .iter_mut()
                .find(|(other, _)| other.is_same_rule(config))
            {
                Some((_, floor)) => {
                    *floor = config
                        .rule
                        .merge(floor, usage, now)
                        .unwrap_or_else(|| floor.clone())
                }
                None => floors.extend(
                    config
                        .rule
                        .merge(&Usage::default(), usage, now)
                        .map(|floor| (config.clone(), floor)),
                ),
            }
            Some(Arc::new(floors))
        });
    }

    pub fn count_eviction(&self, key: u64) {
        self.evictions[scale(key, self.evictions.len())].fetch_add(1, Relaxed);
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.iter().map(|count| count.load(Relaxed)).sum()
    }
}
