//! The text form and the constructors' errors.

mod support;

use std::time::Duration;

use fastrand::Rng;
use support::policies::in_whole_range;
use support::{DAY, MS, NANO, policy};
use tickgate::{Limiter, Policy, Rate};

#[test]
fn text_as_people_type_it_reads_like_the_clean_form() {
    let spellings: [(&str, &[&str]); 10] = [
        (
            "token_bucket 1000/s burst 20",
            &[
                "1000/s burst 20",
                "  Token-Bucket  1_000 / SEC  BURST = 20\r\n",
                "token bucket: 1000 per second, burst 20",
                "\u{feff}TokenBucket\u{a0}1000r/s\tburst=20",
                "token\u{2011}bucket 1000 requests per 1000 milliseconds burst:20",
            ],
        ),
        (
            "token_bucket 30/min burst 30",
            &["30r/m", "30/minute", "30/60s", "30 PER MIN"],
        ),
        (
            "token_bucket 5/10ms burst 5",
            &["5/10ms", "5/10 MS", "5/0.01s", "5/10_000us", "5/10000µs"],
        ),
        (
            "token_bucket 1000/day burst 1000",
            &["token_bucket 1000/d", "1000/24h burst 1000"],
        ),
        (
            "leaky_bucket 9/90min capacity 144",
            &["leaky_bucket 9/1h 30m", "leaky_bucket 9/1.5 hours"],
        ),
        ("sliding_log 5/5min", &["sliding-log 5 per 5 minutes"]),
        ("sliced_window 8/s slices 10", &["sliced_window 8/s"]),
        ("sliced_window 8/4ms slices 4", &["sliced_window 8/4ms"]),
        ("unlimited", &[" Unlimited "]),
        ("blocked", &["BLOCKED\n"]),
    ];
    for (clean, others) in spellings {
        for text in others {
            assert_eq!(policy(text).to_string(), clean, "{text:?}");
        }
    }
}

#[test]
fn a_fraction_stretches_the_period_and_rounds_the_default_burst_up() {
    for (text, clean) in [
        ("0.5/s", "token_bucket 1/2s burst 1"),
        (".50 per second", "token_bucket 1/2s burst 1"),
        ("0,5r/s burst 4", "token_bucket 1/2s burst 4"),
        ("0.001/s", "token_bucket 1/1000s burst 1"),
        ("0.33/s", "token_bucket 33/100s burst 1"),
        ("2.5/min", "token_bucket 5/2min burst 3"),
        ("1_000.25/s", "token_bucket 4001/4s burst 1001"),
        ("leaky_bucket 2.5/min", "leaky_bucket 5/2min capacity 3600"),
        ("sliding_log 0.2/s", "sliding_log 1/5s"),
        ("fixed_window 100.0/s", "fixed_window 100/s"),
    ] {
        assert_eq!(policy(text).to_string(), clean, "{text}");
    }
}

#[test]
fn a_policy_is_five_words() {
    assert!(size_of::<Policy>() <= 40);
}

#[test]
fn bad_text_names_the_cause_and_the_cure() {
    for (text, cause, cure) in [
        ("", "no AMOUNT/PERIOD", "`100/s burst 20`"),
        ("100", "no AMOUNT/PERIOD", "`100/s burst 20`"),
        ("1 000/s", "no AMOUNT/PERIOD", "`100/s burst 20`"),
        ("100/", "period is missing", "`10ms`"),
        ("100/60", "cannot read `60`", "`5 minutes`"),
        ("100/1 0s", "cannot read `1 0 s`", "`5 minutes`"),
        ("100/fortnight", "fortnight", "`day`"),
        ("100/s brust 20", "cannot read `s brust 20`", "`burst`"),
        ("100/M", "minute or a month", "`min`"),
        ("100/5M", "minute or a month", "`min`"),
        ("1,000/s", "thousands separator", "`1_000`"),
        ("1.000/s", "thousands separator", "`1_000`"),
        ("2.500/s", "thousands separator", "`1.5`"),
        ("1.000.000/s", "thousands separator", "`1_000`"),
        ("0.0/s", "amount of zero", "`unlimited`, `blocked`"),
        ("5/s burst 2.5", "not a whole number", "AMOUNT/PERIOD"),
        ("sliding_log 2.5/min", "whole permits", "`5/2min`"),
        ("fixed_window 0.3/s", "whole permits", "`3/10s`"),
        ("0.333333333/s", "more than 366 days", "`1/3s`"),
        ("0.3333333333/s", "as a fraction", "9 decimals"),
        ("0.5/h", "needs an algorithm", "`1/2h burst 1`"),
        (
            "aligned_window 9/day zone UTC",
            "takes a `zone`",
            "calendar_window",
        ),
        ("-5/s", "\"-\" has no meaning", "AMOUNT/PERIOD"),
        ("5/s burst -1", "\"-\" has no meaning", "AMOUNT/PERIOD"),
        (
            "99999999999999999999/s",
            "not a whole number up to",
            "AMOUNT/PERIOD",
        ),
        (
            "1000/day",
            "needs an algorithm or a burst",
            "`aligned_window 1000/day`",
        ),
        ("1/61s", "needs an algorithm or a burst", "`1/61s burst 1`"),
        (
            "1000/month",
            "needs an algorithm",
            "`calendar_window 1000/month`",
        ),
        (
            "5000000/day",
            "needs an algorithm",
            "`sliced_window 5000000/day slices 1000`",
        ),
        ("100/1.000ms", "thousands separator", "`1500ms`"),
        ("0/s", "amount of zero", "`unlimited`, `blocked`"),
        ("1/s burst 0", "burst of zero", "`unlimited`, `blocked`"),
        (
            "leaky_bucket 1/s capacity 0",
            "capacity of zero",
            "`unlimited`, `blocked`",
        ),
        (
            "sliced_window 1/s slices 0",
            "slice count of zero",
            "`unlimited`, `blocked`",
        ),
        ("gcra 1/s", "unknown algorithm", "token_bucket"),
        (
            "fixed_window 1/s burst 2",
            "`burst` does not go",
            "token_bucket takes `burst`",
        ),
        ("1/s burst", "takes one number", "`1/s burst 20`"),
        ("1/s burst 2 burst 3", "takes one number", "`1/s burst 20`"),
        ("1/us", "from 1 ms to 366 days", "`1000/ms`"),
        ("fixed_window 1/367d", "from 1 ms to 366 days", "scale"),
        (
            "1/18446744073709551615s 1000ms",
            "from 1 ms to 366 days",
            "scale",
        ),
        (
            "aligned_window 9/month",
            "differ in length",
            "`calendar_window 9/month`",
        ),
        (
            "aligned_window 4398046511104/h",
            "at most 4398046511103",
            "larger permits",
        ),
        #[cfg(not(feature = "calendar"))]
        (
            "calendar_window 9/month zone Europe/Berlin",
            "feature `calendar`",
            "Cargo.toml",
        ),
        #[cfg(not(feature = "calendar"))]
        (
            "aligned_window 9/year",
            "feature `calendar`",
            "`calendar_window 9/year`",
        ),
        (
            "sliding_window 1048576/s",
            "at most 1048575",
            "sliced_window or token_bucket",
        ),
        (
            "sliding_log 1048576/s",
            "at most 1048575",
            "sliced_window or token_bucket",
        ),
        (
            "fixed_window 4294967296/s",
            "at most 4294967295",
            "use aligned_window or token_bucket",
        ),
        ("sliced_window 9/10ms slices 11", "at most 10", "use fewer"),
        (
            "sliced_window 9/h slices 1001",
            "at most 1000",
            "sliding_log",
        ),
        ("100000000001/s", "at most 100000000000", "larger permits"),
        ("1/day burst 3661", "within 10 years", "at most 3660"),
        (&"9".repeat(257), "at most 256 bytes", "AMOUNT/PERIOD"),
    ] {
        let message = text.parse::<Policy>().unwrap_err().to_string();
        assert!(
            message.contains(cause) && message.contains(cure),
            "{text}: {message}"
        );
    }
}

