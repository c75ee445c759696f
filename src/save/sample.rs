//! A key of each type, by which a restore tells whether keys still hash as they did.

use std::borrow::Cow;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

/// A key type whose limits can be [saved](crate::KeyedLimiter::save).
///
/// A limiter stores only hashes. So the file has the hash of a sample, and a restore fails if the
/// sample now hashes to something else. For another crate's type, such as a UUID, call
/// [`save_with_sample`](crate::KeyedLimiter::save_with_sample) instead.
///
/// ```
/// #[derive(Hash)]
/// struct Caller {
///     tenant: u32,
///     user: String,
/// }
///
/// impl tickgate::SampleKey for Caller {
///     fn sample() -> impl std::hash::Hash {
///         Caller { tenant: 7, user: "ada".into() }
///     }
/// }
/// ```
pub trait SampleKey {
    /// A key of this type, or a value that hashes as one does. It must be the same in every
    /// release of the program. For an enum, return an array with one of each variant.
    fn sample() -> impl Hash;
}

/// Saved files depend on these values, so none may ever change.
macro_rules! samples {
    ($([$($generics:tt)*] $type:ty => $sample:expr;)+) => {$(
        impl<$($generics)*> SampleKey for $type {
            fn sample() -> impl Hash {
                $sample
            }
        }
    )+};
}

samples! {
    [] u8 => 7_u8;
    [] u16 => 7_u16;
    [] u32 => 7_u32;
    [] u64 => 7_u64;
    [] u128 => 7_u128;
    [] usize => 7_usize;
    [] i8 => -7_i8;
    [] i16 => -7_i16;
    [] i32 => -7_i32;
    [] i64 => -7_i64;
    [] i128 => -7_i128;
    [] isize => -7_isize;
    [] bool => true;
    [] char => 't';
    [] str => "tickgate";
    [] String => str::sample();
    [] Ipv4Addr => Ipv4Addr::new(192, 0, 2, 1);
    [] Ipv6Addr => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
    [] IpAddr => [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    [] SocketAddr => [SocketAddr::from((Ipv4Addr::LOCALHOST, 7)), (Ipv6Addr::LOCALHOST, 7).into()];
    [T: SampleKey + ?Sized] &T => T::sample();
    [T: SampleKey + ?Sized] Box<T> => T::sample();
    [T: SampleKey + ?Sized] Rc<T> => T::sample();
    [T: SampleKey + ?Sized] Arc<T> => T::sample();
    [T: SampleKey + ToOwned + ?Sized] Cow<'_, T> => T::sample();
    [T: SampleKey] Option<T> => Some(T::sample());
    [T: SampleKey] [T] => [T::sample(), T::sample()];
    [T: SampleKey] Vec<T> => <[T]>::sample();
    [T: SampleKey, const N: usize] [T; N] => <[T]>::sample();
    [A: SampleKey, B: SampleKey] (A, B) => (A::sample(), B::sample());
    [A: SampleKey, B: SampleKey, C: SampleKey] (A, B, C) => (A::sample(), B::sample(), C::sample());
}
