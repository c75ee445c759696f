//! `ShardedLimiter`: never over in any span, and at least 99% under overload.

mod support;

use std::sync::mpsc;

use fastrand::Rng;
use support::cases::answer;
use support::policies::{every_algorithm, up_to};
use support::{MS, NANO, SECOND, limiter, on_threads, policy};
use tickgate::{ManualClock, ShardedLimiter};

fn sharded(text: &str) -> (ShardedLimiter, ManualClock) {
    let time = ManualClock::new();
    (ShardedLimiter::with_clock(policy(text), time.clock()), time)
}

/// Calls until `most` have passed or one is refused, and tells how many permits that was.
fn take(limiter: &ShardedLimiter, cost: u64, most: u64) -> u64 {
    cost * (0..most)
        .take_while(|_| limiter.try_acquire(cost).is_ok())
        .count() as u64
}

/// Gives `script` a way to [`take`] on any of `count` threads that stay alive between turns.
fn with_threads<T>(
    limiter: &ShardedLimiter,
    count: usize,
    script: impl FnOnce(&dyn Fn(usize, u64, u64) -> u64) -> T,
) -> T {
    std::thread::scope(|scope| {
        let (report, reports) = mpsc::channel();
        let spawn = |_| {
            let ((order, orders), report) = (mpsc::channel(), report.clone());
            scope.spawn(move || {
                orders
                    .iter()
                    .try_for_each(|(cost, most)| report.send(take(limiter, cost, most)))
            });
            order
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        script(&|thread, cost, most| {
            threads[thread].send((cost, most)).unwrap();
            reports.recv().unwrap()
        })
    })
}

#[test]
fn no_span_is_over_however_long_leases_are_kept() {
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let (amount, burst) = (up_to(rng, 1_000_000), rng.u64(1000..40_000));
        let (limiter, time) = sharded(&format!("{amount}/s burst {burst}"));
        let refill =
            policy(&format!("{amount}/s")).rate().unwrap().period() * burst as u32 / amount as u32;
        let admitted: Vec<_> = with_threads(&limiter, 5, |take| {
            let turn = |_| {
                if rng.u8(..3) == 0 {
                    time.advance(NANO + refill * rng.u32(..=20) / 10);
                }
                let cost = if rng.u8(..20) == 0 {
                    burst - rng.u64(..9)
                } else {
                    rng.u64(..4)
                };
                let most = up_to(rng, burst);
                (time.now(), take(rng.usize(..5), cost, most))
            };
            (0..120).map(turn).collect()
        });
        for (first, &(start, _)) in admitted.iter().enumerate() {
            let mut sum = 0;
            for &(end, permits) in &admitted[first..] {
                sum += permits;
                assert!(
                    sum <= limiter.policy().allowance(end - start),
                    "seed {seed}: {sum} from {start:?} to {end:?}"
                );
            }
        }
    }
}

#[test]
fn a_lease_spent_after_the_bucket_has_refilled_comes_out_of_the_burst() {
    let (limiter, time) = sharded("1000000/s");
    with_threads(&limiter, 2, |take| {
        // Enough calls to fill the lease cache too.
        take(0, 1, 200_500);
        time.advance(SECOND * 10);
        let (other, sleeper) = (take(1, 1, u64::MAX), take(0, 1, u64::MAX));
        assert!(sleeper > 0, "the sleeper held no lease");
        assert!(
            (995_000..=1_000_000).contains(&(other + sleeper)),
            "{other} + {sleeper}"
        );
    });
}

/// Runs `round` after each of 20 steps of the clock, and compares the total with the allowance.
fn admits_99_percent(limiter: &ShardedLimiter, time: &ManualClock, mut round: impl FnMut() -> u64) {
    let mut admitted = round();
    for _ in 0..20 {
        let allowance = limiter.policy().allowance(time.now());
        assert!(
            (allowance * 99 / 100..=allowance).contains(&admitted),
            "{admitted} of {allowance}"
        );
        time.advance(MS * 100);
        admitted += round();
    }
}

#[test]
fn a_call_that_books_nothing_does_not_forget_a_spent_lease() {
    let (limiter, time) = sharded("100000/s");
    take(&limiter, 1, 5000);
    limiter.try_acquire(0).unwrap();
    time.advance(SECOND * 10);
    let held = limiter.try_acquire(1).unwrap().cost() + take(&limiter, 1, 20);
    limiter.try_acquire(0).unwrap();
    assert!(held + take(&limiter, 1, u64::MAX) <= 100_000);
}

#[test]
fn overload_on_64_threads_admits_99_percent() {
    let (limiter, time) = sharded("500000/s");
    admits_99_percent(&limiter, &time, || {
        on_threads(64, |_| take(&limiter, 1, u64::MAX)).iter().sum()
    });
}

#[test]
fn one_busy_thread_among_idle_ones_admits_99_percent() {
    let (limiter, time) = sharded("500000/s");
    with_threads(&limiter, 64, |take| {
        let mut idle: u64 = (1..64).map(|thread| take(thread, 1, 3000)).sum();
        admits_99_percent(&limiter, &time, || {
            std::mem::take(&mut idle) + take(0, 1, u64::MAX)
        });
    });
}

