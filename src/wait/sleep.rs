//! The two ways to sleep through a [`Waiter`]'s turns: parking a thread, and tokio's timer.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::waiter::{Turn, Waiter};
use crate::decision::Grant;
use crate::several::{Charge, Refused};
use crate::sync::{park_timeout, thread};
use crate::time::Nanos;

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Waits for charges that were just refused, and fills `grants`.
pub(super) fn blocking(
    charges: &[Charge<'_>],
    grants: &mut [Option<Grant>],
    max_wait: Nanos,
) -> Result<(), Refused> {
    let mut waiter = Waiter::new(charges, max_wait);
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match waiter.poll(&waker, grants) {
            Turn::Done(outcome) => return outcome,
            Turn::AtHead(time) | Turn::InQueue(Some(time)) => park_timeout(time.into()),
            Turn::InQueue(None) => thread::park(),
        }
    }
}

/// As [`blocking`].
#[cfg(feature = "tokio")]
pub(crate) async fn on_tokio(
    charges: &[Charge<'_>],
    grants: &mut [Option<Grant>],
    max_wait: Nanos,
) -> Result<(), Refused> {
    use std::task::Poll;

    let mut waiter = Waiter::new(charges, max_wait);
    let mut timer = std::pin::pin!(None);
    std::future::poll_fn(|context| {
        loop {
            match waiter.poll(context.waker(), grants) {
                Turn::Done(outcome) => return Poll::Ready(outcome),
                Turn::AtHead(time) | Turn::InQueue(Some(time)) => {
                    timer.set(Some(tokio::time::sleep(time.into())))
                }
                Turn::InQueue(None) => timer.set(None),
            }
            if timer
                .as_mut()
                .as_pin_mut()
                .is_none_or(|timer| timer.poll(context).is_pending())
            {
                return Poll::Pending;
            }
        }
    })
    .await
}
