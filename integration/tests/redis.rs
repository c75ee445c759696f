//! The Redis limiter, on servers that the tests start. Run them with `--ignored`.
#![cfg(feature = "redis")]

mod redis_server;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis_server::{Server, eventually};
use support::cases::{self, Answer, Subject, answer};
use support::model::Shape;
use support::policies::{cost, every_algorithm, in_exact_range, in_whole_range, pause};
use support::{DAY, MS, SECOND, policy};
use tickgate::ManualClock;
use tickgate::redis::{Outage, RedisLimiter};

fn run<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    RUNTIME.block_on(future)
}

/// With a deadline that a busy machine does not miss.
fn connect(url: &str, name: &str, text: &str, instances: u32) -> RedisLimiter {
    run(RedisLimiter::connect(url, name, policy(text), instances))
        .unwrap()
        .with_deadline(SECOND * 4)
}

fn passes(limiter: &RedisLimiter, key: &str, calls: usize) -> usize {
    (0..calls)
        .filter(|_| run(limiter.try_acquire(key, 1)).is_ok())
        .count()
}

impl Subject for RedisLimiter {
    fn reserve(&self, cost: u64, max_wait: Duration) -> Answer {
        answer(run(self.reserve("key", cost, max_wait)))
    }

    fn available(&self) -> u64 {
        run(self.available("key")).unwrap()
    }
}

#[test]
#[ignore = "needs redis-server"]
fn the_script_gives_every_answer_in_the_table() {
    let server = Server::new();
    cases::run(|policy, clock| {
        server.run::<()>(&["FLUSHALL"]);
        connect(&server.url(), "cases", &policy.to_string(), 1).with_clock(clock)
    });
}

