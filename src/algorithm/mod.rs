//! The rate-limiting algorithms, as pure functions of parameters, state, time and cost.
//!
//! To add one, implement [`Algorithm`] in a new file, and give it a line in `rule.rs`.

mod bucket;
#[cfg(feature = "calendar")]
mod calendar;
mod contract;
mod fixed_window;
mod history;
mod log;
mod refund;
mod rule;
mod sliding_window;
mod state;

pub(crate) use contract::{Algorithm, Bounds, Remaining, Request, Spent, Update, Usage, Verdict};
pub(crate) use history::{Append, Batch, Entry, History, NoHistory, coarsen};
#[cfg(feature = "redis")]
pub(crate) use log::EXACT_AMOUNT;
pub(crate) use refund::{PeriodChange, Refund};
pub(crate) use rule::{Rule, dispatch};
pub(crate) use state::State;
