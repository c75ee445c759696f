//! Decisions allocate nothing unless a log's history grows, by the count of a global allocator.

mod support;

use std::hint::black_box;
use std::time::Duration;

use allocation_counter::measure;
use support::policies::every_algorithm;
use support::{MS, limiter, policy};
use tickgate::{KeyedLimiter, Limiter, ShardedLimiter, all};

fn has_history(text: &str) -> bool {
    text.starts_with("sliced") || text.starts_with("sliding_log")
}

#[test]
fn the_allocator_counts() {
    assert_eq!(measure(|| drop(black_box(Box::new(1)))).count_total, 1);
}

#[test]
fn limiter_decides_without_allocating_once_its_history_has_grown() {
    for text in every_algorithm("20/s") {
        let (manual, time) = limiter(&text);
        let real = Limiter::new(manual.policy());
        // The real clock would let a history grow at any time.
        let limiters = &[&manual, &real][..if has_history(&text) { 1 } else { 2 }];
        let traffic = || {
            for call in 0..3000 {
                for limiter in limiters {
                    _ = black_box(
                        limiter
                            .try_acquire(call % 23)
                            .map_err(|denied| denied.retry_after()),
                    );
                    _ = black_box(
                        limiter
                            .reserve(1, Duration::from_secs(1))
                            .map(|grant| grant.remaining()),
                    );
                    black_box(limiter.available());
                }
                time.advance(MS * 70);
            }
        };
        let first = measure(traffic).count_total;
        // A history doubles as it grows, so it soon has all the room that it needs.
        assert!(
            first <= if has_history(&text) { 40 } else { 0 },
            "{text}: {first}"
        );
        assert_eq!(measure(traffic).count_total, 0, "{text}");
    }
}

#[test]
fn keys_and_budgets_decide_without_allocating_in_a_full_table_too() {
    for text in every_algorithm("20/s")
        .into_iter()
        .filter(|text| !has_history(text))
    {
        let (whole, time) = limiter(&text);
        let keyed = KeyedLimiter::<u64>::with_clock(policy(&text), 50, time.clock()).unwrap();
        // A window's first refund allocates the locks that refunds take.
        whole.refund(whole.try_acquire(1).unwrap());
        keyed.refund(&0, keyed.try_acquire(&0, 1).unwrap());
        let allocations = measure(|| {
            for key in 0..5000 {
                time.advance(MS * u32::from(key % 5 == 0));
                if let Ok([first, second]) =
                    all([keyed.charge(&key, 5), whole.charge(1)]).try_acquire()
                {
                    keyed.settle(&key, first, 4);
                    whole.refund(second);
                }
                black_box(keyed.take_up_to(&(key / 2), 3).is_ok());
            }
        });
        assert_eq!(allocations.count_total, 0, "{text}");
        assert!(keyed.overflowed_calls() > 0, "{text}");
    }
}

#[test]
fn sharded_allocates_nothing_after_a_threads_first_call() {
    for text in ["1000000/s", "fixed_window 100/s"] {
        let limiter = ShardedLimiter::new(policy(text));
        limiter.try_acquire(1).unwrap();
        let allocations =
            measure(|| (0..2_000_000).for_each(|_| _ = black_box(limiter.try_acquire(1))));
        assert_eq!(allocations.count_total, 0, "{text}");
    }
}

#[test]
fn a_table_takes_at_most_32_bytes_a_key() {
    for capacity in [1000, 1234, 65_536, 1_000_000] {
        let bytes = measure(|| {
            drop(black_box(KeyedLimiter::<String>::new(
                policy("1/s"),
                capacity,
            )))
        })
        .bytes_max;
        assert!(bytes <= 32 * capacity as u64, "{bytes} for {capacity}");
    }
}

#[test]
fn memory_does_not_grow_with_changes() {
    let (limiter, _time) = limiter("sliding_log 500/s");
    let peak = |changes| {
        let change = |step| {
            limiter
                .set_policy(policy(&format!("sliding_log {}/s", 400 + step % 2)))
                .unwrap()
        };
        measure(|| (0..changes).for_each(change)).bytes_current
    };
    assert!(peak(10) > 0);
    assert_eq!(peak(1000), 0);
}
