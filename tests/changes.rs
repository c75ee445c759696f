//! `set_policy`: what was used stays used.

mod support;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use support::cases::answer;
use support::limits::{Limit, WAYS, each_way, every_limit};
use support::model::{Model, Shape};
use support::policies::{cost, every_algorithm, in_exact_range, pause, up_to};
use support::{DAY, MS, NANO, SECOND, limiter, on_threads, policy};
use tickgate::{Clock, ErrorKind, KeyedLimiter, Limiter, ManualClock};

fn of_same_algorithm(rng: &mut Rng, model: &Model) -> Model {
    let is_same = |other: &Model| {
        std::mem::discriminant(&other.shape) == std::mem::discriminant(&model.shape)
    };
    std::iter::repeat_with(|| in_exact_range(rng))
        .find(is_same)
        .unwrap()
}

#[test]
fn a_change_that_is_at_once_undone_creates_no_permit_and_leaves_no_long_wait() {
    for seed in 0..4000 {
        let rng = &mut Rng::with_seed(seed);
        let model = in_exact_range(rng);
        let (limit, time) = Limit::manual(seed, &model.text());
        let is_reserving = seed % 2 == 0;
        for round in 0..8 {
            for _ in 0..4 {
                time.advance(pause(rng, &model, MS));
                _ = limit.reserve(cost(rng, &model), model.period * u32::from(is_reserving));
            }
            let (before, other) = (limit.available(), of_same_algorithm(rng, &model));
            let longest_wait = limit.reset_after() + refill(&model) + refill(&other) + MS;
            for text in [other.text(), model.text()] {
                if rng.bool() {
                    limit.set_policy(rng.choice(["blocked", "unlimited"]).unwrap());
                }
                limit.set_policy(&text);
                let wait = limit.wait(1);
                assert!(
                    is_reserving || wait <= longest_wait,
                    "{} by {}: seed {seed}, round {round}: {wait:?}",
                    model.text(),
                    other.text()
                );
            }
            assert!(
                limit.available() <= before,
                "{limit} by {}: seed {seed}, round {round}",
                other.text()
            );
        }
    }
}

#[test]
fn a_reservation_counts_from_its_start_after_a_change_to_coarser_slices_and_back() {
    for (limit, time) in each_way("sliced_window 1/s slices 10") {
        limit.try_acquire(1).unwrap();
        time.set(SECOND);
        let start = time.now() + limit.reserve(1, DAY).unwrap().delay();
        limit.set_policy("sliced_window 1/s slices 2");
        limit.set_policy("sliced_window 1/s slices 10");
        assert!(time.now() + limit.wait(1) > start + SECOND, "{limit}");
    }
}

/// The longest that a policy's whole allowance takes to come back.
fn refill(model: &Model) -> Duration {
    let mut spent = model.clone();
    spent.record(Duration::ZERO, model.max_cost());
    spent.reset_after(Duration::ZERO)
}

#[test]
fn a_spent_limit_that_becomes_much_slower_waits_no_longer_than_both_refills() {
    let slower = every_algorithm("10000/s")
        .into_iter()
        .flat_map(|text| vec![text; WAYS as usize]);
    for ((limit, _time), text) in every_limit("1000000/s").zip(slower) {
        if limit.is("token") {
            limit.set_policy("10000000/s");
        }
        limit.try_acquire(limit.policy().max_cost()).unwrap();
        limit.set_policy(&text);
        assert!(
            (SECOND / 2..=SECOND * 2).contains(&limit.wait(1)),
            "{limit}: {:?}",
            limit.wait(1)
        );
    }
}

#[test]
fn a_limit_that_flaps_between_two_periods_admits_at_least_half_its_rate_and_not_twice() {
    for (limit, time) in every_limit("100/s") {
        let text = limit.policy().to_string();
        let texts = [text.replace("100/s", "200/2s"), text];
        let mut admitted = 0;
        for tick in 0..12_000 {
            if tick % 100 == 0 {
                limit.set_policy(&texts[tick / 100 % 2]);
            }
            admitted += u64::from(limit.try_acquire(1).is_ok());
            time.advance(MS * 5);
        }
        assert!(
            (3000..12_000).contains(&admitted),
            "{limit}: {admitted} in a minute"
        );
    }
}

