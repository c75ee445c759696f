//! The server's last answer for each recent key, in one table of fixed size for the process.
//!
//! It lets a flood on a spent key be refused locally, and an outage start from what was used.

use std::sync::LazyLock;

use super::operation::{Code, Operation, Status};
use crate::algorithm::Remaining;
use crate::clock::Clock;
use crate::sync::{Mutex, lock};
use crate::time::Nanos;

const SETS: usize = 4096;
const KEYS_IN_A_SET: usize = 8;
/// How long a refusal is repeated without asking, which is how late another instance's refund or
/// reset may be noticed.
const TRUSTED_FOR: Nanos = Nanos::MILLISECOND.times(100);
/// How many equal refusals in a row make a flood.
const FLOOD: u8 = 3;

static TABLE: LazyLock<Vec<Mutex<Vec<LastAnswer>>>> =
    LazyLock::new(|| (0..SETS).map(|_| Mutex::default()).collect());

/// Hashes that tell one call from another.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Question {
    /// Of the limiter and the key.
    pub key: u64,
    pub policy: u32,
    /// Of the operation and its arguments.
    pub call: u32,
}

#[derive(Clone, Copy)]
pub(super) struct LastAnswer {
    pub question: Question,
    /// On the limiter's clock.
    pub at: Nanos,
    /// On the process's clock, by which different limiters' answers are compared.
    received: Nanos,
    pub status: Status,
    /// A refusal's wait, or what was left of a pause.
    pub wait: Nanos,
    pub remaining: Remaining,
    /// How much of the allowance was used, out of 255.
    used: u8,
    refusals: u8,
    /// Whether an outage has started from this answer.
    is_applied: bool,
}

impl LastAnswer {
    /// The wait and what remains at `now`, if the same call would surely be refused again.
    pub fn refusal_for(&self, question: Question, now: Nanos) -> Option<(Nanos, Remaining)> {
        if self.refusals < FLOOD || self.question != question || now < self.at {
            return None;
        }
        let age = now.since(self.at);
        let is_fresh = age < self.wait && age.max(real_now().since(self.received)) < TRUSTED_FOR;
        let remaining = Remaining::new(
            self.remaining.permits,
            self.remaining.reset_after.since(age),
        );
        is_fresh.then(|| (self.wait.since(age), remaining))
    }

    /// The answer that is least worth keeping has the lowest.
    fn worth(&self, now: Nanos) -> (u8, Nanos) {
        let is_idle = self.received + self.remaining.reset_after <= now;
        (if is_idle { 0 } else { self.used }, self.received)
    }
}

fn real_now() -> Nanos {
    Clock::monotonic().read()
}

fn with_answer<T>(key: u64, act: impl FnOnce(&mut LastAnswer) -> T) -> Option<T> {
    let mut set = lock(&TABLE[key as usize % SETS]);
    set.iter_mut()
        .find(|answer| answer.question.key == key)
        .map(act)
}

pub(super) fn recall(key: u64) -> Option<LastAnswer> {
    with_answer(key, |answer| *answer)
}

/// Calls `apply` with the key's answer, unless that has been done before.
///
/// The lock is held meanwhile. Otherwise a second caller could be admitted by a share that does not
/// yet know what was spent.
pub(super) fn apply_once(key: u64, apply: impl FnOnce(&LastAnswer)) {
    with_answer(key, |answer| {
        if !std::mem::replace(&mut answer.is_applied, true) {
            apply(answer);
        }
    });
}

/// Makes the next call on the key ask the server.
pub(super) fn distrust(key: u64) {
    with_answer(key, |answer| answer.refusals = 0);
}

pub(super) fn remember(question: Question, operation: &Operation, at: Nanos) {
    let (reply, received) = (&operation.reply, real_now());
    if operation.code == Code::Peek && reply.cost > 0 {
        // The reply tells what would be left if the cost were taken, and it was not.
        return;
    }
    let is_refusal = matches!(reply.status, Status::Spent | Status::Paused);
    let is_paused = operation.code > Code::Peek && reply.figure > 0;
    let left = reply.remaining.permits as f32 / operation.terms.policy.max_cost().max(1) as f32;
    let mut answer = LastAnswer {
        question,
        at,
        received,
        status: if is_paused {
            Status::Paused
        } else {
            reply.status
        },
        wait: reply.time(),
        remaining: reply.remaining,
        used: if is_refusal {
            u8::MAX
        } else {
            ((1.0 - left) * 255.0) as u8
        },
        refusals: is_refusal.into(),
        is_applied: false,
    };
    let mut set = lock(&TABLE[question.key as usize % SETS]);
    if let Some(last) = set
        .iter_mut()
        .find(|last| last.question.key == question.key)
    {
        if is_refusal
            && last.question == question
            && received.since(last.received) < TRUSTED_FOR.times(2)
        {
            answer.refusals = last.refusals.saturating_add(1);
        }
        // Callers wake in any order, so of two decisions that come together, the one that left
        // fewer permits is taken to be the later.
        let is_overtaken = operation.code < Code::Peek
            && !is_refusal
            && !last.is_applied
            && last.question.policy == question.policy
            && last.remaining.permits < answer.remaining.permits
            && at.since(last.at) < TRUSTED_FOR;
        if is_overtaken {
            last.refusals = 0;
        } else {
            *last = answer;
        }
    } else if set.len() < KEYS_IN_A_SET {
        set.push(answer);
    } else if let Some(least) = set.iter_mut().min_by_key(|other| other.worth(received))
        && least.worth(received) <= answer.worth(received)
    {
        *least = answer;
    }
}
