//! Waiting for permits: try, and if waiting can help, wait.

use std::time::Duration;

use super::handle::Handle;
use super::park::park_for;
use super::several::{All, Charge, Charges, Refused, all, try_all};
#[cfg(feature = "tokio")]
use super::task::TaskWaiter;
use crate::decision::{Decision, Denied, Grant, Reason};
use crate::policy::Kind;

/// Fills `grants` or refuses, unless the caller has to wait.
#[inline(always)]
pub(crate) fn try_first(
    charges: &[Charge<'_>],
    grants: &mut [Grant],
    max_wait: Duration,
) -> Option<Result<(), Refused>> {
    if charges.iter().any(Charge::is_catching_up) {
        return None;
    }
    match try_all(charges, grants) {
        Err(refused) if refused.denied.clears_within(max_wait) => None,
        outcome => Some(outcome),
    }
}

impl<'a, L: Charges<'a>> All<L> {
    /// As [`Limiter::acquire_blocking`](crate::Limiter::acquire_blocking), for every charge at once.
    ///
    /// # Errors
    ///
    /// If any cost can never pass, or a queue is full. None is charged then.
    #[inline(always)]
    pub fn acquire_blocking(self) -> Result<L::Grants, Refused> {
        self.acquire_blocking_within(Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// If a cost can never pass, a queue is full, or the wait is known to be longer.
    #[inline(always)]
    pub fn acquire_blocking_within(self, max_wait: Duration) -> Result<L::Grants, Refused> {
        let (charges, mut grants) = (self.0.as_ref(), self.0.blank_grants());
        match try_first(charges, grants.as_mut(), max_wait) {
            Some(outcome) => outcome.map(|()| grants),
            None => {
                let mut grants = self.0.blank_grants();
                park_for(charges, grants.as_mut(), max_wait.into()).map(|()| grants)
            }
        }
    }
}

/// The future of every `acquire`.
#[cfg(feature = "tokio")]
struct Acquire<'a, L: Charges<'a>> {
    charges: L,
    max_wait: Duration,
    waiter: Option<TaskWaiter>,
    limiters: std::marker::PhantomData<Charge<'a>>,
}

#[cfg(feature = "tokio")]
impl<'a, L: Charges<'a> + Unpin> Future for Acquire<'a, L> {
    type Output = Result<L::Grants, Refused>;

    #[inline(always)]
    fn poll(
        self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        // A loop of calls that all pass must still let its task's timeouts and other tasks run.
        let budget = std::task::ready!(tokio::task::coop::poll_proceed(context));
        let this = self.get_mut();
        let (charges, mut grants) = (this.charges.as_ref(), this.charges.blank_grants());
        if this.waiter.is_none()
            && let Some(outcome) = try_first(charges, grants.as_mut(), this.max_wait)
        {
            budget.made_progress();
            return std::task::Poll::Ready(outcome.map(|()| grants));
        }
        let mut grants = this.charges.blank_grants();
        let waiter = this
            .waiter
            .get_or_insert_with(|| TaskWaiter::new(charges, this.max_wait.into()));
        let outcome = std::task::ready!(waiter.poll(charges, grants.as_mut(), context));
        this.waiter = None;
        budget.made_progress();
        std::task::Poll::Ready(outcome.map(|()| grants))
    }
}

#[cfg(feature = "tokio")]
impl<'a, L: Charges<'a>> Drop for Acquire<'a, L> {
    #[inline]
    fn drop(&mut self) {
        if let Some(waiter) = &mut self.waiter {
            waiter.leave(self.charges.as_ref());
        }
    }
}

#[cfg(feature = "tokio")]
impl<'a, L: Charges<'a> + Send + Unpin> All<L> {
    /// As [`Limiter::acquire`](crate::Limiter::acquire), for every charge at once.
    ///
    /// # Errors
    ///
    /// If any cost can never pass, or a queue is full. None is charged then.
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
    /// If a cost can never pass, a queue is full, or the wait is known to be longer.
    #[inline(always)]
    pub fn acquire_within(
        self,
        max_wait: Duration,
    ) -> impl Future<Output = Result<L::Grants, Refused>> + Send + Unpin + use<'a, L> {
        Acquire {
            charges: self.0,
            max_wait,
            waiter: None,
            limiters: std::marker::PhantomData,
        }
    }
}

/// The answer to a wait for a single charge.
#[inline(always)]
fn lone(outcome: Result<[Grant; 1], Refused>) -> Decision {
    outcome
        .map(|[grant]| grant)
        .map_err(|refused| refused.denied.for_waiter())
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
    /// If a cost can never pass, a queue is full, or the wait is known to be longer.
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
    /// If a cost can never pass, a queue is full, or the wait is known to be longer.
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

    /// As [`Limiter::acquire_in_parts`](crate::Limiter::acquire_in_parts).
    ///
    /// # Errors
    ///
    /// If the policy is `blocked`, or the key's queue is full.
    #[cfg(feature = "tokio")]
    pub fn acquire_in_parts(
        &self,
        mut cost: u64,
    ) -> impl Future<Output = Result<(), Denied>> + Send + use<'a> {
        let handle = *self;
        async move {
            while cost > 0 {
                cost -= taken_by(handle.acquire(handle.next_part(cost)).await)?;
            }
            Ok(())
        }
    }

    /// As [`Limiter::acquire_in_parts_blocking`](crate::Limiter::acquire_in_parts_blocking).
    ///
    /// # Errors
    ///
    /// If the policy is `blocked`, or the key's queue is full.
    pub fn acquire_in_parts_blocking(&self, mut cost: u64) -> Result<(), Denied> {
        while cost > 0 {
            cost -= taken_by(self.acquire_blocking(self.next_part(cost)))?;
        }
        Ok(())
    }

    /// How much of `cost` to wait for next.
    ///
    /// A leaky bucket lets a call go before its cost is paid off, so only small parts make the caller
    /// wait for nearly all of it. A sliding window also gets small parts, because its whole amount
    /// would have to wait out two periods.
    fn next_part(&self, cost: u64) -> u64 {
        let policy = self.policy();
        let most = match policy.0 {
            Kind::LeakyBucket { rate, capacity } => capacity.min(rate.amount().div_ceil(100)),
            Kind::SlidingWindow(rate) => rate.amount().div_ceil(100),
            _ => policy.max_cost(),
        };
        cost.min(most.max(1))
    }
}

/// The permits that one part took. A part is too large only if the policy has just been lowered.
/// It then counts as zero, and the next part is sized for the new policy.
fn taken_by(part: Decision) -> Result<u64, Denied> {
    match part {
        Err(denied) if denied.reason() == Reason::CostTooLarge => Ok(0),
        part => part.map(|grant| grant.cost()),
    }
}
