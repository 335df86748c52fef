//! The one datagram that endpoints exchange. Each says all that its sender has to say, so any may
//! be lost, late or repeated.
//!
//! A question states what its sender believes. An answer echoes the question's epochs, which are
//! never used again, so one that denies them stays true however late it comes.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::Address;
use crate::address::Nonce;

/// How far the sender of a [`Hello`] has come, or what it answers.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes, IntoBytes, Immutable,
)]
#[repr(u8)]
pub(crate) enum Stage {
    /// It has queue pairs, and has not heard of yours.
    Calling,
    /// Its queue pairs are connected to yours. It may still withdraw them.
    Connected,
    /// It knows that yours are connected, and will not withdraw.
    Committed,
    /// It knows that you will not either, and sends messages.
    Ready,
    /// It has no connection, and asks whether you are there.
    Probe,

    // Answers, which get none.
    /// It is there, and has no connection to offer just now.
    Alive,
    /// It has given up on you, until its program says otherwise.
    Held,
    /// It has no such connection.
    Withdrawn,
    /// It has no such association.
    Gone,
    /// Its program has ended the association.
    Disconnected,
    /// It is closing.
    Closed,
    /// It is not the endpoint that you wanted.
    Stale,
    /// It could not make queue pairs.
    Refused,
    /// Its endpoint has no context of that number.
    NoSuchContext,
    /// Its tags have another width.
    TagWidth,
}

impl Stage {
    pub(crate) fn is_answer(self) -> bool {
        self > Self::Probe
    }
}

/// One side's random names for an association and for its connection. Zero is none.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Epochs {
    pub(crate) association: U64,
    pub(crate) connection: U64,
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
    pub(crate) from_epochs: Epochs,
    /// As far as the sender knows them.
    pub(crate) to_epochs: Epochs,
    pub(crate) terms: Terms,
}

impl Hello {
    /// The Q_Key of handshakes. With the top bit set it would need privilege.
    pub(crate) const QKEY: u32 = 0x7461_6777;

    /// The answer to `caller`. It bears the address and the context that were called, which is
    /// how the caller knows it.
    pub(crate) fn answer(&self, caller: &Address, own: &Address, stage: Stage) -> Self {
        Self {
            from: Address::new(own.port(), own.qpn(), self.to).to_bytes(),
            to: caller.nonce(),
            from_context: self.to_context,
            to_context: self.from_context,
            tag_bits: 0,
            stage,
            from_epochs: self.to_epochs,
            to_epochs: self.from_epochs,
            terms: Terms::default(),
        }
    }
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
    /// How many of your offers may wait here.
    pub(crate) max_offers: U32,
    /// One more than its rank in its job, or 0. It is only ever shown.
    pub(crate) rank: U32,
}
