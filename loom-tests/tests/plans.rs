//! Keys that have their own policy, in a table of two slots and one floor.

mod support;

use std::hash::BuildHasherDefault;
use std::rc::Rc;

use itertools::Itertools;
use support::{Time, explore};
use tickgate_loom::{Handle, KeyedLimiter, Policy};

type Keyed = KeyedLimiter<char, BuildHasherDefault<std::hash::DefaultHasher>>;

const ALGORITHMS: [&str; 3] = ["token_bucket", "aligned_window", "sliding_log"];

fn policies<const N: usize>(algorithm: &str, rates: [&str; N]) -> [Policy; N] {
    rates.map(|rate| format!("{algorithm} {rate}").parse().unwrap())
}

/// Its clock stands still, so no permit ever comes back.
fn keyed(default: Policy) -> Rc<Keyed> {
    let limiter = KeyedLimiter::with_clock(default, 1, Time::default().clock()).unwrap();
    Rc::new(limiter.with_hasher(Default::default()))
}

fn used(key: Handle<'_>) -> u64 {
    key.policy().max_cost() - key.available()
}

/// Lets `charge` take one permit from a key, while another thread evicts that key and brings it
/// back under another policy.
fn race_with_return(charge: fn(Handle<'_>)) {
    for algorithm in ALGORITHMS {
        let [default, old, new] = policies(algorithm, ["100/s", "200/s", "300/s"]);
        let seen = explore(2, Some(1), move |spawner| {
            let limiter = keyed(default);
            // Evicting `y` would do more harm, so the other keys take turns in one slot.
            limiter.try_acquire(&'y', 50).unwrap();
            limiter.key(&'x').with_policy(old).try_acquire(1).unwrap();
            let racer = limiter.clone();
            spawner.run(move |index| match index {
                0 => charge(racer.key(&'x').with_policy(old)),
                _ => {
                    racer.try_acquire(&'a', 1).unwrap();
                    racer.key(&'x').with_policy(new).try_acquire(1).unwrap();
                }
            });
            used(limiter.key(&'x').with_policy(new))
        });
        // The key has taken three. Through the floor it may also get the one of `a`, and the 50 of
        // `y` if that was evicted while the other slot was changing hands.
        let is_explained = |used: &u64| matches!(used, 3..=4 | 51..=53);
        assert!(seen.iter().all(is_explained), "{algorithm}: {seen:?}");
        assert!(seen.contains(&4), "{algorithm}: {seen:?}");
    }
}

#[test]
fn a_stalled_decision_is_charged_to_a_key_that_has_come_back_under_another_policy() {
    race_with_return(|key| _ = key.try_acquire(1).unwrap());
}

#[test]
fn a_stalled_settlement_is_charged_to_a_key_that_has_come_back_under_another_policy() {
    race_with_return(|key| key.settle(key.try_acquire(0).unwrap(), 1));
}

#[test]
fn a_key_that_moves_to_the_default_during_two_changes_keeps_what_it_used() {
    // Under loom a limiter keeps two own configs. After that, a key with another starts on the heap.
    for (algorithm, other_plans) in ALGORITHMS.into_iter().cartesian_product([0, 2]) {
        let [own, first, second, third] = policies(algorithm, ["5/s", "9/s", "20/s", "70/s"]);
        let seen = explore(2, Some(1), move |spawner| {
            let limiter = keyed(first);
            for &other in &[second, third][..other_plans] {
                limiter.key(&'y').with_policy(other).peek(1).unwrap();
            }
            limiter.key(&'x').with_policy(own).try_acquire(2).unwrap();
            let racer = limiter.clone();
            spawner.run(move |index| match index {
                0 => _ = racer.try_acquire(&'x', 1).unwrap(),
                _ => [second, third]
                    .into_iter()
                    .for_each(|policy| racer.set_policy(policy).unwrap()),
            });
            used(limiter.key(&'x'))
        });
        assert_eq!(seen, [3].into(), "{algorithm}, {other_plans} other plans");
    }
}
