//! Behaviour that the table and the model do not reach: threads, wraps and the real clocks.

mod support;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use support::cases::answer;
use support::policies::every_algorithm;
use support::{DAY, MS, NANO, SECOND, limiter, on_threads, policy};
use tickgate::{Clock, Denied, Grant, Limiter};

#[test]
fn threads_admit_exactly_what_one_thread_would() {
    for text in every_algorithm("2000/s") {
        let ((shared, time), (alone, alone_time)) = (limiter(&text), limiter(&text));
        let drain =
            |limiter: &Limiter| (0..).take_while(|_| limiter.try_acquire(1).is_ok()).count();
        for _ in 0..25 {
            let admitted: usize = on_threads(4, |_| drain(&shared)).iter().sum();
            assert_eq!(admitted, drain(&alone), "{text}");
            time.advance(MS * 170);
            alone_time.advance(MS * 170);
        }
    }
}

#[test]
fn threads_reserve_exactly_the_times_that_one_thread_would() {
    for text in every_algorithm("7/s") {
        let text = text.replace("capacity 7", "capacity 20000");
        let (shared, alone) = (limiter(&text).0, limiter(&text).0);
        let book = |limiter: &Limiter, calls| -> Vec<_> {
            (0..calls)
                .map(|_| limiter.reserve(1, Duration::MAX).unwrap().delay())
                .collect()
        };
        let mut delays = on_threads(4, |_| book(&shared, 5000)).concat();
        delays.sort();
        assert!(delays == book(&alone, 20_000), "{text}");
    }
}

