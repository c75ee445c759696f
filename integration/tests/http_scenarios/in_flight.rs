//! Limits on calls in flight.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::body::{Body, HttpBody};
use axum::http::Request;
use axum::{Extension, Router, response::Response};
use tickgate::http::{Limit, Mode, RateLimitLayer, WrapsBody};
use tokio::sync::Notify;
use tower::{Layer, ServiceExt};

use super::{
    PATIENCE, Store, count, crowd, customer, extension, from, header, hello, left, refuser, send,
    with,
};
use crate::support::MS;

fn calls(store: &Store, most: u32) -> Limit<WrapsBody> {
    Limit::in_flight(store.places("calls", most), customer).at_most(extension)
}

pub async fn a_crowd_gets_each_customers_places_and_no_more(store: &Store) {
    let app = hello().layer(RateLimitLayer::new(calls(store, 3)));
    for _ in 0..3 {
        let (free, pro, banned) = tokio::join!(
            crowd(&app, 40, || from("ada")),
            crowd(&app, 40, || with(from("acme"), 12_u32)),
            crowd(&app, 40, || with(from("eve"), 0_u32)),
        );
        let passed = [&free, &pro, &banned].map(|responses| count(responses, 200));
        assert_eq!(passed, [3, 12, 0]);
        let refused = send(&app, from("ada")).await;
        assert_eq!(refuser(&refused), Some("in_flight"));
        assert_eq!(header(&refused, "retry-after"), None);
    }
}

pub async fn a_place_is_freed_when_the_body_ends_fails_or_is_dropped(store: &Store) {
    let stream = async |Extension(fails): Extension<bool>| {
        let failure = fails.then(|| Err(io::Error::other("the upstream has gone")));
        Body::from_stream(futures::stream::iter(
            [Ok("first")].into_iter().chain(failure),
        ))
    };
    let app = Router::new()
        .fallback(stream)
        .layer(RateLimitLayer::new(calls(store, 1)));
    let call = async |fails: bool| send(&app, with(from("ada"), fails)).await;
    let next = async |body: &mut Body| {
        let frame = std::future::poll_fn(|context| Pin::new(&mut *body).poll_frame(context));
        frame.await.map(|frame| frame.is_ok())
    };
    for fails in [false, true] {
        let mut body = call(fails).await.into_body();
        assert_eq!(next(&mut body).await, Some(true));
        assert_eq!(call(false).await.status(), 429);
        assert_eq!(next(&mut body).await, fails.then_some(false));
        let unread = call(false).await;
        assert_eq!(unread.status(), 200);
        // The first body has freed its place already, and must not free another's.
        drop(body);
        assert_eq!(call(false).await.status(), 429);
    }
    assert_eq!(call(false).await.status(), 200);
}

pub async fn a_place_is_freed_when_the_service_fails_or_the_client_hangs_up(store: &Store) {
    let failing = tower::service_fn(async |request: Request<Body>| {
        if let Some(arrival) = request.extensions().get::<Arc<Notify>>() {
            arrival.notify_one();
            std::future::pending::<()>().await;
        }
        Err::<Response, _>("it failed")
    });
    let service = RateLimitLayer::new(calls(store, 1)).layer(failing);
    let call = |request| Box::pin(service.clone().oneshot(request));
    // The future is kept after it has finished.
    let mut failed = call(from("ada"));
    assert!((&mut failed).await.is_err());

    let arrival = Arc::new(Notify::new());
    let mut abandoned = call(with(from("ada"), arrival.clone()));
    tokio::select! {
        _ = &mut abandoned => panic!("the failed call has kept its place"),
        () = arrival.notified() => {}
    }
    assert_eq!(call(from("ada")).await.unwrap().status(), 429);
    drop(abandoned);
    assert!(call(from("ada")).await.is_err());
}

pub async fn delayed_requests_all_finish_within_the_places(store: &Store) {
    let layer = RateLimitLayer::new(calls(store, 3)).mode(Mode::Delay(PATIENCE));
    let (app, open) = (hello().layer(layer), Arc::new(AtomicU32::new(0)));
    let clients = (0..30).map(|_| {
        let (app, open) = (app.clone(), open.clone());
        tokio::spawn(async move {
            let response = send(&app, from("ada")).await;
            assert_eq!(response.status(), 200);
            assert!(open.fetch_add(1, SeqCst) < 3);
            tokio::time::sleep(MS).await;
            open.fetch_sub(1, SeqCst);
        })
    });
    futures::future::try_join_all(clients).await.unwrap();
}

pub async fn a_request_that_waits_too_long_for_a_place_is_charged_on_none(store: &Store) {
    let rate = store.rate("rate", "100/min");
    let layer = RateLimitLayer::new(calls(store, 1)).and(Limit::per_key(rate.clone(), customer));
    let app = hello().layer(layer.mode(Mode::Delay(MS * 20)));
    let responses = crowd(&app, 20, || from("ada")).await;
    assert_eq!((count(&responses, 200), left(&rate).await), (1, 99));
    drop(responses);
    assert_eq!(send(&app, from("ada")).await.status(), 200);
}
