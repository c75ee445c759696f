//! What a request owes a layer's limits, and what they make of it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::client::Clients;
use super::gate::{Charge, HeldPlace};
use super::head::Head;
use super::key::{Key, NoKey};
use super::limit::{FromRequest, Part};
use super::quota::{Headers, Quota};
use super::report::{Outcome, Reporter};
use super::response::Refusal;
use super::settlement::OpenCharge;
use crate::decision::{Denied, Grant, Reason};
use crate::operations::{Refused, all};
use crate::time::Nanos;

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
    pub limits: Vec<(Arc<Part>, Arc<Reporter>)>,
    /// What those limits need.
    pub has_redis: bool,
    pub has_settlement: bool,
    pub exempt: Option<FromRequest<bool>>,
    pub clients: Clients,
    pub mode: Mode,
    pub headers: Headers,
    pub dry_run_refusals: Arc<AtomicU64>,
}

/// What the response needs of a decision.
#[derive(Default)]
pub(super) struct Admission {
    pub quota: Option<Quota>,
    /// Boxed, because most requests have none and this is moved with every one.
    pub held: Option<Box<Held>>,
}

/// What a request holds while it is served.
#[derive(Default)]
pub(super) struct Held {
    pub charges: Vec<Arc<OpenCharge>>,
    pub places: Vec<HeldPlace>,
    /// Every limit's quota and cost, if the response may bring a refund that changes which of
    /// them is the tightest.
    pub quotas: Vec<(Quota, u64)>,
}

/// A charge for each of the layer's limits that applies, with the limit's index.
pub(super) type Charges = SmallVec<[(usize, Charge); 4]>;

/// Why a request does not simply go on.
pub(super) enum NotAdmitted {
    NoKey(NoKey),
    Refused(Refusal),
    /// It must ask Redis, or wait for the limit that has refused it.
    Deferred(Box<(Charges, Option<Refused>)>),
}

/// What a request has taken so far. Unless it is admitted, dropping this gives all of it back.
struct Taken<'a> {
    settings: &'a Settings,
    charges: &'a Charges,
    /// Each with the index of its charge.
    grants: SmallVec<[(usize, Grant); 4]>,
    places: Vec<HeldPlace>,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        while let Some((index, grant)) = self.grants.pop() {
            let (limit, charge) = &self.charges[index];
            self.settings.limits[*limit].0.gate.settle(charge, grant, 0);
        }
    }
}

