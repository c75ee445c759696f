//! The layer in real servers, called by real clients on loopback.
#![cfg(feature = "tonic")]

#[path = "../../tests/support/mod.rs"]
mod support;

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::Router;
use axum::http::{Request, Response};
use axum::routing::get;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use support::policy;
use tickgate::http::RateLimitLayer;
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceBuilder;

fn twice() -> RateLimitLayer {
    RateLimitLayer::per_client(policy("1/h burst 2"))
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Each request has a connection of its own, and so a port of its own.
async fn fetch(address: SocketAddr, paths: [&str; 3]) -> Vec<(u16, bool)> {
    let mut answers = Vec::new();
    for path in paths {
        let client = Client::builder(TokioExecutor::new()).build_http::<String>();
        let response = client
            .get(format!("http://{address}{path}").parse().unwrap())
            .await
            .unwrap();
        answers.push((
            response.status().as_u16(),
            response.headers().contains_key("retry-after"),
        ));
    }
    answers
}

const TWO_PASS: [(u16, bool); 3] = [(200, false), (200, false), (429, true)];

fn app() -> Router {
    Router::new()
        .route("/a", get("a"))
        .route("/b", get("b"))
        .layer(twice())
}

#[tokio::test]
async fn axum_routes_and_connections_share_one_limit() {
    let (listener, address) = listen().await;
    tokio::spawn(
        axum::serve(
            listener,
            app().into_make_service_with_connect_info::<SocketAddr>(),
        )
        .into_future(),
    );
    assert_eq!(fetch(address, ["/a", "/b", "/a"]).await, TWO_PASS);
}

#[tokio::test]
async fn axum_without_connect_info_is_shut() {
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app()).into_future());
    assert_eq!(fetch(address, ["/a"; 3]).await, [(500, false); 3]);
}

#[tokio::test]
async fn hyper_is_gated_by_the_address_in_the_extensions() {
    let ((listener, address), layer) = (listen().await, twice());
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let service = ServiceBuilder::new()
                .map_request(move |mut request: Request<_>| {
                    request.extensions_mut().insert(peer);
                    request
                })
                .layer(layer.clone())
                .service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)),
            );
        }
    });
    assert_eq!(fetch(address, ["/"; 3]).await, TWO_PASS);
}

#[tokio::test]
async fn tonic_answers_resource_exhausted() {
    let ((listener, address), (_reporter, health)) =
        (listen().await, tonic_health::server::health_reporter());
    tokio::spawn(
        Server::builder()
            .layer(twice())
            .add_service(health)
            .serve_with_incoming(TcpIncoming::from(listener)),
    );
    let mut client = HealthClient::new(
        Channel::from_shared(format!("http://{address}"))
            .unwrap()
            .connect()
            .await
            .unwrap(),
    );
    for _ in 0..2 {
        client.check(HealthCheckRequest::default()).await.unwrap();
    }
    let status = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (tonic::Code::ResourceExhausted, "rate limit reached")
    );
    assert!(status.metadata().contains_key("retry-after"));
    assert!(status.metadata().contains_key("grpc-retry-pushback-ms"));
}

#[cfg(unix)]
#[tokio::test]
async fn a_proxy_on_a_unix_socket_is_believed_only_if_the_layer_says_so() {
    use tickgate::http::ProxyHeader::XForwardedFor;
    use tokio::net::{UnixListener, UnixStream};

    let trusting = twice().trusted_unix_socket(XForwardedFor);
    for (layer, expected) in [(trusting, [200, 200, 429, 200]), (twice(), [500; 4])] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let app = Router::new().route("/", get("a")).layer(layer);
        tokio::spawn(axum::serve(UnixListener::bind(&path).unwrap(), app).into_future());
        let stream = TokioIo::new(UnixStream::connect(path).await.unwrap());
        let (mut proxy, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let hops = [
            "192.0.2.1",
            "192.0.2.1",
            "192.0.2.7, 192.0.2.1",
            "192.0.2.2",
        ];
        for (hops, status) in hops.into_iter().zip(expected) {
            let request = Request::get("/").header("x-forwarded-for", hops);
            proxy.ready().await.unwrap();
            let response = proxy.send_request(request.body(String::new()).unwrap());
            assert_eq!(response.await.unwrap().status(), status, "{hops}");
        }
    }
}
