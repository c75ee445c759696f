//! One look at a limit, and the steps that an operation can take from it.

use std::sync::Arc;

use super::config::Config;
use super::heap::HeapState;
use super::ring::Ring;
use super::shared::Shared;
use super::word::{Packed, Word};
use crate::algorithm::{
    Algorithm, Batch, PeriodChange, Remaining, Request, Rule, State, Update, Usage, Verdict,
    dispatch,
};
use crate::decision::{Decision, Grant, Intent};
use crate::time::Nanos;

/// What an operation wants done, having seen a [`Snapshot`]. If the word has changed meanwhile,
/// nothing is done and the operation is shown a new one.
pub(crate) enum Step<T> {
    /// Write nothing, and return this.
    Return(T),
    /// Swap the word for a new value, and return this.
    Swap(Packed, T),
    /// Seal the word, and show the operation the limit again.
    Seal,
    /// Replace the sealed heap state, and return this.
    Replace(Arc<HeapState>, T),
    /// Show the operation the limit again.
    Retry,
}

impl<T> Step<T> {
    #[inline]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Return(outcome) => Step::Return(change(outcome)),
            Self::Swap(next, outcome) => Step::Swap(next, change(outcome)),
            Self::Seal => Step::Seal,
            Self::Replace(heap, outcome) => Step::Replace(heap, change(outcome)),
            Self::Retry => Step::Retry,
        }
    }
}

/// The first state of a key that is being given a slot.
pub(crate) enum Initial {
    Word(Packed),
    /// Under the key's own config, with that config's [`Config::kept_index`].
    Own(Packed, u16),
    Heap(Arc<HeapState>),
}

/// A limit's state, the config that it is under, and a clock reading.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    pub shared: &'a Shared,
    pub key: u64,
    /// The limiter's default config.
    pub default: &'a Arc<Config>,
    pub config: &'a Arc<Config>,
    pub state: State,
    pub now: Nanos,
    pub(super) seen: Packed,
    /// `None` for a snapshot that no other thread can change.
    pub(super) word: Option<Word<'a>>,
    pub(super) heap: Option<&'a HeapState>,
}

impl<'a> Snapshot<'a> {
    /// Shows `look` a limit that is stored nowhere: a key that has no slot, or one as it would be
    /// under another policy. Also returns the state to store, if the step that it took was a write.
    pub fn detached<T>(
        shared: &Shared,
        key: u64,
        (default, config): (&Arc<Config>, &Arc<Config>),
        usage: Usage,
        now: Nanos,
        look: impl FnOnce(&Snapshot<'_>) -> Step<T>,
    ) -> Step<(T, Option<Initial>)> {
        let mask = config.mask.for_key(key);
        let is_held = !shared.holds.get(key).is_over(now);
        let mut snapshot = Snapshot {
            shared,
            key,
            default,
            config,
            state: State::FRESH,
            now,
            seen: Packed::new(State::FRESH, mask).with_held(is_held),
            word: None,
            heap: None,
        };
        let heap = match config.rule.pack(&usage) {
            Some(state) => {
                (snapshot.state, snapshot.seen) = (state, snapshot.packed(config, state));
                None
            }
            None => Some(snapshot.build(usage, config, config.change)),
        };
        snapshot.heap = heap.as_deref();
        match look(&snapshot) {
            Step::Return(outcome) => Step::Return((outcome, None)),
            Step::Replace(heap, outcome) => Step::Return((outcome, Some(Initial::Heap(heap)))),
            Step::Swap(next, outcome) => {
                let usage = || config.rule.usage(next.state(mask), &shared.no_ring, now);
                let initial = match (&heap, config.kept_index) {
                    (Some(heap), _) => {
                        Word(&heap.word).store(next);
                        Initial::Heap(heap.clone())
                    }
                    (None, Some(index)) => Initial::Own(next, index),
                    (None, None) if config.is_own() => Initial::Heap(
                        Snapshot {
                            seen: next,
                            ..snapshot
                        }
                        .build(usage(), config, None),
                    ),
                    (None, None) => Initial::Word(next),
                };
                Step::Return((outcome, Some(initial)))
            }
            Step::Seal | Step::Retry => Step::Retry,
        }
    }

    /// The same limit at another time.
    #[inline]
    pub fn at(&self, now: Nanos) -> Self {
        Self { now, ..*self }
    }

    /// The same limit, as if it had another state.
    pub fn with_state(&self, state: State) -> Self {
        Self { state, ..*self }
    }

    #[inline]
    pub fn rule(&self) -> &'a Rule {
        &self.config.rule
    }

