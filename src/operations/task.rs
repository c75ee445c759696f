//! Sleeps a task through a [`Waiter`]'s turns, on tokio's timer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::Sleep;

use super::handle::Handle;
use super::several::{Charge, Refused};
use super::waiter::{Sleeper, Turn, Waiter};
use crate::clock::Clock;
use crate::decision::Grant;
use crate::engine::{Holds, Queues, Ticket};
use crate::sync::{Mutex, lock};
use crate::time::Nanos;

/// The sleep is allocated only when there is a time to wait for. Most waiters in a long queue have none.
#[derive(Default)]
struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    /// Sets it to wake the task after `time`, and tells whether that has already passed.
    fn has_passed(&mut self, time: Option<Nanos>, context: &mut Context<'_>) -> bool {
        self.0 = time.map(|time| Box::pin(tokio::time::sleep(time.into())));
        self.0
            .as_mut()
            .is_some_and(|sleep| sleep.as_mut().poll(context).is_ready())
    }
}

/// A task's wait. Its owner must call [`Self::leave`] if it gives up.
pub(crate) struct TaskWaiter {
    waiter: Waiter,
    timer: Timer,
}

impl TaskWaiter {
    pub fn new(charges: &[Charge<'_>], max_wait: Nanos) -> Self {
        Self {
            waiter: Waiter::new(charges, max_wait),
            timer: Timer::default(),
        }
    }

    /// For a transfer. It cannot be refused, so it waits in line however long that is.
    pub fn for_transfer(charges: &[Charge<'_>]) -> Self {
        let mut this = Self::new(charges, Nanos::MAX);
        this.waiter.always_joins = true;
        this
    }

    /// Fills `grants` once the charges are taken. It has left the queues when it is ready.
    pub fn poll(
        &mut self,
        charges: &[Charge<'_>],
        grants: &mut [Grant],
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Refused>> {
        // A panic in a user's clock, or for want of a timer, must not leave it in the queues.
        let mut leaving = Leaving(Some(&mut self.waiter), charges);
        while let Some(waiter) = &mut leaving.0 {
            let sleeper = Sleeper {
                waker: context.waker(),
                start_patrol: Some(start_patrol),
            };
            match waiter.poll(charges, sleeper, grants) {
                Turn::Done(outcome) => return Poll::Ready(outcome),
                Turn::Sleep(time) if self.timer.has_passed(time, context) => {}
                Turn::Sleep(_) => leaving.0 = None,
            }
        }
        Poll::Pending
    }

    pub fn leave(&mut self, charges: &[Charge<'_>]) {
        self.waiter.leave(charges);
    }
}

/// Takes the waiter out of its queues when dropped, unless the waiter has been set to `None`.
struct Leaving<'a, 'b>(Option<&'b mut Waiter>, &'b [Charge<'a>]);

impl Drop for Leaving<'_, '_> {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|waiter| waiter.leave(self.1));
    }
}

/// The task that runs [`Queues::patrol`] for as long as a queue lasts. It is a task of its own
/// because any of the waiters may be the one that is no longer polled.
struct Patrol {
    queues: Arc<Mutex<Queues>>,
    holds: Arc<Holds>,
    clock: Clock,
    key: u64,
    /// The ticket of the waiter who started it.
    ticket: Ticket,
    timer: Timer,
}

fn start_patrol(handle: &Handle<'_>, ticket: Ticket) -> bool {
    let shared = handle.shared();
    let start = |runtime: tokio::runtime::Handle| {
        runtime.spawn(Patrol {
            queues: shared.queues.clone(),
            holds: shared.holds.clone(),
            clock: shared.clock.clone(),
            key: handle.key(),
            ticket,
            timer: Timer::default(),
        })
    };
    tokio::runtime::Handle::try_current().map(start).is_ok()
}

impl Future for Patrol {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        loop {
            let now = self.clock.read();
            let mut queues = lock(&self.queues);
            // The queue may have been emptied and made anew, with a patrol of its own.
            if queues
                .by_key
                .get(&self.key)
                .is_none_or(|queue| queue.patrolled_for != Some(self.ticket))
            {
                return Poll::Ready(());
            }
            let (sleep, wakeups) = queues.patrol(&self.holds, self.key, now);
            let waker = Queues::is_long_sleep(sleep).then(|| context.waker().clone());
            let other = queues
                .by_key
                .get_mut(&self.key)
                .and_then(|queue| std::mem::replace(&mut queue.patrol, waker));
            drop(queues);
            drop(other);
            wakeups.run();
            if !self.timer.has_passed(sleep, context) {
                return Poll::Pending;
            }
        }
    }
}

/// If its runtime shuts down, the next task to look at the queue starts another.
impl Drop for Patrol {
    fn drop(&mut self) {
        lock(&self.queues).end_patrol(self.key, self.ticket);
    }
}
