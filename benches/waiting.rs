//! What waiting costs in CPU time, and how much of the rate waiters get.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use governor::{Quota, RateLimiter};
use tickgate::{Limiter, ThrottledIo};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

const RUN: Duration = Duration::from_secs(2);

fn limiter(text: &str) -> Arc<Limiter> {
    Arc::new(Limiter::new(text.parse().unwrap()).starting_at(0))
}

/// CPU microseconds for each of `count` tasks, spawning included.
async fn cpu_time<F: Future<Output = ()> + Send + 'static>(
    count: u32,
    wait: impl Fn() -> F,
) -> f64 {
    let start = ProcessTime::now();
    JoinSet::from_iter((0..count).map(|_| wait()))
        .join_all()
        .await;
    start.elapsed().as_secs_f64() * 1e6 / f64::from(count)
}

/// Waiters all arrive at an empty bucket that serves them in half a second.
async fn waiters(count: u32) -> [f64; 3] {
    let (rate, burst) = (count * 2, count / 100);
    let ours = limiter(&format!("{rate}/s burst {burst}"));
    let tickgate = cpu_time(count, || {
        let ours = ours.clone();
        async move { assert!(ours.acquire(1).await.is_ok()) }
    });
    let tickgate = tickgate.await;
    let quota = Quota::per_second(rate.try_into().unwrap()).allow_burst(burst.try_into().unwrap());
    let peer = Arc::new(RateLimiter::direct(quota));
    peer.check_n(quota.burst_size()).unwrap().unwrap();
    // governor's cost grows with the square of the count, and would take minutes beyond this.
    let governor = cpu_time(if count > 10_000 { 0 } else { count }, || {
        let peer = peer.clone();
        async move { peer.until_ready().await }
    });
    let governor = governor.await;
    let peer = leaky_bucket::RateLimiter::builder()
        .max(burst as usize)
        .refill(rate as usize / 1000)
        .interval(Duration::from_millis(1))
        .build();
    let peer = Arc::new(peer);
    let leaky_bucket = cpu_time(count, || {
        let peer = peer.clone();
        async move { peer.acquire_one().await }
    });
    [governor, leaky_bucket.await, tickgate]
}

/// The percentage of the rate that calls of `cost`, one after another, get from an empty bucket.
async fn delivered(text: &str, cost: u64, call: impl AsyncFn(&Arc<Limiter>)) -> f64 {
    let (start, mut permits) = (Instant::now(), 0);
    let limiter = limiter(text);
    while start.elapsed() < RUN {
        call(&limiter).await;
        permits += cost;
    }
    100.0 * permits as f64
        / (limiter.policy().rate().unwrap().amount() as f64 * start.elapsed().as_secs_f64())
}

#[tokio::main]
async fn main() {
    println!("CPU µs a waiter      governor  leaky-bucket  tickgate");
    for count in [1000, 10_000, 100_000] {
        let mut rounds = Vec::new();
        for _ in 0..3 {
            rounds.push(waiters(count).await);
        }
        let [governor, leaky_bucket, tickgate] = [0, 1, 2].map(|column| {
            rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
            rounds[1][column]
        });
        let governor = if governor.is_finite() {
            format!("{governor:.1}")
        } else {
            "-".into()
        };
        println!("{count:>15}{governor:>14}{leaky_bucket:>14.1}{tickgate:>10.1}");
    }

    println!("\n% of the rate that one task in a loop gets");
    for text in ["leaky_bucket 10000/s", "1000/s burst 1", "100/s burst 1"] {
        let acquire = delivered(text, 1, async |ours| _ = ours.acquire(1).await.unwrap()).await;
        let blocking = delivered(text, 1, async |ours| _ = ours.acquire_blocking(1).unwrap()).await;
        println!("{text:>22}  acquire {acquire:.2}  acquire_blocking {blocking:.2}");
    }

    println!("\n% of the rate delivered, with a burst of one call and 4 ms");
    for (rate, cost) in [(10, 1), (1000, 1), (1_000_000, 1), (1_250_000_000, 65_536)] {
        let text = format!("{rate}/s burst {}", cost + u64::div_ceil(rate, 250));
        let acquire = delivered(&text, cost, async |ours| {
            _ = ours.acquire(cost).await.unwrap()
        })
        .await;
        let blocking = delivered(&text, cost, async |ours| {
            _ = ours.acquire_blocking(cost).unwrap()
        })
        .await;
        let buffer = vec![0; rate.div_ceil(50) as usize];
        let write = async |ours: &Arc<Limiter>| {
            ThrottledIo::new(tokio::io::sink(), ours.clone())
                .write_all(&buffer)
                .await
                .unwrap()
        };
        let writer = delivered(&text, buffer.len() as u64, write).await;
        println!(
            "{rate:>13}/s  acquire {acquire:.2}  acquire_blocking {blocking:.2}  ThrottledIo {writer:.2}"
        );
    }
}
