//! A request's key, in the form that its limiter takes.

use std::net::IpAddr;
use std::sync::Arc;

/// Why a request has no key.
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
pub(super) enum NoKey {
    /// It has none of its own, and no address to stand in.
    Missing,
    /// Which of them counts would depend on who reads the header.
    Repeated,
}

#[derive(Clone)]
pub(super) enum Key {
    /// A local limiter's fingerprint of it.
    Hash(u64),
    #[cfg(feature = "redis")]
    Text(Box<TextKey>),
}

#[cfg(feature = "redis")]
#[derive(Clone)]
pub(super) struct TextKey {
    pub bytes: Vec<u8>,
    /// For a client, the address by which Redis format 1 knew it.
    pub old_address: Option<IpAddr>,
}

impl Key {
    #[inline]
    pub fn hash(&self) -> u64 {
        match self {
            Self::Hash(hash) => *hash,
            #[cfg(feature = "redis")]
            Self::Text(_) => unreachable!("a local limiter makes its own keys"),
        }
    }

    #[cfg(feature = "redis")]
    pub fn text(&self) -> &TextKey {
        match self {
            Self::Text(text) => text,
            Self::Hash(_) => unreachable!("a limiter on Redis makes its own keys"),
        }
    }
}

/// How a limiter turns a `K` into a [`Key`].
pub(super) trait MakeKey<K: ?Sized>: Send + Sync {
    fn key(&self, key: &K) -> Key;

    /// For a request that has no key. No `K` gives the same, so a client cannot name another's
    /// address as its key.
    fn stand_in(&self, client: IpAddr) -> Key;
}

pub(super) type KeyMaker<K> = Arc<dyn MakeKey<K>>;
