//! One caller's wait, apart from how it sleeps.
//!
//! Waiters queue uncharged, so one that gives up costs nothing. Only the head watches the clock.

use std::task::Waker;

use smallvec::SmallVec;

use super::handle::{Handle, Place};
use super::held::{decide_held, resumed, time_behind, wait_for};
use super::several::{Charge, Refused, Totals, look_at_each, take_in_turn};
use crate::algorithm::{Remaining, Request};
use crate::decision::{Decision, Denied, Grant, Intent, Reason};
use crate::engine::{CATCH_UP, Entry, Hold, Snapshot, Step, Ticket};
use crate::policy::Kind;
use crate::sync::lock;
use crate::time::Nanos;

/// How often a waiter that is first at one limit and queued at another shows that it is still there.
const WHILE_QUEUED_ELSEWHERE: Nanos = Nanos::MILLISECOND.times(100);

pub(crate) enum Turn {
    Done(Result<(), Refused>),
    /// Sleep until woken, or for at most this long.
    Sleep(Option<Nanos>),
}

/// How a waiter is woken.
#[derive(Clone, Copy)]
pub(crate) struct Sleeper<'a> {
    pub waker: &'a Waker,
    /// For a task: starts another that patrols a limit's queue, and tells whether it could. A
    /// parked thread has none, and patrols the queue itself.
    pub start_patrol: Option<fn(&Handle<'_>, Ticket) -> bool>,
}

/// A caller's places in the queues of its limits. It does not keep its charges: each method must
/// be given the same ones, and [`Self::leave`] must be called at the end.
pub(crate) struct Waiter {
    ticket: Ticket,
    /// By the first limit's clock, or [`Nanos::MAX`] for a caller who waits for as long as it takes.
    deadline: Nanos,
    /// When its timer was set for, or [`Nanos::MAX`] if it has none.
    due: Nanos,
    /// The indices of the charges that cost anything, in the order that it joins their queues. It
    /// keeps its place in each while it waits in the next. Keys and slow limits come first, so that
    /// a throttled user does not hold up other users at a global limit.
    order: SmallVec<[u32; 4]>,
    /// How many of those queues it has joined.
    joined: usize,
    /// It joins a queue even if that is full.
    pub always_joins: bool,
}

/// Where a waiter stands in one queue.
enum Position {
    /// It is first. If it has taken over a turn that another waiter missed, this is when that came.
    Head(Option<Nanos>),
    /// Others are ahead. If it has to patrol the queue, this is how long it may sleep.
    Behind(Option<Nanos>),
}

