//! A client of a language model that keeps eight calls in flight, and stays under its requests and
//! tokens a minute. It estimates each call, settles for the true count, and obeys a 429. The
//! upstream and the time are simulated.
//!
//!     cargo run --example llm_client

use std::error::Error;
use std::time::Duration;

use fastrand::Rng;
use tickgate::{Grant, Limiter, ManualClock, Policy, Rate, all};

const IN_FLIGHT: usize = 8;
const TOKENS_A_MINUTE: u64 = 100_000;
const MAX_ANSWER: u64 = 2000;
const MINUTES: u64 = 60;

enum Reply {
    Answer { tokens: u64 },
    TooManyRequests { retry_after: Duration },
}

struct Call {
    estimate: Grant,
    ends_at: Duration,
    reply: Reply,
}

/// The reply to a prompt, and how long it takes. One call in 200 finds the upstream overloaded.
fn upstream(rng: &mut Rng, prompt: u64) -> (Reply, Duration) {
    if rng.u8(..200) == 0 {
        let retry_after = Duration::from_secs(2);
        return (
            Reply::TooManyRequests { retry_after },
            Duration::from_millis(100),
        );
    }
    let answer = rng.u64(50..=MAX_ANSWER);
    let tokens = prompt + answer;
    (
        Reply::Answer { tokens },
        Duration::from_millis(500 + 8 * answer),
    )
}

fn main() -> Result<(), Box<dyn Error>> {
    let (time, mut rng) = (ManualClock::new(), Rng::with_seed(1));
    let requests = Limiter::with_clock("sliding_log 60/min".parse()?, time.clock());
    let policy = Policy::token_bucket(Rate::per_minute(TOKENS_A_MINUTE), TOKENS_A_MINUTE / 5)?;
    let tokens = Limiter::with_clock(policy, time.clock());

    let mut calls: Vec<Call> = Vec::new();
    let mut prompt = rng.u64(200..4000);
    let (mut estimated, mut used, mut most_in_flight) = (0, 0, 0);
    let end = Duration::from_secs(60 * MINUTES);
    while time.now() < end {
        // Start calls until eight are in flight or a limit refuses. A real client would run eight
        // tasks that each call `acquire` instead.
        let mut wake_at = end;
        while calls.len() < IN_FLIGHT {
            match all([requests.charge(1), tokens.charge(prompt + MAX_ANSWER)]).try_acquire() {
                Ok([_, estimate]) => {
                    let (reply, latency) = upstream(&mut rng, prompt);
                    let ends_at = time.now() + latency;
                    calls.push(Call {
                        estimate,
                        ends_at,
                        reply,
                    });
                    prompt = rng.u64(200..4000);
                }
                Err(refused) => {
                    wake_at = time.now() + refused.retry_after().ok_or(refused)?;
                    break;
                }
            }
        }
        most_in_flight = most_in_flight.max(calls.len());

        time.set(
            calls
                .iter()
                .map(|call| call.ends_at)
                .fold(wake_at, Duration::min),
        );
        for call in calls.extract_if(.., |call| call.ends_at <= time.now()) {
            match call.reply {
                Reply::Answer { tokens: true_cost } => {
                    estimated += call.estimate.cost();
                    used += true_cost;
                    tokens.settle(call.estimate, true_cost);
                }
                Reply::TooManyRequests { retry_after } => {
                    println!(
                        "{:>6.1} s  429; pausing for {retry_after:?}",
                        time.now().as_secs_f64()
                    );
                    tokens.refund(call.estimate);
                    requests.pause_for(retry_after);
                }
            }
        }
    }

    let share = 100.0 * used as f64 / (TOKENS_A_MINUTE * MINUTES) as f64;
    println!("{MINUTES} minutes, with up to {most_in_flight} calls in flight");
    println!("estimated {estimated} tokens and used {used}, which is {share:.1}% of the limit");
    assert!(share >= 95.0, "settling gives back what was overestimated");
    Ok(())
}
