//! The `gateway` example, as a process of its own that is called over loopback.

#[expect(dead_code, reason = "the test calls `run` and not `main`")]
#[path = "../../../examples/gateway/main.rs"]
mod example;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::{Body, to_bytes};
use axum::{http::Request, response::Response};
use futures::future::join_all;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};

use super::{count, header, until};

/// Set in the child process, to the example's arguments, one on each line.
const ARGUMENTS: &str = "TICKGATE_GATEWAY_ARGUMENTS";

/// The periods are long, so that nothing comes back while the test runs.
const CONFIG: &str = r#"
support_key = "support"
[plans]
free = { requests = "token_bucket 4/day", tokens = "fixed_window 1000/day", monthly_tokens = 9000, in_flight = 50 }
pro = { requests = "token_bucket 12/day", tokens = "fixed_window 90000000/day", monthly_tokens = 90000000, in_flight = 50 }
[customers]
ada = { key = "ada", plan = "free", zone = "UTC" }
acme = { key = "acme", plan = "pro", zone = "UTC" }
deal = { key = "deal", plan = "free", zone = "UTC", requests = "fixed_window 6/day" }
writer = { key = "writer", plan = "free", zone = "UTC" }
streamer = { key = "streamer", plan = "pro", zone = "UTC", in_flight = 2 }
tokyo = { key = "tokyo", plan = "pro", zone = "Asia/Tokyo", monthly_tokens = 110 }
"#;

/// Cargo does not build examples for `--test`, so a test runs its own binary again as the
/// gateway. It calls this first, which returns at once in the test's own process.
pub async fn serve_if_child() {
    if let Ok(arguments) = std::env::var(ARGUMENTS) {
        let outcome = example::run(clap::Parser::parse_from(arguments.lines())).await;
        panic!("the gateway has ended: {outcome:?}");
    }
}

