//! What a bucket's next waiters may make up for, after a late timer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::Clock;
use crate::sync::LazyArray;
use crate::time::Nanos;

/// How late a waiter can be and still be charged as of when it was due. That covers a timer, and
/// bounds what is let out at once after a stall.
pub(crate) const CATCH_UP: Nanos = Nanos::MILLISECOND.times(5);
const CELLS: usize = 256;

/// For limits that have just fallen behind their rate: the time as of which the last waiter was
/// charged. A key that loses its cell to another only makes up for less, so nothing is ordered.
pub(crate) struct Lateness(LazyArray<AtomicU64>);

impl Default for Lateness {
    fn default() -> Self {
        Self(LazyArray::new(CELLS))
    }
}

impl Lateness {
    fn index(key: u64) -> usize {
        (key >> 56) as usize % CELLS
    }

    /// The time is mixed with the key, so that to any other key it reads as long past.
    pub fn set(&self, key: u64, charged_at: Nanos) {
        self.0
            .get_or_allocate(Self::index(key))
            .store(charged_at.0 ^ key, Relaxed);
    }

    /// That time, if it was only a moment ago.
    #[inline]
    pub fn get(&self, key: u64, clock: &Clock) -> Option<Nanos> {
        let cell = self.0.get(Self::index(key))?;
        match cell.load(Relaxed) {
            0 => None,
            mixed => Self::if_recent(cell, Nanos(mixed ^ key), clock),
        }
    }

    #[cold]
    fn if_recent(cell: &AtomicU64, charged_at: Nanos, clock: &Clock) -> Option<Nanos> {
        let is_recent = clock.read().0.wrapping_sub(charged_at.0) <= CATCH_UP.times(2).0;
        if !is_recent {
            cell.store(0, Relaxed);
        }
        is_recent.then_some(charged_at)
    }
}
