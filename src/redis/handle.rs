//! Every operation on one key of a limit on Redis, except waiting.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use smallvec::SmallVec;

use super::client::{Outage, unreachable};
use super::limit::Limit;
use super::memory::{self, Question};
use super::migration::{OldKey, import};
use super::operation::{Booking, Code, Operation, Reply, Status};
use super::outage;
use super::queue::Failure;
use super::terms::{MICROSECOND, Terms};
use crate::algorithm::{Remaining, Request, State};
use crate::decision::{Decision, Denied, Grant, Reason, Receipt};
use crate::error::Error;
use crate::operations::Handle;
use crate::policy::{Kind, Policy};
use crate::time::Nanos;

/// A longer pause would end at a time that Lua's numbers cannot hold.
const MAX_PAUSE: Nanos = Nanos::YEAR.times(50);

/// One key of a [`RedisLimiter`](super::RedisLimiter), from [`key`](super::RedisLimiter::key).
///
/// It has [`Handle`]'s operations, and its own policy works in the same way.
///
/// ```no_run
/// # async fn example(tokens: tickgate::redis::RedisLimiter) -> Result<(), Box<dyn std::error::Error>> {
/// let acme = tokens.key("acme").with_policy("50000/min".parse()?);
/// let estimate = acme.try_acquire(500).await?;
/// acme.settle(estimate, 120).await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct RedisHandle<'a> {
    pub(super) limit: &'a Limit,
    key: SmallVec<[u8; 32]>,
    /// Names the limiter and the key, as the owner of grants too.
    pub(super) hash: u64,
    own_policy: Option<Policy>,
    /// The address by which the HTTP layer knew this client in format 1.
    pub(crate) old_address: Option<IpAddr>,
    /// Whether its grants are to have [`Self::more_after`].
    pub(crate) tells_more: bool,
}

/// How to go about a decision.
pub(super) enum Plan {
    Answer(Decision),
    /// With whether the key is known to have nothing left in format 1.
    Ask(Operation, bool),
}

impl<'a> RedisHandle<'a> {
    pub(super) fn new(limit: &'a Limit, key: &[u8]) -> Self {
        Self {
            limit,
            key: SmallVec::from_slice(key),
            hash: limit.hash(key),
            own_policy: None,
            old_address: None,
            tells_more: false,
        }
    }

