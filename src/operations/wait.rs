//! Waiting for permits: try, and if waiting can help, wait.

use std::time::Duration;

use super::handle::Handle;
use super::several::{All, Charges, Refused, all, try_all};
use super::sleep;
use crate::decision::{Decision, Denied, Grant};

impl<'a, L: Charges<'a>> All<L> {
    /// The outcome, unless the caller has to wait for it.
    #[inline(always)]
    fn try_first(&self, max_wait: Duration) -> Option<Result<L::Grants, Refused>> {
        let mut grants = self.0.blank_grants();
        match try_all(self.0.as_ref(), grants.as_mut()) {
            Ok(()) => Some(Ok(grants)),
            Err(refused) => (!refused.denied.clears_within(max_wait)).then_some(Err(refused)),
        }
    }

    /// As [`Limiter::acquire_blocking`](crate::Limiter::acquire_blocking), for every charge at once.
    ///
    /// # Errors
    ///
    /// As there, for any of the limits. None is charged then.
    #[inline(always)]
    pub fn acquire_blocking(self) -> Result<L::Grants, Refused> {
        self.acquire_blocking_within(Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer.
    #[inline(always)]
    pub fn acquire_blocking_within(self, max_wait: Duration) -> Result<L::Grants, Refused> {
        self.try_first(max_wait)
            .unwrap_or_else(|| sleep::blocking(&self.0, max_wait.into()))
    }
}

#[cfg(feature = "tokio")]
type Wait<'a> = std::pin::Pin<Box<dyn Future<Output = Result<Vec<Grant>, Refused>> + Send + 'a>>;

#[cfg(feature = "tokio")]
impl<'a, L: Charges<'a> + Send + Unpin> All<L> {
    /// As [`Limiter::acquire`](crate::Limiter::acquire), for every charge at once.
    ///
    /// # Errors
    ///
    /// As there, for any of the limits. None is charged then.
    #[inline(always)]
    pub fn acquire(
        self,
    ) -> impl Future<Output = Result<L::Grants, Refused>> + Send + Unpin + use<'a, L> {
        self.acquire_within(Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer.
    #[inline(always)]
    pub fn acquire_within(
        self,
        max_wait: Duration,
    ) -> impl Future<Output = Result<L::Grants, Refused>> + Send + Unpin + use<'a, L> {
        use std::task::Poll;

        // The wait is boxed, so that the future is small and quick to make when there is none.
        let mut wait: Option<Wait<'a>> = None;
        std::future::poll_fn(
            #[inline(always)]
            move |context| {
                if wait.is_none()
                    && let Some(outcome) = self.try_first(max_wait)
                {
                    return Poll::Ready(outcome);
                }
                let start =
                    || Box::pin(sleep::on_tokio(self.0.as_ref().to_vec(), max_wait.into())) as _;
                wait.get_or_insert_with(start)
                    .as_mut()
                    .poll(context)
                    .map_ok(|mut taken| {
                        let mut grants = self.0.blank_grants();
                        grants.as_mut().swap_with_slice(&mut taken);
                        grants
                    })
            },
        )
    }
}

#[inline(always)]
fn lone(outcome: Result<[Grant; 1], Refused>) -> Decision {
    outcome
        .map(|[grant]| grant)
        .map_err(|refused| refused.denied)
}

impl<'a> Handle<'a> {
    /// As [`Limiter::acquire_blocking`](crate::Limiter::acquire_blocking). Each key has its own queue.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the key's queue is full.
    #[inline(always)]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Grant, Denied> {
        self.acquire_blocking_within(cost, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer.
    #[inline(always)]
    pub fn acquire_blocking_within(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        lone(all([self.charge(cost)]).acquire_blocking_within(max_wait))
    }

    /// As [`Limiter::acquire`](crate::Limiter::acquire). Each key has its own queue.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the key's queue is full.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire(
        &self,
        cost: u64,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin + use<'a> {
        self.acquire_within(cost, Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin + use<'a> {
        let mut future = all([self.charge(cost)]).acquire_within(max_wait);
        std::future::poll_fn(
            #[inline(always)]
            move |context| std::pin::Pin::new(&mut future).poll(context).map(lone),
        )
    }
}
