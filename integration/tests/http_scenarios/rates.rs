//! Plans, look-ups, settlement, and charging all limits or none.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use axum::{Extension, Router, response::Response};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tickgate::http::{Limit, Mode, RateLimitLayer, Refusal, Settlement};
use tickgate::{Clock, Limiter, Reason, ShardedLimiter};
use tokio::sync::{Notify, Semaphore};
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};

use super::{
    PATIENCE, Store, anonymous, count, crowd, customer, extension, from, header, hello, left,
    refuser, send, until, with,
};
use crate::support::{DAY, SECOND, policy};

fn on_plan(name: &str, text: &str) -> Request<Body> {
    with(from(name), policy(text))
}

pub async fn each_customer_gets_the_policy_of_its_plan(store: &Store) {
    let limit = store.limit("plan", "3/min").policy(extension);
    let app = hello().layer(RateLimitLayer::new(limit));
    let (pro, free, staff, banned) = tokio::join!(
        crowd(&app, 40, || on_plan("acme", "20/min")),
        crowd(&app, 40, || from("ada")),
        crowd(&app, 40, || on_plan("sam", "unlimited")),
        crowd(&app, 40, || on_plan("eve", "blocked")),
    );
    let passed = [&pro, &free, &staff, &banned].map(|responses| count(responses, 200));
    assert_eq!(passed, [20, 3, 40, 0]);
    for response in &pro {
        let told = header(response, "ratelimit-policy");
        assert_eq!(told, Some(r#""plan";q=20;w=60"#));
    }
    assert_eq!(header(&banned[0], "retry-after"), None);
}

pub async fn a_change_of_plan_keeps_what_was_used(store: &Store) {
    let limit = store.limit("plan", "fixed_window 1/min").policy(extension);
    let app = hello().layer(RateLimitLayer::new(limit));
    for (amount, passes) in [(5, 5), (8, 3), (6, 0), (9, 1)] {
        let plan = format!("fixed_window {amount}/min");
        let responses = crowd(&app, 20, || on_plan("ada", &plan)).await;
        assert_eq!(count(&responses, 200), passes, "{plan}");
    }
}

pub async fn a_policy_of_another_algorithm_is_refused_unless_the_limiter_is_blocked(store: &Store) {
    for (own, reason) in [("5/min", Some(Reason::WrongAlgorithm)), ("blocked", None)] {
        let app = hello().layer(RateLimitLayer::new(store.limit("l", own).policy(extension)));
        let response = send(&app, on_plan("ada", "sliding_log 5/min")).await;
        let refusal = response.extensions().get::<Refusal>();
        assert_eq!(refusal.map(|refusal| refusal.denied().reason()), reason);
    }
}

pub async fn a_customer_is_looked_up_and_reset_by_the_closures_key(store: &Store) {
    let (limiter, plan) = (store.rate("plan", "blocked"), policy("5/min"));
    let limit = Limit::per_key(limiter.clone(), customer).policy(move |_| Some(plan));
    let app = hello().layer(RateLimitLayer::new(limit));
    let available = async |name: &str| limiter.available(&name.into(), Some(plan)).await.unwrap();
    crowd(&app, 20, || from("acme")).await;
    crowd(&app, 2, || from("ada")).await;
    assert_eq!((available("acme").await, available("ada").await), (0, 3));
    limiter.reset(&"acme".into()).await.unwrap();
    assert_eq!((available("acme").await, available("ada").await), (5, 3));
    assert_eq!(count(&crowd(&app, 20, || from("acme")).await, 200), 5);
}

pub async fn a_key_that_spells_an_address_is_not_that_client(store: &Store) {
    let app = hello().layer(RateLimitLayer::new(store.limit("l", "2/min")));
    assert_eq!(count(&crowd(&app, 9, || from("192.0.2.1")).await, 200), 2);
    assert_eq!(count(&crowd(&app, 9, anonymous).await, 200), 2);
}

fn estimated(store: &Store, name: &'static str, text: &str) -> Limit {
    store.limit(name, text).cost(|_| 100).settled_by_handler()
}

/// Settles `tokens` for the number in the request's extensions, if there is one.
async fn settle(settlement: Extension<Settlement>, true_cost: Option<Extension<u64>>) {
    if let Some(Extension(true_cost)) = true_cost {
        assert!(!settlement.settle("no such limit", 0));
        assert!(settlement.settle("tokens", true_cost));
        assert!(!settlement.clone().settle("tokens", 0));
    }
}

pub async fn a_handler_settles_up_or_down_once(store: &Store) {
    for algorithm in [
        "token_bucket",
        "fixed_window",
        "sliding_window",
        "sliced_window",
        "sliding_log",
    ] {
        let tokens = store.rate(algorithm, &format!("{algorithm} 9000/min"));
        let limit = Limit::per_key(tokens.clone(), customer).named("tokens");
        let layer = RateLimitLayer::new(limit.cost(|_| 100).settled_by_handler());
        let app = Router::new().fallback(settle).layer(layer);
        tokio::join!(
            crowd(&app, 20, || with(from("ada"), 7_u64)),
            crowd(&app, 20, || with(from("ada"), 150_u64)),
            crowd(&app, 20, || from("ada")),
        );
        let used = 20 * (7 + 150 + 100);
        assert_eq!(left(&tokens).await, 9000 - used, "{algorithm}");
    }
}

pub async fn a_streamed_body_settles_when_it_ends(store: &Store) {
    let stream = async |Extension(settlement): Extension<Settlement>| {
        let end = async move {
            settlement.settle("tokens", 2);
            ""
        };
        let words = futures::stream::iter(["two ", "words"]).chain(end.into_stream());
        Body::from_stream(words.map(Ok::<_, Infallible>))
    };
    let layer = RateLimitLayer::new(estimated(store, "tokens", "1000/min"));
    let app = Router::new().fallback(stream).layer(layer);
    let responses = crowd(&app, 30, || from("ada")).await;
    assert_eq!(count(&responses, 200), 10);
    for response in responses {
        to_bytes(response.into_body(), 99).await.unwrap();
    }
    let next = send(&app, from("ada")).await;
    assert_eq!(header(&next, "ratelimit"), Some(r#""tokens";r=880;t=1"#));
}

pub async fn one_settlement_reaches_the_limits_of_nested_layers(store: &Store) {
    let limiters = ["inner", "outer", "fixed"].map(|name| store.rate(name, "1000/min"));
    let [inner, outer, fixed] = limiters.clone().map(|limiter| {
        let limit = Limit::per_key(limiter, customer);
        limit.named("tokens").cost(|_| 100)
    });
    let app = Router::new()
        .fallback(settle)
        .layer(RateLimitLayer::new(inner.settled_by_handler()))
        .layer(RateLimitLayer::new(outer.settled_by_handler()).and(fixed));
    crowd(&app, 5, || with(from("ada"), 1_u64)).await;
    for (limiter, expected) in limiters.iter().zip([995, 995, 500]) {
        assert_eq!(left(limiter).await, expected);
    }
}

fn failed_logins(store: &Store) -> RateLimitLayer {
    let limit = store.limit("login", "sliding_log 5/15min");
    RateLimitLayer::new(limit.count_only(|response| response.status == 401))
}

pub async fn fifty_wrong_passwords_at_once_get_five_tries(store: &Store) {
    // No password is checked until all but five requests have been answered.
    let checks = Arc::new(Semaphore::new(0));
    let check = async |Extension(checks): Extension<Arc<Semaphore>>| {
        drop(checks.acquire().await);
        StatusCode::UNAUTHORIZED
    };
    let app = Router::new().fallback(check).layer(failed_logins(store));
    let guess = || app.clone().oneshot(with(from("ada"), checks.clone()));
    let mut guesses = FuturesUnordered::from_iter((0..50).map(|_| tokio::spawn(guess())));
    for index in 0..50 {
        checks.add_permits(usize::from(index == 45));
        let response = guesses.next().await.unwrap().unwrap().unwrap();
        assert_eq!(response.status(), if index < 45 { 429 } else { 401 });
    }
    assert_eq!(header(&guess().await.unwrap(), "retry-after"), Some("900"));
    store.time.advance(SECOND * 900);
    assert_eq!(guess().await.unwrap().status(), 401);
}

pub async fn a_login_counts_if_it_fails_or_is_abandoned(store: &Store) {
    let login = async |request: Request<Body>| {
        if let Some(arrival) = request.extensions().get::<Arc<Notify>>() {
            arrival.notify_one();
            std::future::pending::<()>().await;
        }
        *request.extensions().get::<StatusCode>().unwrap()
    };
    let app = Router::new().fallback(login).layer(failed_logins(store));
    let tries_after = async |status: StatusCode| {
        let response = send(&app, with(from("ada"), status)).await;
        assert_eq!(response.status(), status);
        super::quota::told(&response).0
    };
    for _ in 0..20 {
        assert_eq!(tries_after(StatusCode::OK).await, 5);
    }
    assert_eq!(tries_after(StatusCode::UNAUTHORIZED).await, 4);
    let arrival = Arc::new(Notify::new());
    tokio::select! {
        _ = send(&app, with(from("ada"), arrival.clone())) => unreachable!(),
        () = arrival.notified() => {}
    }
    assert_eq!(tries_after(StatusCode::OK).await, 3);
}

/// A layer with every kind of limit, each of which has room for `ROOM` requests. A request that
/// has a limit's name in its extensions asks too much of that limit.
struct EveryKind {
    app: Router,
    whole: Arc<Limiter>,
    sharded: Arc<ShardedLimiter>,
    keyed: [tickgate::http::Keyed<String>; 3],
}

const ROOM: u64 = 10;
const KINDS: [&str; 7] = [
    "whole",
    "sharded",
    "local",
    "bucket",
    "log",
    "local_calls",
    "calls",
];

impl EveryKind {
    fn new(store: &Store, mode: Mode) -> Self {
        let (local, bucket, clock) = (Store::default(), "token_bucket 10/day", store.time.clock());
        let whole = Arc::new(Limiter::with_clock(policy(bucket), clock.clone()));
        let sharded = Arc::new(ShardedLimiter::with_clock(policy(bucket), clock));
        let keyed = [
            local.rate("local", "fixed_window 10/day"),
            store.rate("bucket", bucket),
            store.rate("log", "sliding_log 10/day"),
        ];
        let rate = |limit: Limit, name: &'static str| {
            let cost = move |asked| if asked == Some(name) { ROOM } else { 1 };
            limit
                .named(name)
                .cost(move |request| cost(extension(request)))
        };
        let by_key = |index: usize| Limit::per_key(keyed[index].clone(), customer);
        let calls = |store: &Store, name: &'static str| {
            let limit = Limit::in_flight(store.places(name, ROOM as u32), customer).named(name);
            limit.at_most(move |request| (extension(request) == Some(name)).then_some(1))
        };
        let layer = RateLimitLayer::new(calls(&local, "local_calls"))
            .and(rate(by_key(1), "bucket"))
            .and(rate(Limit::global(sharded.clone()), "sharded"))
            .and(calls(store, "calls"))
            .and(rate(by_key(0), "local"))
            .and(rate(by_key(2), "log"))
            .and(rate(Limit::global(whole.clone()), "whole"));
        let app = hello().layer(layer.mode(mode));
        Self {
            app,
            whole,
            sharded,
            keyed,
        }
    }

    async fn left(&self) -> [u64; 5] {
        let [local, bucket, log] = &self.keyed;
        let (whole, sharded) = (self.whole.available(), self.sharded.available());
        [
            whole,
            sharded,
            left(local).await,
            left(bucket).await,
            left(log).await,
        ]
    }

    /// Shows that no permit or place is missing, given that one request is in flight.
    async fn assert_room_for_the_rest(&self) {
        let mut kept = Vec::new();
        for _ in 1..ROOM {
            kept.push(send(&self.app, from("ada")).await);
        }
        assert_eq!((count(&kept, 200), self.left().await), (9, [0; 5]));
    }
}

pub async fn a_request_that_one_limit_refuses_is_charged_on_none(store: &Store) {
    let limits = EveryKind::new(store, Mode::Refuse);
    let _in_flight = send(&limits.app, from("ada")).await;
    for kind in KINDS.repeat(5) {
        let response = send(&limits.app, with(from("ada"), kind)).await;
        assert_eq!(refuser(&response), Some(kind));
        assert_eq!(limits.left().await, [ROOM - 1; 5], "{kind}");
    }
    limits.assert_room_for_the_rest().await;
}

pub async fn a_crowd_is_charged_only_for_those_admitted(store: &Store) {
    let limits = EveryKind::new(store, Mode::Refuse);
    let _in_flight = send(&limits.app, from("ada")).await;
    let crowds = KINDS.map(|kind| crowd(&limits.app, 30, move || with(from("ada"), kind)));
    for responses in futures::future::join_all(crowds).await {
        assert_eq!(count(&responses, 429), 30);
    }
    assert_eq!(limits.left().await, [ROOM - 1; 5]);
    limits.assert_room_for_the_rest().await;
}

pub async fn a_refused_flood_takes_nothing_from_other_customers(store: &Store) {
    let layer = || RateLimitLayer::global(policy("token_bucket 2/day"));
    let calls = Limit::in_flight(store.places("calls", 1), customer);
    for app in [
        hello().layer(layer().and(store.limit("rate", "1/min"))),
        hello().layer(layer().and(calls)),
    ] {
        let _in_flight = send(&app, from("eve")).await;
        let names = ["eve"; 20].into_iter().chain(["ada"]);
        let responses = futures::future::join_all(names.map(|name| send(&app, from(name)))).await;
        assert_eq!(
            (count(&responses, 429), refuser(&responses[20])),
            (20, None)
        );
    }
}

pub async fn a_request_dropped_before_it_is_admitted_is_charged_on_none(store: &Store) {
    let limits = EveryKind::new(store, Mode::Delay(DAY * 2));
    let _in_flight = send(&limits.app, from("ada")).await;
    for kind in KINDS {
        // Each poll takes the request a step further, so it is dropped at every stage.
        for polls in 1..8 {
            let mut request = Box::pin(send(&limits.app, with(from("ada"), kind)));
            for _ in 0..polls {
                assert!(futures::poll!(&mut request).is_pending(), "{kind}");
                limits.left().await;
            }
            drop(request);
            until(async || limits.left().await == [ROOM - 1; 5]).await;
        }
    }
    limits.assert_room_for_the_rest().await;
}

pub async fn a_waiting_or_refused_request_holds_no_inner_capacity(store: &Store) {
    let answer =
        || tower::service_fn(async |_| Ok::<_, tower::BoxError>(Response::new(Body::empty())));
    let narrow = || ServiceBuilder::new().concurrency_limit(1).service(answer());
    let inners = [
        BoxCloneService::new(narrow()),
        BoxCloneService::new(ServiceBuilder::new().buffer(1).service(answer())),
        BoxCloneService::new(ServiceBuilder::new().buffer(1).service(narrow())),
    ];
    let limiter = store.rate_on(Clock::monotonic(), "paced", "50/s burst 1");
    let limit = Limit::per_key(limiter, customer).cost(|request| extension(request).unwrap_or(1));
    let layer = RateLimitLayer::new(limit).mode(Mode::Delay(PATIENCE));
    for inner in inners {
        let mut service = layer.layer(inner);
        for (cost, status) in [(1_u64, 200), (1, 200), (1, 200), (2, 429)] {
            let request = with(from("ada"), cost);
            let response = service.ready().await.unwrap().call(request).await;
            assert_eq!(response.unwrap().status(), status);
        }
        // `service` is idle after its refusal, and must leave the capacity to its clones.
        let clones = (0..5).map(|_| service.clone().oneshot(from("ada")));
        let responses = futures::future::try_join_all(clones).await.unwrap();
        assert_eq!(count(&responses, 200), 5);

        let mut buffered = ServiceBuilder::new().buffer(1).service(service);
        for _ in 0..3 {
            let response = buffered.ready().await.unwrap().call(from("ada")).await;
            assert_eq!(response.unwrap().status(), 200);
        }
    }
}
