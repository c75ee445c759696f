//! Decisions a second on one `redis-server`, which must be installed, beside a bare counter.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../integration/tests/redis_server/mod.rs"]
mod server;

use std::time::{Duration, Instant};

use tickgate::redis::RedisLimiter;

const CALLERS: u64 = 64;
const ROUNDS: usize = 7;
const RUN: Duration = Duration::from_millis(250);

/// Callers on one connection and one thread, over 1,000 keys.
async fn throughput(call: impl AsyncFn(String) -> bool, batch: u64) -> f64 {
    let start = Instant::now();
    let caller = async |first: u64| {
        let mut calls = 0;
        while start.elapsed() < RUN {
            for _ in 0..batch {
                assert!(
                    call(if batch == 1 {
                        ((first * 16 + calls) % 1000).to_string()
                    } else {
                        String::new()
                    })
                    .await
                );
                calls += 1;
            }
        }
        calls
    };
    futures::future::join_all((0..CALLERS).map(caller))
        .await
        .iter()
        .sum::<u64>() as f64
        / start.elapsed().as_secs_f64()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let server = server::Server::new();
    let connection = redis::Client::open(server.url())?
        .get_connection_manager()
        .await?;
    let counter = redis::Script::new(
        "local n = redis.call('INCR', KEYS[1]) redis.call('PEXPIRE', KEYS[1], ARGV[1]) return n",
    );
    let floor = redis::Script::new(
        "redis.call('TIME') redis.call('GET', KEYS[1]) redis.call('SET', KEYS[1], 1, 'PX', ARGV[1]) return 1",
    );
    let connect = async |text: &str| {
        anyhow::Ok(
            RedisLimiter::connect(&server.url(), "bench", text.parse()?, 4)
                .await?
                .with_deadline(RUN * 20),
        )
    };
    let mut exact = Vec::new();
    for text in [
        "1/s burst 1000000",
        "leaky_bucket 1000000/s",
        "fixed_window 1000000/min",
        "aligned_window 1000000/min",
        "sliding_window 1000000/min",
        "sliced_window 1000000/min",
        "sliding_log 10000/s",
    ] {
        exact.push(connect(text).await?);
    }
    let own =
        RedisLimiter::with_connection(connection.clone(), "own", "1/s burst 1000000".parse()?, 4)
            .await?;
    exact.push(own.with_deadline(RUN * 20));
    let leased = connect("1000000000/s").await?.leased()?;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round = Vec::new();
        for script in [&counter, &floor] {
            let bare = async |key| {
                script
                    .key(key)
                    .arg(60_000)
                    .invoke_async::<u64>(&mut connection.clone())
                    .await
                    .is_ok()
            };
            round.push(throughput(bare, 1).await);
        }
        for limiter in &exact {
            round.push(throughput(async |key| limiter.try_acquire(key, 1).await.is_ok(), 1).await);
        }
        round.push(throughput(async |_| leased.try_acquire(1).await.is_ok(), 1000).await);
        rounds.push(round);
    }
    assert!(exact.iter().all(|limiter| limiter.outage_calls() == 0) && leased.outage_calls() == 0);
    let mut names: Vec<_> = exact
        .iter()
        .map(|limiter| limiter.policy().to_string())
        .collect();
    names[exact.len() - 1] = "token_bucket, with receipts".into();
    for (index, name) in ["INCR and PEXPIRE".into(), "floor: TIME, GET and SET".into()]
        .into_iter()
        .chain(names)
        .chain(["leased".into()])
        .enumerate()
    {
        rounds.sort_by(|a, b| (a[index] / a[0]).total_cmp(&(b[index] / b[0])));
        let median = &rounds[ROUNDS / 2];
        println!(
            "{name:<42}{:>12.0} a second {:>8.2}x",
            median[index],
            median[index] / median[0]
        );
    }
    Ok(())
}
