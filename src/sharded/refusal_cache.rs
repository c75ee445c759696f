//! Repeats a thread's last refusal by the coarse clock, while it cannot have changed much.

use std::cell::Cell;

use crate::algorithm::Remaining;
use crate::clock::Coarse;
use crate::decision::{Denied, Reason};
use crate::time::Nanos;

/// A wall clock can be set, so even a long wait is looked at again this often.
const LONGEST: Nanos = Nanos::SECOND;
/// Refusals within one tick that mark a thread as flooded.
const FLOOD: u32 = 16;
/// A bucket that takes this many ticks to fill loses nothing while a thread looks away for one.
const DEEP: u64 = 4;

/// Times are the coarse clock's.
#[derive(Clone, Copy)]
pub(super) struct RefusalCache {
    /// The limiter and epoch that refused, or zero.
    owner: u64,
    cost: u64,
    until: Nanos,
    due: Nanos,
    new_at: Nanos,
    remaining: u64,
}

thread_local! {
    static REFUSAL: Cell<RefusalCache> = const { Cell::new(RefusalCache::NONE) };
    /// An owner, a tick, and its refusals in that tick.
    static STREAK: Cell<(u64, Nanos, u32)> = const { Cell::new((0, Nanos::ZERO, 0)) };
}

impl RefusalCache {
    const NONE: Self = Self {
        owner: 0,
        cost: 0,
        until: Nanos::ZERO,
        due: Nanos::ZERO,
        new_at: Nanos::ZERO,
        remaining: 0,
    };

    #[inline(always)]
    pub fn refusal(owner: u64, cost: u64) -> Option<Denied> {
        if REFUSAL.get().owner != owner || REFUSAL.get().cost != cost {
            return None;
        }
        let (now, cached) = (Coarse::read(), REFUSAL.get());
        if now >= cached.until {
            REFUSAL.set(Self::NONE);
            return None;
        }
        let remaining = Remaining::new(cached.remaining, cached.new_at.since(now));
        Some(Denied::new(Reason::Spent, cached.due.since(now), remaining))
    }

    /// Whether this thread was flooded in this tick or the one before.
    fn is_flooded(coarse: Coarse, owner: u64) -> bool {
        let (last, tick, refusals) = STREAK.get();
        last == owner && refusals >= FLOOD && Coarse::read().since(tick) < coarse.tick.times(2)
    }

    /// The refusal for a flooded thread whose last lease emptied the bucket. Were it to ask
    /// again, it would spend the tick fetching permits one by one as they come.
    pub fn after_emptying(coarse: Coarse, owner: u64, turnover: Nanos) -> Option<Denied> {
        let may_repeat = turnover >= coarse.tick.times(DEEP) && Self::is_flooded(coarse, owner);
        may_repeat.then(|| Denied::new(Reason::Spent, coarse.tick, Remaining::new(0, turnover)))
    }

    /// Notes a refusal, by a bucket that fills in `turnover` if it is one.
    pub fn begin(coarse: Coarse, owner: u64, cost: u64, denied: &Denied, turnover: Nanos) {
        let Some(wait) = denied.retry_after().map(Nanos::from) else {
            return;
        };
        let (now, (last, tick, refusals)) = (Coarse::read(), STREAK.get());
        let goes_on = last == owner && tick == now || Self::is_flooded(coarse, owner);
        let refusals = if goes_on {
            refusals.saturating_add(1)
        } else {
            1
        };
        STREAK.set((owner, now, refusals));
        // The coarse clock is up to a tick behind, and may have moved since the refusal.
        let mut length = wait.since(coarse.tick.times(2)).min(LONGEST);
        if length == Nanos::ZERO && refusals >= FLOOD && turnover >= coarse.tick.times(DEEP) {
            length = Nanos(1);
        }
        if length > Nanos::ZERO {
            REFUSAL.set(Self {
                owner,
                cost,
                until: now + length,
                due: now + wait.max(coarse.tick),
                new_at: now + denied.remaining.reset_after,
                remaining: denied.remaining(),
            });
        }
    }
}
