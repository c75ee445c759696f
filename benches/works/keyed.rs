//! `KeyedLimiter` against governor's keyed limiter. Each has its default hasher, and governor is
//! also given foldhash.

use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use governor::Quota;
use tickgate::{KeyedLimiter, Policy};

use super::peers::{Foldhash, keyed_governor};
use super::{Contender, Load, Work, thread_counts};

trait Key: Hash + Eq + Clone + Send + Sync + 'static {}
impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

/// Each key stays live, since it takes a second to pay off a call, and is never refused.
const LIVE: &str = "1/s burst 100000000";

fn live_quota() -> Quota {
    Quota::with_period(Duration::from_secs(1))
        .unwrap()
        .allow_burst(100_000_000.try_into().unwrap())
}

fn address(number: u64) -> IpAddr {
    let scattered = (number as u32).wrapping_mul(2_654_435_761);
    scattered.to_be_bytes().into()
}

fn text<const BYTES: usize>(number: u64) -> String {
    format!("{number:0BYTES$}")
}

/// The keys of the calls to make, in which each of `count` keys comes equally often.
struct Calls<K> {
    count: u64,
    key: fn(u64) -> K,
    shuffled: LazyLock<Vec<K>, Box<dyn FnOnce() -> Vec<K> + Send>>,
    /// One place in the list, as a fraction of 2⁶⁴, so that going round it needs no division.
    step: u64,
}

impl<K: Key> Calls<K> {
    fn new(count: u64, key: fn(u64) -> K) -> Arc<Self> {
        // A shorter list would let the processor learn its branches.
        let length = count.max(10_000);
        let shuffle = move || {
            let mut numbers: Vec<_> = (0..length).map(|place| place % count).collect();
            Rng::with_seed(count).shuffle(&mut numbers);
            numbers.into_iter().map(key).collect()
        };
        Arc::new(Self {
            count,
            key,
            shuffled: LazyLock::new(Box::new(shuffle)),
            step: u64::MAX / length,
        })
    }

    /// Each thread goes round the list from its own place, far from the others'.
    #[inline(always)]
    fn key(&self, thread: usize, call: u64) -> &K {
        let start = (thread as u64).reverse_bits();
        let (keys, fraction) = (
            &*self.shuffled,
            start.wrapping_add(call.wrapping_mul(self.step)),
        );
        &keys[((u128::from(fraction) * keys.len() as u128) >> 64) as usize]
    }

    /// Times a limiter that has already seen every key.
    fn contender<L: Send + Sync + 'static>(
        self: &Arc<Self>,
        load: Load,
        name: &str,
        build: impl FnOnce() -> L + Send + 'static,
        admit: impl Fn(&L, &K) -> bool + Copy + Send + Sync + 'static,
    ) -> Contender {
        let calls = self.clone();
        let filled = move || {
            let limiter = build();
            assert!((0..calls.count).all(|number| admit(&limiter, &(calls.key)(number))));
            LazyLock::force(&calls.shuffled);
            (limiter, calls)
        };
        load.contender(name, filled, move |(limiter, calls), thread, call| {
            admit(limiter, calls.key(thread, call))
        })
    }

    fn governors(self: &Arc<Self>, load: Load) -> [Contender; 2] {
        [
            self.contender(
                load,
                "governor",
                || keyed_governor::<K, RandomState>(live_quota()),
                |peer, key| peer.check_key(key).is_ok(),
            ),
            self.contender(
                load,
                "governor, foldhash",
                || keyed_governor::<K, Foldhash>(live_quota()),
                |peer, key| peer.check_key(key).is_ok(),
            ),
        ]
    }

    fn ours(self: &Arc<Self>, load: Load, name: &str, policy: &'static str) -> Contender {
        let count = self.count;
        self.contender(
            load,
            name,
            move || limiter::<K>(policy, count),
            |limiter, key| limiter.try_acquire(key, 1).is_ok(),
        )
    }
}

fn limiter<K>(policy: &str, capacity: u64) -> KeyedLimiter<K> {
    KeyedLimiter::new(policy.parse().unwrap(), capacity as usize).unwrap()
}

fn known_keys<K: Key>(name: &str, key: fn(u64) -> K, counts: &[u64]) -> Vec<Work> {
    let mut works = Vec::new();
    for &count in counts {
        let calls = Calls::new(count, key);
        for load in thread_counts().map(Load::admit) {
            let ours = calls.ours(load, "tickgate", LIVE);
            works.push(load.work(
                &format!("keyed {name}, {count} keys"),
                calls.governors(load).into_iter().chain([ours]),
            ));
        }
    }
    works
}

