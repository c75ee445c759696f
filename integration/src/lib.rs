//! Runs the code in the manual's page on HTTP, which needs a whole server.
#![cfg(all(doctest, feature = "tower"))]
#![doc = include_str!("../../docs/http.md")]
