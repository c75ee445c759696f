//! Several limits, all or nothing.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use super::handle::Handle;
use crate::algorithm::Remaining;
use crate::clock::Clock;
use crate::decision::{Denied, Grant};
use crate::engine::Prepared;
use crate::time::Nanos;

/// Up to this many charges are compared in pairs to find those on the same limit, and are worked
/// out before any is taken.
const FEW: usize = 8;

/// A cost on one limit, from [`Limiter::charge`](crate::Limiter::charge),
/// [`KeyedLimiter::charge`](crate::KeyedLimiter::charge) or [`Handle::charge`]. Nothing is taken
/// until it is given to [`all`].
#[derive(Clone, Copy)]
#[must_use = "nothing is taken until it is given to `all`"]
pub struct Charge<'a> {
    pub(crate) handle: Handle<'a>,
    pub(crate) cost: u64,
}

impl<'a> Handle<'a> {
    /// A cost on this key, to take together with others through [`all`].
    #[inline]
    pub fn charge(self, cost: u64) -> Charge<'a> {
        Charge { handle: self, cost }
    }
}

impl fmt::Debug for Charge<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge")
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}

/// A list of charges that [`all`] takes: an array, which gives an array of grants, or a `Vec` or
/// a slice, which gives a `Vec`.
pub trait Charges<'a>: AsRef<[Charge<'a>]> {
    /// A grant for each charge, in the same order.
    type Grants: AsMut<[Grant]>;

    /// Placeholders for the grants.
    #[doc(hidden)]
    fn blank_grants(&self) -> Self::Grants;
}

#[inline]
fn blank() -> Grant {
    Grant::unbooked(0, Remaining::NONE)
}

impl<'a, const N: usize> Charges<'a> for [Charge<'a>; N] {
    type Grants = [Grant; N];

    #[inline]
    fn blank_grants(&self) -> [Grant; N] {
        std::array::from_fn(|_| blank())
    }
}

impl<'a> Charges<'a> for &[Charge<'a>] {
    type Grants = Vec<Grant>;

    fn blank_grants(&self) -> Vec<Grant> {
        self.iter().map(|_| blank()).collect()
    }
}

impl<'a> Charges<'a> for Vec<Charge<'a>> {
    type Grants = Vec<Grant>;

    fn blank_grants(&self) -> Vec<Grant> {
        self.as_slice().blank_grants()
    }
}

impl<'a> Charges<'a> for &Vec<Charge<'a>> {
    type Grants = Vec<Grant>;

    fn blank_grants(&self) -> Vec<Grant> {
        self.as_slice().blank_grants()
    }
}

/// Joins charges, to be taken all or not at all. Charges on the same limit add up.
///
/// ```
/// use tickgate::Limiter;
///
/// let requests = Limiter::new("60/min".parse()?);
/// let tokens = Limiter::new("1000/min".parse()?);
/// let [_, spent] = tickgate::all([requests.charge(1), tokens.charge(800)]).try_acquire()?;
/// assert_eq!(spent.remaining(), 200);
///
/// // A list whose length is known only at run time works too.
/// let charges = vec![requests.charge(1), tokens.charge(800)];
/// assert_eq!(tickgate::all(charges).try_acquire().unwrap_err().index(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[inline]
pub fn all<'a, L: Charges<'a>>(charges: L) -> All<L> {
    All(charges)
}

/// Charges joined by [`all`].
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is taken until it is acquired"]
pub struct All<L>(pub(super) L);

impl<'a, L: Charges<'a>> All<L> {
    /// Takes every charge, and returns the grants in the same order.
    ///
    /// The limits are looked at first and then charged one by one. If another thread empties one
    /// in between, those already charged are refunded, and for that moment a third caller may be
    /// refused although there is room. No limit is ever exceeded.
    ///
    /// # Errors
    ///
    /// If any limit refuses. None is charged then.
    #[inline(always)]
    pub fn try_acquire(self) -> Result<L::Grants, Refused> {
        let mut grants = self.0.blank_grants();
        try_all(self.0.as_ref(), grants.as_mut())?;
        Ok(grants)
    }
}