impl Taken<'_> {
    /// Keeps the grants of the charges with these indices.
    fn add(
        &mut self,
        indices: &[usize],
        outcome: Result<Vec<Grant>, Refused>,
    ) -> Result<(), Refused> {
        let grants = outcome.map_err(|refused| Refused {
            index: indices[refused.index],
            ..refused
        })?;
        self.grants.extend(indices.iter().copied().zip(grants));
        Ok(())
    }

    /// Takes every charge: the local rates together, then those on Redis together, and last the
    /// places in flight, so that none is held through a wait for a rate.
    ///
    /// A request that asks Redis and does not wait only looks at the local rates first, and takes
    /// them last. Otherwise a flood that Redis refuses would hold other clients' local permits for
    /// each round trip.
    ///
    /// With no wait and no limit on Redis, the future is ready at its first poll.
    async fn take(&mut self, max_wait: Duration) -> Result<(), Refused> {
        let (settings, charges) = (self.settings, self.charges);
        let start = (!max_wait.is_zero()).then(Instant::now);
        let left = || {
            start.map_or(Duration::ZERO, |start| {
                max_wait.saturating_sub(start.elapsed())
            })
        };
        let gate = |index: usize| (&settings.limits[charges[index].0].0.gate, &charges[index].1);

        let (mut indices, mut local) = (SmallVec::<[usize; 4]>::new(), SmallVec::<[_; 4]>::new());
        for (index, (gate, charge)) in (0..charges.len()).map(gate).enumerate() {
            if let Some(handle) = gate.handle(&charge.key, charge.policy()) {
                indices.push(index);
                local.push(handle.charge(charge.cost));
            }
        }
        let takes_local_last =
            settings.has_redis && start.is_none() && indices.len() < charges.len();
        if takes_local_last {
            let refusals = indices.iter().filter_map(|&index| {
                let (gate, charge) = gate(index);
                let denied = gate
                    .handle(&charge.key, charge.policy())?
                    .peek(charge.cost)
                    .err()?;
                Some(Refused { index, denied })
            });
            refusals.reduce(Refused::longer).map_or(Ok(()), Err)?;
        } else {
            let outcome = match start {
                None => all(&local[..]).try_acquire(),
                Some(_) => all(local.to_vec()).acquire_within(max_wait).await,
            };
            self.add(&indices, outcome)?;
        }
        if indices.len() == charges.len() {
            return Ok(());
        }
        for (index, (gate, charge)) in (0..charges.len()).map(gate).enumerate() {
            if let Some(decision) = gate.take_sharded(charge, left()).await {
                let grant = decision.map_err(|denied| Refused { index, denied })?;
                self.grants.push((index, grant));
            }
        }
        #[cfg(feature = "redis")]
        if settings.has_redis {
            let (mut indices, mut remote) = (Vec::new(), Vec::new());
            for (index, (gate, charge)) in (0..charges.len()).map(gate).enumerate() {
                if let Some(handle) = gate.redis_handle(&charge.key, charge.policy()) {
                    indices.push(index);
                    remote.push(handle.charge(charge.cost));
                }
            }
            let outcome = Box::pin(crate::redis::all(remote).acquire_within(left())).await;
            self.add(&indices, outcome)?;
        }
        for (index, (gate, charge)) in (0..charges.len()).map(gate).enumerate() {
            if let Some(place) = gate.take_place(charge, left()).await {
                self.places
                    .push(place.map_err(|denied| Refused { index, denied })?);
            }
        }
        if takes_local_last {
            self.add(&indices, all(&local[..]).try_acquire())?;
        }
        Ok(())
    }

    /// Lets the request keep what it has taken. It is told of the limit that has room for the
    /// fewest more like it, and among equals, of the last to have more.
    fn admit(&mut self, admission: &mut Admission) {
        let (settings, charges) = (self.settings, self.charges);
        let cost = |index: usize| charges[index].1.cost.max(1);
        let room = |(index, grant): &(usize, Grant)| grant.remaining() / cost(*index);
        let quota = |(index, grant): &(usize, Grant)| {
            settings.quota(charges[*index].0, &charges[*index].1, grant)
        };
        let waits = |taken| quota(taken).map(|quota| quota.waits());
        let tightest = self.grants.iter().min_by(|one, other| {
            let by_room = room(one).cmp(&room(other));
            by_room.then_with(|| waits(other).cmp(&waits(one)))
        });
        let may_refund = |(limit, _): &(usize, _)| settings.limits[*limit].0.counts.is_some();
        if settings.tells_quota() && charges.iter().any(may_refund) {
            let quotas = self.grants.iter();
            let quotas = quotas.filter_map(|taken| Some((quota(taken)?, cost(taken.0))));
            admission.held.get_or_insert_default().quotas = quotas.collect();
        }
        match (tightest, charges.first()) {
            (Some((index, grant)), _) => {
                settings.admit(charges[*index].0, &charges[*index].1, grant, admission)
            }
            (None, Some((limit, _))) => settings.report(*limit, Outcome::Admitted),
            (None, None) => {}
        }
        while let Some((index, grant)) = self.grants.pop() {
            let (limit, charge) = &charges[index];
            let (part, reporter) = &settings.limits[*limit];
            reporter.report_evictions(part, &charge.key);
            if part.keeps_grant() {
                let open = OpenCharge::new(part.clone(), charge.clone(), grant);
                admission
                    .held
                    .get_or_insert_default()
                    .charges
                    .push(Arc::new(open));
            }
        }
        if !self.places.is_empty() {
            admission.held.get_or_insert_default().places = std::mem::take(&mut self.places);
        }
    }
}

impl Settings {
    /// Fills in `admission`, which has a place of its own because copying it out of a `Result`
    /// costs as much as deciding.
    #[inline]
    pub fn decide(&self, request: &Head<'_>, admission: &mut Admission) -> Result<(), NotAdmitted> {
        if self
            .exempt
            .as_ref()
            .is_some_and(|is_exempt| is_exempt(request))
        {
            return Ok(());
        }
        // The usual layer has one local limit, which needs no lists unless the request must wait.
        if let [(part, reporter)] = &self.limits[..]
            && !part.keeps_grant()
        {
            if !part.applies(request) {
                return Ok(());
            }
            let charge = part.charge(self.key(0, request)?, request);
            match part.gate.try_acquire(&charge) {
                Some(Ok(grant)) => {
                    reporter.report_evictions(part, &charge.key);
                    self.admit(0, &charge, &grant, admission);
                    return Ok(());
                }
                Some(Err(denied)) if self.wait_after(denied).is_none() => {
                    return self
                        .refuse(0, &charge, denied, admission)
                        .map_err(NotAdmitted::Refused);
                }
                _ => return self.decide_charges(&mut smallvec::smallvec![(0, charge)], admission),
            }
        }
        self.decide_several(request, admission)
    }

    #[inline(always)]
    fn key(&self, limit: usize, request: &Head<'_>) -> Result<Key, NotAdmitted> {
        (self.limits[limit].0.key)(request, &self.clients).map_err(|why| {
            if why == NoKey::Missing {
                self.report(limit, Outcome::NoPeer);
            }
            NotAdmitted::NoKey(why)
        })
    }

    #[inline(never)]
    fn decide_several(
        &self,
        request: &Head<'_>,
        admission: &mut Admission,
    ) -> Result<(), NotAdmitted> {
        let mut charges = Charges::new();
        for (limit, (part, _)) in self.limits.iter().enumerate() {
            if part.applies(request) {
                charges.push((limit, part.charge(self.key(limit, request)?, request)));
            }
        }
        self.decide_charges(&mut charges, admission)
    }

