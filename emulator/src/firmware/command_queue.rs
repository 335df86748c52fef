//! Fetching commands from the command queue, and writing their replies.

use tagwire_hal::{Access, Span};
use tagwire_ring::command::{
    Entry, INLINE, MAILBOX_ALIGN, MAILBOX_DATA, MailboxLink, Message, delivery,
};
use tagwire_ring::ifc::{cmd_if_box, cmd_queue_entry};

use crate::registers::LOG_COMMAND_STRIDE;
use crate::translation::Iommu;

/// Room for the page list of a key over 8 GiB.
const MAX_LEN: u32 = 16 << 20;

/// Where the command queue lies, and which of its slots hold commands.
#[derive(Debug, Default)]
pub(crate) struct CommandQueue {
    iova: u64,
    /// A bit for each slot whose doorbell has rung.
    rung: u32,
    /// A bit for each slot whose command waits for pages.
    held: u32,
}

impl CommandQueue {
    pub(crate) fn iova(&self) -> u64 {
        self.iova
    }

    pub(crate) fn set_high(&mut self, register: u32) {
        self.iova = u64::from(register) << 32 | self.iova & 0xffff_ffff;
    }

    pub(crate) fn set_low(&mut self, register: u32) {
        self.iova = self.iova >> 32 << 32 | u64::from(register >> 12 << 12);
    }

    /// Takes the doorbell, which has a bit for each slot.
    pub(crate) fn ring(&mut self, slots: u32) {
        self.rung |= slots;
    }

    pub(crate) fn has_commands(&self) -> bool {
        self.rung != 0
    }

    /// Takes the lowest slot whose doorbell has rung, and gives the IOVA of its entry too.
    pub(super) fn take(&mut self) -> Option<(u32, u64)> {
        let slot = self.has_commands().then(|| self.rung.trailing_zeros())?;
        self.rung &= !(1 << slot);
        Some((slot, self.iova + u64::from(slot << LOG_COMMAND_STRIDE)))
    }

    /// Keeps a command until [`CommandQueue::retry_held`].
    pub(super) fn hold(&mut self, slot: u32) {
        self.held |= 1 << slot;
    }

    pub(super) fn retry_held(&mut self) {
        self.rung |= std::mem::take(&mut self.held);
    }
}

/// A private copy of one command. Its methods fail with the delivery status that says what is wrong.
pub(super) struct Command {
    entry: Entry,
    input: Vec<u8>,
}

impl Command {
    /// Follows the copy of an entry to its mailboxes.
    pub(super) fn fetch(iommu: &Iommu, bytes: &[u8; cmd_queue_entry::BYTES]) -> Result<Self, u8> {
        let entry = Entry::parse(bytes).ok().filter(|entry| entry.device_owns);
        let entry = entry.ok_or(delivery::DESCRIPTOR)?;
        if !Entry::signature_is_acceptable(bytes) {
            return Err(delivery::SIGNATURE);
        }
        let mut input = entry.input.inline.to_vec();
        for mailbox in chain(iommu, &entry.input, entry.token, Access::Read)? {
            input.extend_from_slice(&mailbox.load::<[u8; MAILBOX_DATA]>(0));
        }
        input.truncate(entry.input.len as usize);
        chain(iommu, &entry.output, entry.token, Access::ReadWrite)?;
        Ok(Self { entry, input })
    }

    pub(super) fn input(&self) -> &[u8] {
        &self.input
    }

    pub(super) fn reply_room(&self) -> usize {
        self.entry.output.len as usize
    }

    /// Writes `reply` to the mailboxes, and gives its start, which belongs in the entry.
    pub(super) fn write_reply(&self, iommu: &Iommu, reply: &[u8]) -> Result<[u8; INLINE], u8> {
        let (inline, rest) = reply.split_first_chunk().ok_or(delivery::DESCRIPTOR)?;
        let mailboxes = chain(iommu, &self.entry.output, self.entry.token, Access::ReadWrite)?;
        for (mailbox, data) in mailboxes.iter().zip(rest.chunks(MAILBOX_DATA)) {
            mailbox.write(0, data);
        }
        Ok(*inline)
    }
}

/// The data areas of a message's mailboxes, or the delivery status that says what is wrong.
fn chain<'a>(
    iommu: &'a Iommu,
    message: &Message,
    token: u8,
    access: Access,
) -> Result<Vec<Span<'a>>, u8> {
    if message.len > MAX_LEN {
        return Err(delivery::DESCRIPTOR);
    }
    let mut iova = message.mailbox;
    let count = (message.len as usize).saturating_sub(INLINE).div_ceil(MAILBOX_DATA);
    let next = |number| {
        let mailbox = iommu.span(iova, cmd_if_box::BYTES, access).ok();
        let mailbox = mailbox
            .filter(|_| iova.is_multiple_of(MAILBOX_ALIGN as u64))
            .ok_or(delivery::POINTER)?;
        let link = MailboxLink::parse(&mailbox.load(0));
        iova = link.next;
        match link {
            _ if link.number as usize != number => Err(delivery::BLOCK_NUMBER),
            _ if link.token != token => Err(delivery::TOKEN),
            _ => Ok(mailbox.part(0, MAILBOX_DATA)),
        }
    };
    (0..count).map(next).collect()
}
