//! Every work in alternating runs, so that a drift in the machine's speed meets all contenders
//! alike. An argument picks the works whose names contain it.

mod works;

use std::time::Duration;

const ROUNDS: usize = 15;
const RUN: Duration = Duration::from_millis(20);

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let filter = std::env::args()
        .skip(1)
        .find(|arg| arg != "--bench")
        .unwrap_or_default();
    for work in works::all()
        .into_iter()
        .filter(|work| work.name.contains(&filter))
    {
        let enough = |contender: &works::Contender| {
            let mut sizes = (0..).map(|power| 1 << power);
            sizes
                .find(|&calls| (contender.time)(calls) > RUN && (contender.time)(calls) > RUN)
                .unwrap()
        };
        let calls: Vec<u64> = work.contenders.iter().map(enough).collect();
        let round = |_| -> Vec<f64> {
            let runs = work.contenders.iter().zip(&calls);
            runs.map(|(contender, &calls)| (contender.time)(calls).as_nanos() as f64 / calls as f64)
                .collect()
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        println!("\n{}", work.name);
        for (index, contender) in work.contenders.iter().enumerate() {
            let nanos = median(rounds.iter().map(|round| round[index]).collect());
            let speed = median(rounds.iter().map(|round| round[0] / round[index]).collect());
            println!("  {:<36}{nanos:>11.1} ns {speed:>7.2}x", contender.name);
        }
    }
}
