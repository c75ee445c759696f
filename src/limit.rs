//! Every operation on one limit, whether that is a whole limiter or a key's.

use std::convert::identity;
use std::hint::black_box;

use crate::algorithm::Request;
use crate::decision::{Decision, Grant};
use crate::gate::{Gate, Shared, Tenancy};
use crate::hold::Hold;
use crate::keyed::Table;
use crate::state::{Backoff, Miss, Step, Word};
use crate::sync::{MutexGuard, lock};
use crate::terms::Under;
use crate::time::Nanos;
use crate::view::{Intent, View, wait_of};

#[derive(Clone, Copy)]
pub(crate) enum Limit<'a> {
    Whole(&'a Shared, &'a Word),
    Key(&'a Table, u64),
}

impl<'a> Limit<'a> {
    #[inline(always)]
    pub fn shared(self) -> &'a Shared {
        match self {
            Self::Whole(shared, _) => shared,
            Self::Key(table, _) => &table.shared,
        }
    }

    /// For a slow path. Were that given `self`, the fast path would store it in memory too.
    #[inline(always)]
    fn copied(self) -> Self {
        match self {
            Self::Whole(shared, word) => Self::Whole(black_box(shared), word),
            Self::Key(table, key) => Self::Key(black_box(table), key),
        }
    }

    #[inline(always)]
    pub fn key(self) -> u64 {
        match self {
            Self::Whole(..) => 0,
            Self::Key(_, key) => key,
        }
    }

    /// Runs `operation` on the limit's word. A key that has no slot gets one if the intent is to take.
    #[inline]
    fn with_gate<T>(self, intent: Intent, mut operation: impl FnMut(Gate<'_>) -> Option<T>) -> T {
        match self {
            Self::Whole(shared, word) => {
                operation(whole(shared, word)).expect("only a key can lose its word")
            }
            Self::Key(table, key) => table.with_gate(key, intent, operation),
        }
    }

    pub fn update<T>(self, intent: Intent, mut step: impl FnMut(View<'_>) -> Step<T>) -> T {
        self.with_gate(intent, |gate| gate.update(&mut step))
    }

    #[inline(always)]
    pub fn reserve(self, request: Request) -> Decision {
        self.decide(request, Intent::Take, identity)
    }

    #[inline(always)]
    pub fn peek(self, cost: u64) -> Decision {
        self.decide(Request::now(cost), Intent::Peek, identity)
    }

    #[inline(always)]
    pub fn available(self) -> u64 {
        self.peek(0).map_or(0, |grant| grant.remaining())
    }

    /// Hands the answer to `finish`, which is quicker than looking at it afterwards.
    #[inline(always)]
    pub fn decide<T>(
        self,
        request: Request,
        intent: Intent,
        mut finish: impl FnMut(Decision) -> T,
    ) -> T {
        match self.attempt(self.shared().charter.first(), request, intent, &mut finish) {
            Ok(outcome) => outcome,
            // Hidden, or the call writes straight into the answer, which then has to be built
            // in memory on the fast path too.
            Err(miss) => finish(black_box(self.copied().retry(request, intent, miss))),
        }
    }

    #[inline(always)]
    fn attempt<T>(
        self,
        terms: Under<'_>,
        request: Request,
        intent: Intent,
        finish: &mut impl FnMut(Decision) -> T,
    ) -> Result<T, Miss> {
        match self {
            Self::Whole(shared, word) => {
                whole(shared, word).attempt(terms, request, intent, finish)
            }
            Self::Key(table, key) => table
                .gate(key, intent)?
                .attempt(terms, request, intent, finish),
        }
    }

    #[cold]
    #[inline(never)]
    fn retry(self, request: Request, intent: Intent, mut miss: Miss) -> Decision {
        let latest = self.shared().charter.latest();
        let terms = latest.terms().under();
        if miss == Miss::Changed {
            match self.attempt(terms, request, intent, &mut identity) {
                Ok(decision) => return decision,
                Err(next) => miss = next,
            }
        }
        self.retry_under(terms, request, intent, miss)
    }

    /// A loser repeats the short attempt, because a longer one would keep losing to it.
    #[inline(never)]
    fn retry_under(
        self,
        terms: Under<'_>,
        request: Request,
        intent: Intent,
        mut miss: Miss,
    ) -> Decision {
        let mut backoff = Backoff::default();
        while let Miss::LostAt(now) = miss {
            backoff.after_loss(now);
            // Hidden, or the compiler would first spill every rule's parameters for the loop.
            match self.attempt(black_box(terms), request, Intent::Take, &mut identity) {
                Ok(decision) => return decision,
                Err(next) => miss = next,
            }
        }
        let intent = if request.cost == 0 {
            Intent::Peek
        } else {
            intent
        };
        if let (Self::Key(table, key), Intent::Take, Miss::NoSlot) = (self, intent, miss)
            && let Some(decision) =
                table.without_slot(key, &mut |gate| first_call(gate, terms, request))
        {
            return decision;
        }
        self.update(intent, deciding(request, intent, miss != Miss::Again))
    }

    #[inline(always)]
    pub fn take_up_to(self, most: u64) -> Decision {
        let mut cost = most;
        loop {
            match self.reserve(Request::now(cost)) {
                Err(denied) if cost > denied.remaining().max(1) => cost = denied.remaining().max(1),
                decision => return decision,
            }
        }
    }

    pub fn lower_to(self, remaining: u64) {
        self.with_gate(Intent::Take, |gate| {
            gate.void(|view| view.metered().lower_to(remaining))
        });
    }

    pub fn reset(self) {
        // A setter may be copying the ring that this is about to empty.
        let no_changes = self.shared().charter.between_changes();
        // An overflow limiter is other keys' too.
        self.with_gate(Intent::Take, |gate| {
            if gate.is_overflow() {
                Some(())
            } else {
                gate.void(|view| view.reset())
            }
        });
        drop(no_changes);
        self.change_hold(
            &lock(&self.shared().desk.queues),
            Intent::Peek,
            |view, hold| {
                if !view.gate.is_overflow() {
                    hold.paused_until = Nanos::ZERO;
                }
            },
        );
        self.shared().desk.wake(Some(self.key()));
    }

    pub fn pause_for(self, time: Nanos) {
        self.change_hold(
            &lock(&self.shared().desk.queues),
            Intent::Take,
            |view, hold| {
                hold.paused_until = hold.paused_until.max(view.now + time).min(Nanos::MAX);
            },
        );
    }

    pub fn change_hold<D>(
        self,
        desk: &MutexGuard<'_, D>,
        intent: Intent,
        mut change: impl FnMut(View<'_>, &mut Hold),
    ) {
        self.update(intent, |view| view.change_hold(desk, &mut change));
    }

    pub fn settle(self, grant: Grant, true_cost: u64) {
        if grant.receipt.owner != self.shared().id ^ self.key() {
            return;
        }
        match grant.cost().checked_sub(true_cost) {
            Some(0) => {}
            Some(amount) => {
                self.with_gate(Intent::Peek, |gate| {
                    if gate.number() == grant.receipt.word {
                        gate.give_back(grant.receipt, amount);
                    }
                    Some(())
                });
                self.shared().desk.wake(Some(self.key()));
            }
            None => self.overdraw(true_cost - grant.cost()),
        }
    }

    /// Books `excess` as if it were used as fast as the policy allows: what is there now, then
    /// whole allowances, of which only the last needs writing down, then the rest.
    fn overdraw(self, excess: u64) {
        let taken = self.update(Intent::Take, |view| match view.metered().standing() {
            Some(standing) => {
                let cost = excess.min(standing.remaining());
                view.metered()
                    .rule_on(Request::now(cost), Intent::Take)
                    .map(|_| cost)
            }
            None => Step::Again,
        });
        let policy = self.shared().charter.latest().terms().metered.0;
        let Some(rate) = policy.rate().filter(|_| taken < excess) else {
            return;
        };
        let (size, left) = (policy.max_cost(), excess - taken);
        if let Some(skipped) = (left / size).checked_sub(1) {
            self.book_regardless(size, rate.time_for(skipped * size));
        }
        self.book_regardless(left % size, Nanos::ZERO);
    }

    /// Books `cost` that long after it first fits, or at the horizon.
    fn book_regardless(self, cost: u64, later_by: Nanos) {
        self.update(Intent::Take, |view| {
            let view = view.metered();
            let Some(decision) = view.peek_at(view.now, cost, Nanos::ZERO) else {
                return Step::Again;
            };
            let start = (wait_of(decision) + later_by).min(view.rule.horizon());
            let later = View {
                now: (view.now + start).min(Nanos::MAX),
                ..view
            };
            later.rule_on(Request::now(cost), Intent::Take).map(drop)
        });
    }
}

#[inline(always)]
fn whole<'a>(shared: &'a Shared, word: &'a Word) -> Gate<'a> {
    Gate {
        shared,
        word,
        index: 0,
        key: 0,
        tenancy: Tenancy::Sole,
    }
}

/// As a rule a key's first call is a usual one on its new word.
#[inline(never)]
fn first_call(gate: Gate<'_>, terms: Under<'_>, request: Request) -> Option<Decision> {
    gate.attempt(terms, request, Intent::Take, &mut identity)
        .ok()
}

/// The step of any decision. If it `may_doubt`, a very brief refusal gets one more look.
fn deciding(
    request: Request,
    intent: Intent,
    mut may_doubt: bool,
) -> impl FnMut(View<'_>) -> Step<Decision> {
    move |view| {
        if view.drop_finished_hold() {
            return Step::Again;
        }
        let step = view.decide(request, intent);
        if may_doubt && matches!(step, Step::Leave(Err(_))) {
            may_doubt = false;
            return view.doubt(step);
        }
        step
    }
}
