//! The Redis limiter gives the answers of the model and of the local limiter. Run these with
//! `--ignored`.
#![cfg(feature = "redis")]

mod redis_server;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::mem::discriminant;
use std::pin::Pin;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use redis_server::{Server, dial_cluster};
use support::account::Account;
use support::cases::answer;
use support::model::{Model, Shape};
use support::policies::{cost, every_algorithm, in_exact_range, in_whole_range, pause, up_to};
use support::{DAY, MS, SECOND, policy};
use tickgate::redis::{RedisConcurrencyLimiter, RedisConnection, RedisLimiter, all};
use tickgate::{Denied, Grant, KeyedLimiter, ManualClock, Policy, Reason};
use tokio::time::timeout;

/// A busy machine does not miss this.
const DEADLINE: Duration = Duration::from_secs(20);
const HOUR: Duration = Duration::from_secs(3600);
/// The start of Friday 15 January 2027, in UTC.
const START: Duration = Duration::from_secs(1_799_971_200);

/// A server or a cluster, and the manual clock of its limiters.
struct Site {
    servers: Vec<Server>,
    connection: RedisConnection,
    time: ManualClock,
}

impl Site {
    fn new() -> Self {
        let server = Server::new();
        let connection = RedisConnection::open(&server.url()).unwrap();
        Self::on(vec![server], connection)
    }

    fn cluster() -> Self {
        let nodes = Server::cluster();
        let connection = dial_cluster(nodes[0].url());
        Self::on(nodes.into(), connection)
    }

    fn on(servers: Vec<Server>, connection: RedisConnection) -> Self {
        let time = ManualClock::new();
        time.set(START);
        Self {
            servers,
            connection,
            time,
        }
    }

    fn on_server_clock(&self, name: &str, text: &str) -> RedisLimiter {
        RedisLimiter::new(&self.connection, name, policy(text), 1)
            .unwrap_or_else(|error| panic!("{text}: {error}"))
            .with_deadline(DEADLINE)
    }

    fn limiter(&self, name: &str, text: &str) -> RedisLimiter {
        self.on_server_clock(name, text)
            .with_clock(self.time.clock())
    }

    /// A limiter under a new name and a local one, with the clock put back to the start.
    fn twins(&self, seed: u64, text: &str) -> (RedisLimiter, KeyedLimiter<str>) {
        self.time.set(START);
        let local = KeyedLimiter::with_clock(policy(text), 16, self.time.clock()).unwrap();
        (self.limiter(&format!("{seed} {text}"), text), local)
    }

    /// How many script calls the server has had.
    fn script_calls(&self) -> u64 {
        let stats: String = self.servers[0].run(&["INFO", "commandstats"]);
        let calls = |line: &str| line.split(['=', ',']).nth(1)?.parse::<u64>().ok();
        let scripts = stats.lines().filter(|line| line.contains("cmdstat_eval"));
        scripts.filter_map(calls).sum()
    }
}

async fn passes(limiter: &RedisLimiter, calls: u64) -> u64 {
    let mut passed = 0;
    for _ in 0..calls {
        passed += u64::from(limiter.try_acquire("key", 1).await.is_ok());
    }
    passed
}

async fn available(limiter: &RedisLimiter) -> u64 {
    limiter.available("key").await.unwrap()
}

async fn reset_after(limiter: &RedisLimiter) -> Duration {
    limiter.peek("key", 0).await.unwrap().reset_after()
}

/// Rounded up, as the server's answers are.
fn micros(time: Duration) -> u128 {
    time.as_nanos().div_ceil(1000)
}

fn in_micros(answer: support::cases::Answer) -> Result<u128, Option<u128>> {
    answer.map(micros).map_err(|wait| wait.map(micros))
}

/// Everything that a decision tells, with times in microseconds.
#[derive(Debug, PartialEq)]
struct Told {
    /// The cost and the delay, or the reason and the wait.
    outcome: Result<(u64, u128), (Reason, Option<u128>)>,
    remaining: u64,
    reset_after: u128,
}

impl Told {
    /// Takes the other's wait and time until new, where those are within `slack` of its own.
    fn rounded_to(mut self, other: &Self, slack: u128) -> Self {
        let round = |time: &mut u128, to: u128| {
            if time.abs_diff(to) <= slack {
                *time = to;
            }
        };
        round(&mut self.reset_after, other.reset_after);
        if let (Err((_, Some(wait))), Err((_, Some(to)))) = (&mut self.outcome, other.outcome) {
            round(wait, to);
        }
        self
    }
}

fn told(decision: &Result<Grant, Denied>) -> Told {
    match decision {
        Ok(grant) => Told {
            outcome: Ok((grant.cost(), micros(grant.delay()))),
            remaining: grant.remaining(),
            reset_after: micros(grant.reset_after()),
        },
        Err(denied) => Told {
            outcome: Err((denied.reason(), denied.retry_after().map(micros))),
            remaining: denied.remaining(),
            reset_after: micros(denied.reset_after()),
        },
    }
}

