//! Decisions: taking permits, and looking at them.

use std::time::Duration;

use super::handle::{Handle, Place};
use super::held::{conclude, decide_held, drop_finished_hold};
use crate::algorithm::{Remaining, Request};
use crate::decision::{Decision, Denied, Grant, Intent, Reason, Receipt};
use crate::engine::{Cell, Miss, Shared, Snapshot, Step, after_lost_race};
use crate::policy::Policy;
use crate::sync::AtomicU64;
use crate::table::Table;
use crate::time::Nanos;

impl Handle<'_> {
    /// As [`Limiter::try_acquire`](crate::Limiter::try_acquire).
    ///
    /// # Errors
    ///
    /// If the policy refuses.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Grant, Denied> {
        self.reserve(cost, Duration::ZERO)
    }

    /// As [`Limiter::reserve`](crate::Limiter::reserve).
    ///
    /// # Errors
    ///
    /// If the permits cannot be booked within `max_wait`.
    #[inline(always)]
    pub fn reserve(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        let max_wait = max_wait.into();
        self.decide(Request { cost, max_wait }, Intent::Take)
    }

    /// As [`Limiter::peek`](crate::Limiter::peek).
    ///
    /// # Errors
    ///
    /// If the policy would refuse.
    #[inline(always)]
    pub fn peek(&self, cost: u64) -> Result<Grant, Denied> {
        self.decide(Request::now(cost), Intent::Peek)
    }

    /// The largest cost that would pass now.
    #[inline(always)]
    pub fn available(&self) -> u64 {
        self.peek(0).map_or(0, |grant| grant.remaining())
    }

    /// As [`Limiter::take_up_to`](crate::Limiter::take_up_to).
    ///
    /// # Errors
    ///
    /// If there is not even one permit.
    #[inline(always)]
    pub fn take_up_to(&self, most: u64) -> Result<Grant, Denied> {
        let mut cost = most;
        loop {
            match self.try_acquire(cost) {
                Err(denied) if cost > denied.remaining().max(1) => cost = denied.remaining().max(1),
                decision => return decision,
            }
        }
    }

    /// How long until the limit has more permits than `grant` left it with.
    #[cfg(feature = "tower")]
    pub(crate) fn wait_for_more(&self, grant: &Grant) -> Nanos {
        let more = self.peek(grant.remaining().saturating_add(1));
        more.err()
            .and_then(|denied| denied.retry_after())
            .unwrap_or_default()
            .into()
    }

    /// As [`Self::try_acquire`], for a caller that should not get its own copy of the fast path.
    #[inline(never)]
    pub(crate) fn try_acquire_slowly(&self, cost: u64) -> Decision {
        self.try_acquire(cost)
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

    #[inline(always)]
    fn decide(&self, request: Request, intent: Intent) -> Decision {
        match self.place {
            Place::Whole(shared, word) => match &self.policy {
                None => decide_in_word((shared, word), request, intent),
                policy => by_fields(decide_any(self.place, policy.as_ref(), request, intent)),
            },
            Place::Key(table, key) => match &self.policy {
                None => decide_in_word((table, key), request, intent),
                Some(policy) => by_fields(decide_under_own((table, key), policy, request, intent)),
            },
        }
    }
}

/// A [`Place`] whose kind is known when compiling, so that each kind gets its own fast paths.
trait Target<'a>: Copy {
    fn cell(self) -> Option<Cell<'a>>;

    fn place(self) -> Place<'a>;
}

impl<'a> Target<'a> for (&'a Shared, &'a AtomicU64) {
    #[inline(always)]
    fn cell(self) -> Option<Cell<'a>> {
        Some(Place::whole(self.0, self.1))
    }

    fn place(self) -> Place<'a> {
        Place::Whole(self.0, self.1)
    }
}

impl<'a> Target<'a> for (&'a Table, u64) {
    #[inline(always)]
    fn cell(self) -> Option<Cell<'a>> {
        self.0.find(self.1)
    }

    fn place(self) -> Place<'a> {
        Place::Key(self.0, self.1)
    }
}

// Each of these tries one fast path, and hands on to the next if that gives no answer. The first is
// inlined, so that the parts of the answer that the caller does not read are never worked out.

#[cfg_attr(not(debug_assertions), inline(always))]
fn decide_in_word<'a>(target: impl Target<'a>, request: Request, intent: Intent) -> Decision {
    let Some(cell) = target.cell() else {
        return by_fields(decide_without_slot(target.place(), request, intent));
    };
    cell.try_in_word(
        request,
        intent,
        #[inline(always)]
        move |miss| {
            by_fields(match miss {
                Miss::Declined => decide_on_heap::<false>(target, None, request, intent),
                Miss::Lost(now) => retry_in_word(target, after_lost_race(now), request, intent),
                Miss::Stale => retry_in_word(target, None, request, intent),
            })
        },
    )
}

