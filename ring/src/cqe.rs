//! Completion queue entries, of 64 bytes. One of 128 has these as its second half.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::Malformed;
use crate::codes::{app, completion, segment, tag_op};
use crate::tag_header::TagHeader;

/// An entry as it lies in memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RawCqe {
    /// A matched message's [`TagHeader`], or a [`ListResult`].
    pub head: [u8; 16],
    /// Unused here.
    pub reserved: [u8; 6],
    /// For a datagram, the sender's LID.
    pub source_lid: U16,
    /// For a datagram, the sender's queue pair in the low 24 bits.
    pub source_qpn: U32,
    /// On Ethernet: whether a datagram had a VLAN tag, in the second byte, and then the tag.
    pub packet_info: [u8; 4],
    /// The shared queue's number, or the user index.
    pub user_index: U32,
    /// The sender's immediate.
    pub immediate: U32,
    /// One of [`app`], or zero.
    pub app: u8,
    /// One of [`tag_op`].
    pub app_op: u8,
    /// The slot in the tag list.
    pub app_info: U16,
    /// Bytes received.
    pub len: U32,
    /// The time; in an error entry, the last byte is the syndrome.
    pub timestamp: U64,
    /// The work request's opcode and its queue pair.
    pub origin: Origin,
    /// The work request or buffer that this completes.
    pub counter: U16,
    /// Unused here.
    pub signature: u8,
    /// Written last.
    pub ownership: Ownership,
}

/// The queue pair that a completion is for.
#[bitfield(u32, repr = U32, from = U32::new, into = U32::get, order = Msb)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Origin {
    /// For a send, its opcode.
    pub opcode: u8,
    /// The queue pair.
    #[bits(24)]
    pub qpn: u32,
}

/// An entry's last byte.
#[bitfield(u8, order = Msb)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Ownership {
    /// One of [`completion`].
    #[bits(4)]
    pub opcode: u8,
    /// Non-zero if the entry holds payload or is compressed.
    #[bits(2)]
    pub format: u8,
    /// Whether the sender asked for an event.
    pub solicited: bool,
    /// Flips with each lap of the ring.
    pub owner: bool,
}

impl Ownership {
    /// What a host fills a new ring with, where the first entry will have the bit `owner`.
    pub const fn empty(owner: bool) -> Self {
        Self::new().with_opcode(completion::INVALID).with_owner(!owner)
    }
}

/// The head of a list operation's entry.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ListResult {
    /// [`segment::TMC_SUCCESS`], or zero.
    pub success: U32,
    /// Unexpected messages that the NIC has delivered.
    pub unexpected: U16,
    /// Unused.
    pub reserved: [u8; 10],
}

/// A message's length and immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Payload {
    /// Bytes written to the buffer.
    pub len: u32,
    /// The sender's immediate.
    pub immediate: Option<u32>,
}

/// How a message came to lie in an ordinary receive buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The queue has no tag list.
    Plain,
    /// The message was not to be matched.
    NoTag,
    /// No live entry of the list matched. The NIC counts these.
    Unexpected,
}

/// How far a matched message has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Matched; another entry follows.
    Consumed(TagHeader),
    /// The payload of an earlier match has landed.
    Landed(Payload),
    /// Matched and landed at once.
    Whole(TagHeader, Payload),
    /// Matched, but the host must carry out the rendezvous.
    LeftToHost {
        /// The request's header.
        header: TagHeader,
        /// Whether this is the slot's last entry.
        last: bool,
    },
    /// The transfer of an earlier match was given up.
    Abandoned,
}

/// What an entry reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// This work request, and all before it, succeeded.
    Sent {
        /// Its first block.
        counter: u16,
        /// Its opcode.
        opcode: u8,
    },
    /// This work request failed; all before it have ended.
    SendFailed {
        /// Its first block.
        counter: u16,
        /// One of [`crate::codes::syndrome`].
        syndrome: u8,
    },
    /// A message lies in a receive buffer.
    Received {
        /// The buffer.
        counter: u16,
        /// The message.
        payload: Payload,
        /// Why it lies there.
        route: Route,
    },
    /// A receive buffer comes back without a message.
    ReceiveFailed {
        /// The buffer.
        counter: u16,
        /// One of [`crate::codes::syndrome`].
        syndrome: u8,
    },
    /// A message matched an entry of the tag list.
    Matched {
        /// The entry.
        slot: u16,
        /// How far the message has come.
        stage: Stage,
    },
    /// An operation on the tag list is done.
    ListDone {
        /// [`tag_op::APPEND`], [`tag_op::REMOVE`] or [`tag_op::NOOP`].
        op: u8,
        /// For a removal, whether the entry was still there.
        success: bool,
        /// Unexpected messages that the NIC has delivered.
        unexpected: u16,
    },
}

