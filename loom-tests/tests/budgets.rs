//! Changes of policy, refunds and several limits, each racing with decisions.

mod support;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use support::model::{Model, Shape};
use support::{Time, every_algorithm, explore};
use tickgate_loom::{Limiter, Policy, all};

/// Every algorithm that counts, with room for `amount` at once.
fn counting(amount: u64) -> impl Iterator<Item = Policy> {
    let counts = |model: &Model| !matches!(model.shape, Shape::Leaky { .. });
    every_algorithm(amount)
        .into_iter()
        .filter(counts)
        .map(|model| model.text().parse().unwrap())
}

fn is_bucket(policy: Policy) -> bool {
    policy.to_string().starts_with("token_bucket")
}

fn limiter(policy: Policy) -> (Rc<Limiter>, Time) {
    let time = Time::default();
    (Rc::new(Limiter::with_clock(policy, time.clock())), time)
}

#[test]
fn a_call_during_changes_is_counted_once_in_the_last_policy() {
    for ((small, middle), large) in counting(1).zip(counting(3)).zip(counting(9)) {
        let seen = explore(2, Some(2), move |spawner| {
            let (limiter, _time) = limiter(middle);
            limiter.try_acquire(1).unwrap();
            let racer = limiter.clone();
            let passed = spawner.run(move |index| {
                if index == 0 {
                    return racer.try_acquire(1).is_ok();
                }
                // Four changes bring a generation round again.
                [large, small, middle, large]
                    .into_iter()
                    .all(|policy| racer.set_policy(policy).is_ok())
            });
            assert!(passed[1]);
            assert_eq!(limiter.available(), 8 - u64::from(passed[0]), "{middle}");
            passed[0]
        });
        assert_eq!(seen, BTreeSet::from([false, true]), "{middle}");
    }
}

#[test]
fn a_refund_that_races_with_time_and_a_call_is_never_over() {
    for policy in counting(2) {
        let seen = explore(2, Some(3), move |spawner| {
            let (limiter, time) = limiter(policy);
            let (grant, racer) = (Cell::new(limiter.try_acquire(2).ok()), limiter.clone());
            let passed = spawner.run(move |index| {
                if index == 0 {
                    racer.refund(grant.take().unwrap());
                    return [false; 2];
                }
                let early = racer.try_acquire(1).is_ok();
                time.advance(2000);
                [early, racer.try_acquire(2).is_ok()]
            });
            // A bucket adds the permits back even if they come after the last call.
            let left = limiter.available();
            assert!(passed[1][1], "{policy}");
            assert!(left == 0 || (is_bucket(policy) && left == 2), "{policy}");
            passed[1][0]
        });
        assert_eq!(seen, BTreeSet::from([false, true]), "{policy}");
    }
}

#[test]
fn two_refunds_at_once_both_come_back() {
    for policy in counting(4) {
        let seen = explore(2, Some(3), move |spawner| {
            let (limiter, _time) = limiter(policy);
            let grants = [1, 2].map(|cost| Cell::new(limiter.try_acquire(cost).ok()));
            let racer = limiter.clone();
            spawner.run(move |index| racer.refund(grants[index].take().unwrap()));
            limiter.available()
        });
        assert_eq!(seen, BTreeSet::from([4]), "{policy}");
    }
}

#[test]
fn only_a_bucket_takes_back_a_grant_from_before_a_reset() {
    for policy in counting(2) {
        let seen = explore(2, Some(3), move |spawner| {
            let (limiter, _time) = limiter(policy);
            let (grant, racer) = (Cell::new(limiter.try_acquire(2).ok()), limiter.clone());
            spawner.run(move |index| {
                if index == 0 {
                    return racer.refund(grant.take().unwrap());
                }
                racer.reset();
                racer.try_acquire(2).unwrap();
            });
            limiter.available()
        });
        let expected = if is_bucket(policy) { &[0, 2][..] } else { &[0] };
        assert!(seen.iter().eq(expected), "{policy}: {seen:?}");
    }
}

