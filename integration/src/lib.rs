//! Runs the code in the manual's pages that need a whole server or the `redis` crate.
#![cfg(doctest)]
#![cfg_attr(feature = "redis", doc = include_str!("../../docs/redis.md"))]
#![cfg_attr(all(feature = "redis", feature = "tower"), doc = include_str!("../../docs/http.md"))]
