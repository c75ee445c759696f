//! What a thread does when it keeps losing the race for a word.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::time::Nanos;

/// Losses this close together mean that the threads do little but call the limiter.
const CLOSE: Nanos = Nanos(250);
const CLOSE_LOSSES_TO_PAUSE: u32 = 2;
/// With the reading that ends it, this is under a microsecond.
const PAUSE: Duration = Duration::from_nanos(850);

thread_local! {
    /// The time of this thread's last lost race, and how many close ones came in a row before it.
    static LOSSES: Cell<(Nanos, u32)> = const { Cell::new((Nanos::ZERO, 0)) };
}

/// Notes a race that was lost at `now`, and returns that reading if it is still worth using.
///
/// When losses come thick and fast, handing the cache line back and forth costs more than the
/// calls do. The loser then steps aside briefly, and the winner makes many calls with the line in
/// its own cache. A call does this once at most.
#[cold]
#[inline(never)]
pub(crate) fn after_lost_race(now: Nanos) -> Option<Nanos> {
    let (last, close) = LOSSES.get();
    let close = if now.since(last) < CLOSE {
        close + 1
    } else {
        0
    };
    // A model checker's threads share this thread's count, and have no real time.
    if close < CLOSE_LOSSES_TO_PAUSE || cfg!(any(test, tickgate_loom)) {
        LOSSES.set((now, close.min(CLOSE_LOSSES_TO_PAUSE)));
        return Some(now);
    }
    let start = Instant::now();
    while start.elapsed() < PAUSE {
        std::hint::spin_loop();
    }
    LOSSES.set((now + PAUSE.into(), close - 1));
    None
}
