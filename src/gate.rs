//! One word of a limiter, and the way from it to a [`View`].

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::algorithm::{Request, Rule};
use crate::clock::Clock;
use crate::decision::Decision;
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
    /// A keyed slot's, and so the caller's while the slot's key has this value.
    Slot(&'a AtomicU64, u64),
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
            Tenancy::Slot(key, tenant) => key.load(Acquire) == tenant,
            _ => true,
        }
    }

    pub fn is_overflow(self) -> bool {
        matches!(self.tenancy, Tenancy::Overflow)
    }

    /// One try at the usual decision, in straight code for the caller to inline. Anything else
    /// is left to [`Self::update`].
    #[inline(always)]
    pub fn attempt(
        self,
        (terms, generation): Under<'_>,
        request: Request,
        intent: Intent,
    ) -> Result<Decision, Miss> {
        let seen = self.word.load();
        if !seen.is_plain(generation) || !self.is_tenant() {
            let is_changed = seen.generation() != generation && seen.is_plain(seen.generation());
            return Err(if is_changed {
                Miss::Changed
            } else {
                Miss::Unusual
            });
        }
        // Matched out here so that each algorithm gets its own swap, and keeps its answer in registers.
        match &terms.rule {
            Rule::Bucket(rule) => self.attempt_by(
                terms,
                seen,
                #[inline(always)]
                |view| view.apply_on_word(rule, request, intent),
            ),
            Rule::FixedWindow(rule) => self.attempt_by(
                terms,
                seen,
                #[inline(always)]
                |view| view.apply_on_word(rule, request, intent),
            ),
            Rule::SlidingWindow(rule) => self.attempt_by(
                terms,
                seen,
                #[inline(always)]
                |view| view.apply_on_word(rule, request, intent),
            ),
            Rule::Log(rule) => self.attempt_by(
                terms,
                seen,
                #[inline(always)]
                |view| view.apply_on_ring(rule, request, intent),
            ),
            Rule::Unlimited | Rule::Blocked => Err(Miss::Unusual),
        }
    }

    #[inline(always)]
    fn attempt_by(
        self,
        terms: &Terms,
        seen: Packed,
        step: impl FnOnce(View<'_>) -> Step<Decision>,
    ) -> Result<Decision, Miss> {
        self.word.attempt(
            &self.shared.clock,
            seen,
            #[inline(always)]
            |seen, now| {
                let view = self.view(terms, seen, now);
                view.doubt(step(view))
            },
        )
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