#[test]
#[ignore = "needs redis-server"]
fn the_script_gets_the_models_answers_to_the_microsecond() {
    let (server, micros) = (Server::new(), |time: Duration| {
        time.as_nanos().div_ceil(1000)
    });
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = if seed % 2 == 0 {
            in_exact_range(rng)
        } else {
            in_whole_range(rng)
        };
        let is_coarse = model.shape == Shape::Log && model.amount > 10_000;
        let is_whole = model.period.as_nanos() % 1000 == 0 && model.amount <= 1 << 50;
        let (time, text) = (ManualClock::new(), model.text());
        let limiter = match run(RedisLimiter::connect(
            &server.url(),
            &seed.to_string(),
            policy(&text),
            1,
        )) {
            Ok(limiter) if !is_coarse && model.period <= DAY && is_whole => {
                limiter.with_deadline(SECOND * 4).with_clock(time.clock())
            }
            outcome => {
                assert!(seed % 2 == 1 && outcome.is_ok(), "{text}: {outcome:?}");
                continue;
            }
        };
        time.set(DAY * 20_000);
        for step in 0..40 {
            time.advance(pause(rng, &model, MS));
            // The model books a reservation at its nanosecond, and only buckets keep the fraction.
            let may_reserve = seed % 2 == 0 && !matches!(model.shape, Shape::Sliced { .. });
            let (now, cost, max_wait) = (
                time.now(),
                cost(rng, &model),
                pause(rng, &model, MS) * u32::from(may_reserve),
            );
            let decision = run(limiter.reserve("key", cost, max_wait));
            let (remaining, reset) = match &decision {
                Ok(grant) => (grant.remaining(), grant.reset_after()),
                Err(denied) => (denied.remaining(), denied.reset_after()),
            };
            let [got, expected] = [answer(decision), model.reserve(now, cost, max_wait)]
                .map(|answer| answer.map(micros).map_err(|wait| wait.map(micros)));
            assert_eq!(
                (got, remaining, micros(reset)),
                (
                    expected,
                    model.available(now),
                    micros(model.reset_after(now))
                ),
                "{text}: step {step}"
            );
        }
        assert_eq!(limiter.outage_calls(), 0, "{text}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_large_log_shares_entries_and_holds_a_thousandth_longer_at_most() {
    let (server, time) = (Server::new(), ManualClock::new());
    let limiter = connect(&server.url(), "log", "sliding_log 20000/s", 1).with_clock(time.clock());
    for _ in 0..100 {
        time.advance(MS / 10);
        assert!(
            (SECOND..=SECOND + MS)
                .contains(&run(limiter.try_acquire("key", 1)).unwrap().reset_after())
        );
    }
    assert_eq!(
        server.run::<u64>(&["STRLEN", "tickgate:2:{log:key}"]),
        9 * 24 + 147
    );
}

#[test]
#[ignore = "needs redis-server"]
fn equal_calls_in_one_batch_are_answered_as_if_one_by_one() {
    let server = Server::new();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    for text in every_algorithm("21/h") {
        let (local, time) = support::limiter(&text);
        let limiter = connect(&server.url(), &text, &text, 1).with_clock(time.clock());
        let calls = futures::future::join_all((0..20).map(|_| limiter.try_acquire("key", 2)));
        for decision in runtime.block_on(calls) {
            let [got, expected] = [decision, local.try_acquire(2)].map(|one| {
                one.map(|grant| (grant.cost(), grant.remaining()))
                    .map_err(|denied| denied.remaining())
            });
            assert_eq!(got, expected, "{text}");
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn what_cannot_work_is_refused_at_connect() {
    let mut server = Server::new();
    let url = server.url();
    let error = |url: &str, text, instances| {
        run(RedisLimiter::connect(url, "x", policy(text), instances))
            .unwrap_err()
            .to_string()
    };
    assert!(error(&url, "1/s", 0).contains("zero instances"));
    assert!(
        connect(&url, "x", "fixed_window 1/s", 1)
            .leased()
            .unwrap_err()
            .to_string()
            .contains("token_bucket")
    );
    assert_eq!(
        ["blocked", "unlimited"].map(|text| passes(&connect(&url, "x", text, 1), "key", 3)),
        [0, 3]
    );
    server.kill();
    assert!(
        error(&url, "1/s", 1).contains("cannot use")
            && error("no url", "1/s", 1).contains("cannot use")
    );
}

#[test]
#[ignore = "needs redis-server"]
fn every_key_expires_once_it_is_as_new() {
    let server = Server::new();
    for text in every_algorithm("5/h") {
        let reset = run(connect(&server.url(), "ttl", &text, 1).try_acquire("key", 2))
            .unwrap()
            .reset_after();
        let keys: Vec<String> = server.run(&["KEYS", "*{*"]);
        let life = Duration::from_millis(server.run(&["PTTL", &keys[0]]));
        assert!(
            keys.len() == 1 && life <= reset + SECOND + MS * 2 && life + SECOND * 5 > reset,
            "{text}: {life:?}"
        );
        server.run::<()>(&["FLUSHALL"]);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn format_1_is_read_as_documented() {
    let (server, time) = (Server::new(), ManualClock::new());
    time.set(SECOND * 90);
    let doubles = |values: &[f64]| {
        values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let connection = &mut redis::Client::open(server.url())
        .unwrap()
        .get_connection()
        .unwrap();
    for (text, values, available) in [
        ("token_bucket 10/min burst 10", &[90e6, 4.0 * 6e6][..], 6),
        ("fixed_window 10/min", &[31e6, 3.0], 7),
        ("sliding_window 10/min", &[60e6, 4.0, 3.0], 5),
        ("sliding_log 10/min", &[100e6, 7.0, 9.0], 8),
    ] {
        server.run::<()>(&["FLUSHALL"]);
        let key = format!("tickgate:1:{{a%3Ab:%7Bc%7D}}:{}", text.replace(' ', "_"));
        let mut command = redis::cmd(if text.contains("log") { "RPUSH" } else { "SET" });
        command
            .arg(key)
            .arg(doubles(values))
            .exec(connection)
            .unwrap();
        assert_eq!(
            run(connect(&server.url(), "a:b", text, 1)
                .with_clock(time.clock())
                .available("{c}")),
            Ok(available),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn names_and_keys_never_collide() {
    let server = Server::new();
    let pairs = [
        ("a", "b:c"),
        ("a:b", "c"),
        ("a%3Ab", "c"),
        ("", "a:b:c"),
        ("{a}", "}"),
        ("a", "b:c\n"),
        ("é", ""),
    ];
    for expected in [1, 0] {
        for (name, key) in pairs {
            let limiter = connect(&server.url(), name, "1/h burst 1", 1);
            assert_eq!(passes(&limiter, key, 2), expected, "{name:?} {key:?}");
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_killed_or_paused_server_leaves_each_instance_its_share_until_it_is_back() {
    let mut server = Server::new();
    let [share, open, closed] = [Outage::Share, Outage::Open, Outage::Closed]
        .map(|outage| connect(&server.url(), "x", "sliding_log 20/h", 4).on_outage(outage));
    server.run::<()>(&["SCRIPT", "FLUSH"]);
    assert_eq!(
        (passes(&share, "flushed", 30), share.outage_calls()),
        (20, 0)
    );

    server.kill();
    assert_eq!(
        [&share, &open, &closed].map(|limiter| passes(limiter, "killed", 30)),
        [5, 30, 0]
    );
    assert!(
        run(closed.try_acquire("killed", 1))
            .unwrap_err()
            .retry_after()
            .is_some()
    );
    server.start();
    eventually("recovery", || run(share.available("killed")) == Ok(20));

    let share = share.with_deadline(MS * 50);
    server.run::<()>(&["CLIENT", "PAUSE", "2000"]);
    assert_eq!(passes(&share, "paused", 30), 5);
    eventually("recovery", || run(share.available("other")) == Ok(20));
}

/// Sends each command twice, as a client does that lost the first reply.
#[derive(Clone)]
struct Stutter(MultiplexedConnection);

impl ConnectionLike for Stutter {
    fn req_packed_command<'a>(
        &'a mut self,
        command: &'a redis::Cmd,
    ) -> redis::RedisFuture<'a, redis::Value> {
        Box::pin(async {
            self.0
                .req_packed_command(command)
                .await
                .and(self.0.req_packed_command(command).await)
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a redis::Pipeline,
        offset: usize,
        count: usize,
    ) -> redis::RedisFuture<'a, Vec<redis::Value>> {
        self.0.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_call_that_is_sent_twice_is_charged_once() {
    let server = Server::new();
    let connection = Stutter(
        run(redis::Client::open(server.url())
            .unwrap()
            .get_multiplexed_async_connection())
        .unwrap(),
    );
    let limiter = run(RedisLimiter::with_connection(
        connection,
        "x",
        policy("token_bucket 5/h"),
        1,
    ))
    .unwrap()
    .with_deadline(SECOND * 4);
    assert_eq!((passes(&limiter, "key", 9), limiter.outage_calls()), (5, 0));
}

#[test]
#[ignore = "needs redis-server"]
fn a_cluster_spreads_the_keys_and_keeps_each_limit() {
    let nodes = Server::cluster();
    let connection = run(redis::cluster::ClusterClient::new([nodes[0].url()])
        .unwrap()
        .get_async_connection())
    .unwrap();
    for text in ["token_bucket 2/h", "sliding_log 2/h"] {
        let limiter = run(RedisLimiter::with_connection(
            connection.clone(),
            &format!("{{}}x}}{text}"),
            policy(text),
            1,
        ))
        .unwrap()
        .with_deadline(SECOND * 4);
        nodes[1].run::<()>(&["SCRIPT", "FLUSH"]);
        assert!(
            (0..60).all(|key| passes(&limiter, &format!("{{a}}{key}"), 3) == 2)
                && limiter.outage_calls() == 0
        );
    }
    assert!(
        nodes
            .iter()
            .all(|node| node.run::<Vec<String>>(&["KEYS", "*{*"]).len() > 10)
    );
}

const FLEET: &str = "50000/s burst 50000";

/// Starts three copies of this program that run only `test`, each with its own share of the load,
/// and returns what each printed: its permits, and the times of its first call and its last.
fn fleet(test: &str, server: &Server) -> Vec<Vec<u128>> {
    let start = |index: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([test, "--exact", "--ignored", "--nocapture"])
            .env("INSTANCE", format!("{index} {}", server.url()));
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    let report = |child: std::process::Child| {
        let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        output
            .split('|')
            .nth(1)
            .unwrap()
            .split(' ')
            .map(|number| number.parse().unwrap())
            .collect()
    };
    [0, 1, 2].map(start).map(report).into()
}

fn instance() -> Option<(String, String)> {
    std::env::var("INSTANCE")
        .ok()?
        .split_once(' ')
        .map(|(index, url)| (index.to_owned(), url.to_owned()))
}

#[test]
#[ignore = "needs redis-server"]
fn processes_share_one_exact_limit() {
    if let Some((_, url)) = instance() {
        return println!(
            "|{}|",
            passes(&connect(&url, "fleet", "sliding_log 1000/h", 3), "key", 600)
        );
    }
    assert_eq!(
        fleet("processes_share_one_exact_limit", &Server::new())
            .concat()
            .iter()
            .sum::<u128>(),
        1000
    );
}

#[test]
#[ignore = "needs redis-server"]
fn processes_with_uneven_load_lease_95_percent_and_never_more_than_all() {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
    if let Some((index, url)) = instance() {
        let limiter = connect(&url, "fleet", FLEET, 3).leased().unwrap();
        let (first, start, mut admitted) = (now(), Instant::now(), 0);
        let most = [u64::MAX, 20_000, 1][index.parse::<usize>().unwrap()];
        run(async {
            while start.elapsed() < SECOND * 2 && admitted < most {
                match limiter.try_acquire(1).await {
                    Ok(_) => admitted += 1,
                    Err(denied) => tokio::time::sleep(denied.retry_after().unwrap()).await,
                }
            }
        });
        return println!("|{admitted} {first} {}|", now());
    }
    let reports = fleet(
        "processes_with_uneven_load_lease_95_percent_and_never_more_than_all",
        &Server::new(),
    );
    let column = |index: usize| reports.iter().map(move |report| report[index]);
    let span = Duration::from_micros((column(2).max().unwrap() - column(1).min().unwrap()) as u64);
    let (admitted, allowance) = (
        column(0).sum::<u128>() as u64,
        policy(FLEET).allowance(span),
    );
    println!("{admitted} of {allowance}");
    assert!(
        (allowance * 95 / 100..=allowance).contains(&admitted),
        "{admitted} of {allowance}"
    );
}

#[test]
#[ignore = "needs redis-server"]
fn leases_are_kept_out_of_the_servers_burst_and_an_outage_leaves_the_share() {
    let mut server = Server::new();
    let [one, other, last] = [(); 3].map(|()| {
        connect(&server.url(), "x", "1/h burst 3000", 3)
            .leased()
            .unwrap()
    });
    let take = |limiter: &tickgate::redis::LeasedLimiter, calls| {
        (0..calls)
            .filter(|_| run(limiter.try_acquire(1)).is_ok())
            .count()
    };
    assert_eq!(one.policy(), policy("1/h burst 3000"));
    assert_eq!(take(&one, 1) + take(&other, 4000) + take(&one, 4000), 2940);
    server.kill();
    assert_eq!(take(&last, 4000), 1000);
}

#[cfg(feature = "tower")]
#[test]
#[ignore = "needs redis-server"]
fn layers_on_two_instances_share_a_clients_limit() {
    use axum::http::{Request, Response};
    use tickgate::http::{Limit, RateLimitLayer};
    use tower::{Layer, ServiceExt};

    let server = Server::new();
    let layers = [(); 2].map(|()| {
        RateLimitLayer::new(Limit::per_client_on_redis(connect(
            &server.url(),
            "web",
            "sliding_log 2/h",
            2,
        )))
    });
    let send = |(layer, peer): (usize, &str)| {
        let mut request = Request::new(());
        peer.parse::<std::net::SocketAddr>()
            .into_iter()
            .for_each(|peer| _ = request.extensions_mut().insert(peer));
        let app = tower::service_fn(async |_| Ok::<_, ()>(Response::new(String::new())));
        let response = run(layers[layer].layer(app).oneshot(request)).unwrap();
        (
            response.status().as_u16(),
            response.headers().contains_key("ratelimit"),
        )
    };
    let answers = [
        (0, "192.0.2.1:1"),
        (1, "192.0.2.1:2"),
        (0, "192.0.2.1:3"),
        (1, "192.0.2.2:1"),
        (1, ""),
    ]
    .map(send);
    assert_eq!(
        answers,
        [
            (200, true),
            (200, true),
            (429, true),
            (200, true),
            (500, false)
        ]
    );
}

#[cfg(feature = "tower")]
#[test]
#[ignore = "needs redis-server"]
fn a_request_that_redis_refuses_is_not_charged_on_the_local_limits() {
    use std::sync::Arc;

    use axum::http::{Request, Response};
    use tickgate::http::{Limit, RateLimitLayer};
    use tower::{Layer, ServiceExt};

    let server = Server::new();
    let local = Arc::new(support::limiter("10/s").0);
    let remote = connect(&server.url(), "web", "sliding_log 2/h", 1);
    let layer = RateLimitLayer::new(Limit::global(local.clone()))
        .and(Limit::per_key_on_redis(remote, |_| Some(String::new())));
    let app = layer.layer(tower::service_fn(async |_| {
        Ok::<_, ()>(Response::new(String::new()))
    }));
    let responses = [(); 4].map(|()| run(app.clone().oneshot(Request::new(()))).unwrap());
    assert_eq!(
        responses
            .each_ref()
            .map(|response| response.status().as_u16()),
        [200, 200, 429, 429]
    );
    assert_eq!(responses[0].headers()["ratelimit"], r#""key";r=1;t=3600"#);
    assert_eq!(local.available(), 8);
}
