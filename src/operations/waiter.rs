//! One caller's wait, apart from how it sleeps.
//!
//! Waiters queue uncharged, so one that gives up costs nothing. Only the head watches the clock.

use std::task::Waker;

use super::handle::{Handle, Place};
use super::held::{decide_held, resumed, time_behind, wait_for};
use super::several::{Charge, Refused, Totals, take_each};
use crate::algorithm::{Remaining, Request};
use crate::decision::{Decision, Denied, Grant, Intent, Reason};
use crate::engine::{Hold, Snapshot, Step, Ticket};
use crate::sync::lock;
use crate::time::Nanos;

/// How late a timer can be without a leaky bucket losing its schedule. It also bounds what is
/// let out at once when a stalled runtime catches up.
const CATCH_UP: Nanos = Nanos::MILLISECOND.times(100);

pub(super) enum Turn {
    Done(Result<(), Refused>),
    /// Sleep until woken, or for at most this long.
    Sleep(Option<Nanos>),
}

/// Leaves its queues when dropped.
pub(super) struct Waiter<'a> {
    originals: &'a [Charge<'a>],
    totals: Option<Totals<'a>>,
    line: Line<'a>,
}

struct Line<'a> {
    ticket: Ticket,
    /// By the first limit's clock.
    arrival: Nanos,
    /// When nothing but a late timer or the queue ahead began to keep it back.
    due: Nanos,
    /// The charges that cost anything, with their indexes. A waiter keeps its place at each limit
    /// while it waits for the next, so keys and slow limits come first: it holds fewest others up there.
    order: Vec<(usize, Charge<'a>)>,
    max_wait: Nanos,
    /// It is in the queues of this many of those.
    joined: usize,
}

impl<'a> Waiter<'a> {
    pub fn new(originals: &'a [Charge<'a>], max_wait: Nanos) -> Self {
        let totals = Totals::of(originals);
        let charges = totals.as_ref().map_or(originals, |totals| &totals.charges);
        let arrival = charges[0].handle.shared().clock.read();
        let mut order: Vec<_> = charges
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, charge)| charge.cost > 0)
            .collect();
        order.sort_by_key(|(_, Charge { handle, cost })| {
            let time = handle.policy().rate().map(|rate| rate.time_for(*cost));
            (
                matches!(handle.place, Place::Whole(..)),
                std::cmp::Reverse(time),
            )
        });
        let line = Line {
            ticket: Ticket::next(),
            arrival,
            due: arrival,
            order,
            max_wait,
            joined: 0,
        };
        Self {
            originals,
            totals,
            line,
        }
    }

    /// Fills `grants` if it is this waiter's turn and the permits are there.
    pub fn poll(&mut self, waker: &Waker, grants: &mut [Grant]) -> Turn {
        let Some(totals) = &self.totals else {
            return self.line.poll(self.originals, waker, grants);
        };
        let mut sleep = None;
        let outcome = totals.split(self.originals, grants, |charges, grants| {
            match self.line.poll(charges, waker, grants) {
                Turn::Done(outcome) => outcome,
                turn => {
                    sleep = Some(turn);
                    Ok(())
                }
            }
        });
        sleep.unwrap_or(Turn::Done(outcome))
    }
}

impl<'a> Line<'a> {
    fn keep_first(&mut self, count: usize) {
        for (_, charge) in &self.order[count..self.joined] {
            charge.handle.leave(self.ticket, charge.cost);
        }
        self.joined = count;
    }

    fn poll(&mut self, charges: &[Charge<'a>], waker: &Waker, grants: &mut [Grant]) -> Turn {
        let now = charges[0].handle.shared().clock.read();
        let patience =
            (self.max_wait < Nanos::MAX).then(|| self.max_wait.since(now.since(self.arrival)));
        self.due = self.due.min(now);
        let late = now.since(self.due);
        let decide = |charge: &Charge<'_>, intent| {
            let handle = &charge.handle;
            handle.update_under_policy(intent, |snapshot| {
                at_head(handle, snapshot, charge.cost, late, intent)
            })
        };
        let mut refusal = None;
        for position in 0..self.order.len() {
            let (index, charge) = self.order[position];
            self.joined = self.joined.max(position + 1);
            match charge.handle.join(self.ticket, charge.cost, waker) {
                Err(denied) => return Turn::Done(Err(Refused { index, denied })),
                Ok(false) if patience == Some(Nanos::ZERO) => {
                    let queued = Denied::new(Reason::Queued, Nanos::ZERO, Remaining::NONE);
                    let denied = charge.handle.peek(charge.cost).err().unwrap_or(queued);
                    return Turn::Done(Err(Refused { index, denied }));
                }
                Ok(false) => {
                    self.keep_first(position + 1);
                    if position > 0 {
                        self.due = Nanos::MAX;
                    }
                    return Turn::Sleep(patience);
                }
                // A lone charge is simply tried.
                Ok(true) if charges.len() == 1 => {}
                Ok(true) => {
                    if let Err(denied) = decide(&charge, Intent::Peek) {
                        self.keep_first(position + 1);
                        refusal = Some(Refused { index, denied });
                        break;
                    }
                }
            }
        }
        let take = || {
            take_each(
                charges,
                grants,
                |charge| decide(charge, Intent::Peek).err(),
                |charge, grant| decide(charge, Intent::Take).map(|taken| *grant = taken),
            )
            .err()
        };
        let Some(refused) = refusal.or_else(take) else {
            return Turn::Done(Ok(()));
        };
        match refused.retry_after().map(Nanos::from) {
            Some(wait) if patience.is_none_or(|patience| wait <= patience) => {
                self.due = now + wait;
                Turn::Sleep(Some(wait))
            }
            _ => Turn::Done(Err(refused)),
        }
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        self.keep_first(0);
    }
}

