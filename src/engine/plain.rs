//! The usual decision, in which the rule alone answers and only the word and its ring are written.
//!
//! It gives the same answers as [`Cell::update`] with [`Snapshot::decide`](super::Snapshot::decide)
//! in a third of the time, because each algorithm gets its own copy and little is kept in memory.
//! The `inline(always)` here and on the algorithms is what makes those copies.

use super::cell::Cell;
use super::config::Config;
use super::heap::HeapState;
use super::word::{Mask, Next, Packed, Word};
use crate::algorithm::{
    Algorithm, History, NoHistory, Remaining, Request, Rule, State, Update, Verdict, dispatch,
};
use crate::decision::{Decision, Grant, Intent};
use crate::policy::Policy;
use crate::time::Nanos;

/// Why a try at the usual decision gave no answer. It took nothing.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// There is more to this decision than the rule and the word.
    Declined,
    /// Another thread changed the word after this clock reading.
    Lost(Nanos),
    /// The word and the clock must be read again.
    Stale,
}

/// One call, with the word that decides it and all that is needed to read that.
#[derive(Clone, Copy)]
struct Call<'a> {
    cell: Cell<'a>,
    /// The limiter's default config, unless the word is under a key's own. Then it is that one.
    default: &'a Config,
    /// The config that the state is under.
    config: &'a Config,
    heap: Option<&'a HeapState>,
    mask: Mask,
    request: Request,
    intent: Intent,
}

/// What the algorithm made of one value of the word.
#[derive(Clone, Copy)]
struct Judgement {
    state: State,
    now: Nanos,
    /// The refund epoch, read before the swap. Read after it, a reset could have come in between.
    epoch: u32,
    verdict: (Verdict, Remaining),
}

/// A booking that has been worked out, and is made only if the word has not changed since.
#[derive(Clone, Copy)]
pub(crate) struct Prepared<'a> {
    word: Word<'a>,
    seen: Packed,
    next: Packed,
}

impl Prepared<'_> {
    /// Tells whether the permits were taken.
    #[inline]
    pub fn commit(self) -> bool {
        self.word.compare_and_swap(self.seen, self.next).is_ok()
    }
}

