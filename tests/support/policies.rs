//! Policies and calls to test with.

use std::time::Duration;

use fastrand::Rng;

use super::model::{Model, Shape};
use super::{DAY, MS, NANO, SECOND};

pub const ALGORITHMS: [&str; 7] = [
    "token_bucket",
    "leaky_bucket",
    "fixed_window",
    "aligned_window",
    "sliding_window",
    "sliced_window",
    "sliding_log",
];

/// Every algorithm at `rate`, with a burst or capacity of the amount.
pub fn every_algorithm(rate: &str) -> [String; 7] {
    ALGORITHMS.map(|algorithm| match (algorithm, rate.split_once('/')) {
        ("leaky_bucket", Some((amount, _))) => format!("{algorithm} {rate} capacity {amount}"),
        _ => format!("{algorithm} {rate}"),
    })
}

/// From 1 to `max`: often an end, and otherwise of any magnitude.
pub fn up_to(rng: &mut Rng, max: u64) -> u64 {
    match rng.u8(..8) {
        0 => 1,
        1 => max,
        _ => {
            let cap = max >> rng.u32(..=max.ilog2());
            rng.u64(1..=cap)
        }
    }
}

/// Amounts to 10,000, in periods of whole milliseconds up to an hour.
pub fn in_exact_range(rng: &mut Rng) -> Model {
    let (amount, millis) = (up_to(rng, 10_000), up_to(rng, 3_600_000));
    let size = up_to(rng, 3 * amount);
    let shape = match rng.u8(..7) {
        0 => Shape::Token { burst: size },
        1 => Shape::Leaky { capacity: size },
        2 => Shape::Fixed,
        3 => Shape::Aligned,
        4 => Shape::Sliding,
        5 => Shape::Sliced {
            slices: up_to(rng, millis.min(1000)),
        },
        _ => Shape::Log,
    };
    Model::new(shape, amount, Duration::from_millis(millis))
}

/// Any policy in range, and often one at an edge of it.
pub fn in_whole_range(rng: &mut Rng) -> Model {
    let period = match rng.u8(..4) {
        0 => *rng.choice(&[MS, SECOND, DAY, DAY * 366]).unwrap(),
        1 => Duration::from_millis(up_to(rng, 366 * 86_400_000)),
        _ => MS - NANO + Duration::from_nanos(up_to(rng, (DAY * 366 - MS).as_nanos() as u64)),
    };
    let nanos = period.as_nanos();
    let fast = up_to(rng, (nanos * 100) as u64);
    let ten_years = u128::from(fast) * (DAY * 3660).as_nanos() / nanos;
    let size = up_to(rng, ten_years.min(1_000_000_000_000_000) as u64);
    let (one_count, two_counts) = (up_to(rng, (1 << 32) - 1), up_to(rng, (1 << 20) - 1));
    let slices = up_to(rng, period.as_millis().min(1000) as u64);
    let (shape, amount) = match rng.u8(..7) {
        0 => (Shape::Token { burst: size }, fast),
        1 => (Shape::Leaky { capacity: size }, fast),
        2 => (Shape::Fixed, one_count),
        3 => (Shape::Aligned, up_to(rng, (1 << 42) - 1)),
        4 => (Shape::Sliding, two_counts),
        5 => (Shape::Sliced { slices }, one_count),
        _ => (Shape::Log, two_counts),
    };
    Model::new(shape, amount, period)
}

pub fn cost(rng: &mut Rng, model: &Model) -> u64 {
    match rng.u8(..40) {
        0 => 0,
        1 => model.max_cost() + 1,
        _ => up_to(rng, model.max_cost()),
    }
}

/// A whole number of `grain`, from none to a few periods.
pub fn pause(rng: &mut Rng, model: &Model, grain: Duration) -> Duration {
    let grains = (model.period.as_nanos() / grain.as_nanos()) as u64;
    let count = match rng.u8(..12) {
        0..4 => 0,
        4 => grains,
        5 => rng.u64(..=3 * grains),
        _ => up_to(rng, grains.div_ceil(2)),
    };
    Duration::from_nanos(count * grain.as_nanos() as u64)
}
