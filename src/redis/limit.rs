//! A rate limit on Redis, as its limiter and its handles share it.

use std::hash::BuildHasher;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::client::Client;
use super::migration::Migration;
use super::outage::Shares;
use super::turns::Turns;
use crate::error::Error;
use crate::policy::Policy;
use crate::sync::{Mutex, lock};
use crate::table::RandomKeyState;
use crate::time::Nanos;

pub(super) struct DefaultPolicy {
    pub policy: Policy,
    /// The last policy that had a rate, or else `policy`.
    pub metered: Policy,
    /// When the limiter changed to `metered`.
    pub since: Nanos,
}

pub(super) struct Limit {
    pub client: Client,
    pub default: ArcSwap<DefaultPolicy>,
    setters: Mutex<()>,
    /// Seeded at random, so a key's hash also tells this limiter's key from another's.
    hasher: RandomKeyState,
    pub shares: Shares,
    pub migration: Migration,
    pub turns: Turns,
}

impl Limit {
    pub fn new(client: Client, policy: Policy) -> Self {
        let since = client.clock.read();
        Self {
            client,
            default: ArcSwap::from_pointee(DefaultPolicy {
                policy,
                metered: policy,
                since,
            }),
            setters: Mutex::default(),
            hasher: RandomKeyState::new(),
            shares: Shares::default(),
            migration: Migration::default(),
            turns: Turns::default(),
        }
    }

    pub fn hash(&self, value: impl std::hash::Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        let _turn = lock(&self.setters);
        let old = self.default.load();
        old.metered.check_change_to(policy)?;
        let (metered, since) = match policy.rate() {
            Some(_) if policy != old.metered => (policy, self.client.clock.read()),
            _ => (old.metered, old.since),
        };
        self.default.store(Arc::new(DefaultPolicy {
            policy,
            metered,
            since,
        }));
        Ok(())
    }
}
