//! The policies that a limiter's words can be under, and the move from one to the next.

use std::sync::Arc;

use crate::Clock;
use crate::algorithm::{Algorithm, Carried, Rule, State};
use crate::error::{Error, bail};
use crate::policy::Policy;
use crate::ring::{Pair, Ring};
use crate::state::{Generation, Step, Word};
use crate::sync::{ArcSwapOption, Latch, Loaded, Mutex, lock, thread};
use crate::time::Nanos;

/// The most that a limiter's words, or its rings, may take.
pub(crate) const MAX_BYTES: u64 = 8 << 30;

/// A policy as worked out for one limiter.
#[derive(Clone)]
pub(crate) struct Terms {
    pub rule: Rule,
    pub doubtful_wait: u64,
    pub policy: Policy,
    /// The last policy with a rate, and its rule. Under `blocked` and `unlimited` the words keep
    /// their state in these terms, ready for a change back.
    pub metered: (Policy, Rule),
    generation: Generation,
    widest: u64,
    rings: Arc<[Pair]>,
    ring_pairs: usize,
}

/// Terms with their generation, which for the first is a constant that the compiler can use.
pub(crate) type Under<'a> = (&'a Terms, Generation);

impl Terms {
    #[inline]
    pub fn under(&self) -> Under<'_> {
        (self, self.generation)
    }

    /// With a ring for each of `words`, if the policy needs them.
    pub fn first(policy: Policy, words: usize) -> Result<Self, Error> {
        Self::new(policy, 0, Generation::FIRST, words)
    }

    fn new(
        policy: Policy,
        widest: u64,
        generation: Generation,
        words: usize,
    ) -> Result<Self, Error> {
        let widest = policy
            .rate()
            .map_or(widest, |rate| rate.amount().max(widest));
        let rule = Rule::new(policy, widest);
        let ring_pairs = Ring::pairs(&rule);
        let each = (ring_pairs * size_of::<Pair>()) as u64;
        if each * words as u64 > MAX_BYTES.min(isize::MAX as u64) {
            bail!(
                "{policy} takes {each} bytes in each of {words} slots, which is over {} GiB; lower the \
                 capacity, or use sliding_window, or sliced_window with few slices",
                MAX_BYTES >> 30
            );
        }
        Ok(Self {
            rule,
            doubtful_wait: rule.doubtful_wait(),
            policy,
            metered: (policy, rule),
            generation,
            widest,
            rings: (0..ring_pairs * words).map(|_| Pair::default()).collect(),
            ring_pairs,
        })
    }

    fn then(&self, policy: Policy, words: usize) -> Result<Self, Error> {
        let (old, _) = self.metered;
        if old.rate().is_some() && policy.rate().is_some() && old.algorithm() != policy.algorithm()
        {
            bail!(
                "a {} cannot become a {}; keep the algorithm, or build a new limiter",
                old.algorithm(),
                policy.algorithm()
            );
        }
        let next = Self::new(policy, self.widest, self.generation.next(), words)?;
        Ok(match policy.rate() {
            Some(_) => next,
            None => Self {
                metered: self.metered,
                rings: self.rings.clone(),
                ring_pairs: self.ring_pairs,
                ..next
            },
        })
    }

    #[inline(always)]
    pub fn ring(&self, index: usize) -> Ring<'_> {
        Ring::new(&self.rings[index * self.ring_pairs..][..self.ring_pairs])
    }

    /// A one-word state from `old`, in these terms.
    fn carry(&self, old: &Self, state: State, now: Nanos) -> Carried {
        match (&self.rule, &old.metered.1) {
            (Rule::Bucket(new), Rule::Bucket(old)) => new.carry(old, state, now),
            (Rule::FixedWindow(new), Rule::FixedWindow(old)) => new.carry(old, state, now),
            (Rule::SlidingWindow(new), Rule::SlidingWindow(old)) => new.carry(old, state, now),
            _ => Ok(state),
        }
    }

    /// Moves one word here from `old`. Until the swap, decisions go on under `old`, and this
    /// ring is nobody's.
    fn take_over(&self, old: &Self, index: usize, word: &Word, clock: &Clock) {
        let mut copied = None;
        word.update(clock, |seen, now| {
            if seen.is_claimed() {
                thread::yield_now();
                return Step::Again;
            }
            let state = if let (Rule::Log(new), Rule::Log(was)) = (&self.rule, &old.metered.1) {
                let (log, ring) = (was.over(old.ring(index)), self.ring(index));
                let held = log.unpack(seen.state(), now);
                let carried = |(count, expiry)| (count, new.expiry_after(was, expiry, now));
                let mut older = log.holdings(held);
                let newest = older.next_back();
                // A busy word would never hold still for a whole copy, so the copy is kept for
                // as long as calls only join the newest entry.
                let entry = was.entry_of(seen.state());
                let state = match copied {
                    Some((same, state)) if same == entry => state,
                    _ => {
                        if copied.is_some() {
                            ring.clear();
                        }
                        ring.adopt(new, State::FRESH, now, older.map(carried))
                    }
                };
                copied = Some((entry, state));
                ring.adopt(new, state, now, newest.map(carried))
            } else {
                self.carry(old, seen.state(), now)
                    .unwrap_or_else(|most| most)
            };
            Step::Swap(seen.with_state(state).with_generation(self.generation), ())
        });
    }
}

