//! More keys than a table has room for: newcomers still pass, and nobody is forgiven.

#[path = "support/keys.rs"]
mod keys;
mod support;

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use keys::{flood, is_served, keyed};
use support::policies::{every_algorithm, up_to};
use support::{DAY, MS, SECOND, on_threads, policy};
use tickgate::{Limiter, ManualClock, Policy, Reason};

const MINUTE: Duration = Duration::from_secs(60);
/// Flood keys start here, and users' keys at zero.
const FLOOD: u64 = 1 << 32;

/// A newcomer cannot be told from an evicted key that shares its floor. Letting it pass at once
/// would let that key's next call leave before its last had drained.
#[test]
fn a_flood_holds_a_leaky_buckets_newcomer_for_one_permits_time_at_most() {
    let (limiter, time) = keyed("leaky_bucket 1/s", 500);
    let served: Vec<_> = (FLOOD..FLOOD + 50_000)
        .filter(|key| limiter.try_acquire(key, 1).is_ok())
        .collect();
    assert!(limiter.overflowed_calls() > 0);
    assert!(served.iter().all(|key| limiter.peek(key, 1).is_err()));
    time.advance(SECOND);
    assert!((0..100).all(|key| limiter.try_acquire(&key, 1).is_ok()));
}

#[test]
fn one_call_each_from_a_hundred_times_the_capacity_is_served() {
    for text in every_algorithm("60/min") {
        let (limiter, _time) = keyed(&text, 500);
        assert_eq!(flood(&limiter, 0..5000), 0, "{text}");
        let refused = flood(&limiter, 5000..50_000);
        assert!(refused < 500, "{text}: {refused} of 50,000");
        assert!(limiter.overflowed_calls() > 48_000, "{text}");
    }
}

#[test]
fn a_flood_costs_a_newcomer_two_permits_for_every_five_times_the_capacity() {
    for text in every_algorithm("1000/1000s") {
        let (limiter, _time) = keyed(&text, 500);
        for multiple in 1..=30 {
            flood(
                &limiter,
                FLOOD + (multiple - 1) * 500..FLOOD + multiple * 500,
            );
            for key in 0..100 {
                // A leaky bucket shows what is used as a wait, of a second for each permit.
                let cost = match limiter.peek(&key, 1) {
                    Ok(_) => 1000 - limiter.available(&key),
                    Err(denied) => denied.retry_after().unwrap().as_secs(),
                };
                assert!(
                    cost <= multiple * 2 / 5 + 1,
                    "{text}: {cost} after {multiple}"
                );
            }
        }
    }
}

