//! The layer's decisions, in process.
#![cfg(feature = "tower")]

#[path = "../../tests/support/mod.rs"]
mod support;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use support::{MS, SECOND, policy};
use tickgate::http::ProxyHeader::{Forwarded, XForwardedFor};
use tickgate::http::{Limit, Mode, RateLimitLayer, Respond};
use tickgate::{Clock, KeyedLimiter, Limiter, ManualClock};
use tower::{Layer, ServiceExt};

const ONCE: &str = "token_bucket 1/day";
const KEY: HeaderName = HeaderName::from_static("x-api-key");

fn from(peer: &str, headers: &[(&'static str, &[u8])]) -> Request<()> {
    let mut request = Request::new(());
    if let Ok(peer) = peer.parse::<SocketAddr>() {
        request.extensions_mut().insert(peer);
    }
    for (name, value) in headers {
        request
            .headers_mut()
            .append(*name, HeaderValue::from_bytes(value).unwrap());
    }
    request
}

async fn send<R: Respond<String> + Clone + Send + Sync + 'static>(
    layer: &RateLimitLayer<R>,
    request: Request<()>,
) -> Response<String> {
    let app = tower::service_fn(async |_| Ok::<_, Infallible>(Response::new("served".to_owned())));
    layer.layer(app).oneshot(request).await.unwrap()
}

async fn statuses(
    layer: &RateLimitLayer,
    requests: impl IntoIterator<Item = Request<()>>,
) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(send(layer, request).await.status().as_u16());
    }
    statuses
}

fn headers(response: &Response<String>) -> Vec<String> {
    response
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
        .collect()
}

#[tokio::test]
async fn a_client_is_its_address_without_the_port_or_its_ipv6_network() {
    let peers = [
        "192.0.2.1:1",
        "192.0.2.1:2",
        "[::ffff:192.0.2.1]:3",
        "[::ffff:192.0.2.2]:3",
        "[2001:db8::1]:1",
        "[2001:db8::ffff:0:0:2]:1",
        "[2001:db8:0:100::1]:1",
    ];
    let layer = RateLimitLayer::per_client(policy(ONCE));
    assert_eq!(
        statuses(&layer, peers.map(|peer| from(peer, &[]))).await,
        [200, 429, 429, 200, 200, 429, 200]
    );
}

