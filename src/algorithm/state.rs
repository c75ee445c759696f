//! The bits of a limit's state, and how far ahead a time in them can point.

use crate::time::Nanos;

/// An algorithm's mutable state, in the low [`State::BITS`] bits of a word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct State(pub u64);

impl State {
    /// The word's four other bits are the engine's flags.
    pub const BITS: u32 = 60;
    /// A limit that was never used, whatever the algorithm and the time.
    pub const FRESH: Self = Self(0);
}

impl std::ops::BitOr for State {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A run of bits in a [`State`]. Each policy sizes its own, so that time gets all that is left.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    shift: u32,
    end: u32,
    pub max: u64,
}

impl Field {
    #[inline]
    pub const fn new(shift: u32, bits: u32) -> Self {
        Self {
            shift,
            end: shift + bits,
            max: (1 << bits) - 1,
        }
    }

    /// The lowest field, wide enough for `max`.
    pub fn lowest(max: u64) -> Self {
        Self::new(0, 0).then(max)
    }

    /// The field above this one, wide enough for `max`.
    #[inline]
    pub fn then(self, max: u64) -> Self {
        self.then_bits(u64::BITS - max.leading_zeros())
    }

    #[inline]
    pub fn then_bits(self, bits: u32) -> Self {
        Self::new(self.end, bits)
    }

    /// All the bits above this field.
    #[inline]
    pub fn then_rest(self) -> Self {
        Self::new(self.end, State::BITS - self.end)
    }

    #[inline]
    pub fn unpack(self, state: State) -> u64 {
        (state.0 >> self.shift) & self.max
    }

    /// Keeps the low bits of `value`.
    #[inline]
    pub fn pack(self, value: u64) -> State {
        State((value & self.max) << self.shift)
    }

    /// How far forward it is from `origin` to the next number that ends in this field's bits.
    #[inline]
    pub fn ahead_of(self, origin: u64, state: State) -> u64 {
        (state.0 >> self.shift).wrapping_sub(origin) & self.max
    }
}

/// The idle time that changes no answer, in a policy whose time field is wide enough.
const LONG_IDLE: Nanos = Nanos::YEAR.times(10);
/// The backward step of the clock that gains nothing, on every policy.
const STEP_BACK: Nanos = Nanos::SECOND.times(10);

/// How a time field that wraps is read: as the future up to `furthest`, and otherwise as the past.
#[derive(Clone, Copy, Debug)]
pub(super) struct Horizon {
    /// The longest delay that a reservation can get.
    pub max_delay: Nanos,
    /// The furthest from now that the state can point.
    pub furthest: Nanos,
}

impl Horizon {
    /// For a field that comes round after `wrap`, in a state that points at most `hold` past
    /// the start of the last booking.
    ///
    /// An idle time that ends just short of a wrap looks like the future, so a field that wraps
    /// within living memory gets a short horizon.
    pub fn new(period: Nanos, hold: Nanos, wrap: Nanos) -> Self {
        let max_delay = if wrap >= Self::ample_wrap(hold) {
            Nanos::YEAR
        } else {
            let wanted = period.times(100).clamp(Nanos::MINUTE, Nanos::YEAR);
            wanted.min(Nanos(wrap.0 / 2))
        };
        Self {
            max_delay,
            furthest: hold + max_delay + STEP_BACK,
        }
    }

    /// The shortest wrap that leaves room for a year of reservations and ten of idleness.
    pub fn ample_wrap(hold: Nanos) -> Nanos {
        hold + Nanos::YEAR + STEP_BACK + LONG_IDLE
    }
}
