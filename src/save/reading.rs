//! Checks saved state, and merges it into a limiter.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::format::{Body, Pause, SavedLimit, damaged};
use crate::algorithm::{Rule, Usage};
use crate::engine::{Change, Config, Hold, Shared, Snapshot, Step};
use crate::error::Error;
use crate::operations::{Handle, Place};
use crate::policy::Policy;
use crate::sync::lock;
use crate::table::{Floors, Table};
use crate::time::Nanos;

/// A policy that the file names.
#[derive(Clone, Copy)]
struct SavedPolicy {
    policy: Policy,
    /// The largest saved count that a word under it must have room for.
    widest: u64,
    /// The largest count that its algorithm can hold.
    most_counted: u64,
    has_counts: bool,
}

impl SavedPolicy {
    fn parse(text: &str) -> Result<Self, Error> {
        let policy = text.parse::<Policy>();
        let policy = policy.map_err(|error| error.context("a saved policy cannot be used"))?;
        let rate = policy
            .rate()
            .ok_or_else(|| damaged("a policy has no rate"))?;
        let rule = Rule::new(policy, rate.amount());
        Ok(Self {
            policy,
            widest: 0,
            most_counted: rule.most_counted(),
            has_counts: rule.has_counts(),
        })
    }
}

/// Checks all that the checksum does not vouch for, and returns the policies by their numbers.
/// Number zero is the default, which is `None` if the limiter never had a rate.
fn check(body: &Body) -> Result<Vec<Option<SavedPolicy>>, Error> {
    let own = body.own_policies.iter().map(Some);
    let mut policies = Vec::new();
    for text in [body.default_policy.as_ref()].into_iter().chain(own) {
        policies.push(text.map(|text| SavedPolicy::parse(text)).transpose()?);
    }
    for limit in body.keys.iter().chain(&body.floors) {
        let Some(Some(saved)) = policies.get_mut(limit.policy as usize) else {
            return Err(damaged("a limit has no policy"));
        };
        let counts = limit.spent.iter().map(|spent| spent.count);
        if counts.clone().fold(0, u64::saturating_add) > saved.most_counted {
            return Err(damaged("a count is out of range"));
        }
        if !limit.spent.is_sorted_by_key(|spent| spent.until) {
            return Err(damaged("times are out of order"));
        }
        if saved.has_counts {
            saved.widest = counts.fold(saved.widest, u64::max);
        }
    }
    let floor_count = body.keying.as_ref().map_or(0, |keying| keying.floor_count);
    let keys = body.keys.iter().map(|key| key.id);
    let mut keys = keys.chain(body.pauses.iter().map(|pause| pause.key));
    // Every fingerprint is odd.
    if keys.any(|key| key % 2 == 0)
        || body
            .floors
            .iter()
            .any(|floor| floor.id >= floor_count.into())
    {
        return Err(damaged("a key or a floor is out of range"));
    }
    Ok(policies)
}

pub(super) struct Restorer<'a> {
    shared: &'a Shared,
    now: Nanos,
    /// The time in the file's terms that `now` stands for.
    file_now: Nanos,
    /// Whether the limiter's clock counts from the same zero as the file's, and is not behind it.
    is_continuous: bool,
    /// One for each saved policy.
    configs: Vec<Option<Arc<Config>>>,
}

/// A saved limit that still has permits in use.
struct Restored<'a> {
    config: &'a Arc<Config>,
    is_own: bool,
    usage: Usage,
}

impl Restored<'_> {
    /// Merges it into `limit`. A key that already has its own policy here keeps that.
    fn merge_into(&self, limit: &Snapshot<'_>) -> Step<()> {
        let (saved, live) = (self.config, limit.config);
        let is_wider = live.policy == saved.policy && live.widest < saved.widest;
        let moves = self.is_own && (!live.is_own() || is_wider);
        let wide_enough = (moves && live.widest > saved.widest)
            .then(|| limit.shared.configs.own(saved.policy, live.widest));
        let config = wide_enough
            .as_ref()
            .unwrap_or(if moves { saved } else { live });
        limit.absorb(config, saved, &self.usage)
    }
}

