use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ipnet::IpNet;

use super::admit::{Mode, Settings};
use super::body::{BodyMode, KeepsBody};
use super::client::Clients;
use super::forwarded::ProxyHeader;
use super::head::Head;
use super::limit::Limit;
use super::quota::Headers;
use super::report::Reporter;
use super::response::{EmptyResponse, Refusal};
use super::service::RateLimit;
use crate::error::{Error, bail};
use crate::policy::Policy;

/// Gates requests by one or more limits, all or nothing. Every route that it is put on and every
/// clone of it share those limits.
///
/// A refused request gets a 429 with `Retry-After`, or `RESOURCE_EXHAUSTED` if it is gRPC. See
/// [the module](super) for how the client's address gets here.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer<R = EmptyResponse, M = KeepsBody> {
    settings: Settings,
    respond: R,
    mode: PhantomData<fn(M)>,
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
}

impl<M: BodyMode> RateLimitLayer<EmptyResponse, M> {
    /// Any kind of limit.
    pub fn new(limit: Limit<M>) -> Self {
        let settings = Settings {
            limits: Vec::new(),
            has_redis: false,
            has_settlement: false,
            exempt: None,
            clients: Clients::default(),
            mode: Mode::Refuse,
            headers: Headers {
                standard: true,
                legacy: false,
            },
            dry_run_refusals: Arc::default(),
        };
        Self::with_limit(settings, EmptyResponse, limit)
    }
}

impl<R, M: BodyMode> RateLimitLayer<R, M> {
    fn with_limit<N>(mut settings: Settings, respond: R, limit: Limit<N>) -> Self {
        for part in limit.parts {
            settings.has_redis |= part.gate.is_on_redis();
            settings.has_settlement |= part.is_settled;
            let reporter = Reporter::new(&part);
            settings.limits.push((Arc::new(part), Arc::new(reporter)));
        }
        Self {
            settings,
            respond,
            mode: PhantomData,
        }
    }

    /// Adds a limit. A request that any refuses is charged on none.
    pub fn and<N: BodyMode>(self, limit: Limit<N>) -> RateLimitLayer<R, N::AddedTo<M>> {
        RateLimitLayer::with_limit(self.settings, self.respond, limit)
    }

    /// Lets the requests for which `is_exempt` is true pass uncounted.
    pub fn exempt(mut self, is_exempt: impl Fn(&Head<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.settings.exempt = Some(Arc::new(is_exempt));
        self
    }

    /// Trusts `header` from peers in these networks. It is read from the right, and the client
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
        self.settings.clients.header = Some(header);
        self.settings.clients.proxies = networks.into_iter().collect();
        self
    }

    /// Trusts `header` from a proxy that connects through a Unix socket, and so has no address.
    /// It applies to every request that has no peer address, so use it only on a server that
    /// listens on such a socket. If [`trusted_proxies`](Self::trusted_proxies) is called too, give
    /// both the same `header`.
    pub fn trusted_unix_socket(mut self, header: ProxyHeader) -> Self {
        self.settings.clients.header = Some(header);
        self.settings.clients.trusts_unix_socket = true;
        self
    }

    /// Sets how many leading bits of an IPv6 address make one client. The default is 56, because
    /// many providers give each subscriber a /56.
    ///
    /// # Errors
    ///
    /// If the length is not from 1 to 128.
    pub fn ipv6_prefix(mut self, length: u8) -> Result<Self, Error> {
        if !(1..=128).contains(&length) {
            bail!(
                InvalidSetting,
                "an IPv6 prefix is from 1 to 128 bits, not {length}; 48, 56 and 64 are usual"
            );
        }
        self.settings.clients.ipv6_prefix = length;
        Ok(self)
    }

    /// Names the prefixes under which your own NAT64 or SIIT gateway shows IPv4 clients, so that
    /// each is counted by its IPv4 address. The well-known `64:ff9b::/96` need not be named.
    ///
    /// An address that does not have the layout of RFC 6052 for its prefix is a client of its own.
    pub fn nat64_prefixes(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.settings.clients.nat64_prefixes = networks.into_iter().collect();
        self
    }

    /// The key under which this layer counts the client at `address`, to look it up or reset it.
    /// That is its IPv4 address, even inside an IPv6 one, or else the first of its IPv6 network.
    ///
    /// ```
    /// let layer = tickgate::http::RateLimitLayer::per_client("10/s".parse()?);
    /// assert_eq!(layer.client_key("2001:db8:0:1ff::7".parse()?).to_string(), "2001:db8:0:100::");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn client_key(&self, address: IpAddr) -> IpAddr {
        self.settings.clients.key(address)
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
    ) -> RateLimitLayer<F, M> {
        RateLimitLayer {
            settings: self.settings,
            respond,
            mode: PhantomData,
        }
    }

    /// How many requests this layer and its clones would have refused in [`Mode::DryRun`].
    pub fn dry_run_refusals(&self) -> u64 {
        self.settings.dry_run_refusals.load(Ordering::Relaxed)
    }
}

impl<S, R: Clone, M> tower_layer::Layer<S> for RateLimitLayer<R, M> {
    type Service = RateLimit<S, R, M>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimit {
            inner,
            shared: Arc::new((self.settings.clone(), self.respond.clone())),
            mode: PhantomData,
        }
    }
}

impl<R, M> fmt::Debug for RateLimitLayer<R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits: Vec<_> = self
            .settings
            .limits
            .iter()
            .map(|(part, _)| part.name)
            .collect();
        f.debug_struct("RateLimitLayer")
            .field("limits", &limits)
            .field("mode", &self.settings.mode)
            .finish_non_exhaustive()
    }
}