/// No key ever comes back, and every slot of the table has been used. Either the old keys are idle
/// by the time their slots are needed, or it is a flood and they must be evicted.
fn new_keys(threads: usize, is_flood: bool) -> Work {
    const CAPACITY: u64 = 100_000;

    fn key(thread: usize, call: u64) -> u64 {
        (thread as u64) << 48 | call
    }

    /// governor frees idle keys only when it is told to. In a flood it has none, and grows.
    fn governor<S>(load: Load, name: &str, is_flood: bool) -> Contender
    where
        S: BuildHasher + Default + Clone + Send + Sync + 'static,
    {
        let brief = Quota::per_second(1_000_000.try_into().unwrap());
        let quota = if is_flood { live_quota() } else { brief };
        let build = move || keyed_governor::<u64, S>(quota);
        load.contender(name, build, move |peer, thread, call| {
            if !is_flood && thread == 0 && call % CAPACITY == 0 {
                peer.retain_recent();
            }
            peer.check_key(&key(thread, call)).is_ok()
        })
    }

    let load = Load::admit(threads);
    let (name, policy) = if is_flood {
        ("keyed new keys, flood", LIVE)
    } else {
        ("keyed new keys, idle slots", "1000000/s")
    };
    let used = move || {
        let limiter = limiter::<u64>(policy, CAPACITY);
        (0..10 * CAPACITY).for_each(|number| _ = limiter.try_acquire(&!number, 1).unwrap());
        limiter
    };
    load.work(
        name,
        [
            governor::<RandomState>(load, "governor", is_flood),
            governor::<Foldhash>(load, "governor, foldhash", is_flood),
            load.contender("tickgate", used, |limiter, thread, call| {
                limiter.try_acquire(&key(thread, call), 1).is_ok()
            }),
        ],
    )
}

/// The period outlasts several runs, so that logs and slices hold entries that still count.
fn algorithms(count: u64) -> Work {
    let (load, calls) = (Load::admit(1), Calls::new(count, u64::from));
    let policies = [
        "token_bucket 5000/2s",
        "fixed_window 5000/2s",
        "sliding_window 5000/2s",
        "sliced_window 5000/2s",
        "sliding_log 5000/2s",
    ];
    let ours = policies.map(|policy| calls.ours(load, super::algorithm(policy), policy));
    load.work(
        &format!("keyed algorithms, {count} keys"),
        ours.into_iter().chain(calls.governors(load)),
    )
}

/// Each key always comes under the same policy, which is not the limiter's own.
fn with_policy(keys: u64) -> Work {
    fn under<const POLICIES: usize>(calls: &Arc<Calls<u64>>, load: Load) -> Contender {
        let plan = |index| format!("1/s burst {}", 1_000_000 + index).parse().unwrap();
        let keys = calls.count;
        let build = move || {
            let plans: Vec<Policy> = (0..POLICIES).map(plan).collect();
            (limiter::<u64>(LIVE, keys), plans)
        };
        let name = format!("with_policy, {POLICIES} in use");
        calls.contender(load, &name, build, |(limiter, plans), key| {
            let plan = plans[*key as usize % POLICIES];
            limiter.key(key).with_policy(plan).try_acquire(1).is_ok()
        })
    }

    let (load, calls) = (Load::admit(1), Calls::new(keys, u64::from));
    let ours = [
        calls.ours(load, "plain", LIVE),
        under::<1>(&calls, load),
        under::<500>(&calls, load),
        under::<10_000>(&calls, load),
    ];
    load.work(
        &format!("keyed with_policy, {keys} keys"),
        ours.into_iter().chain(calls.governors(load)),
    )
}

pub fn works() -> Vec<Work> {
    let all = &[1000, 100_000, 1_000_000, 10_000_000];
    let smaller = &all[..3];
    let new = |is_flood| thread_counts().map(move |threads| new_keys(threads, is_flood));
    [
        known_keys("u64", u64::from, all),
        known_keys("IpAddr", address, smaller),
        known_keys("8-byte strings", text::<8>, smaller),
        known_keys("32-byte strings", text::<32>, all),
        known_keys("200-byte strings", text::<200>, smaller),
        known_keys("hot key", u64::from, &[1]),
        new(false).chain(new(true)).collect(),
        vec![algorithms(70_000), algorithms(700_000)],
        [1000, 100_000, 1_000_000].map(with_policy).into(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
