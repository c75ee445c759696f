//! Saving a limiter and restoring it into another.

mod support;

use std::hash::{BuildHasherDefault, DefaultHasher, RandomState};
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use support::policies::{self, every_algorithm};
use support::{DAY, MS, SECOND, limiter, on_threads, policy};
use tickgate::{
    Clock, Denied, ErrorKind, Grant, KeyedLimiter, Limiter, ManualClock, RandomKeyState,
};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// Written by version 1 of the format. It must never be written again.
const VERSION_1: &[u8] = include_bytes!("support/saved-v1.bin");

fn keyed<K: ?Sized>(text: &str, capacity: usize, time: &ManualClock) -> KeyedLimiter<K> {
    KeyedLimiter::with_clock(policy(text), capacity, time.clock()).unwrap()
}

/// The bytes that a limiter of either kind saves.
macro_rules! saved {
    ($limiter:expr) => {{
        let mut file = Vec::new();
        $limiter.save(&mut file).unwrap();
        file
    }};
}

fn wait(decision: Result<Grant, Denied>) -> Duration {
    decision.map_or_else(
        |denied| denied.retry_after().unwrap_or(Duration::MAX),
        |grant| grant.delay(),
    )
}

/// `file` with its checksum made right again.
fn resealed(mut file: Vec<u8>) -> Vec<u8> {
    let end = file.len() - 4;
    let checksum = crc32fast::hash(&file[..end]);
    file[end..].copy_from_slice(&checksum.to_le_bytes());
    file
}

#[test]
fn a_restored_limiter_answers_as_the_one_that_never_stopped() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let model = if seed % 2 == 0 {
            policies::in_exact_range(rng)
        } else {
            policies::in_whole_range(rng)
        };
        let (time, policy) = (ManualClock::new(), policy(&model.text()));
        let new = || Limiter::with_clock(policy, time.clock());
        let (steady, mut restarted) = (new(), new());
        for step in 0..40 {
            let file = rng.bool().then(|| saved!(restarted));
            time.advance(policies::pause(rng, &model, support::NANO).min(DAY));
            if let Some(file) = file {
                restarted = new();
                restarted.restore(&file[..]).unwrap();
            }
            let (cost, max_wait) = (
                policies::cost(rng, &model),
                policies::pause(rng, &model, MS),
            );
            let is_pause = rng.u8(..20) == 0;
            let [expected, found] = [&steady, &restarted].map(|limiter| {
                if is_pause {
                    limiter.pause_for(max_wait.min(MINUTE));
                }
                let decision = limiter.reserve(cost, max_wait);
                (decision.is_ok(), wait(decision), limiter.available())
            });
            assert_eq!(found, expected, "{policy}, seed {seed}, step {step}");
        }
    }
}

#[test]
fn a_window_spent_59_minutes_ago_waits_a_minute_on_a_clock_that_has_just_started() {
    let (before, time) = limiter("fixed_window 10/h");
    time.set(DAY);
    before.try_acquire(10).unwrap();
    time.advance(59 * MINUTE);
    let (after, time) = limiter("fixed_window 10/h");
    after.restore(&saved!(before)[..]).unwrap();
    assert_eq!(wait(after.peek(1)), MINUTE);
    time.advance(MINUTE);
    assert_eq!(after.available(), 10);
}

#[test]
fn a_clock_that_went_back_gains_nothing() {
    for text in every_algorithm("10/h") {
        for back in [MS, 2 * SECOND, 25 * MINUTE, 500 * DAY] {
            let (before, time) = limiter(&text);
            time.set(600 * DAY + SECOND);
            before.try_acquire(10).unwrap();
            let (file, least) = (saved!(before), wait(before.peek(1)));
            time.set(time.now() - back);
            let after = Limiter::with_clock(policy(&text), time.clock());
            after.restore(&file[..]).unwrap();
            assert!(
                (least..=least + HOUR).contains(&wait(after.peek(1))),
                "{text}, {back:?}"
            );
        }
    }
}

