//! Every algorithm through every way of calling it, at sizes and costs that nothing was tuned to.

use std::time::Duration;

use tickgate::{Clock, KeyedLimiter, Limiter, Policy, ShardedLimiter, all};

use super::{Load, Work, algorithm, limiter, peers};

const COST: u64 = 3;

/// Each admits three permits every few nanoseconds. A leaky bucket is empty again within one.
const AMPLE: [&str; 7] = [
    "token_bucket 7000000000/3s",
    "leaky_bucket 70000000000/s",
    "fixed_window 900000000/700ms",
    "aligned_window 900000000/700ms",
    "sliding_window 990000/1100us",
    "sliced_window 900000000/700ms slices 37",
    "sliding_log 990000/1100us",
];

/// The limiter admits all calls, or has been spent and refuses all.
fn one_limit(text: &'static str, admits: bool) -> Work {
    let load = if admits {
        Load::admit(1)
    } else {
        Load::refuse(1)
    };
    let text = if admits {
        text.to_owned()
    } else {
        format!("{} 300/366d", algorithm(text))
    };
    let policy: Policy = text.parse().unwrap();
    let spent = if admits { 0 } else { policy.max_cost() };
    let plain = move || {
        let limiter = limiter(&policy.to_string());
        limiter.try_acquire(spent).unwrap();
        limiter
    };
    let sharded = move || {
        let limiter = ShardedLimiter::with_clock(policy, Clock::monotonic());
        limiter.try_acquire(spent).unwrap();
        limiter
    };
    let keyed = move || {
        let limiter = KeyedLimiter::<u64>::with_clock(policy, 37, Clock::monotonic()).unwrap();
        (0..37).for_each(|key| _ = limiter.try_acquire(&key, spent).unwrap());
        limiter
    };
    let patience = Duration::from_millis(1);
    load.work(
        &format!(
            "matrix {} {}",
            if admits { "admit" } else { "refuse" },
            algorithm(&text)
        ),
        [
            load.contender("Limiter", plain, |limiter, _, _| {
                limiter.try_acquire(COST).is_ok()
            }),
            load.contender("ShardedLimiter", sharded, |limiter, _, _| {
                limiter.try_acquire(COST).is_ok()
            }),
            load.contender("KeyedLimiter, 37 keys", keyed, |limiter, _, call| {
                limiter.try_acquire(&(call % 37), COST).is_ok()
            }),
            load.contender(
                "two limits",
                move || [plain(), plain()],
                |[one, other], _, _| {
                    all([one.charge(COST), other.charge(COST)])
                        .try_acquire()
                        .is_ok()
                },
            ),
            load.contender(
                "acquire_blocking_within",
                plain,
                move |limiter: &Limiter, _, _| {
                    limiter.acquire_blocking_within(COST, patience).is_ok()
                },
            ),
            #[cfg(feature = "tokio")]
            load.contender("acquire_within", plain, move |limiter, _, _| {
                super::at_once(async { limiter.acquire_within(COST, patience).await.is_ok() })
            }),
            #[cfg(feature = "tower")]
            super::http::global(admits, plain),
        ],
    )
}

fn set_up() -> Work {
    let load = Load::admit(1);
    let built = |name, policy: &str, build: fn(Policy) -> bool| {
        let policy: Policy = policy.parse().unwrap();
        load.contender(name, move || policy, move |&policy, _, _| build(policy))
    };
    let parse = |name, text: &'static str| {
        load.contender(
            name,
            move || text,
            |text, _, _| text.parse::<Policy>().is_ok(),
        )
    };
    let plain = |policy| std::hint::black_box(Limiter::new(policy)).policy() == policy;
    load.work(
        "matrix set-up",
        [
            load.contender(
                "governor's direct",
                || (),
                |(), _, _| peers::governor(100).check().is_ok(),
            ),
            parse("parse a short policy", "100/s"),
            parse(
                "parse a long policy",
                "Sliced-Window 1_000_000 requests per 1h 30m, slices=90",
            ),
            built("Limiter::new, a bucket", "100/s", plain),
            built("Limiter::new, a log of 100", "sliding_log 100/s", plain),
            built(
                "Limiter::new, a log of 10,000",
                "sliding_log 10000/s",
                plain,
            ),
            built("ShardedLimiter::new", "100/s", |policy| {
                ShardedLimiter::new(policy).try_acquire(1).is_ok()
            }),
            built("KeyedLimiter::new, 1,000 keys", "100/s", |policy| {
                KeyedLimiter::<u64>::new(policy, 1000).is_ok()
            }),
            built("KeyedLimiter::new, 1,000,000 keys", "100/s", |policy| {
                KeyedLimiter::<u64>::new(policy, 1_000_000).is_ok()
            }),
        ],
    )
}

pub fn works() -> Vec<Work> {
    let one_limit = [true, false]
        .into_iter()
        .flat_map(|admits| AMPLE.map(|text| one_limit(text, admits)));
    one_limit.chain([set_up()]).collect()
}
