mod lease_cache;
mod pool;
mod refusal_cache;

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use lease_cache::LeaseCache;
use pool::Pool;
use refusal_cache::RefusalCache;

use crate::algorithm::Remaining;
use crate::clock::{Clock, Coarse};
use crate::decision::{Decision, Denied, Grant};
use crate::engine::{Snapshot, Step};
use crate::error::Error;
use crate::limiter::Limiter;
use crate::operations::Handle;
use crate::policy::{Kind, Policy};
use crate::sync::ThreadLocal;
use crate::time::Nanos;

/// Leases are at most this part of the burst. As much again can be left unused in them.
const POOL_SHARE: u64 = 200;
/// A lease for this many calls makes its renewal too cheap to matter.
const CALLS_A_LEASE: u64 = 1024;

/// One limit that threads take from without touching the clock or a shared cache line.
///
/// Each thread leases a few permits of a token bucket and spends them alone. It never admits
/// more than [`Limiter`] would allow in any span, and under overload admits at least 99% of
/// that. Leases pay from a burst of about 100,000. Other algorithms take the exact path.
///
/// ```
/// let limiter = tickgate::ShardedLimiter::new("5000000/s burst 500000".parse()?);
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| assert!(limiter.try_acquire(1).is_ok()));
///     }
/// });
/// # Ok::<(), tickgate::Error>(())
/// ```
pub struct ShardedLimiter {
    central: Limiter,
    pool: CachePadded<Pool>,
    /// A thread that starts takes over the lease of one that has ended.
    leases: ThreadLocal<CachePadded<Lease>>,
    coarse: Option<Coarse>,
    /// The algorithm has no leases, and no change of policy can give it any.
    is_exact: bool,
    /// These two only size leases, so they need no ordering.
    threads: AtomicU64,
    no_leases_until: AtomicU64,
}

struct Lease {
    epoch: Cell<u32>,
    left: Cell<u64>,
    /// The central word's, when the lease was taken.
    remaining: Cell<Remaining>,
    /// The most that `left` may be.
    share: Cell<u32>,
    /// The share for the next lease.
    wanted: Cell<u32>,
    emptied_bucket: Cell<bool>,
    bounds: Cell<Bounds>,
}

/// What the policy of a lease's epoch allows.
#[derive(Clone, Copy, Default)]
struct Bounds {
    pool: u32,
    burst: u64,
    turnover: Nanos,
    is_unlimited: bool,
}

impl Bounds {
    fn of(policy: Policy) -> Self {
        let Kind::TokenBucket { rate, burst } = policy.0 else {
            return Self {
                is_unlimited: policy == Policy::unlimited(),
                ..Self::default()
            };
        };
        Self {
            pool: (burst / POOL_SHARE).try_into().unwrap_or(u32::MAX),
            burst,
            turnover: rate.time_for(burst),
            ..Self::default()
        }
    }
}

impl ShardedLimiter {
    /// Starts with the whole allowance, on the clock that [`Limiter::new`] would choose.
    pub fn new(policy: Policy) -> Self {
        Self::with_clock(policy, policy.default_clock())
    }

    /// Starts with the whole allowance, on the given clock.
    pub fn with_clock(policy: Policy, clock: Clock) -> Self {
        Self {
            coarse: clock.coarse(),
            is_exact: policy.rate().is_some() && !matches!(policy.0, Kind::TokenBucket { .. }),
            central: Limiter::with_clock(policy, clock),
            pool: CachePadded::default(),
            leases: ThreadLocal::default(),
            threads: AtomicU64::new(0),
            no_leases_until: AtomicU64::new(0),
        }
    }

    /// The policy in force.
    pub fn policy(&self) -> Policy {
        self.central.policy()
    }

