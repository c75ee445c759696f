//! What loom lacks: a timer, and two libraries whose own atomics and threads it cannot see.

use std::collections::HashMap;
use std::sync::Arc;

pub struct ArcSwapOption<T>(loom::sync::Mutex<Option<Arc<T>>>);

pub struct Guard<T>(Option<Arc<T>>);

impl<T> std::ops::Deref for Guard<T> {
    type Target = Option<Arc<T>>;

    fn deref(&self) -> &Option<Arc<T>> {
        &self.0
    }
}

impl<T> Default for ArcSwapOption<T> {
    fn default() -> Self {
        Self(loom::sync::Mutex::new(None))
    }
}

impl<T> ArcSwapOption<T> {
    pub fn load(&self) -> Guard<T> {
        Guard(self.0.lock().unwrap().clone())
    }

    pub fn store(&self, next: Option<Arc<T>>) {
        *self.0.lock().unwrap() = next;
    }

    pub fn compare_and_swap(&self, old: *const T, next: Option<Arc<T>>) -> Guard<T> {
        let mut current = self.0.lock().unwrap();
        let found = current.clone();
        if address(&found) == old {
            *current = next;
        }
        Guard(found)
    }

    pub fn rcu(&self, mut next: impl FnMut(&Option<Arc<T>>) -> Option<Arc<T>>) {
        loop {
            let old = self.load();
            if address(&self.compare_and_swap(address(&old), next(&old))) == address(&old) {
                return;
            }
        }
    }
}

fn address<T>(pointer: &Option<Arc<T>>) -> *const T {
    pointer.as_ref().map_or(std::ptr::null(), Arc::as_ptr)
}

pub struct ThreadLocal<T: 'static>(std::sync::Mutex<HashMap<loom::thread::ThreadId, &'static T>>);

impl<T> Default for ThreadLocal<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> ThreadLocal<T> {
    pub fn get(&self) -> Option<&T> {
        self.0
            .lock()
            .unwrap()
            .get(&loom::thread::current().id())
            .copied()
    }

    pub fn get_or(&self, create: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| {
            let value = Box::leak(Box::new(create()));
            self.0
                .lock()
                .unwrap()
                .insert(loom::thread::current().id(), value);
            value
        })
    }
}

/// Parking, on a condition variable. loom's own loses the wake-up of a thread that meets a lock
/// before it parks.
pub mod thread {
    use std::sync::Arc;

    use loom::sync::{Condvar, Mutex};
    pub use loom::thread::yield_now;

    #[derive(Clone, Default)]
    pub struct Thread(Arc<(Mutex<bool>, Condvar)>);

    loom::thread_local!(static CURRENT: Thread = Thread::default());

    impl Thread {
        pub fn unpark(&self) {
            let (is_woken, signal) = &*self.0;
            let mut is_woken = is_woken.lock().unwrap();
            if !std::mem::replace(&mut *is_woken, true) {
                signal.notify_one();
            }
        }
    }

    pub fn current() -> Thread {
        CURRENT.with(Thread::clone)
    }

    pub fn park() {
        let (is_woken, signal) = &*current().0;
        let mut is_woken = is_woken.lock().unwrap();
        while !std::mem::take(&mut *is_woken) {
            is_woken = signal.wait(is_woken).unwrap();
        }
    }

    /// Never times out.
    pub fn park_timeout(_: std::time::Duration) {
        park();
    }
}
