//! Nanoseconds, and two ways to turn them into an algorithm's own time without dividing.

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
    #[inline(always)]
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

/// A `u128` in two halves. Answers carry these, and a real one in them would keep the compiler
/// from holding an answer in registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wide {
    high: u64,
    low: u64,
}

impl Wide {
    #[inline(always)]
    pub const fn new(value: u128) -> Self {
        Self {
            high: (value >> 64) as u64,
            low: value as u64,
        }
    }

    #[inline(always)]
    pub fn get(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }
}

/// How many of an algorithm's units pass in a nanosecond, with 64 binary places.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace(Wide);

impl Pace {
    /// For an algorithm whose unit is the nanosecond.
    pub const NANOS: Self = Self(Wide::new(1 << 64));

    /// Rounds up, by too little to add a unit in any time that a `u64` can hold. So wherever the
    /// true count of units is a whole number, [`Self::units_in`] gives exactly that.
    pub fn new(units: u64, per: Nanos) -> Self {
        Self(Wide::new((u128::from(units) << 64).div_ceil(per.0.into())))
    }

    /// Rounds down, and wraps at 2⁶⁴.
    #[inline(always)]
    pub fn units_in(self, time: Nanos) -> u64 {
        (self.0.get().wrapping_mul(time.0.into()) >> 64) as u64
    }

    /// Rounds up, so the units have passed by then.
    #[inline]
    pub fn time_for(self, units: u64) -> Nanos {
        if units == 0 || self.0.get() == Self::NANOS.0.get() {
            return Nanos(units);
        }
        let nanos = ((u128::from(units) << 64) - 1) / self.0.get() + 1;
        Nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

/// Time cut into equal ticks from the clock's zero. A tick need not be whole nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    /// With 128 binary places, rounded up.
    ticks_per_nano: u128,
    /// With 64 binary places, rounded down.
    nanos_per_tick: u128,
}

/// Where a reading lies on a [`Grid`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub time: Nanos,
    pub tick: u64,
    /// False at the tick's first instant.
    pub inside: bool,
}

impl Grid {
    /// Exact if a tick is longer than a nanosecond, and is either whole nanoseconds or a
    /// microsecond and more with at most 1,000 to the period.
    pub fn new(period: Nanos, ticks: u64) -> Self {
        let (period, ticks) = (u128::from(period.0), u128::from(ticks));
        let (high, rest) = ((ticks << 64) / period, (ticks << 64) % period);
        Self {
            ticks_per_nano: (high << 64) + (rest << 64).div_ceil(period),
            nanos_per_tick: (period << 64) / ticks,
        }
    }

    #[inline(always)]
    pub fn locate(self, time: Nanos) -> Moment {
        let nanos = u128::from(time.0);
        let (high, low) = (self.ticks_per_nano >> 64, self.ticks_per_nano as u64);
        let ticks = nanos * high + ((nanos * u128::from(low)) >> 64);
        Moment {
            time,
            tick: (ticks >> 64) as u64,
            inside: ticks as u64 != 0,
        }
    }

    /// The first tick that starts at `time` or later.
    pub fn round_up(self, time: Nanos) -> u64 {
        let tick = self.locate(time).tick;
        tick + u64::from(self.start_of(tick) < time)
    }

    /// The first reading that lies in `tick`.
    #[inline(always)]
    pub fn start_of(self, tick: u64) -> Nanos {
        let nanos = self.nanos_per_tick.wrapping_mul(tick.into());
        Nanos((nanos.wrapping_add(u64::MAX.into()) >> 64) as u64)
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use super::*;

    #[test]
    fn grid_agrees_with_division_around_every_boundary() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let period = 1_000_000 + (rng.u64(..Nanos::YEAR.0) >> rng.u32(..56));
            let ticks = rng.u64(1..=1000);
            let grid = Grid::new(Nanos(period), ticks);
            let near = rng.u64(..Nanos::MAX.0) >> rng.u32(..60);
            let (period, ticks) = (u128::from(period), u128::from(ticks));
            let tick = u128::from(near) * ticks / period;
            let start = (tick * period).div_ceil(ticks) as u64;
            assert_eq!(grid.start_of(tick as u64), Nanos(start));
            for time in [start.saturating_sub(1), start, start + 1, near] {
                let (moment, exact) = (grid.locate(Nanos(time)), u128::from(time) * ticks);
                assert_eq!(u128::from(moment.tick), exact / period);
                assert_eq!(moment.inside, exact % period != 0);
            }
        }
    }
}
