//! Where clock readings come from.

mod counter;
mod host;
mod manual;
mod source;

pub use manual::ManualClock;
pub use source::Clock;
