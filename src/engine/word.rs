//! The atomic word that decides, and the one loop that updates it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::algorithm::State;
use crate::sync::AtomicU64;

/// A word's value.
///
/// ```text
///  63        62       61     60           59 - 0
/// claimed | sealed | held | generation | state ^ salt
/// ```
///
/// - **Claimed:** a thread is handing this slot of a table to another key.
/// - **Sealed:** the state is frozen here, and goes on in a [`HeapState`](super::heap::HeapState).
/// - **Held:** the limit may be paused or have a queue, so a decision must look up its hold.
/// - **Generation:** tells a limiter's current config from the one before.
///
/// A claim has no generation. So the claimed and generation bits together mean something else: the
/// state is under a key's own policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packed(u64);

/// The generation and the salt that a word has for one key under one config.
///
/// The salt guards against the ABA problem. Without it, a call could load a word, stall while the
/// slot went to another key or the policy changed, and then win its compare-and-swap because the
/// new state happened to have the same bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mask(u64);

impl Mask {
    /// The mask of a limiter's first config, which has no salt.
    pub const FIRST: Self = Self(0);

    /// For a key's own config.
    pub fn own(salt: u64) -> Self {
        Self(Packed::OWN | salt & Packed::STATE)
    }

    pub fn new(is_odd_generation: bool, salt: u64) -> Self {
        Self(u64::from(is_odd_generation) << State::BITS | salt & Packed::STATE)
    }

    #[inline]
    pub fn for_key(self, key: u64) -> Self {
        Self(self.0 ^ key & Packed::STATE)
    }
}

impl Packed {
    const STATE: u64 = (1 << State::BITS) - 1;
    const GENERATION: u64 = 1 << State::BITS;
    const OWN: u64 = Self::CLAIMED.0 | Self::GENERATION;
    const HELD: u64 = 1 << 61;
    const SEALED: u64 = 1 << 62;
    /// A slot that holds no key.
    pub const VACANT: Self = Self(0);
    pub const CLAIMED: Self = Self(1 << 63);
    /// A claim that its thread must give up.
    pub const REVOKED: Self = Self(1 << 63 | 1);

    #[inline]
    pub fn new(state: State, mask: Mask) -> Self {
        Self(state.0 ^ mask.0)
    }

    #[inline]
    pub fn state(self, mask: Mask) -> State {
        State((self.0 ^ mask.0) & Self::STATE)
    }

    /// Whether the word is not a claim, sealed or held, and has the mask's generation.
    #[inline]
    pub fn is_plain(self, mask: Mask) -> bool {
        self.0 ^ mask.0 <= Self::STATE
    }

    /// A key's own policy counts as a third generation, besides the default's two.
    #[inline]
    pub fn has_generation_of(self, mask: Mask) -> bool {
        (self.0 ^ mask.0) & Self::OWN == 0
    }

    /// Whether the state is under a key's own policy.
    #[inline]
    pub fn is_own(self) -> bool {
        self.0 & Self::OWN == Self::OWN
    }

    #[inline]
    pub fn is_held(self) -> bool {
        self.0 & Self::HELD != 0
    }

    #[inline]
    pub fn with_held(self, is_held: bool) -> Self {
        Self(self.0 & !Self::HELD | if is_held { Self::HELD } else { 0 })
    }

    #[inline]
    pub fn is_sealed(self) -> bool {
        self.0 & Self::SEALED != 0
    }

    pub fn sealed(self) -> Self {
        Self(self.0 | Self::SEALED)
    }

    #[inline]
    pub fn is_claimed(self) -> bool {
        self.0 & Self::OWN == Self::CLAIMED.0
    }

    /// For a table whose words have a layout of their own below the claimed flag.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn into_atomic(self) -> AtomicU64 {
        AtomicU64::new(self.0)
    }
}

/// What [`Word::update`] is to do with the value that it has shown.
pub(super) enum Next<T> {
    Return(T),
    /// Return this if the word can be changed to the new value, and otherwise try again.
    Swap(Packed, T),
    Reload,
}

/// Loads are `Acquire` and writes `Release`, so that a thread that sees a value also sees the
/// slot's key, the config, the ring and the hold as the writer of that value left them.
#[derive(Clone, Copy)]
pub(crate) struct Word<'a>(pub &'a AtomicU64);

impl Word<'_> {
    #[inline]
    pub fn load(self) -> Packed {
        Packed(self.0.load(Acquire))
    }

    /// On failure, returns the value that the word has instead.
    #[inline]
    pub fn compare_and_swap(self, seen: Packed, next: Packed) -> Result<(), Packed> {
        match self.0.compare_exchange(seen.0, next.0, AcqRel, Acquire) {
            Ok(_) => Ok(()),
            Err(actual) => Err(Packed(actual)),
        }
    }

    /// Only for a thread that has claimed the word, or has not shared it yet.
    pub fn store(self, next: Packed) {
        self.0.store(next.0, Release);
    }

    /// The compare-and-swap loop. It starts from `seen`, a value that the caller has loaded.
    ///
    /// The loser of a race has just been given the cache line, so it tries again at once with the
    /// value that the compare-and-swap returned.
    #[inline(always)]
    pub(super) fn update<T>(self, mut seen: Packed, mut step: impl FnMut(Packed) -> Next<T>) -> T {
        loop {
            seen = match step(seen) {
                Next::Return(outcome) => return outcome,
                Next::Swap(next, outcome) => match self.compare_and_swap(seen, next) {
                    Ok(()) => return outcome,
                    Err(actual) => actual,
                },
                Next::Reload => self.load(),
            };
        }
    }
}
