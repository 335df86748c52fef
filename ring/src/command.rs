//! The command queue's entries, its mailboxes, and the management datagrams
//! that commands can carry.

use crate::codes::{any_state_to, opcode, other_opcode, status, transport};
use crate::ifc::{cmd_if_box as mailbox, cmd_queue_entry as entry, nop_out};
use crate::{Field, Malformed};

/// Bytes of a command, and of its reply, that lie in the entry itself.
pub const INLINE: usize = 16;
/// Bytes of a command or reply in each mailbox.
pub const MAILBOX_DATA: usize = mailbox::MAILBOX_DATA.width / 8;
/// The alignment that a card demands of a mailbox.
pub const MAILBOX_ALIGN: usize = 1024;
/// The shortest command or reply: its header.
const HEADER: u32 = 8;

/// The name of the command with this opcode, for messages.
pub fn name(code: u16) -> &'static str {
    match (code, opcode::name(code)) {
        (any_state_to::ERR_QP, _) => "2ERR_QP",
        (any_state_to::RST_QP, _) => "2RST_QP",
        (_, "unknown") => other_opcode::name(code),
        (_, name) => name,
    }
}

/// Why a command never reached firmware.
pub mod delivery {
    /// It did reach firmware.
    pub const OK: u8 = 0;
    /// The entry's signature is wrong.
    pub const SIGNATURE: u8 = 1;
    /// A mailbox has another token than its entry.
    pub const TOKEN: u8 = 2;
    /// A mailbox is out of sequence.
    pub const BLOCK_NUMBER: u8 = 3;
    /// A mailbox pointer is misaligned or leads nowhere.
    pub const POINTER: u8 = 5;
    /// Firmware had an error of its own.
    pub const FIRMWARE_ERROR: u8 = 6;
    /// The entry is malformed.
    pub const DESCRIPTOR: u8 = 0x10;
}

/// One direction of a command: the request or the reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Its length in all.
    pub len: u32,
    /// Its first bytes.
    pub inline: [u8; INLINE],
    /// The IOVA of the first mailbox with the rest.
    pub mailbox: u64,
}

/// An entry of the command queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// The request.
    pub input: Message,
    /// The reply.
    pub output: Message,
    /// Ties the mailboxes to this entry.
    pub token: u8,
    /// One of [`delivery`].
    pub delivery: u8,
    /// Whether the device is still at work on it.
    pub device_owns: bool,
}

/// Length, inline data and the top half of the mailbox pointer.
type MessageFields = [Field; 3];
const INPUT: MessageFields =
    [entry::INPUT_LENGTH, entry::COMMAND_INPUT_INLINE_DATA, entry::INPUT_MAILBOX_POINTER_63_32];
const OUTPUT: MessageFields =
    [entry::OUTPUT_LENGTH, entry::COMMAND_OUTPUT_INLINE_DATA, entry::OUTPUT_MAILBOX_POINTER_63_32];

/// The whole pointer whose top half is `high`, with the low bits that should be zero.
const fn pointer(high: Field) -> Field {
    Field { offset: high.offset, width: 64 }
}

impl Message {
    fn parse(bytes: &[u8], [len, data, high]: MessageFields) -> Result<Self, Malformed> {
        let mut inline = [0; INLINE];
        inline.copy_from_slice(data.of(bytes));
        match len.get32(bytes) {
            len @ ..HEADER => Err(Malformed::value("a command's length", len)),
            len => Ok(Self { len, inline, mailbox: pointer(high).get(bytes) }),
        }
    }

    fn encode(&self, bytes: &mut [u8], [len, data, high]: MessageFields) {
        len.set(bytes, self.len);
        data.of_mut(bytes).copy_from_slice(&self.inline);
        pointer(high).set(bytes, self.mailbox);
    }
}

impl Entry {
    /// Parses a copy of an entry.
    pub fn parse(bytes: &[u8; entry::BYTES]) -> Result<Self, Malformed> {
        let kind = entry::TYPE.get(bytes);
        if kind != transport::XPORT.into() {
            return Err(Malformed::value("a command entry's type", kind));
        }
        Ok(Self {
            input: Message::parse(bytes, INPUT)?,
            output: Message::parse(bytes, OUTPUT)?,
            token: entry::TOKEN.get(bytes) as u8,
            delivery: entry::STATUS.get(bytes) as u8,
            device_owns: entry::OWNERSHIP.is_set(bytes),
        })
    }

    /// The entry's bytes, signed.
    pub fn encode(&self) -> [u8; entry::BYTES] {
        let mut bytes = [0; entry::BYTES];
        entry::TYPE.set(&mut bytes, transport::XPORT);
        self.input.encode(&mut bytes, INPUT);
        self.output.encode(&mut bytes, OUTPUT);
        entry::TOKEN.set(&mut bytes, self.token);
        entry::STATUS.set(&mut bytes, self.delivery);
        entry::OWNERSHIP.set(&mut bytes, self.device_owns);
        let signature = !parity(&bytes);
        entry::SIGNATURE.set(&mut bytes, signature);
        bytes
    }

