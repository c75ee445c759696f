//! Calls in flight, in a table of two slots. No timer fires, so a lost wake-up is a deadlock.

mod support;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::task::{Context, Waker};

use support::explore;
use tickgate_loom::{ConcurrencyLimiter, Permit, Reason};

type Slots = ConcurrencyLimiter<u64, BuildHasherDefault<DefaultHasher>>;

struct Race {
    slots: Slots,
    held: RefCell<Vec<Option<Permit>>>,
}

impl Race {
    /// Ends the call that was made `index`-th before the race.
    fn end(&self, index: usize) {
        let permit = self.held.borrow_mut()[index].take();
        drop(permit);
    }

    /// Tries a call, and keeps it going until the race is over.
    fn keep(&self, key: u64) -> bool {
        let permit = self.slots.try_acquire(&key).ok();
        let is_admitted = permit.is_some();
        self.held.borrow_mut().push(permit);
        is_admitted
    }

    fn wait(&self, key: u64) -> bool {
        let _permit = self.slots.acquire_blocking(&key);
        assert!((1..=self.slots.limit()).contains(&self.slots.in_flight(&key)));
        true
    }

    /// Begins to wait and gives up. Tells whether there was no need to wait.
    fn cancel(&self, key: u64) -> bool {
        let future = std::pin::pin!(self.slots.acquire(&key));
        (future.poll(&mut Context::from_waker(Waker::noop()))).is_ready()
    }
}

/// Runs the threads with a limit of one and a call in flight for each of `busy`. Returns how many of
/// them gave true. Afterwards the table must be as new, so no count or flag may be left over.
fn race(busy: &'static [u64], threads: &'static [fn(&Race) -> bool]) -> BTreeSet<usize> {
    let preemptions = if threads.len() == 2 { 3 } else { 1 };
    explore(threads.len(), Some(preemptions), move |spawner| {
        let race = Rc::new(Race {
            slots: Slots::with_hasher(1, 1, Default::default()).unwrap(),
            held: RefCell::default(),
        });
        assert!(busy.iter().all(|&key| race.keep(key)));
        let racer = race.clone();
        let answers = spawner.run(move |index| threads[index](&racer));
        race.held.take();
        assert!(race.keep(8) && race.keep(9));
        let denied = race.slots.try_acquire(&10).unwrap_err();
        assert_eq!(denied.reason(), Reason::TooManyKeys);
        answers.into_iter().filter(|&answer| answer).count()
    })
}

fn end_first(race: &Race) -> bool {
    race.end(0);
    false
}

#[test]
fn two_first_calls_for_a_key_get_one_place() {
    assert_eq!(race(&[], &[|r| r.keep(1), |r| r.keep(1)]), [1].into());
}

#[test]
fn two_new_keys_get_a_slot_each() {
    assert_eq!(race(&[], &[|r| r.keep(1), |r| r.keep(2)]), [2].into());
}

#[test]
fn an_idle_slot_goes_to_its_key_or_to_a_new_one_but_not_both() {
    let threads: &[fn(&Race) -> bool] = &[|r| end_first(r) || r.keep(1), |r| r.keep(3)];
    assert_eq!(race(&[1, 2], threads), [1].into());
}

#[test]
fn the_end_of_a_call_wakes_a_waiter() {
    assert_eq!(race(&[1], &[end_first, |r| r.wait(1)]), [1].into());
}

#[test]
fn waiters_take_turns_and_each_sees_the_last_ones_writes() {
    explore(2, Some(3), |spawner| {
        let slots = Slots::with_hasher(1, 1, Default::default()).unwrap();
        let (guarded, turns) = (loom::cell::Cell::new(0), Rc::new(Cell::new(0)));
        let last = turns.clone();
        spawner.run(move |_| {
            let _permit = slots.acquire_blocking(&1);
            guarded.set(guarded.get() + 1);
            last.set(guarded.get());
        });
        assert_eq!(turns.get(), 2);
    });
}

#[test]
fn a_higher_limit_wakes_a_waiter() {
    let threads: &[fn(&Race) -> bool] = &[|r| r.slots.set_limit(2).is_ok(), |r| r.wait(1)];
    assert_eq!(race(&[1], threads), [2].into());
}

#[test]
fn a_cancelled_waiter_passes_its_place_on() {
    let seen = race(&[1], &[end_first, |r| r.cancel(1), |r| r.wait(1)]);
    assert_eq!(seen, [1, 2].into());
}

#[test]
fn an_idle_slot_wakes_a_key_that_waits_for_room() {
    assert_eq!(race(&[1, 2], &[end_first, |r| r.wait(3)]), [1].into());
    assert_eq!(race(&[1, 2], &[end_first, |r| r.cancel(3)]), [0, 1].into());
}

#[test]
fn a_wait_for_room_survives_other_calls_for_either_key() {
    let same: &[fn(&Race) -> bool] = &[
        |r| end_first(r) || r.slots.try_acquire(&3).is_ok(),
        |r| r.wait(3),
    ];
    assert_eq!(race(&[1, 2], same), [1, 2].into());
    let old: &[fn(&Race) -> bool] = &[|r| end_first(r) || r.wait(1), |r| r.wait(3)];
    assert_eq!(race(&[1, 2], old), [2].into());
}

#[test]
fn nobody_overtakes_a_waiter_for_a_place_or_for_room() {
    for (waiter, rival) in [(1, 1), (3, 1), (3, 3), (3, 4)] {
        explore(2, Some(2), move |spawner| {
            let slots = Rc::new(Slots::with_hasher(1, 1, Default::default()).unwrap());
            let (first, _second) = (slots.try_acquire(&1).ok(), slots.try_acquire(&2));
            let mut future = std::pin::pin!(slots.acquire(&waiter));
            let mut context = Context::from_waker(Waker::noop());
            assert!(future.as_mut().poll(&mut context).is_pending());
            let (first, racer) = (Cell::new(first), slots.clone());
            spawner.run(move |index| match index {
                0 => drop(first.take()),
                _ => assert!(racer.try_acquire(&rival).is_err()),
            });
            assert!(future.poll(&mut context).is_ready());
        });
    }
}
