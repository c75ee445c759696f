//! Ten minutes on the real clock, with more threads than cores.
//!
//!     cargo test --test soak -- --ignored --nocapture
//!
//! `SOAK_SECONDS` sets another length, of 20 or more.
//!
//! Callers ask every limit for far more than it has, and give part of each grant back. Meanwhile an
//! operator floods the tables with new keys, changes policies, saves and restores. No limit may be
//! over its allowance in any span that the operator sees, and each must deliver 95% of its rate.
#![cfg(target_os = "linux")]

mod support;

use std::collections::VecDeque;
use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use support::policies::every_algorithm;
use support::{on_threads, policy};
use tickgate::{Clock, Grant, KeyedLimiter, Limiter, Policy, ShardedLimiter};

const LEAST_DELIVERED: f64 = 0.95;
/// Callers must want this many times what a limit has, or being over would not show.
const LEAST_DEMAND: f64 = 1.5;
const MAX_COST: u64 = 6;
const CAPACITY: usize = 16;
/// The operator's sleep between rounds.
const ROUND: Duration = Duration::from_millis(20);
/// Each sample is compared with this many before it, and with the start.
const SAMPLES: usize = 50;

/// What happens to a subject, besides the refunds, floods and saves that all of them get.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scenario {
    Steady,
    /// The default policy keeps changing between the high one, the low one and `blocked`.
    Changing,
    /// The limiters keep being replaced by new ones, which restore what the old ones saved.
    Restarting,
    /// There are restarts, and far more busy keys than the table holds, so they evict each other.
    /// Such a table may refuse early, so this scenario is only checked for being over.
    Crowded,
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Whole,
    Sharded,
    Key(u64),
    KeyWithPolicy(u64),
}

/// The policies of one algorithm.
#[derive(Clone, Copy)]
struct Policies {
    high: Policy,
    low: Policy,
    /// The one that some keys have as their own.
    own: Policy,
}

impl Policies {
    fn of_every_algorithm(rates: [&str; 3]) -> Vec<Self> {
        // A permit is held for up to a slice too long, which would cost 9% with the default ten.
        let [high, low, own] = rates.map(|rate| {
            every_algorithm(rate).map(|text| match text.starts_with("sliced") {
                true => policy(&format!("{text} slices 125")),
                false => policy(&text),
            })
        });
        Vec::from_iter((0..high.len()).map(|index| Self {
            high: high[index],
            low: low[index],
            own: own[index],
        }))
    }

    fn are(&self, algorithm: &str) -> bool {
        self.high.to_string().starts_with(algorithm)
    }
}

/// The limiters that can be saved.
struct Saved {
    whole: Limiter,
    keyed: KeyedLimiter<u64>,
}

impl Saved {
    fn new(policy: Policy) -> Self {
        Self {
            whole: Limiter::with_clock(policy, Clock::monotonic()),
            keyed: KeyedLimiter::with_clock(policy, CAPACITY, Clock::monotonic()).unwrap(),
        }
    }

    /// New limiters, restored from a save of these.
    fn copy(&self) -> Self {
        let (mut copy, mut whole, mut keyed) = (Self::new(self.whole.policy()), vec![], vec![]);
        self.whole.save(&mut whole).unwrap();
        self.keyed.save(&mut keyed).unwrap();
        copy.whole.restore(&whole[..]).unwrap();
        copy.keyed.restore(&keyed[..]).unwrap();
        copy
    }
}

/// One limit, and what its callers have had from it.
struct Account {
    target: Target,
    /// What callers would have kept if no call had been refused.
    wanted: AtomicU64,
    /// Permits taken and not given back, counted once their call is settled.
    kept: AtomicU64,
    /// The costs of the calls that have begun and are not yet counted in `kept`.
    pending: AtomicU64,
}

/// The limiters of one algorithm in one scenario.
struct Subject {
    policies: Policies,
    scenario: Scenario,
    /// A leaky bucket keeps its rate only for callers who queue.
    queues: bool,
    saved: RwLock<Saved>,
    sharded: ShardedLimiter,
    accounts: Vec<Account>,
}

