//! The Redis limiters while servers and networks fail. Run them with `--ignored`, and add
//! `--nocapture` to see how long each recovery took.
#![cfg(feature = "redis")]

mod redis_server;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures::future::{join_all, poll_immediate};
use redis::sentinel::{SentinelClient, SentinelServerType};
use redis_server::proxy::Proxy;
use redis_server::{Server, dial_cluster, eventually};
use support::policies::every_algorithm;
use support::{MS, SECOND, policy};
use tickgate::redis::{Outage, RedisConcurrencyLimiter, RedisConnection, RedisLimiter};
use tickgate::{ErrorKind, Reason};
use tokio::runtime::{Builder, Runtime};

/// A deadline that a busy machine does not miss.
const PATIENT: Duration = Duration::from_secs(4);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Runs a future, and fails the test if it hangs.
fn run<T>(future: impl Future<Output = T>) -> T {
    RUNTIME
        .block_on(async { tokio::time::timeout(SECOND * 30, future).await })
        .expect("the call ends")
}

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn connected(connection: RedisConnection) -> RedisConnection {
    run(connection.connect()).unwrap();
    connection
}

fn open(url: &str) -> RedisConnection {
    connected(RedisConnection::open(url).unwrap())
}

fn open_cluster(url: String) -> RedisConnection {
    connected(dial_cluster(url))
}

/// A limiter with the default deadline.
fn hasty(connection: &RedisConnection, text: &str, instances: u32) -> RedisLimiter {
    RedisLimiter::new(connection, "api", policy(text), instances).unwrap()
}

fn patient(connection: &RedisConnection, text: &str, instances: u32) -> RedisLimiter {
    hasty(connection, text, instances).with_deadline(PATIENT)
}

/// Where the server keeps the state of `key`.
fn stored(key: &str) -> String {
    format!("tickgate:2:{{api:{key}}}")
}

fn passes(limiter: &RedisLimiter, key: &str, calls: usize) -> usize {
    (0..calls)
        .filter(|_| run(limiter.try_acquire(key, 1)).is_ok())
        .count()
}

fn new_key() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("new-{}", NEXT.fetch_add(1, Relaxed))
}

/// Whether a call on `key` is admitted by `server`, and not by the instance alone.
fn is_charged_on(server: &Server, limiter: &RedisLimiter, key: &str) -> bool {
    let before = limiter.outage_calls();
    passes(limiter, key, 1) == 1
        && limiter.outage_calls() == before
        && server.run(&["EXISTS", &stored(key)])
}

fn timed_recovery(what: &str, holds: impl FnMut() -> bool) {
    let start = Instant::now();
    eventually(what, holds);
    println!("back {:.0?} after {what}", start.elapsed());
}

/// Waits until `server`, which has just become usable, decides the limiter's calls.
fn recovers(what: &str, limiter: &RedisLimiter, server: &Server) {
    timed_recovery(what, || is_charged_on(server, limiter, &new_key()));
}

/// Gets a limiter's first call out of the way, since that also looks for state in format 1.
fn warm_up(limiter: &RedisLimiter) {
    eventually("a first answer", || {
        run(limiter.available("")).is_ok() && limiter.connection().is_connected()
    });
}

/// Makes calls until the limiter has noticed a failure.
fn notices(limiter: &RedisLimiter) {
    eventually("an outage", || {
        passes(limiter, &new_key(), 1);
        !limiter.connection().is_connected()
    });
}

fn slot(node: &Server, key: &str) -> usize {
    node.run(&["CLUSTER", "KEYSLOT", &stored(key)])
}

/// A new key that belongs to the node with this index, in a cluster as it was made.
fn key_on(nodes: &[Server; 3], index: usize) -> String {
    let slots = [0..5461, 5461..10923, 10923..16384];
    std::iter::repeat_with(new_key)
        .find(|key| slots[index].contains(&slot(&nodes[0], key)))
        .unwrap()
}

/// Adds the user `app` with the password `secret`, and returns its URL.
fn add_user(server: &Server, rules: &[&str]) -> String {
    let command = ["ACL", "SETUSER", "app", "reset", "on", ">secret"];
    server.run::<()>(&[&command, rules].concat());
    format!("redis://app:secret@127.0.0.1:{}", server.port)
}

