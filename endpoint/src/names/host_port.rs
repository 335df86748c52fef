//! A name, as text and as the bytes of an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use super::{NameError, NameFailure};
use crate::AddressError;

/// What an address has room for, beside its first byte, a port and a checksum.
const HOST_LEN: usize = 25;

// The first byte of a name. An endpoint's address has its protocol there, which counts up from 1.
const TEXT: u8 = 0xf0;
const IPV4: u8 = 0xf4;
const IPV6: u8 = 0xf6;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum HostPart {
    /// Lower-case ASCII, padded with zeros.
    Text([u8; HOST_LEN]),
    V4(Ipv4Addr),
    /// With its scope.
    V6(Ipv6Addr, u32),
}

/// Where an endpoint listens: `node1:7471`, `10.0.0.1:7471`, `[::1]:7471`, or `7471` on loopback.
///
/// It converts into an [`crate::Address`], which has room for a host name of 25 characters.
/// So parsing looks up a longer one, and keeps its first IP address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostPort {
    host: HostPart,
    port: u16,
}

impl HostPort {
    /// The size of [`HostPort::encode`]'s bytes.
    pub(crate) const LEN: usize = 3 + HOST_LEN;

    /// A port on a host name or an IP address. An empty host is loopback.
    pub fn new(host: &str, port: u16) -> Result<Self, AddressError> {
        let host = host.trim();
        let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        if let Ok(ip) = if host.is_empty() { Ok(Ipv4Addr::LOCALHOST.into()) } else { host.parse() }
        {
            return Ok(SocketAddr::new(ip, port).into());
        }
        let is_scoped = host.split_once('%').is_some_and(|(ip, _)| ip.parse::<Ipv6Addr>().is_ok());
        if !is_scoped && !host.bytes().all(is_host_byte) {
            return Err(AddressError::BadName);
        }
        if is_scoped || host.len() > HOST_LEN {
            let found = look_up(host, port).map_err(|_| AddressError::UnknownHost)?;
            return Ok(found[0].into());
        }
        let mut text = [0; HOST_LEN];
        text[..host.len()].copy_from_slice(host.to_ascii_lowercase().as_bytes());
        Ok(Self { host: HostPart::Text(text), port })
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its socket addresses, IPv4 first. For a host name, this asks the system's resolver.
    pub fn socket_addresses(&self) -> Result<Vec<SocketAddr>, NameError> {
        match self.host {
            HostPart::Text(text) => look_up(unpadded(&text), self.port)
                .map_err(|error| NameError::new(*self, NameFailure::UnknownHost, Some(error))),
            HostPart::V4(ip) => Ok(vec![(ip, self.port).into()]),
            HostPart::V6(ip, scope) => Ok(vec![SocketAddrV6::new(ip, self.port, 0, scope).into()]),
        }
    }

    pub(crate) fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[1..3].copy_from_slice(&self.port.to_be_bytes());
        let mut put = |kind, host: &[u8]| {
            bytes[0] = kind;
            bytes[3..][..host.len()].copy_from_slice(host);
        };
        match self.host {
            HostPart::Text(text) => put(TEXT, &text),
            HostPart::V4(ip) => put(IPV4, &ip.octets()),
            HostPart::V6(ip, scope) => {
                put(IPV6, &[&ip.octets()[..], &scope.to_be_bytes()].concat())
            }
        }
        bytes
    }

    /// Reads only what [`HostPort::encode`] can give, so equal names have equal bytes.
    pub(crate) fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let [kind, high, low, host @ ..] = *bytes;
        let host = match kind {
            TEXT => {
                let text = unpadded(&host);
                let fits = |byte: u8| is_host_byte(byte) && !byte.is_ascii_uppercase();
                let is_sound = !text.is_empty() && text.bytes().all(fits);
                (is_sound && text.parse::<IpAddr>().is_err()).then_some(HostPart::Text(host))?
            }
            IPV4 => HostPart::V4((*host.first_chunk::<4>()?).into()),
            IPV6 => {
                let (ip, rest) = host.split_first_chunk::<16>()?;
                HostPart::V6((*ip).into(), u32::from_be_bytes(*rest.first_chunk()?))
            }
            _ => return None,
        };
        let name = Self { host, port: u16::from_be_bytes([high, low]) };
        (name.encode() == *bytes).then_some(name)
    }
}

fn is_host_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b".-_".contains(&byte)
}

fn unpadded(text: &[u8]) -> &str {
    str::from_utf8(text).unwrap_or_default().trim_end_matches('\0')
}

/// At least one address. Hosts order the families differently, so IPv4 is put first on all.
fn look_up(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut found: Vec<_> = (host, port).to_socket_addrs()?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    if found.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(found) }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            SocketAddr::V4(address) => HostPart::V4(*address.ip()),
            SocketAddr::V6(address) => HostPart::V6(*address.ip(), address.scope_id()),
        };
        Self { host, port: address.port() }
    }
}

impl FromStr for HostPort {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text));
        // Without brackets, the end of an IPv6 address would pass for a port.
        if host.contains(':') && !host.starts_with('[') {
            return Err(AddressError::BadName);
        }
        Self::new(host, port.trim().parse().map_err(|_| AddressError::BadName)?)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            HostPart::Text(text) => write!(f, "{}:{}", unpadded(&text), self.port),
            HostPart::V4(ip) => write!(f, "{ip}:{}", self.port),
            HostPart::V6(ip, scope) => write!(f, "{}", SocketAddrV6::new(ip, self.port, 0, scope)),
        }
    }
}

impl fmt::Debug for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostPort({self})")
    }
}
