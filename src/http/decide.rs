//! What a request owes a layer's limits, and what they make of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::client::{Client, Proxies, client};
use super::head::Head;
use super::limit::{FromRequest, NoKey, Part, Source};
use super::report::{Outcome, report};
use super::response::{Headers, Quota, Refusal};
use crate::decision::{Denied, Grant};
use crate::operations::{Charge, Refused, all};

/// What becomes of a request that is over a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// It is refused at once.
    #[default]
    Refuse,
    /// It waits its turn for at most this long, and is otherwise refused.
    Delay(Duration),
    /// It is counted and let through. No response gets rate-limit headers.
    DryRun,
}

#[derive(Clone)]
pub(super) struct Settings {
    pub limits: Vec<Part>,
    pub exempt: Option<FromRequest<bool>>,
    pub proxies: Option<Proxies>,
    pub mode: Mode,
    pub headers: Headers,
    pub dry_run_refusals: Arc<AtomicU64>,
}

type Few<T> = SmallVec<[T; 2]>;

/// What a request owes one of the layer's limits.
#[derive(Clone, Copy)]
pub(super) struct LimitCharge<K> {
    pub limit: usize,
    pub key: K,
    pub cost: u64,
}

#[derive(Default)]
pub(super) struct Charges {
    local: Few<LimitCharge<u64>>,
    /// Always empty without the feature `redis`.
    remote: Vec<LimitCharge<Vec<u8>>>,
}

/// Why a request does not simply go on.
pub(super) enum NotAdmitted {
    NoKey(NoKey),
    Refused(Refusal),
    /// It must wait for a local limit, or ask Redis.
    Deferred(Charges),
}

impl Part {
    fn lacks_key(&self, why: NoKey) -> NotAdmitted {
        if why == NoKey::Missing {
            report(Outcome::NoPeer, self.name);
        }
        NotAdmitted::NoKey(why)
    }
}

impl Settings {
    /// Fills `quota` with what the client is to be told. That has a place of its own, since
    /// copying it out of a `Result` costs as much as deciding.
    pub(super) fn decide(
        &self,
        request: &Head<'_>,
        quota: &mut Option<Quota>,
    ) -> Result<(), NotAdmitted> {
        if self
            .exempt
            .as_ref()
            .is_some_and(|is_exempt| is_exempt(request))
        {
            return Ok(());
        }
        let client = client(request, self.proxies.as_ref());
        // The usual layer, which needs no lists.
        let [
            part @ Part {
                source: Source::Local(local),
                ..
            },
        ] = &*self.limits
        else {
            return self.decide_several(request, client, quota);
        };
        let Some(cost) = part.cost_of(request) else {
            return Ok(());
        };
        let key = local
            .key(request, client)
            .map_err(|why| part.lacks_key(why))?;
        match &local.handle(key).try_acquire(cost) {
            Ok(grant) => {
                self.admit(0, grant, quota);
                Ok(())
            }
            &Err(denied) => {
                let local = smallvec![LimitCharge {
                    limit: 0,
                    key,
                    cost
                }];
                self.wait_or_refuse(
                    Charges {
                        local,
                        remote: Vec::new(),
                    },
                    Refused { index: 0, denied },
                    quota,
                )
            }
        }
    }

    #[inline(never)]
    fn decide_several(
        &self,
        request: &Head<'_>,
        client: Option<Client>,
        quota: &mut Option<Quota>,
    ) -> Result<(), NotAdmitted> {
        let mut charges = Charges::default();
        for (limit, part) in self.limits.iter().enumerate() {
            let Some(cost) = part.cost_of(request) else {
                continue;
            };
            let noted = match &part.source {
                Source::Local(local) => local
                    .key(request, client)
                    .map(|key| charges.local.push(LimitCharge { limit, key, cost })),
                #[cfg(feature = "redis")]
                Source::Remote(remote) => remote
                    .key(request, client)
                    .map(|key| charges.remote.push(LimitCharge { limit, key, cost })),
            };
            noted.map_err(|why| part.lacks_key(why))?;
        }
        if !charges.remote.is_empty() {
            return Err(NotAdmitted::Deferred(charges));
        }
        match all(&*self.local_charges(&charges.local)).try_acquire() {
            Ok(grants) => self.admit_by_tightest(&charges, &grants, quota),
            Err(refused) => return self.wait_or_refuse(charges, refused, quota),
        }
        Ok(())
    }

    #[inline]
    fn wait_or_refuse(
        &self,
        charges: Charges,
        refused: Refused,
        quota: &mut Option<Quota>,
    ) -> Result<(), NotAdmitted> {
        if self.may_wait(refused) {
            return Err(NotAdmitted::Deferred(charges));
        }
        self.refuse(charges.local[refused.index].limit, refused.denied, quota)
            .map_err(NotAdmitted::Refused)
    }

