//! The other limiters. Each holds `amount` permits and gains as many a second, or is spent.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::Duration;

use governor::clock::DefaultClock;
use governor::state::keyed::DashMapStateStore;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use ratelimit::Ratelimiter;
use tickgate::Clock;

pub type Foldhash = foldhash::fast::RandomState;

pub fn governor(amount: u32) -> DefaultDirectRateLimiter {
    RateLimiter::direct(Quota::per_second(amount.try_into().unwrap()))
}

pub fn spent_governor() -> DefaultDirectRateLimiter {
    let limiter = RateLimiter::direct(Quota::per_hour(NonZeroU32::MIN));
    limiter.check().unwrap();
    limiter
}

pub fn keyed_governor<K: Hash + Eq + Clone, S: BuildHasher + Default + Clone>(
    quota: Quota,
) -> RateLimiter<K, DashMapStateStore<K, S>, DefaultClock> {
    RateLimiter::dashmap_with_hasher(quota, S::default())
}

pub fn ratelimit(amount: u64) -> Ratelimiter {
    Ratelimiter::builder(amount)
        .initial_available(amount)
        .build()
        .unwrap()
}

pub fn spent_ratelimit() -> Ratelimiter {
    Ratelimiter::builder(1)
        .period(Duration::from_secs(3600))
        .build()
        .unwrap()
}

/// A token bucket as most people would write it, on tickgate's clock.
pub struct MutexBucket {
    clock: Clock,
    amount: f64,
    tokens_at: Mutex<(f64, Duration)>,
}

impl MutexBucket {
    pub fn new(amount: f64) -> Self {
        let tokens_at = Mutex::new((amount, Duration::ZERO));
        Self {
            clock: Clock::monotonic(),
            amount,
            tokens_at,
        }
    }

    pub fn try_acquire(&self) -> bool {
        let (tokens, at) = &mut *self.tokens_at.lock().unwrap();
        let now = self.clock.now();
        *tokens = self
            .amount
            .min(*tokens + now.saturating_sub(*at).as_secs_f64() * self.amount);
        *at = now;
        let passed = *tokens >= 1.0;
        *tokens -= f64::from(passed);
        passed
    }
}

/// A sliding log as most people would write it.
pub struct MutexLog {
    clock: Clock,
    amount: usize,
    period: Duration,
    expiries: Mutex<VecDeque<Duration>>,
}

impl MutexLog {
    pub fn new(amount: usize, period: Duration, clock: Clock) -> Self {
        Self {
            clock,
            amount,
            period,
            expiries: Mutex::default(),
        }
    }

    pub fn try_acquire(&self) -> bool {
        let mut expiries = self.expiries.lock().unwrap();
        let now = self.clock.now();
        while expiries.front().is_some_and(|&expiry| expiry <= now) {
            expiries.pop_front();
        }
        let passed = expiries.len() < self.amount;
        if passed {
            expiries.push_back(now + self.period);
        }
        passed
    }
}