impl Subject {
    fn new(policies: Policies, scenario: Scenario) -> Self {
        let keys = match scenario {
            Scenario::Crowded => 0..4 * CAPACITY as u64,
            _ => 0..4,
        };
        let keys = keys.map(|key| [Target::Key, Target::KeyWithPolicy][key as usize % 2](key));
        let account = |target| Account {
            target,
            wanted: AtomicU64::new(0),
            kept: AtomicU64::new(0),
            pending: AtomicU64::new(0),
        };
        Self {
            policies,
            scenario,
            queues: policies.are("leaky_bucket"),
            saved: RwLock::new(Saved::new(policies.high)),
            sharded: ShardedLimiter::with_clock(policies.high, Clock::monotonic()),
            accounts: keys
                .chain([Target::Whole, Target::Sharded])
                .map(account)
                .collect(),
        }
    }

    /// Makes a few calls, and settles each for a random part of its cost.
    fn call(&self, rng: &mut Rng) {
        let saved = self.saved.read().unwrap();
        // Other calls come between a grant and its refund. A leaky bucket is the exception, since
        // it takes back only what is at the end of its queue.
        let at_once = if self.queues { 1 } else { 6 };
        for _ in 0..24 / at_once {
            let calls = Vec::from_iter((0..at_once).map(|_| {
                let (account, cost) = (rng.choice(&self.accounts).unwrap(), rng.u64(1..=MAX_COST));
                account.pending.fetch_add(cost, SeqCst);
                (account, cost, self.take(&saved, account.target, cost))
            }));
            for (account, cost, grant) in calls {
                let true_cost = rng.u64(..=cost);
                account.wanted.fetch_add(true_cost, SeqCst);
                if let Some(grant) = grant {
                    let kept = Self::settle(&saved, account.target, grant, true_cost);
                    account.kept.fetch_add(kept, SeqCst);
                }
                account.pending.fetch_sub(cost, SeqCst);
            }
        }
    }

    fn take(&self, saved: &Saved, target: Target, cost: u64) -> Option<Grant> {
        let wait = if self.queues {
            Duration::MAX
        } else {
            Duration::ZERO
        };
        let answer = match target {
            Target::Whole => saved.whole.reserve(cost, wait),
            Target::Sharded => self.sharded.try_acquire(cost),
            Target::Key(key) => saved.keyed.reserve(&key, cost, wait),
            Target::KeyWithPolicy(key) => {
                let handle = saved.keyed.key(&key).with_policy(self.policies.own);
                handle.reserve(cost, wait)
            }
        };
        answer.ok()
    }

    /// Returns the permits that stay spent.
    fn settle(saved: &Saved, target: Target, grant: Grant, true_cost: u64) -> u64 {
        match target {
            Target::Sharded => return grant.cost(),
            Target::Whole if true_cost == 0 => saved.whole.refund(grant),
            Target::Whole => saved.whole.settle(grant, true_cost),
            Target::Key(key) | Target::KeyWithPolicy(key) => match true_cost {
                0 => saved.keyed.refund(&key, grant),
                _ => saved.keyed.settle(&key, grant, true_cost),
            },
        }
        true_cost
    }

    /// The most generous policy that the limit ever has.
    fn highest(&self, target: Target) -> Policy {
        match target {
            Target::KeyWithPolicy(_) => self.policies.own,
            _ => self.policies.high,
        }
    }
}

/// For each account, the most that calls begun before `time` can end up keeping.
struct Sample {
    time: Instant,
    most_kept: Vec<u64>,
}

/// Disturbs and checks one subject.
struct Operator<'a> {
    subject: &'a Subject,
    start: Sample,
    samples: VecDeque<Sample>,
    /// What the default policies have offered at their rates, up to `last_round`.
    offered: f64,
    last_round: Instant,
    evictions: u64,
    saves: u64,
}

