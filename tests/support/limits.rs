//! One limit, reached in each of the ways that a user can reach it.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use tickgate::{Charge, Clock, Denied, Grant, Handle, KeyedLimiter, Limiter, ManualClock, Policy};

use super::cases::answer;
use super::policies::every_algorithm;
use super::policy;

enum Way {
    Whole(Box<Limiter>),
    /// With the key's own policy, if it has one.
    Key(Box<KeyedLimiter<str>>, Option<Cell<Policy>>),
}

/// A whole limiter, a key under its limiter's policy, or a key under its own.
pub struct Limit(Way);

pub const WAYS: u64 = 3;

/// The policy in each of the three ways, each on its own clock.
pub fn each_way(text: &str) -> impl Iterator<Item = (Limit, ManualClock)> + use<> {
    let text = text.to_owned();
    (0..WAYS).map(move |way| Limit::manual(way, &text))
}

/// Every algorithm at `rate`, in each way.
pub fn every_limit(rate: &str) -> impl Iterator<Item = (Limit, ManualClock)> + use<> {
    let texts = every_algorithm(rate);
    texts.into_iter().flat_map(|text| each_way(&text))
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        pub fn $name(&self, $($argument: $type),*) $(-> $output)? {
            match &self.0 {
                Way::Whole(limiter) => limiter.$name($($argument),*),
                Way::Key(keyed, own) => handle(keyed, own).$name($($argument),*),
            }
        }
    )*};
}

fn handle<'a>(keyed: &'a KeyedLimiter<str>, own: &Option<Cell<Policy>>) -> Handle<'a> {
    let key = keyed.key("key");
    own.as_ref().map_or(key, |own| key.with_policy(own.get()))
}

impl Limit {
    /// Any number picks one of the ways, so a seed will do.
    pub fn new(way: u64, text: &str, clock: Clock) -> Self {
        let keyed =
            |default| Box::new(KeyedLimiter::with_clock(default, 4, clock.clone()).unwrap());
        Self(match way % WAYS {
            0 => Way::Whole(Box::new(Limiter::with_clock(policy(text), clock))),
            1 => Way::Key(keyed(policy(text)), None),
            _ => Way::Key(keyed(Policy::blocked()), Some(policy(text).into())),
        })
    }

    pub fn manual(way: u64, text: &str) -> (Self, ManualClock) {
        let time = ManualClock::new();
        (Self::new(way, text, time.clock()), time)
    }

    forward! {
        fn policy() -> Policy;
        fn try_acquire(cost: u64) -> Result<Grant, Denied>;
        fn reserve(cost: u64, max_wait: Duration) -> Result<Grant, Denied>;
        fn peek(cost: u64) -> Result<Grant, Denied>;
        fn take_up_to(most: u64) -> Result<Grant, Denied>;
        fn acquire_blocking_within(cost: u64, max_wait: Duration) -> Result<Grant, Denied>;
        fn available() -> u64;
        fn refund(grant: Grant);
        fn settle(grant: Grant, true_cost: u64);
        fn pause_for(duration: Duration);
        fn lower_to(remaining: u64);
        fn reset();
        fn charge(cost: u64) -> Charge<'_>;
    }

    pub fn set_policy(&self, text: &str) {
        match &self.0 {
            Way::Whole(limiter) => limiter.set_policy(policy(text)).unwrap(),
            Way::Key(keyed, None) => keyed.set_policy(policy(text)).unwrap(),
            Way::Key(_, Some(own)) => {
                own.set(policy(text));
                // A key moves to its own policy at its next write, and this one takes nothing.
                self.lower_to(u64::MAX);
            }
        }
    }

    /// How long until `cost` passes.
    pub fn wait(&self, cost: u64) -> Duration {
        answer(self.peek(cost)).unwrap_or_else(Option::unwrap)
    }

    pub fn reset_after(&self) -> Duration {
        self.peek(0).unwrap().reset_after()
    }

    /// Whether the algorithm's name contains `word`.
    pub fn is(&self, word: &str) -> bool {
        self.policy().to_string().contains(word)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let way = match &self.0 {
            Way::Whole(_) => "whole",
            Way::Key(_, None) => "keyed",
            Way::Key(_, Some(_)) => "a key's own",
        };
        write!(f, "{} ({way})", self.policy())
    }
}
