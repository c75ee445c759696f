//! `Limiter` as a service calls it: from a function of its own, after a change, and between other
//! work.

use std::hint::black_box;
use std::time::{Duration, Instant};

use governor::clock::QuantaInstant;
use governor::{DefaultDirectRateLimiter, NotUntil};
use tickgate::{Denied, Grant, Limiter, all};

use super::exact::{AMPLE, ours, spent};
use super::{Load, WORK_ALONE, Work, limiter, peers, thread_counts};

fn ample_governor() -> DefaultDirectRateLimiter {
    peers::governor(1_000_000_000)
}

/// The call goes through a pointer that the compiler cannot see, so the whole answer is built.
fn not_inlined(
    load: Load,
    name: &str,
    governor: fn() -> DefaultDirectRateLimiter,
    tickgate: fn() -> Limiter,
) -> Work {
    type Check = fn(&DefaultDirectRateLimiter) -> Result<(), NotUntil<QuantaInstant>>;
    type TryAcquire = fn(&Limiter) -> Result<Grant, Denied>;
    load.work(
        &format!("hot path not inlined, {name}"),
        [
            load.contender("governor", governor, |peer, _, _| {
                black_box::<Check>(|peer| peer.check())(peer).is_ok()
            }),
            load.contender("tickgate", tickgate, |limiter, _, _| {
                black_box::<TryAcquire>(|limiter| limiter.try_acquire(1))(limiter).is_ok()
            }),
        ],
    )
}

fn against_the_bucket() -> Work {
    let load = Load::admit(1);
    let bucket = || limiter(AMPLE[0]);
    let changed = || {
        let limiter = limiter("900000000/s");
        limiter.set_policy(AMPLE[0].parse().unwrap()).unwrap();
        limiter
    };
    load.work(
        "hot path against the bucket",
        [
            ours(load, "token_bucket", bucket),
            load.contender("governor", ample_governor, |peer, _, _| {
                peer.check().is_ok()
            }),
            ours(load, "after set_policy", changed),
            ours(load, "aligned_window, default clock", || {
                Limiter::new(AMPLE[2].parse().unwrap())
            }),
            #[cfg(feature = "calendar")]
            ours(load, "calendar_window, default clock", || {
                Limiter::new(
                    "calendar_window 1000000000000/month zone Europe/Berlin"
                        .parse()
                        .unwrap(),
                )
            }),
            load.contender(
                "two limits",
                move || [bucket(), bucket()],
                |[one, other], _, _| all([one.charge(1), other.charge(1)]).try_acquire().is_ok(),
            ),
            load.contender("try_acquire and refund", bucket, |limiter, _, _| {
                let answer = limiter.try_acquire(1);
                answer.map(|grant| limiter.refund(grant)).is_ok()
            }),
        ],
    )
}

/// Arithmetic that touches no shared memory. It always returns true.
#[inline(never)]
fn compute(steps: u64, seed: u64) -> bool {
    (0..steps).fold(seed, |x, _| black_box(x.wrapping_pow(4) | 1)) != 0
}

/// How many steps of `compute` take this long, going by the best of a few tries.
fn steps_in(time: Duration) -> u64 {
    const STEPS: u64 = 50;
    const CALLS: u64 = 2000;
    let attempt = |_| {
        let start = Instant::now();
        assert!((0..CALLS).all(|call| compute(black_box(STEPS), call)));
        start.elapsed()
    };
    let best = (0..20).map(attempt).min().unwrap();
    ((STEPS * CALLS) as f64 * time.div_duration_f64(best)).ceil() as u64
}

/// Contention that is heavy but is not all that the threads do, where backing off can cost.
fn between_other_work(nanos: u64) -> Work {
    let load = Load::admit(thread_counts().last().unwrap());
    let steps = steps_in(Duration::from_nanos(nanos));
    load.work(
        &format!("hot path between {nanos} ns of work"),
        [
            load.contender("governor", ample_governor, move |peer, _, call| {
                compute(steps, call) && peer.check().is_ok()
            }),
            load.contender(
                "tickgate",
                || limiter(AMPLE[0]),
                move |limiter, _, call| compute(steps, call) && limiter.try_acquire(1).is_ok(),
            ),
            load.contender(WORK_ALONE, || (), move |(), _, call| compute(steps, call)),
        ],
    )
}

pub fn works() -> Vec<Work> {
    vec![
        not_inlined(Load::admit(1), "admit", ample_governor, || {
            limiter(AMPLE[0])
        }),
        not_inlined(Load::refuse(1), "refuse", peers::spent_governor, || {
            spent("token_bucket 100/366d")
        }),
        against_the_bucket(),
        between_other_work(100),
        between_other_work(500),
    ]
}
