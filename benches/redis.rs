//! Decisions a second on one `redis-server`, which must be installed, beside a bare counter.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../integration/tests/redis_server/mod.rs"]
mod server;

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use tickgate::redis::{RedisConcurrencyLimiter, RedisConnection, RedisLimiter, all};

const ROUNDS: usize = 5;
const RUN: Duration = Duration::from_millis(200);

/// Makes a call on a key, and tells whether the answer was the expected one.
type Call<'a> = Box<dyn Fn(String) -> LocalBoxFuture<'a, bool> + 'a>;

struct Work<'a> {
    name: String,
    callers: u64,
    keys: u64,
    call: Call<'a>,
    /// How many keys it has been through, in all rounds.
    next_key: std::cell::Cell<u64>,
}

fn work<'a, F>(name: &str, callers: u64, keys: u64, call: impl Fn(String) -> F + 'a) -> Work<'a>
where
    F: Future<Output = bool> + 'a,
{
    Work {
        name: name.to_owned(),
        callers,
        keys,
        call: Box::new(move |key| call(key).boxed_local()),
        next_key: 0.into(),
    }
}

/// Calls a second, from callers on one thread.
async fn throughput(work: &Work<'_>) -> f64 {
    let (start, first) = (Instant::now(), work.next_key.get());
    let caller = async |_| {
        while start.elapsed() < RUN {
            let key = work.next_key.replace(work.next_key.get() + 1) % work.keys;
            assert!((work.call)(key.to_string()).await, "{}", work.name);
        }
    };
    join_all((0..work.callers).map(caller)).await;
    (work.next_key.get() - first) as f64 / start.elapsed().as_secs_f64()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let server = server::Server::new();
    let client = redis::Client::open(server.url())?;
    let bare = &client.get_multiplexed_async_connection().await?;
    let counter = &redis::Script::new(
        "local n = redis.call('INCR', KEYS[1]) redis.call('PEXPIRE', KEYS[1], ARGV[1]) return n",
    );
    let count = async move |key: String| {
        let (mut call, mut connection) = (counter.key(key), bare.clone());
        call.arg(60_000)
            .invoke_async::<u64>(&mut connection)
            .await
            .is_ok()
    };
    let connection = RedisConnection::open(&server.url())?;
    let limiter = |name: &str, text: &str| {
        anyhow::Ok(RedisLimiter::new(&connection, name, text.parse()?, 4)?.with_deadline(RUN * 20))
    };
    let mut limiters = Vec::new();
    for text in [
        "1000/s burst 1000000000",
        "leaky_bucket 100000000/s",
        "fixed_window 1000000/min",
        "aligned_window 1000000/min",
        #[cfg(feature = "calendar")]
        "calendar_window 1000000/month zone Europe/Berlin",
        "sliding_window 1000000/min",
        "sliced_window 1000000/min",
        "sliding_log 10000/s",
    ] {
        limiters.push(limiter(&limiters.len().to_string(), text)?);
    }
    let (bucket, window) = (&limiters[0], &limiters[2]);
    let spent = &limiter("spent", "sliding_log 1/h")?;
    spent.try_acquire("0", 1).await?;
    let leased = &limiter("leased", "1000000000/s")?.leased()?;
    let calls =
        &RedisConcurrencyLimiter::new(&connection, "calls", 1000, 4)?.with_deadline(RUN * 20);

    let take =
        |limiter| move |key| RedisLimiter::try_acquire(limiter, key, 1).map(|taken| taken.is_ok());
    let mut works = vec![work("INCR and PEXPIRE", 64, 1000, count)];
    let name = |limiter: &RedisLimiter| limiter.policy().to_string();
    works.extend(
        limiters
            .iter()
            .map(|one| work(&name(one), 64, 1000, take(one))),
    );
    works.extend([
        work("token bucket, one hot key", 64, 1, take(bucket)),
        work("token bucket, only new keys", 64, u64::MAX, take(bucket)),
        work("token bucket, 2,000 callers", 2000, 10_000, take(bucket)),
        work("take and settle", 64, 1000, async |key| {
            let grant = bucket.try_acquire(&key, 5).await;
            bucket.settle(&key, grant.unwrap(), 2).await;
            true
        }),
        work("two limits at once", 64, 1000, async |key| {
            all([bucket.charge(&key, 1), window.charge(&key, 1)])
                .try_acquire()
                .await
                .is_ok()
        }),
        work("a call in flight, taken and freed", 64, 1000, async |key| {
            calls.try_acquire(key).await.is_ok()
        }),
        work("a flood on a spent key", 64, 1, async |key| {
            spent.try_acquire(key, 1).await.is_err()
        }),
        work("leased", 64, 1, async |_| {
            leased.try_acquire(1).await.is_ok()
        }),
        work("one caller: INCR and PEXPIRE", 1, 1000, count),
        work("one caller: token bucket", 1, 1000, take(bucket)),
    ]);

    // An argument chooses the works whose names contain it.
    if let Some(word) = std::env::args().skip(1).find(|word| word != "--bench") {
        works.retain(|work| work.name.contains(&word) || work.name.starts_with("INCR"));
    }
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round = Vec::new();
        for work in &works {
            round.push(throughput(work).await);
        }
        rounds.push(round);
    }
    assert!(connection.last_error().is_none());
    for (index, work) in works.iter().enumerate() {
        rounds.sort_by(|a, b| (a[index] / a[0]).total_cmp(&(b[index] / b[0])));
        let (rate, bare) = (rounds[ROUNDS / 2][index], rounds[ROUNDS / 2][0]);
        println!(
            "{:<52}{rate:>10.0} a second {:>7.2}x",
            work.name,
            rate / bare
        );
    }
    Ok(())
}
