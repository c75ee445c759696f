//! Carries a limiter's state across a restart. `docs/design.md` has the format.

mod format;
mod limiters;
mod reading;
mod sample;
mod writing;

pub use sample::SampleKey;
