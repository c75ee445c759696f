//! Refunds, settling, and the small operations.

mod support;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fastrand::Rng;
use support::cases::answer;
use support::model::Shape;
use support::policies::{cost, every_algorithm, in_exact_range, pause, up_to};
use support::{DAY, MS, NANO, SECOND, limiter, on_threads, policy};
use tickgate::{Clock, KeyedLimiter, Limiter, ManualClock, all};

#[test]
fn a_refund_never_leaves_more_than_had_the_call_not_been_made() {
    let (mut came_back, mut could_have) = (0, 0);
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = in_exact_range(rng);
        let (limiter, time) = limiter(&model.text());
        let mut grants = Vec::new();
        for step in 0..50 {
            time.advance(MS * (pause(rng, &model, MS).as_millis() as u32 / 8));
            let now = time.now();
            if rng.bool() || grants.is_empty() {
                let (cost, max_wait) = (
                    up_to(rng, model.max_cost()),
                    model.period * 3 * u32::from(seed % 3 == 0),
                );
                if let Ok(grant) = limiter.reserve(cost, max_wait) {
                    grants.push((model.record(now + grant.delay(), cost), grant));
                }
            } else {
                let (booking, grant) = grants.swap_remove(rng.usize(..grants.len()));
                let (true_cost, before) =
                    (rng.u64(..grant.cost()) * rng.u64(..2), limiter.available());
                limiter.settle(grant, true_cost);
                model.amend(booking, true_cost);
                came_back += u64::from(limiter.available() > before);
                could_have += u64::from(model.available(now) > before);
            }
            // A window stays where its first call put it, so only its count has a counterfactual.
            if model.shape != Shape::Fixed && seed % 3 != 0 {
                assert!(
                    limiter.available() <= model.available(now),
                    "{}: seed {seed}, step {step}",
                    model.text()
                );
            }
        }
        assert!(model.is_never_over(), "{}: seed {seed}", model.text());
    }
    assert!(
        came_back * 10 >= could_have * 8,
        "{came_back} of {could_have}"
    );
}

#[test]
fn prompt_refunds_come_back_in_full_in_any_order() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let model = in_exact_range(rng);
        let (limiter, time) = limiter(&model.text());
        for _ in 0..10 {
            _ = limiter.try_acquire(cost(rng, &model));
            time.advance(pause(rng, &model, MS));
            let before = limiter.available();
            let mut grants: Vec<_> = (0..6)
                .filter_map(|_| limiter.try_acquire(cost(rng, &model)).ok())
                .collect();
            rng.shuffle(&mut grants);
            grants.into_iter().for_each(|grant| limiter.refund(grant));
            assert_eq!(limiter.available(), before, "{}", model.text());
        }
    }
}

#[test]
fn nothing_comes_back_into_a_later_window_or_a_refilled_bucket() {
    for text in every_algorithm("10/s") {
        let (limiter, time) = limiter(&text);
        let old = limiter.try_acquire(10).unwrap();
        time.advance(SECOND * 2);
        limiter.try_acquire(10).unwrap();
        let before = answer(limiter.peek(1));
        limiter.refund(old);
        assert_eq!(answer(limiter.peek(1)), before, "{text}");
    }
}