#[tokio::test]
async fn a_proxy_header_counts_only_from_trusted_peers_and_from_the_right() {
    const XFF: &str = "x-forwarded-for";
    let (proxy, stranger) = ("10.0.0.1:1", "192.0.2.9:1");
    let cases: [(_, _, &[(_, &[u8])], _); 15] = [
        (
            Forwarded,
            proxy,
            &[(
                "forwarded",
                br#"for=192.0.2.1;host="x\";for=198.51.100.1;a=\"""#,
            )],
            "192.0.2.1",
        ),
        (XForwardedFor, stranger, &[(XFF, b"192.0.2.1")], "192.0.2.9"),
        (XForwardedFor, proxy, &[], "10.0.0.1"),
        (
            XForwardedFor,
            "[::ffff:10.0.0.1]:1",
            &[(XFF, b"192.0.2.1")],
            "192.0.2.1",
        ),
        (
            XForwardedFor,
            proxy,
            &[(XFF, b"198.51.100.1, 192.0.2.1 ,10.0.0.2,")],
            "192.0.2.1",
        ),
        (
            XForwardedFor,
            proxy,
            &[(XFF, b"198.51.100.1"), (XFF, b"192.0.2.1:443")],
            "192.0.2.1",
        ),
        (
            XForwardedFor,
            proxy,
            &[(XFF, b"\xff\", 192.0.2.1")],
            "192.0.2.1",
        ),
        (
            XForwardedFor,
            proxy,
            &[(XFF, b"[2001:db8::7]:80")],
            "2001:db8::",
        ),
        (
            XForwardedFor,
            proxy,
            &[(XFF, b"198.51.100.1, unknown")],
            "10.0.0.1",
        ),
        (
            XForwardedFor,
            proxy,
            &[("forwarded", b"for=198.51.100.1"), (XFF, b"192.0.2.1")],
            "192.0.2.1",
        ),
        (Forwarded, proxy, &[(XFF, b"198.51.100.1")], "10.0.0.1"),
        (
            Forwarded,
            proxy,
            &[(
                "forwarded",
                b"for=198.51.100.1, proto=https; For=192.0.2.1;by=10.0.0.1",
            )],
            "192.0.2.1",
        ),
        (
            Forwarded,
            proxy,
            &[("forwarded", b"for=\"[2001:db8::7]:80\", for=10.0.0.2")],
            "2001:db8::",
        ),
        (
            Forwarded,
            proxy,
            &[("forwarded", b"for=\"198.51.100.1, for=192.0.2.1")],
            "192.0.2.1",
        ),
        (
            Forwarded,
            proxy,
            &[(
                "forwarded",
                b"for=192.0.2.1;host=\"a,for=198.51.100.1;for=198.51.100.2\"",
            )],
            "192.0.2.1",
        ),
    ];
    for (header, peer, sent, client) in cases {
        let limiter = Arc::new(KeyedLimiter::new(policy(ONCE), 10).unwrap());
        let layer = RateLimitLayer::new(Limit::per_client(limiter.clone()))
            .trusted_proxies(header, ["10.0.0.0/8".parse().unwrap()]);
        send(&layer, from(peer, sent)).await;
        assert_eq!(
            limiter.available(&client.parse().unwrap()),
            0,
            "{:?}",
            from(peer, sent).headers()
        );
    }
    let forged = [b"192.0.2.1", b"192.0.2.2"].map(|value| from(proxy, &[(XFF, value)]));
    assert_eq!(
        statuses(&RateLimitLayer::per_client(policy(ONCE)), forged).await,
        [200, 429]
    );
}

#[tokio::test]
async fn no_header_text_panics_or_hides_the_proxys_own_entry() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let pieces: Vec<&[u8]> = b"for=|\"|,|;| |[|]|:|::1|10.0.0.2|198.51.100.1|\\|\xff|_x|=|host="
        .split(|&byte| byte == b'|')
        .collect();
    for (header, name, own) in [
        (XForwardedFor, "x-forwarded-for", &b", 192.0.2.1"[..]),
        (Forwarded, "forwarded", b", for=192.0.2.1"),
    ] {
        let limiter = Arc::new(KeyedLimiter::new(policy("fixed_window 20000/day"), 1000).unwrap());
        let layer = RateLimitLayer::new(Limit::per_client(limiter.clone()))
            .trusted_proxies(header, ["10.0.0.0/8".parse().unwrap()]);
        for _ in 0..20_000 {
            let junk: Vec<u8> = (0..rng.u8(..10))
                .flat_map(|_| rng.choice(&pieces).unwrap().to_vec())
                .collect();
            statuses(
                &layer,
                [junk.clone(), [&junk, own].concat()]
                    .map(|value| from("10.0.0.1:1", &[(name, &value)])),
            )
            .await;
        }
        assert_eq!(limiter.available(&[192, 0, 2, 1].into()), 0);
    }
}

#[tokio::test]
async fn a_missing_peer_is_a_500_where_the_address_is_needed() {
    let by_key = || RateLimitLayer::new(Limit::per_authenticated_header(KEY, policy(ONCE)));
    let per_client = || RateLimitLayer::per_client(policy(ONCE));
    for (layer, status) in [
        (per_client(), 500),
        (per_client().mode(Mode::DryRun), 500),
        (by_key(), 500),
        (RateLimitLayer::global(policy(ONCE)), 200),
    ] {
        assert_eq!(statuses(&layer, [from("", &[])]).await, [status]);
    }
    assert_eq!(
        statuses(&by_key(), [from("", &[("x-api-key", b"a")])]).await,
        [200]
    );
}

