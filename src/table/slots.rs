//! A lock-free hash table of fingerprints and words. It knows nothing of what the words hold.
//!
//! A thread takes a slot by swapping its word for a claim. It then writes its fingerprint, checks
//! that the key has no other slot, and swaps the claim for the key's first state. Other threads
//! step round a claim and never wait for it.

use std::hint::select_unpredictable;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use crate::engine::{Packed, Word};
use crate::error::{Error, ErrorKind, bail};
use crate::sync::{AtomicU64, fence, zeroed};

/// Slots in a row, which is a cache line. The race tests have two, so that keys must compete.
pub(crate) const WIDTH: usize = if cfg!(any(test, tickgate_loom)) { 2 } else { 4 };
/// Rows that a key may live in. At full capacity a fifth of rows are full, and 0.2⁹ is 5 × 10⁻⁷.
const PROBES: usize = if cfg!(tickgate_loom) {
    1
} else if cfg!(test) {
    2
} else {
    9
};
/// The fingerprints of a row, and then its words.
const ROW: usize = 2 * WIDTH;
/// Rows and their overflow counts take 30.5 of the 32 bytes that a key of capacity may cost.
const ROWS_IN_32_KEYS: u64 = 15;
const MAX_CAPACITY: u64 = 1 << 28;

/// Turns a hash into a fingerprint, which is never zero. It is stirred, because fast hashers
/// leave runs of keys in a pattern that crowds some rows.
#[inline]
pub(crate) fn fingerprint(hash: u64) -> u64 {
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1
}

/// `value` scaled from all of `u64` down to `0..range`.
#[inline]
pub(super) fn scale(value: u64, range: usize) -> usize {
    ((u128::from(value) * range as u128) >> 64) as usize
}

pub(super) fn allocate(length: usize) -> Result<Box<[AtomicU64]>, Error> {
    zeroed(length).ok_or_else(|| {
        let message = format!(
            "cannot allocate {} bytes for a table; lower the capacity",
            8 * length as u64
        );
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    pub index: usize,
    /// The fingerprint of the key that has the slot, or zero.
    pub tenant: &'a AtomicU64,
    pub word: Word<'a>,
}

pub(crate) struct Slots {
    /// Asking for an aligned allocation would have it zeroed by hand, and so touched. Instead it
    /// is a little longer, and the rows start at `offset`.
    memory: Box<[AtomicU64]>,
    offset: usize,
    /// A prime, so that any stride visits different rows.
    rows: usize,
    /// A byte for each row: how many keys passed over it to live further on. A search ends at a
    /// row that none passed. A count that reaches 255 stays there.
    overflows: Box<[AtomicU64]>,
}

impl Slots {
    pub fn new(capacity: usize) -> Result<Self, Error> {
        let most = MAX_CAPACITY.min(isize::MAX as u64 / 32);
        if !(1..=most).contains(&(capacity as u64)) {
            bail!(
                InvalidSetting,
                "the capacity must be from 1 to {most} keys, not {capacity}; give the most keys that are active at once"
            );
        }
        let is_prime = |n: &usize| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
        let fit = (capacity as u64 * ROWS_IN_32_KEYS / 32) as usize;
        let rows = (PROBES..=fit)
            .rev()
            .chain(PROBES..)
            .find(is_prime)
            .unwrap_or(PROBES);
        let memory = allocate(rows * ROW + 7)?;
        Ok(Self {
            offset: (memory.as_ptr().addr().wrapping_neg() % 64) / size_of::<AtomicU64>().max(8),
            memory,
            rows,
            overflows: allocate(rows.div_ceil(8))?,
        })
    }

    pub fn len(&self) -> usize {
        self.rows * WIDTH
    }

    #[inline]
    fn row(&self, row: usize) -> &[AtomicU64] {
        &self.memory[self.offset + row * ROW..][..ROW]
    }

    #[inline]
    pub fn slot(&self, index: usize) -> Slot<'_> {
        let row = self.row(index / WIDTH);
        Slot {
            index,
            tenant: &row[index % WIDTH],
            word: Word(&row[WIDTH + index % WIDTH]),
        }
    }

    /// The rows that `key` may live in, its home row first.
    #[inline]
    pub fn probes(&self, key: u64) -> impl Iterator<Item = usize> + Clone + use<> {
        let (rows, mut row) = (self.rows, scale(key, self.rows));
        let stride = 1 + scale(key.rotate_right(27), rows - 1);
        (0..PROBES).map(move |_| {
            let next = (row + stride).checked_sub(rows).unwrap_or(row + stride);
            std::mem::replace(&mut row, next)
        })
    }

    /// A slot in the key's home row that has its fingerprint. Most keys are found here.
    #[inline(always)]
    pub fn find_at_home(&self, key: u64) -> Option<Slot<'_>> {
        let home = scale(key, self.rows);
        let row = self.row(home);
        // A branch on which slot it is would be mispredicted.
        let mut place = WIDTH;
        for (candidate, tenant) in row[..WIDTH].iter().enumerate() {
            place = select_unpredictable(tenant.load(Acquire) == key, candidate, place);
        }
        (place < WIDTH).then(|| Slot {
            index: home * WIDTH + place,
            tenant: &row[place],
            word: Word(&row[WIDTH + place]),
        })
    }

    /// Shows `visit` each slot that has the key's fingerprint, until it returns something. All
    /// but one of them are claims.
    #[inline]
    pub fn find_map<'a, T>(
        &'a self,
        key: u64,
        mut visit: impl FnMut(Slot<'a>) -> Option<T>,
    ) -> Option<T> {
        for row in self.probes(key) {
            for (place, tenant) in self.row(row)[..WIDTH].iter().enumerate() {
                if tenant.load(Acquire) == key
                    && let Some(found) = visit(self.slot(row * WIDTH + place))
                {
                    return Some(found);
                }
            }
            if self.overflows[row / 8].load(Acquire).to_le_bytes()[row % 8] == 0 {
                break;
            }
        }
        None
    }

    /// Adds `step` to the overflow count of each row that `key` passes on its way to `index`.
    #[inline]
    fn count_overflow(&self, key: u64, index: usize, step: i8) {
        for row in self.probes(key).take_while(|&row| row != index / WIDTH) {
            _ = self.overflows[row / 8].fetch_update(AcqRel, Acquire, |counts| {
                let mut counts = counts.to_le_bytes();
                let count = &mut counts[row % 8];
                *count = (*count < u8::MAX).then(|| count.wrapping_add_signed(step))?;
                Some(u64::from_le_bytes(counts))
            });
        }
    }

    /// Takes charge of a slot whose word the caller has just swapped for [`Packed::CLAIMED`].
    #[inline]
    pub fn claimed<'a>(&'a self, slot: Slot<'a>) -> Claim<'a> {
        Claim { slots: self, slot }
    }
}

