//! How many permits threads may be holding, and the recall of them all.
//!
//! A leased permit has not been used, so it is still in the bucket and keeps the bucket from
//! taking in another. The limiter therefore never counts the bucket fuller than its burst
//! less what is lent, and a lease that is spent late comes out of that difference.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sync::AtomicU64;

/// The sum of the threads' shares, each at least what its thread holds. Leases from another epoch
/// are void, and an odd epoch is a recall under way, in which no share changes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Loans {
    pub epoch: u32,
    pub lent: u32,
}

impl Loans {
    fn pack(self) -> u64 {
        u64::from(self.lent) << 32 | u64::from(self.epoch)
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        Self {
            epoch: word as u32,
            lent: (word >> 32) as u32,
        }
    }

    fn is_recalling(self) -> bool {
        self.epoch % 2 == 1
    }
}

/// The [`Loans`], in one atomic word.
///
/// A share grows before the write to the central bucket that fills it, and shrinks after the write
/// that records its use. `Acquire` and `Release` keep that order, so a thread that reads the
/// central bucket and then the pool never sees less lent than threads hold.
#[derive(Default)]
pub(super) struct Pool(AtomicU64);

impl Pool {
    #[inline]
    pub fn load(&self) -> Loans {
        Loans::unpack(self.0.load(Acquire))
    }

    fn change(&self, change: impl Fn(Loans) -> Option<Loans>) -> Result<Loans, Loans> {
        let outcome = self.0.fetch_update(AcqRel, Acquire, |word| {
            change(Loans::unpack(word)).map(Loans::pack)
        });
        outcome.map(Loans::unpack).map_err(Loans::unpack)
    }

    /// Tells whether a share of `epoch` could be changed, with the sum staying within `size`.
    pub fn resize(&self, epoch: u32, from: u32, to: u32, size: u32) -> bool {
        let resized = |loans: Loans| {
            let is_open = loans.epoch == epoch && !loans.is_recalling();
            let lent = is_open.then(|| (loans.lent - from).checked_add(to))??;
            (lent <= size).then_some(Loans { epoch, lent })
        };
        self.change(resized).is_ok()
    }

    /// Voids every lease. `charge` must book what was lent, since any of it may just have been
    /// spent. A thread that meets a recall under way finishes it rather than wait.
    pub fn recall(&self, charge: impl FnOnce(u32)) {
        let begin = |loans: Loans| Loans {
            epoch: loans.epoch | 1,
            ..loans
        };
        let (Ok(loans) | Err(loans)) = self.change(|loans| Some(begin(loans)));
        charge(loans.lent);
        let epoch = begin(loans).epoch;
        _ = self.change(|now| {
            (now.epoch == epoch).then_some(Loans {
                epoch: epoch.wrapping_add(1),
                lent: 0,
            })
        });
    }
}
