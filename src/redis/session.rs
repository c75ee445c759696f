//! One dialled connection: which primaries are behind it, and running batches on them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{join_all, poll_immediate};
use redis::aio::ConnectionLike;
use redis::{Cmd, ErrorKind, RedisError, RedisFuture, RedisResult, ServerErrorKind, Value};

use super::batch::{Batch, BatchId, PREFIX, read_replies};
use super::deadline::within;
use super::operation::Status;
use super::queue::{Call, Failure, Queue};
use crate::sync::Mutex;

const SLOTS: u16 = 16_384;
/// How long one primary of a cluster may hold up the use of the others.
const PROBE_DEADLINE: Duration = Duration::from_secs(1);
/// The errors that a server gives before a script has written anything.
const TURNED_AWAY: &[&str] = &[
    "BUSY",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "NOREPLICAS",
    "OOM",
    "READONLY",
];

/// Any connection of the `redis` crate.
pub(super) trait Transport: Send + Sync {
    fn query<'a>(&self, command: &'a Cmd) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Transport for C {
    fn query<'a>(&self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let mut connection = self.clone();
        Box::pin(async move { command.query_async(&mut connection).await })
    }
}

/// A single server, or one primary of a cluster.
pub(super) struct Primary {
    /// Any key that is on it.
    pub sample_key: String,
    pub queue: Mutex<Queue>,
    /// Once set, it stays set: recovery makes a new session. It orders nothing.
    pub is_down: AtomicBool,
}

impl Primary {
    fn new(sample_key: String) -> Self {
        Self {
            sample_key,
            queue: Mutex::new(Queue::new()),
            is_down: false.into(),
        }
    }
}

/// The calls of a batch that got no reply, and the first reason.
pub(super) struct Unanswered(pub Vec<Call>, pub RedisError);

pub(super) struct Session {
    /// `None` before the first dial.
    transport: Option<Box<dyn Transport>>,
    pub is_cluster: bool,
    pub primaries: Vec<Primary>,
    /// Runs of a cluster's slots in order, each as its last slot and its primary.
    slots: Vec<(u16, usize)>,
}

impl Session {
    pub fn not_dialled() -> Self {
        Self {
            transport: None,
            is_cluster: false,
            primaries: vec![Primary::new(key_in(0..=SLOTS))],
            slots: Vec::new(),
        }
    }

    pub fn is_dialled(&self) -> bool {
        self.transport.is_some()
    }

    /// Finds the primaries and checks that each takes writes. It is an error if none does, and
    /// otherwise the second value tells why any does not.
    pub async fn open(transport: Box<dyn Transport>) -> RedisResult<(Self, Option<RedisError>)> {
        let mut session = Self::not_dialled();
        match transport.query(redis::cmd("CLUSTER").arg("SLOTS")).await {
            Ok(slots) => session.map_slots(redis::from_redis_value(slots)?),
            // The server has no cluster support, or hides it.
            Err(error) if error.code().is_some() => {
                let keys = [&*session.primaries[0].sample_key, PREFIX];
                match transport.query(&probe(&keys)).await {
                    Err(error) if is(&error, ServerErrorKind::CrossSlot) => {}
                    outcome => {
                        session.transport = Some(transport);
                        return outcome.map(|_| (session, None));
                    }
                }
            }
            Err(error) => return Err(error),
        }
        let check = async |primary: &Primary| {
            let command = probe(&[&primary.sample_key]);
            let outcome = within(PROBE_DEADLINE, transport.query(&command)).await;
            primary.is_down.store(outcome.is_err(), Relaxed);
            outcome.err()
        };
        let checks = session.primaries.iter().map(check).collect::<Vec<_>>();
        let mut errors: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
        if errors.iter().any(|error| is(error, ServerErrorKind::Moved)) {
            let advice = "it is part of a cluster; give `RedisConnection::dial` a cluster client";
            return Err((ErrorKind::InvalidClientConfig, advice).into());
        } else if errors.len() == session.primaries.len() {
            return Err(errors.swap_remove(0));
        }
        (session.transport, session.is_cluster) = (Some(transport), true);
        Ok((session, errors.pop()))
    }

    /// Each run in the reply to `CLUSTER SLOTS` is its first slot, its last, and then its nodes,
    /// the primary first.
    fn map_slots(&mut self, runs: Vec<Vec<Value>>) {
        let (mut nodes, mut primaries) = (Vec::new(), Vec::new());
        for run in &runs {
            let [Value::Int(first), Value::Int(last), node, ..] = &run[..] else {
                continue;
            };
            let known = nodes.iter().position(|known| *known == node);
            let primary = known.unwrap_or_else(|| {
                nodes.push(node);
                primaries.push(Primary::new(key_in(*first as u16..=*last as u16)));
                nodes.len() - 1
            });
            self.slots.push((*last as u16, primary));
        }
        self.slots.sort_unstable();
        if !primaries.is_empty() {
            self.primaries = primaries;
        }
    }

