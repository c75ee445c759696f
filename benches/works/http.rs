//! The layer against tower_governor, round a service that does nothing. The time of the bare
//! service is to be taken off both.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use tickgate::http::{Limit, RateLimitLayer};
use tickgate::{ConcurrencyLimiter, Limiter, Policy, Rate};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use super::{Contender, Work, at_once};

const CLIENTS: u64 = 1000;

fn contender<S, B>(name: &str, status: u16, build: impl FnOnce() -> S + 'static) -> Contender
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    Contender::alone(name, move || {
        let mut service = build();
        let mut call = move |number: u64| {
            let mut request = Request::new(Body::empty());
            let peer = SocketAddr::from((((number % CLIENTS) as u32).to_be_bytes(), 1));
            request.extensions_mut().insert(ConnectInfo(peer));
            black_box(at_once(service.call(request)).unwrap()).status() == status
        };
        (0..CLIENTS).for_each(|number| _ = call(number));
        call
    })
}

fn nothing(request: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    black_box(request);
    ready(Ok(Response::new(Body::empty())))
}

pub fn global(admits: bool, limiter: impl FnOnce() -> Limiter + 'static) -> Contender {
    let build = || {
        RateLimitLayer::new(Limit::global(Arc::new(limiter())))
            .standard_headers(false)
            .layer(service_fn(nothing))
    };
    contender(
        "a request through the layer",
        if admits { 200 } else { 429 },
        build,
    )
}

pub fn works() -> Vec<Work> {
    let app = service_fn(nothing);
    let work = |(name, status, period, burst): (&str, u16, u64, u32)| {
        let period = Duration::from_secs(period);
        let config = move || {
            let mut config = GovernorConfigBuilder::default();
            config.period(period).burst_size(burst);
            config
        };
        let policy = Policy::token_bucket(Rate::new(1, period), burst.into()).unwrap();
        let ours = move || RateLimitLayer::per_client(policy);
        let quiet = move || ours().standard_headers(false);
        let mut contenders = vec![
            contender("the bare service", 200, move || app),
            contender("tower_governor", status, move || {
                GovernorLayer::new(config().finish().unwrap()).layer(app)
            }),
            contender("tickgate, no quota headers", status, move || {
                quiet().layer(app)
            }),
            contender("tower_governor, X-RateLimit", status, move || {
                GovernorLayer::new(config().use_headers().finish().unwrap()).layer(app)
            }),
            contender("tickgate, X-RateLimit", status, move || {
                quiet().x_headers(true).layer(app)
            }),
            contender("tickgate, RateLimit (default)", status, move || {
                ours().layer(app)
            }),
            contender("tickgate, two limits, no headers", status, move || {
                quiet().and(Limit::global(policy)).layer(app)
            }),
        ];
        if status == 200 {
            let with = move |limit: Limit| {
                RateLimitLayer::new(limit)
                    .standard_headers(false)
                    .layer(app)
            };
            let limit = move || Limit::per_client(policy);
            contenders.extend([
                contender("tickgate, a plan", status, move || {
                    with(limit().policy(move |_| Some(policy)))
                }),
                contender("tickgate, refunded by the response", status, move || {
                    with(limit().count_only(|_| false))
                }),
                contender("tickgate, settled by the handler", status, move || {
                    with(limit().settled_by_handler())
                }),
                contender("tickgate, calls in flight", status, move || {
                    let calls = ConcurrencyLimiter::new(8, 10_000).unwrap();
                    RateLimitLayer::new(Limit::in_flight_per_client(calls)).layer(app)
                }),
            ]);
        }
        Work {
            name: format!("layer {name}"),
            contenders,
        }
    };
    [("admit", 200, 1, 100_000_000), ("refuse", 429, 600, 1)]
        .map(work)
        .into()
}
