//! `all`: several limits, all or nothing.

mod support;

use std::time::Duration;

use fastrand::Rng;
use support::limits::every_limit;
use support::policies::{cost, every_algorithm, in_exact_range, pause};
use support::{DAY, MS, SECOND, limiter, on_threads, policy};
use tickgate::{Grant, KeyedLimiter, Limiter, ManualClock, Reason, all};

#[test]
fn charges_on_the_same_limit_add_up() {
    for (limit, _time) in every_limit("10/s") {
        let (other, _) = limiter("5/s");
        let both = |costs: [u64; 2]| {
            all([
                other.charge(1),
                limit.charge(costs[0]),
                limit.charge(costs[1]),
            ])
        };
        for costs in [[6, 5], [u64::MAX, 2]] {
            let refused = both(costs).acquire_blocking_within(DAY).unwrap_err();
            assert_eq!(
                (refused.index(), refused.denied().reason()),
                (1, Reason::CostTooLarge)
            );
        }
        let grants = both([6, 4]).try_acquire().unwrap();
        assert_eq!(grants.map(|grant| grant.cost()), [1, 6, 4], "{limit}");
        assert_eq!((other.available(), limit.available()), (4, 0), "{limit}");
        let wait = both([3, 4]).try_acquire().unwrap_err().retry_after();
        assert_eq!(wait, Some(limit.wait(7)), "{limit}");
    }
}

#[test]
fn charges_that_were_added_up_are_refunded_one_by_one() {
    for (limit, _time) in every_limit("10/s") {
        let [first, second] = all([limit.charge(6), limit.charge(4)])
            .try_acquire()
            .unwrap();
        limit.refund(first);
        if !limit.is("leaky") {
            assert_eq!(limit.available(), 6, "{limit}");
        }
        limit.refund(second);
        assert_eq!(limit.available(), 10, "{limit}");
    }
}

#[test]
fn a_list_of_any_length_is_taken_whole_or_not_at_all() {
    let costs = |grants: Vec<Grant>| grants.iter().map(Grant::cost).collect::<Vec<_>>();
    for length in [0, 1, 2, 8, 9, 40] {
        let clock = ManualClock::new().clock();
        let keyed = KeyedLimiter::<u64>::with_clock(policy("100/s"), 100, clock).unwrap();
        let mut charges: Vec<_> = (0..length).map(|key| keyed.charge(&key, key)).collect();
        let expected: Vec<_> = (0..length).collect();
        assert_eq!(costs(all(&charges).try_acquire().unwrap()), expected);
        assert_eq!(
            costs(all(&charges[..]).acquire_blocking().unwrap()),
            expected
        );

        charges.truncate(9);
        keyed.try_acquire(&99, 100).unwrap();
        charges.push(keyed.charge(&99, 100));
        let last = charges.len() - 1;
        let refused = all(charges).try_acquire().unwrap_err();
        assert_eq!(
            (refused.index(), refused.retry_after()),
            (last, Some(SECOND))
        );
        assert!((0..length).all(|key| keyed.available(&key) == 100 - 2 * key));
    }
}

#[test]
fn an_empty_list_passes_without_waiting() {
    assert!(all(Vec::new()).acquire_blocking().unwrap().is_empty());
}

#[test]
fn several_limits_follow_their_models_all_or_nothing() {
    for seed in 0..800 {
        let rng = &mut Rng::with_seed(seed);
        let (time, mut models) = (ManualClock::new(), [(); 3].map(|()| in_exact_range(rng)));
        let [one, two] =
            [0, 1].map(|index| Limiter::with_clock(policy(&models[index].text()), time.clock()));
        let keyed =
            KeyedLimiter::<str>::with_clock(policy(&models[2].text()), 1, time.clock()).unwrap();
        for _ in 0..25 {
            let pacer = &models[rng.usize(..3)];
            time.advance(pause(rng, pacer, MS));
            let (now, costs) = (time.now(), [0, 1, 2].map(|index| cost(rng, &models[index])));
            let waits = [0, 1, 2].map(|index| {
                models[index]
                    .clone()
                    .reserve(now, costs[index], Duration::ZERO)
                    .unwrap_or_else(|wait| wait.unwrap_or(Duration::MAX))
            });
            match all([
                one.charge(costs[0]),
                two.charge(costs[1]),
                keyed.charge("key", costs[2]),
            ])
            .try_acquire()
            {
                Ok(grants) => {
                    assert_eq!(
                        (waits, grants.map(|grant| grant.cost())),
                        ([Duration::ZERO; 3], costs)
                    );
                    (0..3).for_each(|index| _ = models[index].record(now, costs[index]));
                }
                Err(refused) => {
                    let wait = refused.retry_after().unwrap_or(Duration::MAX);
                    assert_eq!(
                        (Some(wait), waits[refused.index()]),
                        (waits.into_iter().max(), wait)
                    );
                }
            }
            assert_eq!(
                [one.available(), two.available(), keyed.available("key")],
                [0, 1, 2].map(|index| models[index].available(now))
            );
        }
    }
}

#[test]
fn threads_that_lose_one_of_several_limits_are_not_charged_on_the_other() {
    for text in every_algorithm("9000/s")
        .iter()
        .filter(|text| !text.starts_with("leaky"))
    {
        let (wide, (narrow, _)) = (limiter(text).0, limiter("5000/s"));
        let both = |_: &_| {
            all([wide.charge(1), narrow.charge(1)])
                .try_acquire()
                .is_ok()
        };
        assert_eq!(
            on_threads(4, |_| (0..3000).filter(both).count())
                .iter()
                .sum::<usize>(),
            5000,
            "{text}"
        );
        assert_eq!(wide.available(), 4000, "{text}");
    }
}
