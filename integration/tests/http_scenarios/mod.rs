//! What the layer does alike on local limits and on Redis. Each scenario is written once here, and
//! `http_features.rs` and `redis_http.rs` run it on their own [`Store`].

#[cfg(all(feature = "calendar", feature = "redis", feature = "serde"))]
pub mod gateway;
pub mod in_flight;
pub mod quota;
pub mod rates;

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, Request};
use axum::{Router, response::Response};
use tickgate::http::{Head, InFlight, Keyed, Limit, Refusal};
#[cfg(feature = "redis")]
use tickgate::redis::{RedisConcurrencyLimiter, RedisConnection, RedisLimiter};
use tickgate::{Clock, ConcurrencyLimiter, KeyedLimiter, ManualClock};
use tower::ServiceExt;

use crate::support::{MS, policy};

/// Gives `$test!` the module and the name of every scenario.
macro_rules! every_scenario {
    ($test:ident) => {
        $test!(rates::each_customer_gets_the_policy_of_its_plan);
        $test!(rates::a_change_of_plan_keeps_what_was_used);
        $test!(rates::a_policy_of_another_algorithm_is_refused_unless_the_limiter_is_blocked);
        $test!(rates::a_customer_is_looked_up_and_reset_by_the_closures_key);
        $test!(rates::a_key_that_spells_an_address_is_not_that_client);
        $test!(rates::a_handler_settles_up_or_down_once);
        $test!(rates::a_streamed_body_settles_when_it_ends);
        $test!(rates::one_settlement_reaches_the_limits_of_nested_layers);
        $test!(rates::fifty_wrong_passwords_at_once_get_five_tries);
        $test!(rates::a_login_counts_if_it_fails_or_is_abandoned);
        $test!(rates::a_request_that_one_limit_refuses_is_charged_on_none);
        $test!(rates::a_crowd_is_charged_only_for_those_admitted);
        $test!(rates::a_refused_flood_takes_nothing_from_other_customers);
        $test!(rates::a_request_dropped_before_it_is_admitted_is_charged_on_none);
        $test!(rates::a_waiting_or_refused_request_holds_no_inner_capacity);
        $test!(in_flight::a_crowd_gets_each_customers_places_and_no_more);
        $test!(in_flight::a_place_is_freed_when_the_body_ends_fails_or_is_dropped);
        $test!(in_flight::a_place_is_freed_when_the_service_fails_or_the_client_hangs_up);
        $test!(in_flight::delayed_requests_all_finish_within_the_places);
        $test!(in_flight::a_request_that_waits_too_long_for_a_place_is_charged_on_none);
        $test!(quota::a_client_that_obeys_the_headers_is_never_refused);
        $test!(quota::a_client_that_obeys_the_headers_of_two_limits_is_never_refused);
        $test!(quota::nested_layers_tell_of_the_tightest_limit);
        $test!(quota::a_refund_does_not_hide_a_tighter_limit);
        $test!(quota::grpc_is_told_when_to_retry_or_not_to);
    };
}
pub(crate) use every_scenario;

/// Longer than anything here takes on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Makes limiters, on Redis if it has a connection.
#[derive(Default)]
pub struct Store {
    pub time: ManualClock,
    #[cfg(feature = "redis")]
    pub redis: Option<RedisConnection>,
}

impl Store {
    /// A rate limit on the manual clock.
    pub fn rate(&self, name: &str, text: &str) -> Keyed<String> {
        self.rate_on(self.time.clock(), name, text)
    }

    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub fn rate_on(&self, clock: Clock, name: &str, text: &str) -> Keyed<String> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            let limiter = RedisLimiter::new(redis, name, policy(text), 1).unwrap();
            return limiter.with_deadline(PATIENCE).with_clock(clock).into();
        }
        let limiter = KeyedLimiter::with_clock(policy(text), 100, clock);
        limiter.unwrap().into()
    }

    /// A limit for each customer, on the manual clock.
    pub fn limit(&self, name: &'static str, text: &str) -> Limit {
        Limit::per_key(self.rate(name, text), customer).named(name)
    }

    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub fn places(&self, name: &str, most: u32) -> InFlight<String> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            let limiter = RedisConcurrencyLimiter::new(redis, name, most, 1).unwrap();
            let lease = PATIENCE * 10;
            return limiter.with_lease(lease).with_deadline(PATIENCE).into();
        }
        ConcurrencyLimiter::new(most, 100).unwrap().into()
    }
}

/// Runs a scenario, and fails it if it hangs.
pub async fn finish<T>(scenario: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(PATIENCE * 2, scenario).await;
    outcome.expect("the scenario hangs")
}

/// Waits for what happens in the background. [`finish`] ends a wait that is in vain.
pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(MS * 2).await;
    }
}

/// A request from a customer, whose name is in the extensions.
pub fn from(name: &str) -> Request<Body> {
    with(anonymous(), name.to_owned())
}

pub fn anonymous() -> Request<Body> {
    let peer = SocketAddr::from(([192, 0, 2, 1], 1));
    with(Request::default(), peer)
}

pub fn with<T: Clone + Send + Sync + 'static>(
    mut request: Request<Body>,
    extension: T,
) -> Request<Body> {
    request.extensions_mut().insert(extension);
    request
}

pub fn grpc(mut request: Request<Body>) -> Request<Body> {
    let kind = HeaderValue::from_static("application/grpc+proto");
    request.headers_mut().insert("content-type", kind);
    request
}

pub fn extension<T: Clone + Send + Sync + 'static>(request: &Head<'_>) -> Option<T> {
    request.extensions.get().cloned()
}

pub fn customer(request: &Head<'_>) -> Option<String> {
    extension(request)
}

pub fn hello() -> Router {
    Router::new().fallback(async || "hello")
}

pub async fn send(app: &Router, request: Request<Body>) -> Response {
    app.clone().oneshot(request).await.unwrap()
}

/// Sends them all at once. The responses are kept, and so are their places in flight.
pub async fn crowd(app: &Router, count: usize, make: impl Fn() -> Request<Body>) -> Vec<Response> {
    let tasks = (0..count).map(|_| tokio::spawn(app.clone().oneshot(make())));
    let responses = futures::future::try_join_all(tasks).await.unwrap();
    responses.into_iter().map(Result::unwrap).collect()
}

pub fn count(responses: &[Response], status: u16) -> usize {
    let has_status = |response: &&Response| response.status() == status;
    responses.iter().filter(has_status).count()
}

/// The name of the limit that refused, if any did.
pub fn refuser<B>(response: &Response<B>) -> Option<&'static str> {
    response.extensions().get().map(Refusal::limit)
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    Some(response.headers().get(name)?.to_str().unwrap())
}

/// What the customer `ada` has left.
pub async fn left(limiter: &Keyed<String>) -> u64 {
    limiter.available(&"ada".to_owned(), None).await.unwrap()
}
