use std::fmt;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::clock::Clock;
use crate::decision::{Denied, Grant};
use crate::engine::{Change, Shared};
use crate::error::Error;
use crate::operations::{Charge, Handle, Place};
use crate::policy::Policy;
use crate::sync::AtomicU64;

/// One exact limit, shared between threads by `&` or `Arc`.
///
/// A decision takes no lock, and a refusal writes nothing.
///
/// ```
/// use tickgate::Limiter;
///
/// let limiter = Limiter::new("100/s burst 20".parse()?);
/// match limiter.try_acquire(1) {
///     Ok(grant) => println!("go ahead; {} left", grant.remaining()),
///     Err(denied) => println!("{denied}"),
/// }
/// # Ok::<(), tickgate::Error>(())
/// ```
pub struct Limiter {
    word: CachePadded<AtomicU64>,
    pub(crate) shared: Shared,
}

impl Limiter {
    /// Starts with the whole allowance, on [`Clock::monotonic`], or on [`Clock::wall`] for an
    /// aligned or calendar window.
    pub fn new(policy: Policy) -> Self {
        Self::with_clock(policy, policy.default_clock())
    }

    /// Starts with the whole allowance, on the given clock.
    pub fn with_clock(policy: Policy, clock: Clock) -> Self {
        let shared = Shared::new(policy, clock, 1);
        Self {
            word: CachePadded::new(Place::fresh_word(&shared)),
            shared,
        }
    }

    /// Starts with `permits` instead of the whole allowance. Pass zero to start empty. Like
    /// [`lower_to`](Self::lower_to), it never adds permits and does nothing on a leaky bucket.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("100/h burst 50".parse()?).starting_at(5);
    /// assert_eq!(limiter.available(), 5);
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    #[must_use]
    pub fn starting_at(self, permits: u64) -> Self {
        self.lower_to(permits);
        self
    }

    /// The policy that the limiter was built with, or the last that [`set_policy`](Self::set_policy)
    /// accepted.
    pub fn policy(&self) -> Policy {
        self.shared.policy()
    }

