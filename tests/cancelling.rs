//! Cancelling reservations: the others keep their times, and no time is booked twice.

mod support;

use std::time::Duration;

use fastrand::Rng;
use support::cases::answer;
use support::limits::{Limit, each_way, every_limit};
use support::model::{Model, Shape};
use support::policies::{every_algorithm, in_exact_range, pause, up_to};
use support::{DAY, MS, SECOND, limiter};
use tickgate::Grant;

/// A policy with room for a queue.
fn with_queue(rng: &mut Rng) -> Model {
    let mut model = in_exact_range(rng);
    if let Shape::Leaky { capacity } = &mut model.shape {
        *capacity *= 8;
    }
    model
}

fn any_cost(rng: &mut Rng, model: &Model) -> u64 {
    match model.shape {
        Shape::Leaky { capacity } => up_to(rng, capacity / 8),
        _ => up_to(rng, model.max_cost()),
    }
}

fn short_pause(rng: &mut Rng, model: &Model) -> Duration {
    MS * (pause(rng, model, MS).as_millis() as u32 / 4)
}

#[test]
fn cancelling_books_no_time_twice_and_a_window_or_log_loses_none() {
    for seed in 0..6000 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = with_queue(rng);
        let (limit, time) = Limit::manual(seed, &model.text());
        let mut grants = Vec::<(usize, Duration, Grant)>::new();
        for step in 0..40 {
            time.advance(short_pause(rng, &model));
            let now = time.now();
            // A bucket's late refund may be spent again, which the model does not allow for.
            grants.retain(|(_, start, _)| !model.is_bucket() || *start > now);
            if rng.u8(..5) < 2 && !grants.is_empty() {
                let (number, _, grant) = grants.swap_remove(rng.usize(..grants.len()));
                let true_cost = rng.u64(..grant.cost()) * u64::from(rng.u8(..3) == 0);
                limit.settle(grant, true_cost);
                model.amend(number, true_cost);
                continue;
            }
            let cost = any_cost(rng, &model);
            let Ok(grant) = limit.reserve(cost, DAY * 300) else {
                continue;
            };
            let (delay, due) = (grant.delay(), model.clone().reserve(now, cost, DAY * 300));
            let is_right = match model.shape {
                Shape::Log | Shape::Sliced { .. } | Shape::Aligned => Ok(delay) == due,
                // Freed permits may be used before a reservation in the same window starts.
                Shape::Sliding => delay <= due.unwrap(),
                _ => true,
            };
            assert!(
                is_right,
                "{limit}: seed {seed}, step {step}: {delay:?} for {due:?}"
            );
            grants.push((model.record(now + delay, cost), now + delay, grant));
        }
        assert!(model.is_never_over(), "{limit}: seed {seed}");
    }
}

#[test]
fn once_all_are_cancelled_in_any_order_it_is_as_if_none_had_been_made() {
    for seed in 0..6000 {
        let rng = &mut Rng::with_seed(seed);
        let model = with_queue(rng);
        let (limit, time) = Limit::manual(seed, &model.text());
        let twin = Limit::new(0, &model.text(), time.clock());
        for round in 0..3 {
            for _ in 0..rng.u8(..4) {
                time.advance(pause(rng, &model, MS));
                let cost = any_cost(rng, &model);
                let [one, other] = [&limit, &twin].map(|limit| answer(limit.reserve(cost, DAY)));
                assert_eq!(one, other, "{limit}: seed {seed}, round {round}");
            }
            let mut grants = Vec::new();
            for _ in 0..up_to(rng, 30) {
                grants.extend(limit.reserve(any_cost(rng, &model), DAY * 300));
                if rng.u8(..3) == 0 && !grants.is_empty() {
                    limit.refund(grants.swap_remove(rng.usize(..grants.len())));
                }
            }
            rng.shuffle(&mut grants);
            grants.into_iter().for_each(|grant| limit.refund(grant));
            let cost = any_cost(rng, &model);
            assert_eq!(
                (limit.reset_after(), limit.wait(cost)),
                (twin.reset_after(), twin.wait(cost)),
                "{limit}: seed {seed}, round {round}"
            );
        }
    }
}

