//! A few permits of one lease, kept where a thread reaches them fastest.
//!
//! Finding a thread's lease on a limiter costs as much as spending from it. So a thread that
//! keeps calling one limiter moves permits here, a handful at a time. What is here is lost when
//! the thread ends or turns to another limiter, and so it takes many calls to earn the cache.

use std::cell::Cell;

use crate::algorithm::Remaining;

const HANDFUL: u64 = 256;
const CALLS_TO_EARN: u32 = 1 << 17;

pub(super) struct LeaseCache {
    /// The limiter and epoch whose permits these are.
    owner: Cell<u64>,
    left: Cell<u64>,
    remaining: Cell<Remaining>,
    other_calls: Cell<u32>,
}

thread_local! {
    static CACHE: LeaseCache = const {
        LeaseCache { owner: Cell::new(0), left: Cell::new(0), remaining: Cell::new(Remaining::NONE), other_calls: Cell::new(0) }
    };
}

impl LeaseCache {
    #[inline(always)]
    pub fn spend(owner: u64, cost: u64) -> Option<Remaining> {
        CACHE.with(|cache| {
            (cache.owner.get() == owner && cost.wrapping_sub(1) < cache.left.get()).then(|| {
                cache.left.set(cache.left.get() - cost);
                cache.remaining.get().plus(cache.left.get())
            })
        })
    }

    /// After a call that was paid from the lease, moves a handful of its `left` here if it may.
    #[inline(always)]
    pub fn top_up(owner: u64, cost: u64, left: &Cell<u64>, remaining: &Cell<Remaining>) {
        CACHE.with(|cache| {
            cache.other_calls.set(cache.other_calls.get() + 1);
            if cache.owner.get() == owner || cache.other_calls.get() >= CALLS_TO_EARN {
                cache.fill(owner, cost, left, remaining);
            }
        });
    }

    #[cold]
    fn fill(&self, owner: u64, cost: u64, left: &Cell<u64>, remaining: &Cell<Remaining>) {
        let all = left.get() + Self::empty(owner);
        let handful = all.min(cost.saturating_mul(HANDFUL));
        left.set(all - handful);
        self.owner.set(owner);
        self.left.set(handful);
        self.remaining.set(remaining.get().plus(left.get()));
        self.other_calls.set(0);
    }

    /// Takes out what `owner` has here.
    pub fn empty(owner: u64) -> u64 {
        CACHE.with(|cache| {
            if cache.owner.get() == owner {
                cache.left.take()
            } else {
                0
            }
        })
    }
}
