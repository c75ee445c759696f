//! Who is waiting on each of a limiter's limits.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::holds::{Hold, Holds, Occupancy};
use crate::time::Nanos;

/// How long a task has to answer a wake-up before those behind it may go first.
const GRACE: Nanos = Nanos::MILLISECOND.times(2);
/// Each time that the tasks at the front do not answer, this many times as many are woken.
const FAN_OUT: usize = 16;

/// A place in line. One count serves every limiter, so two waiters are in the same order in
/// every queue, and cannot wait for each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub fn next() -> Self {
        static ISSUED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Relaxed))
    }
}

pub(crate) struct Entry {
    pub waker: Waker,
    pub cost: u64,
    /// A future may be kept and never polled again, where a parked thread always wakes.
    pub is_task: bool,
    /// It was woken to see whether it is still being polled, and has not answered yet.
    pub is_unanswered: bool,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiters: BTreeMap<Ticket, Entry>,
    /// Those that are parked threads.
    threads: BTreeSet<Ticket>,
    /// The sum of all the waiters' costs.
    permits: u128,
    /// When the head has said that it will look again. Zero until it has said so.
    head_due: Nanos,
    /// When those at the front were last woken for an answer.
    woken_at: Nanos,
    /// How many were woken then.
    woken: usize,
    /// The waiter that has started a task to call [`Queues::patrol`] for this queue.
    pub patrolled_for: Option<Ticket>,
    /// That task, while it sleeps for so long that it must be told of a new head.
    pub patrol: Option<Waker>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// Whether nobody here came before `ticket`.
    pub fn is_head(&self, ticket: Ticket) -> bool {
        self.waiters
            .first_key_value()
            .is_none_or(|(&first, _)| first >= ticket)
    }

    fn head(&self) -> Option<Waker> {
        self.waiters
            .first_key_value()
            .map(|(_, entry)| entry.waker.clone())
    }

    /// The first parked thread, if a task is ahead of it. It must watch that task itself, because
    /// the patrol's runtime may have stopped.
    fn patrolling_thread(&self) -> Option<Waker> {
        let first = self
            .threads
            .first()
            .filter(|&&first| !self.is_head(first))?;
        Some(self.waiters[first].waker.clone())
    }

    /// Whoever must be told when the head's turn may come sooner than they expect.
    fn patrol_wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        self.patrol
            .take()
            .into_iter()
            .chain(self.patrolling_thread())
    }

    /// If a patrol has removed the last head for not answering, the time that its turn came.
    pub fn missed_turn(&self) -> Option<Nanos> {
        (self.woken > 1 && self.head_due > Nanos::ZERO).then_some(self.head_due)
    }

    pub fn entry(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        self.waiters.get_mut(&ticket)
    }
}

/// Wakers to wake or to drop once the lock is released, since either may run a user's code.
#[derive(Default)]
#[must_use]
pub(crate) struct Wakeups {
    wake: smallvec::SmallVec<[Waker; 2]>,
    discard: smallvec::SmallVec<[Waker; 1]>,
}

impl Wakeups {
    pub fn run(self) {
        self.wake.into_iter().for_each(Waker::wake);
    }
}

/// A limiter's queues by key. Whoever has these locked may also write the limiter's [`Holds`].
#[derive(Default)]
pub(crate) struct Queues {
    pub by_key: HashMap<u64, Queue>,
    occupancy: Occupancy,
}

impl Queues {
    pub fn set_hold(&mut self, holds: &Holds, key: u64, hold: Hold, now: Nanos) {
        holds.set(&mut self.occupancy, key, hold, now);
    }

    pub fn join(&mut self, holds: &Holds, key: u64, ticket: Ticket, entry: Entry) {
        let queue = self.by_key.entry(key).or_default();
        queue.permits += u128::from(entry.cost);
        if !entry.is_task {
            queue.threads.insert(ticket);
        }
        queue.waiters.insert(ticket, entry);
        self.publish(holds, key);
    }

    /// Reads no clock, so that nothing can keep a waiter from leaving.
    pub fn leave(&mut self, holds: &Holds, key: u64, ticket: Ticket) -> Wakeups {
        let mut wakeups = Wakeups::default();
        let Some(queue) = self.by_key.get_mut(&key) else {
            return wakeups;
        };
        let was_head = queue.is_head(ticket);
        let was_first_thread = queue.threads.first() == Some(&ticket);
        queue.threads.remove(&ticket);
        if let Some(entry) = queue.waiters.remove(&ticket) {
            queue.permits -= u128::from(entry.cost);
            wakeups.discard.push(entry.waker);
            if was_head {
                (queue.head_due, queue.woken) = (Nanos::ZERO, 0);
                wakeups.wake.extend(queue.head());
                wakeups.wake.extend(queue.patrol_wakers());
            } else if was_first_thread {
                wakeups.wake.extend(queue.patrolling_thread());
            }
            self.publish(holds, key);
        }
        wakeups
    }

