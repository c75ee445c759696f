//! A look at a limit that is paused, or has callers waiting.

use super::{Intent, View, wait_of};
use crate::algorithm::{Request, Rule, Standing};
use crate::decision::{Decision, Denied, Grant};
use crate::hold::Hold;
use crate::state::Step;
use crate::sync::MutexGuard;
use crate::time::Nanos;

impl View<'_> {
    #[inline]
    pub fn hold(self) -> Hold {
        if self.seen.is_held() {
            self.gate.shared.holds.get(self.gate.index)
        } else {
            Hold::default()
        }
    }

    pub fn change_hold<D>(
        self,
        _desk: &MutexGuard<'_, D>,
        change: impl FnOnce(Self, &mut Hold),
    ) -> Step<()> {
        let mut hold = self.hold();
        change(self, &mut hold);
        let is_held = !hold.is_over(self.now);
        if is_held {
            self.gate.shared.holds.set(self.gate.index, hold);
        }
        if is_held == self.seen.is_held() {
            Step::Leave(())
        } else {
            Step::Swap(self.seen.with_held(is_held), ())
        }
    }

    /// Clears the flag of a pause that has run out, unless that would mean waiting for the lock.
    #[inline]
    pub fn drop_finished_hold(self) -> bool {
        let is_finished = || self.seen.is_held() && self.hold().is_over(self.now);
        is_finished()
            && self.gate.shared.desk.queues.try_lock().is_ok_and(|_desk| {
                is_finished() && self.gate.word.swap(self.seen, self.seen.with_held(false))
            })
    }

    /// The answer for a caller who is not in the queue.
    #[inline]
    pub fn decide(self, request: Request, intent: Intent) -> Step<Decision> {
        if self.seen.is_held() {
            self.decide_under(self.hold(), request, intent)
        } else {
            self.rule_on(request, intent)
        }
    }

    pub fn decide_under(self, hold: Hold, request: Request, intent: Intent) -> Step<Decision> {
        if hold.is_over(self.now) || request.cost > self.terms.policy.max_cost() {
            return self.rule_on(request, intent);
        }
        self.decide_later(hold, request, intent)
            .unwrap_or(Step::Again)
    }

    /// Decides as of the end of the pause, and behind the queue.
    fn decide_later(self, hold: Hold, request: Request, intent: Intent) -> Option<Step<Decision>> {
        let later = Self {
            now: hold.paused_until.max(self.now),
            ..self
        };
        let pause = later.now.since(self.now);
        let until_new = pause + later.standing()?.reset_after();
        if request.cost == 0 {
            return Some(Step::Leave(Ok(
                self.unbooked(Standing::whole(0, until_new), 0)
            )));
        }
        let refuse = |wait| Some(Step::Leave(Err(Denied::new(0, until_new, Some(wait)))));
        if hold.queued > 0 {
            return refuse(pause + later.time_behind(hold.queued, request.cost)?);
        }
        let max_wait = request.max_wait.min(self.rule.horizon());
        let start = pause + wait_of(later.peek_at(later.now, request.cost, Nanos::ZERO)?);
        let wait = match wait_of(later.peek_at(later.now, request.cost, Nanos::MAX)?) {
            Nanos::ZERO => start.since(max_wait),
            overflow => start.since(max_wait).max(pause + overflow),
        };
        if wait > Nanos::ZERO {
            return refuse(wait);
        }
        self.gate.shared.ledger.note_reservation();
        let step = later.rule_on(
            Request {
                max_wait,
                ..request
            },
            intent,
        );
        Some(step.map(|decision| {
            decision.map(|grant| Grant {
                standing: Standing::whole(0, pause + grant.standing.reset_after()),
                delay: start.0,
                ..grant
            })
        }))
    }

    /// The least time until `cost` passes, if `queued` permits go first in calls of unknown size.
    /// It is exact for a bucket.
    pub fn time_behind(self, queued: u64, cost: u64) -> Option<Nanos> {
        let wait_for = |cost| Some(wait_of(self.peek_at(self.now, cost, Nanos::ZERO)?));
        let Some(rate) = self.terms.policy.rate() else {
            return Some(Nanos::ZERO);
        };
        let total = queued.saturating_add(cost);
        Some(match self.rule {
            Rule::Bucket(bucket) => bucket.time_behind(self.seen.state(), self.now, queued, cost),
            _ => {
                let periods =
                    total.saturating_sub(self.standing()?.remaining() + 1) / rate.amount();
                wait_for(cost)?.max(wait_for(1)? + rate.nanos().times(periods))
            }
        })
    }
}