/// A parsed entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe {
    /// The queue pair.
    pub qpn: u32,
    /// What happened on it.
    pub outcome: Outcome,
}

impl RawCqe {
    /// In [`RawCqe::source_qpn`], says that the buffer begins with a routing header.
    pub const ROUTED: u32 = 1 << 28;
    /// Where [`RawCqe::source_qpn`] has a datagram's [`crate::codes::roce_header`].
    pub const ROCE_HEADER_SHIFT: u32 = 24;

    /// The counter of [`Outcome::Sent`], if that is what [`Cqe::parse`] would give.
    #[inline]
    pub fn as_sent(&self) -> Option<u16> {
        (self.ownership.opcode() == completion::REQ && self.is_plain()).then(|| self.counter.get())
    }

    /// The fields of [`Outcome::Received`], if that is what [`Cqe::parse`] would give.
    #[inline]
    pub fn as_received(&self) -> Option<(u16, Payload, Route)> {
        let route = match (self.app, self.app_op) {
            (app::TAG_MATCHING, tag_op::UNEXPECTED) => Route::Unexpected,
            (app::TAG_MATCHING, tag_op::NO_TAG) => Route::NoTag,
            (app::TAG_MATCHING, _) => return None,
            _ => Route::Plain,
        };
        Some((self.counter.get(), self.payload().filter(|_| self.is_plain())?, route))
    }

    /// The syndrome and the vendor's own code, if this entry reports an error.
    pub fn error(&self) -> Option<(u8, u8)> {
        let [.., vendor_code, syndrome] = self.timestamp.to_bytes();
        matches!(self.ownership.opcode(), completion::REQ_ERR | completion::RESP_ERR)
            .then_some((syndrome, vendor_code))
    }

    fn is_about_a_match(&self) -> bool {
        self.app == app::TAG_MATCHING
            && !matches!(self.app_op, 0 | tag_op::UNEXPECTED | tag_op::NO_TAG)
    }

    /// No queue is created with scatter-to-CQE or compression.
    #[inline]
    fn is_plain(&self) -> bool {
        self.ownership.format() == 0
    }

    #[inline]
    fn payload(&self) -> Option<Payload> {
        let immediate = match self.ownership.opcode() {
            completion::RESP_SEND => None,
            completion::RESP_SEND_IMM => Some(self.immediate.get()),
            _ => return None,
        };
        Some(Payload { len: self.len.get(), immediate })
    }

    fn set_error(&mut self, opcode: u8, counter: u16, syndrome: u8) {
        self.ownership.set_opcode(opcode);
        self.counter.set(counter);
        self.timestamp.set(syndrome.into());
    }

    #[inline]
    fn set_tag_op(&mut self, op: u8) {
        self.app = app::TAG_MATCHING;
        self.app_op = op;
    }

    #[inline]
    fn set_payload(&mut self, payload: Option<Payload>) {
        let Some(Payload { len, immediate }) = payload else {
            return self.ownership.set_opcode(completion::NO_PACKET);
        };
        self.len.set(len);
        self.immediate.set(immediate.unwrap_or(0));
        self.ownership.set_opcode(match immediate {
            Some(_) => completion::RESP_SEND_IMM,
            None => completion::RESP_SEND,
        });
    }

    #[inline]
    fn set_match(&mut self, slot: u16, stage: Stage) {
        let request = Payload { len: crate::tag_header::Headers::MAX as u32, immediate: None };
        let (op, header, payload) = match stage {
            Stage::Consumed(header) => (tag_op::CONSUMED, Some(header), None),
            Stage::Landed(payload) => (tag_op::EXPECTED, None, Some(payload)),
            Stage::Whole(header, payload) => (tag_op::CONSUMED_MSG, Some(header), Some(payload)),
            Stage::LeftToHost { header, last: false } => {
                (tag_op::CONSUMED_SW_RDNV, Some(header), Some(request))
            }
            Stage::LeftToHost { header, last: true } => {
                (tag_op::CONSUMED_MSG_SW_RDNV, Some(header), Some(request))
            }
            Stage::Abandoned => (tag_op::MSG_COMPLETION_CANCELED, None, None),
        };
        if let Some(header) = header {
            self.head = transmute!(header);
        }
        self.app_info.set(slot);
        self.set_tag_op(op);
        self.set_payload(payload);
    }
}

