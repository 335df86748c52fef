//! What endpoints say to each other, as bytes.
//!
//! Every tagged message passes the NIC's list, so that none overtakes another:
//!
//! - **Eager**: an EAGER header and the payload. It spends credit. A longer one is [`Fragmented`].
//! - **Rendezvous**: an RNDV header. The receiver READs the payload and sends a FIN.
//! - **Announced**: an EAGER header with one of the immediates from [`ANNOUNCED`] on. The
//!   receiver answers a match with [`Control::Pull`], and gets [`Control::Data`].
//!
//! The last two are *offers*, and carry an [`OfferId`] as the header's context. An eager message
//! carries the lower half of its remote data there, and the upper half as its immediate: a match in
//! the NIC shows the host both. An offer's goes ahead of it, in a [`Control::RemoteData`].
//!
//! An untagged message is one of the same three, with its header disguised as a
//! control message so that the NIC does not match it.

mod control;
mod fragmented;
mod hello;

use tagwire_ring::codes::header_op;
use tagwire_ring::cqe::Payload;
use tagwire_ring::tag_header::{Headers, RendezvousHeader, TagHeader};
use tagwire_ring::wqe::RemoteSegment;
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, IntoBytes, transmute};

pub(crate) use self::control::{Control, Parting, Step};
pub(crate) use self::fragmented::Fragmented;
pub(crate) use self::hello::{Epochs, Hello, Stage, Terms};
use crate::engine::handles::SendId;
use crate::{Header, MAX_TAG};

/// The length of what begins every message.
pub(crate) const HEADER: usize = size_of::<TagHeader>();
/// The longest eager payload, and the longest piece of an announced message.
pub(crate) const EAGER_MAX: usize = 8192;
/// The immediate of an announcement is this and the length, if that is below [`LONG`]. The number is
/// one that remote data is unlikely to begin with.
const ANNOUNCED: u32 = 0xa7c3_5e10;
/// In place of a length, this says that the payload is the length. If the NIC matches the
/// announcement, that lands on bytes which the message will overwrite.
const LONG: u32 = size_of::<U64>() as u32;
/// In place of a control message's kind, and followed by the header's true opcode.
const UNTAGGED: u8 = 0x80;

/// A peer sent something that the protocol does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub(crate) &'static str);

#[inline]
pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation(otherwise)) }
}

/// The sender's number for an offer or a fragmented message. Its top bits say which, and whether
/// remote data goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OfferId(u32);

impl OfferId {
    const HAS_DATA: u32 = 1 << 31;
    const FRAGMENTED: u32 = 1 << 30;

    pub(crate) fn new(send: SendId, has_data: bool) -> Self {
        Self(u32::from(send) | if has_data { Self::HAS_DATA } else { 0 })
    }

    fn fragmented(number: u32, has_data: bool) -> Self {
        Self::new((number % Self::FRAGMENTED + Self::FRAGMENTED).into(), has_data)
    }

    pub(crate) fn is_fragmented(self) -> bool {
        self.0 & Self::FRAGMENTED != 0
    }

    /// That of the offer with this header, or of its FIN.
    pub(crate) fn of(header: TagHeader) -> Self {
        Self(header.context.get())
    }

    pub(crate) fn send(self) -> SendId {
        (self.0 & !Self::HAS_DATA).into()
    }

    pub(crate) fn has_data(self) -> bool {
        self.0 & Self::HAS_DATA != 0
    }

    /// What says that the payload has been read.
    pub(crate) fn fin(self) -> TagHeader {
        TagHeader::new(header_op::FIN, self.0, 0)
    }
}

/// The tag that the NIC sees: the user's, under the number that the receiver gave the sender.
#[inline]
pub(crate) fn wire_tag(tag: u64, number: u8) -> u64 {
    u64::from(number) << MAX_TAG.count_ones() | tag
}

#[inline]
fn wire_header(opcode: u8, context: u32, header: Header, number: u8) -> TagHeader {
    if header.tagged {
        return TagHeader::new(opcode, context, wire_tag(header.tag, number));
    }
    TagHeader { reserved: [UNTAGGED, opcode, 0], ..TagHeader::new(header_op::NO_TAG, context, 0) }
}

/// A header's true opcode, and its tag unless it is that of an untagged message.
#[inline]
fn unmask(header: TagHeader) -> (u8, Option<u64>) {
    match (header.opcode, header.reserved) {
        (header_op::NO_TAG, [UNTAGGED, opcode, _]) => (opcode, None),
        (opcode, _) => (opcode, Some(header.tag.get())),
    }
}

/// The length, or [`LONG`], that an immediate announces.
#[inline]
fn announced(immediate: u32) -> Option<u32> {
    Some(immediate.wrapping_sub(ANNOUNCED)).filter(|&len| len <= LONG)
}

