use std::fmt;
use std::time::Duration;

use redis::aio::ConnectionLike;

use super::client::{Client, Outage};
use super::connection::RedisConnection;
use super::handle::RedisHandle;
use super::limit::Limit;
use super::several::RedisCharge;
use crate::clock::Clock;
use crate::decision::{Denied, Grant};
use crate::error::Error;
use crate::policy::Policy;

/// How long each step of starting up may take.
const START_DEADLINE: Duration = Duration::from_secs(5);

/// A limit for each key that all instances share, with [`KeyedLimiter`](crate::KeyedLimiter)'s
/// operations. A key is any text or bytes.
///
/// Each call is decided atomically on the server, by the server's clock. While the server is down
/// or slow, each instance enforces [its share](Outage) of the policy, and it recovers by itself.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use tickgate::redis::RedisLimiter;
///
/// let tokens = RedisLimiter::connect("redis://127.0.0.1", "tokens", "50000/min".parse()?, 4).await?;
/// let estimate = tokens.try_acquire("acme", 1000).await?;
/// tokens.settle("acme", estimate, 400).await;
/// # Ok(())
/// # }
/// ```
pub struct RedisLimiter(pub(super) Limit);

impl RedisLimiter {
    /// Connects to one server. Limiters with the same `name` there share their state, whatever
    /// their policies. `instances` is how many processes share the limit, and sets each one's
    /// share in an outage.
    ///
    /// # Errors
    ///
    /// If `instances` is zero, or the server cannot be reached, is a replica, or does not let this
    /// user write.
    pub async fn connect(
        url: &str,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        Self::start(RedisConnection::open(url)?, name, policy, instances).await
    }

    /// As [`connect`](Self::connect), but it needs no server yet. If there is none, it starts in
    /// an outage and joins when it can.
    ///
    /// # Errors
    ///
    /// If `instances` is zero, or the URL cannot be read.
    pub fn connect_lazy(
        url: &str,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        Self::new(&RedisConnection::open(url)?, name, policy, instances)
    }

    /// As [`connect_lazy`](Self::connect_lazy), on a connection that other limiters can share, or
    /// one to Sentinel or a cluster.
    ///
    /// # Errors
    ///
    /// If `instances` is zero.
    pub fn new(
        connection: &RedisConnection,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        Ok(Self(Limit::new(
            Client::new(connection, name, instances)?,
            policy,
        )))
    }