impl Cqe {
    /// Parses a copy of an entry whose owner has been checked.
    pub fn parse(raw: &RawCqe) -> Result<Self, Malformed> {
        if !raw.is_plain() {
            return Err(Malformed::value("a completion's format", raw.ownership.format()));
        }
        let (counter, syndrome) = (raw.counter.get(), raw.timestamp.get() as u8);
        let outcome = match (raw.ownership.opcode(), raw.as_received()) {
            (_, Some((counter, payload, route))) => Outcome::Received { counter, payload, route },
            (completion::REQ, _) => Outcome::Sent { counter, opcode: raw.origin.opcode() },
            (completion::REQ_ERR, _) => Outcome::SendFailed { counter, syndrome },
            // Such an entry is about a slot, and its counter names no buffer.
            (completion::RESP_ERR, _) if raw.is_about_a_match() => {
                Outcome::Matched { slot: raw.app_info.get(), stage: Stage::Abandoned }
            }
            (completion::RESP_ERR, _) => Outcome::ReceiveFailed { counter, syndrome },
            (completion::RESP_SEND | completion::RESP_SEND_IMM | completion::NO_PACKET, _)
                if raw.app == app::TAG_MATCHING =>
            {
                Self::parse_tag_matching(raw)?
            }
            (other, _) => return Err(Malformed::value("a completion's opcode", other)),
        };
        Ok(Self { qpn: raw.origin.qpn(), outcome })
    }

    fn parse_tag_matching(raw: &RawCqe) -> Result<Outcome, Malformed> {
        let impossible = Malformed::value("a tag-matching completion's operation", raw.app_op);
        let (header, payload) = (transmute!(raw.head), raw.payload().ok_or(impossible));
        let stage = match raw.app_op {
            op @ (tag_op::APPEND | tag_op::REMOVE | tag_op::NOOP) => {
                let result: ListResult = transmute!(raw.head);
                let success = result.success.get() & segment::TMC_SUCCESS != 0;
                return Ok(Outcome::ListDone { op, success, unexpected: result.unexpected.get() });
            }
            tag_op::CONSUMED => Stage::Consumed(header),
            tag_op::EXPECTED => Stage::Landed(payload?),
            tag_op::CONSUMED_MSG => Stage::Whole(header, payload?),
            tag_op::CONSUMED_SW_RDNV => Stage::LeftToHost { header, last: false },
            tag_op::CONSUMED_MSG_SW_RDNV => Stage::LeftToHost { header, last: true },
            tag_op::MSG_COMPLETION_CANCELED => Stage::Abandoned,
            _ => return Err(impossible),
        };
        Ok(Outcome::Matched { slot: raw.app_info.get(), stage })
    }

    /// The entry's bytes, with the ownership bit clear.
    #[inline(always)]
    pub fn encode(&self) -> RawCqe {
        let mut raw = RawCqe::new_zeroed();
        raw.origin.set_qpn(self.qpn & 0xff_ffff);
        match self.outcome {
            Outcome::Sent { counter, opcode } => {
                raw.counter.set(counter);
                raw.origin.set_opcode(opcode);
            }
            Outcome::SendFailed { counter, syndrome } => {
                raw.set_error(completion::REQ_ERR, counter, syndrome);
            }
            Outcome::ReceiveFailed { counter, syndrome } => {
                raw.set_error(completion::RESP_ERR, counter, syndrome);
            }
            Outcome::Received { counter, payload, route } => {
                raw.counter.set(counter);
                match route {
                    Route::Plain => {}
                    Route::NoTag => raw.set_tag_op(tag_op::NO_TAG),
                    Route::Unexpected => raw.set_tag_op(tag_op::UNEXPECTED),
                }
                raw.set_payload(Some(payload));
            }
            Outcome::Matched { slot, stage } => raw.set_match(slot, stage),
            Outcome::ListDone { op, success, unexpected } => {
                let success = if success { segment::TMC_SUCCESS } else { 0 }.into();
                let unexpected = unexpected.into();
                raw.head = transmute!(ListResult { success, unexpected, reserved: [0; 10] });
                raw.set_tag_op(op);
                raw.set_payload(None);
            }
        }
        raw
    }
}
