//! What each kind of [`Limit`](super::Limit) can be made from.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::gate::Gate;
use super::key::KeyMaker;
#[cfg(feature = "redis")]
use super::redis_key::{AsText, RedisKey};
use crate::concurrency::ConcurrencyLimiter;
use crate::error::Error;
use crate::keyed::KeyedLimiter;
use crate::limiter::Limiter;
use crate::policy::Policy;
#[cfg(feature = "redis")]
use crate::redis::{RedisConcurrencyLimiter, RedisLimiter};
use crate::sharded::ShardedLimiter;

/// One limit for all requests. Make it from a [`Policy`], a [`Limiter`] or a [`ShardedLimiter`],
/// or from an `Arc` of either that you keep in order to change it.
#[derive(Clone)]
pub struct GlobalLimiter(pub(super) Gate);

/// A rate limiter with a limit for each `K`, which may be local or on Redis. Make it from a [`Policy`], which gets room for
/// 100,000 keys, from a [`KeyedLimiter`] or a `RedisLimiter`, or from an `Arc` of either.
///
/// Clones are the same limit, so keep one to look a key up or reset it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tickgate::Error> {
/// use tickgate::http::{Keyed, Limit};
///
/// let users = Keyed::<String>::from("100/min".parse::<tickgate::Policy>()?);
/// let limit = Limit::per_key(users.clone(), |request| request.extensions.get::<String>().cloned());
/// assert_eq!(users.available(&"ada".to_owned(), None).await?, 100);
/// # Ok(())
/// # }
/// ```
pub struct Keyed<K: ?Sized>(pub(super) Gate, pub(super) KeyMaker<K>);

/// A limiter of each `K`'s calls in flight, which may be local or on Redis. Make it from a [`ConcurrencyLimiter`] or a
/// `RedisConcurrencyLimiter`, or from an `Arc` of either.
pub struct InFlight<K: ?Sized>(pub(super) Gate, pub(super) KeyMaker<K>);

impl<K: ?Sized> Keyed<K> {
    /// The largest cost that would pass now for the key, under `policy` if its requests have their
    /// own.
    ///
    /// # Errors
    ///
    /// If the limit is on Redis, and the server did not answer.
    pub async fn available(&self, key: &K, policy: Option<Policy>) -> Result<u64, Error> {
        let key = self.1.key(key);
        #[cfg(feature = "redis")]
        if let Some(handle) = self.0.redis_handle(&key, policy) {
            return handle.available().await;
        }
        Ok(self
            .0
            .handle(&key, policy)
            .map_or(0, |handle| handle.available()))
    }

    /// Restores the key's whole allowance and ends its pause.
    ///
    /// # Errors
    ///
    /// If the limit is on Redis, and the server did not answer.
    pub async fn reset(&self, key: &K) -> Result<(), Error> {
        let key = self.1.key(key);
        #[cfg(feature = "redis")]
        if let Some(handle) = self.0.redis_handle(&key, None) {
            return handle.reset().await;
        }
        self.0.handle(&key, None).inspect(|handle| handle.reset());
        Ok(())
    }
}

impl From<Policy> for GlobalLimiter {
    fn from(policy: Policy) -> Self {
        Limiter::new(policy).into()
    }
}

impl<K: Hash + ?Sized + 'static> From<Policy> for Keyed<K> {
    fn from(policy: Policy) -> Self {
        KeyedLimiter::<K>::with_default_capacity(policy).into()
    }
}

/// Converts from a limiter, and from an `Arc` of it.
macro_rules! from_limiter {
    ([$($generics:tt)*] $limiter:ty => $target:ty, |$shared:ident| $body:expr) => {
        impl<$($generics)*> From<Arc<$limiter>> for $target {
            fn from($shared: Arc<$limiter>) -> Self {
                $body
            }
        }

        impl<$($generics)*> From<$limiter> for $target {
            fn from(limiter: $limiter) -> Self {
                Arc::new(limiter).into()
            }
        }
    };
}

from_limiter!([] Limiter => GlobalLimiter, |limiter| Self(Gate::Whole(limiter)));
from_limiter!([] ShardedLimiter => GlobalLimiter, |limiter| Self(Gate::Sharded(limiter)));
from_limiter!(
    [K: Hash + ?Sized + 'static, S: BuildHasher + Send + Sync + 'static] KeyedLimiter<K, S> => Keyed<K>,
    |limiter| Self(Gate::Keyed(limiter.clone()), limiter)
);
from_limiter!(
    [K: Hash + ?Sized + 'static, S: BuildHasher + Send + Sync + 'static] ConcurrencyLimiter<K, S> => InFlight<K>,
    |limiter| Self(Gate::Calls(limiter.clone()), limiter)
);
#[cfg(feature = "redis")]
from_limiter!(
    [K: RedisKey + ?Sized] RedisLimiter => Keyed<K>,
    |limiter| Self(Gate::Redis(limiter), Arc::new(AsText))
);
#[cfg(feature = "redis")]
from_limiter!(
    [K: RedisKey + ?Sized] RedisConcurrencyLimiter => InFlight<K>,
    |limiter| Self(Gate::RedisCalls(limiter), Arc::new(AsText))
);

impl<K: ?Sized> Clone for Keyed<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<K: ?Sized> Clone for InFlight<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl fmt::Debug for GlobalLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GlobalLimiter")
            .field(&self.0.policy())
            .finish()
    }
}

impl<K: ?Sized> fmt::Debug for Keyed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyed").field(&self.0.policy()).finish()
    }
}

impl<K: ?Sized> fmt::Debug for InFlight<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").finish_non_exhaustive()
    }
}
