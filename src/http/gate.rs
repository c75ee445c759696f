//! Any limiter that the layer can use, with its types erased.

use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::key::{Key, MakeKey};
use crate::algorithm::Remaining;
use crate::concurrency::{ConcurrencyHandle, ConcurrencyLimiter};
use crate::decision::{Denied, Grant, Reason};
use crate::keyed::KeyedLimiter;
use crate::limiter::Limiter;
use crate::operations::{Handle, Place};
use crate::policy::{Kind, Policy};
#[cfg(feature = "redis")]
use crate::redis::{RedisConcurrencyLimiter, RedisHandle, RedisLimiter};
use crate::sharded::ShardedLimiter;
use crate::table::{Table, fingerprint};
use crate::time::Nanos;

#[derive(Clone)]
pub(super) enum Gate {
    Whole(Arc<Limiter>),
    Keyed(Arc<dyn HasTable>),
    Sharded(Arc<ShardedLimiter>),
    Calls(Arc<dyn HasPlaces>),
    #[cfg(feature = "redis")]
    Redis(Arc<RedisLimiter>),
    #[cfg(feature = "redis")]
    RedisCalls(Arc<RedisConcurrencyLimiter>),
}

/// What a request owes one limit.
#[derive(Clone)]
pub(super) struct Charge {
    pub key: Key,
    pub cost: u64,
    /// Boxed, because most charges have none, and copying a policy costs as much as deciding.
    pub terms: Option<Box<OwnTerms>>,
}

/// What a request has in place of its limiter's terms.
#[derive(Clone, Copy)]
pub(super) enum OwnTerms {
    Policy(Policy),
    MostInFlight(u32),
}

impl Charge {
    #[inline]
    pub fn policy(&self) -> Option<Policy> {
        match **self.terms.as_ref()? {
            OwnTerms::Policy(policy) => Some(policy),
            OwnTerms::MostInFlight(_) => None,
        }
    }
}

/// A place among a key's calls in flight, which dropping frees.
pub(super) type HeldPlace = Box<dyn Send + Sync>;