#[test]
#[ignore = "needs redis-server"]
fn calls_follow_an_address_that_moves_to_a_new_primary() {
    let old = Server::new();
    let (new, proxy) = (Server::replica_of(&old), Proxy::to(old.port));
    let limiter = hasty(&open(&proxy.url()), "sliding_log 5/h", 1);
    let key = new_key();
    assert_eq!(
        passes(
            &patient(limiter.connection(), "sliding_log 5/h", 1),
            &key,
            3
        ),
        3
    );
    let state_on = |server: &Server| server.run::<Option<Vec<u8>>>(&["GET", &stored(&key)]);
    eventually("replication", || state_on(&new) == state_on(&old));

    warm_up(&limiter);
    new.run::<()>(&["REPLICAOF", "NO", "ONE"]);
    old.follow(&new);
    proxy.retarget(new.port);
    recovers("the address moved", &limiter, &new);
    eventually("the old count", || run(limiter.available(&key)) == Ok(2));
}

#[test]
#[ignore = "needs redis-server"]
fn a_silent_connection_is_replaced() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    let limiter = hasty(&open(&proxy.url()), "sliding_log 20/h", 4);
    warm_up(&limiter);
    proxy.go_silent();
    proxy.restore();
    recovers("one connection went silent", &limiter, &server);

    // This time the attempts to reconnect meet silence too.
    proxy.go_silent();
    assert_eq!(passes(&limiter, "key", 30), 5);
    notices(&limiter);
    let start = Instant::now();
    eventually("a long outage", || {
        passes(&limiter, "key", 1) == 0 && start.elapsed() > SECOND
    });
    proxy.restore();
    recovers("the network was silent", &limiter, &server);
}

#[test]
#[ignore = "needs redis-server"]
fn a_reconnect_that_meets_a_wrong_password_is_tried_again() {
    let server = Server::new();
    let connection = open(&add_user(&server, &["~*", "+@all"]));
    let limiter = hasty(&connection, "sliding_log 5/h", 1);
    server.run::<()>(&["ACL", "SETUSER", "app", "resetpass", ">other"]);
    server.run::<()>(&["CLIENT", "KILL", "USER", "app"]);
    eventually("a refused password", || {
        passes(&limiter, &new_key(), 1);
        let error = connection.last_error();
        error.is_some_and(|error| error.to_string().to_lowercase().contains("password"))
    });
    assert!(!connection.is_connected());
    assert!(!format!("{connection:?} {:?}", connection.last_error()).contains("secret"));

    server.run::<()>(&["ACL", "SETUSER", "app", ">secret"]);
    recovers("a wrong password", &limiter, &server);
}