impl<'a> Operator<'a> {
    fn new(subject: &'a Subject, start: Instant) -> Self {
        Self {
            subject,
            start: Sample {
                time: start,
                most_kept: vec![0; subject.accounts.len()],
            },
            samples: VecDeque::new(),
            offered: 0.0,
            last_round: start,
            evictions: 0,
            saves: 0,
        }
    }

    fn round(&mut self, rng: &mut Rng) {
        self.assert_never_over();
        let now = Instant::now();
        self.offered += at_its_rate(self.subject.sharded.policy(), now - self.last_round);
        self.last_round = now;
        if self.subject.scenario == Scenario::Changing {
            self.change_policy(rng);
        }
        match rng.u8(..30) {
            0 => self.save(),
            1..3 => self.flood(rng),
            _ => {}
        }
    }

    fn change_policy(&self, rng: &mut Rng) {
        let next = match rng.u8(..10) {
            0 => Policy::blocked(),
            1 => self.subject.policies.low,
            _ => self.subject.policies.high,
        };
        let saved = self.subject.saved.read().unwrap();
        saved.whole.set_policy(next).unwrap();
        saved.keyed.set_policy(next).unwrap();
        self.subject.sharded.set_policy(next).unwrap();
    }

    fn flood(&mut self, rng: &mut Rng) {
        let saved = self.subject.saved.read().unwrap();
        let before = saved.keyed.overflowed_calls();
        for _ in 0..5 * CAPACITY {
            let target = rng.choice([Target::Key, Target::KeyWithPolicy]).unwrap()(rng.u64(1000..));
            self.subject.take(&saved, target, rng.u64(1..=MAX_COST));
        }
        self.evictions += saved.keyed.overflowed_calls() - before;
    }

    /// Saves while the callers go on. A restart then stops them, so that its save misses nothing.
    fn save(&mut self) {
        self.subject.saved.read().unwrap().copy();
        if let Scenario::Restarting | Scenario::Crowded = self.subject.scenario {
            let mut saved = self.subject.saved.write().unwrap();
            *saved = saved.copy();
        }
        self.saves += 1;
    }

    /// Counts only calls that lie wholly within a span, so a stalled thread cannot fail this.
    fn assert_never_over(&mut self) {
        let (time, accounts) = (Instant::now(), &self.subject.accounts);
        // A call moves from `pending` to `kept`, so reading them in this order cannot miss it.
        let read = |account: &Account| (account.pending.load(SeqCst), account.kept.load(SeqCst));
        let counts = Vec::from_iter(accounts.iter().map(read));
        let end = Instant::now();
        for earlier in self.samples.iter().chain([&self.start]) {
            let span = end - earlier.time;
            for (index, Account { target, .. }) in accounts.iter().enumerate() {
                let kept = counts[index].1.saturating_sub(earlier.most_kept[index]);
                let policy = self.subject.highest(*target);
                assert!(
                    kept <= policy.allowance(span),
                    "{policy}, {:?}, {target:?}: {kept} permits in {span:?}",
                    self.subject.scenario
                );
            }
        }
        let most_kept = counts
            .iter()
            .map(|(pending, kept)| pending + kept)
            .collect();
        self.samples.push_front(Sample { time, most_kept });
        self.samples.truncate(SAMPLES);
    }

    /// The permits that a limit has had to give: its rate over the run, and a bucket's first burst.
    fn due(&self, target: Target) -> f64 {
        let policy = self.subject.highest(target);
        let refilled = match target {
            Target::KeyWithPolicy(_) => at_its_rate(policy, self.last_round - self.start.time),
            _ => self.offered,
        };
        match self.subject.policies.are("token_bucket") {
            true => refilled + policy.max_cost() as f64,
            false => refilled,
        }
    }

