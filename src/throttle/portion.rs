//! How many bytes a transfer moves at a time under each policy.

use crate::operations::Handle;
use crate::policy::{Kind, Policy, Rate};

/// The most that one call takes of a burst. A write that is `Pending` is bound to its length, and
/// must be able to get that many permits again when the limit is busy.
const LARGEST_FROM_BURST: u64 = 64 * 1024;

/// A window's amount is shared out in this many turns.
const TURNS_IN_WINDOW: u64 = 100;

pub(super) fn is_leaky(policy: Policy) -> bool {
    matches!(policy.0, Kind::LeakyBucket { .. })
}

/// The bytes of one turn at a busy limit. It is a few milliseconds of a bucket's rate, and leaves
/// half of the burst to fill while a timer is late.
pub(super) fn quantum(policy: Policy) -> u64 {
    let gained_in = |rate: Rate, millis: u64| {
        rate.amount().saturating_mul(millis) / rate.period().as_millis() as u64
    };
    let quantum = match policy.0 {
        Kind::TokenBucket { rate, burst } => gained_in(rate, 5).min(burst / 2),
        // Smaller, because what is in the bucket has to drain at the new rate if that is lowered.
        Kind::LeakyBucket { rate, capacity } => gained_in(rate, 2).min(capacity / 2),
        Kind::Unlimited => u64::MAX,
        _ => policy.max_cost() / TURNS_IN_WINDOW,
    };
    quantum.max(1)
}

/// How much of `wanted` one call may move at a limit that nobody else is waiting for.
#[inline]
pub(super) fn portion_when_alone(handle: &Handle<'_>, wanted: u64) -> u64 {
    let policy = handle.policy();
    let quantum = quantum(policy);
    if wanted <= quantum || is_leaky(policy) {
        return wanted.min(quantum);
    }
    let available = handle.available().min(LARGEST_FROM_BURST.max(quantum));
    // Permits that trickle in are worth waiting for. The last of a window would be lost.
    let trickles = matches!(policy.0, Kind::TokenBucket { .. } | Kind::SlidingWindow(_));
    wanted.min(match available {
        0 => quantum,
        _ if trickles => available.max(quantum),
        _ => available,
    })
}