    /// Changes the policy, even while other threads use the limiter. What was used stays used, and
    /// comes back at the new rate from now on. Earlier grants can still be refunded.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("sliding_log 100/h".parse()?);
    /// limiter.try_acquire(80)?;
    /// limiter.set_policy("sliding_log 10/h".parse()?)?;
    /// assert_eq!(limiter.available(), 0);
    /// limiter.set_policy("sliding_log 200/h".parse()?)?;
    /// assert_eq!(limiter.available(), 120);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the algorithm differs, other than to or from `blocked` and `unlimited`. The old policy
    /// then stays in force.
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.change(Change::Policy(policy))
    }

    pub(crate) fn change(&self, change: Change) -> Result<(), Error> {
        self.shared.change(change, || {
            _ = Place::whole(&self.shared, &self.word).migrate()
        })
    }

    /// Takes `cost` permits if they are there now. A cost of zero always passes.
    ///
    /// # Errors
    ///
    /// If the policy refuses. Nothing is taken then.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Grant, Denied> {
        self.handle().try_acquire(cost)
    }

    /// Books `cost` permits at the first time that they are there, behind every earlier
    /// reservation. The caller waits out [`Grant::delay`] before using them.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{Limiter, ManualClock};
    ///
    /// let limiter = Limiter::with_clock("10/s".parse()?, ManualClock::new().clock());
    /// limiter.try_acquire(10)?;
    /// let grant = limiter.reserve(5, Duration::from_secs(1))?;
    /// assert_eq!(grant.delay(), Duration::from_millis(500));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If that time is more than `max_wait` away or further than the policy can book (a year for
    /// most), if callers are waiting, or if a leaky bucket would overflow. Nothing is taken then.
    #[inline(always)]
    pub fn reserve(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        self.handle().reserve(cost, max_wait)
    }

    /// The largest cost that would pass now.
    #[inline]
    pub fn available(&self) -> u64 {
        self.handle().available()
    }

    /// What [`try_acquire`](Self::try_acquire) would answer, with nothing taken. The grant's
    /// [`cost`](Grant::cost) is zero.
    ///
    /// # Errors
    ///
    /// If the policy would refuse.
    #[inline]
    pub fn peek(&self, cost: u64) -> Result<Grant, Denied> {
        self.handle().peek(cost)
    }

    /// Takes as many permits as there are, up to `most`. [`Grant::cost`] tells how many.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("10/min".parse()?);
    /// assert_eq!(limiter.take_up_to(25)?.cost(), 10);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is not even one.
    #[inline]
    pub fn take_up_to(&self, most: u64) -> Result<Grant, Denied> {
        self.handle().take_up_to(most)
    }

    /// Gives a grant's permits back, which is also how to cancel a reservation. Another limiter's
    /// grant gives nothing.
    ///
    /// A bucket takes a refund however late it comes, but never holds more than its burst. A window
    /// or a log takes it for as long as those permits still count.
    ///
    /// A refund does not move other reservations. So while a later reservation stands, some of the
    /// permits may not come back until that one is cancelled too.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("10/min".parse()?);
    /// let grant = limiter.try_acquire(4)?;
    /// limiter.refund(grant);
    /// assert_eq!(limiter.available(), 10);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn refund(&self, grant: Grant) {
        self.handle().refund(grant);
    }

    /// Replaces a grant's cost with the true one. If the true cost is lower, the difference is
    /// refunded. If it is higher, the difference is taken even if it is not there, and later calls
    /// wait until that debt is paid off. Another limiter's grant changes nothing.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("fixed_window 1000/h".parse()?);
    /// let estimate = limiter.try_acquire(500)?;
    /// limiter.settle(estimate, 120);
    /// assert_eq!(limiter.available(), 880);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn settle(&self, grant: Grant, true_cost: u64) {
        self.handle().settle(grant, true_cost);
    }

    /// Lets nothing start for `duration`, as an upstream's `Retry-After` asks. It never shortens a
    /// pause. When the pause ends, a bucket admits one call, of any cost up to its burst, and then
    /// goes on at its rate.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("10/s".parse()?);
    /// limiter.pause_for(std::time::Duration::from_secs(3600));
    /// assert!(limiter.try_acquire(1).is_err());
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    pub fn pause_for(&self, duration: Duration) {
        self.handle().pause_for(duration);
    }

    /// Lowers the available permits to `remaining`, for example to match an upstream's quota
    /// header. It never adds permits, and does nothing on a leaky bucket, which keeps no stock.
    pub fn lower_to(&self, remaining: u64) {
        self.handle().lower_to(remaining);
    }

    /// Restores the whole allowance and ends a pause. On a window or a log, refunding a grant from
    /// before the reset then gives nothing.
    pub fn reset(&self) {
        self.handle().reset();
    }

    /// A cost on this limiter, to take together with others through [`all`](crate::all).
    #[inline]
    pub fn charge(&self, cost: u64) -> Charge<'_> {
        self.handle().charge(cost)
    }

    /// Sets how many callers may wait at once, 100,000 by default. A leaky bucket's capacity
    /// bounds its queue as well.
    #[must_use]
    pub fn with_max_waiters(mut self, waiters: usize) -> Self {
        self.shared.max_waiters = waiters;
        self
    }

    /// Parks the thread until `cost` permits are there, and takes them. Callers are served in
    /// order of arrival whatever their costs, and nothing overtakes them. It needs no runtime.
    ///
    /// ```
    /// let limiter = tickgate::Limiter::new("leaky_bucket 1000/s".parse()?);
    /// let start = std::time::Instant::now();
    /// for _ in 0..3 {
    ///     limiter.acquire_blocking(1)?;
    /// }
    /// assert!(start.elapsed().as_micros() > 1900);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the queue is full.
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Grant, Denied> {
        self.acquire_blocking_within(cost, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// If the cost can never pass or the queue is full, and as soon as the wait is known to be
    /// longer than `max_wait`. Nothing is taken then.
    #[inline]
    pub fn acquire_blocking_within(&self, cost: u64, max_wait: Duration) -> Result<Grant, Denied> {
        self.handle().acquire_blocking_within(cost, max_wait)
    }

    /// Waits until `cost` permits are there, and takes them. Callers are served in order of
    /// their first poll whatever their costs, and nothing overtakes them.
    ///
    /// Dropping the future costs nothing and lets those behind it move up. If the future is kept
    /// but not polled when its turn comes, the callers behind it go ahead. It goes back to the
    /// front of the queue when it is polled again.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tickgate::{Clock, Limiter};
    ///
    /// let clock = Clock::tokio();
    /// let limiter = Limiter::with_clock("10/s".parse()?, clock.clone());
    /// limiter.acquire(10).await?;
    /// limiter.acquire(5).await?;
    /// assert_eq!(clock.now().as_millis(), 500);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the cost can never pass, or the queue is full.
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn acquire(&self, cost: u64) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin {
        self.acquire_within(cost, Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// If the cost can never pass or the queue is full, and as soon as the wait is known to be
    /// longer than `max_wait`. Nothing is taken then.
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send + Unpin {
        self.handle().acquire_within(cost, max_wait)
    }

    /// Waits for any `cost`, even one above the burst, by taking it in parts that the policy allows.
    ///
    /// Each part joins the back of the queue, so other callers get their turns in between. If the
    /// future is dropped, the parts that it has taken stay taken.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tickgate::{Clock, Limiter};
    ///
    /// let clock = Clock::tokio();
    /// let bytes = Limiter::with_clock("1048576/s".parse()?, clock.clone());
    /// bytes.acquire_in_parts(8 << 20).await?;
    /// assert_eq!(clock.now().as_secs(), 7);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the policy is `blocked`, or the queue is full.
    #[cfg(feature = "tokio")]
    pub fn acquire_in_parts(&self, cost: u64) -> impl Future<Output = Result<(), Denied>> + Send {
        self.handle().acquire_in_parts(cost)
    }

    /// Parks the thread for any `cost`, even one above the burst, by taking it in parts that the
    /// policy allows.
    ///
    /// ```
    /// let bytes = tickgate::Limiter::new("1000000/s burst 1000".parse()?);
    /// bytes.acquire_in_parts_blocking(3000)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the policy is `blocked`, or the queue is full.
    pub fn acquire_in_parts_blocking(&self, cost: u64) -> Result<(), Denied> {
        self.handle().acquire_in_parts_blocking(cost)
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle<'_> {
        Handle::new(Place::Whole(&self.shared, &self.word))
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("policy", &format_args!("{}", self.policy()))
            .field("available", &self.available())
            .finish()
    }
}