#[test]
fn a_busy_log_admits_every_call_and_forgets_none_while_its_amount_changes() {
    let (limiter, time) = limiter("sliding_log 10000/s");
    let is_done = AtomicBool::new(false);
    on_threads(2, |thread| {
        if thread == 0 {
            let passed = (0..9000).filter(|_| {
                time.advance(NANO * 111_000);
                limiter.try_acquire(1).is_ok()
            });
            let passed = passed.count();
            is_done.store(true, Ordering::SeqCst);
            return assert_eq!(passed, 9000);
        }
        // The changes are bounded, because each makes the caller copy the log too.
        for _ in (0..100).take_while(|_| !is_done.load(Ordering::SeqCst)) {
            for text in ["sliding_log 9500/s", "sliding_log 10000/s"] {
                limiter.set_policy(policy(text)).unwrap();
            }
        }
    });
    assert_eq!(limiter.available(), 1000);
    time.advance(MS * 112);
    assert_eq!(limiter.available(), 2000);
}

#[test]
fn a_clock_that_panics_in_a_change_leaves_one_policy_in_force_and_the_next_change_possible() {
    for (old, new) in every_algorithm("10/s").iter().zip(every_algorithm("20/s")) {
        for (way, reading) in (0..WAYS).flat_map(|way| (1..4).map(move |reading| (way, reading))) {
            let countdown = Arc::new(AtomicU64::new(0));
            let limit = Limit::new(
                way,
                old,
                support::failing_clock(countdown.clone(), ManualClock::new().clock()),
            );
            let grant = limit.try_acquire(10).unwrap();
            countdown.store(reading, Ordering::SeqCst);
            let has_panicked = catch_unwind(AssertUnwindSafe(|| limit.set_policy(&new))).is_err();
            countdown.store(0, Ordering::SeqCst);
            assert!(has_panicked || reading > 1, "{limit}");
            let spare = u64::from(!limit.is("leaky")) * (limit.policy().max_cost() - 10);
            assert_eq!(limit.available(), spare, "{limit}");
            limit.set_policy(&new);
            limit.refund(grant);
            assert_eq!(limit.available(), 20, "{limit}");
        }
    }
}

#[test]
fn a_window_with_a_new_amount_follows_the_model_with_the_same_history() {
    for seed in 0..2500 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = in_exact_range(rng);
        if model.is_bucket() {
            continue;
        }
        let (limiter, time) = limiter(&model.text());
        for step in 0..50 {
            if rng.u8(..4) == 0 {
                model.amount = up_to(rng, 10_000);
                _ = limiter.set_policy(policy(rng.choice(&["blocked", "unlimited"]).unwrap()));
                limiter.set_policy(policy(&model.text())).unwrap();
            }
            time.advance(pause(rng, &model, MS));
            let (now, cost) = (time.now(), cost(rng, &model));
            let expected = model.reserve(now, cost, Duration::ZERO);
            assert_eq!(
                answer(limiter.try_acquire(cost)),
                expected,
                "{}: step {step}",
                model.text()
            );
        }
    }
}

#[test]
fn a_bucket_keeps_the_debt_that_both_refill_times_cover_in_permits_and_the_rest_as_time() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (limit, time) = Limit::manual(seed, "1/s");
        let (mut rate, mut size, mut debt) = (1.0_f64, 1.0, 0.0_f64);
        for step in 0..20 {
            let (amount, burst) = (up_to(rng, 10_000), up_to(rng, 10_000));
            limit.set_policy(&Model::new(Shape::Token { burst }, amount, SECOND).text());
            let (slow, fast) = (rate.min(amount as f64), rate.max(amount as f64));
            let slow_burst = if slow == rate { size } else { burst as f64 };
            let in_permits = debt.min((slow_burst / (1.0 - (slow / 1e9) / (fast / 1e9))).floor());
            debt = in_permits + (debt - in_permits) * amount as f64 / rate;
            (rate, size) = (amount as f64, burst as f64);
            let idle = MS * up_to(rng, 2000) as u32;
            time.advance(idle);
            debt = (debt - rate * idle.as_secs_f64()).max(0.0);
            let taken = limit.try_acquire(rng.u64(..=limit.available())).unwrap();
            debt += taken.cost() as f64;
            let error = limit.reset_after().as_secs_f64() - debt / rate;
            assert!(
                error.abs() < 1e-3,
                "{limit}: seed {seed}, step {step}: {error} s"
            );
        }
    }
}