    /// Prints the figures of the subject's worst limits, and tells whether they pass.
    fn report(&self) -> bool {
        let Subject {
            policies,
            scenario,
            queues,
            accounts,
            ..
        } = self.subject;
        let (mut demand, mut delivered) = (f64::INFINITY, f64::INFINITY);
        for Account {
            target,
            wanted,
            kept,
            ..
        } in accounts
        {
            let share = |permits: &AtomicU64| permits.load(SeqCst) as f64 / self.due(*target);
            demand = demand.min(share(wanted));
            // A sharded limiter has no queue.
            if !(*queues && matches!(target, Target::Sharded)) {
                delivered = delivered.min(share(kept));
            }
        }
        let fault = if demand < LEAST_DEMAND {
            ": FAILED, since the machine is too busy to press the limits"
        } else if self.evictions == 0 || self.saves == 0 {
            ": FAILED, since there must be evictions and saves"
        } else if delivered < LEAST_DELIVERED && *scenario != Scenario::Crowded {
            ": FAILED, since too little was delivered"
        } else {
            ""
        };
        println!(
            "{}, {scenario:?}: {:.1}% delivered, {demand:.1}x wanted, {} evictions, {} saves{fault}",
            policies.high,
            100.0 * delivered,
            self.evictions,
            self.saves,
        );
        fault.is_empty()
    }
}

fn at_its_rate(policy: Policy, span: Duration) -> f64 {
    policy.rate().map_or(0.0, |rate| {
        rate.amount() as f64 * span.div_duration_f64(rate.period())
    })
}

fn resident_pages() -> u64 {
    let figures = std::fs::read_to_string("/proc/self/statm").unwrap();
    figures.split(' ').nth(1).unwrap().parse().unwrap()
}

fn subjects() -> Vec<Subject> {
    let mut roomy = Policies::of_every_algorithm(["100/500ms", "40/500ms", "300/s"]);
    // A sharded limiter leases permits only from a large burst.
    roomy.push(Policies {
        high: policy("400/s burst 10000"),
        low: policy("200/s burst 5000"),
        own: policy("300/s burst 100"),
    });
    // Each of many keys gets few calls, which only a low rate refuses.
    let crowded = Policies::of_every_algorithm(["10/500ms", "10/500ms", "30/s"]);
    let roomy = roomy.into_iter().flat_map(|policies| {
        [Scenario::Steady, Scenario::Changing, Scenario::Restarting]
            .map(|scenario| Subject::new(policies, scenario))
    });
    let crowded = crowded
        .into_iter()
        .map(|policies| Subject::new(policies, Scenario::Crowded));
    roomy.chain(crowded).collect()
}

fn operate(subjects: &[Subject], start: Instant, length: Duration) {
    let mut operators =
        Vec::from_iter(subjects.iter().map(|subject| Operator::new(subject, start)));
    let (mut rng, mut pages) = (Rng::with_seed(u64::MAX), Vec::new());
    while pages.len() < 10 {
        std::thread::sleep(ROUND);
        for operator in &mut operators {
            operator.round(&mut rng);
        }
        if start.elapsed() >= length / 10 * (pages.len() as u32 + 1) {
            pages.push(resident_pages());
        }
    }
    let failures = operators
        .iter()
        .filter(|operator| !operator.report())
        .count();
    println!("resident pages after each tenth of the run: {pages:?}");
    assert_eq!(failures, 0, "see the lines that say FAILED");
    assert!(
        pages.iter().all(|&later| later <= pages[3] * 5 / 4),
        "memory grew"
    );
}

#[test]
#[ignore = "takes ten minutes"]
fn limits_are_never_over_and_deliver_their_rate_in_flat_memory() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(600, |text| {
        text.parse().expect("SOAK_SECONDS is a whole number")
    });
    let subjects = subjects();
    let callers = 4 * std::thread::available_parallelism().unwrap().get();
    let start = Instant::now();
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| operate(&subjects, start, Duration::from_secs(seconds)));
        on_threads(callers, |thread| {
            let rng = &mut Rng::with_seed(thread as u64);
            while !operator.is_finished() {
                rng.choice(&subjects).unwrap().call(rng);
            }
        });
    });
}
