//! The command queue: one page of entries, and chains of mailboxes.

use std::sync::Arc;

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::command::{
    Entry, INLINE, MAILBOX_ALIGN, MAILBOX_DATA, MailboxLink, Message, Refusal, delivery,
};
use tagwire_ring::ifc::{cmd_queue_entry, initial_seg};

use super::Command;
use crate::Error;

/// Mailboxes for one direction of one lane.
const CHAIN: usize = 32;
const MAX_LEN: usize = INLINE + CHAIN * MAILBOX_DATA;

/// Firmware may hold a command until it gets pages, so page commands have an entry of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    General,
    Pages,
}

pub(super) struct Channel<D: Device> {
    device: Arc<D>,
    /// The entries, then a request chain and a reply chain for each lane.
    memory: DmaBuffer<D>,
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
        let memory = DmaBuffer::new(device, PAGE + 4 * CHAIN * MAILBOX_ALIGN)?;
        device.write32(initial_seg::CMDQ_PHY_ADDR_63_32.register(), (memory.iova() >> 32) as u32);
        device.write32(initial_seg::CMDQ_PHY_ADDR_31_12.register(), memory.iova() as u32);
        Ok(Self { device: Arc::clone(device), memory, last_slot: slots - 1, stride, token: 0 })
    }

    /// Hands `command` to the device. The lane must be free.
    pub(super) fn start(&mut self, lane: Lane, command: &Command) -> Result<(), Error> {
        let longest = command.bytes.len().max(command.reply_len);
        Error::unless_within("a command's mailboxes", longest as u64, MAX_LEN as u64)?;
        self.token = self.token.checked_add(1).unwrap_or(1);
        let entry = Entry {
            input: self.write_chain(chain(lane, false), &command.bytes),
            output: self.write_chain(chain(lane, true), &vec![0; command.reply_len]),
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
        let span = self.memory.span();
        let done = |last: [u8; 8]| last[7] & 1 == 0;
        let Some(bytes) = span.acquire(self.slot(lane) * self.stride, done) else {
            return Ok(None);
        };
        let entry = Entry::parse(&bytes)?;
        if entry.delivery != delivery::OK {
            return Err(Error::impossible("a command's delivery status", entry.delivery));
        }
        let mut reply = vec![0; command.reply_len];
        let (inline, rest) = reply.split_at_mut(INLINE);
        inline.copy_from_slice(&entry.output.inline);
        for (number, data) in rest.chunks_mut(MAILBOX_DATA).enumerate() {
            span.read(chain(lane, true) + number * MAILBOX_ALIGN, data);
        }
        match Refusal::parse(&reply)? {
            Some(refusal) => Err(Error::Refused { command: command.name(), refusal }),
            None => Ok(Some(reply)),
        }
    }

    fn write_chain(&self, start: usize, bytes: &[u8]) -> Message {
        let (inline, rest) = bytes.split_first_chunk().expect("a command fills its entry");
        let count = rest.len().div_ceil(MAILBOX_DATA);
        let offset = |number: usize| start + number * MAILBOX_ALIGN;
        let iova =
            |number| if number < count { self.memory.iova() + offset(number) as u64 } else { 0 };
        for (number, data) in rest.chunks(MAILBOX_DATA).enumerate() {
            let link =
                MailboxLink { next: iova(number + 1), number: number as u32, token: self.token };
            self.memory.span().store(offset(number), &link.encode(data));
        }
        Message { len: bytes.len() as u32, inline: *inline, mailbox: iova(0) }
    }

    fn slot(&self, lane: Lane) -> usize {
        if lane == Lane::Pages { self.last_slot } else { 0 }
    }
}

/// Where one of a lane's two chains begins.
fn chain(lane: Lane, reply: bool) -> usize {
    PAGE + (2 * lane as usize + usize::from(reply)) * CHAIN * MAILBOX_ALIGN
}
