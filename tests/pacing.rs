//! Waiting never hangs, and delivers the whole rate.
#![cfg(feature = "tokio")]

mod support;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt, poll, stream};
use support::policies::every_algorithm;
use support::{DAY, MS, SECOND, policy};
use tickgate::{Clock, KeyedLimiter, Limiter, Reason, all};
use tokio::time::{advance, sleep, timeout};

fn limiter(text: &str) -> (Limiter, Clock) {
    let clock = Clock::tokio();
    (Limiter::with_clock(policy(text), clock.clone()), clock)
}

/// Each algorithm at one call in 100 ms, with how long it takes a call under overload.
fn one_at_a_time() -> [(&'static str, Duration); 7] {
    [
        ("10/s burst 1", MS * 100),
        ("leaky_bucket 10/s", MS * 100),
        ("fixed_window 1/100ms", MS * 100),
        ("aligned_window 1/100ms", MS * 100),
        ("sliding_window 1/100ms", MS * 200),
        ("sliced_window 1/100ms slices 10", MS * 110),
        ("sliding_log 1/100ms", MS * 100),
    ]
}

#[tokio::test(start_paused = true)]
async fn futures_that_are_not_polled_hold_nobody_up_past_their_turn() {
    for ((text, interval), buffered) in one_at_a_time()
        .into_iter()
        .flat_map(|case| [2, 40].map(|buffered| (case, buffered)))
    {
        let clock = Clock::tokio();
        let keyed = KeyedLimiter::<str>::with_clock(policy(text), 10, clock.clone()).unwrap();
        let call = || {
            keyed
                .acquire("key", 1)
                .map(|grant| grant.map(|_| clock.now()).unwrap())
        };
        let mut items = stream::iter(0..50)
            .map(|_| call())
            .buffer_unordered(buffered);
        let mut times = Vec::new();
        while let Some(time) = items.next().await {
            times.extend([time, timeout(DAY, call()).await.expect("it hung")]);
        }
        // A window or a log cannot make up for the moment that it takes to find a waiter absent.
        let slack = if text.contains("/s") { 1.01 } else { 1.06 };
        assert!(
            clock.now() <= (interval * 99).mul_f64(slack),
            "{text}, {buffered}: {:?}",
            clock.now()
        );
        assert!(
            times.windows(2).all(|pair| pair[1] - pair[0] >= MS * 92),
            "{text}: {times:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_not_polled_keeps_its_place_until_its_turn_and_is_first_when_it_returns() {
    for (text, interval) in one_at_a_time() {
        let (limiter, _clock) = limiter(text);
        limiter.try_acquire(1).unwrap();
        let (mut first, mut second) = (limiter.acquire(1), limiter.acquire(1));
        assert!(poll!(&mut first).is_pending());
        assert_eq!(
            limiter.peek(1).unwrap_err().reason(),
            Reason::Queued,
            "{text}"
        );
        sleep(interval + MS * 10).await;
        limiter.try_acquire(1).expect(text);
        assert!(poll!(&mut second).is_pending());
        tokio::select! {
            biased;
            _ = second => panic!("{text}: the later waiter went first"),
            grant = first => assert!(grant.is_ok()),
        }
    }
}

#[test]
fn a_parked_thread_passes_a_future_whose_runtime_has_stopped() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let limiter = Limiter::new(policy("leaky_bucket 100/s"));
    let mut absent = limiter.acquire(1);
    runtime.block_on(async {
        limiter.try_acquire(1).unwrap();
        limiter.pause_for(DAY);
        assert!(poll!(&mut absent).is_pending());
    });
    limiter.reset();
    limiter.acquire_blocking(1).unwrap();
}

#[test]
fn a_parked_thread_passes_stopped_futures_that_reach_the_front_while_it_sleeps() {
    for (futures, has_thread_ahead) in [(1, true), (2, false), (40, true)] {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let limiter = Arc::new(Limiter::new(policy("1/h burst 1")));
        limiter.try_acquire(1).unwrap();
        let (passed, outcomes) = std::sync::mpsc::channel();
        let queue_thread = || {
            let wait = || limiter.peek(1).unwrap_err().retry_after().unwrap();
            let (before, limiter, passed) = (wait(), limiter.clone(), passed.clone());
            std::thread::spawn(move || passed.send(limiter.acquire_blocking(1)));
            while wait() < before + SECOND * 1800 {
                std::thread::yield_now();
            }
        };
        if has_thread_ahead {
            queue_thread();
        }
        let mut absent = Vec::from_iter((0..futures).map(|_| limiter.acquire(1)));
        for future in &mut absent {
            runtime.block_on(async { assert!(poll!(future).is_pending()) });
        }
        queue_thread();
        limiter.set_policy(policy("1000/s burst 1")).unwrap();
        for _ in 0..=u8::from(has_thread_ahead) {
            let outcome = outcomes.recv_timeout(SECOND * 20).expect("it hung");
            assert!(outcome.is_ok());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_lets_ordinary_callers_queue() {
    let (in_a_row, clock) = limiter("leaky_bucket 1/s");
    for turn in 0..100 {
        in_a_row.acquire(1).await.unwrap();
        assert_eq!(clock.now(), SECOND * turn);
    }
    let (at_once, clock) = limiter("leaky_bucket 1/s");
    let times = join_all((0..20).map(|_| {
        at_once
            .acquire(1)
            .map(|grant| grant.map(|_| clock.now()).unwrap())
    }))
    .await;
    assert_eq!(times, Vec::from_iter((0..20).map(|turn| SECOND * turn)));
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_finds_nobody_waiting_always_gets_into_a_leaky_bucket() {
    let (limiter, clock) = limiter("leaky_bucket 10/s capacity 10");
    limiter.acquire(6).await.unwrap();
    let mut second = limiter.acquire(6);
    assert!(poll!(&mut second).is_pending());
    assert_eq!(
        limiter.acquire(6).await.unwrap_err().reason(),
        Reason::QueueFull
    );
    second.await.unwrap();
    assert_eq!(clock.now(), MS * 600);
}

/// How many calls one task gets through in `time`.
async fn calls_in(limiter: &Limiter, time: Duration) -> u64 {
    let mut calls = 0;
    let forever = async {
        loop {
            limiter.acquire(1).await.unwrap();
            calls += 1;
        }
    };
    let _: Result<(), _> = timeout(time, forever).await;
    calls
}

#[tokio::test(start_paused = true)]
async fn one_task_in_a_loop_gets_a_buckets_whole_rate_and_no_more() {
    for text in [
        "leaky_bucket 10000/s",
        "leaky_bucket 777/s",
        "10000/s burst 1",
        "1000/s burst 1",
        "333/s burst 1",
        "100/s burst 1",
        "20000/s burst 7",
    ] {
        let (limiter, _clock) = limiter(text);
        let amount = limiter.policy().rate().unwrap().amount();
        let calls = calls_in(&limiter, SECOND).await;
        assert!(
            (amount * 99 / 100..=amount + 7).contains(&calls),
            "{text}: {calls}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_timer_lets_no_more_through_a_window_or_a_log() {
    for text in ["fixed_window 1/1500us", "sliding_log 1/1500us"] {
        let (limiter, _clock) = limiter(text);
        // The timer fires on whole milliseconds, and each call is charged only then.
        assert!(
            (500..=501).contains(&calls_in(&limiter, SECOND).await),
            "{text}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_makes_up_for_a_few_milliseconds_and_not_for_a_stall() {
    for text in ["leaky_bucket 10/10ms capacity 1000", "10/10ms burst 1"] {
        let (limiter, clock) = limiter(text);
        let mut waiters = pin!(join_all(
            (0..300).map(|_| limiter.acquire(1).map(|_| clock.now()))
        ));
        assert!(timeout(MS * 20, &mut waiters).await.is_err());
        advance(MS * 100).await;
        let times = waiters.await;
        let in_one_period = |&start: &Duration| {
            times
                .iter()
                .filter(|&&time| (start..start + MS * 10).contains(&time))
                .count()
        };
        assert_eq!(times.iter().map(in_one_period).max(), Some(15), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_calls_that_all_pass_lets_its_task_do_other_things() {
    let (limiter, _clock) = limiter("unlimited");
    let lone = async {
        for _ in 0..10_000 {
            limiter.acquire(1).await.unwrap();
        }
    };
    assert!(poll!(pin!(lone)).is_pending());
    tokio::task::yield_now().await;
    let joint = async {
        for _ in 0..10_000 {
            all([limiter.charge(1)]).acquire().await.unwrap();
        }
    };
    assert!(poll!(pin!(joint)).is_pending());
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_the_burst_is_waited_for_in_parts() {
    for text in every_algorithm("1000/s") {
        let (limiter, clock) = limiter(&text);
        let message = limiter.acquire(8000).await.unwrap_err().to_string();
        assert!(message.contains("`acquire_in_parts`"), "{message}");
        assert!(
            !limiter
                .try_acquire(8000)
                .unwrap_err()
                .to_string()
                .contains("parts")
        );
        limiter.acquire_in_parts(8000).await.unwrap();
        assert!(
            (SECOND * 7..=MS * 8100).contains(&clock.now()),
            "{text}: {:?}",
            clock.now()
        );
        assert_eq!(limiter.available(), 0, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn parts_follow_a_change_of_policy() {
    let (limiter, clock) = limiter("100/s");
    let change = |text| {
        let (limiter, next) = (&limiter, policy(text));
        sleep(MS * 500).map(move |()| limiter.set_policy(next).unwrap())
    };
    let (outcome, ()) = tokio::join!(limiter.acquire_in_parts(300), change("100/s burst 10"));
    assert!(
        outcome.is_ok() && clock.now() <= SECOND * 3,
        "{:?}",
        clock.now()
    );
    let (outcome, ()) = tokio::join!(limiter.acquire_in_parts(300), change("blocked"));
    assert_eq!(outcome.unwrap_err().reason(), Reason::Blocked);
}

#[test]
fn a_runtime_with_no_timer_fails_once_and_leaves_the_limit_open() {
    let (limiter, time) = support::limiter("1/s");
    let (limiter, runtime) = (
        Arc::new(limiter),
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap(),
    );
    limiter.try_acquire(1).unwrap();
    let waiter = limiter.clone();
    let failure = runtime
        .block_on(runtime.spawn(async move { waiter.acquire(1).await }))
        .unwrap_err();
    assert!(failure.to_string().contains("enable_time"), "{failure}");
    time.advance(SECOND);
    limiter.try_acquire(1).unwrap();
}

#[test]
fn keys_that_had_waiters_leave_no_memory_behind() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let _context = runtime.enter();
    let limiter = KeyedLimiter::<u64>::with_clock(policy("1/s"), 20_000, Clock::tokio()).unwrap();
    let memory = allocation_counter::measure(|| {
        let grants = runtime.block_on(join_all(
            (0..40_000).map(|call| limiter.acquire(&(call / 2), 1)),
        ));
        assert!(grants.iter().all(Result::is_ok));
    });
    assert!(
        memory.bytes_max > 5_000_000 && memory.bytes_current < 20_000,
        "{memory:?}"
    );
}
