//! Lock-free rate limiters for the hot path.
//!
//! A [`Policy`] names an algorithm and its limits, and a [`Limiter`] enforces it. Each call gets
//! a [`Grant`] or is [`Denied`]. [`KeyedLimiter`] keeps a limit for each user or address, and
//! [`ShardedLimiter`] takes about a nanosecond a call on any number of threads.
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
//! 1. **Never over.** No interleaving of threads, stall, idle time or huge cost admits more than
//!    the policy allows, and neither does a clock that steps back by up to 10 s.
//! 2. **Never needlessly under.** Only the policy refuses a call, and a refusal costs nothing.
//! 3. **The wait is true.** After [`Denied::retry_after`] the same call passes, if nobody else
//!    has taken permits.
//! 4. **Lock-free.** A decision takes no lock, allocates nothing, makes no system call and needs
//!    no background thread. Only a thread's first call may allocate, on a sharded limiter or on
//!    one whose policy has been changed. Several limits at once may take a refund's lock to undo a
//!    charge.
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

mod algorithm;
mod clock;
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
mod sharded;
#[cfg(all(test, not(tickgate_loom)))]
mod stalls;
mod sync;
mod table;
#[cfg(feature = "tokio")]
mod throttle;
mod time;

pub use clock::{Clock, ManualClock};
pub use decision::{Denied, Grant, Reason};
pub use error::{Error, ErrorKind};
pub use keyed::KeyedLimiter;
pub use limiter::Limiter;
pub use operations::{All, Charge, Charges, Handle, Refused, all};
pub use policy::{Policy, Rate};
pub use sharded::ShardedLimiter;
pub use table::{KeyHasher, RandomKeyState};
#[cfg(feature = "tokio")]
pub use throttle::{ThrottledIo, ThrottledStream};

/// Runs the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/algorithms.md")]
#[doc = include_str!("../docs/limiters.md")]
#[doc = include_str!("../docs/budgets.md")]
#[cfg_attr(feature = "tokio", doc = include_str!("../docs/waiting.md"))]
#[cfg_attr(feature = "redis", doc = include_str!("../docs/redis.md"))]
struct Manual;
