//! `KeyedLimiter`: exact up to its capacity, bounded beyond it, and never forgiving.

mod support;

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::net::IpAddr;

use fastrand::Rng;
use foldhash::quality::FixedState;
use support::cases::answer;
use support::policies::{every_algorithm, up_to};
use support::{MS, SECOND, on_threads, policy};
use tickgate::{KeyedLimiter, Limiter, ManualClock};

/// With a fixed hasher, so that every run is the same.
fn keyed(
    text: &str,
    capacity: usize,
) -> (KeyedLimiter<u64, impl BuildHasher + use<>>, ManualClock) {
    let time = ManualClock::new();
    let limiter = KeyedLimiter::with_clock(policy(text), capacity, time.clock()).unwrap();
    (limiter.with_hasher(FixedState::with_seed(1)), time)
}

#[test]
fn each_key_gets_the_answers_of_a_limiter_of_its_own_while_slots_change_hands() {
    for text in every_algorithm("5/s") {
        let rng = &mut Rng::with_seed(2);
        let (limiter, time) = keyed(&text, 100);
        let mut own = HashMap::new();
        for step in 0..60_000 {
            time.advance(MS * rng.u32(..30));
            let key = step / 20 + up_to(rng, 30);
            let own = own
                .entry(key)
                .or_insert_with(|| Limiter::with_clock(policy(&text), time.clock()));
            let (cost, max_wait) = (rng.u64(..7), MS * 700 * rng.u32(..2));
            assert_eq!(
                limiter.available(&key),
                own.available(),
                "{text}: step {step}"
            );
            assert_eq!(
                answer(limiter.reserve(&key, cost, max_wait)),
                answer(own.reserve(cost, max_wait)),
                "{text}: step {step}"
            );
        }
        assert_eq!(limiter.overflowed_calls(), 0, "{text}");
    }
}

#[test]
fn fewer_than_one_key_in_a_million_overflows_at_full_capacity() {
    let (mut keys, mut overflowed) = (0, 0);
    for capacity in [1, 7, 23, 100, 1000, 50_000] {
        // A key leaves for each that comes, so the table stays exactly full.
        let (limiter, time) = keyed(&format!("token_bucket 1/{capacity}ms"), capacity);
        for key in 0..500_000 {
            _ = limiter.try_acquire(&key, 1);
            time.advance(MS);
        }
        assert!(limiter.live_keys().abs_diff(capacity - 1) <= 1);
        (keys, overflowed) = (keys + 500_000, overflowed + limiter.overflowed_calls());
    }
    assert!(overflowed * 1_000_000 < keys, "{overflowed} of {keys}");
}

#[test]
fn a_flood_of_new_keys_forgives_nobody() {
    for text in every_algorithm("3/h") {
        let (limiter, _time) = keyed(&text, 200);
        (0..200).for_each(|key| _ = limiter.try_acquire(&key, 3).unwrap());
        let admitted = (200..20_000)
            .filter(|key| limiter.try_acquire(key, 1).is_ok())
            .count();
        assert!(
            (0..200).all(|key| limiter.try_acquire(&key, 1).is_err()),
            "{text}"
        );
        assert!(
            (100..400).contains(&admitted) && limiter.overflowed_calls() > 19_000,
            "{text}"
        );
    }
}

#[test]
fn no_key_is_over_while_keys_move_between_overflow_and_slots() {
    for text in every_algorithm("4/s") {
        let rng = &mut Rng::with_seed(3);
        let (limiter, time) = keyed(&text, 30);
        let mut times: HashMap<_, Vec<_>> = HashMap::new();
        for _ in 0..100_000 {
            time.advance(MS * u32::from(rng.u8(..3) == 0));
            let key = up_to(rng, 3000);
            if limiter.try_acquire(&key, 1).is_ok() {
                times.entry(key).or_default().push(time.now());
            }
        }
        let most = policy(&text).allowance(SECOND) as usize;
        let is_within = |times: &Vec<_>| {
            times
                .windows(most + 1)
                .all(|run| run[most] >= run[0] + SECOND)
        };
        assert!(
            times.values().all(is_within) && limiter.overflowed_calls() > 1000,
            "{text}"
        );
    }
}

#[test]
fn a_key_that_gets_a_slot_starts_from_its_overflow_limiter() {
    for text in [
        "token_bucket 10/s",
        "fixed_window 10/s",
        "sliding_log 10/s",
        "sliced_window 10/s slices 1000",
    ] {
        let (limiter, time) = keyed(text, 1);
        let slots = (0..)
            .find(|key| limiter.try_acquire(key, 1).is_ok() && limiter.overflowed_calls() > 0)
            .unwrap();
        (0..1000).for_each(|key| _ = limiter.try_acquire(&(key + slots), 0));
        time.advance(MS * 90);
        let last = (1000..)
            .find(|key| limiter.try_acquire(key, 1).is_ok() && limiter.available(key) < 9)
            .unwrap();
        time.advance(MS * 960);
        limiter
            .try_acquire(&last, limiter.available(&last) - 2)
            .unwrap();
        let overflowed = limiter.overflowed_calls();
        assert_eq!(
            limiter.try_acquire(&last, 1).unwrap().remaining(),
            1,
            "{text}"
        );
        assert_eq!(limiter.overflowed_calls(), overflowed, "{text}");
    }
}

