//! The public limiter, which hashes a key and passes the call to its handle.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::time::Duration;

use super::counts::Counts;
use super::handle::{ConcurrencyHandle, checked};
use super::permit::{Issuer, Permit};
use crate::decision::Denied;
use crate::error::Error;
use crate::table::{RandomKeyState, fingerprint};

/// Lets each key have at most so many calls going at once, like a semaphore for each key.
///
/// Memory is fixed, at about 31 bytes for each key of capacity. A key with calls in flight is never
/// evicted, and an idle one takes no room. Keys are not stored, so two with the same 64-bit hash
/// share a count.
///
/// ```
/// use tickgate::{ConcurrencyLimiter, Reason};
///
/// let slots = ConcurrencyLimiter::<str>::new(1, 10_000)?;
/// let permit = slots.try_acquire("acme")?;
/// assert_eq!(slots.try_acquire("acme").unwrap_err().reason(), Reason::TooManyInFlight);
/// drop(permit);
/// assert!(slots.try_acquire("acme").is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ConcurrencyLimiter<K: ?Sized, S = RandomKeyState> {
    issuer: Issuer,
    pub(crate) hasher: S,
    key: PhantomData<fn(&K)>,
}

impl<K: ?Sized> ConcurrencyLimiter<K> {
    /// Allows `limit` calls for each key. `capacity` is the most keys that have calls in flight at once.
    ///
    /// # Errors
    ///
    /// If either is zero, the capacity is above 2²⁸, or the table cannot be allocated.
    pub fn new(limit: u32, capacity: usize) -> Result<Self, Error> {
        Self::with_hasher(limit, capacity, RandomKeyState::new())
    }
}

impl<K: ?Sized, S> ConcurrencyLimiter<K, S> {
    /// As [`new`](Self::new), with another hasher. If callers choose their keys, it must be one for
    /// which they cannot find collisions.
    ///
    /// # Errors
    ///
    /// The same as for [`new`](Self::new).
    pub fn with_hasher(limit: u32, capacity: usize, hasher: S) -> Result<Self, Error> {
        let limit = checked(limit)?;
        Ok(Self {
            issuer: Issuer::new(Counts::new(capacity)?, limit),
            hasher,
            key: PhantomData,
        })
    }

    #[inline]
    pub(crate) fn by_fingerprint(&self, key: u64) -> ConcurrencyHandle<'_> {
        ConcurrencyHandle {
            issuer: &self.issuer,
            key,
            limit: None,
        }
    }

    /// The most calls that a key may have in flight, unless its handle names another limit.
    pub fn limit(&self) -> u32 {
        self.issuer.shared.limit()
    }

    /// Changes the limit. Raising it lets waiters in at once. Lowering it ends no call, and a key
    /// gets no more until it is below the new limit.
    ///
    /// # Errors
    ///
    /// If the limit is zero. The old one then stays.
    pub fn set_limit(&self, limit: u32) -> Result<(), Error> {
        self.issuer.shared.set_limit(checked(limit)?);
        Ok(())
    }
}

impl<K: ?Sized, S: BuildHasher> ConcurrencyLimiter<K, S> {
    /// Hashes the key once, for several calls or to [give it its own limit](ConcurrencyHandle::with_limit).
    #[inline]
    pub fn key<Q: Hash + ?Sized>(&self, key: &Q) -> ConcurrencyHandle<'_>
    where
        K: Borrow<Q>,
    {
        self.by_fingerprint(fingerprint(self.hasher.hash_one(key)))
    }

    /// How many places the key has taken. That includes any given to waiters that have yet to wake.
    pub fn in_flight<Q: Hash + ?Sized>(&self, key: &Q) -> u32
    where
        K: Borrow<Q>,
    {
        self.key(key).in_flight()
    }

    /// Takes a place if one is free and nobody waits for it. It is lock-free.
    ///
    /// # Errors
    ///
    /// [`TooManyInFlight`](crate::Reason::TooManyInFlight) if the key is at its limit or has
    /// waiters, and [`TooManyKeys`](crate::Reason::TooManyKeys) if the table has no room for it.
    /// Nobody knows when a call will end, so neither has a [`retry_after`](Denied::retry_after).
    #[inline]
    pub fn try_acquire<Q: Hash + ?Sized>(&self, key: &Q) -> Result<Permit, Denied>
    where
        K: Borrow<Q>,
    {
        self.key(key).try_acquire()
    }

    /// Waits for a place, on any executor. A key's waiters are served in the order in which they
    /// were first polled. Dropping the future loses nothing but its turn.
    pub fn acquire<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
    ) -> impl Future<Output = Permit> + Send + use<'a, K, S, Q>
    where
        K: Borrow<Q>,
    {
        self.key(key).acquire()
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As [`try_acquire`](Self::try_acquire), once the time is up.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a tokio runtime with a timer.
    #[cfg(feature = "tokio")]
    pub fn acquire_within<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Denied>> + Send + use<'a, K, S, Q>
    where
        K: Borrow<Q>,
    {
        self.key(key).acquire_within(max_wait)
    }

    /// As [`acquire`](Self::acquire) and in the same queue, but it blocks the thread.
    pub fn acquire_blocking<Q: Hash + ?Sized>(&self, key: &Q) -> Permit
    where
        K: Borrow<Q>,
    {
        self.key(key).acquire_blocking()
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As [`try_acquire`](Self::try_acquire), once the time is up.
    pub fn acquire_blocking_within<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        max_wait: Duration,
    ) -> Result<Permit, Denied>
    where
        K: Borrow<Q>,
    {
        self.key(key).acquire_blocking_within(max_wait)
    }
}

impl<K: ?Sized, S> fmt::Debug for ConcurrencyLimiter<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConcurrencyLimiter")
            .field("limit", &self.limit())
            .finish_non_exhaustive()
    }
}
