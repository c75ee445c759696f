use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ipnet::IpNet;

use super::client::{Proxies, ProxyHeader};
use super::decide::{Mode, Settings};
use super::head::Head;
use super::limit::Limit;
use super::response::{EmptyResponse, Headers, Refusal};
use super::service::RateLimit;
use crate::policy::Policy;

/// Gates requests by one or more limits, all or nothing. Every route that it is put on and every
/// clone of it share those limits.
///
/// A refused request gets a 429 with `Retry-After`, or `RESOURCE_EXHAUSTED` if it is gRPC. See
/// [the module](super) for how the client's address gets here.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer<R = EmptyResponse> {
    settings: Settings,
    respond: R,
}

impl RateLimitLayer {
    /// A limit for each client's address. [`Limit::per_client`] can take a limiter that you keep.
    pub fn per_client(policy: Policy) -> Self {
        Self::new(Limit::per_client(policy))
    }

    /// One limit for all requests.
    pub fn global(policy: Policy) -> Self {
        Self::new(Limit::global(policy))
    }

    /// Any kind of limit.
    pub fn new(limit: Limit) -> Self {
        let settings = Settings {
            limits: limit.parts,
            exempt: None,
            proxies: None,
            mode: Mode::Refuse,
            headers: Headers {
                standard: true,
                legacy: false,
            },
            dry_run_refusals: Arc::default(),
        };
        Self {
            settings,
            respond: EmptyResponse,
        }
    }
}

impl<R> RateLimitLayer<R> {
    /// Adds a limit. A request that any refuses is charged on none.
    pub fn and(mut self, limit: Limit) -> Self {
        self.settings.limits.extend(limit.parts);
        self
    }

    /// Lets the requests for which `is_exempt` is true pass uncounted.
    pub fn exempt(mut self, is_exempt: impl Fn(&Head<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.settings.exempt = Some(Arc::new(is_exempt));
        self
    }

    /// Believes `header` from peers in these networks. It is read from the right, and the client
    /// is the first address that is not trusted itself.
    ///
    /// ```
    /// use tickgate::http::{ProxyHeader, RateLimitLayer};
    ///
    /// let layer = RateLimitLayer::per_client("10/s".parse()?)
    ///     .trusted_proxies(ProxyHeader::XForwardedFor, ["10.0.0.0/8".parse()?]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn trusted_proxies(
        mut self,
        header: ProxyHeader,
        networks: impl IntoIterator<Item = IpNet>,
    ) -> Self {
        self.settings.proxies = Some(Proxies {
            header,
            networks: networks.into_iter().collect(),
        });
        self
    }

    /// Whether to refuse, delay or only count.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// Whether responses get `RateLimit` and `RateLimit-Policy`, as they do by default.
    pub fn standard_headers(mut self, on: bool) -> Self {
        self.settings.headers.standard = on;
        self
    }

    /// Whether responses get `X-RateLimit-Limit`, `-Remaining` and `-Reset`, the last in seconds
    /// from now.
    pub fn x_headers(mut self, on: bool) -> Self {
        self.settings.headers.legacy = on;
        self
    }

    /// Replaces the empty 429. The headers are added to what `respond` returns. gRPC requests
    /// keep their own status.
    ///
    /// ```
    /// use axum::{http::StatusCode, response::IntoResponse};
    /// use tickgate::http::RateLimitLayer;
    ///
    /// let layer = RateLimitLayer::global("10/s".parse()?)
    ///     .response(|refusal| (StatusCode::TOO_MANY_REQUESTS, refusal.denied().to_string()).into_response());
    /// let app: axum::Router = axum::Router::new().layer(layer);
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    pub fn response<B, F: Fn(&Refusal) -> http::Response<B>>(
        self,
        respond: F,
    ) -> RateLimitLayer<F> {
        RateLimitLayer {
            settings: self.settings,
            respond,
        }
    }

    /// How many requests this layer and its clones would have refused in [`Mode::DryRun`].
    pub fn dry_run_refusals(&self) -> u64 {
        self.settings.dry_run_refusals.load(Ordering::Relaxed)
    }
}

impl<S, R: Clone> tower_layer::Layer<S> for RateLimitLayer<R> {
    type Service = RateLimit<S, R>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimit {
            inner,
            shared: Arc::new((self.settings.clone(), self.respond.clone())),
        }
    }
}

impl<R> fmt::Debug for RateLimitLayer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits: Vec<_> = self
            .settings
            .limits
            .iter()
            .map(|limit| limit.name)
            .collect();
        f.debug_struct("RateLimitLayer")
            .field("limits", &limits)
            .field("mode", &self.settings.mode)
            .finish_non_exhaustive()
    }
}
