//! Who is waiting on each of a limiter's limits.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;

use crate::algorithm::Rule;
use crate::decision::Denied;

use crate::limit::Limit;
use crate::state::Step;
use crate::sync::{AtomicU64, Mutex, MutexGuard, fence, lock};
use crate::time::Nanos;
use crate::view::{Intent, View};

const DEFAULT_MAX_WAITERS: usize = 100_000;

/// A place in line. One count serves every limiter, so two waiters are in the same order in
/// every queue, and cannot wait for each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

impl Ticket {
    pub fn next() -> Self {
        static ISSUED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    waiters: BTreeMap<Ticket, Waker>,
    /// The sum of their costs.
    permits: u128,
}

impl Queue {
    /// Whether nobody here came before `ticket`.
    fn is_head(&self, ticket: Ticket) -> bool {
        self.waiters.range(..ticket).next().is_none()
    }

    fn head(&self) -> Option<Waker> {
        self.waiters
            .first_key_value()
            .map(|(_, waker)| waker.clone())
    }
}

/// By key.
pub(crate) type Queues = HashMap<u64, Queue>;

/// A limiter's one lock, taken to wait or to change a hold, and never by a decision.
pub(crate) struct Desk {
    pub queues: Mutex<Queues>,
    pub max_waiters: usize,
    /// Whether there is any queue, so that a refund need not take the lock to find out.
    is_busy: AtomicU64,
}

impl Desk {
    pub fn new() -> Self {
        Self {
            queues: Mutex::default(),
            max_waiters: DEFAULT_MAX_WAITERS,
            is_busy: AtomicU64::new(0),
        }
    }

    /// After permits have come back, wakes the head of a key's queue, or else of every queue.
    ///
    /// The fence pairs with the one in [`Limit::join`]: either this sees the waiter, or the
    /// waiter's next look sees the permits.
    pub fn wake(&self, key: Option<u64>) {
        fence(SeqCst);
        if self.is_busy.load(Relaxed) == 0 {
            return;
        }
        let queues = lock(&self.queues);
        let (one, all) = match key {
            Some(key) => (queues.get(&key).and_then(Queue::head), Vec::new()),
            None => (None, queues.values().filter_map(Queue::head).collect()),
        };
        drop(queues);
        one.into_iter().chain(all).for_each(Waker::wake);
    }
}

impl Limit<'_> {
    /// Joins the queue or renews the waker there, and tells whether the ticket is at the head.
    pub(super) fn join(self, ticket: Ticket, cost: u64, waker: &Waker) -> Result<bool, Denied> {
        let desk = &self.shared().desk;
        let mut queues = lock(&desk.queues);
        let queue = queues.entry(self.key()).or_default();
        if let Some(known) = queue.waiters.get_mut(&ticket) {
            known.clone_from(waker);
            return Ok(queue.is_head(ticket));
        }
        let (is_full, ahead) = (
            queue.waiters.len() >= desk.max_waiters,
            saturate(queue.permits),
        );
        let refusal = self.update(Intent::Peek, |view| {
            no_room(view, is_full, ahead, cost).map_or(Step::Again, Step::Leave)
        });
        if refusal.is_none() {
            queue.waiters.insert(ticket, waker.clone());
            queue.permits += u128::from(cost);
        }
        let is_head = queue.is_head(ticket);
        self.publish(&mut queues);
        fence(SeqCst);
        refusal.map_or(Ok(is_head), Err)
    }

    pub(super) fn leave(self, ticket: Ticket, cost: u64) {
        let mut queues = lock(&self.shared().desk.queues);
        let Some(queue) = queues.get_mut(&self.key()) else {
            return;
        };
        let was_head = queue.is_head(ticket);
        // A waker is dropped and woken outside the lock, since either may run a user's code.
        let Some(own) = queue.waiters.remove(&ticket) else {
            return;
        };
        queue.permits -= u128::from(cost);
        let next = was_head.then(|| queue.head()).flatten();
        self.publish(&mut queues);
        drop((queues, own));
        next.into_iter().for_each(Waker::wake);
    }

    /// Tells decisions how much is queued, and forgets the queue if it is empty.
    fn publish(self, queues: &mut MutexGuard<'_, Queues>) {
        let queued = queues
            .get(&self.key())
            .map_or(0, |queue| saturate(queue.permits));
        if queued == 0 {
            queues.remove(&self.key());
        }
        self.shared()
            .desk
            .is_busy
            .store(queues.len() as u64, Relaxed);
        self.change_hold(
            queues,
            if queued == 0 {
                Intent::Peek
            } else {
                Intent::Take
            },
            |view, hold| {
                // An overflow limiter is other keys' too, and this queue must not hold them up.
                if !view.gate.is_overflow() {
                    hold.queued = queued;
                }
            },
        );
    }
}

fn saturate(permits: u128) -> u64 {
    permits.try_into().unwrap_or(u64::MAX)
}

/// The refusal, if the queue is full or a leaky bucket would overflow with those `ahead` in it.
/// The outer `None` asks for another look.
fn no_room(view: View<'_>, is_full: bool, ahead: u64, cost: u64) -> Option<Option<Denied>> {
    let overflow = match view.rule {
        Rule::Bucket(bucket) => bucket.overflow_behind(view.seen.state(), view.now, ahead, cost),
        _ => Nanos::ZERO,
    };
    if !is_full && overflow == Nanos::ZERO {
        return Some(None);
    }
    let wait = if is_full {
        view.time_behind(ahead, cost)?
    } else {
        overflow
    };
    Some(Some(Denied::new(
        0,
        view.standing()?.reset_after(),
        Some(wait),
    )))
}
