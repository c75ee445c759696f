//! Waiting for permits on Redis.
//!
//! This instance's callers for a key queue here, uncharged. The first of them asks the server ten
//! times a second, so it notices other instances' refunds, resets and pauses.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::handle::{RedisHandle, Unclaimed, booking_of};
use super::operation::Code;
use crate::algorithm::Remaining;
use crate::decision::{Denied, Grant, Reason};
use crate::time::Nanos;

/// Permits that come within this time are reserved, so that timers and round trips cost no rate.
const SOON: Duration = Duration::from_millis(20);
pub(super) const ASK_EVERY: Duration = Duration::from_millis(100);

impl RedisHandle<'_> {
    /// Waits until the key has `cost` permits, and takes them. Dropping the future costs nothing.
    ///
    /// This instance's callers are served in order. One that other instances have overtaken
    /// reserves its permits, so a large cost is not starved by small ones.
    ///
    /// # Errors
    ///
    /// If the cost can never pass.
    pub async fn acquire(&self, cost: u64) -> Result<Grant, Denied> {
        self.acquire_within(cost, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// If the cost can never pass, and as soon as the wait is known to be longer than `max_wait`.
    pub async fn acquire_within(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        let (clock, turns) = (&self.limit.client.clock, &self.limit.turns);
        let deadline = clock.read() + max_wait.into();
        let is_simple = cost == 0 || cost > self.policy().max_cost();
        let (mut turn, mut due, mut needs_true_wait) = (None, None, false);
        let mut must_queue = turns.has_waiters(self.hash) && !is_simple;
        loop {
            let left = Duration::from(deadline.since(clock.read()));
            if must_queue && turn.is_none() {
                let Ok(first) = timeout(left, turns.wait(self.hash)).await else {
                    let queued = Denied::new(Reason::Queued, ASK_EVERY.into(), Remaining::NONE);
                    return Err(self.peek(cost).await.err().unwrap_or(queued));
                };
                turn = Some(first);
                continue;
            }
            let ahead = if std::mem::take(&mut needs_true_wait) {
                Duration::ZERO
            } else if due.is_some_and(|due| clock.read() > due) {
                // Other instances have overtaken this caller.
                left
            } else {
                left.min(SOON)
            };
            let mut denied = match self.reserve(cost, ahead).await {
                Ok(grant) => match self.wait_out(grant, || turn = None).await {
                    Some(grant) => return Ok(grant),
                    None => {
                        due = None;
                        continue;
                    }
                },
                Err(denied) => denied,
            };
            let Some(wait) = denied.retry_after() else {
                return Err(denied);
            };
            if wait > left {
                denied.wait = denied.wait + ahead.into();
                return Err(denied);
            }
            // The permits are as a rule `ahead` further off than the wait. But a full leaky bucket
            // and an outage refuse whatever `ahead` is, so only a call without it can tell.
            if wait > left - ahead {
                needs_true_wait = true;
                continue;
            }
            if std::mem::replace(&mut must_queue, true) {
                due.get_or_insert(clock.read() + (wait + SOON).into());
                sleep(wait.min(ASK_EVERY)).await;
            }
        }
    }

    /// Sleeps until a reservation starts, and lets the next caller ask once that is soon. If the
    /// key is paused, reset or given another policy before then, it cancels the reservation.
    async fn wait_out(&self, grant: Grant, let_next_ask: impl FnOnce()) -> Option<Grant> {
        if grant.delay == Nanos::ZERO {
            return Some(grant);
        }
        let (start, policy) = (Instant::now() + grant.delay(), self.policy());
        let epoch = (grant.receipt.owner == self.hash).then(|| booking_of(&grant).epoch);
        let reservation = Unclaimed::new(self, grant);
        while Instant::now() + SOON < start {
            sleep_until((start - SOON).min(Instant::now() + ASK_EVERY)).await;
            let Ok(look) = self.ask(self.operation(Code::Peek, 0, 0), true).await else {
                continue;
            };
            let is_paused = Instant::now() + look.reply.time().into() > start + SOON;
            if is_paused || Some(look.reply.booking.epoch) != epoch || self.policy() != policy {
                return None;
            }
        }
        let_next_ask();
        sleep_until(start).await;
        let mut grant = reservation.claim();
        if epoch.is_some() {
            grant.remaining.reset_after = grant.remaining.reset_after.since(grant.delay);
            grant.delay = Nanos::ZERO;
        }
        Some(grant)
    }
}
