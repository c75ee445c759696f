//! `with_policy`: keys that have their own policies in one limiter.

#[path = "support/keys.rs"]
mod keys;
mod support;

use std::time::Duration;

use fastrand::Rng;
use keys::{is_served, keyed};
use support::cases::answer;
use support::policies::{every_algorithm, up_to};
use support::{MS, SECOND, on_threads, policy};
use tickgate::{Limiter, Policy, Reason, all};

/// For each algorithm, the text of a default policy and a plan of the same algorithm.
fn with_plans(default: &str, plan: &str) -> impl Iterator<Item = (String, Policy)> + use<> {
    let plans = every_algorithm(plan).map(|text| policy(&text));
    every_algorithm(default).into_iter().zip(plans)
}

#[test]
fn a_key_that_changes_plans_answers_like_a_limiter_that_changes_policy() {
    let rates = ["10/s", "3/s", "40/s", "10/5s", "25/200ms"].map(every_algorithm);
    for (index, seed) in (0..7).flat_map(|index| (0..100).map(move |seed| (index, seed))) {
        let plans = rates.each_ref().map(|texts| policy(&texts[index]));
        let (limiter, time) = keyed(&rates[0][index], 10);
        let whole = Limiter::with_clock(plans[0], time.clock());
        let (rng, mut plan) = (&mut Rng::with_seed(seed), plans[0]);
        for step in 0..200 {
            time.advance(MS * rng.u32(..150));
            if rng.u8(..5) == 0 {
                plan = plans[rng.usize(..5)];
                whole.set_policy(plan).unwrap();
            }
            let key = limiter.key(&1);
            let key = if plan == plans[0] && rng.bool() {
                key
            } else {
                key.with_policy(plan)
            };
            let (cost, max_wait) = (up_to(rng, 4), MS * 500 * rng.u32(..2));
            let got = (key.available(), answer(key.reserve(cost, max_wait)));
            let expected = (whole.available(), answer(whole.reserve(cost, max_wait)));
            assert_eq!(got, expected, "{plan}: seed {seed}, step {step}");
        }
    }
}

#[test]
fn going_to_another_plan_and_back_creates_no_permits() {
    for other in [
        "1/min",
        "5/min",
        "1000/min",
        "100/s",
        "1/10ms",
        "100/h",
        "100000/day",
    ] {
        for (text, other) in with_plans("100/min", other) {
            for used in [1, 60, 100] {
                let (limiter, time) = keyed(&text, 10);
                limiter.try_acquire(&1, used).unwrap();
                time.advance(MS * 300);
                let before = limiter.available(&1);
                for _ in 0..5 {
                    // A cost that is too large moves the key and takes nothing.
                    limiter
                        .key(&1)
                        .with_policy(other)
                        .try_acquire(u64::MAX)
                        .unwrap_err();
                    limiter.try_acquire(&1, u64::MAX).unwrap_err();
                    assert!(
                        limiter.available(&1) <= before,
                        "{text}, {other}: {used} used"
                    );
                }
            }
        }
    }
}

#[test]
fn a_look_under_another_plan_does_not_move_the_key() {
    for (text, fast) in with_plans("10/min", "100/s") {
        let (limiter, time) = keyed(&text, 10);
        limiter.try_acquire(&1, 10).unwrap();
        let key = limiter.key(&1).with_policy(fast);
        let expected = if text.starts_with("leaky") { 0 } else { 90 };
        assert_eq!(key.available(), expected, "{text}");
        assert_eq!(key.peek(1).is_ok(), expected > 0, "{text}");
        key.try_acquire(0).unwrap();
        time.advance(SECOND * 5);
        assert_eq!(limiter.available(&1), 0, "{text}");
    }
}