    /// The same key under its own policy, as [`Handle::with_policy`].
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self {
            own_policy: Some(policy),
            ..self
        }
    }

    /// The policy given to [`with_policy`](Self::with_policy), or else the limiter's.
    pub fn policy(&self) -> Policy {
        self.own_policy
            .unwrap_or_else(|| self.limit.default.load().policy)
    }

    /// Takes `cost` permits if they are there now.
    ///
    /// # Errors
    ///
    /// If the policy refuses.
    pub async fn try_acquire(&self, cost: u64) -> Result<Grant, Denied> {
        self.decide(Code::Take, Request::now(cost)).await
    }

    /// As [`Limiter::reserve`](crate::Limiter::reserve).
    ///
    /// # Errors
    ///
    /// If the permits cannot be booked within `max_wait`.
    pub async fn reserve(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        let max_wait = max_wait.into();
        self.decide(Code::Take, Request { cost, max_wait }).await
    }

    /// As [`Limiter::take_up_to`](crate::Limiter::take_up_to).
    ///
    /// # Errors
    ///
    /// If there is not even one permit.
    pub async fn take_up_to(&self, most: u64) -> Result<Grant, Denied> {
        self.decide(Code::TakeUpTo, Request::now(most)).await
    }

    /// What the server would answer to [`try_acquire`](Self::try_acquire), with nothing taken.
    ///
    /// # Errors
    ///
    /// If the policy would refuse, or with [`Reason::Unreachable`] if the server did not answer.
    pub async fn peek(&self, cost: u64) -> Result<Grant, Denied> {
        self.decide(Code::Peek, Request::now(cost)).await
    }

    /// The largest cost that would pass now.
    ///
    /// # Errors
    ///
    /// If the server did not answer.
    pub async fn available(&self) -> Result<u64, Error> {
        let grant = self
            .peek(0)
            .await
            .map_err(|_| self.limit.client.unreached())?;
        Ok(grant.remaining())
    }

    /// As [`Limiter::refund`](crate::Limiter::refund). In an outage it is kept until the server is
    /// back.
    pub async fn refund(&self, grant: Grant) {
        self.settle(grant, 0).await;
    }

    /// As [`Limiter::settle`](crate::Limiter::settle). In an outage it is kept until the server is
    /// back.
    pub async fn settle(&self, grant: Grant, true_cost: u64) {
        if let Some(settlement) = self.settlement(grant, true_cost) {
            _ = self.ask(settlement, true).await;
        }
    }

    /// As [`Self::settle`], for a caller that cannot wait. It goes ahead of any later call.
    pub(crate) fn settle_in_background(&self, grant: Grant, true_cost: u64) {
        if let Some(settlement) = self.settlement(grant, true_cost) {
            memory::distrust(self.hash);
            let client = &self.limit.client;
            client.connection.send(client.request(vec![settlement]));
        }
    }

    /// As [`Limiter::pause_for`](crate::Limiter::pause_for), on every instance.
    ///
    /// # Errors
    ///
    /// If the server did not answer. Only this instance is then paused, until the server is back.
    pub async fn pause_for(&self, duration: Duration) -> Result<(), Error> {
        let micros = Nanos::from(duration).min(MAX_PAUSE).0.div_ceil(MICROSECOND);
        if micros == 0 {
            return Ok(());
        }
        self.adjust(Code::Pause, micros, |share| share.pause_for(duration))
            .await
    }

    /// As [`Limiter::lower_to`](crate::Limiter::lower_to).
    ///
    /// # Errors
    ///
    /// If the server did not answer. Only this instance's share is then lowered.
    pub async fn lower_to(&self, remaining: u64) -> Result<(), Error> {
        let part = self.limit.client.share_of(remaining);
        self.adjust(Code::Lower, remaining, |share| share.lower_to(part))
            .await
    }

    /// Restores the key's whole allowance and ends its pause.
    ///
    /// # Errors
    ///
    /// If the server did not answer. Only this instance's share is then reset.
    pub async fn reset(&self) -> Result<(), Error> {
        self.limit.shares.existing(self.hash).inspect(Handle::reset);
        self.adjust(Code::Reset, 0, |share| share.reset()).await
    }

    async fn adjust(
        &self,
        code: Code,
        argument: u64,
        locally: impl FnOnce(Handle<'_>),
    ) -> Result<(), Error> {
        let outcome = self.ask(self.operation(code, 0, argument), false).await;
        outcome.map(|_| ()).map_err(|_| {
            if self.limit.client.outage == Outage::Share {
                locally(self.share());
            }
            self.limit.client.unreached()
        })
    }

    /// Settles a grant that was made in an outage, or returns what the server must do.
    fn settlement(&self, grant: Grant, true_cost: u64) -> Option<Operation> {
        if grant.receipt.owner != self.hash {
            self.limit
                .shares
                .existing(self.hash)?
                .settle(grant, true_cost);
            return None;
        }
        let mut settlement = self.operation(Code::Settle, grant.cost, true_cost);
        settlement.booking = booking_of(&grant);
        if true_cost > grant.cost {
            settlement.terms.reach = Nanos::YEAR;
        }
        (true_cost != grant.cost).then_some(settlement)
    }

    pub(super) fn operation(&self, code: Code, cost: u64, argument: u64) -> Operation {
        let default = self.limit.default.load();
        let is_decision = code <= Code::Peek;
        let (policy, since) = match self.own_policy {
            Some(own) if default.metered.may_change_to(own) => (own, None),
            None if is_decision => (default.policy, Some(default.since)),
            _ => (default.metered, Some(default.since)),
        };
        let terms = Terms {
            policy,
            since,
            reach: Nanos::ZERO,
        };
        Operation::new(
            code,
            self.limit.client.key(&self.key, ""),
            terms,
            cost,
            argument,
        )
    }

    fn question(&self, operation: &Operation) -> Question {
        let call = (operation.code as u64, operation.cost, operation.argument);
        Question {
            key: self.hash,
            policy: self.limit.hash(operation.terms.policy) as u32,
            call: self.limit.hash(call) as u32,
        }
    }

    pub(super) fn plan(&self, code: Code, Request { cost, max_wait }: Request) -> Plan {
        let policy = self.policy();
        let is_wrong = || !self.limit.default.load().metered.may_change_to(policy);
        let shut_by = match policy.0 {
            Kind::Blocked => Some(Reason::Blocked),
            _ => (self.own_policy.is_some() && is_wrong()).then_some(Reason::WrongAlgorithm),
        };
        match shut_by {
            Some(_) if cost == 0 => return Plan::Answer(Ok(Grant::unbooked(0, Remaining::NONE))),
            Some(reason) => return Plan::Answer(Err(Denied::never(reason, Remaining::NONE))),
            None => {}
        }
        // A leaky bucket's capacity bounds how far ahead it books.
        let is_leaky = matches!(policy.0, Kind::LeakyBucket { .. });
        let reach = max_wait.min(Nanos::YEAR.times(if is_leaky { 10 } else { 1 }));
        let mut operation = self.operation(code, cost, reach.0 / MICROSECOND);
        (operation.terms.reach, operation.tells_more) = (reach, self.tells_more);
        let Some(last) = memory::recall(self.hash) else {
            return Plan::Ask(operation, false);
        };
        let question = self.question(&operation);
        match last.refusal_for(question, self.limit.client.clock.read()) {
            Some((wait, remaining)) if code != Code::Peek => {
                Plan::Answer(Err(refusal(last.status, wait, remaining)))
            }
            _ => Plan::Ask(operation, last.question.policy == question.policy),
        }
    }

    async fn decide(&self, code: Code, request: Request) -> Decision {
        let decision = match self.plan(code, request) {
            Plan::Answer(decision) => decision,
            Plan::Ask(operation, is_known) => match self.ask(operation, is_known).await {
                Ok(operation) => return self.decision(&operation),
                Err(_) if code == Code::Peek => Err(unreachable()),
                Err(_) => self.decide_in_outage(code, request),
            },
        };
        // A loop of calls that never reach the server must still let other tasks run.
        tokio::task::coop::consume_budget().await;
        decision
    }

    /// Runs the operation on the server, after importing the key from format 1 if need be.
    pub(super) async fn ask(
        &self,
        mut operation: Operation,
        is_known: bool,
    ) -> Result<Operation, Failure> {
        if !is_known {
            operation.format_1_keys = self.old_key_names(&operation).await?;
        }
        let mut operation = self.limit.client.run(operation).await?;
        if operation.reply.status == Status::HasFormat1 {
            Box::pin(self.import(&mut operation)).await?;
            operation = self.limit.client.run(operation).await?;
        }
        self.remember(&operation);
        Ok(operation)
    }

    pub(super) async fn old_key_names(
        &self,
        operation: &Operation,
    ) -> Result<Vec<String>, Failure> {
        let keys = self.old_keys(operation).await?;
        Ok(keys.into_iter().map(|key| key.name).collect())
    }

    async fn old_keys(&self, operation: &Operation) -> Result<Vec<OldKey>, Failure> {
        let (limit, key) = (self.limit, (&*self.key, self.old_address));
        limit
            .migration
            .old_keys(&limit.client, key, operation.terms.policy)
            .await
    }

    pub(super) async fn import(&self, operation: &mut Operation) -> Result<(), Failure> {
        operation.format_1_keys.clear();
        import(
            &self.limit.client,
            &operation.key,
            &self.old_keys(operation).await?,
        )
        .await
    }

    pub(super) fn remember(&self, operation: &Operation) {
        memory::remember(
            self.question(operation),
            operation,
            self.limit.client.clock.read(),
        );
    }

    /// The server's reply to a decision, as its caller gets it.
    pub(super) fn decision(&self, operation: &Operation) -> Decision {
        let reply = &operation.reply;
        if reply.status != Status::Done {
            return Err(refusal(reply.status, reply.time(), reply.remaining));
        }
        let mut grant = grant(reply, self.hash);
        match operation.code {
            Code::Peek => return Ok(Grant::unbooked(0, reply.remaining)),
            // Calls under `unlimited` are not counted, so they have nothing to settle.
            _ if operation.terms.policy.rate().is_none() => {
                (grant.cost, grant.receipt) = (operation.cost, Receipt::NONE);
            }
            _ => {}
        }
        Ok(grant)
    }

    pub(super) fn decide_in_outage(&self, code: Code, request: Request) -> Decision {
        let client = &self.limit.client;
        client.count_outage_call();
        let most = self.policy().max_cost();
        if request.cost > most && code != Code::TakeUpTo {
            return Err(Denied::never(Reason::CostTooLarge, Remaining::NONE));
        }
        match (client.outage, code) {
            (Outage::Open, _) => Ok(Grant::unbooked(
                request.cost.min(most),
                Remaining::new(most, Nanos::ZERO),
            )),
            (Outage::Closed, _) if request.cost == 0 => Ok(Grant::unbooked(0, Remaining::NONE)),
            (Outage::Closed, _) => Err(unreachable()),
            (Outage::Share, Code::TakeUpTo) => self.share().take_up_to(request.cost),
            (Outage::Share, _) => outage::decide(self.share(), request),
        }
    }

    /// How long after `grant` a sliding window or a log has one permit more.
    #[cfg(feature = "tower")]
    pub(crate) fn more_after(&self, grant: &Grant) -> Option<Nanos> {
        if grant.receipt.owner == self.hash {
            return Some(Nanos::SECOND.times(grant.receipt.epoch().into()));
        }
        (self.limit.client.outage == Outage::Share).then(|| self.share().wait_for_more(grant))
    }

    fn share(&self) -> Handle<'a> {
        let (limit, default) = (self.limit, self.limit.default.load().policy);
        limit
            .shares
            .key(&limit.client, self.hash, default, self.own_policy)
    }
}

