//! What refunds must know besides a limit's state: its last reset, and cancellations that are
//! waiting for later ones.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::algorithm::Refund;
use crate::sync::{AtomicU64, Mutex, MutexGuard, lock};
use crate::time::Nanos;

/// Keys are spread over this many locks.
const SHARDS: usize = if cfg!(tickgate_loom) { 2 } else { 16 };

#[derive(Default)]
pub(crate) struct Record {
    /// The epoch that the key's last reset began.
    pub reset: Option<u32>,
    /// Refunds that later reservations are in the way of, in order of booking.
    pub open: Vec<Refund>,
    /// By then every permit that this is about has come back by itself.
    pub expires: Nanos,
}

#[derive(Default)]
pub(crate) struct Records {
    pub by_key: HashMap<u64, Record>,
    /// The latest reset whose record has expired.
    pub forgotten_reset: Option<u32>,
    prune_above: usize,
}

impl Records {
    /// The key's record, which will be kept at least until `expires`.
    pub fn keep(&mut self, key: u64, now: Nanos, expires: Nanos) -> &mut Record {
        // Pruning each time that the map has doubled costs a constant amount for each record.
        if self.by_key.len() > self.prune_above {
            for (_, record) in self.by_key.extract_if(|_, record| record.expires <= now) {
                if record
                    .reset
                    .is_some_and(|reset| !is_before(reset, self.forgotten_reset))
                {
                    self.forgotten_reset = record.reset;
                }
            }
            self.prune_above = 2 * self.by_key.len() + 8;
            self.by_key.shrink_to(self.prune_above);
        }
        let record = self.by_key.entry(key).or_default();
        record.expires = record.expires.max(expires);
        record
    }

    /// Whether the key has been reset since a grant that was made in `epoch`. An expired record can no
    /// longer say, so a grant that has `outlived` its own window is judged by every expired one.
    pub fn was_reset(&self, key: u64, epoch: u32, outlived: bool) -> bool {
        is_before(epoch, self.by_key.get(&key).and_then(|record| record.reset))
            || (outlived && is_before(epoch, self.forgotten_reset))
    }
}

/// Compares counts that wrap.
fn is_before(count: u32, other: Option<u32>) -> bool {
    other.is_some_and(|other| other.wrapping_sub(count).cast_signed() > 0)
}

#[derive(Default)]
pub(crate) struct Refunds {
    epoch: AtomicU64,
    shards: OnceLock<Box<[Mutex<Records>; SHARDS]>>,
}

impl Refunds {
    /// How many resets there have been, of any key, counting as one each time that a bucket has
    /// left refunds open. Each grant records it, so that its refund can tell which came later.
    #[inline]
    pub fn epoch(&self) -> u32 {
        self.epoch.load(Acquire) as u32
    }

    /// Returns the new epoch.
    pub fn advance_epoch(&self) -> u32 {
        (self.epoch.fetch_add(1, AcqRel) + 1) as u32
    }

    pub fn lock(&self, key: u64) -> MutexGuard<'_, Records> {
        lock(&self.shards.get_or_init(Box::default)[(key >> 8) as usize % SHARDS])
    }
}
