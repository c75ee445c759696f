//! Several limits, all or nothing.

use std::fmt;
use std::time::Duration;

use crate::algorithm::Request;
use crate::decision::{Decision, Denied, Grant};
use crate::limit::Limit;
use crate::view::Intent;

/// A cost on one limit, from [`Limiter::charge`](crate::Limiter::charge) or
/// [`KeyedLimiter::charge`](crate::KeyedLimiter::charge). Nothing is taken until it is given to
/// [`all`].
#[derive(Clone, Copy)]
#[must_use = "nothing is taken until it is given to `all`"]
pub struct Charge<'a> {
    pub(crate) limit: Limit<'a>,
    pub(crate) cost: u64,
}

impl Charge<'_> {
    #[inline(always)]
    pub(crate) fn take(self) -> Decision {
        self.limit.reserve(Request::now(self.cost))
    }

    /// This and the next are out of line, and pass only what is needed of a large answer.
    #[inline(never)]
    fn refusal(&self) -> Option<Denied> {
        self.limit
            .decide(Request::now(self.cost), Intent::Peek, Result::err)
    }

    #[inline(never)]
    fn take_into(&self, grant: &mut Option<Grant>) -> Result<(), Denied> {
        self.limit.decide(
            Request::now(self.cost),
            Intent::Take,
            #[inline(always)]
            |decision| decision.map(|taken| *grant = Some(taken)),
        )
    }
}

impl fmt::Debug for Charge<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge")
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}

/// Joins charges, to be taken all or not at all. Name each limit once.
///
/// ```
/// use tickgate::Limiter;
///
/// let requests = Limiter::new("60/min".parse()?);
/// let tokens = Limiter::new("1000/min".parse()?);
/// let [_, spent] = tickgate::all([requests.charge(1), tokens.charge(800)]).try_acquire()?;
/// assert_eq!(spent.remaining(), 200);
///
/// let refused = tickgate::all([requests.charge(1), tokens.charge(800)]).try_acquire().unwrap_err();
/// assert_eq!(refused.index(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn all<const N: usize>(charges: [Charge<'_>; N]) -> All<'_, N> {
    All(charges)
}

/// Charges joined by [`all`].
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is taken until it is acquired"]
pub struct All<'a, const N: usize>(pub(crate) [Charge<'a>; N]);

impl<const N: usize> All<'_, N> {
    /// Takes every charge, and returns the grants in the same order.
    ///
    /// The limits are looked at first and then charged one by one. If another thread empties one
    /// in between, those already charged are refunded, and for that moment a third caller may
    /// find them short. None is ever over.
    ///
    /// # Errors
    ///
    /// If any limit refuses. None is charged then.
    #[inline]
    pub fn try_acquire(self) -> Result<[Grant; N], Refused> {
        let mut grants = [const { None }; N];
        try_acquire(&self.0, &mut grants)?;
        Ok(unwrap_all(grants))
    }
}

#[inline]
pub(crate) fn unwrap_all<const N: usize>(grants: [Option<Grant>; N]) -> [Grant; N] {
    grants.map(|grant| grant.expect("every charge was taken"))
}

#[inline]
pub(crate) fn try_acquire(
    charges: &[Charge<'_>],
    grants: &mut [Option<Grant>],
) -> Result<(), Refused> {
    take_all(charges, grants, Charge::refusal, Charge::take_into)
}

/// Fills `grants`, one for each charge, or leaves them empty.
#[inline]
pub(crate) fn take_all<'a>(
    charges: &[Charge<'a>],
    grants: &mut [Option<Grant>],
    refusal: impl Fn(&Charge<'a>) -> Option<Denied>,
    take_into: impl Fn(&Charge<'a>, &mut Option<Grant>) -> Result<(), Denied>,
) -> Result<(), Refused> {
    let refusal = |index: usize| refusal(&charges[index]).map(|denied| Refused { index, denied });
    // The first needs no look before it is charged, because its refusal leaves nothing to undo.
    if let Some(refused) = (1..charges.len())
        .filter_map(refusal)
        .reduce(Refused::longer)
    {
        return Err(refusal(0).map_or(refused, |first| first.longer(refused)));
    }
    for (index, charge) in charges.iter().enumerate() {
        if let Err(denied) = take_into(charge, &mut grants[index]) {
            refund_all(charges, grants);
            return Err(Refused { index, denied });
        }
    }
    Ok(())
}

pub(crate) fn refund_all(charges: &[Charge<'_>], grants: &mut [Option<Grant>]) {
    for (charge, grant) in charges.iter().zip(grants) {
        if let Some(grant) = grant.take() {
            charge.limit.settle(grant, 0);
        }
    }
}

/// The refusal with the longest wait among several limits.
#[derive(Clone, Copy, Debug)]
pub struct Refused {
    pub(crate) index: usize,
    pub(crate) denied: Denied,
}

impl Refused {
    /// Which charge it was, counting from zero.
    pub fn index(&self) -> usize {
        self.index
    }

    /// That limit's own answer.
    pub fn denied(&self) -> Denied {
        self.denied
    }

    /// The shortest wait after which every charge passes, if nobody else takes permits. `None`
    /// means never.
    pub fn retry_after(&self) -> Option<Duration> {
        self.denied.retry_after()
    }

    pub(crate) fn longer(self, other: Self) -> Self {
        let wait = |refused: Self| refused.retry_after().unwrap_or(Duration::MAX);
        if wait(other) > wait(self) {
            other
        } else {
            self
        }
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "limit {}: {}", self.index, self.denied)
    }
}

impl std::error::Error for Refused {}
