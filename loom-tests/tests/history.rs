//! A log's history as it moves to the heap, grows and is refunded. Under loom the first ring has
//! four places.

mod support;

use std::cell::Cell;
use std::rc::Rc;

use support::Op::{Advance, Take};
use support::model::{Model, Shape};
use support::{Op, Race, Time, explore, shipped};
use tickgate_loom::Limiter;

fn check_log(amount: u64, first: &'static [Op], threads: &'static [&'static [Op]]) {
    let model = Model::new(Shape::Log, amount, std::time::Duration::from_secs(1));
    Race { first, threads }.check(model, shipped);
}

#[test]
fn two_calls_that_move_a_log_to_the_heap_share_its_last_permit() {
    check_log(2, &[Take(1), Advance(1)], &[&[Take(1)], &[Take(1)]]);
}

#[test]
fn a_call_on_the_word_is_not_lost_while_the_log_moves_to_the_heap() {
    check_log(3, &[Take(1)], &[&[Take(1)], &[Advance(1), Take(1)]]);
}

#[test]
fn a_call_is_not_lost_while_a_ring_grows() {
    let three_entries = &[Take(1), Advance(1), Take(1), Advance(1), Take(1)];
    check_log(5, three_entries, &[&[Take(1)], &[Advance(1), Take(1)]]);
}

#[test]
fn a_refund_and_a_call_both_count_at_every_size_of_history() {
    for entries in 1..=4 {
        let seen = explore(2, Some(2), move |spawner| {
            let time = Time::default();
            let policy = "sliding_log 9/s".parse().unwrap();
            let limiter = Rc::new(Limiter::with_clock(policy, time.clock()));
            let oldest = Cell::new(limiter.try_acquire(2).ok());
            for _ in 1..entries {
                time.advance(1);
                limiter.try_acquire(1).unwrap();
            }
            time.advance(1);
            let racer = limiter.clone();
            spawner.run(move |index| match index {
                0 => racer.refund(oldest.take().unwrap()),
                _ => drop(racer.try_acquire(1).unwrap()),
            });
            // The racing call's permit is the last to come back.
            [0, 999, 1].map(|millis| {
                time.advance(millis);
                limiter.available()
            })
        });
        assert_eq!(seen, [[9 - entries, 8, 9]].into(), "{entries} entries");
    }
}