#[tokio::test]
async fn inventing_repeating_or_leaving_out_a_key_is_no_way_round() {
    let keyed = |keys: &[&'static [u8]]| {
        from(
            "192.0.2.1:1",
            &keys
                .iter()
                .map(|&key| ("x-api-key", key))
                .collect::<Vec<_>>(),
        )
    };
    let layer = RateLimitLayer::new(Limit::per_header(
        KEY,
        policy(ONCE),
        policy("token_bucket 3/day"),
    ));
    let invented = [b"a", b"a", b"b", b"c", b"d"].map(|key| keyed(&[key]));
    assert_eq!(statuses(&layer, invented).await, [200, 429, 200, 200, 429]);

    let layer = RateLimitLayer::new(Limit::per_authenticated_header(KEY, policy(ONCE)));
    let keyless = [
        keyed(&[]),
        keyed(&[]),
        keyed(&[b""]),
        keyed(&[b"x", b"y"]),
        from("192.0.2.2:1", &[]),
        keyed(&[b"x"]),
    ];
    assert_eq!(
        statuses(&layer, keyless).await,
        [200, 429, 429, 400, 200, 200]
    );
}

#[tokio::test]
async fn closures_give_the_key_the_cost_and_the_exemptions() {
    let size = |request: &tickgate::http::Head<'_>| request.uri.path().len() as u64;
    let layer = RateLimitLayer::new(
        Limit::per_key(policy("token_bucket 5/day"), |request| {
            request.uri.query().map(str::to_owned)
        })
        .cost(size),
    )
    .and(Limit::global(policy("blocked")).when(|request| request.uri.path() == "/x"))
    .exempt(|request| request.uri.path() == "/health");
    let requests = ["/abc?u", "/abc?u", "/?u", "/x?v", "/abcd?v", "/health?u"]
        .map(|uri| Request::get(uri).body(()).unwrap());
    assert_eq!(
        statuses(&layer, requests).await,
        [200, 429, 200, 429, 200, 200]
    );
}

#[tokio::test]
async fn headers_tell_the_tightest_limit_and_a_client_that_obeys_them_passes() {
    let time = ManualClock::new();
    let [wide, narrow] = ["5/10ms burst 99", "40/min burst 1"]
        .map(|text| Arc::new(Limiter::with_clock(policy(text), time.clock())));
    let layer = RateLimitLayer::new(Limit::global(wide))
        .and(Limit::global(narrow.clone()).named("a\"b\r\n"));
    let expected = [
        r#"ratelimit-policy: "a\"b??";q=40;w=60"#,
        r#"ratelimit: "a\"b??";r=0;t=2"#,
    ];
    assert_eq!(headers(&send(&layer, from("", &[])).await), expected);

    let layer = layer.standard_headers(false).x_headers(true);
    let expected = [
        "retry-after: 2",
        "x-ratelimit-limit: 40",
        "x-ratelimit-remaining: 0",
        "x-ratelimit-reset: 2",
    ];
    assert_eq!(headers(&send(&layer, from("", &[])).await), expected);
    time.advance(SECOND * 2);
    assert_eq!(statuses(&layer, [from("", &[])]).await, [200]);

    narrow.set_policy(policy("unlimited")).unwrap();
    let expected = [
        r#"ratelimit-policy: "global";q=500;w=1"#,
        r#"ratelimit: "global";r=97;t=1"#,
    ];
    assert_eq!(
        headers(
            &send(
                &layer.standard_headers(true).x_headers(false),
                from("", &[])
            )
            .await
        ),
        expected
    );
}

#[tokio::test]
async fn the_response_can_be_replaced_and_keeps_its_headers() {
    let respond = |refusal: &tickgate::http::Refusal| {
        Response::builder()
            .status(503)
            .body(refusal.limit().to_owned())
            .unwrap()
    };
    let layer = RateLimitLayer::global(policy(ONCE)).response(respond);
    send(&layer, from("", &[])).await;
    let response = send(&layer, from("", &[])).await;
    assert_eq!(
        (response.status(), &**response.body()),
        (StatusCode::SERVICE_UNAVAILABLE, "global")
    );
    assert_eq!(response.headers()["retry-after"], "86400");
}

