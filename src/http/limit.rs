//! One limit of a layer: whose permits a request takes, and how many.

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;

use super::body::{KeepsBody, WrapsBody};
use super::client::Clients;
use super::gate::{Charge, Gate, OwnTerms};
use super::head::{Head, ResponseHead};
use super::key::{Key, KeyMaker, MakeKey, NoKey};
use super::limiters::{GlobalLimiter, InFlight, Keyed};
use crate::policy::Policy;
#[cfg(feature = "redis")]
use crate::redis::RedisLimiter;

pub(super) type FromRequest<T> = Arc<dyn Fn(&Head<'_>) -> T + Send + Sync>;
type FindKey = Arc<dyn Fn(&Head<'_>, &Clients) -> Result<Key, NoKey> + Send + Sync>;
type Counts = Arc<dyn Fn(&ResponseHead<'_>) -> bool + Send + Sync>;

/// One of a layer's limits, here or on Redis. A request that has no key is counted by its client's
/// address, so leaving the key out does not avoid the limit.
///
/// ```
/// use tickgate::Policy;
/// use tickgate::http::{Limit, RateLimitLayer};
///
/// let failed_logins = Limit::per_client("sliding_log 5/15min".parse::<Policy>()?)
///     .named("login")
///     .when(|request| request.uri.path() == "/login")
///     .count_only(|response| response.status == 401);
/// let layer = RateLimitLayer::global("1000/s".parse()?).and(failed_logins);
/// # Ok::<(), tickgate::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Limit<M = KeepsBody> {
    /// A header key brings a limit on addresses with it.
    pub(super) parts: Vec<Part>,
    mode: PhantomData<M>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub gate: Gate,
    pub name: &'static str,
    /// The name of the whole [`Limit`], by which a handler settles it.
    pub limit_name: &'static str,
    pub key: FindKey,
    cost: Option<FromRequest<u64>>,
    when: Option<FromRequest<bool>>,
    terms: Option<FromRequest<Option<Box<OwnTerms>>>>,
    pub counts: Option<Counts>,
    pub is_settled: bool,
}

impl Part {
    #[inline]
    pub fn applies(&self, request: &Head<'_>) -> bool {
        self.when.as_ref().is_none_or(|applies| applies(request))
    }

    #[inline(always)]
    pub fn charge(&self, key: Key, request: &Head<'_>) -> Charge {
        let cost = self.cost.as_ref().map_or(1, |cost| cost(request));
        let terms = self.terms.as_ref().and_then(|terms| terms(request));
        Charge { key, cost, terms }
    }

    /// Whether its grant is needed after the request is admitted.
    pub fn keeps_grant(&self) -> bool {
        self.is_settled || self.counts.is_some()
    }
}

impl<M> Limit<M> {
    fn of(
        name: &'static str,
        gate: Gate,
        key: impl Fn(&Head<'_>, &Clients) -> Result<Key, NoKey> + Send + Sync + 'static,
    ) -> Self {
        let part = Part {
            gate,
            name,
            limit_name: name,
            key: Arc::new(key),
            cost: None,
            when: None,
            terms: None,
            counts: None,
            is_settled: false,
        };
        Self {
            parts: vec![part],
            mode: PhantomData,
        }
    }

    fn by_client(name: &'static str, gate: Gate, maker: KeyMaker<IpAddr>) -> Self {
        Self::of(name, gate, move |request, clients| {
            clients.key_of(request, |client| maker.key(client))
        })
    }

    /// The client's address stands in for a key that is missing.
    fn by_key<K: ?Sized + 'static>(
        name: &'static str,
        (gate, maker): (Gate, KeyMaker<K>),
        key: impl Fn(&Head<'_>, &dyn MakeKey<K>) -> Result<Key, NoKey> + Send + Sync + 'static,
    ) -> Self {
        Self::of(name, gate, move |request, clients| {
            match key(request, &*maker) {
                Err(NoKey::Missing) => clients.key_of(request, |client| maker.stand_in(*client)),
                key => key,
            }
        })
    }

    fn each_part(mut self, change: impl Fn(&mut Part)) -> Self {
        self.parts.iter_mut().for_each(change);
        self
    }

    /// Its name in headers, refusals, metrics and events. The defaults are `global`, `client`,
    /// `key` and `in_flight`.
    pub fn named(mut self, name: &'static str) -> Self {
        self.parts[0].name = name;
        self.each_part(|part| part.limit_name = name)
    }

    /// Applies it only to the requests for which `applies` is true.
    pub fn when(self, applies: impl Fn(&Head<'_>) -> bool + Send + Sync + 'static) -> Self {
        let applies: FromRequest<bool> = Arc::new(applies);
        self.each_part(|part| part.when = Some(applies.clone()))
    }
}

impl Limit {
    /// One limit for all requests.
    pub fn global(limiter: impl Into<GlobalLimiter>) -> Self {
        Self::of("global", limiter.into().0, |_, _| Ok(Key::Hash(0)))
    }

    /// A limit for each client, whose key is [its address](super::RateLimitLayer::client_key).
    pub fn per_client(limiter: impl Into<Keyed<IpAddr>>) -> Self {
        let Keyed(gate, maker) = limiter.into();
        Self::by_client("client", gate, maker)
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
        limit.named("key")
    }

    /// A limit for each value of a header that an earlier layer has checked. An empty one counts
    /// as missing, and a repeated one gets a 400.
    pub fn per_authenticated_header(header: HeaderName, limiter: impl Into<Keyed<[u8]>>) -> Self {
        let Keyed(gate, maker) = limiter.into();
        Self::by_key("key", (gate, maker), move |request, maker| {
            let mut values = request.headers.get_all(&header).into_iter();
            match (values.next(), values.next()) {
                (_, Some(_)) => Err(NoKey::Repeated),
                (Some(value), _) if !value.is_empty() => Ok(maker.key(value.as_bytes())),
                _ => Err(NoKey::Missing),
            }
        })
    }

    /// A limit for each key that `key` returns, such as a user that an earlier layer has put in
    /// the extensions. If clients can invent the key, add [`per_client`](Self::per_client) too.
    pub fn per_key<K: 'static>(
        limiter: impl Into<Keyed<K>>,
        key: impl Fn(&Head<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let Keyed(gate, maker) = limiter.into();
        Self::by_key("key", (gate, maker), move |request, maker| {
            Ok(maker.key(&key(request).ok_or(NoKey::Missing)?))
        })
    }

    /// The same as giving [`per_client`](Self::per_client) a limiter on Redis.
    #[cfg(feature = "redis")]
    pub fn per_client_on_redis(limiter: impl Into<Arc<RedisLimiter>>) -> Self {
        Self::per_client(limiter.into())
    }

    /// The same as giving [`per_key`](Self::per_key) a limiter on Redis. A constant key makes it
    /// one global limit.
    #[cfg(feature = "redis")]
    pub fn per_key_on_redis(
        limiter: impl Into<Arc<RedisLimiter>>,
        key: impl Fn(&Head<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self::per_key(limiter.into(), key)
    }

    /// What a request costs here, instead of one.
    pub fn cost(self, cost: impl Fn(&Head<'_>) -> u64 + Send + Sync + 'static) -> Self {
        let cost: FromRequest<u64> = Arc::new(cost);
        self.each_part(|part| part.cost = Some(cost.clone()))
    }

    /// Takes the policy from the request, such as a customer's plan. `None` means the limiter's.
    ///
    /// It must have the limiter's algorithm, as for [`with_policy`](crate::Handle::with_policy).
    /// A `ShardedLimiter` has one policy at a time, so there a request's policy replaces the
    /// limiter's for later requests too, unless it is `unlimited` or `blocked`.
    pub fn policy(
        mut self,
        policy: impl Fn(&Head<'_>) -> Option<Policy> + Send + Sync + 'static,
    ) -> Self {
        let terms = move |request: &Head<'_>| Some(Box::new(OwnTerms::Policy(policy(request)?)));
        self.parts[0].terms = Some(Arc::new(terms));
        self
    }

    /// Counts a request only if `counts` is true of its response, such as a failed login.
    ///
    /// Every request is charged when it comes, and refunded if its response does not count. So
    /// requests that are sent at once get no more tries. One that never gets a response counts.
    pub fn count_only(
        self,
        counts: impl Fn(&ResponseHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let counts: Counts = Arc::new(counts);
        self.each_part(|part| part.counts = Some(counts.clone()))
    }

    /// Makes the cost an estimate, which the handler can correct through the request's
    /// [`Settlement`](super::Settlement).
    pub fn settled_by_handler(self) -> Self {
        self.each_part(|part| part.is_settled = true)
    }
}

impl Limit<WrapsBody> {
    /// A limit on the requests in flight for each key that `key` returns. A request holds its
    /// place until its response's body ends or is dropped.
    ///
    /// ```
    /// use tickgate::ConcurrencyLimiter;
    /// use tickgate::http::{Limit, RateLimitLayer};
    ///
    /// let users = ConcurrencyLimiter::<String>::new(8, 10_000)?;
    /// let limit = Limit::in_flight(users, |request| request.extensions.get::<String>().cloned());
    /// let app: axum::Router = axum::Router::new().layer(RateLimitLayer::new(limit));
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    pub fn in_flight<K: 'static>(
        limiter: impl Into<InFlight<K>>,
        key: impl Fn(&Head<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let InFlight(gate, maker) = limiter.into();
        Self::by_key("in_flight", (gate, maker), move |request, maker| {
            Ok(maker.key(&key(request).ok_or(NoKey::Missing)?))
        })
    }

    /// As [`in_flight`](Self::in_flight), for each client's address.
    pub fn in_flight_per_client(limiter: impl Into<InFlight<IpAddr>>) -> Self {
        let InFlight(gate, maker) = limiter.into();
        Self::by_client("in_flight", gate, maker)
    }

    /// Lets each request say how many its key may have in flight, as its customer's plan does. `None`
    /// means the limiter's own limit, and zero refuses the request.
    pub fn at_most(
        mut self,
        most: impl Fn(&Head<'_>) -> Option<u32> + Send + Sync + 'static,
    ) -> Self {
        let terms =
            move |request: &Head<'_>| Some(Box::new(OwnTerms::MostInFlight(most(request)?)));
        self.parts[0].terms = Some(Arc::new(terms));
        self
    }
}

impl<M> fmt::Debug for Limit<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("name", &self.parts[0].name)
            .finish_non_exhaustive()
    }
}
