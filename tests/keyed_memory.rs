//! A keyed limiter's memory follows its use, by the count of a global allocator.

#[path = "support/keys.rs"]
mod keys;
mod support;

use std::collections::VecDeque;
use std::ops::Range;

use allocation_counter::measure;
use keys::{flood, keyed};
use support::policies::every_algorithm;
use support::{MS, SECOND, policy};
use tickgate::{KeyedLimiter, ManualClock};

/// How many more bytes are allocated after `work` than before it.
fn growth(work: impl FnOnce()) -> i64 {
    measure(work).bytes_current
}

/// Makes `calls` calls from each key, at least a tick apart, so that each is an entry of its own.
fn fill(limiter: &KeyedLimiter<u64>, time: &ManualClock, keys: Range<u64>, calls: u32) {
    for _ in 0..calls {
        assert_eq!(flood(limiter, keys.clone()), 0);
        time.advance(SECOND * 4);
    }
}

#[test]
fn a_hundred_thousand_histories_of_ten_calls_fit_in_60_mb() {
    for text in [
        "sliding_log 10/h",
        "sliding_log 1000000/h",
        "sliced_window 1000000/h slices 1000",
    ] {
        let peak = measure(|| {
            let (limiter, time) = keyed(text, 100_000);
            fill(&limiter, &time, 0..100_000, 10);
            assert_eq!(limiter.coarsened_histories(), 0, "{text}");
        });
        assert!(peak.bytes_max < 60_000_000, "{text}: {}", peak.bytes_max);
    }
}

#[test]
fn buckets_and_windows_take_32_bytes_a_key_even_in_a_flood() {
    for text in &every_algorithm("60/min")[..5] {
        let peak = measure(|| _ = flood(&keyed(text, 20_000).0, 0..60_000)).bytes_max;
        assert!(peak <= 32 * 20_000, "{text}: {peak}");
    }
}

#[test]
fn a_history_is_freed_when_its_slot_goes_to_another_key() {
    for text in ["sliding_log 5000/h", "sliced_window 5000/h slices 1000"] {
        let (limiter, time) = keyed(text, 200);
        let grown = growth(|| fill(&limiter, &time, 0..200, 500));
        assert!(grown > 200 * 500 * 8, "{text}: {grown}");
        let freed = -growth(|| {
            for round in 1..=50 {
                time.advance(SECOND * 7200);
                flood(&limiter, round * 200..(round + 1) * 200);
            }
        });
        assert!(freed > grown / 10 * 9, "{text}: {freed} of {grown}");
    }
}

#[test]
fn dropping_a_limiter_frees_its_histories_plans_and_floors() {
    let use_and_drop = || {
        let (limiter, time) = keyed("sliding_log 5000/h", 100);
        fill(&limiter, &time, 0..100, 50);
        for key in 0..2000 {
            let plan = policy(&format!("sliding_log {}/h", 100 + key % 20));
            limiter.key(&key).with_policy(plan).try_acquire(1).unwrap();
        }
    };
    // A thread's first call allocates a little that the thread keeps.
    use_and_drop();
    assert_eq!(growth(use_and_drop), 0);
}

#[test]
fn plans_that_no_key_uses_are_freed() {
    for (index, text) in every_algorithm("10/s").iter().enumerate() {
        let (limiter, time) = keyed(text, 100);
        // Half of the calls change one key's plan, and the rest are from keys that never return.
        let use_plans = |amounts: Range<u64>| {
            for amount in amounts {
                let plan = policy(&every_algorithm(&format!("{amount}/s"))[index]);
                limiter
                    .key(&(amount % 2 * amount))
                    .with_policy(plan)
                    .try_acquire(1)
                    .unwrap();
                time.advance(MS * 100);
            }
        };
        use_plans(100..2000);
        let grown = growth(|| use_plans(2000..12_000));
        assert!(grown < 30_000, "{text}: {grown}");
    }
}

#[test]
fn histories_stay_within_their_budget_and_the_counter_shows_it() {
    let run = |budget| {
        let (limiter, time) = keyed("sliding_log 5000/h", 200);
        let limiter = limiter.with_history_budget(budget);
        let peak = measure(|| fill(&limiter, &time, 0..200, 800)).bytes_max;
        assert!((0..200).all(|key| limiter.available(&key) == 4200));
        (peak, limiter.coarsened_histories())
    };
    let (ample, tight, none) = (run(1 << 30), run(500_000), run(0));
    assert!(ample.0 > 2_000_000 && ample.1 == 0, "{ample:?}");
    assert!(none.0 < 200 * 600 && none.1 > 0, "{none:?}");
    assert!(tight.0 < 500_000 + none.0 && tight.1 > 0, "{tight:?}");
}

#[test]
fn a_coarse_history_is_never_over_and_its_lateness_does_not_build_up() {
    for text in ["sliding_log 200/s", "sliced_window 200/s slices 500"] {
        for pace in [1, 4, 7] {
            let (limiter, time) = keyed(text, 10);
            let limiter = limiter.with_history_budget(0);
            let (mut last_second, mut passed) = (VecDeque::new(), [0; 10]);
            while time.now() < SECOND * 100 {
                last_second.retain(|&at| at + SECOND > time.now());
                if limiter.try_acquire(&1, 1).is_ok() {
                    last_second.push_back(time.now());
                    passed[time.now().as_secs() as usize / 10] += 1;
                }
                assert!(last_second.len() <= 200, "{text}");
                time.advance(MS * pace);
            }
            let exact = (10_000 / pace).min(2000);
            assert!(
                passed.iter().all(|&passed| passed > exact * 3 / 4),
                "{text}: {passed:?}"
            );
            assert!(limiter.coarsened_histories() > 0, "{text}");
            time.advance(MS * 1010);
            assert_eq!(limiter.available(&1), 200, "{text}");
        }
    }
}

#[test]
fn idle_keys_leave_the_budget_to_active_ones() {
    for capacity in [1000, 100_000] {
        let (limiter, time) = keyed("sliding_log 5000/h", capacity);
        // Twenty histories of 500 entries take about 330,000 bytes.
        let limiter = limiter.with_history_budget(500_000);
        for round in 0..10 {
            fill(&limiter, &time, round * 20..(round + 1) * 20, 500);
            time.advance(SECOND * 7200);
            assert_eq!(
                limiter.coarsened_histories(),
                0,
                "capacity {capacity}, round {round}"
            );
        }
    }
}

#[test]
fn keys_that_have_slowed_down_leave_the_budget_to_busy_ones() {
    let (limiter, time) = keyed("sliding_log 5000/h", 1000);
    let limiter = limiter.with_history_budget(500_000);
    for round in 0..10 {
        fill(&limiter, &time, round * 20..(round + 1) * 20, 500);
        for _ in 0..6 {
            time.advance(SECOND * 1800);
            flood(&limiter, 0..(round + 1) * 20);
        }
        assert_eq!(limiter.coarsened_histories(), 0, "round {round}");
    }
}
