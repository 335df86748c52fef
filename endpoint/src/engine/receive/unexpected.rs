//! A message that has arrived and has no receive yet.

use tagwire_hal::Span;
use tagwire_matching::Label;

use crate::engine::credit::{GRAIN, IN_RECORD, stored_len};
use crate::engine::handles::AssociationId;
use crate::engine::protocol::{EAGER_MAX, Offer, OfferId};
use crate::{Envelope, Peer};

/// Freed storage is kept for a while, and so stays within the budget: an allocator would not give one thread
/// what it got back for another. Past this much, new storage takes the place of other sizes.
const SPARE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Unexpected {
    from: AssociationId,
    data: Option<u32>,
    content: Content,
}

/// The payload, or the way to it. An [`Offer`] is spelled out, as it would not fit otherwise.
#[derive(Debug)]
enum Content {
    Tiny { len: u8, bytes: [u8; IN_RECORD] },
    Stored { len: u16, bytes: Box<[u8]> },
    Announced { id: OfferId, len: u64 },
    Rendezvous { id: OfferId, len: u32, key: u32, address: u64 },
}

impl Unexpected {
    pub(super) fn offered(from: AssociationId, offer: Offer, data: Option<u32>) -> Self {
        let content = match offer {
            Offer::Announced { id, len } => Content::Announced { id, len },
            Offer::Rendezvous { id, len, key, address } => {
                Content::Rendezvous { id, len, key, address }
            }
        };
        Self { from, data, content }
    }

    #[inline]
    pub(super) fn sender(&self) -> AssociationId {
        self.from
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.payload().map_or_else(Offer::len, <[u8]>::len)
    }

    #[inline]
    pub(super) fn envelope(&self, peer: Peer, label: Label) -> Envelope {
        Envelope::new(peer, label, self.len(), self.data)
    }

    /// The payload if it came with the message, and otherwise the way to it.
    #[inline]
    pub(super) fn payload(&self) -> Result<&[u8], Offer> {
        match self.content {
            Content::Tiny { len, ref bytes } => Ok(&bytes[..len.into()]),
            Content::Stored { len, ref bytes } => Ok(&bytes[..len.into()]),
            Content::Announced { id, len } => Err(Offer::Announced { id, len }),
            Content::Rendezvous { id, len, key, address } => {
                Err(Offer::Rendezvous { id, len, key, address })
            }
        }
    }
}

/// Storage for eager payloads, so that a receive buffer can go straight back to the NIC.
pub(super) struct Storage {
    /// By size, in grains.
    spare: Vec<Vec<Box<[u8]>>>,
    spare_bytes: usize,
    /// The least that `spare_bytes` has been since the last look for a surplus.
    unused_bytes: usize,
}

impl Storage {
    pub(super) fn new() -> Self {
        Self { spare: vec![Vec::new(); EAGER_MAX / GRAIN + 1], spare_bytes: 0, unused_bytes: 0 }
    }

    /// Copies a payload of at most [`EAGER_MAX`] bytes.
    pub(super) fn keep(
        &mut self,
        from: AssociationId,
        payload: Span<'_>,
        data: Option<u32>,
    ) -> Unexpected {
        let (len, stored) = (payload.size(), stored_len(payload.size()));
        if stored == 0 {
            let mut bytes = [0; IN_RECORD];
            payload.read(0, &mut bytes[..len]);
            return Unexpected { from, data, content: Content::Tiny { len: len as u8, bytes } };
        }
        let reused = self.spare[stored / GRAIN].pop().inspect(|_| self.spare_bytes -= stored);
        let mut bytes = reused.unwrap_or_else(|| self.allocate(stored));
        self.unused_bytes = self.unused_bytes.min(self.spare_bytes);
        payload.read(0, &mut bytes[..len]);
        Unexpected { from, data, content: Content::Stored { len: len as u16, bytes } }
    }

    /// New storage, in place of any surplus of other sizes.
    fn allocate(&mut self, len: usize) -> Box<[u8]> {
        let most = SPARE_BYTES.max(self.spare_bytes.saturating_sub(len));
        for size in &mut self.spare {
            while self.spare_bytes > most
                && let Some(bytes) = size.pop()
            {
                self.spare_bytes -= bytes.len();
            }
        }
        vec![0; len].into()
    }

    /// Gives up what a flood has left, if much of it has gone unused since the last call.
    pub(super) fn take_surplus(&mut self) -> Option<Self> {
        let is_surplus = std::mem::replace(&mut self.unused_bytes, self.spare_bytes) > SPARE_BYTES;
        is_surplus.then(|| std::mem::replace(self, Self::new()))
    }

    #[inline]
    pub(super) fn recycle(&mut self, message: Unexpected) {
        if let Content::Stored { bytes, .. } = message.content {
            self.spare_bytes += bytes.len();
            self.spare[bytes.len() / GRAIN].push(bytes);
        }
    }
}

const _: () = assert!(size_of::<Unexpected>() <= 40);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_storage_of_one_flood_serves_the_next() {
        let (pages, mut storage) = (tagwire_hal::Pages::zeroed(EAGER_MAX).unwrap(), Storage::new());
        let keep = |storage: &mut Storage, count, len| -> Vec<_> {
            (0..count).map(|_| storage.keep(0.into(), pages.span().part(0, len), None)).collect()
        };
        keep(&mut storage, 2048, 4096).into_iter().for_each(|it| storage.recycle(it));
        assert_eq!(storage.spare_bytes, 8 << 20);
        // Neither the same size nor another adds to the total.
        let _waiting = [keep(&mut storage, 256, 4096), keep(&mut storage, 128, 8192)];
        assert_eq!(storage.spare_bytes, 6 << 20);
    }
}
