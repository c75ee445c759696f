//! Gives each key a word of its own, in a fixed number of slots.

mod floors;
mod hash;
mod limits;
mod slots;

pub(crate) use floors::Floors;
pub use hash::{KeyHasher, RandomKeyState};
pub(crate) use limits::Table;
pub(crate) use slots::{Slot, Slots, WIDTH, fingerprint};
