//! How a key takes over an idle slot, or does without.
//!
//! The word alone says who may act: a thread takes a slot by swapping an idle value for a claim,
//! writes its key, and swaps the claim for the key's first state. Other threads step round a
//! claim and never wait for it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::{NOBODY, Search, Stripe, Table, WIDTH};
use crate::algorithm::Rule;
use crate::gate::{Gate, STIR, Tenancy};
use crate::state::{Packed, Step, Word};
use crate::sync::fence;

/// What a key that moves into a slot takes over from its stripe.
enum Inheritance {
    Nothing,
    State(Packed),
    /// The stripe is paused, or has gone ahead of the slot to a new policy.
    Unmovable,
}

impl Table {
    /// Whether the key has a slot other than `own`. Claims for it are revoked on the way.
    ///
    /// The caller has just claimed a slot, or made known that it overflows. Of two threads that do
    /// so at once, the fence lets at least one see what the other did.
    fn has_other_slot(&self, key: u64, own: Option<usize>) -> bool {
        fence(SeqCst);
        let revoke = |index| {
            let word = self.slot(index, key).word;
            Some(index) == own
                || word.swap(Packed::CLAIMED, Packed::REVOKED)
                || word.load() == Packed::REVOKED
        };
        matches!(self.search(key, revoke), Search::Found(_))
    }

    /// For a key that has just found every slot on its way used. `None` asks for a new search.
    #[inline]
    pub fn without_slot<T>(
        &self,
        key: u64,
        operation: &mut impl FnMut(Gate<'_>) -> Option<T>,
    ) -> Option<T> {
        match self.claim(key) {
            Some(claim) => self.move_in(claim, key, operation),
            None => self.overflow(key, operation),
        }
    }

    /// Starts at a place that changes from one time to the next, now and then past the first row.
    /// Otherwise keys that are idle between their calls would keep taking one slot from each other.
    #[inline]
    fn claim(&self, key: u64) -> Option<Claim<'_>> {
        let words = self.rows[self.home(key)].words.iter();
        let chance = (words
            .fold(key, |sum, word| sum ^ word.load().state().0)
            .wrapping_mul(STIR)
            >> 59) as usize;
        let skipped = usize::from(chance < WIDTH);
        let latest = self.shared.charter.latest();
        let (terms, generation) = latest.terms().under();
        let mut reading = None;
        for row in self
            .probes(key)
            .skip(skipped)
            .chain(self.probes(key).take(skipped))
        {
            for index in (0..WIDTH).map(|turn| row * WIDTH + (turn + chance) % WIDTH) {
                let gate = Gate {
                    tenancy: Tenancy::Sole,
                    ..self.slot(index, NOBODY)
                };
                let seen = gate.word.load();
                // An earlier reading can show that a slot is busy, but not that it is idle.
                if reading.is_some_and(|now| {
                    seen.is_plain(generation) && !gate.view(terms, seen, now).is_idle()
                }) {
                    continue;
                }
                let idle = gate.update(|view| {
                    reading = Some(view.now);
                    view.when_idle(Step::Swap(Packed::CLAIMED, Some(view.seen)), None)
                });
                if let Some(Some(idle)) = idle {
                    return Some(Claim {
                        table: self,
                        index,
                        idle,
                    });
                }
            }
        }
        None
    }

    /// Runs the key's first operation on a private word, and publishes the result with one swap.
    /// So no thread ever sees the slot idle under its new key and takes it away again.
    #[inline]
    fn move_in<T>(
        &self,
        mut claim: Claim<'_>,
        key: u64,
        operation: &mut impl FnMut(Gate<'_>) -> Option<T>,
    ) -> Option<T> {
        let index = claim.index;
        let slot = self.slot(index, key);
        self.key_at(index).store(key, Release);
        if self.has_other_slot(key, Some(index)) {
            return None;
        }
        let (word, inherited) = match self.inherit(slot, claim.idle) {
            Inheritance::Nothing => (Word::new(claim.idle), false),
            Inheritance::State(state) => (Word::new(state), true),
            Inheritance::Unmovable => {
                drop(claim);
                return self.overflow(key, operation);
            }
        };
        let outcome = operation(Gate {
            word: &word,
            tenancy: Tenancy::Sole,
            ..slot
        });
        let first = word.load();
        if !inherited && first == claim.idle {
            return outcome;
        }
        if slot.word.swap(Packed::CLAIMED, first) {
            std::mem::forget(claim);
            return outcome;
        }
        if inherited {
            // The ring may have moved on, and the word must go with it.
            claim.idle = first.with_held(false);
        }
        None
    }

    #[inline]
    fn inherit(&self, slot: Gate<'_>, idle: Packed) -> Inheritance {
        if !self.has_overflowed.is_set() {
            return Inheritance::Nothing;
        }
        let stripe = self.shared.ledger.stripe(slot.key);
        self.stripes[stripe].moves.fetch_add(1, AcqRel);
        let inheritance = self.stripe(stripe, slot.key).update(|view| {
            let Some(standing) = view.metered().standing() else {
                return Step::Again;
            };
            Step::Leave(match &view.terms.metered.1 {
                _ if !view.hold().is_over(view.now) => Inheritance::Unmovable,
                _ if standing.is_new() => Inheritance::Nothing,
                _ if view.seen.generation() != idle.generation() => Inheritance::Unmovable,
                Rule::Log(log) => {
                    let ring = view.terms.ring(slot.index);
                    Inheritance::State(idle.with_state(ring.adopt(
                        log,
                        idle.state(),
                        view.now,
                        [log.summary(standing, view.now)],
                    )))
                }
                _ => Inheritance::State(idle.with_state(view.seen.state())),
            })
        });
        inheritance.unwrap_or(Inheritance::Unmovable)
    }

    fn overflow<T>(
        &self,
        key: u64,
        operation: &mut impl FnMut(Gate<'_>) -> Option<T>,
    ) -> Option<T> {
        let stripe = self.shared.ledger.stripe(key);
        let Stripe { calls, moves, .. } = &self.stripes[stripe];
        self.has_overflowed.set();
        let earlier_moves = moves.load(Acquire);
        if self.has_other_slot(key, None) {
            return None;
        }
        let outcome = operation(self.stripe(stripe, key))?;
        // A key that moved in meanwhile may be this one, and have copied the stripe too soon. As
        // this is a write, a key that moves in later sees what the operation did.
        if moves.fetch_add(0, AcqRel) != earlier_moves {
            return None;
        }
        calls.fetch_add(1, Relaxed);
        Some(outcome)
    }
}

/// Gives the slot up when dropped, so also if a user's clock panics.
struct Claim<'a> {
    table: &'a Table,
    index: usize,
    idle: Packed,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        // The old key cannot have it back, for it may have moved in elsewhere meanwhile.
        self.table.key_at(self.index).store(NOBODY, Release);
        self.table.slot(self.index, NOBODY).word.store(self.idle);
    }
}
