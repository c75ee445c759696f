//! What keeps a limit shut apart from its rule: a pause, or callers who wait.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::{AtomicU64, PerWord};
use crate::time::Nanos;

/// Counts only while the limit's word says that it is held.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hold {
    pub paused_until: Nanos,
    /// The sum of the waiting callers' costs.
    pub queued: u64,
}

impl Hold {
    pub fn is_over(self, now: Nanos) -> bool {
        self.queued == 0 && self.paused_until <= now
    }
}

/// A hold for each of a limiter's words. Decisions read them freely; they and the words' flags are
/// written only under the limiter's lock.
pub(crate) struct Holds(PerWord<[AtomicU64; 2]>);

impl Holds {
    pub fn new(words: usize) -> Self {
        Self(PerWord::new(words))
    }

    pub fn get(&self, index: usize) -> Hold {
        self.0
            .get(index)
            .map_or_else(Hold::default, |[paused_until, queued]| Hold {
                paused_until: Nanos(paused_until.load(Acquire)),
                queued: queued.load(Acquire),
            })
    }

    pub fn set(&self, index: usize, hold: Hold) {
        let [paused_until, queued] = self.0.get_or_allocate(index);
        paused_until.store(hold.paused_until.0, Release);
        queued.store(hold.queued, Release);
    }
}
