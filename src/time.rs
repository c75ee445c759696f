//! Nanoseconds, and exact conversions between them and an algorithm's own units.

use std::time::Duration;

/// A clock reading or a length of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nanos(pub u64);

impl Nanos {
    pub const ZERO: Self = Self(0);
    pub const MILLISECOND: Self = Self(1_000_000);
    pub const SECOND: Self = Self(1_000_000_000);
    pub const MINUTE: Self = Self::SECOND.times(60);
    pub const DAY: Self = Self::SECOND.times(86_400);
    pub const YEAR: Self = Self::DAY.times(366);
    /// 292 years. The spare top bit lets the algorithms add to a reading without overflow.
    pub const MAX: Self = Self(u64::MAX / 2);

    pub const fn times(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }

    /// Zero if `earlier` is not earlier.
    #[inline]
    pub fn since(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }
}

impl std::ops::Add for Nanos {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos().min(Self::MAX.0.into()) as u64)
    }
}

impl From<Nanos> for Duration {
    #[inline]
    fn from(nanos: Nanos) -> Self {
        Self::from_nanos(nanos.0)
    }
}

/// A fraction that any `u64` can be multiplied by exactly, with no division.
///
/// It has 128 binary places and is rounded up. The error of a product is then below 2⁻⁶⁴, which
/// is less than the smallest true remainder, so both roundings of the product come out right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ratio {
    whole: u64,
    high: u64,
    low: u64,
}

impl Ratio {
    pub fn new(numerator: u64, denominator: u64) -> Self {
        let (rest, divisor) = (u128::from(numerator % denominator), u128::from(denominator));
        Self {
            whole: numerator / denominator,
            high: ((rest << 64) / divisor) as u64,
            low: (((rest << 64) % divisor) << 64).div_ceil(divisor) as u64,
        }
    }

    /// The whole part of the product, which wraps at 2⁶⁴, and whether there is a remainder.
    #[inline(always)]
    fn times(self, factor: u64) -> (u64, bool) {
        if self.high == 0 && self.low == 0 {
            return (factor.wrapping_mul(self.whole), false);
        }
        let wide = u128::from(factor);
        let fraction = wide * u128::from(self.high) + ((wide * u128::from(self.low)) >> 64);
        let whole = factor.wrapping_mul(self.whole);
        (
            whole.wrapping_add((fraction >> 64) as u64),
            fraction as u64 != 0,
        )
    }

    #[inline(always)]
    pub fn floor(self, factor: u64) -> u64 {
        self.times(factor).0
    }

    #[inline(always)]
    pub fn ceil(self, factor: u64) -> u64 {
        let (whole, has_remainder) = self.times(factor);
        whole.wrapping_add(has_remainder.into())
    }
}

/// Time cut into equal ticks from the clock's zero. A tick need not be whole nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Grid {
    ticks_per_nano: Ratio,
    nanos_per_tick: Ratio,
}

/// Where a reading lies on a [`Grid`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Moment {
    pub time: Nanos,
    pub tick: u64,
    /// False at the tick's first instant.
    pub inside: bool,
}

impl Grid {
    pub fn new(period: Nanos, ticks: u64) -> Self {
        Self {
            ticks_per_nano: Ratio::new(ticks, period.0),
            nanos_per_tick: Ratio::new(period.0, ticks),
        }
    }

    #[inline(always)]
    pub fn locate(&self, time: Nanos) -> Moment {
        let (tick, inside) = self.ticks_per_nano.times(time.0);
        Moment { time, tick, inside }
    }

    /// The tick that `time` lies in, which is also the number of whole ticks in that length.
    #[inline(always)]
    pub fn tick_at(&self, time: Nanos) -> u64 {
        self.ticks_per_nano.floor(time.0)
    }

    /// The first tick that starts at `time` or later.
    pub fn round_up(&self, time: Nanos) -> u64 {
        let tick = self.tick_at(time);
        tick.wrapping_add((self.start_of(tick) < time).into())
    }

    /// The first reading that lies in `tick`, which is also the length of that many ticks.
    #[inline(always)]
    pub fn start_of(&self, tick: u64) -> Nanos {
        Nanos(self.nanos_per_tick.ceil(tick))
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_agrees_with_division_around_every_multiple() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut any = || (rng.u64(..) >> rng.u32(..64)).max(1);
        for _ in 0..100_000 {
            let (numerator, denominator, near) = (any(), any(), any());
            let ratio = Ratio::new(numerator, denominator);
            let multiple = near - near % denominator;
            for factor in [
                near,
                multiple,
                multiple.wrapping_sub(1),
                multiple.wrapping_add(1),
            ] {
                let product = u128::from(factor) * u128::from(numerator);
                assert_eq!(
                    ratio.floor(factor),
                    (product / u128::from(denominator)) as u64
                );
                assert_eq!(
                    ratio.ceil(factor),
                    product.div_ceil(denominator.into()) as u64
                );
            }
        }
    }
}
