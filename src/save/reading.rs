//! Checks saved state, and merges it into a limiter.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::format::{Body, Limit, Pause, damaged};
use crate::algorithm::{Rule, Usage};
use crate::engine::{Change, Config, Hold, Shared, Snapshot, Step};
use crate::error::Error;
use crate::operations::{Handle, Place};
use crate::policy::Policy;
use crate::sync::lock;
use crate::table::{Floors, Table};
use crate::time::Nanos;

/// A saved policy, and the largest count under it that a word must have room for.
pub(super) type Policies = Vec<Option<(Policy, u64)>>;

/// Checks all that the checksum does not vouch for, and reads the policies.
pub(super) fn check(body: &Body) -> Result<Policies, Error> {
    let own = body.own_policies.iter().map(Some);
    let mut policies = Vec::new();
    for text in [body.default_policy.as_ref()].into_iter().chain(own) {
        let policy = text.map(|text| text.parse::<Policy>()).transpose();
        let policy = policy.map_err(|error| error.context("a saved policy cannot be used"))?;
        policies.push(match policy.map(|policy| (policy, policy.rate())) {
            Some((policy, Some(rate))) => {
                let rule = Rule::new(policy, rate.amount());
                Some((policy, 0, rule.most_counted(), rule.has_counts()))
            }
            Some((_, None)) => return Err(damaged("a policy has no rate")),
            None => None,
        });
    }
    for limit in body.keys.iter().chain(&body.floors) {
        let Some(Some((_, widest, most, has_counts))) = policies.get_mut(limit.policy as usize)
        else {
            return Err(damaged("a limit has no policy"));
        };
        let counts = limit.spent.iter().map(|spent| spent.count);
        if counts.clone().fold(0, u64::saturating_add) > *most {
            return Err(damaged("a count is out of range"));
        }
        if !limit.spent.is_sorted_by_key(|spent| spent.until) {
            return Err(damaged("times are out of order"));
        }
        if *has_counts {
            *widest = counts.fold(*widest, u64::max);
        }
    }
    let floor_count = body.keying.as_ref().map_or(0, |keying| keying.floor_count);
    let keys = body.keys.iter().map(|key| key.id);
    let mut keys = keys.chain(body.pauses.iter().map(|pause| pause.key));
    if keys.any(|key| key % 2 == 0)
        || body
            .floors
            .iter()
            .any(|floor| floor.id >= floor_count.into())
    {
        return Err(damaged("a key or a floor is out of range"));
    }
    let policies = policies.into_iter();
    Ok(policies
        .map(|policy| policy.map(|(policy, widest, ..)| (policy, widest)))
        .collect())
}

pub(super) struct Reading<'a> {
    shared: &'a Shared,
    now: Nanos,
    /// The time in the file's terms that `now` stands for.
    file_now: Nanos,
    /// Whether the file's clock has gone on to the limiter's, and not back.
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
    /// Merges it into `limit`. A policy that a key has been given since the start stays.
    fn merge_into(&self, limit: &Snapshot<'_>) -> Step<()> {
        let (saved, live) = (self.config, limit.config);
        let is_wider = live.policy == saved.policy && live.widest < saved.widest;
        let moves = self.is_own && (live.number.is_some() || is_wider);
        let wide_enough = (moves && live.widest > saved.widest)
            .then(|| limit.shared.configs.own(saved.policy, live.widest));
        let config = wide_enough
            .as_ref()
            .unwrap_or(if moves { saved } else { live });
        limit.absorb(config, saved, &self.usage)
    }
}

impl<'a> Reading<'a> {
    /// `change` is the limiter's way to change its default config. If that fails, nothing has
    /// changed, and nothing can fail after it.
    pub fn new(
        shared: &'a Shared,
        body: &Body,
        policies: Policies,
        change: impl FnOnce(Change) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        if let Some((policy, widest)) = policies[0] {
            change(Change::RoomFor(policy, widest)).map_err(|error| {
                error.context(format_args!(
                    "the state was saved under `{policy}`, so in this limiter"
                ))
            })?;
        }
        let least = shared.configs.current().widest;
        let config = |(number, policy): (usize, Option<(Policy, u64)>)| {
            let (policy, widest) = policy?;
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
    fn reading(&self, time: Nanos) -> Nanos {
        let later = self.now + time.since(self.file_now);
        later.since(self.file_now.since(time)).min(Nanos::MAX)
    }

    fn import(&self, limit: &mut Limit) -> Option<Restored<'_>> {
        let config = self.configs[limit.policy as usize].as_ref()?;
        for spent in &mut limit.spent {
            spent.until = self.reading(spent.until);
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
        let (shared, until) = (self.shared, self.reading(pause.until).max(Nanos(1)));
        if self.reading(pause.forget_at) <= self.now {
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
                .max(self.reading(pause.forget_at)),
            ..hold
        };
        // The hold is written before the flag, so that a decision that sees the flag finds it.
        queues.set_hold(&shared.holds, key, hold, self.now);
        if let Some(cell) = place.cell() {
            cell.update(|limit| limit.set_held(true));
        }
    }

    pub fn into_whole(self, handle: Handle<'_>, body: Body) {
        for pause in &body.pauses {
            self.pause(handle.place, handle.key(), pause);
        }
        for mut limit in body.keys {
            if let Some(saved) = self.import(&mut limit) {
                handle.update(|whole| whole.absorb(whole.config, saved.config, &saved.usage));
            }
        }
    }

    pub fn into_table(self, table: &Table, body: Body, floor_count: u32) {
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