/// Whole milliseconds, from none to a few periods and mostly well under one.
fn idle(rng: &mut Rng, model: &Model) -> Duration {
    Duration::from_millis(pause(rng, model, MS).as_millis() as u64 / rng.u64(1..8))
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn settling_pauses_resets_and_new_amounts_leave_neither_more_nor_less_than_the_model() {
    let site = Site::new();
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let mut account = Account::new(in_exact_range(rng));
        let (limiter, _) = site.twins(seed, &account.model.text());
        let (is_bucket, mut grants) = (account.model.is_bucket(), Vec::new());
        account.advance(START);
        for step in 0..50 {
            let idle = idle(rng, &account.model);
            site.time.advance(idle);
            account.advance(idle);
            let context = format!("{}: seed {seed}, step {step}", account.model.text());
            match rng.u8(..24) {
                0 => {
                    let length = pause(rng, &account.model, MS);
                    limiter.pause_for("key", length).await.unwrap();
                    account.pause_for(length);
                }
                1 if rng.bool() => {
                    limiter.reset("key").await.unwrap();
                    account.reset();
                }
                2 => {
                    if !is_bucket {
                        account.model.amount = up_to(rng, 10_000);
                    }
                    let is_open = rng.bool();
                    let between = if is_open { "unlimited" } else { "blocked" };
                    limiter.set_policy(policy(between)).unwrap();
                    assert!(passes(&limiter, 1).await == 0 || is_open, "{context}");
                    limiter.set_policy(policy(&account.model.text())).unwrap();
                }
                3..11 if !grants.is_empty() => {
                    let (entry, grant): (_, Grant) = grants.swap_remove(rng.usize(..grants.len()));
                    let most = grant.cost() * (1 + u64::from(is_bucket));
                    let true_cost = rng.u64(..=most) * rng.u64(..2);
                    limiter.settle("key", grant, true_cost).await;
                    account.settle(entry, true_cost);
                }
                _ => {
                    let cost = up_to(rng, account.model.max_cost());
                    let grant = limiter.try_acquire("key", cost).await.ok();
                    assert_eq!(grant.is_some(), account.wait(cost).is_zero(), "{context}");
                    grants.extend(grant.map(|grant| (account.take(cost), grant)));
                }
            }
            if rng.bool() {
                let cost = up_to(rng, account.model.max_cost());
                let wait = answer(limiter.peek("key", cost).await).unwrap_or_else(Option::unwrap);
                assert_eq!(micros(wait), micros(account.wait(cost)), "{context}");
            }
        }
        assert_eq!(limiter.outage_calls(), 0);
    }
}

/// What a run does besides taking, looking, lowering, pausing and resetting.
#[derive(Clone, Copy, PartialEq)]
enum Mix {
    Reserving,
    Settling,
    Changing,
    OwnPolicies,
}

/// Periods and zones, each with its most days.
const CALENDARS: [(&str, u32); 4] = [
    ("day zone Europe/Berlin", 1),
    ("week zone Australia/Lord_Howe", 7),
    ("month zone America/St_Johns", 31),
    ("month", 31),
];

/// Another policy of the same algorithm.
fn changed(rng: &mut Rng, model: &Model) -> Model {
    let mut changed = model.clone();
    changed.amount = up_to(rng, (model.amount * 2).min(10_000));
    // Under a new period, the local limiter rounds these two to what its state can hold.
    let is_exact = !matches!(model.shape, Shape::Sliding | Shape::Sliced { .. });
    let (millis, is_retimed) = (model.period.as_millis() as u64, rng.bool() && is_exact);
    if is_retimed {
        changed.period =
            Duration::from_millis(rng.u64(millis / 3..=millis * 3).clamp(1000, 3_600_000));
    }
    match &mut changed.shape {
        Shape::Token { burst: size } | Shape::Leaky { capacity: size } => {
            *size = up_to(rng, 3 * changed.amount);
        }
        Shape::Calendar { text, .. } => {
            changed.period = model.period;
            if is_retimed {
                *text = rng.choice(CALENDARS).unwrap().0;
            }
        }
        _ => {}
    }
    changed
}

/// Makes the same calls on Redis and locally, and compares all that each answer tells.
async fn compare(site: &Site, seed: u64, rng: &mut Rng, mut model: Model, mix: Mix) {
    let (remote, local) = site.twins(seed, &model.text());
    let (mut grants, mut calls) = (Vec::<(Grant, Grant)>::new(), vec![model.text()]);
    // Each change rounds a bucket's debt up, here to a nanosecond and there to a microsecond.
    let mut slack = 0;
    let (default, mut own) = (model.clone(), None::<Policy>);
    for _ in 0..40 {
        site.time.advance(idle(rng, &model));
        let mut note = |call: String| calls.push(format!("{:?} {call}", site.time.now() - START));
        let choice = rng.u8(..24);
        if choice < 3 && matches!(mix, Mix::Changing | Mix::OwnPolicies) {
            model = changed(rng, &model);
            slack += u128::from(model.is_bucket());
            note(model.text());
            if mix == Mix::Changing {
                remote.set_policy(policy(&model.text())).unwrap();
                local.set_policy(policy(&model.text())).unwrap();
            } else {
                if choice == 0 {
                    model = default.clone();
                }
                own = (choice > 0).then(|| policy(&model.text()));
                note(format!("own policy: {}", own.is_some()));
            }
        }
        let (mut there, mut here) = (remote.key("key"), local.key("key"));
        if let Some(own) = own {
            (there, here) = (there.with_policy(own), here.with_policy(own));
        }
        // A change of the default reaches a key on Redis only with a call that costs something.
        let cost = cost(rng, &model).max((mix == Mix::Changing && choice < 3).into());
        let (got, expected) = match choice {
            3 => {
                let length = idle(rng, &model);
                note(format!("pause_for {length:?}"));
                there.pause_for(length).await.unwrap();
                here.pause_for(length);
                continue;
            }
            4 if rng.bool() => {
                note("reset".into());
                there.reset().await.unwrap();
                here.reset();
                continue;
            }
            5 => {
                note(format!("lower_to {cost}"));
                there.lower_to(cost).await.unwrap();
                here.lower_to(cost);
                continue;
            }
            6..12 if mix == Mix::Settling && !grants.is_empty() => {
                let index = rng.usize(..grants.len());
                let (one, other) = grants.remove(index);
                let most = [0, one.cost(), one.cost(), 3 * model.max_cost()][rng.usize(..4)];
                let true_cost = rng.u64(..=most);
                note(format!("settle {index} from {} to {true_cost}", one.cost()));
                there.settle(one, true_cost).await;
                here.settle(other, true_cost);
                continue;
            }
            6..12 if mix == Mix::Reserving => {
                let max_wait = pause(rng, &model, MS);
                note(format!("reserve {cost} {max_wait:?}"));
                let got = there.reserve(cost, max_wait).await;
                (got, here.reserve(cost, max_wait))
            }
            12..14 => {
                note(format!("take_up_to {cost}"));
                (there.take_up_to(cost).await, here.take_up_to(cost))
            }
            14..17 => {
                note(format!("peek {cost}"));
                let available = there.available().await.unwrap();
                assert_eq!(
                    available,
                    here.available(),
                    "seed {seed}: {}",
                    calls.join("\n")
                );
                (there.peek(cost).await, here.peek(cost))
            }
            _ => {
                note(format!("try_acquire {cost}"));
                (there.try_acquire(cost).await, here.try_acquire(cost))
            }
        };
        let wanted = told(&expected);
        let rounded = told(&got).rounded_to(&wanted, slack);
        assert_eq!(rounded, wanted, "seed {seed}: {}", calls.join("\n"));
        if got.is_err() {
            // This also ends a run of refusals, which would be repeated without asking the server.
            let available = there.available().await.unwrap();
            assert_eq!(
                available,
                here.available(),
                "seed {seed}: {}",
                calls.join("\n")
            );
        }
        let pair = got.ok().zip(expected.ok());
        grants.extend(pair.filter(|(grant, _)| grant.cost() > 0));
    }
    assert_eq!(remote.outage_calls(), 0);
}