#[test]
fn every_operation_under_a_plan_answers_like_a_limiter_of_that_policy() {
    for (text, plan) in with_plans("3/100ms", "20/s") {
        for seed in 0..30 {
            let (limiter, time) = keyed(&text, 10);
            let (key, whole) = (
                limiter.key(&1).with_policy(plan),
                Limiter::with_clock(plan, time.clock()),
            );
            let (rng, mut grants) = (&mut Rng::with_seed(seed), Vec::new());
            key.try_acquire(1).and(whole.try_acquire(1)).unwrap();
            for step in 0..300 {
                time.advance(MS * rng.u32(..100));
                let (amount, max_wait) = (rng.u64(..8), SECOND * rng.u32(..2));
                // All but decisions leave the key under its plan even if they do not name it.
                let either = if rng.bool() { key } else { limiter.key(&1) };
                match rng.u8(..30) {
                    0 => {
                        either.reset();
                        whole.reset();
                    }
                    1 => {
                        either.pause_for(MS * 200);
                        whole.pause_for(MS * 200);
                    }
                    2 => {
                        either.lower_to(amount);
                        whole.lower_to(amount);
                    }
                    3..6 => assert_eq!(
                        key.take_up_to(amount).map(|grant| grant.cost()).ok(),
                        whole.take_up_to(amount).map(|grant| grant.cost()).ok()
                    ),
                    6..14 if !grants.is_empty() => {
                        let (of_key, of_whole) = grants.swap_remove(rng.usize(..grants.len()));
                        let true_cost = amount * rng.u64(..2);
                        either.settle(of_key, true_cost);
                        whole.settle(of_whole, true_cost);
                    }
                    _ => grants.extend(
                        key.reserve(amount, max_wait)
                            .ok()
                            .zip(whole.reserve(amount, max_wait).ok()),
                    ),
                }
                assert_eq!(
                    (key.available(), answer(key.peek(20))),
                    (whole.available(), answer(whole.peek(20))),
                    "{plan}: seed {seed}, step {step}"
                );
            }
        }
    }
}

#[test]
fn a_refund_or_a_pause_that_names_no_plan_leaves_the_key_under_its_own() {
    for (text, slow) in with_plans("10/s", "10/h") {
        let (limiter, time) = keyed(&text, 10);
        let (key, whole) = (
            limiter.key(&1).with_policy(slow),
            Limiter::with_clock(slow, time.clock()),
        );
        limiter.settle(&1, key.try_acquire(10).unwrap(), 4);
        whole.settle(whole.try_acquire(10).unwrap(), 4);
        limiter.pause_for(&1, SECOND);
        whole.pause_for(SECOND);
        assert_eq!(key.peek(1).unwrap_err().reason(), Reason::Paused, "{text}");
        time.advance(SECOND * 10);
        assert!(key.peek(10).is_err(), "{text}");
        assert_eq!(answer(key.peek(10)), answer(whole.peek(10)), "{text}");
    }
}

#[test]
fn a_grant_from_before_a_change_of_plan_is_still_refunded() {
    for (text, plan) in with_plans("10/min", "100/min") {
        let (limiter, _time) = keyed(&text, 10);
        let key = limiter.key(&1).with_policy(plan);
        key.refund(limiter.try_acquire(&1, 10).unwrap());
        assert_eq!(key.available(), 100, "{text}");
    }
}

#[test]
fn a_plan_applies_to_a_charge_among_several() {
    for (text, plan) in with_plans("10/min", "100/min") {
        let (limiter, _time) = keyed(&text, 10);
        let take = |cost| {
            all([
                limiter.key(&1).with_policy(plan).charge(100),
                limiter.charge(&2, cost),
            ])
            .try_acquire()
        };
        assert_eq!(take(11).unwrap_err().index(), 1, "{text}");
        assert!(take(10).is_ok() && take(0).is_err(), "{text}");
    }
}

#[cfg(feature = "tokio")]
#[tokio::test(start_paused = true)]
async fn waiters_are_served_at_the_pace_of_their_plan() {
    use tickgate::{Clock, KeyedLimiter};
    use tokio::time::Instant;

    for (text, plan) in with_plans("1/min", "5/s") {
        let limiter = KeyedLimiter::<u64>::with_clock(policy(&text), 10, Clock::tokio()).unwrap();
        let (key, whole) = (
            limiter.key(&1).with_policy(plan),
            Limiter::with_clock(plan, Clock::tokio()),
        );
        let start = Instant::now();
        let (of_key, of_whole) = tokio::join!(
            futures::future::join_all(
                (0..12).map(|_| async { key.acquire(1).await.map(|_| start.elapsed()).ok() })
            ),
            futures::future::join_all(
                (0..12).map(|_| async { whole.acquire(1).await.map(|_| start.elapsed()).ok() })
            ),
        );
        assert_eq!(of_key, of_whole, "{text}");
        assert!(
            of_key.iter().any(|&waited| waited > Some(MS * 500)),
            "{text}"
        );
    }
}

#[test]
fn a_blocking_call_takes_a_cost_that_only_its_plan_allows() {
    for (text, plan) in with_plans("1/min", "50/min") {
        let (limiter, _time) = keyed(&text, 10);
        let key = limiter.key(&1).with_policy(plan);
        assert_eq!(key.acquire_blocking(50).unwrap().remaining(), 0, "{text}");
        let denied = key.acquire_blocking_within(50, SECOND).unwrap_err();
        assert_eq!(denied.reason(), Reason::Spent, "{text}");
    }
}

