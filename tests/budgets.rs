//! The small operations: `peek`, `take_up_to`, `lower_to`, `starting_at` and `reset`.

mod support;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use support::cases::answer;
use support::model::Shape;
use support::policies::{cost, in_exact_range, pause, up_to};
use support::{DAY, MS, NANO, SECOND, limiter, policy};
use tickgate::{KeyedLimiter, Limiter, ManualClock};

#[test]
fn a_reset_opens_a_ring_that_the_next_ticks_reservation_has_filled() {
    let (limiter, time) = limiter("sliding_log 3/s");
    for _ in 0..3 {
        limiter.try_acquire(1).unwrap();
        time.advance(MS);
    }
    time.set(SECOND - NANO);
    limiter.reserve(1, DAY).unwrap();
    limiter.reset();
    assert_eq!(limiter.available(), 3);
}

#[test]
fn a_slot_that_was_reset_past_its_reservations_takes_the_next_keys_level() {
    let time = ManualClock::new();
    let limiter = KeyedLimiter::<u64>::with_clock(policy("sliding_log 10/s"), 1, time.clock())
        .unwrap()
        .starting_at(3);
    for key in 0..200 {
        assert_eq!(limiter.try_acquire(&key, 1).unwrap().remaining(), 2);
        (0..3).for_each(|_| _ = limiter.reserve(&key, 10, DAY).unwrap());
        limiter.reset(&key);
    }
}

#[test]
fn a_reset_ends_every_reservation_and_debt() {
    for seed in 0..700 {
        let rng = &mut Rng::with_seed(seed);
        let mut fresh = in_exact_range(rng);
        if seed % 2 == 0 && !fresh.is_bucket() {
            fresh.amount = up_to(rng, 5);
        }
        let (limiter, time) = limiter(&fresh.text());
        for round in 0..3 {
            for _ in 0..up_to(rng, 30) {
                _ = limiter.reserve(cost(rng, &fresh), DAY);
            }
            limiter.settle(
                limiter.try_acquire(0).unwrap(),
                fresh.max_cost() * rng.u64(..4),
            );
            time.advance(pause(rng, &fresh, MS));
            limiter.reset();
            limiter.refund(limiter.try_acquire(1).unwrap());
            let mut model = fresh.clone();
            for step in 0..10 {
                let (now, cost, context) = (
                    time.now(),
                    cost(rng, &fresh),
                    format!("seed {seed}: {round}, {step}"),
                );
                assert_eq!(
                    limiter.peek(0).unwrap().reset_after(),
                    model.reset_after(now),
                    "{context}"
                );

                assert_eq!(
                    answer(limiter.try_acquire(cost)),
                    model.reserve(now, cost, Duration::ZERO),
                    "{context}"
                );
                time.advance(pause(rng, &fresh, MS));
            }
        }
    }
}

#[test]
fn a_log_that_was_reset_past_its_reservations_keeps_its_times_through_a_change() {
    let (limiter, time) = limiter("sliding_log 2/s");
    (0..20).for_each(|_| _ = limiter.reserve(1, DAY).unwrap());
    limiter.reset();
    for _ in 0..2 {
        time.advance(MS * 100);
        limiter.try_acquire(1).unwrap();
    }
    limiter.set_policy(policy("sliding_log 3/s")).unwrap();
    assert_eq!(
        [2, 3].map(|cost| answer(limiter.peek(cost))),
        [900, 1000].map(|wait| Err(Some(MS * wait)))
    );
}

#[test]
fn a_clock_that_panics_leaves_refunds_and_resets_working() {
    let countdown = Arc::new(AtomicU64::new(0));
    let clock = support::failing_clock(countdown.clone(), ManualClock::new().clock());
    let limiter = Limiter::with_clock(policy("10/s"), clock);
    let fails = |work: &mut dyn FnMut()| {
        countdown.store(1, Ordering::SeqCst);
        std::panic::catch_unwind(AssertUnwindSafe(work)).is_err()
    };
    let mut grant = limiter.try_acquire(4).ok();
    assert!(fails(&mut || limiter.refund(grant.take().unwrap())) && fails(&mut || limiter.reset()));
    limiter.reset();
    limiter.refund(limiter.try_acquire(4).unwrap());
    assert_eq!(limiter.available(), 10);
}

#[test]
fn peek_take_up_to_lower_to_and_reset_follow_the_model() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let fresh = in_exact_range(rng);
        let (mut model, level) = (fresh.clone(), rng.u64(..=fresh.max_cost() + 1));
        let (limiter, time) = limiter(&model.text());
        let limiter = limiter.starting_at(level);
        // A leaky bucket has no permits in hand to lower.
        let lowers = u64::from(!matches!(model.shape, Shape::Leaky { .. }));
        model.record(
            Duration::ZERO,
            lowers * model.max_cost().saturating_sub(level),
        );
        for step in 0..30 {
            time.advance(pause(rng, &model, MS));
            let (now, number) = (time.now(), cost(rng, &model));
            let (there, context) = (
                model.available(now),
                format!("{}: step {step}", model.text()),
            );
            assert_eq!(
                answer(limiter.peek(number)),
                model.clone().reserve(now, number, Duration::ZERO),
                "{context}"
            );
            if rng.bool() {
                let taken = limiter.take_up_to(number).ok().map(|grant| grant.cost());
                assert_eq!(
                    taken,
                    (there > 0 || number == 0).then(|| there.min(number)),
                    "{context}"
                );
                model.record(now, there.min(number));
            } else if step < 29 {
                limiter.lower_to(number);
                model.record(now, lowers * there.saturating_sub(number));
            } else {
                limiter.reset();
                model = fresh.clone();
            }
            assert_eq!(limiter.available(), model.available(now), "{context}");
        }
    }
}

#[test]
fn every_key_starts_at_the_given_level() {
    for text in ["10/s", "fixed_window 10/s", "sliding_log 10/s"] {
        let time = ManualClock::new();
        let limiter = KeyedLimiter::<u64>::with_clock(policy(text), 100, time.clock())
            .unwrap()
            .starting_at(3);
        assert!(
            (0..50).all(|key| limiter.try_acquire(&key, 1).unwrap().remaining() == 2),
            "{text}"
        );
        limiter.reset(&70);
        assert_eq!(limiter.available(&70), 10, "{text}");
        time.advance(SECOND);
        assert_eq!(limiter.available(&99), 10, "{text}");
    }
}
