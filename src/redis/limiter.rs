use std::fmt;
use std::sync::atomic::Ordering;
use std::time::Duration;

use redis::aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig};

use super::outage::{Fallback, Outage};
use super::server::{Ask, Program, Server};
use crate::algorithm::{Remaining, Request};
use crate::clock::Clock;
use crate::decision::{Decision, Denied, Grant, Reason};
use crate::error::{Error, ErrorKind, bail};
use crate::policy::Policy;
use crate::time::Nanos;

const DEFAULT_DEADLINE: Duration = Duration::from_millis(100);
const FIRST_DEADLINE: Duration = Duration::from_secs(5);

/// A limit for each key that all instances share. Each decision is one atomic script call, on the
/// server's clock.
///
/// While the server is down or slow, each instance enforces its share of the policy locally, and
/// it recovers by itself. Grants cannot be refunded.
pub struct RedisLimiter {
    server: Server,
    program: Option<Program>,
    name: String,
    pub(super) policy: Policy,
    pub(super) instances: u32,
    deadline: Duration,
    pub(super) fallback: Fallback,
}

impl RedisLimiter {
    /// Connects to one server. `name` tells this limit from others there, and `instances` is how
    /// many processes share it.
    ///
    /// # Errors
    ///
    /// If `instances` is zero, Lua's numbers cannot hold the policy, or the server does not run
    /// the script.
    pub async fn connect(
        url: &str,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        // The limiter has its own deadline, and its own pace of trying again.
        let config = ConnectionManagerConfig::new()
            .set_number_of_retries(0)
            .set_response_timeout(Some(FIRST_DEADLINE));
        let client = redis::Client::open(url).map_err(unusable)?;
        let connection = ConnectionManager::new_with_config(client, config)
            .await
            .map_err(unusable)?;
        Self::new(Server::new(connection, false), name, policy, instances).await
    }

    /// As [`connect`](Self::connect), on a connection that you have, such as one with TLS or to a
    /// cluster. It should reconnect by itself. Since it may send a call twice, each admitted call
    /// leaves a short-lived receipt on the server.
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
        Self::new(Server::new(connection, true), name, policy, instances).await
    }

    async fn new(
        server: Server,
        name: &str,
        policy: Policy,
        instances: u32,
    ) -> Result<Self, Error> {
        if instances == 0 {
            bail!(
                InvalidSetting,
                "there cannot be zero instances; give the number of processes that share the limit"
            );
        }
        let program = Program::new(name, policy, None)?;
        if let Some(program) = &program {
            _ = server
                .decide(program, b"", Ask::Exactly(Request::now(0)), FIRST_DEADLINE)
                .await
                .map_err(unusable)?;
        }
        let fallback = Fallback::new(Outage::Share, policy, instances)?;
        Ok(Self {
            server,
            program,
            name: name.to_owned(),
            policy,
            instances,
            deadline: DEFAULT_DEADLINE,
            fallback,
        })
    }

    pub(super) fn reprogram(mut self, clock: Option<Clock>) -> Result<Self, Error> {
        self.program = Program::new(&self.name, self.policy, clock)?;
        Ok(self)
    }

    /// Sets how long a call waits for the server before it is decided without, 100 ms by default.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Sets how calls are decided without the server.
    #[must_use]
    pub fn on_outage(self, outage: Outage) -> Self {
        let fallback = Fallback::new(outage, self.policy, self.instances)
            .expect("the share was made once before");
        Self { fallback, ..self }
    }

    /// For tests: decides by `clock` instead of the server's. Keys then outlive their use by an hour.
    #[must_use]
    pub fn with_clock(self, clock: Clock) -> Self {
        self.reprogram(Some(clock))
            .expect("the policy was accepted once before")
    }

    /// The policy in force.
    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// How many calls were decided without the server.
    pub fn outage_calls(&self) -> u64 {
        self.fallback.calls.load(Ordering::Relaxed)
    }

    /// Takes `cost` of the key's permits if they are there now. The key is any text or bytes.
    ///
    /// # Errors
    ///
    /// If the policy refuses.
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Grant, Denied> {
        self.reserve(key, cost, Duration::ZERO).await
    }

    /// As [`Limiter::reserve`](crate::Limiter::reserve), for the key.
    ///
    /// # Errors
    ///
    /// If the permits cannot be booked within `max_wait`.
    pub async fn reserve(
        &self,
        key: impl AsRef<[u8]>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        let most = self.policy.max_cost();
        if self.program.is_none() && cost <= most {
            return Ok(Grant::unbooked(cost, Remaining::new(most, Nanos::ZERO)));
        }
        // A cost that can never pass only asks how things stand.
        let request = Request {
            cost: if cost > most { 0 } else { cost },
            max_wait: max_wait.into(),
        };
        let decision = self.ask(key.as_ref(), Ask::Exactly(request)).await;
        let too_large = if most == 0 {
            Reason::Blocked
        } else {
            Reason::CostTooLarge
        };
        match decision {
            Some(Ok(grant)) if cost > most => Err(Denied::never(too_large, grant.remaining)),
            _ if cost > most => Err(Denied::never(too_large, Remaining::NONE)),
            _ => decision.unwrap_or_else(|| self.fallback.decide(key.as_ref(), request)),
        }
    }

    /// The largest cost that would pass now for the key.
    pub async fn available(&self, key: impl AsRef<[u8]>) -> u64 {
        self.try_acquire(key, 0)
            .await
            .map_or(0, |grant| grant.remaining())
    }

    /// `None` if the server cannot be had.
    pub(super) async fn ask(&self, key: &[u8], ask: Ask) -> Option<Decision> {
        let program = self
            .program
            .as_ref()
            .filter(|_| self.fallback.may_ask_server())?;
        let outcome = self.server.decide(program, key, ask, self.deadline).await;
        self.fallback.note(outcome.is_ok());
        #[cfg(feature = "tracing")]
        if let Err(error) = &outcome {
            tracing::warn!(limit = self.name, kind = ?error.kind(), code = error.code(), "deciding without Redis");
        }
        outcome.ok()
    }
}

fn unusable(error: redis::RedisError) -> Error {
    Error::new(
        ErrorKind::Redis,
        format!("cannot use the Redis server: {error}"),
    )
    .caused_by(error)
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("name", &self.name)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
