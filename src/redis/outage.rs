//! What an instance does without its server.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::algorithm::Request;
use crate::clock::Clock;
use crate::decision::{Decision, Denied, Reason};
use crate::error::Error;
use crate::keyed::KeyedLimiter;
use crate::policy::{Kind, Policy, Rate};
use crate::time::Nanos;

/// How often one call tries a server that has failed.
const PROBE_EVERY: Nanos = Nanos::MILLISECOND.times(250);

/// How an instance answers while the server is down or slow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// By its share of the policy, enforced locally.
    #[default]
    Share,
    /// It admits everything.
    Open,
    /// It refuses everything.
    Closed,
}

pub(super) struct Fallback {
    local: KeyedLimiter<[u8]>,
    clock: Clock,
    /// Zero while the server answers. Like the count, it orders nothing.
    next_probe: AtomicU64,
    pub calls: AtomicU64,
}

impl Fallback {
    pub fn new(outage: Outage, policy: Policy, instances: u32) -> Result<Self, Error> {
        let local = match outage {
            Outage::Share => share(policy, instances)?,
            Outage::Open => Policy::unlimited(),
            Outage::Closed => Policy::blocked(),
        };
        Ok(Self {
            local: KeyedLimiter::with_default_capacity(local),
            clock: Clock::monotonic(),
            next_probe: AtomicU64::new(0),
            calls: AtomicU64::new(0),
        })
    }

    /// After a failure, says yes to one caller now and then, so that the rest need not time out.
    pub fn may_ask_server(&self) -> bool {
        let probe = |due| {
            let now = self.clock.read();
            (now.0 >= due).then_some((now + PROBE_EVERY).0)
        };
        !self.is_down()
            || self
                .next_probe
                .fetch_update(Relaxed, Relaxed, probe)
                .is_ok()
    }

    pub fn is_down(&self) -> bool {
        self.next_probe.load(Relaxed) != 0
    }

    pub fn note(&self, has_answered: bool) {
        let next_probe = if has_answered {
            0
        } else {
            (self.clock.read() + PROBE_EVERY).0
        };
        if self.next_probe.load(Relaxed) != next_probe {
            self.next_probe.store(next_probe, Relaxed);
        }
    }

    pub fn decide(&self, key: &[u8], request: Request) -> Decision {
        self.calls.fetch_add(1, Relaxed);
        // What the share can never admit, the server may.
        self.local
            .reserve(key, request.cost, request.max_wait.into())
            .map_err(|denied| match denied.retry_after() {
                None => Denied::new(Reason::Spent, PROBE_EVERY, denied.remaining),
                Some(_) => denied,
            })
    }
}

/// Rounds down, but leaves each instance one permit.
fn share(policy: Policy, instances: u32) -> Result<Policy, Error> {
    let part = |number: u64| (number / u64::from(instances)).max(1);
    let fewer = |rate: Rate| Rate::new(part(rate.amount()), rate.period());
    // A bucket's rate divides exactly by stretching its period.
    let slower = |rate: Rate| {
        let period = rate.nanos().times(instances.into());
        if period <= Nanos::YEAR {
            Rate::new(rate.amount(), period.into())
        } else {
            fewer(rate)
        }
    };
    match policy.0 {
        Kind::TokenBucket { rate, burst } => Policy::token_bucket(slower(rate), part(burst)),
        Kind::LeakyBucket { rate, capacity } => Policy::leaky_bucket(slower(rate), part(capacity)),
        Kind::FixedWindow(rate) => Policy::fixed_window(fewer(rate)),
        Kind::AlignedWindow(rate) => Policy::aligned_window(fewer(rate)),
        #[cfg(feature = "calendar")]
        Kind::CalendarWindow { amount, calendar } => Ok(Policy(Kind::CalendarWindow {
            amount: part(amount),
            calendar,
        })),
        Kind::SlidingWindow(rate) => Policy::sliding_window(fewer(rate)),
        Kind::SlicedWindow { rate, slices } => Policy::sliced_window(fewer(rate), slices),
        Kind::SlidingLog(rate) => Policy::sliding_log(fewer(rate)),
        Kind::Unlimited | Kind::Blocked => Ok(policy),
    }
}
