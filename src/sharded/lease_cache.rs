//! A few permits of one lease, kept where a thread reaches them fastest.
//!
//! Finding a thread's lease on a limiter costs more than spending from it. So a thread that keeps
//! calling one limiter moves permits into a plain thread-local, a batch at a time. They are lost
//! when the thread ends or the cache passes to another limiter, so it changes hands rarely.

use std::cell::Cell;

use crate::algorithm::Remaining;

/// A batch pays for this many calls.
const CALLS_PER_BATCH: u64 = 256;
/// The cache passes to another limiter after this many calls have missed it. Losing a batch that
/// seldom wastes 0.2% of the permits at most.
const MISSES_TO_REPLACE: u32 = 1 << 17;

/// Whether `left` permits pay for `cost`. A cost of zero asks for fresh figures, so it is never
/// answered from a lease.
#[inline(always)]
pub(super) fn covers(left: u64, cost: u64) -> bool {
    cost.wrapping_sub(1) < left
}

pub(super) struct LeaseCache {
    /// The limiter and epoch whose permits these are.
    owner: Cell<u64>,
    left: Cell<u64>,
    /// What the central bucket and the rest of the lease held when the batch was taken.
    remaining: Cell<Remaining>,
    misses: Cell<u32>,
}

thread_local! {
    static CACHE: LeaseCache = const {
        LeaseCache { owner: Cell::new(0), left: Cell::new(0), remaining: Cell::new(Remaining::NONE), misses: Cell::new(0) }
    };
}

impl LeaseCache {
    /// Pays `cost` if `owner` has that much here, and returns what then remains.
    #[inline(always)]
    pub fn spend(owner: u64, cost: u64) -> Option<Remaining> {
        CACHE.with(|cache| {
            (cache.owner.get() == owner && covers(cache.left.get(), cost)).then(|| {
                cache.left.set(cache.left.get() - cost);
                cache.remaining.get().plus(cache.left.get())
            })
        })
    }

    /// After a call that was paid from the lease, moves a batch of its `left` here, if the
    /// cache is this owner's or is due to change hands.
    #[inline(always)]
    pub fn top_up(owner: u64, cost: u64, left: &Cell<u64>, remaining: &Cell<Remaining>) {
        CACHE.with(|cache| {
            cache.misses.set(cache.misses.get() + 1);
            if cache.owner.get() == owner || cache.misses.get() >= MISSES_TO_REPLACE {
                cache.fill(owner, cost, left, remaining);
            }
        });
    }

    #[cold]
    fn fill(&self, owner: u64, cost: u64, left: &Cell<u64>, remaining: &Cell<Remaining>) {
        let all = left.get() + Self::empty(owner);
        let batch = all.min(cost.saturating_mul(CALLS_PER_BATCH));
        left.set(all - batch);
        self.owner.set(owner);
        self.left.set(batch);
        self.remaining.set(remaining.get().plus(left.get()));
        self.misses.set(0);
    }

    /// How many permits `owner` has here.
    pub fn held(owner: u64) -> u64 {
        CACHE.with(|cache| {
            if cache.owner.get() == owner {
                cache.left.get()
            } else {
                0
            }
        })
    }

    /// Takes out what `owner` has here.
    pub fn empty(owner: u64) -> u64 {
        let held = Self::held(owner);
        CACHE.with(|cache| cache.left.set(cache.left.get() - held));
        held
    }
}
