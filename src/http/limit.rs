//! One limit of a layer: whose permits a request takes, and how many.

use std::fmt;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;

use super::client::Client;
use super::head::Head;
use crate::keyed::KeyedLimiter;
use crate::limiter::Limiter;
use crate::operations::{Handle, Place};
use crate::policy::Policy;
#[cfg(feature = "redis")]
use crate::redis::RedisLimiter;

pub(super) type FromRequest<T> = Arc<dyn Fn(&Head<'_>) -> T + Send + Sync>;

/// A [`Policy`], or an `Arc<Limiter>` that you keep in order to change it.
#[derive(Debug)]
pub struct GlobalLimiter(Arc<Limiter>);

impl From<Policy> for GlobalLimiter {
    fn from(policy: Policy) -> Self {
        Self(Arc::new(Limiter::new(policy)))
    }
}

impl From<Arc<Limiter>> for GlobalLimiter {
    fn from(limiter: Arc<Limiter>) -> Self {
        Self(limiter)
    }
}

/// A [`Policy`], or an `Arc<KeyedLimiter>` that you keep in order to change it or choose its
/// capacity. A policy gets room for 100,000 keys.
#[derive(Debug)]
pub struct Keyed<K: ?Sized>(Arc<KeyedLimiter<K>>);

impl<K: ?Sized> From<Policy> for Keyed<K> {
    fn from(policy: Policy) -> Self {
        Self(Arc::new(KeyedLimiter::with_default_capacity(policy)))
    }
}

impl<K: ?Sized> From<Arc<KeyedLimiter<K>>> for Keyed<K> {
    fn from(limiter: Arc<KeyedLimiter<K>>) -> Self {
        Self(limiter)
    }
}

/// Why a request has no key.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NoKey {
    /// It has none of its own, and no address to stand in.
    Missing,
    /// Which of them counts would depend on who reads the header.
    Repeated,
}

/// A limiter with its way of finding a request's key.
#[derive(Clone)]
pub(super) enum Source {
    Local(Arc<dyn Local>),
    #[cfg(feature = "redis")]
    Remote(Arc<Remote>),
}

impl Source {
    #[inline]
    pub fn policy(&self) -> Policy {
        match self {
            Self::Local(local) => local.handle(0).policy(),
            #[cfg(feature = "redis")]
            Self::Remote(remote) => remote.limiter.policy(),
        }
    }
}

#[cfg(feature = "redis")]
type KeyOf = dyn Fn(&Head<'_>) -> Option<String> + Send + Sync;

#[cfg(feature = "redis")]
pub(super) struct Remote {
    pub limiter: Arc<RedisLimiter>,
    key: Box<KeyOf>,
}

#[cfg(feature = "redis")]
impl Remote {
    pub fn key(&self, request: &Head<'_>, client: Option<Client>) -> Result<Vec<u8>, NoKey> {
        let address = || Some(client?.address().to_string().into_bytes());
        (self.key)(request)
            .map(String::into_bytes)
            .or_else(address)
            .ok_or(NoKey::Missing)
    }
}

pub(super) trait Local: Send + Sync {
    /// The key's fingerprint.
    fn key(&self, request: &Head<'_>, client: Option<Client>) -> Result<u64, NoKey>;

    fn handle(&self, key: u64) -> Handle<'_>;
}

impl Local for Limiter {
    fn key(&self, _: &Head<'_>, _: Option<Client>) -> Result<u64, NoKey> {
        Ok(0)
    }

    fn handle(&self, _: u64) -> Handle<'_> {
        self.handle()
    }
}

struct ByKey<K: ?Sized, F>(Arc<KeyedLimiter<K>>, F);

impl<K: ?Sized, F> Local for ByKey<K, F>
where
    F: Fn(&KeyedLimiter<K>, &Head<'_>, Option<Client>) -> Result<u64, NoKey> + Send + Sync,
{
    fn key(&self, request: &Head<'_>, client: Option<Client>) -> Result<u64, NoKey> {
        match (self.1(&self.0, request, client), client) {
            // No text or bytes hash like this, so a client cannot name another's address as its key.
            (Err(NoKey::Missing), Some(client)) => {
                Ok(self.0.handle(&(u128::MAX, client.address())).key())
            }
            (key, _) => key,
        }
    }

    fn handle(&self, key: u64) -> Handle<'_> {
        Handle::new(Place::Key(&self.0.table, key))
    }
}

/// One of a layer's limits. A request that has no key is counted by its client's address, so
/// leaving the key out is no way round.
///
/// ```
/// use tickgate::Policy;
/// use tickgate::http::{Limit, RateLimitLayer};
///
/// let logins = Limit::per_client("sliding_log 5/15min".parse::<Policy>()?)
///     .named("login")
///     .when(|request| request.uri.path() == "/login");
/// let layer = RateLimitLayer::global("1000/s".parse()?).and(logins);
/// # Ok::<(), tickgate::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Limit {
    /// A header key brings a limit on addresses with it.
    pub(super) parts: Vec<Part>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub source: Source,
    pub name: &'static str,
    cost: Option<FromRequest<u64>>,
    when: Option<FromRequest<bool>>,
}