impl<'a> Restorer<'a> {
    /// Checks `body`, and uses `change` to make room for its counts in the default config. On an
    /// error the limiter is as it was, and nothing can fail after this.
    pub fn new(
        shared: &'a Shared,
        body: &Body,
        change: impl FnOnce(Change) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let policies = check(body)?;
        if let Some(SavedPolicy { policy, widest, .. }) = policies[0] {
            change(Change::RoomFor(policy, widest)).map_err(|error| {
                error.context(format_args!(
                    "the state was saved under `{policy}`, so in this limiter"
                ))
            })?;
        }
        let least = shared.configs.current().widest;
        let config = |(number, policy): (usize, Option<SavedPolicy>)| {
            let SavedPolicy { policy, widest, .. } = policy?;
            // Keys share the config that their next call will look for.
            let is_shared = number > 0 && shared.configs.current().accepts(policy);
            Some(
                shared
                    .configs
                    .own(policy, if is_shared { widest.max(least) } else { widest }),
            )
        };
        let (unix_zero, now) = (shared.clock.unix_zero(), shared.clock.read());
        let file_now = now + unix_zero.unwrap_or_default();
        let is_continuous = unix_zero.is_some() == body.is_unix_time && file_now >= body.saved_at;
        Ok(Self {
            shared,
            now,
            file_now: if is_continuous {
                file_now
            } else {
                body.saved_at
            },
            is_continuous,
            configs: policies.into_iter().enumerate().map(config).collect(),
        })
    }

    /// The limiter's clock at a time in the file, or zero for one before that clock began.
    fn clock_time(&self, time: Nanos) -> Nanos {
        let later = self.now + time.since(self.file_now);
        later.since(self.file_now.since(time)).min(Nanos::MAX)
    }

    fn import(&self, limit: &mut SavedLimit) -> Option<Restored<'_>> {
        let config = self.configs[limit.policy as usize].as_ref()?;
        for spent in &mut limit.spent {
            spent.until = self.clock_time(spent.until);
        }
        Some(Restored {
            usage: config
                .rule
                .import(&mut limit.spent, self.now, self.is_continuous)?,
            is_own: limit.policy > 0 && self.shared.configs.current().accepts(config.policy),
            config,
        })
    }

    /// A paused key that has no slot is not given one. Its next call finds the pause by its key.
    fn pause(&self, place: Place<'_>, key: u64, pause: &Pause) {
        let (shared, until) = (self.shared, self.clock_time(pause.until).max(Nanos(1)));
        if self.clock_time(pause.forget_at) <= self.now {
            return;
        }
        let mut queues = lock(&shared.queues);
        let mut hold = shared.holds.get(key);
        let resumed = until + shared.configs.current().rule.bounds().refill;
        hold = Hold {
            paused_until: hold.paused_until.max(until),
            forget_at: hold
                .forget_at
                .max(resumed)
                .max(self.clock_time(pause.forget_at)),
            ..hold
        };
        // The hold is written before the flag, so that a decision that sees the flag finds it.
        queues.set_hold(&shared.holds, key, hold, self.now);
        if let Some(cell) = place.cell() {
            cell.update(|limit| limit.set_held(true));
        }
    }

    pub fn restore_whole(self, handle: Handle<'_>, body: Body) {
        for pause in &body.pauses {
            self.pause(handle.place, handle.key(), pause);
        }
        for mut limit in body.keys {
            if let Some(saved) = self.import(&mut limit) {
                handle.update(|whole| whole.absorb(whole.config, saved.config, &saved.usage));
            }
        }
    }

    pub fn restore_table(self, table: &Table, body: Body, floor_count: u32) {
        for pause in &body.pauses {
            self.pause(Place::Key(table, pause.key), pause.key, pause);
        }
        // A key that is here already, and has no record of its own, was saved in its floor.
        let mut newcomers = HashMap::<u64, Vec<u64>>::new();
        if !body.floors.is_empty() && table.keys().next().is_some() {
            let saved: HashSet<_> = body.keys.iter().map(|key| key.id).collect();
            for key in table
                .keys()
                .map(|cell| cell.key)
                .filter(|key| !saved.contains(key))
            {
                let floor = Floors::number_among(key, floor_count as usize);
                newcomers.entry(floor as u64).or_default().push(key);
            }
        }
        // Keys go before floors, or each would start from a floor that it was never under.
        for mut key in body.keys {
            if let Some(saved) = self.import(&mut key) {
                let policy = saved.is_own.then_some(saved.config.policy);
                table.update(key.id, policy, |limit| saved.merge_into(limit));
            }
        }
        for mut floor in body.floors {
            let Some(saved) = self.import(&mut floor) else {
                continue;
            };
            let raise =
                |limit: &Snapshot<'_>| limit.absorb(limit.config, saved.config, &saved.usage);
            for &key in newcomers.get(&floor.id).into_iter().flatten() {
                table.update(key, None, raise);
            }
            for number in table.floors.covering(floor.id as u32, floor_count) {
                if saved.is_own {
                    table
                        .floors
                        .raise_own(number, saved.config, &saved.usage, self.now);
                } else {
                    table.floors.cell(self.shared, number).update(raise);
                }
            }
        }
    }
}