/// Sends `amount`/2 times the capacity in new keys each period, and checks every period.
fn check_steady_flood(amount: u64, capacity: u64, periods: u64) {
    let mut faults = Vec::new();
    for text in every_algorithm(&format!("{amount}/min")) {
        let (limiter, time) = keyed(&text, capacity as usize);
        let keys = amount * capacity / 2;
        let refused: Vec<_> = (0..periods)
            .map(|period| {
                let is_refused = |key: &u64| {
                    time.advance(MINUTE / keys as u32);
                    limiter.try_acquire(key, 1).is_err()
                };
                (period * keys..(period + 1) * keys)
                    .filter(is_refused)
                    .count() as u64
            })
            .collect();
        if refused.iter().any(|refused| refused * 100 >= keys) {
            faults.push(format!("{text}: {refused:?} of {keys} a period"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_steady_flood_does_not_build_up_under_a_small_amount() {
    for amount in [1, 2, 3, 5, 10] {
        check_steady_flood(amount, 300, 20);
    }
}

#[test]
fn a_steady_flood_does_not_build_up_under_a_middling_amount() {
    check_steady_flood(60, 100, 15);
}

#[test]
fn a_steady_flood_does_not_build_up_under_a_large_amount() {
    check_steady_flood(500, 50, 6);
}

#[test]
fn nobody_is_refused_two_periods_after_a_flood() {
    for text in every_algorithm("60/min") {
        let (limiter, time) = keyed(&text, 1000);
        let rng = &mut Rng::with_seed(4);
        // Each user also has a limiter of its own, since a leaky bucket refuses some calls anyway.
        let alone: Vec<_> = (0..10_000)
            .map(|_| Limiter::with_clock(policy(&text), time.clock()))
            .collect();
        let mut refused_in_a_minute = || {
            let is_refused = |_: &u32| {
                time.advance(MS * 10);
                let user = rng.usize(..10_000);
                let is_due = alone[user].peek(1).is_ok();
                let passed = limiter.try_acquire(&(user as u64), 1).is_ok();
                _ = alone[user].try_acquire(passed.into());
                is_due && !passed
            };
            (0..6000).filter(is_refused).count()
        };
        assert_eq!(refused_in_a_minute(), 0, "{text}");
        flood(&limiter, FLOOD..FLOOD + 5000);
        let refused = [(); 8].map(|()| refused_in_a_minute());
        assert_eq!(refused[2..], [0; 6], "{text}: {refused:?}");
        // The users alone are more than the table holds, and what they cost others must not grow.
        let least = (10_000..10_100).map(|key| limiter.available(&key)).min();
        assert!(least >= Some(54), "{text}: {least:?}");
    }
}

#[test]
fn users_who_keep_to_half_their_limit_are_served_during_a_flood() {
    for text in every_algorithm("60/min") {
        let (limiter, time) = keyed(&text, 200);
        let mut refused = 0;
        // Each minute has 30 calls from each of 50 users, and 15 times the capacity in new keys.
        for step in 0..15_000 {
            time.advance(MS * 40);
            flood(&limiter, FLOOD + 2 * step..FLOOD + 2 * step + 2);
            refused += usize::from(limiter.try_acquire(&(step % 50), 1).is_err());
        }
        assert_eq!(refused, 0, "{text}");
    }
}

#[test]
fn a_steady_flood_under_several_plans_is_served() {
    let [small, usual, large] = ["20/min", "60/min", "600/min"].map(every_algorithm);
    for index in 0..7 {
        let (limiter, time) = keyed(&usual[index], 200);
        let plans = [policy(&small[index]), policy(&large[index])];
        // Each minute has ten times the capacity in new keys, which is half the smallest amount.
        let is_refused = |key: &u64| {
            time.advance(MS * 30);
            let handle = limiter.key(key);
            !is_served(
                plans
                    .get(*key as usize % 3)
                    .map_or(handle, |&plan| handle.with_policy(plan)),
            )
        };
        let refused = (0..20_000).filter(is_refused).count();
        assert!(refused < 200, "{}: {refused} of 20,000", usual[index]);
    }
}

#[test]
fn a_slow_plan_is_served_during_a_flood_under_the_default_policy() {
    for (text, slow) in every_algorithm("60/min")
        .iter()
        .zip(every_algorithm("60/10min"))
    {
        let slow = policy(&slow);
        let (limiter, time) = keyed(text, 200);
        let mut refused = 0;
        // Each user makes a call a minute, which is a sixth of the plan.
        for step in 0..1500 {
            time.advance(MS * 1200);
            flood(&limiter, FLOOD + 20 * step..FLOOD + 20 * step + 20);
            refused += usize::from(!is_served(limiter.key(&(step % 50)).with_policy(slow)));
        }
        assert!(refused < 15, "{text}: {refused} of 1,500");
    }
}

#[test]
fn pausing_a_new_key_in_a_full_table_pauses_no_other() {
    for text in every_algorithm("60/min") {
        let (limiter, time) = keyed(&text, 50);
        flood(&limiter, FLOOD..FLOOD + 150);
        limiter.pause_for(&0, DAY);
        flood(&limiter, FLOOD + 150..FLOOD + 1000);
        time.advance(MINUTE * 60);
        assert_eq!(flood(&limiter, 1..1000), 0, "{text}");
        let denied = limiter.try_acquire(&0, 1).unwrap_err();
        assert_eq!(
            (denied.reason(), denied.retry_after()),
            (Reason::Paused, Some(DAY - MINUTE * 60)),
            "{text}"
        );
    }
}

#[test]
fn resetting_a_refused_key_in_a_full_table_lets_it_pass_and_no_other() {
    for text in every_algorithm("60/min") {
        let (limiter, _time) = keyed(&text, 50);
        (0..150).for_each(|key| _ = limiter.try_acquire(&key, 60));
        // The first keys have had a slot, and the last never had one.
        for key in (0..10).chain(140..160) {
            assert!(limiter.try_acquire(&key, 1).is_err(), "{text}");
            limiter.reset(&key);
            assert!(
                (0..200).all(|other| limiter.peek(&other, 1).is_ok() == (other == key)),
                "{text}"
            );
            assert!(limiter.try_acquire(&key, 60).is_ok(), "{text}");
        }
    }
}

#[test]
fn a_spent_key_is_not_forgiven_under_the_default_or_a_slower_or_faster_plan() {
    let [usual, slower, faster] = ["6/10s", "3/min", "12/s"].map(every_algorithm);
    for (index, text) in usual.iter().enumerate() {
        for plan in [None, Some(&slower[index]), Some(&faster[index])] {
            let (limiter, time) = keyed(text, 100);
            let own = policy(plan.unwrap_or(text));
            let user = |key| plan.map_or(limiter.key(&key), |_| limiter.key(&key).with_policy(own));
            let alone = Limiter::with_clock(own, time.clock());
            alone.try_acquire(own.max_cost()).unwrap();
            // There are more users than slots, so some are evicted however much they have used.
            let spent: Vec<_> = (0..400)
                .filter(|&key| user(key).try_acquire(own.max_cost()).is_ok())
                .collect();
            assert!(limiter.overflowed_calls() > 0, "{text}, {plan:?}");
            for step in 0..40 {
                flood(&limiter, FLOOD + step * 300..FLOOD + (step + 1) * 300);
                let is_within = |&key| user(key).available() <= alone.available();
                assert!(spent.iter().all(is_within), "{text}, {plan:?}: step {step}");
                time.advance(own.rate().unwrap().period() / 19);
            }
            assert!(alone.peek(own.max_cost()).is_ok());
        }
    }
}

/// Sends calls from a hundred times the capacity in keys, under three plans of one algorithm. It
/// shows `check` the key, plan and cost of each call that passes.
fn crowd(algorithm: &str, mut check: impl FnMut(u64, Policy, u64, &ManualClock)) {
    let texts = ["8/s", "3/5s", "20/200ms"].map(|rate| format!("{algorithm} {rate}"));
    let plans = texts.each_ref().map(|text| policy(text));
    let (limiter, time) = keyed(&texts[0], 30);
    let rng = &mut Rng::with_seed(5);
    for _ in 0..60_000 {
        time.advance(MS * rng.u32(..4));
        let (key, cost) = (up_to(rng, 3000), up_to(rng, 3));
        let (handle, plan) = (limiter.key(&key), plans[key as usize % 3]);
        let handle = if plan == plans[0] {
            handle
        } else {
            handle.with_policy(plan)
        };
        if handle.try_acquire(cost).is_ok() {
            check(key, plan, cost, &time);
        }
    }
    assert!(limiter.overflowed_calls() > 500, "{algorithm}");
}

/// An evicted key's fixed window may open at another time than its own would, so that algorithm
/// has the next test instead.
#[test]
fn every_call_that_passes_in_a_crowded_table_would_pass_for_its_key_alone() {
    for algorithm in every_algorithm("")
        .iter()
        .filter(|name| !name.starts_with("fixed"))
    {
        let mut alone = HashMap::new();
        crowd(algorithm, |key, plan, cost, time| {
            let alone = alone
                .entry(key)
                .or_insert_with(|| Limiter::with_clock(plan, time.clock()));
            assert!(
                alone.try_acquire(cost).is_ok(),
                "{plan}: key {key} at {:?}",
                time.now()
            );
        });
    }
}

#[test]
fn a_fixed_window_in_a_crowded_table_admits_at_most_twice_its_amount_in_a_period() {
    let (mut passed, mut worst) = (HashMap::<_, Vec<_>>::new(), 0.0_f64);
    crowd("fixed_window", |key, plan, cost, time| {
        let (rate, calls) = (plan.rate().unwrap(), passed.entry(key).or_default());
        calls.retain(|&(at, _)| at + rate.period() > time.now());
        calls.push((time.now(), cost));
        let permits: u64 = calls.iter().map(|&(_, cost)| cost).sum();
        worst = worst.max(permits as f64 / rate.amount() as f64);
    });
    assert!(worst <= 2.0, "{worst} times the amount");
}

#[test]
fn threads_that_evict_each_others_keys_forgive_none() {
    for (text, plan) in every_algorithm("200/min")
        .iter()
        .zip(every_algorithm("100/min"))
    {
        let ((limiter, _time), plan) = (keyed(text, 1), policy(&plan));
        let served = on_threads(4, |thread| {
            let (rng, mut served) = (&mut Rng::with_seed(thread as u64), [0; 60]);
            for _ in 0..15_000 {
                let key = rng.u64(..60);
                let handle = limiter.key(&key);
                served[key as usize] += u64::from(is_served(if key % 2 == 0 {
                    handle
                } else {
                    handle.with_policy(plan)
                }));
            }
            served
        });
        for key in 0..60 {
            let served: u64 = served.iter().map(|served| served[key]).sum();
            assert!(
                (1..=[200, 100][key % 2]).contains(&served),
                "{text}: {served} for key {key}"
            );
        }
        assert!(limiter.overflowed_calls() > 100, "{text}");
    }
}

#[test]
fn a_change_of_policy_keeps_what_evicted_keys_had_used() {
    for (text, slower) in every_algorithm("5/s").iter().zip(every_algorithm("5/min")) {
        let (limiter, time) = keyed(text, 50);
        (0..500).for_each(|key| _ = limiter.try_acquire(&key, 5));
        limiter.set_policy(policy(&slower)).unwrap();
        time.advance(SECOND * 5);
        assert!((0..500).all(|key| limiter.available(&key) == 0), "{text}");
        time.advance(MINUTE * 2);
        assert!((0..500).all(|key| limiter.available(&key) == 5), "{text}");
    }
}

#[test]
fn an_evicted_key_keeps_its_slow_plan_through_a_pause_or_a_settlement_that_names_none() {
    for (text, slow) in every_algorithm("5/s").iter().zip(every_algorithm("5/min")) {
        for true_cost in [None, Some(4), Some(6)] {
            let (limiter, time) = keyed(text, 1);
            let user = |key| limiter.key(&key).with_policy(policy(&slow));
            let spend = |key| Some((key, user(key).try_acquire(5).ok()?));
            let grants: Vec<_> = (0..100).filter_map(spend).collect();
            assert!(limiter.overflowed_calls() > 0, "{text}");
            for (key, grant) in grants {
                match true_cost {
                    Some(true_cost) => limiter.settle(&key, grant, true_cost),
                    None => limiter.pause_for(&key, MS),
                }
            }
            time.advance(SECOND * 5);
            assert!(
                (0..100).all(|key| user(key).available() <= 1),
                "{text}: {true_cost:?}"
            );
        }
    }
}

#[test]
fn a_flood_mixed_with_returning_users_does_not_build_up() {
    for text in every_algorithm("60/min") {
        let (limiter, time) = keyed(&text, 100);
        let rng = &mut Rng::with_seed(6);
        // For 20 minutes, each has seven times the capacity in new keys and as many calls from users.
        for step in 0..14_000 {
            time.advance(MINUTE / 700);
            _ = limiter.try_acquire(&rng.u64(..300), 1);
            _ = limiter.try_acquire(&(FLOOD + step), 1);
            let left = limiter.available(&u64::MAX);
            assert!(left >= 40, "{text}: {left} at step {step}");
        }
    }
}

#[test]
fn a_greedy_key_gains_nothing_by_being_evicted_between_its_fixed_windows() {
    for seed in 0..20 {
        let (limiter, time) = keyed("fixed_window 20/s", 1);
        let (rng, mut passed) = (&mut Rng::with_seed(seed), HashMap::<_, Vec<_>>::new());
        for step in 0..4000 {
            time.advance(MS * rng.u32(..20));
            flood(&limiter, FLOOD + step..FLOOD + step + rng.u64(..2));
            let key = rng.u64(..10);
            if let Ok(grant) = limiter.take_up_to(&key, [1, 20][rng.usize(..2)]) {
                let times = passed.entry(key).or_default();
                times.extend((0..grant.cost()).map(|_| time.now()));
            }
        }
        let is_within = |run: &[Duration]| run[40] >= run[0] + SECOND;
        assert!(
            passed
                .values()
                .all(|times| times.windows(41).all(is_within)),
            "seed {seed}"
        );
        assert!(limiter.overflowed_calls() > 100, "seed {seed}");
    }
}

#[test]
fn a_flood_on_two_plans_costs_a_newcomer_about_what_one_on_either_does() {
    for algorithm in ["token_bucket", "fixed_window", "sliding_log"] {
        for (plan, keys) in [
            ("300/h", 5000),
            ("300/h", 20_000),
            ("10000/h", 5000),
            ("10000/s", 5000),
        ] {
            // The most that a newcomer lacks, if every `nth` key of the flood is on the plan.
            let lack = |nth: u64| {
                let (limiter, _time) = keyed(&format!("{algorithm} 100/s"), 1000);
                let plan = policy(&format!("{algorithm} {plan}"));
                for number in FLOOD..FLOOD + keys {
                    let key = limiter.key(&number);
                    let key = if number % nth == 0 {
                        key.with_policy(plan)
                    } else {
                        key
                    };
                    _ = key.try_acquire(1);
                }
                (0..500)
                    .map(|key| 100 - limiter.available(&key))
                    .max()
                    .unwrap()
            };
            let (on_one, on_two) = (lack(1), lack(2));
            assert!(
                on_two <= 2 * on_one + 2,
                "{algorithm} {plan}, {keys} keys: {on_two} against {on_one}"
            );
        }
    }
}