#[test]
fn going_round_several_rates_gains_a_bucket_nothing() {
    for seed in 0..3 {
        let (limit, _time) = Limit::manual(seed, "500/min");
        limit.try_acquire(500).unwrap();
        for text in ["300/min", "400/min", "500/min"].repeat(20) {
            limit.set_policy(text);
        }
        assert_eq!(limit.available(), 0, "{limit}");
    }
}

#[test]
fn a_new_period_takes_effect_at_once() {
    for algorithm in [
        "fixed_window",
        "aligned_window",
        "sliding_window",
        "sliced_window",
        "sliding_log",
    ] {
        let (limiter, time) = limiter(&format!("{algorithm} 10/h"));
        time.advance(MS * 1500);
        limiter.try_acquire(6).unwrap();
        limiter
            .set_policy(policy(&format!("{algorithm} 10/s")))
            .unwrap();
        assert_eq!(limiter.available(), 4, "{algorithm}");
        time.advance(SECOND * 2);
        limiter.try_acquire(10).unwrap();
        limiter
            .set_policy(policy(&format!("{algorithm} 10/h")))
            .unwrap();
        time.advance(SECOND * 3000);
        assert_eq!(limiter.available(), 0, "{algorithm}");
    }
}

#[test]
fn a_change_of_algorithm_is_refused_and_leaves_the_old_policy_in_force() {
    let (limiter, _time) = limiter("10/s");
    limiter.try_acquire(9).unwrap();
    limiter.set_policy(policy("blocked")).unwrap();
    limiter.set_policy(policy("10/s")).unwrap();
    let error = limiter.set_policy(policy("sliding_log 5/s")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::IncompatiblePolicy);
    assert!(error.to_string().contains("cannot become sliding_log"));
    assert_eq!((limiter.policy(), limiter.available()), (policy("10/s"), 1));
}

#[test]
fn no_debt_is_too_large_for_a_change() {
    for (limit, _time) in each_way("1000000000/s") {
        limit.try_acquire(1_000_000_000).unwrap();
        limit.set_policy("1/s burst 1000");
        assert_eq!(limit.wait(1).as_millis(), 1999, "{limit}");
    }
    for algorithm in ["fixed_window", "aligned_window", "sliding_window"] {
        let (limiter, _time) = limiter(&format!("{algorithm} 2/day"));
        while limiter.reserve(2, Duration::MAX).is_ok() {}
        assert_eq!(
            limiter.set_policy(policy(&format!("{algorithm} 1/day"))),
            Ok(())
        );
        assert_eq!(limiter.available(), 0, "{algorithm}");
    }
}

#[test]
fn a_booking_that_slips_in_beyond_the_new_horizon_shuts_the_limit_until_then() {
    for rate in [
        "fixed_window 1000000000",
        "aligned_window 1000000000",
        "sliding_window 1000000",
    ] {
        let (to_book_on, old) = (
            Arc::new(Mutex::new(None::<Arc<Limiter>>)),
            policy(&format!("{rate}/day")),
        );
        let pending = to_book_on.clone();
        // The setter's first reading comes before the new policy takes over.
        let clock = Clock::from_fn(move || {
            let limiter = pending.lock().unwrap().take();
            limiter.inspect(|limiter| _ = limiter.reserve(old.max_cost(), Duration::MAX).unwrap());
            Duration::ZERO
        });
        let limiter = Arc::new(Limiter::with_clock(old, clock));
        limiter.try_acquire(1).unwrap();
        *to_book_on.lock().unwrap() = Some(limiter.clone());
        limiter.set_policy(policy(&format!("{rate}/ms"))).unwrap();
        let wait = answer(limiter.try_acquire(1)).unwrap_err().unwrap();
        assert_eq!(wait.as_secs(), 60, "{rate}");
    }
}

#[test]
fn keys_keep_what_they_used_through_a_change_even_after_eviction() {
    for (old, new) in every_algorithm("100/h")
        .iter()
        .zip(every_algorithm("200/h"))
    {
        let clock = ManualClock::new().clock();
        let keyed = KeyedLimiter::<u64>::with_clock(policy(old), 1, clock).unwrap();
        let served: Vec<_> = (0..200)
            .filter(|key| keyed.reserve(key, 1, DAY).is_ok())
            .collect();
        assert!(keyed.overflowed_calls() > 0, "{old}");
        keyed.set_policy(policy(&new)).unwrap();
        assert!(served.iter().all(|key| keyed.available(key) < 200), "{new}");
    }
}

