//! Each key's count of calls in flight, as one word in a table. Nothing here takes a lock.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::engine::Packed;
use crate::error::Error;
use crate::sync::thread;
use crate::table::{Slot, Slots, WIDTH};

/// A word's value, unpacked.
///
/// ```text
///  63        62       61       60 - 0
/// claimed | queued | wanted | salt + calls
/// ```
///
/// The salt is 60 bits of the key's fingerprint, and guards against ABA: a stalled call cannot win
/// its compare-and-swap on a slot that has gone to another key with as many calls. It is added,
/// so that a call can end with one subtraction.
///
/// The two flags change only under the waiters' lock, and a slot with either keeps its key unless
/// the holder of that lock hands it over.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Count {
    pub calls: u32,
    /// The key has waiters, so its free places are theirs.
    pub is_queued: bool,
    /// A key with no slot waits for one in this row.
    pub is_wanted: bool,
}

const QUEUED: u64 = 1 << 62;
const WANTED: u64 = 1 << 61;
const SALT: u64 = (1 << 60) - 1;

impl Count {
    #[inline]
    fn pack(self, key: u64) -> Packed {
        let flags = (u64::from(self.is_queued) * QUEUED) | (u64::from(self.is_wanted) * WANTED);
        Packed::from_bits(flags | ((key & SALT) + u64::from(self.calls)))
    }

    /// `None` if the word is a claim, or is another key's.
    #[inline]
    fn unpack(word: Packed, key: u64) -> Option<Self> {
        let calls = (word.bits() & !(QUEUED | WANTED)).wrapping_sub(key & SALT);
        Some(Self {
            calls: calls.try_into().ok()?,
            is_queued: word.bits() & QUEUED != 0,
            is_wanted: word.bits() & WANTED != 0,
        })
    }

    /// Whether the slot has fallen idle, and is about to go to a key that waits for room.
    #[inline]
    pub fn is_promised(self) -> bool {
        self.is_wanted && self.calls == 0 && !self.is_queued
    }
}

/// A slot as it was read. A vacant one has the key zero.
#[derive(Clone, Copy)]
pub(super) struct Seen<'a> {
    pub slot: Slot<'a>,
    pub key: u64,
    pub count: Count,
}

impl<'a> Seen<'a> {
    /// `None` if the slot is changing hands.
    #[inline]
    fn read(slot: Slot<'a>) -> Option<Self> {
        // The word comes first, so the key is no older than it. A newer key has another salt.
        let word = slot.word.load();
        let key = slot.tenant.load(Acquire);
        Count::unpack(word, key).map(|count| Self { slot, key, count })
    }

    #[inline]
    fn compare_and_swap(self, next: Packed) -> bool {
        let seen = self.count.pack(self.key);
        self.slot.word.compare_and_swap(seen, next).is_ok()
    }

    /// Writes the count, unless the word has moved since it was read.
    #[inline]
    pub fn set(self, next: Count) -> bool {
        self.compare_and_swap(next.pack(self.key))
    }
}

/// Why [`Counts::update`] changed nothing.
pub(super) enum Unchanged<'a> {
    /// The caller turned this count down.
    Declined(Seen<'a>),
    /// The key has no slot, and none on its way is free.
    NoRoom,
}

pub(super) struct Counts(Slots);

impl Counts {
    pub fn new(capacity: usize) -> Result<Self, Error> {
        Slots::new(capacity).map(Self)
    }

