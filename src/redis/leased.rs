use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::Mutex;

use super::connection::RedisConnection;
use super::limiter::RedisLimiter;
use super::operation::Code;
use crate::algorithm::{Remaining, Request};
use crate::clock::Clock;
use crate::decision::{Denied, Grant, Reason};
use crate::error::{Error, bail};
use crate::policy::{Kind, Policy, Rate};
use crate::time::Nanos;

/// All instances' leases together are at most this part of the burst.
const POOL_SHARE: u64 = 50;

/// One hot token bucket with no keys, decided locally from permits that each instance fetches
/// ahead of need. Made by [`RedisLimiter::leased`].
///
/// The leases together are at most 2% of the burst, and the server's bucket is that much smaller,
/// so the instances together never exceed the policy, however late they spend them.
pub struct LeasedLimiter(Arc<Lease>);

/// The counts order nothing, since a permit is only ever a number.
struct Lease {
    central: RedisLimiter,
    /// As it was given. The server has a smaller burst.
    policy: Policy,
    rate: Rate,
    size: u64,
    left: AtomicU64,
    /// The server had too few at the last fetch, and is left alone until then.
    dry_until: AtomicU64,
    clock: Clock,
    /// One fetch at a time, so that `left` never exceeds `size`.
    fetching: Arc<Mutex<()>>,
}

impl RedisLimiter {
    /// Turns this into a limiter that leases. Every instance must do so.
    ///
    /// # Errors
    ///
    /// If the policy is not a token bucket.
    pub fn leased(self) -> Result<LeasedLimiter, Error> {
        let Kind::TokenBucket { rate, burst } = self.policy().0 else {
            bail!(
                IncompatiblePolicy,
                "only a token_bucket can be leased, not {}; use the exact limiter",
                self.policy()
            );
        };
        let (policy, instances) = (self.policy(), u64::from(self.0.client.instances));
        let size = burst / POOL_SHARE / instances;
        self.set_policy(Policy::token_bucket(rate, burst - size * instances)?)?;
        Ok(LeasedLimiter(Arc::new(Lease {
            central: self,
            policy,
            rate,
            size,
            left: AtomicU64::new(0),
            dry_until: AtomicU64::new(0),
            clock: Clock::monotonic(),
            fetching: Arc::default(),
        })))
    }
}

impl LeasedLimiter {
    /// Takes `cost` permits, as a rule without waiting for the server. A cost above half a lease
    /// goes to the server. `remaining` counts only this instance's lease.
    ///
    /// # Errors
    ///
    /// If the bucket is empty, or the permits are in other instances' leases.
    #[inline]
    pub async fn try_acquire(&self, cost: u64) -> Result<Grant, Denied> {
        let lease = &self.0;
        loop {
            if let Ok(before) = lease
                .left
                .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(cost))
            {
                if before - cost < lease.size / 2 {
                    self.fetch_ahead();
                }
                return Ok(Grant::unbooked(
                    cost,
                    Remaining::new(before - cost, Nanos::ZERO),
                ));
            }
            if let Some(wait) = lease.dry_for() {
                let left = lease.left.load(Relaxed);
                let wait = wait.max(lease.rate.time_for(cost.saturating_sub(left)));
                let reason = if cost <= lease.central.policy().max_cost() {
                    Reason::Spent
                } else {
                    Reason::CostTooLarge
                };
                return Err(Denied::new(reason, wait, Remaining::new(left, wait)));
            }
            if let Some(decision) = Box::pin(lease.fetch_for(cost)).await {
                return decision;
            }
        }
    }

    fn fetch_ahead(&self) {
        if let Ok(turn) = self.0.fetching.clone().try_lock_owned()
            && self.0.dry_for().is_none()
            && self.0.central.connection().is_connected()
        {
            let lease = self.0.clone();
            tokio::spawn(async move { drop((lease.fetch().await, turn)) });
        }
    }

    /// The policy in force.
    pub fn policy(&self) -> Policy {
        self.0.policy
    }

    /// As [`RedisLimiter::connection`].
    pub fn connection(&self) -> &RedisConnection {
        self.0.central.connection()
    }

    /// As [`RedisLimiter::outage_calls`].
    pub fn outage_calls(&self) -> u64 {
        self.0.central.outage_calls()
    }
}

impl Lease {
    fn dry_for(&self) -> Option<Nanos> {
        Some(Nanos(self.dry_until.load(Relaxed)).since(self.clock.read()))
            .filter(|&wait| wait > Nanos::ZERO)
    }

    /// Decides a call that the lease cannot, or refills the lease for another try.
    async fn fetch_for(&self, cost: u64) -> Option<Result<Grant, Denied>> {
        if cost > self.size / 2 {
            return Some(self.central.try_acquire("", cost).await);
        }
        let _turn = self.fetching.lock().await;
        let is_settled =
            self.left.load(Relaxed) >= cost || self.dry_for().is_some() || self.fetch().await;
        let whole = self.central.key("").with_policy(self.policy);
        (!is_settled).then(|| whole.decide_in_outage(Code::Take, Request::now(cost)))
    }

    /// Tells whether the server answered.
    async fn fetch(&self) -> bool {
        let wanted = self.size - self.left.load(Relaxed);
        if wanted == 0 {
            return true;
        }
        let bucket = self.central.key("");
        let Ok(fetched) = bucket
            .ask(bucket.operation(Code::TakeUpTo, wanted, 0), false)
            .await
        else {
            return false;
        };
        let got = fetched.reply.cost;
        self.left.fetch_add(got, Relaxed);
        if got < wanted {
            let rest = self
                .rate
                .time_for(self.size / 2)
                .clamp(Nanos::MILLISECOND, Nanos::MILLISECOND.times(100));
            self.dry_until.store((self.clock.read() + rest).0, Relaxed);
        }
        true
    }
}

impl fmt::Debug for LeasedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeasedLimiter")
            .field(&self.0.central)
            .finish()
    }
}
