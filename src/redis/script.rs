//! The script's operations and replies, and how a batch of them is written and read.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Script};

use super::terms::{MICROSECOND, Terms, put_numbers};
use crate::algorithm::Remaining;
use crate::clock::Clock;
use crate::time::Nanos;

/// Each file uses only those before it.
const SOURCE: &str = concat!(
    include_str!("script/arithmetic.lua"),
    include_str!("script/record.lua"),
    include_str!("script/contract.lua"),
    include_str!("script/bucket.lua"),
    include_str!("script/fixed_window.lua"),
    include_str!("script/sliding_window.lua"),
    include_str!("script/log.lua"),
    include_str!("script/policy.lua"),
    include_str!("script/format_1.lua"),
    include_str!("script/operations.lua"),
);

/// Starts every key. The number changes whenever a stored value would be read differently.
pub(super) const PREFIX: &str = "tickgate:2:";
/// On a test's clock keys still expire by the server's, and must not do so first.
const TEST_LINGER: Duration = Duration::from_secs(3600);

/// What to do. Each says what it makes of [`Operation::cost`] and [`Operation::argument`].
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Code {
    /// The argument is the longest wait in microseconds.
    Take,
    TakeUpTo,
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

pub(super) struct Reply {
    pub status: Status,
    pub cost: u64,
    /// In microseconds: a grant's delay, a refusal's wait, and otherwise what is left of a pause.
    /// For a read it is the key's life, and for a scan the next cursor.
    pub figure: u64,
    pub remaining: Remaining,
    pub booking: Booking,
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
            reply: Reply {
                status: Status::Done,
                cost: 0,
                figure: 0,
                remaining: Remaining::NONE,
                booking: Booking::default(),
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

    /// Takes this operation's reply off the front of `bytes`.
    fn read_reply(&mut self, bytes: &mut &[u8]) -> Option<()> {
        use Status::{Done, ForeignValue, HasFormat1, Paused, Spent, TooLarge};
        let statuses = [Done, Spent, Paused, TooLarge, HasFormat1, ForeignValue];
        let status = *statuses.get(usize::from(*bytes.split_off_first()?))?;
        let numbers: [[u8; 8]; 6] = bytes.split_off(..48)?.as_chunks().0.try_into().ok()?;
        let [cost, figure, permits, reset, epoch, entry] =
            numbers.map(|number| f64::from_le_bytes(number) as u64);
        if self.code >= Code::Read {
            self.text = bytes.split_off(..cost as usize)?.to_vec();
        }
        self.reply = Reply {
            status,
            cost,
            figure,
            remaining: Remaining::new(permits, Nanos(reset).times(MICROSECOND)),
            booking: Booking { epoch, entry },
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

/// Lets the server recognise a batch that it has already run.
#[derive(Clone, Copy)]
pub(super) struct BatchId {
    /// Has at most one batch under way at a time, so it needs only one receipt.
    pub lane: u64,
    pub number: u64,
}

/// The keys and arguments of one script call.
pub(super) struct Batch<'a> {
    keys: Vec<&'a str>,
    /// A cluster keeps receipts in the record instead.
    receipt_key: Option<String>,
    format_1_keys: Vec<&'a str>,
    arguments: Vec<Vec<u8>>,
}

impl<'a> Batch<'a> {
    /// The requests have the same clock reading. On a cluster they have the same key.
    pub fn new(
        requests: impl Iterator<Item = &'a Request> + Clone,
        id: BatchId,
        is_cluster: bool,
    ) -> Self {
        let operations = || requests.clone().flat_map(|request| &request.operations);
        let mut keys: Vec<_> = operations().map(|operation| &*operation.key).collect();
        keys.sort_unstable();
        keys.dedup();
        let test_now = requests.clone().find_map(|request| request.now);
        let now = test_now.unwrap_or_else(|| Clock::wall().read());
        let mut batch = Self {
            keys,
            receipt_key: (!is_cluster).then(|| format!("{PREFIX}receipt:{:x}", id.lane)),
            format_1_keys: Vec::new(),
            arguments: vec![Vec::new(); 2],
        };
        let (mut terms, mut deadline) = (Vec::new(), Duration::ZERO);
        for request in requests.clone() {
            deadline = deadline.max(request.deadline);
            for operation in &request.operations {
                batch.add(operation, request.operations.len(), &mut terms, now);
            }
        }
        // A batch is sent at most twice, with a new connection in between.
        let receipt_life = deadline * 3 + Duration::from_millis(500);
        let header = &mut batch.arguments[0];
        let time = test_now.map_or(-1.0, |now| (now.0 / MICROSECOND) as f64);
        header.extend(time.to_le_bytes());
        let linger = test_now.map_or(1, |_| TEST_LINGER.as_millis() as u64);
        put_numbers(header, [linger, receipt_life.as_micros() as u64]);
        header.extend(id.number.to_le_bytes());
        header.extend((batch.keys.len() as u16).to_le_bytes());
        let has_log = terms.iter().any(|(terms, _)| terms.is_log());
        header.extend([u8::from(is_cluster), has_log.into()]);
        batch
    }

    /// Returns its place in `ARGV`, which counts from one.
    fn add_argument(&mut self, argument: Vec<u8>) -> usize {
        self.arguments.push(argument);
        self.arguments.len()
    }

    /// `sent` has the policies so far, each with its place among the arguments.
    fn add(
        &mut self,
        operation: &'a Operation,
        group: usize,
        sent: &mut Vec<(Terms, usize)>,
        now: Nanos,
    ) {
        let policy = match sent.iter().find(|(terms, _)| *terms == operation.terms) {
            Some(&(_, place)) => place,
            None => {
                let place = self.add_argument(operation.terms.encode(now));
                sent.push((operation.terms, place));
                place
            }
        };
        let key = self.keys.partition_point(|key| *key < &*operation.key) + 1;
        let extra = if operation.code >= Code::Import {
            self.add_argument(operation.text.clone())
        } else {
            self.keys.len() + self.format_1_keys.len() + 2
        };
        let extras = operation.format_1_keys.iter().map(String::as_str);
        self.format_1_keys.extend(extras);
        let bytes = &mut self.arguments[1];
        bytes.push(operation.code as u8);
        for place in [group, key, policy, extra, operation.format_1_keys.len()] {
            bytes.extend_from_slice(&(place as u16).to_le_bytes());
        }
        let Booking { epoch, entry } = operation.booking;
        put_numbers(bytes, [operation.cost, operation.argument, epoch, entry]);
    }

    /// Names the script by its hash, unless the server has said that it does not have it.
    pub fn command(&self, with_source: bool) -> Cmd {
        static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
        let count = self.keys.len() + self.receipt_key.iter().len() + self.format_1_keys.len();
        let mut command = Cmd::with_capacity(count + 8, count * 96 + 256);
        if with_source {
            command.arg("EVAL").arg(SOURCE);
        } else {
            command.arg("EVALSHA").arg(SCRIPT.get_hash());
        }
        command.arg(count).arg(&self.keys).arg(&self.receipt_key);
        command.arg(&self.format_1_keys).arg(&self.arguments);
        command
    }
}

/// Gives each operation its reply, or `None` if the bytes are not replies to these.
pub(super) fn read_replies<'a>(
    requests: impl Iterator<Item = &'a mut Request>,
    mut bytes: &[u8],
) -> Option<()> {
    requests
        .flat_map(|request| &mut request.operations)
        .try_for_each(|operation| operation.read_reply(&mut bytes))
}
