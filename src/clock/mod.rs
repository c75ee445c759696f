//! Where clock readings come from.

mod coarse;
mod counter;
mod host;
mod manual;
mod source;

pub(crate) use coarse::Coarse;
pub use manual::ManualClock;
pub use source::Clock;