#[test]
fn the_ring_is_never_over_while_time_moves_under_racing_threads() {
    thread_local!(static READING: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    for text in ["sliding_log 5/20ms", "sliced_window 5/20ms slices 4"] {
        let millis = AtomicU64::new(0);
        let clock = Clock::from_fn(move || {
            READING.set(millis.fetch_add(1, Ordering::SeqCst));
            Duration::from_millis(READING.get())
        });
        let limiter = Limiter::with_clock(policy(text), clock);
        let admit = |_| limiter.try_acquire(1).ok().map(|_| READING.get());
        let mut times =
            on_threads(4, |_| (0..50_000).filter_map(admit).collect::<Vec<_>>()).concat();
        times.sort_unstable();
        assert!(times.len() > 35_000, "{text}: {}", times.len());
        assert!(times.windows(6).all(|six| six[5] - six[0] >= 20), "{text}");
    }
}

#[test]
fn refusal_does_not_open_a_window() {
    let (limiter, time) = limiter("fixed_window 2/s");
    limiter.try_acquire(3).unwrap_err();
    time.advance(MS * 600);
    assert_eq!(limiter.try_acquire(1).unwrap().reset_after(), SECOND);
}

#[test]
fn reserved_window_stays_shut_in_the_tick_before_it_opens() {
    let (limiter, time) = limiter("fixed_window 1000000000/s");
    limiter.try_acquire(1_000_000_000).unwrap();
    limiter.reserve(1, SECOND).unwrap();
    time.set(SECOND - NANO);
    assert_eq!(answer(limiter.try_acquire(1)), Err(Some(NANO)));
}

#[test]
fn unlimited_passes_and_blocked_refuses_everything_but_a_cost_of_zero() {
    let (unlimited, blocked) = (limiter("unlimited").0, limiter("blocked").0);
    assert_eq!(
        unlimited.try_acquire(u64::MAX).unwrap().remaining(),
        u64::MAX
    );
    assert_eq!(answer(blocked.reserve(1, Duration::MAX)), Err(None));
    assert_eq!(blocked.try_acquire(0).unwrap().remaining(), 0);
}

#[test]
fn reservations_reach_the_horizon_and_are_refused_beyond_it() {
    let minute = SECOND * 60;
    for (text, horizon) in [
        ("token_bucket 100000000000/s", SECOND * 100),
        ("fixed_window 1000000000/ms", minute),
        ("fixed_window 4294967295/ms", minute),
        ("aligned_window 1000000000/10ms", minute),
        ("aligned_window 4398046511103/ms", minute),
        ("aligned_window 1000000000000/h", DAY * 366),
        ("sliding_window 1000000/ms", minute),
        ("token_bucket 1/day", DAY * 366),
        ("fixed_window 10000/h", DAY * 366),
        ("sliding_log 1/day", DAY * 366),
    ] {
        let (limiter, _time) = limiter(text);
        let (cost, period) = (
            limiter.policy().max_cost(),
            limiter.policy().rate().unwrap().period(),
        );
        let delays = std::iter::from_fn(|| limiter.reserve(cost, Duration::MAX).ok());
        assert_eq!(delays.last().unwrap().delay(), horizon, "{text}");
        let wait = limiter
            .reserve(cost, Duration::MAX)
            .unwrap_err()
            .retry_after();
        assert!(
            wait <= Some(period * 2) && limiter.available() == 0,
            "{text}"
        );
    }
}

#[test]
fn a_bucket_booked_to_its_horizon_gains_nothing_from_a_step_back() {
    let (limiter, time) = limiter("2000000000/3s burst 1000000000000000");
    time.set(SECOND * 100 + NANO);
    for power in (0..50).rev() {
        while limiter.reserve(1 << power, Duration::MAX).is_ok() {}
    }
    time.set(SECOND * 90 + NANO);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn a_reading_just_older_than_the_word_is_taken_again() {
    for text in [
        "leaky_bucket 1000000000/s",
        "1000000000/s burst 50",
        "aligned_window 9/ms",
        "fixed_window 9/ms",
        "sliding_window 9/ms",
    ] {
        let readings = std::sync::Mutex::new(vec![MS + NANO * 100, MS - NANO * 100, MS]);
        let clock = Clock::from_fn(move || readings.lock().unwrap().pop().unwrap());
        let limiter = Limiter::with_clock(policy(text), clock);
        assert!(
            limiter.try_acquire(1).is_ok() && limiter.try_acquire(1).is_ok(),
            "{text}"
        );
    }
}

#[test]
fn a_reading_just_older_than_the_word_is_taken_again_after_a_lost_race() {
    for text in ["aligned_window 9/ms", "sliding_window 9/ms"] {
        // While the second call reads the clock, a rival opens the next window. The call loses its
        // swap, and its next reading is still from before that window.
        let early = MS - NANO * 100;
        let readings = std::sync::Mutex::new(vec![MS + NANO * 100, early, MS, early, early]);
        let shared = std::sync::Arc::new(std::sync::OnceLock::<Limiter>::new());
        let rival = std::sync::Arc::downgrade(&shared);
        let clock = Clock::from_fn(move || {
            let mut readings = readings.lock().unwrap();
            let (now, left) = (readings.pop().unwrap(), readings.len());
            drop(readings);
            if left == 3 {
                let rival = rival.upgrade().unwrap();
                rival.get().unwrap().try_acquire(1).unwrap();
            }
            now
        });
        let limiter = shared.get_or_init(|| Limiter::with_clock(policy(text), clock));
        limiter.try_acquire(1).unwrap();
        assert!(limiter.try_acquire(1).is_ok(), "{text}");
    }
}

#[test]
fn a_key_that_had_a_huge_amount_works_under_a_narrower_algorithm() {
    for text in ["fixed_window 5/ms", "sliding_window 5/ms"] {
        let (limit, time) = support::limits::Limit::manual(2, "aligned_window 4398046511103/h");
        limit.try_acquire(2).unwrap();
        limit.set_policy(text);
        assert_eq!(limit.available(), 3, "{text}");
        for _ in 0..1000 {
            time.advance(MS * 3);
            assert_eq!(limit.try_acquire(5).unwrap().remaining(), 0, "{text}");
        }
    }
}

#[test]
fn a_wrapped_time_refuses_only_briefly() {
    // These have the narrowest time fields, which come round within 13 days.
    for text in ["sliding_window 1000000/s", "fixed_window 1000000000/s"] {
        let (limiter, time) = limiter(text);
        let cost = limiter.policy().max_cost();
        limiter.try_acquire(cost).unwrap();
        let (mut run, mut longest) = (0, 0);
        for _ in 0..13 * 86_400 {
            time.advance(SECOND);
            run = if limiter.available() < cost {
                run + 1
            } else {
                0
            };
            longest = longest.max(run);
        }
        assert!((100..=113).contains(&longest), "{text}: {longest} s");
    }
}

#[test]
fn a_bucket_reads_only_its_reach_before_a_wrap_as_the_future() {
    // A unit is a permit here, and the reach is a second's refill, 100 s ahead and 10 s back.
    let wrap = Duration::from_nanos((1 << 60) / 100);
    for (short_by, available) in [(109, 0), (111, 100_000_000_000)] {
        let (limiter, time) = limiter("100000000000/s");
        limiter.try_acquire(100_000_000_000).unwrap();
        time.advance(wrap - SECOND * short_by);
        assert_eq!(limiter.available(), available);
    }
}

#[test]
fn the_log_is_right_after_every_idle_time_near_a_wrap() {
    for text in [
        "sliding_log 10000/s",
        "sliced_window 1000000000/s slices 1000",
    ] {
        for tick in [NANO * 1000, MS] {
            let (limiter, time) = limiter(text);
            let cost = limiter.policy().max_cost();
            for idle in (18..36).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]) {
                time.advance(Duration::from_nanos(idle * tick.as_nanos() as u64).max(SECOND * 2));
                let held = limiter.try_acquire(cost).unwrap().reset_after();
                assert!(
                    held <= SECOND + MS && limiter.available() == 0,
                    "{text}: {idle}"
                );
            }
        }
    }
}