/// The two terms that words can be under once a change has begun.
pub(crate) struct Change {
    from: Terms,
    to: Terms,
}

/// A thread's way to the terms of a word. It reads the latest change before the word, and while
/// it keeps that change, no setter uses its generations again.
pub(crate) struct Reader<'a> {
    charter: &'a Charter,
    change: Option<Loaded<Change>>,
}

impl Reader<'_> {
    /// `None` means that the word must be loaded again.
    #[inline]
    pub fn terms(&mut self, generation: Generation) -> Option<&Terms> {
        if generation == Generation::FIRST {
            return Some(&self.charter.first);
        }
        if self.known(generation).is_none() {
            self.change = Some(self.charter.latest.load());
            return None;
        }
        self.known(generation)
    }

    #[inline]
    fn known(&self, generation: Generation) -> Option<&Terms> {
        let change = self.change.as_ref()?.as_ref()?;
        [&change.to, &change.from]
            .into_iter()
            .find(|terms| terms.generation == generation)
    }
}

/// The newest terms, which a word may not have reached yet.
pub(crate) struct Latest<'a> {
    first: &'a Terms,
    change: Option<Loaded<Change>>,
}

impl Latest<'_> {
    #[inline]
    pub fn terms(&self) -> &Terms {
        self.change
            .as_ref()
            .and_then(|change| change.as_ref())
            .map_or(self.first, |change| &change.to)
    }
}

/// A limiter's first terms, which cost nothing to read, and its latest change.
pub(crate) struct Charter {
    first: Terms,
    latest: ArcSwapOption<Change>,
    /// Set before the first change is made known, by the swap of a word or the setter's return.
    is_changed: Latch,
    /// The change before the latest. Setters queue at this lock.
    retired: Mutex<Option<Arc<Change>>>,
}

impl Charter {
    pub fn new(first: Terms) -> Self {
        Self {
            first,
            latest: ArcSwapOption::empty(),
            is_changed: Latch::default(),
            retired: Mutex::new(None),
        }
    }

    #[inline(always)]
    pub fn first(&self) -> Under<'_> {
        (&self.first, Generation::FIRST)
    }

    /// For `word` and its neighbours.
    #[inline]
    pub fn reader(&self, word: &Word) -> Reader<'_> {
        let is_changed = word.load().generation() != Generation::FIRST;
        Reader {
            charter: self,
            change: is_changed.then(|| self.latest.load()),
        }
    }

    #[inline]
    pub fn latest(&self) -> Latest<'_> {
        Latest {
            first: &self.first,
            change: self.is_changed.is_set().then(|| self.latest.load()),
        }
    }

    /// No change is under way for as long as this is kept.
    pub fn between_changes(&self) -> impl Sized {
        lock(&self.retired)
    }

    /// Moves every word, with its index, to `policy`. `around` is given the sweep to run, unless
    /// the policy is the one in force.
    pub fn amend<'a>(
        &self,
        policy: Policy,
        words: impl Iterator<Item = (usize, &'a Word)> + Clone,
        clock: &Clock,
        around: impl FnOnce(&dyn Fn()),
    ) -> Result<(), Error> {
        let mut retired = lock(&self.retired);
        let from = self.latest().terms().clone();
        if policy == from.policy {
            return Ok(());
        }
        let to = from.then(policy, words.clone().count())?;
        let overflows = |(_, word): (usize, &Word)| {
            let seen = word.load();
            !seen.is_claimed()
                && seen.state() != State::FRESH
                && to.carry(&from, seen.state(), clock.read()).is_err()
        };
        if words.clone().any(overflows) {
            bail!(
                "what is already used would take longer to pay off than {policy} can book ahead; \
                 choose a higher rate, wait, or reset first"
            );
        }
        // This change reuses a generation that the retired one names, so no thread may still
        // be deciding by that one. Dropping it here also keeps that work away from decisions.
        while retired
            .as_mut()
            .is_some_and(|change| Arc::get_mut(change).is_none())
        {
            thread::yield_now();
        }
        let change = Arc::new(Change { from, to });
        self.is_changed.set();
        *retired = self.latest.swap(Some(change.clone()));
        around(&|| {
            words
                .clone()
                .for_each(|(index, word)| change.to.take_over(&change.from, index, word, clock))
        });
        Ok(())
    }
}