#[test]
fn a_token_bucket_returns_at_least_the_refund_less_what_is_booked_behind_and_at_most_the_refund() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        // A permit takes a millisecond, so the time until the bucket is full counts its debt.
        let burst = up_to(rng, 20);
        let (limit, time) = Limit::manual(seed, &format!("1000/s burst {burst}"));
        let debt = || limit.reset_after().as_millis() as u64;
        // In order of booking, each with the permits that it still stands for.
        let (mut bookings, mut owed) = (Vec::<(Option<Grant>, u64)>::new(), 0);
        for step in 0..40 {
            time.advance(MS * up_to(rng, burst) as u32 * u32::from(rng.u8(..4) == 0));
            let index = rng.usize(..=bookings.len());
            let grant = bookings.get_mut(index).and_then(|(grant, _)| grant.take());
            let Some(grant) = grant else {
                let cost = up_to(rng, burst);
                bookings.push((limit.reserve(cost, DAY).ok(), cost));
                continue;
            };
            let (amount, before) = (up_to(rng, grant.cost()), debt());
            let behind: u64 = bookings[index + 1..].iter().map(|(_, cost)| cost).sum();
            let true_cost = grant.cost() - amount;
            limit.settle(grant, true_cost);
            owed += amount;
            let (back, least) = (before - debt(), amount.saturating_sub(behind).min(before));
            assert!(
                (least..=owed).contains(&back),
                "{limit}: seed {seed}, step {step}: {back} of {amount} with {behind} behind"
            );
            owed -= back;
        }
    }
}

/// The most by which a bucket that gains a permit each millisecond is overdrawn, if each count is
/// taken at its time. A negative count is a refund.
fn overdraft(burst: i64, mut uses: Vec<(Duration, i64)>) -> i64 {
    uses.sort_by_key(|(time, _)| *time);
    let (mut debt, mut last, mut most) = (0, Duration::ZERO, burst);
    for (time, count) in uses {
        let paid = (time - last).as_millis() as i64;
        debt = ((debt - paid).max(0) + count).max(0);
        (last, most) = (time, most.max(debt));
    }
    most - burst
}

#[test]
fn a_token_bucket_is_overdrawn_by_no_more_than_was_added_back_before_a_reservation() {
    for seed in 0..20_000 {
        let rng = &mut Rng::with_seed(seed);
        let (limiter, time) = limiter("1000/s burst 10");
        let (mut uses, mut grants) = (Vec::<(Duration, i64)>::new(), Vec::<(usize, Grant)>::new());
        let (mut added_back, mut allowed) = (0, 0);
        for _ in 0..30 {
            time.advance(MS * rng.u32(1..12) * u32::from(rng.u8(..4) == 0));
            let now = time.now();
            if rng.u8(..5) < 3 || grants.is_empty() {
                let grant = limiter.reserve(up_to(rng, 10), DAY).unwrap();
                uses.push((now + grant.delay(), grant.cost() as i64));
                grants.push((uses.len() - 1, grant));
                continue;
            }
            let (index, grant) = grants.swap_remove(rng.usize(..grants.len()));
            let amount = rng.u64(1..=2 * grant.cost()).min(grant.cost());
            let true_cost = grant.cost() - amount;
            limiter.settle(grant, true_cost);
            if uses[index].0 > now {
                uses[index].1 -= amount as i64;
                continue;
            }
            // A refund with no reservation ahead leaves no record. If a grant that has started is
            // then refunded from in front of one, that much of what is behind it goes unseen.
            if uses.iter().any(|&(start, count)| start > now && count > 0) {
                allowed += added_back;
            } else {
                added_back += amount as i64;
            }
            uses.push((now, -(amount as i64)));
        }
        assert!(overdraft(10, uses) <= allowed, "seed {seed}");
    }
}

#[test]
fn a_cancelled_reservation_stays_behind_a_kept_one_when_an_earlier_cancellation_is_paid_off() {
    for (limit, time) in each_way("1000/s burst 10") {
        let reserve = |cost| limit.reserve(cost, DAY).unwrap();
        let [_, large, small] = [10, 10, 2].map(reserve);
        limit.refund(large);
        let kept = reserve(10);
        assert_eq!(kept.delay(), MS * 14, "{limit}");
        limit.settle(kept, 8);
        limit.refund(small);
        time.set(MS * 12);
        let late = reserve(8);
        time.set(MS * 20);
        limit.refund(reserve(10));
        limit.refund(late);
        assert_eq!(limit.reset_after(), MS * 2, "{limit}");
    }
}

