//! Waiting for permits, on each limiter.

#[cfg(feature = "tokio")]
mod acquire;
mod queue;
mod sleep;
#[cfg(feature = "tokio")]
mod throttle;
mod waiter;

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

pub(crate) use queue::Desk;
#[cfg(feature = "tower")]
pub(crate) use sleep::on_tokio;
#[cfg(feature = "tokio")]
pub use throttle::{ThrottledIo, ThrottledStream};

use crate::decision::Decision;
use crate::several::unwrap_all;
use crate::{All, Charge, Denied, Grant, KeyedLimiter, Limiter, Refused, all};

impl<const N: usize> All<'_, N> {
    /// As [`Limiter::acquire_blocking`], for every charge at once.
    ///
    /// # Errors
    ///
    /// As there, for any of the limits. None is charged then.
    pub fn acquire_blocking(self) -> Result<[Grant; N], Refused> {
        self.acquire_blocking_within(Duration::MAX)
    }

    /// As [`Limiter::acquire_blocking_within`], for every charge at once.
    ///
    /// # Errors
    ///
    /// As there, for any of the limits. None is charged then.
    pub fn acquire_blocking_within(self, max_wait: Duration) -> Result<[Grant; N], Refused> {
        match self.try_acquire() {
            Err(refused) if refused.denied.clears_within(max_wait) => self.block(max_wait),
            outcome => outcome,
        }
    }

    #[cold]
    fn block(self, max_wait: Duration) -> Result<[Grant; N], Refused> {
        let mut grants = [const { None }; N];
        sleep::blocking(&self.0, &mut grants, max_wait.into())?;
        Ok(unwrap_all(grants))
    }
}

#[cfg(feature = "tokio")]
impl<const N: usize> All<'_, N> {
    /// As [`Limiter::acquire`], for every charge at once.
    ///
    /// # Errors
    ///
    /// As there, for any of the limits. None is charged then.
    pub async fn acquire(self) -> Result<[Grant; N], Refused> {
        self.acquire_within(Duration::MAX).await
    }

    /// As [`Limiter::acquire_within`], for every charge at once.
    ///
    /// # Errors
    ///
    /// As there, for any of the limits. None is charged then.
    pub async fn acquire_within(self, max_wait: Duration) -> Result<[Grant; N], Refused> {
        match self.try_acquire() {
            Err(refused) if refused.denied.clears_within(max_wait) => self.wait(max_wait).await,
            outcome => outcome,
        }
    }

    async fn wait(self, max_wait: Duration) -> Result<[Grant; N], Refused> {
        let mut grants = [const { None }; N];
        sleep::on_tokio(&self.0, &mut grants, max_wait.into()).await?;
        Ok(unwrap_all(grants))
    }
}

impl Charge<'_> {
    #[inline(always)]
    fn acquire_blocking(self, max_wait: Duration) -> Decision {
        match self.take() {
            // Hidden for the reason given in `Limit::decide`.
            Err(denied) if denied.clears_within(max_wait) => {
                std::hint::black_box(lone(all([self]).block(max_wait)))
            }
            decision => decision,
        }
    }
}

fn lone(outcome: Result<[Grant; 1], Refused>) -> Decision {
    outcome
        .map(|[grant]| grant)
        .map_err(|refused| refused.denied)
}

impl Limiter {
    /// Sets how many callers may wait at once, 100,000 by default. A leaky bucket's capacity
    /// bounds its queue as well.
    #[must_use]
    pub fn with_max_waiters(mut self, waiters: usize) -> Self {
        self.shared.desk.max_waiters = waiters;
        self
    }

    /// Parks the thread until `cost` permits are there, and takes them. Callers are served in
    /// order of arrival whatever their costs, and nothing overtakes them. It needs no runtime.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("leaky_bucket 1000/s".parse()?);
    /// let start = std::time::Instant::now();
    /// for _ in 0..3 {
    ///     limiter.acquire_blocking(1)?;
    /// }
    /// assert!(start.elapsed().as_micros() > 1900);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the queue is full.
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Grant, Denied> {
        self.acquire_blocking_within(cost, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer. Nothing is taken then.
    #[inline]
    pub fn acquire_blocking_within(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        self.charge(cost).acquire_blocking(max_wait)
    }

    /// Waits until `cost` permits are there, and takes them. Callers are served in order of
    /// their first poll whatever their costs, and nothing overtakes them.
    ///
    /// Dropping the future costs nothing and lets those behind it move up. One that is kept but
    /// no longer polled keeps its place, and so holds them up.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tickgate::{Clock, Limiter};
    ///
    /// let clock = Clock::tokio();
    /// let limiter = Limiter::with_clock("10/s".parse()?, clock.clone());
    /// limiter.acquire(10).await?;
    /// limiter.acquire(5).await?;
    /// assert_eq!(clock.now().as_millis(), 500);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the queue is full.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire(&self, cost: u64) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin {
        self.acquire_within(cost, Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer. Nothing is taken then.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin {
        acquire::Acquire::new(self.charge(cost), max_wait)
    }
}

impl<K: ?Sized, S: BuildHasher> KeyedLimiter<K, S> {
    /// Sets how many callers may wait on one key at once, 100,000 by default.
    #[must_use]
    pub fn with_max_waiters(mut self, waiters: usize) -> Self {
        self.table.shared.desk.max_waiters = waiters;
        self
    }

    /// Parks the thread until the key has `cost` permits. Each key has its own queue.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the key's queue is full.
    #[inline]
    pub fn acquire_blocking<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
    {
        self.acquire_blocking_within(key, cost, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer.
    #[inline]
    pub fn acquire_blocking_within<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
    {
        self.charge(key, cost).acquire_blocking(max_wait)
    }

    /// Waits until the key has `cost` permits. Each key has its own queue.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the key's queue is full.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin + use<'a, K, S, Q>
    where
        K: Borrow<Q>,
    {
        self.acquire_within(key, cost, Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As there, and as soon as the wait is known to be longer.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire_within<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin + use<'a, K, S, Q>
    where
        K: Borrow<Q>,
    {
        acquire::Acquire::new(self.charge(key, cost), max_wait)
    }
}
