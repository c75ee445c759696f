//! One look at a limit, and what each operation would make of it.

mod held;
mod log;

use crate::algorithm::{Algorithm, Booking, Refund, Request, Rule, Standing, State, Verdict};
use crate::decision::{Decision, Denied, Grant, Receipt};
use crate::gate::Gate;
use crate::state::{Packed, Step};
use crate::terms::Terms;
use crate::time::Nanos;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    Take,
    Peek,
}

/// A word's value, the terms that it is under, and a reading taken after it.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub gate: Gate<'a>,
    pub terms: &'a Terms,
    pub rule: &'a Rule,
    pub seen: Packed,
    pub now: Nanos,
}

impl View<'_> {
    /// By the rule that the state is in, even while the policy is `blocked` or `unlimited`.
    #[inline(always)]
    pub fn metered(self) -> Self {
        Self {
            rule: &self.terms.metered.1,
            ..self
        }
    }

    /// The rule's own answer, with no regard to a hold.
    #[inline]
    pub fn rule_on(self, request: Request, intent: Intent) -> Step<Decision> {
        match self.rule {
            Rule::Bucket(bucket) => self.apply_on_word(bucket, request, intent),
            Rule::FixedWindow(window) => self.apply_on_word(window, request, intent),
            Rule::SlidingWindow(window) => self.apply_on_word(window, request, intent),
            Rule::Log(log) => self.apply_on_ring(log, request, intent),
            Rule::Unlimited => Step::Leave(Ok(self.unbooked(Standing::ENDLESS, request.cost))),
            Rule::Blocked if request.cost == 0 => {
                Step::Leave(Ok(self.unbooked(Standing::EMPTY, 0)))
            }
            Rule::Blocked => Step::Leave(Err(Denied::new(0, Nanos::ZERO, None))),
        }
    }

    #[inline(always)]
    pub fn apply_on_word<A: Algorithm>(
        self,
        algorithm: &A,
        request: Request,
        intent: Intent,
    ) -> Step<Decision> {
        self.apply_to(
            algorithm,
            algorithm.unpack(self.seen.state(), self.now),
            request,
            intent,
        )
    }

    #[inline(always)]
    pub fn apply_to<A: Algorithm>(
        self,
        algorithm: &A,
        usage: A::Usage,
        request: Request,
        intent: Intent,
    ) -> Step<Decision> {
        self.carry_out(
            algorithm,
            usage,
            algorithm.decide(usage, request),
            request,
            intent,
        )
    }

    #[inline(always)]
    fn carry_out<A: Algorithm>(
        self,
        algorithm: &A,
        usage: A::Usage,
        verdict: Verdict<A::Usage>,
        request: Request,
        intent: Intent,
    ) -> Step<Decision> {
        let (booked, delay) = match verdict {
            Verdict::Free => return Step::Leave(Ok(self.unbooked(algorithm.standing(usage), 0))),
            Verdict::Refuse { wait } => {
                return Step::Leave(Err(Denied {
                    standing: algorithm.standing(usage),
                    wait,
                }));
            }
            Verdict::Book { booked, delay } => (booked, delay),
        };
        let standing = algorithm.standing(booked);
        if intent == Intent::Peek {
            return Step::Leave(Ok(Grant {
                delay,
                ..Grant::unbooked(standing, 0, 0)
            }));
        }
        let (gate, after) = (self.gate, algorithm.pack(booked));
        if delay > 0 {
            gate.shared.ledger.note_reservation();
        }
        let receipt = Receipt {
            owner: self.owner(),
            word: gate.number(),
            stamp: gate.shared.ledger.stamp(gate.key),
            booking: Booking {
                cost: request.cost,
                time: self.now,
                before: self.seen.state(),
                after,
            },
        };
        Step::Swap(
            self.seen.with_state(after),
            Ok(Grant {
                standing,
                delay,
                receipt,
            }),
        )
    }

    #[inline(always)]
    pub fn owner(self) -> u64 {
        self.gate.shared.id ^ self.gate.key
    }

    #[inline(always)]
    fn unbooked(self, standing: Standing, cost: u64) -> Grant {
        Grant::unbooked(standing, self.owner(), cost)
    }

    /// Turns a refusal that an early reading may have caused into another look.
    #[inline(always)]
    pub fn doubt(self, step: Step<Decision>) -> Step<Decision> {
        match step {
            Step::Leave(Err(Denied {
                wait: Some(wait), ..
            })) if wait.get() < self.terms.doubtful_wait => Step::Again,
            step => step,
        }
    }

    /// The rule's answer at `time`, with nothing taken. `None` asks for another look.
    pub fn peek_at(self, time: Nanos, cost: u64, max_wait: Nanos) -> Option<Decision> {
        let view = Self {
            now: time.min(Nanos::MAX),
            ..self
        };
        view.rule_on(Request { cost, max_wait }, Intent::Peek)
            .outcome()
    }

    /// `None` asks for another look.
    #[inline(always)]
    pub fn standing(self) -> Option<Standing> {
        let (state, now) = (self.seen.state(), self.now);
        Some(match self.rule {
            Rule::Bucket(bucket) => bucket.standing(bucket.unpack(state, now)),
            Rule::FixedWindow(window) => window.standing(window.unpack(state, now)),
            Rule::SlidingWindow(window) => window.standing(window.unpack(state, now)),
            Rule::Log(log) => self.standing_on_ring(log)?,
            Rule::Unlimited => Standing::ENDLESS,
            Rule::Blocked => Standing::EMPTY,
        })
    }

    /// Whether nothing would be lost if the word were forgotten.
    #[inline(always)]
    pub fn is_idle(self) -> bool {
        !self.seen.is_held()
            && self
                .metered()
                .standing()
                .is_some_and(|standing| standing.is_new())
    }

    /// Takes `step` if the word is idle, once a finished pause is out of the way.
    #[inline(always)]
    pub fn when_idle<T>(self, step: Step<T>, otherwise: T) -> Step<T> {
        if self.drop_finished_hold() {
            Step::Again
        } else if self.is_idle() && !self.gate.shared.ledger.is_voiding(self.gate.index) {
            step
        } else {
            Step::Leave(otherwise)
        }
    }

    pub fn refund(self, refund: Refund) -> Step<()> {
        let (state, now) = (self.seen.state(), self.now);
        let next = match self.rule {
            Rule::Bucket(bucket) => bucket.refund(state, now, refund),
            Rule::FixedWindow(window) => window.refund(state, now, refund),
            Rule::SlidingWindow(window) => window.refund(state, now, refund),
            Rule::Log(log) => return self.refund_on_ring(log, refund),
            Rule::Unlimited | Rule::Blocked => state,
        };
        if next == state {
            Step::Leave(())
        } else {
            Step::Swap(self.seen.with_state(next), ())
        }
    }

    pub fn lower_to(self, remaining: u64) -> Step<()> {
        let Some(standing) = self.standing() else {
            return Step::Again;
        };
        let cost = standing.remaining().saturating_sub(remaining);
        self.rule_on(Request::now(cost), Intent::Take).map(drop)
    }

    pub fn reset(self) -> Step<()> {
        match &self.terms.metered.1 {
            Rule::Log(log) => self.reset_on_ring(log),
            _ => Step::Swap(self.seen.with_state(State::FRESH), ()),
        }
    }
}

/// Zero for a pass.
pub(crate) fn wait_of(decision: Decision) -> Nanos {
    decision.map_or_else(
        |denied| denied.retry_after().map_or(Nanos::MAX, Nanos::from),
        |_| Nanos::ZERO,
    )
}
