//! Several limits on Redis, all or nothing.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::handle::{Plan, RedisHandle, Unclaimed};
use super::operation::{Code, Status};
use super::waiting::ASK_EVERY;
use crate::algorithm::Request;
use crate::decision::{Denied, Grant, Reason};
use crate::operations::Refused;

/// Up to this many limits go in one script call.
const MAX_GROUP: usize = 16;

/// A cost on one key, from [`RedisLimiter::charge`](super::RedisLimiter::charge) or
/// [`RedisHandle::charge`]. Nothing is taken until it is given to [`all`].
#[derive(Clone, Debug)]
#[must_use = "nothing is taken until it is given to `all`"]
pub struct RedisCharge<'a> {
    handle: RedisHandle<'a>,
    cost: u64,
}

impl<'a> RedisHandle<'a> {
    /// A cost on this key, to take together with others through [`all`].
    pub fn charge(&self, cost: u64) -> RedisCharge<'a> {
        RedisCharge {
            handle: self.clone(),
            cost,
        }
    }
}

/// Joins charges, to be taken all or not at all. Charges on the same key add up.
///
/// Limiters that share a [`RedisConnection`](super::RedisConnection) or a URL are charged in one
/// atomic round trip. Across servers and on a cluster, they are looked at and then charged, and
/// are refunded if another caller empties one in between.
///
/// ```no_run
/// # use tickgate::redis::RedisLimiter;
/// # async fn example(requests: RedisLimiter, tokens: RedisLimiter) -> Result<(), tickgate::Refused> {
/// let charges = [requests.charge("acme", 1), tokens.charge("acme", 800)];
/// let grants = tickgate::redis::all(charges).try_acquire().await?;
/// # Ok(())
/// # }
/// ```
pub fn all<'a>(charges: impl IntoIterator<Item = RedisCharge<'a>>) -> RedisAll<'a> {
    let (mut totals, mut parts) = (Vec::<RedisCharge<'a>>::new(), Vec::new());
    for charge in charges {
        let same = totals
            .iter()
            .position(|total| total.handle.hash == charge.handle.hash);
        parts.push((same.unwrap_or(totals.len()), charge.cost));
        match same {
            Some(total) => totals[total].cost = totals[total].cost.saturating_add(charge.cost),
            None => totals.push(charge),
        }
    }
    RedisAll { totals, parts }
}

/// Charges joined by [`all`].
#[derive(Clone, Debug)]
#[must_use = "nothing is taken until it is acquired"]
pub struct RedisAll<'a> {
    /// One for each key.
    totals: Vec<RedisCharge<'a>>,
    /// For each charge, which total it is part of, and its cost.
    parts: Vec<(usize, u64)>,
}

