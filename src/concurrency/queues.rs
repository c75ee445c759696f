//! The callers who wait for a place, and the keys that wait for a slot. All of it is under one lock.
//!
//! A free place is counted for the first waiter at once, by whoever freed it. So a waiter that is
//! never polled again keeps one place from the others, and does not hold up the queue.

use std::collections::{BTreeMap, HashMap};
use std::task::Waker;

use smallvec::SmallVec;

use super::counts::{Count, Counts, Unchanged};

/// Names a waiter. Later waiters have higher ones.
pub(super) type Ticket = u64;

struct Entry {
    /// The waiter's own limit, if it has one.
    limit: Option<u32>,
    waker: Waker,
}

struct Queue {
    /// The key's slot, whose queued flag is set. `None` while the key waits for room.
    slot: Option<usize>,
    /// The ticket that began the queue, which orders the keys that wait for room.
    first_ticket: Ticket,
    entries: BTreeMap<Ticket, Entry>,
}

#[derive(Default)]
pub(super) struct Queues {
    next_ticket: Ticket,
    by_key: HashMap<u64, Queue>,
    /// The keys that wait for room, under each of their rows and then by first ticket. Every slot
    /// in these rows has its wanted flag set.
    by_row: BTreeMap<(usize, Ticket), u64>,
    /// The slots of the waiters that have been given a place and have not collected it.
    served: HashMap<Ticket, usize>,
}

/// The queues while their lock is held.
pub(super) struct Locked<'a> {
    pub queues: &'a mut Queues,
    pub counts: &'a Counts,
    pub limit: u32,
    /// Waking or dropping a waker runs a user's code, which may drop a permit and so need the lock.
    /// These are woken after it is released.
    pub to_wake: &'a mut SmallVec<[Waker; 2]>,
}

impl Locked<'_> {
    /// Adds a waiter at the back of its key's queue.
    pub fn join(&mut self, key: u64, limit: Option<u32>, waker: Waker) -> Ticket {
        let ticket = self.queues.next_ticket;
        self.queues.next_ticket += 1;
        let entry = Entry { limit, waker };
        if let Some(queue) = self.queues.by_key.get_mut(&key) {
            queue.entries.insert(ticket, entry);
            return ticket;
        }
        let slot = self.flag_slot(key);
        let queue = Queue {
            slot,
            first_ticket: ticket,
            entries: [(ticket, entry)].into(),
        };
        self.queues.by_key.insert(key, queue);
        // A call that ended before the flags were set woke nobody, so its place is served here.
        match slot {
            Some(index) => self.serve(index),
            None => {
                let turns = self.counts.rows(key).map(|row| ((row, ticket), key));
                self.queues.by_row.extend(turns);
                for index in self.counts.rows(key).flat_map(Counts::indices) {
                    self.serve(index);
                }
            }
        }
        ticket
    }

    /// Sets the queued flag of the key's slot. If there is no room for one, it sets the wanted flag
    /// of every slot on the key's way instead.
    fn flag_slot(&mut self, key: u64) -> Option<usize> {
        let flag = |count: Count| {
            (!count.is_promised()).then_some(Count {
                is_queued: true,
                ..count
            })
        };
        loop {
            match self.counts.update(key, flag) {
                Ok(index) => return Some(index),
                Err(Unchanged::Declined(promised)) => self.serve(promised.slot.index),
                Err(Unchanged::NoRoom) => {
                    for row in self.counts.rows(key) {
                        self.counts.set_wanted(row, true);
                    }
                    // Another call may have found the key a slot before the last flag was set.
                    self.counts.find(key)?;
                    self.clear_unwanted_rows(key);
                }
            }
        }
    }

    /// The first key that waits for room in a row.
    fn next_for(&self, row: usize) -> Option<u64> {
        let mut turns = self.queues.by_row.range((row, 0)..(row + 1, 0));
        turns.next().map(|(_, &key)| key)
    }

    fn clear_unwanted_rows(&self, key: u64) {
        for row in self.counts.rows(key) {
            if self.next_for(row).is_none() {
                self.counts.set_wanted(row, false);
            }
        }
    }

    fn stop_waiting_for_room(&mut self, key: u64, first_ticket: Ticket) {
        for row in self.counts.rows(key) {
            self.queues.by_row.remove(&(row, first_ticket));
        }
        self.clear_unwanted_rows(key);
    }

    /// Gives a slot's free places to its key's waiters, or an idle slot to a key that waits for room.
    pub fn serve(&mut self, index: usize) {
        while let Some(seen) = self.counts.read(index) {
            let mut count = seen.count;
            if count.is_promised() {
                let key = self.next_for(Counts::row_of(index));
                let key = key.expect("a wanted row has a key that waits");
                self.counts.hand_over(seen, key);
                let queue = self.queues.queue(key);
                queue.slot = Some(index);
                let first_ticket = queue.first_ticket;
                self.stop_waiting_for_room(key, first_ticket);
            } else if !count.is_queued {
                return;
            } else if let Some(head) = self.queues.queue(seen.key).entries.first_entry() {
                if count.calls >= head.get().limit.unwrap_or(self.limit) {
                    return;
                }
                count.calls += 1;
                if seen.set(count) {
                    let (ticket, entry) = head.remove_entry();
                    self.queues.served.insert(ticket, index);
                    self.to_wake.push(entry.waker);
                }
            } else {
                count.is_queued = false;
                if seen.set(count) {
                    self.queues.by_key.remove(&seen.key);
                }
            }
        }
    }

    /// Serves every queue, after the limit has changed.
    pub fn serve_all(&mut self) {
        let queues = self.queues.by_key.values();
        for index in queues.filter_map(|queue| queue.slot).collect::<Vec<_>>() {
            self.serve(index);
        }
    }

    /// The slot in which the waiter has been given a place. If there is none yet, `waker` is swapped
    /// with the one that it left before.
    pub fn collect(&mut self, key: u64, ticket: Ticket, waker: &mut Waker) -> Option<usize> {
        self.queues.served.remove(&ticket).or_else(|| {
            let entry = self.queues.queue(key).entries.get_mut(&ticket)?;
            std::mem::swap(&mut entry.waker, waker);
            None
        })
    }

    /// Ends a wait. Returns the slot in which the waiter has a place, or else whether its key has a
    /// slot, and its waker for the caller to drop.
    pub fn leave(&mut self, key: u64, ticket: Ticket) -> Result<usize, (bool, Option<Waker>)> {
        if let Some(index) = self.queues.served.remove(&ticket) {
            return Ok(index);
        }
        let queue = self.queues.queue(key);
        let waker = queue.entries.remove(&ticket).map(|entry| entry.waker);
        let (slot, first_ticket) = (queue.slot, queue.first_ticket);
        if let Some(index) = slot {
            self.serve(index);
        } else if queue.entries.is_empty() {
            self.queues.by_key.remove(&key);
            self.stop_waiting_for_room(key, first_ticket);
        }
        Err((slot.is_some(), waker))
    }
}

impl Queues {
    fn queue(&mut self, key: u64) -> &mut Queue {
        self.by_key
            .get_mut(&key)
            .expect("a key with a waiter or a queued flag has a queue")
    }
}
