//! The way to one server or cluster, which sends calls in batches and dials again after a failure.

use std::collections::HashMap;
use std::fmt;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::poll_immediate;
use redis::aio::ConnectionLike;
use redis::{AsyncConnectionConfig, RedisError, RedisFuture, RedisResult};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::health::{Health, unusable};
use super::queue::{Answer, Call, Failure};
use super::script::{BatchId, Code, Request};
use super::session::{Session, Transport, Unanswered, key_of, longest_deadline, within};
use crate::error::Error;
use crate::sync::{Mutex, lock};

/// In an outage, a new dial starts this often, whether or not the last has ended.
pub(super) const DIAL_EVERY: Duration = Duration::from_millis(250);
const DIAL_DEADLINE: Duration = Duration::from_secs(5);
/// The most refunds and settlements that are kept through an outage.
const MAX_DEFERRED: usize = 100_000;

type Dial = dyn Fn() -> RedisFuture<'static, Box<dyn Transport>> + Send + Sync;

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

struct Link {
    dial: Box<Dial>,
    url: Option<String>,
    session: ArcSwap<Session>,
    /// Held by the batch that is replacing a broken connection, so that the others use its new one.
    redialling: tokio::sync::Mutex<()>,
    is_recovering: AtomicBool,
    health: Mutex<Health>,
    /// Refunds and settlements that could not be sent, for when the server is back.
    deferred: Mutex<Vec<Call>>,
}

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
        Ok(Self::new(dial, Some(url.to_owned())))
    }

    /// For Sentinel, a cluster, TLS or credentials that change. `dial` makes a connection of the
    /// `redis` crate, and is called again whenever the last one has failed.
    ///
    /// ```no_run
    /// use tickgate::redis::RedisConnection;
    ///
    /// let connection = RedisConnection::dial(|| async {
    ///     let client = redis::cluster::ClusterClient::new(["redis://10.0.0.1", "redis://10.0.0.2"])?;
    ///     client.get_async_connection().await
    /// });
    /// ```
    pub fn dial<F, C>(dial: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = RedisResult<C>> + Send + 'static,
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        Self::new(dial, None)
    }

    fn new<F, C>(dial: impl Fn() -> F + Send + Sync + 'static, url: Option<String>) -> Self
    where
        F: Future<Output = RedisResult<C>> + Send + 'static,
        C: Transport + 'static,
    {
        let dial = move || -> RedisFuture<'static, Box<dyn Transport>> {
            let dialling = dial();
            Box::pin(async { Ok(Box::new(dialling.await?) as _) })
        };
        Self(Arc::new(Link {
            dial: Box::new(dial),
            url,
            session: ArcSwap::from_pointee(Session::not_dialled()),
            redialling: tokio::sync::Mutex::default(),
            is_recovering: false.into(),
            health: Mutex::default(),
            deferred: Mutex::default(),
        }))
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

impl Link {
    fn submit(self: &Arc<Self>, request: Request, caller: Option<oneshot::Sender<Answer>>) {
        let call = Call {
            request,
            caller,
            sent_in: None,
        };
        let session = self.session.load();
        let index = session.primary_of(key_of(&call));
        if session.primaries[index].is_down.load(Relaxed) {
            return self.fail([call]);
        }
        let mut queue = lock(&session.primaries[index].queue);
        queue.push(call);
        let id = queue.start_lane();
        drop(queue);
        self.spawn_lane(&session, index, id);
    }

    fn spawn_lane(self: &Arc<Self>, session: &Arc<Session>, index: usize, id: Option<BatchId>) {
        if let Some(id) = id {
            let (link, session) = (self.clone(), session.clone());
            let lane = Lane {
                link,
                session,
                index,
                id,
                is_loading: true,
                has_finished: false,
            };
            // Without a runtime the lane is dropped, which fails its calls.
            if let Ok(runtime) = Handle::try_current() {
                runtime.spawn(lane.run());
            }
        }
    }

    /// Tells each caller that there is no answer, and keeps the settlements for later.
    ///
    /// A settlement that the server may have run is sent again under its batch's receipt, but that
    /// may have expired by then. So it is kept only if it charges more: a charge that counts twice
    /// admits too little, but a refund that counts twice would admit too much.
    fn fail(self: &Arc<Self>, calls: impl IntoIterator<Item = Call>) {
        let mut kept = Vec::new();
        for call in calls {
            let operation = &call.request.operations[0];
            let is_safe_to_send = call.sent_in.is_none() || operation.argument > operation.cost;
            if operation.code == Code::Settle && is_safe_to_send {
                kept.push(Call {
                    caller: None,
                    ..call
                });
            } else {
                let failure = call.sent_in.map_or(Failure::NotSent, |_| Failure::NoReply);
                call.answer(Err(failure));
            }
        }
        if !kept.is_empty() {
            let mut deferred = lock(&self.deferred);
            kept.truncate(MAX_DEFERRED - deferred.len());
            deferred.append(&mut kept);
        }
        self.recover();
    }

    /// Sends the settlements that were kept. Those whose primary is still down are kept again.
    fn send_deferred(self: &Arc<Self>) {
        let (session, deferred) = (
            self.session.load_full(),
            std::mem::take(&mut *lock(&self.deferred)),
        );
        let mut batches = HashMap::<_, (_, Vec<_>)>::new();
        for call in deferred {
            let index = session.primary_of(key_of(&call));
            match call.sent_in {
                // A receipt is for a whole batch, so what was sent together must be so again.
                Some(id) => batches
                    .entry((index, id.number))
                    .or_insert((id, Vec::new()))
                    .1
                    .push(call),
                None => self.submit(call.request, None),
            }
        }
        for ((index, _), (id, calls)) in batches {
            let (link, session) = (self.clone(), session.clone());
            tokio::spawn(async move { send(&link, &session, index, calls, id).await });
        }
    }

    /// The future does not hold the link, so dials that hang do not keep a dropped one alive.
    fn dial(&self) -> impl Future<Output = RedisResult<(Session, Option<RedisError>)>> + use<> {
        let dialling = (self.dial)();
        within(DIAL_DEADLINE, async {
            Session::open(dialling.await?).await
        })
    }

    fn install(self: &Arc<Self>, (session, error): (Session, Option<RedisError>)) -> Arc<Session> {
        let (session, mut health) = (Arc::new(session), lock(&self.health));
        let is_all_up = error.map(|error| health.record(error)).is_none();
        self.session.store(session.clone());
        health.set_connected(is_all_up);
        drop(health);
        self.send_deferred();
        if !is_all_up {
            self.recover();
        }
        session
    }

    /// Dials a session to follow `broken`, unless there is one already.
    async fn replace(self: &Arc<Self>, broken: &Arc<Session>) -> RedisResult<Arc<Session>> {
        let _turn = self.redialling.lock().await;
        let current = self.session.load_full();
        if !Arc::ptr_eq(&current, broken) {
            return Ok(current);
        }
        Ok(self.install(self.dial().await?))
    }

    fn mark_down(self: &Arc<Self>, session: &Session, index: usize, error: RedisError) {
        let mut health = lock(&self.health);
        session.primaries[index].is_down.store(true, SeqCst);
        health.record(error);
        health.set_connected(self.session.load().is_all_up());
        drop(health);
        self.recover();
    }

    fn needs_recovery(&self) -> bool {
        !self.session.load().is_all_up() || !lock(&self.deferred).is_empty()
    }

    /// Makes sure that a task is dialling until every primary is up and every settlement is sent.
    /// Each call that fails comes here, so a task that has ended with its runtime is replaced.
    fn recover(self: &Arc<Self>) {
        if !self.is_recovering.load(SeqCst)
            && self.needs_recovery()
            && let Ok(runtime) = Handle::try_current()
            && !self.is_recovering.swap(true, SeqCst)
        {
            runtime.spawn(Recovery(Arc::downgrade(self)).run());
        }
    }
}

/// The task that ends an outage.
struct Recovery(Weak<Link>);

impl Recovery {
    /// Dials overlap, because one that began while the network was silent may never end.
    async fn run(self) {
        let mut dials = JoinSet::new();
        while let Some(link) = self.0.upgrade().filter(|link| link.needs_recovery()) {
            if link.session.load().is_all_up() {
                // These were kept after the new session had been installed.
                link.send_deferred();
            } else {
                dials.spawn(link.dial());
            }
            let next = tokio::time::Instant::now() + DIAL_EVERY;
            while let Ok(Some(Ok(outcome))) = tokio::time::timeout_at(next, dials.join_next()).await
            {
                match outcome {
                    _ if link.session.load().is_all_up() => dials.abort_all(),
                    Ok(opened) => _ = link.install(opened),
                    Err(error) => _ = lock(&link.health).record(error),
                }
            }
            drop(link);
            tokio::time::sleep_until(next).await;
        }
        // A failure since the last check has found this task running, and has started no other.
        let link = self.0.upgrade();
        drop(self);
        link.inspect(Link::recover);
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        if let Some(link) = self.0.upgrade() {
            link.is_recovering.store(false, SeqCst);
        }
    }
}

/// The task that sends one batch.
struct Lane {
    link: Arc<Link>,
    session: Arc<Session>,
    /// Of the primary.
    index: usize,
    id: BatchId,
    is_loading: bool,
    has_finished: bool,
}

impl Lane {
    async fn run(mut self) {
        let (link, session) = (self.link.clone(), self.session.clone());
        let queue = &session.primaries[self.index].queue;
        let calls = lock(queue).take_batch();
        let mut sending = pin!(send(&link, &session, self.index, calls, self.id));
        let is_sent = poll_immediate(&mut sending).await.is_none();
        let next = {
            let mut queue = lock(queue);
            queue.end_loading();
            self.is_loading = false;
            queue.start_lane()
        };
        link.spawn_lane(&session, self.index, next);
        if is_sent {
            sending.await;
        }
        self.has_finished = true;
        // A settlement that was made outside any runtime has had no task to send it.
        link.recover();
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut queue = lock(&self.session.primaries[self.index].queue);
        queue.free_lane(self.id);
        if self.is_loading {
            queue.end_loading();
        }
        if self.has_finished {
            let next = queue.start_lane();
            drop(queue);
            self.link.spawn_lane(&self.session, self.index, next);
        } else {
            // Its runtime is gone, and no other lane may come for these.
            let calls = queue.take_all();
            drop(queue);
            self.link.fail(calls);
        }
    }
}

/// A server that has closed an idle connection, or has become a replica, gets one more try on a
/// new connection before that counts as an outage. The receipt makes it safe to send twice.
async fn send(
    link: &Arc<Link>,
    session: &Arc<Session>,
    index: usize,
    calls: Vec<Call>,
    id: BatchId,
) {
    if session.primaries[index].is_down.load(Relaxed) {
        return link.fail(calls);
    }
    let Err(Unanswered(calls, error)) = session.run(calls, id).await else {
        return;
    };
    let redialled = if error.is_timeout() {
        Err(error)
    } else {
        within(longest_deadline(&calls), link.replace(session)).await
    };
    match redialled {
        Ok(next) => {
            if let Err(Unanswered(calls, error)) = next.run(calls, id).await {
                link.mark_down(&next, next.primary_of(key_of(&calls[0])), error);
                link.fail(calls);
            }
        }
        Err(error) => {
            link.mark_down(session, index, error);
            link.fail(calls);
        }
    }
}

impl fmt::Debug for RedisConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConnection")
            .field("is_connected", &self.is_connected())
            .finish_non_exhaustive()
    }
}
