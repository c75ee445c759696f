//! One policy's script and keys, and a call of it.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use redis::aio::ConnectionLike;
use redis::{RedisFuture, RedisResult, Script, ScriptInvocation};

use crate::algorithm::{Remaining, Request};
use crate::clock::Clock;
use crate::decision::{Decision, Denied, Grant, Reason};
use crate::error::{Error, bail};
use crate::policy::{Kind, Policy, default_capacity};
use crate::time::Nanos;

/// Part of every key. It changes whenever a stored value would be read differently.
const FORMAT: u32 = 1;
/// A double holds twice this, which leaves room for reservations.
const MAX_PRODUCT: u128 = 1 << 52;
/// With these escaped, a name and a key are one hash tag, and no two pairs give the same text.
const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b':').add(b'{').add(b'}');

/// As the script describes it.
type Reply = Vec<u8>;

pub(super) trait Connection: Send + Sync {
    fn invoke<'a>(&self, call: &'a ScriptInvocation<'a>) -> RedisFuture<'a, Reply>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {
    fn invoke<'a>(&self, call: &'a ScriptInvocation<'a>) -> RedisFuture<'a, Reply> {
        let mut connection = self.clone();
        Box::pin(async move { call.invoke_async(&mut connection).await })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Ask {
    Exactly(Request),
    /// For a token bucket.
    UpTo(u64),
}

/// A policy in the script's terms.
pub(super) struct Program {
    script: Script,
    /// Stands in for the server's clock.
    clock: Option<Clock>,
    max_wait: Nanos,
    /// What a key of the user's goes between.
    around: (String, String),
}

impl Program {
    /// `blocked` and `unlimited` need none.
    pub fn new(name: &str, policy: Policy, clock: Option<Clock>) -> Result<Option<Self>, Error> {
        let Some(rate) = policy.rate() else {
            return Ok(None);
        };
        if !rate.nanos().0.is_multiple_of(1000) {
            bail!(
                IncompatiblePolicy,
                "Redis keeps time in microseconds, and the period of {policy} is not whole ones; round it"
            );
        }
        let (mut amount, mut period) = (rate.amount(), rate.nanos().0 / 1000);
        let (size, factor) = match policy.0 {
            Kind::TokenBucket { .. } | Kind::LeakyBucket { .. } => {
                let common = num_integer::gcd(amount, period);
                (amount, period) = (amount / common, period / common);
                (policy.max_cost(), policy.max_cost())
            }
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { .. } => bail!(
                IncompatiblePolicy,
                "Redis has no time zones or months, so it cannot keep {policy}; use aligned_window, as in `aligned_window {rate}`"
            ),
            Kind::SlidingWindow(_) => (0, amount),
            Kind::SlicedWindow { slices, .. } => (slices, slices),
            Kind::SlidingLog(_) if amount > crate::algorithm::EXACT_AMOUNT => (1000, 1000),
            _ => (0, 0),
        };
        if u128::from(factor) * u128::from(period) > MAX_PRODUCT || u128::from(amount) > MAX_PRODUCT
        {
            bail!(
                IncompatiblePolicy,
                "{policy} needs more digits than Redis's Lua numbers have; use a shorter period, a smaller burst, fewer slices or fixed_window"
            );
        }
        let time = match clock {
            // Expiry still goes by the server's clock, and must not come before the given one's.
            Some(_) => "local now, linger = ARGV[4] + 0, 3600000",
            None => {
                "local time = redis.call('TIME') local now, linger = time[1] * 1000000 + time[2], 1"
            }
        };
        // Format 1 names a leaky bucket of the default capacity by its amount. The stored level
        // does not depend on the capacity.
        let stored_as = match policy.0 {
            Kind::LeakyBucket { rate, capacity } if capacity == default_capacity(rate) => {
                Policy::leaky_bucket(rate, rate.amount())?
            }
            _ => policy,
        };
        let algorithm = policy.algorithm();
        let rules = include_str!("decide.lua");
        let max_wait = match policy.0 {
            Kind::TokenBucket { .. } => Nanos(MAX_PRODUCT as u64 / amount)
                .times(1000)
                .min(Nanos::YEAR),
            Kind::LeakyBucket { .. } => Nanos::YEAR.times(10),
            _ => Nanos::YEAR,
        };
        Ok(Some(Self {
            script: Script::new(&format!(
                "local algorithm, amount, period, size = '{algorithm}', {amount}, {period}, {size} {time}\n{rules}"
            )),
            clock,
            max_wait,
            around: (
                format!(
                    "tickgate:{FORMAT}:{{{}:",
                    percent_encode(name.as_bytes(), RESERVED)
                ),
                format!("}}:{}", stored_as.to_string().replace(' ', "_")),
            ),
        }))
    }
}

pub(super) struct Server {
    connection: Box<dyn Connection>,
    /// Numbers the calls, if the connection may send one twice.
    receipts: Option<AtomicU64>,
}

impl Server {
    pub fn new(connection: impl Connection + 'static, may_resend: bool) -> Self {
        let receipts =
            may_resend.then(|| AtomicU64::new(RandomState::new().hash_one(std::process::id())));
        Self {
            connection: Box::new(connection),
            receipts,
        }
    }

    /// The cost is at most the policy's largest.
    pub async fn decide(
        &self,
        program: &Program,
        key: &[u8],
        ask: Ask,
        deadline: Duration,
    ) -> RedisResult<Decision> {
        let mut stored =
            String::with_capacity(program.around.0.len() + key.len() + program.around.1.len());
        stored.extend(
            [&*program.around.0]
                .into_iter()
                .chain(percent_encode(key, RESERVED))
                .chain([&*program.around.1]),
        );
        let mut call = program.script.key(&stored);
        if let Some(receipts) = &self.receipts {
            call.key(format!(
                "{stored}:{:x}",
                receipts.fetch_add(1, Ordering::Relaxed)
            ));
        }
        let (cost, max_wait) = match ask {
            Ask::Exactly(request) => (
                request.cost.cast_signed(),
                request.max_wait.min(program.max_wait).0 / 1000,
            ),
            Ask::UpTo(most) => (-most.cast_signed(), 0),
        };
        call.arg(cost);
        if max_wait > 0 || self.receipts.is_some() || program.clock.is_some() {
            // A call is not sent again once its caller has given up.
            call.arg(max_wait)
                .arg(Nanos::from(deadline).0 / 500_000 + 1000);
        }
        if let Some(clock) = &program.clock {
            call.arg(clock.read().0 / 1000);
        }
        let reply = tokio::time::timeout(deadline, self.connection.invoke(&call)).await;
        let reply = reply.map_err(std::io::Error::from)??;
        let (&[taken, time, remaining, reset], []) = reply.as_chunks() else {
            return Err(std::io::Error::from(std::io::ErrorKind::InvalidData).into());
        };
        let [time, remaining, reset] =
            [time, remaining, reset].map(|bytes| f64::from_le_bytes(bytes) as u64);
        let (time, reset) = (Nanos(time).times(1000), Nanos(reset).times(1000));
        Ok(match u64::try_from(f64::from_le_bytes(taken) as i64) {
            Ok(taken) => Ok(Grant {
                delay: time,
                ..Grant::unbooked(taken, Remaining::new(remaining, reset))
            }),
            Err(_) => Err(Denied::new(
                Reason::Spent,
                time,
                Remaining::new(remaining, reset),
            )),
        })
    }
}
