//! Who is waiting on each of a limiter's limits.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::holds::{Hold, Holds, Occupancy};
use crate::time::Nanos;

/// A place in line. One count serves every limiter, so two waiters are in the same order in
/// every queue, and cannot wait for each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub fn next() -> Self {
        static ISSUED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    pub waiters: BTreeMap<Ticket, Waker>,
    /// The sum of their costs.
    pub permits: u128,
}

impl Queue {
    /// Whether nobody here came before `ticket`.
    pub fn is_head(&self, ticket: Ticket) -> bool {
        self.waiters
            .first_key_value()
            .is_none_or(|(&first, _)| first >= ticket)
    }

    pub fn head(&self) -> Option<Waker> {
        self.waiters
            .first_key_value()
            .map(|(_, waker)| waker.clone())
    }
}

/// A limiter's queues by key. Whoever has these locked may also write the limiter's [`Holds`].
#[derive(Default)]
pub(crate) struct Queues {
    pub by_key: HashMap<u64, Queue>,
    occupancy: Occupancy,
}

impl Queues {
    pub fn set_hold(&mut self, holds: &Holds, key: u64, hold: Hold, now: Nanos) {
        holds.set(&mut self.occupancy, key, hold, now);
    }

    /// Tells decisions how much is queued for `key`, and frees its queue if that is empty.
    pub fn publish(&mut self, holds: &Holds, key: u64) {
        let permits = self.by_key.get(&key).map_or(0, |queue| queue.permits);
        if permits == 0 {
            self.by_key.remove(&key);
            if 8 * (self.by_key.len() + 8) < self.by_key.capacity() {
                self.by_key.shrink_to(2 * self.by_key.len());
            }
        }
        let hold = Hold {
            queued: permits.try_into().unwrap_or(u64::MAX),
            ..holds.get(key)
        };
        self.set_hold(holds, key, hold, Nanos::ZERO);
    }
}