#[test]
fn long_run_error_is_under_a_part_in_a_million() {
    for amount in [7, 999_983, 300_000_001, 1_999_999_999, 99_999_999_977_u64] {
        let (limiter, time) = limiter(&format!("{amount}/s"));
        let drain = || {
            limiter
                .try_acquire(limiter.available())
                .map(|_| ())
                .unwrap()
        };
        drain();
        let mut admitted = 0;
        for _ in 0..10_000 {
            time.advance(MS * 100 + NANO * 7);
            admitted += limiter.available();
            drain();
        }
        let allowed = u128::from(amount) * time.now().as_nanos() / 1_000_000_000;
        assert!(
            allowed.abs_diff(admitted.into()) <= 1,
            "{amount}/s: {admitted}"
        );
    }
}

#[test]
fn aligned_window_defaults_to_utc_days() {
    let limiter = Limiter::new(policy("aligned_window 1/day"));
    let epoch = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let (before, left, after) = (
        epoch(),
        limiter.try_acquire(1).unwrap().reset_after(),
        epoch(),
    );
    let midnight = DAY * ((after + left).as_secs() / 86_400) as u32;
    assert!((before + left..=after + left).contains(&midnight));
}

#[test]
fn the_process_clock_keeps_pace_with_the_os() {
    let clock = Clock::monotonic();
    let read = || (Instant::now(), clock.now(), Instant::now());
    let first = read();
    let last = std::iter::repeat_with(read)
        .find(|last| last.0 - first.2 > MS * 5)
        .unwrap();
    let (least, most) = (last.0 - first.2, last.2 - first.0);
    assert!((least.mul_f64(0.99)..most.mul_f64(1.01)).contains(&(last.1 - first.1)));
}

#[test]
fn limiters_and_answers_cross_threads() {
    fn shared<T: Send + Sync + 'static>() -> usize {
        size_of::<T>()
    }
    // An answer fits in a cache line.
    assert!(shared::<Result<Grant, Denied>>() <= 64);
    assert_eq!(
        shared::<Limiter>() % align_of::<crossbeam_utils::CachePadded<u64>>(),
        0
    );
}
