//! The ring that holds a log's history, and the budget that rings are allocated from.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::algorithm::{Append, Batch, Entry, History, coarsen};
use crate::sync::AtomicU64;

/// A ring of up to this many places is always allowed, and is not counted against the budget.
const FREE_PLACES: usize = if cfg!(any(test, tickgate_loom)) {
    4
} else {
    16
};
const DEFAULT_BUDGET: u64 = 256 << 20;

/// The bytes that one limiter's larger rings may take. These are only counts, and order nothing.
pub(crate) struct Budget {
    pub limit: std::sync::atomic::AtomicU64,
    used: std::sync::atomic::AtomicU64,
    /// How many times a history was made coarser because it could not grow.
    pub coarsenings: std::sync::atomic::AtomicU64,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            limit: DEFAULT_BUDGET.into(),
            used: 0.into(),
            coarsenings: 0.into(),
        }
    }
}

impl Budget {
    /// Whether over three quarters are used, so that idle histories should be freed.
    pub fn is_short(&self) -> bool {
        self.used.load(Relaxed) > self.limit.load(Relaxed) / 4 * 3
    }

    /// Takes the bytes for `places`, if they fit once `replaced` places have been freed.
    fn take(&self, places: usize, replaced: usize) -> bool {
        let most = self
            .limit
            .load(Relaxed)
            .saturating_add(Self::bytes(replaced));
        let take = |used| {
            Some(used + Self::bytes(places)).filter(|&used| used <= most || places <= replaced)
        };
        self.used.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    fn bytes(places: usize) -> u64 {
        if places > FREE_PLACES {
            16 * places as u64
        } else {
            0
        }
    }
}

/// Within one ring, the numbers at each place only ever rise. So any thread may write an entry,
/// late or twice, and nobody waits for a writer that has stalled. Whatever would lower a number,
/// such as a refund, builds a new ring instead.
#[derive(Default)]
pub(crate) struct Ring {
    /// An expiry and a running total each.
    entries: Box<[[AtomicU64; 2]]>,
    base: u64,
    /// Only a hint, so it needs no ordering.
    cursor: std::sync::atomic::AtomicU64,
    budget: Option<Arc<Budget>>,
}

impl Ring {
    /// A ring that holds `batches` and has room for more, for a log of `amount` permits. If the
    /// budget does not allow that, it is no larger than the one it replaces, and coarser.
    pub fn new(
        mut batches: &mut [Batch],
        amount: u64,
        budget: &Arc<Budget>,
        replaced: &Self,
    ) -> Self {
        let least = (amount.min(FREE_PLACES as u64) as usize + 2).min(FREE_PLACES);
        let mut places = (batches.len() + batches.len() / 4 + 3)
            .max(least)
            .next_power_of_two();
        if places > FREE_PLACES && !budget.take(places, replaced.entries.len()) {
            places = replaced.entries.len().max(FREE_PLACES).max(8);
            budget.used.fetch_add(Budget::bytes(places), Relaxed);
            budget.coarsenings.fetch_add(1, Relaxed);
            let kept = coarsen(batches, places / 2);
            batches = &mut batches[..kept];
        }
        // The batches end at the last place, so the word's first entry goes in place zero.
        let (oldest, mut total) = (places - batches.len(), 0_u64);
        let entry = |place: usize| {
            let batch = place.checked_sub(oldest).map(|index| batches[index]);
            total = total.wrapping_add(batch.map_or(0, |batch| batch.count));
            [batch.map_or(0, |batch| batch.expiry), total].map(AtomicU64::new)
        };
        Self {
            entries: (0..places).map(entry).collect(),
            base: batches.last().map_or(0, |batch| batch.expiry),
            cursor: (oldest as u64).into(),
            budget: (places > FREE_PLACES).then(|| budget.clone()),
        }
    }

    /// Whether a new ring for that many entries would give the budget most of this one back.
    pub fn is_oversized_for(&self, entries: u64) -> bool {
        self.budget.is_some() && entries < self.places() / 8
    }

    #[inline(always)]
    fn at(&self, place: u64) -> Option<&[AtomicU64; 2]> {
        self.entries
            .get(place as usize & self.entries.len().wrapping_sub(1))
    }

    /// Writes are `Release` and reads `Acquire`, so a reader that sees an entry from a later lap
    /// also sees that the word has moved on.
    ///
    /// The entry's total was worked out from the ring. So it is written only if the word
    /// `is_intact`, which shows that the ring was not overwritten meanwhile.
    #[inline]
    pub fn append(&self, append: Option<Append>, is_intact: impl FnOnce() -> bool) -> bool {
        let Some((append, [expiry, total])) =
            append.and_then(|append| Some((append, self.at(append.place)?)))
        else {
            return false;
        };
        if !is_intact() {
            return false;
        }
        expiry.fetch_max(append.entry.expiry, AcqRel);
        total.fetch_max(append.entry.total, AcqRel);
        self.cursor.store(append.cursor, Relaxed);
        true
    }
}

impl History for Ring {
    #[inline]
    fn places(&self) -> u64 {
        self.entries.len() as u64
    }

    #[inline(always)]
    fn entry(&self, place: u64) -> Entry {
        self.at(place)
            .map_or_else(Entry::default, |[expiry, total]| Entry {
                expiry: expiry.load(Acquire),
                total: total.load(Acquire),
            })
    }

    #[inline]
    fn base(&self) -> u64 {
        self.base
    }

    #[inline]
    fn cursor(&self) -> u64 {
        self.cursor.load(Relaxed)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        if let Some(budget) = &self.budget {
            budget
                .used
                .fetch_sub(Budget::bytes(self.entries.len()), Relaxed);
        }
    }
}
