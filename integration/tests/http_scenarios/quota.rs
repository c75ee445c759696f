//! What the client is told.

use axum::{Router, response::Response};
use tickgate::http::{Limit, RateLimitLayer};

use super::{Store, customer, extension, from, grpc, header, hello, refuser, send, with};
use crate::support::{MS, SECOND, policy};

/// The `r` and `t` of the `RateLimit` header.
pub fn told(response: &Response) -> (u32, u32) {
    let (_, figures) = header(response, "ratelimit")
        .unwrap()
        .split_once(";r=")
        .unwrap();
    let (r, t) = figures.split_once(";t=").unwrap();
    (r.parse().unwrap(), t.parse().unwrap())
}

/// Sends while the last response's `r` is above zero, and then waits for its `t`. Returns how many
/// requests it has sent in `seconds`.
async fn obey(store: &Store, app: &Router, seconds: u32, what: &str) -> u32 {
    let (end, mut sent) = (store.time.now() + SECOND * seconds, 0);
    while store.time.now() < end {
        let response = send(app, from("ada")).await;
        assert_eq!(refuser(&response), None, "{what} at {:?}", store.time.now());
        sent += 1;
        if let (0, t) = told(&response) {
            store.time.advance(SECOND * t);
        }
    }
    sent
}

pub async fn a_client_that_obeys_the_headers_is_never_refused(store: &Store) {
    // Each policy has the share of its rate that whole seconds allow, in percent.
    for (text, share) in [
        ("100/s", 100),
        ("100/s burst 20", 20),
        ("100/min", 100),
        ("7/min burst 3", 95),
        ("leaky_bucket 100/s", 1),
        ("leaky_bucket 20/min", 100),
        ("fixed_window 100/min", 100),
        ("aligned_window 100/min", 100),
        ("sliding_window 100/min", 95),
        ("sliced_window 100/min", 80),
        ("sliding_log 100/min", 100),
    ] {
        store.time.advance(MS * 137);
        let limit = Limit::per_key(store.rate(&text.replace([' ', '/'], "_"), text), customer);
        let app = hello().layer(RateLimitLayer::new(limit));
        let rate = policy(text).rate().unwrap();
        let period = rate.period().as_secs() as u32;
        // The first periods are left out, because they have the allowance that the limit starts with.
        obey(store, &app, period * 2, text).await;
        let percent = obey(store, &app, period * 5, text).await * 100 / (rate.amount() as u32 * 5);
        println!("{text}: {percent}%");
        assert!(percent >= share, "{text}: {percent}%");
    }
}

pub async fn a_client_that_obeys_the_headers_of_two_limits_is_never_refused(store: &Store) {
    // All run out at the same request. The first to have more is not the first to be whole again.
    let texts = ["6/min", "fixed_window 6/30s", "sliding_log 6/20s"];
    for (first, second) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        for is_nested in [false, true] {
            let limit = |index: usize| {
                let name = format!("{first}{second}{is_nested}{index}");
                Limit::per_key(store.rate(&name, texts[index]), customer)
            };
            let layer = RateLimitLayer::new(limit(first));
            let app = match is_nested {
                true => hello()
                    .layer(layer)
                    .layer(RateLimitLayer::new(limit(second))),
                false => hello().layer(layer.and(limit(second))),
            };
            let what = format!(
                "{} and {}, nested: {is_nested}",
                texts[first], texts[second]
            );
            assert!(obey(store, &app, 120, &what).await >= 12, "{what}");
        }
    }
}

pub async fn nested_layers_tell_of_the_tightest_limit(store: &Store) {
    let layer = |name, text| RateLimitLayer::new(store.limit(name, text)).x_headers(true);
    let [tight, loose] = [layer("tight", "2/min"), layer("loose", "3/s")];
    for (name, inner, outer) in [("ada", &tight, &loose), ("bob", &loose, &tight)] {
        let app = hello().layer(inner.clone()).layer(outer.clone());
        for (status, r) in [(200, "1"), (200, "0"), (429, "0")] {
            let response = send(&app, from(name)).await;
            let all = |name| Vec::from_iter(response.headers().get_all(name));
            assert_eq!(response.status(), status);
            assert_eq!(all("ratelimit"), [&format!(r#""tight";r={r};t=30"#)]);
            assert_eq!(all("ratelimit-policy"), [r#""tight";q=2;w=60"#]);
            assert_eq!(all("x-ratelimit-limit"), ["2"]);
            assert_eq!(all("x-ratelimit-remaining"), [r]);
        }
    }

    // The limit that refuses is told of, although the outer one has fewer permits left.
    let costly = RateLimitLayer::new(store.limit("costly", "100/min").cost(|_| 60));
    let app = hello().layer(costly).layer(loose);
    send(&app, from("eve")).await;
    let refused = send(&app, from("eve")).await;
    assert_eq!(header(&refused, "ratelimit"), Some(r#""costly";r=40;t=12"#));
    assert_eq!(header(&refused, "retry-after"), Some("12"));
}

pub async fn a_refund_does_not_hide_a_tighter_limit(store: &Store) {
    let failures = store
        .limit("failures", "sliding_log 1/15min")
        .count_only(|_| false);
    let layer = RateLimitLayer::new(failures).and(store.limit("all", "3/min"));
    assert!(obey(store, &hello().layer(layer), 60, "logins").await >= 5);
}

pub async fn grpc_is_told_when_to_retry_or_not_to(store: &Store) {
    let rate = store
        .limit("rate", "2/3s")
        .cost(|request| extension(request).unwrap_or(1));
    let calls = Limit::in_flight(store.places("calls", 1), customer);
    let app = hello().layer(RateLimitLayer::new(rate).and(calls));
    let pushback = async |cost: u64| {
        let response = send(&app, grpc(with(from("ada"), cost))).await;
        assert_eq!(response.status(), 200);
        assert_eq!(header(&response, "grpc-status"), Some("8"));
        header(&response, "grpc-retry-pushback-ms").map(|text| text.parse::<i32>().unwrap())
    };
    let _in_flight = send(&app, from("ada")).await;
    store.time.advance(MS * 250);
    assert_eq!(pushback(2).await, Some(1250));
    assert_eq!(pushback(3).await, Some(-1));
    // Nobody knows when a call in flight will end, so the client backs off by itself.
    assert_eq!(pushback(1).await, None);
    let plain = send(&app, with(from("ada"), 2_u64)).await;
    assert_eq!(header(&plain, "retry-after"), Some("2"));
    assert_eq!(header(&plain, "grpc-retry-pushback-ms"), None);
}
