//! The two ways to sleep through a [`Waiter`]'s turns: parking a thread, and tokio's timer.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::several::{Charges, Refused};
use super::waiter::{Turn, Waiter};
use crate::sync::{park_timeout, thread};
use crate::time::Nanos;

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Waits for charges that were just refused.
#[cold]
pub(super) fn blocking<'a, L: Charges<'a>>(
    charges: &L,
    max_wait: Nanos,
) -> Result<L::Grants, Refused> {
    let (mut waiter, mut grants) = (
        Waiter::new(charges.as_ref(), max_wait),
        charges.blank_grants(),
    );
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match waiter.poll(&waker, grants.as_mut()) {
            Turn::Done(outcome) => return outcome.map(|()| grants),
            Turn::Sleep(Some(time)) => park_timeout(time.into()),
            Turn::Sleep(None) => thread::park(),
        }
    }
}

/// As [`blocking`].
#[cfg(feature = "tokio")]
pub(super) async fn on_tokio(
    charges: Vec<super::several::Charge<'_>>,
    max_wait: Nanos,
) -> Result<Vec<crate::decision::Grant>, Refused> {
    use std::task::Poll;

    let (mut waiter, mut grants) = (
        Waiter::new(charges.as_ref(), max_wait),
        charges.blank_grants(),
    );
    let mut timer = std::pin::pin!(None);
    let turns = std::future::poll_fn(|context| {
        loop {
            match waiter.poll(context.waker(), grants.as_mut()) {
                Turn::Done(outcome) => return Poll::Ready(outcome),
                Turn::Sleep(time) => timer.set(time.map(|time| tokio::time::sleep(time.into()))),
            }
            if timer
                .as_mut()
                .as_pin_mut()
                .is_none_or(|timer| timer.poll(context).is_pending())
            {
                return Poll::Pending;
            }
        }
    });
    turns.await.map(|()| grants)
}
