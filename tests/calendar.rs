//! Calendar windows: their text, their boundaries, and every operation on them.
#![cfg(feature = "calendar")]

mod support;

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use jiff::civil::Weekday;
use jiff::{Timestamp, tz::TimeZone};
use support::account::Account;
use support::cases::answer;
use support::limits::{Limit, each_way};
use support::model::{Model, Shape};
use support::policies::{cost, pause, up_to};
use support::{DAY, NANO, SECOND, policy};
use tickgate::{CalendarPeriod, KeyedLimiter, Limiter, ManualClock, Policy};

const HOUR: Duration = Duration::from_secs(3600);

fn at(time: &str) -> Duration {
    Duration::from_secs(time.parse::<Timestamp>().unwrap().as_second() as u64)
}

/// The policy in each way, with its clock at `time`.
fn each_way_at(text: &str, time: &str) -> impl Iterator<Item = (Limit, ManualClock)> + use<> {
    let now = at(time);
    each_way(&format!("calendar_window {text}")).inspect(move |(_, clock)| clock.set(now))
}

/// Finds where windows start by watching a zone's date, a quarter of an hour at a time.
fn observe(text: &'static str, year: u32, days: u32) -> Model {
    let (period, zone) = text.split_once(" zone ").unwrap();
    let (zone, from) = (
        TimeZone::get(zone).unwrap(),
        at(&format!("{year}-01-01T00Z")),
    );
    let date = |second| {
        zone.to_datetime(Timestamp::from_second(second as i64).unwrap())
            .date()
    };
    let (mut latest, mut starts) = (date(from.as_secs()), Vec::new());
    for second in (from.as_secs()..(from + DAY * days).as_secs()).step_by(900) {
        let today = date(second);
        let is_first = match period {
            "day" => true,
            "week" => today.weekday() == Weekday::Monday,
            "month" => today.day() == 1,
            _ => today.day_of_year() == 1,
        };
        starts.extend((today > latest && is_first).then_some(second));
        latest = latest.max(today);
    }
    let (period, starts) = (SECOND * (starts[1] - starts[0]) as u32, &*starts.leak());
    Model::new(Shape::Calendar { text, starts }, 1, period)
}

/// Zones with a skipped midnight, a repeated one, a skipped day, and offsets that are not hours.
static CALENDARS: LazyLock<[Model; 9]> = LazyLock::new(|| {
    [
        observe("day zone Europe/Berlin", 2024, 800),
        observe("day zone America/Sao_Paulo", 2017, 800),
        observe("day zone America/Havana", 2024, 800),
        observe("day zone America/St_Johns", 2009, 800),
        observe("day zone Pacific/Apia", 2011, 800),
        observe("week zone Australia/Lord_Howe", 2023, 1600),
        observe("month zone Asia/Kathmandu", 2095, 3000),
        observe("month zone America/Asuncion", 2017, 3000),
        observe("year zone Pacific/Kiritimati", 2020, 20_000),
    ]
});

fn starts(model: &Model) -> Vec<Duration> {
    let Shape::Calendar { starts, .. } = model.shape else {
        unreachable!()
    };
    starts.iter().copied().map(Duration::from_secs).collect()
}

/// A model with any amount, and a time that leaves room for a test in its calendar.
fn any_calendar(rng: &mut Rng) -> (Model, Duration) {
    let mut model = rng.choice(&*CALENDARS).unwrap().clone();
    model.amount = up_to(rng, (1 << 42) - 1);
    let starts = starts(&model);
    let start = starts[rng.usize(..=starts.len().saturating_sub(100))];
    (model, start)
}

