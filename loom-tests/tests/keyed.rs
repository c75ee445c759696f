//! The keyed table, which under loom is one row of two slots and one overflow limiter.

mod support;

use std::collections::BTreeSet;
use std::hash::BuildHasherDefault;
use std::rc::Rc;
use std::time::Duration;

use support::{Time, explore};
use tickgate_loom::KeyedLimiter;

type Keyed = KeyedLimiter<char, BuildHasherDefault<std::hash::DefaultHasher>>;

/// A one-word algorithm whose states repeat, and a ring.
const POLICIES: [&str; 3] = ["token_bucket 1/s", "aligned_window 1/s", "sliding_log 1/s"];

/// A letter takes that key's one permit, and `+` lets a second pass. Returns the calls that
/// passed, each with its key and second.
fn run(limiter: &Keyed, time: &Time, script: &str) -> Vec<(char, u64)> {
    let step = |key| {
        if key == '+' {
            time.advance(1000);
            return None;
        }
        limiter
            .try_acquire(&key, 1)
            .ok()
            .map(|_| (key, Time::last_reading().as_secs()))
    };
    script.chars().filter_map(step).collect()
}

/// Asserts that no key passes twice in a second, even when it tries again after the race.
/// Returns every outcome: the keys that passed on each thread.
fn race(
    policy: &'static str,
    first: &'static str,
    threads: [&'static str; 2],
) -> BTreeSet<Vec<String>> {
    explore(
        2,
        Some(if policy.contains("log") { 2 } else { 3 }),
        move |spawner| {
            let time = Time::default();
            let limiter =
                KeyedLimiter::with_clock(policy.parse().unwrap(), 1, time.clock()).unwrap();
            let limiter: Rc<Keyed> = Rc::new(limiter.with_hasher(Default::default()));
            let before = run(&limiter, &time, first);
            let (racer, clock) = (limiter.clone(), time.clone());
            let raced = spawner.run(move |index| run(&racer, &clock, threads[index]));
            let after = run(&limiter, &time, &threads.concat().replace('+', ""));
            let all = [before, raced.concat(), after].concat();
            assert_eq!(
                all.len(),
                BTreeSet::from_iter(&all).len(),
                "{policy}: {all:?}"
            );
            raced
                .iter()
                .map(|passed| passed.iter().map(|(key, _)| key).collect())
                .collect()
        },
    )
}

fn outcomes<const N: usize>(outcomes: [[&str; 2]; N]) -> BTreeSet<Vec<String>> {
    outcomes
        .iter()
        .map(|pair| pair.map(String::from).into())
        .collect()
}

#[test]
fn two_threads_that_meet_a_new_key_end_on_one_state() {
    for policy in POLICIES {
        for first in ["", "x", "xy+"] {
            assert_eq!(
                race(policy, first, ["a", "a"]),
                outcomes([["a", ""], ["", "a"]]),
                "{policy}"
            );
        }
    }
}

#[test]
fn two_new_keys_get_a_slot_each() {
    for policy in POLICIES {
        assert_eq!(
            race(policy, "xy+", ["a", "b"]),
            outcomes([["a", "b"]]),
            "{policy}"
        );
    }
}

#[test]
fn a_key_that_returns_while_its_slot_is_reused_is_neither_lost_nor_charged_to_the_other() {
    for policy in POLICIES {
        assert_eq!(
            race(policy, "xy+", ["x", "a"]),
            outcomes([["x", "a"]]),
            "{policy}"
        );
    }
}

#[test]
fn a_stalled_thread_that_wakes_on_a_reused_slot_charges_its_own_key() {
    for policy in POLICIES {
        assert!(
            race(policy, "x+", ["x", "+ab"]).contains(&vec!["x".into(), "ab".into()]),
            "{policy}"
        );
    }
}

#[test]
fn a_key_gains_nothing_by_overflowing_and_moving_in_at_once() {
    // Both slots are busy until the second `+`, and the key's permit takes two seconds.
    let seen = race("token_bucket 1/2s", "xy+", ["a", "+a"]);
    assert!(
        seen.is_superset(&outcomes([["a", ""], ["", "a"]])) && !seen.contains(&vec!["a".into(); 2]),
        "{seen:?}"
    );
}

#[test]
fn a_reset_that_stalls_forgives_no_key_that_takes_the_slot() {
    let seen = explore(2, Some(2), move |spawner| {
        let time = Time::default();
        let limiter =
            KeyedLimiter::with_clock("sliding_log 1/s".parse().unwrap(), 1, time.clock()).unwrap();
        let limiter: Rc<Keyed> = Rc::new(limiter.with_hasher(Default::default()));
        for key in "xxyy".chars() {
            limiter.reserve(&key, 1, Duration::MAX).unwrap();
        }
        let (racer, clock) = (limiter.clone(), time.clone());
        spawner.run(move |index| match index {
            0 => racer.reset(&'x'),
            _ => assert_eq!(run(&racer, &clock, "++ab").len(), 2),
        });
        run(&limiter, &time, "ab")
    });
    assert_eq!(seen, BTreeSet::from([vec![]]));
}