    pub fn read(&self, index: usize) -> Option<Seen<'_>> {
        Seen::read(self.0.slot(index))
    }

    pub fn find(&self, key: u64) -> Option<Seen<'_>> {
        self.0
            .find_map(key, |slot| Seen::read(slot).filter(|seen| seen.key == key))
    }

    /// The rows that the key may live in.
    pub fn rows(&self, key: u64) -> impl Iterator<Item = usize> + use<> {
        self.0.probes(key)
    }

    pub fn row_of(index: usize) -> usize {
        index / WIDTH
    }

    pub fn indices(row: usize) -> impl Iterator<Item = usize> {
        row * WIDTH..(row + 1) * WIDTH
    }

    /// Applies `step` to the key's count, and returns the index of its slot. A key with no slot
    /// gets one, and `step` must accept the count of zero that it starts from.
    #[inline(always)]
    pub fn update(
        &self,
        key: u64,
        step: impl Fn(Count) -> Option<Count>,
    ) -> Result<usize, Unchanged<'_>> {
        if let Some(seen) = self.0.find_at_home(key).and_then(Seen::read)
            && seen.key == key
            && seen.set(step(seen.count).ok_or(Unchanged::Declined(seen))?)
        {
            return Ok(seen.slot.index);
        }
        self.update_anywhere(key, step)
    }

    #[inline(never)]
    fn update_anywhere(
        &self,
        key: u64,
        step: impl Fn(Count) -> Option<Count>,
    ) -> Result<usize, Unchanged<'_>> {
        loop {
            if let Some(seen) = self.find(key) {
                if seen.set(step(seen.count).ok_or(Unchanged::Declined(seen))?) {
                    return Ok(seen.slot.index);
                }
            } else if let Some(free) = self.free_slot(key)? {
                let first = step(Count::default()).ok_or(Unchanged::NoRoom)?;
                if free.compare_and_swap(Packed::CLAIMED) {
                    let claim = self.0.claimed(free.slot);
                    if claim.assign(key, |rival| rival.tenant.load(Acquire) == key)
                        && claim.publish(first.pack(key))
                    {
                        return Ok(free.slot.index);
                    }
                }
            } else {
                thread::yield_now();
            }
        }
    }

    /// A vacant slot, or else an idle one, in the first of the key's rows that has either. `None`
    /// means that it is too early to tell, because a slot is changing hands or has become the key's.
    fn free_slot(&self, key: u64) -> Result<Option<Seen<'_>>, Unchanged<'_>> {
        let mut failure = Err(Unchanged::NoRoom);
        for row in self.rows(key) {
            let mut idle = None;
            for index in Self::indices(row) {
                match self.read(index).filter(|seen| seen.key != key) {
                    None => failure = Ok(None),
                    Some(seen) if seen.count != Count::default() => {}
                    Some(vacant) if vacant.key == 0 => return Ok(Some(vacant)),
                    Some(seen) => idle = Some(seen),
                }
            }
            if idle.is_some() {
                return Ok(idle);
            }
        }
        failure
    }

    /// Ends a call, and tells whether a waiter may now be able to go on.
    #[inline]
    pub fn release(&self, index: usize) -> bool {
        // A waiter sets its flag in this same word. So either it sees the lower count, or this
        // call sees the flag.
        let before = self.0.slot(index).word.0.fetch_sub(1, AcqRel);
        before & (QUEUED | WANTED) != 0
            && self
                .read(index)
                .is_some_and(|seen| seen.count.is_queued || seen.count.is_promised())
    }

    /// Sets or clears the wanted flag of each slot in a row. It waits for claims to end.
    pub fn set_wanted(&self, row: usize, is_wanted: bool) {
        for index in Self::indices(row) {
            while !self.read(index).is_some_and(|seen| {
                seen.count.is_wanted == is_wanted
                    || seen.set(Count {
                        is_wanted,
                        ..seen.count
                    })
            }) {
                thread::yield_now();
            }
        }
    }

    /// Gives a promised slot to a key that waits for room. Every slot on that key's way is wanted,
    /// so no other thread can be giving it a second one.
    pub fn hand_over(&self, promised: Seen<'_>, key: u64) {
        let first = Count {
            is_queued: true,
            ..promised.count
        };
        promised.slot.word.store(Packed::CLAIMED);
        self.0
            .claimed(promised.slot)
            .publish_unrivalled(key, first.pack(key));
    }
}
