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

mod leased;
mod limiter;
mod outage;
mod server;

pub use leased::LeasedLimiter;
pub use limiter::RedisLimiter;
pub use outage::Outage;