/// Copies a slower path's answer field by field. If that path wrote straight into the caller's
/// answer, the answer would have to live in memory, and the fast path would fill in all of it.
#[inline(always)]
fn by_fields(decision: Decision) -> Decision {
    let copy = |remaining: Remaining| Remaining::new(remaining.permits, remaining.reset_after);
    match decision {
        Ok(Grant {
            cost,
            delay,
            remaining,
            receipt:
                Receipt {
                    owner,
                    decided,
                    before,
                    stamp,
                },
        }) => Ok(Grant {
            cost,
            delay,
            remaining: copy(remaining),
            receipt: Receipt {
                owner,
                decided,
                before,
                stamp,
            },
        }),
        Err(Denied {
            reason,
            wait,
            remaining,
        }) => Err(Denied {
            reason,
            wait,
            remaining: copy(remaining),
        }),
    }
}

#[inline(never)]
fn retry_in_word<'a>(
    target: impl Target<'a>,
    lost_at: Option<Nanos>,
    request: Request,
    intent: Intent,
) -> Decision {
    let on_heap = move || decide_on_heap::<false>(target, None, request, intent);
    match target.cell() {
        Some(cell) => cell.retry_in_word(lost_at, request, intent, on_heap),
        None => decide_without_slot(target.place(), request, intent),
    }
}

#[inline(never)]
fn decide_under_own(
    target: (&Table, u64),
    policy: &Policy,
    request: Request,
    intent: Intent,
) -> Decision {
    let Some(cell) = target.cell() else {
        return decide_any(target.place(), Some(policy), request, intent);
    };
    cell.try_under_own(policy, request, intent, |_| {
        decide_on_heap::<false>(target, Some(policy), request, intent)
    })
}

#[inline(never)]
fn decide_on_heap<'a, const IS_RETRY: bool>(
    target: impl Target<'a>,
    policy: Option<&Policy>,
    request: Request,
    intent: Intent,
) -> Decision {
    let Some(cell) = target.cell() else {
        return decide_any(target.place(), policy, request, intent);
    };
    cell.decide_on_heap::<IS_RETRY>(
        policy,
        request,
        intent,
        #[inline(always)]
        move |miss| {
            match miss {
                Miss::Declined => return decide_any(target.place(), policy, request, intent),
                Miss::Lost(now) => _ = after_lost_race(now),
                Miss::Stale => {}
            }
            decide_on_heap::<true>(target, policy, request, intent)
        },
    )
}

#[inline(never)]
fn decide_without_slot(place: Place<'_>, request: Request, intent: Intent) -> Decision {
    if let (Place::Key(table, key), Intent::Take) = (place, intent)
        && let Some(grant) = table.try_insert(
            key,
            request.cost,
            #[inline(always)]
            |cell| {
                // Nobody sees this refusal. It only sends the call on to `decide_any`.
                cell.try_in_word(request, Intent::Take, |_| {
                    Err(Denied::never(Reason::Spent, Remaining::NONE))
                })
            },
        )
    {
        return Ok(grant);
    }
    decide_any(place, None, request, intent)
}

/// Any decision at all, and so every one that the fast paths decline.
#[inline(never)]
fn decide_any(
    place: Place<'_>,
    policy: Option<&Policy>,
    request: Request,
    intent: Intent,
) -> Decision {
    let handle = Handle {
        place,
        policy: policy.copied(),
    };
    // A cost of zero leaves the key under the policy that it has, as a peek does.
    let move_intent = if request.cost == 0 {
        Intent::Peek
    } else {
        intent
    };
    let mut doubted = None;
    handle.update_under_policy(move_intent, |snapshot| {
        let policy = handle.policy_at(snapshot);
        let step = if snapshot.is_held() {
            let hold = snapshot.shared.holds.get(snapshot.key);
            if drop_finished_hold(snapshot, hold) {
                return Step::Retry;
            }
            decide_held(snapshot, policy, hold, request, intent)
        } else {
            conclude(snapshot, policy, request, intent)
        };
        let is_doubtful = matches!(&step, Step::Return(Err(denied))
            if denied.retry_after().is_some_and(|wait| snapshot.config.may_be_skew(wait.into())));
        if is_doubtful && doubted.replace(snapshot.state) != Some(snapshot.state) {
            return Step::Retry;
        }
        step
    })
}
