//! A timeout that tells a silent server from a busy process.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use redis::RedisResult;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

/// Gives up on `work` after `deadline`, not counting time in which this process was too busy to
/// read a reply.
///
/// The deadline is served in parts, and lateness in one does not shorten the next by more than
/// half. Each part takes a turn of the runtime, as each step of sending and receiving does. So a
/// backlog of tasks is not mistaken for a silent server.
pub(super) async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    const PARTS: u32 = 10;
    let (mut work, part, mut due) = (pin!(work), deadline / PARTS, Instant::now());
    for _ in 0..PARTS {
        due = (due + part).max(Instant::now() + part / 2);
        if let Ok(outcome) = timeout_at(due, &mut work).await {
            return outcome;
        }
        if let Either::Left((outcome, _)) = select(&mut work, pin!(pass_backlog(deadline))).await {
            return outcome;
        }
    }
    Err(io::Error::from(io::ErrorKind::TimedOut).into())
}

/// Waits until the tasks that are now in the runtime's global queue have had a turn.
///
/// A task that a timer wakes goes ahead of that queue, in which the task that reads the socket may
/// be waiting behind thousands. A task that is spawned from another thread joins it at the back.
/// If no such thread is free within `patience`, this gives up.
async fn pass_backlog(patience: Duration) {
    if Handle::current().metrics().global_queue_depth() > 0 {
        let spawning = spawn_blocking(|| tokio::spawn(async {}));
        if let Ok(Ok(last_in_queue)) = timeout(patience, spawning).await {
            _ = last_in_queue.await;
        }
    }
}