    #[inline]
    fn ring(&self) -> &'a Ring {
        self.heap.map_or(&self.shared.no_ring, |heap| &heap.ring)
    }

    /// The word that holds `state` under `config`, and keeps the held flag.
    #[inline]
    fn packed(&self, config: &Config, state: State) -> Packed {
        config.word(self.key, state).with_held(self.is_held())
    }

    /// The limit's last change of period.
    pub fn change(&self) -> Option<PeriodChange> {
        self.heap.map_or(self.config.change, |heap| heap.change)
    }

    /// Whether the limit may be paused or have a queue.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.seen.is_held()
    }

    pub fn is_on_heap(&self) -> bool {
        self.heap.is_some()
    }

    /// Whether the ring is far larger than the permits in use can fill.
    pub fn has_oversized_ring(&self, remaining: Remaining) -> bool {
        // A spent limit may hold more than its amount, in reservations or from an earlier policy.
        let used = self.rule().bounds().max_cost - remaining.permits;
        remaining.permits > 0 && self.ring().is_oversized_for(used)
    }

    /// Whether the limit is under a default config that has been replaced.
    #[inline]
    pub fn is_outdated(&self) -> bool {
        !self.config.is_own() && self.config.number < self.default.number
    }

    /// Whether the word is still as it was seen. Only then is what was read from the ring right.
    #[inline]
    pub fn is_intact(&self) -> bool {
        self.word.is_none_or(|word| word.load() == self.seen)
    }

    /// Clears the held flag at once, if the word is still as it was seen.
    pub fn try_clear_held(&self) -> bool {
        let word = self.word.filter(|_| !self.seen.is_sealed());
        word.is_some_and(|word| {
            word.compare_and_swap(self.seen, self.seen.with_held(false))
                .is_ok()
        })
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        self.rule().usage(self.state, self.ring(), self.now)
    }

    pub fn remaining(&self) -> Remaining {
        self.judge(Request::now(0)).1
    }

    /// The rule's verdict on `request`, with no regard to a hold.
    #[inline]
    pub fn judge(&self, request: Request) -> (Verdict, Remaining) {
        dispatch!(self.rule(), algorithm => algorithm.decide(self.state, self.ring(), self.now, request))
    }

    /// The rule's answer to `request`, with no regard to a hold.
    #[inline]
    pub fn decide(&self, request: Request, intent: Intent) -> Step<Decision> {
        let judged = self.judge(request);
        let step = match intent {
            Intent::Take => self.book(judged.0, request.cost),
            Intent::Peek => Step::Return(()),
        };
        let receipt = self.shared.receipt(
            self.key,
            self.config,
            self.state,
            self.now,
            self.shared.refunds.epoch(),
        );
        step.map(|()| Grant::from_verdict(judged, request.cost, intent, receipt))
    }

    /// Writes what the verdict on `cost` has booked, if anything.
    #[inline]
    fn book(&self, verdict: Verdict, cost: u64) -> Step<()> {
        let Verdict::Book { update, .. } = verdict else {
            return Step::Return(());
        };
        match update {
            Update::State(state) => self.set_state(state),
            Update::Append(state, live) => {
                let append = dispatch!(self.rule(), algorithm => algorithm.append(self.state, self.ring(), live));
                if self.ring().append(append, || self.is_intact()) {
                    self.set_state(state)
                } else {
                    Step::Retry
                }
            }
            Update::Grow(expiry) => self.edit(|usage| {
                usage.batches.push(Batch {
                    expiry,
                    count: cost,
                })
            }),
        }
    }

    /// Takes `cost` if it is there now.
    pub fn take(&self, cost: u64) -> Step<()> {
        self.book(self.judge(Request::now(cost)).0, cost)
    }

    #[inline]
    pub fn set_state(&self, state: State) -> Step<()> {
        Step::Swap(self.packed(self.config, state), ())
    }

    /// `word`, a new value for this limit's word, with its state changed.
    pub fn map_state(&self, word: Packed, change: impl FnOnce(State) -> State) -> Packed {
        let state = word.state(self.config.mask.for_key(self.key));
        self.packed(self.config, change(state))
    }

    pub fn set_held(&self, is_held: bool) -> Step<()> {
        Step::Swap(self.seen.with_held(is_held), ())
    }

    /// Takes the slot away from its key.
    pub fn claim(&self) -> Step<()> {
        Step::Swap(Packed::CLAIMED, ())
    }

    /// Changes what the limit has used.
    #[inline(never)]
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Usage) -> T) -> Step<T> {
        self.rewrite(self.config, self.change(), edit)
    }

    /// Moves the limit to another config, keeping what it has used by now.
    #[inline(never)]
    pub fn migrate(&self, config: &Arc<Config>) -> Step<()> {
        let change = self.config.change_to(config, self.change(), self.now);
        self.rewrite(config, change, |usage| {
            *usage = self.config.migrate(config, usage, self.now)
        })
    }

    /// Moves the limit to `config`, and makes it at least as strict as `other` is under `from`.
    pub fn absorb(&self, config: &Arc<Config>, from: &Config, other: &Usage) -> Step<()> {
        let change = self.config.change_to(config, self.change(), self.now);
        self.rewrite(config, change, |usage| {
            let own = self.config.migrate(config, usage, self.now);
            let other = from.migrate(config, other, self.now);
            *usage = config.rule.stricter(own, other, self.now);
        })
    }

    /// Stores the edited usage under `config`: in the same word if it may go there, and otherwise in
    /// a new heap state.
    fn rewrite<T>(
        &self,
        config: &Arc<Config>,
        change: Option<PeriodChange>,
        edit: impl FnOnce(&mut Usage) -> T,
    ) -> Step<T> {
        let is_frozen = self.seen.is_sealed() || self.word.is_none();
        let is_same_config = Arc::ptr_eq(config, self.config);
        let may_fit_word = match self.heap {
            // A move to a key's own config goes through the heap, because a slot's config index is
            // written only under a claim. So does a move back: changes of the default leave the
            // word alone, so a stalled thread could swap in a state that is two generations old.
            None => is_same_config || (!config.is_own() && !self.config.is_own()),
            Some(_) => is_same_config && !config.rule.has_history(),
        };
        // Sealing comes before the copy, because a busy word would never hold still for one.
        if !is_frozen && !may_fit_word {
            return Step::Seal;
        }
        let mut usage = self.usage();
        let outcome = edit(&mut usage);
        match config.rule.pack(&usage) {
            Some(state) if may_fit_word && !self.seen.is_sealed() => {
                Step::Swap(self.packed(config, state), outcome)
            }
            _ if is_frozen => Step::Replace(self.build(usage, config, change), outcome),
            _ => Step::Seal,
        }
    }

    /// A heap state that holds `usage` under `config`, to take the place of this snapshot's state.
    pub(super) fn build(
        &self,
        mut usage: Usage,
        config: &Arc<Config>,
        change: Option<PeriodChange>,
    ) -> Arc<HeapState> {
        let (state, ring) = if config.rule.has_history() {
            let amount = config.rule.bounds().max_cost;
            (
                State::FRESH,
                Ring::new(&mut usage.batches, amount, &self.shared.budget, self.ring()),
            )
        } else {
            (usage.state, Ring::default())
        };
        Arc::new(HeapState {
            word: self.packed(config, state).into_atomic(),
            origin: self.heap.map_or(self.seen.sealed(), |heap| heap.origin),
            config: config.clone(),
            ring,
            change,
        })
    }
}