#[test]
fn a_grant_taken_during_a_reset_is_refunded_only_if_it_came_after() {
    for policy in counting(4).filter(|policy| !is_bucket(*policy)) {
        let seen = explore(2, Some(3), move |spawner| {
            let (limiter, _time) = limiter(policy);
            limiter.try_acquire(1).unwrap();
            let racer = limiter.clone();
            let grants = spawner.run(move |index| match index {
                0 => racer.try_acquire(2).ok(),
                _ => {
                    racer.reset();
                    None
                }
            });
            let left = limiter.take_up_to(4).unwrap().cost();
            let grant = grants.into_iter().flatten().next().unwrap();
            limiter.refund(grant);
            (left, limiter.available())
        });
        assert_eq!(seen, BTreeSet::from([(2, 2), (4, 0)]), "{policy}");
    }
}

#[test]
fn the_loser_of_several_limits_is_charged_on_none() {
    for (wide, narrow) in counting(2).zip(counting(1)) {
        let seen = explore(2, Some(2), move |spawner| {
            let limiters = [wide, narrow].map(|policy| limiter(policy).0);
            let racers = limiters.clone();
            let passed = spawner.run(move |_| {
                all([racers[0].charge(1), racers[1].charge(1)])
                    .try_acquire()
                    .is_ok()
            });
            assert_eq!(
                limiters.map(|limiter| limiter.available()),
                [1, 0],
                "{wide}"
            );
            passed
        });
        assert_eq!(
            seen,
            BTreeSet::from([vec![false, true], vec![true, false]]),
            "{wide}"
        );
    }
}

fn on_a_ring(amount: u64) -> impl Iterator<Item = Policy> {
    counting(amount).filter(|policy| {
        policy.to_string().starts_with("slic") || policy.to_string().contains("log")
    })
}

#[test]
fn a_refund_comes_back_whole_while_a_later_call_is_made_and_refunded() {
    for policy in counting(4) {
        let seen = explore(2, Some(2), move |spawner| {
            let (limiter, _time) = limiter(policy);
            let (grant, racer) = (Cell::new(limiter.try_acquire(1).ok()), limiter.clone());
            spawner.run(move |index| {
                let grant = if index == 0 {
                    grant.take()
                } else {
                    racer.try_acquire(2).ok()
                };
                racer.refund(grant.unwrap());
            });
            limiter.available()
        });
        assert_eq!(seen, BTreeSet::from([4]), "{policy}");
    }
}

#[test]
fn a_stalled_call_gains_nothing_when_refunds_bring_a_logs_word_round() {
    // The word has three bits of the total, so one of these runs ends on the value that it had.
    for (policy, refunded) in
        on_a_ring(2).flat_map(|policy| (0..8).map(move |refunded| (policy, refunded)))
    {
        let seen = explore(2, Some(1), move |spawner| {
            let (limiter, _time) = limiter(policy);
            limiter.refund(limiter.try_acquire(1).unwrap());
            let racer = limiter.clone();
            let grants = spawner.run(move |index| {
                for _ in 0..refunded * index {
                    _ = racer.try_acquire(1).map(|grant| racer.refund(grant));
                }
                racer.try_acquire(2).ok()
            });
            let passed = grants
                .into_iter()
                .flatten()
                .map(|grant| limiter.refund(grant))
                .count();
            assert_eq!(limiter.available(), 2, "{policy}");
            passed
        });
        assert_eq!(seen.last(), Some(&1), "{policy}");
    }
}

#[test]
fn a_call_that_stalls_while_many_are_refunded_is_charged_once() {
    for policy in on_a_ring(2) {
        let seen = explore(2, Some(1), move |spawner| {
            let (limiter, _time) = limiter(policy);
            let racer = limiter.clone();
            spawner.run(move |index| match index {
                0 => drop(racer.try_acquire(1).unwrap()),
                _ => (0..9).for_each(|_| racer.refund(racer.try_acquire(1).unwrap())),
            });
            limiter.available()
        });
        assert_eq!(seen, BTreeSet::from([1]), "{policy}");
    }
}

