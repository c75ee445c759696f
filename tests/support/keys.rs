//! Keyed limiters that behave the same on every run.
#![allow(dead_code)]

use std::ops::Range;
use std::time::Duration;

use tickgate::{Handle, KeyedLimiter, ManualClock, RandomKeyState};

/// With a fixed seed, so that the same keys collide on every run.
pub fn keyed(text: &str, capacity: usize) -> (KeyedLimiter<u64>, ManualClock) {
    let time = ManualClock::new();
    let limiter = KeyedLimiter::with_clock(text.parse().unwrap(), capacity, time.clock()).unwrap();
    (limiter.with_hasher(RandomKeyState::with_seed(1)), time)
}

/// Whether a call of one permit is served. A leaky bucket lets only one call through at once, and
/// its allowance is the room in its queue, so there the call queues.
pub fn is_served(key: Handle<'_>) -> bool {
    let max_wait = match key.policy().rate() {
        Some(rate)
            if tickgate::Policy::leaky_bucket(rate, key.policy().max_cost())
                == Ok(key.policy()) =>
        {
            Duration::MAX
        }
        _ => Duration::ZERO,
    };
    key.reserve(1, max_wait).is_ok()
}

/// Makes one call from each key, and returns how many were refused.
pub fn flood(limiter: &KeyedLimiter<u64>, keys: Range<u64>) -> usize {
    keys.filter(|key| !is_served(limiter.key(key))).count()
}
