//! Every operation on a limit, written once, on a [`Handle`].

mod adjust;
mod decide;
mod handle;
mod held;
mod park;
mod refund;
mod several;
#[cfg(feature = "tokio")]
mod task;
mod wait;
mod waiter;

pub use handle::Handle;
pub(crate) use handle::Place;
pub(crate) use park::thread_waker;
pub use several::{All, Charge, Charges, Refused, all};
#[cfg(feature = "tokio")]
pub(crate) use {task::TaskWaiter, wait::try_first};
