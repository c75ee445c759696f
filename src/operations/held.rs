//! Decisions that the rule alone does not answer: under `blocked` or `unlimited`, in a pause, or
//! behind a queue.

use crate::algorithm::{Remaining, Request, Verdict};
use crate::decision::{Decision, Denied, Grant, Intent, Reason};
use crate::engine::{Hold, Snapshot, Step};
use crate::policy::Policy;
use crate::sync::try_lock;
use crate::time::Nanos;

/// The answer of `policy`, with no regard to a hold.
#[inline]
pub(super) fn conclude(
    snapshot: &Snapshot<'_>,
    policy: Policy,
    request: Request,
    intent: Intent,
) -> Step<Decision> {
    Step::Return(match shut_by(snapshot, policy) {
        Some(_) if request.cost == 0 => Ok(Grant::unbooked(0, Remaining::NONE)),
        Some(reason) => Err(Denied::never(reason, Remaining::NONE)),
        None if policy.rate().is_some() => return snapshot.decide(request, intent),
        None if intent == Intent::Peek => Ok(Grant::unbooked(0, Remaining::UNLIMITED)),
        None => Ok(Grant::unbooked(request.cost, Remaining::UNLIMITED)),
    })
}

/// Why `policy` refuses every cost but zero, if it does.
#[inline]
fn shut_by(snapshot: &Snapshot<'_>, policy: Policy) -> Option<Reason> {
    if policy == Policy::blocked() {
        Some(Reason::Blocked)
    } else {
        // A key may have got its policy before the limiter had an algorithm. It keeps that policy,
        // as it does on the fast paths.
        let is_allowed = snapshot.default.accepts(policy) || snapshot.config.policy == policy;
        (!is_allowed).then_some(Reason::WrongAlgorithm)
    }
}

/// Clears the flag of a hold that no longer changes any answer, unless that would mean waiting for
/// the lock. Without the lock, a pause that is being set could be cleared with it.
pub(super) fn drop_finished_hold(snapshot: &Snapshot<'_>, hold: Hold) -> bool {
    let Snapshot {
        shared, key, now, ..
    } = *snapshot;
    let is_finished = hold.queued == 0
        && hold.paused_until <= now
        && resumed(snapshot, hold, 0).state == snapshot.state;
    is_finished
        && try_lock(&shared.queues).is_some_and(|mut queues| {
            let is_dropped = shared.holds.get(key) == hold && snapshot.try_clear_held();
            if is_dropped {
                queues.set_hold(&shared.holds, key, Hold::default(), now);
            }
            is_dropped
        })
}

/// The limit as a call of `cost` finds it at the end of the pause, or now if that is later.
pub(super) fn resumed<'a>(snapshot: &Snapshot<'a>, hold: Hold, cost: u64) -> Snapshot<'a> {
    let later = snapshot.at(snapshot.now.max(hold.paused_until));
    match snapshot.rule().as_bucket() {
        Some(bucket) if hold.paused_until > Nanos::ZERO => {
            later.with_state(bucket.after_pause(later.state, later.now, hold.paused_until, cost))
        }
        _ => later,
    }
}

/// How long until the rule accepts `request`.
pub(super) fn wait_for(snapshot: &Snapshot<'_>, request: Request) -> Nanos {
    match snapshot.judge(request).0 {
        Verdict::Wait(wait) => wait,
        Verdict::TooLarge => Nanos::MAX,
        Verdict::Free | Verdict::Book { .. } => Nanos::ZERO,
    }
}

/// The least time until `cost` passes, if `queued` permits go first in calls of unknown size. It
/// is exact for a bucket.
pub(super) fn time_behind(snapshot: &Snapshot<'_>, queued: u64, cost: u64) -> Nanos {
    if let Some(bucket) = snapshot.rule().as_bucket() {
        return bucket.time_behind(snapshot.state, snapshot.now, queued, cost);
    }
    let (rule, now) = (snapshot.rule(), snapshot.now);
    let beyond_now = queued
        .saturating_add(cost)
        .saturating_sub(snapshot.remaining().permits + 1);
    let first = now + wait_for(snapshot, Request::now(1));
    let last = rule.after_periods(first, beyond_now / rule.bounds().max_cost);
    wait_for(snapshot, Request::now(cost)).max(last.since(now))
}

