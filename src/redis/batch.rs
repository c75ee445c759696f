//! How a batch of operations is written as one script call, and its replies are read.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Script};

use super::operation::{Code, Operation, REPLY_SIZE, Reply, Request, Status};
use super::terms::{MICROSECOND, Terms, put_numbers};
use crate::clock::Clock;
use crate::time::Nanos;

/// The script, with each line `--include NAME` replaced by that file.
static SOURCE: LazyLock<String> = LazyLock::new(|| {
    macro_rules! files {
        ($($name:literal),*) => { [$(($name, include_str!(concat!("script/", $name, ".lua")))),*] };
    }
    let files = files![
        "arithmetic",
        "bucket",
        "changes",
        "cluster_receipts",
        "entries",
        "fixed_window",
        "format_1_import",
        "format_1_read",
        "log",
        "open",
        "record",
        "save",
        "sliding_window"
    ];
    let expand = |line: &'static str| {
        let name = line.trim().strip_prefix("--include ");
        let file = files.iter().find(|file| Some(file.0) == name);
        file.map_or(line, |file| file.1)
    };
    include_str!("script/main.lua")
        .split_inclusive('\n')
        .map(expand)
        .collect()
});

/// Starts every key. The number changes whenever a stored value would be read differently.
pub(super) const PREFIX: &str = "tickgate:2:";
/// On a test's clock keys still expire by the server's, and must not do so first.
const TEST_LINGER: Duration = Duration::from_secs(3600);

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
    /// How many requests in a row each operation that was sent stands for.
    pub repeats: Vec<u8>,
}

/// An operation as it is sent.
struct Step<'a> {
    code: Code,
    operation: &'a Operation,
    times: u8,
}

impl Step<'_> {
    /// Whether it must leave the record as it was, and not even move it to its own policy.
    fn only_looks(&self) -> bool {
        let is_free = self.code < Code::Peek && self.operation.cost == 0;
        is_free || [Code::Peek, Code::Scan].contains(&self.code)
    }
}

/// What becomes of the record after a step.
#[derive(Clone, Copy)]
enum Afterwards {
    KeepOpen,
    Save,
    Discard,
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
            repeats: Vec::new(),
        };
        let mut steps = Vec::<Step<'a>>::with_capacity(batch.keys.len() + 1);
        let step = |code, operation| Step {
            code,
            operation,
            times: 1,
        };
        for request in requests.clone() {
            match (
                &request.operations[..],
                steps.last_mut(),
                batch.repeats.last_mut(),
            ) {
                ([only], Some(last), Some(times))
                    if *times < u8::MAX
                        && last.code == Code::Take
                        && only.repeats(last.operation) =>
                {
                    *times += 1;
                    last.times = *times;
                    continue;
                }
                ([only], ..) => steps.push(step(only.code, only)),
                (group, ..) => {
                    steps.extend(group.iter().map(|take| step(Code::Check, take)));
                    steps.extend(group.iter().map(|take| step(Code::TakeChecked, take)));
                }
            }
            batch.repeats.push(1);
        }
        if is_cluster && steps[0].code < Code::Read {
            steps.push(step(Code::KeepReceipt, steps[0].operation));
        }
        let mut terms = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let afterwards = match steps.get(index + 1) {
                _ if step.only_looks() => Afterwards::Discard,
                Some(next) if next.operation.key == step.operation.key && !next.only_looks() => {
                    Afterwards::KeepOpen
                }
                _ => Afterwards::Save,
            };
            batch.add(step, afterwards, &mut terms, now);
        }
        let deadline = requests
            .map(|request| request.deadline)
            .max()
            .unwrap_or_default();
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
        Step {
            code,
            operation,
            times,
        }: &Step<'a>,
        afterwards: Afterwards,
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
        let extra = if *code >= Code::Import {
            self.add_argument(operation.text.clone())
        } else {
            self.keys.len() + self.format_1_keys.len() + 2
        };
        let extras = operation.format_1_keys.iter().map(String::as_str);
        self.format_1_keys.extend(extras);
        let bytes = &mut self.arguments[1];
        let put_places = |bytes: &mut Vec<u8>, places: [usize; 2]| {
            bytes.extend(
                places
                    .into_iter()
                    .flat_map(|place| (place as u16).to_le_bytes()),
            );
        };
        bytes.extend([
            *code as u8,
            afterwards as u8,
            *times,
            operation.tells_more.into(),
        ]);
        put_places(bytes, [key, policy]);
        put_numbers(bytes, [operation.cost, operation.argument]);
        put_places(bytes, [extra, operation.format_1_keys.len()]);
        put_numbers(bytes, [operation.booking.epoch, operation.booking.entry]);
    }

    /// Names the script by its hash, unless the server has said that it does not have it.
    pub fn command(&self, with_source: bool) -> Cmd {
        static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(&SOURCE));
        let count = self.keys.len() + self.receipt_key.iter().len() + self.format_1_keys.len();
        let mut command = Cmd::with_capacity(count + 8, count * 96 + 256);
        if with_source {
            command.arg("EVAL").arg(&*SOURCE);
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
    mut requests: impl Iterator<Item = &'a mut Request>,
    repeats: &[u8],
    mut bytes: &[u8],
) -> Option<()> {
    for &times in repeats {
        if times > 1 {
            read_repeated(requests.by_ref().take(times.into()), &mut bytes)?;
            continue;
        }
        let request = requests.next()?;
        for operation in &mut request.operations {
            operation.read_reply(&mut bytes)?;
        }
        // Those were a group's checks. Its takes follow, and mean nothing if a check has failed.
        if request.operations.len() > 1 {
            let has_passed = request.is_done();
            for operation in &mut request.operations {
                let mut reply = bytes.split_off(..REPLY_SIZE)?;
                has_passed.then(|| operation.read_reply(&mut reply));
            }
        }
    }
    Some(())
}

/// Shares out the replies to equal takes. A grant is for as many as its cost covers, and a refusal
/// is for all that are left.
fn read_repeated<'a>(
    requests: impl Iterator<Item = &'a mut Request>,
    bytes: &mut &[u8],
) -> Option<()> {
    let mut rest = None::<Reply>;
    for request in requests {
        let take = &mut request.operations[0];
        match rest.filter(|rest| rest.cost > 0 || rest.status != Status::Done) {
            Some(rest) => take.reply = rest,
            None => take.read_reply(bytes)?,
        }
        let for_others = take.reply.cost.saturating_sub(take.cost);
        rest = Some(Reply {
            cost: for_others,
            ..take.reply
        });
        take.reply.cost -= for_others;
        take.reply.remaining = take.reply.remaining.plus(for_others);
    }
    Some(())
}
