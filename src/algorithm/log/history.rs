//! What a log keeps outside its state, and the changes that it asks for there.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// The tick at whose start its permits come back.
    pub expiry: u64,
    /// The permits in this entry and all before it. Wraps.
    pub total: u64,
}

/// The entries behind the newest, in a ring of [`Log::places`] places that starts out zeroed.
pub(crate) trait History {
    fn entry(&self, place: u64) -> Entry;

    /// A tick near the expiry of the newest entry, which is at `place`.
    fn anchor(&self, place: u64) -> u64;

    /// A guess at the place of the oldest entry that still holds permits.
    fn cursor(&self) -> u64;

    /// How many ticks resets have put the log's own time ahead of the clock's.
    fn skipped(&self) -> u64;
}

/// What the history must be told before the state moves on to a new entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handover {
    pub place: u64,
    pub entry: Entry,
    /// For the next place, if the one there is too far behind.
    pub anchor: Option<u64>,
    pub cursor: u64,
}

/// An entry that permits are to leave. They do when the totals of the entries before it rise, so
/// no number ever goes back, and the state need not change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Release {
    pub place: u64,
    pub entry: Entry,
    /// How many entries before it count.
    pub older: u64,
}