#[test]
fn a_refund_does_not_lean_on_debt_that_was_itself_refunded() {
    let (limiter, time) = limiter("1/s burst 10");
    let (first, second) = (
        limiter.try_acquire(5).unwrap(),
        limiter.try_acquire(5).unwrap(),
    );
    limiter.refund(first);
    time.advance(SECOND * 5);
    limiter.try_acquire(10).unwrap();
    limiter.refund(second);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn cancelling_the_last_reservation_frees_its_time_and_one_in_the_middle_books_none_twice() {
    for text in every_algorithm("1/s") {
        let (limiter, _time) =
            limiter(&text.replace("leaky_bucket 1/s", "leaky_bucket 1/s capacity 9"));
        let reserve = || limiter.reserve(1, DAY).unwrap();
        let [_, middle, last] = [reserve(), reserve(), reserve()];
        let delay = last.delay();
        limiter.refund(last);
        assert_eq!(reserve().delay(), delay, "{text}");
        limiter.refund(middle);
        assert!(reserve().delay() >= delay + SECOND, "{text}");
    }
}

#[test]
fn a_bucket_takes_back_any_grant_once_no_reservation_is_waiting() {
    let (limiter, time) = limiter("10/s");
    (0..2).for_each(|_| _ = limiter.reserve(10, SECOND).unwrap());
    time.advance(SECOND * 2);
    let [first, _] = [4, 6].map(|cost| limiter.try_acquire(cost).unwrap());
    limiter.refund(first);
    assert_eq!(limiter.available(), 4);
}

#[test]
fn cancelling_a_reserved_window_reopens_the_one_before_if_its_count_is_known() {
    for text in ["fixed_window 10/s", "aligned_window 10/s"] {
        let (limiter, time) = limiter(text);
        limiter.try_acquire(4).unwrap();
        limiter.refund(limiter.reserve(7, DAY).unwrap());
        assert_eq!(limiter.available(), 6, "{text}");
        let grants = [7, 1].map(|cost| limiter.reserve(cost, DAY).unwrap());
        grants.into_iter().for_each(|grant| limiter.refund(grant));
        assert_eq!(
            [1, 10].map(|cost| answer(limiter.peek(cost))),
            [Err(Some(SECOND)); 2],
            "{text}"
        );
        time.advance(SECOND);
        limiter.pause_for(SECOND * 5);
        limiter.refund(limiter.reserve(1, DAY).unwrap());
        time.advance(SECOND * 5);
        assert_eq!(
            limiter.peek(0).unwrap().reset_after(),
            Duration::ZERO,
            "{text}"
        );
    }
}

#[test]
fn refunds_in_the_tick_that_opened_a_window_come_back() {
    let (limiter, time) = limiter("fixed_window 10/s");
    time.advance(NANO);
    let grants = [3, 4].map(|cost| limiter.try_acquire(cost).unwrap());
    grants.into_iter().for_each(|grant| limiter.refund(grant));
    assert_eq!(limiter.available(), 10);
}

#[test]
fn a_sliding_window_refunds_into_the_window_before() {
    let (limiter, time) = limiter("sliding_window 10/s");
    let old = limiter.try_acquire(10).unwrap();
    time.advance(MS * 1500);
    limiter.try_acquire(1).unwrap();
    limiter.settle(old, 4);
    assert_eq!(limiter.available(), 7);
}

#[test]
fn a_pause_beyond_the_horizon_is_not_booked_past() {
    let (limiter, _time) = limiter("fixed_window 1000000000/ms");
    limiter.pause_for(SECOND * 100);
    assert_eq!(answer(limiter.reserve(1, DAY)), Err(Some(SECOND * 40)));
}

#[test]
fn refunded_calls_never_fill_the_log() {
    let (limiter, time) = limiter("sliding_log 5/15min");
    limiter.try_acquire(1).unwrap();
    for _ in 0..200 {
        let first = limiter.try_acquire(1).unwrap();
        time.advance(SECOND);
        let second = limiter.try_acquire(1).unwrap();
        time.advance(SECOND);
        limiter.refund(first);
        limiter.refund(second);
        assert_eq!(limiter.available(), 4);
    }
}

#[test]
fn calls_that_are_refunded_in_turn_leave_the_others_their_times() {
    let (limiter, time) = limiter("sliding_log 2/min");
    for _ in 0..2 {
        for _ in 0..10 {
            time.advance(SECOND);
            limiter.refund(limiter.try_acquire(1).unwrap());
        }
        limiter.try_acquire(1).unwrap();
    }
    assert_eq!(answer(limiter.peek(1)), Err(Some(SECOND * 50)));
}

#[test]
fn a_grant_that_reservations_pushed_out_of_the_ring_frees_no_other() {
    for reservations in 1..10 {
        let (limiter, _time) = limiter("sliding_log 1/s");
        let first = limiter.try_acquire(1).unwrap();
        (0..reservations).for_each(|_| _ = limiter.reserve(1, DAY).unwrap());
        limiter.refund(first);
        assert_eq!(
            answer(limiter.reserve(1, DAY)),
            Ok(SECOND * (reservations + 1))
        );
    }
}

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
fn settling_above_the_estimate_books_the_excess_as_debt() {
    for (text, true_cost, wait) in [
        ("token_bucket 10/s", 8, 0),
        ("token_bucket 10/s", 47, 3800),
        ("leaky_bucket 10/s", 47, 4700),
        ("fixed_window 10/s", 47, 4000),
        ("aligned_window 10/s", 50, 5000),
        ("sliding_window 10/s", 15, 1600),
        ("sliced_window 10/s", 20, 2200),
        ("sliding_log 10/s", 47, 4000),
    ] {
        let (limiter, _time) = limiter(text);
        limiter.settle(limiter.try_acquire(5).unwrap(), true_cost);
        let delay = answer(limiter.peek(1)).unwrap_or_else(Option::unwrap);
        assert_eq!(delay, MS * wait, "{text}");
    }
}

#[test]
fn a_vast_true_cost_shuts_the_limit_as_far_ahead_as_it_can_book() {
    for text in every_algorithm("10/s") {
        let (limiter, _time) = limiter(&text);
        limiter.settle(limiter.try_acquire(1).unwrap(), u64::MAX);
        assert!(
            answer(limiter.peek(1)).unwrap_err() >= Some(DAY * 366),
            "{text}"
        );
    }
}

#[test]
fn a_grant_from_another_limiter_or_key_or_a_peek_gains_nothing() {
    for text in every_algorithm("10/s") {
        let (one, other) = (limiter(&text).0, limiter(&text).0);
        let keyed =
            KeyedLimiter::<str>::with_clock(policy(&text), 10, ManualClock::new().clock()).unwrap();
        let peeked = one.peek(10).unwrap();
        let [a, b] = ["a", "b"].map(|key| keyed.try_acquire(key, 10).unwrap());
        one.try_acquire(10).unwrap();
        one.refund(other.try_acquire(10).unwrap());
        one.refund(peeked);
        keyed.refund("b", a);
        assert_eq!(
            [one.available(), keyed.available("a"), keyed.available("b")],
            [0; 3],
            "{text}"
        );
        keyed.refund("b", b);
        assert_eq!(keyed.available("b"), 10, "{text}");
    }
}

#[test]
fn a_grant_from_before_a_reset_or_a_lowering_or_a_change_gains_nothing() {
    let steps: [fn(&Limiter); 3] = [
        Limiter::reset,
        |limiter| limiter.lower_to(0),
        |limiter| {
            limiter
                .set_policy(policy(&limiter.policy().to_string().replace("/s", "/2s")))
                .unwrap()
        },
    ];
    for (text, step) in every_algorithm("10/s")
        .iter()
        .flat_map(|text| steps.map(|step| (text, step)))
    {
        let (limiter, _time) = limiter(text);
        let grant = limiter.try_acquire(4).unwrap();
        step(&limiter);
        _ = limiter.take_up_to(10);
        limiter.refund(grant);
        assert_eq!(limiter.available(), 0, "{text}");
    }
}

#[test]
fn resetting_or_lowering_one_key_spares_the_refunds_of_the_others() {
    for text in every_algorithm("10/s") {
        let keyed =
            KeyedLimiter::<u64>::with_clock(policy(&text), 10, ManualClock::new().clock()).unwrap();
        let grants = [0, 1, 2].map(|key| (key, keyed.try_acquire(&key, 4).unwrap()));
        keyed.reset(&0);
        keyed.try_acquire(&0, 10).unwrap();
        keyed.lower_to(&1, 0);
        grants
            .into_iter()
            .for_each(|(key, grant)| keyed.refund(&key, grant));
        assert_eq!(
            [0, 1, 2].map(|key| keyed.available(&key)),
            [0, 0, 10],
            "{text}"
        );
        keyed.reset(&0);
        keyed.refund(&0, keyed.try_acquire(&0, 10).unwrap());
        assert_eq!(keyed.available(&0), 10, "{text}");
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
    let panics = Arc::new(AtomicBool::new(false));
    let flag = panics.clone();
    let clock = Clock::from_fn(move || {
        assert!(!flag.swap(false, Ordering::SeqCst), "on purpose");
        Duration::ZERO
    });
    let limiter = Limiter::with_clock(policy("10/s"), clock);
    let fails = |work: &mut dyn FnMut()| {
        panics.store(true, Ordering::SeqCst);
        std::panic::catch_unwind(AssertUnwindSafe(work)).is_err()
    };
    let mut grant = limiter.try_acquire(4).ok();
    assert!(fails(&mut || limiter.refund(grant.take().unwrap())) && fails(&mut || limiter.reset()));
    limiter.reset();
    limiter.refund(limiter.try_acquire(4).unwrap());
    assert_eq!(limiter.available(), 10);
}

#[test]
fn threads_that_take_and_refund_the_whole_allowance_hold_it_one_at_a_time_and_lose_none() {
    for text in every_algorithm("10/h") {
        let ((limiter, _time), is_held) = (limiter(&text), AtomicBool::new(false));
        on_threads(3, |_| {
            for grant in (0..20_000).filter_map(|_| limiter.try_acquire(10).ok()) {
                assert!(!is_held.swap(true, Ordering::SeqCst), "{text}");
                is_held.store(false, Ordering::SeqCst);
                limiter.refund(grant);
            }
        });
        assert_eq!(limiter.available(), 10, "{text}");
    }
}

#[test]
fn threads_that_take_and_refund_leave_exactly_what_was_kept() {
    for text in every_algorithm("1000/s")
        .iter()
        .filter(|text| !text.starts_with("leaky"))
    {
        let (limiter, _time) = limiter(text);
        on_threads(4, |_| {
            for call in 0..5000 {
                limiter.settle(limiter.try_acquire(3).unwrap(), u64::from(call % 50 == 0));
            }
        });
        assert_eq!(limiter.available(), 600, "{text}");
    }
}

#[test]
fn peek_take_up_to_lower_to_and_reset_follow_the_model() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let fresh = in_exact_range(rng);
        let (mut model, level) = (fresh.clone(), rng.u64(..=fresh.max_cost() + 1));
        let (limiter, time) = limiter(&model.text());
        let limiter = limiter.starting_at(level);
        model.record(Duration::ZERO, model.max_cost().saturating_sub(level));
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
                model.record(now, there.saturating_sub(number));
            } else {
                limiter.reset();
                model = fresh.clone();
            }
            assert_eq!(limiter.available(), model.available(now), "{context}");
        }
    }
}