struct Gateway {
    process: Child,
    urls: Vec<String>,
    calls: AtomicUsize,
    directory: tempfile::TempDir,
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Replaces the file in one step, so that the gateway never reads half of it.
fn write_config(directory: &tempfile::TempDir, text: &str) -> PathBuf {
    let [draft, path] = ["draft", "limits.toml"].map(|name| directory.path().join(name));
    std::fs::write(&draft, text).unwrap();
    std::fs::rename(draft, &path).unwrap();
    path
}

impl Gateway {
    fn start(test: &str, redis: Option<&str>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let config = write_config(&directory, CONFIG);
        let mut arguments = vec!["gateway", config.to_str().unwrap(), "--listen=127.0.0.1:0"];
        arguments.extend(redis.iter().flat_map(|url| ["--redis", url]));
        let process = Command::new(std::env::current_exe().unwrap())
            .args([test, "--exact", "--include-ignored", "--nocapture"])
            .env(ARGUMENTS, arguments.join("\n"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (urls, calls) = Default::default();
        let mut gateway = Self {
            process,
            urls,
            calls,
            directory,
        };
        let lines = BufReader::new(gateway.process.stdout.as_mut().unwrap()).lines();
        let urls =
            lines.filter_map(|line| Some(line.unwrap().split_once("listening on ")?.1.into()));
        let instances = if redis.is_some() { 3 } else { 1 };
        gateway.urls = urls.take(instances).collect();
        assert_eq!(gateway.urls.len(), instances);
        gateway
    }

    /// Each call goes to the next instance.
    async fn call(&self, method: &str, path: &str, key: &str, max_tokens: u64) -> Response {
        let url = &self.urls[self.calls.fetch_add(1, Relaxed) % self.urls.len()];
        let request = Request::builder()
            .method(method)
            .uri(format!("{url}{path}"))
            .header("x-api-key", key)
            .header("x-max-tokens", max_tokens);
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = client.request(request.body(Body::empty()).unwrap()).await;
        response.unwrap().map(Body::new)
    }

    async fn complete(&self, key: &str, max_tokens: u64) -> Response {
        self.call("GET", "/complete", key, max_tokens).await
    }

    /// How many of twenty requests at once pass.
    async fn passes(&self, key: &str) -> usize {
        count(&join_all((0..20).map(|_| self.complete(key, 0))).await, 200)
    }

    async fn support(&self, method: &str, name: &str) -> Value {
        let path = format!("/support/{name}");
        json(self.call(method, &path, "support", 0).await).await
    }

    async fn wait_until_left(&self, name: &str, limit: &str, left: u64) {
        until(async || self.support("GET", name).await[limit] == left).await;
    }
}

async fn text(response: Response) -> String {
    let bytes = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    String::from_utf8(bytes.into()).unwrap()
}

async fn json(response: Response) -> Value {
    assert_eq!(header(&response, "content-type"), Some("application/json"));
    serde_json::from_str(&text(response).await).unwrap()
}

async fn assert_refused_by(limit: &str, response: Response) {
    assert_eq!(response.status(), 429);
    assert_eq!(json(response).await["limit"], limit);
}

/// `test` is the name of the calling test.
pub async fn drive(test: &str, redis: Option<&str>) {
    let gateway = Gateway::start(test, redis);
    plans_and_support(&gateway).await;
    settlement(&gateway).await;
    calls_in_flight(&gateway).await;
    monthly_quota(&gateway).await;
    reloading(&gateway).await;
}

async fn plans_and_support(gateway: &Gateway) {
    assert_eq!(gateway.complete("stranger", 0).await.status(), 401);
    assert_eq!(gateway.passes("ada").await, 4);
    assert_eq!(gateway.passes("acme").await, 12);
    assert_refused_by("requests", gateway.complete("ada", 5).await).await;

    for (path, key, status) in [
        ("/support/ada", "ada", 401),
        ("/support/nobody", "support", 404),
    ] {
        assert_eq!(gateway.call("DELETE", path, key, 0).await.status(), status);
    }
    let left = |requests| json!({"requests": requests, "tokens": 1000, "monthly_tokens": 9000});
    assert_eq!(gateway.support("GET", "ada").await, left(0));
    assert_eq!(gateway.support("DELETE", "ada").await, left(4));
    // Another instance may repeat its refusal for a moment.
    until(async || gateway.complete("ada", 0).await.status() == 200).await;
    assert_eq!(gateway.support("GET", "ada").await, left(3));
    assert_eq!(gateway.support("GET", "acme").await["requests"], 0);
}

async fn settlement(gateway: &Gateway) {
    let answer = text(gateway.complete("writer", 100).await).await;
    assert_eq!(answer.lines().count(), 20);
    gateway.wait_until_left("writer", "tokens", 980).await;
    gateway
        .wait_until_left("writer", "monthly_tokens", 8980)
        .await;
    assert_refused_by("tokens", gateway.complete("writer", 981).await).await;
    let left = json!({"requests": 3, "tokens": 980, "monthly_tokens": 8980});
    assert_eq!(gateway.support("GET", "writer").await, left);
}

async fn calls_in_flight(gateway: &Gateway) {
    // Each of these streams would last an hour.
    let stream = || gateway.complete("streamer", 10_000_000);
    let streams = join_all((0..6).map(|_| stream())).await;
    assert_eq!(count(&streams, 200), 2);
    assert_refused_by("in_flight", stream().await).await;
    gateway.wait_until_left("streamer", "requests", 10).await;
    gateway
        .wait_until_left("streamer", "tokens", 70_000_000)
        .await;

    // Hanging up frees the places, and settles for the tokens so far.
    drop(streams);
    let tokens = async || gateway.support("GET", "streamer").await["tokens"].as_u64();
    until(async || tokens().await > Some(89_000_000)).await;
    until(async || gateway.complete("streamer", 0).await.status() == 200).await;
}

async fn monthly_quota(gateway: &Gateway) {
    text(gateway.complete("tokyo", 100).await).await;
    gateway.wait_until_left("tokyo", "monthly_tokens", 90).await;
    let refused = gateway.complete("tokyo", 100).await;
    let wait: i64 = header(&refused, "retry-after").unwrap().parse().unwrap();
    assert_refused_by("monthly_tokens", refused).await;
    let now = jiff::Timestamp::now().in_tz("Asia/Tokyo").unwrap();
    let next_month = now.last_of_month().unwrap().tomorrow().unwrap();
    let expected = now.duration_until(&next_month.start_of_day().unwrap());
    assert!((wait - expected.as_secs()).abs() < 120, "{wait}");
}

async fn reloading(gateway: &Gateway) {
    assert_eq!(gateway.passes("deal").await, 6);
    write_config(&gateway.directory, &CONFIG.replace("6/day", "9/day"));
    gateway.wait_until_left("deal", "requests", 3).await;
    assert_eq!(gateway.passes("deal").await, 3);
}