#[test]
fn a_call_that_races_with_a_refund_is_charged_in_full() {
    for policy in counting(3) {
        let seen = explore(2, Some(2), move |spawner| {
            let (limiter, _time) = limiter(policy);
            let (grant, racer) = (Cell::new(limiter.try_acquire(3).ok()), limiter.clone());
            let passed = spawner.run(move |index| {
                if index == 0 {
                    racer.refund(grant.take().unwrap());
                }
                index == 1 && racer.try_acquire(3).is_ok()
            });
            (passed[1], limiter.available())
        });
        assert_eq!(seen, BTreeSet::from([(false, 3), (true, 0)]), "{policy}");
    }
}

#[test]
fn a_reset_during_a_change_is_not_undone() {
    for (old, new) in counting(2).zip(counting(3)) {
        let seen = explore(2, Some(2), move |spawner| {
            let (limiter, time) = limiter(old);
            for _ in 0..2 {
                limiter.try_acquire(1).unwrap();
                time.advance(1);
            }
            let racer = limiter.clone();
            spawner.run(move |index| match index {
                0 => racer.reset(),
                _ => racer.set_policy(new).unwrap(),
            });
            limiter.available()
        });
        assert_eq!(seen, BTreeSet::from([3]), "{old}");
    }
}

#[test]
fn a_change_copies_a_log_again_if_calls_start_an_entry_meanwhile() {
    for (old, new) in on_a_ring(3).zip(on_a_ring(4)) {
        let seen = explore(2, Some(2), move |spawner| {
            let (limiter, time) = limiter(old);
            for cost in [2, 1] {
                limiter.try_acquire(cost).unwrap();
                time.advance(500);
            }
            let (racer, clock) = (limiter.clone(), time.clone());
            spawner.run(move |index| {
                if index == 0 {
                    return racer.set_policy(new).unwrap();
                }
                clock.advance(500);
                racer.try_acquire(2).unwrap();
            });
            [0, 500, 1000].map(|millis| {
                time.advance(millis);
                limiter.available()
            })
        });
        let expected = if old.to_string().contains("log") {
            [2, 2, 4]
        } else {
            [1, 2, 4]
        };
        assert_eq!(seen, BTreeSet::from([expected]), "{old}");
    }
}

#[test]
fn a_bucket_gains_nothing_when_a_refund_and_a_call_bring_its_word_back() {
    let seen = explore(2, Some(2), move |spawner| {
        let (limiter, time) = limiter("1/s burst 2".parse().unwrap());
        let grants = [1, 1].map(|cost| Cell::new(limiter.try_acquire(cost).ok()));
        let racer = limiter.clone();
        spawner.run(move |index| {
            racer.refund(grants[index].take().unwrap());
            if index == 0 {
                time.advance(400);
                racer.try_acquire(1).unwrap();
            }
        });
        limiter.peek(0).unwrap().reset_after().as_millis()
    });
    // The second refund comes after the call, or else before it. Each takes a second off, once.
    assert_eq!(seen, BTreeSet::from([600, 1000]));
}

#[test]
fn a_call_that_saw_a_fresh_bucket_does_not_take_an_emptied_one_for_it() {
    let seen = explore(2, Some(2), move |spawner| {
        let (limiter, time) = limiter("1/s".parse().unwrap());
        let passed_at = spawner.run(move |index| {
            let passed_at = limiter.try_acquire(1).ok().map(|_| Time::last_reading());
            if index == 1 {
                time.advance(1000);
                _ = limiter.try_acquire(1).map(|grant| limiter.refund(grant));
            }
            passed_at
        });
        passed_at[0].is_some() && passed_at[0] == passed_at[1]
    });
    assert_eq!(seen, BTreeSet::from([false]));
}
