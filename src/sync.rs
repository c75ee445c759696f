//! What threads share things through: std and its libraries, or loom in the `loom-tests` package.

#[cfg(all(test, not(tickgate_loom)))]
pub(crate) use crate::stalls::AtomicU64;
#[cfg(not(any(test, tickgate_loom)))]
pub(crate) use std::sync::atomic::AtomicU64;
#[cfg(not(tickgate_loom))]
pub(crate) use {
    ::thread_local::ThreadLocal,
    arc_swap::ArcSwapOption,
    std::{
        sync::atomic::fence,
        sync::{Mutex, MutexGuard},
        thread,
        thread::park_timeout,
        thread_local,
    },
};
#[cfg(tickgate_loom)]
pub(crate) use {
    loom::{
        sync::atomic::{AtomicU64, fence},
        sync::{Mutex, MutexGuard},
        thread, thread_local,
    },
    stand_ins::{ArcSwapOption, ThreadLocal, park_timeout},
};

/// A panic under a lock, which only a user's clock or waker can cause, leaves what it guards usable.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// What [`ArcSwapOption::load`] returns.
#[cfg(not(tickgate_loom))]
pub(crate) type Loaded<T> = arc_swap::Guard<Option<std::sync::Arc<T>>>;
#[cfg(tickgate_loom)]
pub(crate) type Loaded<T> = Option<std::sync::Arc<T>>;

/// A flag that is set once and stays so. It is written only that once, so that its cache line
/// stays shared, and it orders nothing: each user says what does.
#[derive(Default)]
pub(crate) struct Latch(AtomicU64);

impl Latch {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(std::sync::atomic::Ordering::Relaxed) != 0
    }

    #[inline]
    pub fn set(&self) {
        if !self.is_set() {
            self.0.store(1, std::sync::atomic::Ordering::Relaxed);
        }
    }
}

/// An item for each of a limiter's words, allocated when the first is needed.
pub(crate) struct PerWord<T> {
    words: usize,
    items: std::sync::OnceLock<Box<[T]>>,
}

impl<T: Default> PerWord<T> {
    pub fn new(words: usize) -> Self {
        let this = Self {
            words,
            items: std::sync::OnceLock::new(),
        };
        // loom cannot see that a `OnceLock` orders its value's making before its use.
        if cfg!(tickgate_loom) {
            this.get_or_allocate(0);
        }
        this
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.items.get().map(|items| &items[index])
    }

    pub fn get_or_allocate(&self, index: usize) -> &T {
        &self
            .items
            .get_or_init(|| (0..self.words).map(|_| T::default()).collect())[index]
    }
}
