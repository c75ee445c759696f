//! What a client is told.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::head::Head;
use super::quota::{number, seconds};
use crate::decision::{Denied, Reason};

const INVALID_ARGUMENT: &str = "3";
const RESOURCE_EXHAUSTED: &str = "8";
const INTERNAL: &str = "13";

/// Why a request was refused. The response has one in its extensions, for outer layers.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub(super) limit: &'static str,
    pub(super) denied: Denied,
}

impl Refusal {
    /// The name of the limit that refused. If several local rate limits did, or several on Redis,
    /// it is the one with the longest wait.
    pub fn limit(&self) -> &'static str {
        self.limit
    }

    /// That limit's answer.
    pub fn denied(&self) -> Denied {
        self.denied
    }
}

/// Makes the response to a refused request. Closures do, through
/// [`RateLimitLayer::response`](super::RateLimitLayer::response).
pub trait Respond<B> {
    /// The layer adds its headers to this.
    fn respond(&self, refusal: &Refusal) -> Response<B>;
}

/// A 429 with no body.
#[derive(Clone, Copy, Debug)]
pub struct EmptyResponse;

impl<B: Default> Respond<B> for EmptyResponse {
    fn respond(&self, _: &Refusal) -> Response<B> {
        empty(StatusCode::TOO_MANY_REQUESTS)
    }
}

impl<B, F: Fn(&Refusal) -> Response<B>> Respond<B> for F {
    fn respond(&self, refusal: &Refusal) -> Response<B> {
        self(refusal)
    }
}

fn empty<B: Default>(status: StatusCode) -> Response<B> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// A gRPC error is a 200 whose status is in its headers.
fn grpc<B: Default>(
    request: &Head<'_>,
    status: &'static str,
    message: &'static str,
) -> Option<Response<B>> {
    let kind = request
        .headers
        .get(CONTENT_TYPE)
        .filter(|kind| kind.as_bytes().starts_with(b"application/grpc"))?;
    let mut response = empty(StatusCode::OK);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, kind.clone());
    headers.insert("grpc-status", HeaderValue::from_static(status));
    headers.insert("grpc-message", HeaderValue::from_static(message));
    Some(response)
}

pub(super) fn no_peer<B: Default>(request: &Head<'_>) -> Response<B> {
    grpc(request, INTERNAL, "internal error")
        .unwrap_or_else(|| empty(StatusCode::INTERNAL_SERVER_ERROR))
}

pub(super) fn repeated_key<B: Default>(request: &Head<'_>) -> Response<B> {
    grpc(request, INVALID_ARGUMENT, "the key is repeated")
        .unwrap_or_else(|| empty(StatusCode::BAD_REQUEST))
}

pub(super) fn refused<B: Default>(
    request: &Head<'_>,
    respond: &impl Respond<B>,
    refusal: &Refusal,
) -> Response<B> {
    let grpc = grpc(request, RESOURCE_EXHAUSTED, "rate limit reached");
    let pushback = pushback(refusal.denied).filter(|_| grpc.is_some());
    let mut response = grpc.unwrap_or_else(|| respond.respond(refusal));
    if let Some(wait) = refusal.denied.retry_after() {
        response
            .headers_mut()
            .insert(RETRY_AFTER, number(seconds(wait)));
    }
    if let Some(pushback) = pushback {
        response
            .headers_mut()
            .insert("grpc-retry-pushback-ms", pushback.into());
    }
    response.extensions_mut().insert(*refusal);
    response
}

/// The milliseconds after which a gRPC client should try again, or a negative number for never
/// (gRFC A6). Where nobody knows, there is none, and the client backs off by itself.
fn pushback(denied: Denied) -> Option<i32> {
    match (denied.retry_after(), denied.reason()) {
        (Some(wait), _) => Some(
            wait.as_nanos()
                .div_ceil(1_000_000)
                .try_into()
                .unwrap_or(i32::MAX),
        ),
        (None, Reason::TooManyInFlight | Reason::TooManyKeys) => None,
        (None, _) => Some(-1),
    }
}
