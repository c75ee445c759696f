//! What version 0.1.0 stored on Redis still counts. Run these with `--ignored`.
#![cfg(feature = "redis")]

mod redis_server;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::time::Duration;

use redis::ConnectionLike;
use redis_server::{Server, dial_cluster};
use support::cases::answer;
use support::policies::every_algorithm;
use support::{DAY, MS, SECOND, policy};
use tickgate::redis::{RedisConnection, RedisLimiter};
use tickgate::{KeyedLimiter, ManualClock};

/// The calls that each algorithm got, as the minute, the key and the cost.
const CALLS: [(i64, &str, u64); 8] = [
    (-200, "idle", 20),
    (-20, "part", 4),
    (5, "part", 3),
    (9, "part", 5),
    (10, "spent", 20),
    (10, "ahead", 12),
    (10, "ahead", 7),
    (10, "ahead", 6),
];
const KEYS: [&str; 5] = ["idle", "part", "spent", "ahead", "unseen"];

/// Names and keys that need escaping in a key, a hash tag or a pattern.
const ODD: [(&str, &[u8]); 9] = [
    ("a", b"b:c"),
    ("a:b", b"c"),
    ("a%3Ab", b"c"),
    ("", b""),
    ("{a}", b"}"),
    ("*", b"?"),
    ("[a]\\", b"x y\n"),
    ("é", b"\xff\0"),
    ("a", b"key b"),
];

fn minute(minute: i64) -> Duration {
    Duration::from_secs((1_800_000_000 + minute * 60) as u64)
}

fn load_fixture(connection: &mut impl ConnectionLike) {
    let lines = include_str!("redis_format_1.txt").lines();
    for line in lines.filter(|line| !line.starts_with('#')) {
        let fields: Vec<_> = line.split('\t').collect();
        let mut command = redis::cmd(fields[0]);
        command.arg(fields[1]);
        for hex in &fields[2..] {
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            command.arg((0..hex.len()).step_by(2).map(byte).collect::<Vec<_>>());
        }
        command.exec(connection).unwrap();
    }
}

/// Servers that hold the fixture, just after its last call.
struct Upgraded {
    servers: Vec<Server>,
    connection: RedisConnection,
    time: ManualClock,
}

impl Upgraded {
    fn new() -> Self {
        let server = Server::new();
        load_fixture(&mut redis::Client::open(server.url()).unwrap());
        let connection = RedisConnection::open(&server.url()).unwrap();
        Self::on(vec![server], connection)
    }

    fn cluster() -> Self {
        let nodes = Server::cluster();
        let client = redis::cluster::ClusterClient::new([nodes[0].url()]).unwrap();
        load_fixture(&mut client.get_connection().unwrap());
        let connection = dial_cluster(nodes[0].url());
        Self::on(nodes.into(), connection)
    }

    fn on(servers: Vec<Server>, connection: RedisConnection) -> Self {
        let time = ManualClock::new();
        time.set(minute(10));
        Self {
            servers,
            connection,
            time,
        }
    }

    fn limiter(&self, name: &str, text: &str) -> RedisLimiter {
        RedisLimiter::new(&self.connection, name, policy(text), 1)
            .unwrap()
            .with_deadline(SECOND * 20)
            .with_clock(self.time.clock())
    }

    /// For each algorithm, a limiter on the fixture and a local one that got the same calls.
    fn with_local_twins(&self) -> [(RedisLimiter, KeyedLimiter<str>); 7] {
        every_algorithm("20/h").map(|text| {
            self.time.set(minute(CALLS[0].0));
            let local = KeyedLimiter::with_clock(policy(&text), 100, self.time.clock()).unwrap();
            for (at, key, cost) in CALLS {
                self.time.set(minute(at));
                _ = local.reserve(key, cost, DAY);
            }
            (self.limiter(algorithm(&text), &text), local)
        })
    }

    async fn available(&self, name: &str, text: &str, key: impl AsRef<[u8]>) -> u64 {
        self.limiter(name, text).available(key).await.unwrap()
    }

