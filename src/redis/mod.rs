//! One limit across many machines, on Redis 5 or later.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! use tickgate::redis::RedisLimiter;
//!
//! let limiter = RedisLimiter::connect("redis://127.0.0.1", "api", "100/min".parse()?, 4).await?;
//! limiter.try_acquire("ada", 1).await?;
//! # Ok(())
//! # }
//! ```

mod batch;
mod client;
mod concurrency;
mod connection;
mod deadline;
mod handle;
mod health;
mod leased;
mod limit;
mod limiter;
mod link;
mod memory;
mod migration;
mod operation;
mod outage;
mod queue;
mod session;
mod several;
mod terms;
mod turns;
mod waiting;

pub use client::Outage;
pub use concurrency::{RedisConcurrencyHandle, RedisConcurrencyLimiter, RedisPermit};
pub use connection::RedisConnection;
pub use handle::RedisHandle;
pub use leased::LeasedLimiter;
pub use limiter::RedisLimiter;
pub use several::{RedisAll, RedisCharge, all};
