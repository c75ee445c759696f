//! Waiting, on tokio's paused clock.
#![cfg(feature = "tokio")]

mod support;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use futures::{FutureExt, poll};
use support::cases::answer;
use support::limits::{Limit, WAYS};
use support::model::Shape;
use support::policies::{every_algorithm, in_exact_range, up_to};
use support::{DAY, MS, SECOND, policy};
use tickgate::{Clock, KeyedLimiter, Limiter, Reason, all};
use tokio::time::{sleep, timeout};

fn limiter(text: &str) -> (Arc<Limiter>, Clock) {
    let clock = Clock::tokio();
    (
        Arc::new(Limiter::with_clock(policy(text), clock.clone())),
        clock,
    )
}

/// Starts a task that waits, and returns when it passed, or else when it was refused.
async fn waiter(
    limiter: &Arc<Limiter>,
    clock: &Clock,
    cost: u64,
    max_wait: Duration,
) -> tokio::task::JoinHandle<Result<Duration, Duration>> {
    let (limiter, clock) = (limiter.clone(), clock.clone());
    let task = tokio::spawn(async move {
        limiter
            .acquire_within(cost, max_wait)
            .await
            .map(|_| clock.now())
            .map_err(|_| clock.now())
    });
    tokio::task::yield_now().await;
    task
}