#[test]
fn a_pause_is_the_rule_as_of_its_end() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = in_exact_range(rng);
        let (limiter, time) = limiter(&model.text());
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

#[test]
fn several_limits_follow_their_models_all_or_nothing() {
    for seed in 0..800 {
        let rng = &mut Rng::with_seed(seed);
        let (time, mut models) = (ManualClock::new(), [(); 3].map(|()| in_exact_range(rng)));
        let [one, two] =
            [0, 1].map(|index| Limiter::with_clock(policy(&models[index].text()), time.clock()));
        let keyed =
            KeyedLimiter::<str>::with_clock(policy(&models[2].text()), 1, time.clock()).unwrap();
        for _ in 0..25 {
            let pacer = &models[rng.usize(..3)];
            time.advance(pause(rng, pacer, MS));
            let (now, costs) = (time.now(), [0, 1, 2].map(|index| cost(rng, &models[index])));
            let waits = [0, 1, 2].map(|index| {
                models[index]
                    .clone()
                    .reserve(now, costs[index], Duration::ZERO)
                    .unwrap_or_else(|wait| wait.unwrap_or(Duration::MAX))
            });
            match all([
                one.charge(costs[0]),
                two.charge(costs[1]),
                keyed.charge("key", costs[2]),
            ])
            .try_acquire()
            {
                Ok(grants) => {
                    assert_eq!(
                        (waits, grants.map(|grant| grant.cost())),
                        ([Duration::ZERO; 3], costs)
                    );
                    (0..3).for_each(|index| _ = models[index].record(now, costs[index]));
                }
                Err(refused) => {
                    let wait = refused.retry_after().unwrap_or(Duration::MAX);
                    assert_eq!(
                        (Some(wait), waits[refused.index()]),
                        (waits.into_iter().max(), wait)
                    );
                }
            }
            assert_eq!(
                [one.available(), two.available(), keyed.available("key")],
                [0, 1, 2].map(|index| models[index].available(now))
            );
        }
    }
}

#[test]
fn threads_that_lose_one_of_several_limits_are_not_charged_on_the_other() {
    for text in every_algorithm("9000/s")
        .iter()
        .filter(|text| !text.starts_with("leaky"))
    {
        let (wide, (narrow, _)) = (limiter(text).0, limiter("5000/s"));
        let both = |_: &_| {
            all([wide.charge(1), narrow.charge(1)])
                .try_acquire()
                .is_ok()
        };
        assert_eq!(
            on_threads(4, |_| (0..3000).filter(both).count())
                .iter()
                .sum::<usize>(),
            5000,
            "{text}"
        );
        assert_eq!(wide.available(), 4000, "{text}");
    }
}