/// A message whose payload follows its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Eager {
    /// With the sender's number still on top.
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
    pub(crate) len: usize,
}

impl Eager {
    /// Whether a message may go eagerly with its remote data, and not look like an announcement.
    #[inline]
    pub(crate) fn can_carry(header: Header) -> bool {
        announced((header.data >> 32) as u32).is_none()
    }

    /// The immediate and the header, from the sender with this `number`.
    #[inline]
    pub(crate) fn encode(header: Header, number: u8) -> (Option<u32>, TagHeader) {
        let immediate = header.has_data.then_some((header.data >> 32) as u32);
        (immediate, wire_header(header_op::EAGER, header.data as u32, header, number))
    }

    /// Gives nothing if it is no eager message, and so is for [`Message::parse`].
    #[inline]
    pub(crate) fn parse(header: TagHeader, payload: Payload) -> Option<Self> {
        let len = (payload.len as usize).checked_sub(HEADER)?;
        let (header_op::EAGER, tag) = unmask(header) else { return None };
        Some(Self { tag, data: Self::data(header, payload.immediate)?, len })
    }

    /// The remote data that goes with an EAGER header, unless the immediate makes it an offer's.
    #[inline]
    pub(crate) fn data(header: TagHeader, immediate: Option<u32>) -> Option<Option<u64>> {
        match immediate {
            None => Some(None),
            Some(high) if announced(high).is_some() => None,
            Some(high) => Some(Some(u64::from(high) << 32 | u64::from(header.context.get()))),
        }
    }
}

/// A message whose sender still holds the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Offer {
    /// The receiver may READ it.
    Rendezvous { id: OfferId, len: u32, key: u32, address: u64 },
    /// The receiver must pull it.
    Announced { id: OfferId, len: u64 },
}

impl Offer {
    pub(crate) fn id(self) -> OfferId {
        let (Self::Rendezvous { id, .. } | Self::Announced { id, .. }) = self;
        id
    }

    pub(crate) fn len(self) -> usize {
        match self {
            Self::Rendezvous { len, .. } => len as usize,
            Self::Announced { len, .. } => len as usize,
        }
    }

    /// The header of a rendezvous, and what follows it. It has no immediate.
    pub(crate) fn encode_rendezvous(
        id: OfferId,
        (source, len): (RemoteSegment, u32),
        header: Header,
        number: u8,
    ) -> [u8; 2 * HEADER] {
        let source = RendezvousHeader { address: source.address, key: source.key, len: len.into() };
        let head = wire_header(header_op::RNDV, id.0, header, number);
        let parts: [[u8; HEADER]; 2] = [transmute!(head), transmute!(source)];
        transmute!(parts)
    }

    /// The immediate of an announcement, its header, and the bytes that follow that.
    pub(crate) fn encode_announcement(
        id: OfferId,
        len: &U64,
        header: Header,
        number: u8,
    ) -> (u32, TagHeader, &[u8]) {
        let head = wire_header(header_op::EAGER, id.0, header, number);
        match u32::try_from(len.get()) {
            Ok(len @ ..LONG) => (ANNOUNCED + len, head, &[]),
            _ => (ANNOUNCED + LONG, head, len.as_bytes()),
        }
    }
}

/// Anything but an [`Eager`] message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Offer { tag: Option<u64>, offer: Offer },
    Head { tag: Option<u64>, message: Fragmented },
    Fin(OfferId),
    Control(Control),
}

