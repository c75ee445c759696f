//! A tower layer that gates requests, for axum, hyper and tonic.
//!
//! ```
//! use tickgate::http::RateLimitLayer;
//!
//! let app: axum::Router = axum::Router::new().layer(RateLimitLayer::per_client("100/min burst 20".parse()?));
//! # Ok::<(), tickgate::Error>(())
//! ```
//!
//! The peer's address must be among the request's extensions. With axum, serve
//! `app.into_make_service_with_connect_info::<SocketAddr>()`. With tonic, turn on this crate's
//! feature `tonic`. With plain hyper, insert the connection's `SocketAddr`.

mod client;
mod decide;
mod head;
mod layer;
mod limit;
mod report;
mod response;
mod service;

pub use client::ProxyHeader;
pub use decide::Mode;
pub use head::Head;
pub use ipnet::IpNet;
pub use layer::RateLimitLayer;
pub use limit::{GlobalLimiter, Keyed, Limit};
pub use response::{EmptyResponse, Refusal, Respond};
pub use service::{RateLimit, ResponseFuture};