/// Fills `grants`, one for each charge, or takes nothing.
#[inline(always)]
pub(super) fn try_all(charges: &[Charge<'_>], grants: &mut [Grant]) -> Result<(), Refused> {
    if let ([charge], [grant]) = (charges, &mut *grants) {
        *grant = charge
            .handle
            .try_acquire(charge.cost)
            .map_err(|denied| Refused { index: 0, denied })?;
        return Ok(());
    }
    match Totals::of(charges) {
        None => try_each(charges, grants),
        Some(totals) => totals.split(charges, grants, try_each),
    }
}

/// As [`try_all`], for charges that are all on different limits.
///
/// A prepared booking fails to commit if its word has changed, and is then decided afresh. After a
/// refusal, `grants` may hold bookings that were never made, and must not be refunded.
fn try_each(charges: &[Charge<'_>], grants: &mut [Grant]) -> Result<(), Refused> {
    let mut prepared = [None; FEW];
    let is_prepared =
        charges.len() <= FEW && prepare_each(charges, grants, &mut prepared).is_some();
    if !is_prepared {
        prepared = [None; FEW];
        look_at_each(charges, |charge| charge.handle.peek(charge.cost).err())?;
    }
    take_in_turn(charges, grants, |index, grant| {
        let booking = prepared.get(index).copied().flatten();
        if !booking.is_some_and(Prepared::commit) {
            *grant = charges[index]
                .handle
                .try_acquire_slowly(charges[index].cost)?;
        }
        Ok(())
    })
}

/// Works out every booking, unless one is refused or is not the usual decision.
#[inline(always)]
fn prepare_each<'a>(
    charges: &[Charge<'a>],
    grants: &mut [Grant],
    prepared: &mut [Option<Prepared<'a>>],
) -> Option<()> {
    // Reading the clock is most of a decision, so limits on the same clock share one reading.
    let mut last = None::<(&Clock, Nanos)>;
    for ((charge, grant), prepared) in charges.iter().zip(grants).zip(prepared) {
        let cell = charge
            .handle
            .place
            .cell()
            .filter(|_| charge.handle.policy.is_none())?;
        let reading = last.filter(|(clock, _)| clock.is_same_counter(&cell.shared.clock));
        *prepared = Some(cell.prepare(charge.cost, reading.map(|(_, time)| time), grant)?);
        last = Some((&cell.shared.clock, grant.receipt.decided));
    }
    Some(())
}

/// Finds the refusal with the longest wait, among charges that are all on different limits.
#[inline(always)]
pub(super) fn look_at_each<'a>(
    charges: &[Charge<'a>],
    peek: impl Fn(&Charge<'a>) -> Option<Denied>,
) -> Result<(), Refused> {
    // The first needs no look before it is charged, because its refusal leaves nothing to undo.
    let mut longest = None::<Refused>;
    for (index, charge) in charges.iter().enumerate().skip(1) {
        if let Some(denied) = peek(charge) {
            let refused = Refused { index, denied };
            longest = Some(longest.map_or(refused, |longest| longest.longer(refused)));
        }
    }
    if let Some(refused) = longest {
        let first = peek(&charges[0]).map(|denied| Refused { index: 0, denied });
        return Err(first.map_or(refused, |first| first.longer(refused)));
    }
    Ok(())
}

/// Lets `take` fill in each charge's grant by its index, and refunds them all if one is refused.
#[inline(always)]
pub(super) fn take_in_turn(
    charges: &[Charge<'_>],
    grants: &mut [Grant],
    take: impl Fn(usize, &mut Grant) -> Result<(), Denied>,
) -> Result<(), Refused> {
    let mut taken = Taken {
        charges,
        grants,
        count: 0,
    };
    for index in 0..charges.len() {
        take(index, &mut taken.grants[index]).map_err(|denied| Refused { index, denied })?;
        taken.count += 1;
    }
    taken.count = 0;
    Ok(())
}

/// Refunds the first `count` grants when dropped, after a refusal or a panic in a user's clock.
struct Taken<'a, 'b> {
    charges: &'b [Charge<'a>],
    grants: &'b mut [Grant],
    count: usize,
}

impl Drop for Taken<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        for (charge, grant) in self.charges.iter().zip(&mut self.grants[..self.count]) {
            charge.handle.refund(std::mem::replace(grant, blank()));
        }
    }
}

/// Charges that name a limit more than once, added up to one for each limit.
pub(super) struct Totals<'a> {
    pub charges: Vec<Charge<'a>>,
    /// For each of the original charges, which total it is part of.
    part_of: Vec<usize>,
}

impl<'a> Totals<'a> {
    /// `None` if no limit is named twice.
    #[inline]
    pub fn of(charges: &[Charge<'a>]) -> Option<Self> {
        let owner = |index: usize| charges[index].handle.owner();
        let is_repeat = |index| (0..index).any(|earlier| owner(earlier) == owner(index));
        (charges.len() > FEW || (1..charges.len()).any(is_repeat)).then(|| Self::add_up(charges))
    }

    #[cold]
    fn add_up(charges: &[Charge<'a>]) -> Self {
        let (mut totals, mut by_owner) = (Vec::<Charge<'a>>::new(), HashMap::new());
        let add = |charge: &Charge<'a>| {
            let total = *by_owner.entry(charge.handle.owner()).or_insert_with(|| {
                totals.push(charge.handle.charge(0));
                totals.len() - 1
            });
            totals[total].cost = totals[total].cost.saturating_add(charge.cost);
            total
        };
        let part_of = charges.iter().map(add).collect();
        Self {
            charges: totals,
            part_of,
        }
    }

    /// Lets `take` take the totals, and gives each of the original `charges` its part.
    pub fn split(
        &self,
        charges: &[Charge<'_>],
        grants: &mut [Grant],
        take: impl FnOnce(&[Charge<'a>], &mut [Grant]) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        let mut totals = self.charges.blank_grants();
        take(&self.charges, &mut totals).map_err(|refused| self.original(refused))?;
        for ((grant, charge), &total) in grants.iter_mut().zip(charges).zip(&self.part_of) {
            *grant = Grant {
                cost: charge.cost,
                ..totals[total]
            };
        }
        Ok(())
    }

    /// Turns the refusal of a total into the refusal of the first charge that is part of it.
    pub fn original(&self, refused: Refused) -> Refused {
        let index = self
            .part_of
            .iter()
            .position(|&total| total == refused.index);
        Refused {
            index: index.expect("each total has a part"),
            ..refused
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
        if other.denied.wait > self.denied.wait {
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
