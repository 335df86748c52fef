//! A message that has arrived and has no receive yet.

use tagwire_hal::Span;
use tagwire_matching::Label;

use super::storage::{Storage, Stored};
use crate::engine::credit::IN_RECORD;
use crate::engine::handles::{AssemblyId, AssociationId};
use crate::engine::protocol::{Fragmented, Offer, OfferId};
use crate::engine::stamp::Stamp;
use crate::{Buffer, Envelope, Peer};

#[derive(Clone, Copy, Debug)]
pub(super) struct Unexpected {
    from: AssociationId,
    /// The halves of its remote data, which would not fit as one number.
    data: u32,
    data_high: u32,
    /// Its flag says whether there is remote data.
    arrived: Stamp,
    content: Content,
}

/// The payload, or the way to it. An [`Offer`] is spelled out, as it would not fit otherwise.
#[derive(Clone, Copy, Debug)]
enum Content {
    Tiny { len: u8, bytes: [u8; IN_RECORD] },
    Stored(Stored),
    Fragmented { assembly: AssemblyId, len: u32 },
    Announced { id: OfferId, len: u64 },
    Rendezvous { id: OfferId, len: u32, key: u32, address: u64 },
}

const _: () = assert!(size_of::<Unexpected>() <= 40);

impl Unexpected {
    /// Copies an eager payload.
    #[inline]
    pub(super) fn eager(
        from: (AssociationId, Stamp),
        (payload, data): (Span<'_>, Option<u64>),
        storage: &mut Storage,
    ) -> Self {
        let content = if payload.size() <= IN_RECORD {
            let mut bytes = [0; IN_RECORD];
            payload.read(0, &mut bytes[..payload.size()]);
            Content::Tiny { len: payload.size() as u8, bytes }
        } else {
            Content::Stored(storage.keep(payload))
        };
        Self::new(from, data, content)
    }

    pub(super) fn offered(from: (AssociationId, Stamp), offer: Offer, data: Option<u64>) -> Self {
        let content = match offer {
            Offer::Announced { id, len } => Content::Announced { id, len },
            Offer::Rendezvous { id, len, key, address } => {
                Content::Rendezvous { id, len, key, address }
            }
        };
        Self::new(from, data, content)
    }

    pub(super) fn fragmented(
        from: (AssociationId, Stamp),
        assembly: AssemblyId,
        message: Fragmented,
    ) -> Self {
        Self::new(from, message.data(), Content::Fragmented { assembly, len: message.len() as u32 })
    }

    #[inline]
    fn new((from, now): (AssociationId, Stamp), data: Option<u64>, content: Content) -> Self {
        let (arrived, data) = (now.with_flag(data.is_some()), data.unwrap_or(0));
        Self { from, data: data as u32, data_high: (data >> 32) as u32, arrived, content }
    }

    pub(super) fn is_at_sender(&self) -> bool {
        matches!(self.content, Content::Announced { .. } | Content::Rendezvous { .. })
    }

    pub(super) fn arrived(&self) -> Stamp {
        self.arrived
    }

    #[inline]
    pub(super) fn sender(&self) -> AssociationId {
        self.from
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        match self.content {
            Content::Tiny { len, .. } => len.into(),
            Content::Stored(stored) => stored.len(),
            Content::Announced { len, .. } => len as usize,
            Content::Rendezvous { len, .. } | Content::Fragmented { len, .. } => len as usize,
        }
    }

    #[inline]
    pub(super) fn envelope(&self, peer: Peer, label: Label) -> Envelope {
        let (data, data_high) = (self.arrived.has_flag().then_some(self.data), self.data_high);
        Envelope { data, data_high, ..Envelope::new(peer, label, self.len(), None) }
    }

    /// The way to the payload, unless that came with the message.
    #[inline]
    pub(super) fn offer(&self) -> Option<Offer> {
        match self.content {
            Content::Tiny { .. } | Content::Stored(_) | Content::Fragmented { .. } => None,
            Content::Announced { id, len } => Some(Offer::Announced { id, len }),
            Content::Rendezvous { id, len, key, address } => {
                Some(Offer::Rendezvous { id, len, key, address })
            }
        }
    }

    #[inline]
    pub(super) fn assembly(&self) -> Option<AssemblyId> {
        if let Content::Fragmented { assembly, .. } = self.content { Some(assembly) } else { None }
    }

    /// Moves a payload that came with the message to `buffer`.
    #[inline]
    pub(super) fn unload(&self, storage: &mut Storage, buffer: &mut Buffer) {
        match self.content {
            Content::Tiny { len, ref bytes } => buffer.fill_from(&bytes[..len.into()]),
            Content::Stored(stored) => {
                buffer.fill(0, storage.payload(stored));
                storage.free(stored);
            }
            Content::Fragmented { .. } | Content::Announced { .. } | Content::Rendezvous { .. } => {
            }
        }
    }
}
