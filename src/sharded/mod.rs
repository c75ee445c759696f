//! A token bucket whose threads lease permits from it and spend them alone.

mod lease_cache;
mod pool;

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use lease_cache::{LeaseCache, covers};
use pool::Pool;

use crate::algorithm::Remaining;
use crate::clock::Clock;
use crate::decision::{Decision, Denied, Grant};
use crate::engine::{Snapshot, Step};
use crate::error::Error;
use crate::limiter::Limiter;
use crate::operations::Handle;
use crate::policy::{Kind, Policy};
use crate::sync::ThreadLocal;
use crate::time::Nanos;

/// All leases together hold at most the burst divided by this. As much again can be counted as
/// lent after it has been spent, so at most 1% of the burst is out of reach.
const POOLS_IN_BURST: u64 = 200;
/// A lease for this many calls makes its renewal too cheap to matter.
const CALLS_PER_LEASE: u64 = 1024;

/// One limit that threads take from without touching the clock or a shared cache line.
///
/// Each thread leases a few permits of a token bucket and spends them alone. It never admits
/// more than [`Limiter`] would allow in any span, and under overload admits at least 99% of
/// that. Use it when the burst is at least 100,000 and most calls pass. With a smaller burst, with
/// any other algorithm, and for refusals, it is no faster than [`Limiter`].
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
    /// Set for every algorithm but the token bucket. No change of policy can alter that.
    never_leases: bool,
    /// How many leases there are. This and the next field only choose the size of leases, so they
    /// need no memory ordering.
    threads: AtomicU64,
    /// Leasing stops until this time, so that a call for nearly the whole burst can pass.
    no_leases_until: AtomicU64,
}

/// Permits that one thread has taken from the central bucket and has yet to spend.
struct Lease {
    /// The lease is void unless this is the pool's epoch.
    epoch: Cell<u32>,
    left: Cell<u64>,
    /// What the central bucket had left when the lease was last renewed.
    remaining: Cell<Remaining>,
    /// This thread's part of the pool, which is the most that `left` may be.
    share: Cell<u32>,
    /// The share to ask for at the next renewal.
    next_share: Cell<u32>,
    limits: Cell<LeaseLimits>,
}

/// What the policy of a lease's epoch allows.
#[derive(Clone, Copy, Default)]
struct LeaseLimits {
    /// The most that all leases together may hold.
    pool: u32,
    burst: u64,
    /// How long an empty bucket takes to fill.
    refill_time: Nanos,
    is_unlimited: bool,
}

impl LeaseLimits {
    /// Whether `cost` fits in the burst, but not in what leases may leave of it.
    fn needs_recall(self, cost: u64) -> bool {
        cost > self.burst - u64::from(self.pool) && cost <= self.burst
    }

    fn of(policy: Policy) -> Self {
        let Kind::TokenBucket { rate, burst } = policy.0 else {
            return Self {
                is_unlimited: policy == Policy::unlimited(),
                ..Self::default()
            };
        };
        Self {
            pool: (burst / POOLS_IN_BURST).try_into().unwrap_or(u32::MAX),
            burst,
            refill_time: rate.time_for(burst),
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
            never_leases: policy.rate().is_some() && !matches!(policy.0, Kind::TokenBucket { .. }),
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
    /// The same as for [`Limiter::set_policy`].
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        if policy != self.policy() {
            self.central.set_policy(policy)?;
            self.recall();
        }
        Ok(())
    }

    /// Takes `cost` permits if they are there now.
    ///
    /// A grant from a lease gives `remaining` and `reset_after` as they were when the lease was
    /// taken, less what this thread has spent since.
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
        if self.never_leases {
            // Returning the answer directly makes the compiler keep every answer in memory, which
            // slows the leased calls by a third.
            let grant = self.central.try_acquire(cost)?;
            return Ok(grant);
        }
        match self.leases.get() {
            Some(lease) if lease.epoch.get() == epoch && covers(lease.left.get(), cost) => {
                lease.left.set(lease.left.get() - cost);
                let remaining = lease.remaining.get().plus(lease.left.get());
                LeaseCache::top_up(owner, cost, &lease.left, &lease.remaining);
                Ok(Grant::unbooked(cost, remaining))
            }
            _ => self.acquire_centrally(cost),
        }
    }