#[test]
fn constructors_take_the_ends_of_the_range_and_refuse_a_step_beyond() {
    let fixed = |period| Policy::fixed_window(Rate::new(1, period));
    assert!(fixed(MS).is_ok() && fixed(DAY * 366).is_ok());
    for period in [Duration::ZERO, MS - NANO, DAY * 366 + NANO, Duration::MAX] {
        assert!(fixed(period).is_err(), "{period:?}");
    }
    let fastest = Rate::per_second(100_000_000_000);
    assert!(Policy::token_bucket(fastest, 10_u64.pow(15)).is_ok());
    assert!(Policy::token_bucket(fastest, 10_u64.pow(15) + 1).is_err());
    assert!(Policy::leaky_bucket(Rate::new(u64::MAX, Duration::MAX), u64::MAX).is_err());
}

#[test]
fn rates_are_named_for_their_period() {
    let rates = [
        Rate::per_second(2),
        Rate::per_minute(2),
        Rate::per_hour(2),
        Rate::per_day(2),
    ];
    assert_eq!(
        rates.map(|rate| rate.to_string()),
        ["2/s", "2/min", "2/h", "2/day"]
    );
}

#[test]
fn display_prints_what_parses_back() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..5000 {
        let model = in_whole_range(rng);
        let first = policy(&model.text());
        assert_eq!(first.rate(), Some(Rate::new(model.amount, model.period)));
        assert_eq!(policy(&first.to_string()), first);
    }
}

#[test]
fn no_text_panics_and_whatever_parses_works() {
    let pieces: Vec<_> =
        "0|1|7|1000|1_0|.5|1.5|0.0000000001|1,0|18446744073709551615|584542046090|\
        /|/|/| per |r|s|ms|ns|m|M|h|d|y|month|µs|İ| | |=|-|_|\u{200b}|\0|burst| capacity | slices |\
        leaky_bucket |sliced_window |sliding_log |aligned_window |calendar_window | zone |tz|UTC|blocked"
            .split('|')
            .collect();
    let rng = &mut Rng::with_seed(2);
    let mut parsed = 0;
    for _ in 0..200_000 {
        let mut words = ["", "10", "/", "2", "s", "", ""];
        for _ in 0..rng.u8(1..5) {
            words[rng.usize(..7)] = rng.choice(&pieces).unwrap();
        }
        if let Ok(first) = words.concat().parse::<Policy>() {
            assert_eq!(policy(&first.to_string()), first);
            assert_eq!(Limiter::new(first).available(), first.max_cost());
            parsed += 1;
        }
    }
    assert!(parsed > 10_000, "only {parsed} parsed");
}

#[test]
fn a_leaky_buckets_default_capacity_is_a_long_queue_within_its_range() {
    for (rate, capacity) in [
        ("1/s", 86_400),
        ("100/s", 100_000),
        ("1000000/s", 60_000_000),
        ("1/h", 100),
        ("5000/day", 5000),
        ("1/366days", 10),
        ("100000000000/s", 6_000_000_000_000),
    ] {
        let policy: Policy = format!("leaky_bucket {rate}").parse().unwrap();
        assert_eq!(policy.max_cost(), capacity, "{rate}");
    }
}