/// Moves the times of a whole limiter's file that has one limit with `entries` entries.
fn shift_entries(mut file: Vec<u8>, entries: usize, by: Duration) -> Vec<u8> {
    for entry in 1..=entries {
        let start = file.len() - 8 - 16 * entry;
        let time = u64::from_le_bytes(file[start..][..8].try_into().unwrap());
        file[start..][..8].copy_from_slice(&(time + by.as_nanos() as u64).to_le_bytes());
    }
    resealed(file)
}

#[test]
fn a_sliding_window_on_another_grid_keeps_its_weight_and_stays_open() {
    let (before, time) = limiter("sliding_window 10/h");
    before.try_acquire(4).unwrap();
    time.advance(30 * MINUTE);
    let after = Limiter::with_clock(before.policy(), time.clock());
    after
        .restore(&shift_entries(saved!(before), 2, MINUTE)[..])
        .unwrap();
    assert_eq!(after.available(), 6);
}

#[test]
fn windows_carry_over_between_the_monotonic_clock_and_the_wall_clock() {
    let policy = policy("sliced_window 10/d slices 24");
    let before = Limiter::with_clock(policy, Clock::monotonic());
    before.try_acquire(10).unwrap();
    let after = Limiter::with_clock(policy, Clock::wall());
    after.restore(&saved!(before)[..]).unwrap();
    // A grid that did not line up would round the wait up by as much as an hour.
    assert!(wait(after.peek(1)).abs_diff(wait(before.peek(1))) < MINUTE);
}

#[test]
fn another_policy_carries_over_as_in_set_policy() {
    let rates = ["1000/h", "10/h", "2000/min", "500/d"].map(every_algorithm);
    for algorithm in 0..rates[0].len() {
        for next in rates
            .iter()
            .map(|texts| policy(&texts[algorithm]))
            .chain([policy("blocked")])
        {
            let (steady, time) = limiter(&rates[0][algorithm]);
            time.set(10 * DAY);
            steady.try_acquire(900).unwrap();
            time.advance(10 * SECOND);
            let (first, after) = (steady.policy(), Limiter::with_clock(next, time.clock()));
            after.restore(&saved!(steady)[..]).unwrap();
            steady.set_policy(next).unwrap();
            assert_eq!(after.policy(), next);
            for then in [next, first] {
                let [expected, found] = [&steady, &after].map(|limiter| {
                    limiter.set_policy(then).unwrap();
                    (limiter.available(), wait(limiter.peek(1)).as_secs())
                });
                assert_eq!(found, expected, "{first} to {next} to {then}");
            }
        }
    }
}

#[test]
fn keys_keep_their_usage_their_own_policies_and_their_pauses() {
    for (text, pro) in every_algorithm("10/h").iter().zip(every_algorithm("100/d")) {
        let (time, pro) = (ManualClock::new(), policy(&pro));
        let before = keyed::<u64>(text, 1000, &time);
        for call in 0..2000 {
            let key = before.key(&(call % 100));
            _ = if call % 2 == 0 {
                key
            } else {
                key.with_policy(pro)
            }
            .try_acquire(1);
            time.advance(SECOND);
        }
        before.pause_for(&2, 2 * DAY);
        before.pause_for(&100, HOUR);
        let (file, mut after) = (saved!(before), keyed::<u64>(text, 5000, &time));
        time.advance(MINUTE);
        after.restore(&file[..]).unwrap();
        after.restore(&file[..]).unwrap();
        for key in 0..102 {
            let [expected, found] = [&before, &after].map(|limiter| {
                let handle = limiter.key(&key);
                let handle = if key % 2 == 0 {
                    handle
                } else {
                    handle.with_policy(pro)
                };
                (handle.available(), wait(handle.peek(10)))
            });
            assert_eq!(found, expected, "{text}, key {key}");
        }
    }
}

