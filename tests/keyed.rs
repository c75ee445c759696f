//! `KeyedLimiter`: exact up to its capacity, whole in its operations beyond it, and its hasher.

#[path = "support/keys.rs"]
mod keys;
mod support;

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::IpAddr;

use fastrand::Rng;
use keys::{flood, keyed};
use support::cases::answer;
use support::policies::{every_algorithm, up_to};
use support::{MS, SECOND, on_threads, policy};
use tickgate::{ErrorKind, KeyedLimiter, Limiter, RandomKeyState};

#[test]
fn each_key_gets_the_answers_of_a_limiter_of_its_own_while_slots_change_hands() {
    for text in every_algorithm("5/s") {
        let rng = &mut Rng::with_seed(2);
        let (limiter, time) = keyed(&text, 100);
        let mut own = HashMap::new();
        for step in 0..60_000 {
            time.advance(MS * rng.u32(..30));
            let key = step / 20 + up_to(rng, 30);
            let own = own
                .entry(key)
                .or_insert_with(|| Limiter::with_clock(policy(&text), time.clock()));
            let (cost, max_wait) = (rng.u64(..7), MS * 700 * rng.u32(..2));
            assert_eq!(
                limiter.available(&key),
                own.available(),
                "{text}: step {step}"
            );
            assert_eq!(
                answer(limiter.reserve(&key, cost, max_wait)),
                answer(own.reserve(cost, max_wait)),
                "{text}: step {step}"
            );
        }
        assert_eq!(limiter.overflowed_calls(), 0, "{text}");
    }
}

#[test]
fn fewer_than_one_key_in_a_million_evicts_another_at_full_capacity() {
    let (mut keys, mut overflowed) = (0, 0);
    for capacity in [1, 7, 23, 100, 1000, 50_000] {
        // A key leaves for each that comes, so the table stays exactly full.
        let (limiter, time) = keyed(&format!("token_bucket 1/{capacity}ms"), capacity);
        for key in 0..500_000 {
            _ = limiter.try_acquire(&key, 1);
            time.advance(MS);
        }
        assert!(limiter.live_keys().abs_diff(capacity - 1) <= 1);
        (keys, overflowed) = (keys + 500_000, overflowed + limiter.overflowed_calls());
    }
    assert!(overflowed * 1_000_000 < keys, "{overflowed} of {keys}");
}

#[test]
fn no_key_is_over_while_keys_are_evicted_and_come_back() {
    for text in every_algorithm("4/s") {
        let rng = &mut Rng::with_seed(3);
        let (limiter, time) = keyed(&text, 30);
        let mut times: HashMap<_, Vec<_>> = HashMap::new();
        for _ in 0..100_000 {
            time.advance(MS * u32::from(rng.u8(..3) == 0));
            let key = up_to(rng, 3000);
            if limiter.try_acquire(&key, 1).is_ok() {
                times.entry(key).or_default().push(time.now());
            }
        }
        let most = policy(&text).allowance(SECOND) as usize;
        let is_within = |times: &Vec<_>| {
            times
                .windows(most + 1)
                .all(|run| run[most] >= run[0] + SECOND)
        };
        assert!(
            times.values().all(is_within) && limiter.overflowed_calls() > 1000,
            "{text}"
        );
    }
}

#[test]
fn a_new_key_starts_from_what_an_evicted_key_had_used_until_that_has_come_back() {
    for text in every_algorithm("10/s") {
        let (limiter, time) = keyed(&text, 1);
        let evicted = Limiter::with_clock(policy(&text), time.clock());
        evicted.try_acquire(3).unwrap();
        for key in (0..100).take_while(|_| limiter.overflowed_calls() == 0) {
            _ = limiter.try_acquire(&key, 3);
        }
        for _ in 0..50 {
            assert_eq!(limiter.available(&100), evicted.available(), "{text}");
            time.advance(MS * 50);
        }
        assert_eq!(limiter.available(&100), 10, "{text}");
    }
}

#[test]
fn idle_keys_free_their_slots_with_no_sweep() {
    for text in every_algorithm("1/s") {
        let (limiter, time) = keyed(&text, 500);
        for round in 0..20 {
            assert!(
                (0..500).all(|key| limiter.try_acquire(&(round * 500 + key), 1).is_ok()),
                "{text}"
            );
            assert_eq!(limiter.live_keys(), 500, "{text}");
            time.advance(SECOND * 2);
            assert_eq!(limiter.live_keys(), 0, "{text}");
        }
    }
}

#[test]
fn threads_that_meet_new_keys_together_share_one_state_for_each() {
    for text in every_algorithm("1/s") {
        let (limiter, time) = keyed(&text, 5000);
        for round in 0..6 {
            let keys = round * 5000..(round + 1) * 5000;
            let admitted = on_threads(4, |_| {
                keys.clone()
                    .filter(|key| limiter.try_acquire(key, 1).is_ok())
                    .count()
            });
            assert_eq!(
                (admitted.iter().sum::<usize>(), limiter.live_keys()),
                (5000, 5000),
                "{text}"
            );
            time.advance(SECOND * 2);
        }
    }
}