impl<'a> Cell<'a> {
    /// Works out taking `cost` now from a state that is in the cell's own word, under the default
    /// policy, and fills in `grant`. `reading` is an earlier reading of the limit's clock, which is
    /// used where it can only be stricter. `None` means that the call is refused or is not the usual one.
    #[inline(always)]
    pub fn prepare(
        self,
        cost: u64,
        reading: Option<Nanos>,
        grant: &mut Grant,
    ) -> Option<Prepared<'a>> {
        let default = self.shared.configs.kept()?;
        let call = Call::new(self, default, None, Request::now(cost), Intent::Take);
        let seen = Some(self.word.load()).filter(|&seen| call.is_plain(seen))?;
        let state = seen.state(call.mask);
        dispatch!(&default.rule, algorithm => {
            let reading = reading.filter(|_| algorithm.is_stricter_earlier(state));
            let now = reading.unwrap_or_else(|| self.shared.clock.read());
            let verdict = algorithm.decide(state, &NoHistory, now, call.request);
            let Verdict::Book { update: Update::State(next), .. } = verdict.0 else {
                return None;
            };
            let epoch = self.shared.refunds.epoch();
            *grant = call.answer(Judgement { state, now, epoch, verdict }).ok()?;
            Some(Prepared { word: self.word, seen, next: Packed::new(next, call.mask) })
        })
    }

    /// Tries once, for a state that is in the cell's own word and under the default policy.
    #[inline(always)]
    pub fn try_in_word(
        self,
        request: Request,
        intent: Intent,
        otherwise: impl FnOnce(Miss) -> Decision,
    ) -> Decision {
        // The first config has no salt and no reference count, which spares a quarter of the work.
        let configs = &self.shared.configs;
        let (seen, default) = (self.word.load(), configs.first());
        if configs.is_unchanged() {
            let call = Call {
                cell: self,
                default,
                config: default,
                heap: None,
                mask: Mask::FIRST.for_key(self.key),
                request,
                intent,
            };
            let is_plain = seen.is_plain(call.mask) && self.is_tenant(seen) && default.is_metered;
            return call.try_once(&NoHistory, seen, is_plain, otherwise);
        }
        self.try_after_change(request, intent, otherwise)
    }

    #[inline(always)]
    fn try_after_change(
        self,
        request: Request,
        intent: Intent,
        otherwise: impl FnOnce(Miss) -> Decision,
    ) -> Decision {
        let default = self.shared.configs.current();
        let (call, seen) = (
            Call::new(self, &default, None, request, intent),
            self.word.load(),
        );
        call.try_once(&NoHistory, seen, call.is_plain(seen), otherwise)
    }

    /// Tries once, for a state that is in the cell's own word and under the key's own `policy`.
    #[inline(always)]
    pub fn try_under_own(
        self,
        policy: &Policy,
        request: Request,
        intent: Intent,
        otherwise: impl FnOnce(Miss) -> Decision,
    ) -> Decision {
        let seen = self.word.load();
        let Some(config) = self.own_config().filter(|config| config.policy == *policy) else {
            return otherwise(Miss::Declined);
        };
        // A change of the default does not touch this word, so there is no need to check for one.
        let call = Call::new(self, config, None, request, intent);
        let is_plain = seen.is_plain(call.mask) && self.is_tenant(seen);
        call.try_once(&NoHistory, seen, is_plain, otherwise)
    }

    /// The state in `seen`, if that is this cell's value under `default` and has no flag set.
    #[inline(always)]
    pub fn plain_state(self, seen: Packed, default: &Config) -> Option<State> {
        let mask = default.mask.for_key(self.key);
        let is_current = self.is_tenant(seen) && self.shared.configs.is_latest(default);
        (seen.is_plain(mask) && is_current).then(|| seen.state(mask))
    }

    /// Lets `change` replace a state that is in the cell's own word and has no flag set. Tells
    /// whether it did.
    #[inline(always)]
    pub fn change_in_word(self, change: impl Fn(&Config, State) -> Option<State>) -> bool {
        let loaded = &mut None;
        let default = self.shared.configs.current_in(loaded);
        self.word.update(
            self.word.load(),
            #[inline(always)]
            |seen| match self
                .plain_state(seen, default)
                .and_then(|state| change(default, state))
            {
                Some(next) => Next::Swap(default.word(self.key, next), true),
                None => Next::Return(false),
            },
        )
    }

    /// Goes on after [`Self::try_in_word`] has missed, until there is an answer or it is declined.
    #[inline(always)]
    pub fn retry_in_word(
        self,
        lost_at: Option<Nanos>,
        request: Request,
        intent: Intent,
        otherwise: impl FnOnce() -> Decision,
    ) -> Decision {
        let default = self.shared.configs.current();
        Call::new(self, &default, None, request, intent).retry(&NoHistory, lost_at, otherwise)
    }

    /// Decides for a state that is on the heap, under `own` if that is given. It tries once, or
    /// if it `IS_RETRY`, until there is an answer or it is declined.
    #[inline(always)]
    pub fn decide_on_heap<const IS_RETRY: bool>(
        self,
        own: Option<&Policy>,
        request: Request,
        intent: Intent,
        otherwise: impl FnOnce(Miss) -> Decision,
    ) -> Decision {
        let latest = &mut None;
        let (default, sealed) = (self.shared.configs.current_in(latest), self.word.load());
        let Some(loaded) = self
            .shared
            .heaps
            .get(self.index)
            .map(|pointer| pointer.load())
        else {
            return otherwise(Miss::Declined);
        };
        let Some(heap) = loaded.as_deref().filter(|heap| {
            heap.origin == sealed
                && self.word.load() == sealed
                && heap.config.decides_for(own, default)
        }) else {
            return otherwise(Miss::Declined);
        };
        let call = Call::new(self, default, Some(heap), request, intent);
        if IS_RETRY {
            call.retry(&heap.ring, None, || otherwise(Miss::Declined))
        } else {
            let seen = call.word().load();
            call.try_once(&heap.ring, seen, call.is_plain(seen), otherwise)
        }
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn new(
        cell: Cell<'a>,
        default: &'a Config,
        heap: Option<&'a HeapState>,
        request: Request,
        intent: Intent,
    ) -> Self {
        let config = heap.map_or(default, |heap| &heap.config);
        Self {
            cell,
            default,
            config,
            heap,
            mask: config.mask.for_key(cell.key),
            request,
            intent,
        }
    }

    #[inline(always)]
    fn word(&self) -> Word<'a> {
        self.heap.map_or(self.cell.word, |heap| Word(&heap.word))
    }

    /// Whether the word has no flag set, and is still this key's under this config. Those are
    /// checked after the word was loaded, so they held for that value.
    #[inline(always)]
    fn is_plain(&self, seen: Packed) -> bool {
        seen.is_plain(self.mask)
            && self.cell.is_tenant(seen)
            && self.cell.shared.configs.is_latest(self.default)
            && self.config.is_metered
    }

    /// A word of its own is read in one go. A ring or a slot's key takes more loads, which agree
    /// only if the word stood still across them.
    #[inline(always)]
    fn is_intact(&self, seen: Packed) -> bool {
        (self.cell.tenant.is_none() && self.heap.is_none()) || self.word().load() == seen
    }

    /// What to do with the word, given the verdict on `seen`. The outcome is false if the call is
    /// declined.
    #[inline(always)]
    fn next(&self, algorithm: &impl Algorithm, seen: Packed, verdict: Verdict) -> Next<bool> {
        let mask = self.mask;
        let (Verdict::Book { update, .. }, Intent::Take) = (verdict, self.intent) else {
            return if self.is_intact(seen) {
                Next::Return(true)
            } else {
                Next::Reload
            };
        };
        let state = match (update, self.heap) {
            (Update::State(state), _) => state,
            (Update::Append(state, live), Some(HeapState { ring, .. })) => {
                if !ring.append(algorithm.append(seen.state(mask), ring, live), || {
                    self.is_intact(seen)
                }) {
                    return Next::Reload;
                }
                state
            }
            _ => return Next::Return(false),
        };
        Next::Swap(Packed::new(state, mask), true)
    }

    #[inline(always)]
    fn answer(
        &self,
        Judgement {
            state,
            now,
            epoch,
            verdict,
        }: Judgement,
    ) -> Decision {
        let receipt = self
            .cell
            .shared
            .receipt(self.cell.key, self.config, state, now, epoch);
        Grant::from_verdict(verdict, self.request.cost, self.intent, receipt)
    }

    /// The first turn of the loop. It stands apart because a loop makes the compiler load all the
    /// rule's parameters ahead, and then spill them.
    #[inline(always)]
    fn try_once(
        self,
        history: &impl History,
        seen: Packed,
        is_plain: bool,
        otherwise: impl FnOnce(Miss) -> Decision,
    ) -> Decision {
        if !is_plain {
            return otherwise(Miss::Declined);
        }
        let state = seen.state(self.mask);
        let now = self.cell.shared.clock.read();
        let epoch = self.cell.shared.refunds.epoch();
        dispatch!(&self.config.rule, algorithm => {
            let verdict = algorithm.decide(state, history, now, self.request);
            let miss = match self.next(algorithm, seen, verdict.0) {
                _ if matches!(verdict.0, Verdict::Wait(wait) if self.config.may_be_skew(wait)) => Miss::Stale,
                Next::Swap(next, _) => match self.word().compare_and_swap(seen, next) {
                    Ok(()) => return self.answer(Judgement { state, now, epoch, verdict }),
                    Err(_) => Miss::Lost(now),
                },
                Next::Return(true) => return self.answer(Judgement { state, now, epoch, verdict }),
                Next::Return(false) => Miss::Declined,
                Next::Reload => Miss::Stale,
            };
            otherwise(miss)
        })
    }

    #[inline(always)]
    fn retry(
        self,
        history: &impl History,
        mut last_reading: Option<Nanos>,
        otherwise: impl FnOnce() -> Decision,
    ) -> Decision {
        let mut last = Judgement {
            state: State::FRESH,
            now: Nanos::ZERO,
            epoch: 0,
            verdict: (Verdict::Free, Remaining::NONE),
        };
        let mut doubted = None;
        dispatch!(&self.config.rule, algorithm => {
            let is_decided = self.word().update(self.word().load(), #[inline(always)] |seen| {
                if !self.is_plain(seen) {
                    return Next::Return(false);
                }
                let state = seen.state(self.mask);
                // After a lost race, reading the clock again would give the winner time to win again.
                let old_reading = last_reading.take().filter(|_| algorithm.is_stricter_earlier(state));
                let now = old_reading.unwrap_or_else(|| self.cell.shared.clock.read());
                let epoch = self.cell.shared.refunds.epoch();
                last = Judgement { state, now, epoch, verdict: algorithm.decide(state, history, now, self.request) };
                match last.verdict.0 {
                    Verdict::Book { delay: Nanos::ZERO, .. } => last_reading = Some(now),
                    // An old reading may admit, but only a fresh one may delay or refuse.
                    _ if old_reading.is_some() => return Next::Reload,
                    Verdict::Wait(wait) if self.config.may_be_skew(wait) && doubted.replace(state) != Some(state) => return Next::Reload,
                    _ => {}
                }
                self.next(algorithm, seen, last.verdict.0)
            });
            if is_decided { self.answer(last) } else { otherwise() }
        })
    }
}