#[test]
fn no_capacity_forgives_a_key_or_ends_its_pause() {
    for (text, slow) in every_algorithm("10/h").iter().zip(every_algorithm("10/d")) {
        for (from, to) in [(500, 1), (500, 170), (500, 20_000), (20_000, 300)] {
            let (time, slow) = (ManualClock::new(), policy(&slow));
            let before = keyed::<u64>(text, from, &time);
            let wait_of = |limiter: &KeyedLimiter<u64>, key| match key % 100 {
                1 => wait(limiter.key(&key).with_policy(slow).peek(1)),
                _ => wait(limiter.peek(&key, 1)),
            };
            before.pause_for(&0, 9 * DAY);
            let take = |key: &u64| match key % 100 {
                1 => before.key(key).with_policy(slow).try_acquire(10).is_ok(),
                _ => before.try_acquire(key, 10).is_ok(),
            };
            let spent: Vec<_> = (0..1500).filter(take).chain([0]).collect();
            let mut after = keyed::<u64>(text, to, &time);
            after.restore(&saved!(before)[..]).unwrap();
            let alone = Limiter::with_clock(policy(text), time.clock());
            alone.try_acquire(10).unwrap();
            for key in spent {
                let least = wait(alone.peek(1)) * if key % 100 == 1 { 24 } else { 1 };
                assert!(
                    wait_of(&after, key) >= least,
                    "{text}, {from} to {to}, key {key}"
                );
            }
            assert!(wait_of(&after, 0) >= 9 * DAY);
        }
    }
}

#[test]
fn a_used_limiter_keeps_the_stricter_state_of_each_key() {
    let time = ManualClock::new();
    let new =
        || keyed::<str>("fixed_window 10/h", 100, &time).with_hasher(RandomKeyState::with_seed(1));
    let (before, mut after) = (new().starting_at(7), new());
    for (key, earlier, later) in [("ada", 5, 1), ("grace", 1, 9), ("alan", 0, 1)] {
        before.try_acquire(key, earlier).unwrap();
        after.try_acquire(key, later).unwrap();
    }
    after.restore(&saved!(before)[..]).unwrap();
    assert_eq!(
        ["ada", "grace", "alan", "new"].map(|key| after.available(key)),
        [2, 1, 7, 7]
    );
}

#[test]
fn keys_that_would_hash_differently_are_an_error() {
    let (time, text) = (ManualClock::new(), "10/min");
    let before = keyed::<String>(text, 100, &time);
    before.try_acquire("ada", 4).unwrap();
    let file = &saved!(before)[..];
    let mut in_use = keyed::<str>(text, 100, &time);
    in_use.try_acquire("grace", 3).unwrap();
    let random = || keyed::<str>(text, 100, &time).with_hasher(RandomState::new());
    for result in [
        keyed::<u64>(text, 100, &time).restore(file),
        keyed::<[u8]>(text, 100, &time).restore(file),
        keyed::<str>(text, 100, &time).restore_with_sample(file, "another"),
        random().restore(file),
        random().restore(&saved!(random())[..]),
        in_use.restore(file),
        in_use.restore(&saved!(limiter(text).0)[..]),
        limiter(text).0.restore(file),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::IncompatibleSave);
    }
    assert_eq!(
        [in_use.available("ada"), in_use.available("grace")],
        [10, 7]
    );
    let error = keyed::<str>("sliding_log 10/h", 100, &time)
        .restore(file)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::IncompatiblePolicy);
}

#[test]
fn a_hasher_with_a_fixed_seed_and_a_sample_of_any_key_type_restore() {
    let time = ManualClock::new();
    let new = || {
        keyed::<Duration>("10/min", 100, &time)
            .with_hasher(BuildHasherDefault::<DefaultHasher>::new())
    };
    let (before, mut after, mut file) = (new(), new(), Vec::new());
    before.try_acquire(&DAY, 4).unwrap();
    before.save_with_sample(&mut file, &MS).unwrap();
    after.restore_with_sample(&file[..], &MS).unwrap();
    assert_eq!(after.available(&DAY), 6);
}

#[test]
fn the_file_of_version_1_restores() {
    let time = ManualClock::new();
    time.set(59 * MINUTE);
    let mut after = keyed::<str>("fixed_window 10/h", 1000, &time);
    after.restore(VERSION_1).unwrap();
    assert_eq!(wait(after.peek("ada", 1)), MINUTE);
    assert_eq!(
        after
            .key("acme")
            .with_policy(policy("fixed_window 1000/d"))
            .available(),
        298
    );
    assert_eq!(wait(after.peek("grace", 1)), 61 * MINUTE);
    assert_eq!(after.available("new"), 8);
}