#[test]
fn looking_takes_no_slot_and_reset_restores_one_key() {
    for text in every_algorithm("5/h") {
        let (limiter, _time) = keyed(&text, 10);
        assert!(
            limiter.available(&1) == 5
                && limiter.peek(&2, 5).is_ok()
                && limiter.try_acquire(&3, 6).is_err()
        );
        assert_eq!(limiter.live_keys(), 0, "{text}");
        (1..=2).for_each(|key| _ = limiter.try_acquire(&key, 5).unwrap());
        limiter.reset(&1);
        assert_eq!([1, 2].map(|key| limiter.available(&key)), [5, 0], "{text}");
    }
}

#[test]
fn a_look_or_a_refusal_evicts_nobody() {
    for text in every_algorithm("5/h") {
        let (limiter, _time) = keyed(&text, 1);
        (0..100).for_each(|key| _ = limiter.try_acquire(&key, 5));
        let evictions = limiter.overflowed_calls();
        assert!(evictions > 0 && limiter.available(&100) == 0, "{text}");
        assert!(
            limiter.peek(&100, 1).is_err() && limiter.try_acquire(&100, 1).is_err(),
            "{text}"
        );
        assert_eq!(limiter.overflowed_calls(), evictions, "{text}");
    }
}

#[test]
fn a_key_without_a_slot_can_be_settled() {
    let (limiter, _time) = keyed("token_bucket 5/h", 1);
    limiter.settle(&0, limiter.try_acquire(&0, 0).unwrap(), 2);
    assert_eq!(limiter.available(&0), 3);
}

#[test]
fn a_refund_in_a_full_table_goes_to_its_own_key_alone() {
    for text in every_algorithm("100/h") {
        let (limiter, _time) = keyed(&text, 50);
        flood(&limiter, 0..150);
        let waits = || {
            let wait = |key| answer(limiter.peek(&key, 100));
            (0..200).map(wait).collect::<Vec<_>>()
        };
        let max_wait = SECOND * 3600 * u32::from(text.starts_with("leaky"));
        let unused = answer(limiter.peek(&1000, 100));
        let grant = limiter.reserve(&1000, 20, max_wait).unwrap();
        let before = waits();
        limiter.refund(&1000, grant);
        assert_eq!(answer(limiter.peek(&1000, 100)), unused, "{text}");
        assert_eq!(waits(), before, "{text}");
    }
}

#[test]
fn a_pause_outlasts_any_flood() {
    for text in every_algorithm("10/s") {
        let (limiter, time) = keyed(&text, 1);
        flood(&limiter, 0..100);
        limiter.pause_for(&100, SECOND * 60);
        for round in 1..=10 {
            flood(&limiter, round * 1000..round * 1000 + 500);
            time.advance(SECOND);
        }
        assert_eq!(
            answer(limiter.try_acquire(&100, 1)),
            Err(Some(SECOND * 50)),
            "{text}"
        );
    }
}

#[test]
fn a_key_whose_reservations_were_cancelled_is_live_only_for_what_it_kept() {
    for text in ["sliding_window 10/s", "sliding_log 10/s"] {
        let (limiter, time) = keyed(text, 10);
        let grants = [(); 5].map(|()| limiter.reserve(&1, 10, SECOND * 60).unwrap());
        grants
            .into_iter()
            .skip(1)
            .for_each(|grant| limiter.refund(&1, grant));
        assert_eq!(
            (limiter.live_keys(), limiter.available(&1)),
            (1, 0),
            "{text}"
        );
        time.advance(SECOND * 2);
        assert_eq!(
            (limiter.live_keys(), limiter.available(&1)),
            (0, 10),
            "{text}"
        );
    }
}

#[test]
fn keys_are_borrowed() {
    let names = KeyedLimiter::<String>::new(policy("1/h burst 1"), 10).unwrap();
    assert!(
        names.try_acquire("ada", 1).is_ok() && names.try_acquire(&"ada".to_owned(), 1).is_err()
    );
    let addresses = KeyedLimiter::<IpAddr>::new(policy("1/h burst 1"), 10).unwrap();
    assert!(
        addresses
            .try_acquire(&IpAddr::from([127, 0, 0, 1]), 1)
            .is_ok()
    );
}

#[test]
fn an_absurd_capacity_is_refused_with_the_cure() {
    for capacity in [0, (1 << 28) + 1, usize::MAX] {
        let error = KeyedLimiter::<u64>::new(policy("1/s"), capacity).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.to_string().contains("from 1 to"), "{error}");
    }
}

fn hash(key: impl Hash) -> u64 {
    RandomKeyState::with_seed(1).hash_one(key)
}