async fn compare_every_algorithm(mix: Mix) {
    let site = Site::new();
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = in_exact_range(rng);
        // In a fast bucket, the microsecond that a change may round up by is whole permits.
        if matches!(mix, Mix::Changing | Mix::OwnPolicies) {
            model.period = model.period.max(SECOND * 10);
        }
        compare(&site, seed, rng, model, mix).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reservations_get_the_local_answers() {
    compare_every_algorithm(Mix::Reserving).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn settling_below_and_above_the_estimate_gets_the_local_answers() {
    compare_every_algorithm(Mix::Settling).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn changes_of_policy_get_the_local_answers() {
    compare_every_algorithm(Mix::Changing).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_keys_own_policies_get_the_local_answers() {
    compare_every_algorithm(Mix::OwnPolicies).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_change_that_is_at_once_undone_creates_no_permit() {
    let site = Site::new();
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let model = in_exact_range(rng);
        let other = std::iter::repeat_with(|| in_exact_range(rng))
            .find(|other| discriminant(&other.shape) == discriminant(&model.shape))
            .unwrap();
        let (limiter, _) = site.twins(seed, &model.text());
        for _ in 0..5 {
            site.time.advance(idle(rng, &model));
            _ = limiter.take_up_to("key", cost(rng, &model)).await;
        }
        let before = available(&limiter).await;
        for text in [other.text(), model.text()] {
            limiter.set_policy(policy(&text)).unwrap();
            // This takes nothing, and moves the key to the policy.
            limiter.lower_to("key", u64::MAX).await.unwrap();
        }
        let (after, texts) = (available(&limiter).await, [model.text(), other.text()]);
        assert!(after <= before, "{texts:?}: {before} became {after}");
    }
}

#[cfg(feature = "calendar")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn calendar_windows_get_the_local_answers() {
    let site = Site::new();
    let mixes = [
        Mix::Reserving,
        Mix::Settling,
        Mix::Changing,
        Mix::OwnPolicies,
    ];
    for seed in 0..48 {
        let rng = &mut Rng::with_seed(seed);
        let (text, days) = CALENDARS[seed as usize % 4];
        // Only the local limiter is asked, so the model needs no list of the windows.
        let shape = Shape::Calendar { text, starts: &[] };
        let model = Model::new(shape, up_to(rng, 10_000), DAY * days);
        compare(&site, seed, rng, model, mixes[seed as usize / 4 % 4]).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn logs_of_hundreds_of_entries_get_the_local_answers() {
    let site = Site::new();
    let texts = ["sliding_log 900/s", "sliced_window 900/s slices 1000"];
    for seed in 0..2 {
        let (rng, text) = (&mut Rng::with_seed(seed), texts[seed as usize % 2]);
        let (remote, local) = site.twins(seed, text);
        let mut grants = Vec::<(Grant, Grant)>::new();
        for step in 0..1500 {
            let idle = if step % 700 == 699 {
                600
            } else {
                rng.u32(1..3)
            };
            site.time.advance(MS * idle);
            let context = format!("{text}: seed {seed}, step {step}");
            if rng.u8(..6) == 0 && !grants.is_empty() {
                let back = up_to(rng, grants.len() as u64) as usize;
                let (one, other) = grants.remove(grants.len() - back);
                let true_cost = rng.u64(..one.cost());
                remote.settle("key", one, true_cost).await;
                local.settle("key", other, true_cost);
                let cost = rng.u64(1..=900);
                let (got, expected) = (remote.peek("key", cost).await, local.peek("key", cost));
                assert_eq!(answer(got), answer(expected), "{context}");
                assert_eq!(
                    available(&remote).await,
                    local.available("key"),
                    "{context}"
                );
                continue;
            }
            let (cost, max_wait) = (rng.u64(1..4), MS * 50 * rng.u32(..2));
            let got = remote.reserve("key", cost, max_wait).await;
            let expected = local.reserve("key", cost, max_wait);
            assert_eq!(told(&got).outcome, told(&expected).outcome, "{context}");
            grants.extend(got.ok().zip(expected.ok()));
        }
        remote.reset("key").await.unwrap();
        assert_eq!(available(&remote).await, 900);
        assert_eq!(remote.outage_calls(), 0);
    }
}

/// As [`Model::is_never_over`], for a bucket whose `uses` were each rounded up to a microsecond.
fn is_never_over(model: &Model, mut uses: Vec<(Duration, u64)>) -> bool {
    if !model.is_bucket() {
        return model.is_never_over();
    }
    let mut earlier = Model::new(model.shape, model.amount, model.period);
    earlier.lenience = 1000;
    uses.sort();
    uses.into_iter().all(|(start, cost)| {
        let fitted = earlier.passes(start, cost);
        earlier.record(start, cost);
        fitted
    })
}

/// A policy with room for a queue, and the largest cost to book under it.
fn with_queue(rng: &mut Rng) -> (Model, u64) {
    let mut model = in_exact_range(rng);
    let most = model.max_cost();
    if let Shape::Leaky { capacity } = &mut model.shape {
        *capacity *= 8;
    }
    (model, most)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cancelling_books_no_time_twice_and_a_window_or_log_loses_none() {
    let site = Site::new();
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let (mut model, most) = with_queue(rng);
        let (limiter, _) = site.twins(seed, &model.text());
        let (mut grants, mut uses) = (Vec::<(usize, Duration, Grant)>::new(), Vec::new());
        for step in 0..40 {
            site.time
                .advance(MS * (idle(rng, &model).as_millis() as u32 / 2));
            let now = site.time.now();
            // A bucket's late refund may be spent again, which the model does not allow for.
            grants.retain(|(_, start, _)| !model.is_bucket() || *start > now);
            if rng.u8(..5) < 2 && !grants.is_empty() {
                let (number, start, grant) = grants.swap_remove(rng.usize(..grants.len()));
                let true_cost = rng.u64(..grant.cost()) * u64::from(rng.u8(..3) == 0);
                limiter.settle("key", grant, true_cost).await;
                model.amend(number, true_cost);
                uses[number] = (start, true_cost);
                continue;
            }
            let cost = up_to(rng, most);
            let Ok(grant) = limiter.reserve("key", cost, DAY * 300).await else {
                continue;
            };
            let (delay, due) = (grant.delay(), model.clone().reserve(now, cost, DAY * 300));
            let is_right = match model.shape {
                Shape::Log | Shape::Sliced { .. } | Shape::Aligned => {
                    Ok(micros(delay)) == in_micros(due)
                }
                // Freed permits may be used before a reservation in the same window starts.
                Shape::Sliding => micros(delay) <= micros(due.unwrap()),
                _ => true,
            };
            let text = model.text();
            assert!(
                is_right,
                "{text}: seed {seed}, step {step}: {delay:?} for {due:?}"
            );
            // The server rounds a start up to a microsecond, which the model takes for a later use.
            let mut fitting = due.into_iter().chain([delay]);
            let start = now
                + fitting
                    .find(|exact| micros(*exact) == micros(delay))
                    .unwrap();
            grants.push((model.record(start, cost), start, grant));
            uses.push((start, cost));
        }
        assert!(is_never_over(&model, uses), "{}: seed {seed}", model.text());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn once_all_are_cancelled_in_any_order_it_is_as_if_none_had_been_made() {
    let site = Site::new();
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let (model, most) = with_queue(rng);
        let (limiter, twin) = site.twins(seed, &model.text());
        for round in 0..3 {
            let context = format!("{}: seed {seed}, round {round}", model.text());
            for _ in 0..rng.u8(..4) {
                site.time.advance(pause(rng, &model, MS));
                let cost = up_to(rng, most);
                let got = told(&limiter.reserve("key", cost, DAY).await);
                assert_eq!(got, told(&twin.reserve("key", cost, DAY)), "{context}");
            }
            let mut grants = Vec::new();
            for _ in 0..up_to(rng, 16) {
                grants.extend(limiter.reserve("key", up_to(rng, most), DAY * 300).await);
                if rng.u8(..3) == 0 && !grants.is_empty() {
                    let grant = grants.swap_remove(rng.usize(..grants.len()));
                    limiter.refund("key", grant).await;
                }
            }
            rng.shuffle(&mut grants);
            for grant in grants {
                limiter.refund("key", grant).await;
            }
            let cost = up_to(rng, most);
            let got = told(&limiter.peek("key", cost).await);
            assert_eq!(got, told(&twin.peek("key", cost)), "{context}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_token_bucket_returns_at_least_the_refund_less_what_is_booked_behind_and_at_most_the_refund()
 {
    let site = Site::new();
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        // A permit takes a millisecond, so the time until the bucket is full counts its debt.
        let burst = up_to(rng, 20);
        let (limiter, _) = site.twins(seed, &format!("1000/s burst {burst}"));
        let debt = async || reset_after(&limiter).await.as_millis() as u64;
        let (mut bookings, mut owed) = (Vec::<(Option<Grant>, u64)>::new(), 0);
        let mut surplus = 0;
        for step in 0..40 {
            let idle = MS * up_to(rng, burst) as u32 * u32::from(rng.u8(..4) == 0);
            site.time.advance(idle);
            let index = rng.usize(..=bookings.len());
            let Some(grant) = bookings.get_mut(index).and_then(|(grant, _)| grant.take()) else {
                let cost = up_to(rng, burst);
                bookings.push((limiter.reserve("key", cost, DAY).await.ok(), cost));
                continue;
            };
            let (amount, before) = (up_to(rng, grant.cost()), debt().await);
            let behind: u64 = bookings[index + 1..].iter().map(|(_, cost)| cost).sum();
            let true_cost = grant.cost() - amount;
            limiter.settle("key", grant, true_cost).await;
            owed += amount;
            let (back, least) = (
                before - debt().await,
                amount.saturating_sub(behind).min(before),
            );
            // What came back sooner than the rule asks may leave less room for a later refund.
            assert!(
                back + surplus >= least && back <= owed,
                "seed {seed}, step {step}: {back} of {amount} with {behind} behind"
            );
            (owed, surplus) = (owed - back, surplus + back - least);
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_grant_gives_nothing_to_another_key_or_limit() {
    let site = Site::new();
    for text in every_algorithm("5/h") {
        let [limiter, other] =
            ["one", "other"].map(|name| site.limiter(&format!("{name} {text}"), &text));
        let local = support::limiter(&text).0;
        limiter.try_acquire("key", 5).await.unwrap();
        for grant in [
            limiter.try_acquire("another", 5).await,
            other.try_acquire("key", 5).await,
            local.try_acquire(5),
        ] {
            limiter.refund("key", grant.unwrap()).await;
            assert_eq!(available(&limiter).await, 0, "{text}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn blocked_and_unlimited_get_the_local_answers_and_leave_what_was_used() {
    let site = Site::new();
    for text in every_algorithm("5/h") {
        let (remote, local) = site.twins(0, &text);
        remote.try_acquire("key", 3).await.unwrap();
        local.try_acquire("key", 3).unwrap();
        for plan in ["blocked", "unlimited", &text].map(policy) {
            let there = remote.key("key").with_policy(plan);
            let here = local.key("key").with_policy(plan);
            assert_eq!(there.available().await.unwrap(), here.available(), "{plan}");
            for cost in [0, 1, u64::MAX] {
                let got = [
                    there.peek(cost).await,
                    there.try_acquire(cost).await,
                    there.take_up_to(cost).await,
                ];
                let expected = [
                    here.peek(cost),
                    here.try_acquire(cost),
                    here.take_up_to(cost),
                ];
                let [got, expected] = [got, expected].map(|all| all.each_ref().map(told));
                assert_eq!(got, expected, "{text}: {cost} under {plan}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn policies_at_the_edges_of_the_range_admit_their_allowance_and_tell_a_true_wait() {
    let site = Site::new();
    let edges = [
        "token_bucket 70001/day",
        "token_bucket 1/366days burst 9",
        "token_bucket 1/31622399999999999ns burst 9",
        "token_bucket 100000000000/s burst 1000000000000",
        "token_bucket 999999999989/366days",
        "leaky_bucket 70001/day capacity 70001",
        "fixed_window 4294967295/1ms",
        "fixed_window 1/1000001ns",
        "aligned_window 1000000000000/366days",
        "sliding_window 1000000/366days",
        "sliced_window 4294967295/366days slices 1000",
        "sliding_log 1000000/366days",
    ];
    let random = (0..150).map(|seed| in_whole_range(&mut Rng::with_seed(seed)).text());
    for (seed, text) in (0..).zip(edges.map(String::from).into_iter().chain(random)) {
        let (remote, local) = site.twins(seed, &text);
        let most = local.available("key");
        assert_eq!(available(&remote).await, most, "{text}");
        let grant = remote.try_acquire("key", most).await.unwrap();
        assert_eq!(
            (grant.remaining(), available(&remote).await),
            (0, 0),
            "{text}"
        );
        remote.refund("key", grant).await;
        assert!(remote.try_acquire("key", most).await.is_ok(), "{text}");
        local.try_acquire("key", most).unwrap();

        let cost = up_to(&mut Rng::with_seed(seed), most);
        let [wait, expected] = [remote.peek("key", cost).await, local.peek("key", cost)]
            .map(|decision| decision.unwrap_err().retry_after().unwrap());
        // Outside the exact range, each may round by a thousandth of the period.
        let period = policy(&text).rate().unwrap().period();
        let mut slack = period / 500 + MS / 500 + expected / 100_000;
        // The server rounds a period up to a microsecond, which moves the multiples of it.
        let is_aligned = ["aligned", "sliding_window", "sliced"]
            .iter()
            .any(|name| text.starts_with(name));
        if is_aligned && !period.as_nanos().is_multiple_of(1000) {
            slack += period;
        }
        assert!(
            wait.abs_diff(expected) <= slack,
            "{text}: {wait:?} for {expected:?}"
        );
        site.time.advance(wait - MS / 1000);
        assert!(
            remote.peek("key", cost).await.is_err(),
            "{text}: {cost} before {wait:?}"
        );
        site.time.advance(MS / 1000);
        assert!(
            remote.try_acquire("key", cost).await.is_ok(),
            "{text}: {cost} after {wait:?}"
        );
        assert_eq!(remote.outage_calls(), 0, "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_deploy_with_another_amount_or_algorithm_keeps_what_was_used() {
    let site = Site::new();
    for (rate, left) in [("15/h", 0), ("30/h", 10)] {
        for old in every_algorithm("20/h") {
            for new in every_algorithm(rate) {
                let name = format!("{old} to {new}");
                site.time.set(START + HOUR / 6);
                site.limiter(&name, &old)
                    .try_acquire("key", 20)
                    .await
                    .unwrap();
                let limiter = site.limiter(&name, &new);
                // A leaky bucket admits nothing until it is empty.
                let left = if new.contains("leaky") { 0 } else { left };
                assert_eq!(passes(&limiter, left + 2).await, left, "{name}");
                site.time.advance(HOUR * 4);
                assert_eq!(
                    available(&limiter).await,
                    limiter.policy().max_cost(),
                    "{name}"
                );
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn old_and_new_instances_together_admit_no_more_than_the_looser_policy() {
    let site = Site::new();
    for old in every_algorithm("20/h") {
        for new in every_algorithm("15/h") {
            let (name, rng) = (format!("{old} and {new}"), &mut Rng::with_seed(0));
            site.time.set(START);
            let limiters = [&old, &new].map(|text| site.limiter(&name, text));
            let mut admitted = 0;
            // Of two algorithms neither is the looser. Together they may have one's allowance and
            // the other's refill, and the end of a window forgives what both have used.
            let is_mixed = old.split(' ').next() != new.split(' ').next();
            let looser = policy(if is_mixed { "token_bucket 20/h" } else { &old });
            for step in 0..if is_mixed { 30 } else { 90 } {
                site.time.set(START + HOUR / 30 * step);
                let limiter = &limiters[rng.usize(..2)];
                admitted += limiter
                    .take_up_to("key", 4)
                    .await
                    .map_or(0, |grant| grant.cost());
                let span = site.time.now() - START + MS;
                let most = looser.allowance(span);
                assert!(admitted <= most, "{name}: {admitted} in {span:?}");
            }
            assert!(admitted >= 15, "{name}: only {admitted}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_leased_limiter_keeps_what_was_used_when_its_instances_change() {
    let site = Site::new();
    let mut admitted = 0;
    for instances in [3, 7, 1, 100] {
        let limiter = RedisLimiter::new(&site.connection, "x", policy("1/h burst 3000"), instances);
        let leased = limiter.unwrap().with_deadline(DEADLINE).leased().unwrap();
        while leased.try_acquire(1).await.is_ok() {
            admitted += 1;
        }
        assert!(
            (2900..=3000).contains(&admitted),
            "{admitted} on {instances}"
        );
    }
}

/// Charges limits of every algorithm, on the sites in turn, together with one that runs out.
async fn assert_all_or_nothing(sites: &[&Site]) {
    let texts = every_algorithm("10/h");
    let sites = texts.iter().zip(sites.iter().cycle());
    let limiters: Vec<_> = sites.map(|(text, site)| site.limiter(text, text)).collect();
    for spent in 0..limiters.len() {
        let key = format!("key {spent}");
        let charges = || {
            limiters
                .iter()
                .map(|limiter| limiter.charge(&key, 4))
                .collect::<Vec<_>>()
        };
        let blocker = limiters[spent].try_acquire(&key, 7).await.unwrap();
        let wait = answer(limiters[spent].peek(&key, 4).await);
        let refused = all(charges()).try_acquire().await.unwrap_err();
        assert_eq!((refused.index(), Err(refused.retry_after())), (spent, wait));

        limiters[spent].refund(&key, blocker).await;
        let grants = all(charges()).try_acquire().await.unwrap();
        for (limiter, grant) in limiters.iter().zip(grants) {
            let left = if limiter.policy() == policy(&texts[1]) {
                0
            } else {
                6
            };
            assert_eq!(
                (grant.cost(), limiter.available(&key).await.unwrap()),
                (4, left)
            );
            limiter.refund(&key, grant).await;
            assert_eq!(
                (
                    limiter.available(&key).await.unwrap(),
                    limiter.outage_calls()
                ),
                (10, 0)
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn several_limits_are_charged_all_or_nothing_on_one_server() {
    assert_all_or_nothing(&[&Site::new()]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn several_limits_are_charged_all_or_nothing_across_servers() {
    assert_all_or_nothing(&[&Site::new(), &Site::new()]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn several_limits_are_charged_all_or_nothing_on_a_cluster() {
    assert_all_or_nothing(&[&Site::cluster()]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn several_limits_take_one_script_call_and_a_refusal_names_the_longest_wait() {
    let site = Site::new();
    let texts = [
        "sliding_log 1/min",
        "fixed_window 10/day",
        "token_bucket 2/h",
    ];
    let limiters = texts.map(|text| site.limiter(text, text));
    let take = async || {
        all(limiters.each_ref().map(|limiter| limiter.charge("key", 1)))
            .try_acquire()
            .await
    };
    take().await.unwrap();
    let before = site.script_calls();
    assert_eq!(take().await.unwrap_err().index(), 0);
    site.time.advance(SECOND * 60);
    take().await.unwrap();
    let refused = take().await.unwrap_err();
    assert_eq!(
        (refused.index(), refused.retry_after()),
        (2, Some(SECOND * 29 * 60))
    );
    assert_eq!(site.script_calls() - before, 3);
    assert_eq!(available(&limiters[1]).await, 8);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_is_named_twice_is_charged_the_sum_as_it_is_locally() {
    let site = Site::new();
    for text in every_algorithm("10/h") {
        let (remote, local) = site.twins(0, &text);
        for costs in [[6, 6], [3, 4], [2, 2], [0, 1], [u64::MAX, 2]] {
            let got = all(costs.map(|cost| remote.charge("key", cost)))
                .try_acquire()
                .await;
            let expected = tickgate::all(costs.map(|cost| local.charge("key", cost))).try_acquire();
            let [got, expected] = [got, expected.map(Vec::from)].map(|outcome| match outcome {
                Ok(grants) => Ok(grants.iter().map(Grant::cost).collect::<Vec<_>>()),
                Err(refused) => Err((refused.index(), refused.retry_after().map(micros))),
            });
            assert_eq!(got, expected, "{text}: {costs:?}");
            assert_eq!(
                available(&remote).await,
                local.available("key"),
                "{text}: {costs:?}"
            );
        }
    }
}

/// Lets `waiter` reach the server, and checks that it is still waiting.
async fn start<F: Future>(limiter: &RedisLimiter, waiter: F) -> Pin<Box<F>> {
    let mut waiter = Box::pin(waiter);
    for _ in 0..4 {
        assert!(futures::poll!(&mut waiter).is_pending());
        limiter.available("another").await.unwrap();
    }
    waiter
}

async fn soon<F: Future>(future: F) -> F::Output {
    timeout(DEADLINE, future)
        .await
        .expect("it was never served")
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiters_are_served_in_order_of_arrival() {
    let site = Site::new();
    join_all(every_algorithm("4/h").map(async |text| {
        let limiter = &site.limiter(&text, &text);
        limiter.try_acquire("key", 4).await.unwrap();
        let mut waiters = FuturesUnordered::new();
        for (index, cost) in [4, 1, 4, 1].into_iter().enumerate() {
            let waiter = async move { limiter.acquire("key", cost).await.map(|_| index) };
            waiters.push(start(limiter, waiter).await);
        }
        for index in 0..4 {
            limiter.reset("key").await.unwrap();
            assert_eq!(
                soon(waiters.next()).await.unwrap().unwrap(),
                index,
                "{text}"
            );
        }
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wait_that_is_too_long_or_endless_is_refused_at_once_and_costs_nothing() {
    let site = Site::new();
    for text in every_algorithm("5/h") {
        let limiter = site.limiter(&text, &text);
        let before = limiter.acquire("key", 5).await.unwrap().reset_after();
        let denied = soon(limiter.acquire_within("key", 5, HOUR / 2))
            .await
            .unwrap_err();
        assert!(denied.retry_after().is_some(), "{text}");
        let several = all([limiter.charge("another", 1), limiter.charge("key", 5)]);
        assert_eq!(
            soon(several.acquire_within(HOUR / 2))
                .await
                .unwrap_err()
                .index(),
            1
        );
        assert_eq!(
            answer(soon(limiter.acquire("key", 6)).await),
            Err(None),
            "{text}"
        );
        assert_eq!(reset_after(&limiter).await, before, "{text}");
        assert_eq!(limiter.available("another").await.unwrap(), 5, "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_waiter_that_is_dropped_takes_nothing_and_holds_nobody_up() {
    let site = Site::new();
    for text in every_algorithm("5/h") {
        let limiter = site.limiter(&text, &text);
        let grant = limiter.try_acquire("key", 5).await.unwrap();
        let first = start(&limiter, limiter.acquire("key", 5)).await;
        let second = start(&limiter, limiter.acquire("key", 5)).await;
        drop(first);
        limiter.refund("key", grant).await;
        assert_eq!(soon(second).await.unwrap().cost(), 5, "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_reset_on_another_instance_lets_a_waiter_through() {
    let site = Site::new();
    join_all(every_algorithm("5/h").map(async |text| {
        let [limiter, other] = [(); 2].map(|()| site.limiter(&text, &text));
        limiter.try_acquire("key", 5).await.unwrap();
        let waiter = start(&limiter, limiter.acquire("key", 5)).await;
        other.reset("key").await.unwrap();
        soon(waiter).await.unwrap();
        assert_eq!(available(&other).await, 0, "{text}");
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_pause_holds_back_a_waiter_who_has_already_reserved() {
    let site = Site::new();
    let [limiter, other] = [(); 2].map(|()| site.limiter("x", "sliding_log 1/h"));
    limiter.try_acquire("key", 1).await.unwrap();
    let mut waiter = start(&limiter, limiter.acquire("key", 1)).await;
    // The other instance overtakes the waiter, which then reserves the next permit.
    site.time.advance(HOUR * 2);
    other.try_acquire("key", 1).await.unwrap();
    soon(async {
        while reset_after(&other).await < HOUR * 2 {
            assert!(timeout(MS * 10, &mut waiter).await.is_err());
        }
    })
    .await;
    other.pause_for("key", HOUR * 3).await.unwrap();
    let before = site.script_calls();
    // It looks, cancels its reservation, and is refused for as long as the pause lasts.
    while site.script_calls() < before + 3 {
        assert!(timeout(MS * 50, &mut waiter).await.is_err());
    }
    site.time.advance(HOUR * 3);
    soon(waiter).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_large_cost_is_not_starved_by_small_ones_on_another_instance() {
    let site = Site::new();
    for text in [
        "token_bucket 20/100ms",
        "sliding_log 20/100ms",
        "sliding_window 20/100ms",
    ] {
        let [large, small] = [(); 2].map(|()| site.on_server_clock(text, text));
        small.try_acquire("key", 20).await.unwrap();
        let nibble = async {
            loop {
                small.acquire("key", 1).await.unwrap();
            }
        };
        tokio::select! {
            biased;
            () = nibble => {}
            grant = soon(large.acquire("key", 20)) => assert_eq!(grant.unwrap().cost(), 20),
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wait_for_several_limits_charges_each_once() {
    let site = Site::new();
    let (fast, slow) = (
        site.on_server_clock("fast", "1/20ms"),
        site.on_server_clock("slow", "sliding_log 9/h"),
    );
    for _ in 0..4 {
        soon(all([slow.charge("key", 2), fast.charge("key", 1)]).acquire())
            .await
            .unwrap();
    }
    assert_eq!(available(&slow).await, 1);
}

fn slots(connection: &RedisConnection, limit: u32) -> RedisConcurrencyLimiter {
    RedisConcurrencyLimiter::new(connection, "slots", limit, 1)
        .unwrap()
        .with_deadline(DEADLINE)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn instances_share_the_places_and_a_dropped_permit_frees_its_own() {
    let site = Site::new();
    let [one, other] = [(); 2].map(|()| slots(&site.connection, 3).with_lease(HOUR));
    let tries = join_all((0..10).map(|index| [&one, &other][index % 2].try_acquire("key"))).await;
    let mut permits: Vec<_> = tries.into_iter().flatten().collect();
    assert_eq!((permits.len(), one.in_flight("key").await.unwrap()), (3, 3));
    let denied = other.acquire_within("key", MS * 20).await.unwrap_err();
    assert_eq!(denied.reason(), Reason::TooManyInFlight);
    assert!(other.try_acquire("another").await.is_ok());

    permits.pop();
    permits.push(other.acquire_within("key", DEADLINE).await.unwrap());
    permits.push(
        one.key("key")
            .with_limit(4)
            .unwrap()
            .try_acquire()
            .await
            .unwrap(),
    );
    assert_eq!(other.in_flight("key").await.unwrap(), 4);
}

#[test]
#[ignore = "needs redis-server"]
fn a_place_is_renewed_while_it_is_held_and_expires_when_its_instance_dies() {
    let server = Server::new();
    let instance = || {
        let slots = slots(&RedisConnection::open(&server.url()).unwrap(), 1);
        (
            tokio::runtime::Runtime::new().unwrap(),
            slots.with_lease(SECOND),
        )
    };
    let [(doomed, holder), (runtime, other)] = [instance(), instance()];
    let permit = doomed.block_on(holder.try_acquire("key")).unwrap();
    assert!(
        runtime
            .block_on(other.acquire_within("key", MS * 2200))
            .is_err()
    );
    drop(doomed);
    std::mem::forget(permit);
    assert!(
        runtime
            .block_on(other.acquire_within("key", DEADLINE))
            .is_ok()
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn under_a_hundredth_of_a_flood_on_a_spent_key_reaches_the_server() {
    let site = Site::new();
    let limiter = site.limiter("x", "sliding_log 5/h");
    assert_eq!(passes(&limiter, 5).await, 5);
    let before = site.script_calls();
    assert_eq!(passes(&limiter, 20_000).await, 0);
    assert!(site.script_calls() - before < 200);
    limiter.reset("key").await.unwrap();
    assert_eq!(passes(&limiter, 9).await, 5);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn concurrent_calls_share_script_calls_and_each_gets_its_own_answer() {
    let site = Site::new();
    for text in every_algorithm("50/h") {
        let (remote, local) = site.twins(0, &text);
        let calls: Vec<_> = (0..320)
            .map(|index| (format!("{}", index % 7), 1 + index % 3))
            .collect();
        let before = site.script_calls();
        let got = join_all(
            calls
                .iter()
                .map(|(key, cost)| remote.try_acquire(key, *cost)),
        )
        .await;
        assert!(site.script_calls() - before <= 32, "{text}");
        for ((key, cost), got) in calls.iter().zip(got) {
            assert_eq!(told(&got), told(&local.try_acquire(key, *cost)), "{text}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_huge_true_cost_shuts_the_key_for_about_a_year() {
    let site = Site::new();
    for rate in ["3/h", "7/h", "1000/h"] {
        for text in every_algorithm(rate) {
            for seed in 0..4 {
                let (limiter, _) = site.twins(seed, &text);
                let true_cost = Rng::with_seed(seed).u64(1 << 55..);
                let grant = limiter.try_acquire("key", 1).await.unwrap();
                limiter.settle("key", grant, true_cost).await;
                let wait = answer(limiter.peek("key", 1).await).unwrap_err().unwrap();
                assert!((DAY * 365..DAY * 370).contains(&wait), "{text}: {wait:?}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_limiters_of_one_name_are_charged_all_or_nothing() {
    let site = Site::new();
    let limiters = [(); 2].map(|()| site.limiter("x", "sliding_log 10/h"));
    let take = |cost| all(limiters.each_ref().map(|one| one.charge("key", cost))).try_acquire();
    assert!(take(6).await.is_err());
    assert_eq!(available(&limiters[0]).await, 10);
    assert!(take(4).await.is_ok());
    assert_eq!(available(&limiters[0]).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_waiter_that_overflows_a_leaky_bucket_waits_for_room() {
    let site = Site::new();
    let limiter = site.limiter("x", "leaky_bucket 200/s capacity 2");
    limiter.try_acquire("key", 2).await.unwrap();
    let brief = start(&limiter, limiter.acquire_within("key", 2, MS * 15)).await;
    site.time.advance(MS * 10);
    soon(brief).await.unwrap();

    // Another caller overtakes this one, which then cannot reserve either.
    let mut overtaken = start(&limiter, limiter.acquire("key", 2)).await;
    site.time.advance(SECOND);
    limiter.try_acquire("key", 2).await.unwrap();
    assert!(timeout(MS * 50, &mut overtaken).await.is_err());
    site.time.advance(SECOND);
    soon(overtaken).await.unwrap();
}
