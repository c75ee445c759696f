//! One word of a limiter, and the way from it to a [`View`].

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::algorithm::{Refund, Request, Rule};
use crate::clock::Clock;
use crate::decision::{Decision, Receipt};
use crate::error::Error;
use crate::hold::Holds;
use crate::ledger::Ledger;
use crate::policy::Policy;
use crate::state::{Miss, Packed, Step, Word};
use crate::sync::AtomicU64;
use crate::terms::{Charter, Terms, Under};
use crate::time::Nanos;
use crate::view::{Intent, View};
use crate::wait::Desk;

/// 2⁶⁴ over the golden ratio. Multiplying by it spreads nearby numbers far apart.
pub(crate) const STIR: u64 = 0x9e37_79b9_7f4a_7c15;

/// All that a limiter's words have in common.
pub(crate) struct Shared {
    pub clock: Clock,
    pub charter: Charter,
    pub ledger: Ledger,
    pub holds: Holds,
    pub desk: Desk,
    /// Tells this limiter's grants from any other's.
    pub id: u64,
}

impl Shared {
    pub fn new(policy: Policy, clock: Clock, words: usize, accounts: usize) -> Result<Self, Error> {
        static LIMITERS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        Ok(Self {
            clock,
            charter: Charter::new(Terms::first(policy, words)?),
            ledger: Ledger::new(words, accounts),
            holds: Holds::new(words),
            desk: Desk::new(),
            // Spread out, so that it does not cancel against a weak hash of a key.
            id: LIMITERS.fetch_add(1, Relaxed).wrapping_mul(STIR),
        })
    }

    pub fn policy(&self) -> Policy {
        self.charter.latest().terms().policy
    }

    /// A grant speaks in the units of its own policy, so a change voids it.
    pub fn set_policy<'a>(
        &self,
        policy: Policy,
        words: impl Iterator<Item = (usize, &'a Word)> + Clone,
    ) -> Result<(), Error> {
        self.charter.amend(policy, words, &self.clock, |sweep| {
            self.ledger.void_all(sweep)
        })?;
        self.desk.wake(None);
        Ok(())
    }
}

/// Whose word it is.
#[derive(Clone, Copy)]
pub(crate) enum Tenancy<'a> {
    /// The caller's alone, for good.
    Sole,
    /// A keyed slot's, and so the caller's while this holds its key.
    Slot(&'a AtomicU64),
    /// Shared by keys that found no slot.
    Overflow,
}

#[derive(Clone, Copy)]
pub(crate) struct Gate<'a> {
    pub shared: &'a Shared,
    pub word: &'a Word,
    /// Which ring and which hold go with the word.
    pub index: usize,
    /// The key's fingerprint, or zero.
    pub key: u64,
    pub tenancy: Tenancy<'a>,
}

impl<'a> Gate<'a> {
    #[inline(always)]
    pub fn number(self) -> Option<std::num::NonZeroUsize> {
        std::num::NonZeroUsize::new(self.index + 1)
    }

    #[inline(always)]
    pub fn is_tenant(self) -> bool {
        match self.tenancy {
            Tenancy::Slot(key) => key.load(Acquire) == self.key,
            _ => true,
        }
    }

    pub fn is_overflow(self) -> bool {
        matches!(self.tenancy, Tenancy::Overflow)
    }

    /// One try at the usual decision, in straight code for the caller to inline. Anything else
    /// is left to [`Self::update`].
    ///
    /// Each algorithm gets its own swap and its own copy of `finish`. Answers that met before
    /// that would go through memory, and reading one back costs as much as deciding.
    #[inline(always)]
    pub fn attempt<T>(
        self,
        (terms, generation): Under<'_>,
        request: Request,
        intent: Intent,
        finish: &mut impl FnMut(Decision) -> T,
    ) -> Result<T, Miss> {
        let seen = self.word.load();
        if !seen.is_plain(generation) || !self.is_tenant() {
            let is_changed = seen.generation() != generation && seen.is_plain(seen.generation());
            return Err(if is_changed {
                Miss::Changed
            } else {
                Miss::Unusual
            });
        }
        macro_rules! attempt {
            ($apply:ident, $rule:ident) => {{
                let view = self.view(terms, seen, self.shared.clock.read());
                let step = view.doubt(view.$apply($rule, request, intent));
                match self.word.commit(seen, view.now, step) {
                    // A thread that stalled can win its swap on a slot that has changed hands
                    // and come back to the same value, and must then charge its own key still.
                    Ok(_) if !self.is_tenant() => Err(Miss::Unusual),
                    Ok(decision) => Ok(finish(decision)),
                    Err(miss) => Err(miss),
                }
            }};
        }
        match &terms.rule {
            Rule::Bucket(bucket) => attempt!(apply_on_word, bucket),
            Rule::FixedWindow(window) => attempt!(apply_on_word, window),
            Rule::SlidingWindow(window) => attempt!(apply_on_word, window),
            Rule::Log(log) => attempt!(apply_on_ring, log),
            Rule::Unlimited | Rule::Blocked => Err(Miss::Unusual),
        }
    }

    /// Runs `step` in the CAS loop. `None` means that the slot has gone to another key.
    #[inline]
    pub fn update<T>(self, mut step: impl FnMut(View<'_>) -> Step<T>) -> Option<T> {
        let mut reader = self.shared.charter.reader(self.word);
        self.word.update(&self.shared.clock, |seen, now| {
            if seen.is_claimed() || !self.is_tenant() {
                return Step::Leave(None);
            }
            match reader.terms(seen.generation()) {
                Some(terms) => step(self.view(terms, seen, now)).map(Some),
                None => Step::Again,
            }
        })
    }

    /// Refunds `amount` of a booking that was made on this word.
    #[inline]
    pub fn give_back(self, receipt: Receipt, amount: u64) {
        let ledger = &self.shared.ledger;
        // What a bucket can give back shrinks with time. While one refund stalled, another and a
        // call could bring the word back to what it saw, and its swap would then give too much.
        let is_bucket = matches!(
            self.shared.charter.latest().terms().metered.1,
            Rule::Bucket(_)
        );
        let _turn = is_bucket.then(|| ledger.take_turn(self.key));
        ledger.refund(self.key, self.index, receipt.stamp, amount, |others| {
            self.update(|view| {
                view.refund(Refund {
                    amount,
                    booking: receipt.booking,
                    others,
                    reservations: ledger.has_reservations(),
                })
            });
        });
    }

    /// As [`Self::update`], after which no earlier grant of the word gets anything back.
    pub fn void(self, step: impl FnMut(View<'_>) -> Step<()>) -> Option<()> {
        self.shared
            .ledger
            .void_word(self.key, self.index, || self.update(step))
    }

    #[inline(always)]
    pub fn view<'b>(self, terms: &'b Terms, seen: Packed, now: Nanos) -> View<'b>
    where
        'a: 'b,
    {
        View {
            gate: self,
            terms,
            rule: &terms.rule,
            seen,
            now,
        }
    }
}
