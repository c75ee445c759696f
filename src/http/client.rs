//! Who sent a request.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use http::Extensions;
use ipnet::IpNet;

use super::forwarded::{OBFUSCATED, ProxyHeader};
use super::head::Head;
use super::key::{Key, NoKey};

/// A layer's rules for telling one client from another.
#[derive(Clone)]
pub(super) struct Clients {
    /// The header that is believed from `proxies`.
    pub header: Option<ProxyHeader>,
    pub proxies: Vec<IpNet>,
    /// Whether a peer that has no address is a trusted proxy too.
    pub trusts_unix_socket: bool,
    /// How many bits of an IPv6 address one subscriber has in common.
    pub ipv6_prefix: u8,
    pub nat64_prefixes: Vec<IpNet>,
}

impl Default for Clients {
    fn default() -> Self {
        Self {
            header: None,
            proxies: Vec::new(),
            trusts_unix_socket: false,
            ipv6_prefix: 56,
            nat64_prefixes: Vec::new(),
        }
    }
}

impl Clients {
    /// The key that `make` gives the request's client.
    #[inline(always)]
    pub fn key_of(&self, request: &Head<'_>, make: impl Fn(&IpAddr) -> Key) -> Result<Key, NoKey> {
        let origin = match (peer(request.extensions), self.header) {
            // The usual case has its own arm, because moving an `IpAddr` about is slow.
            (Some(SocketAddr::V4(peer)), None) => match make(&IpAddr::V4(*peer.ip())) {
                Key::Hash(hash) => return Ok(Key::Hash(hash)),
                #[cfg(feature = "redis")]
                Key::Text(_) => Some((*peer.ip()).into()),
            },
            (peer, None) => peer.map(SocketAddr::ip),
            (peer, Some(header)) => self.behind_proxies(peer.map(SocketAddr::ip), header, request),
        };
        let origin = origin.ok_or(NoKey::Missing)?;
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut key = make(&self.key(origin));
        #[cfg(feature = "redis")]
        if let Key::Text(text) = &mut key {
            text.old_address = Some(match origin.to_canonical() {
                IpAddr::V6(address) => network(address, 64).into(),
                address => address,
            });
        }
        Ok(key)
    }

    /// Goes back from the peer for as long as a trusted proxy vouches for the hop before it.
    #[inline(never)]
    fn behind_proxies(
        &self,
        peer: Option<IpAddr>,
        header: ProxyHeader,
        request: &Head<'_>,
    ) -> Option<IpAddr> {
        let mut hops = header.hops(request.headers);
        let mut origin = match peer {
            None if self.trusts_unix_socket => hops.next()?.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            peer => peer?,
        };
        while self
            .proxies
            .iter()
            .any(|proxy| proxy.contains(&origin.to_canonical()))
            && let Some(earlier) = hops.next().flatten()
        {
            origin = earlier;
        }
        Some(origin)
    }

    /// The key of the client at `address`: its IPv4 address, or the first of its IPv6 network.
    #[inline]
    pub fn key(&self, address: IpAddr) -> IpAddr {
        match address {
            IpAddr::V4(_) => address,
            IpAddr::V6(address) => self.ipv6_key(address),
        }
    }

    fn ipv6_key(&self, address: Ipv6Addr) -> IpAddr {
        let bits = address.to_bits();
        let ipv4 = |bits: u128| Ipv4Addr::from_bits(bits as u32).into();
        let is_nat64 = |prefix: &&IpNet| prefix.contains(&IpAddr::V6(address));
        match address.segments() {
            _ if address.is_loopback() || address.is_unspecified() => address.into(),
            // Mapped and compatible (RFC 4291), translated (RFC 2765), and NAT64 (RFC 6052).
            [0, 0, 0, 0, 0, 0xffff | 0, ..]
            | [0, 0, 0, 0, 0xffff, 0, ..]
            | [0x64, 0xff9b, 0, 0, 0, 0, ..] => ipv4(bits),
            // 6to4 (RFC 3056), where each IPv4 address has a whole /48.
            [0x2002, ..] => ipv4(bits >> 80),
            // Teredo (RFC 4380), which inverts the client's address.
            [0x2001, 0, ..] => ipv4(!bits),
            _ if (bits >> 64) as u64 == OBFUSCATED => address.into(),
            segments => match (self.nat64_prefixes.iter().find(is_nat64), segments) {
                (Some(prefix), _) => {
                    after_prefix(bits, prefix.prefix_len()).map_or(address.into(), ipv4)
                }
                // Under a site's unnamed NAT64 prefix (RFC 8215) the IPv4 address may be anywhere.
                (None, [0x64, 0xff9b, 1, ..]) => address.into(),
                (None, _) => network(address, self.ipv6_prefix).into(),
            },
        }
    }
}

/// The IPv4 address that follows a NAT64 prefix (RFC 6052), in the low 32 bits. It is `None` unless
/// only zeros come after it, so that clients stay apart if the named prefix is too short.
fn after_prefix(bits: u128, length: u8) -> Option<u128> {
    match length {
        96 => Some(bits),
        32 | 40 | 48 | 56 | 64 => {
            // The IPv4 address skips bits 64 to 71, which leaves 120.
            let joined = (bits >> 64 << 56) | (bits << 72 >> 72);
            let suffix = 120 - 32 - u32::from(length);
            (joined.trailing_zeros() >= suffix).then_some(joined >> suffix)
        }
        _ => None,
    }
}

/// The first address of the network with that prefix length.
fn network(address: Ipv6Addr, prefix: u8) -> Ipv6Addr {
    let host_bits = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    Ipv6Addr::from_bits(address.to_bits() & !host_bits)
}

#[inline]
fn peer(extensions: &Extensions) -> Option<&SocketAddr> {
    let axum = extensions.get::<ConnectInfo<SocketAddr>>();
    axum.map(|info| &info.0).or_else(|| other_peer(extensions))
}

fn other_peer(extensions: &Extensions) -> Option<&SocketAddr> {
    #[cfg(feature = "tonic")]
    if let Some(info) = extensions.get::<tonic::transport::server::TcpConnectInfo>()
        && let Some(peer) = &info.remote_addr
    {
        return Some(peer);
    }
    let mock = || Some(&extensions.get::<MockConnectInfo<SocketAddr>>()?.0);
    extensions.get().or_else(mock)
}
