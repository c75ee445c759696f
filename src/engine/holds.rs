//! What keeps a limit shut apart from its rule: a pause, or callers who wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::{ArcSwapOption, AtomicU64};
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Hold {
    pub paused_until: Nanos,
    /// When the pause can be forgotten. A bucket resumes slowly, so this is after its end.
    pub forget_at: Nanos,
    /// The sum of the waiting callers' costs.
    pub queued: u64,
    /// When they stop going first, because their turn has come and they have not taken it.
    pub queued_until: Nanos,
}

impl Hold {
    pub fn keeps_shut(self, now: Nanos) -> bool {
        self.queued > 0 || self.paused_until > now
    }

    pub fn is_over(self, now: Nanos) -> bool {
        self.queued == 0 && self.forget_at <= now
    }
}

#[derive(Default)]
struct Entry {
    /// Zero while the entry is free. It is written last and never changes again.
    key: AtomicU64,
    paused_until: AtomicU64,
    forget_at: AtomicU64,
    queued: AtomicU64,
    queued_until: AtomicU64,
}

impl Entry {
    fn get(&self) -> Hold {
        Hold {
            paused_until: Nanos(self.paused_until.load(Acquire)),
            forget_at: Nanos(self.forget_at.load(Acquire)),
            queued: self.queued.load(Acquire),
            queued_until: Nanos(self.queued_until.load(Acquire)),
        }
    }

    fn set(&self, key: u64, hold: Hold) {
        self.paused_until.store(hold.paused_until.0, Release);
        self.forget_at.store(hold.forget_at.0, Release);
        self.queued_until.store(hold.queued_until.0, Release);
        self.queued.store(hold.queued, Release);
        self.key.store(key, Release);
    }
}

/// Open addressing with linear probing. It is never more than half full.
struct Entries(Box<[Entry]>);

impl Entries {
    /// The key's entry, or else the free one that it would get.
    fn find(&self, key: u64) -> &Entry {
        let mut probes = ((key >> 32) as usize..).map(|index| &self.0[index & (self.0.len() - 1)]);
        let is_end = |entry: &&Entry| [0, key].contains(&entry.key.load(Acquire));
        probes.find(is_end).expect("half of the entries are free")
    }
}

/// The writer's count of the entries.
#[derive(Default)]
pub(super) struct Occupancy {
    with_key: usize,
    with_hold: usize,
}

/// The holds of a limiter's keys, in a hash map that decisions read without a lock.
///
/// It goes by key and not by slot, so a key keeps its pause and its queue when it is evicted.
#[derive(Default)]
pub(crate) struct Holds(ArcSwapOption<Entries>);

impl Holds {
    pub fn get(&self, key: u64) -> Hold {
        let entries = self.0.load();
        let entry = entries.as_ref().map(|entries| entries.find(key));
        // A free entry may be filled for another key at any moment.
        entry
            .filter(|entry| entry.key.load(Acquire) == key)
            .map_or_else(Hold::default, Entry::get)
    }

    /// Each key that has or has had a hold, with that hold.
    pub fn all(&self) -> Vec<(u64, Hold)> {
        let entries = self.0.load();
        let entries = entries.iter().flat_map(|entries| &entries.0);
        let holds = entries.map(|entry| (entry.key.load(Acquire), entry.get()));
        holds.filter(|&(key, _)| key != 0).collect()
    }

    /// There is one writer at a time, who has `occupancy`. Holds that are over by `now` may be
    /// dropped.
    pub(super) fn set(&self, occupancy: &mut Occupancy, key: u64, hold: Hold, now: Nanos) {
        let is_set = |hold: Hold| usize::from(hold != Hold::default());
        let old = self.get(key);
        if old == hold {
            return;
        }
        let entries = self.0.load();
        let entries = entries.as_deref().map_or(&[][..], |entries| &entries.0);
        let is_crowded = 2 * (occupancy.with_key + 1) > entries.len();
        let is_sparse = 32 * (occupancy.with_hold + 1) < entries.len();
        if is_crowded || is_sparse {
            self.rebuild(occupancy, entries, now);
        }
        if let Some(entries) = &*self.0.load() {
            let entry = entries.find(key);
            occupancy.with_key += usize::from(entry.key.load(Acquire) == 0);
            occupancy.with_hold = occupancy.with_hold + is_set(hold) - is_set(entry.get());
            entry.set(key, hold);
        }
    }

    fn rebuild(&self, occupancy: &mut Occupancy, old: &[Entry], now: Nanos) {
        let kept = old.iter().filter(|entry| !entry.get().is_over(now));
        let count = kept.clone().count();
        let length = (3 * count + 4).next_power_of_two();
        let entries = Entries((0..length).map(|_| Entry::default()).collect());
        for entry in kept {
            let key = entry.key.load(Acquire);
            entries.find(key).set(key, entry.get());
        }
        (occupancy.with_key, occupancy.with_hold) = (count, count);
        self.0.store(Some(Arc::new(entries)));
    }
}