#[test]
fn ten_thousand_plans_are_served_at_once() {
    for (index, text) in every_algorithm("1/min").iter().enumerate() {
        let (limiter, _time) = keyed(text, 10_000);
        let keys: Vec<_> = (1..=10_000)
            .map(|amount| {
                (
                    amount,
                    policy(&every_algorithm(&format!("{amount}/min"))[index]),
                )
            })
            .map(|(amount, plan)| (amount, limiter.key(&amount).with_policy(plan)))
            .collect();
        assert!(
            keys.iter()
                .all(|(amount, key)| key.try_acquire(*amount).is_ok()),
            "{text}"
        );
        assert!(
            keys.iter().all(|(_, key)| key.try_acquire(1).is_err()),
            "{text}"
        );
        assert_eq!(
            (limiter.live_keys(), limiter.overflowed_calls()),
            (10_000, 0),
            "{text}"
        );
    }
}

/// A limiter keeps its first 1,024 plans and its first eight defaults in another way than the rest.
#[test]
fn late_plans_and_late_defaults_answer_like_early_ones() {
    const PLANS: usize = 1500;
    for index in 0..7 {
        let text = |amount: usize| every_algorithm(&format!("{amount}/s"))[index].clone();
        let (limiter, time) = keyed(&text(10), 10_000);
        let whole = |amount| Limiter::with_clock(policy(&text(amount)), time.clock());
        let (default, beside) = (whole(10), whole(1000));
        let plans: Vec<_> = (10..10 + PLANS).map(whole).collect();
        let rng = &mut Rng::with_seed(index as u64);
        for change in 0..20 {
            let next = policy(&text(9 + change % 2));
            limiter.set_policy(next).unwrap();
            default.set_policy(next).unwrap();
            for _ in 0..5 {
                time.advance(MS * rng.u32(1..40));
                let got = all([limiter.charge(&0, 1), beside.charge(1)]).try_acquire();
                let got = got.map(|[got, _]| got).map_err(|refused| refused.denied());
                let expected = default.try_acquire(1);
                assert_eq!(answer(got), answer(expected), "{next}, change {change}");
            }
            for (key, whole) in (1..).zip(&plans) {
                let plan = whole.policy();
                let key = limiter.key(&key).with_policy(plan);
                let (cost, max_wait) = (rng.u64(1..=plan.max_cost() / 2), SECOND * rng.u32(..2));
                let (got, expected) = (key.reserve(cost, max_wait), whole.reserve(cost, max_wait));
                assert_eq!(got.is_ok(), expected.is_ok(), "{plan}, change {change}");
                if let (Ok(got), Ok(expected), 0) = (got, expected, rng.u8(..4)) {
                    key.refund(got);
                    whole.refund(expected);
                }
                assert_eq!(
                    (key.available(), answer(key.peek(cost))),
                    (whole.available(), answer(whole.peek(cost))),
                    "{plan}, change {change}"
                );
            }
        }
    }
}

#[test]
fn a_key_keeps_its_plan_when_the_first_default_with_a_rate_has_another_algorithm() {
    for plan in every_algorithm("10/min").map(|text| policy(&text)) {
        let (limiter, time) = keyed("blocked", 10);
        let key = limiter.key(&1).with_policy(plan);
        let whole = Limiter::with_clock(plan, time.clock());
        key.try_acquire(1).and(whole.try_acquire(1)).unwrap();
        limiter.set_policy(policy("fixed_window 5/s")).unwrap();
        // The pause sends the second call down the slow path.
        for pause in [Duration::ZERO, SECOND] {
            key.pause_for(pause);
            whole.pause_for(pause);
            let (got, expected) = (key.reserve(1, SECOND * 60), whole.reserve(1, SECOND * 60));
            assert_eq!(answer(got), answer(expected), "{plan}, {pause:?}");
        }
    }
}

#[test]
fn a_plan_of_another_algorithm_is_refused_and_changes_nothing() {
    for text in every_algorithm("10/min") {
        let (limiter, _time) = keyed(&text, 10);
        limiter.try_acquire(&1, 10).unwrap();
        for other in every_algorithm("10/min")
            .iter()
            .filter(|other| **other != text)
        {
            for key in [1, 2].map(|key| limiter.key(&key).with_policy(policy(other))) {
                for decision in [
                    key.try_acquire(1),
                    key.peek(1),
                    key.take_up_to(5),
                    key.reserve(1, Duration::MAX),
                    key.acquire_blocking(1),
                ] {
                    let denied = decision.unwrap_err();
                    assert_eq!(
                        (denied.reason(), denied.retry_after()),
                        (Reason::WrongAlgorithm, None),
                        "{text}, {other}"
                    );
                }
                assert_eq!(key.available(), 0, "{text}, {other}");
            }
        }
        assert_eq!([1, 2].map(|key| limiter.available(&key)), [0, 10], "{text}");
    }
}

