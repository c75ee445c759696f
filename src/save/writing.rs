//! Gathers a limiter's state while other threads decide.

use std::collections::HashMap;

use super::format::{Body, Keying, Pause, SavedLimit};
use crate::algorithm::Usage;
use crate::engine::{Cell, Config, Shared, Step};
use crate::policy::Policy;
use crate::time::Nanos;

/// How many times to try copying a log that other threads keep changing, before sealing it.
const TRIES_UNSEALED: u32 = 4;

pub(super) struct Saver<'a> {
    shared: &'a Shared,
    /// The default config when the save began.
    default: Config,
    unix_zero: Option<Nanos>,
    own_policies: Vec<String>,
    numbers: HashMap<Policy, u32>,
}

impl<'a> Saver<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            default: Config::clone(&shared.configs.current()),
            unix_zero: shared.clock.unix_zero(),
            own_policies: Vec::new(),
            numbers: HashMap::new(),
        }
    }

    fn file_time(&self, reading: Nanos) -> Nanos {
        reading + self.unix_zero.unwrap_or_default()
    }

    /// What the cell has used, unless it is idle.
    pub fn cell(&mut self, id: u64, cell: Cell<'_>) -> Option<SavedLimit> {
        let mut tries = 0;
        let (config, usage, now) = cell.update(|limit| {
            tries += 1;
            let copy = |usage| (limit.config.clone(), usage, limit.now);
            if tries > TRIES_UNSEALED && limit.is_on_heap() && limit.rule().has_history() {
                limit.edit(|usage| copy(usage.clone()))
            } else {
                Step::Return(copy(limit.usage()))
            }
        })?;
        self.limit(id, &config, &usage, now)
    }

    /// `usage` as it is saved, unless it is idle.
    pub fn limit(
        &mut self,
        id: u64,
        config: &Config,
        usage: &Usage,
        now: Nanos,
    ) -> Option<SavedLimit> {
        let is_default = !config.is_own() && config.metered == self.default.metered;
        let (metered, mut spent) = (config.metered?, config.rule.export(usage, now)?);
        for spent in &mut spent {
            spent.until = self.file_time(spent.until);
        }
        // A default that was set during the save is written as the limit's own policy.
        let policy = if is_default {
            0
        } else {
            self.number_of(metered)
        };
        Some(SavedLimit { id, policy, spent })
    }

    fn number_of(&mut self, policy: Policy) -> u32 {
        *self.numbers.entry(policy).or_insert_with(|| {
            self.own_policies.push(policy.to_string());
            self.own_policies.len() as u32
        })
    }

    pub fn finish(
        self,
        keying: Option<Keying>,
        keys: Vec<SavedLimit>,
        floors: Vec<SavedLimit>,
    ) -> Body {
        let (holds, now) = (self.shared.holds.all(), self.shared.clock.read());
        let holds = holds.into_iter().filter(|(_, hold)| hold.forget_at > now);
        let pauses = holds.map(|(key, hold)| Pause {
            key,
            until: self.file_time(hold.paused_until),
            forget_at: self.file_time(hold.forget_at),
        });
        Body {
            keying,
            is_unix_time: self.unix_zero.is_some(),
            saved_at: self.file_time(now),
            default_policy: self.default.metered.map(|policy| policy.to_string()),
            pauses: pauses.collect(),
            own_policies: self.own_policies,
            keys,
            floors,
        }
    }
}
