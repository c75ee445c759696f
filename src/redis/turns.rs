//! The order in which this instance's callers wait for each key.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use crate::sync::{Mutex, lock};

/// A key has an entry only while somebody waits for it. tokio's mutex serves in order of arrival.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<u64, Arc<tokio::sync::Mutex<()>>>>);

/// A caller's place in a key's queue, which it leaves when this is dropped.
pub(super) struct Turn<'a> {
    turns: &'a Turns,
    key: u64,
    guard: Option<OwnedMutexGuard<()>>,
}

impl Turns {
    pub fn has_waiters(&self, key: u64) -> bool {
        lock(&self.0).contains_key(&key)
    }

    /// Returns once the caller is first.
    pub async fn wait(&self, key: u64) -> Turn<'_> {
        let mut turn = Turn {
            turns: self,
            key,
            guard: None,
        };
        let queue = lock(&self.0).entry(key).or_default().clone();
        turn.guard = Some(queue.lock_owned().await);
        turn
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.guard = None;
        let mut queues = lock(&self.turns.0);
        if queues
            .get(&self.key)
            .is_some_and(|queue| Arc::strong_count(queue) == 1)
        {
            queues.remove(&self.key);
        }
    }
}
