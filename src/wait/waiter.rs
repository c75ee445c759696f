//! One caller's wait, apart from how it sleeps.
//!
//! Waiters queue uncharged, so one that gives up costs nothing. Only the head watches the clock.

use std::task::Waker;

use super::queue::Ticket;
use crate::algorithm::{Request, Rule};
use crate::decision::{Decision, Denied, Grant};
use crate::hold::Hold;
use crate::limit::Limit;
use crate::several::{Charge, Refused, take_all};
use crate::state::Step;
use crate::time::Nanos;
use crate::view::{Intent, View, wait_of};

/// How late a timer can be without a leaky bucket losing its schedule. It also bounds what is
/// let out at once when a stalled runtime catches up.
const CATCH_UP: Nanos = Nanos::MILLISECOND.times(100);

pub(super) enum Turn {
    Done(Result<(), Refused>),
    /// Sleep until woken, or until the permits are due.
    AtHead(Nanos),
    /// Sleep until woken, or until the longest wait is over.
    InQueue(Option<Nanos>),
}

/// Leaves its queues when dropped.
pub(super) struct Waiter<'a> {
    charges: &'a [Charge<'a>],
    ticket: Ticket,
    /// By the first limit's clock.
    arrival: Nanos,
    /// When nothing but a late timer or the queue ahead began to keep it back.
    due: Nanos,
    /// The charges that cost anything, by index. A waiter keeps its place at each limit while it
    /// waits for the next, so keys and slow limits come first: it holds fewest others up there.
    order: Vec<usize>,
    max_wait: Nanos,
    /// It is in the queues of this many of those.
    joined: usize,
}

impl<'a> Waiter<'a> {
    pub fn new(charges: &'a [Charge<'a>], max_wait: Nanos) -> Self {
        let arrival = charges[0].limit.shared().clock.read();
        let mut order: Vec<_> = (0..charges.len())
            .filter(|&index| charges[index].cost > 0)
            .collect();
        order.sort_by_key(|&index| {
            let Charge { limit, cost } = charges[index];
            let time = limit
                .shared()
                .policy()
                .rate()
                .map(|rate| rate.time_for(cost));
            (matches!(limit, Limit::Whole(..)), std::cmp::Reverse(time))
        });
        Self {
            charges,
            ticket: Ticket::next(),
            arrival,
            due: arrival,
            order,
            max_wait,
            joined: 0,
        }
    }

    fn keep_first(&mut self, count: usize) {
        for charge in self.order[count..self.joined]
            .iter()
            .map(|&index| self.charges[index])
        {
            charge.limit.leave(self.ticket, charge.cost);
        }
        self.joined = count;
    }

    /// Fills `grants` if it is this waiter's turn and the permits are there.
    pub fn poll(&mut self, waker: &Waker, grants: &mut [Option<Grant>]) -> Turn {
        let now = self.charges[0].limit.shared().clock.read();
        let patience =
            (self.max_wait < Nanos::MAX).then(|| self.max_wait.since(now.since(self.arrival)));
        self.due = self.due.min(now);
        let turn = self.try_turn(waker, grants, now.since(self.due), patience);
        match turn {
            Turn::AtHead(wait) => self.due = now + wait,
            Turn::InQueue(_) if self.joined > 1 => self.due = Nanos::MAX,
            _ => {}
        }
        turn
    }

    fn try_turn(
        &mut self,
        waker: &Waker,
        grants: &mut [Option<Grant>],
        late: Nanos,
        patience: Option<Nanos>,
    ) -> Turn {
        let decide = |charge: &Charge<'_>, intent| {
            charge
                .limit
                .update(intent, |view| at_head(view, charge.cost, late, intent))
        };
        let sleep_or_refuse = |index, denied: Denied| match denied.retry_after().map(Nanos::from) {
            Some(wait) if patience.is_none_or(|patience| wait <= patience) => Turn::AtHead(wait),
            _ => Turn::Done(Err(Refused { index, denied })),
        };
        for position in 0..self.order.len() {
            let (index, charge) = (self.order[position], self.charges[self.order[position]]);
            self.joined = self.joined.max(position + 1);
            let turn = match charge.limit.join(self.ticket, charge.cost, waker) {
                Err(denied) => Turn::Done(Err(Refused { index, denied })),
                Ok(false) if patience == Some(Nanos::ZERO) => {
                    let denied = charge.limit.peek(charge.cost).err();
                    Turn::Done(Err(Refused {
                        index,
                        denied: denied.unwrap_or(Denied::new(0, Nanos::ZERO, Some(Nanos::ZERO))),
                    }))
                }
                Ok(false) => Turn::InQueue(patience),
                // A lone charge is simply tried.
                Ok(true) if self.charges.len() == 1 => continue,
                Ok(true) => match decide(&charge, Intent::Peek) {
                    Ok(_) => continue,
                    Err(denied) => sleep_or_refuse(index, denied),
                },
            };
            self.keep_first(position + 1);
            return turn;
        }
        match take_all(
            self.charges,
            grants,
            |charge| decide(charge, Intent::Peek).err(),
            |charge, grant| decide(charge, Intent::Take).map(|taken| *grant = Some(taken)),
        ) {
            Ok(()) => Turn::Done(Ok(())),
            Err(refused) => sleep_or_refuse(refused.index, refused.denied),
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.keep_first(0);
    }
}

/// The decision for the head of the queue, who is that `late`.
fn at_head(mut view: View<'_>, cost: u64, late: Nanos, intent: Intent) -> Step<Decision> {
    let hold = Hold {
        queued: 0,
        ..view.hold()
    };
    if matches!(view.rule, Rule::Bucket(bucket) if bucket.is_leaky()) {
        // It leaves as of when it was due, so that the timer's lateness does not add up.
        let earliest = view.now.since(late.min(CATCH_UP)).max(hold.paused_until);
        let Some(decision) = view.peek_at(earliest, cost, Nanos::ZERO) else {
            return Step::Again;
        };
        view.now = view.now.min(earliest + wait_of(decision));
    }
    view.decide_under(hold, Request::now(cost), intent)
}
