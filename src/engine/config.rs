//! A policy as worked out for the engine, and a limiter's current one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU32;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use super::word::{Mask, Packed};
use crate::algorithm::{PeriodChange, Rule, State, Usage};
use crate::error::Error;
use crate::policy::Policy;
use crate::sync::{ArcSwapOption, AtomicU64, LazyArray, Loaded, Mutex, fence, lock};
use crate::time::Nanos;

/// How many configs of keys' own policies are kept for other keys to share.
const SHARED_CONFIGS: usize = 128;

/// Either a limiter's default config, or one for keys that have their own policy.
#[derive(Clone)]
pub(crate) struct Config {
    pub rule: Rule,
    /// For a default config, how many changes came before it. `None` marks a key's own.
    pub number: Option<u64>,
    pub mask: Mask,
    /// Equal for two configs that pack their state in the same way.
    pub layout: NonZeroU32,
    /// Whether `policy` is `metered`, so that the rule decides.
    pub is_metered: bool,
    pub policy: Policy,
    /// The last policy that had a rate, which `rule` comes from. Under `blocked` and `unlimited`
    /// the state stays in that rule, ready for a change back.
    pub metered: Option<Policy>,
    /// The largest amount that the limit has had.
    pub widest: u64,
    /// When this default config took over.
    pub since: Nanos,
    pub change: Option<PeriodChange>,
    /// The default config before this one, for words that have not been migrated yet.
    previous: Option<Arc<Config>>,
}

impl Config {
    fn new(policy: Policy, metered: Option<Policy>, widest: u64) -> Self {
        let metered = policy.rate().map(|_| policy).or(metered);
        let widest = policy
            .rate()
            .map_or(widest, |rate| rate.amount().max(widest));
        Self {
            rule: Rule::new(metered.unwrap_or(policy), widest),
            number: None,
            mask: Mask::FIRST,
            layout: NonZeroU32::MIN | hash((metered, widest)) as u32,
            is_metered: policy.rate().is_some(),
            policy,
            metered,
            widest,
            since: Nanos::ZERO,
            change: None,
            previous: None,
        }
    }

    /// Whether a limit under this config may change to `policy`.
    pub fn accepts(&self, policy: Policy) -> bool {
        self.metered.is_none_or(|own| own.may_change_to(policy))
    }

    /// Whether this config's rule answers a call under `own`, or under `default` if there is none.
    #[inline]
    pub fn decides_for(&self, own: Option<&Policy>, default: &Self) -> bool {
        match own {
            None if std::ptr::eq(self, default) => self.is_metered,
            _ => self.number.is_none() && self.policy == *own.unwrap_or(&default.policy),
        }
    }

    /// Whether a refusal for `wait` may only be due to an early clock reading, so that it counts only
    /// once a second reading has refused on the same state.
    ///
    /// A CPU may read its counter while the load before it is still on its way, so a reading can be
    /// older than the word by about a cache miss. A token bucket's burst covers that as a rule. A
    /// window that has just opened does not.
    #[inline]
    pub fn may_be_skew(&self, wait: Nanos) -> bool {
        const SKEW: Nanos = Nanos(2000);
        wait < SKEW && !(self.rule.is_token_bucket() && self.rule.bounds().refill >= SKEW)
    }

    /// The word that holds `state` for `key`.
    #[inline]
    pub fn word(&self, key: u64, state: State) -> Packed {
        Packed::new(state, self.mask.for_key(key))
    }

    /// Whether a state means the same under both.
    #[inline]
    pub fn is_same_rule(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (self.metered, self.widest) == (other.metered, other.widest)
    }

    /// Whether a state that is up to a year newer than a clock reading still reads as the future.
    #[inline]
    pub fn has_long_horizon(&self) -> bool {
        self.rule.bounds().max_delay == Nanos::YEAR
    }

    /// Restates what a limit has used, for a move from this config to `next`.
    pub fn migrate(&self, next: &Self, usage: &Usage, now: Nanos) -> Usage {
        if self.is_same_rule(next) {
            return usage.clone();
        }
        next.rule.migrate(&self.rule, usage, now)
    }

    /// What a limit's last change of period is, once it has moved from this config to `next`.
    pub fn change_to(
        &self,
        next: &Self,
        last: Option<PeriodChange>,
        now: Nanos,
    ) -> Option<PeriodChange> {
        let old = self.rule.bounds();
        if next.rule.has_periods_of(&self.rule) {
            return last;
        }
        Some(PeriodChange {
            at: now,
            old_period: old.period,
            counted_from: now
                .since(old.refill)
                .max(last.map_or(Nanos::ZERO, |last| last.counted_from)),
        })
    }

    /// The default config that a word outside the heap is under: this one or the one before.
    #[inline]
    pub(super) fn of_word(self: &Arc<Self>, seen: Packed) -> &Arc<Self> {
        match &self.previous {
            Some(previous) if !seen.has_generation_of(self.mask) => previous,
            _ => self,
        }
    }
}

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// A change to a limiter's default config.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Policy(Policy),
    /// Keeps the policy, and makes room for a count that was used under this other one.
    RoomFor(Policy, u64),
}

