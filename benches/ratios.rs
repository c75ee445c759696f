//! Every work in alternating runs, so that a drift in the machine's speed meets all contenders
//! alike. An argument picks the works whose names contain it.

mod works;

use std::time::Duration;

use works::{Contender, WORK_ALONE, Work};

const ROUNDS: usize = 11;
const RUN: Duration = Duration::from_millis(20);

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// About as many calls as fill a run. Each size is timed twice, in case one run is interrupted.
fn calls_in_a_run(contender: &Contender) -> u64 {
    let estimate = |calls: u64| {
        let time = (contender.time)(calls).min((contender.time)(calls));
        (time > RUN / 4).then(|| (calls as f64 * RUN.div_duration_f64(time)).ceil() as u64)
    };
    (0..).map(|power| 1 << power).find_map(estimate).unwrap()
}

/// Prints each contender's time for a call, and its speed as a multiple of the first one's.
fn report(work: &Work) {
    let calls: Vec<_> = work.contenders.iter().map(calls_in_a_run).collect();
    let round = |_| -> Vec<f64> {
        let runs = work.contenders.iter().zip(&calls);
        runs.map(|(contender, &calls)| (contender.time)(calls).as_nanos() as f64 / calls as f64)
            .collect()
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let alone = work
        .contenders
        .iter()
        .position(|contender| contender.name == WORK_ALONE);
    println!("\n{}", work.name);
    for (index, contender) in work.contenders.iter().enumerate() {
        let nanos = median(rounds.iter().map(|round| round[index]));
        let speed = median(rounds.iter().map(|round| round[0] / round[index]));
        print!("  {:<36}{nanos:>11.1} ns {speed:>7.2}x", contender.name);
        if let Some(alone) = alone.filter(|&alone| alone != index) {
            let added =
                |index: usize| median(rounds.iter().map(|round| round[index] - round[alone]));
            print!(
                "   added{:>7.1} ns {:>7.2}x",
                added(index),
                added(0) / added(index)
            );
        }
        println!();
    }
}

fn main() {
    let filter = works::filter();
    for work in works::all() {
        if work.name.contains(&filter) {
            report(&work);
        }
    }
}