#[tokio::test(start_paused = true)]
async fn waiters_pass_in_order_when_the_model_says_and_none_is_refused_a_wait_that_is_enough() {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = in_exact_range(rng);
        if matches!(model.shape, Shape::Leaky { .. }) {
            continue;
        }
        let (limiter, clock) = limiter(&model.text());
        let (mut due, mut tasks) = (Duration::ZERO, Vec::new());
        for _ in 0..15 {
            let cost = up_to(rng, model.max_cost());
            due += model.clone().reserve(due, cost, Duration::MAX).unwrap();
            // tokio's timer fires on whole milliseconds. Only a bucket charges as of the time due.
            let woken =
                |due: Duration| Duration::from_millis(due.as_nanos().div_ceil(1_000_000) as u64);
            // Each booking on a bucket rounds by up to two nanoseconds.
            let rounding =
                Duration::from_nanos(30) * u32::from(model.is_bucket() && !due.is_zero());
            let expected = woken(due - rounding)..=woken(due + rounding);
            if !model.is_bucket() {
                due = woken(due);
            }
            model.record(due, cost);
            tasks.push((
                expected,
                waiter(&limiter, &clock, cost, woken(due) + MS).await,
            ));
        }
        for (expected, task) in tasks {
            let passed = task.await.unwrap().unwrap();
            assert!(expected.contains(&passed), "{}: {passed:?}", model.text());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_overtakes_a_waiter_and_the_wait_counts_the_queue() {
    let (limiter, clock) = limiter("10/s");
    limiter.try_acquire(10).unwrap();
    let large = waiter(&limiter, &clock, 10, DAY).await;
    sleep(MS * 500).await;
    assert_eq!(answer(limiter.try_acquire(1)), Err(Some(MS * 600)));
    assert!(
        limiter.available() == 0
            && limiter.reserve(1, DAY).is_err()
            && limiter.take_up_to(3).is_err()
    );
    assert_eq!(large.await.unwrap(), Ok(SECOND));
    sleep(MS * 100).await;
    limiter.try_acquire(1).unwrap();
}

#[tokio::test(start_paused = true)]
async fn with_a_third_cancelled_the_rest_get_the_full_rate() {
    for text in [
        "token_bucket 100/s burst 1",
        "leaky_bucket 100/s capacity 2000",
        "sliding_log 1/10ms",
    ] {
        let (limiter, clock) = limiter(text);
        let mut tasks = Vec::new();
        for _ in 0..2000 {
            tasks.push(waiter(&limiter, &clock, 1, Duration::MAX).await);
        }
        tasks
            .iter()
            .skip(1)
            .step_by(3)
            .for_each(|task| task.abort());
        let times: Vec<_> = join_all(tasks)
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect();
        assert!(
            times == (0..1333).map(|turn| MS * 10 * turn).collect::<Vec<_>>(),
            "{text}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_times_out_costs_nothing() {
    let (limiter, clock) = limiter("10/s");
    limiter.try_acquire(10).unwrap();
    let head = waiter(&limiter, &clock, 5, DAY).await;
    let impatient = waiter(&limiter, &clock, 5, SECOND).await;
    let last = waiter(&limiter, &clock, 1, DAY).await;
    limiter.pause_for(SECOND * 3);
    assert_eq!(impatient.await.unwrap(), Err(SECOND));
    assert_eq!(
        (head.await.unwrap(), last.await.unwrap()),
        (Ok(SECOND * 3), Ok(MS * 3100))
    );
    assert_eq!(limiter.available(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_hopeless_are_refused_at_once() {
    let limiter = Limiter::with_clock(policy("10/s"), Clock::tokio()).with_max_waiters(2);
    let at_once = |cost, max_wait| {
        limiter
            .acquire_within(cost, max_wait)
            .now_or_never()
            .map(answer)
    };
    limiter.try_acquire(10).unwrap();
    assert_eq!(at_once(11, DAY), Some(Err(None)));
    let (mut first, mut second) = (limiter.acquire(10), limiter.acquire(10));
    assert!(poll!(&mut first).is_pending());
    assert_eq!(at_once(1, SECOND), Some(Err(Some(MS * 1100))));
    assert_eq!(at_once(1, MS * 1100), None);
    assert!(poll!(&mut second).is_pending());
    assert_eq!(at_once(1, DAY), Some(Err(Some(MS * 2100))));
    assert_eq!(at_once(0, DAY), Some(Ok(Duration::ZERO)));
}

#[tokio::test(start_paused = true)]
async fn a_leaky_buckets_capacity_bounds_its_queue_and_late_timers_do_not_add_up() {
    let (limiter, clock) = limiter("leaky_bucket 3000/s capacity 3001");
    let outcomes = join_all((0..3005).map(|_| {
        limiter
            .acquire(1)
            .map(|outcome| outcome.map(|_| clock.now()))
    }))
    .await;
    assert_eq!(
        outcomes.iter().filter(|outcome| outcome.is_err()).count(),
        4
    );
    for (turn, time) in outcomes.into_iter().flatten().enumerate() {
        let due = SECOND * turn as u32 / 3000;
        assert!(due <= time && time <= due + MS, "{turn} at {time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_a_reset_or_a_change_wakes_whoever_can_pass() {
    for text in every_algorithm("2/h") {
        for step in 0..4 {
            let (limiter, clock) = limiter(&text.replace("capacity 2", "capacity 9"));
            let grant = limiter.try_acquire(2).unwrap();
            let task = waiter(&limiter, &clock, 1, Duration::MAX).await;
            sleep(MS).await;
            match step {
                0 => limiter.refund(grant),
                1 => limiter.reset(),
                2 => limiter.set_policy(policy("unlimited")).unwrap(),
                _ => limiter.set_policy(policy("blocked")).unwrap(),
            }
            assert_eq!(
                task.await.unwrap(),
                if step < 3 { Ok(MS) } else { Err(MS) },
                "{text}: {step}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_keys_waiters_hold_up_no_other_key_even_under_a_shared_limit() {
    let (global, clock) = limiter("1/s");
    let users =
        KeyedLimiter::<str>::with_clock(policy("token_bucket 1/h"), 10, clock.clone()).unwrap();
    let both = |user| {
        all([global.charge(1), users.charge(user, 1)])
            .acquire()
            .map(|outcome| outcome.map(|_| clock.now().as_secs()).unwrap())
    };
    assert_eq!(
        join_all(["ada", "ada", "ada", "bob", "eve"].map(both)).await,
        [0, 3600, 7200, 1, 2]
    );
    assert!(
        users.acquire("bob", 1).now_or_never().is_some()
            && users.acquire("ada", 1).now_or_never().is_none()
    );
}

#[tokio::test(start_paused = true)]
async fn waiters_that_name_limits_in_different_orders_all_pass() {
    let ((one, clock), (other, _)) = (limiter("10/s burst 1"), limiter("4/s burst 1"));
    let both = |turn: u32| {
        let [first, second] = if turn.is_multiple_of(2) {
            [&one, &other]
        } else {
            [&other, &one]
        };
        all([first.charge(1), second.charge(1)])
            .acquire()
            .map(|outcome| outcome.map(|_| clock.now()).unwrap())
    };
    let times = timeout(DAY, join_all((0..20).map(both))).await.unwrap();
    assert_eq!(
        times,
        (0..20).map(|turn| MS * 250 * turn).collect::<Vec<_>>()
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_for_a_slow_limit_does_not_shut_a_fast_one() {
    let (fast, slow) = (limiter("1000/s").0, limiter("1/min").0);
    slow.try_acquire(1).unwrap();
    let mut export = std::pin::pin!(all([fast.charge(1), slow.charge(1)]).acquire());
    assert!(poll!(&mut export).is_pending() && fast.try_acquire(1).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_does_not_catch_up_on_time_lost_to_another_limit() {
    let ((leaky, clock), (window, _)) =
        (limiter("leaky_bucket 100/s"), limiter("fixed_window 3/s"));
    let both = |_| {
        all([leaky.charge(1), window.charge(1)])
            .acquire()
            .map(|_| clock.now().as_millis())
    };
    assert_eq!(
        join_all((0..6).map(both)).await,
        [0, 10, 20, 1000, 1010, 1020]
    );
}

#[tokio::test(start_paused = true)]
async fn keys_without_a_slot_still_wait_their_turn() {
    let clock = Clock::tokio();
    let limiter = KeyedLimiter::<u64>::with_clock(policy("1/s"), 1, clock.clone()).unwrap();
    let twice = |key: u64| limiter.acquire(&(key / 2), 1);
    assert!(
        timeout(DAY, join_all((0..400).map(twice)))
            .await
            .unwrap()
            .iter()
            .all(Result::is_ok)
    );
    sleep(SECOND).await;
    assert!(limiter.overflowed_calls() > 0 && limiter.live_keys() == 0);
}

#[test]
fn blocked_threads_pass_in_order_with_no_runtime() {
    let (limiter, _time) = support::limiter("token_bucket 1/h");
    let mut grant = limiter.try_acquire(1).unwrap();
    assert_eq!(
        answer(limiter.acquire_blocking_within(1, SECOND)),
        Err(Some(SECOND * 3600))
    );
    std::thread::scope(|scope| {
        let enqueue = |place: u32| {
            let thread = scope.spawn(|| limiter.acquire_blocking(1).unwrap());
            while answer(limiter.peek(1)) != Err(Some(SECOND * 3600 * (place + 2))) {
                std::thread::yield_now();
            }
            thread
        };
        for thread in [0, 1, 2].map(enqueue) {
            limiter.refund(grant);
            grant = thread.join().unwrap();
        }
    });
    assert_eq!(answer(limiter.peek(1)), Err(Some(SECOND * 3600)));
}

#[test]
fn acquire_allocates_nothing_when_permits_are_there() {
    let (limiter, _time) = support::limiter("1000/s");
    let allocations = allocation_counter::measure(|| {
        limiter.acquire(1).now_or_never().unwrap().unwrap();
        all([limiter.charge(1)])
            .acquire()
            .now_or_never()
            .unwrap()
            .unwrap();
        limiter.acquire_blocking(1).unwrap();
    });
    assert_eq!((allocations.count_total, limiter.available()), (0, 997));
}

/// Every algorithm at `rate` in each way, on tokio's clock.
fn every_limit(rate: &str) -> impl Iterator<Item = (Limit, Clock)> {
    let each_way = |text: String| {
        (0..WAYS).map(move |way| {
            let clock = Clock::tokio();
            (Limit::new(way, &text, clock.clone()), clock)
        })
    };
    every_algorithm(rate).into_iter().flat_map(each_way)
}

#[tokio::test(start_paused = true)]
async fn waiters_leave_a_paused_bucket_at_its_rate_and_a_window_at_once() {
    for (limit, clock) in every_limit("60/min") {
        limit.pause_for(SECOND * 30);
        let wait = |_| {
            all([limit.charge(1)])
                .acquire()
                .map(|outcome| outcome.map(|_| clock.now()).unwrap())
        };
        let gap = SECOND * u32::from(limit.is("bucket"));
        let expected: Vec<_> = (0..50).map(|turn| SECOND * 30 + gap * turn).collect();
        assert_eq!(join_all((0..50).map(wait)).await, expected, "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_with_two_charges_on_one_limit_waits_for_their_sum() {
    for (limit, clock) in every_limit("10/s") {
        limit.try_acquire(2).unwrap();
        let due = limit.wait(if limit.is("leaky") { 1 } else { 9 });
        if limit.is("leaky") {
            limit.set_policy("leaky_bucket 10/s capacity 20");
        }
        let grants = all(vec![limit.charge(5), limit.charge(4)])
            .acquire()
            .await
            .unwrap();
        assert_eq!(
            (grants[0].cost(), grants[1].cost(), clock.now()),
            (5, 4, due),
            "{limit}"
        );
        assert!(limit.available() <= 1, "{limit}");
        sleep(SECOND * 2).await;
        assert!(limit.try_acquire(10).is_ok(), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_panics_at_any_point_of_a_wait_leaves_the_limit_working() {
    for text in every_algorithm("10/s") {
        let text = text.replace("capacity 10", "capacity 20");
        for way in 0..WAYS {
            for reading in 1.. {
                let countdown = Arc::new(AtomicU64::new(0));
                let limit = Limit::new(
                    way,
                    &text,
                    support::failing_clock(countdown.clone(), Clock::tokio()),
                );
                limit.try_acquire(10).unwrap();
                countdown.store(reading, Ordering::SeqCst);
                let outcome = AssertUnwindSafe(all([limit.charge(1)]).acquire())
                    .catch_unwind()
                    .await;
                countdown.store(0, Ordering::SeqCst);
                sleep(SECOND * 3).await;
                assert!(limit.try_acquire(10).is_ok(), "{limit}: reading {reading}");
                let next = timeout(DAY, all([limit.charge(1)]).acquire()).await;
                assert!(matches!(next, Ok(Ok(_))), "{limit}: reading {reading}");
                if outcome.is_ok() {
                    assert!(reading > 3, "{limit}");
                    break;
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_tells_a_queue_from_a_full_queue() {
    let limiter = Limiter::with_clock(policy("10/s"), Clock::tokio()).with_max_waiters(1);
    limiter.try_acquire(10).unwrap();
    let mut head = limiter.acquire(1);
    assert!(poll!(&mut head).is_pending());
    let refusals = [limiter.try_acquire(1), limiter.acquire(1).await].map(Result::unwrap_err);
    assert_eq!(
        refusals.map(|denied| denied.reason()),
        [Reason::Queued, Reason::QueueFull]
    );
    assert_eq!(
        refusals.map(|denied| denied.to_string()),
        [
            "other callers are waiting for the rate limit; retry after 200ms",
            "the rate limit's queue is full; retry after 200ms"
        ]
    );
}
