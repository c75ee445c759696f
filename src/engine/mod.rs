//! Keeps a limit's state in an atomic word, and applies operations to it.
//!
//! A [`Cell`] is one limit's word. [`Cell::update`] shows an operation a [`Snapshot`] of it, and
//! carries out the [`Step`] that the operation returns.

mod backoff;
mod cell;
mod config;
mod heap;
mod holds;
mod lateness;
mod plain;
mod queues;
mod refunds;
mod ring;
mod shared;
mod snapshot;
mod word;

pub(crate) use backoff::after_lost_race;
pub(crate) use cell::Cell;
pub(crate) use config::{Change, Config};
pub(crate) use holds::Hold;
pub(crate) use lateness::CATCH_UP;
pub(crate) use plain::{Miss, Prepared};
pub(crate) use queues::{Entry, Ticket};
pub(crate) use shared::Shared;
pub(crate) use snapshot::{Initial, Snapshot, Step};
pub(crate) use word::{Packed, Word};
#[cfg(feature = "tokio")]
pub(crate) use {holds::Holds, queues::Queues};
