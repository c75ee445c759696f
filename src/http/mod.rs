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

mod admit;
mod body;
mod client;
mod forwarded;
mod gate;
mod head;
mod key;
mod layer;
mod limit;
mod limiters;
mod quota;
#[cfg(feature = "redis")]
mod redis_key;
mod report;
mod response;
mod service;
mod settlement;

pub use admit::Mode;
pub use body::{BodyMode, InFlightBody, KeepsBody, WrapsBody};
pub use forwarded::ProxyHeader;
pub use head::{Head, ResponseHead};
pub use ipnet::IpNet;
pub use layer::RateLimitLayer;
pub use limit::Limit;
pub use limiters::{GlobalLimiter, InFlight, Keyed};
#[cfg(feature = "redis")]
pub use redis_key::RedisKey;
pub use response::{EmptyResponse, Refusal, Respond};
pub use service::{RateLimit, ResponseFuture};
pub use settlement::Settlement;
