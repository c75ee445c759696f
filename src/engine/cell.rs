//! Finds where one limit's state is, and applies an operation to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::config::Config;
use super::heap::HeapState;
use super::shared::Shared;
use super::snapshot::{Initial, Snapshot, Step};
use super::word::{Next, Packed, Word};
use crate::sync::{AtomicU64, Loaded};
use crate::time::Nanos;

/// Why an attempt ended with no outcome.
#[derive(Clone, Copy, PartialEq)]
enum Interrupted {
    /// The state has moved, or the config has changed.
    Moved,
    /// The slot is no longer the key's.
    Evicted,
}

/// The word of one limit: a whole limiter's, a key's, or a floor's.
#[derive(Clone, Copy)]
pub(crate) struct Cell<'a> {
    pub shared: &'a Shared,
    pub word: Word<'a>,
    /// Which of the limiter's words it is.
    pub index: usize,
    /// The key's fingerprint. It is zero only for a floor.
    pub key: u64,
    /// For a slot of a table: the fingerprint of the key that has it.
    pub tenant: Option<&'a AtomicU64>,
}

impl<'a> Cell<'a> {
    /// Runs `operation` until one of its steps takes effect, each time with a clock reading taken
    /// after the word was loaded. `None` means that the slot has gone to another key.
    #[inline]
    pub fn update<T>(self, operation: impl FnMut(&Snapshot<'_>) -> Step<T>) -> Option<T> {
        self.update_at(|_| self.shared.clock.read(), operation)
    }

    /// Moves the limit to the current default config, if it is under the one before. While the
    /// thread is panicking, it reads no clock.
    pub fn migrate(self) -> Option<()> {
        self.update_at(|snapshot| snapshot.default.since, |_| Step::Return(()))
    }

    /// As [`Self::update`], with `read_clock` for the clock.
    #[inline]
    pub fn update_at<T>(
        self,
        mut read_clock: impl FnMut(&Snapshot<'_>) -> Nanos,
        mut operation: impl FnMut(&Snapshot<'_>) -> Step<T>,
    ) -> Option<T> {
        loop {
            let attempt = self.attempt(|snapshot| {
                if snapshot.is_outdated() {
                    // The state may have been written after the change began, so the time of the
                    // change would do only if the clock has failed.
                    let now = match std::thread::panicking() {
                        true => snapshot.default.since,
                        false => self.shared.clock.read(),
                    };
                    return snapshot.at(now).migrate(snapshot.default).map(|()| None);
                }
                let snapshot = snapshot.at(read_clock(snapshot));
                match operation(&snapshot) {
                    // A sealed word takes no writes, so copy its state to one that does.
                    Step::Swap(..) if snapshot.seen.is_sealed() => snapshot.edit(|_| None),
                    step => step.map(Some),
                }
            });
            match attempt {
                Ok(Some(outcome)) => return Some(outcome),
                Err(Interrupted::Evicted) => return None,
                Ok(None) | Err(Interrupted::Moved) => {}
            }
        }
    }

    /// Runs `operation` for as long as the state stays where it is. The operation reads the clock
    /// itself, and may be shown a state that is sealed or under an earlier config.
    #[inline(always)]
    fn attempt<T>(
        self,
        mut operation: impl FnMut(&Snapshot<'_>) -> Step<T>,
    ) -> Result<T, Interrupted> {
        let default = self.shared.configs.current();
        let (first, loaded) = (self.word.load(), &mut None);
        let (heap, word, config, seen) = if first.is_sealed() {
            let heap = self.load_heap(first, &default, loaded)?;
            (
                Some(heap),
                Word(&heap.word),
                &heap.config,
                Word(&heap.word).load(),
            )
        } else {
            (None, self.word, self.config_of(first, &default)?, first)
        };
        let mask = config.mask.for_key(self.key);
        word.update(
            seen,
            #[inline(always)]
            |seen| {
                // These are checked after the word was loaded, so they held for that value.
                if seen.is_claimed() || !self.is_tenant(seen) {
                    return Next::Return(Err(Interrupted::Evicted));
                }
                let has_moved =
                    heap.is_none() && (seen.is_sealed() || !self.is_under(seen, config));
                if has_moved || !self.shared.configs.is_current(&default) {
                    return Next::Return(Err(Interrupted::Moved));
                }
                let snapshot = Snapshot {
                    shared: self.shared,
                    key: self.key,
                    default: &default,
                    config,
                    state: seen.state(mask),
                    now: Nanos::ZERO,
                    seen,
                    word: Some(word),
                    heap,
                };
                match operation(&snapshot) {
                    Step::Swap(next, outcome) => Next::Swap(next, Ok(outcome)),
                    // A word of its own is read in one go. A ring or a slot's key takes more loads,
                    // which agree only if the word stood still across them.
                    Step::Return(outcome)
                        if (heap.is_none() && self.tenant.is_none()) || snapshot.is_intact() =>
                    {
                        Next::Return(Ok(outcome))
                    }
                    Step::Return(_) | Step::Retry => Next::Reload,
                    Step::Seal => Next::Swap(seen.sealed(), Err(Interrupted::Moved)),
                    Step::Replace(next, outcome) => {
                        Next::Return(self.replace_heap(heap, next).map(|()| outcome))
                    }
                }
            },
        )
    }

    /// Whether `seen` is the key's word. A vacant word is nobody's, even if the key's fingerprint
    /// has been written since it was loaded.
    #[inline]
    pub(super) fn is_tenant(self, seen: Packed) -> bool {
        self.tenant
            .is_none_or(|tenant| seen != Packed::VACANT && tenant.load(Acquire) == self.key)
    }

    /// Whether `seen`, a value of the cell's own word, is under `config`.
    ///
    /// All of keys' own configs have the same flags in the word, so the slot's index is compared too.
    /// Otherwise a stalled call would misread a key that was evicted and came back under another.
    #[inline]
    fn is_under(self, seen: Packed, config: &Config) -> bool {
        let is_config = |own: &Arc<Config>| own.kept_index == config.kept_index;
        seen.has_generation_of(config.mask)
            && (!seen.is_own() || self.own_config().is_some_and(is_config))
    }

    /// The config of a word that [`is_own`](Packed::is_own). The slot may have changed hands since
    /// the word was loaded, so the caller must swap or reload the word before it trusts this.
    #[inline]
    pub(super) fn own_config(self) -> Option<&'a Arc<Config>> {
        let index = self.shared.own_indices.get(self.index)?.load(Acquire);
        self.shared.configs.own_at(index)
    }

    /// The config that the state in the cell's own word is under.
    #[inline]
    fn config_of(
        self,
        seen: Packed,
        default: &'a Arc<Config>,
    ) -> Result<&'a Arc<Config>, Interrupted> {
        if seen.is_own() {
            return self.own_config().ok_or(Interrupted::Moved);
        }
        Ok(default.of_word(seen))
    }

    /// The heap state that continues `sealed`, which is kept alive in `loaded`.
    #[inline]
    fn load_heap<'b>(
        self,
        sealed: Packed,
        default: &Arc<Config>,
        loaded: &'b mut Option<Loaded<HeapState>>,
    ) -> Result<&'b HeapState, Interrupted> {
        *loaded = self
            .shared
            .heaps
            .get(self.index)
            .map(|pointer| pointer.load());
        let heap = loaded.as_ref().and_then(|loaded| loaded.as_deref());
        if self.word.load() != sealed {
            return Err(Interrupted::Moved);
        }
        match heap {
            Some(heap) if heap.origin == sealed => Ok(heap),
            leftover => Err(self.move_to_heap(sealed, default, leftover)),
        }
    }

