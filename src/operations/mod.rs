//! Every operation on a limit, written once, on a [`Handle`].

mod adjust;
mod decide;
mod handle;
mod held;
mod refund;
mod several;
mod sleep;
mod wait;
mod waiter;

pub use handle::Handle;
pub(crate) use handle::Place;
pub use several::{All, Charge, Charges, Refused, all};