    #[inline(never)]
    fn decide_charges(
        &self,
        charges: &mut Charges,
        admission: &mut Admission,
    ) -> Result<(), NotAdmitted> {
        let is_on_redis = |(limit, _): &(usize, _)| self.limits[*limit].0.gate.is_on_redis();
        let mut refused = None;
        if !(self.has_redis && charges.iter().any(is_on_redis)) {
            let context = &mut Context::from_waker(Waker::noop());
            match pin!(self.attempt(charges, Duration::ZERO, admission)).poll(context) {
                Poll::Ready(Ok(())) => return Ok(()),
                Poll::Ready(Err(refusal)) => refused = Some(refusal),
                Poll::Pending => {}
            }
        }
        match refused {
            Some(Refused { index, denied }) if self.wait_after(denied).is_none() => {
                let (limit, charge) = &charges[index];
                self.refuse(*limit, charge, denied, admission)
                    .map_err(NotAdmitted::Refused)
            }
            _ => Err(NotAdmitted::Deferred(Box::new((
                std::mem::take(charges),
                refused,
            )))),
        }
    }

    /// As [`Self::decide`], for a request that it has put off.
    pub async fn decide_deferred(
        &self,
        (charges, refused): &(Charges, Option<Refused>),
        admission: &mut Admission,
    ) -> Result<(), Refusal> {
        let mut outcome = match *refused {
            Some(refused) => Err(refused),
            None => self.attempt(charges, Duration::ZERO, admission).await,
        };
        if let Err(refused) = outcome
            && let Some(max_wait) = self.wait_after(refused.denied)
        {
            self.report(charges[refused.index].0, Outcome::Delayed);
            outcome = self.attempt(charges, max_wait, admission).await;
        }
        outcome.or_else(|Refused { index, denied }| {
            self.refuse(charges[index].0, &charges[index].1, denied, admission)
        })
    }

    async fn attempt(
        &self,
        charges: &Charges,
        max_wait: Duration,
        admission: &mut Admission,
    ) -> Result<(), Refused> {
        let mut taken = Taken {
            settings: self,
            charges,
            grants: SmallVec::new(),
            places: Vec::new(),
        };
        taken.take(max_wait).await?;
        taken.admit(admission);
        Ok(())
    }

    /// How long the request may wait, if waiting can help.
    fn wait_after(&self, denied: Denied) -> Option<Duration> {
        let Mode::Delay(max_wait) = self.mode else {
            return None;
        };
        let is_in_flight = matches!(
            denied.reason(),
            Reason::TooManyInFlight | Reason::TooManyKeys
        );
        (!max_wait.is_zero() && (is_in_flight || denied.clears_within(max_wait)))
            .then_some(max_wait)
    }

    #[inline]
    fn report(&self, limit: usize, outcome: Outcome) {
        let (part, reporter) = &self.limits[limit];
        reporter.report(part, outcome);
    }

    #[inline(always)]
    fn admit(&self, limit: usize, charge: &Charge, grant: &Grant, admission: &mut Admission) {
        self.report(limit, Outcome::Admitted);
        if self.tells_quota() {
            admission.quota = self.quota(limit, charge, grant);
        }
    }

    #[inline(always)]
    fn quota(&self, limit: usize, charge: &Charge, grant: &Grant) -> Option<Quota> {
        let part = &self.limits[limit].0;
        let policy = part.gate.policy_for(charge);
        policy.rate().map(|rate| {
            let more_after = match self.headers.standard {
                true => part.gate.more_after(charge, policy, grant),
                false => Nanos::ZERO,
            };
            let waits = [more_after, grant.remaining.reset_after];
            Quota::new(self.headers, part.name, rate, grant.remaining(), waits)
        })
    }

    /// A dry run lets the request through.
    fn refuse(
        &self,
        limit: usize,
        charge: &Charge,
        denied: Denied,
        admission: &mut Admission,
    ) -> Result<(), Refusal> {
        let (part, reporter) = &self.limits[limit];
        reporter.report_evictions(part, &charge.key);
        if self.mode == Mode::DryRun {
            reporter.report(part, Outcome::WouldRefuse);
            self.dry_run_refusals.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        reporter.report(part, Outcome::Refused);
        if self.tells_quota() {
            // The draft asks that the time agree with `Retry-After`.
            let wait = denied
                .retry_after()
                .unwrap_or_else(|| denied.reset_after())
                .into();
            let rate = part.gate.policy_for(charge).rate();
            admission.quota = rate.map(|rate| {
                Quota::new(self.headers, part.name, rate, denied.remaining(), [wait; 2])
            });
        }
        Err(Refusal {
            limit: part.name,
            denied,
        })
    }

    #[inline]
    fn tells_quota(&self) -> bool {
        (self.headers.standard || self.headers.legacy) && self.mode != Mode::DryRun
    }
}
