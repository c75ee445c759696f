//! A layer's limits that live on Redis.

use std::sync::Arc;
use std::time::Duration;

use super::Head;
use super::client::Client;
use super::decide::Due;
use super::layer::Settings;
use super::limit::{Limit, NoKey, Source};
use crate::redis::RedisLimiter;
use crate::{Denied, Grant};

type KeyOf = dyn Fn(&Head<'_>) -> Option<String> + Send + Sync;

pub(super) struct Remote {
    pub limiter: Arc<RedisLimiter>,
    key: Box<KeyOf>,
}

impl Remote {
    pub fn key(&self, request: &Head<'_>, client: Option<Client>) -> Result<String, NoKey> {
        let own = (self.key)(request).map(|key| format!("key {key}"));
        own.or_else(|| Some(format!("client {}", client?.address())))
            .ok_or(NoKey::Missing)
    }
}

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

impl Settings {
    /// Returns a grant for each due once all may be used, or the limit that refused.
    pub(super) async fn ask_redis(
        &self,
        dues: &[Due<String>],
        max_wait: Duration,
    ) -> Result<Vec<Grant>, (usize, Denied)> {
        let mut grants = Vec::with_capacity(dues.len());
        for due in dues {
            let Source::Remote(remote) = &self.limits[due.limit].source else {
                unreachable!("only a limit on Redis has a key in text");
            };
            let decision = remote.limiter.reserve(&due.key, due.cost, max_wait).await;
            grants.push(decision.map_err(|denied| (due.limit, denied))?);
        }
        if let Some(delay) = grants
            .iter()
            .map(Grant::delay)
            .max()
            .filter(|delay| !delay.is_zero())
        {
            tokio::time::sleep(delay).await;
        }
        Ok(grants)
    }
}