    async fn assert_every_algorithm_goes_on_as_if_never_upgraded(&self) {
        let twins = self.with_local_twins();
        for (at, cost) in [(10, 2), (25, 9), (45, 1), (66, 7), (75, 20), (200, 3)] {
            self.time.set(minute(at));
            for (remote, local) in &twins {
                for key in KEYS {
                    let context = format!("{}: {key} at minute {at}", local.policy());
                    let available = remote.available(key).await.unwrap();
                    assert_eq!(available, local.available(key), "{context}");
                    let answers = [
                        remote.try_acquire(key, cost).await,
                        local.try_acquire(key, cost),
                    ];
                    let millis = |wait: Duration| wait.as_nanos().div_ceil(MS.as_nanos());
                    let [got, expected] =
                        answers.map(|one| answer(one).map_err(|wait| wait.map(millis)));
                    assert_eq!(got, expected, "{context}");
                }
            }
        }
    }

    async fn assert_odd_names_and_keys_keep_their_own_counts(&self) {
        for (used, (name, key)) in (1..).zip(ODD) {
            let available = self.available(name, "fixed_window 25/h", key).await;
            assert_eq!(available, 25 - used, "{name:?} {key:?}");
        }
    }
}

fn algorithm(text: &str) -> &str {
    text.split(' ').next().unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_algorithm_goes_on_as_if_never_upgraded() {
    let upgraded = Upgraded::new();
    upgraded
        .assert_every_algorithm_goes_on_as_if_never_upgraded()
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn odd_names_and_keys_keep_their_own_counts() {
    let upgraded = Upgraded::new();
    upgraded
        .assert_odd_names_and_keys_keep_their_own_counts()
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_keeps_what_was_used_on_every_node() {
    let upgraded = Upgraded::cluster();
    let has_keys = |node: &Server| node.run::<u64>(&["DBSIZE"]) > 5;
    assert!(upgraded.servers.iter().all(has_keys));
    upgraded
        .assert_odd_names_and_keys_keep_their_own_counts()
        .await;
    upgraded
        .assert_every_algorithm_goes_on_as_if_never_upgraded()
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn long_logs_and_large_policies_keep_what_was_used() {
    let upgraded = Upgraded::new();
    for (name, text, available) in [
        ("long", "sliding_log 200/h", 50),
        ("coarse", "sliding_log 20000/h", 5000),
        ("reduced", "token_bucket 7000/day burst 900", 300),
    ] {
        assert_eq!(upgraded.available(name, text, "key").await, available);
    }
    let long = upgraded.limiter("long", "sliding_log 200/h");
    long.try_acquire("key", 50).await.unwrap();
    for cost in [1, 64, 65, 150] {
        let wait = minute(60) - minute(10) + SECOND * (cost - 1);
        assert_eq!(answer(long.peek("key", cost.into()).await), Err(Some(wait)));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_policy_that_changes_with_the_upgrade_keeps_what_was_used() {
    for (rate, left) in [("15/h", 0), ("30/h", 10)] {
        for text in every_algorithm(rate) {
            let upgraded = Upgraded::new();
            for before in every_algorithm("20/h") {
                // A leaky bucket admits nothing until it is empty.
                let left = if text.contains("leaky") { 0 } else { left };
                let available = upgraded.available(algorithm(&before), &text, "spent");
                assert_eq!(available.await, left, "{before} to {text}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_was_stored_under_two_policies_counts_at_least_the_larger_use() {
    let upgraded = Upgraded::new();
    let available = upgraded.available("twice", "fixed_window 30/h", "key");
    assert!((19..=22).contains(&available.await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_refund_gives_back_its_own_permits_and_none_of_the_old_ones() {
    let upgraded = Upgraded::new();
    for (remote, local) in upgraded.with_local_twins() {
        let grant = remote.reserve("part", 2, DAY).await.unwrap();
        remote.refund("part", grant).await;
        let reset_after = remote.peek("part", 0).await.unwrap().reset_after();
        assert_eq!(
            (remote.available("part").await.unwrap(), reset_after),
            (
                local.available("part"),
                local.peek("part", 0).unwrap().reset_after()
            ),
            "{}",
            local.policy()
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_was_reset_does_not_come_back() {
    let upgraded = Upgraded::new();
    for text in every_algorithm("20/h") {
        let limiter = upgraded.limiter(algorithm(&text), &text);
        // One key is imported before its reset, and the other is not.
        limiter.reserve("part", 1, DAY).await.unwrap();
        for key in ["part", "spent"] {
            limiter.reset(key).await.unwrap();
            let grant = limiter.try_acquire(key, 20).await.unwrap();
            limiter.refund(key, grant).await;
            let on_another_instance = upgraded.available(algorithm(&text), &text, key);
            assert_eq!(on_another_instance.await, 20, "{text}: {key}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_record_that_was_reset_outlives_the_old_key() {
    let upgraded = Upgraded::new();
    let server = &upgraded.servers[0];
    let old = "tickgate:1:{sliding_log:spent}:sliding_log_20/h";
    server.run::<()>(&["EXPIRE", old, "86400"]);
    let limiter = upgraded.limiter("sliding_log", "sliding_log 20/min");
    limiter.reset("spent").await.unwrap();
    let [new, old] =
        ["tickgate:2:{sliding_log:spent}", old].map(|key| server.run::<i64>(&["TTL", key]));
    assert!(new >= old, "{new} s against {old} s");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_leased_limiter_keeps_what_was_used_with_any_number_of_instances() {
    for instances in [3, 7] {
        let upgraded = Upgraded::new();
        upgraded.time.set(SECOND * 1_798_904_596);
        let plan = policy("token_bucket 1/h burst 3000");
        let limiter = RedisLimiter::new(&upgraded.connection, "leased", plan, instances).unwrap();
        let limiter = limiter.with_deadline(SECOND * 20);
        let leased = limiter.with_clock(upgraded.time.clock()).leased().unwrap();
        assert!(leased.try_acquire(1001).await.is_err());
        assert!(leased.try_acquire(900).await.is_ok());
    }
}

#[cfg(feature = "tower")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_layers_keys_and_clients_keep_what_they_used() {
    use axum::http::{Request, Response};
    use tickgate::http::{Limit, RateLimitLayer};
    use tower::{Layer, ServiceExt};

    for amount in [5, 8] {
        let (upgraded, text) = (Upgraded::new(), format!("sliding_log {amount}/h"));
        let api = Limit::per_key_on_redis(upgraded.limiter("api", &text), |head| {
            Some(head.headers.get("x-api-key")?.to_str().ok()?.to_owned())
        });
        let web = Limit::per_client_on_redis(upgraded.limiter("web", &text));
        let [api, web] = [api, web].map(RateLimitLayer::new);
        assert_eq!(upgraded.available("api", &text, "acme").await, amount - 3);
        for (layer, peer, key, used) in [
            (&api, "192.0.2.9:1", Some("acme"), 3),
            (&api, "192.0.2.1:1", Some("192.0.2.1"), 4),
            (&api, "192.0.2.1:1", None, 1),
            (&api, "192.0.2.7:1", None, 2),
            (&web, "192.0.2.1:2", None, 2),
            (&web, "[2001:db8:1:2::9]:1", None, 4),
            (&web, "[2001:db8:2:2::9]:1", None, 0),
        ] {
            let mut admitted = 0;
            for _ in 0..10 {
                let mut request = Request::new(());
                let peer: std::net::SocketAddr = peer.parse().unwrap();
                request.extensions_mut().insert(peer);
                if let Some(key) = key {
                    let key = key.parse().unwrap();
                    request.headers_mut().insert("x-api-key", key);
                }
                let app = tower::service_fn(async |_| Ok::<_, ()>(Response::new(String::new())));
                let response = layer.layer(app).oneshot(request).await.unwrap();
                admitted += u64::from(response.status().is_success());
            }
            assert_eq!(admitted, amount - used, "{text}: {peer} {key:?}");
        }
        assert_eq!(upgraded.available("api", &text, "acme").await, 0);
    }
}