    /// As [`Self::decide`], for a request that it has put off.
    pub(super) async fn decide_deferred(
        &self,
        charges: Charges,
        quota: &mut Option<Quota>,
    ) -> Result<(), Refusal> {
        #[cfg(feature = "redis")]
        let start = tokio::time::Instant::now();
        let local = self.local_charges(&charges.local).into_vec();
        let limit_of = |refused: Refused| charges.local[refused.index].limit;
        let mut outcome = all(&local).try_acquire();
        if let Err(refused) = outcome
            && self.may_wait(refused)
        {
            report(Outcome::Delayed, self.limits[limit_of(refused)].name);
            outcome = all(local.clone()).acquire_within(self.max_wait()).await;
        }
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut grants = match outcome {
            Ok(grants) => grants,
            Err(refused) => return self.refuse(limit_of(refused), refused.denied, quota),
        };

        #[cfg(feature = "redis")]
        match self
            .ask_redis(
                &charges.remote,
                self.max_wait().saturating_sub(start.elapsed()),
            )
            .await
        {
            Ok(remote) => grants.extend(remote),
            Err((limit, denied)) => {
                local
                    .iter()
                    .zip(grants)
                    .for_each(|(charge, grant)| charge.handle.refund(grant));
                return self.refuse(limit, denied, quota);
            }
        }
        self.admit_by_tightest(&charges, &grants, quota);
        Ok(())
    }

    /// Returns a grant for each charge once all may be used, or the limit that refused.
    #[cfg(feature = "redis")]
    async fn ask_redis(
        &self,
        charges: &[LimitCharge<Vec<u8>>],
        max_wait: Duration,
    ) -> Result<Vec<Grant>, (usize, Denied)> {
        let mut grants = Vec::with_capacity(charges.len());
        for charge in charges {
            let Source::Remote(remote) = &self.limits[charge.limit].source else {
                unreachable!("only a limit on Redis has a key in text");
            };
            let decision = remote
                .limiter
                .reserve(&charge.key, charge.cost, max_wait)
                .await;
            grants.push(decision.map_err(|denied| (charge.limit, denied))?);
        }
        if let Some(delay) = grants
            .iter()
            .map(Grant::delay)
            .max()
            .filter(|delay| !delay.is_zero())
        {
            tokio::time::sleep(delay).await;
        }
        Ok(grants)
    }

    #[inline]
    fn local_charges(&self, charges: &[LimitCharge<u64>]) -> Few<Charge<'_>> {
        let charge =
            |&LimitCharge { limit, key, cost }: &LimitCharge<u64>| match &self.limits[limit].source
            {
                Source::Local(local) => local.handle(key).charge(cost),
                #[cfg(feature = "redis")]
                Source::Remote(_) => unreachable!("only a local limit has a fingerprint"),
            };
        charges.iter().map(charge).collect()
    }

    fn max_wait(&self) -> Duration {
        match self.mode {
            Mode::Delay(max_wait) => max_wait,
            Mode::Refuse | Mode::DryRun => Duration::ZERO,
        }
    }

    fn may_wait(&self, refused: Refused) -> bool {
        !self.max_wait().is_zero() && refused.denied.clears_within(self.max_wait())
    }

    /// An admitted request is told of the limit that has the least left.
    fn admit_by_tightest(&self, charges: &Charges, grants: &[Grant], quota: &mut Option<Quota>) {
        let limits = charges
            .local
            .iter()
            .map(|charge| charge.limit)
            .chain(charges.remote.iter().map(|charge| charge.limit));
        if let Some((limit, grant)) = limits
            .zip(grants)
            .min_by_key(|(_, grant)| grant.remaining())
        {
            self.admit(limit, grant, quota);
        }
    }

    #[inline]
    fn admit(&self, limit: usize, grant: &Grant, quota: &mut Option<Quota>) {
        report(Outcome::Admitted, self.limits[limit].name);
        if self.tells_quota() {
            *quota = self.quota(limit, grant.remaining(), grant.reset_after());
        }
    }

    /// A dry run lets the request through.
    fn refuse(
        &self,
        limit: usize,
        denied: Denied,
        quota: &mut Option<Quota>,
    ) -> Result<(), Refusal> {
        let name = self.limits[limit].name;
        if self.mode == Mode::DryRun {
            report(Outcome::WouldRefuse, name);
            self.dry_run_refusals.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        report(Outcome::Refused, name);
        if self.tells_quota() {
            // The draft asks that the reset agree with `Retry-After`.
            let reset = denied.retry_after().unwrap_or_else(|| denied.reset_after());
            *quota = self.quota(limit, denied.remaining(), reset);
        }
        Err(Refusal {
            limit: name,
            denied,
        })
    }

    #[inline]
    fn tells_quota(&self) -> bool {
        (self.headers.standard || self.headers.legacy) && self.mode != Mode::DryRun
    }

    #[inline]
    fn quota(&self, limit: usize, remaining: u64, reset: Duration) -> Option<Quota> {
        let part = &self.limits[limit];
        Some(Quota::new(
            self.headers,
            part.name,
            part.source.policy().rate()?,
            remaining,
            reset,
        ))
    }
}
