//! What refusals and errors say, and a key's handle.

mod support;

use std::error::Error as _;

use support::limits::every_limit;
use support::{MS, SECOND, policy};
use tickgate::{ErrorKind, KeyedLimiter, ManualClock, Policy, Reason};

#[test]
fn a_refusal_gives_its_reason_and_a_message_that_agrees() {
    for (limit, _time) in every_limit("10/s") {
        let refusal = |cost| {
            let denied = limit.try_acquire(cost).unwrap_err();
            (denied.reason(), denied.to_string())
        };
        let too_large = "the cost is more than the rate limit ever allows at once";
        limit.try_acquire(10).unwrap();
        let spent = format!("rate limit reached; retry after {:?}", limit.wait(1));
        assert_eq!(refusal(1), (Reason::Spent, spent), "{limit}");
        assert_eq!(refusal(11), (Reason::CostTooLarge, too_large.into()));

        limit.pause_for(SECOND * 5);
        let paused = "the rate limit is paused; retry after 5s";
        assert_eq!(refusal(1), (Reason::Paused, paused.into()), "{limit}");
        assert_eq!(refusal(11), (Reason::CostTooLarge, too_large.into()));

        limit.set_policy("blocked");
        let blocked = "the rate limit's policy is `blocked`";
        assert_eq!(refusal(1), (Reason::Blocked, blocked.into()), "{limit}");
    }
}

#[test]
fn a_limit_that_is_still_spent_after_its_pause_says_so() {
    for (limit, time) in every_limit("10/s") {
        limit.try_acquire(10).unwrap();
        limit.pause_for(MS);
        time.advance(MS);
        assert_eq!(
            limit.peek(1).unwrap_err().reason(),
            Reason::Spent,
            "{limit}"
        );
    }
}

#[test]
fn an_error_has_a_kind_and_a_source_only_if_another_error_caused_it() {
    let parse = |text: &str| text.parse::<Policy>().unwrap_err();
    let no_keys = KeyedLimiter::<u64>::new(policy("1/s"), 0).unwrap_err();
    for (error, kind, has_source) in [
        (parse("0/s"), ErrorKind::InvalidPolicy, false),
        (parse("10/3 fortnights"), ErrorKind::InvalidPolicy, true),
        (no_keys, ErrorKind::InvalidSetting, false),
    ] {
        assert_eq!(
            (error.kind(), error.source().is_some()),
            (kind, has_source),
            "{error}"
        );
    }
}

fn keyed(text: &str) -> KeyedLimiter<String> {
    KeyedLimiter::with_clock(policy(text), 10, ManualClock::new().clock()).unwrap()
}

#[test]
fn a_handle_outlives_its_key_and_shares_the_keys_limit_and_grants() {
    let keyed = keyed("10/s");
    let acme = keyed.key(&String::from("acme"));
    let (first, second) = (
        acme.try_acquire(3).unwrap(),
        keyed.try_acquire("acme", 4).unwrap(),
    );
    assert_eq!((acme.available(), keyed.available("other")), (3, 10));
    keyed.refund("acme", first);
    acme.settle(second, 1);
    assert_eq!(keyed.available("acme"), 9);
    keyed.set_policy(policy("20/s")).unwrap();
    assert_eq!((acme.policy(), acme.available()), (policy("20/s"), 19));
}

#[test]
fn a_keys_own_policy_of_another_algorithm_is_refused_and_takes_nothing() {
    let keyed = keyed("10/s");
    let acme = keyed.key("acme").with_policy(policy("sliding_log 5/s"));
    let denied = acme.try_acquire(1).unwrap_err();
    assert_eq!(
        (denied.reason(), denied.retry_after()),
        (Reason::WrongAlgorithm, None)
    );
    assert!(denied.to_string().contains("another algorithm"));
    assert_eq!(keyed.available("acme"), 10);
}