#[test]
fn text_as_people_type_it_reads_like_the_clean_form() {
    let berlin = "1000/month zone Europe/Berlin";
    for (text, clean) in [
        ("calendar_window 1000/month zone Europe/Berlin", berlin),
        (
            "\u{feff}Calendar-Window 1_000 per Month, ZONE = EUROPE/berlin\r\n",
            berlin,
        ),
        (
            "calendar window 1000/1 month time zone: \"Europe/Berlin\"\u{200b}",
            berlin,
        ),
        ("calendar_window 5/d", "5/day zone UTC"),
        ("calendar_window 5/week tz=utc", "5/week zone UTC"),
        (
            "calendar_window 5/y zone etc/gmt+5",
            "5/year zone Etc/GMT+5",
        ),
        (
            "calendar_window 5/day zone Etc/GMT-14",
            "5/day zone Etc/GMT-14",
        ),
        (
            "calendar_window 5/day timezone america/new york",
            "5/day zone America/New_York",
        ),
        (
            "calendar_window 5/day zone america/port-au-prince",
            "5/day zone America/Port-au-Prince",
        ),
    ] {
        let clean = format!("calendar_window {clean}");
        assert_eq!(
            (policy(text).to_string(), policy(text)),
            (clean.clone(), policy(&clean))
        );
    }
    let built = Policy::calendar_window(5, CalendarPeriod::Day, "Asia/Tokyo").unwrap();
    assert_eq!(built, policy("calendar_window 5/day zone Asia/Tokyo"));
    assert_ne!(built, policy("calendar_window 5/day zone Asia/Seoul"));
}

#[test]
fn bad_text_names_the_cause_and_the_cure() {
    for (text, cause, cure) in [
        (
            "5/day zone Europe/Berln",
            "zone \"Europe/Berln\"",
            "`Europe/Berlin`",
        ),
        ("5/day zone Etc/Unknown", "unknown time zone", "IANA"),
        ("5/day zone UTC+2", "zone \"UTC+2\"", "IANA"),
        ("5/day zone", "zone \"\"", "IANA"),
        ("5/day Europe/Berlin", "only a zone", "zone Europe/Berlin"),
        ("5/3 months", "one `day`", "aligned_window"),
        ("5/m", "one `day`", "`month`"),
        ("5/day burst 2", "only a zone", "zone Europe/Berlin"),
        ("0/day", "amount of zero", "`blocked`"),
        ("2.5/day", "not a whole number", "AMOUNT"),
        (
            "4398046511104/day",
            "at most 4398046511103",
            "larger permits",
        ),
    ] {
        let message = format!("calendar_window {text}")
            .parse::<Policy>()
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(cause) && message.contains(cure),
            "{message}"
        );
    }
}

#[test]
fn the_wait_ends_at_the_next_local_midnight() {
    for (text, now, next) in [
        (
            "day zone Europe/Berlin",
            "2026-03-29T00+01",
            "2026-03-30T00+02",
        ),
        (
            "day zone Europe/Berlin",
            "2026-10-25T00+02",
            "2026-10-26T00+01",
        ),
        (
            "day zone America/Sao_Paulo",
            "2018-11-03T12-03",
            "2018-11-04T01-02",
        ),
        (
            "day zone Africa/Monrovia",
            "1971-05-01T12Z",
            "1971-05-02T00:44:30Z",
        ),
        (
            "day zone America/New_York",
            "1970-01-01T00Z",
            "1970-01-01T00-05",
        ),
        ("week", "2027-01-02T12Z", "2027-01-04T00Z"),
        ("month", "2028-02-28T00Z", "2028-03-01T00Z"),
        ("month", "2100-02-28T00Z", "2100-03-01T00Z"),
        (
            "year zone Asia/Tokyo",
            "2028-01-01T00+09",
            "2029-01-01T00+09",
        ),
    ] {
        for (limit, time) in each_way_at(&format!("1000000000000/{text}"), now) {
            limit.try_acquire(1_000_000_000_000).unwrap();
            assert_eq!(limit.wait(1), at(next) - at(now), "{limit}");
            time.set(at(next) - NANO);
            assert_eq!(limit.wait(1), NANO, "{limit}");
            time.advance(NANO);
            assert_eq!(limit.available(), 1_000_000_000_000, "{limit}");
        }
    }
}

#[test]
fn every_window_has_one_allowance_whether_it_is_taken_or_reserved() {
    for model in &*CALENDARS {
        let (limit, time) = Limit::manual(0, &model.text());
        let (reserved, earlier) = Limit::manual(0, &model.text());
        for pair in starts(model).windows(2) {
            time.set(pair[0]);
            limit.try_acquire(1).unwrap();
            time.advance(HOUR / 2);
            assert_eq!(time.now() + limit.wait(1), pair[1], "{limit}");
            earlier.set(pair[0]);
            reserved.lower_to(0);
            let delay = reserved.reserve(1, Duration::MAX).unwrap().delay();
            assert_eq!(
                (pair[0] + delay, reserved.available()),
                (pair[1], 0),
                "{limit}"
            );
            assert!(limit.policy().allowance(pair[1] - pair[0] + NANO * 2) >= 3);
        }
    }
}

