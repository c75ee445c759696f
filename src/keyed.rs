use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::clock::Clock;
use crate::decision::{Denied, Grant};
use crate::engine::{Cell, Change, Step};
use crate::error::Error;
use crate::operations::{Charge, Handle, Place};
use crate::policy::Policy;
use crate::table::{RandomKeyState, Table, fingerprint};

/// The capacity of the limiters that this crate builds for its users.
#[cfg(any(feature = "redis", feature = "tower"))]
pub(crate) const DEFAULT_CAPACITY: usize = 100_000;

/// A limit for each key, such as a user or an address, in a table of fixed size.
///
/// Each method that takes a key does for that key what [`Limiter`](crate::Limiter)'s method of the
/// same name does. Keys are only hashed, and never stored. A key takes up room only until all its
/// permits have come back, so there is nothing to clean up.
///
/// When the table is full, a new key evicts one that has used little. The evicted key gains
/// nothing, because its usage is remembered for a group of keys. New keys in that group start with
/// that much used too, until it has come back at the policy's rate. A flood of three times the
/// capacity leaves each new key about one permit short.
///
/// ```
/// use tickgate::KeyedLimiter;
///
/// let logins = KeyedLimiter::<String>::new("sliding_log 2/15min".parse()?, 10_000)?;
/// assert!(logins.try_acquire("ada", 2).is_ok());
/// assert!(logins.try_acquire("ada", 1).is_err());
/// assert!(logins.try_acquire("grace", 1).is_ok());
/// # Ok::<(), tickgate::Error>(())
/// ```
pub struct KeyedLimiter<K: ?Sized, S = RandomKeyState> {
    pub(crate) table: Table,
    pub(crate) hasher: S,
    keys: PhantomData<fn(&K)>,
}

impl<K: ?Sized> KeyedLimiter<K> {
    /// Makes a limiter with room for `capacity` keys that have permits in use at once. Each takes up
    /// to 32 bytes, and the memory is touched only as keys come. A key takes more if it has its own
    /// policy, or [a history](Self::with_history_budget).
    ///
    /// # Errors
    ///
    /// If the capacity is not from 1 to 2²⁸, or the memory cannot be allocated.
    pub fn new(policy: Policy, capacity: usize) -> Result<Self, Error> {
        Self::with_clock(policy, capacity, policy.default_clock())
    }

    /// As [`new`](Self::new), on the given clock.
    ///
    /// # Errors
    ///
    /// If the capacity is not from 1 to 2²⁸, or the memory cannot be allocated.
    pub fn with_clock(policy: Policy, capacity: usize, clock: Clock) -> Result<Self, Error> {
        Ok(Self {
            table: Table::new(policy, capacity, clock)?,
            hasher: RandomKeyState::new(),
            keys: PhantomData,
        })
    }

    #[cfg(feature = "tower")]
    pub(crate) fn with_default_capacity(policy: Policy) -> Self {
        Self::new(policy, DEFAULT_CAPACITY).expect("3.2 MB can be allocated")
    }

    /// Swaps the default, [`RandomKeyState`], for another hasher. Call it before any key is used:
    /// keys get new hashes, so they would lose what they had used, and their pauses and grants.
    ///
    /// Keys with equal hashes share a limit, so all 64 bits must be well mixed, and where
    /// callers choose their keys they must not be able to find a collision.
    ///
    /// ```
    /// let limiter = tickgate::KeyedLimiter::<u64>::new("10/s".parse()?, 1000)?
    ///     .with_hasher(std::hash::RandomState::new());
    /// assert!(limiter.try_acquire(&7, 1).is_ok());
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    #[must_use]
    pub fn with_hasher<S: BuildHasher>(self, hasher: S) -> KeyedLimiter<K, S> {
        KeyedLimiter {
            table: self.table,
            hasher,
            keys: PhantomData,
        }
    }
}

impl<K: ?Sized, S: BuildHasher> KeyedLimiter<K, S> {
    /// Starts every key with `permits` instead of the whole allowance. Permits come back from now
    /// on, so a key that is first seen later has more. It does nothing on a leaky bucket.
    ///
    /// Call it before any key is used: keys that are already in the table keep what they have.
    #[must_use]
    pub fn starting_at(self, permits: u64) -> Self {
        for floor in self.table.floors() {
            floor.update(|snapshot| Handle::lower(snapshot, permits));
        }
        self
    }

    /// The limiter's default policy, which decides every call that does not name
    /// [its own](Handle::with_policy).
    pub fn policy(&self) -> Policy {
        self.table.shared.policy()
    }