impl Message {
    /// Parses a copy of the first bytes of a buffer that holds `payload`.
    pub(crate) fn parse(start: &[u8; Headers::MAX], payload: Payload) -> Result<Self, Violation> {
        const MALFORMED: Violation = Violation("a message has no valid header");
        let bytes = &start[..start.len().min(payload.len as usize)];
        let (header, rest) = TagHeader::read_from_prefix(bytes).map_err(|_| MALFORMED)?;
        let ((opcode, tag), id) = (unmask(header), OfferId::of(header));
        let offer = match (opcode, tag, payload.immediate.and_then(announced)) {
            (header_op::RNDV, ..) => {
                let source = RendezvousHeader::read_from_bytes(rest).map_err(|_| MALFORMED)?;
                let (len, key, address) =
                    (source.len.get(), source.key.get(), source.address.get());
                Offer::Rendezvous { id, len, key, address }
            }
            (header_op::EAGER, _, Some(LONG)) if id.is_fragmented() => {
                let [len, data] = <[U64; 2]>::read_from_bytes(rest).map_err(|_| MALFORMED)?;
                let message = Fragmented::checked(id, len.get(), data.get()).ok_or(MALFORMED)?;
                return Ok(Self::Head { tag, message });
            }
            (header_op::EAGER, _, Some(LONG)) => {
                let len = U64::read_from_bytes(rest).map(U64::get);
                Offer::Announced {
                    id,
                    len: len.map_err(|_| Violation("an announcement has no length"))?,
                }
            }
            (header_op::EAGER, _, Some(len)) => Offer::Announced { id, len: len.into() },
            (header_op::FIN, Some(_), _) => return Ok(Self::Fin(id)),
            (header_op::NO_TAG, Some(_), _) => {
                let control = Control::parse(bytes).map(Self::Control);
                return control.ok_or(Violation("a control message is malformed"));
            }
            _ => return Err(MALFORMED),
        };
        Ok(Self::Offer { tag, offer })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(parts: &[&[u8]], immediate: Option<u32>) -> Result<Message, Violation> {
        let (bytes, mut start) = (parts.concat(), [0xee; Headers::MAX]);
        start[..bytes.len()].copy_from_slice(&bytes);
        let payload = Payload { len: bytes.len() as u32, immediate };
        assert_eq!(Eager::parse(TagHeader::read_from_prefix(&start).unwrap().0, payload), None);
        Message::parse(&start, payload)
    }

    #[test]
    fn every_kind_of_message_is_read_as_it_was_written() {
        let id = OfferId::new(5.into(), true);
        for (header, tag) in [(Header::tag(7), Some(wire_tag(7, 3))), (Header::untagged(), None)] {
            let (below, above) = ((u64::from(ANNOUNCED) << 32) - 1, u64::from(ANNOUNCED + 9) << 32);
            assert!(
                ![below + 1, above - 1]
                    .map(|it| Eager::can_carry(header.wide_data(it)))
                    .contains(&true)
            );
            for data in [None, Some(0), Some(9), Some(below), Some(above), Some(u64::MAX)] {
                let header = data.map_or(header, |data| header.wide_data(data));
                assert!(Eager::can_carry(header));
                let (immediate, head) = Eager::encode(header, 3);
                let eager = Eager::parse(head, Payload { len: 20, immediate });
                assert_eq!(eager, Some(Eager { tag, data, len: 4 }));
            }
            let lens = [0, 7, 8, 1 << 32, 1 << 40];
            for len in &lens.map(U64::new) {
                let (immediate, head, rest) = Offer::encode_announcement(id, len, header, 3);
                let offer = Offer::Announced { id, len: len.get() };
                let read = parse(&[head.as_bytes(), rest], Some(immediate));
                assert_eq!(read, Ok(Message::Offer { tag, offer }));
            }
            let message = Fragmented::new(u32::MAX, header.wide_data(u64::MAX), 9000).unwrap();
            let (immediate, head, rest) = message.encode_head(header, 3);
            let read = parse(&[head.as_bytes(), rest.as_bytes()], Some(immediate));
            assert_eq!(read, Ok(Message::Head { tag, message }));
            let fragment = Control::Fragment(message);
            assert_eq!(parse(&[&fragment.encode()], None), Ok(Message::Control(fragment)));
            let bytes = Offer::encode_rendezvous(id, (RemoteSegment::new(3, 2), 1), header, 3);
            let offer = Offer::Rendezvous { id, len: 1, key: 2, address: 3 };
            assert_eq!(parse(&[&bytes], None), Ok(Message::Offer { tag, offer }));
        }
        assert_eq!(parse(&[id.fin().as_bytes()], None), Ok(Message::Fin(id)));
        let receive = 6.into();
        for control in [
            Control::Pull { offer: id, receive, capacity: 1 << 40 },
            Control::Data { receive, offset: 1, total: 2 },
            Control::Credit { amount: 1, answer: None },
            Control::Credit { amount: 1, answer: Some(false) },
            Control::Credit { amount: 1, answer: Some(true) },
            Control::CreditRequest { len: 1 },
            Control::CreditRecall { share: 2 },
            Control::CreditReturn { amount: 3 },
            Control::Drain { why: Parting::Close, step: Step::Drained, count: 2 },
            Control::RemoteData { offer: id, data: u64::MAX },
            Control::RmaRequest { qpn: 1, psn: 2 },
            Control::RmaReply { qpn: Some(0) },
            Control::RmaReply { qpn: None },
            Control::WriteNotify { data: 1 << 63, len: 2 },
            Control::NotifyAck,
            Control::Accessed { key: u64::MAX, fetches: false, changes: true },
            Control::Retract { offer: id },
            Control::Retracted { offer: id },
            Control::AckRequest,
            Control::Ack,
        ] {
            assert_eq!(parse(&[&control.encode()], None), Ok(Message::Control(control)));
        }
    }

    #[test]
    fn a_message_that_is_cut_short_is_a_violation() {
        let source = (RemoteSegment::new(3, 2), 1);
        let offer = Offer::encode_rendezvous(OfferId(1), source, Header::tag(1), 0);
        for whole in [&offer[..], &Control::Ack.encode()] {
            assert!((0..whole.len()).all(|len| parse(&[&whole[..len]], None).is_err()));
        }
    }
}
