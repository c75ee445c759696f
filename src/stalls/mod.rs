//! Seeded runs in which any call may stall at any atomic access while many others come and go.
//! loom tries every order of a few calls. This reaches the faults that take a dozen.

pub(crate) mod atomic;
#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "../../tests/support/model.rs"]
mod model;

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::time::Duration;

use fastrand::{bool, u8, u64, usize};
use model::{Model, Shape};

use crate::clock::Clock;
use crate::decision::Grant;
use crate::keyed::KeyedLimiter;

/// How many calls can be under way at once.
const DEPTH: usize = 3;
const MOST_CALLS: usize = 150;
/// A table for one key has 44 slots. These leave a few for the keys under test to fight over.
const PAUSED_KEYS: usize = 41;

thread_local! {
    static RUN: RefCell<Option<Rc<Run>>> = const { RefCell::new(None) };
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

struct Run {
    limiter: KeyedLimiter<usize, BuildHasherDefault<DefaultHasher>>,
    /// What each key has been granted.
    models: RefCell<Vec<Model>>,
    /// With their keys and their numbers in the models.
    grants: RefCell<Vec<(usize, usize, Grant)>>,
    /// The last reading of each call that is under way.
    readings: RefCell<Vec<Duration>>,
    calls: Cell<usize>,
    is_refunding: Cell<bool>,
}

fn stall() {
    let Some(run) = RUN.with_borrow(Clone::clone) else {
        return;
    };
    if u8(..70) == 0 && run.readings.borrow().len() < DEPTH && run.calls.get() < MOST_CALLS {
        (0..usize(1..9)).for_each(|_| run.call());
    }
}

fn read_clock() -> Duration {
    stall();
    if let Some(run) = RUN.with_borrow(Clone::clone) {
        *run.readings.borrow_mut().last_mut().unwrap() = NOW.get();
    }
    NOW.get()
}

impl Run {
    fn call(&self) {
        self.calls.set(self.calls.get() + 1);
        self.readings.borrow_mut().push(NOW.get());
        let key = usize(..self.models.borrow().len());
        match u8(..40) {
            0..8 => NOW
                .set(NOW.get() + Duration::from_millis([1, 1, 100, 500, u64(..1500)][usize(..5)])),
            8..25 => self.reserve(key),
            // A bucket's refunds take turns.
            25..39 if self.is_refunding.get() && self.models.borrow()[key].is_bucket() => {}
            25..39 => self.refund(),
            // A reset waits for refunds, so it cannot run while one has stalled.
            _ if self.readings.borrow().len() == 1 => {
                self.limiter.reset(&key);
                self.grants.borrow_mut().retain(|(of, ..)| *of != key);
                let model = &mut self.models.borrow_mut()[key];
                *model = Model::new(model.shape, model.amount, model.period);
            }
            _ => {}
        }
        self.readings.borrow_mut().pop();
    }

    fn reserve(&self, key: usize) {
        let cost = if bool() {
            1
        } else {
            u64(1..=self.models.borrow()[key].amount)
        };
        let max_wait = if u8(..3) == 0 {
            Duration::MAX
        } else {
            Duration::ZERO
        };
        if let Ok(grant) = self.limiter.reserve(&key, cost, max_wait) {
            let start = *self.readings.borrow().last().unwrap() + grant.delay();
            let number = self.models.borrow_mut()[key].record(start, cost);
            self.grants.borrow_mut().push((key, number, grant));
        }
    }

    fn refund(&self) {
        let Some(newest) = self.grants.borrow().len().checked_sub(1) else {
            return;
        };
        let (key, number, grant) = self
            .grants
            .borrow_mut()
            .remove(newest.saturating_sub(usize(..3)));
        self.models.borrow_mut()[key].amend(number, 0);
        let was_refunding = self.is_refunding.replace(true);
        self.limiter.refund(&key, grant);
        self.is_refunding.set(was_refunding);
    }
}

fn is_never_over_and_recovers(seed: u64) -> bool {
    fastrand::seed(seed);
    let amount = [1, 1, 2, 3, 7][usize(..5)];
    let shapes = [
        Shape::Token { burst: amount },
        Shape::Leaky { capacity: amount },
        Shape::Fixed,
        Shape::Aligned,
        Shape::Sliding,
        Shape::Sliced { slices: 4 },
        Shape::Log,
        Shape::Log,
    ];
    let model = Model::new(
        shapes[usize(..shapes.len())],
        amount,
        Duration::from_secs(1),
    );
    NOW.set(Duration::ZERO);
    let limiter =
        KeyedLimiter::with_clock(model.text().parse().unwrap(), 1, Clock::from_fn(read_clock));
    let limiter = limiter.unwrap().with_hasher(Default::default());
    let keys = if bool() { 1 } else { 6 };
    if keys > 1 {
        // The last few of these may find no slot, and a pause would shut the overflow limiter.
        for key in keys..keys + PAUSED_KEYS {
            if limiter.try_acquire(&key, 1).is_ok() && limiter.overflowed_calls() == 0 {
                limiter.pause_for(&key, Duration::MAX);
            }
        }
    }
    let run = Rc::new(Run {
        limiter,
        models: vec![model; keys].into(),
        grants: RefCell::default(),
        readings: RefCell::default(),
        calls: Cell::new(0),
        is_refunding: Cell::new(false),
    });
    RUN.set(Some(run.clone()));
    let is_never_over = (0..40).all(|_| {
        run.call();
        run.models.borrow().iter().all(Model::is_never_over)
    });
    RUN.set(None);
    NOW.set(NOW.get() + Duration::from_secs(1000));
    is_never_over && (0..keys).all(|key| run.limiter.available(&key) == amount)
}

#[test]
fn no_stall_gains_a_permit_or_shuts_a_key_for_good() {
    atomic::BEFORE_ACCESS.set(stall);
    let seeds = std::env::var("STALL_SEEDS").map_or(20_000, |seeds| seeds.parse().unwrap());
    let failed: Vec<_> = (0..seeds)
        .filter(|&seed| !is_never_over_and_recovers(seed))
        .collect();
    assert!(failed.is_empty(), "seeds {failed:?}");
}