#[test]
fn six_hundred_reservations_cancelled_oldest_first_leave_the_limit_as_new() {
    for (limit, _time) in every_limit("10/s") {
        if limit.is("leaky") {
            limit.set_policy("leaky_bucket 10/s capacity 600");
        }
        let grants: Vec<_> = (0..600).map(|_| limit.reserve(1, DAY).unwrap()).collect();
        grants.into_iter().for_each(|grant| limit.refund(grant));
        assert_eq!(
            (limit.available(), limit.reset_after()),
            (limit.policy().max_cost(), Duration::ZERO),
            "{limit}"
        );
    }
}

#[test]
fn cancelling_in_the_middle_returns_the_cost_less_what_is_behind() {
    for (limit, time) in each_way("10/s burst 2") {
        let [_, second, _] = [2, 2, 1].map(|cost| limit.reserve(cost, DAY).unwrap());
        time.set(MS * 200);
        limit.refund(second);
        assert_eq!(answer(limit.reserve(2, DAY)), Ok(MS * 200), "{limit}");
    }
}

#[test]
fn a_call_that_passed_in_a_gap_does_not_keep_cancelled_permits_from_coming_back() {
    for (limit, _time) in each_way("10/s") {
        limit.try_acquire(2).unwrap();
        let [large, small] = [10, 1].map(|cost| limit.reserve(cost, DAY).unwrap());
        limit.refund(large);
        let first = limit.try_acquire(2).unwrap();
        limit.refund(small);
        let second = limit.try_acquire(1).unwrap();
        [first, second]
            .into_iter()
            .for_each(|grant| limit.refund(grant));
        assert_eq!(limit.available(), 8, "{limit}");
    }
}

#[test]
fn cancelling_a_reserved_window_reopens_the_one_before() {
    for (limit, time) in each_way("fixed_window 10/s").chain(each_way("aligned_window 10/s")) {
        limit.try_acquire(4).unwrap();
        let grants = [7, 1].map(|cost| limit.reserve(cost, DAY).unwrap());
        grants.into_iter().for_each(|grant| limit.refund(grant));
        assert_eq!((limit.available(), limit.wait(7)), (6, SECOND), "{limit}");
        time.advance(SECOND);
        limit.pause_for(SECOND * 5);
        limit.refund(limit.reserve(1, DAY).unwrap());
        time.advance(SECOND * 5);
        assert_eq!(limit.reset_after(), Duration::ZERO, "{limit}");
    }
}

#[test]
fn cancelling_the_last_reservation_frees_its_time_and_one_in_the_middle_books_none_twice() {
    for text in every_algorithm("1/s") {
        let (limiter, _time) = limiter(&text.replace("capacity 1", "capacity 9"));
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
fn a_leaky_bucket_books_no_time_twice_after_an_old_grant_has_shortened_its_queue() {
    let (limiter, time) = support::limiter("leaky_bucket 12/s capacity 12");
    let old = limiter.try_acquire(4).unwrap();
    time.advance(SECOND);
    let draining = limiter.try_acquire(6).unwrap();
    limiter.refund(old);
    let delays = [(); 2].map(|()| limiter.reserve(1, SECOND).unwrap().delay());
    limiter.refund(draining);
    assert!(limiter.reserve(1, SECOND).unwrap().delay() > delays[1]);
}

#[test]
fn a_refund_in_a_pause_moves_no_leaky_booking_under_one_for_its_end() {
    for (limit, _time) in each_way("leaky_bucket 10/s capacity 12") {
        let book = |cost| limit.reserve(cost, Duration::MAX);
        let started = book(1).unwrap();
        limit.pause_for(SECOND);
        let first = book(7).unwrap();
        limit.refund(started);
        assert_eq!(book(1).unwrap().delay(), MS * 1700, "{limit}");
        limit.refund(first);
        assert_eq!(book(4).unwrap().delay(), MS * 1800, "{limit}");
    }
}
