//! A policy in the script's terms, which `script/policy.lua` reads.

use crate::algorithm::EXACT_AMOUNT;
use crate::policy::{Kind, Policy, Rate};
use crate::time::Nanos;

pub(super) const MICROSECOND: u64 = 1000;
/// The script divides exactly by numbers up to this.
const MAX_DIVISOR: u64 = 1 << 50;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Terms {
    pub policy: Policy,
    /// When the limiter changed to the policy, or `None` for a key's own.
    pub since: Option<Nanos>,
    /// How far ahead the operation may book.
    pub reach: Nanos,
}

impl Terms {
    /// For an operation that needs no policy, or leaves the key under the one that it has.
    pub const NONE: Self = Self {
        policy: Policy::unlimited(),
        since: None,
        reach: Nanos::ZERO,
    };

    /// Whether the key's value may be too long to read whole.
    pub fn is_log(&self) -> bool {
        matches!(
            self.policy.0,
            Kind::SlicedWindow { .. } | Kind::SlidingLog(_)
        )
    }

    /// `now` is on the limiter's clock, which counts from the Unix epoch.
    pub fn encode(&self, now: Nanos) -> Vec<u8> {
        let rate = self.policy.rate().unwrap_or(Rate::per_second(1));
        let window = (rate.amount(), rate.nanos().0.div_ceil(MICROSECOND));
        let (kind, (amount, period), size) = match self.policy.0 {
            Kind::Unlimited | Kind::Blocked => (0, window, 0),
            Kind::TokenBucket { burst, .. } => (1, bucket_rate(rate), burst),
            Kind::LeakyBucket { capacity, .. } => (2, bucket_rate(rate), capacity),
            Kind::FixedWindow(_) => (3, window, 0),
            Kind::AlignedWindow(_) => (4, window, 0),
            #[cfg(feature = "calendar")]
            Kind::CalendarWindow { calendar, .. } => {
                let checksum = crc32fast::hash(calendar.to_string().as_bytes());
                (5, window, checksum.into())
            }
            Kind::SlidingWindow(_) => (6, window, 0),
            Kind::SlicedWindow { slices, .. } => (7, window, slices),
            Kind::SlidingLog(_) if rate.amount() > EXACT_AMOUNT => (8, window, 1000),
            Kind::SlidingLog(_) => (8, window, 0),
        };
        let age = self.since.map_or(Nanos::ZERO, |since| now.since(since));
        let mut bytes = vec![kind, self.since.is_none().into()];
        put_numbers(&mut bytes, [amount, period, size, age.0 / MICROSECOND]);
        #[cfg(feature = "calendar")]
        if let Kind::CalendarWindow { calendar, .. } = self.policy.0 {
            // With a few to spare on each side, since the server's clock is not this one.
            let first = calendar.window_at(now).saturating_sub(2);
            let last = calendar.window_at(now + self.reach.min(Nanos::YEAR)) + 4;
            let starts = (first..=last).map(|window| calendar.start_of(window).0 / MICROSECOND);
            put_numbers(&mut bytes, starts);
        }
        bytes
    }
}

/// Lua's numbers are doubles.
pub(super) fn put_numbers(bytes: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    for number in numbers {
        bytes.extend_from_slice(&(number as f64).to_le_bytes());
    }
}

/// A bucket's rate as permits and microseconds. One that needs too many digits is rounded down,
/// by less than a part in a billion.
fn bucket_rate(rate: Rate) -> (u64, u64) {
    let (mut amount, mut period) = (u128::from(rate.amount()), rate.nanos().0);
    // So long a period loses less by being rounded than a small amount would by being divided.
    if period.is_multiple_of(MICROSECOND) || period > MAX_DIVISOR {
        period = period.div_ceil(MICROSECOND);
    } else {
        amount *= u128::from(MICROSECOND);
    }
    let divisor = amount.max(period.into()).div_ceil(MAX_DIVISOR.into());
    ((amount / divisor) as u64, period.div_ceil(divisor as u64))
}
