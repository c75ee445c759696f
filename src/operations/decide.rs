//! Decisions: taking permits, and looking at them.

use std::time::Duration;

use super::handle::{Handle, Intent, Place};
use super::held::{conclude, decide_held, drop_finished_hold};
use crate::algorithm::{Request, Update, Verdict};
use crate::decision::{Decision, Denied, Grant};
use crate::engine::{Cell, Shared, Snapshot, Step};
use crate::policy::Policy;
use crate::sync::AtomicU64;
use crate::table::Table;
use crate::time::Nanos;

/// A CPU may read its counter while the load before it is still on its way, so a clock reading can
/// be older than the word by about a cache miss.
const SKEW: Nanos = Nanos(2000);

impl Handle<'_> {
    /// As [`Limiter::try_acquire`](crate::Limiter::try_acquire).
    ///
    /// # Errors
    ///
    /// If the policy refuses.
    #[inline]
    pub fn try_acquire(&self, cost: u64) -> Result<Grant, Denied> {
        self.reserve(cost, Duration::ZERO)
    }

    /// As [`Limiter::reserve`](crate::Limiter::reserve).
    ///
    /// # Errors
    ///
    /// If the permits cannot be booked within `max_wait`.
    #[inline]
    pub fn reserve(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        let max_wait = max_wait.into();
        self.decide(Request { cost, max_wait }, Intent::Take)
    }

    /// As [`Limiter::peek`](crate::Limiter::peek).
    ///
    /// # Errors
    ///
    /// If the policy would refuse.
    #[inline]
    pub fn peek(&self, cost: u64) -> Result<Grant, Denied> {
        self.decide(Request::now(cost), Intent::Peek)
    }

    /// The largest cost that would pass now.
    #[inline]
    pub fn available(&self) -> u64 {
        self.peek(0).map_or(0, |grant| grant.remaining())
    }

    /// As [`Limiter::take_up_to`](crate::Limiter::take_up_to).
    ///
    /// # Errors
    ///
    /// If there is not even one permit.
    #[inline]
    pub fn take_up_to(&self, most: u64) -> Result<Grant, Denied> {
        let mut cost = most;
        loop {
            match self.try_acquire(cost) {
                Err(denied) if cost > denied.remaining().max(1) => cost = denied.remaining().max(1),
                decision => return decision,
            }
        }
    }

    /// Takes `cost` under the default policy, for a limiter that has no pauses and no queues.
    pub(crate) fn take_now(snapshot: &Snapshot<'_>, cost: u64) -> Step<Decision> {
        conclude(
            snapshot,
            snapshot.default.policy,
            Request::now(cost),
            Intent::Take,
        )
    }

    #[inline]
    fn decide(&self, request: Request, intent: Intent) -> Decision {
        match self.place {
            Place::Whole(shared, word) => decide_whole(shared, word, request, intent),
            Place::Key(table, key) => decide_key(table, key, self.policy.as_ref(), request, intent),
        }
    }

    /// Any decision at all, and so every one that [`decide_plain`] declines.
    #[inline(never)]
    fn decide_any(&self, request: Request, intent: Intent) -> Decision {
        let moves_key = if request.cost == 0 {
            Intent::Peek
        } else {
            intent
        };
        self.update_under_policy(moves_key, |snapshot| {
            let policy = self.policy_at(snapshot);
            if !snapshot.is_held() {
                return conclude(snapshot, policy, request, intent);
            }
            let hold = snapshot.shared.holds.get(snapshot.key);
            if drop_finished_hold(snapshot, hold) {
                return Step::Retry;
            }
            decide_held(snapshot, policy, hold, request, intent)
        })
    }
}

#[inline(never)]
fn decide_whole(shared: &Shared, word: &AtomicU64, request: Request, intent: Intent) -> Decision {
    match decide_plain(Place::whole(shared, word), None, request, intent) {
        Some(decision) => decision,
        None => Handle::new(Place::Whole(shared, word)).decide_any(request, intent),
    }
}

#[inline(never)]
fn decide_key(
    table: &Table,
    key: u64,
    policy: Option<&Policy>,
    request: Request,
    intent: Intent,
) -> Decision {
    if let Some(cell) = table.find(key)
        && let Some(decision) = decide_plain(cell, policy, request, intent)
    {
        return decision;
    }
    let handle = Handle {
        place: Place::Key(table, key),
        policy: policy.copied(),
    };
    handle.decide_any(request, intent)
}

/// The usual decision, in which the rule alone answers and at most the word and its ring are
/// written. `None` means that there is more to this one, and that nothing was taken.
#[inline(always)]
fn decide_plain(
    cell: Cell<'_>,
    policy: Option<&Policy>,
    request: Request,
    intent: Intent,
) -> Option<Decision> {
    let (mut last_reading, mut may_doubt) = (None, true);
    let attempt = cell.attempt(
        #[inline(always)]
        |snapshot| {
            if !snapshot.is_plain() || !snapshot.config.decides_for(policy, snapshot.default) {
                return Step::Return(None);
            }
            // After a lost race, reading the clock again would give the winner time to win again.
            let old_reading = last_reading
                .take()
                .filter(|_| snapshot.is_safe_with_old_reading());
            let snapshot = snapshot.at(old_reading.unwrap_or_else(|| cell.shared.clock.read()));
            let (verdict, remaining) = snapshot.judge(request);
            match verdict {
                Verdict::Book {
                    update: Update::Grow(_),
                    ..
                } => return Step::Return(None),
                Verdict::Book {
                    delay: Nanos::ZERO, ..
                } => last_reading = Some(snapshot.now),
                // An old reading can only be stricter than a fresh one, so it may admit but not refuse.
                _ if old_reading.is_some() => return Step::Retry,
                Verdict::Wait(wait)
                    if wait < SKEW && may_doubt && !snapshot.config.absorbs(SKEW) =>
                {
                    may_doubt = false;
                    return Step::Retry;
                }
                _ => {}
            }
            let decision = snapshot.answer(request.cost, (verdict, remaining));
            match intent {
                Intent::Take => snapshot.book(verdict).map(|()| Some(decision)),
                Intent::Peek => Step::Return(Some(decision.map(Grant::into_preview))),
            }
        },
    );
    attempt.ok().flatten()
}
