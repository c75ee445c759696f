//! `pause_for`, and how a limit resumes.

mod support;

use std::time::Duration;

use fastrand::Rng;
use support::cases::answer;
use support::limits::{Limit, each_way, every_limit};
use support::model::Shape;
use support::policies::{in_exact_range, pause, up_to};
use support::{DAY, MS, NANO, SECOND, limiter, policy};
use tickgate::{Clock, KeyedLimiter, Limiter, ManualClock, Reason};

#[test]
fn a_token_bucket_resumes_with_one_call_of_any_cost_and_then_goes_at_its_rate() {
    for cost in [1, 25, 60] {
        for (limit, time) in each_way("60/min") {
            limit.pause_for(SECOND * 30);
            time.advance(SECOND * 30);
            assert_eq!(limit.try_acquire(cost).unwrap().remaining(), 0, "{limit}");
            assert_eq!(limit.wait(2), SECOND * 2, "{limit}");
        }
    }
}

#[test]
fn reservations_made_in_a_pause_start_one_by_one_at_its_end() {
    for (limit, _time) in each_way("60/min").chain(each_way("leaky_bucket 60/min")) {
        limit.pause_for(SECOND * 5);
        for turn in 0..50 {
            assert_eq!(
                answer(limit.reserve(1, DAY)),
                Ok(SECOND * (5 + turn)),
                "{limit}"
            );
        }
    }
}

#[test]
fn the_first_call_after_a_pause_gets_back_what_it_did_not_use() {
    for (limit, time) in each_way("60/min") {
        limit.pause_for(SECOND);
        time.advance(SECOND);
        limit.settle(limit.try_acquire(40).unwrap(), 10);
        let passed = (0..60).filter(|_| limit.try_acquire(1).is_ok()).count();
        assert_eq!(passed, 30, "{limit}");
    }
}

#[test]
fn reservations_made_in_a_pause_and_all_cancelled_leave_only_the_pause() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        for (limit, _time) in every_limit("10/s") {
            limit.pause_for(SECOND * 5);
            let mut grants = [3; 3].map(|cost| limit.reserve(cost, DAY).ok());
            for index in order {
                limit.refund(grants[index].take().unwrap());
            }
            assert_eq!(
                [1, 10].map(|cost| limit.wait(cost)),
                [SECOND * 5; 2],
                "{limit}: {order:?}"
            );
        }
    }
}

#[test]
fn a_refund_does_not_shorten_a_pause() {
    for (limit, _time) in every_limit("10/s") {
        let grant = limit.try_acquire(10).unwrap();
        limit.pause_for(MS * 300);
        limit.refund(grant);
        assert_eq!(
            [1, 10].map(|cost| limit.wait(cost)),
            [MS * 300; 2],
            "{limit}"
        );
    }
}

#[test]
fn a_pause_is_the_rule_as_of_its_end_where_there_is_no_burst() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = in_exact_range(rng);
        if matches!(model.shape, Shape::Token { .. }) {
            continue;
        }
        let (limiter, time) = Limit::manual(seed, &model.text());
        let mut until = Duration::ZERO;
        for step in 0..30 {
            time.advance(pause(rng, &model, MS));
            let (now, length) = (time.now(), pause(rng, &model, MS) * rng.u32(..2));
            limiter.pause_for(length);
            until = until.max(now + length);
            let (cost, max_wait) = (up_to(rng, model.max_cost()), pause(rng, &model, MS));
            let (left, context) = (until - now, format!("{}: step {step}", model.text()));
            let due = model
                .clone()
                .reserve(until, cost, Duration::ZERO)
                .unwrap_or_else(Option::unwrap)
                + left;
            assert_eq!(
                answer(limiter.peek(cost)).unwrap_or_else(Option::unwrap),
                due,
                "{context}"
            );
            let expected = max_wait
                .checked_sub(left)
                .and_then(|wait| model.reserve(until, cost, wait).ok());
            assert_eq!(
                limiter
                    .reserve(cost, max_wait)
                    .ok()
                    .map(|grant| grant.delay()),
                expected.map(|delay| delay + left),
                "{context}"
            );
        }
    }
}

#[test]
fn a_pause_beyond_the_horizon_is_not_booked_past() {
    let (limiter, _time) = limiter("fixed_window 1000000000/ms");
    limiter.pause_for(SECOND * 100);
    assert_eq!(answer(limiter.reserve(1, DAY)), Err(Some(SECOND * 40)));
}

#[test]
fn a_keys_pause_outlasts_a_flood_and_spares_other_keys() {
    let time = ManualClock::new();
    let limiter = KeyedLimiter::<u64>::with_clock(policy("10/s"), 10, time.clock()).unwrap();
    limiter.pause_for(&0, DAY);
    limiter.pause_for(&0, SECOND);
    limiter.pause_for(&1, Duration::MAX);
    for key in 2..5000 {
        time.advance(SECOND);
        limiter.try_acquire(&key, 1).unwrap();
    }
    assert_eq!(
        answer(limiter.try_acquire(&0, 1)),
        Err(Some(DAY - time.now()))
    );
    time.set(DAY);
    assert_eq!([0, 1].map(|key| limiter.available(&key)), [10, 0]);
    limiter.reset(&1);
    assert_eq!((limiter.available(&1), limiter.live_keys()), (10, 0));
}

#[test]
fn a_refund_frees_no_reservation_that_was_booked_for_the_end_of_a_pause() {
    let (limiter, _time) = support::limiter("sliding_log 1/s");
    let early = limiter.try_acquire(1).unwrap();
    limiter.pause_for(SECOND * 5);
    limiter.reserve(1, SECOND * 60).unwrap();
    limiter.refund(early);
    assert_eq!(limiter.reserve(1, SECOND * 60).unwrap().delay(), SECOND * 6);
}

#[test]
fn a_cost_that_is_too_large_is_told_what_any_other_is_in_a_pause() {
    for (limit, _time) in every_limit("10/s") {
        limit.try_acquire(4).unwrap();
        limit.pause_for(SECOND * 5);
        let denied = limit.try_acquire(11).unwrap_err();
        assert_eq!(
            (denied.reason(), denied.remaining(), denied.reset_after()),
            (Reason::CostTooLarge, 0, SECOND * 5),
            "{limit}"
        );
    }
}

#[test]
fn a_reading_from_just_before_the_end_of_a_pause_is_taken_again() {
    for text in ["aligned_window 9/s", "sliding_log 9/s", "leaky_bucket 9/s"] {
        let readings = std::sync::Mutex::new(vec![SECOND - NANO * 100, Duration::ZERO]);
        let clock = Clock::from_fn(move || readings.lock().unwrap().pop().unwrap_or(SECOND));
        let limiter = Limiter::with_clock(policy(text), clock);
        limiter.pause_for(SECOND);
        assert!(limiter.try_acquire(1).is_ok(), "{text}");
    }
}