/// What is left of a limit that has `hold`. No cost passes during a pause or behind a queue.
fn remaining_under(snapshot: &Snapshot<'_>, policy: Policy, hold: Hold) -> Remaining {
    let pause = hold.paused_until.since(snapshot.now);
    let after_pause = match policy.rate() {
        Some(_) => snapshot.at(snapshot.now + pause).remaining(),
        None => Remaining::UNLIMITED,
    };
    let is_open = pause == Nanos::ZERO && hold.queued == 0;
    let permits = if is_open { after_pause.permits } else { 0 };
    Remaining::new(permits, pause + after_pause.reset_after)
}

/// Decides as of the end of the pause, and behind the queue.
pub(super) fn decide_held(
    snapshot: &Snapshot<'_>,
    policy: Policy,
    mut hold: Hold,
    request: Request,
    intent: Intent,
) -> Step<Decision> {
    if shut_by(snapshot, policy).is_some() {
        return conclude(snapshot, policy, request, intent);
    }
    if snapshot.now > hold.queued_until {
        // The waiters have not taken their turn, so they no longer go first.
        hold.queued = 0;
    }
    let remaining = remaining_under(snapshot, policy, hold);
    if request.cost == 0 || request.cost > policy.max_cost() {
        return conclude(snapshot, policy, request, intent).map(|decision| match decision {
            Ok(grant) => Ok(Grant { remaining, ..grant }),
            Err(denied) => Err(Denied {
                remaining,
                ..denied
            }),
        });
    }
    let pause = hold.paused_until.since(snapshot.now);
    let is_metered = policy.rate().is_some();
    let refuse = |wait| {
        let reason = match (pause, hold.queued) {
            (Nanos::ZERO, 0) => Reason::Spent,
            (Nanos::ZERO, _) => Reason::Queued,
            _ => Reason::Paused,
        };
        Step::Return(Err(Denied::new(reason, wait, remaining)))
    };
    // Under `unlimited` the rule does not apply, and only the pause makes a call wait.
    let if_metered = |wait| if is_metered { wait } else { Nanos::ZERO };
    if hold.queued > 0 {
        // The waiters' own costs are not known here, so the first is taken to be one permit.
        let later = resumed(snapshot, hold, 1);
        return refuse(pause + if_metered(time_behind(&later, hold.queued, request.cost)));
    }
    let later = resumed(snapshot, hold, request.cost);
    let delay = pause + if_metered(wait_for(&later, Request::now(request.cost)));
    let too_late_by = delay.since(request.max_wait.min(snapshot.rule().bounds().max_delay));
    // However long the caller would wait, a leaky bucket may be full or the start out of reach.
    let any_wait = Request {
        max_wait: Nanos::MAX,
        ..request
    };
    let wait = match if_metered(wait_for(&later, any_wait)) {
        Nanos::ZERO => too_late_by,
        until_bookable => too_late_by.max(pause + until_bookable),
    };
    if wait > Nanos::ZERO {
        return refuse(wait);
    }
    // `resumed` has added the pause to a token bucket's debt. It is booked at the real time, so that
    // it marks a booking for the end of the pause as a reservation.
    let is_token_bucket = is_metered && snapshot.rule().is_token_bucket();
    let at = if is_token_bucket {
        later.at(snapshot.now)
    } else {
        later
    };
    let mut step = conclude(&at, policy, any_wait, intent);
    // A leaky bucket is booked as of the end of the pause, since the pause takes no room in its
    // queue. There the call may start at once, but from here it is a reservation.
    if let (Some(bucket), Step::Swap(next, _)) = (snapshot.rule().as_bucket(), &mut step)
        && pause > Nanos::ZERO
    {
        *next = at.map_state(*next, |state| bucket.as_reserved(state));
    }
    step.map(|decision| {
        decision.map(|mut grant| {
            (grant.receipt.decided, grant.receipt.before) = (snapshot.now, snapshot.state);
            grant.remaining.reset_after = at.now.since(snapshot.now) + grant.remaining.reset_after;
            grant.remaining.permits *= u64::from(pause == Nanos::ZERO);
            Grant { delay, ..grant }
        })
    })
}