impl Waiter {
    pub fn new(charges: &[Charge<'_>], max_wait: Nanos) -> Self {
        let totals = Totals::of(charges);
        let charges = totals.as_ref().map_or(charges, |totals| &totals.charges);
        let mut order: SmallVec<_> = (0..charges.len() as u32)
            .filter(|&index| charges[index as usize].cost > 0)
            .collect();
        order.sort_by_key(|&index| {
            let Charge { handle, cost } = &charges[index as usize];
            let time = handle.policy().rate().map(|rate| rate.time_for(*cost));
            (
                matches!(handle.place, Place::Whole(..)),
                std::cmp::Reverse(time),
            )
        });
        let deadline = match max_wait {
            Nanos::MAX => Nanos::MAX,
            _ => (charges[0].handle.shared().clock.read() + max_wait).min(Nanos::MAX),
        };
        Self {
            ticket: Ticket::next(),
            deadline,
            due: Nanos::MAX,
            order,
            joined: 0,
            always_joins: false,
        }
    }

    /// Fills `grants` if it is this waiter's turn and the permits are there.
    pub fn poll(
        &mut self,
        charges: &[Charge<'_>],
        sleeper: Sleeper<'_>,
        grants: &mut [Grant],
    ) -> Turn {
        let Some(totals) = Totals::of(charges) else {
            return self.poll_distinct(charges, sleeper, grants);
        };
        let mut sleep = None;
        let outcome = totals.split(charges, grants, |charges, grants| {
            match self.poll_distinct(charges, sleeper, grants) {
                Turn::Done(outcome) => outcome,
                turn => {
                    sleep = Some(turn);
                    Ok(())
                }
            }
        });
        sleep.unwrap_or(Turn::Done(outcome))
    }

    /// Gives up its places, and lets those behind move up.
    pub fn leave(&mut self, charges: &[Charge<'_>]) {
        let totals = Totals::of(charges);
        self.leave_all_but_first(totals.as_ref().map_or(charges, |totals| &totals.charges), 0);
    }

    /// Leaves every queue but the first `count` in its order.
    fn leave_all_but_first(&mut self, charges: &[Charge<'_>], count: usize) {
        for &index in &self.order[count..std::mem::replace(&mut self.joined, count)] {
            let handle = &charges[index as usize].handle;
            let wakeups = lock(&handle.shared().queues).leave(
                &handle.shared().holds,
                handle.key(),
                self.ticket,
            );
            wakeups.run();
        }
    }

    /// As [`Self::poll`], for charges that are all on different limits.
    fn poll_distinct(
        &mut self,
        charges: &[Charge<'_>],
        sleeper: Sleeper<'_>,
        grants: &mut [Grant],
    ) -> Turn {
        let clock = &charges[0].handle.shared().clock;
        let time_left = (self.deadline < Nanos::MAX).then(|| self.deadline.since(clock.read()));
        let mut late = match std::mem::replace(&mut self.due, Nanos::MAX) {
            Nanos::MAX => None,
            due => Some(clock.read().since(due)),
        };
        let mut refusal = None;
        for position in 0..self.order.len() {
            let index = self.order[position] as usize;
            let (charge, skips_room_check) =
                (&charges[index], self.always_joins || position < self.joined);
            self.joined = self.joined.max(position + 1);
            match charge.join(self.ticket, sleeper, skips_room_check) {
                Err(denied) => return Turn::Done(Err(Refused { index, denied })),
                Ok(Position::Behind(_)) if time_left == Some(Nanos::ZERO) => {
                    let queued = Denied::new(Reason::Queued, Nanos::ZERO, Remaining::NONE);
                    let denied = charge.handle.peek(charge.cost).err().unwrap_or(queued);
                    return Turn::Done(Err(Refused { index, denied }));
                }
                Ok(Position::Behind(patrol)) => {
                    self.leave_all_but_first(charges, position + 1);
                    let check_in = (position > 0 && sleeper.start_patrol.is_some())
                        .then_some(WHILE_QUEUED_ELSEWHERE);
                    check_in.inspect(|&time| self.set_due(charges, time));
                    return Turn::Sleep([time_left, patrol, check_in].into_iter().flatten().min());
                }
                // A lone charge is simply tried.
                Ok(Position::Head(missed)) if charges.len() == 1 => {
                    late = late.or(missed.map(|turn| clock.read().since(turn)));
                }
                Ok(Position::Head(_)) => {
                    if let Err(denied) = charge.decide_at_head(late, Intent::Peek) {
                        self.leave_all_but_first(charges, position + 1);
                        refusal = Some(Refused { index, denied });
                        break;
                    }
                }
            }
        }
        let peek = |charge: &Charge<'_>| charge.decide_at_head(late, Intent::Peek).err();
        let take = |index: usize, grant: &mut Grant| {
            charges[index]
                .decide_at_head(late, Intent::Take)
                .map(|taken| *grant = taken)
        };
        // Read before the decision, so that the time that it is due by is never too late.
        let before = clock.read();
        let mut take_all =
            || look_at_each(charges, peek).and_then(|()| take_in_turn(charges, grants, take));
        let Some(refused) = refusal.or_else(|| take_all().err()) else {
            return Turn::Done(Ok(()));
        };
        match refused.retry_after().map(Nanos::from) {
            Some(wait) if time_left.is_none_or(|time_left| wait <= time_left) => {
                self.due = (before + wait).min(Nanos::MAX);
                self.set_due(charges, wait);
                Turn::Sleep(Some(wait))
            }
            _ => Turn::Done(Err(refused)),
        }
    }

    /// Tells the queues that it leads that it will look again after `wait`.
    fn set_due(&self, charges: &[Charge<'_>], wait: Nanos) {
        for &index in &self.order[..self.joined] {
            let handle = &charges[index as usize].handle;
            let (shared, due) = (handle.shared(), handle.shared().clock.read() + wait);
            let wakeups =
                lock(&shared.queues).set_due(&shared.holds, handle.key(), self.ticket, due);
            wakeups.run();
        }
    }
}

impl Charge<'_> {
    /// Whether a late timer has left this limit behind its rate, so that a caller who would wait
    /// must be charged as a waiter is.
    #[inline]
    pub(super) fn is_catching_up(&self) -> bool {
        let shared = self.handle.shared();
        shared
            .lateness
            .get(self.handle.key(), &shared.clock)
            .is_some()
            && self.cost > 0
    }

    /// The decision for the head of the queue. `late` is how long after its due time it woke.
    ///
    /// A bucket charges it as of when it was due, so that the lateness of timers does not add up.
    /// Windows and logs are hard caps, and charge it now.
    fn decide_at_head(&self, late: Option<Nanos>, intent: Intent) -> Decision {
        let (handle, request) = (&self.handle, Request::now(self.cost));
        let (shared, key) = (handle.shared(), handle.key());
        let last_charged = shared.lateness.get(key, &shared.clock);
        let (decision, charged_at, now) = handle.update_under_policy(intent, |snapshot| {
            let hold = Hold {
                queued: 0,
                ..shared.holds.get(key)
            };
            let (now, mut at) = (snapshot.now, snapshot.now);
            let due = late.map(|late| now.since(late)).or(last_charged);
            if let Some(due) = due.filter(|_| snapshot.rule().is_bucket()) {
                let earliest = due.max(now.since(CATCH_UP)).max(hold.paused_until);
                let wait = wait_for(&resumed(&snapshot.at(earliest), hold, self.cost), request);
                at = now.min(earliest + wait);
            }
            decide_held(
                &snapshot.at(at),
                handle.policy_at(snapshot),
                hold,
                request,
                intent,
            )
            .map(|decision| (decision, at, now))
        });
        // If the bucket has already filled up again, its rate is going to waste.
        if let (Ok(grant), Intent::Take) = (&decision, intent)
            && charged_at < now
            && charged_at + grant.remaining.reset_after < now
        {
            shared.lateness.set(key, charged_at);
        }
        decision
    }

    /// Joins the queue, or renews the waker there. A full queue refuses, unless it `skips_room_check`.
    fn join(
        &self,
        ticket: Ticket,
        sleeper: Sleeper<'_>,
        skips_room_check: bool,
    ) -> Result<Position, Denied> {
        let (shared, key) = (self.handle.shared(), self.handle.key());
        // Declared before the lock so that it is dropped after it, since that runs a user's code.
        let _old_waker;
        let mut queues = lock(&shared.queues);
        let (mut waiting, mut entry) = (0, None);
        if let Some(queue) = queues.by_key.get_mut(&key) {
            (waiting, entry) = (queue.len(), queue.entry(ticket));
        }
        if let Some(entry) = entry {
            _old_waker = std::mem::replace(&mut entry.waker, sleeper.waker.clone());
            entry.is_unanswered = false;
        } else {
            if !skips_room_check {
                self.check_room(waiting)?;
            }
            let entry = Entry {
                waker: sleeper.waker.clone(),
                cost: self.cost,
                is_task: sleeper.start_patrol.is_some(),
                is_unanswered: false,
            };
            queues.join(&shared.holds, key, ticket, entry);
            if waiting == 0 {
                self.handle.update(|snapshot| snapshot.set_held(true));
            }
        }
        let queue = queues.by_key.get_mut(&key).expect("it has just joined");
        let position = match queue.is_head(ticket) {
            true => Position::Head(queue.missed_turn()),
            false => Position::Behind(None),
        };
        match (sleeper.start_patrol, &position) {
            (Some(start_patrol), _) if queue.len() > 1 && queue.patrolled_for.is_none() => {
                queue.patrolled_for = Some(ticket);
                drop(queues);
                if !start_patrol(&self.handle, ticket) {
                    lock(&shared.queues).end_patrol(key, ticket);
                }
            }
            (None, Position::Behind(_)) => {
                let (sleep, wakeups) = queues.patrol(&shared.holds, key, shared.clock.read());
                drop(queues);
                wakeups.run();
                return Ok(Position::Behind(sleep));
            }
            _ => {}
        }
        Ok(position)
    }

    /// Refuses if the queue is full, or a leaky bucket would overflow with those `waiting` in it.
    /// A caller who finds nobody waiting never overflows it.
    fn check_room(&self, waiting: usize) -> Result<(), Denied> {
        let shared = self.handle.shared();
        let is_full = waiting >= shared.max_waiters;
        if !is_full && (waiting == 0 || !matches!(self.handle.policy().0, Kind::LeakyBucket { .. }))
        {
            return Ok(());
        }
        let hold = shared.holds.get(self.handle.key());
        let check = |snapshot: &Snapshot<'_>| {
            let wait = match snapshot.rule().as_bucket().filter(|_| !is_full) {
                Some(bucket) => {
                    bucket.time_until_room(snapshot.state, snapshot.now, hold.queued, self.cost)
                }
                None => {
                    time_behind(&resumed(snapshot, hold, 1), hold.queued, self.cost).max(Nanos(1))
                }
            };
            let remaining = Remaining::new(0, snapshot.remaining().reset_after);
            Step::Return((wait == Nanos::ZERO).then_some(()).ok_or(Denied::new(
                Reason::QueueFull,
                wait,
                remaining,
            )))
        };
        self.handle.update_under_policy(Intent::Peek, check)
    }
}