    /// As [`connect`](Self::connect), on a connection of the `redis` crate that you have. It must
    /// reconnect by itself. With [`RedisConnection::dial`] the limiter does that, after any failure.
    ///
    /// # Errors
    ///
    /// The same as for [`connect`](Self::connect).
    pub async fn with_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        let connection = RedisConnection::dial(move || std::future::ready(Ok(connection.clone())));
        Self::start(connection, name, policy, instances).await
    }

    async fn start(
        connection: RedisConnection,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        connection.connect().await?;
        let limiter = Self::new(&connection, name, policy, instances)?;
        let mut client = limiter.0.client.clone();
        client.set_deadline(START_DEADLINE);
        let prepared = limiter.0.migration.prepare(&client).await;
        prepared.map(|()| limiter).map_err(|_| client.unreached())
    }

    /// Sets how long the server may take to answer before that is an outage, 100 ms by default.
    /// Time that a call spends behind this instance's other calls does not count.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.0.client.set_deadline(deadline);
        self
    }

    /// Sets how calls are decided without the server.
    #[must_use]
    pub fn on_outage(mut self, outage: Outage) -> Self {
        self.0.client.outage = outage;
        self
    }

    /// For tests: decides by `clock` instead of the server's. Keys then expire an hour later than usual.
    #[must_use]
    pub fn with_clock(self, clock: Clock) -> Self {
        let (policy, mut client) = (self.policy(), self.0.client);
        client.set_test_clock(clock);
        Self(Limit::new(client, policy))
    }

    /// The connection, which tells whether the server is being reached and why not.
    pub fn connection(&self) -> &RedisConnection {
        &self.0.client.connection
    }

    /// How many calls were decided without the server.
    pub fn outage_calls(&self) -> u64 {
        self.0.client.outage_calls()
    }

    /// The limiter's default policy, which decides every call that does not name
    /// [its own](RedisHandle::with_policy).
    pub fn policy(&self) -> Policy {
        self.0.default.load().policy
    }

    /// Changes this instance's default policy. What each key has used stays used, as in
    /// [`Limiter::set_policy`](crate::Limiter::set_policy). Instances that have different policies
    /// together admit no more than the looser one.
    ///
    /// # Errors
    ///
    /// If the algorithm differs, other than to or from `blocked` and `unlimited`. The old policy
    /// then stays in force.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.0.set_policy(policy)
    }

    /// A handle to one key, which can give it [its own policy](RedisHandle::with_policy).
    pub fn key(&self, key: impl AsRef<[u8]>) -> RedisHandle<'_> {
        RedisHandle::new(&self.0, key.as_ref())
    }

    /// Takes `cost` of the key's permits if they are there now.
    ///
    /// # Errors
    ///
    /// If the policy refuses.
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Grant, Denied> {
        self.key(key).try_acquire(cost).await
    }

    /// Books `cost` of the key's permits up to `max_wait` ahead.
    ///
    /// # Errors
    ///
    /// If they cannot be booked that soon.
    pub async fn reserve(
        &self,
        key: impl AsRef<[u8]>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        self.key(key).reserve(cost, max_wait).await
    }

    /// Takes as many permits as the key has, up to `most`.
    ///
    /// # Errors
    ///
    /// If it has not even one.
    pub async fn take_up_to(&self, key: impl AsRef<[u8]>, most: u64) -> Result<Grant, Denied> {
        self.key(key).take_up_to(most).await
    }

    /// Waits until the key has `cost` permits, as [`RedisHandle::acquire`].
    ///
    /// # Errors
    ///
    /// If the cost can never pass.
    pub async fn acquire(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Grant, Denied> {
        self.key(key).acquire(cost).await
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, and as soon as the wait is known to be longer than `max_wait`.
    pub async fn acquire_within(
        &self,
        key: impl AsRef<[u8]>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        self.key(key).acquire_within(cost, max_wait).await
    }

    /// What the server would answer to [`try_acquire`](Self::try_acquire), with nothing taken.
    ///
    /// # Errors
    ///
    /// If the policy would refuse, or with [`Reason::Unreachable`](crate::Reason::Unreachable) if
    /// the server did not answer.
    pub async fn peek(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Grant, Denied> {
        self.key(key).peek(cost).await
    }

    /// The largest cost that would pass now for the key.
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn available(&self, key: impl AsRef<[u8]>) -> Result<u64, Error> {
        self.key(key).available().await
    }

    /// Gives back the permits of a grant for this key. Another key's grant gives nothing.
    pub async fn refund(&self, key: impl AsRef<[u8]>, grant: Grant) {
        self.key(key).refund(grant).await;
    }

    /// Replaces the cost of a grant for this key with the true one.
    pub async fn settle(&self, key: impl AsRef<[u8]>, grant: Grant, true_cost: u64) {
        self.key(key).settle(grant, true_cost).await;
    }

    /// Lets nothing start for the key for `duration`, on any instance.
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn pause_for(&self, key: impl AsRef<[u8]>, duration: Duration) -> Result<(), Error> {
        self.key(key).pause_for(duration).await
    }

    /// Takes whatever the key has above `remaining`.
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn lower_to(&self, key: impl AsRef<[u8]>, remaining: u64) -> Result<(), Error> {
        self.key(key).lower_to(remaining).await
    }

    /// Restores the key's whole allowance and ends its pause.
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.key(key).reset().await
    }

    /// A cost on this key, to take together with others through [`all`](super::all).
    pub fn charge(&self, key: impl AsRef<[u8]>, cost: u64) -> RedisCharge<'_> {
        self.key(key).charge(cost)
    }
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("name", &self.0.client.name)
            .field("policy", &self.policy())
            .finish_non_exhaustive()
    }
}
