//! Time from the CPU's counter, anchored to the operating system's clocks. The only file that
//! names quanta.
//!
//! A reading is the scaled count plus an offset. The scale is a little slow on purpose, and the
//! offset only ever rises, so the clock never goes back. The first caller to find the last anchor
//! 10 ms old raises the offset to meet the operating system's clock again. The same step repairs a
//! counter that was reset while the machine slept.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Instant, SystemTime};

use crate::time::Nanos;

/// How long an anchor is good for.
const ANCHOR_LIFE: u64 = 10_000_000;
/// The scale is slow by one part in this many, which is more than a calibration is ever fast.
/// Readings are then up to 2.5 µs behind.
const SLOW_BY: u64 = 4000;
/// The wall clock is left alone while it is off by less than this, so that it does not jitter.
const WALL_TOLERANCE: u64 = 10_000;

/// What the clock is made from. Times are in nanoseconds.
pub(super) trait Sources {
    fn count(&self) -> u64;

    fn monotonic(&self) -> u64;

    fn wall(&self) -> u64;
}

/// The operating system's wall clock.
pub(super) fn os_wall() -> Nanos {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into()
}

/// The operating system's monotonic clock, counted from the UTC midnight before its first reading.
/// Windows that divide a day then have the same edges in every process, so that saved ones fit.
///
/// The Unix epoch would serve every period, but a log's word has no room for times that large.
pub(super) fn os_monotonic() -> Nanos {
    static FIRST: LazyLock<(Instant, Nanos)> = LazyLock::new(|| {
        let read = |_| (Instant::now(), os_wall(), Instant::now());
        // The quickest of a few tries is one in which the thread did not stall.
        let quickest = (0..3)
            .map(read)
            .min_by_key(|&(before, _, after)| after - before);
        let (instant, wall, _) = quickest.expect("there were three tries");
        (instant, Nanos(wall.0 % Nanos::DAY.0))
    });
    FIRST.1 + FIRST.0.elapsed().into()
}

pub(super) struct Hardware {
    counter: quanta::Clock,
}

impl Sources for Hardware {
    #[inline]
    fn count(&self) -> u64 {
        self.counter.raw()
    }

    fn monotonic(&self) -> u64 {
        os_monotonic().0
    }

    fn wall(&self) -> u64 {
        os_wall().0
    }
}

#[repr(align(128))]
pub(super) struct Counter<S> {
    /// A count is `(count << shift) * scale / 2⁶⁴` nanoseconds. The shift keeps `scale` within
    /// 64 bits on a counter slower than 1 GHz.
    shift: u32,
    scale: u64,
    offset: AtomicI64,
    /// The reading at the last anchor. It is written after the offsets and read before them.
    anchored_at: AtomicU64,
    /// The wall clock less the monotonic one.
    to_wall: AtomicU64,
    /// How far this clock has got ahead of the operating system's, which stops during sleep when
    /// the counter does not.
    lead: AtomicU64,
    sources: S,
}

impl Counter<Hardware> {
    pub fn calibrate() -> Self {
        let counter = quanta::Clock::new();
        Self::new(counter.delta_as_nanos(0, 1 << 32), Hardware { counter })
    }
}

impl<S: Sources> Counter<S> {
    /// `scale` is the nanoseconds in 2³² counts.
    fn new(scale: u64, sources: S) -> Self {
        let shift = (scale >> 32).checked_ilog2().map_or(0, |log| log + 1);
        let counter = Self {
            shift,
            scale: (scale - scale / SLOW_BY) << (32 - shift),
            offset: AtomicI64::new(0),
            anchored_at: AtomicU64::new(0),
            to_wall: AtomicU64::new(sources.wall()),
            lead: AtomicU64::new(0),
            sources,
        };
        counter.offset.store(-counter.scaled_count(), Relaxed);
        counter.anchor();
        counter
    }

    #[inline(always)]
    fn scaled_count(&self) -> i64 {
        ((u128::from(self.sources.count() << self.shift) * u128::from(self.scale)) >> 64) as i64
    }

    #[inline(always)]
    pub fn monotonic(&self) -> Nanos {
        let scaled = self.scaled_count();
        let anchored_at = self.anchored_at.load(Acquire);
        let now = scaled
            .wrapping_add(self.offset.load(Acquire))
            .cast_unsigned();
        if now.wrapping_sub(anchored_at) < ANCHOR_LIFE {
            Nanos(now)
        } else {
            self.anchor()
        }
    }

