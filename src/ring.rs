//! The history behind the log and the slices.
//!
//! The state word holds the newest entry, and whoever replaces that entry first copies it here.
//! Every write but the cursor's only moves a number forward, so any number of threads can make
//! the same copy, at any time, and none waits for another.
//!
//! Writes are `Release` and reads `Acquire`. A reader that meets a write made for a later state
//! is therefore sure to find the word changed when it looks again, and starts over.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

use crate::algorithm::{Algorithm, Entry, Handover, History, Log, Release, Rule, State};
use crate::sync::AtomicU64;
use crate::time::Nanos;

/// Two words: an entry's expiry and total, or half of a ring's header.
pub(crate) type Pair = [AtomicU64; 2];

/// One limiter's ring.
#[derive(Clone, Copy)]
pub(crate) struct Ring<'a> {
    /// Places take turns at these, so that the next entry's can be moved, after a long idle
    /// time, while the newest entry's is still being read.
    anchors: &'a Pair,
    cursor: &'a AtomicU64,
    skipped: &'a AtomicU64,
    slots: &'a [Pair],
}

impl<'a> Ring<'a> {
    /// How many pairs a ring for `rule` takes. A one-word algorithm needs none.
    pub fn pairs(rule: &Rule) -> usize {
        match rule {
            Rule::Log(log) => 2 + log.places(),
            _ => 0,
        }
    }

    /// `pairs` were zeroed when they were made, and are as many as [`Self::pairs`] said.
    #[inline(always)]
    pub fn new(pairs: &'a [Pair]) -> Self {
        match pairs {
            [anchors, [cursor, skipped], slots @ ..] if !slots.is_empty() => Self {
                anchors,
                cursor,
                skipped,
                slots,
            },
            _ => unreachable!("a log's limiter has a ring"),
        }
    }

    #[inline(always)]
    fn slot(&self, place: u64) -> &Pair {
        &self.slots[place as usize & (self.slots.len() - 1)]
    }

    #[inline(always)]
    fn anchor_of(&self, place: u64) -> &AtomicU64 {
        &self.anchors[place as usize % 2]
    }

    #[inline]
    fn copy(&self, place: u64, entry: Entry) {
        let [expiry, total] = self.slot(place);
        advance(expiry, entry.expiry);
        advance(total, entry.total);
    }

    #[inline]
    pub fn record(&self, handover: Handover) {
        self.copy(handover.place, handover.entry);
        if let Some(anchor) = handover.anchor {
            advance(self.anchor_of(handover.place + 1), anchor);
        }
        // Only a guess, which readers check.
        self.cursor.store(handover.cursor, Relaxed);
    }

    /// From newer to older, so that the totals stay in order for a reader. Stopping halfway only
    /// gives the permits back later.
    fn entries_before(&self, release: Release) -> impl Iterator<Item = &Pair> {
        // Or a thread that stalled while the word came round could copy a total below theirs.
        self.copy(release.place, release.entry);
        (1..=release.older).map(move |age| self.slot(release.place.wrapping_sub(age)))
    }

    /// Takes `permits` that the entry holds out of it. These are plain sums, so refunds that
    /// race all count.
    pub fn release(&self, release: Release, permits: u64) {
        _ = self
            .entries_before(release)
            .try_for_each(|[expiry, total]| {
                // A place that was used again has a later expiry, written before its total.
                let raise = |from: u64| {
                    (expiry.load(Acquire) < release.entry.expiry)
                        .then_some(from.wrapping_add(permits))
                };
                total
                    .fetch_update(Ordering::Release, Acquire, raise)
                    .map(drop)
            });
    }

    /// Empties the entry and all before it.
    pub fn release_all(&self, release: Release) {
        self.entries_before(release)
            .for_each(|[_, total]| advance(total, release.entry.total));
    }

    pub fn skip_to(&self, skipped: u64) {
        advance(self.skipped, skipped);
    }

    /// Adds counts and expiries from another log, for a state that no other thread can swap.
    pub fn adopt(
        self,
        log: &Log,
        state: State,
        now: Nanos,
        holdings: impl IntoIterator<Item = (u64, u64)>,
    ) -> State {
        let log = log.over(self);
        holdings.into_iter().fold(state, |state, (count, expiry)| {
            let held = log.unpack(state, now);
            let booked = log.adopt(held, count, expiry);
            if let Some(handover) = log.handover(held, booked) {
                self.record(handover);
            }
            log.pack(booked)
        })
    }

    /// Only while no state refers to this ring.
    pub fn clear(self) {
        self.slots
            .iter()
            .chain([self.anchors])
            .flatten()
            .for_each(|word| word.store(0, Relaxed));
    }
}

