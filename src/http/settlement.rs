//! Correcting a request's charges after it was admitted.

use std::fmt;
use std::sync::Arc;

use http::Extensions;

use super::gate::Charge;
use super::head::ResponseHead;
use super::limit::Part;
use crate::decision::Grant;
use crate::sync::{Mutex, lock};

/// A charge that can still be corrected, once.
pub(super) struct OpenCharge {
    part: Arc<Part>,
    charge: Charge,
    grant: Mutex<Option<Grant>>,
}

impl OpenCharge {
    pub fn new(part: Arc<Part>, charge: Charge, grant: Grant) -> Self {
        Self {
            part,
            charge,
            grant: Mutex::new(Some(grant)),
        }
    }

    /// Tells whether it was still open.
    fn settle(&self, true_cost: u64) -> bool {
        let grant = lock(&self.grant).take();
        grant
            .map(|grant| self.part.gate.settle(&self.charge, grant, true_cost))
            .is_some()
    }

    /// Refunds it if its limit does not count this response. Returns the limit's name and the
    /// permits that came back.
    pub fn refund_unless_counted(
        &self,
        response: &ResponseHead<'_>,
    ) -> Option<(&'static str, u64)> {
        let counts = self.part.counts.as_ref()?;
        (!counts(response) && self.settle(0)).then_some((self.part.name, self.charge.cost))
    }
}

/// Lets a handler replace a request's estimated cost with the true one.
///
/// A layer that has a limit [`settled_by_handler`](super::Limit::settled_by_handler) puts one in
/// the extensions of every request that it lets through. It can be cloned and kept, for example in
/// a stream that is the response's body. If nobody settles, the estimate stands.
///
/// ```
/// use axum::Extension;
/// use tickgate::http::Settlement;
///
/// async fn complete(Extension(settlement): Extension<Settlement>) -> &'static str {
///     let answer = "four words in all";
///     settlement.settle("tokens", answer.split(' ').count() as u64);
///     answer
/// }
/// ```
#[derive(Clone, Default)]
pub struct Settlement(Vec<Arc<OpenCharge>>);

impl Settlement {
    /// Corrects the charge on the limit with this name. A lower true cost is refunded, and a higher
    /// one is charged even if that leaves the key in debt. It does not wait for Redis.
    ///
    /// Returns false if there was nothing to settle: no such limit charged this request, or it has
    /// been settled already.
    pub fn settle(&self, limit: &str, true_cost: u64) -> bool {
        let named = self.0.iter().filter(|open| open.part.limit_name == limit);
        named.filter(|open| open.settle(true_cost)).count() > 0
    }

    /// Adds a layer's charges to those of the layers outside it.
    pub(super) fn attach(extensions: &mut Extensions, charges: &[Arc<OpenCharge>]) {
        let settled = charges.iter().filter(|open| open.part.is_settled);
        extensions
            .get_or_insert_default::<Self>()
            .0
            .extend(settled.cloned());
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits: Vec<_> = self.0.iter().map(|open| open.part.name).collect();
        f.debug_tuple("Settlement").field(&limits).finish()
    }
}
