//! What throughput hides: how long single calls take under contention, and who gets to make them.
//! An argument picks the works whose names contain it.

#[allow(dead_code, reason = "only the threads and the peers are used here")]
mod works;

use std::hash::RandomState;
use std::time::Duration;

use governor::Quota;
use tickgate::{Clock, KeyedLimiter};
use works::peers::{self, Foldhash, keyed_governor};
use works::{limiter, on_threads, thread_counts};

const ROUNDS: usize = 15;
const RUN: Duration = Duration::from_millis(50);
const SLOW_NANOS: u32 = 20_000;

/// Makes the call of that number, and tells whether it passed.
type Admit<'a> = &'a (dyn Fn(usize) -> bool + Sync);

/// One run. Each call's time includes one clock read.
struct Run {
    /// p50, p99, p99.9, p99.99 and the slowest call, in nanoseconds.
    quantiles: [u32; 5],
    calls: usize,
    slow_calls: usize,
    /// The least-served thread's percentage of a fair share.
    share: usize,
}

fn measure(threads: usize, admit: Admit<'_>) -> Run {
    let clock = &Clock::monotonic();
    let (_, timed) = on_threads(threads, |_| {
        let mut nanos = vec![1; RUN.as_nanos() as usize / 10];
        move || {
            let (mut last, mut calls) = (clock.now(), 0);
            let end = last + RUN;
            while last < end && calls < nanos.len() {
                assert!(admit(calls));
                let now = clock.now();
                nanos[calls] = now.saturating_sub(last).as_nanos() as u32;
                (last, calls) = (now, calls + 1);
            }
            nanos.truncate(calls);
            nanos
        }
    });
    // Shares come from a run with no timing between the calls, which would thin the contention.
    let (_, counts) = on_threads(threads, |_| {
        || {
            let (end, mut calls) = (clock.now() + RUN, 0);
            while clock.now() < end {
                calls += (calls..calls + 256).filter(|&call| admit(call)).count();
            }
            calls
        }
    });
    let mut all = timed.concat();
    all.sort_unstable();
    let at = |quantile: f64| all[((all.len() - 1) as f64 * quantile) as usize];
    Run {
        quantiles: [0.5, 0.99, 0.999, 0.9999, 1.0].map(at),
        calls: all.len(),
        slow_calls: all.iter().filter(|&&nanos| nanos > SLOW_NANOS).count(),
        share: 100 * threads * counts.iter().min().unwrap() / counts.iter().sum::<usize>(),
    }
}

fn sorted<T: Ord>(runs: &[Run], figure: impl Fn(&Run) -> T) -> Vec<T> {
    let mut values: Vec<_> = runs.iter().map(figure).collect();
    values.sort_unstable();
    values
}

/// Prints the median run's figures. Slow calls are rare, so they are counted over all runs.
fn report(work: &str, contenders: &[(&str, Admit<'_>)]) {
    if !work.contains(&works::filter()) {
        return;
    }
    for threads in thread_counts().skip(1) {
        let mut runs: Vec<Vec<Run>> = contenders.iter().map(|_| Vec::new()).collect();
        for _ in 0..ROUNDS {
            for (runs, (_, admit)) in runs.iter_mut().zip(contenders) {
                runs.push(measure(threads, admit));
            }
        }
        println!("\n{work}, {threads} threads");
        println!(
            "{:<22}      p50      p99    p99.9   p99.99  slowest  share %  (worst)  over 20 µs in a million",
            "  ns"
        );
        for (runs, (name, _)) in runs.iter().zip(contenders) {
            print!("  {name:<20}");
            for column in 0..5 {
                print!(
                    "{:>9}",
                    sorted(runs, |run| run.quantiles[column])[ROUNDS / 2]
                );
            }
            let shares = sorted(runs, |run| run.share);
            let total = |figure: fn(&Run) -> usize| runs.iter().map(figure).sum::<usize>() as f64;
            let slow = 1e6 * total(|run| run.slow_calls) / total(|run| run.calls);
            println!("{:>9}{:>9}{slow:>9.1}", shares[ROUNDS / 2], shares[0]);
        }
    }
}

fn main() {
    let (ours, governor) = (limiter("1000000000/s"), peers::governor(1_000_000_000));
    report(
        "one limit",
        &[
            ("governor", &|_| governor.check().is_ok()),
            ("tickgate", &|_| ours.try_acquire(1).is_ok()),
        ],
    );
    for keys in [1000, 100_000] {
        let quota = Quota::per_second(1_000_000.try_into().unwrap());
        let governor = keyed_governor::<usize, RandomState>(quota);
        let on_foldhash = keyed_governor::<usize, Foldhash>(quota);
        let ours = KeyedLimiter::<usize>::new("1000000/s".parse().unwrap(), keys).unwrap();
        report(
            &format!("keyed, {keys} keys"),
            &[
                ("governor", &|call| {
                    governor.check_key(&(call % keys)).is_ok()
                }),
                ("governor, foldhash", &|call| {
                    on_foldhash.check_key(&(call % keys)).is_ok()
                }),
                ("tickgate", &|call| {
                    ours.try_acquire(&(call % keys), 1).is_ok()
                }),
            ],
        );
    }
}