#[test]
fn a_skipped_day_cannot_be_reserved() {
    for (limit, _) in each_way_at("1/day zone Pacific/Apia", "2011-12-29T00-10") {
        let delays = [(); 3].map(|()| limit.reserve(1, Duration::MAX).unwrap().delay());
        assert_eq!(delays, [Duration::ZERO, DAY, DAY * 2], "{limit}");
    }
}

#[test]
fn reservations_get_the_models_answers_and_all_come_back_when_cancelled() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (mut model, start) = any_calendar(rng);
        let (limit, time) = Limit::manual(seed, &model.text());
        time.set(start);
        for _ in 0..30 {
            time.advance(pause(rng, &model, NANO));
            let (now, cost) = (time.now(), cost(rng, &model));
            let max_wait = (pause(rng, &model, NANO) * 3).min(DAY * 366);
            assert_eq!(
                (
                    limit.available(),
                    limit.reset_after(),
                    answer(limit.reserve(cost, max_wait))
                ),
                (
                    model.available(now),
                    model.reset_after(now),
                    model.reserve(now, cost, max_wait)
                ),
                "{limit}, seed {seed}"
            );
        }
        let before = (limit.available(), limit.reset_after());
        let reserve = |_| limit.reserve(cost(rng, &model), Duration::MAX).ok();
        let mut grants: Vec<_> = (0..8).filter_map(reserve).collect();
        rng.shuffle(&mut grants);
        grants.into_iter().for_each(|grant| limit.refund(grant));
        assert_eq!(
            (limit.available(), limit.reset_after()),
            before,
            "{limit}, seed {seed}"
        );
    }
}

#[test]
fn refunds_pauses_and_resets_get_the_models_answers() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (model, start) = any_calendar(rng);
        let (limit, time) = Limit::manual(seed, &model.text());
        let (mut account, mut grants) = (Account::new(model.clone()), Vec::new());
        time.set(start);
        account.advance(start);
        for _ in 0..60 {
            let (cost, length) = (up_to(rng, model.amount), pause(rng, &model, NANO));
            let wait = account.wait(cost);
            assert_eq!(limit.wait(cost), wait, "{limit}, seed {seed}");
            match rng.u8(..16) {
                0 => {
                    limit.reset();
                    account.reset();
                }
                1 => {
                    limit.pause_for(length / 4);
                    account.pause_for(length / 4);
                }
                2..5 => {
                    time.advance(length);
                    account.advance(length);
                }
                5..9 if !grants.is_empty() => {
                    let (grant, entry, cost) = grants.swap_remove(rng.usize(..grants.len()));
                    let true_cost = rng.u64(..=cost) * rng.u64(..2);
                    limit.settle(grant, true_cost);
                    account.settle(entry, true_cost);
                }
                _ if wait.is_zero() => {
                    grants.push((limit.try_acquire(cost).unwrap(), account.take(cost), cost))
                }
                _ => {}
            }
        }
    }
}

#[test]
fn settling_above_the_estimate_fills_whole_windows_of_any_length() {
    for (text, now, free) in [
        (
            "10/day zone Europe/Berlin",
            "2026-10-23T12+02",
            "2026-10-27T00+01",
        ),
        ("10/month", "2027-01-31T12Z", "2027-05-01T00Z"),
    ] {
        for (limit, time) in each_way_at(text, now) {
            limit.settle(limit.try_acquire(1).unwrap(), 43);
            assert_eq!(limit.wait(1), at(free) - at(now), "{limit}");
            time.set(at(free));
            assert_eq!(limit.available(), 7, "{limit}");
        }
    }
}

