//! Counters and events. They name the limit and the outcome, and never a key or an address.

use std::sync::Once;
#[cfg(feature = "metrics")]
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::gate::Gate;
use super::key::Key;
use super::limit::Part;

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Admitted,
    Delayed,
    Refused,
    WouldRefuse,
    NoPeer,
}

#[cfg(any(feature = "metrics", feature = "tracing"))]
const OUTCOMES: [&str; 5] = ["admitted", "delayed", "refused", "would_refuse", "no_peer"];

const NO_PEER: &str = "tickgate: a request has no peer address, so it gets a 500. With axum, serve \
    `app.into_make_service_with_connect_info::<SocketAddr>()`; with tonic, turn on tickgate's feature \
    `tonic`; behind a proxy on a Unix socket, call `trusted_unix_socket`; otherwise insert the peer's \
    `SocketAddr` into each request's extensions.";

/// Reports for one limit.
pub(super) struct Reporter {
    /// A counter's key for each outcome. Building one allocates, so they are built once.
    #[cfg(feature = "metrics")]
    counters: [metrics::Key; 5],
    /// How many evictions have been reported. It orders nothing.
    #[cfg(feature = "metrics")]
    evictions: AtomicU64,
}

#[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
impl Reporter {
    pub fn new(part: &Part) -> Self {
        match &part.gate {
            #[cfg(feature = "redis")]
            Gate::Redis(limiter) => limiter.connection().add_limit(part.name),
            #[cfg(feature = "redis")]
            Gate::RedisCalls(limiter) => limiter.connection().add_limit(part.name),
            Gate::Whole(_) | Gate::Keyed(_) | Gate::Sharded(_) | Gate::Calls(_) => {}
        }
        Self {
            #[cfg(feature = "metrics")]
            counters: OUTCOMES.map(|outcome| {
                let labels = [("limit", part.name), ("outcome", outcome)];
                metrics::Key::from_parts("tickgate_requests_total", &labels)
            }),
            #[cfg(feature = "metrics")]
            evictions: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn report(&self, part: &Part, outcome: Outcome) {
        if let Outcome::NoPeer = outcome {
            // Whatever the logging, because nothing works until this is fixed.
            static TOLD: Once = Once::new();
            TOLD.call_once(|| eprintln!("{NO_PEER}"));
        }
        #[cfg(feature = "metrics")]
        {
            static METADATA: metrics::Metadata<'_> =
                metrics::Metadata::new(module_path!(), metrics::Level::INFO, Some(module_path!()));
            let key = &self.counters[outcome as usize];
            metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA))
                .increment(1);
        }
        #[cfg(feature = "tracing")]
        match (outcome, part.name, OUTCOMES[outcome as usize]) {
            (Outcome::Admitted, ..) => {}
            (Outcome::NoPeer, limit, outcome) => tracing::error!(limit, outcome, "{NO_PEER}"),
            (_, limit, outcome) => {
                tracing::debug!(limit, outcome, "a request was over its rate limit")
            }
        }
    }

    /// Reports the evictions in the limit's table, if there are new ones. Counting them reads
    /// several cache lines, so only one key in 16 does it. A flood has plenty of those.
    #[inline]
    pub fn report_evictions(&self, part: &Part, key: &Key) {
        #[cfg(feature = "metrics")]
        if let Gate::Keyed(limiter) = &part.gate
            && (key.hash() >> 20).is_multiple_of(16)
            && let evictions = limiter.table().evictions()
            && evictions > self.evictions.load(Relaxed)
        {
            let new = evictions.saturating_sub(self.evictions.fetch_max(evictions, Relaxed));
            metrics::counter!("tickgate_evictions_total", "limit" => part.name).increment(new);
        }
    }
}
