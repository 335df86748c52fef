//! An eager message that is too long for one shared buffer.
//!
//! Its *head* is an announcement, which passes the NIC's list like any tagged message. Its
//! fragments follow at once, unasked. The head and each fragment spend credit, as eager messages.

use std::ops::Range;

use tagwire_ring::tag_header::TagHeader;
use zerocopy::big_endian::U64;

use super::{ANNOUNCED, EAGER_MAX, LONG, OfferId, wire_header};
use crate::Header;

/// The most fragments of one message. Past this, copying costs more than a rendezvous.
const MAX_FRAGMENTS: usize = 8;

/// What the head and every fragment say of their message. A match in the NIC shows only the `id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fragmented {
    id: OfferId,
    len: u32,
    data: u64,
}

impl Fragmented {
    /// The sender's message with this `number`, if its length is one for fragments.
    pub(crate) fn new(number: u32, header: Header, len: usize) -> Option<Self> {
        Self::checked(OfferId::fragmented(number, header.has_data), len as u64, header.data)
    }

    pub(super) fn checked(id: OfferId, len: u64, data: u64) -> Option<Self> {
        let fits = (EAGER_MAX + 1..MAX_FRAGMENTS * EAGER_MAX).contains(&(len as usize));
        (fits && id.is_fragmented()).then_some(Self { id, len: len as u32, data })
    }

    pub(crate) fn id(self) -> OfferId {
        self.id
    }

    pub(crate) fn len(self) -> usize {
        self.len as usize
    }

    pub(crate) fn data(self) -> Option<u64> {
        self.id.has_data().then_some(self.data)
    }

    /// They are about equally long, so that none is tiny, and begin at cache lines.
    pub(crate) fn fragments(self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        let size = self.len().div_ceil(self.len().div_ceil(EAGER_MAX)).next_multiple_of(64);
        (0..self.len()).step_by(size).map(move |start| start..self.len().min(start + size))
    }

    /// The head's immediate, its header, and the bytes that follow that.
    pub(crate) fn encode_head(self, header: Header, number: u8) -> (u32, TagHeader, [U64; 2]) {
        let head = wire_header(tagwire_ring::codes::header_op::EAGER, self.id.0, header, number);
        (ANNOUNCED + LONG, head, [self.len.into(), self.data].map(U64::new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragments_tile_their_message_and_each_fills_about_half_a_buffer_or_more() {
        let lens = 0..=MAX_FRAGMENTS * EAGER_MAX;
        let messages =
            Vec::from_iter(lens.filter_map(|len| Fragmented::new(0, Header::tag(0), len)));
        assert_eq!(messages.len(), (MAX_FRAGMENTS - 1) * EAGER_MAX - 1);
        for message in messages {
            let end = message.fragments().fold(0, |end, part| {
                assert!(
                    part.start == end && (4000..=EAGER_MAX).contains(&part.len()),
                    "{message:?}"
                );
                part.end
            });
            assert!(end == message.len() && message.fragments().len() <= MAX_FRAGMENTS);
        }
    }
}
