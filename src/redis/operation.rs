//! What the script can be asked to do, and what it replies.

use std::time::Duration;

use super::terms::{MICROSECOND, Terms};
use crate::algorithm::Remaining;
use crate::time::Nanos;

pub(super) const REPLY_SIZE: usize = 53;

/// What to do. Each says what it makes of [`Operation::cost`] and [`Operation::argument`].
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Code {
    /// The argument is the longest wait in microseconds.
    Take,
    TakeUpTo,
    /// The two halves of a take in a group, which a batch writes by itself.
    Check,
    TakeChecked,
    Peek,
    /// The cost is the grant's, and the argument the true one.
    Settle,
    /// Refunds the grant, if it still counts, and books its cost again whatever the limit.
    Renew,
    /// The argument is microseconds.
    Pause,
    /// The argument is the most that may remain.
    Lower,
    Reset,
    /// Ends each batch on a cluster, and has no reply.
    KeepReceipt,
    /// Stores format 1's value, which is the text, for the argument's microseconds.
    Import,
    /// Reads a key of format 1.
    Read,
    /// Looks for keys that match the text, from the cursor in the argument.
    Scan,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Done,
    Spent,
    Paused,
    TooLarge,
    /// Nothing was done, because the key may have state in format 1 that must be imported first.
    HasFormat1,
    /// Nothing was done, because the key holds something that is not a record.
    ForeignValue,
}

/// Where in a key's record a grant's permits are.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Booking {
    pub epoch: u64,
    pub entry: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Reply {
    pub status: Status,
    pub cost: u64,
    /// In microseconds: a grant's delay, a refusal's wait, and otherwise what is left of a pause.
    /// For a read it is the key's life, and for a scan the next cursor.
    pub figure: u64,
    pub remaining: Remaining,
    pub booking: Booking,
    /// See [`Operation::tells_more`].
    pub more_after: u32,
}

impl Reply {
    pub fn time(&self) -> Nanos {
        Nanos(self.figure).times(MICROSECOND)
    }
}

pub(super) struct Operation {
    pub code: Code,
    pub key: String,
    pub terms: Terms,
    pub cost: u64,
    pub argument: u64,
    pub booking: Booking,
    /// If the key has no record and any of these exists, the reply is [`Status::HasFormat1`].
    pub format_1_keys: Vec<String>,
    /// Sent with an import or a scan, and replaced by what a read or a scan finds.
    pub text: Vec<u8>,
    /// Whether a grant from a sliding window or a log should tell in how many seconds there is one
    /// permit more.
    pub tells_more: bool,
    pub reply: Reply,
}

impl Operation {
    pub fn new(code: Code, key: String, terms: Terms, cost: u64, argument: u64) -> Self {
        Self {
            code,
            key,
            terms,
            cost,
            argument,
            booking: Booking::default(),
            format_1_keys: Vec::new(),
            text: Vec::new(),
            tells_more: false,
            reply: Reply {
                status: Status::Done,
                cost: 0,
                figure: 0,
                remaining: Remaining::NONE,
                booking: Booking::default(),
                more_after: 0,
            },
        }
    }

    /// Turns this into the refund of what it took, if it took anything.
    pub fn into_refund(self) -> Option<Self> {
        let Reply { cost, booking, .. } = self.reply;
        let has_taken = matches!(self.code, Code::Take | Code::TakeUpTo | Code::Renew) && cost > 0;
        has_taken.then(|| Self {
            booking,
            ..Self::new(Code::Settle, self.key, self.terms, cost, 0)
        })
    }

    /// Whether the script can decide this and `other` as one take that is made twice.
    pub fn repeats(&self, other: &Self) -> bool {
        let is_plain = |take: &Self| take.code == Code::Take && take.argument == 0 && take.cost > 0;
        is_plain(self)
            && is_plain(other)
            && (&self.key, self.cost, self.terms) == (&other.key, other.cost, other.terms)
            && self.tells_more == other.tells_more
            && self.terms.policy.rate().is_some()
    }

    /// Takes this operation's reply off the front of `bytes`.
    pub fn read_reply(&mut self, bytes: &mut &[u8]) -> Option<()> {
        use Status::{Done, ForeignValue, HasFormat1, Paused, Spent, TooLarge};
        let statuses = [Done, Spent, Paused, TooLarge, HasFormat1, ForeignValue];
        let status = *statuses.get(usize::from(*bytes.split_off_first()?))?;
        let numbers: [[u8; 8]; 6] = bytes.split_off(..48)?.as_chunks().0.try_into().ok()?;
        let [cost, figure, permits, reset, epoch, entry] =
            numbers.map(|number| f64::from_le_bytes(number) as u64);
        let more_after = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
        if self.code >= Code::Read {
            self.text = bytes.split_off(..cost as usize)?.to_vec();
        }
        self.reply = Reply {
            status,
            cost,
            figure,
            remaining: Remaining::new(permits, Nanos(reset).times(MICROSECOND)),
            booking: Booking { epoch, entry },
            more_after,
        };
        Some(())
    }
}

/// One operation, or several takes that all pass or all take nothing.
pub(super) struct Request {
    pub operations: Vec<Operation>,
    pub deadline: Duration,
    /// The reading of a test's clock, which stands in for the server's.
    pub now: Option<Nanos>,
}

impl Request {
    /// Whether every operation has passed.
    pub fn is_done(&self) -> bool {
        let is_done = |operation: &Operation| operation.reply.status == Status::Done;
        self.operations.iter().all(is_done)
    }
}
