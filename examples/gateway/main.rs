//! A gateway with paid plans, in front of a mock language model. Given Redis, it runs three
//! instances that share their limits. Otherwise it runs one, on local limits.
//!
//!     cargo run --example gateway --features calendar,redis,serde,tower -- --redis redis://127.0.0.1
//!     curl -i -H 'x-api-key: example-free-key' -H 'x-max-tokens: 500' http://127.0.0.1:3000/complete
//!     curl -H 'x-api-key: example-support-key' http://127.0.0.1:3001/support/ada    # -X DELETE resets

use std::collections::{BTreeMap, HashMap};
use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router, body::Body, routing::get};
use futures::{StreamExt, TryStreamExt};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tickgate::http::{Head, InFlight, Keyed, Limit, RateLimitLayer, Refusal, Settlement};
use tickgate::redis::{RedisConcurrencyLimiter, RedisConnection, RedisLimiter};
use tickgate::{CalendarPeriod::Month, ConcurrencyLimiter, Policy};
use tokio::net::TcpListener;

const INSTANCES: u32 = 3;
/// A model takes seconds to answer, so a slow Redis is worth waiting for.
const DEADLINE: Duration = Duration::from_secs(2);
const RATE_LIMITS: [&str; 3] = ["requests", "tokens", "monthly_tokens"];

#[derive(clap::Parser)]
pub struct Args {
    #[arg(default_value = "examples/gateway/limits.toml")]
    config: String,
    /// The first instance's address. The others get the next ports, or any if this one is 0.
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    #[arg(long)]
    redis: Option<String>,
}

#[derive(serde::Deserialize)]
struct File {
    support_key: String,
    plans: HashMap<String, toml::Table>,
    customers: HashMap<String, toml::Table>,
}

/// A plan, with a customer's own entries written over it.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Account {
    key: String,
    zone: String,
    requests: Policy,
    tokens: Policy,
    monthly_tokens: u64,
    in_flight: u32,
}

struct Customer {
    name: String,
    /// In the order of [`RATE_LIMITS`].
    policies: [Policy; 3],
    in_flight: u32,
}

/// The support key, and the customers by their API keys.
type Config = (String, HashMap<String, Arc<Customer>>);
type SharedConfig = Arc<ArcSwap<Config>>;

fn read_config(path: &str) -> Result<Config> {
    let file: File = toml::from_str(&std::fs::read_to_string(path)?)?;
    let mut customers = HashMap::new();
    for (name, mut own) in file.customers {
        let plan = own
            .remove("plan")
            .and_then(|plan| file.plans.get(plan.as_str()?));
        let mut entries = plan.context(format!("{name} has no known plan"))?.clone();
        entries.extend(own);
        let account: Account = entries.try_into().context(name.clone())?;
        let monthly = Policy::calendar_window(account.monthly_tokens, Month, &account.zone)?;
        let customer = Customer {
            name,
            policies: [account.requests, account.tokens, monthly],
            in_flight: account.in_flight,
        };
        customers.insert(account.key, Arc::new(customer));
    }
    Ok((file.support_key, customers))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

async fn authenticate(config: State<SharedConfig>, mut request: Request, next: Next) -> Response {
    let key = header(request.headers(), "x-api-key");
    let Some(customer) = key.and_then(|key| config.load().1.get(key).cloned()) else {
        return StatusCode::UNAUTHORIZED.into_response();
    };
    request.extensions_mut().insert(customer);
    next.run(request).await
}

fn customer<'a>(request: &Head<'a>) -> Option<&'a Arc<Customer>> {
    request.extensions.get()
}

fn max_tokens(headers: &HeaderMap) -> u64 {
    let given = header(headers, "x-max-tokens");
    given.and_then(|text| text.parse().ok()).unwrap_or(100)
}

fn refuse(refusal: &Refusal) -> Response {
    let error = refusal.denied().to_string();
    let body = BTreeMap::from([("limit", refusal.limit()), ("error", &error)]);
    (StatusCode::TOO_MANY_REQUESTS, Json(body)).into_response()
}

/// Settles for the tokens so far when the stream ends, or when the client hangs up.
struct Meter(Settlement, u64);

impl Drop for Meter {
    fn drop(&mut self) {
        self.0.settle("tokens", self.1);
        self.0.settle("monthly_tokens", self.1);
    }
}

