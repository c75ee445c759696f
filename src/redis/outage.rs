//! An instance's share of a limit, which it enforces while the server is away.

use std::collections::HashSet;
use std::sync::OnceLock;

use super::client::Client;
use super::memory::{self, LastAnswer};
use super::operation::Status;
use crate::algorithm::{Request, Spent};
use crate::decision::{Decision, Grant};
use crate::engine::Step;
use crate::keyed::{DEFAULT_CAPACITY, KeyedLimiter};
use crate::operations::Handle;
use crate::policy::{Kind, Policy, Rate};
use crate::sync::{Mutex, lock};
use crate::time::Nanos;

/// How many keys get a place in the small table.
const FEW_KEYS: usize = 256;

/// It takes no memory until the first outage, and little until outages have met many keys.
#[derive(Default)]
pub(super) struct Shares {
    /// The first keys that were met, which stay in the small table for good.
    first_keys: Mutex<HashSet<u64>>,
    small: OnceLock<KeyedLimiter<u64>>,
    large: OnceLock<KeyedLimiter<u64>>,
}

impl Shares {
    /// A key's share of its `own` policy or else of the limiter's, less what the server last said
    /// was used.
    pub fn key(
        &self,
        client: &Client,
        key: u64,
        default: Policy,
        own: Option<Policy>,
    ) -> Handle<'_> {
        let default = share(client, default);
        let mut first_keys = lock(&self.first_keys);
        if first_keys.len() < FEW_KEYS {
            first_keys.insert(key);
        }
        let (table, capacity) = if first_keys.contains(&key) {
            // The spare room keeps an unlucky spread of hashes from evicting a key.
            (&self.small, FEW_KEYS * 2)
        } else {
            (&self.large, DEFAULT_CAPACITY)
        };
        drop(first_keys);
        let limiter = table.get_or_init(|| {
            KeyedLimiter::with_clock(default, capacity, client.clock.clone())
                .expect("3.2 MB can be allocated")
        });
        if limiter.policy() != default {
            // The limiter on Redis has accepted the same change.
            _ = limiter.set_policy(default);
        }
        let handle = limiter.key(&key);
        let handle = own.map_or(handle, |own| handle.with_policy(share(client, own)));
        memory::apply_once(key, |answer| start_from(handle, answer, client));
        handle
    }

    /// The key under the policy that it has, if there has been an outage.
    pub fn existing(&self, key: u64) -> Option<Handle<'_>> {
        let is_first = lock(&self.first_keys).contains(&key);
        let table = if is_first { &self.small } else { &self.large };
        Some(table.get()?.key(&key))
    }
}

fn start_from(handle: Handle<'_>, answer: &LastAnswer, client: &Client) {
    if answer.status == Status::Paused {
        handle.pause_for((answer.at + answer.wait).since(client.clock.read()).into());
    }
    let left = client.share_of(answer.remaining.permits);
    let used = handle.policy().max_cost().saturating_sub(left);
    if used == 0 || handle.policy().rate().is_none() {
        return;
    }
    let until = answer.at + answer.remaining.reset_after;
    handle.adjust(|snapshot| {
        // A share of a bucket refills in the time that the whole does, so the time says it all.
        let count = if snapshot.rule().is_bucket() { 0 } else { used };
        match snapshot
            .rule()
            .import(&mut [Spent { until, count }], snapshot.now, true)
        {
            Some(usage) => snapshot.absorb(snapshot.config, snapshot.config, &usage),
            None => Step::Return(()),
        }
    });
}

/// Decides by a share, for a cost that the whole policy allows.
///
/// A cost above the share waits until the share is whole, and leaves the rest as debt. So it
/// passes at the share's rate.
pub(super) fn decide(share: Handle<'_>, request: Request) -> Decision {
    let booked = request.cost.min(share.policy().max_cost());
    let grant = share.reserve(booked, request.max_wait.into())?;
    if booked < request.cost {
        share.settle(Grant { ..grant }, request.cost);
    }
    Ok(Grant {
        cost: request.cost,
        ..grant
    })
}

fn share(client: &Client, policy: Policy) -> Policy {
    let part = |number| client.share_of(number);
    let fewer = |rate: Rate| Rate::new(part(rate.amount()), rate.period());
    let bucket = |new: fn(Rate, u64) -> Result<Policy, _>, rate: Rate, size| {
        // The rate divides exactly by stretching its period.
        let period = rate.nanos().times(client.instances.into());
        let rate = if period <= Nanos::YEAR {
            Rate::new(rate.amount(), period.into())
        } else {
            fewer(rate)
        };
        // A rate that was rounded down may take too long to refill the whole part.
        new(rate, part(size)).or_else(|_| new(rate, part(size) / 2))
    };
    let share = match policy.0 {
        Kind::TokenBucket { rate, burst } => bucket(Policy::token_bucket, rate, burst),
        Kind::LeakyBucket { rate, capacity } => bucket(Policy::leaky_bucket, rate, capacity),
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
    };
    share.expect("a part of a valid policy is valid")
}
