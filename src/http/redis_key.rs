//! A request's key as text, for a limit on Redis.

use std::net::IpAddr;
use std::sync::Arc;

use super::key::{Key, MakeKey, TextKey};

/// A key that has the same text in every process, so that a limit on Redis can take it. That text
/// is what to give [`RedisLimiter`](crate::redis::RedisLimiter) to look the key up.
pub trait RedisKey {
    /// The key's text. Different keys must give different bytes.
    fn to_bytes(&self) -> Vec<u8>;
}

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

/// Makes the keys of a limiter on Redis.
pub(super) struct AsText;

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
