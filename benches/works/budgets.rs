//! The operations beside `try_acquire`.

use std::time::Duration;

use tickgate::{KeyedLimiter, Limiter, Policy};

use super::exact::{AMPLE, ours};
use super::{Contender, Load, Work, limiter};

fn timed(
    text: &'static str,
    name: &str,
    call: impl Fn(&Limiter) -> bool + Sync + 'static,
) -> Contender {
    Load::admit(1).contender(
        name,
        move || limiter(text),
        move |limiter, _, _| call(limiter),
    )
}

/// An endless stream and a sink, with the permits always there.
#[cfg(feature = "tokio")]
fn throttles() -> Work {
    use futures::StreamExt;
    use tickgate::{ThrottledIo, ThrottledStream};
    use tokio::io::AsyncWriteExt;

    use super::at_once;

    let stream = Contender::alone("an item of ThrottledStream", || {
        let mut stream = ThrottledStream::new(futures::stream::repeat(()), limiter(AMPLE[0]));
        move |_| at_once(stream.next()).is_some()
    });
    let writer = Contender::alone("a write of ThrottledIo", || {
        let mut writer = ThrottledIo::new(tokio::io::sink(), limiter(AMPLE[0]));
        move |_| at_once(writer.write(&[0; 7])).is_ok_and(|bytes| bytes == 7)
    });
    Load::admit(1).work("throttles", [stream, writer])
}

fn operations(text: &'static str) -> Work {
    let load = Load::admit(1);

    let policies = move || {
        [text.to_owned(), text.replacen("10", "9", 1)].map(|text| text.parse::<Policy>().unwrap())
    };
    let changed = move || {
        let limiter = limiter(text);
        limiter.set_policy(policies()[1]).unwrap();
        limiter
    };
    load.work(
        &format!("budgets on {text}"),
        [
            ours(load, "try_acquire", move || limiter(text)),
            ours(load, "try_acquire after set_policy", changed),
            timed(text, "acquire_blocking", |limiter| {
                limiter.acquire_blocking(1).is_ok()
            }),
            #[cfg(feature = "tokio")]
            timed(text, "acquire", |limiter| {
                super::at_once(async { limiter.acquire(1).await.is_ok() })
            }),
            timed(text, "peek", |limiter| limiter.peek(1).is_ok()),
            timed(text, "available", |limiter| limiter.available() > 0),
            timed(text, "take_up_to", |limiter| limiter.take_up_to(2).is_ok()),
            timed(text, "try_acquire and refund", |limiter| {
                limiter
                    .try_acquire(1)
                    .map(|grant| limiter.refund(grant))
                    .is_ok()
            }),
            timed(text, "try_acquire and settle above", |limiter| {
                limiter
                    .try_acquire(1)
                    .map(|grant| limiter.settle(grant, 2))
                    .is_ok()
            }),
            timed(text, "lower_to and reset", |limiter| {
                limiter.lower_to(5);
                limiter.reset();
                true
            }),
            timed(text, "pause_for", |limiter| {
                limiter.pause_for(Duration::from_secs(1));
                true
            }),
            load.contender(
                "two limits at once",
                move || [limiter(text), limiter(text)],
                |both, _, _| {
                    tickgate::all(both.each_ref().map(|limiter| limiter.charge(1)))
                        .try_acquire()
                        .is_ok()
                },
            ),
            load.contender(
                "set_policy",
                move || (limiter(text), policies()),
                |(limiter, policies), _, call| {
                    limiter.set_policy(policies[call as usize % 2]).is_ok()
                },
            ),
        ],
    )
}

fn keyed_change() -> Work {
    let load = Load::admit(1);
    let build = || {
        let limiter = KeyedLimiter::<u64>::new("1/h burst 10".parse().unwrap(), 100_000).unwrap();
        (0..100_000).for_each(|key| _ = limiter.try_acquire(&key, 1).unwrap());
        limiter
    };
    let change = |limiter: &KeyedLimiter<u64>, _, _| {
        let burst = 21 - limiter.policy().max_cost();
        limiter
            .set_policy(format!("1/h burst {burst}").parse().unwrap())
            .is_ok()
    };
    load.work(
        "budgets on 100,000 keys",
        [load.contender("set_policy", build, change)],
    )
}

pub fn works() -> Vec<Work> {
    vec![
        operations(AMPLE[0]),
        operations(AMPLE[1]),
        operations(AMPLE[5]),
        keyed_change(),
        #[cfg(feature = "tokio")]
        throttles(),
    ]
}
