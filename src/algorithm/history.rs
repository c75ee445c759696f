//! What a log keeps outside its word: the entries before the newest.

/// Permits that come back together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Batch {
    /// The tick at whose start they come back.
    pub expiry: u64,
    pub count: u64,
}

/// A batch as a ring stores it. With running totals, any span is counted by one subtraction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    pub expiry: u64,
    /// The permits in this entry and all before it.
    pub total: u64,
}

/// A ring of entries in order of expiry. The places that were never written hold zeros.
pub(crate) trait History {
    /// A power of two, or zero if there is no ring.
    fn places(&self) -> u64;

    /// The place wraps round the ring.
    fn entry(&self, place: u64) -> Entry;

    /// The tick from which the word counts the newest entry's expiry.
    fn base(&self) -> u64;

    /// A guess at the place of the oldest entry that still holds permits.
    fn cursor(&self) -> u64;
}

/// The history of a state that is all in its word.
pub(crate) struct NoHistory;

impl History for NoHistory {
    #[inline]
    fn places(&self) -> u64 {
        0
    }

    #[inline]
    fn entry(&self, _: u64) -> Entry {
        Entry::default()
    }

    #[inline]
    fn base(&self) -> u64 {
        0
    }

    #[inline]
    fn cursor(&self) -> u64 {
        0
    }
}

/// What the ring must be told before the word moves on to a new entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Append {
    pub place: u64,
    pub entry: Entry,
    pub cursor: u64,
}

/// Joins neighbouring batches until at most `most` are left, which must be three or more.
///
/// Joined permits come back with the last of them, so none comes back early. Batches are grouped
/// on a grid whose step is a power of two, so coarsening again does not hold them longer still.
pub(crate) fn coarsen(batches: &mut [Batch], most: usize) -> usize {
    let ([first, .., last], true) = (&*batches, batches.len() > most) else {
        return batches.len();
    };
    let step = ((last.expiry - first.expiry) / (most as u64 - 2) + 1).next_power_of_two();
    let mut kept = 0;
    for index in 1..batches.len() {
        let (group, batch) = (batches[kept], batches[index]);
        if group.expiry / step == batch.expiry / step {
            batches[kept].count += batch.count;
            batches[kept].expiry = batch.expiry;
        } else {
            kept += 1;
            batches[kept] = batch;
        }
    }
    kept + 1
}

#[cfg(test)]
mod tests {
    use super::{Batch, coarsen};

    #[test]
    fn coarsening_fits_the_room_and_loses_no_permit_and_returns_none_early() {
        for most in 3..10 {
            for first in 0..8 {
                for len in 1..70 {
                    let expiries = first..first + len;
                    let mut batches: Vec<_> =
                        expiries.map(|expiry| Batch { expiry, count: 1 }).collect();
                    let kept = coarsen(&mut batches, most);
                    assert!(kept <= most, "{kept} of {len} from {first}, for {most}");
                    // One permit was due at each tick, so the running count gives the last one's.
                    let mut returned = 0;
                    for batch in &batches[..kept] {
                        returned += batch.count;
                        assert_eq!(batch.expiry, first + returned - 1);
                    }
                    assert_eq!(returned, len);
                }
            }
        }
    }
}