    /// As [`Limiter::set_policy`](crate::Limiter::set_policy), for every key that does not
    /// have its own policy. It visits the whole table, but other calls do not wait for it.
    ///
    /// # Errors
    ///
    /// If the algorithm differs, other than to or from `blocked` and `unlimited`. The old policy
    /// then stays in force.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.table.change(Change::Policy(policy))
    }

    /// How many keys in the table have permits in use, a pause or waiters. It walks the whole table.
    pub fn live_keys(&self) -> usize {
        let is_live = |cell: &Cell<'_>| {
            let is_live = cell.update(|key| {
                let is_held = key.is_held() && key.shared.holds.get(key.key).keeps_shut(key.now);
                Step::Return(is_held || !key.remaining().is_idle())
            });
            is_live == Some(true)
        };
        self.table.keys().filter(is_live).count()
    }

    /// How many calls have made room for their key by evicting one that still had permits in use.
    /// If this keeps growing, the capacity is too small.
    pub fn overflowed_calls(&self) -> u64 {
        self.table.evictions()
    }

    /// Sets how many bytes the keys' histories may take together, 256 MiB by default.
    ///
    /// Only `sliding_log` and `sliced_window` keep a history. It has an entry of 16 bytes for each
    /// instant or slice in which the key took permits that still count. A history of up to about a
    /// dozen entries is always allowed, and is not counted.
    ///
    /// A history that would grow past the budget merges neighbouring entries instead. Some permits
    /// then come back later than the policy says, and never sooner.
    #[must_use]
    pub fn with_history_budget(self, bytes: usize) -> Self {
        self.table.shared.budget.limit.store(bytes as u64, Relaxed);
        self
    }

    /// How many times a history has merged entries to stay within
    /// [the budget](Self::with_history_budget). If this grows, the budget is too small.
    pub fn coarsened_histories(&self) -> u64 {
        self.table.shared.budget.coarsenings.load(Relaxed)
    }

    /// A handle to one key, which hashes it once for any number of operations, and can give it
    /// [its own policy](Handle::with_policy).
    ///
    /// ```
    /// let logins = tickgate::KeyedLimiter::<str>::new("sliding_log 5/15min".parse()?, 10_000)?;
    /// let ada = logins.key("ada");
    /// ada.try_acquire(1)?;
    /// assert_eq!(ada.available(), 4);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn key<Q: Hash + ?Sized>(&self, key: &Q) -> Handle<'_>
    where
        K: Borrow<Q>,
    {
        let key = fingerprint(self.hasher.hash_one(key));
        Handle::new(Place::Key(&self.table, key))
    }

    /// Takes `cost` of the key's permits if they are there now.
    ///
    /// # Errors
    ///
    /// If the policy refuses.
    #[inline(always)]
    pub fn try_acquire<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
    {
        self.key(key).try_acquire(cost)
    }

    /// Books `cost` of the key's permits up to `max_wait` ahead.
    ///
    /// # Errors
    ///
    /// If they cannot be booked that soon.
    #[inline(always)]
    pub fn reserve<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
    {
        self.key(key).reserve(cost, max_wait)
    }

    /// The largest cost that would pass now for the key.
    pub fn available<Q: Hash + ?Sized>(&self, key: &Q) -> u64
    where
        K: Borrow<Q>,
    {
        self.key(key).available()
    }

    /// What [`try_acquire`](Self::try_acquire) would answer, with nothing taken.
    ///
    /// # Errors
    ///
    /// If the policy would refuse.
    pub fn peek<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
    {
        self.key(key).peek(cost)
    }

    /// Takes as many permits as the key has, up to `most`.
    ///
    /// # Errors
    ///
    /// If it has not even one.
    pub fn take_up_to<Q: Hash + ?Sized>(&self, key: &Q, most: u64) -> Result<Grant, Denied>
    where
        K: Borrow<Q>,
    {
        self.key(key).take_up_to(most)
    }

    /// Gives back the permits of a grant for this key. Another key's grant gives nothing.
    pub fn refund<Q: Hash + ?Sized>(&self, key: &Q, grant: Grant)
    where
        K: Borrow<Q>,
    {
        self.key(key).refund(grant);
    }

    /// Replaces the cost of a grant for this key with the true one.
    pub fn settle<Q: Hash + ?Sized>(&self, key: &Q, grant: Grant, true_cost: u64)
    where
        K: Borrow<Q>,
    {
        self.key(key).settle(grant, true_cost);
    }

    /// Lets nothing start for the key for `duration`.
    pub fn pause_for<Q: Hash + ?Sized>(&self, key: &Q, duration: Duration)
    where
        K: Borrow<Q>,
    {
        self.key(key).pause_for(duration);
    }

    /// Lowers the key's available permits to `remaining`. It never adds permits.
    pub fn lower_to<Q: Hash + ?Sized>(&self, key: &Q, remaining: u64)
    where
        K: Borrow<Q>,
    {
        self.key(key).lower_to(remaining);
    }

    /// Restores the key's whole allowance and ends its pause.
    pub fn reset<Q: Hash + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.key(key).reset();
    }

    /// A cost on this key, to take together with others through [`all`](crate::all).
    pub fn charge<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Charge<'_>
    where
        K: Borrow<Q>,
    {
        self.key(key).charge(cost)
    }

    /// Sets how many callers may wait on one key at once, 100,000 by default.
    #[must_use]
    pub fn with_max_waiters(mut self, waiters: usize) -> Self {
        self.table.shared.max_waiters = waiters;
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
    /// If the cost can never pass or the key's queue is full, and as soon as the wait is known to
    /// be longer than `max_wait`.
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
        self.key(key).acquire_blocking_within(cost, max_wait)
    }

    /// Waits until the key has `cost` permits. Each key has its own queue.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the key's queue is full.
    #[cfg(feature = "tokio")]
    #[inline]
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
    /// If the cost can never pass or the key's queue is full, and as soon as the wait is known to
    /// be longer than `max_wait`.
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn acquire_within<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin + use<'a, K, S, Q>
    where
        K: Borrow<Q>,
    {
        self.key(key).acquire_within(cost, max_wait)
    }
}

impl<K: ?Sized, S> fmt::Debug for KeyedLimiter<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("policy", &self.table.shared.policy())
            .finish_non_exhaustive()
    }
}
