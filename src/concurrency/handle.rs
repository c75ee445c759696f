//! Every operation on one key's calls in flight.

use std::fmt;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::counts::{Count, Unchanged};
use super::permit::{Issuer, Permit};
use super::queues::Ticket;
use crate::algorithm::Remaining;
use crate::decision::{Denied, Reason};
use crate::error::{Error, bail};
use crate::operations::thread_waker;
use crate::sync::{park_timeout, thread};

/// Refuses a limit of zero calls in flight.
pub(crate) fn checked(limit: u32) -> Result<u32, Error> {
    if limit == 0 {
        bail!(
            InvalidSetting,
            "the limit of calls in flight must be at least 1, not 0; for no limit, give u32::MAX"
        );
    }
    Ok(limit)
}

#[inline]
fn refusal(has_slot: bool) -> Denied {
    let reason = match has_slot {
        true => Reason::TooManyInFlight,
        false => Reason::TooManyKeys,
    };
    Denied::never(reason, Remaining::NONE)
}

/// One key of a [`ConcurrencyLimiter`](crate::ConcurrencyLimiter), hashed once.
///
/// ```
/// let slots = tickgate::ConcurrencyLimiter::<str>::new(1, 100)?;
/// let acme = slots.key("acme").with_limit(2)?;
/// let _permits = [acme.try_acquire()?, acme.try_acquire()?];
/// assert!(acme.try_acquire().is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct ConcurrencyHandle<'a> {
    pub(super) issuer: &'a Issuer,
    pub(super) key: u64,
    pub(super) limit: Option<u32>,
}

impl<'a> ConcurrencyHandle<'a> {
    /// Applies `limit` to calls through this handle, instead of the limiter's. The limit is
    /// not stored, and the key has one count and one queue whatever limits its calls name.
    ///
    /// # Errors
    ///
    /// If the limit is zero.
    #[inline]
    pub fn with_limit(self, limit: u32) -> Result<Self, Error> {
        let limit = Some(checked(limit)?);
        Ok(Self { limit, ..self })
    }

    /// The most calls that the key may have in flight, for calls through this handle.
    #[inline]
    pub fn limit(self) -> u32 {
        self.limit.unwrap_or_else(|| self.issuer.shared.limit())
    }

    /// As [`ConcurrencyLimiter::in_flight`](crate::ConcurrencyLimiter::in_flight).
    pub fn in_flight(self) -> u32 {
        let seen = self.issuer.shared.counts.find(self.key);
        seen.map_or(0, |seen| seen.count.calls)
    }

    /// As [`ConcurrencyLimiter::try_acquire`](crate::ConcurrencyLimiter::try_acquire).
    ///
    /// # Errors
    ///
    /// The same as for [`ConcurrencyLimiter::try_acquire`](crate::ConcurrencyLimiter::try_acquire).
    #[inline]
    pub fn try_acquire(self) -> Result<Permit, Denied> {
        let admit = move |count: Count| {
            let is_free = count.calls < self.limit() && !count.is_queued && !count.is_promised();
            is_free.then(|| Count {
                calls: count.calls + 1,
                ..count
            })
        };
        match self.issuer.shared.counts.update(self.key, admit) {
            Ok(index) => Ok(self.issuer.permit(index)),
            Err(Unchanged::Declined(seen)) => Err(refusal(!seen.count.is_promised())),
            Err(Unchanged::NoRoom) => Err(refusal(false)),
        }
    }

    /// As [`ConcurrencyLimiter::acquire`](crate::ConcurrencyLimiter::acquire).
    pub async fn acquire(self) -> Permit {
        match self.try_acquire() {
            Ok(permit) => permit,
            Err(_) => self.join().wait().await,
        }
    }

    /// As [`ConcurrencyLimiter::acquire_within`](crate::ConcurrencyLimiter::acquire_within).
    ///
    /// # Errors
    ///
    /// The same as for [`ConcurrencyLimiter::acquire_within`](crate::ConcurrencyLimiter::acquire_within).
    #[cfg(feature = "tokio")]
    pub async fn acquire_within(self, max_wait: Duration) -> Result<Permit, Denied> {
        let mut waiter = match self.try_acquire() {
            Err(_) if !max_wait.is_zero() => self.join(),
            outcome => return outcome,
        };
        let outcome = tokio::time::timeout(max_wait, waiter.wait()).await;
        outcome.or_else(|_| waiter.leave())
    }

    /// As [`ConcurrencyLimiter::acquire_blocking`](crate::ConcurrencyLimiter::acquire_blocking).
    pub fn acquire_blocking(self) -> Permit {
        self.acquire_blocking_within(Duration::MAX)
            .expect("a wait with no deadline ends only with a permit")
    }

    /// As [`ConcurrencyLimiter::acquire_blocking_within`](crate::ConcurrencyLimiter::acquire_blocking_within).
    ///
    /// # Errors
    ///
    /// The same as for [`ConcurrencyLimiter::acquire_blocking_within`](crate::ConcurrencyLimiter::acquire_blocking_within).
    pub fn acquire_blocking_within(self, max_wait: Duration) -> Result<Permit, Denied> {
        let mut waiter = match self.try_acquire() {
            Err(_) if !max_wait.is_zero() => self.join(),
            outcome => return outcome,
        };
        let (deadline, waker) = (Instant::now().checked_add(max_wait), thread_waker());
        loop {
            if let Poll::Ready(permit) = waiter.poll(&waker) {
                return Ok(permit);
            }
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => return waiter.leave(),
                Some(left) => park_timeout(left),
                None => thread::park(),
            }
        }
    }

    /// Joins the key's queue with a waker that does nothing. The caller polls at once, which
    /// stores the real one.
    fn join(self) -> Waiter<'a> {
        let shared = &self.issuer.shared;
        let waker = Waker::noop().clone();
        Waiter {
            handle: self,
            ticket: shared.with_queues(|queues| queues.join(self.key, self.limit, waker)),
            is_done: false,
        }
    }
}

impl fmt::Debug for ConcurrencyHandle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConcurrencyHandle")
            .field("limit", &self.limit())
            .field("in_flight", &self.in_flight())
            .finish()
    }
}

/// A place in a key's queue. Dropping it passes on whatever it has been given.
struct Waiter<'a> {
    handle: ConcurrencyHandle<'a>,
    ticket: Ticket,
    is_done: bool,
}

impl Waiter<'_> {
    fn poll(&mut self, waker: &Waker) -> Poll<Permit> {
        let (ConcurrencyHandle { issuer, key, .. }, mut waker) = (self.handle, waker.clone());
        let shared = &issuer.shared;
        let served = shared.with_queues(|queues| queues.collect(key, self.ticket, &mut waker));
        self.is_done = served.is_some();
        served.map_or(Poll::Pending, |index| Poll::Ready(issuer.permit(index)))
    }

    fn wait(&mut self) -> impl Future<Output = Permit> {
        poll_fn(|context| self.poll(context.waker()))
    }

    /// Gives up, unless a place has come in the meantime.
    fn leave(&mut self) -> Result<Permit, Denied> {
        let ConcurrencyHandle { issuer, key, .. } = self.handle;
        self.is_done = true;
        let shared = &issuer.shared;
        match shared.with_queues(|queues| queues.leave(key, self.ticket)) {
            Ok(index) => Ok(issuer.permit(index)),
            Err((has_slot, _waker)) => Err(refusal(has_slot)),
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if !self.is_done {
            drop(self.leave());
        }
    }
}
