//! The state of a limit that needs more than a word.

use std::sync::Arc;

use super::config::Config;
use super::ring::Ring;
use super::word::Packed;
use crate::algorithm::PeriodChange;
use crate::sync::AtomicU64;

/// Where a limit lives once it has a history, has moved to or from a key's own policy, or has an own
/// config that is not kept. Its first word is then sealed for good, and decisions update the word
/// here instead.
///
/// Whatever that word cannot express replaces the whole `HeapState`: seal the word, build a new one
/// from the frozen state, and swap the pointer. A decision that meets the seal does the same with
/// an unchanged copy, so nobody waits for the thread that sealed it.
#[repr(C)]
pub(crate) struct HeapState {
    pub word: AtomicU64,
    /// The sealed first word that this continues. A thread that stalled can leave a `HeapState`
    /// in a slot that has since changed hands, and this is how it is recognised and ignored.
    pub origin: Packed,
    pub config: Arc<Config>,
    pub ring: Ring,
    pub change: Option<PeriodChange>,
}
