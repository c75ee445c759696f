//! What a client is told.

use std::time::Duration;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use smallvec::SmallVec;

use super::head::Head;
use crate::decision::Denied;
use crate::policy::Rate;

/// The largest integer of a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;
const INVALID_ARGUMENT: &str = "3";
const RESOURCE_EXHAUSTED: &str = "8";
const INTERNAL: &str = "13";

/// Why a request was refused.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub(super) limit: &'static str,
    pub(super) denied: Denied,
}

impl Refusal {
    /// The name of the limit with the longest wait.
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
    let mut response = grpc(request, RESOURCE_EXHAUSTED, "rate limit reached")
        .unwrap_or_else(|| respond.respond(refusal));
    if let Some(wait) = refusal.denied.retry_after() {
        response
            .headers_mut()
            .insert(RETRY_AFTER, number(seconds(wait)));
    }
    response
}

/// Rounded up, so that a client that waits this long passes.
fn seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// Most of these are small, and a static value needs no allocation.
fn number(number: u64) -> HeaderValue {
    static SMALL: std::sync::LazyLock<Vec<String>> =
        std::sync::LazyLock::new(|| (0..1024).map(|number| number.to_string()).collect());
    match SMALL.get(number.min(1024) as usize) {
        Some(text) => HeaderValue::from_static(text),
        None => {
            HeaderValue::from_str(itoa::Buffer::new().format(number)).expect("digits are valid")
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Headers {
    pub standard: bool,
    pub legacy: bool,
}

/// Where a client stands with one limit.
#[derive(Clone, Copy)]
pub(super) struct Quota {
    headers: Headers,
    limit: &'static str,
    amount: u64,
    /// In seconds, like the reset.
    window: u64,
    remaining: u64,
    reset: u64,
}

impl Quota {
    #[inline]
    pub fn new(
        headers: Headers,
        limit: &'static str,
        rate: Rate,
        remaining: u64,
        reset: Duration,
    ) -> Self {
        // The window is whole seconds, so another period is stretched with its amount.
        let window = seconds(rate.period());
        let amount = match rate.period().subsec_nanos() {
            0 => rate.amount(),
            _ => {
                (u128::from(rate.amount()) * Duration::from_secs(window).as_nanos()
                    / rate.period().as_nanos()) as u64
            }
        };
        Self {
            headers,
            limit,
            amount,
            window,
            remaining,
            reset: seconds(reset),
        }
    }

    /// The standard fields follow draft-ietf-httpapi-ratelimit-headers-11. They are lists, so
    /// they are added to those of a layer further in.
    pub fn write(&self, headers: &mut HeaderMap) {
        let Self { amount, window, .. } = *self;
        if self.headers.standard {
            headers.append(
                const { HeaderName::from_static("ratelimit-policy") },
                self.item([(b";q=", amount), (b";w=", window)]),
            );
            headers.append(
                const { HeaderName::from_static("ratelimit") },
                self.item([(b";r=", self.remaining), (b";t=", self.reset)]),
            );
        }
        if self.headers.legacy {
            headers.insert(
                const { HeaderName::from_static("x-ratelimit-limit") },
                number(amount),
            );
            headers.insert(
                const { HeaderName::from_static("x-ratelimit-remaining") },
                number(self.remaining),
            );
            headers.insert(
                const { HeaderName::from_static("x-ratelimit-reset") },
                number(self.reset),
            );
        }
    }

    /// The limit's name as a structured-field string, which is printable ASCII, with parameters.
    #[inline]
    fn item(&self, parameters: [(&[u8; 3], u64); 2]) -> HeaderValue {
        let mut buffer = SmallVec::<[u8; 96]>::from_elem(0, 2 * self.limit.len() + 38);
        let (item, mut length) = (&mut *buffer, 0);
        let mut write = |bytes: &[u8]| {
            item[length..][..bytes.len()].copy_from_slice(bytes);
            length += bytes.len();
        };
        write(b"\"");
        for byte in self.limit.bytes() {
            match byte {
                b'"' | b'\\' => write(&[b'\\', byte]),
                b' '..=b'~' => write(&[byte]),
                _ => write(b"?"),
            }
        }
        write(b"\"");
        for (name, value) in parameters {
            write(name);
            write(
                itoa::Buffer::new()
                    .format(value.min(MAX_INTEGER))
                    .as_bytes(),
            );
        }
        HeaderValue::from_bytes(&item[..length]).expect("printable ASCII is valid")
    }
}
