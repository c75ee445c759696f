//! The calls that wait to be sent to one primary, and the lanes that send them in batches.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use tokio::sync::oneshot;

use super::batch::BatchId;
use super::operation::Request;

/// With more than one batch under way, the server works while its last reply is being read.
const LANES: usize = 4;
/// A short queue is cut into small batches, so that both ends stay busy. A long one is cut into
/// large ones, but none so large that it holds the server up for more than a millisecond or so.
const BATCH_SIZES: (usize, usize) = (32, 256);

/// Why the server has not answered a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Failure {
    /// It never got the call.
    NotSent,
    /// It may have run the call.
    NoReply,
    /// The keys are on a cluster, which cannot take them in one call.
    Scattered,
}

pub(super) type Answer = (Request, Result<(), Failure>);

pub(super) struct Call {
    pub request: Request,
    /// `None` if nobody waits for the answer.
    pub caller: Option<oneshot::Sender<Answer>>,
    /// The batch in which the server may have run it, without a reply.
    pub sent_in: Option<BatchId>,
}

impl Call {
    pub fn answer(self, outcome: Result<(), Failure>) {
        if let Some(caller) = self.caller {
            _ = caller.send((self.request, outcome));
        }
    }
}

pub(super) struct Queue {
    calls: VecDeque<Call>,
    free_lanes: Vec<u64>,
    next_number: u64,
    /// A lane has started and has yet to hand its batch to the connection. No other starts until
    /// it has, so calls reach the server in order, and those that come meanwhile join its batch.
    is_loading: bool,
}

impl Queue {
    pub fn new() -> Self {
        let random = RandomState::new();
        Self {
            calls: VecDeque::new(),
            free_lanes: (0..LANES).map(|lane| random.hash_one(lane)).collect(),
            next_number: random.hash_one(LANES),
            is_loading: false,
        }
    }

    pub fn push(&mut self, call: Call) {
        self.calls.push_back(call);
    }

    /// Claims a lane, if there are calls for it and it may start now.
    pub fn start_lane(&mut self) -> Option<BatchId> {
        if self.is_loading || self.calls.is_empty() {
            return None;
        }
        let lane = self.free_lanes.pop()?;
        (self.is_loading, self.next_number) = (true, self.next_number.wrapping_add(1));
        let number = self.next_number;
        Some(BatchId { lane, number })
    }

    /// The next batch, whose calls all go by the same clock reading.
    pub fn take_batch(&mut self) -> Vec<Call> {
        let most = (self.calls.len() / LANES).clamp(BATCH_SIZES.0, BATCH_SIZES.1);
        let now = self.calls.front().and_then(|call| call.request.now);
        let same = |call: &&Call| call.request.now == now;
        let count = self.calls.iter().take(most).take_while(same).count();
        self.calls.drain(..count).collect()
    }

    pub fn take_all(&mut self) -> VecDeque<Call> {
        std::mem::take(&mut self.calls)
    }

    pub fn end_loading(&mut self) {
        self.is_loading = false;
    }

    pub fn free_lane(&mut self, id: BatchId) {
        self.free_lanes.push(id.lane);
    }
}