fn refusal(status: Status, wait: Nanos, remaining: Remaining) -> Denied {
    match status {
        Status::TooLarge => Denied::never(Reason::CostTooLarge, remaining),
        Status::Paused => Denied::new(Reason::Paused, wait, remaining),
        _ => Denied::new(Reason::Spent, wait, remaining),
    }
}

/// Its receipt holds the [`Booking`] and [`Reply::more_after`].
fn grant(reply: &Reply, owner: u64) -> Grant {
    Grant {
        cost: reply.cost,
        delay: if reply.cost > 0 {
            reply.time()
        } else {
            Nanos::ZERO
        },
        remaining: reply.remaining,
        receipt: Receipt {
            owner,
            decided: Nanos(reply.booking.epoch),
            before: State(reply.booking.entry),
            stamp: Receipt::stamp(reply.more_after, NonZeroU32::MIN),
        },
    }
}

pub(super) fn booking_of(grant: &Grant) -> Booking {
    Booking {
        epoch: grant.receipt.decided.0,
        entry: grant.receipt.before.0,
    }
}

/// A grant that is refunded if this is dropped, because its caller has given up.
pub(super) struct Unclaimed<'a, 'b>(&'b RedisHandle<'a>, Option<Grant>);

impl<'a, 'b> Unclaimed<'a, 'b> {
    pub fn new(handle: &'b RedisHandle<'a>, grant: Grant) -> Self {
        Self(handle, Some(grant))
    }

    pub fn claim(mut self) -> Grant {
        self.1.take().expect("it is there until it is claimed")
    }
}

impl Drop for Unclaimed<'_, '_> {
    fn drop(&mut self) {
        if let Some(grant) = self.1.take() {
            self.0.settle_in_background(grant, 0);
        }
    }
}

impl fmt::Debug for RedisHandle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisHandle")
            .field("policy", &self.policy())
            .finish_non_exhaustive()
    }
}
