//! The way to one server or cluster, as users and limiters see it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{AsyncConnectionConfig, RedisError, RedisResult};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::oneshot;

use super::deadline::within;
use super::health::unusable;
use super::link::{DIAL_DEADLINE, Link};
use super::operation::Request;
use super::queue::{Answer, Failure};
use super::session::Session;
use crate::error::Error;
use crate::sync::lock;

/// A connection to a Redis server or cluster, which any number of limiters can share. Clones are
/// the same connection.
///
/// It dials when it is first used. After any failure it dials again, four times a second, until
/// the server takes writes. Its tasks run on its callers' runtimes, so if several runtimes share it,
/// each must keep running until it is dropped.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use tickgate::redis::{RedisConnection, RedisLimiter};
///
/// let redis = RedisConnection::open("redis://127.0.0.1")?;
/// let requests = RedisLimiter::new(&redis, "requests", "100/min".parse()?, 4)?;
/// let tokens = RedisLimiter::new(&redis, "tokens", "50000/min".parse()?, 4)?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct RedisConnection(Arc<Link>);

impl RedisConnection {
    /// For the single server at `url`, such as `redis://user:password@host:6379/0`.
    ///
    /// # Errors
    ///
    /// If the URL cannot be read.
    pub fn open(url: &str) -> Result<Self, Error> {
        let client = redis::Client::open(url).map_err(unusable)?;
        let dial = move || {
            // Each call and each dial has a deadline of its own.
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let client = client.clone();
            async move {
                client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
            }
        };
        Ok(Self(Arc::new(Link::new(dial, Some(url.to_owned())))))
    }

    /// For Sentinel, a cluster, TLS or credentials that change. `dial` makes a connection of the
    /// `redis` crate, and is called again whenever the last one has failed.
    ///
    /// ```no_run
    /// use tickgate::redis::RedisConnection;
    ///
    /// # fn url_with_current_password() -> String { String::new() }
    /// let connection = RedisConnection::dial(|| async {
    ///     let client = redis::Client::open(url_with_current_password())?;
    ///     client.get_multiplexed_async_connection().await
    /// });
    /// ```
    pub fn dial<F, C>(dial: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = RedisResult<C>> + Send + 'static,
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        Self(Arc::new(Link::new(dial, None)))
    }

    /// Dials now, unless it is connected already, so that a mistake shows at start-up.
    ///
    /// # Errors
    ///
    /// If the server cannot be reached in five seconds, is a replica, or does not let this user
    /// run the script. The limiters on this connection can still be used, and start in an outage.
    pub async fn connect(&self) -> Result<(), Error> {
        let session = self.0.session.load_full();
        if !session.is_all_up() {
            let outcome = within(DIAL_DEADLINE, self.0.replace(&session)).await;
            outcome.map_err(|error| self.record(error))?;
        }
        Ok(())
    }

    /// Whether calls are being decided on the server, and on a cluster, on every primary. A failure
    /// shows here once a call has met it.
    pub fn is_connected(&self) -> bool {
        self.0.session.load().is_all_up()
    }

    /// The last thing that went wrong, even if the connection has recovered since.
    pub fn last_error(&self) -> Option<Error> {
        lock(&self.0.health).last_error.clone()
    }

    pub(super) fn record(&self, error: RedisError) -> Error {
        lock(&self.0.health).record(error)
    }

    /// Labels the metrics with a limit's name, and starts to dial if there is a runtime.
    pub(crate) fn add_limit(&self, name: &str) {
        lock(&self.0.health).add_limit(name);
        if let (Ok(runtime), false) = (Handle::try_current(), self.0.session.load().is_dialled()) {
            let connection = self.clone();
            runtime.spawn(async move { connection.session(DIAL_DEADLINE).await });
        }
    }

    pub(super) fn is_same_server(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.0.url.is_some() && self.0.url == other.0.url)
    }

    /// The session, which is dialled first if that has yet to happen and takes no longer than
    /// `deadline`.
    pub(super) async fn session(&self, deadline: Duration) -> Option<Arc<Session>> {
        let session = self.0.session.load_full();
        if session.is_dialled() {
            return Some(session);
        } else if session.primaries[0].is_down.load(Relaxed) {
            self.0.recover();
            let_recovery_run().await;
            return None;
        }
        let outcome = within(deadline, self.0.replace(&session)).await;
        outcome
            .map_err(|error| self.0.mark_down(&session, 0, error))
            .ok()
    }

    /// Sends the request, and returns it with its replies. If this future is dropped, whatever the
    /// request takes is refunded.
    pub(super) async fn call(&self, request: Request) -> Result<Request, Failure> {
        let (caller, answer) = oneshot::channel();
        self.0.submit(request, Some(caller));
        let mut pending = Pending(&self.0, Some(answer));
        let answer = pending.1.as_mut().expect("it was just set").await;
        pending.1 = None;
        let failure = match answer {
            Ok((request, Ok(()))) => return Ok(request),
            Ok((_, Err(failure))) => failure,
            Err(_) => Failure::NoReply,
        };
        let_recovery_run().await;
        Err(failure)
    }

    /// Sends the request ahead of any that is made later, and does not wait for it.
    pub(super) fn send(&self, request: Request) {
        self.0.submit(request, None);
    }
}

/// A runtime with one thread runs its tasks only while a caller waits. In an outage no call has to
/// wait, so a program that makes each call in its own `block_on` would never dial again.
async fn let_recovery_run() {
    let has_one_thread = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
    if Handle::try_current().is_ok_and(has_one_thread) {
        tokio::task::yield_now().await;
    }
}

/// Refunds what a request takes if its caller stops waiting for the answer.
struct Pending<'a>(&'a Arc<Link>, Option<oneshot::Receiver<Answer>>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let Some((answer, runtime)) = self
            .1
            .take()
            .and_then(|answer| Some((answer, Handle::try_current().ok()?)))
        else {
            return;
        };
        let link = self.0.clone();
        runtime.spawn(async move {
            let Ok((request, Ok(()))) = answer.await else {
                return;
            };
            // A group that was refused has taken nothing.
            if request.is_done() {
                let Request { deadline, now, .. } = request;
                for refund in request
                    .operations
                    .into_iter()
                    .filter_map(|one| one.into_refund())
                {
                    let operations = vec![refund];
                    link.submit(
                        Request {
                            operations,
                            deadline,
                            now,
                        },
                        None,
                    );
                }
            }
        });
    }
}

impl fmt::Debug for RedisConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConnection")
            .field("is_connected", &self.is_connected())
            .finish_non_exhaustive()
    }
}