#[test]
fn a_built_hasher_agrees_with_hash_one() {
    #[expect(clippy::manual_hash_one, reason = "the two ways are being compared")]
    fn check(key: impl Hash) {
        let mut hasher = RandomKeyState::with_seed(1).build_hasher();
        key.hash(&mut hasher);
        let built = hasher.finish();
        assert_eq!(built, hash(key));
    }
    check(7_u8);
    check(u128::MAX);
    check("ada");
    check(IpAddr::from([10, 0, 0, 1]));
    check(["a"; 20]);
}

#[test]
fn borrowed_forms_of_a_key_hash_alike() {
    assert_eq!(hash(String::from("ada")), hash("ada"));
    assert_eq!(hash(Box::<str>::from("ada")), hash("ada"));
    assert_eq!(hash(vec![1_u8, 2, 3]), hash([1_u8, 2, 3].as_slice()));
    assert_eq!(hash([1_u32, 2, 3]), hash([1_u32, 2, 3].as_slice()));
}

/// Saved tables depend on these values. The text is written as bytes, because how `str` feeds a
/// hasher is the standard library's choice.
#[test]
fn a_seed_gives_the_same_hashes_in_every_release() {
    let of_bytes = |bytes: &[u8]| {
        let mut hasher = RandomKeyState::with_seed(1).build_hasher();
        hasher.write(bytes);
        hasher.finish()
    };
    let long = (1_u64, 2_u64, 3_u64, 4_u64, 5_u64, 6_u64, 7_u64, 8_u64);
    assert_eq!(
        [
            hash(0_u64),
            hash(u128::MAX),
            hash(long),
            of_bytes(b"ada"),
            of_bytes(&[7; 200])
        ],
        [
            14890217503304664512,
            3801864504116823004,
            17651549528146712696,
            15344384714134569717,
            12902012845048644427
        ]
    );
}

#[test]
fn each_hasher_has_its_own_seed_and_does_not_print_it() {
    assert_ne!(
        RandomKeyState::new().hash_one(1),
        RandomKeyState::new().hash_one(1)
    );
    assert_ne!(RandomKeyState::with_seed(1 | 1 << 127).hash_one(1), hash(1));
    assert_eq!(
        format!("{:?}", RandomKeyState::with_seed(1)),
        "RandomKeyState { .. }"
    );
}

#[test]
fn every_place_in_a_long_key_counts_and_so_do_trailing_zeros() {
    let of_numbers = |numbers: &[u64]| {
        let mut hasher = RandomKeyState::with_seed(1).build_hasher();
        numbers.iter().for_each(|&number| hasher.write_u64(number));
        hasher.finish()
    };
    let mut hashes = HashSet::new();
    for length in 0..40 {
        let zeros = vec![0; length];
        assert!(hashes.insert(of_numbers(&zeros)), "{length} zeros");
        for (place, number) in (0..length).flat_map(|place| [(place, 1), (place, 1 << 63)]) {
            let mut numbers = zeros.clone();
            numbers[place] = number;
            assert!(hashes.insert(of_numbers(&numbers)), "{numbers:?}");
        }
    }
    assert!((0..300).all(|length| hashes.insert(hash("\0".repeat(length)))));
    assert_ne!(hash(("ab", "c")), hash(("a", "bc")));
}

/// These look at the whole process, so each runs again alone in a child. They are not with the
/// other tests of memory, because the counting allocator there writes to all that it zeroes.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod process {
    use std::process::Command;

    use tickgate::ErrorKind;

    use super::{KeyedLimiter, every_algorithm, policy};

    const IS_CHILD: &str = "TICKGATE_TEST_CHILD";

    /// Runs `body` in a child that may map at most 2 GB.
    fn in_child(body: impl FnOnce()) {
        if std::env::var_os(IS_CHILD).is_some() {
            return body();
        }
        let output = Command::new("sh")
            .args(["-c", r#"ulimit -v 2000000 && exec "$0" --exact "$1""#])
            .arg(std::env::current_exe().unwrap())
            .arg(std::thread::current().name().unwrap())
            .env(IS_CHILD, "1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && text.contains("1 passed"),
            "{text}{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    fn resident_kilobytes() -> i64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"));
        line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
    }

    #[test]
    fn building_a_large_table_touches_none_of_its_memory() {
        in_child(|| {
            let before = resident_kilobytes();
            // All are kept, because an allocator zeroes by hand the memory that it uses again.
            let limiters = every_algorithm("5000/h")
                .map(|text| KeyedLimiter::<u64>::new(policy(&text), 5_000_000).unwrap());
            let touched = resident_kilobytes() - before;
            // Each table is 160 MB. The allocator's own headers may each touch a huge page.
            assert!(touched < 7 * 5000, "{touched} kB");
            assert!(
                limiters
                    .iter()
                    .all(|limiter| limiter.try_acquire(&1, 1).is_ok())
            );
        });
    }

    #[test]
    fn a_table_that_cannot_be_allocated_is_an_error() {
        in_child(|| {
            for text in every_algorithm("5000/h") {
                let error = KeyedLimiter::<u64>::new(policy(&text), 1 << 28).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{text}");
                assert!(error.to_string().contains("lower the capacity"), "{error}");
            }
        });
    }
}
