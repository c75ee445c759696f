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

/// A key that has the same text in every process, so that a limit on Redis can take it. That text
/// is what to give [`RedisLimiter`](crate::redis::RedisLimiter) to look the key up.
#[cfg(feature = "redis")]
pub trait RedisKey {
    /// The key's text. Different keys must give different bytes.
    fn to_bytes(&self) -> Vec<u8>;
}

#[cfg(feature = "redis")]
mod on_redis {
    use super::{Arc, IpAddr, Key, MakeKey, RedisKey, TextKey};

    macro_rules! by_text {
        ($($key:ty),*) => {$(
            impl RedisKey for $key {
                fn to_bytes(&self) -> Vec<u8> {
                    self.to_string().into_bytes()
                }
            }
        )*};
    }
    by_text!(
        str,
        &str,
        String,
        Arc<str>,
        IpAddr,
        u32,
        u64,
        u128,
        i32,
        i64
    );

    impl RedisKey for [u8] {
        fn to_bytes(&self) -> Vec<u8> {
            self.to_vec()
        }
    }

    pub struct AsText;

    fn text(bytes: Vec<u8>) -> Key {
        Key::Text(Box::new(TextKey {
            bytes,
            old_address: None,
        }))
    }

    impl<K: RedisKey + ?Sized> MakeKey<K> for AsText {
        fn key(&self, key: &K) -> Key {
            text(key.to_bytes())
        }

        fn stand_in(&self, client: IpAddr) -> Key {
            // No string or header value starts like this.
            text([&b"\xff\0"[..], &client.to_bytes()].concat())
        }
    }
}
#[cfg(feature = "redis")]
pub(super) use on_redis::AsText;