    /// Whether the signature is right, or absent as rdma-core leaves it.
    pub fn signature_is_acceptable(bytes: &[u8; entry::BYTES]) -> bool {
        !entry::SIGNATURE.is_set(bytes) || parity(bytes) == 0xff
    }
}

fn parity(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
}

/// What follows the data in a mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MailboxLink {
    /// The IOVA of the next mailbox.
    pub next: u64,
    /// This mailbox's place in its chain, from 0.
    pub number: u32,
    /// The token of the command entry.
    pub token: u8,
}

impl MailboxLink {
    /// Reads the link of a mailbox. Any value is well formed.
    pub fn parse(bytes: &[u8; mailbox::BYTES]) -> Self {
        Self {
            next: pointer(mailbox::NEXT_POINTER_63_32).get(bytes),
            number: mailbox::BLOCK_NUMBER.get32(bytes),
            token: mailbox::TOKEN.get(bytes) as u8,
        }
    }

    /// A mailbox with this link that begins with `data`, at most [`MAILBOX_DATA`] bytes.
    pub fn encode(&self, data: &[u8]) -> [u8; mailbox::BYTES] {
        let mut bytes = [0; mailbox::BYTES];
        mailbox::MAILBOX_DATA.of_mut(&mut bytes)[..data.len()].copy_from_slice(data);
        pointer(mailbox::NEXT_POINTER_63_32).set(&mut bytes, self.next);
        mailbox::BLOCK_NUMBER.set(&mut bytes, self.number);
        mailbox::TOKEN.set(&mut bytes, self.token);
        bytes
    }
}

/// Firmware's refusal of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("status {} ({status:#x}), syndrome {syndrome:#x}", status::name(*status))]
pub struct Refusal {
    /// One of [`status`].
    pub status: u8,
    /// Firmware's own number for the check that failed.
    pub syndrome: u32,
}

impl Refusal {
    /// The refusal in a reply, if it is one.
    pub fn parse(reply: &[u8]) -> Result<Option<Self>, Malformed> {
        if reply.len() < HEADER as usize {
            return Err(Malformed::Short("a command's reply"));
        }
        let status = nop_out::STATUS.get(reply) as u8;
        let syndrome = nop_out::SYNDROME.get32(reply);
        Ok((status != status::OK).then_some(Self { status, syndrome }))
    }
}

/// The subnet management datagrams that `MAD_IFC` puts to the port's own agent.
pub mod mad {
    use crate::Field;

    const fn bytes(offset: usize, len: usize) -> Field {
        Field { offset: offset * 8, width: len * 8 }
    }

    /// The modifier that skips the management and baseboard key checks.
    pub const IGNORE_KEYS: u16 = 3;
    /// Base version, class, class version and method, as one field.
    pub const KIND: Field = bytes(0, 4);
    /// The [`KIND`] of a LID-routed Get.
    pub const GET: u32 = 0x0101_0101;
    /// The [`KIND`] of its response.
    pub const RESPONSE: u32 = 0x0101_0181;
    /// The [`KIND`] of a Get to the performance agent.
    pub const PERFORMANCE_GET: u32 = 0x0104_0101;
    /// The attribute that says which options a class has.
    pub const CLASS_PORT_INFO: u16 = 1;
    /// Its base version and class version.
    pub const CLASS_VERSIONS: Field = bytes(64, 2);
    /// Zero in a good response.
    pub const STATUS: Field = bytes(4, 2);
    /// What is asked for.
    pub const ATTRIBUTE: Field = bytes(16, 2);
    /// For [`PORT_INFO`], the port; for [`PKEY_TABLE`], the block.
    pub const MODIFIER: Field = bytes(20, 4);
    /// The attribute that has [`PORT_GUID`].
    pub const NODE_INFO: u16 = 0x11;
    /// The attribute that has the other fields below.
    pub const PORT_INFO: u16 = 0x15;
    /// The attribute that has [`PKEYS`].
    pub const PKEY_TABLE: u16 = 0x16;
    /// One block of the P_Key table: 32 entries of 16 bits.
    pub const PKEYS: Field = bytes(64, 64);
    /// The low half of the port's GID.
    pub const PORT_GUID: Field = bytes(64 + 20, 8);
    /// The top half of the port's GID.
    pub const GID_PREFIX: Field = bytes(64 + 8, 8);
    /// The port's LID.
    pub const LID: Field = bytes(64 + 16, 2);
    /// The port's logical state.
    pub const PORT_STATE: Field = Field { offset: (64 + 32) * 8 + 4, width: 4 };
    /// The MTU in force, coded as in a queue pair's context.
    pub const NEIGHBOUR_MTU: Field = Field { offset: (64 + 36) * 8, width: 4 };
}
