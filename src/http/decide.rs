//! What a request owes a layer's limits, and what they make of it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::Head;
use super::client::{Client, client};
use super::layer::{Mode, Settings};
use super::limit::{NoKey, Part, Source};
use super::report::{Outcome, report};
use super::response::{Quota, Refusal};
use crate::algorithm::Request;
use crate::{Charge, Denied, Grant, Refused, several, wait};

type Few<T> = SmallVec<[T; 2]>;

/// What a request owes one of the layer's limits.
#[derive(Clone, Copy)]
pub(super) struct Due<K> {
    pub limit: usize,
    pub key: K,
    pub cost: u64,
}

#[derive(Default)]
pub(super) struct Dues {
    local: Few<Due<u64>>,
    /// Always empty without the feature `redis`.
    remote: Vec<Due<String>>,
}

/// Why a request does not simply go on.
pub(super) enum Hitch {
    NoKey(NoKey),
    Refused(Refusal),
    /// It must wait for a local limit, or ask Redis.
    Later(Dues),
}

impl Part {
    fn lacks_key(&self, why: NoKey) -> Hitch {
        if why == NoKey::Missing {
            report(Outcome::NoPeer, self.name);
        }
        Hitch::NoKey(why)
    }
}

impl Settings {
    /// Fills `quota` with what the client is to be told. That has a place of its own, since
    /// copying it out of a `Result` costs as much as deciding.
    pub(super) fn decide(
        &self,
        request: &Head<'_>,
        quota: &mut Option<Quota>,
    ) -> Result<(), Hitch> {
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
        match &local.limit(key).reserve(Request::now(cost)) {
            Ok(grant) => {
                self.admit(0, grant, quota);
                Ok(())
            }
            &Err(denied) => {
                let local = smallvec![Due {
                    limit: 0,
                    key,
                    cost
                }];
                self.wait_or_refuse(
                    Dues {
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
    ) -> Result<(), Hitch> {
        let mut dues = Dues::default();
        for (limit, part) in self.limits.iter().enumerate() {
            let Some(cost) = part.cost_of(request) else {
                continue;
            };
            let noted = match &part.source {
                Source::Local(local) => local
                    .key(request, client)
                    .map(|key| dues.local.push(Due { limit, key, cost })),
                #[cfg(feature = "redis")]
                Source::Remote(remote) => remote
                    .key(request, client)
                    .map(|key| dues.remote.push(Due { limit, key, cost })),
            };
            noted.map_err(|why| part.lacks_key(why))?;
        }
        if !dues.remote.is_empty() {
            return Err(Hitch::Later(dues));
        }
        let (mut charges, mut grants) = (Few::new(), Few::new());
        self.list(&dues.local, &mut charges, &mut grants);
        if let Err(refused) = several::try_acquire(&charges, &mut grants) {
            return self.wait_or_refuse(dues, refused, quota);
        }
        self.admit_by_tightest(&dues, &grants, quota);
        Ok(())
    }

    #[inline]
    fn wait_or_refuse(
        &self,
        dues: Dues,
        refused: Refused,
        quota: &mut Option<Quota>,
    ) -> Result<(), Hitch> {
        if self.may_wait(refused) {
            return Err(Hitch::Later(dues));
        }
        self.refuse(dues.local[refused.index].limit, refused.denied, quota)
            .map_err(Hitch::Refused)
    }

    /// As [`Self::decide`], for a request that it has put off.
    pub(super) async fn decide_later(
        &self,
        dues: Dues,
        quota: &mut Option<Quota>,
    ) -> Result<(), Refusal> {
        #[cfg(feature = "redis")]
        let start = tokio::time::Instant::now();
        let (mut charges, mut grants) = (Few::new(), Few::new());
        self.list(&dues.local, &mut charges, &mut grants);
        let limit_of = |refused: Refused| dues.local[refused.index].limit;
        let mut outcome = several::try_acquire(&charges, &mut grants);
        if let Err(refused) = outcome
            && self.may_wait(refused)
        {
            report(Outcome::Delayed, self.limits[limit_of(refused)].name);
            outcome = wait::on_tokio(&charges, &mut grants, self.max_wait().into()).await;
        }
        if let Err(refused) = outcome {
            return self.refuse(limit_of(refused), refused.denied, quota);
        }

        #[cfg(feature = "redis")]
        match self
            .ask_redis(
                &dues.remote,
                self.max_wait().saturating_sub(start.elapsed()),
            )
            .await
        {
            Ok(remote) => grants.extend(remote.into_iter().map(Some)),
            Err((limit, denied)) => {
                several::refund_all(&charges, &mut grants);
                return self.refuse(limit, denied, quota);
            }
        }
        self.admit_by_tightest(&dues, &grants, quota);
        Ok(())
    }

    #[inline(always)]
    fn list<'a>(
        &'a self,
        dues: &[Due<u64>],
        charges: &mut Few<Charge<'a>>,
        grants: &mut Few<Option<Grant>>,
    ) {
        for &Due { limit, key, cost } in dues {
            match &self.limits[limit].source {
                Source::Local(local) => charges.push(Charge {
                    limit: local.limit(key),
                    cost,
                }),
                #[cfg(feature = "redis")]
                Source::Remote(_) => unreachable!("only a local limit has a fingerprint"),
            }
            grants.push(None);
        }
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
    fn admit_by_tightest(&self, dues: &Dues, grants: &[Option<Grant>], quota: &mut Option<Quota>) {
        let limits = dues
            .local
            .iter()
            .map(|due| due.limit)
            .chain(dues.remote.iter().map(|due| due.limit));
        if let Some((limit, grant)) = limits
            .zip(grants.iter().flatten())
            .min_by_key(|(_, grant)| grant.remaining())
        {
            self.admit(limit, grant, quota);
        }
    }

    #[inline(always)]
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

    #[inline(always)]
    fn tells_quota(&self) -> bool {
        (self.headers.standard || self.headers.legacy) && self.mode != Mode::DryRun
    }

    #[inline(always)]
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
