//! Throttled streams and bytes, on tokio's paused clock.
#![cfg(feature = "tokio")]

mod support;

use std::sync::Arc;

use futures::{StreamExt, poll};
use support::policies::every_algorithm;
use support::{MS, SECOND, policy};
use tickgate::{Clock, Limiter, ThrottledIo, ThrottledStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

fn limiter(text: &str) -> (Arc<Limiter>, Clock) {
    let clock = Clock::tokio();
    (
        Arc::new(Limiter::with_clock(policy(text), clock.clone())),
        clock,
    )
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_a_throttle_left_lying_is_not_used_later() {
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
    assert_eq!(
        (stream.collect::<Vec<_>>().await, clock.now()),
        (vec![7], MS * 201)
    );
}

#[tokio::test(start_paused = true)]
async fn a_blocked_stream_goes_on_after_a_change() {
    let (limiter, _clock) = limiter("blocked");
    let mut stream = ThrottledStream::new(futures::stream::iter([7]), limiter.clone());
    assert!(timeout(SECOND, stream.next()).await.is_err());
    limiter.set_policy(policy("1/s")).unwrap();
    assert_eq!(stream.next().await, Some(7));
}