#[test]
fn threads_that_come_and_go_admit_99_percent() {
    let (limiter, time) = sharded("500000/s burst 200000");
    let brief = || {
        on_threads(2, |_| take(&limiter, 1, 700))
            .iter()
            .sum::<u64>()
    };
    admits_99_percent(&limiter, &time, || {
        std::iter::repeat_with(brief)
            .take_while(|&taken| taken > 0)
            .sum()
    });
}

#[test]
fn a_thread_that_alternates_between_limiters_admits_99_percent_of_each() {
    let limiters = [sharded("1000000/s").0, sharded("1000000/s").0];
    let mut admitted = [0; 2];
    for turn in 0..22_000 {
        admitted[turn % 2] += take(&limiters[turn % 2], 1, 100);
    }
    assert!(
        admitted
            .iter()
            .all(|sum| (990_000..=1_000_000).contains(sum)),
        "{admitted:?}"
    );
}

#[test]
fn one_thread_gets_the_whole_burst_and_true_answers() {
    let (limiter, time) = sharded("1000/s burst 400000");
    for left in (0..400_000).rev() {
        assert_eq!(limiter.try_acquire(1).unwrap().remaining(), left);
    }
    assert_eq!(answer(limiter.try_acquire(3)), Err(Some(MS * 3)));
    assert_eq!(answer(limiter.try_acquire(400_001)), Err(None));
    time.advance(MS * 3);
    assert_eq!(limiter.try_acquire(0).unwrap().remaining(), 3);
    assert_eq!(limiter.try_acquire(3).unwrap().cost(), 3);
}

#[test]
fn the_whole_burst_passes_at_once_though_an_idle_thread_holds_a_lease() {
    let (limiter, time) = sharded("1000000/s");
    with_threads(&limiter, 1, |take| {
        take(0, 1, 5000);
        time.advance(SECOND * 10);
        let wait = limiter
            .try_acquire(1_000_000)
            .unwrap_err()
            .retry_after()
            .unwrap();
        assert!(wait <= MS * 5, "{wait:?}");
        time.advance(wait);
        limiter.try_acquire(1_000_000).unwrap();
        assert_eq!(take(0, 1, 1), 0);
    });
}

#[test]
fn policies_without_leases_answer_like_the_limiter() {
    let texts = every_algorithm("150/s")
        .into_iter()
        .chain(["blocked".into(), "unlimited".into()]);
    for text in texts {
        let rng = &mut Rng::with_seed(1);
        let ((sharded, time), (exact, exact_time)) = (sharded(&text), limiter(&text));
        for _ in 0..2000 {
            time.advance(MS * rng.u32(..50));
            exact_time.set(time.now());
            assert_eq!(sharded.available(), exact.available(), "{text}");
            let cost = up_to(rng, 160) - 1;
            assert_eq!(
                answer(sharded.try_acquire(cost)),
                answer(exact.try_acquire(cost)),
                "{text}"
            );
        }
    }
}

#[test]
fn leases_follow_a_change_at_once_and_create_nothing() {
    let (limiter, _time) = sharded("1000000/s");
    with_threads(&limiter, 1, |take| {
        let before = take(0, 1, 200_000);
        limiter.set_policy(policy("unlimited")).unwrap();
        assert_eq!(take(0, 1000, 200_000), 200_000_000);
        limiter.set_policy(policy("blocked")).unwrap();
        assert_eq!(take(0, 1, 1), 0);
        limiter.set_policy(policy("500000/s")).unwrap();
        assert!((495_000..=500_000).contains(&(before + take(0, 1, u64::MAX))));
    });
}

#[test]
fn a_refusal_has_the_exact_wait_and_ends_with_a_change() {
    let (limiter, time) = sharded("1/s burst 1");
    limiter.try_acquire(1).unwrap();
    for elapsed in 0..100 {
        time.set(MS * elapsed);
        let wait = SECOND - time.now();
        assert_eq!(answer(limiter.try_acquire(1)), Err(Some(wait)));
    }
    limiter.set_policy(policy("1/s burst 2")).unwrap();
    limiter.try_acquire(1).unwrap();
}

#[test]
fn available_counts_this_threads_lease_and_takes_nothing() {
    let (limiter, _time) = sharded("1000000/s");
    let mut left = 1_000_000;
    // The last run is long enough to fill the lease cache.
    for calls in [0, 1, 5000, 200_001] {
        left -= take(&limiter, 1, calls);
        assert_eq!(limiter.available(), left);
    }
    assert_eq!(take(&limiter, 1, u64::MAX), left);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn available_leaves_out_other_threads_leases() {
    let (limiter, time) = sharded("1000000/s");
    with_threads(&limiter, 1, |take_elsewhere| {
        take_elsewhere(0, 1, 5000);
        time.advance(SECOND * 10);
        let available = limiter.available();
        assert!((990_000..1_000_000).contains(&available), "{available}");
        assert_eq!(take(&limiter, 1, u64::MAX), available);
    });
}

#[test]
fn available_follows_a_change_of_policy() {
    let (limiter, _time) = sharded("1000000/s");
    for (text, available) in [("unlimited", u64::MAX), ("blocked", 0)] {
        take(&limiter, 1, 5000);
        limiter.set_policy(policy(text)).unwrap();
        assert_eq!(limiter.available(), available);
    }
}
