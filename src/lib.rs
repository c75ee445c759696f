//! Lock-free rate limiters for the hot path.
//!
//! A [`Policy`] names an algorithm and its limits, and a [`Limiter`] enforces it. Each call asks
//! for some permits, and gets a [`Grant`] or is [`Denied`].
//!
//! `15/min` is a token bucket. It starts with 15 permits and gains one every 4 s, so it can admit
//! 29 calls in its first minute. For a hard cap of 15 in any 60 s, write `sliding_log 15/min`.
//!
//! ```
//! use std::time::Duration;
//! use tickgate::{Limiter, ManualClock};
//!
//! let time = ManualClock::new();
//! let bucket = Limiter::with_clock("15/min".parse()?, time.clock());
//! let hard_cap = Limiter::with_clock("sliding_log 15/min".parse()?, time.clock());
//!
//! // Call each of them once a second for a minute.
//! let mut admitted = (0, 0);
//! for _ in 0..60 {
//!     admitted.0 += u32::from(bucket.try_acquire(1).is_ok());
//!     admitted.1 += u32::from(hard_cap.try_acquire(1).is_ok());
//!     time.advance(Duration::from_secs(1));
//! }
//! assert_eq!(admitted, (29, 15));
//! # Ok::<(), tickgate::Error>(())
//! ```
//!
//! Outside tests, use [`Limiter::new`], which runs on the real clock.
//!
//! | To limit | Use | Feature |
//! |---|---|---|
//! | All calls together | [`Limiter`] | |
//! | Each user or address | [`KeyedLimiter`] | |
//! | Millions of calls a second from many threads | [`ShardedLimiter`] | |
//! | How many calls each user has in flight | [`ConcurrencyLimiter`] | |
//! | A stream's items or a socket's bytes | `ThrottledStream`, `ThrottledIo` | `tokio` |
//! | Requests to axum, hyper or tonic | `http::RateLimitLayer` | `tower` |
//! | Calls on many machines together | `redis::RedisLimiter` | `redis` |
//!
//! The manual, with recipes, is in the package's `docs` folder.
//!
//! # The promise
//!
//! 1. **Never over.** No race between threads, idle time or huge cost admits more than the policy
//!    allows. The exceptions:
//!    - Permits that you give back, by a refund or a reset, can be spent again. With reservations
//!      ahead, a token bucket may let refunded permits pass on top of its burst.
//!    - Timers fire late, so a bucket lets callers who have waited catch up on as much as 5 ms.
//!    - A clock that jumps forward counts as time that has passed. A jump back is safe for a year
//!      on ordinary policies, and for 10 s on all of them.
//!    - In a Redis outage each instance by default enforces its share of the policy, and the
//!      server never learns of those calls. A span that includes an outage can admit twice the
//!      allowance, or more if one call is above a share. `Outage::Open` admits everything.
//!    - State that is lost starts afresh: in a process that restarts without
//!      [`restore`](Limiter::restore), or on a Redis server that loses data.
//! 2. **Never needlessly under.** Only the policy, a pause or a queue refuses a call, and a refusal
//!    costs nothing. The exceptions:
//!    - A [`KeyedLimiter`] that has more keys than its capacity starts new keys with fewer permits.
//!    - A [`ShardedLimiter`] may hold back 1% of the limit, and a leased one on Redis 2% of the
//!      burst.
//!    - In a Redis outage an instance has only its share, or nothing under `Outage::Closed`. At
//!      other times it may repeat a refusal for 100 ms without asking the server.
//!    - `docs/limiters.md` lists the rarer cases, such as a clock that was set back.
//! 3. **The wait is true.** After [`Denied::retry_after`] the same call passes, if nobody else has
//!    taken permits. The exceptions:
//!    - Behind a queue on a window or a log, the wait is only a lower bound.
//!    - A Redis outage that starts or ends meanwhile can change the answer.
//! 4. **Lock-free.** On a local limiter, `try_acquire`, `reserve` and `peek` never wait for a lock,
//!    and need no background thread. They also make no allocation or system call. The exceptions:
//!    - Waiters, pauses, resets, changes of policy and some refunds take locks among themselves.
//!      [`all`] may make such a refund to undo a charge.
//!    - A call may allocate if it is on a log or a sliced window, if it moves or evicts a key with
//!      its own policy, or if it is the thread's first since the start or a change of policy.
//!    - One call in every 10 ms asks the operating system for the time. Every call does so where
//!      the CPU's counter cannot be trusted.
//!    - A new key yields its thread if other threads are just then taking every place in the table
//!      that it could have.
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs, missing_debug_implementations)]

mod algorithm;
mod clock;
mod concurrency;
mod decision;
mod engine;
mod error;
#[cfg(feature = "tower")]
pub mod http;
mod keyed;
mod limiter;
mod operations;
mod policy;
#[cfg(feature = "redis")]
pub mod redis;
mod save;
mod sharded;
#[cfg(all(test, not(tickgate_loom)))]
mod stalls;
mod sync;
mod table;
#[cfg(feature = "tokio")]
mod throttle;
mod time;

pub use clock::{Clock, ManualClock};
pub use concurrency::{ConcurrencyHandle, ConcurrencyLimiter, Permit};
pub use decision::{Denied, Grant, Reason};
pub use error::{Error, ErrorKind};
pub use keyed::KeyedLimiter;
pub use limiter::Limiter;
pub use operations::{All, Charge, Charges, Handle, Refused, all};
#[cfg(feature = "calendar")]
pub use policy::CalendarPeriod;
pub use policy::{Policy, Rate};
pub use save::SampleKey;
pub use sharded::ShardedLimiter;
pub use table::{KeyHasher, RandomKeyState};
#[cfg(feature = "tokio")]
pub use throttle::{Throttle, ThrottledIo, ThrottledStream};

/// Runs the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/algorithms.md")]
#[doc = include_str!("../docs/limiters.md")]
#[doc = include_str!("../docs/budgets.md")]
#[doc = include_str!("../docs/concurrency.md")]
#[doc = include_str!("../docs/saving.md")]
#[doc = include_str!("../docs/comparison.md")]
#[cfg_attr(feature = "tokio", doc = include_str!("../docs/waiting.md"))]
#[cfg_attr(all(feature = "calendar", feature = "tokio"), doc = include_str!("../docs/recipes.md"))]
struct Manual;
