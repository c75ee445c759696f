//! A limit on each key's calls in flight.

mod counts;
mod handle;
mod limiter;
mod permit;
mod queues;

pub use handle::ConcurrencyHandle;
#[cfg(feature = "redis")]
pub(crate) use handle::checked;
pub use limiter::ConcurrencyLimiter;
pub use permit::Permit;
