//! What an upstream or an operator asks of a limit: a pause, a lower level, or a reset.

use std::time::Duration;

use super::handle::Handle;
use crate::algorithm::Usage;
use crate::engine::{Hold, Snapshot, Step};
use crate::sync::lock;
use crate::time::Nanos;

impl Handle<'_> {
    /// As [`Limiter::pause_for`](crate::Limiter::pause_for).
    pub fn pause_for(&self, duration: Duration) {
        if duration.is_zero() {
            return;
        }
        let (shared, key) = (self.shared(), self.key());
        let mut queues = lock(&shared.queues);
        // The hold is written before the flag, so that a decision that sees the flag finds it.
        self.adjust(|snapshot| {
            let hold = shared.holds.get(key);
            let paused_until = (snapshot.now + duration.into())
                .min(Nanos::MAX)
                .max(hold.paused_until);
            let forget_at = paused_until + snapshot.rule().bounds().refill;
            let hold = Hold {
                paused_until,
                forget_at,
                ..hold
            };
            queues.set_hold(&shared.holds, key, hold, snapshot.now);
            snapshot.set_held(true)
        });
    }

    /// As [`Limiter::lower_to`](crate::Limiter::lower_to).
    pub fn lower_to(&self, remaining: u64) {
        self.adjust(|snapshot| Self::lower(snapshot, remaining));
    }

    pub(crate) fn lower(snapshot: &Snapshot<'_>, remaining: u64) -> Step<()> {
        if snapshot.rule().is_leaky_bucket() || snapshot.config.metered.is_none() {
            return Step::Return(());
        }
        let excess = snapshot.remaining().permits.saturating_sub(remaining);
        snapshot.take(excess)
    }

    /// As [`Limiter::reset`](crate::Limiter::reset).
    pub fn reset(&self) {
        let (shared, key) = (self.shared(), self.key());
        let mut records = shared.refunds.lock(key);
        let emptied = self.update(|snapshot| match snapshot.remaining().reset_after {
            Nanos::ZERO => Step::Return(None),
            busy_for => snapshot.edit(|usage| {
                *usage = Usage::default();
                // A bucket takes earlier grants back after a reset too. For the others, the epoch
                // rises between the word's load and its swap, and a grant reads it between its
                // own. So exactly the grants that are booked after the reset have the new one.
                let epoch = (!snapshot.rule().is_bucket()).then(|| shared.refunds.advance_epoch());
                Some((snapshot.now, busy_for, epoch))
            }),
        });
        if let Some((now, busy_for, epoch)) = emptied {
            let record = records.keep(key, now, now + busy_for);
            record.reset = epoch;
            record.open.clear();
        }
        let mut queues = lock(&shared.queues);
        let hold = Hold {
            paused_until: Nanos::ZERO,
            forget_at: Nanos::ZERO,
            ..shared.holds.get(key)
        };
        queues.set_hold(&shared.holds, key, hold, Nanos::ZERO);
        drop((queues, records));
        shared.wake(key);
    }
}
