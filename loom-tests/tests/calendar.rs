//! Calendar windows, whose rule caches the current window beside the word.

mod support;

use std::hash::{BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use support::Op::{Advance, Reserve, Take};
use support::model::{Model, Shape};
use support::{Race, answer, shipped};
use tickgate_loom::KeyedLimiter;

/// The first midnight in Kolkata after the clock's zero, in milliseconds.
const MIDNIGHT: u64 = 66_600_000;

fn whole_and_keyed(race: Race) {
    let shape = Shape::Calendar {
        text: "day zone Asia/Kolkata",
        starts: &[66_600, 153_000, 239_400, 325_800],
    };
    let model = Model::new(shape, 2, Duration::from_secs(86_400));
    race.check(model.clone(), shipped);
    race.check(model, |policy, time| {
        let keyed = KeyedLimiter::<u64>::with_clock(policy, 1, time.clock()).unwrap();
        // loom repeats a run many times, so the key must hash the same in each.
        let keyed = keyed.with_hasher(BuildHasherDefault::<DefaultHasher>::new());
        move |cost, max_wait| answer(keyed.key(&1).reserve(cost, max_wait))
    });
}

#[test]
fn only_one_thread_gets_the_last_permit() {
    whole_and_keyed(Race {
        first: &[Take(1)],
        threads: &[&[Take(1)], &[Take(1)]],
    });
}

#[test]
fn a_stalled_call_that_caches_yesterday_does_not_bring_it_back() {
    whole_and_keyed(Race {
        first: &[Advance(MIDNIGHT - 1)],
        threads: &[&[Take(1)], &[Advance(1), Take(2)]],
    });
}

#[test]
fn a_call_that_straddles_midnight_is_judged_on_one_side() {
    whole_and_keyed(Race {
        first: &[Advance(MIDNIGHT - 1), Take(1)],
        threads: &[&[Take(1)], &[Advance(1), Take(2)]],
    });
}

#[test]
fn reservations_never_overfill_tomorrow() {
    whole_and_keyed(Race {
        first: &[Advance(MIDNIGHT - 500), Take(2)],
        threads: &[&[Reserve(1), Advance(500)], &[Reserve(2)]],
    });
}
