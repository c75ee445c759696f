//! Whether a connection works and why not, for its owner, `metrics` and `tracing`.

use crate::error::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct Health {
    /// The limits on this connection, which label its metrics.
    limits: Vec<String>,
    /// `None` until the first dial has ended.
    is_connected: Option<bool>,
    pub last_error: Option<Error>,
}

impl Health {
    pub fn add_limit(&mut self, name: &str) {
        if !self.limits.iter().any(|limit| limit == name) {
            self.limits.push(name.to_owned());
        }
        self.set_gauges();
    }

    pub fn set_connected(&mut self, is_connected: bool) {
        if self.is_connected.replace(is_connected) == Some(is_connected) {
            return;
        }
        self.set_gauges();
        #[cfg(feature = "tracing")]
        match (is_connected, &self.last_error) {
            (false, Some(error)) => {
                tracing::warn!(limits = ?self.limits, %error, "deciding without Redis");
            }
            (true, Some(_)) => tracing::info!(limits = ?self.limits, "Redis is back"),
            _ => {}
        }
    }

    fn set_gauges(&self) {
        #[cfg(feature = "metrics")]
        for limit in &self.limits {
            let gauge = metrics::gauge!("tickgate_redis_connected", "limit" => limit.clone());
            gauge.set(u8::from(self.is_connected == Some(true)));
        }
    }

    /// Records it as the last error, and returns it in this crate's terms.
    pub fn record(&mut self, error: redis::RedisError) -> Error {
        #[cfg(feature = "metrics")]
        for limit in &self.limits {
            let kind = match error.code() {
                _ if error.is_timeout() => "timeout",
                Some(code) => code,
                None => error.category(),
            };
            let labels = [("limit", limit.clone()), ("kind", kind.to_owned())];
            metrics::counter!("tickgate_redis_errors_total", &labels).increment(1);
        }
        self.last_error.insert(unusable(error)).clone()
    }
}

pub(super) fn unusable(error: redis::RedisError) -> Error {
    let message = format!("cannot use the Redis server: {error}");
    Error::new(ErrorKind::Redis, message).caused_by(error)
}