    #[inline(always)]
    pub fn wall(&self) -> Nanos {
        Nanos(self.monotonic().0.wrapping_add(self.to_wall.load(Relaxed)))
    }

    /// Any number of threads may do this at once. Each reads the counter last, so one that stalls
    /// proposes too low an offset, which changes nothing.
    #[cold]
    #[inline(never)]
    fn anchor(&self) -> Nanos {
        let anchored_at = self.anchored_at.load(Acquire).cast_signed();
        let (offset, lead) = (self.offset.load(Acquire), self.lead.load(Relaxed));
        let by_os = (self.sources.monotonic() + lead).cast_signed();
        let scaled = self.scaled_count();
        let by_counter = scaled.wrapping_add(offset);
        let life = ANCHOR_LIFE.cast_signed();
        // A counter that was reset resumes above every reading that the last anchor can have given.
        let at_least = if by_counter < anchored_at - life {
            anchored_at + life
        } else {
            anchored_at
        };
        let now = by_counter.max(by_os).max(at_least);
        self.offset.fetch_max(now.wrapping_sub(scaled), AcqRel);

        let (wall, os_again) = (self.sources.wall(), self.sources.monotonic() + lead);
        // These comparisons mean nothing if the thread stalled between its readings.
        if os_again - by_os.cast_unsigned() < WALL_TOLERANCE {
            self.lead.fetch_max(
                lead + now
                    .cast_unsigned()
                    .saturating_sub(os_again + ANCHOR_LIFE / 10),
                Relaxed,
            );
            let to_wall = wall.wrapping_sub(now.cast_unsigned());
            if to_wall.abs_diff(self.to_wall.load(Relaxed)) > WALL_TOLERANCE {
                self.to_wall.store(to_wall, Relaxed);
            }
        }
        self.anchored_at.fetch_max(now.cast_unsigned(), AcqRel);
        Nanos(now.cast_unsigned())
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    const MS: u64 = 1_000_000;

    /// Three counts a nanosecond.
    struct Machine {
        count: Cell<u64>,
        monotonic: Cell<u64>,
        wall: Cell<u64>,
    }

    impl Sources for Machine {
        fn count(&self) -> u64 {
            self.count.get()
        }

        fn monotonic(&self) -> u64 {
            self.monotonic.get()
        }

        fn wall(&self) -> u64 {
            self.wall.get()
        }
    }

    /// With a calibration that is off by `ppm`.
    fn counter(ppm: i64) -> Counter<Machine> {
        let machine = Machine {
            count: Cell::new(1 << 50),
            monotonic: Cell::new(0),
            wall: Cell::new(1 << 60),
        };
        let scale = (1_i64 << 32) / 3;
        Counter::new((scale + scale * ppm / 1_000_000) as u64, machine)
    }

    /// Reads the clock each millisecond, checks that it never goes back, and returns how far it moved.
    fn run(counter: &Counter<Machine>, millis: u64) -> u64 {
        let (machine, first) = (&counter.sources, counter.monotonic());
        let last = (0..millis).fold(first, |last, _| {
            machine.count.update(|count| count + 3 * MS);
            machine.monotonic.update(|time| time + MS);
            machine.wall.update(|time| time + MS);
            assert!(counter.monotonic() > last);
            counter.monotonic()
        });
        last.0 - first.0
    }

    #[test]
    fn a_calibration_error_does_not_add_up() {
        for ppm in [-200, 0, 200] {
            assert!(
                run(&counter(ppm), 100_000).abs_diff(100_000 * MS) < 5000,
                "{ppm}"
            );
        }
    }

    #[test]
    fn the_clock_goes_on_at_its_pace_after_the_counter_jumps() {
        for count in [0, 1 << 49, 1 << 51] {
            let counter = counter(0);
            run(&counter, 1005);
            let before = counter.monotonic();
            counter.sources.count.set(count);
            let step = counter.monotonic().0.checked_sub(before.0).unwrap();
            assert!(step <= ANCHOR_LIFE || count > 1 << 50, "{count}");
            assert!(
                run(&counter, 100_000).abs_diff(100_000 * MS) < 2 * MS,
                "{count}"
            );
        }
    }

    #[test]
    fn the_wall_clock_follows_the_systems_time_when_that_is_set() {
        let counter = counter(100);
        for time in [1 << 61, 1 << 59, 5] {
            counter.sources.wall.set(time);
            run(&counter, 11);
            assert!(counter.wall().0.abs_diff(counter.sources.wall()) < 2 * WALL_TOLERANCE);
        }
    }
}