impl Part {
    /// `None` if the limit does not apply.
    #[inline]
    pub fn cost_of(&self, request: &Head<'_>) -> Option<u64> {
        let applies = self.when.as_ref().is_none_or(|applies| applies(request));
        applies.then(|| self.cost.as_ref().map_or(1, |cost| cost(request)))
    }
}

impl Limit {
    pub(super) fn of(name: &'static str, source: Source) -> Self {
        Self {
            parts: vec![Part {
                source,
                name,
                cost: None,
                when: None,
            }],
        }
    }

    fn keyed<K: ?Sized + 'static>(
        name: &'static str,
        limiter: Keyed<K>,
        key: impl Fn(&KeyedLimiter<K>, &Head<'_>, Option<Client>) -> Result<u64, NoKey>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self::of(name, Source::Local(Arc::new(ByKey(limiter.0, key))))
    }

    /// One limit for all requests.
    pub fn global(limiter: impl Into<GlobalLimiter>) -> Self {
        Self::of("global", Source::Local(limiter.into().0))
    }

    /// A limit for each IPv4 address and each IPv6 /64, whose key is its first address.
    pub fn per_client(limiter: impl Into<Keyed<IpAddr>>) -> Self {
        Self::keyed("client", limiter.into(), |limiter, _, client| {
            Ok(limiter
                .handle(&client.ok_or(NoKey::Missing)?.address())
                .key())
        })
    }

    /// A limit for each value of a header. Clients can invent values, so `per_client` limits each
    /// address as well.
    pub fn per_header(
        header: HeaderName,
        limiter: impl Into<Keyed<[u8]>>,
        per_client: impl Into<Keyed<IpAddr>>,
    ) -> Self {
        let mut limit = Self::per_authenticated_header(header, limiter);
        limit.parts.extend(Self::per_client(per_client).parts);
        limit
    }

    /// A limit for each value of a header that an earlier layer has checked. An empty one counts
    /// as missing, and a repeated one gets a 400.
    pub fn per_authenticated_header(header: HeaderName, limiter: impl Into<Keyed<[u8]>>) -> Self {
        Self::keyed("key", limiter.into(), move |limiter, request, _| {
            let mut values = request.headers.get_all(&header).into_iter();
            match (values.next(), values.next()) {
                (_, Some(_)) => Err(NoKey::Repeated),
                (Some(value), _) if !value.is_empty() => Ok(limiter.handle(value.as_bytes()).key()),
                _ => Err(NoKey::Missing),
            }
        })
    }

    /// A limit for each key that `key` returns, such as a user that an earlier layer has put in
    /// the extensions. If clients can invent the key, add [`per_client`](Self::per_client) too.
    pub fn per_key<K: Hash + 'static>(
        limiter: impl Into<Keyed<K>>,
        key: impl Fn(&Head<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self::keyed("key", limiter.into(), move |limiter, request, _| {
            Ok(limiter.handle(&key(request).ok_or(NoKey::Missing)?).key())
        })
    }

    /// Its name in headers, metrics and events. The defaults are `global`, `client` and `key`.
    pub fn named(mut self, name: &'static str) -> Self {
        self.parts[0].name = name;
        self
    }

    /// What a request costs here, instead of one.
    pub fn cost(mut self, cost: impl Fn(&Head<'_>) -> u64 + Send + Sync + 'static) -> Self {
        let cost: FromRequest<u64> = Arc::new(cost);
        self.parts
            .iter_mut()
            .for_each(|part| part.cost = Some(cost.clone()));
        self
    }

    /// Applies it only to the requests for which `applies` is true.
    pub fn when(mut self, applies: impl Fn(&Head<'_>) -> bool + Send + Sync + 'static) -> Self {
        let applies: FromRequest<bool> = Arc::new(applies);
        self.parts
            .iter_mut()
            .for_each(|part| part.when = Some(applies.clone()));
        self
    }
}

#[cfg(feature = "redis")]
impl Limit {
    /// A limit for each client's address that all instances share.
    pub fn per_client_on_redis(limiter: impl Into<Arc<RedisLimiter>>) -> Self {
        Self::per_key_on_redis(limiter, |_| None).named("client")
    }

    /// A limit for each key that all instances share. A constant key makes it one global limit.
    ///
    /// Redis is asked only for requests that the layer's local limits have admitted, and those are
    /// refunded if it refuses. Limits on Redis are asked in turn, and are never refunded.
    pub fn per_key_on_redis(
        limiter: impl Into<Arc<RedisLimiter>>,
        key: impl Fn(&Head<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let remote = Remote {
            limiter: limiter.into(),
            key: Box::new(key),
        };
        Self::of("key", Source::Remote(Arc::new(remote)))
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit").finish_non_exhaustive()
    }
}