#[test]
fn a_change_of_zone_or_period_carries_what_was_used_into_the_current_window() {
    let now = "2026-06-10T06+02";
    for (text, left, end) in [
        ("20/day zone Europe/Berlin", 14, "2026-06-11T00+02"),
        ("10/day zone America/Chicago", 4, "2026-06-10T00-05"),
        ("10/day zone America/Halifax", 4, "2026-06-11T00-03"),
        ("10/day zone Asia/Tokyo", 4, "2026-06-11T00+09"),
        ("1000000000000/month", 999_999_999_994, "2026-07-01T00Z"),
    ] {
        for (limit, time) in each_way_at("10/day zone Europe/Berlin", "2026-06-10T01+02") {
            let grant = limit.try_acquire(2).unwrap();
            limit.try_acquire(4).unwrap();
            time.set(at(now));
            limit.set_policy(&format!("calendar_window {text}"));
            assert_eq!(
                (limit.available(), limit.reset_after()),
                (left, at(end) - at(now)),
                "{limit}"
            );
            limit.refund(grant);
            assert_eq!(limit.available(), left + 2, "{limit}");
            limit.set_policy("calendar_window 10/day zone Europe/Berlin");
            assert_eq!(
                (limit.available(), limit.wait(7)),
                (6, HOUR * 18),
                "{limit}"
            );
        }
    }
}

#[test]
fn an_evicted_key_stays_spent_until_its_own_midnight() {
    let [default, own] = ["Europe/Berlin", "America/Chicago"]
        .map(|zone| policy(&format!("calendar_window 10000/month zone {zone}")));
    let time = ManualClock::new();
    time.set(at("2026-06-10T00Z"));
    let keyed = KeyedLimiter::<u64>::with_clock(default, 4, time.clock()).unwrap();
    let key = |key: u64| match key % 2 {
        0 => keyed.key(&key),
        _ => keyed.key(&key).with_policy(own),
    };
    (0..2000).for_each(|number| _ = key(number).try_acquire(1).unwrap());
    assert!(keyed.overflowed_calls() > 1000);
    let is_new = |number| key(number).available() == 10_000;
    time.set(at("2026-07-01T00+02") - NANO);
    assert!(!(0..2000).any(is_new));
    time.set(at("2026-07-01T00-05") - NANO);
    assert!(!(1..2000).step_by(2).any(is_new));
    time.advance(NANO);
    assert!((0..2000).all(is_new));
}

#[test]
fn reservations_reach_a_year_ahead_and_a_step_back_gains_nothing() {
    for (period, windows) in [("day", 367), ("week", 53), ("month", 13), ("year", 2)] {
        for (limit, time) in each_way_at(&format!("1/{period}"), "2027-02-01T00Z") {
            let grants = std::iter::from_fn(|| limit.reserve(1, Duration::MAX).ok());
            assert_eq!(grants.count(), windows, "{limit}");
            time.set(time.now() - SECOND * 10);
            assert_eq!(limit.available(), 0, "{limit}");
        }
    }
}

#[test]
fn the_last_clock_reading_and_the_largest_debt_still_limit() {
    for (limit, time) in each_way_at("3/year zone Europe/Berlin", "2027-01-01T00Z") {
        time.set(Duration::MAX);
        limit.settle(limit.try_acquire(1).unwrap(), u64::MAX);
        assert!(limit.try_acquire(1).is_err(), "{limit}");
    }
}

#[test]
fn the_default_clock_is_the_wall_clock() {
    let limiter = Limiter::new(policy("calendar_window 1/day zone Asia/Kolkata"));
    let left = limiter.try_acquire(1).unwrap().reset_after();
    let end = SystemTime::UNIX_EPOCH.elapsed().unwrap() + left + HOUR * 11 / 2;
    assert!((end.as_secs() + 60) % DAY.as_secs() < 120, "{end:?}");
}

#[test]
fn a_limiter_that_starts_without_a_rate_has_the_real_calendar() {
    let yearly = support::policy("calendar_window 5/year zone Asia/Tokyo");
    let late = tickgate::Limiter::new(tickgate::Policy::blocked());
    late.set_policy(yearly).unwrap();
    let [late, early] = [late, tickgate::Limiter::new(yearly)]
        .map(|limiter| limiter.try_acquire(1).unwrap().reset_after());
    assert!(late.abs_diff(early).as_secs() < 60, "{late:?}, {early:?}");
}
