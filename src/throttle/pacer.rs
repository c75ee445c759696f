//! Gets one transfer its permits, and its even share of a limit that is busy.
//!
//! Transfers take turns of equal size, as in deficit round robin. A turn is a place in line and
//! never a store of permits: a transfer with a small buffer pays for each call as it makes it, and
//! keeps its ticket, so that it is first in the queue until it has moved a whole turn's bytes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::Sleep;

use super::limits::{Each, Throttle};
use super::portion::{is_leaky, portion_when_alone, quantum};
use crate::algorithm::Remaining;
use crate::decision::{Denied, Grant, Reason};
use crate::operations::{Charge, Handle, Refused, TaskWaiter, try_first};
use crate::policy::{Kind, Policy};
use crate::time::Nanos;

/// How often a transfer tries again at a limit where it cannot queue, such as a `blocked` one.
const RETRY_INTERVAL: Nanos = Nanos::MILLISECOND.times(100);
/// How often a waiting transfer asks for a key's own policy.
const OWN_POLICY_INTERVAL: Nanos = Nanos::MILLISECOND.times(500);
/// For this long, the calls of one turn count as one call to a leaky bucket.
const LEAKY_CALL_SPAN: Nanos = Nanos::MILLISECOND.times(5);
/// Transfers that share a window spread its permits over half its period, or over half of this if
/// that is shorter.
const LONGEST_SPREAD: Nanos = Nanos::MILLISECOND.times(1000);
/// How much lateness of a timer the pace on a shared window makes up for.
const TIMER_SLACK: Nanos = Nanos::MILLISECOND.times(2);
/// At a busy limit, a transfer's turn is at most this many times that limit's own turn.
const QUANTA_IN_LONGEST_TURN: u64 = 20;

pub(super) struct Pacer {
    pub throttle: Throttle,
    /// Made at the first wait, so that a transfer that stays within its limits is small and quick.
    sharing: Option<Box<Sharing>>,
    /// A stream's turn is one item, where a pipe's is as many bytes as its limits suggest.
    largest_turn: u64,
}

/// A transfer's place among those that share its limits. Times are by the first limit's clock.
#[derive(Default)]
struct Sharing {
    /// Holds the ticket, from the wait for a turn until the end of that turn.
    waiter: Option<TaskWaiter>,
    is_queued: bool,
    turn: Option<Turn>,
    /// Others have lately waited at one of its limits, and are expected until this time.
    shared_until: Nanos,
    /// When it may next take from a shared window.
    resume_at: Nanos,
    timer: Option<Pin<Box<Sleep>>>,
}

struct Turn {
    began: Nanos,
    size: u64,
    moved: u64,
    /// Grants of no cost, against which the later calls of the turn can be settled.
    receipts: Each<Grant>,
}

/// A grant of no cost with the same receipt, so that more can be settled against it.
fn receipt(grant: &Grant) -> Grant {
    Grant { cost: 0, ..*grant }
}

fn has_waiters(handle: &Handle<'_>) -> bool {
    handle.shared().holds.get(handle.key()).queued > 0
}

impl Pacer {
    pub fn new(throttle: Throttle, largest_turn: u64) -> Self {
        Self {
            throttle,
            sharing: None,
            largest_turn,
        }
    }

    /// How many of `wanted` bytes the next call should move. It is zero only if `wanted` is.
    #[inline]
    pub fn portion(&self, wanted: usize) -> usize {
        let shared = self
            .sharing
            .as_ref()
            .filter(|sharing| sharing.shared_until > now(&self.throttle));
        let left = shared
            .and_then(|sharing| sharing.turn.as_ref())
            .map(|turn| turn.size - turn.moved);
        let most = (wanted as u64).min(left.unwrap_or(u64::MAX));
        self.throttle
            .handles()
            .fold(most, |most, handle| match shared {
                Some(_) => most.min(quantum(handle.policy())),
                None => portion_when_alone(&handle, most),
            }) as usize
    }

    /// Whether every limit can grant `bytes` in one call.
    pub fn can_grant(&self, bytes: usize) -> bool {
        self.throttle
            .handles()
            .all(|handle| bytes as u64 <= handle.policy().max_cost())
    }

