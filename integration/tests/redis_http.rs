//! The layer with its limits on Redis servers that the tests start. Run them with `--ignored`.
#![cfg(all(feature = "redis", feature = "tower"))]

mod http_scenarios;
#[allow(dead_code, reason = "these tests need no cluster")]
mod redis_server;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::sync::Arc;

use http_scenarios::{
    PATIENCE, Store, anonymous, count, crowd, customer, every_scenario, finish, from, grpc, header,
    hello, send,
};
use redis_server::Server;
use support::policy;
use tickgate::http::{Limit, RateLimitLayer};
use tickgate::redis::{Outage, RedisConcurrencyLimiter, RedisConnection, RedisLimiter};

fn connect(server: &Server) -> RedisConnection {
    RedisConnection::open(&server.url()).unwrap()
}

macro_rules! on_redis {
    ($module:ident::$name:ident) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs redis-server"]
        async fn $name() {
            let server = Server::new();
            let store = Store {
                redis: Some(connect(&server)),
                ..Store::default()
            };
            finish(http_scenarios::$module::$name(&store)).await;
        }
    };
}
every_scenario!(on_redis);

#[cfg(all(feature = "calendar", feature = "serde"))]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn three_gateways_share_their_limits() {
    use http_scenarios::gateway::{drive, serve_if_child};

    serve_if_child().await;
    let server = Server::new();
    finish(drive(
        "three_gateways_share_their_limits",
        Some(&server.url()),
    ))
    .await;
}

fn limiter(server: &Server, name: &str) -> RedisLimiter {
    let limiter = RedisLimiter::new(&connect(server), name, policy("token_bucket 5/day"), 1);
    limiter.unwrap().with_deadline(PATIENCE)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn another_instance_finds_a_customer_or_a_client_by_its_text() {
    let server = Server::new();
    let layer = RateLimitLayer::new(Limit::per_key(limiter(&server, "keys"), customer))
        .and(Limit::per_client(Arc::new(limiter(&server, "clients"))));
    assert_eq!(
        count(&crowd(&hello().layer(layer), 9, || from("acme")).await, 200),
        5
    );
    for (name, key) in [("keys", "acme"), ("clients", "192.0.2.1")] {
        assert_eq!(limiter(&server, name).available(key).await.unwrap(), 0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_outage_does_not_tell_grpc_never_to_retry() {
    let mut server = Server::new();
    let rate = limiter(&server, "rate").on_outage(Outage::Closed);
    let calls = RedisConcurrencyLimiter::new(&connect(&server), "calls", 1, 1).unwrap();
    let calls = Limit::in_flight_per_client(calls.on_outage(Outage::Closed));
    server.kill();
    for app in [
        hello().layer(RateLimitLayer::new(Limit::per_client(rate))),
        hello().layer(RateLimitLayer::new(calls)),
    ] {
        let response = send(&app, grpc(anonymous())).await;
        assert_eq!(header(&response, "grpc-status"), Some("8"));
        assert_ne!(header(&response, "grpc-retry-pushback-ms"), Some("-1"));
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_gauge_tells_for_each_limit_whether_its_server_is_up() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let mut servers = [Server::new(), Server::new()];
    let limit = |index: usize, name| Limit::per_client(limiter(&servers[index], "l")).named(name);
    let app = hello().layer(RateLimitLayer::new(limit(0, "lost")).and(limit(1, "kept")));
    let gauges = || {
        let metrics = recorder.snapshotter().snapshot().into_vec();
        ["lost", "kept"].map(|name| {
            let key = metrics::Key::from_parts("tickgate_redis_connected", &[("limit", name)]);
            let metric = metrics.iter().find(|metric| *metric.0.key() == key);
            metric.unwrap().3 == DebugValue::Gauge(1.0.into())
        })
    };
    send(&app, anonymous()).await;
    servers[0].kill();
    assert_eq!(send(&app, anonymous()).await.status(), 200);
    assert_eq!(gauges(), [false, true]);
    servers[0].start();
    finish(http_scenarios::until(async || gauges()[0])).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_value_of_a_header_is_its_own_key_on_the_server() {
    let server = Server::new();
    let keys = Arc::new(limiter(&server, "keys"));
    let name = axum::http::HeaderName::from_static("x-api-key");
    let layer = RateLimitLayer::new(Limit::per_authenticated_header(name.clone(), keys.clone()));
    let app = tower::service_fn(async |_| Ok::<_, ()>(axum::http::Response::new(())));
    for key in ["ada", "ada", "grace"] {
        let request = axum::http::Request::builder().header(&name, key).body(());
        let service = tower::Layer::layer(&layer, app);
        tower::ServiceExt::oneshot(service, request.unwrap())
            .await
            .unwrap();
    }
    assert_eq!(
        (keys.available("ada").await, keys.available("grace").await),
        (Ok(3), Ok(4))
    );
}