fn gateway(config: SharedConfig, redis: Option<&str>, upstream: SocketAddr) -> Result<Router> {
    // Every request brings its customer's policies, so the limiters need none of their own.
    let (redis, none) = (redis.map(RedisConnection::open), Policy::blocked());
    let redis = redis.transpose()?;
    let rate_limit = |name| match &redis {
        Some(redis) => RedisLimiter::new(redis, name, none, INSTANCES)
            .map(|limiter| limiter.with_deadline(DEADLINE).into()),
        None => Ok(Keyed::<String>::from(none)),
    };
    let limiters = Result::<Vec<_>, _>::from_iter(RATE_LIMITS.map(rate_limit))?;
    let places: InFlight<String> = match &redis {
        Some(redis) => RedisConcurrencyLimiter::new(redis, "in_flight", 1, INSTANCES)?
            .with_deadline(DEADLINE)
            .into(),
        None => ConcurrencyLimiter::new(1, 100_000)?.into(),
    };
    let name = |request: &Head<'_>| Some(customer(request)?.name.clone());
    let [requests, tokens, monthly] = [0, 1, 2].map(|index| {
        Limit::per_key(limiters[index].clone(), name)
            .named(RATE_LIMITS[index])
            .policy(move |request| Some(customer(request)?.policies[index]))
    });
    let estimate = |request: &Head<'_>| max_tokens(request.headers);
    let layer = RateLimitLayer::new(requests)
        .and(tokens.cost(estimate).settled_by_handler())
        .and(monthly.cost(estimate).settled_by_handler())
        .and(Limit::in_flight(places, name).at_most(|request| Some(customer(request)?.in_flight)))
        .response(refuse);

    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    let complete = async move |Extension(settlement): Extension<Settlement>, headers: HeaderMap| {
        let mut meter = Meter(settlement, 0);
        let uri = format!("http://{upstream}/{}", max_tokens(&headers)).parse();
        let answer = client.get(uri.expect("it is a valid URI")).await;
        let answer = Body::new(answer.map_err(|_| StatusCode::BAD_GATEWAY)?.into_body());
        let metered = answer.into_data_stream().inspect_ok(move |lines| {
            let Meter(_, tokens) = &mut meter;
            *tokens += lines.iter().filter(|&&byte| byte == b'\n').count() as u64;
        });
        Ok::<_, StatusCode>(Body::from_stream(metered))
    };
    Ok(Router::new()
        .route("/complete", get(complete))
        .route_layer(layer)
        .route_layer(from_fn_with_state(config.clone(), authenticate))
        .route("/support/{customer}", get(support).delete(support))
        .with_state((config, limiters)))
}

/// Shows what a customer has left. `DELETE` resets it first.
async fn support(
    State((config, limiters)): State<(SharedConfig, Vec<Keyed<String>>)>,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<BTreeMap<&'static str, u64>>, StatusCode> {
    let (support_key, customers) = &*config.load_full();
    if header(request.headers(), "x-api-key") != Some(support_key) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let customer = customers.values().find(|customer| customer.name == name);
    let policies = customer.ok_or(StatusCode::NOT_FOUND)?.policies;
    let (mut left, unreached) = (BTreeMap::new(), |_| StatusCode::SERVICE_UNAVAILABLE);
    for (index, limiter) in limiters.iter().enumerate() {
        if request.method() == Method::DELETE {
            limiter.reset(&name).await.map_err(unreached)?;
        }
        let available = limiter.available(&name, Some(policies[index])).await;
        left.insert(RATE_LIMITS[index], available.map_err(unreached)?);
    }
    Ok(Json(left))
}

/// Streams a token on each line, and stops at a fifth of the most that was asked for.
async fn mock_model(Path(max_tokens): Path<u64>) -> Body {
    let tokens = futures::stream::iter(0..max_tokens / 5).then(async |token| {
        tokio::time::sleep(Duration::from_millis(2)).await;
        anyhow::Ok(format!("token{token}\n"))
    });
    Body::from_stream(tokens)
}

#[tokio::main]
async fn main() -> Result<()> {
    run(clap::Parser::parse()).await
}

pub async fn run(args: Args) -> Result<()> {
    let read = || read_config(&args.config).context(args.config.clone());
    let config = Arc::new(ArcSwap::from_pointee(read()?));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let upstream = listener.local_addr()?;
    let model = Router::new().route("/{most}", get(mock_model));
    tokio::spawn(axum::serve(listener, model).into_future());
    for index in 0..args.redis.as_ref().map_or(1, |_| INSTANCES as u16) {
        let app = gateway(config.clone(), args.redis.as_deref(), upstream)?;
        let step = if args.listen.port() == 0 { 0 } else { index };
        let port = args.listen.port().saturating_add(step);
        let listener = TcpListener::bind((args.listen.ip(), port)).await?;
        println!("listening on http://{}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, app).into_future());
    }
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        match read() {
            Ok(new) => config.store(Arc::new(new)),
            Err(error) => eprintln!("keeping the old limits: {error:#}"),
        }
    }
}
