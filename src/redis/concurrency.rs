//! A limit on calls in flight that all instances share.
//!
//! The server keeps it as a sliding log whose period is the lease. A place is a permit in that
//! log, which is refunded when its call ends and booked again for as long as the call goes on.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use super::client::{Client, Outage, unreachable};
use super::connection::RedisConnection;
use super::operation::{Booking, Code, Operation, Status};
use super::queue::Failure;
use super::terms::Terms;
use crate::algorithm::Remaining;
use crate::concurrency::checked;
use crate::decision::{Denied, Reason};
use crate::error::Error;
use crate::policy::{Kind, Policy, Rate};
use crate::sync::{Mutex, lock};
use crate::time::Nanos;

const DEFAULT_LEASE: Duration = Duration::from_secs(10);
/// How often a waiter asks whether a place is free.
const ASK_EVERY: Duration = Duration::from_millis(20);

/// Lets each key have at most so many calls going at once, across all instances.
///
/// A place is leased, and the lease is renewed for as long as the permit is held. If an instance
/// dies, its places are free again when their leases end.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use tickgate::redis::{RedisConcurrencyLimiter, RedisConnection};
///
/// let redis = RedisConnection::open("redis://127.0.0.1")?;
/// let exports = RedisConcurrencyLimiter::new(&redis, "exports", 8, 4)?;
/// let permit = exports.try_acquire("acme").await?;
/// // Do the work.
/// drop(permit);
/// # Ok(())
/// # }
/// ```
pub struct RedisConcurrencyLimiter {
    shared: Arc<Shared>,
    limit: AtomicU64,
}

#[derive(Clone)]
struct Shared {
    client: Client,
    lease: Duration,
    /// How many places this instance holds for each key that has any.
    held: Arc<Mutex<HashMap<String, u64>>>,
}

impl RedisConcurrencyLimiter {
    /// Allows `limit` calls for each key. `name` and `instances` are as for
    /// [`RedisLimiter::connect`](super::RedisLimiter::connect).
    ///
    /// # Errors
    ///
    /// If `limit` or `instances` is zero.
    pub fn new(
        connection: &RedisConnection,
        name: &str,
        limit: u32,
        instances: u32,
    ) -> Result<Self, Error> {
        Ok(Self {
            limit: AtomicU64::new(checked(limit)?.into()),
            shared: Arc::new(Shared {
                client: Client::new(connection, name, instances)?,
                lease: DEFAULT_LEASE,
                held: Arc::default(),
            }),
        })
    }

    /// Sets how long a dead instance's places stay taken, 10 s by default and from 10 ms to a day.
    /// A place is renewed three times in each lease.
    #[must_use]
    pub fn with_lease(mut self, lease: Duration) -> Self {
        Arc::make_mut(&mut self.shared).lease =
            lease.clamp(Duration::from_millis(10), Nanos::DAY.into());
        self
    }

    /// As [`RedisLimiter::with_deadline`](super::RedisLimiter::with_deadline).
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        Arc::make_mut(&mut self.shared)
            .client
            .set_deadline(deadline);
        self
    }

    /// Sets how calls are decided without the server. An instance's share counts the places that
    /// it already holds.
    #[must_use]
    pub fn on_outage(mut self, outage: Outage) -> Self {
        Arc::make_mut(&mut self.shared).client.outage = outage;
        self
    }

    /// The connection, which tells whether the server is being reached and why not.
    pub fn connection(&self) -> &RedisConnection {
        &self.shared.client.connection
    }

    /// How many calls were decided without the server.
    pub fn outage_calls(&self) -> u64 {
        self.shared.client.outage_calls()
    }

    /// The most calls that a key may have in flight, unless its handle names another limit.
    pub fn limit(&self) -> u32 {
        self.limit.load(Relaxed) as u32
    }

    /// Changes this instance's limit. Lowering it ends no call.
    ///
    /// # Errors
    ///
    /// If the limit is zero. The old one then stays.
    pub fn set_limit(&self, limit: u32) -> Result<(), Error> {
        self.limit.store(checked(limit)?.into(), Relaxed);
        Ok(())
    }

    /// A handle to one key, which can give it [its own limit](RedisConcurrencyHandle::with_limit).
    pub fn key(&self, key: impl AsRef<[u8]>) -> RedisConcurrencyHandle<'_> {
        RedisConcurrencyHandle {
            shared: &self.shared,
            key: self.shared.client.key(key.as_ref(), ":calls"),
            limit: self.limit().into(),
        }
    }

    /// Takes one of the key's places if one is free.
    ///
    /// # Errors
    ///
    /// With [`Reason::TooManyInFlight`] if the key is at its limit.
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>) -> Result<RedisPermit, Denied> {
        self.key(key).try_acquire().await
    }

    /// Waits for one of the key's places, for at most `max_wait`. Waiters are in no order.
    ///
    /// # Errors
    ///
    /// As [`try_acquire`](Self::try_acquire), once the time is up.
    pub async fn acquire_within(
        &self,
        key: impl AsRef<[u8]>,
        max_wait: Duration,
    ) -> Result<RedisPermit, Denied> {
        self.key(key).acquire_within(max_wait).await
    }

    /// How many places the key has taken, on all instances.
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn in_flight(&self, key: impl AsRef<[u8]>) -> Result<u32, Error> {
        self.key(key).in_flight().await
    }
}

/// One key of a [`RedisConcurrencyLimiter`].
#[derive(Clone)]
pub struct RedisConcurrencyHandle<'a> {
    shared: &'a Arc<Shared>,
    /// As the server has it.
    key: String,
    limit: u64,
}

