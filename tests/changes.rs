//! `set_policy`: what was used stays used.

mod support;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use support::cases::answer;
use support::model::{Model, Shape};
use support::policies::{cost, every_algorithm, in_exact_range, pause, up_to};
use support::{DAY, MS, NANO, SECOND, limiter, on_threads, policy};
use tickgate::{Clock, KeyedLimiter, Limiter, ManualClock};

fn of_same_algorithm(rng: &mut Rng, model: &Model) -> Model {
    let is_same = |other: &Model| {
        std::mem::discriminant(&other.shape) == std::mem::discriminant(&model.shape)
    };
    std::iter::repeat_with(|| in_exact_range(rng))
        .find(is_same)
        .unwrap()
}

#[test]
fn no_round_of_changes_creates_a_permit() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let model = in_exact_range(rng);
        let (limiter, time) = limiter(&model.text());
        for _ in 0..8 {
            for _ in 0..4 {
                time.advance(pause(rng, &model, MS));
                _ = limiter.reserve(cost(rng, &model), model.period * u32::from(seed % 2 == 0));
            }
            let before = limiter.available();
            let detours: Vec<_> = (0..rng.u8(1..5))
                .map(|_| match rng.u8(..5) {
                    0 => "blocked".into(),
                    1 => "unlimited".into(),
                    _ => of_same_algorithm(rng, &model).text(),
                })
                .collect();
            detours
                .iter()
                .for_each(|text| _ = limiter.set_policy(policy(text)));
            limiter.set_policy(policy(&model.text())).unwrap();
            assert!(
                limiter.available() <= before,
                "seed {seed}: {} by {detours:?}",
                model.text()
            );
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
fn a_bucket_pays_off_its_debt_at_each_rate_in_turn() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let (limiter, time) = limiter("1/s");
        // In thousandths of a permit.
        let mut debt = 0_u64;
        for _ in 0..40 {
            let (amount, burst, millis) =
                (up_to(rng, 10_000), up_to(rng, 10_000), up_to(rng, 2000));
            let model = Model::new(Shape::Token { burst }, amount, SECOND);
            limiter.set_policy(policy(&model.text())).unwrap();
            time.advance(MS * millis as u32);
            debt = debt.saturating_sub(amount * millis);
            let there = burst.saturating_sub(debt.div_ceil(1000));
            assert_eq!(limiter.available(), there, "seed {seed}");
            debt += 1000 * limiter.try_acquire(rng.u64(..=there)).unwrap().cost();
        }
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
fn a_change_that_cannot_be_made_leaves_the_old_policy_in_force() {
    let (limiter, _time) = limiter("1000000000/s");
    limiter.try_acquire(999_999_999).unwrap();
    limiter.set_policy(policy("blocked")).unwrap();
    limiter.set_policy(policy("1000000000/s")).unwrap();
    for (text, cause) in [
        ("sliding_log 5/s", "cannot become a sliding_log"),
        ("1/s", "longer to pay off"),
    ] {
        assert!(
            limiter
                .set_policy(policy(text))
                .unwrap_err()
                .to_string()
                .contains(cause)
        );
        assert_eq!(
            (limiter.policy(), limiter.available()),
            (policy("1000000000/s"), 1)
        );
    }
}

#[test]
fn a_change_takes_all_that_the_new_policy_can_book_and_no_more() {
    let year = 366 * 86_400;
    for (debt, is_accepted) in [(year + 1000, true), (year + 1001, false)] {
        let (limiter, _time) = limiter("1000000000/s");
        limiter.try_acquire(debt).unwrap();
        assert_eq!(
            limiter.set_policy(policy("1/s burst 1000")).is_ok(),
            is_accepted
        );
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
        // The setter's first reading is for its check, which has already loaded the word.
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
fn a_key_that_moves_into_a_slot_at_any_point_of_a_change_keeps_what_it_used() {
    thread_local!(static AT_READING: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default());
    for readings in 0..50 {
        let clock = Clock::from_fn(|| {
            AT_READING
                .with_borrow_mut(Vec::pop)
                .into_iter()
                .for_each(|work| work());
            DAY
        });
        let limiter = Rc::new(
            KeyedLimiter::<u64>::with_clock(policy("aligned_window 1/h"), 1, clock).unwrap(),
        );
        let is_homeless =
            |key: &u64| limiter.try_acquire(key, 1).is_ok() && limiter.overflowed_calls() > 0;
        let key = (0..).find(is_homeless).unwrap();
        (0..key).for_each(|other| limiter.reset(&other));
        let (mover, passed) = (limiter.clone(), Rc::new(Cell::new(0)));
        let count = passed.clone();
        AT_READING.with_borrow_mut(|works| {
            *works = vec![Box::new(move || {
                count.set(mover.try_acquire(&key, 1).map_or(0, |_| 1))
            })];
            works.resize_with(1 + readings, || Box::new(|| {}));
        });
        limiter.set_policy(policy("aligned_window 100/h")).unwrap();
        AT_READING.take();
        assert_eq!(
            limiter.available(&key),
            99 - passed.get(),
            "at reading {readings}"
        );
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
    assert!(available_under(cancelled, "11/s") <= 5);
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
