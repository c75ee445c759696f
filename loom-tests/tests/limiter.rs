//! Every algorithm and the ring: never over, never needlessly under, and every wait true.

mod support;

use std::time::Duration;

use support::Op::{Advance, Reserve, Take};
use support::model::{Model, Shape};
use support::{Race, Time, answer, every_algorithm, shipped};
use tickgate_loom::{Clock, Limiter};

fn on_every_algorithm(race: Race) {
    for model in every_algorithm(2) {
        race.check(model, shipped);
    }
}

const LAST_PERMIT: Race = Race {
    first: &[Take(1)],
    threads: &[&[Take(1)], &[Take(1)]],
};

const BOUNDARY: Race = Race {
    first: &[],
    threads: &[&[Take(1)], &[Advance(1000), Take(1)]],
};

#[test]
fn only_one_thread_gets_the_last_permit() {
    on_every_algorithm(LAST_PERMIT);
}

#[test]
fn a_call_that_straddles_a_boundary_is_judged_on_one_side() {
    on_every_algorithm(BOUNDARY);
}

#[test]
fn time_moves_between_any_two_steps() {
    on_every_algorithm(Race {
        first: &[Take(1), Advance(600)],
        threads: &[&[Take(1)], &[Take(2)], &[Advance(900)]],
    });
}

#[test]
fn reservations_never_share_a_time() {
    on_every_algorithm(Race {
        first: &[Take(1)],
        threads: &[&[Reserve(1), Advance(500)], &[Reserve(2), Take(1)]],
    });
}

#[test]
fn a_stalled_writer_does_not_damage_a_ring_that_has_turned() {
    // With one permit a ring has four places, so four entries make a whole turn.
    let model = Model::new(Shape::Log, 1, Duration::from_secs(1));
    let threads: &[&[_]] = &[
        &[Reserve(1)],
        &[Reserve(1), Reserve(1), Reserve(1), Reserve(1)],
    ];
    Race {
        first: &[],
        threads,
    }
    .check(model, shipped);
}

#[test]
fn a_stalled_writer_does_not_lose_a_permit_added_to_its_entry() {
    for model in every_algorithm(2).into_iter().skip(5) {
        let threads: &[&[_]] = &[&[Take(1)], &[Advance(500), Take(1)]];
        Race {
            first: &[Take(1)],
            threads,
        }
        .check(model, shipped);
    }
}

#[test]
fn threads_that_wake_a_long_idle_ring_agree_on_the_time() {
    // The slices' bits in the word come round after 2^20 ms.
    let model = Model::new(
        Shape::Sliced { slices: 1000 },
        (1 << 30) - 1,
        Duration::from_secs(1),
    );
    let threads: &[&[_]] = &[&[Take(1 << 29)], &[Take(1 << 29)]];
    let first = &[Take(1 << 29), Advance(1 << 20)];
    Race { first, threads }.check(model, shipped);
}

#[test]
#[should_panic(expected = "no order explains")]
fn broken_on_purpose_looking_before_taking_admits_too_much() {
    let [token_bucket, ..] = every_algorithm(2);
    LAST_PERMIT.check(token_bucket, |policy, time| {
        let limiter = Limiter::with_clock(policy, time.clock());
        move |cost, max_wait| {
            if limiter.available() < cost {
                return answer(limiter.reserve(cost, max_wait));
            }
            answer(limiter.reserve(cost, Duration::MAX)).map(|_| Duration::ZERO)
        }
    });
}

#[test]
#[should_panic(expected = "no order explains")]
fn broken_on_purpose_reading_the_clock_first_refuses_needlessly() {
    let [_, _, fixed_window, ..] = every_algorithm(2);
    BOUNDARY.check(fixed_window, |policy, time| {
        let limiter = Limiter::with_clock(policy, Clock::from_fn(Time::last_reading));
        move |cost, max_wait| {
            time.read();
            answer(limiter.reserve(cost, max_wait))
        }
    });
}