    /// The permits in the central bucket and in this thread's lease. It takes nothing.
    ///
    /// Permits that other threads have leased are left out, so it can be below what [`Limiter`]
    /// would say by up to 1% of the burst.
    ///
    /// ```
    /// let clock = tickgate::ManualClock::new().clock();
    /// let limiter = tickgate::ShardedLimiter::with_clock("500000/s".parse()?, clock);
    /// limiter.try_acquire(100)?;
    /// assert_eq!(limiter.available(), 499_900);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn available(&self) -> u64 {
        let leasable = self.central.handle().update(|snapshot| {
            let loans = self.pool.load();
            let lease = self.leases.get();
            let lease = lease.filter(|lease| lease.epoch.get() == loans.epoch);
            let own = lease.map_or(0, |lease| {
                lease.left.get() + LeaseCache::held(self.owner(loans.epoch))
            });
            let central = central_less_lent(snapshot, loans.lent)
                .filter(|_| snapshot.config.is_metered && !self.never_leases);
            Step::Return(central.map(|central| central.remaining().plus(own).permits))
        });
        leasable.unwrap_or_else(|| self.central.available())
    }

    #[cfg(feature = "tower")]
    pub(crate) fn central(&self) -> &Limiter {
        &self.central
    }

    /// As [`Limiter::settle`]. A lease's permits came from the central bucket, and go back there.
    #[cfg(feature = "tower")]
    pub(crate) fn settle(&self, mut grant: Grant, true_cost: u64) {
        let central = self.central.handle();
        if matches!(self.policy().0, Kind::TokenBucket { .. }) {
            let epoch = self.central.shared.refunds.epoch();
            grant.receipt.owner = central.owner();
            grant.receipt.stamp = crate::decision::Receipt::stamp(epoch, grant.receipt.layout());
        }
        central.settle(grant, true_cost);
    }

    /// Identifies this limiter and epoch to the lease cache, which serves all limiters.
    #[inline(always)]
    fn owner(&self, epoch: u32) -> u64 {
        self.central.shared.id ^ u64::from(epoch)
    }

    /// Decides a call that this thread's lease does not cover.
    #[cold]
    #[inline(never)]
    fn acquire_centrally(&self, cost: u64) -> Decision {
        let lease = self.lease();
        let cached = LeaseCache::empty(self.owner(lease.epoch.get()));
        lease.left.set(lease.left.get() + cached);
        let limits = lease.limits.get();
        if lease.left.get() == 0 && !limits.needs_recall(cost) && cost <= limits.burst {
            // Leases only make the central bucket count as emptier, so what it refuses without
            // them it also refuses with them. This way a refusal writes nothing.
            self.central.peek(cost)?;
        }
        let grant = self.renew(lease, cost)?;
        if limits.is_unlimited {
            lease.left.set(u64::MAX);
            lease.remaining.set(Remaining::NONE);
        }
        Ok(grant)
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
                next_share: Cell::new(0),
                limits: Cell::default(),
            })
        });
        if lease.epoch.replace(epoch) != epoch {
            lease.left.set(0);
            lease.share.set(0);
            lease.next_share.set(0);
            lease.limits.set(LeaseLimits::of(self.policy()));
        }
        lease
    }

    /// Takes what the call still needs, and a new lease with it.
    fn renew(&self, lease: &Lease, cost: u64) -> Decision {
        let limits = lease.limits.get();
        if limits.needs_recall(cost) {
            // A cost this large cannot pass while permits are lent, and an idle thread may keep
            // its lease for ever. So leases are recalled, and stop until the bucket can be full.
            let now = self.central.shared.clock.read();
            self.no_leases_until
                .fetch_max((now + limits.refill_time.times(2)).0, Relaxed);
            if self.pool.load().lent > 0 {
                self.recall();
            }
        }
        let (epoch, wanted) = (lease.epoch.get(), lease.next_share.get());
        if wanted > lease.share.get()
            && self
                .pool
                .resize(epoch, lease.share.get(), wanted, limits.pool)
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
            pay_and_refill(snapshot, loans.lent, cost, left, share)
                .map(|(decision, left)| (decision, left, may_lease))
        });
        lease.left.set(left);
        let grant = decision.map_err(|denied| Denied {
            remaining: denied.remaining.plus(left),
            ..denied
        })?;
        lease.remaining.set(grant.remaining);
        // The old share may have been spent just now, which only a write to the central bucket
        // records. Shrinking the share without one would let those permits be taken again.
        if grant.cost() > 0
            && share < lease.share.get()
            && left <= share.into()
            && self
                .pool
                .resize(epoch, lease.share.get(), share, limits.pool)
        {
            lease.share.set(share);
        }
        // A share starts small and doubles, so that a thread that seldom calls holds little.
        let fair = u64::from(limits.pool) / (2 * self.threads.load(Relaxed).max(2));
        let wanted = (2 * u64::from(share))
            .max(cost)
            .min(cost.saturating_mul(CALLS_PER_LEASE))
            .min(fair);
        lease.next_share.set(if may_lease && cost <= fair {
            wanted as u32
        } else {
            0
        });
        Ok(Grant::unbooked(cost, grant.remaining.plus(left)))
    }

    /// Voids every lease, and counts all that was lent as used.
    fn recall(&self) {
        self.pool.recall(|lent| {
            self.central
                .handle()
                .update(|snapshot| match central_less_lent(snapshot, lent) {
                    Some(short) if lent > 0 => snapshot.set_state(short.state),
                    _ => Step::Return(()),
                });
        });
    }
}

/// The central bucket, counted no fuller than its burst less what is lent.
fn central_less_lent<'a>(snapshot: &Snapshot<'a>, lent: u32) -> Option<Snapshot<'a>> {
    let bucket = snapshot.rule().as_bucket()?;
    Some(snapshot.with_state(bucket.short_of(snapshot.state, snapshot.now, lent.into())))
}

/// Pays `cost` from a lease that has `left` permits, and the rest from the central bucket. Refills
/// the lease up to `share`, and returns the decision with what the lease then holds.
fn pay_and_refill(
    snapshot: &Snapshot<'_>,
    lent: u32,
    cost: u64,
    left: u64,
    share: u64,
) -> Step<(Decision, u64)> {
    let Some(central) = central_less_lent(snapshot, lent).filter(|_| snapshot.config.is_metered)
    else {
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
