//! The one datagram of the handshake. Each says all that its sender has to say, so any may be lost.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::Address;
use crate::address::Nonce;

/// How far the sender of a [`Hello`] has come, or why it goes no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Stage {
    /// It has not heard from you.
    Calling,
    /// Its queue pairs are connected to yours.
    Connected,
    /// It also knows that yours are.
    Ready,
    /// It is not the endpoint that you wanted.
    Stale,
    /// It will not connect.
    Refused,
    /// It is closing.
    Closed,
    /// Its endpoint has no context of that number.
    NoSuchContext,
    /// Its tags have another width.
    TagWidth,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    pub(crate) from: [u8; Address::LEN],
    pub(crate) to: Nonce,
    pub(crate) from_context: u8,
    pub(crate) to_context: u8,
    pub(crate) tag_bits: u8,
    pub(crate) stage: Stage,
    pub(crate) terms: Terms,
}

impl Hello {
    /// The Q_Key of handshakes. With the top bit set it would need privilege.
    pub(crate) const QKEY: u32 = 0x7461_6777;
}

/// One side's half of a connection.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Terms {
    /// For the top of your tags; 0 if there was none to give.
    pub(crate) number: u8,
    pub(crate) mtu: u8,
    pub(crate) log_reads_served: u8,
    pub(crate) sending_qpn: U32,
    pub(crate) receiving_qpn: U32,
    pub(crate) psn: U32,
    pub(crate) credit: U32,
}
