//! Who sent a request.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use http::{Extensions, HeaderName, header};
use ipnet::IpNet;

use super::head::Head;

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

#[derive(Clone)]
pub(super) struct Proxies {
    pub header: ProxyHeader,
    pub networks: Vec<IpNet>,
}

impl Proxies {
    /// Goes back from the peer for as long as a trusted proxy vouches for the hop before it.
    fn origin(&self, peer: &SocketAddr, request: &Head<'_>) -> Client {
        let name = match self.header {
            ProxyHeader::XForwardedFor => HeaderName::from_static("x-forwarded-for"),
            ProxyHeader::Forwarded => header::FORWARDED,
        };
        // As bytes, so that nothing a client puts on the left can spoil a proxy's entry.
        let mut hops = request
            .headers
            .get_all(name)
            .into_iter()
            .rev()
            .flat_map(|line| from_right(line.as_bytes(), b','));
        let mut origin = peer.ip().to_canonical();
        while self
            .networks
            .iter()
            .any(|network| network.contains(&origin))
            && let Some(earlier) = hops.next().and_then(|hop| self.address(hop))
        {
            origin = earlier.to_canonical();
        }
        Client::of(origin)
    }

    fn address(&self, hop: &[u8]) -> Option<IpAddr> {
        if self.header == ProxyHeader::XForwardedFor {
            let hop = str::from_utf8(hop).ok()?;
            return hop
                .trim_matches(['[', ']'])
                .parse()
                .or_else(|_| hop.parse().map(|socket: SocketAddr| socket.ip()))
                .ok();
        }
        // An escaped quote would have misled the split.
        let hop = Some(hop).filter(|hop| !hop.contains(&b'\\'))?;
        // The parser ignores quotes, and a quoted host is the client's text, so it gets one pair.
        let pair = from_right(hop, b';').find(|pair| {
            pair.get(..4)
                .is_some_and(|name| name.eq_ignore_ascii_case(b"for="))
        })?;
        rfc7239::parse(str::from_utf8(pair).ok()?)
            .next()?
            .ok()?
            .forwarded_for?
            .ip()
            .copied()
    }
}

/// The items of a list, last first, with separators inside quotes left alone.
fn from_right(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let items = list.rsplit(move |&byte| {
        is_quoted ^= byte == b'"';
        byte == separator && !is_quoted
    });
    items
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// An IPv4 address, or an IPv6 /64, since one subscriber has a whole one. Unlike an `IpAddr`, it
/// is passed in registers.
#[derive(Clone, Copy)]
pub(super) enum Client {
    V4(u64),
    V6(u64),
}

impl Client {
    #[inline]
    fn of(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::V4(address.to_bits().into()),
            IpAddr::V6(address) => Self::V6((address.to_bits() >> 64) as u64),
        }
    }

    /// The first of a /64.
    #[inline]
    pub fn address(self) -> IpAddr {
        match self {
            Self::V4(bits) => Ipv4Addr::from_bits(bits as u32).into(),
            Self::V6(bits) => Ipv6Addr::from_bits(u128::from(bits) << 64).into(),
        }
    }
}

#[inline]
fn peer(extensions: &Extensions) -> Option<&SocketAddr> {
    let peer = extensions
        .get::<axum::extract::ConnectInfo<SocketAddr>>()
        .map(|info| &info.0);
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| {
        extensions
            .get::<tonic::transport::server::TcpConnectInfo>()?
            .remote_addr
            .as_ref()
    });
    peer.or_else(|| extensions.get())
}

#[inline]
pub(super) fn client(request: &Head<'_>, proxies: Option<&Proxies>) -> Option<Client> {
    Some(match (peer(request.extensions)?, proxies) {
        (peer, Some(proxies)) => proxies.origin(peer, request),
        (SocketAddr::V4(peer), None) => Client::of((*peer.ip()).into()),
        (SocketAddr::V6(peer), None) => Client::of((*peer.ip()).into()),
    })
}
