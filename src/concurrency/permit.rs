//! The permit, and the state that it keeps alive.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::counts::Counts;
use super::queues::{Locked, Queues};
use crate::sync::{AtomicU64, Mutex, ThreadLocal, lock};

/// What a limiter and its permits share.
pub(super) struct Shared {
    pub counts: Counts,
    limit: AtomicU64,
    /// Padded, so that waiters do not write to the cache line that every call reads.
    queues: CachePadded<Mutex<Queues>>,
}

impl Shared {
    #[inline]
    pub fn limit(&self) -> u32 {
        self.limit.load(Acquire) as u32
    }

    pub fn set_limit(&self, limit: u32) {
        self.with_queues(|queues| {
            self.limit.store(limit.into(), Release);
            queues.limit = limit;
            queues.serve_all();
        });
    }

    /// Runs `operation` under the lock, and then wakes the waiters that it served.
    #[cold]
    pub fn with_queues<T>(&self, operation: impl FnOnce(&mut Locked<'_>) -> T) -> T {
        let mut to_wake = SmallVec::new();
        let mut queues = lock(&self.queues);
        let outcome = operation(&mut Locked {
            queues: &mut queues,
            counts: &self.counts,
            limit: self.limit(),
            to_wake: &mut to_wake,
        });
        drop(queues);
        to_wake.into_iter().for_each(Waker::wake);
        outcome
    }
}

/// A reference to the shared state, with a reference count on a cache line of its own.
type Reference = Arc<CachePadded<Arc<Shared>>>;

/// Makes permits. If they all cloned one `Arc`, every thread would write to its count on every
/// call. So each thread has a [`Reference`] of its own for its permits to clone.
pub(super) struct Issuer {
    pub shared: Arc<Shared>,
    references: ThreadLocal<Reference>,
}

impl Issuer {
    pub fn new(counts: Counts, limit: u32) -> Self {
        Self {
            shared: Arc::new(Shared {
                counts,
                limit: AtomicU64::new(limit.into()),
                queues: CachePadded::default(),
            }),
            references: ThreadLocal::default(),
        }
    }

    /// The permit for a call that has been counted in the slot at `index`.
    #[inline]
    pub fn permit(&self, index: usize) -> Permit {
        let first = || Arc::new(CachePadded::new(self.shared.clone()));
        Permit {
            shared: self.references.get_or(first).clone(),
            index,
        }
    }
}

/// A place among a key's calls in flight, from a [`ConcurrencyLimiter`](crate::ConcurrencyLimiter).
/// Dropping it frees the place, also in a panic.
///
/// It borrows nothing, so it can move to another task or thread, and outlive its limiter.
///
/// ```
/// let slots = tickgate::ConcurrencyLimiter::<str>::new(1, 100)?;
/// let permit = slots.try_acquire("acme")?;
/// std::thread::spawn(move || drop(permit)).join().unwrap();
/// assert_eq!(slots.in_flight("acme"), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the place is freed as soon as the permit is dropped"]
pub struct Permit {
    shared: Reference,
    /// A key with calls in flight stays in its slot, so there is no need to look for it again.
    index: usize,
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.shared.counts.release(self.index) {
            self.shared.with_queues(|queues| queues.serve(self.index));
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