    /// Waits for `length` permits, which is not zero, and runs `transfer`. That returns its outcome
    /// and how many of the permits it used, and the rest go back at once.
    ///
    /// It fails if a key's own policy is of the wrong algorithm, and wakes the task later even so.
    #[inline]
    pub fn poll_spend<T>(
        &mut self,
        context: &mut Context<'_>,
        length: usize,
        transfer: impl FnOnce(&mut Context<'_>) -> (T, usize),
    ) -> Poll<Result<T, Denied>> {
        // A transfer that never has to wait must still let its task's timeouts fire.
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        let (mut charges, mut grants) = (Each::new(), Each::new());
        for handle in self.throttle.handles() {
            charges.push(handle.charge(length as u64));
            grants.push(Grant::unbooked(0, Remaining::NONE));
        }
        let has_passed = charges.is_empty()
            || self.sharing.is_none()
                && try_first(&charges, &mut grants, std::time::Duration::MAX)
                    .is_some_and(|outcome| outcome.is_ok());
        if !has_passed {
            let sharing = self.sharing.get_or_insert_default();
            let recheck = self
                .throttle
                .has_own_policy()
                .then_some(OWN_POLICY_INTERVAL);
            ready!(sharing.poll(
                &mut charges,
                &mut grants,
                self.largest_turn,
                recheck,
                context
            ))?;
        }
        budget.made_progress();
        let (outcome, moved) = transfer(context);
        for (charge, grant) in charges.iter().zip(grants) {
            charge.handle.settle(grant, moved as u64);
        }
        if let Some(sharing) = &mut self.sharing {
            sharing.count(&charges, moved as u64);
            if sharing.waiter.is_none() && sharing.shared_until <= now(&self.throttle) {
                self.sharing = None;
            }
        }
        Poll::Ready(Ok(outcome))
    }

    /// Gives up its place in the queues, for a transfer that has nothing more to move.
    pub fn leave(&mut self) {
        if let Some(waiter) = self
            .sharing
            .take()
            .and_then(|sharing| sharing.waiter)
            .as_mut()
        {
            let charges: Each<_> = self
                .throttle
                .handles()
                .map(|handle| handle.charge(1))
                .collect();
            waiter.leave(&charges);
        }
    }
}

impl Drop for Pacer {
    fn drop(&mut self) {
        self.leave();
    }
}

/// The first limit's clock.
fn now(throttle: &Throttle) -> Nanos {
    throttle
        .handles()
        .next()
        .map_or(Nanos::ZERO, |handle| handle.shared().clock.read())
}

impl Sharing {
    /// Fills `grants`. A grant may be for less than was asked, and is then settled for the rest.
    fn poll(
        &mut self,
        charges: &mut [Charge<'_>],
        grants: &mut [Grant],
        largest_turn: u64,
        recheck: Option<Nanos>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Denied>> {
        let now = charges[0].handle.shared().clock.read();
        // Without this bound, a clock that has stepped back would lengthen the wait.
        self.resume_at = self.resume_at.min(now + LONGEST_SPREAD);
        if now < self.resume_at && !self.is_queued {
            self.wake_after(self.resume_at.since(now), context);
            return Poll::Pending;
        }
        if !self.is_queued {
            self.note_other_waiters(charges, now);
        }
        for charge in charges.iter_mut() {
            charge.cost = self.cost_to_wait_for(charge, now);
        }
        let Poll::Ready(outcome) = self.poll_queues(charges, grants, context) else {
            recheck.inspect(|&time| self.wake_after(time, context));
            return Poll::Pending;
        };
        if let Err(Refused { denied, .. }) = outcome {
            self.wake_after(denied.wait.min(RETRY_INTERVAL), context);
            return match denied.reason() {
                Reason::WrongAlgorithm => Poll::Ready(Err(denied)),
                _ => Poll::Pending,
            };
        }
        self.timer = None;
        self.note_other_waiters(charges, now);
        if let Some(turn) = &self.turn {
            for (grant, first) in grants.iter_mut().zip(&turn.receipts) {
                if grant.cost == 0 {
                    *grant = receipt(first);
                }
            }
        } else if self.waiter.is_some() {
            let size = turn_size(charges).min(largest_turn);
            let receipts = grants.iter().map(receipt).collect();
            self.turn = Some(Turn {
                began: now,
                size,
                moved: 0,
                receipts,
            });
        }
        Poll::Ready(Ok(()))
    }

    fn cost_to_wait_for(&self, charge: &Charge<'_>, now: Nanos) -> u64 {
        let policy = charge.handle.policy();
        let continues_call = |turn: &Turn| {
            now < turn.began + LEAKY_CALL_SPAN && turn.moved + charge.cost <= quantum(policy)
        };
        // A leaky bucket is empty between any two small calls, and the next in line would get in.
        if is_leaky(policy) && !self.is_queued && self.turn.as_ref().is_some_and(continues_call) {
            return 0;
        }
        // A write that was `Pending` may be bound to more than a lowered policy grants at once.
        charge.cost.min(policy.max_cost().max(1))
    }

    fn poll_queues(
        &mut self,
        charges: &[Charge<'_>],
        grants: &mut [Grant],
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Refused>> {
        if !self.is_queued
            && let Some(outcome) = try_first(charges, grants, std::time::Duration::MAX)
        {
            return Poll::Ready(outcome);
        }
        let waiter = self
            .waiter
            .get_or_insert_with(|| TaskWaiter::for_transfer(charges));
        let outcome = waiter.poll(charges, grants, context);
        self.is_queued = outcome.is_pending();
        outcome
    }

    fn note_other_waiters(&mut self, charges: &[Charge<'_>], now: Nanos) {
        for Charge { handle, .. } in charges.iter().filter(|charge| has_waiters(&charge.handle)) {
            let span = spread_of(handle.policy()).unwrap_or(Nanos::ZERO);
            self.shared_until = self.shared_until.max(now + span + LONGEST_SPREAD);
        }
    }

    /// Counts bytes that have moved against the turn, and against the pace on a shared window.
    ///
    /// A window frees its permits all at once, and they would go to whoever makes the largest calls
    /// fastest. So a transfer that shares one goes no faster than twice its rate.
    fn count(&mut self, charges: &[Charge<'_>], moved: u64) {
        if let Some(turn) = &mut self.turn {
            turn.moved += moved;
            if turn.moved >= turn.size {
                (self.turn, self.waiter) = (None, None);
            }
        }
        let time_for = |charge: &Charge<'_>| {
            let policy = charge.handle.policy();
            let spread = spread_of(policy)?;
            Some(Nanos(
                spread.0.saturating_mul(moved) / policy.max_cost() / 2,
            ))
        };
        if let Some(time) = charges.iter().filter_map(time_for).max() {
            let now = charges[0].handle.shared().clock.read();
            if now < self.shared_until {
                self.resume_at = self.resume_at.max(now.since(TIMER_SLACK)) + time;
            }
        }
    }

    fn wake_after(&mut self, time: Nanos, context: &mut Context<'_>) {
        let timer = self.timer.insert(Box::pin(tokio::time::sleep(time.into())));
        if timer.as_mut().poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
    }
}

/// A turn is sized by the widest limit that is busy, so that a transfer on a slow key gets the same
/// turn there as everyone else. It stays short enough for the others on that key to take theirs.
fn turn_size(charges: &[Charge<'_>]) -> u64 {
    let size = |charge: &Charge<'_>| quantum(charge.handle.policy());
    let busy = charges
        .iter()
        .filter(|charge| has_waiters(&charge.handle))
        .map(size);
    match busy.clone().min().zip(busy.max()) {
        Some((narrowest, widest)) => widest.min(narrowest.saturating_mul(QUANTA_IN_LONGEST_TURN)),
        None => charges.iter().map(size).min().unwrap_or(1),
    }
}

/// The period of a window or a log, up to [`LONGEST_SPREAD`].
fn spread_of(policy: Policy) -> Option<Nanos> {
    match policy.0 {
        Kind::TokenBucket { .. } | Kind::LeakyBucket { .. } => None,
        _ => policy.rate().map(|rate| rate.nanos().min(LONGEST_SPREAD)),
    }
}
