//! All that a limiter's limits have in common.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::config::{Change, Config, Configs};
use super::heap::HeapState;
use super::holds::Holds;
use super::lateness::Lateness;
use super::queues::Queues;
use super::refunds::Refunds;
use super::ring::{Budget, Ring};
use crate::algorithm::State;
use crate::clock::Clock;
use crate::decision::Receipt;
use crate::error::Error;
use crate::policy::Policy;
use crate::sync::{ArcSwapOption, AtomicU16, LazyArray, Mutex, lock};
use crate::time::Nanos;

const DEFAULT_MAX_WAITERS: usize = 100_000;

/// No decision waits for a lock. Other operations take theirs in this order: the setters' lock in
/// `configs`, a shard of `refunds`, and then `queues`.
pub(crate) struct Shared {
    pub clock: Clock,
    pub configs: Configs,
    /// Tells this limiter's grants from any other's.
    pub id: u64,
    pub refunds: Refunds,
    /// For each word that is sealed, the heap state that continues it.
    pub(super) heaps: LazyArray<ArcSwapOption<HeapState>>,
    /// For each word that is under a key's own policy, that config's [`Config::kept_index`]. It is
    /// written only while the slot is claimed, and the word's own ordering publishes it.
    pub(super) own_indices: LazyArray<AtomicU16>,
    /// The history of every limit that has none.
    pub(super) no_ring: Ring,
    pub budget: Arc<Budget>,
    pub holds: Arc<Holds>,
    pub queues: Arc<Mutex<Queues>>,
    pub lateness: Lateness,
    pub max_waiters: usize,
}

impl Shared {
    pub fn new(policy: Policy, clock: Clock, words: usize) -> Self {
        static LIMITERS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        Self {
            clock,
            configs: Configs::new(policy),
            // Spread over all the bits, so that it does not cancel against a weak hash of a key.
            id: LIMITERS
                .fetch_add(1, Relaxed)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15),
            refunds: Refunds::default(),
            heaps: LazyArray::new(words),
            own_indices: LazyArray::new(words),
            no_ring: Ring::default(),
            budget: Arc::default(),
            holds: Arc::default(),
            queues: Arc::default(),
            lateness: Lateness::default(),
            max_waiters: DEFAULT_MAX_WAITERS,
        }
    }

    /// Identifies the limit of `key` among those of all limiters. Its grants carry this.
    #[inline]
    pub fn owner(&self, key: u64) -> u64 {
        self.id ^ key
    }

    /// The receipt for a booking on `before`, which is a state of `key` under `config`.
    #[inline]
    pub(super) fn receipt(
        &self,
        key: u64,
        config: &Config,
        before: State,
        now: Nanos,
        epoch: u32,
    ) -> Receipt {
        Receipt {
            owner: self.owner(key),
            decided: now,
            before,
            stamp: Receipt::stamp(epoch, config.layout),
        }
    }

    /// The default policy.
    pub fn policy(&self) -> Policy {
        self.configs.current().policy
    }

    /// Changes the default config. `migrate_all` must call [`Cell::migrate`](super::Cell::migrate)
    /// for every word.
    pub fn change(&self, change: Change, migrate_all: impl Fn()) -> Result<(), Error> {
        self.configs
            .set(change, || self.clock.read(), migrate_all)?;
        let keys: Vec<_> = lock(&self.queues).by_key.keys().copied().collect();
        keys.into_iter().for_each(|key| self.wake(key));
        Ok(())
    }

    /// Wakes the head of a key's queue, after permits have come back.
    pub fn wake(&self, key: u64) {
        let wakeups = lock(&self.queues).wake_head(&self.holds, key, || self.clock.read());
        wakeups.run();
    }
}