#[tokio::test(start_paused = true)]
async fn delay_serves_in_order_and_refuses_what_would_wait_too_long() {
    let clock = Clock::tokio();
    let limiter = Arc::new(Limiter::with_clock(policy("10/s burst 1"), clock.clone()));
    let layer = RateLimitLayer::new(Limit::global(limiter)).mode(Mode::Delay(MS * 250));
    let timed = async |_| {
        (
            send(&layer, from("", &[])).await.status().as_u16(),
            clock.now().as_millis(),
        )
    };
    assert_eq!(
        futures::future::join_all((0..4).map(timed)).await,
        [(200, 0), (200, 100), (200, 200), (429, 0)]
    );
}

#[tokio::test]
async fn a_dry_run_counts_and_tells_the_client_nothing() {
    let layer = RateLimitLayer::global(policy(ONCE)).mode(Mode::DryRun);
    for _ in 0..3 {
        let response = send(&layer.clone(), from("", &[])).await;
        assert!(response.body() == "served" && response.headers().is_empty());
    }
    assert_eq!(layer.dry_run_refusals(), 2);
}

#[test]
fn any_policy_gets_a_table_of_bounded_size() {
    for text in [
        "100/s",
        "sliding_log 100/s",
        "sliding_log 10000/s",
        "sliced_window 9/s slices 1000",
        "100000/s burst 1",
        "unlimited",
    ] {
        let memory = allocation_counter::measure(|| drop(RateLimitLayer::per_client(policy(text))));
        assert!(memory.bytes_max < 72 << 20, "{text}: {}", memory.bytes_max);
    }
}

#[cfg(all(feature = "metrics", feature = "tracing"))]
#[tokio::test]
#[tracing_test::traced_test]
async fn counters_and_events_name_the_limit_and_never_the_key() {
    use metrics_util::debugging::{DebugValue::Counter, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let layer =
        RateLimitLayer::new(Limit::per_header(KEY, policy(ONCE), policy("9/s")).named("api"));
    statuses(
        &layer,
        ["192.0.2.1:1", "192.0.2.1:1", "192.0.2.1:1", ""]
            .map(|peer| from(peer, &[("x-api-key", b"secret")])),
    )
    .await;
    let labels = |key: &metrics::Key| {
        key.labels()
            .map(metrics::Label::value)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let counts: Vec<_> = recorder
        .snapshotter()
        .snapshot()
        .into_vec()
        .into_iter()
        .map(|(key, _, _, count)| (labels(key.key()), count))
        .collect();
    assert_eq!(
        counts,
        [
            ("api admitted".into(), Counter(1)),
            ("api refused".into(), Counter(2)),
            ("client no_peer".into(), Counter(1))
        ]
    );
    assert!(logs_contain("refused") && logs_contain("into_make_service_with_connect_info"));
    assert!(!logs_contain("secret") && !logs_contain("192.0.2"));
}

#[test]
fn the_loopback_address_is_not_taken_for_an_ipv4_one() {
    let loopback = std::net::Ipv6Addr::LOCALHOST.into();
    let layer = RateLimitLayer::per_client(policy(ONCE));
    assert_eq!(layer.client_key(loopback), loopback);
}

#[tokio::test]
async fn a_name_of_quotes_fits_its_header_beside_the_largest_figures() {
    let limit = Limit::global(policy("100000000000/s burst 1000000000000000"))
        .named("\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"");
    let response = send(&RateLimitLayer::new(limit), from("", &[])).await;
    let expected = format!("\"{}\";r=999999999999999;t=1", "\\\"".repeat(20));
    assert_eq!(response.headers()["ratelimit"], expected);
}
