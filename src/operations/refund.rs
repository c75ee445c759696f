//! Giving permits back, and correcting an estimate.

use std::num::NonZeroU32;

use super::handle::Handle;
use super::held::{drop_finished_hold, wait_for};
use crate::algorithm::{Refund, Request, Usage};
use crate::decision::Grant;
use crate::engine::{Snapshot, Step};
use crate::time::Nanos;

/// Refunds that are still open, in order of booking, each with the layout of its `before` state.
type Open = Vec<(Refund, NonZeroU32)>;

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

    #[inline(never)]
    fn give_back(&self, grant: &Grant, amount: u64) {
        let may_be_bucket = self.shared().configs.current().rule.is_bucket();
        let add_back = |snapshot: &Snapshot<'_>| {
            // A pause that is over must not take these permits for a burst saved up during it.
            if snapshot.is_held()
                && drop_finished_hold(snapshot, snapshot.shared.holds.get(snapshot.key))
            {
                return Step::Retry;
            }
            // A refund left open since the grant may be waiting for it, or may have left a gap.
            let is_alone = grant.receipt.epoch() == snapshot.shared.refunds.epoch();
            let bucket = snapshot.rule().as_bucket().filter(|_| is_alone);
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
        let (key, receipt) = (self.key(), grant.receipt);
        let mut records = self.shared().refunds.lock(key);
        let outcome = self.adjust(|snapshot| {
            let now = snapshot.now;
            let mut refund = Refund {
                amount,
                cost: grant.cost,
                decided: receipt.decided,
                start: receipt.decided + grant.delay,
                end: receipt.decided + grant.remaining.reset_after,
                before: Some(receipt.before),
                change: None,
                returned: 0,
                is_open: true,
                is_retry: false,
                epoch_when_decided: receipt.epoch(),
                epoch_when_asked: snapshot.shared.refunds.epoch().wrapping_add(1),
                gaps: 0,
            };
            let is_void = !snapshot.rule().is_bucket()
                && records.was_reset(key, receipt.epoch(), refund.end <= now);
            let remaining = snapshot.remaining();
            if is_void || remaining.is_idle() {
                return Step::Return(None);
            }
            let record = records
                .by_key
                .get(&key)
                .filter(|record| record.expires > now);
            let earlier = record.map_or(&[][..], |record| &record.open);
            let expires = now + remaining.reset_after;
            snapshot.edit(|usage| {
                let before = usage.state;
                refund.gaps = gaps_since(&refund, earlier);
                apply(snapshot, usage, &mut refund, receipt.layout());
                // Only a change to the state can have uncovered earlier refunds.
                let open = (usage.state != before || record.is_none()).then(|| {
                    let mut open = earlier.to_vec();
                    insert(&mut open, refund, receipt.layout());
                    apply_all(snapshot, usage, &mut open);
                    open
                });
                let is_bucket = snapshot.rule().is_bucket();
                Some((refund, open, now, expires, is_bucket, snapshot.is_held()))
            })
        });
        let Some((refund, open, now, expires, is_bucket, is_held)) = outcome else {
            return false;
        };
        // Sends the grants that are out now through this lock, so that they retry what is open.
        if is_bucket
            && open
                .as_ref()
                .map_or(refund.is_open, |open| !open.is_empty())
        {
            self.shared().refunds.advance_epoch();
        }
        match open {
            Some(open) if open.is_empty() => {
                if let Some(record) = records.by_key.get_mut(&key) {
                    record.open = open;
                }
            }
            Some(open) => records.keep(key, now, expires).open = open,
            None => insert(
                &mut records.keep(key, now, expires).open,
                refund,
                receipt.layout(),
            ),
        }
        is_held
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

fn apply(snapshot: &Snapshot<'_>, usage: &mut Usage, refund: &mut Refund, layout: NonZeroU32) {
    refund.before = refund.before.filter(|_| layout == snapshot.config.layout);
    refund.change = snapshot.change();
    snapshot.rule().refund(usage, snapshot.now, refund);
    refund.is_retry = true;
}

/// How much the `open` refunds have returned since the grant of `refund` was decided.
fn gaps_since(refund: &Refund, open: &[(Refund, NonZeroU32)]) -> u64 {
    open.iter()
        .filter(|(other, _)| other.is_open && refund.was_decided_before(other))
        .fold(0, |sum, (other, _)| sum.saturating_add(other.returned))
}

fn insert(open: &mut Open, refund: Refund, layout: NonZeroU32) {
    if refund.is_open {
        let order = |refund: &Refund| (refund.end, refund.before);
        let index = open.partition_point(|(other, _)| order(other) <= order(&refund));
        open.insert(index, (refund, layout));
    }
}

/// Tries the open refunds again, latest booking first, until none gives back any more.
fn apply_all(snapshot: &Snapshot<'_>, usage: &mut Usage, open: &mut Open) {
    loop {
        let before = usage.state;
        // Few refunds leave gaps, so a copy of those keeps a pass linear.
        let with_gaps = |open: &Open| -> Open {
            let has_gap = |(refund, _): &&(Refund, _)| refund.returned > 0 && refund.is_open;
            let is_bucket = snapshot.rule().is_bucket();
            let open = if is_bucket { &open[..] } else { &[] };
            open.iter().filter(has_gap).copied().collect()
        };
        let mut gaps = with_gaps(open);
        for index in (0..open.len()).rev() {
            let (refund, layout) = &mut open[index];
            let returned = refund.returned;
            refund.gaps = gaps_since(refund, &gaps).saturating_sub(returned);
            apply(snapshot, usage, refund, *layout);
            let has_gap = refund.is_open && refund.returned > 0;
            if (returned > 0 && !has_gap) || (has_gap && refund.returned != returned) {
                gaps = with_gaps(open);
            }
        }
        open.retain(|(refund, _)| refund.is_open);
        if usage.state == before {
            return;
        }
    }
}