/// A slot that only this thread may write. Dropping the claim leaves the slot vacant, so a panic
/// in a user's clock loses nothing.
pub(crate) struct Claim<'a> {
    slots: &'a Slots,
    pub slot: Slot<'a>,
}

impl Claim<'_> {
    #[inline]
    fn set_tenant(&self, key: u64) {
        let (old, index) = (self.slot.tenant.load(Acquire), self.slot.index);
        if key != 0 {
            self.slots.count_overflow(key, index, 1);
        }
        self.slot.tenant.store(key, Release);
        if old != 0 {
            self.slots.count_overflow(old, index, -1);
        }
    }

    /// Writes the key's fingerprint, and tells whether the key has no other slot that `is_live`.
    ///
    /// Two threads may claim two slots for the same key at once. Each writes its fingerprint
    /// before it searches, so with the fence between, at least one sees the other's claim and
    /// revokes it. Otherwise the key would get two allowances.
    #[inline]
    pub fn assign(&self, key: u64, is_live: impl Fn(Slot<'_>) -> bool) -> bool {
        self.set_tenant(key);
        fence(SeqCst);
        let is_rival =
            |slot: Slot<'_>| slot.index != self.slot.index && !revoke(slot) && is_live(slot);
        self.slots
            .find_map(key, |slot| is_rival(slot).then_some(()))
            .is_none()
    }

    /// Makes `word` the key's first state, unless the claim was revoked.
    #[inline]
    pub fn publish(self, word: Packed) -> bool {
        let is_published = self
            .slot
            .word
            .compare_and_swap(Packed::CLAIMED, word)
            .is_ok();
        if is_published {
            std::mem::forget(self);
        }
        is_published
    }

    /// Gives the slot to a key that no other thread can be giving one. A revocation can only have
    /// been meant for the slot's last key, so it is ignored.
    pub fn publish_unrivalled(self, key: u64, word: Packed) {
        self.set_tenant(key);
        self.slot.word.store(word);
        std::mem::forget(self);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.set_tenant(0);
        self.slot.word.store(Packed::VACANT);
    }
}

/// Makes a claim on the slot fail, and tells whether there was one.
pub(super) fn revoke(slot: Slot<'_>) -> bool {
    slot.word.load().is_claimed()
        && slot
            .word
            .compare_and_swap(Packed::CLAIMED, Packed::REVOKED)
            .err()
            .is_none_or(Packed::is_claimed)
}
