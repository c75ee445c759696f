//! Sends a connection's calls in batches, and dials again after a failure.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::poll_immediate;
use redis::{RedisError, RedisFuture, RedisResult};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::batch::BatchId;
use super::deadline::within;
use super::health::Health;
use super::operation::{Code, Request};
use super::queue::{Answer, Call, Failure};
use super::session::{Session, Transport, Unanswered, key_of, longest_deadline};
use crate::sync::{Mutex, lock};

/// In an outage, a new dial starts this often, whether or not the last has ended.
pub(super) const DIAL_EVERY: Duration = Duration::from_millis(250);
pub(super) const DIAL_DEADLINE: Duration = Duration::from_secs(5);
/// The most refunds and settlements that are kept through an outage.
const MAX_DEFERRED: usize = 100_000;

type Dial = dyn Fn() -> RedisFuture<'static, Box<dyn Transport>> + Send + Sync;

pub(super) struct Link {
    dial: Box<Dial>,
    pub url: Option<String>,
    pub session: ArcSwap<Session>,
    /// Held by the batch that is replacing a broken connection, so that the others use its new one.
    redialling: tokio::sync::Mutex<()>,
    is_recovering: AtomicBool,
    pub health: Mutex<Health>,
    /// Refunds and settlements that could not be sent, for when the server is back.
    deferred: Mutex<Vec<Call>>,
}

impl Link {
    pub fn new<F, C>(dial: impl Fn() -> F + Send + Sync + 'static, url: Option<String>) -> Self
    where
        F: Future<Output = RedisResult<C>> + Send + 'static,
        C: Transport + 'static,
    {
        let dial = move || -> RedisFuture<'static, Box<dyn Transport>> {
            let dialling = dial();
            Box::pin(async { Ok(Box::new(dialling.await?) as _) })
        };
        Self {
            dial: Box::new(dial),
            url,
            session: ArcSwap::from_pointee(Session::not_dialled()),
            redialling: tokio::sync::Mutex::default(),
            is_recovering: false.into(),
            health: Mutex::default(),
            deferred: Mutex::default(),
        }
    }

    pub fn submit(self: &Arc<Self>, request: Request, caller: Option<oneshot::Sender<Answer>>) {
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
    pub async fn replace(self: &Arc<Self>, broken: &Arc<Session>) -> RedisResult<Arc<Session>> {
        let _turn = self.redialling.lock().await;
        let current = self.session.load_full();
        if !Arc::ptr_eq(&current, broken) {
            return Ok(current);
        }
        Ok(self.install(self.dial().await?))
    }

    pub fn mark_down(self: &Arc<Self>, session: &Session, index: usize, error: RedisError) {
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
    pub fn recover(self: &Arc<Self>) {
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