    /// The index of the primary that had `key` when this was dialled.
    pub fn primary_of(&self, key: &str) -> usize {
        if self.slots.is_empty() {
            return 0;
        }
        let slot = slot_of(key);
        let run = self.slots.partition_point(|&(last, _)| last < slot);
        self.slots.get(run).map_or(0, |&(_, primary)| primary)
    }

    pub fn is_all_up(&self) -> bool {
        let is_up = |primary: &Primary| !primary.is_down.load(Relaxed);
        self.is_dialled() && self.primaries.iter().all(is_up)
    }

    /// Answers each call that the server answers.
    pub async fn run(&self, mut calls: Vec<Call>, id: BatchId) -> Result<(), Unanswered> {
        // The script reads and writes a key once for all the calls on it that come in a row.
        calls.sort_by(|one, other| key_of(one).cmp(key_of(other)));
        if !self.is_cluster {
            return self.run_script(calls, id).await;
        }
        let mut by_key = Vec::<Vec<Call>>::new();
        for mut call in calls {
            match (&mut call.request.operations[..], by_key.last_mut()) {
                ([_, _, ..], _) => call.answer(Err(Failure::Scattered)),
                ([only], _) if !only.format_1_keys.is_empty() => {
                    only.reply.status = Status::HasFormat1;
                    call.answer(Ok(()));
                }
                ([only], Some(same)) if key_of(&same[0]) == only.key => same.push(call),
                _ => by_key.push(vec![call]),
            }
        }
        let runs = by_key.into_iter().map(|calls| self.run_script(calls, id));
        let outcomes = join_all(runs.collect::<Vec<_>>()).await;
        let unanswered = outcomes.into_iter().filter_map(Result::err);
        let all = unanswered.reduce(|mut all, more| {
            all.0.extend(more.0);
            all
        });
        all.map_or(Ok(()), Err)
    }

    async fn run_script(&self, mut calls: Vec<Call>, id: BatchId) -> Result<(), Unanswered> {
        let Some(transport) = &self.transport else {
            let error = io::Error::from(io::ErrorKind::NotConnected);
            return Err(Unanswered(calls, error.into()));
        };
        let requests: Vec<_> = calls.iter().map(|call| &call.request).collect();
        let batch = Batch::new(requests.iter().copied(), id, self.is_cluster);
        let mut is_sent = false;
        let invoke = async {
            let command = batch.command(false);
            let mut query = transport.query(&command);
            // A connection that is known to be closed fails at once.
            let at_once = poll_immediate(&mut query).await;
            is_sent = at_once.is_none();
            match if let Some(outcome) = at_once {
                outcome
            } else {
                query.await
            } {
                Err(error) if is(&error, ServerErrorKind::NoScript) => {
                    transport.query(&batch.command(true)).await
                }
                outcome => outcome,
            }
        };
        let outcome = within(longest_deadline(&calls), invoke).await;
        let repeats = batch.repeats;
        let outcome = outcome.and_then(|reply| {
            let bytes: Vec<u8> = redis::from_redis_value(reply)?;
            read_replies(
                calls.iter_mut().map(|call| &mut call.request),
                &repeats,
                &bytes,
            )
            .ok_or_else(|| io::Error::from(io::ErrorKind::InvalidData).into())
        });
        match outcome {
            Ok(()) => calls.into_iter().for_each(|call| call.answer(Ok(()))),
            Err(error) => {
                let is_turned_away = error.code().is_some_and(|code| TURNED_AWAY.contains(&code));
                if is_sent && !is_turned_away {
                    calls.iter_mut().for_each(|call| call.sent_in = Some(id));
                }
                return Err(Unanswered(calls, error));
            }
        }
        Ok(())
    }
}

pub(super) fn key_of(call: &Call) -> &str {
    &call.request.operations[0].key
}

pub(super) fn longest_deadline(calls: &[Call]) -> Duration {
    let deadlines = calls.iter().map(|call| call.request.deadline);
    deadlines.max().unwrap_or_default()
}

fn is(error: &RedisError, kind: ServerErrorKind) -> bool {
    error.kind() == ErrorKind::Server(kind)
}

fn probe(keys: &[&str]) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("script/probe.lua"));
    command.arg(keys.len()).arg(keys);
    command
}

/// Every key here has its hash tag in the first braces.
fn slot_of(key: &str) -> u16 {
    let tag = key.split(['{', '}']).nth(1).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS
}

/// A key in one of these slots. No limiter has it, since their tags have a colon.
fn key_in(slots: std::ops::RangeInclusive<u16>) -> String {
    let mut keys = (0..1_000_000).map(|tag| format!("{PREFIX}{{{tag}}}"));
    keys.find(|key| slots.contains(&slot_of(key)))
        .unwrap_or_default()
}