    /// Copies a sealed word's state to the heap. Any thread that finds none there does this.
    #[cold]
    fn move_to_heap(
        self,
        sealed: Packed,
        default: &Arc<Config>,
        leftover: Option<&HeapState>,
    ) -> Interrupted {
        if !self.is_tenant(sealed) {
            return Interrupted::Evicted;
        }
        if let Ok(config) = self.config_of(sealed, default)
            && self.word.load() == sealed
            && self.shared.configs.is_current(default)
        {
            let snapshot = Snapshot {
                shared: self.shared,
                key: self.key,
                default,
                config,
                state: sealed.state(config.mask.for_key(self.key)),
                now: Nanos::ZERO,
                seen: sealed,
                word: None,
                heap: None,
            };
            _ = self.replace_heap(
                leftover,
                snapshot.build(snapshot.usage(), config, config.change),
            );
        }
        Interrupted::Moved
    }

    /// Swaps the heap state `old` for `next`. The caller keeps `old` alive, so no other heap state can
    /// have its address.
    #[inline(never)]
    fn replace_heap(
        self,
        old: Option<&HeapState>,
        next: Arc<HeapState>,
    ) -> Result<(), Interrupted> {
        let old = old.map_or(std::ptr::null(), std::ptr::from_ref);
        let found = self
            .shared
            .heaps
            .get_or_allocate(self.index)
            .compare_and_swap(old, Some(next));
        let is_replaced = found.as_ref().map_or(std::ptr::null(), Arc::as_ptr) == old;
        is_replaced.then_some(()).ok_or(Interrupted::Moved)
    }

    /// Frees the last key's heap state. Only the thread that has claimed the slot may call this.
    #[inline]
    pub fn free_heap(self) {
        if let Some(pointer) = self.shared.heaps.get(self.index)
            && let Some(leftover) = &*pointer.load()
        {
            // A revoked claim leaves a state that was never published. A call that has loaded it
            // must not charge it if the key returns here with the same first word.
            Word(&leftover.word).store(Packed::CLAIMED);
            pointer.store(None);
        }
    }

    /// Readies a slot that this thread has claimed, and returns the word to publish, which makes
    /// `initial` the new key's state.
    #[inline]
    pub fn install(self, initial: Initial) -> Packed {
        self.free_heap();
        match initial {
            Initial::Word(word) => word,
            Initial::Own(word, index) => {
                self.shared
                    .own_indices
                    .get_or_allocate(self.index)
                    .store(index, Release);
                word
            }
            Initial::Heap(heap) => {
                let origin = heap.origin;
                self.shared
                    .heaps
                    .get_or_allocate(self.index)
                    .store(Some(heap));
                origin
            }
        }
    }
}
