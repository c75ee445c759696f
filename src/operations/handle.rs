//! The way to one limit, whether that is a whole limiter or a key's.

use std::fmt;
use std::sync::Arc;

use crate::algorithm::State;
use crate::decision::Intent;
use crate::engine::{Cell, Config, Shared, Snapshot, Step, Word};
use crate::policy::Policy;
use crate::sync::AtomicU64;
use crate::table::Table;

/// A whole limiter's stand-in for a key's fingerprint.
const WHOLE: u64 = 1;

/// One key of a [`KeyedLimiter`](crate::KeyedLimiter), from [`key`](crate::KeyedLimiter::key).
///
/// It has [`Limiter`](crate::Limiter)'s operations. The key is hashed once, when the handle is
/// made, and the handle does not borrow it.
///
/// ```
/// use tickgate::KeyedLimiter;
///
/// let tokens = KeyedLimiter::<str>::new("fixed_window 1000/h".parse()?, 10_000)?;
/// let acme = tokens.key("acme");
/// let estimate = acme.try_acquire(500)?;
/// acme.settle(estimate, 120);
/// assert_eq!(acme.available(), 880);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct Handle<'a> {
    pub(crate) place: Place<'a>,
    /// The key's own policy.
    pub(super) policy: Option<Policy>,
}

#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Whole(&'a Shared, &'a AtomicU64),
    /// With the key's fingerprint.
    Key(&'a Table, u64),
}

impl<'a> Place<'a> {
    #[inline]
    pub fn whole(shared: &'a Shared, word: &'a AtomicU64) -> Cell<'a> {
        Cell {
            shared,
            word: Word(word),
            index: 0,
            key: WHOLE,
            tenant: None,
        }
    }

    /// The limit's cell, unless it is a key that has no slot.
    #[inline(always)]
    pub fn cell(self) -> Option<Cell<'a>> {
        match self {
            Self::Whole(shared, word) => Some(Self::whole(shared, word)),
            Self::Key(table, key) => table.find(key),
        }
    }

    /// The word of a whole limiter that has never been used.
    pub fn fresh_word(shared: &Shared) -> AtomicU64 {
        shared
            .configs
            .current()
            .word(WHOLE, State::FRESH)
            .into_atomic()
    }
}

impl<'a> Handle<'a> {
    #[inline]
    pub(crate) fn new(place: Place<'a>) -> Self {
        Self {
            place,
            policy: None,
        }
    }

