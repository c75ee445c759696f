//! The headers that tell a client where it stands.

use std::cmp::Reverse;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use crate::policy::Rate;
use crate::time::Nanos;

/// The largest integer of a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Which families of headers a layer writes.
#[derive(Clone, Copy)]
pub(super) struct Headers {
    pub standard: bool,
    pub legacy: bool,
}

/// A limit as the headers describe it.
#[derive(Clone, Copy, PartialEq)]
struct Terms {
    limit: &'static str,
    amount: u64,
    /// In seconds.
    window: u64,
}

/// Where a client stands with one limit.
#[derive(Clone, Copy)]
pub(super) struct Quota {
    headers: Headers,
    terms: Terms,
    remaining: u64,
    /// Seconds until there is more quota, and until there is all of it.
    more_after: u32,
    reset_after: u32,
}

impl Quota {
    #[inline]
    pub fn new(
        headers: Headers,
        limit: &'static str,
        rate: Rate,
        remaining: u64,
        waits: [Nanos; 2],
    ) -> Self {
        // The window is whole seconds, so another period is stretched with its amount.
        let window = seconds(rate.period());
        let amount = match rate.period().subsec_nanos() {
            0 => rate.amount(),
            _ => {
                let stretched = u128::from(rate.amount()) * Duration::from_secs(window).as_nanos();
                (stretched / rate.period().as_nanos()) as u64
            }
        };
        let [more_after, reset_after] = waits.map(|wait| {
            wait.0
                .div_ceil(Nanos::SECOND.0)
                .try_into()
                .unwrap_or(u32::MAX)
        });
        let terms = Terms {
            limit,
            amount,
            window,
        };
        Self {
            headers,
            terms,
            remaining,
            more_after,
            reset_after,
        }
    }

    pub fn waits(&self) -> [u32; 2] {
        [self.more_after, self.reset_after]
    }

    /// Orders limits from the tightest, for requests of this cost.
    pub fn room(&self, cost: u64) -> impl Ord + use<> {
        (self.remaining / cost, Reverse(self.waits()))
    }

    /// Notes that `permits` have come back to the limit of that name.
    pub fn add_refund(&mut self, limit: &str, permits: u64) {
        if self.terms.limit == limit {
            self.remaining = self.remaining.saturating_add(permits);
        }
    }

    /// The standard fields follow draft-ietf-httpapi-ratelimit-headers-11. If an inner layer or an
    /// upstream has already told of a limit that is as tight, its fields stay.
    pub fn write(&self, headers: &mut HeaderMap) {
        const STANDING: HeaderName = HeaderName::from_static("ratelimit");
        const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
        const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
        let terms = &self.terms;
        if self.headers.standard
            && !self.is_outdone(
                headers,
                [(&STANDING, "r="), (&STANDING, "t=")],
                self.more_after,
            )
        {
            let name = const { HeaderName::from_static("ratelimit-policy") };
            headers.insert(name, terms.value(|values| &values.policy, Terms::policy));
            let figures = [(b";r=", self.remaining), (b";t=", self.more_after.into())];
            headers.insert(STANDING, terms.item(figures));
        }
        if self.headers.legacy
            && !self.is_outdone(headers, [(&REMAINING, ""), (&RESET, "")], self.reset_after)
        {
            let name = const { HeaderName::from_static("x-ratelimit-limit") };
            headers.insert(name, terms.value(|values| &values.amount, Terms::amount));
            headers.insert(REMAINING, number(self.remaining));
            headers.insert(RESET, number(self.reset_after.into()));
        }
    }

    /// Whether the headers already tell of fewer permits, or of as many and no shorter a wait.
    /// `figures` has the field and the prefix of each of those two numbers.
    #[inline]
    fn is_outdone(
        &self,
        headers: &HeaderMap,
        figures: [(&HeaderName, &str); 2],
        wait: u32,
    ) -> bool {
        let [remaining, waits] = figures;
        Self::numbers(headers, remaining)
            .min()
            .is_some_and(|least| {
                let their_wait = Self::numbers(headers, waits).max().unwrap_or(0);
                (least, Reverse(their_wait)) <= (self.remaining, Reverse(wait.into()))
            })
    }

    #[inline]
    fn numbers(
        headers: &HeaderMap,
        (field, prefix): (&HeaderName, &str),
    ) -> impl Iterator<Item = u64> {
        let texts = headers
            .get_all(field)
            .into_iter()
            .filter_map(|value| value.to_str().ok());
        let pieces = texts.flat_map(|text| text.split([',', ';']));
        pieces.filter_map(move |piece| piece.trim().strip_prefix(prefix)?.parse().ok())
    }
}

/// The values that follow from a limit's [`Terms`] alone.
struct Values {
    terms: Terms,
    policy: HeaderValue,
    amount: HeaderValue,
}

impl Terms {
    fn policy(&self) -> HeaderValue {
        self.item([(b";q=", self.amount), (b";w=", self.window)])
    }

    fn amount(&self) -> HeaderValue {
        number(self.amount)
    }

    /// A process has few terms, so the values of the first that come are kept for good. A static
    /// value is cloned with no allocation and no shared count.
    #[inline]
    fn value(
        &self,
        kept: fn(&Values) -> &HeaderValue,
        build: fn(&Self) -> HeaderValue,
    ) -> HeaderValue {
        static KEPT: [OnceLock<Values>; 256] = [const { OnceLock::new() }; 256];
        let keep = |value: HeaderValue| {
            HeaderValue::from_static(
                String::from_utf8_lossy(value.as_bytes())
                    .into_owned()
                    .leak(),
            )
        };
        let mixed = self.limit.as_ptr() as u64 ^ self.amount ^ self.window.rotate_left(32);
        let values =
            KEPT[(mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize].get_or_init(|| {
                Values {
                    terms: *self,
                    policy: keep(self.policy()),
                    amount: keep(self.amount()),
                }
            });
        if values.terms == *self {
            kept(values).clone()
        } else {
            build(self)
        }
    }

    /// The limit's name as a structured-field string, which is printable ASCII, with parameters.
    #[inline]
    fn item(&self, parameters: [(&[u8; 3], u64); 2]) -> HeaderValue {
        let mut buffer = SmallVec::<[u8; 96]>::from_elem(0, 2 * self.limit.len() + 38);
        let (item, mut length) = (&mut *buffer, 0);
        let mut write = |bytes: &[u8]| {
            item[length..][..bytes.len()].copy_from_slice(bytes);
            length += bytes.len();
        };
        write(b"\"");
        for byte in self.limit.bytes() {
            match byte {
                b'"' | b'\\' => write(&[b'\\', byte]),
                b' '..=b'~' => write(&[byte]),
                _ => write(b"?"),
            }
        }
        write(b"\"");
        for (name, value) in parameters {
            write(name);
            write(
                itoa::Buffer::new()
                    .format(value.min(MAX_INTEGER))
                    .as_bytes(),
            );
        }
        HeaderValue::from_bytes(&item[..length]).expect("printable ASCII is valid")
    }
}

/// Rounded up, so that a client that waits this long passes.
pub(super) fn seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// Most of these are small, and a static value needs no allocation.
pub(super) fn number(number: u64) -> HeaderValue {
    static SMALL: LazyLock<Vec<String>> =
        LazyLock::new(|| (0..1024).map(|number| number.to_string()).collect());
    match SMALL.get(number.min(1024) as usize) {
        Some(text) => HeaderValue::from_static(text),
        None => {
            HeaderValue::from_str(itoa::Buffer::new().format(number)).expect("digits are valid")
        }
    }
}
