//! Lock-free rate limiters for the hot path.
//!
//! A [`Policy`] names an algorithm and its limits, and a [`Limiter`] enforces it. Each call gets
//! a [`Grant`] or is [`Denied`]. [`KeyedLimiter`] keeps a limit for each user or address, and
//! [`ShardedLimiter`] takes about a nanosecond a call on any number of threads.
//! [`ConcurrencyLimiter`] limits each key's calls in flight instead of their rate.
//!
//! ```
//! use tickgate::Limiter;
//!
//! let limiter = Limiter::new("100/s burst 20".parse()?);
//! assert_eq!(limiter.try_acquire(1)?.remaining(), 19);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # The promise
//!
//! A *decision* is a call that answers at once, such as `try_acquire`, `reserve` or `peek`.
//!
//! 1. **Never over.** No interleaving of threads, stall, idle time or huge cost admits more than
//!    the policy allows, and neither does a clock that steps back by up to 10 s. Permits that were
//!    refunded may be spent again.
//! 2. **Never needlessly under.** Only the policy refuses a call, and a refusal costs nothing.
//!    These can refuse early: a [`KeyedLimiter`] that is over its capacity, a log that is over its
//!    [memory budget](KeyedLimiter::with_history_budget), a [`ShardedLimiter`] by up to 1%, a
//!    limit that [`all`] has charged and is about to refund, and an extreme policy whose time has
//!    wrapped (see "Range and precision" in `docs/algorithms.md`).
//! 3. **The wait is true.** After [`Denied::retry_after`] the same call passes, if nobody else
//!    has taken permits or is queued for them.
//! 4. **Lock-free.** A decision never waits for a lock, and needs no background thread.
//!    - [`all`] may take a refund's lock to undo a charge. Refunds, pauses, resets, changes of
//!      policy and waiters take locks among themselves.
//!    - A decision allocates only when a log's history grows or is rebuilt, when a key comes under
//!      its own policy, when it evicts a key with either, and on a thread's first call.
//!    - It asks the operating system for the time once in 10 ms, or on every call where the CPU's
//!      counter cannot be trusted. A new key yields its thread if other threads are taking every
//!      place that it could have.
#![forbid(unsafe_code)]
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
#[cfg_attr(feature = "tokio", doc = include_str!("../docs/waiting.md"))]
struct Manual;