/// A limiter's default config, as of when it was loaded.
pub(crate) enum Current<'a> {
    First(&'a Arc<Config>),
    Latest(&'a Arc<Config>, Loaded<Config>),
}

impl Deref for Current<'_> {
    type Target = Arc<Config>;

    #[inline]
    fn deref(&self) -> &Arc<Config> {
        match self {
            Self::First(first) => first,
            // The first change may have begun and not been published yet.
            Self::Latest(first, latest) => latest.as_ref().unwrap_or(first),
        }
    }
}

/// All of a limiter's configs.
pub(crate) struct Configs {
    /// Read with no reference counting for as long as the policy has never changed.
    first: Arc<Config>,
    /// How many changes have begun. It rises before `latest` is replaced.
    changes: AtomicU64,
    latest: ArcSwapOption<Config>,
    own: LazyArray<ArcSwapOption<Config>>,
    setters: Mutex<()>,
}

impl Configs {
    pub fn new(policy: Policy) -> Self {
        Self {
            first: Arc::new(Config {
                number: Some(0),
                ..Config::new(policy, None, 0)
            }),
            changes: AtomicU64::new(0),
            latest: ArcSwapOption::default(),
            own: LazyArray::new(SHARED_CONFIGS),
            setters: Mutex::new(()),
        }
    }

    /// As [`Self::current`], in a form that costs next to nothing until the policy is changed.
    #[inline(always)]
    pub fn current_in<'a>(&'a self, loaded: &'a mut Option<Loaded<Config>>) -> &'a Config {
        if self.changes.load(Acquire) == 0 {
            return &self.first;
        }
        loaded
            .insert(self.latest.load())
            .as_deref()
            .unwrap_or(&self.first)
    }

    #[inline]
    pub fn current(&self) -> Current<'_> {
        match self.changes.load(Acquire) {
            0 => Current::First(&self.first),
            _ => Current::Latest(&self.first, self.latest.load()),
        }
    }

    #[inline]
    pub(super) fn first(&self) -> &Config {
        &self.first
    }

    /// Whether no change has ever begun, so that every word loaded so far was under the first config.
    #[inline]
    pub(super) fn is_unchanged(&self) -> bool {
        self.changes.load(Acquire) == 0
    }

    /// Whether no change has begun since `config`. A word has only one bit for its generation, so
    /// a reader asks this after loading the word, to know that the bit means what it thinks.
    #[inline]
    pub fn is_latest(&self, config: &Config) -> bool {
        config.number == Some(self.changes.load(Acquire))
    }

    /// As [`Self::is_latest`], but also true while the next config is yet to be published, so
    /// that a setter that stalls there holds nobody up.
    #[inline]
    pub fn is_current(&self, config: &Config) -> bool {
        self.is_latest(config) || self.current().number == config.number
    }

    /// A config for a key that has its own `policy`.
    pub fn own(&self, policy: Policy, widest: u64) -> Arc<Config> {
        let widest = policy
            .rate()
            .map_or(widest, |rate| rate.amount().max(widest));
        let shared = self
            .own
            .get_or_allocate(hash((policy, widest)) as usize % SHARED_CONFIGS);
        match &*shared.load() {
            Some(config) if (config.policy, config.widest) == (policy, widest) => config.clone(),
            _ => {
                let config = Arc::new(Config::new(policy, None, widest));
                shared.store(Some(config.clone()));
                config
            }
        }
    }

    /// Makes the change to the default. `migrate_all` must then move every word to it, so that the
    /// next change finds no word that is two generations old.
    ///
    /// If a user's clock panics in `migrate_all`, that is run again, so no change is left half made.
    pub fn set(
        &self,
        change: Change,
        read_clock: impl FnOnce() -> Nanos,
        migrate_all: impl Fn(),
    ) -> Result<(), Error> {
        let _turn = lock(&self.setters);
        let old = Config::clone(&self.current());
        let (Change::Policy(policy) | Change::RoomFor(policy, _)) = change;
        old.metered.unwrap_or(policy).check_change_to(policy)?;
        let mut next = match change {
            Change::Policy(_) => Config::new(policy, old.metered, old.widest),
            Change::RoomFor(_, count) => Config::new(
                old.policy,
                old.metered.or(Some(policy)),
                old.widest.max(count),
            ),
        };
        if next.policy == old.policy && next.is_same_rule(&old) {
            return Ok(());
        }
        let number = self.changes.load(Acquire) + 1;
        (next.number, next.mask) = (Some(number), Mask::new(number % 2 == 1, hash(number)));
        next.since = read_clock();
        next.change = old.change_to(&next, old.change, next.since);
        next.previous = Some(Arc::new(Config {
            previous: None,
            ..old
        }));
        self.changes.store(number, SeqCst);
        self.latest.store(Some(Arc::new(next)));
        // Pairs with the fence after a claim on a slot. Either the claimer sees this config, or
        // `migrate_all` sees the claim and revokes it.
        fence(SeqCst);
        let _finish = OnPanic(&migrate_all);
        migrate_all();
        Ok(())
    }
}

struct OnPanic<'a>(&'a dyn Fn());

impl Drop for OnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0();
        }
    }
}
