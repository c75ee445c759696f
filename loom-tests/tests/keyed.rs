//! The keyed table, which under loom is one row of two slots and one floor.

mod support;

use std::collections::BTreeSet;
use std::hash::BuildHasherDefault;
use std::rc::Rc;
use std::time::Duration;

use itertools::Itertools;
use support::{Time, explore};
use tickgate_loom::{Handle, KeyedLimiter, Policy, Reason};

type Keyed = KeyedLimiter<char, BuildHasherDefault<std::hash::DefaultHasher>>;

/// Two one-word algorithms, of which the second has states that repeat, and a log.
const ALGORITHMS: [&str; 3] = ["token_bucket", "aligned_window", "sliding_log"];

fn policy(algorithm: &str, rate: &str) -> Policy {
    format!("{algorithm} {rate}").parse().unwrap()
}

fn policies(rate: &str) -> [Policy; 3] {
    ALGORITHMS.map(|algorithm| policy(algorithm, rate))
}

#[derive(Clone)]
struct Table {
    limiter: Rc<Keyed>,
    time: Time,
    policy: Policy,
}

impl Table {
    fn new(policy: Policy) -> Self {
        let time = Time::default();
        let limiter = KeyedLimiter::with_clock(policy, 1, time.clock()).unwrap();
        Self {
            limiter: Rc::new(limiter.with_hasher(Default::default())),
            time,
            policy,
        }
    }

    /// A capital letter is the same key, naming the table's first policy as its own.
    fn key(&self, letter: char) -> Handle<'_> {
        let key = self.limiter.key(&letter.to_ascii_lowercase());
        if letter.is_uppercase() {
            key.with_policy(self.policy)
        } else {
            key
        }
    }

    /// A letter takes one of that key's permits, `+` lets a second pass and `.` a millisecond,
    /// and `!` changes the policy and changes it back. Returns the calls that passed, each with
    /// its key and second.
    fn run(&self, script: &str) -> Vec<(char, u64)> {
        let step = |letter: char| {
            match letter {
                '+' => self.time.advance(1000),
                '.' => self.time.advance(1),
                '!' => [Policy::blocked(), self.policy]
                    .into_iter()
                    .for_each(|policy| self.limiter.set_policy(policy).unwrap()),
                _ if self.key(letter).try_acquire(1).is_ok() => {
                    return Some((letter.to_ascii_lowercase(), Time::last_reading().as_secs()));
                }
                _ => {}
            }
            None
        };
        script.chars().filter_map(step).collect()
    }
}

/// Asserts that no key gets more than its amount in a second, counting what it could still take
/// after the race. Returns every outcome: the keys that passed on each thread.
fn race(policy: Policy, first: &'static str, threads: [&'static str; 2]) -> BTreeSet<Vec<String>> {
    // A long script has too many steps for a second preemption.
    let is_long = |script: &&str| script.len() > 3 || script.contains('!');
    // So do two evictions of keys that have their own policy.
    let has_two_own = first.contains('X') && first.contains('Y');
    let preemptions = if threads.iter().any(is_long) || has_two_own {
        1
    } else {
        2
    };
    explore(2, Some(preemptions), move |spawner| {
        let table = Table::new(policy);
        let (before, racer) = (table.run(first), table.clone());
        let raced = spawner.run(move |index| racer.run(threads[index]));
        let mut counts = [before, raced.concat()].concat().into_iter().counts();
        let second = table.time.read().as_secs();
        for key in counts.keys().map(|&(key, _)| key).sorted().dedup() {
            *counts.entry((key, second)).or_default() += table.key(key).available() as usize;
        }
        let is_within = |&count: &usize| count as u64 <= policy.max_cost();
        assert!(
            counts.values().all(is_within),
            "{policy}: {raced:?}, {counts:?}"
        );
        raced
            .iter()
            .map(|passed| passed.iter().map(|(key, _)| key).collect())
            .collect()
    })
}

/// Asserts that the race, on every algorithm, has these outcomes and no others.
fn check(rate: &str, first: &'static str, threads: [&'static str; 2], outcomes: &[[&str; 2]]) {
    let outcomes = outcomes.iter().map(|pair| pair.map(String::from).into());
    for policy in policies(rate) {
        let seen = race(policy, first, threads);
        assert_eq!(seen, outcomes.clone().collect(), "{policy} after {first}");
    }
}

#[test]
fn two_threads_that_meet_a_new_key_end_on_one_state() {
    for first in ["", "x+", "xy+"] {
        check("1/s", first, ["a", "a"], &[["a", ""], ["", "a"]]);
    }
}

#[test]
fn two_new_keys_get_a_slot_each() {
    check("2/s", "xy+", ["a", "b"], &[["a", "b"]]);
}

#[test]
fn a_key_that_returns_while_its_slot_is_reused_is_neither_lost_nor_charged_to_the_other() {
    check("1/s", "xy+", ["x", "a"], &[["x", "a"]]);
}

#[test]
fn a_stalled_thread_that_wakes_on_a_reused_slot_charges_its_own_key() {
    for policy in policies("1/s") {
        let seen = race(policy, "x+", ["x", "+ab"]);
        assert!(seen.contains(&vec!["x".into(), "ab".into()]), "{policy}");
    }
}

#[test]
fn a_spent_key_is_refused_at_every_step_of_its_eviction() {
    // If the slot were given up before the floor rose, the key would pass in between.
    check("1/s", "xy", ["xy", "a"], &[["", ""]]);
    check("1/s", "XY", ["XY", "a"], &[["", ""]]);
}

#[test]
fn a_charge_during_an_eviction_is_not_lost() {
    check("4/s", "xxxy", ["y", "a"], &[["y", "a"]]);
}