/// The decision for the head of the queue, who is that `late`.
fn at_head(
    handle: &Handle<'_>,
    snapshot: &Snapshot<'_>,
    cost: u64,
    late: Nanos,
    intent: Intent,
) -> Step<Decision> {
    let hold = Hold {
        queued: 0,
        ..snapshot.shared.holds.get(snapshot.key)
    };
    let mut now = snapshot.now;
    if snapshot
        .rule()
        .as_bucket()
        .is_some_and(|bucket| bucket.is_leaky())
    {
        // It leaves as of when it was due, so that the timer's lateness does not add up.
        let earliest = now.since(late.min(CATCH_UP)).max(hold.paused_until);
        now = now.min(earliest + wait_for(&snapshot.at(earliest), Request::now(cost)));
    }
    decide_held(
        &snapshot.at(now),
        handle.policy_at(snapshot),
        hold,
        Request::now(cost),
        intent,
    )
}

impl Handle<'_> {
    /// Joins the queue or renews the waker there, and tells whether the ticket is at the head.
    fn join(&self, ticket: Ticket, cost: u64, waker: &Waker) -> Result<bool, Denied> {
        let (shared, key) = (self.shared(), self.key());
        let mut queues = lock(&shared.queues);
        let mut waiting = 0;
        if let Some(queue) = queues.by_key.get_mut(&key) {
            if let Some(known) = queue.waiters.get_mut(&ticket) {
                known.clone_from(waker);
                return Ok(queue.is_head(ticket));
            }
            waiting = queue.waiters.len();
        }
        let (hold, is_full) = (shared.holds.get(key), waiting >= shared.max_waiters);
        self.update_under_policy(Intent::Peek, |snapshot| {
            Step::Return(check_room(snapshot, hold, is_full, cost))
        })?;
        let queue = queues.by_key.entry(key).or_default();
        queue.waiters.insert(ticket, waker.clone());
        queue.permits += u128::from(cost);
        let is_head = queue.is_head(ticket);
        queues.publish(&shared.holds, key);
        self.update(|snapshot| snapshot.set_held(true));
        Ok(is_head)
    }

    /// Reads no clock, so that nothing can keep a waiter from leaving. The next decision clears
    /// the word's flag.
    fn leave(&self, ticket: Ticket, cost: u64) {
        let (shared, key) = (self.shared(), self.key());
        let mut queues = lock(&shared.queues);
        let Some(queue) = queues.by_key.get_mut(&key) else {
            return;
        };
        let was_head = queue.is_head(ticket);
        // A waker is dropped and woken outside the lock, since either may run a user's code.
        let Some(own) = queue.waiters.remove(&ticket) else {
            return;
        };
        queue.permits -= u128::from(cost);
        let next = was_head.then(|| queue.head()).flatten();
        queues.publish(&shared.holds, key);
        drop((queues, own));
        next.into_iter().for_each(Waker::wake);
    }
}

/// Refuses if the queue is full, or a leaky bucket would overflow with those ahead in it.
fn check_room(snapshot: &Snapshot<'_>, hold: Hold, is_full: bool, cost: u64) -> Result<(), Denied> {
    let wait = match snapshot.rule().as_bucket() {
        _ if is_full => time_behind(&resumed(snapshot, hold, 1), hold.queued, cost).max(Nanos(1)),
        Some(bucket) if bucket.is_leaky() && snapshot.config.is_metered => {
            bucket.time_until_room(snapshot.state, snapshot.now, hold.queued, cost)
        }
        _ => Nanos::ZERO,
    };
    let remaining = Remaining::new(0, snapshot.remaining().reset_after);
    (wait == Nanos::ZERO)
        .then_some(())
        .ok_or(Denied::new(Reason::QueueFull, wait, remaining))
}