#[test]
#[ignore = "needs redis-server"]
fn calls_follow_a_sentinel_failover() {
    let mut primary = Server::new();
    let replica = Server::replica_of(&primary);
    let sentinel = Server::sentinel("main", &primary);
    let url = sentinel.url();
    let connection = connected(RedisConnection::dial(move || {
        let urls = vec![url.clone()];
        async move {
            SentinelClient::build(urls, "main".to_owned(), None, SentinelServerType::Master)?
                .get_async_connection()
                .await
        }
    }));
    let limiter = patient(&connection, "sliding_log 5/h", 1);
    assert!(run(limiter.try_acquire("key", 3)).is_ok());
    eventually("replication", || replica.run(&["EXISTS", &stored("key")]));
    eventually("a replica that the sentinel knows", || {
        type Fields = std::collections::HashMap<String, String>;
        let replicas: Vec<Fields> = sentinel.run(&["SENTINEL", "REPLICAS", "main"]);
        replicas
            .iter()
            .any(|fields| fields["master-link-status"] == "ok")
    });

    sentinel.run::<()>(&[
        "SENTINEL",
        "SET",
        "main",
        "down-after-milliseconds",
        "500",
        "failover-timeout",
        "2000",
    ]);
    primary.kill();
    notices(&limiter);
    eventually("a failover", || {
        passes(&limiter, &new_key(), 1);
        let (_, port): (String, u16) =
            sentinel.run(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
        port == replica.port
    });
    recovers("a Sentinel failover", &limiter, &replica);
    assert_eq!(passes(&limiter, "key", 5), 2);
}

#[test]
#[ignore = "needs redis-server"]
fn connecting_where_nothing_can_be_written_names_the_cause() {
    let primary = Server::new();
    let replica = Server::replica_of(&primary);
    let fails_with = |url: &str, cause: &str| {
        let error = run(RedisLimiter::connect(url, "api", policy("5/s"), 1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Redis);
        assert!(error.to_string().to_lowercase().contains(cause), "{error}");
    };
    fails_with(&replica.url(), "replica");
    fails_with(&add_user(&primary, &["~*", "+@all", "-@write"]), "user");
    fails_with(
        &add_user(&primary, &["~*", "+@all", "-@scripting"]),
        "permission",
    );
    fails_with(&add_user(&primary, &["~other:*", "+@all"]), "permission");
    fails_with(&add_user(&primary, &["resetpass", ">other"]), "password");
    primary.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    fails_with(&primary.url(), "memory");
}

#[test]
#[ignore = "needs redis-server"]
fn a_user_who_may_touch_only_tickgates_keys_is_enough() {
    let server = Server::new();
    let url = add_user(&server, &["~tickgate:*", "+@all", "-@dangerous"]);
    assert!(is_charged_on(
        &server,
        &patient(&open(&url), "sliding_log 5/h", 1),
        "key"
    ));
}

#[test]
#[ignore = "needs redis-server"]
fn a_lazy_limiter_needs_no_runtime_or_server_and_joins_when_it_can() {
    let mut server = Server::new();
    server.kill();
    let limiter =
        RedisLimiter::connect_lazy(&server.url(), "api", policy("sliding_log 20/h"), 4).unwrap();
    assert!(!limiter.connection().is_connected());
    assert_eq!(
        (passes(&limiter, "key", 30), limiter.outage_calls()),
        (5, 30)
    );

    server.start();
    recovers("a late start", &limiter, &server);
    assert!(limiter.connection().is_connected());
}

#[test]
#[ignore = "needs redis-server"]
fn a_lazy_limiters_first_call_is_decided_by_a_healthy_server() {
    let server = Server::new();
    let connection = RedisConnection::open(&server.url()).unwrap();
    assert!(is_charged_on(
        &server,
        &patient(&connection, "sliding_log 5/h", 1),
        "key"
    ));
}

#[test]
#[ignore = "needs redis-server"]
fn a_limiter_outlives_the_runtime_that_it_connected_on() {
    let server = Server::new();
    let limiter = patient(
        &RedisConnection::open(&server.url()).unwrap(),
        "sliding_log 5/h",
        1,
    );
    let passed = (0..8).filter(|_| one_thread().block_on(limiter.try_acquire("key", 1)).is_ok());
    assert_eq!((passed.count(), limiter.outage_calls()), (5, 0));
}

#[test]
#[ignore = "needs redis-server"]
fn dropping_the_last_limiter_closes_the_connection() {
    let server = Server::new();
    let limiter = patient(&open(&server.url()), "sliding_log 5/h", 1);
    let clients = || server.info("connected_clients").unwrap();
    assert!(is_charged_on(&server, &limiter, "key"));
    eventually("the limiter's connection and ours", || clients() == "2");
    drop(limiter);
    eventually("our connection alone", || clients() == "1");
}

#[test]
#[ignore = "needs redis-server"]
fn dropping_a_connection_ends_its_dials_even_if_they_hang() {
    let dials = Arc::new(AtomicU64::new(0));
    let counter = dials.clone();
    let connection = RedisConnection::dial(move || {
        counter.fetch_add(1, Relaxed);
        std::future::pending::<redis::RedisResult<redis::aio::MultiplexedConnection>>()
    });
    let limiter = hasty(&connection, "sliding_log 5/h", 1);
    assert_eq!(passes(&limiter, "key", 9), 5);
    eventually("dials that overlap", || dials.load(Relaxed) > 2);
    drop((limiter, connection));
    eventually("a dropped dial function", || Arc::strong_count(&dials) == 1);
}

#[test]
#[ignore = "needs redis-server"]
fn a_runtime_that_runs_only_during_calls_recovers_too() {
    let (mut server, runtime) = (Server::new(), one_thread());
    let limiter = patient(&RedisConnection::open(&server.url()).unwrap(), "1000/s", 1);
    for what in ["a late start on one thread", "a restart on one thread"] {
        server.kill();
        assert!(runtime.block_on(limiter.available("key")).is_err());
        server.start();
        timed_recovery(what, || runtime.block_on(limiter.available("key")).is_ok());
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_closed_idle_connection_is_no_outage() {
    let server = Server::new();
    let connection = open(&server.url());
    let [one, other] = [(); 2].map(|()| patient(&connection, "sliding_log 5/15min", 1));
    assert_eq!(passes(&one, "key", 3), 3);
    server.run::<()>(&["CONFIG", "SET", "timeout", "1"]);
    eventually("the server closes the connection", || {
        server.info("connected_clients").unwrap() == "1"
    });
    // This limiter has not seen the key, so only the server can tell it what is left.
    assert_eq!((passes(&other, "key", 10), other.outage_calls()), (2, 0));
}

#[test]
#[ignore = "needs redis-server"]
fn a_dead_cluster_primary_is_an_outage_only_for_its_keys() {
    let mut nodes = Server::cluster();
    for node in &nodes {
        node.run::<()>(&["CONFIG", "SET", "cluster-require-full-coverage", "no"]);
    }
    let connection = open_cluster(nodes[0].url());
    let healthy = patient(&connection, "sliding_log 6/h", 3);
    let stricken = hasty(&connection, "sliding_log 6/h", 3);
    warm_up(&stricken);
    nodes[2].kill();
    for _ in 0..10 {
        let keys = [0, 1, 2].map(|index| key_on(&nodes, index));
        assert_eq!(passes(&stricken, &keys[2], 8), 2);
        assert_eq!(
            [0, 1].map(|index| passes(&healthy, &keys[index], 8)),
            [6, 6]
        );
    }
    assert_eq!(healthy.outage_calls(), 0);
    assert!(!connection.is_connected());

    nodes[2].start();
    eventually("the node rejoins", || {
        passes(&stricken, &key_on(&nodes, 2), 1);
        nodes[2]
            .run::<String>(&["CLUSTER", "INFO"])
            .contains("cluster_state:ok")
    });
    timed_recovery("a cluster primary restarted", || {
        is_charged_on(&nodes[2], &stricken, &key_on(&nodes, 2))
    });
    eventually("a connected status", || connection.is_connected());
}

#[test]
#[ignore = "needs redis-server"]
fn a_key_that_holds_something_else_is_an_outage_only_for_itself() {
    let server = Server::new();
    let limiter = patient(&open(&server.url()), "sliding_log 6/h", 3);
    server.run::<()>(&["HSET", &stored("hash"), "field", "value"]);
    server.run::<()>(&["SET", &stored("text"), "not a state"]);
    // The calls of one round wait together, so they share a script call.
    let keys = ["before", "hash", "between", "text", "after"];
    let mut passed = [0; 5];
    for _ in 0..8 {
        let decisions = run(join_all(keys.map(|key| limiter.try_acquire(key, 1))));
        for (count, decision) in passed.iter_mut().zip(decisions) {
            *count += u32::from(decision.is_ok());
        }
    }
    assert_eq!(passed, [6, 2, 6, 2, 6]);
    assert!(limiter.connection().is_connected());
    assert!(run(limiter.available("hash")).is_err());

    server.run::<()>(&["DEL", &stored("hash")]);
    assert_eq!(run(limiter.available("hash")), Ok(6));
}

#[test]
#[ignore = "needs redis-server"]
fn calls_are_decided_on_the_server_while_their_slot_moves() {
    let nodes = Server::cluster();
    let limiter = patient(&open_cluster(nodes[0].url()), "sliding_log 20/h", 20);
    let [from, to, _] = &nodes;
    let [from_id, to_id] = [from, to].map(|node| node.run::<String>(&["CLUSTER", "MYID"]));
    for spent in [2, 0] {
        let key = key_on(&nodes, 0);
        let slot = slot(from, &key).to_string();
        assert_eq!(passes(&limiter, &key, spent), spent);

        to.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from_id]);
        from.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to_id]);
        assert_eq!((passes(&limiter, &key, 3), limiter.outage_calls()), (3, 0));

        for name in from.run::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "100"]) {
            from.run::<()>(&[
                "MIGRATE",
                "127.0.0.1",
                &to.port.to_string(),
                &name,
                "0",
                "5000",
            ]);
        }
        assert_eq!((passes(&limiter, &key, 3), limiter.outage_calls()), (3, 0));

        for node in [to, from] {
            node.run::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &to_id]);
        }
        assert_eq!(
            (passes(&limiter, &key, 20), limiter.outage_calls()),
            (14 - spent, 0)
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_backlog_of_our_own_is_no_outage() {
    let server = Server::new();
    for runtime in [one_thread(), Runtime::new().unwrap()] {
        // One key may be refused without the server, but 200 keys send it every call.
        for keys in [1, 200] {
            let (url, name) = (server.url(), new_key());
            let connecting = RedisLimiter::connect(&url, &name, policy("fixed_window 100/h"), 1);
            let limiter = Arc::new(
                runtime
                    .block_on(connecting)
                    .unwrap()
                    .on_outage(Outage::Open),
            );
            let call = |index: usize| {
                let limiter = limiter.clone();
                tokio::spawn(
                    async move { limiter.try_acquire((index % keys).to_string(), 1).await },
                )
            };
            let decisions = runtime.block_on(async { join_all((0..20_000).map(call)).await });
            let passed = decisions
                .iter()
                .filter(|decision| matches!(decision, Ok(Ok(_))));
            let context = (
                runtime.handle().runtime_flavor(),
                keys,
                limiter.connection().last_error(),
            );
            assert_eq!(
                (passed.count(), limiter.outage_calls()),
                (100 * keys, 0),
                "{context:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_stall_of_our_own_is_no_outage() {
    let (server, runtime) = (Server::new(), one_thread());
    let connection = RedisConnection::open(&server.url()).unwrap();
    runtime.block_on(connection.connect()).unwrap();
    let limiter = patient(&connection, "sliding_log 5/h", 1);
    assert_eq!(runtime.block_on(limiter.available("key")), Ok(5));
    let limiter = limiter.with_deadline(MS * 200);
    // Each round blocks the only thread at another point of the call's way to the server and back.
    for turns in 0..5 {
        let stall = async {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            std::thread::sleep(MS * 250);
        };
        let (decision, ()) =
            runtime.block_on(async { tokio::join!(limiter.try_acquire("key", 1), stall) });
        assert_eq!(
            (decision.is_ok(), limiter.outage_calls()),
            (true, 0),
            "{turns}"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn what_an_instance_saw_spent_stays_spent_in_an_outage() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    for text in every_algorithm("5/300days") {
        proxy.restore();
        let connection = open(&proxy.url());
        let [spender, witness] = [(); 2].map(|()| patient(&connection, &text, 1));
        let key = new_key();
        assert!(run(spender.try_acquire(&key, 5)).is_ok(), "{text}");
        assert_eq!(passes(&witness, &key, 1), 0, "{text}");
        proxy.cut();
        for limiter in [spender, witness] {
            // At first, a refusal may be repeated without a look at the outage's own limit.
            eventually("an outage", || {
                assert_eq!(passes(&limiter, &key, 1), 0, "{text}");
                limiter.outage_calls() > 0
            });
            assert_eq!(passes(&limiter, &new_key(), 1), 1, "{text}");
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_key_that_was_partly_spent_keeps_only_the_rest_in_an_outage() {
    let mut server = Server::new();
    let limiter = patient(&open(&server.url()), "sliding_log 5/15min", 1);
    assert_eq!(
        [passes(&limiter, "all", 5), passes(&limiter, "part", 3)],
        [5, 3]
    );
    assert!(run(limiter.peek("peeked", 5)).is_ok());
    // These callers get their answers together, and read them in the opposite order.
    let mut calls = [(); 5].map(|()| Box::pin(limiter.try_acquire("together", 1)));
    server.run::<()>(&["CLIENT", "PAUSE", "10000", "WRITE"]);
    for call in &mut calls {
        assert!(run(poll_immediate(call)).is_none());
    }
    server.run::<()>(&["CLIENT", "UNPAUSE"]);
    assert!(calls.into_iter().rev().all(|call| run(call).is_ok()));
    server.kill();
    let keys = ["all", "part", "none", "peeked", "together"];
    assert_eq!(keys.map(|key| passes(&limiter, key, 9)), [0, 2, 5, 5, 0]);
}

#[test]
#[ignore = "needs redis-server"]
fn in_an_outage_a_cost_above_the_share_passes_at_the_shares_rate_or_is_told_why_not() {
    let mut server = Server::new();
    let connection = open(&server.url());
    server.kill();
    for text in every_algorithm("100/h") {
        // The share is 25 an hour, so a second call of 50 is at least an hour away.
        let limiter = patient(&connection, &text, 4);
        let [_, second] = [(); 2].map(|()| run(limiter.try_acquire("key", 50)));
        let denied = second.unwrap_err();
        assert!(
            denied.reason() == Reason::Unreachable || denied.retry_after() > Some(SECOND * 3500),
            "{text}: {denied:?}"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn limiters_take_little_memory_until_an_outage_needs_more() {
    let (mut server, runtime) = (Server::new(), one_thread());
    let url = server.url();
    for (count, text) in [(200, "100/s"), (10, "sliding_log 1000/min")] {
        let mut limiters = Vec::new();
        let mut megabytes = |call: &mut dyn FnMut(&mut Vec<RedisLimiter>)| {
            allocation_counter::measure(|| call(&mut limiters)).bytes_current as f64 / 1e6
        };
        let call_each = |limiters: &[RedisLimiter]| {
            for limiter in limiters {
                assert!(runtime.block_on(limiter.try_acquire("key", 1)).is_ok());
            }
        };
        let healthy = megabytes(&mut |limiters| {
            for _ in 0..count {
                let name = new_key();
                let limiter = runtime.block_on(RedisLimiter::connect(&url, &name, policy(text), 3));
                limiters.push(limiter.unwrap().with_deadline(PATIENT));
            }
            call_each(limiters);
        });
        server.kill();
        let more = megabytes(&mut |limiters| call_each(limiters));
        server.start();
        println!("{count} limiters of {text}: {healthy:.2} MB, and {more:.2} MB more in an outage");
        assert!(healthy < 10.0 && more < 10.0, "{text}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn each_of_many_keys_has_its_own_share_in_an_outage() {
    let mut server = Server::new();
    let limiter = patient(&open(&server.url()), "sliding_log 4/h", 2);
    server.kill();
    let keys: Vec<_> = (0..3000).map(|_| new_key()).collect();
    let take = |key: &String| run(limiter.try_acquire(key, 2));
    let grants: Vec<_> = keys.iter().map(|key| take(key).unwrap()).collect();
    for (key, grant) in keys.iter().zip(grants) {
        assert!(take(key).is_err());
        run(limiter.refund(key, grant));
        assert!(take(key).is_ok());
    }
}

/// Loses the reply to one charge and to one refund of `key`, whose server is behind `proxy`.
fn lost_replies_count_once(connection: &RedisConnection, proxy: &Proxy, key: &str) {
    let limiter = patient(connection, "token_bucket 10/day", 1);
    let left = || {
        let mut left = None;
        eventually("an answer", || {
            left = run(limiter.available(key)).ok();
            left.is_some()
        });
        left.unwrap()
    };
    let first = run(limiter.try_acquire(key, 2)).unwrap();

    proxy.lose_reply_to(key);
    let second = run(limiter.try_acquire(key, 3)).unwrap();
    assert_eq!(
        (proxy.lost_replies(), second.remaining(), left()),
        (1, 5, 5)
    );

    proxy.lose_reply_to(key);
    run(limiter.refund(key, first));
    assert_eq!((proxy.lost_replies(), left()), (2, 7));

    proxy.lose_reply_to(key);
    run(limiter.settle(key, second, 5));
    assert_eq!(
        (proxy.lost_replies(), left(), limiter.outage_calls()),
        (3, 5, 0)
    );
}

#[test]
#[ignore = "needs redis-server"]
fn a_call_whose_reply_is_lost_counts_once() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    lost_replies_count_once(&open(&proxy.url()), &proxy, "customer");
}

#[test]
#[ignore = "needs redis-server"]
fn a_call_whose_reply_is_lost_counts_once_on_a_cluster() {
    let nodes = [(); 3].map(|()| Server::cluster_node());
    let proxy = Proxy::to(nodes[1].port);
    nodes[1].run::<()>(&[
        "CONFIG",
        "SET",
        "cluster-announce-port",
        &proxy.port.to_string(),
    ]);
    Server::join(&nodes);
    lost_replies_count_once(&open_cluster(nodes[0].url()), &proxy, &key_on(&nodes, 1));
}

#[test]
#[ignore = "needs redis-server"]
fn settling_in_an_outage_reaches_the_server_afterwards() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    let observer = patient(&open(&server.url()), "token_bucket 100/day", 1);
    for fail in [Proxy::cut, Proxy::go_silent] {
        let limiter = patient(&open(&proxy.url()), "token_bucket 100/day", 1);
        let keys = [(); 4].map(|()| new_key());
        let grants = keys
            .each_ref()
            .map(|key| run(limiter.try_acquire(key, 10)).unwrap());
        let limiter = limiter.with_deadline(MS * 300);
        fail(&proxy);
        // The first is on its way when the failure shows. The others are never sent.
        for ((key, grant), true_cost) in keys.iter().zip(grants).zip([30, 20, 4, 0]) {
            run(limiter.settle(key, grant, true_cost));
        }
        let left = || {
            keys.each_ref()
                .map(|key| run(observer.available(key)).unwrap())
        };
        assert_eq!(left(), [90; 4]);

        proxy.restore();
        timed_recovery("an outage with costs to settle", || {
            left() == [70, 80, 96, 100]
        });
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_settlement_that_the_server_ran_as_an_outage_began_counts_once() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    let limiter = patient(&open(&proxy.url()), "token_bucket 100/day", 1);
    for true_cost in [30, 4] {
        let key = new_key();
        let [_, grant] = [50, 10].map(|cost| run(limiter.try_acquire(&key, cost)).unwrap());
        proxy.lose_reply_to(&key);
        proxy.refuse_new();
        run(limiter.settle(&key, grant, true_cost));
        assert!(!limiter.connection().is_connected());

        proxy.restore();
        recovers("a lost reply", &limiter, &server);
        assert_eq!(run(limiter.available(&key)), Ok(50 - true_cost));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn refunding_what_an_outage_granted_gives_the_server_nothing() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    let limiter = patient(&open(&proxy.url()), "token_bucket 100/day", 1);
    assert!(run(limiter.try_acquire("key", 50)).is_ok());
    proxy.cut();
    notices(&limiter);
    let grant = run(limiter.try_acquire("key", 10)).unwrap();
    proxy.restore();
    recovers("a cut", &limiter, &server);
    run(limiter.refund("key", grant));
    assert_eq!(run(limiter.available("key")), Ok(50));
}

#[test]
#[ignore = "needs redis-server"]
fn looking_at_or_changing_a_key_in_an_outage_says_that_the_server_was_not_reached() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    for outage in [Outage::Share, Outage::Open, Outage::Closed] {
        let limiter = patient(&open(&proxy.url()), "sliding_log 5/h", 1).on_outage(outage);
        let key = new_key();
        assert_eq!(passes(&limiter, &key, 2), 2);
        proxy.cut();
        assert_eq!(
            run(limiter.peek(&key, 1)).unwrap_err().reason(),
            Reason::Unreachable
        );
        let errors = [
            run(limiter.available(&key)).unwrap_err(),
            run(limiter.reset(&key)).unwrap_err(),
            run(limiter.lower_to(&key, 1)).unwrap_err(),
            run(limiter.pause_for(&key, SECOND * 600)).unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Redis; 4]);

        // What was reported as failed does not happen later.
        proxy.restore();
        eventually("recovery", || is_charged_on(&server, &limiter, &new_key()));
        assert_eq!(run(limiter.available(&key)), Ok(3));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn calls_that_are_on_their_way_when_the_server_fails_get_the_share() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    for is_cut in [false, true] {
        let limiter = hasty(&open(&proxy.url()), "sliding_log 40/h", 4);
        warm_up(&limiter);
        proxy.go_silent();
        let calls = join_all((0..2000).map(|_| limiter.try_acquire("key", 1)));
        let cut = async {
            tokio::time::sleep(MS * 20).await;
            is_cut.then(|| proxy.cut());
        };
        let start = Instant::now();
        let (decisions, _) = run(async { tokio::join!(calls, cut) });
        println!(
            "2000 calls waited {:.0?} for a failed server",
            start.elapsed()
        );
        assert_eq!(
            (decisions.iter().flatten().count(), limiter.outage_calls()),
            (10, 2000)
        );

        // The calls were decided here, so the server must not be charged for them as well.
        proxy.restore();
        recovers("a failure under load", &limiter, &server);
        assert!(!server.run::<bool>(&["EXISTS", &stored("key")]));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn places_in_flight_are_shared_out_in_an_outage_and_freed_after_it() {
    let server = Server::new();
    let proxy = Proxy::to(server.port);
    let places = |url: &str| {
        RedisConcurrencyLimiter::new(&open(url), "api", 6, 2)
            .unwrap()
            .with_deadline(PATIENT)
    };
    let (limiter, observer) = (places(&proxy.url()), places(&server.url()));
    let take = |calls| -> Vec<_> {
        (0..calls)
            .flat_map(|_| run(limiter.try_acquire("key")))
            .collect()
    };
    let before = take(2);
    assert_eq!(run(observer.in_flight("key")), Ok(2));

    // The places that the instance already holds count against its share of three.
    proxy.cut();
    let during = take(6);
    assert_eq!(during.len(), 1);
    assert!(run(limiter.in_flight("key")).is_err());
    drop((before, during));
    assert_eq!(take(6).len(), 3);

    proxy.restore();
    timed_recovery("an outage with places to free", || {
        run(limiter.in_flight("key")) == Ok(0)
    });
    assert_eq!(take(9).len(), 6);
}

#[test]
#[ignore = "needs redis-server"]
fn a_held_place_is_put_back_on_a_server_that_lost_it() {
    let mut server = Server::new();
    let limiter = RedisConcurrencyLimiter::new(&open(&server.url()), "api", 6, 2).unwrap();
    let limiter = limiter.with_deadline(PATIENT).with_lease(SECOND);
    let permit = run(limiter.try_acquire("key")).unwrap();
    server.kill();
    server.start();
    eventually("a renewal", || run(limiter.in_flight("key")) == Ok(1));
    drop(permit);
    eventually("a free place", || run(limiter.in_flight("key")) == Ok(0));
}

#[test]
#[ignore = "needs redis-server"]
fn a_server_that_cannot_write_for_a_while_is_an_outage_that_names_its_cause() {
    let server = Server::new();
    let connection = open(&server.url());
    let limiter = patient(&connection, "sliding_log 20/h", 4);
    assert_eq!(
        (connection.is_connected(), connection.last_error()),
        (true, None)
    );
    for (setting, cause) in [
        ("maxmemory", "memory"),
        ("min-replicas-to-write", "replicas"),
    ] {
        server.run::<()>(&["CONFIG", "SET", setting, "1"]);
        assert_eq!(passes(&limiter, &new_key(), 30), 5, "{setting}");
        let error = connection.last_error().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(!connection.is_connected(), "{setting}");

        server.run::<()>(&["CONFIG", "SET", setting, "0"]);
        recovers(setting, &limiter, &server);
        assert!(connection.is_connected());
    }
}

#[cfg(all(feature = "metrics", feature = "tracing"))]
#[test]
#[ignore = "needs redis-server"]
#[tracing_test::traced_test]
fn an_outage_and_its_end_reach_metrics_and_tracing_without_the_key() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    // The recorder and the test's span see only this thread.
    let (mut server, runtime, recorder) = (Server::new(), one_thread(), DebuggingRecorder::new());
    let _guard = metrics::set_default_local_recorder(&recorder);
    let url = server.url();
    let limiter = runtime.block_on(RedisLimiter::connect(&url, "api", policy("1000/s"), 1));
    let limiter = limiter.unwrap().with_deadline(PATIENT);
    let call = || _ = runtime.block_on(limiter.try_acquire("secret", 1));
    // Each snapshot tells what was recorded since the one before.
    let snapshot = || {
        let all = recorder.snapshotter().snapshot().into_vec();
        ["connected", "errors_total", "outage_calls_total"].map(|name| {
            let named = all
                .iter()
                .filter(|(key, ..)| key.key().name() == format!("tickgate_redis_{name}"));
            let values = named.map(|(key, _, _, value)| {
                let labels: Vec<_> = key
                    .key()
                    .labels()
                    .map(|label| (label.key(), label.value()))
                    .collect();
                assert_eq!(labels[0], ("limit", "api"));
                assert_eq!(
                    labels.iter().any(|label| label.0 == "kind"),
                    name == "errors_total"
                );
                match value {
                    DebugValue::Counter(count) => *count,
                    DebugValue::Gauge(level) => level.0 as u64,
                    DebugValue::Histogram(_) => panic!("{name} is a histogram"),
                }
            });
            values.sum::<u64>()
        })
    };
    let events = |warnings: usize, infos: usize| {
        logs_assert(|lines| {
            let count = |level| lines.iter().filter(|line| line.contains(level)).count();
            let is_expected = (count(" WARN "), count(" INFO ")) == (warnings, infos);
            is_expected.then_some(()).ok_or(lines.join("\n"))
        });
    };
    call();
    assert_eq!(snapshot(), [1, 0, 0]);
    events(0, 0);

    server.kill();
    (0..20).for_each(|_| call());
    let [connected, errors, outage_calls] = snapshot();
    assert_eq!((connected, errors > 0, outage_calls), (0, true, 20));
    events(1, 0);

    server.start();
    eventually("recovery", || {
        call();
        limiter.connection().is_connected()
    });
    call();
    assert_eq!(snapshot()[0], 1);
    events(1, 1);
    assert!(!logs_contain("secret"));
}
