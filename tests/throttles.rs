//! Throttled streams and bytes, on tokio's paused clock.
#![cfg(feature = "tokio")]

mod support;

use std::io;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{FutureExt, StreamExt, poll};
use support::{DAY, MS, SECOND, policy};
use tickgate::{Clock, KeyedLimiter, Limiter, Throttle, ThrottledIo, ThrottledStream};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, repeat, sink};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

/// As users write them, so the leaky bucket has its default capacity, which is a long queue.
fn every_algorithm(rate: &str) -> [String; 7] {
    support::policies::every_algorithm(rate).map(|text| match text.split_once(" capacity") {
        Some((default, _)) => default.into(),
        None => text,
    })
}

fn limiter(text: &str) -> (Arc<Limiter>, Clock) {
    let clock = Clock::tokio();
    (
        Arc::new(Limiter::with_clock(policy(text), clock.clone())),
        clock,
    )
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_stream_pays_when_it_goes_on() {
    let (limiter, _clock) = limiter("10/s burst 1");
    limiter.try_acquire(1).unwrap();
    let mut stream = ThrottledStream::new(futures::stream::iter([7]), limiter.clone());
    assert!(timeout(MS, stream.next()).await.is_err());
    sleep(DAY).await;
    assert_eq!((stream.next().await, limiter.available()), (Some(7), 0));
}

#[tokio::test(start_paused = true)]
async fn bytes_arrive_whole_at_the_rate_with_buffers_larger_than_the_burst() {
    let data: Vec<u8> = (0..50_000).map(|index| (index % 251) as u8).collect();
    for text in every_algorithm("1000/100ms") {
        for throttles_reads in [false, true] {
            let (limiter, clock) = limiter(&text);
            let (free, _) = self::limiter("unlimited");
            let (near, far) = tokio::io::duplex(300);
            let [writes, reads] = if throttles_reads {
                [free, limiter]
            } else {
                [limiter, free]
            };
            let (mut writer, mut reader, mut arrived) = (
                ThrottledIo::new(near, writes),
                ThrottledIo::new(far, reads),
                Vec::new(),
            );
            let write = async { writer.write_all(&data).await.and(writer.shutdown().await) };
            tokio::try_join!(write, reader.read_to_end(&mut arrived)).unwrap();
            assert!(
                arrived == data && (4900..=5500).contains(&clock.now().as_millis()),
                "{text}: {:?}",
                clock.now()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_or_idle_throttle_holds_nobody_up() {
    let (limiter, clock) = limiter("10/s");
    let (_near, far) = tokio::io::duplex(10);
    let mut idle = ThrottledIo::new(far, limiter.clone());
    assert!(timeout(MS, idle.read(&mut [0; 10])).await.is_err());
    limiter.try_acquire(10).unwrap();
    let mut stream = ThrottledStream::new(futures::stream::iter([7]), limiter.clone());
    assert!(timeout(MS, stream.next()).await.is_err());
    timeout(SECOND, limiter.acquire(1)).await.unwrap().unwrap();
    assert!(clock.now() <= MS * 105, "{:?}", clock.now());
    assert_eq!(stream.collect::<Vec<_>>().await, [7]);
    assert!((200..=201).contains(&clock.now().as_millis()));
}

#[tokio::test(start_paused = true)]
async fn a_blocked_stream_goes_on_after_a_change() {
    let (limiter, _clock) = limiter("blocked");
    let mut stream = ThrottledStream::new(futures::stream::iter([7]), limiter.clone());
    assert!(timeout(SECOND, stream.next()).await.is_err());
    limiter.set_policy(policy("1/s")).unwrap();
    assert_eq!(stream.next().await, Some(7));
}

fn keyed(text: &str) -> Arc<KeyedLimiter<str>> {
    Arc::new(KeyedLimiter::with_clock(policy(text), 100, Clock::tokio()).unwrap())
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Write,
    /// Lets other tasks run between its writes.
    WriteAndYield,
    /// Gives each write up after 3 ms, and starts another.
    WriteWithTimeout,
    Read,
    Items,
}

/// An endless transfer, which stops when this is dropped.
struct Transfer(Arc<AtomicU64>, JoinHandle<()>);

impl Drop for Transfer {
    fn drop(&mut self) {
        self.1.abort();
    }
}

fn transfer(limits: impl Into<Throttle>, way: Way, buffer: usize) -> Transfer {
    let (limits, count) = (limits.into(), Arc::new(AtomicU64::new(0)));
    let mut pipe = ThrottledIo::new(tokio::io::join(repeat(0), sink()), limits.clone());
    let mut items = ThrottledStream::new(futures::stream::repeat(1), limits);
    let (mut buffer, moved) = (vec![0; buffer], count.clone());
    let task = tokio::spawn(async move {
        loop {
            let bytes = match way {
                Way::Write => pipe.write(&buffer).await,
                Way::WriteAndYield => {
                    yield_now().await;
                    pipe.write(&buffer).await
                }
                Way::WriteWithTimeout => {
                    timeout(MS * 3, pipe.write(&buffer)).await.unwrap_or(Ok(0))
                }
                Way::Read => pipe.read(&mut buffer).await,
                Way::Items => Ok(items.next().await.unwrap()),
            };
            moved.fetch_add(bytes.unwrap() as u64, Relaxed);
        }
    });
    Transfer(count, task)
}

/// What each transfer moves in the next `seconds`.
async fn moved_in(transfers: &[Transfer], seconds: u32) -> Vec<u64> {
    transfers
        .iter()
        .for_each(|transfer| transfer.0.store(0, Relaxed));
    sleep(SECOND * seconds).await;
    transfers
        .iter()
        .map(|transfer| transfer.0.load(Relaxed))
        .collect()
}

/// Lets the first burst pass, and ends between two windows' openings.
async fn warm_up() {
    sleep(MS * 2900).await;
}

/// How many times its amount a policy with a period of a second admits in 11 s. Slices hold each
/// permit for a tenth of a period longer.
fn amounts_in_11_seconds(text: &str) -> u64 {
    if text.starts_with("sliced") { 10 } else { 11 }
}

#[track_caller]
fn assert_near(moved: &[u64], expected: &[u64], percent: u64, case: &str) {
    let is_near =
        |(moved, expected): (&u64, &u64)| moved.abs_diff(*expected) * 100 <= expected * percent;
    assert!(
        moved.iter().zip(expected).all(is_near),
        "{case}: {moved:?}, not {expected:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn transfers_share_evenly_whatever_their_buffers() {
    for (rate, small) in [(1000, 1), (200_000, 50)] {
        for text in every_algorithm(&format!("{rate}/s")) {
            for way in [
                Way::Write,
                Way::WriteAndYield,
                Way::WriteWithTimeout,
                Way::Read,
            ] {
                let (limiter, _) = limiter(&text);
                let transfers = [65_536, small, 7 * small, 999]
                    .map(|size| transfer(limiter.clone(), way, size));
                warm_up().await;
                let (moved, case) = (moved_in(&transfers, 4).await, format!("{text} {way:?}"));
                assert_near(&moved, &[rate; 4], 10, &case);
                assert_near(&[moved.iter().sum()], &[4 * rate], 2, &case);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn streams_share_evenly() {
    for text in every_algorithm("300/s") {
        let (limiter, _) = limiter(&text);
        let transfers = [(); 3].map(|()| transfer(limiter.clone(), Way::Items, 0));
        warm_up().await;
        assert_near(&moved_in(&transfers, 5).await, &[500; 3], 3, &text);
    }
}

#[tokio::test(start_paused = true)]
async fn many_transfers_share_a_leaky_bucket_of_small_capacity() {
    let (limiter, _) = limiter("leaky_bucket 50000/s capacity 200");
    let transfers = [(); 50].map(|()| transfer(limiter.clone(), Way::Write, 4096));
    assert_near(
        &moved_in(&transfers, 5).await,
        &[5000; 50],
        5,
        "capacity 200",
    );
}

#[tokio::test(start_paused = true)]
async fn an_empty_or_ended_input_waits_for_no_permit() {
    for text in every_algorithm("1000/s")
        .into_iter()
        .chain(["blocked".into()])
    {
        let (limiter, clock) = limiter(&text);
        _ = limiter.try_acquire(1000);
        let wait = limiter.peek(1).unwrap_err().retry_after();
        let (near, far) = duplex(10);
        let mut reader = ThrottledIo::new(far, limiter.clone());
        assert!(poll!(Box::pin(reader.read(&mut [0; 10]))).is_pending());
        assert_eq!(limiter.peek(1).unwrap_err().retry_after(), wait, "{text}");
        drop(near);
        assert_eq!(reader.read(&mut [0; 10]).await.unwrap(), 0);
        let mut ended = ThrottledStream::new(futures::stream::empty::<()>(), limiter.clone());
        assert_eq!(
            (ended.next().await, clock.now()),
            (None, Duration::ZERO),
            "{text}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_bytes_that_move_are_paid_for() {
    for text in every_algorithm("100000/s") {
        let ((limiter, _), (exact, _)) = (limiter(&text), limiter(&text));
        let (near, far) = duplex(30);
        let mut writer = ThrottledIo::new(near, limiter.clone());
        assert_eq!(writer.write(&[0; 5000]).await.unwrap(), 30);
        exact.try_acquire(30).unwrap();
        let state =
            |limiter: &Limiter| (limiter.available(), limiter.peek(0).unwrap().reset_after());
        assert_eq!(state(&limiter), state(&exact), "{text}");
        assert!(timeout(MS * 20, writer.write(&[0; 5000])).await.is_err());
        assert_eq!(state(&limiter), state(&exact), "{text}: blocked");
        drop(far);
        writer.write(&[0; 5000]).await.unwrap_err();
        assert_eq!(state(&limiter), state(&exact), "{text}: failed");
    }
}

#[tokio::test(start_paused = true)]
async fn idle_blocked_and_timed_out_transfers_leave_the_whole_rate_to_the_rest() {
    for text in every_algorithm("10000/s") {
        let (limiter, _) = limiter(&text);
        let busy = [transfer(limiter.clone(), Way::Write, 4096)];
        warm_up().await;
        let (mut peers, mut timed_out) = (Vec::new(), Vec::new());
        for _ in 0..20 {
            let (near, far) = duplex(1);
            let (mut idle, mut blocked) = tokio::io::split(ThrottledIo::new(near, limiter.clone()));
            tokio::spawn(async move { idle.read(&mut [0; 4096]).await });
            tokio::spawn(async move { blocked.write_all(&[0; 4096]).await });
            let mut writer = ThrottledIo::new(sink(), limiter.clone());
            _ = poll!(Box::pin(writer.write(&[0; 4096])));
            peers.push(far);
            timed_out.push(writer);
        }
        let expected = [10_000 * amounts_in_11_seconds(&text)];
        assert_near(&moved_in(&busy, 11).await, &expected, 2, &text);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_was_given_up_loses_no_byte() {
    let data: Vec<u8> = (0..=255).collect();
    for text in every_algorithm("1000/s") {
        let (limiter, _) = limiter(&text);
        limiter.pause_for(SECOND);
        let mut reader = ThrottledIo::new(&data[..], limiter.clone());
        assert!(timeout(MS, reader.read(&mut [0; 100])).await.is_err());
        assert_eq!(reader.read_u8().await.unwrap(), 0);
        let (rest, unread) = reader.into_parts();
        assert_eq!([&unread, rest].concat(), data[1..], "{text}");
    }
}

/// Takes each write only at the second try, and checks that it has not got shorter.
#[derive(Default)]
struct Retried(Option<usize>);

impl AsyncWrite for Retried {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Some(length) = self.0.take() else {
            self.0 = Some(bytes.len());
            context.waker().wake_by_ref();
            return Poll::Pending;
        };
        assert!(bytes.len() >= length, "{} after {length}", bytes.len());
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_pending_write_is_retried_no_shorter_even_under_a_lower_policy() {
    for (text, lower) in every_algorithm("10000/s")
        .iter()
        .zip(every_algorithm("1000/s"))
    {
        for next in [text, &lower] {
            let (limiter, _) = limiter(text);
            let mut writer = ThrottledIo::new(Retried::default(), limiter.clone());
            assert!(poll!(Box::pin(writer.write(&[0; 8000]))).is_pending());
            limiter.set_policy(policy(next)).unwrap();
            let _rival = transfer(limiter.clone(), Way::Write, 4096);
            yield_now().await;
            timeout(SECOND * 30, writer.write_all(&[0; 8000]))
                .await
                .expect(next)
                .unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_direction_pays_its_own_limit() {
    for (slow, fast) in every_algorithm("1000/s")
        .iter()
        .zip(every_algorithm("5000/s"))
    {
        let pipe = tokio::io::join(repeat(0), sink());
        let pipe = ThrottledIo::with_limits(pipe, limiter(slow).0, limiter(&fast).0);
        let (mut reader, mut writer) = tokio::io::split(pipe);
        let clock = Clock::tokio();
        let read = async { reader.read_exact(&mut [0; 4500]).await.map(|_| clock.now()) };
        let write = async { writer.write_all(&[0; 42_500]).await.map(|()| clock.now()) };
        let (read, write) = tokio::try_join!(read, write).unwrap();
        assert_near(
            &[read, write].map(|time| time.as_millis() as u64),
            &[4000, 8000],
            15,
            slow,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn keys_get_their_own_rates_and_share_the_overall_limit() {
    let policies = every_algorithm("1000/s")
        .into_iter()
        .zip(every_algorithm("20000/s"));
    for ((basic, pro), overall) in policies.zip(every_algorithm("9000/s")) {
        let (users, overall, pro) = (keyed(&basic), limiter(&overall).0, policy(&pro));
        let ada = Throttle::key(users.clone(), "ada").and(overall.clone());
        let on_pro =
            |key| Throttle::key_with_policy(users.clone(), key, move || pro).and(overall.clone());
        let transfers = [
            transfer(ada.clone(), Way::Write, 4096),
            transfer(ada, Way::Read, 3),
            transfer(on_pro("bob"), Way::Write, 20),
            transfer(on_pro("eve"), Way::Write, 4096),
        ];
        warm_up().await;
        let expected = [500, 500, 4000, 4000].map(|rate| rate * amounts_in_11_seconds(&basic));
        assert_near(&moved_in(&transfers, 11).await, &expected, 10, &basic);
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_named_twice_is_paid_once() {
    let (limiter, _) = limiter("fixed_window 10/s");
    let limits = Throttle::from(limiter.clone()).and(limiter.clone());
    ThrottledIo::new(sink(), limits)
        .write_all(&[0; 4])
        .await
        .unwrap();
    assert_eq!(limiter.available(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_change_of_policy_takes_effect_within_a_second() {
    for (from, to) in [(1000, 100_000), (100_000, 1000), (1, 1000)] {
        let [old, new] = [from, to].map(|rate| every_algorithm(&format!("{rate}/s")));
        for (old, new) in old.iter().zip(&new) {
            for way in [Way::Write, Way::Read] {
                let ((limiter, _), users) = (limiter(old), keyed(old));
                let plan = Arc::new(Mutex::new(policy(old)));
                let current = plan.clone();
                let on_plan =
                    Throttle::key_with_policy(keyed(old), "ada", move || *current.lock().unwrap());
                let limits = [
                    limiter.clone().into(),
                    Throttle::key(users.clone(), "ada"),
                    on_plan,
                ];
                let transfers = limits.map(|limits| transfer(limits, way, 65_536));
                warm_up().await;
                limiter.set_policy(policy(new)).unwrap();
                users.set_policy(policy(new)).unwrap();
                *plan.lock().unwrap() = policy(new);
                sleep(SECOND).await;
                assert_near(
                    &moved_in(&transfers, 5).await,
                    &[5 * to; 3],
                    20,
                    &format!("{old} to {new}"),
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn transfers_share_evenly_when_they_outnumber_the_places_in_the_queue() {
    for capacity in [1, 10] {
        let (limiter, _) = limiter(&format!("leaky_bucket 1000/s capacity {capacity}"));
        let transfers = [(); 20].map(|()| transfer(limiter.clone(), Way::Write, 4096));
        warm_up().await;
        assert_near(
            &moved_in(&transfers, 10).await,
            &[500; 20],
            10,
            "a small capacity",
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_that_is_slowed_a_great_deal_goes_on_within_a_second_or_so() {
    let (limiter, _) = limiter("leaky_bucket 1000000/s");
    let transfers = [transfer(limiter.clone(), Way::Write, 65_536)];
    sleep(MS * 2901).await;
    limiter.set_policy(policy("leaky_bucket 100/s")).unwrap();
    sleep(MS * 1100).await;
    assert_near(
        &moved_in(&transfers, 5).await,
        &[500],
        5,
        "after the change",
    );
}

#[tokio::test(start_paused = true)]
async fn a_plan_of_the_wrong_algorithm_is_an_error() {
    let limits = Throttle::key_with_policy(keyed("10/s"), "ada", || policy("fixed_window 10/s"));
    let error = ThrottledIo::new(sink(), limits)
        .write(&[0])
        .await
        .unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
}

#[tokio::test(start_paused = true)]
async fn a_transfer_that_never_waits_lets_other_futures_run() {
    let mut items = ThrottledStream::new(futures::stream::iter(0..10_000), limiter("unlimited").0);
    assert!(poll!(Box::pin(items.by_ref().count())).is_pending());
}

#[test]
fn a_runtime_with_no_timer_is_one_panic_in_the_caller() {
    for text in every_algorithm("10/min")
        .into_iter()
        .chain(["blocked".into()])
    {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let limiter = Arc::new(Limiter::with_clock(
            policy(&text),
            tickgate::ManualClock::new().clock(),
        ));
        let mut writer = ThrottledIo::new(sink(), limiter.clone());
        let task = runtime.spawn(async move { writer.write_all(&[0; 100]).await });
        let panic = runtime.block_on(task).unwrap_err().into_panic();
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(message.contains("enable_time"), "{text}: {message}");
        assert_ne!(
            limiter.peek(1).unwrap_err().reason(),
            tickgate::Reason::Queued
        );
    }
}

#[test]
fn transfers_on_many_threads_never_exceed_what_the_limit_has() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    for text in every_algorithm("50000/s") {
        // The clock stands still, so all that passes is the first allowance.
        let limiter = Arc::new(support::limiter(&text).0);
        let moved = support::on_threads(4, |thread| {
            let _timers = runtime.enter();
            let mut pipe = ThrottledIo::new(tokio::io::join(repeat(0), sink()), limiter.clone());
            let call = || match thread % 2 {
                0 => pipe.write(&[0; 1]).now_or_never(),
                _ => pipe.read(&mut [0; 1]).now_or_never(),
            };
            std::iter::from_fn(call).map(Result::unwrap).sum::<usize>()
        });
        let allowance = if text.starts_with("leaky") { 1 } else { 50_000 };
        assert_eq!(moved.iter().sum::<usize>(), allowance, "{text}");
    }
}
