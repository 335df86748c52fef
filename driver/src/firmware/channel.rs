//! The command queue: one page of entries, and chains of mailboxes.

use std::sync::Arc;

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::codes::status;
use tagwire_ring::command::{
    Entry, INLINE, MAILBOX_ALIGN, MAILBOX_DATA, MailboxLink, Message, Refusal, delivery,
};
use tagwire_ring::ifc::{cmd_queue_entry, initial_seg};

use super::Command;
use crate::Error;

/// The mailboxes that a lane always has. They suffice for every command about pages.
const MAILBOXES: usize = 32;

/// Firmware may hold a command until it gets pages, so page commands have an entry of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    General,
    Pages,
}

pub(super) struct Channel<D: Device> {
    device: Arc<D>,
    /// The entries, then the mailboxes of each lane.
    memory: DmaBuffer<D>,
    /// For each lane whose command needs more mailboxes, memory for all of them.
    overflow: [Option<DmaBuffer<D>>; 2],
    last_slot: usize,
    stride: usize,
    token: u8,
}

impl<D: Device> Channel<D> {
    /// Makes a queue, and tells the device where it is.
    pub(super) fn new(device: &Arc<D>) -> Result<Self, Error> {
        let shape = device.read32(initial_seg::LOG_CMDQ_SIZE.register());
        let slots = 1 << initial_seg::LOG_CMDQ_SIZE.extract(shape);
        let stride = 1 << initial_seg::LOG_CMDQ_STRIDE.extract(shape);
        if !(2..=32).contains(&slots) || stride < cmd_queue_entry::BYTES || slots * stride > PAGE {
            return Err(Error::impossible("the command queue's shape", shape));
        }
        let memory = DmaBuffer::new(device, PAGE + 2 * MAILBOXES * MAILBOX_ALIGN)?;
        device.write32(initial_seg::CMDQ_PHY_ADDR_63_32.register(), (memory.iova() >> 32) as u32);
        device.write32(initial_seg::CMDQ_PHY_ADDR_31_12.register(), memory.iova() as u32);
        Ok(Self {
            device: Arc::clone(device),
            memory,
            overflow: [None, None],
            last_slot: slots - 1,
            stride,
            token: 0,
        })
    }

    /// Hands `command` to the device. The lane must be free.
    pub(super) fn start(&mut self, lane: Lane, command: &Command) -> Result<(), Error> {
        Error::unless_within("a command", command.bytes.len() as u64, u32::MAX.into())?;
        let for_request = mailboxes(command.bytes.len());
        let needed = for_request + mailboxes(command.reply_len);
        self.overflow[lane as usize] = (needed > MAILBOXES)
            .then(|| DmaBuffer::new(&self.device, needed * MAILBOX_ALIGN))
            .transpose()?;
        self.token = self.token.checked_add(1).unwrap_or(1);
        let entry = Entry {
            input: self.write_chain(lane, 0, &command.bytes),
            output: self.write_chain(lane, for_request, &vec![0; command.reply_len]),
            token: self.token,
            delivery: delivery::OK,
            device_owns: true,
        };
        self.memory.span().publish(self.slot(lane) * self.stride, &entry.encode());
        self.device.write32(initial_seg::COMMAND_DOORBELL_VECTOR.register(), 1 << self.slot(lane));
        Ok(())
    }

    /// The reply to `command`, once the device has given it.
    pub(super) fn finish(&self, lane: Lane, command: &Command) -> Result<Option<Vec<u8>>, Error> {
        let done = |last: [u8; 8]| last[7] & 1 == 0;
        let entry = self.memory.span().acquire(self.slot(lane) * self.stride, done);
        let Some::<[u8; cmd_queue_entry::BYTES]>(bytes) = entry else {
            return Ok(None);
        };
        // Like Linux, it relies on nothing in the entry but the status and the reply.
        match cmd_queue_entry::STATUS.get(&bytes) as u8 {
            delivery::OK => {}
            delivery::FIRMWARE_ERROR => {
                let refusal = Refusal { status: status::INT_ERR, syndrome: 0 };
                return Err(Error::Refused { command: command.name(), refusal });
            }
            other => return Err(Error::impossible("a command's delivery status", other)),
        }
        let (memory, start) = self.chain(lane, mailboxes(command.bytes.len()));
        let mut reply = vec![0; command.reply_len];
        let (inline, rest) = reply.split_at_mut(INLINE);
        inline.copy_from_slice(cmd_queue_entry::COMMAND_OUTPUT_INLINE_DATA.of(&bytes));
        for (number, data) in rest.chunks_mut(MAILBOX_DATA).enumerate() {
            memory.span().read(start + number * MAILBOX_ALIGN, data);
        }
        match Refusal::parse(&reply)? {
            Some(refusal) => Err(Error::Refused { command: command.name(), refusal }),
            None => Ok(Some(reply)),
        }
    }

    /// The memory of a lane's mailbox number `first`, and its offset there.
    fn chain(&self, lane: Lane, first: usize) -> (&DmaBuffer<D>, usize) {
        match &self.overflow[lane as usize] {
            Some(memory) => (memory, first * MAILBOX_ALIGN),
            None => (&self.memory, PAGE + (lane as usize * MAILBOXES + first) * MAILBOX_ALIGN),
        }
    }

    fn write_chain(&self, lane: Lane, first: usize, bytes: &[u8]) -> Message {
        let (memory, start) = self.chain(lane, first);
        let (inline, rest) = bytes.split_first_chunk().expect("a command fills its entry");
        let count = mailboxes(bytes.len());
        let offset = |number: usize| start + number * MAILBOX_ALIGN;
        let iova = |number| if number < count { memory.iova() + offset(number) as u64 } else { 0 };
        for (number, data) in rest.chunks(MAILBOX_DATA).enumerate() {
            let link =
                MailboxLink { next: iova(number + 1), number: number as u32, token: self.token };
            memory.span().store(offset(number), &link.encode(data));
        }
        Message { len: bytes.len() as u32, inline: *inline, mailbox: iova(0) }
    }

    fn slot(&self, lane: Lane) -> usize {
        if lane == Lane::Pages { self.last_slot } else { 0 }
    }
}

/// How many mailboxes a request or a reply of `len` bytes takes.
fn mailboxes(len: usize) -> usize {
    len.saturating_sub(INLINE).div_ceil(MAILBOX_DATA)
}
