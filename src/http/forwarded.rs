//! Reading the hops that proxies list in `X-Forwarded-For` and `Forwarded` (RFC 7239).

use std::net::{IpAddr, Ipv6Addr};

use http::{HeaderMap, HeaderName, header};
use siphasher::sip::SipHasher13;

/// No packet comes from `100::/64` (RFC 6666), so its addresses can stand for obfuscated names.
pub(super) const OBFUSCATED: u64 = 0x0100_0000_0000_0000;

/// The header to which your proxies add the address that they were called from. Only that one is
/// read, because a proxy passes the other through as the client wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProxyHeader {
    /// `X-Forwarded-For`
    XForwardedFor,
    /// `Forwarded`, of RFC 7239
    Forwarded,
}

impl ProxyHeader {
    /// Each hop, the nearest first, or `None` for one that names nobody.
    ///
    /// The header is read as bytes and from the right, so that nothing a client puts on the left
    /// can spoil a proxy's entry.
    pub(super) fn hops(self, headers: &HeaderMap) -> impl Iterator<Item = Option<IpAddr>> {
        let name = match self {
            Self::XForwardedFor => const { HeaderName::from_static("x-forwarded-for") },
            Self::Forwarded => header::FORWARDED,
        };
        let lines = headers.get_all(name).into_iter().rev();
        let elements = lines.flat_map(|line| from_right(line.as_bytes(), b','));
        elements.map(move |element| match self {
            Self::XForwardedFor => node(element),
            Self::Forwarded => node(&for_parameter(element)?),
        })
    }
}

/// The items of a list, last first. A separator inside a quoted string does not count.
fn from_right(mut list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let items = std::iter::from_fn(move || {
        let (whole, mut is_quoted) = (Some(list).filter(|list| !list.is_empty())?, false);
        let start = (0..whole.len()).rev().find(|&index| {
            let is_escaped = is_quoted && index > 0 && whole[index - 1] == b'\\';
            is_quoted ^= whole[index] == b'"' && !is_escaped;
            whole[index] == separator && !is_quoted
        });
        list = &whole[..start.unwrap_or(0)];
        Some(whole[start.map_or(0, |start| start + 1)..].trim_ascii())
    });
    items.filter(|item| !item.is_empty())
}

/// The value of an element's `for`, without its quotes and escapes. No valid node has either
/// character in it.
fn for_parameter(element: &[u8]) -> Option<Vec<u8>> {
    let mut pairs = from_right(element, b';').filter_map(|pair| pair.split_at_checked(4));
    let (_, value) = pairs.find(|(name, _)| name.eq_ignore_ascii_case(b"for="))?;
    let unquoted = value.iter().filter(|byte| !matches!(byte, b'"' | b'\\'));
    Some(unquoted.copied().collect())
}

/// An address or an obfuscated name, with or without a port, which may be obfuscated too.
fn node(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?;
    // An IPv6 address may end in a zone.
    let address = |text: &str| text.split('%').next()?.parse().ok();
    if let Some(bracketed) = text.strip_prefix('[') {
        return address(bracketed.split_once(']')?.0);
    }
    let name = text.split(':').next()?;
    if name.len() > 1 && name.starts_with('_') {
        // The key is fixed, so that all instances agree.
        let hash = SipHasher13::new().hash(name.as_bytes());
        return Some(Ipv6Addr::from_bits(u128::from(OBFUSCATED) << 64 | u128::from(hash)).into());
    }
    address(text).or_else(|| address(name))
}