    /// As [`Limiter::set_policy`]. Every call that starts after this returns follows the new
    /// policy, and what threads had leased counts as used.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        if policy != self.policy() {
            self.central.set_policy(policy)?;
            self.recall();
        }
        Ok(())
    }

    /// Takes `cost` permits if they are there now.
    ///
    /// An answer from a lease tells `remaining` and `reset_after` as of the lease. On Linux's
    /// real clocks, a refusal may be repeated by the coarse clock, and `retry_after` is then true
    /// to within its tick of 1 to 10 ms.
    ///
    /// # Errors
    ///
    /// If the policy refuses, or the permits are in other threads' leases.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Grant, Denied> {
        let epoch = self.pool.load().epoch;
        let owner = self.owner(epoch);
        if let Some(remaining) = LeaseCache::spend(owner, cost) {
            return Ok(Grant::unbooked(cost, remaining));
        }
        if let Some(denied) = RefusalCache::refusal(owner, cost) {
            return Err(denied);
        }
        if self.is_exact {
            return match self.central.try_acquire(cost) {
                Ok(grant) => Ok(grant),
                Err(denied) => Err(self.note_refusal(owner, cost, denied, Nanos::ZERO)),
            };
        }
        match self.leases.get() {
            Some(lease)
                if lease.epoch.get() == epoch && cost.wrapping_sub(1) < lease.left.get() =>
            {
                lease.left.set(lease.left.get() - cost);
                let remaining = lease.remaining.get().plus(lease.left.get());
                LeaseCache::top_up(owner, cost, &lease.left, &lease.remaining);
                Ok(Grant::unbooked(cost, remaining))
            }
            _ => self.ask_for_lease(cost),
        }
    }

    /// Names this limiter in one epoch to what a thread keeps for all limiters.
    #[inline(always)]
    fn owner(&self, epoch: u32) -> u64 {
        self.central.shared.id ^ u64::from(epoch)
    }

    #[cold]
    #[inline(never)]
    fn ask_for_lease(&self, cost: u64) -> Decision {
        let lease = self.lease();
        let (owner, bounds) = (self.owner(lease.epoch.get()), lease.bounds.get());
        lease.left.set(lease.left.get() + LeaseCache::empty(owner));
        let emptied = self.coarse.filter(|_| {
            lease.emptied_bucket.take() && cost > lease.left.get() && cost <= bounds.pool.into()
        });
        let refusal =
            emptied.and_then(|coarse| RefusalCache::after_emptying(coarse, owner, bounds.turnover));
        let grant = refusal
            .map_or_else(|| self.renew(lease, cost), Err)
            .map_err(|denied| self.note_refusal(owner, cost, denied, bounds.turnover))?;
        if bounds.is_unlimited {
            lease.left.set(u64::MAX);
            lease.remaining.set(Remaining::NONE);
        }
        Ok(grant)
    }

    #[inline(never)]
    fn note_refusal(&self, owner: u64, cost: u64, denied: Denied, turnover: Nanos) -> Denied {
        if let Some(coarse) = self.coarse {
            RefusalCache::begin(coarse, owner, cost, &denied, turnover);
        }
        denied
    }

    /// This thread's lease, emptied if it is from an earlier epoch.
    fn lease(&self) -> &Lease {
        let epoch = self.pool.load().epoch;
        let lease = self.leases.get_or(|| {
            self.threads.fetch_add(1, Relaxed);
            CachePadded::new(Lease {
                epoch: Cell::new(!epoch),
                left: Cell::new(0),
                remaining: Cell::new(Remaining::NONE),
                share: Cell::new(0),
                wanted: Cell::new(0),
                emptied_bucket: Cell::new(false),
                bounds: Cell::default(),
            })
        });
        if lease.epoch.replace(epoch) != epoch {
            lease.left.set(0);
            lease.share.set(0);
            lease.wanted.set(0);
            lease.bounds.set(Bounds::of(self.policy()));
        }
        lease
    }

    /// Takes what the call still needs, and a new lease with it.
    fn renew(&self, lease: &Lease, cost: u64) -> Decision {
        let bounds = lease.bounds.get();
        if cost > bounds.burst - u64::from(bounds.pool) && cost <= bounds.burst {
            // It could wait for ever on permits that an idle thread holds.
            let now = self.central.shared.clock.read();
            self.no_leases_until
                .fetch_max((now + bounds.turnover.times(2)).0, Relaxed);
            if self.pool.load().lent > 0 {
                self.recall();
            }
        }
        let (epoch, wanted) = (lease.epoch.get(), lease.wanted.get());
        if wanted > lease.share.get()
            && self
                .pool
                .resize(epoch, lease.share.get(), wanted, bounds.pool)
        {
            lease.share.set(wanted);
        }
        let share = wanted.min(lease.share.get());
        let (decision, left, may_lease) = self.central.handle().update(|snapshot| {
            let loans = self.pool.load();
            let may_lease = snapshot.now.0 >= self.no_leases_until.load(Relaxed);
            let (left, share) = if loans.epoch == epoch {
                (lease.left.get(), share)
            } else {
                (0, 0)
            };
            let share = if may_lease { share.into() } else { 0 };
            take(snapshot, loans.lent, cost, left, share)
                .map(|(decision, left)| (decision, left, may_lease))
        });
        lease.left.set(left);
        let grant = decision.map_err(|denied| Denied {
            remaining: denied.remaining.plus(left),
            ..denied
        })?;
        lease.remaining.set(grant.remaining);
        lease.emptied_bucket.set(left < share.into());
        // Only a swap has booked what the old share may have been spent on.
        if grant.cost() > 0
            && share < lease.share.get()
            && left <= share.into()
            && self
                .pool
                .resize(epoch, lease.share.get(), share, bounds.pool)
        {
            lease.share.set(share);
        }
        // Shares double, so that a thread that seldom calls holds little.
        let fair = u64::from(bounds.pool) / (2 * self.threads.load(Relaxed).max(2));
        let wanted = (2 * u64::from(share))
            .max(cost)
            .min(cost.saturating_mul(CALLS_A_LEASE))
            .min(fair);
        lease.wanted.set(if may_lease && cost <= fair {
            wanted as u32
        } else {
            0
        });
        Ok(Grant::unbooked(cost, grant.remaining.plus(left)))
    }

    fn recall(&self) {
        self.pool.recall(|lent| {
            self.central
                .handle()
                .update(|snapshot| match less_lent(snapshot, lent) {
                    Some(short) if lent > 0 => snapshot.set_state(short.state),
                    _ => Step::Return(()),
                });
        });
    }
}

