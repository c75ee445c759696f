//! A policy as worked out for the engine, and a limiter's current one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU32;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use once_cell::race::OnceBox;

use super::word::{Mask, Packed};
use crate::algorithm::{PeriodChange, Rule, State, Usage};
use crate::error::Error;
use crate::policy::Policy;
use crate::sync::{ArcSwapOption, AtomicU64, LazyArray, Loaded, Mutex, fence, lock};
use crate::time::Nanos;

/// The race tests keep few configs, so that they also reach those that are not kept.
const IS_RACE_TEST: bool = cfg!(any(test, tickgate_loom));
/// How many default configs a limiter keeps for as long as it lives. A kept config is read with no
/// reference counting.
const KEPT_DEFAULTS: usize = if IS_RACE_TEST { 2 } else { 8 };
/// How many of keys' own configs it keeps in the same way.
const KEPT_OWN: usize = if IS_RACE_TEST { 2 } else { 1024 };
/// How many entries of the hash table of kept configs are tried for a key's own.
const PROBES: usize = 8;
/// How many more of keys' own configs are cached for other keys to share.
const CACHED: usize = 128;

/// Either a limiter's default config, or one for keys that have their own policy.
#[derive(Clone)]
pub(crate) struct Config {
    pub rule: Rule,
    /// For a default config, how many changes came before it. `None` marks a key's own.
    pub number: Option<u64>,
    /// For a key's own config, its index among those that are kept. A slot names its key's config by
    /// this index, so a key whose config is not kept has its state on the heap.
    pub kept_index: Option<u16>,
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
        let widest = widen(widest, policy);
        let layout = hash((metered, widest));
        Self {
            rule: Rule::new(metered.unwrap_or(policy), widest),
            number: None,
            kept_index: None,
            mask: Mask::own(layout),
            layout: NonZeroU32::MIN | layout as u32,
            is_metered: policy.rate().is_some(),
            policy,
            metered,
            widest,
            since: Nanos::ZERO,
            change: None,
            previous: None,
        }
    }

    /// Whether this is for keys that have their own policy, and not a limiter's default.
    #[inline]
    pub fn is_own(&self) -> bool {
        self.number.is_none()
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
            _ => self.is_own() && self.policy == *own.unwrap_or(&default.policy),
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

/// The largest amount that a limit has had, once it has also had `policy`.
fn widen(widest: u64, policy: Policy) -> u64 {
    policy
        .rate()
        .map_or(widest, |rate| rate.amount().max(widest))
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
    Kept(&'a Arc<Config>),
    /// The first config, and the latest if one has been published.
    Latest(&'a Arc<Config>, Loaded<Config>),
}

impl Deref for Current<'_> {
    type Target = Arc<Config>;

    #[inline]
    fn deref(&self) -> &Arc<Config> {
        match self {
            Self::Kept(kept) => kept,
            Self::Latest(first, latest) => latest.as_ref().unwrap_or(first),
        }
    }
}

/// All of a limiter's configs.
pub(crate) struct Configs {
    first: Arc<Config>,
    /// The other kept default configs, by number. Each is stored before `changes` reaches its number.
    kept_defaults: LazyArray<OnceBox<Arc<Config>>>,
    /// How many changes have begun. It rises before `latest` is replaced.
    changes: AtomicU64,
    latest: ArcSwapOption<Config>,
    /// A hash table of keys' own configs. An entry is written once and never freed.
    kept_own: LazyArray<OnceBox<Arc<Config>>>,
    /// Keys' own configs that found no room there. A newer one replaces an older.
    cached_own: LazyArray<ArcSwapOption<Config>>,
    setters: Mutex<()>,
}

impl Configs {
    pub fn new(policy: Policy) -> Self {
        Self {
            first: Arc::new(Config {
                number: Some(0),
                mask: Mask::FIRST,
                ..Config::new(policy, None, 0)
            }),
            kept_defaults: LazyArray::new(KEPT_DEFAULTS),
            changes: AtomicU64::new(0),
            latest: ArcSwapOption::default(),
            kept_own: LazyArray::new(KEPT_OWN),
            cached_own: LazyArray::new(CACHED),
            setters: Mutex::new(()),
        }
    }

    /// The current default config, if it is one of those that are kept.
    #[inline(always)]
    pub(super) fn kept(&self) -> Option<&Arc<Config>> {
        match self.changes.load(Acquire) {
            0 => Some(&self.first),
            number if number < KEPT_DEFAULTS as u64 => {
                self.kept_defaults.get(number as usize)?.get()
            }
            _ => None,
        }
    }

    /// As [`Self::current`], but faster for a kept config. Any other is kept alive in `loaded`.
    #[inline(always)]
    pub fn current_in<'a>(&'a self, loaded: &'a mut Option<Loaded<Config>>) -> &'a Config {
        if let Some(kept) = self.kept() {
            return kept;
        }
        loaded
            .insert(self.latest.load())
            .as_deref()
            .unwrap_or(&self.first)
    }

    #[inline]
    pub fn current(&self) -> Current<'_> {
        match self.kept() {
            Some(kept) => Current::Kept(kept),
            None => Current::Latest(&self.first, self.latest.load()),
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
        let widest = widen(widest, policy);
        let start = hash((policy, widest)) as u32 as usize;
        let is_wanted = |config: &&Arc<Config>| (config.policy, config.widest) == (policy, widest);
        let keep = |index: usize| {
            self.kept_own.get_or_allocate(index).get_or_init(|| {
                Box::new(Arc::new(Config {
                    kept_index: Some(index as u16),
                    ..Config::new(policy, None, widest)
                }))
            })
        };
        let indices = (0..PROBES).map(|probe| start.wrapping_add(probe) % KEPT_OWN);
        if let Some(kept) = indices.map(keep).find(is_wanted) {
            return kept.clone();
        }
        let cached = self.cached_own.get_or_allocate(start % CACHED);
        match &*cached.load() {
            Some(config) if is_wanted(&config) => config.clone(),
            _ => {
                let config = Arc::new(Config::new(policy, None, widest));
                cached.store(Some(config.clone()));
                config
            }
        }
    }

    /// The key's own config that is kept at `index`.
    #[inline]
    pub(super) fn own_at(&self, index: u16) -> Option<&Arc<Config>> {
        self.kept_own.get(index.into())?.get()
    }

    /// Publishes a new default config. `migrate_all` must then move every word to it, so that the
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
        let next = Arc::new(next);
        if number < KEPT_DEFAULTS as u64 {
            _ = self
                .kept_defaults
                .get_or_allocate(number as usize)
                .set(Box::new(next.clone()));
        }
        self.changes.store(number, SeqCst);
        self.latest.store(Some(next));
        // Pairs with the fence after a claim on a slot. Either the claimer sees this config, or
        // `migrate_all` sees the claim and revokes it.
        fence(SeqCst);
        let _finish = OnPanic(&migrate_all);
        migrate_all();
        Ok(())
    }
}

/// Runs its function if it is dropped during a panic.
struct OnPanic<'a>(&'a dyn Fn());

impl Drop for OnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0();
        }
    }
}