    /// The same key under its own policy, such as a customer's plan.
    ///
    /// Name the policy on each call that takes permits. When a key moves to another policy, what it
    /// has used carries over as in [`set_policy`](crate::Limiter::set_policy).
    ///
    /// | Operation | If the handle names a policy | If it names none |
    /// |---|---|---|
    /// | `try_acquire`, `reserve`, `take_up_to`, `acquire`, a charge in `all` | Moves the key to it | Moves the key back to the limiter's |
    /// | `refund`, `settle`, `pause_for`, `lower_to` | Moves the key to it | Acts under the policy that the key has |
    /// | `peek`, `available`, a cost of zero | Answers under it, and moves nothing | Answers under the limiter's, and moves nothing |
    /// | `reset` | Moves nothing | Moves nothing |
    ///
    /// The policy must have the limiter's algorithm, or be `unlimited` or `blocked`. Under any
    /// other, calls are refused with [`Reason::WrongAlgorithm`](crate::Reason::WrongAlgorithm).
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Policy};
    ///
    /// let requests = KeyedLimiter::<str>::new("fixed_window 10/h".parse()?, 10_000)?;
    /// let pro: Policy = "fixed_window 1000/h".parse()?;
    /// requests.try_acquire("acme", 10)?;
    /// assert_eq!(requests.key("acme").with_policy(pro).try_acquire(1)?.remaining(), 989);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    #[inline]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self {
            policy: Some(policy),
            ..self
        }
    }

    /// The policy given to [`with_policy`](Self::with_policy), or else the limiter's default. It
    /// does not tell which policy the key's last call named.
    pub fn policy(&self) -> Policy {
        self.policy.unwrap_or_else(|| self.shared().policy())
    }

    #[inline]
    pub(crate) fn shared(&self) -> &'a Shared {
        match self.place {
            Place::Whole(shared, _) => shared,
            Place::Key(table, _) => &table.shared,
        }
    }

    #[inline]
    pub(crate) fn key(&self) -> u64 {
        match self.place {
            Place::Whole(..) => WHOLE,
            Place::Key(_, key) => key,
        }
    }

    /// As [`Shared::owner`], for this limit.
    #[inline]
    pub(crate) fn owner(&self) -> u64 {
        self.shared().owner(self.key())
    }

    /// Runs `operation` on the limit, under whichever config it has.
    #[inline]
    pub(crate) fn update<T>(&self, operation: impl FnMut(&Snapshot<'_>) -> Step<T>) -> T {
        match self.place {
            Place::Whole(shared, word) => Place::whole(shared, word)
                .update(operation)
                .expect("only a key is ever evicted"),
            Place::Key(table, key) => table.update(key, self.policy, operation),
        }
    }

    /// Runs `operation` on the limit under this handle's policy. A key that is under another is
    /// first moved to this one, or for a peek, only shown as it would be.
    #[inline]
    pub(super) fn update_under_policy<T>(
        &self,
        intent: Intent,
        mut operation: impl FnMut(&Snapshot<'_>) -> Step<T>,
    ) -> T {
        loop {
            let outcome = self.update(|snapshot| match (self.next_config(snapshot), intent) {
                (None, _) => operation(snapshot).map(Some),
                (Some(config), Intent::Take) => snapshot.migrate(&config).map(|()| None),
                (Some(config), Intent::Peek) => {
                    let Snapshot {
                        shared,
                        key,
                        default,
                        now,
                        ..
                    } = *snapshot;
                    let usage = snapshot.config.migrate(&config, &snapshot.usage(), now);
                    Snapshot::detached(shared, key, (default, &config), usage, now, &mut operation)
                        .map(|(outcome, _)| Some(outcome))
                }
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// As [`Self::update_under_policy`] if the handle names a policy, and otherwise as
    /// [`Self::update`], which leaves a key under the policy that it has.
    pub(crate) fn adjust<T>(&self, operation: impl FnMut(&Snapshot<'_>) -> Step<T>) -> T {
        match (self.policy, self.place) {
            (Some(_), _) => self.update_under_policy(Intent::Take, operation),
            (None, Place::Key(table, key)) => {
                table.update(key, table.presumed_policy(key), operation)
            }
            (None, Place::Whole(..)) => self.update(operation),
        }
    }

    /// The policy that decides, given the limiter's default as of `snapshot`.
    pub(super) fn policy_at(&self, snapshot: &Snapshot<'_>) -> Policy {
        self.policy.unwrap_or(snapshot.default.policy)
    }

    /// The config that the limit must move to, unless it can stay where it is.
    #[inline]
    fn next_config(&self, snapshot: &Snapshot<'_>) -> Option<Arc<Config>> {
        let (config, default) = (snapshot.config, snapshot.default);
        if config.decides_for(self.policy.as_ref(), default) {
            return None;
        }
        let policy = self.policy_at(snapshot);
        if policy.rate().is_none() || !default.accepts(policy) {
            return None;
        }
        // A window's count may be too large for the default config's word.
        let is_window = config.rule.has_counts();
        Some(
            if self.policy.is_some() || (is_window && config.widest > default.widest) {
                snapshot.shared.configs.own(policy, config.widest)
            } else {
                default.clone()
            },
        )
    }
}

impl fmt::Debug for Handle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("policy", &self.policy())
            .finish_non_exhaustive()
    }
}