impl RedisConcurrencyHandle<'_> {
    /// The same key under its own limit, such as a customer's plan.
    ///
    /// # Errors
    ///
    /// If the limit is zero.
    pub fn with_limit(self, limit: u32) -> Result<Self, Error> {
        Ok(Self {
            limit: checked(limit)?.into(),
            ..self
        })
    }

    /// The most calls that the key may have in flight, for calls through this handle.
    pub fn limit(&self) -> u32 {
        self.limit as u32
    }

    /// As [`RedisConcurrencyLimiter::try_acquire`].
    ///
    /// # Errors
    ///
    /// With [`Reason::TooManyInFlight`] if the key is at its limit.
    pub async fn try_acquire(&self) -> Result<RedisPermit, Denied> {
        let (shared, client) = (self.shared, &self.shared.client);
        let full = Denied::never(Reason::TooManyInFlight, Remaining::NONE);
        let (booking, most_here) = match client
            .run(shared.operation(Code::Take, &self.key, self.limit))
            .await
        {
            Ok(take) if take.reply.status == Status::Done => (take.reply.booking, u64::MAX),
            Ok(_) => return Err(full),
            Err(_) => {
                client.count_outage_call();
                match client.outage {
                    Outage::Share => (Booking::default(), client.share_of(self.limit)),
                    Outage::Open => (Booking::default(), u64::MAX),
                    Outage::Closed => return Err(unreachable()),
                }
            }
        };
        let mut held = lock(&shared.held);
        match held.entry(self.key.clone()).or_default() {
            count if *count >= most_here => return Err(full),
            count => *count += 1,
        }
        drop(held);
        let place = Arc::new(Place {
            shared: shared.clone(),
            key: self.key.clone(),
            limit: self.limit,
            booking: Mutex::new(booking),
        });
        Ok(RedisPermit {
            renewal: tokio::spawn(place.clone().renew()).abort_handle(),
            runtime: Handle::current(),
            place,
        })
    }

    /// As [`RedisConcurrencyLimiter::acquire_within`].
    ///
    /// # Errors
    ///
    /// As [`try_acquire`](Self::try_acquire), once the time is up.
    pub async fn acquire_within(&self, max_wait: Duration) -> Result<RedisPermit, Denied> {
        let start = Instant::now();
        loop {
            match (
                self.try_acquire().await,
                max_wait.saturating_sub(start.elapsed()),
            ) {
                (Err(_), left) if !left.is_zero() => sleep(left.min(ASK_EVERY)).await,
                (outcome, _) => return outcome,
            }
        }
    }

    /// As [`RedisConcurrencyLimiter::in_flight`].
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn in_flight(&self) -> Result<u32, Error> {
        let (client, most) = (&self.shared.client, u64::from(u32::MAX));
        let mut look = self.shared.operation(Code::Peek, &self.key, most);
        look.cost = 0;
        let look = client.run(look).await.map_err(|_| client.unreached())?;
        Ok((most - look.reply.remaining.permits) as u32)
    }
}

impl Shared {
    fn operation(&self, code: Code, key: &str, limit: u64) -> Operation {
        // With a tick for each microsecond of the lease, the log is exact at any limit.
        let (rate, slices) = (Rate::new(limit, self.lease), self.lease.as_micros() as u64);
        let policy = Policy(Kind::SlicedWindow { rate, slices });
        Operation::new(
            code,
            key.to_owned(),
            Terms {
                policy,
                ..Terms::NONE
            },
            1,
            0,
        )
    }
}

struct Place {
    shared: Arc<Shared>,
    key: String,
    limit: u64,
    /// The default stands for none: the place was taken in an outage, or is being renewed.
    booking: Mutex<Booking>,
}

impl Place {
    /// The refund or the renewal of the booking, which no other then gets.
    fn take_booking(&self, code: Code) -> Operation {
        let mut operation = self.shared.operation(code, &self.key, self.limit);
        operation.booking = std::mem::take(&mut lock(&self.booking));
        operation
    }

    /// If this is aborted while a renewal is under way, the connection refunds that.
    async fn renew(self: Arc<Self>) {
        loop {
            sleep(self.shared.lease / 3).await;
            let renewal = self.take_booking(Code::Renew);
            let old = renewal.booking;
            *lock(&self.booking) = match self.shared.client.run(renewal).await {
                Ok(renewal) => renewal.reply.booking,
                Err(Failure::NotSent) => old,
                // A second refund of the old booking could free another call's place.
                Err(_) => Booking::default(),
            };
        }
    }

    fn free(&self) {
        let (client, refund) = (&self.shared.client, self.take_booking(Code::Settle));
        if refund.booking != Booking::default() {
            client.connection.send(client.request(vec![refund]));
        }
    }
}

/// Frees a booking that a renewal stored just as the permit was dropped.
impl Drop for Place {
    fn drop(&mut self) {
        self.free();
    }
}

/// A place among a key's calls in flight on Redis. Dropping it frees the place.
#[must_use = "dropping it frees the place"]
pub struct RedisPermit {
    place: Arc<Place>,
    renewal: AbortHandle,
    runtime: Handle,
}

impl Drop for RedisPermit {
    fn drop(&mut self) {
        self.renewal.abort();
        let Place { shared, key, .. } = &*self.place;
        let mut held = lock(&shared.held);
        match held.get_mut(key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = held.remove(key),
        }
        drop(held);
        // The runtime that the permit came from may be gone, so it is only the second choice.
        let _runtime = Handle::try_current().is_err().then(|| self.runtime.enter());
        self.place.free();
    }
}

impl fmt::Debug for RedisConcurrencyLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConcurrencyLimiter")
            .field("name", &self.shared.client.name)
            .field("limit", &self.limit())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for RedisConcurrencyHandle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConcurrencyHandle")
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for RedisPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisPermit").finish_non_exhaustive()
    }
}