#[test]
fn a_charge_during_the_eviction_of_a_history_is_not_lost() {
    let seen = race(policy("sliding_log", "9/s"), "xxxxxy.y.", ["y", "a"]);
    assert_eq!(seen, [vec!["y".into(), "a".into()]].into());
}

#[test]
fn two_evictions_at_once_leave_the_floor_at_the_higher() {
    check("4/s", "xxy", ["a", "b"], &[["a", "b"]]);
}

#[test]
fn two_threads_that_evict_for_one_key_charge_it_twice() {
    check("4/s", "xy", ["a", "a"], &[["a", "a"]]);
}

#[test]
fn an_insertion_that_stalls_sees_that_its_key_came_and_was_evicted() {
    for policy in policies("2/s") {
        let seen = race(policy, "", ["a", "aaxxy"]);
        assert!(seen.contains(&vec!["".into(), "aaxx".into()]), "{policy}");
    }
}

#[test]
fn an_insertion_during_two_changes_of_policy_is_charged() {
    check("2/s", "xy", ["a", "!"], &[["a", ""], ["", ""]]);
}

#[test]
fn an_eviction_during_a_change_of_policy_forgives_nothing() {
    // Read by the old rule, the floor's new state would seem to cover any key.
    for (algorithm, old, new) in [
        ("token_bucket", "9/h burst 9", "1000000000/s burst 9"),
        ("token_bucket", "7/s burst 9", "1/s burst 9"),
        ("aligned_window", "9/s", "99/s"),
        ("sliced_window", "9/s slices 2", "9/s slices 100"),
        ("sliding_log", "9/s", "9/2s"),
    ] {
        let (old, new) = (policy(algorithm, old), policy(algorithm, new));
        let seen = explore(2, Some(1), move |spawner| {
            let table = Table::new(old);
            // The floor is left at one, and both keys that have a slot at three.
            table.run("++zxxxyy");
            let racer = table.clone();
            spawner.run(move |index| match index {
                0 => assert_eq!(racer.run("a").len(), 1),
                _ => racer.limiter.set_policy(new).unwrap(),
            });
            ['x', 'y'].map(|key| new.max_cost() - table.key(key).available())
        });
        assert_eq!(seen, [[3, 3]].into(), "{old}");
    }
}

#[test]
fn an_insertion_that_stalls_is_not_judged_by_a_floor_that_has_moved_on() {
    let seen = explore(2, Some(1), move |spawner| {
        let table = Table::new(policy("sliding_log", "9/s"));
        spawner.run(move |index| table.run(["a", ".xyz"][index]).len())
    });
    assert_eq!(seen, [vec![1, 3]].into());
}

#[test]
fn a_key_that_is_paused_during_its_eviction_stays_paused_alone() {
    for policy in policies("4/s") {
        let seen = explore(2, Some(2), move |spawner| {
            let table = Table::new(policy);
            table.run("xxxy");
            let racer = table.clone();
            spawner.run(move |index| match index {
                0 => racer.key('y').pause_for(Duration::from_secs(60)),
                _ => assert_eq!(racer.run("a").len(), 1),
            });
            assert_eq!(table.run("+abc").len(), 3, "{policy}");
            table.key('y').try_acquire(1).unwrap_err().reason() == Reason::Paused
        });
        assert_eq!(seen, [true].into(), "{policy}");
    }
}

#[test]
fn a_key_that_is_paused_during_its_insertion_stays_paused() {
    for policy in policies("4/s") {
        let seen = explore(2, Some(2), move |spawner| {
            let table = Table::new(policy);
            let racer = table.clone();
            let passed = spawner.run(move |index| {
                if index == 0 {
                    racer.key('a').pause_for(Duration::from_secs(60));
                }
                racer.run("a").len()
            });
            assert_eq!(table.run("+a"), [], "{policy}");
            passed
        });
        assert_eq!(seen, [vec![0, 0], vec![0, 1]].into(), "{policy}");
    }
}

#[test]
fn two_threads_that_meet_a_new_key_with_its_own_policy_end_on_one_state() {
    check("1/s", "", ["A", "A"], &[["a", ""], ["", "a"]]);
    check("1/s", "", ["A", "a"], &[["a", ""], ["", "a"]]);
}

#[test]
fn a_charge_is_carried_over_while_the_key_comes_under_another_policy() {
    for first in ["a", "A"] {
        check("3/s", first, ["A", "a"], &[["a", "a"]]);
    }
}

#[test]
fn a_charge_under_a_keys_own_policy_survives_its_eviction() {
    check("4/s", "xxxY", ["Y", "a"], &[["y", "a"]]);
}

#[test]
fn two_evictions_of_keys_with_their_own_policy_both_raise_the_floor() {
    check("4/s", "XXY", ["a", "b"], &[["a", "b"]]);
}

#[test]
fn a_change_of_the_default_policy_does_not_touch_a_key_with_its_own() {
    check("2/s", "a", ["A", "!"], &[["a", ""]]);
}

#[test]
fn a_reset_that_stalls_forgives_no_key_that_takes_the_slot() {
    let seen = explore(2, Some(2), move |spawner| {
        let table = Table::new(policy("sliding_log", "1/s"));
        for key in "xxyy".chars() {
            table.key(key).reserve(1, Duration::MAX).unwrap();
        }
        let racer = table.clone();
        spawner.run(move |index| match index {
            0 => racer.key('x').reset(),
            _ => assert_eq!(racer.run("++ab").len(), 2),
        });
        table.run("ab")
    });
    assert_eq!(seen, [vec![]].into());
}