#[test]
fn blocked_and_unlimited_plans_answer_alone_and_keep_what_was_used() {
    for text in every_algorithm("10/min") {
        let (limiter, _time) = keyed(&text, 10);
        limiter.try_acquire(&1, 10).unwrap();
        for key in [1, 2].map(|key| limiter.key(&key)) {
            let denied = key
                .with_policy(Policy::blocked())
                .try_acquire(1)
                .unwrap_err();
            assert_eq!(
                (denied.reason(), denied.retry_after()),
                (Reason::Blocked, None),
                "{text}"
            );
            let unlimited = key.with_policy(Policy::unlimited());
            unlimited.refund(unlimited.try_acquire(u64::MAX).unwrap());
            unlimited.settle(unlimited.try_acquire(1).unwrap(), 5);
        }
        assert_eq!([1, 2].map(|key| limiter.available(&key)), [0, 10], "{text}");
        assert_eq!(limiter.live_keys(), 1, "{text}");
    }
}

#[test]
fn a_limiter_that_is_blocked_or_unlimited_by_default_serves_plans() {
    for default in ["blocked", "unlimited"] {
        for plan in every_algorithm("10/min").map(|text| policy(&text)) {
            let (limiter, _time) = keyed(default, 10);
            let key = |key| limiter.key(&key).with_policy(plan);
            assert!(key(0).try_acquire(10).is_ok(), "{default}, {plan}");
            assert_eq!(limiter.try_acquire(&0, 1).is_ok(), default == "unlimited");
            assert!(key(0).try_acquire(1).is_err(), "{default}, {plan}");
            (1..200).for_each(|other| _ = key(other).try_acquire(10));
            assert!(
                (0..200).all(|other| key(other).available() == 0),
                "{default}, {plan}"
            );
        }
    }
}

#[test]
fn a_change_of_the_default_leaves_keys_with_their_own_plan_alone() {
    // The second plan is equal to the default that is replaced.
    for rate in ["20/min", "10/min"] {
        for ((text, plan), next) in with_plans("10/min", rate).zip(every_algorithm("100/s")) {
            let (limiter, time) = keyed(&text, 10);
            let key = limiter.key(&1).with_policy(plan);
            key.try_acquire(plan.max_cost())
                .and(limiter.try_acquire(&2, 10))
                .unwrap();
            for next in [Policy::blocked(), Policy::unlimited(), policy(&next)] {
                limiter.set_policy(next).unwrap();
                assert_eq!((key.policy(), key.available()), (plan, 0), "{text}");
            }
            time.advance(MS * 2500);
            assert_eq!((key.available(), limiter.available(&2)), (0, 100), "{text}");
        }
    }
}

#[test]
fn threads_that_move_keys_between_two_plans_share_one_allowance() {
    let rates = ["300/min", "500/min"].map(every_algorithm);
    for index in 0..7 {
        let plans = rates.each_ref().map(|texts| policy(&texts[index]));
        let (limiter, _time) = keyed(&rates[0][index], 100);
        let served = on_threads(4, |thread| {
            let is_served = |call: &u64| {
                if thread == 0 && call.is_multiple_of(100) {
                    limiter.set_policy(plans[*call as usize / 100 % 2]).unwrap();
                }
                let key = limiter.key(&(call % 8));
                is_served(plans.get(thread).map_or(key, |&plan| key.with_policy(plan)))
            };
            (0..8000).filter(is_served).count()
        });
        let served: usize = served.iter().sum();
        assert!(
            (8 * 300..=8 * 500).contains(&served),
            "{}: {served}",
            plans[0]
        );
    }
}

#[test]
fn calls_in_flight_on_many_threads_settle_to_their_true_costs() {
    let rates = ["100000/min", "200000/min"].map(every_algorithm);
    // A leaky bucket has only one call in flight, and the rest are reservations.
    for index in (0..7).filter(|&index| !rates[0][index].starts_with("leaky")) {
        let plans = rates.each_ref().map(|texts| policy(&texts[index]));
        let (limiter, _time) = keyed(&rates[0][index], 10);
        on_threads(4, |thread| {
            let key = limiter.key(&1).with_policy(plans[thread % 2]);
            for _ in 0..300 {
                let estimates = [(); 8].map(|()| key.try_acquire(50).unwrap());
                estimates
                    .into_iter()
                    .for_each(|estimate| key.settle(estimate, 3));
            }
        });
        assert_eq!(
            limiter.available(&1),
            100_000 - 4 * 300 * 8 * 3,
            "{}",
            plans[0]
        );
    }
}
