//! The one word that decides, and the loop that updates it.

use std::cell::Cell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::algorithm::State;
use crate::clock::Clock;
use crate::sync::{AtomicU64, thread_local};
use crate::time::Nanos;

/// The word's value.
///
/// ```text
///  63        62     61 - 60      59 - 0
/// claimed | held | generation | state
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packed(u64);

/// Which policy a word's state belongs to. Zero is the limiter's first, and changes take turns
/// at the other three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

impl Generation {
    pub const FIRST: Self = Self(0);

    pub fn next(self) -> Self {
        Self(self.0 % 3 + 1)
    }
}

impl Packed {
    const STATE: u64 = (1 << State::BITS) - 1;
    const GENERATION: u64 = 3 << State::BITS;
    const HELD: u64 = 1 << 62;
    /// A keyed slot that one thread is handing to a new key.
    pub const CLAIMED: Self = Self(1 << 63);
    /// A claim that must be given up, because a rival has one for the same key.
    pub const REVOKED: Self = Self(1 << 63 | 1);

    #[inline]
    pub fn state(self) -> State {
        State(self.0 & Self::STATE)
    }

    #[inline]
    pub fn with_state(self, state: State) -> Self {
        Self(self.0 & !Self::STATE | state.0)
    }

    #[inline]
    pub fn generation(self) -> Generation {
        Generation((self.0 & Self::GENERATION) >> State::BITS)
    }

    pub fn with_generation(self, generation: Generation) -> Self {
        Self(self.0 & !Self::GENERATION | generation.0 << State::BITS)
    }

    /// The limit is paused or has a queue, and its [`Hold`](crate::hold::Hold) says which.
    #[inline]
    pub fn is_held(self) -> bool {
        self.0 & Self::HELD != 0
    }

    pub fn with_held(self, held: bool) -> Self {
        Self(self.0 & !Self::HELD | if held { Self::HELD } else { 0 })
    }

    #[inline]
    pub fn is_claimed(self) -> bool {
        self.0 >= Self::CLAIMED.0
    }

    /// Nothing but a state of that generation.
    #[inline]
    pub fn is_plain(self, generation: Generation) -> bool {
        self.0 ^ generation.0 << State::BITS <= Self::STATE
    }
}

/// What to do with the word, having seen it and the time.
pub(crate) enum Step<T> {
    /// Write nothing, and return this.
    Leave(T),
    /// Return this if the word can be swapped for the new value.
    Swap(Packed, T),
    /// Look at the word and the clock again.
    Again,
    /// The step made its own swap, and lost.
    Lost,
}

impl<T> Step<T> {
    #[inline(always)]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Leave(outcome) => Step::Leave(change(outcome)),
            Self::Swap(next, outcome) => Step::Swap(next, change(outcome)),
            Self::Again => Step::Again,
            Self::Lost => Step::Lost,
        }
    }

    /// `None` if the word must be looked at again.
    pub fn outcome(self) -> Option<T> {
        match self {
            Self::Leave(outcome) | Self::Swap(_, outcome) => Some(outcome),
            Self::Again | Self::Lost => None,
        }
    }
}

/// Why an attempt did not end the call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Miss {
    LostAt(Nanos),
    Again,
    /// The word is under another policy.
    Changed,
    /// The key has none, and every slot on its way has been used.
    NoSlot,
    /// There is more to it than a rule and a word.
    Unusual,
}

/// Loads are `Acquire` and writes `Release`, so that a thread sees the ring, the hold, the
/// policy and a slot's key as the writer of the value left them.
#[derive(Debug, Default)]
pub(crate) struct Word(AtomicU64);

impl Word {
    pub fn new(value: Packed) -> Self {
        Self(AtomicU64::new(value.0))
    }

    #[inline]
    pub fn load(&self) -> Packed {
        Packed(self.0.load(Acquire))
    }

    /// Tells whether the word was `seen`, and so is now `next`.
    #[inline]
    pub fn swap(&self, seen: Packed, next: Packed) -> bool {
        self.0
            .compare_exchange(seen.0, next.0, AcqRel, Acquire)
            .is_ok()
    }

    /// Only for the thread that has claimed the word.
    pub fn store(&self, next: Packed) {
        self.0.store(next.0, Release);
    }

