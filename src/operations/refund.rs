//! Giving permits back, and correcting an estimate.

use super::handle::Handle;
use super::held::{drop_finished_hold, wait_for};
use crate::algorithm::{Refund, Request, Usage};
use crate::decision::Grant;
use crate::engine::{Snapshot, Step};
use crate::time::Nanos;

/// What a refund under the lock has done to a limit, for the key's record.
struct Applied {
    refund: Refund,
    /// The key's open refunds after all were tried again, or `None` if none was.
    still_open: Option<Vec<Refund>>,
    now: Nanos,
    /// When the limit would have been idle without the refund.
    expires: Nanos,
    is_bucket: bool,
    is_held: bool,
}

impl Handle<'_> {
    /// As [`Limiter::refund`](crate::Limiter::refund). Another key's grant gives nothing.
    #[inline]
    pub fn refund(&self, grant: Grant) {
        self.settle(grant, 0);
    }

    /// As [`Limiter::settle`](crate::Limiter::settle). Another key's grant changes nothing.
    #[inline]
    pub fn settle(&self, grant: Grant, true_cost: u64) {
        if grant.receipt.owner != self.owner() {
            return;
        }
        match grant.cost.checked_sub(true_cost) {
            Some(0) => {}
            Some(amount) if self.add_back(grant.receipt.epoch(), amount) => {}
            Some(amount) => self.give_back(&grant, amount),
            None => self.overdraw(true_cost - grant.cost),
        }
    }

    /// The usual refund on a bucket, which is one compare-and-swap. Tells whether this was one.
    fn add_back(&self, epoch: u32, amount: u64) -> bool {
        let Some(cell) = self.place.cell().filter(|_| self.policy.is_none()) else {
            return false;
        };
        cell.change_in_word(
            #[inline(always)]
            |config, state| {
                let bucket = config
                    .rule
                    .as_bucket()
                    .filter(|_| epoch == cell.shared.refunds.epoch())?;
                bucket.add_back(state, cell.shared.clock.read(), amount)
            },
        )
    }

    /// Any refund at all. A bucket is first tried with no lock.
    #[inline(never)]
    fn give_back(&self, grant: &Grant, amount: u64) {
        let may_be_bucket = self.shared().configs.current().rule.is_bucket();
        let add_back = |snapshot: &Snapshot<'_>| {
            // A bucket resumes from a pause with no burst. If the hold of a pause that is over
            // stayed, it would drop these permits as if they had been saved up during it.
            if snapshot.is_held()
                && drop_finished_hold(snapshot, snapshot.shared.holds.get(snapshot.key))
            {
                return Step::Retry;
            }
            // A refund left open since the grant may be waiting for it, or may have left a gap.
            let has_no_open_refund = grant.receipt.epoch() == snapshot.shared.refunds.epoch();
            let bucket = snapshot.rule().as_bucket().filter(|_| has_no_open_refund);
            match bucket.and_then(|bucket| bucket.add_back(snapshot.state, snapshot.now, amount)) {
                Some(state) if state == snapshot.state => Step::Return(Some(false)),
                Some(state) => snapshot.set_state(state).map(|()| Some(snapshot.is_held())),
                None => Step::Return(None),
            }
        };
        let added_back = may_be_bucket.then(|| self.adjust(add_back)).flatten();
        // A waiter sets the held flag before it looks at the permits. So either it sees these, or
        // the swap that returned them saw the flag.
        if added_back.unwrap_or_else(|| self.give_back_under_lock(grant, amount)) {
            self.shared().wake(self.key());
        }
    }

    /// For a window or a log, whose refund must not race with a reset, and for a bucket that may
    /// have reservations ahead. Tells whether the limit is held.
    #[inline(never)]
    fn give_back_under_lock(&self, grant: &Grant, amount: u64) -> bool {
        let (refunds, key) = (&self.shared().refunds, self.key());
        let mut records = refunds.lock(key);
        if grant.receipt.epoch() == refunds.epoch()
            && !records.by_key.contains_key(&key)
            && self.give_back_in_word(grant, amount)
        {
            return false;
        }
        let applied = self.adjust(|snapshot| {
            let (now, is_bucket) = (snapshot.now, snapshot.rule().is_bucket());
            let mut refund = refund_of(grant, amount, refunds.epoch());
            let is_void =
                !is_bucket && records.was_reset(key, grant.receipt.epoch(), refund.end <= now);
            let remaining = snapshot.remaining();
            if is_void || remaining.is_idle() {
                return Step::Return(None);
            }
            let record = records
                .by_key
                .get(&key)
                .filter(|record| record.expires > now);
            let earlier = record.map_or(&[][..], |record| &record.open);
            snapshot.edit(|usage| {
                let before = usage.state;
                refund.gaps = gaps_since(&refund, earlier);
                apply(snapshot, usage, &mut refund);
                // Only a change to the state can have uncovered earlier refunds.
                let still_open = (usage.state != before || record.is_none()).then(|| {
                    let mut open = earlier.to_vec();
                    insert_if_open(&mut open, refund);
                    retry_all(snapshot, usage, &mut open);
                    open
                });
                Some(Applied {
                    refund,
                    still_open,
                    now,
                    expires: now + remaining.reset_after,
                    is_bucket,
                    is_held: snapshot.is_held(),
                })
            })
        });
        let Some(applied) = applied else {
            return false;
        };
        let leaves_any_open = match &applied.still_open {
            Some(open) => !open.is_empty(),
            None => applied.refund.is_open,
        };
        if leaves_any_open {
            if applied.is_bucket {
                // The refunds of grants that are out now must come through this lock, so that they
                // retry the open ones.
                refunds.advance_epoch();
            }
            let record = records.keep(key, applied.now, applied.expires);
            match applied.still_open {
                Some(open) => record.open = open,
                None => insert_if_open(&mut record.open, applied.refund),
            }
        } else if let (Some(none), Some(record)) =
            (applied.still_open, records.by_key.get_mut(&key))
        {
            record.open = none;
        }
        applied.is_held
    }

    /// The usual refund on a window, for a key that has not been reset and has no refund open.
    /// Tells whether this was one. The caller holds the lock, so that no reset comes in between.
    fn give_back_in_word(&self, grant: &Grant, amount: u64) -> bool {
        let Some(cell) = self.place.cell().filter(|_| self.policy.is_none()) else {
            return false;
        };
        cell.change_in_word(|config, state| {
            if !config.rule.has_counts() || config.layout != grant.receipt.layout() {
                return None;
            }
            let (mut usage, mut refund) = (
                Usage::from(state),
                refund_of(grant, amount, grant.receipt.epoch()),
            );
            refund.change = config.change;
            config
                .rule
                .refund(&mut usage, cell.shared.clock.read(), &mut refund);
            (!refund.is_open).then_some(usage.state)
        })
    }

    /// Takes `excess` permits that were used without being booked.
    fn overdraw(&self, excess: u64) {
        // A window or a log books them as if they were used as fast as the policy allows: what is
        // there now, then whole allowances, of which only the last needs writing down, then the rest.
        let (taken, bounds) = self.adjust(|snapshot| {
            let bounds = *snapshot.rule().bounds();
            if let Some(bucket) = snapshot.rule().as_bucket() {
                let state = bucket.overdraw(snapshot.state, snapshot.now, excess);
                return snapshot.set_state(state).map(|()| (excess, bounds));
            }
            let cost = excess.min(snapshot.remaining().permits);
            snapshot.take(cost).map(|()| (cost, bounds))
        });
        let left = excess - taken;
        if let Some(skipped) = (left / bounds.max_cost).checked_sub(1) {
            self.book_regardless(bounds.max_cost, skipped);
        }
        if !left.is_multiple_of(bounds.max_cost) {
            self.book_regardless(left % bounds.max_cost, 0);
        }
    }

    /// Books `cost` that many periods after it first fits, or as far ahead as the rule can book.
    fn book_regardless(&self, cost: u64, periods: u64) {
        self.adjust(|snapshot| {
            let request = Request::now(cost);
            let (rule, now) = (snapshot.rule(), snapshot.now);
            let start = rule.after_periods(now + wait_for(snapshot, request), periods);
            let later = snapshot.at(start.min(now + rule.bounds().max_delay).min(Nanos::MAX));
            later.take(cost)
        });
    }
}