#[test]
fn a_bad_file_is_an_error_and_changes_nothing() {
    let mut after = keyed::<str>("fixed_window 10/h", 1000, &ManualClock::new());
    let fresh = saved!(after);
    for place in 0..VERSION_1.len() {
        let mut flipped = VERSION_1.to_vec();
        flipped[place] ^= 0x10;
        for file in [&VERSION_1[..place], &flipped] {
            assert_eq!(
                after.restore(file).unwrap_err().kind(),
                ErrorKind::InvalidSave
            );
        }
    }
    let later = after
        .restore(&b"tickgate\x02\0\0\0\0\0\0\0\0\0\0\0"[..])
        .unwrap_err();
    assert!(later.to_string().contains("version 2"), "{later}");
    let huge = after
        .restore(VERSION_1[..12].chain(io::repeat(0xff)))
        .unwrap_err();
    assert!(huge.to_string().contains("claims"), "{huge}");
    assert_eq!(saved!(after), fresh);
    assert_eq!(
        after.save(&mut [0; 10][..]).unwrap_err().kind(),
        ErrorKind::Io
    );
}

#[test]
fn nonsense_under_a_right_checksum_is_refused_whole_or_leaves_a_working_limiter() {
    let (rng, time) = (&mut Rng::with_seed(1), ManualClock::new());
    for text in every_algorithm("10/h") {
        let before = keyed::<u64>(&text, 10, &time).starting_at(9);
        for key in 0..6 {
            _ = before.reserve(&(key % 2), 4, DAY);
            time.advance(MINUTE);
        }
        before.pause_for(&0, HOUR);
        let sound = saved!(before);
        for _ in 0..2000 {
            let (mut file, mut after) = (sound.clone(), keyed::<u64>(&text, 10, &time));
            let (start, fresh) = (rng.usize(20..file.len() - 4), saved!(after));
            let byte = [0, 0xff, rng.u8(..)][rng.usize(..3)];
            file[start..]
                .iter_mut()
                .take(rng.usize(1..=8))
                .for_each(|old| *old = byte);
            if after.restore(&resealed(file)[..]).is_err() {
                assert_eq!(saved!(after), fresh);
            }
            assert!(after.try_acquire(&1, 11).is_err() && after.available(&0) <= 10);
            _ = after.reserve(&1, 1, DAY);
        }
    }
}

#[test]
fn a_save_during_decisions_and_evictions_has_all_that_was_taken_before_it() {
    for (text, keys) in [
        ("fixed_window 10000/d", 200),
        ("sliding_log 10000/d", 200),
        ("sliding_log 10000/d", 1),
    ] {
        let time = ManualClock::new();
        let before = keyed::<usize>(text, 50, &time);
        let taken: Vec<_> = (0..keys).map(|_| AtomicU64::new(0)).collect();
        let is_done = AtomicBool::new(false);
        let saves = on_threads(2, |thread| {
            if thread == 0 {
                for key in (0..keys).cycle().take(10_000) {
                    time.advance(MS);
                    taken[key].fetch_add(before.try_acquire(&key, 1).is_ok().into(), SeqCst);
                }
                is_done.store(true, SeqCst);
            }
            let save = || {
                (
                    Vec::from_iter(taken.iter().map(|count| count.load(SeqCst))),
                    saved!(before),
                )
            };
            let during = std::iter::repeat_with(save).take_while(|_| !is_done.load(SeqCst));
            during
                .take(100)
                .chain(std::iter::once_with(save))
                .collect::<Vec<_>>()
        });
        for (taken, file) in saves.into_iter().flatten() {
            let mut after = keyed::<usize>(text, 1000, &time);
            after.restore(&file[..]).unwrap();
            assert!(
                (0..keys).all(|key| after.available(&key) <= 10_000 - taken[key]),
                "{text}"
            );
        }
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_calendar_window_keeps_its_count_until_local_midnight() {
    let (before, time) = limiter("calendar_window 1000000000000/month zone Europe/Berlin");
    time.set(DAY);
    before.try_acquire(999_999_999_999).unwrap();
    let (file, after) = (
        saved!(before),
        Limiter::with_clock(before.policy(), time.clock()),
    );
    time.set(30 * DAY);
    after.restore(&file[..]).unwrap();
    assert_eq!((after.available(), wait(after.peek(2))), (1, 23 * HOUR));
}
