//! What has happened since a grant, as far as its refund must know: other refunds, and voids,
//! which are the resets, lowerings and changes of policy after which it gets nothing back.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sync::{AtomicU64, Latch, Mutex, MutexGuard, PerWord, lock, thread};

/// A refund counts as at most this, so that the sums seldom wrap. So much stands for any amount.
const MOST: u64 = 1 << 40;

/// How far the ledger had got when a grant was made.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    refunded: u64,
    voids: u64,
}

/// Running sums of refunds. A grant notes the second and its refund reads the first, so the
/// difference covers all that could have come in between, however the threads ran.
#[derive(Default)]
struct Account {
    begun: AtomicU64,
    finished: AtomicU64,
    turn: Mutex<()>,
}

impl Account {
    /// A refund that is under way has judged its grant good. Were the word now to come back to
    /// the value that it saw, its swap would give back another call's permits.
    fn wait_for_refunds(&self) {
        // A write, so that a refund which this does not see is sure to see the mark.
        while self.finished.load(Acquire) != self.begun.fetch_add(0, AcqRel) {
            thread::yield_now();
        }
    }
}

/// The number of the last void, and above that how many are under way.
#[derive(Default)]
struct Mark(AtomicU64);

impl Mark {
    const UNDER_WAY: u64 = 1 << 48;

    fn begin(&self) {
        self.0.fetch_add(Self::UNDER_WAY, AcqRel);
    }

    fn end(&self, number: u64) {
        let end = |mark: u64| {
            let last = mark % Self::UNDER_WAY;
            Some(mark - Self::UNDER_WAY - last + last.max(number))
        };
        _ = self.0.fetch_update(AcqRel, Acquire, end);
    }

    fn voids(&self, stamp: Stamp) -> bool {
        self.0.load(Acquire) > stamp.voids
    }
}

/// Runs even if a user's clock panics.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub(crate) struct Ledger {
    /// Keys share these, which can only make a late refund to a bucket smaller.
    accounts: Box<[Account]>,
    voids: AtomicU64,
    of_all: Mark,
    of_each: PerWord<Mark>,
    /// Set before the first refund or void. Until then, decisions need not fetch an account.
    opened: Latch,
    /// Set before the first booking that starts later than its call.
    reserved: Latch,
}

impl Ledger {
    pub fn new(words: usize, accounts: usize) -> Self {
        Self {
            accounts: (0..accounts).map(|_| Account::default()).collect(),
            voids: AtomicU64::new(0),
            of_all: Mark::default(),
            of_each: PerWord::new(words),
            opened: Latch::default(),
            reserved: Latch::default(),
        }
    }

    /// Too early a stamp is safe, so a stale `opened` is too.
    #[inline]
    pub fn stamp(&self, key: u64) -> Stamp {
        #[cold]
        fn fetch(ledger: &Ledger, key: u64) -> Stamp {
            Stamp {
                refunded: ledger.account(key).finished.load(Acquire),
                voids: ledger.voids.load(Acquire),
            }
        }
        if self.is_open() {
            fetch(self, key)
        } else {
            Stamp::default()
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.opened.is_set()
    }

    /// Which account a key's fingerprint has, and which overflow limiter.
    #[inline]
    pub fn stripe(&self, key: u64) -> usize {
        ((u64::from(key as u32) * self.accounts.len() as u64) >> 32) as usize
    }

    fn account(&self, key: u64) -> &Account {
        &self.accounts[self.stripe(key)]
    }

    /// Keeps other refunds that ask for a turn out of the key's account.
    pub fn take_turn(&self, key: u64) -> MutexGuard<'_, ()> {
        lock(&self.account(key).turn)
    }

    /// Runs `work` as a refund of `permits` to a word, unless the grant is void. It is told at
    /// least what other refunds have given back since.
    #[inline]
    pub fn refund(
        &self,
        key: u64,
        word: usize,
        stamp: Stamp,
        permits: u64,
        work: impl FnOnce(u64),
    ) {
        self.opened.set();
        let (account, permits) = (self.account(key), permits.min(MOST));
        let others = account
            .begun
            .fetch_add(permits, AcqRel)
            .wrapping_sub(stamp.refunded);
        let _finish = OnDrop(|| _ = account.finished.fetch_add(permits, AcqRel));
        let own = self.of_each.get(word);
        if !self.of_all.voids(stamp) && !own.is_some_and(|mark| mark.voids(stamp)) {
            work(if others < MOST { others } else { u64::MAX });
        }
    }

    /// Runs `work`, and voids every grant made before it ended.
    pub fn void_all(&self, work: impl FnOnce()) {
        self.void(&self.of_all, &self.accounts, work);
    }

    /// The same, for the grants of one key's word.
    pub fn void_word<T>(&self, key: u64, word: usize, work: impl FnOnce() -> T) -> T {
        let account = std::slice::from_ref(self.account(key));
        self.void(self.of_each.get_or_allocate(word), account, work)
    }

    fn void<T>(&self, mark: &Mark, accounts: &[Account], work: impl FnOnce() -> T) -> T {
        self.opened.set();
        mark.begin();
        let _end = OnDrop(|| mark.end(self.voids.fetch_add(1, AcqRel) + 1));
        accounts.iter().for_each(Account::wait_for_refunds);
        work()
    }

    /// A reset may still write to the word's ring, so its slot must not change hands.
    #[inline]
    pub fn is_voiding(&self, word: usize) -> bool {
        self.of_each
            .get(word)
            .is_some_and(|mark| mark.0.load(Acquire) >= Mark::UNDER_WAY)
    }

    /// The swap that books the reservation publishes this.
    #[inline]
    pub fn note_reservation(&self) {
        self.reserved.set();
    }

    pub fn has_reservations(&self) -> bool {
        self.reserved.is_set()
    }
}
