//! What an algorithm is told about permits that are given back.

use std::num::NonZeroU32;

use super::state::State;
use crate::time::Nanos;

/// A limit's last change to another period.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeriodChange {
    pub at: Nanos,
    pub old_period: Nanos,
    /// Permits that were used before this time may have come back under an earlier period.
    pub counted_from: Nanos,
}

/// Permits on their way back. An algorithm returns what it can, and leaves the refund open if
/// later reservations are in the way, so that it is tried again when one of those is cancelled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refund {
    /// The permits to give back.
    pub amount: u64,
    /// The permits that the grant took.
    pub cost: u64,
    /// When the grant was decided.
    pub decided: Nanos,
    /// When its permits could be used.
    pub start: Nanos,
    /// When they would all have come back by themselves, under the policy of the time.
    pub end: Nanos,
    /// The state that the grant was booked on, unless that was under another policy.
    pub before: Option<State>,
    /// Names the rule that `before` is in.
    pub layout: NonZeroU32,
    /// The limit's last change of period, if it has had one.
    pub change: Option<PeriodChange>,
    /// How much has come back so far, in the algorithm's own units.
    pub returned: u64,
    /// Whether it must be kept, to be tried again or to tell others of its gap.
    pub is_open: bool,
    /// Whether it has been tried before.
    pub is_retry: bool,
    /// The limiter's count of resets and open refunds when the grant was decided.
    pub epoch_when_decided: u32,
    /// That count once this refund had been asked for.
    pub epoch_when_asked: u32,
    /// How much other open refunds have returned to a bucket since the grant was decided.
    pub gaps: u64,
}

impl Refund {
    /// Whether this refund's grant was decided before `other` was asked for. The counts wrap.
    pub fn was_decided_before(&self, other: &Self) -> bool {
        let since = other.epoch_when_asked.wrapping_sub(self.epoch_when_decided);
        since.cast_signed() > 0
    }

    /// The change of period that carried these permits over, if there was one.
    pub(super) fn carried_by(&self) -> Option<PeriodChange> {
        self.change.filter(|change| self.decided <= change.at)
    }

    /// The time whose window holds the permits, or `None` if they have come back by themselves.
    pub(super) fn counted_at(&self, now: Nanos) -> Option<Nanos> {
        match self.carried_by() {
            None => (self.end > now).then_some(self.start),
            Some(change) => (self.end > change.at && self.start >= change.counted_from)
                .then_some(self.start.max(change.at)),
        }
    }

    /// Takes what is still owed out of a window's count.
    pub(super) fn take_from(&mut self, count: &mut u64) {
        *count = count.saturating_sub(self.amount - self.returned);
        self.returned = self.amount;
    }
}
