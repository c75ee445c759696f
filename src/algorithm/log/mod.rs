//! The sliding log and the sliced window, which is a log whose ticks are slices.
//!
//! Calls in one tick share an entry. The state is the newest entry, `low bits of its tick |
//! its place in the ring | low bits of its running total`, and a [`History`] has the older ones.

mod history;
mod rule;

pub(crate) use history::{Entry, Handover, History, Release};
pub(crate) use rule::{Held, LogOver};

use super::word::Field;
use super::{Standing, State, end_under};
use crate::policy::Rate;
use crate::time::{Grid, Nanos};

/// Up to this amount a log has an entry for every permit, and so needs no coarse tick.
pub(crate) const EXACT_AMOUNT: u64 = 10_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Log {
    amount: u64,
    grid: Grid,
    /// Ticks in a period.
    length: u64,
    sliced: bool,
    total: Field,
    place: Field,
    expiry: Field,
}

impl Log {
    pub fn sliced(rate: Rate, widest: u64, slices: u64) -> Self {
        Self::new(rate, widest, slices, true)
    }

    /// Takes the finest decimal tick, from a microsecond, at which the state's part of it does
    /// not come round for 32 periods.
    pub fn exact(rate: Rate, widest: u64) -> Self {
        let period = rate.nanos().0;
        let most = Field::lowest(2 * widest)
            .then(widest.max(3))
            .then_rest()
            .max
            / 32;
        let length = (3..18)
            .map(|power| 10_u64.pow(power))
            .find(|tick| period / tick <= most)
            .filter(|&tick| widest <= EXACT_AMOUNT && period.is_multiple_of(tick))
            .map_or(1000, |tick| period / tick);
        Self::new(rate, widest, length, false)
    }

    fn new(rate: Rate, widest: u64, length: u64, sliced: bool) -> Self {
        // With a bit to spare, for `has_come_round`.
        let total = Field::lowest(2 * widest);
        // A place for each entry that can be live at once, and one for the total before them.
        let place = total.then(widest.min(length + 1).max(3));
        Self {
            amount: rate.amount(),
            grid: Grid::new(rate.nanos(), length),
            length,
            sliced,
            total,
            place,
            expiry: place.then_rest(),
        }
    }

    /// The tick here at which permits come back that `old` held until `expiry`.
    pub fn expiry_after(&self, old: &Self, expiry: u64, now: Nanos) -> u64 {
        let period = |log: &Self| log.grid.start_of(log.length);
        let start = expiry.saturating_sub(old.length + u64::from(old.sliced));
        let held = (old.grid.start_of(start), old.grid.start_of(expiry));
        self.grid
            .round_up(end_under(period(self), period(old), held, now))
    }

    /// The one entry that holds `standing`'s permits for as long as any of them is held.
    pub fn summary(&self, standing: Standing, now: Nanos) -> (u64, u64) {
        (
            self.amount - standing.remaining(),
            self.grid.round_up(now + standing.reset_after()),
        )
    }

    /// What stays the same in a state while calls join its entry.
    pub fn entry_of(&self, state: State) -> (u64, u64) {
        (self.place.unpack(state), self.expiry.unpack(state))
    }

    /// The most that an entry counts. It is at least the amount, so only what is adopted can be more.
    #[inline(always)]
    fn fullest(&self) -> u64 {
        self.total.max / 2
    }

    /// A power of two.
    pub fn places(&self) -> usize {
        self.place.max as usize + 1
    }

    #[inline(always)]
    pub fn over<H: History>(&self, history: H) -> LogOver<'_, H> {
        LogOver { log: self, history }
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_log_has_the_finest_tick_that_lasts_32_periods_or_else_a_thousand_ticks() {
        for (amount, period, ticks) in [
            (5, Duration::from_secs(900), 900_000_000),
            (10_000, Duration::from_secs(67), 67_000_000),
            (10_000, Duration::from_secs(68), 6_800_000),
            (10_000, Duration::from_secs(3600), 36_000_000),
            (10_001, Duration::from_secs(1), 1000),
            (5, Duration::from_nanos(1_000_001_500), 1000),
        ] {
            let log = Log::exact(Rate::new(amount, period), amount);
            assert_eq!(log.length, ticks, "{amount} in {period:?}");
        }
    }
}
