//! The layer's features, on local limits.
#![cfg(feature = "tower")]

mod http_scenarios;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::hash::{BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::connect_info::MockConnectInfo;
use axum::{Router, body::Body, http::Request};
use http_scenarios::{
    Store, anonymous, count, crowd, customer, every_scenario, extension, finish, from, header,
    hello, send, with,
};
use support::policy;
use tickgate::http::{GlobalLimiter, Limit, ProxyHeader, RateLimitLayer};
use tickgate::{ConcurrencyLimiter, KeyedLimiter, Limiter, ManualClock, ShardedLimiter};

macro_rules! on_local_limits {
    ($module:ident::$name:ident) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            finish(http_scenarios::$module::$name(&Store::default())).await;
        }
    };
}
every_scenario!(on_local_limits);

#[cfg(all(feature = "calendar", feature = "redis", feature = "serde"))]
#[tokio::test]
async fn the_gateway_runs_on_local_limits() {
    use http_scenarios::gateway::{drive, serve_if_child};

    serve_if_child().await;
    finish(drive("the_gateway_runs_on_local_limits", None)).await;
}

fn global_limiters(text: &str) -> [GlobalLimiter; 2] {
    let clock = ManualClock::new().clock();
    [
        Limiter::with_clock(policy(text), clock.clone()).into(),
        ShardedLimiter::with_clock(policy(text), clock).into(),
    ]
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_global_limit_takes_its_policy_from_the_request() {
    for limiter in global_limiters("fixed_window 3/min") {
        let app = hello().layer(RateLimitLayer::new(
            Limit::global(limiter).policy(extension),
        ));
        assert_eq!(count(&crowd(&app, 20, anonymous).await, 200), 3);
        let raised = || with(anonymous(), policy("fixed_window 10/min"));
        let responses = crowd(&app, 20, raised).await;
        assert_eq!(count(&responses, 200), 7);
        let told = header(&responses[0], "ratelimit-policy");
        assert_eq!(told, Some(r#""global";q=10;w=60"#));
    }
}

#[tokio::test]
async fn a_request_that_is_unlimited_or_blocked_leaves_a_global_limit_as_it_was() {
    for limiter in global_limiters("3/min") {
        let app = hello().layer(RateLimitLayer::new(
            Limit::global(limiter).policy(extension),
        ));
        for (text, status) in [("blocked", 429), ("unlimited", 200)] {
            assert_eq!(
                send(&app, with(anonymous(), policy(text))).await.status(),
                status
            );
            assert_eq!(send(&app, anonymous()).await.status(), 200, "after {text}");
        }
        assert_eq!(count(&crowd(&app, 20, anonymous).await, 200), 1);
    }
}

#[tokio::test]
async fn a_global_limit_refunds_the_responses_that_do_not_count() {
    for limiter in global_limiters("3/min") {
        let limit = Limit::global(limiter).count_only(|response| response.status != 200);
        let app = hello().layer(RateLimitLayer::new(limit));
        for _ in 0..10 {
            assert_eq!(send(&app, anonymous()).await.status(), 200);
        }
    }
}

#[tokio::test]
async fn a_limiter_with_any_hasher_knows_a_customer_by_the_closures_key() {
    let hasher = BuildHasherDefault::<DefaultHasher>::default;
    let rate = KeyedLimiter::<String>::new(policy("token_bucket 5/day"), 10).unwrap();
    let rate = Arc::new(rate.with_hasher(hasher()));
    let calls = Arc::new(ConcurrencyLimiter::<String, _>::with_hasher(2, 10, hasher()).unwrap());
    let layer = RateLimitLayer::new(Limit::per_key(rate.clone(), customer))
        .and(Limit::in_flight(calls.clone(), customer));
    let _responses = crowd(&hello().layer(layer), 9, || from("acme")).await;
    assert_eq!((rate.available("acme"), calls.in_flight("acme")), (3, 2));
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn a_counter_tells_which_limits_table_is_evicting() {
    use metrics_util::debugging::{DebugValue::Counter, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let limit = |name, capacity| {
        let limiter = KeyedLimiter::new(policy("token_bucket 900/day"), capacity).unwrap();
        Limit::per_key(limiter, customer).named(name)
    };
    let app = hello().layer(RateLimitLayer::new(limit("small", 10)).and(limit("large", 9000)));
    for index in 0..500 {
        send(&app, from(&index.to_string())).await;
    }
    let mut metrics = recorder.snapshotter().snapshot().into_vec();
    metrics.retain(|metric| metric.0.key().name() == "tickgate_evictions_total");
    let [(key, _, _, Counter(1..500))] = &metrics[..] else {
        panic!("{metrics:?}");
    };
    assert!(
        key.key()
            .labels()
            .eq([&("limit", "small")].map(Into::into).iter())
    );
}

fn once() -> RateLimitLayer {
    RateLimitLayer::per_client(policy("token_bucket 1/day"))
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn peer(text: &str) -> Request<Body> {
    with(Request::default(), SocketAddr::new(address(text), 1))
}

async fn passes(app: &Router, request: Request<Body>) -> bool {
    send(app, request).await.status() == 200
}

#[tokio::test]
async fn a_subscriber_has_one_allowance_for_its_whole_prefix() {
    let with_prefix = |length| once().ipv6_prefix(length).unwrap();
    for (layer, allowances) in [(once(), 2), (with_prefix(48), 1), (with_prefix(64), 512)] {
        let (app, mut passed) = (hello().layer(layer), 0);
        for subnet in 0..512 {
            passed += u32::from(passes(&app, peer(&format!("2001:db8:0:{subnet:x}::1"))).await);
        }
        assert_eq!(passed, allowances);
    }
    assert!(once().ipv6_prefix(0).is_err() && once().ipv6_prefix(129).is_err());
}

#[tokio::test]
async fn an_ipv4_client_is_the_same_inside_any_ipv6_address() {
    // Each has 192.0.2.33, and then its neighbour. Those with a prefix are from RFC 6052, 2.4.
    for (prefix, client, neighbour) in [
        (None, "::ffff:192.0.2.33", "::ffff:192.0.2.34"),
        (None, "::192.0.2.33", "::192.0.2.34"),
        (None, "::ffff:0:192.0.2.33", "::ffff:0:192.0.2.34"),
        (None, "64:ff9b::192.0.2.33", "64:ff9b::192.0.2.34"),
        (None, "2002:c000:221:ffff::9", "2002:c000:222::9"),
        (
            None,
            "2001:0:4136:e378:8000:63bf:3fff:fdde",
            "2001:0:4136:e378:8000:63bf:3fff:fddd",
        ),
        (
            Some("2001:db8::/32"),
            "2001:db8:c000:221::",
            "2001:db8:c000:222::",
        ),
        (
            Some("2001:db8:100::/40"),
            "2001:db8:1c0:2:21::",
            "2001:db8:1c0:2:22::",
        ),
        (
            Some("2001:db8:122::/48"),
            "2001:db8:122:c000:2:2100::",
            "2001:db8:122:c000:2:2200::",
        ),
        (
            Some("2001:db8:122:300::/56"),
            "2001:db8:122:3c0:0:221::",
            "2001:db8:122:3c0:0:222::",
        ),
        (
            Some("2001:db8:122:344::/64"),
            "2001:db8:122:344:c0:2:2100::",
            "2001:db8:122:344:c0:2:2200::",
        ),
        (
            Some("2001:db8:122:344::/96"),
            "2001:db8:122:344::192.0.2.33",
            "2001:db8:122:344::192.0.2.34",
        ),
        (
            Some("64:ff9b:1::/96"),
            "64:ff9b:1::192.0.2.33",
            "64:ff9b:1::192.0.2.34",
        ),
    ] {
        let layer = once().nat64_prefixes(prefix.map(|prefix| prefix.parse().unwrap()));
        assert_eq!(
            layer.client_key(address(client)),
            address("192.0.2.33"),
            "{client}"
        );
        let app = hello().layer(layer);
        assert!(passes(&app, peer(client)).await && passes(&app, peer(neighbour)).await);
        assert!(!passes(&app, peer("192.0.2.33")).await, "{client}");
    }
}

#[tokio::test]
async fn clients_of_a_gateway_whose_exact_prefix_is_not_named_stay_apart() {
    let networks = ["2001:db8:1::/48", "2001:db8:2::/80"].map(|text| text.parse().unwrap());
    let app = hello().layer(once().nat64_prefixes(networks));
    for prefix in ["64:ff9b:1", "2001:db8:1", "2001:db8:2"] {
        for (last, expected) in [(1, true), (2, true), (1, false)] {
            let client = format!("{prefix}::192.0.2.{last}");
            assert_eq!(passes(&app, peer(&client)).await, expected, "{client}");
        }
    }
}

#[tokio::test]
async fn each_form_of_a_forwarded_node_names_its_own_client() {
    // The elements in a row all name one client, whom no other row names.
    let clients: [&[&str]; 8] = [
        &[
            "for=192.0.2.1",
            r#"For="192.0.2.1""#,
            r#"for="192.0.2.1:47011""#,
            r#"for="192.0.2.1:_p-1.a""#,
            r#"for="[::ffff:192.0.2.1]""#,
        ],
        &[
            r#"for="192.0.2.2:_p""#,
            r#"by=_x;for="\1\92.0.2.2";proto=http"#,
            ";for=192.0.2.2;;, ,",
        ],
        &[
            r#"for="[2001:db8:cafe::17]""#,
            r#"for="[2001:DB8:cafe::17]:4711""#,
        ],
        &[
            r#"for="[2001:db8:f00d::17]:_p""#,
            r#"for="[2001:db8:f00d::]";host="a\\""#,
        ],
        &[
            "for=_hidden",
            r#"for="_hidden""#,
            r#"for="_hidden:80""#,
            r#"for="_hidden:_p""#,
        ],
        &["for=_SEVKISEK", "for=_hidden, for=_SEVKISEK, for=10.0.0.2"],
        &["for=_a.b-c_1", r#"for="_a.b-c_1:1""#],
        // These name nobody, and so count against the proxy.
        &[
            "for=unknown",
            "for=UNKNOWN",
            r#"for="unknown:80""#,
            r#"for="unknown:_p""#,
            "proto=https",
            "for=192.0.2.9, for=unknown",
        ],
    ];
    let layer = once().trusted_proxies(ProxyHeader::Forwarded, ["10.0.0.0/8".parse().unwrap()]);
    let app = hello().layer(layer);
    for (index, element) in clients.iter().flat_map(|row| row.iter().enumerate()) {
        let mut request = peer("10.0.0.1");
        request
            .headers_mut()
            .insert("forwarded", element.parse().unwrap());
        let status = send(&app, request).await.status();
        assert_eq!(status, if index == 0 { 200 } else { 429 }, "{element}");
    }
    assert!(!passes(&app, peer("10.0.0.1")).await);
}

#[tokio::test]
async fn axums_mock_address_is_the_peer() {
    let app = hello().layer(once());
    for (last, status) in [(1, 200), (2, 200), (1, 429)] {
        let mock = MockConnectInfo(SocketAddr::from(([192, 0, 2, last], 1)));
        let response = send(&app.clone().layer(mock), Request::default()).await;
        assert_eq!(response.status(), status);
    }
}
