//! The limits that a transfer pays, owned so that it can outlive whoever set it up.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::keyed::KeyedLimiter;
use crate::limiter::Limiter;
use crate::operations::{Handle, Place};
use crate::policy::Policy;
use crate::table::Table;

/// One value for each of a throttle's limits.
pub(super) type Each<T> = SmallVec<[T; 2]>;

/// A [`KeyedLimiter`] of any key type and hasher.
trait Keyed: Send + Sync {
    fn table(&self) -> &Table;
}

impl<K: ?Sized, S: Send + Sync> Keyed for KeyedLimiter<K, S> {
    fn table(&self) -> &Table {
        &self.table
    }
}

type Plan = Arc<dyn Fn() -> Policy + Send + Sync>;

#[derive(Clone)]
enum Limit {
    Whole(Arc<Limiter>),
    /// With the key's fingerprint, and where its own policy comes from.
    Key(Arc<dyn Keyed>, u64, Option<Plan>),
}

impl Limit {
    #[inline]
    fn handle(&self) -> Handle<'_> {
        match self {
            Self::Whole(limiter) => limiter.handle(),
            Self::Key(keyed, key, plan) => {
                let handle = Handle::new(Place::Key(keyed.table(), *key));
                plan.as_ref()
                    .map_or(handle, |plan| handle.with_policy(plan()))
            }
        }
    }

    fn identity(&self) -> (u64, u64) {
        let handle = self.handle();
        (handle.shared().id, handle.key())
    }
}

/// The limits that a [`ThrottledIo`](crate::ThrottledIo) or a
/// [`ThrottledStream`](crate::ThrottledStream) pays, all at once. Clones pay the same limits.
///
/// A [`Limiter`], or an `Arc` of one, converts into it.
///
/// ```
/// use std::sync::Arc;
/// use tickgate::{KeyedLimiter, Limiter, Throttle, ThrottledIo};
///
/// let each_user = Arc::new(KeyedLimiter::<str>::new("1000000/s".parse()?, 10_000)?);
/// let all_users = Arc::new(Limiter::new("100000000/s".parse()?));
/// let limits = Throttle::key(each_user.clone(), "ada").and(all_users.clone());
/// let download = ThrottledIo::new(tokio::io::sink(), limits);
/// # Ok::<(), tickgate::Error>(())
/// ```
#[derive(Clone)]
pub struct Throttle(Each<Limit>);

impl Throttle {
    /// No limit at all, for a direction that is not throttled.
    pub fn unlimited() -> Self {
        Self(Each::new())
    }

    /// One key of `limiter`, under the limiter's policy.
    pub fn key<K, S, Q>(limiter: Arc<KeyedLimiter<K, S>>, key: &Q) -> Self
    where
        K: Borrow<Q> + ?Sized + 'static,
        S: BuildHasher + Send + Sync + 'static,
        Q: Hash + ?Sized,
    {
        let key = limiter.key(key).key();
        Self(smallvec![Limit::Key(limiter, key, None)])
    }

    /// One key of `limiter` under its own policy, as with [`Handle::with_policy`].
    ///
    /// `policy` is called whenever permits are needed, and twice a second during a wait, so a
    /// running transfer follows a change of plan. For a plan that is fixed, pass `move || plan`.
    ///
    /// If it returns a policy whose algorithm is not the limiter's, reads and writes fail with
    /// [`InvalidInput`](std::io::ErrorKind::InvalidInput), and a stream waits as under `blocked`.
    pub fn key_with_policy<K, S, Q>(
        limiter: Arc<KeyedLimiter<K, S>>,
        key: &Q,
        policy: impl Fn() -> Policy + Send + Sync + 'static,
    ) -> Self
    where
        K: Borrow<Q> + ?Sized + 'static,
        S: BuildHasher + Send + Sync + 'static,
        Q: Hash + ?Sized,
    {
        let key = limiter.key(key).key();
        Self(smallvec![Limit::Key(limiter, key, Some(Arc::new(policy)))])
    }

    /// Adds the limits of `other`. A limit that both name is paid once, under the policy that
    /// `other` gives it.
    #[must_use]
    pub fn and(mut self, other: impl Into<Self>) -> Self {
        for limit in other.into().0 {
            self.0.retain(|known| known.identity() != limit.identity());
            self.0.push(limit);
        }
        self
    }

    #[inline]
    pub(super) fn handles(&self) -> impl Iterator<Item = Handle<'_>> {
        self.0.iter().map(Limit::handle)
    }

    /// Whether a policy can change without the waiters being woken.
    pub(super) fn has_own_policy(&self) -> bool {
        self.0
            .iter()
            .any(|limit| matches!(limit, Limit::Key(.., Some(_))))
    }
}

impl<L: Into<Arc<Limiter>>> From<L> for Throttle {
    fn from(limiter: L) -> Self {
        Self(smallvec![Limit::Whole(limiter.into())])
    }
}

impl fmt::Debug for Throttle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policies: Vec<_> = self.handles().map(|handle| handle.policy()).collect();
        f.debug_tuple("Throttle").field(&policies).finish()
    }
}
