//! What threads share things through: std and its libraries, or their stand-ins in tests.

use once_cell::race::OnceBox;

#[cfg(all(test, not(tickgate_loom)))]
pub(crate) use crate::stalls::atomic::{ArcSwapOption, AtomicU16, AtomicU64};
// These are only in a `LazyArray`, whose `OnceBox` loom cannot see, so loom gets the real ones.
#[cfg(any(not(test), tickgate_loom))]
pub(crate) use std::sync::atomic::AtomicU16;
#[cfg(not(tickgate_loom))]
pub(crate) use {
    ::thread_local::ThreadLocal,
    std::{
        sync::atomic::fence,
        sync::{Mutex, MutexGuard},
        thread,
        thread::park_timeout,
    },
};
#[cfg(not(any(test, tickgate_loom)))]
pub(crate) use {arc_swap::ArcSwapOption, std::sync::atomic::AtomicU64};
#[cfg(tickgate_loom)]
pub(crate) use {
    loom::{
        sync::atomic::{AtomicU64, fence},
        sync::{Mutex, MutexGuard},
    },
    stand_ins::{ArcSwapOption, ThreadLocal, thread, thread::park_timeout},
};

/// What [`ArcSwapOption::load`] returns.
#[cfg(not(tickgate_loom))]
pub(crate) type Loaded<T> = arc_swap::Guard<Option<std::sync::Arc<T>>>;
#[cfg(tickgate_loom)]
pub(crate) type Loaded<T> = stand_ins::Guard<T>;

/// A panic under a lock, which only a user's clock or waker can cause, leaves what it guards usable.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// As [`lock`], unless that would mean waiting.
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

/// Zeroed atomics. A large allocation comes straight from the OS, which maps it page by page as
/// it is used.
pub(crate) fn zeroed(length: usize) -> Option<Box<[AtomicU64]>> {
    #[cfg(not(any(test, tickgate_loom)))]
    return bytemuck::try_zeroed_slice_box(length).ok();
    #[cfg(any(test, tickgate_loom))]
    return Some((0..length).map(|_| AtomicU64::new(0)).collect());
}

const CHUNK: usize = if cfg!(tickgate_loom) { 4 } else { 128 };

type Chunks<T> = Box<[OnceBox<[T; CHUNK]>]>;

/// An array that is allocated in chunks, as its items are first needed. Threads that need a chunk
/// at the same time each make one and all keep the first, so none waits for another.
pub(crate) struct LazyArray<T> {
    length: usize,
    /// Kept apart so that an array of one item allocates nothing.
    first: T,
    chunks: OnceBox<Chunks<T>>,
}

impl<T: Default> LazyArray<T> {
    pub fn new(length: usize) -> Self {
        Self {
            length,
            first: T::default(),
            chunks: OnceBox::new(),
        }
    }

    /// `None` if the item has never been needed.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        if index == 0 {
            return Some(&self.first);
        }
        Some(&self.chunks.get()?[index / CHUNK].get()?[index % CHUNK])
    }

    pub fn get_or_allocate(&self, index: usize) -> &T {
        self.get(index).unwrap_or_else(|| {
            let empty = || {
                (0..self.length.div_ceil(CHUNK))
                    .map(|_| OnceBox::new())
                    .collect()
            };
            let chunk = &self.chunks.get_or_init(|| Box::new(empty()))[index / CHUNK];
            &chunk.get_or_init(|| Box::new(std::array::from_fn(|_| T::default())))[index % CHUNK]
        })
    }
}