impl RedisAll<'_> {
    /// Takes every charge, and returns the grants in the same order.
    ///
    /// # Errors
    ///
    /// If any limit refuses. None is charged then.
    pub async fn try_acquire(self) -> Result<Vec<Grant>, Refused> {
        self.split(self.take().await)
    }

    /// Waits until every charge passes at once. Waiters for several limits are in no order.
    ///
    /// # Errors
    ///
    /// If any cost can never pass. None is charged then.
    pub async fn acquire(self) -> Result<Vec<Grant>, Refused> {
        self.acquire_within(Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// If a cost can never pass, and as soon as the wait is known to be longer than `max_wait`.
    pub async fn acquire_within(self, max_wait: Duration) -> Result<Vec<Grant>, Refused> {
        if let ([only], false) = (&self.totals[..], max_wait.is_zero()) {
            let decision = only.handle.acquire_within(only.cost, max_wait).await;
            return self.split(all_or_longest([decision]));
        }
        let start = Instant::now();
        loop {
            match self.take().await {
                Err(refused)
                    if refused
                        .denied
                        .clears_within(max_wait.saturating_sub(start.elapsed())) =>
                {
                    sleep(ASK_EVERY.min(refused.denied.wait.into())).await;
                }
                outcome => return self.split(outcome),
            }
        }
    }

    /// Gives each charge its part of its total's grant.
    fn split(&self, totals: Result<Vec<Grant>, Refused>) -> Result<Vec<Grant>, Refused> {
        let totals = totals.map_err(|refused| {
            let index = self
                .parts
                .iter()
                .position(|&(total, _)| total == refused.index);
            Refused {
                index: index.expect("each total has a part"),
                ..refused
            }
        })?;
        let part = |&(total, cost): &(usize, u64)| Grant {
            cost,
            ..totals[total]
        };
        Ok(self.parts.iter().map(part).collect())
    }

    async fn take(&self) -> Result<Vec<Grant>, Refused> {
        match &self.totals[..] {
            [] => Ok(Vec::new()),
            [only] => all_or_longest([only.handle.try_acquire(only.cost).await]),
            _ => match self.take_at_once().await {
                Some(outcome) => outcome,
                None => Box::pin(self.take_each()).await,
            },
        }
    }

    /// `None` if they cannot be decided in one script call.
    async fn take_at_once(&self) -> Option<Result<Vec<Grant>, Refused>> {
        let mut asks = Vec::with_capacity(self.totals.len());
        let at_once = all_or_longest(self.totals.iter().map(|charge| {
            match charge.handle.plan(Code::Take, Request::now(charge.cost)) {
                Plan::Ask(operation, is_known) => asks.push((operation, is_known)),
                Plan::Answer(decision) => _ = decision?,
            }
            Ok(())
        }));
        if let Err(refused) = at_once {
            tokio::task::coop::consume_budget().await;
            return Some(Err(refused));
        }
        let handles = || self.totals.iter().map(|charge| &charge.handle);
        let client = &self.totals[0].handle.limit.client;
        let is_near = |handle: &RedisHandle<'_>| {
            handle
                .limit
                .client
                .connection
                .is_same_server(&client.connection)
        };
        // Two limiters of one name share a record, which the script would check for each cost alone.
        let is_repeated = |index: usize| {
            let key = &asks[index].0.key;
            asks[..index].iter().any(|(earlier, _)| earlier.key == *key)
        };
        if asks.len() < self.totals.len()
            || asks.len() > MAX_GROUP
            || (0..asks.len()).any(is_repeated)
            || !self.totals.iter().all(|charge| is_near(&charge.handle))
        {
            return None;
        }
        let mut operations = Vec::with_capacity(asks.len());
        for (index, (mut operation, is_known)) in asks.into_iter().enumerate() {
            if !is_known {
                operation.format_1_keys = self.totals[index]
                    .handle
                    .old_key_names(&operation)
                    .await
                    .ok()?;
            }
            operations.push(operation);
        }
        let operations = client.run_all(operations).await.ok()?.operations;
        if operations
            .iter()
            .any(|operation| operation.reply.status == Status::HasFormat1)
        {
            return None;
        }
        let decisions = handles().zip(&operations).map(|(handle, operation)| {
            handle.remember(operation);
            handle.decision(operation)
        });
        Some(all_or_longest(decisions))
    }

    async fn take_each(&self) -> Result<Vec<Grant>, Refused> {
        let mut looks = Vec::new();
        let mut takes = Vec::new();
        for RedisCharge { handle, cost } in &self.totals {
            looks.push(handle.peek(*cost));
            takes.push(async move { Ok(Unclaimed::new(handle, handle.try_acquire(*cost).await?)) });
        }
        // A limit whose server is away is decided when it is charged.
        let looks = join_all(looks).await.into_iter().map(|look| match look {
            Err(denied) if denied.reason() == Reason::Unreachable => Ok(()),
            look => look.map(|_| ()),
        });
        all_or_longest(looks)?;
        let taken = all_or_longest(join_all(takes).await)?;
        Ok(taken.into_iter().map(Unclaimed::claim).collect())
    }
}

/// Every value, or the refusal with the longest wait.
fn all_or_longest<T>(
    answers: impl IntoIterator<Item = Result<T, Denied>>,
) -> Result<Vec<T>, Refused> {
    let (mut values, mut longest) = (Vec::new(), None::<Refused>);
    for (index, answer) in answers.into_iter().enumerate() {
        match answer.map_err(|denied| Refused { index, denied }) {
            Ok(value) => values.push(value),
            Err(refused) => longest = Some(longest.map_or(refused, |other| other.longer(refused))),
        }
    }
    longest.map_or(Ok(values), Err)
}