/// The central bucket, counted no fuller than its burst less what is lent.
fn less_lent<'a>(snapshot: &Snapshot<'a>, lent: u32) -> Option<Snapshot<'a>> {
    let bucket = snapshot.rule().as_bucket()?;
    Some(snapshot.with_state(bucket.short_of(snapshot.state, snapshot.now, lent.into())))
}

/// Pays `cost` from the `left` of a lease and from the central word, leases up to `share` more,
/// and tells what the lease then holds.
fn take(
    snapshot: &Snapshot<'_>,
    lent: u32,
    cost: u64,
    left: u64,
    share: u64,
) -> Step<(Decision, u64)> {
    let Some(central) = less_lent(snapshot, lent).filter(|_| snapshot.config.is_metered) else {
        return Handle::take_now(snapshot, cost).map(|decision| (decision, 0));
    };
    let needed = if cost > central.rule().bounds().max_cost {
        cost
    } else {
        cost.saturating_sub(left)
    };
    let kept = left.saturating_sub(cost);
    let extra = share
        .saturating_sub(kept)
        .min(central.remaining().permits.saturating_sub(needed));
    Handle::take_now(&central, needed + extra).map(|decision| {
        let left = if decision.is_ok() { kept + extra } else { left };
        (decision, left)
    })
}

impl fmt::Debug for ShardedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedLimiter")
            .field("policy", &self.policy())
            .finish_non_exhaustive()
    }
}