/// `fetch_max` for a number that may wrap.
#[inline]
fn advance(word: &AtomicU64, to: u64) {
    let forward = |from| (to.wrapping_sub(from).cast_signed() > 0).then_some(to);
    _ = word.fetch_update(Ordering::Release, Acquire, forward);
}

impl History for Ring<'_> {
    #[inline(always)]
    fn entry(&self, place: u64) -> Entry {
        let [expiry, total] = self.slot(place);
        Entry {
            expiry: expiry.load(Acquire),
            total: total.load(Acquire),
        }
    }

    #[inline(always)]
    fn anchor(&self, place: u64) -> u64 {
        self.anchor_of(place).load(Acquire)
    }

    #[inline(always)]
    fn cursor(&self) -> u64 {
        self.cursor.load(Relaxed)
    }

    #[inline(always)]
    fn skipped(&self) -> u64 {
        self.skipped.load(Acquire)
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::algorithm::{Request, Verdict};

    /// A ring that counts how many of its entries are read.
    struct Counted<'a>(Ring<'a>, &'a Cell<u32>);

    impl History for Counted<'_> {
        fn entry(&self, place: u64) -> Entry {
            self.1.set(self.1.get() + 1);
            self.0.entry(place)
        }

        fn anchor(&self, place: u64) -> u64 {
            self.0.anchor(place)
        }

        fn cursor(&self) -> u64 {
            self.0.cursor()
        }

        fn skipped(&self) -> u64 {
            self.0.skipped()
        }
    }

    /// Takes a permit at each of `millis`, on a ring whose totals start at `total`. Tells whether
    /// each call passed, and how many entries it read.
    fn run(policy: &str, total: u64, millis: impl Iterator<Item = u64>) -> Vec<(bool, u32)> {
        let policy: crate::Policy = policy.parse().unwrap();
        let rule @ Rule::Log(log) = Rule::new(policy, policy.max_cost()) else {
            panic!("not a log");
        };
        let start = |index| [0, if index < 2 { 0 } else { total }].map(AtomicU64::new);
        let pairs: Vec<_> = (0..Ring::pairs(&rule)).map(start).collect();
        let (ring, reads, mut state) = (Ring::new(&pairs), Cell::new(0), State::FRESH);
        let log = log.over(Counted(ring, &reads));
        let call = |millis| {
            let held = log.unpack(state, Nanos::MILLISECOND.times(millis));
            let Verdict::Book { booked, .. } = log.decide(held, Request::now(1)) else {
                return (false, reads.take());
            };
            log.handover(held, booked)
                .into_iter()
                .for_each(|handover| ring.record(handover));
            state = log.pack(booked);
            (true, reads.take())
        };
        millis.map(call).collect()
    }

    #[test]
    fn running_total_wraps_without_a_wrong_answer() {
        let calls = run(
            "sliding_log 3/s",
            u64::MAX - 7,
            (0..100).map(|call| 200 * call),
        );
        for (call, (passed, _)) in calls.into_iter().enumerate() {
            assert_eq!(passed, call % 5 < 3, "call {call}");
        }
    }

    #[test]
    fn a_stalled_call_keeps_its_expiry_under_an_anchor_that_a_later_loser_has_moved() {
        let log = Log::sliced(crate::Rate::per_second(1_000_000_000), 1_000_000_000, 1000);
        let pairs: Vec<_> = (0..Ring::pairs(&Rule::Log(log)))
            .map(|_| Pair::default())
            .collect();
        let ring = Ring::new(&pairs);
        let adopt = |state, expiry| ring.adopt(&log, state, Nanos::ZERO, [(1, expiry)]);
        let first = adopt(State::FRESH, 1000);
        adopt(first, 400_000);
        let (stalled, log) = (adopt(first, 2000), log.over(ring));
        assert_eq!(
            log.standing(log.unpack(stalled, Nanos::ZERO)).reset_after(),
            Nanos::SECOND.times(2)
        );
    }

    #[test]
    fn steady_traffic_reads_a_few_entries_and_a_gap_bisects() {
        let most_reads =
            |calls: &[(bool, u32)]| calls.iter().map(|&(_, reads)| reads).max().unwrap();
        let steady = (0..5000).chain([5700]);
        for (policy, most) in [("sliding_log 2000/s", 5), ("sliding_log 500/s", 7)] {
            let calls = run(policy, 0, steady.clone());
            assert!(most_reads(&calls[..5000]) <= most, "{policy}");
            assert!(most_reads(&calls[5000..]) <= 16, "{policy}");
        }
    }
}
