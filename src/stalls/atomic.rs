//! Atomics that let a test run other calls before each access, as if the thread had stalled.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arc_swap::Guard;

thread_local!(pub(super) static BEFORE_ACCESS: Cell<fn()> = const { Cell::new(|| {}) });

#[derive(Debug, Default)]
pub(crate) struct AtomicU64(std::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub fn new(value: u64) -> Self {
        Self(value.into())
    }

    fn access(&self) -> &std::sync::atomic::AtomicU64 {
        BEFORE_ACCESS.get()();
        &self.0
    }

    pub fn load(&self, order: Ordering) -> u64 {
        self.access().load(order)
    }

    pub fn store(&self, value: u64, order: Ordering) {
        self.access().store(value, order);
    }

    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.access().fetch_add(value, order)
    }

    pub fn fetch_sub(&self, value: u64, order: Ordering) -> u64 {
        self.access().fetch_sub(value, order)
    }

    pub fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
        self.access().fetch_max(value, order)
    }

    pub fn compare_exchange(
        &self,
        from: u64,
        to: u64,
        won: Ordering,
        lost: Ordering,
    ) -> Result<u64, u64> {
        // A stall here is the likeliest to matter.
        (0..4).for_each(|_| _ = self.access());
        self.0.compare_exchange(from, to, won, lost)
    }

    pub fn fetch_update(
        &self,
        won: Ordering,
        lost: Ordering,
        mut next: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        self.access()
            .fetch_update(won, lost, |from| next(from).inspect(|_| _ = self.access()))
    }
}

#[derive(Default)]
pub(crate) struct AtomicU16(AtomicU64);

impl AtomicU16 {
    pub fn load(&self, order: Ordering) -> u16 {
        self.0.load(order) as u16
    }

    pub fn store(&self, value: u16, order: Ordering) {
        self.0.store(value.into(), order);
    }
}

pub(crate) struct ArcSwapOption<T>(arc_swap::ArcSwapOption<T>);

impl<T> Default for ArcSwapOption<T> {
    fn default() -> Self {
        Self(arc_swap::ArcSwapOption::empty())
    }
}

impl<T> ArcSwapOption<T> {
    fn access(&self) -> &arc_swap::ArcSwapOption<T> {
        BEFORE_ACCESS.get()();
        &self.0
    }

    pub fn load(&self) -> Guard<Option<Arc<T>>> {
        self.access().load()
    }

    pub fn store(&self, next: Option<Arc<T>>) {
        self.access().store(next);
    }

    pub fn compare_and_swap(&self, old: *const T, next: Option<Arc<T>>) -> Guard<Option<Arc<T>>> {
        (0..4).for_each(|_| _ = self.access());
        self.0.compare_and_swap(old, next)
    }

    pub fn rcu(&self, mut next: impl FnMut(&Option<Arc<T>>) -> Option<Arc<T>>) {
        self.access()
            .rcu(|old| next(old).inspect(|_| _ = self.access()));
    }
}