impl Gate {
    /// For a local limiter that [`all`](crate::all) takes.
    #[inline(always)]
    pub fn handle(&self, key: &Key, policy: Option<Policy>) -> Option<Handle<'_>> {
        let handle = match self {
            Self::Whole(limiter) => limiter.handle(),
            Self::Keyed(limiter) => Handle::new(Place::Key(limiter.table(), key.hash())),
            _ => return None,
        };
        Some(policy.map_or(handle, |policy| handle.with_policy(policy)))
    }

    /// Decides at once, unless the limiter is on Redis or counts calls in flight.
    #[inline(always)]
    pub fn try_acquire(&self, charge: &Charge) -> Option<Result<Grant, Denied>> {
        Some(match (self, &charge.terms) {
            (Self::Keyed(limiter), None) => {
                Handle::new(Place::Key(limiter.table(), charge.key.hash())).try_acquire(charge.cost)
            }
            (Self::Whole(limiter), None) => limiter.try_acquire(charge.cost),
            (Self::Sharded(limiter), None) => limiter.try_acquire(charge.cost),
            _ => self
                .handle(&charge.key, charge.policy())?
                .try_acquire_slowly(charge.cost),
        })
    }

    /// For a rate limit on Redis.
    #[cfg(feature = "redis")]
    pub fn redis_handle(&self, key: &Key, policy: Option<Policy>) -> Option<RedisHandle<'_>> {
        let Self::Redis(limiter) = self else {
            return None;
        };
        let mut handle = limiter.key(&key.text().bytes);
        (handle.old_address, handle.tells_more) = (key.text().old_address, true);
        Some(match policy {
            Some(policy) => handle.with_policy(policy),
            None => handle,
        })
    }

    pub fn is_on_redis(&self) -> bool {
        !matches!(
            self,
            Self::Whole(_) | Self::Keyed(_) | Self::Sharded(_) | Self::Calls(_)
        )
    }

    /// The request's own policy, or else the limiter's.
    #[inline(always)]
    pub fn policy_for(&self, charge: &Charge) -> Policy {
        charge.policy().unwrap_or_else(|| self.policy())
    }

    /// The limiter's own policy. One for calls in flight has no rate.
    #[inline]
    pub fn policy(&self) -> Policy {
        match self {
            Self::Whole(limiter) => limiter.policy(),
            Self::Keyed(limiter) => limiter.table().shared.policy(),
            Self::Sharded(limiter) => limiter.policy(),
            #[cfg(feature = "redis")]
            Self::Redis(limiter) => limiter.policy(),
            _ => Policy::unlimited(),
        }
    }

    /// It never waits. On Redis, it goes ahead of this instance's next call.
    pub fn settle(&self, charge: &Charge, grant: Grant, true_cost: u64) {
        // With no policy named, the key stays under the one that it has by now.
        if let Some(handle) = self.handle(&charge.key, None) {
            return handle.settle(grant, true_cost);
        }
        #[cfg(feature = "redis")]
        if let Some(handle) = self.redis_handle(&charge.key, charge.policy()) {
            return handle.settle_in_background(grant, true_cost);
        }
        if let Self::Sharded(limiter) = self {
            limiter.settle(grant, true_cost);
        }
    }

    /// How long after `grant` the limit has one permit more.
    #[inline]
    pub fn more_after(&self, charge: &Charge, policy: Policy, grant: &Grant) -> Nanos {
        let Remaining {
            permits,
            reset_after,
        } = grant.remaining;
        match policy.0 {
            // The header rounds up to a second anyway.
            Kind::TokenBucket { rate, .. } if rate.amount() > rate.period().as_secs() => {
                reset_after.min(Nanos::SECOND)
            }
            Kind::TokenBucket { rate, burst } => {
                reset_after.since(rate.time_for(burst.saturating_sub(permits + 1)))
            }
            Kind::SlidingWindow(_) | Kind::SlicedWindow { .. } | Kind::SlidingLog(_) => {
                self.wait_for_more(charge, grant).unwrap_or(reset_after)
            }
            _ => reset_after,
        }
    }

    #[inline(never)]
    fn wait_for_more(&self, charge: &Charge, grant: &Grant) -> Option<Nanos> {
        let handle = match self {
            Self::Sharded(limiter) => limiter.central().handle(),
            #[cfg(feature = "redis")]
            Self::Redis(_) => {
                return self
                    .redis_handle(&charge.key, charge.policy())?
                    .more_after(grant);
            }
            _ => self.handle(&charge.key, charge.policy())?,
        };
        Some(handle.wait_for_more(grant))
    }

    /// Takes from a sharded limiter, which has no queue, or `None` if there is nothing to take.
    pub async fn take_sharded(
        &self,
        charge: &Charge,
        max_wait: Duration,
    ) -> Option<Result<Grant, Denied>> {
        let Self::Sharded(limiter) = self else {
            return None;
        };
        if let Some(policy) = charge.policy() {
            // `unlimited` and `blocked` take nothing, and must not become everyone's policy.
            if policy.rate().is_none() {
                let handle = limiter.central().handle().with_policy(policy);
                return handle.peek(charge.cost).err().map(Err);
            }
            if limiter.set_policy(policy).is_err() {
                return Some(Err(Denied::never(Reason::WrongAlgorithm, Remaining::NONE)));
            }
        }
        let mut left = max_wait;
        loop {
            match limiter.try_acquire(charge.cost) {
                Err(denied) if denied.clears_within(left) => {
                    let start = tokio::time::Instant::now();
                    tokio::time::sleep(denied.wait.into()).await;
                    left = left.saturating_sub(start.elapsed());
                }
                decision => return Some(decision),
            }
        }
    }

    /// Takes a place from a limit on calls in flight, or `None` for any other.
    pub async fn take_place(
        &self,
        charge: &Charge,
        max_wait: Duration,
    ) -> Option<Result<HeldPlace, Denied>> {
        // A request's own limit of zero lets no call in.
        let none = |_| Denied::never(Reason::Blocked, Remaining::NONE);
        macro_rules! take {
            ($handle:expr) => {{
                let handle = $handle;
                let most = match charge.terms.as_deref() {
                    Some(&OwnTerms::MostInFlight(most)) => most,
                    _ => handle.limit(),
                };
                match handle.with_limit(most).map_err(none) {
                    Ok(handle) => handle
                        .acquire_within(max_wait)
                        .await
                        .map(|place| Box::new(place) as _),
                    Err(denied) => Err(denied),
                }
            }};
        }
        Some(match self {
            Self::Calls(limiter) => take!(limiter.places(charge.key.hash())),
            #[cfg(feature = "redis")]
            Self::RedisCalls(limiter) => {
                Box::pin(async { take!(limiter.key(&charge.key.text().bytes)) }).await
            }
            _ => return None,
        })
    }
}

pub(super) trait HasTable: Send + Sync {
    fn table(&self) -> &Table;
}

impl<K: ?Sized, S: Send + Sync> HasTable for KeyedLimiter<K, S> {
    fn table(&self) -> &Table {
        &self.table
    }
}

pub(super) trait HasPlaces: Send + Sync {
    fn places(&self, key: u64) -> ConcurrencyHandle<'_>;
}

impl<K: ?Sized, S: Send + Sync> HasPlaces for ConcurrencyLimiter<K, S> {
    fn places(&self, key: u64) -> ConcurrencyHandle<'_> {
        self.by_fingerprint(key)
    }
}

macro_rules! make_hashes {
    ($($limiter:ident),*) => {$(
        impl<K: Hash + ?Sized, S: BuildHasher + Send + Sync> MakeKey<K> for $limiter<K, S> {
            fn key(&self, key: &K) -> Key {
                Key::Hash(fingerprint(self.hasher.hash_one(key)))
            }

            fn stand_in(&self, client: IpAddr) -> Key {
                // No text or bytes hash like this.
                Key::Hash(fingerprint(self.hasher.hash_one((u128::MAX, client))))
            }
        }
    )*};
}
make_hashes!(KeyedLimiter, ConcurrencyLimiter);