#[test]
fn a_change_keeps_an_open_window_open_and_a_reserved_one_shut() {
    let (limiter, time) = limiter("fixed_window 10/s");
    time.advance(NANO);
    limiter.try_acquire(4).unwrap();
    limiter.set_policy(policy("fixed_window 11/s")).unwrap();
    assert_eq!(limiter.available(), 7);
    let delay = limiter.reserve(8, DAY).unwrap().delay();
    limiter.set_policy(policy("fixed_window 12/s")).unwrap();
    assert_eq!(answer(limiter.reserve(1, DAY)), Ok(delay));
}

#[test]
fn a_sliding_window_carries_what_it_holds_and_the_windows_on_the_way_to_a_reservation() {
    let used = || {
        let (limiter, time) = limiter("sliding_window 10/s");
        time.advance(SECOND * 5);
        limiter.try_acquire(6).unwrap();
        limiter
    };
    let available_under = |limiter: Limiter, rate| {
        limiter
            .set_policy(policy(&format!("sliding_window {rate}")))
            .unwrap();
        limiter.available()
    };
    assert_eq!(available_under(used(), "30/h"), 24);

    let reserved = used();
    reserved.reserve(10, DAY).unwrap();
    assert!(available_under(reserved, "30/h") <= 14);

    let cancelled = used();
    let grants = [10, 1].map(|cost| cancelled.reserve(cost, DAY).unwrap());
    grants.into_iter().for_each(|grant| cancelled.refund(grant));
    assert_eq!(available_under(cancelled, "11/s"), 5);
}

#[test]
fn a_change_leaves_an_unused_limiter_as_new_at_any_time() {
    for (old, new) in every_algorithm("10/s").iter().zip(every_algorithm("20/s")) {
        let (limiter, time) = limiter(old);
        time.set(SECOND * 10);
        limiter.set_policy(policy(&new)).unwrap();
        time.set(SECOND * 5);
        assert_eq!(limiter.available(), 20, "{new}");
    }
}

#[test]
fn a_limiter_that_never_had_a_rate_takes_any_algorithm() {
    for text in every_algorithm("3/s") {
        let (limiter, _time) = limiter("unlimited");
        limiter.try_acquire(100).unwrap();
        limiter.set_policy(policy(&text)).unwrap();
        assert!(
            limiter.try_acquire(3).is_ok() && limiter.try_acquire(1).is_err(),
            "{text}"
        );
    }
}

#[test]
fn a_pause_and_a_debt_booked_while_blocked_survive() {
    let (limiter, time) = limiter("10/s");
    let grant = limiter.try_acquire(1).unwrap();
    limiter.pause_for(MS * 100);
    limiter.set_policy(policy("blocked")).unwrap();
    limiter.settle(grant, 9);
    limiter.set_policy(policy("10/s")).unwrap();
    assert_eq!(limiter.available(), 0);
    time.advance(MS * 100);
    assert_eq!(limiter.available(), 2);
}

#[test]
fn threads_admit_exactly_the_largest_amount_while_the_policy_flaps() {
    for (low, high) in every_algorithm("30/day")
        .iter()
        .zip(every_algorithm("60/day"))
    {
        if low.starts_with("leaky") {
            continue;
        }
        let time = ManualClock::new();
        time.set(DAY / 3);
        let limiter = KeyedLimiter::<u64>::with_clock(policy(low), 300, time.clock()).unwrap();
        let done = AtomicBool::new(false);
        let sweep = || {
            (0..300)
                .filter(|key| limiter.try_acquire(key, 1).is_ok())
                .count()
        };
        let admitted = on_threads(3, |thread| {
            if thread > 0 {
                return std::iter::from_fn(|| (!done.load(Ordering::SeqCst)).then(sweep)).sum();
            }
            for text in [&high, "blocked", low]
                .repeat(15)
                .into_iter()
                .chain([&*high])
            {
                limiter.set_policy(policy(text)).unwrap();
            }
            done.store(true, Ordering::SeqCst);
            (0..60).map(|_| sweep()).sum::<usize>()
        });
        assert_eq!(admitted.iter().sum::<usize>(), 300 * 60, "{high}");
    }
}
