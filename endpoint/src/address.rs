//! The name by which one endpoint is reached.

use std::fmt;
use std::str::FromStr;

pub(crate) use tagwire_driver::Destination;
use tagwire_emulator::{is_emulated_subnet, isolated_segment};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::{AddressError, HostPort};

/// Changes with the protocol, so that releases that cannot talk say so.
const PROTOCOL: u8 = 5;

/// Tells an endpoint from every earlier one on its port.
pub(crate) type Nonce = [u8; 6];

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    protocol: u8,
    /// The queue pair that takes handshakes.
    qpn: [u8; 3],
    lid: U16,
    nonce: Nonce,
    gid: [u8; 16],
    checksum: U32,
}

impl Fields {
    fn checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)])
    }
}

/// An endpoint's address, which peers get out of band, as bytes or as text.
///
/// It holds while its endpoint is open, and never reaches a later one. An address can also be a
/// [`HostPort`], which stands for whichever endpoint listens there when it is inserted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(Fields);

impl Address {
    /// The size of every address, in bytes.
    pub const LEN: usize = 32;

    pub(crate) fn new(port: Destination, qpn: u32, nonce: Nonce) -> Self {
        let [_, qpn @ ..] = qpn.to_be_bytes();
        let fields = Fields {
            protocol: PROTOCOL,
            qpn,
            lid: port.lid.into(),
            nonce,
            gid: port.gid,
            checksum: U32::ZERO,
        };
        Self(Fields { checksum: fields.checksum().into(), ..fields })
    }

    /// Reads what [`Address::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        match Fields::read_from_bytes(bytes) {
            Ok(fields) if fields.checksum.get() != fields.checksum() => Err(AddressError::Damaged),
            Ok(fields) if Self(fields).name().is_some() => Ok(Self(fields)),
            Ok(fields) if fields.protocol != PROTOCOL => Err(AddressError::OtherRelease),
            Ok(fields) => Ok(Self(fields)),
            Err(_) => Err(AddressError::Damaged),
        }
    }

    /// The address as bytes, the same on every host.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        transmute!(self.0)
    }

    /// The name that it is, unless it is an endpoint's own address.
    pub fn name(&self) -> Option<HostPort> {
        HostPort::decode(self.to_bytes().first_chunk()?)
    }

    pub(crate) fn port(&self) -> Destination {
        Destination { lid: self.0.lid.get(), gid: self.0.gid }
    }

    pub(crate) fn qpn(&self) -> u32 {
        let [high, middle, low] = self.0.qpn;
        u32::from_be_bytes([0, high, middle, low])
    }

    pub(crate) fn nonce(&self) -> Nonce {
        self.0.nonce
    }

    /// What a person would look for to find its host. An emulator's own subnet has only one.
    pub(crate) fn location(&self) -> Option<String> {
        match self.port().ethernet().and_then(|it| it.ipv4) {
            Some(ip) => Some(ip.to_string()),
            None => (!is_emulated_subnet(&self.0.gid)).then(|| self.port().to_string()),
        }
    }

    /// Fails unless `other` is on this address's subnet, as far as the two can tell.
    pub(crate) fn check_reach(&self, other: &Self) -> Result<(), AddressError> {
        match (self.port().ethernet(), other.port().ethernet()) {
            (None, None) => self.check_subnet(other),
            (Some(ours), Some(theirs)) => {
                match (isolated_segment(ours.mac), isolated_segment(theirs.mac)) {
                    (Some(here), Some(there)) if here != there => Err(AddressError::OtherEmulator),
                    _ if ours.ipv4.is_some() == theirs.ipv4.is_some() => Ok(()),
                    _ => Err(AddressError::OtherIpVersion),
                }
            }
            _ => Err(AddressError::OtherLinkLayer),
        }
    }

    fn check_subnet(&self, other: &Self) -> Result<(), AddressError> {
        let (ours, theirs) = (&self.0.gid, &other.0.gid);
        match (is_emulated_subnet(ours), is_emulated_subnet(theirs)) {
            _ if ours[..8] == theirs[..8] => Ok(()),
            (true, true) => Err(AddressError::OtherEmulator),
            (true, false) => Err(AddressError::CardFromEmulator),
            (false, true) => Err(AddressError::EmulatorFromCard),
            (false, false) => Err(AddressError::OtherSubnet),
        }
    }
}

impl From<HostPort> for Address {
    fn from(name: HostPort) -> Self {
        let mut bytes = [0; Self::LEN];
        bytes[..HostPort::LEN].copy_from_slice(&name.encode());
        let fields: Fields = transmute!(bytes);
        Self(Fields { checksum: fields.checksum().into(), ..fields })
    }
}

/// 64 hex digits, or `HOST:PORT`.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => name.fmt(f),
            None => f.write_str(&hex::encode(self.to_bytes())),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if text.contains([':', '.']) || text.trim().parse::<u32>().is_ok() {
            return text.parse::<HostPort>().map(Self::from);
        }
        Self::from_bytes(&hex::decode(text.trim()).map_err(|_| AddressError::Damaged)?)
    }
}
