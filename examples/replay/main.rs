//! Tries policies on recorded traffic.
//!
//!     cargo run --release --example replay -- examples/replay/boundary.csv \
//!         "fixed_window 100/s" "sliding_log 100/s" --plot boundary.svg

mod number;
mod plot;
mod table;
mod time;
mod trace;

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use tickgate::{KeyedLimiter, ManualClock, Policy};
use trace::{Columns, Request};

#[derive(Parser)]
#[command(about = "Tries policies on recorded traffic, with the clock at zero on the earliest row")]
struct Args {
    /// A CSV file in UTF-8, with a header row
    file: PathBuf,
    /// The policies to compare, such as "100/s burst 20" "sliding_log 100/s"
    #[arg(required = true)]
    policies: Vec<Policy>,
    #[command(flatten)]
    columns: Columns,
    /// Draw what was offered and admitted over time into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

/// What one policy made of the traffic.
struct Outcome<'a> {
    policy: Policy,
    admitted: Vec<&'a Request>,
}

impl<'a> Outcome<'a> {
    fn of(policy: Policy, requests: &'a [Request]) -> anyhow::Result<Self> {
        let time = ManualClock::new();
        let keys = requests
            .iter()
            .map(|request| request.key + 1)
            .max()
            .unwrap_or(1);
        let limiter = KeyedLimiter::<usize>::with_clock(policy, keys, time.clock())?;
        let passes = |request: &&Request| {
            time.set(request.time);
            limiter.try_acquire(&request.key, request.cost).is_ok()
        };
        let admitted = requests.iter().filter(passes).collect();
        Ok(Self { policy, admitted })
    }

    /// The most permits that one key was given in any span of that length.
    fn peak(&self, span: Duration) -> u128 {
        let (mut oldest, mut held, mut peak) = (0, HashMap::<usize, u128>::new(), 0);
        for request in &self.admitted {
            while let expired = self.admitted[oldest]
                && expired.time + span <= request.time
            {
                *held.entry(expired.key).or_default() -= u128::from(expired.cost);
                oldest += 1;
            }
            let held = held.entry(request.key).or_default();
            *held += u128::from(request.cost);
            peak = peak.max(*held);
        }
        peak
    }
}

fn permits<'a>(requests: impl IntoIterator<Item = &'a Request>) -> u128 {
    requests
        .into_iter()
        .map(|request| u128::from(request.cost))
        .sum()
}

fn run(args: &Args) -> anyhow::Result<()> {
    let read = || trace::read(&std::fs::read(&args.file)?, &args.columns);
    let requests = read().with_context(|| args.file.display().to_string())?;
    let mut out = std::io::stdout();
    let length = requests.last().map_or(Duration::ZERO, |last| last.time);
    writeln!(
        out,
        "{} requests for {} permits in {length:.3?}\n",
        requests.len(),
        permits(&requests)
    )?;
    writeln!(
        out,
        "{:<44}{:>10}{:>8}{:>12}{:>18}",
        "policy", "admitted", "share", "permits", "most in a period"
    )?;
    let outcomes: Vec<_> = args
        .policies
        .iter()
        .map(|&policy| Outcome::of(policy, &requests))
        .collect::<Result<_, _>>()?;
    for outcome @ Outcome { policy, admitted } in &outcomes {
        let share = 100.0 * admitted.len() as f64 / requests.len() as f64;
        let peak = policy
            .rate()
            .map_or("-".into(), |rate| outcome.peak(rate.period()).to_string());
        let permits = permits(admitted.iter().copied());
        writeln!(
            out,
            "{policy:<44}{:>10}{share:>7.1}%{permits:>12}{peak:>18}",
            admitted.len()
        )?;
    }
    if let Some(path) = &args.plot {
        let same_file = path
            .canonicalize()
            .is_ok_and(|plot| args.file.canonicalize().is_ok_and(|file| file == plot));
        anyhow::ensure!(
            !same_file,
            "--plot would overwrite the trace; name another file"
        );
        let svg = plot::draw(&requests, &outcomes)?;
        std::fs::write(path, svg).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_its_own_limit_and_peak() {
        let columns = Args::parse_from(["replay", "-", "blocked", "--key", "user"]).columns;
        let requests = trace::read(b"timestamp,user\n0,a\n0,b\n0,a\n0,a\n0,b\n", &columns).unwrap();
        let outcome = Outcome::of("2/s".parse().unwrap(), &requests).unwrap();
        assert_eq!(
            (outcome.admitted.len(), outcome.peak(Duration::from_secs(1))),
            (4, 2)
        );
    }

    #[test]
    fn the_sample_shows_the_fixed_windows_double_burst() {
        let columns = Args::parse_from(["replay", "-", "blocked"]).columns;
        let requests = trace::read(include_bytes!("boundary.csv"), &columns).unwrap();
        let outcomes = ["fixed_window 100/s", "sliding_log 100/s"]
            .map(|text| Outcome::of(text.parse().unwrap(), &requests).unwrap());
        assert_eq!(
            outcomes
                .each_ref()
                .map(|outcome| outcome.peak(Duration::from_secs(1))),
            [199, 100]
        );
        assert!(
            plot::draw(&requests, &outcomes)
                .unwrap()
                .contains("sliding_log 100/s")
        );
    }
}