    /// Wakes the head because its turn may have come early, and whoever patrols for it.
    pub fn wake_head(
        &mut self,
        holds: &Holds,
        key: u64,
        read_clock: impl FnOnce() -> Nanos,
    ) -> Wakeups {
        let mut wakeups = Wakeups::default();
        if let Some(queue) = self.by_key.get_mut(&key) {
            queue.head_due = queue.head_due.min(read_clock().max(Nanos(1)));
            wakeups.wake.extend(queue.head());
            wakeups.wake.extend(queue.patrol_wakers());
            self.publish(holds, key);
        }
        wakeups
    }

    /// Notes when `ticket` will look again, if it is the head.
    pub fn set_due(&mut self, holds: &Holds, key: u64, ticket: Ticket, due: Nanos) -> Wakeups {
        let mut wakeups = Wakeups::default();
        if let Some(queue) = self
            .by_key
            .get_mut(&key)
            .filter(|queue| queue.is_head(ticket))
        {
            if due < queue.head_due {
                wakeups.wake.extend(queue.patrol_wakers());
            }
            (queue.head_due, queue.woken) = (due, 0);
            self.publish(holds, key);
        }
        wakeups
    }

    /// Keeps futures that are not being polled from holding up those behind them, and tells how
    /// soon to call again. `None` means when the head changes.
    ///
    /// A head whose turn has come is woken. If it has not answered after a moment, it is taken out
    /// of the queue. It keeps its ticket, so it is first again if it is ever polled.
    pub fn patrol(&mut self, holds: &Holds, key: u64, now: Nanos) -> (Option<Nanos>, Wakeups) {
        let mut wakeups = Wakeups::default();
        let Some(queue) = self.by_key.get_mut(&key) else {
            return (None, wakeups);
        };
        let (woken_at, woken) = (queue.woken_at, queue.woken);
        let next_look = match queue.waiters.first_key_value() {
            Some((_, head)) if head.is_unanswered => woken_at + GRACE,
            Some((_, head)) if head.is_task => queue.head_due,
            _ => return (None, wakeups),
        };
        if now < next_look {
            return (Some(next_look.since(now)), wakeups);
        }
        while let Some(head) = queue
            .waiters
            .first_entry()
            .filter(|head| head.get().is_unanswered)
        {
            let entry = head.remove();
            queue.permits -= u128::from(entry.cost);
            wakeups.discard.push(entry.waker);
        }
        let count = if wakeups.discard.is_empty() {
            1
        } else {
            woken.max(1).saturating_mul(FAN_OUT)
        };
        (queue.woken_at, queue.woken) = (now, count);
        for entry in queue.waiters.values_mut().take(count) {
            entry.is_unanswered = entry.is_task;
            wakeups.wake.push(entry.waker.clone());
        }
        self.publish(holds, key);
        (Some(GRACE), wakeups)
    }

    pub fn end_patrol(&mut self, key: u64, ticket: Ticket) {
        if let Some(queue) = self.by_key.get_mut(&key) {
            queue
                .patrolled_for
                .take_if(|&mut started_by| started_by == ticket);
        }
    }

    /// Whether a patrol that is to sleep for `time` may miss a new head's turn by much.
    #[cfg(feature = "tokio")]
    pub fn is_long_sleep(time: Option<Nanos>) -> bool {
        time.is_none_or(|time| time > GRACE)
    }

    /// Tells decisions how much is queued for `key`, and frees its queue if that is empty.
    fn publish(&mut self, holds: &Holds, key: u64) {
        let mut hold = Hold {
            queued: 0,
            queued_until: Nanos::ZERO,
            ..holds.get(key)
        };
        match self.by_key.get(&key).filter(|queue| queue.len() > 0) {
            Some(queue) => {
                hold.queued = queue.permits.try_into().unwrap_or(u64::MAX);
                // Nobody patrols for a lone task, so decisions themselves pass it if it is late.
                let is_lone_task =
                    queue.len() == 1 && queue.waiters.values().all(|entry| entry.is_task);
                let has_due = is_lone_task && queue.head_due > Nanos::ZERO;
                hold.queued_until = if has_due {
                    queue.head_due + GRACE.times(2)
                } else {
                    Nanos(u64::MAX)
                };
            }
            None => {
                self.by_key.remove(&key);
                if 8 * (self.by_key.len() + 8) < self.by_key.capacity() {
                    self.by_key.shrink_to(2 * self.by_key.len());
                }
            }
        }
        self.set_hold(holds, key, hold, Nanos::ZERO);
    }
}