/// The refund of `amount` from `grant`, asked for while the limiter's refund epoch is `epoch`.
fn refund_of(grant: &Grant, amount: u64, epoch: u32) -> Refund {
    let receipt = grant.receipt;
    Refund {
        amount,
        cost: grant.cost,
        decided: receipt.decided,
        start: receipt.decided + grant.delay,
        end: receipt.decided + grant.remaining.reset_after,
        before: Some(receipt.before),
        layout: receipt.layout(),
        change: None,
        returned: 0,
        is_open: true,
        is_retry: false,
        epoch_when_decided: receipt.epoch(),
        epoch_when_asked: epoch.wrapping_add(1),
        gaps: 0,
    }
}

fn apply(snapshot: &Snapshot<'_>, usage: &mut Usage, refund: &mut Refund) {
    if refund.layout != snapshot.config.layout {
        refund.before = None;
    }
    refund.change = snapshot.change();
    snapshot.rule().refund(usage, snapshot.now, refund);
    refund.is_retry = true;
}

/// How much the `open` refunds have returned since the grant of `refund` was decided.
fn gaps_since(refund: &Refund, open: &[Refund]) -> u64 {
    open.iter()
        .filter(|other| refund.was_decided_before(other))
        .fold(0, |sum, other| sum.saturating_add(other.returned))
}

/// Keeps `open` in order of booking.
fn insert_if_open(open: &mut Vec<Refund>, refund: Refund) {
    if refund.is_open {
        let order = |refund: &Refund| (refund.end, refund.before);
        let index = open.partition_point(|other| order(other) <= order(&refund));
        open.insert(index, refund);
    }
}

/// Tries the open refunds again, latest booking first, until none gives back any more.
fn retry_all(snapshot: &Snapshot<'_>, usage: &mut Usage, open: &mut Vec<Refund>) {
    let is_bucket = snapshot.rule().is_bucket();
    let gap_of = |refund: &Refund| refund.returned * u64::from(is_bucket && refund.is_open);
    // Few refunds leave gaps, so a copy of those keeps a pass linear.
    let those_with_gaps = |open: &[Refund]| -> Vec<Refund> {
        open.iter()
            .filter(|refund| gap_of(refund) > 0)
            .copied()
            .collect()
    };
    loop {
        let (before, mut with_gaps) = (usage.state, those_with_gaps(open));
        for index in (0..open.len()).rev() {
            let refund = &mut open[index];
            let own_gap = gap_of(refund);
            refund.gaps = gaps_since(refund, &with_gaps).saturating_sub(own_gap);
            apply(snapshot, usage, refund);
            if gap_of(refund) != own_gap {
                with_gaps = those_with_gaps(open);
            }
        }
        open.retain(|refund| refund.is_open);
        if usage.state == before {
            return;
        }
    }
}
