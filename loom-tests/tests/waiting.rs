//! No wake-up is lost. Time stands still and no timer fires, so a lost one is a deadlock.

mod support;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use support::{Time, explore};
use tickgate_loom::{Grant, Limiter};

const POLICIES: [&str; 2] = ["token_bucket 2/s", "sliding_log 2/s"];

/// One thread runs `release` on a spent limiter while `waiters` wait for a permit each. Returns
/// what was left afterwards.
fn race(policy: &'static str, waiters: usize, release: fn(&Limiter, Grant)) -> BTreeSet<u64> {
    explore(
        waiters + 1,
        Some(if waiters == 1 { 2 } else { 1 }),
        move |spawner| {
            let limiter = Rc::new(Limiter::with_clock(
                policy.parse().unwrap(),
                Time::default().clock(),
            ));
            let (grant, racer) = (Cell::new(limiter.try_acquire(2).ok()), limiter.clone());
            spawner.run(move |index| match index {
                0 => release(&racer, grant.take().unwrap()),
                _ => drop(racer.acquire_blocking(1).unwrap()),
            });
            limiter.available()
        },
    )
}

#[test]
fn a_refund_wakes_a_waiter_and_the_flag_is_cleared() {
    for policy in POLICIES {
        assert_eq!(
            race(policy, 1, |limiter, grant| limiter.refund(grant)),
            [1].into()
        );
    }
}

#[test]
fn a_reset_or_a_change_wakes_a_waiter() {
    let policy = POLICIES[0];
    assert_eq!(race(policy, 1, |limiter, _| limiter.reset()), [1].into());
    assert_eq!(
        race(policy, 1, |limiter, _| limiter
            .set_policy("5/s".parse().unwrap())
            .unwrap()),
        [2].into()
    );
}

#[test]
fn the_head_wakes_the_next() {
    let seen = race(POLICIES[0], 2, |limiter, grant| limiter.refund(grant));
    assert_eq!(seen, [0].into());
}
