//! Parks a thread through a [`Waiter`]'s turns.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::several::{Charge, Refused};
use super::waiter::{Sleeper, Turn, Waiter};
use crate::decision::Grant;
use crate::sync::{park_timeout, thread};
use crate::time::Nanos;

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A waker that unparks this thread.
pub(crate) fn thread_waker() -> Waker {
    Waker::from(Arc::new(Unpark(thread::current())))
}

/// Leaves the queues when dropped, so also if a user's clock panics.
struct ThreadWaiter<'a, 'b>(Waiter, &'b [Charge<'a>]);

impl Drop for ThreadWaiter<'_, '_> {
    fn drop(&mut self) {
        self.0.leave(self.1);
    }
}

/// Parks the thread until `charges` are taken, and fills `grants`.
#[cold]
pub(super) fn park_for(
    charges: &[Charge<'_>],
    grants: &mut [Grant],
    max_wait: Nanos,
) -> Result<(), Refused> {
    let mut waiter = ThreadWaiter(Waiter::new(charges, max_wait), charges);
    let sleeper = Sleeper {
        waker: &thread_waker(),
        start_patrol: None,
    };
    loop {
        match waiter.0.poll(charges, sleeper, grants) {
            Turn::Done(outcome) => return outcome,
            Turn::Sleep(Some(time)) => park_timeout(time.into()),
            Turn::Sleep(None) => thread::park(),
        }
    }
}
