//! A message that has arrived and has no receive yet.

use tagwire_hal::Span;

use super::protocol::EAGER_MAX;

/// The most that fits in the record itself.
const TINY: usize = 22;
/// Longer payloads are stored in multiples of this.
const GRAIN: usize = 64;
/// Freed storage is kept, and so stays within the budget: an allocator would not give one thread
/// what it got back for another. Past this much, new storage takes the place of other sizes.
const SPARE_BYTES: usize = 1 << 20;

/// The bytes that a payload of `len` takes outside its record.
#[inline]
pub(super) const fn stored_len(len: usize) -> usize {
    if len <= TINY { 0 } else { len.next_multiple_of(GRAIN) }
}

#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) data: Option<u32>,
    pub(super) content: Content,
}

/// The payload, or the way to it.
#[derive(Debug)]
pub(super) enum Content {
    Tiny { len: u8, bytes: [u8; TINY] },
    Stored { len: u16, bytes: Box<[u8]> },
    Announced { send: u32, len: u64 },
    Rendezvous { send: u32, len: u32, key: u32, address: u64 },
}

impl Waiting {
    pub(super) fn len(&self) -> usize {
        match self.content {
            Content::Tiny { len, .. } => len.into(),
            Content::Stored { len, .. } => len.into(),
            Content::Announced { len, .. } => len as usize,
            Content::Rendezvous { len, .. } => len as usize,
        }
    }

    /// The payload, if it came with the message.
    pub(super) fn payload(&self) -> Option<&[u8]> {
        match &self.content {
            Content::Tiny { bytes, .. } => Some(&bytes[..self.len()]),
            Content::Stored { bytes, .. } => Some(&bytes[..self.len()]),
            Content::Announced { .. } | Content::Rendezvous { .. } => None,
        }
    }
}

/// Storage for eager payloads, so that a receive buffer can go straight back to the NIC.
pub(super) struct Storage {
    /// By size, in grains.
    spare: Vec<Vec<Box<[u8]>>>,
    spare_bytes: usize,
}

impl Storage {
    pub(super) fn new() -> Self {
        Self { spare: vec![Vec::new(); EAGER_MAX / GRAIN + 1], spare_bytes: 0 }
    }

    /// Copies a payload of at most [`EAGER_MAX`] bytes.
    pub(super) fn keep(&mut self, payload: Span<'_>) -> Content {
        let (len, stored) = (payload.size(), stored_len(payload.size()));
        if stored == 0 {
            let mut bytes = [0; TINY];
            payload.read(0, &mut bytes[..len]);
            return Content::Tiny { len: len as u8, bytes };
        }
        let reused = self.spare[stored / GRAIN].pop().inspect(|_| self.spare_bytes -= stored);
        let mut bytes = reused.unwrap_or_else(|| self.allocate(stored));
        payload.read(0, &mut bytes[..len]);
        Content::Stored { len: len as u16, bytes }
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

    pub(super) fn recycle(&mut self, message: Waiting) {
        if let Content::Stored { bytes, .. } = message.content {
            self.spare_bytes += bytes.len();
            self.spare[bytes.len() / GRAIN].push(bytes);
        }
    }
}

const _: () = assert!(size_of::<Waiting>() <= 32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_storage_of_one_flood_serves_the_next() {
        let (pages, mut storage) = (tagwire_hal::Pages::zeroed(EAGER_MAX).unwrap(), Storage::new());
        let keep = |storage: &mut Storage, count, len| -> Vec<_> {
            let content = |_| storage.keep(pages.span().part(0, len));
            (0..count).map(content).map(|content| Waiting { data: None, content }).collect()
        };
        keep(&mut storage, 2048, 4096).into_iter().for_each(|it| storage.recycle(it));
        assert_eq!(storage.spare_bytes, 8 << 20);
        // Neither the same size nor another adds to the total.
        let _waiting = [keep(&mut storage, 256, 4096), keep(&mut storage, 128, 8192)];
        assert_eq!(storage.spare_bytes, 6 << 20);
    }
}