#[test]
fn idle_keys_free_their_slots_with_no_sweep() {
    for text in every_algorithm("1/s") {
        let (limiter, time) = keyed(&text, 500);
        for round in 0..20 {
            assert!(
                (0..500).all(|key| limiter.try_acquire(&(round * 500 + key), 1).is_ok()),
                "{text}"
            );
            assert_eq!(limiter.live_keys(), 500, "{text}");
            time.advance(SECOND * 2);
            assert_eq!(limiter.live_keys(), 0, "{text}");
        }
    }
}

#[test]
fn threads_that_meet_new_keys_together_share_one_state_for_each() {
    for text in every_algorithm("1/s") {
        let (limiter, time) = keyed(&text, 5000);
        for round in 0..6 {
            let keys = round * 5000..(round + 1) * 5000;
            let admitted = on_threads(4, |_| {
                keys.clone()
                    .filter(|key| limiter.try_acquire(key, 1).is_ok())
                    .count()
            });
            assert_eq!(
                (admitted.iter().sum::<usize>(), limiter.live_keys()),
                (5000, 5000),
                "{text}"
            );
            time.advance(SECOND * 2);
        }
    }
}

#[test]
fn looking_takes_no_slot_and_reset_restores_one_key() {
    for text in every_algorithm("5/h") {
        let (limiter, _time) = keyed(&text, 10);
        assert!(
            limiter.available(&1) == 5
                && limiter.peek(&2, 5).is_ok()
                && limiter.try_acquire(&3, 6).is_err()
        );
        assert_eq!(limiter.live_keys(), 0, "{text}");
        (1..=2).for_each(|key| _ = limiter.try_acquire(&key, 5).unwrap());
        limiter.reset(&1);
        assert_eq!([1, 2].map(|key| limiter.available(&key)), [5, 0], "{text}");
    }
}

#[test]
fn a_key_without_a_slot_can_be_looked_at_and_settled() {
    let (limiter, _time) = keyed("token_bucket 5/h", 1);
    limiter.settle(&0, limiter.try_acquire(&0, 0).unwrap(), 2);
    assert_eq!(limiter.available(&0), 3);
    (1..100).for_each(|key| _ = limiter.try_acquire(&key, 5));
    let overflowed = limiter.overflowed_calls();
    assert_eq!(
        (limiter.available(&100), limiter.overflowed_calls()),
        (0, overflowed)
    );
    assert!(limiter.try_acquire(&100, 1).is_err());
    assert_eq!(limiter.overflowed_calls(), overflowed + 1);
}

#[test]
fn a_key_that_was_paused_without_a_slot_stays_paused_when_slots_come_free() {
    let (limiter, time) = keyed("10/s", 1);
    (0..100).for_each(|key| _ = limiter.try_acquire(&key, 1));
    limiter.pause_for(&100, SECOND * 60);
    time.advance(SECOND * 10);
    assert_eq!(answer(limiter.try_acquire(&100, 1)), Err(Some(SECOND * 50)));
}

#[test]
fn resetting_a_key_without_a_slot_forgives_no_other() {
    let (limiter, _time) = keyed("token_bucket 1/h", 1);
    let refused: Vec<_> = (0..500)
        .filter(|key| limiter.try_acquire(key, 1).is_err())
        .collect();
    limiter.reset(refused.last().unwrap());
    assert!((0..500).all(|key| limiter.available(&key) == 0));
}

#[test]
fn a_slot_whose_reservations_were_cancelled_is_not_given_away() {
    for text in ["sliding_window 10/s", "sliding_log 10/s"] {
        let (limiter, time) = keyed(text, 10);
        let grants: Vec<_> = (0..5)
            .map(|_| limiter.reserve(&1, 10, SECOND * 60).unwrap())
            .collect();
        grants
            .into_iter()
            .skip(1)
            .for_each(|grant| limiter.refund(&1, grant));
        time.advance(SECOND * 2);
        assert_eq!(limiter.live_keys(), 1, "{text}");
    }
}

#[test]
fn keys_are_borrowed() {
    let names = KeyedLimiter::<String>::new(policy("1/h burst 1"), 10).unwrap();
    assert!(
        names.try_acquire("ada", 1).is_ok() && names.try_acquire(&"ada".to_owned(), 1).is_err()
    );
    let addresses = KeyedLimiter::<IpAddr>::new(policy("1/h burst 1"), 10).unwrap();
    assert!(
        addresses
            .try_acquire(&IpAddr::from([127, 0, 0, 1]), 1)
            .is_ok()
    );
}

#[test]
fn an_absurd_size_is_refused_with_the_cure() {
    let error = |text, capacity| {
        KeyedLimiter::<u64>::new(policy(text), capacity)
            .unwrap_err()
            .to_string()
    };
    assert!(error("1/s", 0).contains("from 1 to"));
    assert!(error("1/s", usize::MAX).contains("from 1 to"));
    let log = error("sliding_log 10000/s", 1_000_000);
    assert!(
        log.contains("262176 bytes in each") && log.contains("sliding_window"),
        "{log}"
    );
}
