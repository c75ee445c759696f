//! What every kind of limiter on Redis has: a name, a connection, and what to do without it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, PercentEncode, percent_encode};

use super::batch::PREFIX;
use super::connection::RedisConnection;
use super::health::unusable;
use super::link::DIAL_EVERY;
use super::operation::{Operation, Request, Status};
use super::queue::Failure;
use crate::algorithm::Remaining;
use crate::clock::Clock;
use crate::decision::{Denied, Reason};
use crate::error::{Error, bail};

const DEFAULT_DEADLINE: Duration = Duration::from_millis(100);
const MAX_DEADLINE: Duration = Duration::from_secs(3600);
/// With these escaped, a name and a key are one hash tag, and no two pairs give the same text.
const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b':').add(b'{').add(b'}');

/// How an instance answers while the server is down or slow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// It enforces its share of the limit by itself, starting from what the server last told it.
    #[default]
    Share,
    /// It admits everything.
    Open,
    /// It refuses everything, with [`Reason::Unreachable`].
    Closed,
}

#[derive(Clone)]
pub(super) struct Client {
    pub connection: RedisConnection,
    pub name: Arc<str>,
    /// The name as it stands in keys.
    pub escaped_name: String,
    pub instances: u32,
    pub deadline: Duration,
    pub outage: Outage,
    /// It orders nothing.
    outage_calls: Arc<AtomicU64>,
    pub clock: Clock,
    /// Whether `clock` stands in for the server's.
    is_test_clock: bool,
}

impl Client {
    pub fn new(connection: &RedisConnection, name: &str, instances: u32) -> Result<Self, Error> {
        if instances == 0 {
            bail!(
                InvalidSetting,
                "there cannot be zero instances; give the number of processes that share the limit"
            );
        }
        connection.add_limit(name);
        Ok(Self {
            connection: connection.clone(),
            name: name.into(),
            escaped_name: escape(name.as_bytes()).collect(),
            instances,
            deadline: DEFAULT_DEADLINE,
            outage: Outage::Share,
            outage_calls: Arc::default(),
            clock: Clock::wall(),
            is_test_clock: false,
        })
    }

    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline.min(MAX_DEADLINE);
    }

    pub fn set_test_clock(&mut self, clock: Clock) {
        (self.clock, self.is_test_clock) = (clock, true);
    }

    /// The server's name for a user's key.
    pub fn key(&self, key: &[u8], suffix: &str) -> String {
        let length = PREFIX.len() + self.escaped_name.len() + key.len() + suffix.len() + 3;
        let mut name = String::with_capacity(length);
        name.extend([PREFIX, "{", &self.escaped_name, ":"]);
        name.extend(escape(key).chain(["}", suffix]));
        name
    }

    pub fn request(&self, operations: Vec<Operation>) -> Request {
        Request {
            operations,
            deadline: self.deadline,
            now: self.is_test_clock.then(|| self.clock.read()),
        }
    }

    /// Returns the operations with their replies.
    pub async fn run_all(&self, operations: Vec<Operation>) -> Result<Request, Failure> {
        let request = self.connection.call(self.request(operations)).await?;
        let is_foreign = |one: &Operation| one.reply.status == Status::ForeignValue;
        if request.operations.iter().any(is_foreign) {
            let cause = format!(
                "a key of the limit {:?} holds a value of the wrong type",
                self.name
            );
            self.connection
                .record(io::Error::new(io::ErrorKind::InvalidData, cause).into());
            return Err(Failure::NotSent);
        }
        Ok(request)
    }

    pub async fn run(&self, operation: Operation) -> Result<Operation, Failure> {
        Ok(self
            .run_all(vec![operation])
            .await?
            .operations
            .swap_remove(0))
    }

    /// One instance's part of `number`. It is rounded down, but only none of it is none.
    pub fn share_of(&self, number: u64) -> u64 {
        (number / u64::from(self.instances)).max(number.min(1))
    }

    pub fn count_outage_call(&self) {
        self.outage_calls.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        metrics::counter!("tickgate_redis_outage_calls_total", "limit" => self.name.clone())
            .increment(1);
    }

    pub fn outage_calls(&self) -> u64 {
        self.outage_calls.load(Relaxed)
    }

    /// Why the server has not answered.
    pub fn unreached(&self) -> Error {
        let unknown = || unusable(io::Error::from(io::ErrorKind::NotConnected).into());
        self.connection.last_error().unwrap_or_else(unknown)
    }
}

pub(super) fn escape(text: &[u8]) -> PercentEncode<'_> {
    percent_encode(text, RESERVED)
}

/// The refusal of a call that only the server could answer.
pub(super) fn unreachable() -> Denied {
    Denied::new(Reason::Unreachable, DIAL_EVERY.into(), Remaining::NONE)
}
