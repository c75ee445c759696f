//! Refunds and settling, of grants that did not wait.

mod support;

use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use support::account::Account;
use support::cases::answer;
use support::limits::{Limit, each_way, every_limit};
use support::policies::{cost, every_algorithm, in_exact_range, pause, up_to};
use support::{DAY, MS, NANO, SECOND, limiter, on_threads, policy};
use tickgate::{KeyedLimiter, ManualClock};

#[test]
fn settling_pauses_resets_and_new_amounts_leave_neither_more_nor_less_than_the_model() {
    for seed in 0..4000 {
        let rng = &mut Rng::with_seed(seed);
        let mut account = Account::new(in_exact_range(rng));
        let (limit, time) = Limit::manual(seed, &account.model.text());
        let (is_bucket, mut grants) = (account.model.is_bucket(), Vec::new());
        for step in 0..60 {
            let idle = MS * (pause(rng, &account.model, MS).as_millis() as u32 / rng.u32(1..8));
            time.advance(idle);
            account.advance(idle);
            match rng.u8(..24) {
                0 => {
                    let length = pause(rng, &account.model, MS);
                    limit.pause_for(length);
                    account.pause_for(length);
                }
                1 if rng.bool() => {
                    limit.reset();
                    account.reset();
                }
                2 => {
                    if !is_bucket {
                        account.model.amount = up_to(rng, 10_000);
                    }
                    limit.set_policy(rng.choice(["blocked", "unlimited"]).unwrap());
                    limit.set_policy(&account.model.text());
                }
                3..11 if !grants.is_empty() => {
                    let (entry, grant): (_, tickgate::Grant) =
                        grants.swap_remove(rng.usize(..grants.len()));
                    let most = grant.cost() * (1 + u64::from(is_bucket));
                    let true_cost = rng.u64(..=most) * rng.u64(..2);
                    limit.settle(grant, true_cost);
                    account.settle(entry, true_cost);
                }
                _ => {
                    let cost = up_to(rng, account.model.max_cost());
                    let grant = limit.try_acquire(cost).ok();
                    let is_due = account.wait(cost).is_zero();
                    assert_eq!(grant.is_some(), is_due, "{limit}: seed {seed}, step {step}");
                    grants.extend(grant.map(|grant| (account.take(cost), grant)));
                }
            }
            // Not after every step, since a look may tidy up what a step left behind.
            if rng.bool() {
                let cost = up_to(rng, account.model.max_cost());
                let (wait, expected) = (limit.wait(cost), account.wait(cost));
                assert_eq!(wait, expected, "{limit}: seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn settling_an_old_estimate_gives_back_all_that_it_did_not_use() {
    for (limit, time) in every_limit("60000/min").filter(|(limit, _)| !limit.is("leaky")) {
        let [first, _] = [4000, 56_000].map(|cost| limit.try_acquire(cost).unwrap());
        time.advance(SECOND * 4);
        limit.settle(first, 500);
        let refilled = if limit.is("bucket") { 4000 } else { 0 };
        assert_eq!(limit.available(), 3500 + refilled, "{limit}");
    }
}

#[test]
fn late_refunds_oldest_first_give_everything_back() {
    for (limit, time) in every_limit("10/10s") {
        let grants = [5, 5].map(|cost| limit.reserve(cost, DAY).unwrap());
        time.advance(SECOND * 5);
        grants.into_iter().for_each(|grant| limit.refund(grant));
        assert_eq!(limit.available(), 10, "{limit}");
    }
}

#[test]
fn a_client_that_settles_slowly_far_below_its_estimates_is_never_refused() {
    // Fifteen estimates in flight fill a window by themselves, so a window gets room for more.
    let windows = every_limit("80000/min").filter(|(limit, _)| !limit.is("bucket"));
    for (limit, time) in each_way("60000/min").chain(windows) {
        let mut in_flight = std::collections::VecDeque::new();
        for call in 0..600 {
            if in_flight.len() == 15 {
                limit.settle(in_flight.pop_front().unwrap(), 500);
            }
            let grant = limit.try_acquire(4000);
            in_flight.push_back(grant.unwrap_or_else(|_| panic!("{limit}: call {call}")));
            time.advance(SECOND * 2);
        }
    }
}

#[test]
fn another_keys_refund_takes_nothing_from_this_keys() {
    for text in every_algorithm("6000/min") {
        let time = ManualClock::new();
        let keyed = KeyedLimiter::<u64>::with_clock(policy(&text), 50, time.clock()).unwrap();
        let [_, small] = [5000, 1000].map(|cost| keyed.reserve(&1, cost, DAY).unwrap());
        keyed.refund(&2, keyed.try_acquire(&2, 6000).unwrap());
        time.advance(SECOND * 10);
        keyed.refund(&1, small);
        match text.split(' ').next().unwrap() {
            "token_bucket" => assert_eq!(keyed.available(&1), 2000),
            "leaky_bucket" => assert_eq!(answer(keyed.peek(&1, 1)), Err(Some(SECOND * 40))),
            _ => assert_eq!(keyed.available(&1), 1000, "{text}"),
        }
    }
}

#[test]
fn lowering_to_more_than_is_there_leaves_a_grant_refundable() {
    for (limit, _time) in every_limit("10000/min") {
        let grant = limit.try_acquire(4000).unwrap();
        limit.lower_to(u64::MAX);
        limit.settle(grant, 500);
        if limit.is("leaky") {
            assert_eq!(limit.wait(1), SECOND * 3, "{limit}");
        } else {
            assert_eq!(limit.available(), 9500, "{limit}");
        }
    }
}

#[test]
fn overlapping_refunded_calls_leave_room_for_a_slow_caller() {
    for (limit, time) in every_limit("5/15min").filter(|(limit, _)| !limit.is("leaky")) {
        for _ in 0..6 {
            let pair = [(); 2].map(|()| {
                time.advance(SECOND);
                limit.try_acquire(1).unwrap()
            });
            pair.into_iter().for_each(|grant| limit.refund(grant));
        }
        for call in 0..20 {
            assert!(limit.try_acquire(1).is_ok(), "{limit}: call {call}");
            time.advance(SECOND * 240);
        }
    }
}

#[test]
fn a_late_refund_goes_into_a_bucket_but_not_into_a_later_window() {
    for (limit, time) in every_limit("10/s") {
        let old = limit.try_acquire(10).unwrap();
        time.advance(SECOND * 2);
        limit.try_acquire(10).unwrap();
        limit.refund(old);
        let expected = if limit.is("bucket") { 10 } else { 0 };
        assert_eq!(limit.available(), expected, "{limit}");
    }
}

#[test]
fn a_refund_fills_a_bucket_no_further_than_its_burst() {
    for (limit, time) in each_way("1/s burst 10") {
        let grant = limit.try_acquire(8).unwrap();
        time.advance(SECOND * 6);
        limit.refund(grant);
        limit.try_acquire(10).unwrap();
        assert_eq!(limit.wait(1), SECOND, "{limit}");
    }
}

#[test]
fn a_grant_outlives_a_lowering_and_a_change_and_in_a_bucket_a_reset() {
    for step in ["reset", "lower", "amount", "period"] {
        for (limit, time) in every_limit("10/s").filter(|(limit, _)| !limit.is("leaky")) {
            time.advance(MS * 4300);
            let (grant, text) = (limit.try_acquire(4).unwrap(), limit.policy().to_string());
            match step {
                "reset" => limit.reset(),
                "lower" => limit.lower_to(2),
                "amount" => limit.set_policy(&text.replace("10/", "20/")),
                _ => limit.set_policy(&text.replace("/s", "/2s")),
            }
            limit.take_up_to(20).unwrap();
            limit.refund(grant);
            let is_void = step == "reset" && !limit.is("bucket");
            let expected = if is_void { 0 } else { 4 };
            assert_eq!(limit.available(), expected, "{limit}: {step}");
        }
    }
}

#[test]
fn resetting_one_key_spares_the_refunds_of_the_others() {
    for text in every_algorithm("10/s") {
        let keyed =
            KeyedLimiter::<u64>::with_clock(policy(&text), 10, ManualClock::new().clock()).unwrap();
        let grant = keyed.try_acquire(&1, 4).unwrap();
        keyed.try_acquire(&0, 4).unwrap();
        keyed.reset(&0);
        keyed.refund(&1, grant);
        keyed.refund(&0, keyed.try_acquire(&0, 10).unwrap());
        assert_eq!([0, 1].map(|key| keyed.available(&key)), [10; 2], "{text}");
    }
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