    /// Takes a step that was worked out from `seen`, and from a reading taken after that. The
    /// other way round, a thread that stalled between the two would judge a new state by an old
    /// time, and could take it for the past.
    #[inline(always)]
    pub fn commit<T>(&self, seen: Packed, now: Nanos, step: Step<T>) -> Result<T, Miss> {
        match step {
            Step::Leave(outcome) => Ok(outcome),
            Step::Swap(next, outcome) if self.swap(seen, next) => Ok(outcome),
            Step::Swap(..) | Step::Lost => Err(Miss::LostAt(now)),
            Step::Again => Err(Miss::Again),
        }
    }

    /// Runs `step` until it leaves the word or wins the swap.
    #[inline]
    pub fn update<T>(&self, clock: &Clock, mut step: impl FnMut(Packed, Nanos) -> Step<T>) -> T {
        let mut backoff = Backoff::default();
        loop {
            let (seen, now) = (self.load(), clock.read());
            match self.commit(seen, now, step(seen, now)) {
                Ok(outcome) => return outcome,
                Err(Miss::LostAt(now)) => backoff.after_loss(now),
                Err(_) => {}
            }
        }
    }
}

/// The loser of a swap now has the cache line, and as a rule does best to try again at once.
/// It steps aside at most once in a call and then insists, which keeps it from starving.
#[derive(Default)]
pub(crate) struct Backoff {
    insists: bool,
}

impl Backoff {
    #[inline]
    pub fn after_loss(&mut self, now: Nanos) {
        if !self.insists && Losses::call_for_a_pause(now) {
            (0..Losses::PAUSES).for_each(|_| std::hint::spin_loop());
            self.insists = true;
        }
    }
}

/// A thread's recent lost swaps. When they come thick and fast, handing the cache line back and
/// forth costs more than the calls, and threads get more done by taking turns. A back-off that
/// starts afresh in each call cannot tell that from one unlucky collision on a busy word.
#[derive(Clone, Copy, Default)]
struct Losses {
    last: Nanos,
    score: u32,
}

impl Losses {
    const CLOSE: Nanos = Nanos(500);
    const TOO_MANY: u32 = 8;
    /// Long enough for the others to make a thousand calls, so that few calls meet a pause.
    const PAUSES: u32 = 1536;

    /// Scores a loss. The score is kept while the thread has the word to itself, so that when
    /// another comes back from its pause, this one is nearer to yielding.
    fn call_for_a_pause(now: Nanos) -> bool {
        thread_local!(static LOSSES: Cell<Losses> = Cell::default());
        LOSSES.with(|losses| {
            let Losses { last, score } = losses.get();
            let score = if now.since(last) < Self::CLOSE {
                score + 1
            } else {
                score.saturating_sub(1)
            };
            losses.set(Losses {
                last: now,
                score: score % Self::TOO_MANY,
            });
            score == Self::TOO_MANY
        })
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_plain_only_with_no_flag_and_in_its_own_generation() {
        let generations: Vec<_> =
            std::iter::successors(Some(Generation::FIRST), |last| Some(last.next()))
                .take(4)
                .collect();
        for (own, state) in generations
            .iter()
            .flat_map(|&own| [0, 5, Packed::STATE].map(|state| (own, state)))
        {
            let word = Packed(state).with_generation(own);
            assert!(
                generations
                    .iter()
                    .all(|&other| word.is_plain(other) == (other == own))
            );
            assert!(!word.with_held(true).is_plain(own) && !Packed::CLAIMED.is_plain(own));
        }
    }

    #[test]
    fn a_thread_pauses_at_every_eighth_close_loss_and_a_quiet_spell_takes_one_off() {
        let mut now = Nanos::ZERO;
        let mut pauses_at = |gaps: &[u64]| {
            let pauses = gaps.iter().map(|&gap| {
                now = now + Nanos(gap);
                Losses::call_for_a_pause(now)
            });
            (1..)
                .zip(pauses)
                .filter(|&(_, pauses)| pauses)
                .map(|(loss, _)| loss)
                .collect::<Vec<_>>()
        };
        assert_eq!(pauses_at(&[499; 16]), [8, 16]);
        assert!(pauses_at(&[500; 100]).is_empty());
        assert_eq!(pauses_at(&[1, 1, 1, 9000, 1, 1, 1, 1, 1, 1]), [10]);
    }

    #[test]
    fn a_call_pauses_once_and_then_insists() {
        let mut backoff = Backoff::default();
        for loss in 1..=12 {
            backoff.after_loss(Nanos(loss));
            assert_eq!(backoff.insists, loss >= 8);
        }
        // The losses after the pause were not scored.
        assert!((0..7).all(|_| !Losses::call_for_a_pause(Nanos(12))));
    }
}
