//! `Limiter`: against its peers, and each algorithm against the token bucket.

use std::cell::Cell;
use std::time::Duration;

use tickgate::{Clock, Limiter, ManualClock};

use super::peers::{self, MutexBucket, MutexLog};
use super::{Contender, Load, Work, algorithm, limiter, thread_counts};

/// Each admits 10⁹ a second, more than any machine asks for.
pub const AMPLE: [&str; 6] = [
    "token_bucket 1000000000/s",
    "fixed_window 1000000000/s",
    "aligned_window 1000000000/s",
    "sliding_window 1000000/ms",
    "sliced_window 1000000000/s",
    "sliding_log 1000000/ms",
];

const SPENT: [&str; 7] = [
    "token_bucket 100/366d",
    "leaky_bucket 100/366d",
    "fixed_window 100/366d",
    "aligned_window 100/366d",
    "sliding_window 100/366d",
    "sliced_window 100/366d",
    "sliding_log 100/366d",
];

pub fn ours(load: Load, name: &str, build: impl FnOnce() -> Limiter + Send + 'static) -> Contender {
    load.contender(name, build, |limiter, _, _| limiter.try_acquire(1).is_ok())
}

pub fn spent(text: &str) -> Limiter {
    let limiter = limiter(text);
    while limiter.try_acquire(1).is_ok() {}
    limiter
}

pub fn works() -> Vec<Work> {
    let mut works: Vec<_> = thread_counts().flat_map(on_real_clock).collect();
    works.extend([entry_for_each_call(), whole_log_expires(), neighbours()]);
    works
}

fn on_real_clock(threads: usize) -> [Work; 4] {
    let (admit, refuse) = (Load::admit(threads), Load::refuse(threads));
    let mutex_log = |load: Load, amount, period| {
        let build = move || {
            let log = MutexLog::new(amount, period, Clock::monotonic());
            log.try_acquire();
            log
        };
        load.contender("Mutex<VecDeque>", build, |log, _, _| log.try_acquire())
    };
    // On its own `try_acquire` passes only an empty leaky bucket, so this one queues.
    let leaky = admit.contender(
        "leaky_bucket",
        || limiter("leaky_bucket 1000000000/s"),
        |limiter, _, _| limiter.reserve(1, Duration::from_secs(1)).is_ok(),
    );
    [
        admit.work(
            "peers admit",
            [
                admit.contender(
                    "governor",
                    || peers::governor(1_000_000_000),
                    |peer, _, _| peer.check().is_ok(),
                ),
                ours(admit, "tickgate", || limiter(AMPLE[0])),
                admit.contender(
                    "tickgate, reading remaining",
                    || limiter(AMPLE[0]),
                    |limiter, _, _| {
                        limiter
                            .try_acquire(1)
                            .is_ok_and(|grant| grant.remaining() > 0)
                    },
                ),
                admit.contender(
                    "ratelimit",
                    || peers::ratelimit(1_000_000_000),
                    |peer, _, _| peer.try_wait().is_ok(),
                ),
                admit.contender(
                    "Mutex",
                    || MutexBucket::new(1e9),
                    |peer, _, _| peer.try_acquire(),
                ),
            ],
        ),
        refuse.work(
            "peers refuse",
            [
                refuse.contender("governor", peers::spent_governor, |peer, _, _| {
                    peer.check().is_ok()
                }),
                ours(refuse, "tickgate", || spent(SPENT[0])),
                refuse.contender(
                    "tickgate, reading retry_after",
                    || spent(SPENT[0]),
                    |limiter, _, _| {
                        limiter.try_acquire(1).err().is_none_or(|denied| {
                            denied.retry_after() < Some(Duration::from_secs(1))
                        })
                    },
                ),
                refuse.contender("ratelimit", peers::spent_ratelimit, |peer, _, _| {
                    peer.try_wait().is_ok()
                }),
                refuse.contender(
                    "Mutex",
                    || MutexBucket::new(0.0),
                    |peer, _, _| peer.try_acquire(),
                ),
            ],
        ),
        admit.work(
            "algorithms admit",
            AMPLE
                .map(|text| ours(admit, algorithm(text), || limiter(text)))
                .into_iter()
                .chain([leaky, mutex_log(admit, 1_000_000, Duration::from_millis(1))]),
        ),
        refuse.work(
            "algorithms refuse",
            SPENT
                .map(|text| ours(refuse, algorithm(text), || spent(text)))
                .into_iter()
                .chain([mutex_log(refuse, 1, Duration::from_secs(86_400))]),
        ),
    ]
}

/// Costs a real clock read, but moves on by `step` each time.
fn stepping_clock(step: Duration) -> Clock {
    thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });
    let real = Clock::monotonic();
    Clock::from_fn(move || {
        // Each run has a new thread, which starts far beyond where the last one got to.
        let start = real.now().saturating_mul(10_000);
        NOW.set(if NOW.get().is_zero() {
            start
        } else {
            NOW.get() + step
        });
        NOW.get()
    })
}

/// The log's dearer admit, which no real clock lets a benchmark repeat fast enough.
fn entry_for_each_call() -> Work {
    let load = Load::admit(1);
    let clock = || stepping_clock(Duration::from_micros(10));
    let texts = [
        "token_bucket 100/ms",
        "sliding_log 100/ms",
        "sliding_log 10000/100ms",
    ];
    let contenders = texts.map(|text| {
        ours(load, text, move || {
            Limiter::with_clock(text.parse().unwrap(), clock())
        })
    });
    let build = move || MutexLog::new(10_000, Duration::from_millis(100), clock());
    let mutex = load.contender("Mutex<VecDeque>", build, |log, _, _| log.try_acquire());
    load.work(
        "log entry for each call",
        contenders.into_iter().chain([mutex]),
    )
}

/// The log's dearest call: every entry has expired since the last one, so it must search.
fn whole_log_expires() -> Work {
    let load = Load::admit(1);
    let contender = |amount: u64| {
        let build = move || {
            let time = ManualClock::new();
            let limiter = Limiter::with_clock(
                format!("sliding_log {amount}/s").parse().unwrap(),
                time.clock(),
            );
            while limiter.try_acquire(1).is_ok() && time.now() < Duration::from_secs(2) {
                time.advance(Duration::from_secs(1) / amount as u32);
            }
            time.advance(Duration::from_secs(1));
            limiter
        };
        load.contender(&format!("{amount} permits"), build, move |log, _, _| {
            log.available() == amount
        })
    };
    load.work(
        "whole log expired",
        [10, 1000, 10_000, 1_000_000].map(contender),
    )
}

fn neighbours() -> Work {
    let threads = thread_counts().last().unwrap();
    let array = move || (0..threads).map(|_| limiter(AMPLE[0])).collect::<Vec<_>>();
    let own = |array: &Vec<Limiter>, thread: usize, _| array[thread].try_acquire(1).is_ok();
    let apart = move || {
        (0..threads * 8)
            .map(|_| limiter(AMPLE[0]))
            .collect::<Vec<_>>()
    };
    let load = Load::admit(threads);
    load.work(
        "neighbours in an array",
        [
            Load::admit(1).contender("one thread alone", array, own),
            load.contender("next to each other", array, own),
            load.contender("eight apart", apart, move |array, thread, call| {
                own(array, thread * 8, call)
            }),
        ],
    )
}
