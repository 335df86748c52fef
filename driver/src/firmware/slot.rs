//! One entry of the device's command queue, with its chains of mailboxes.

use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::codes::status;
use tagwire_ring::command::{
    Entry, INLINE, MAILBOX_ALIGN, MAILBOX_DATA, MailboxLink, Message, Refusal, delivery,
};
use tagwire_ring::ifc::{cmd_queue_entry, initial_seg};

use super::command::{Answer, Command};
use crate::Error;

/// The mailboxes that a slot always has. They suffice for every command about pages.
const MAILBOXES: usize = 32;

/// A command that the device has.
struct Running {
    command: Command,
    deadline: Duration,
    was_renewed: bool,
}

/// Runs one command at a time.
pub(super) struct CommandSlot<D: Device> {
    device: Arc<D>,
    /// The entries of all slots, then the mailboxes of each.
    memory: Arc<DmaBuffer<D>>,
    index: usize,
    /// Where its entry lies in `memory`.
    entry: usize,
    /// Where its mailboxes begin in `memory`.
    mailboxes: usize,
    /// Memory for all the mailboxes of a command that needs more.
    overflow: Option<DmaBuffer<D>>,
    token: u8,
    limit: Duration,
    running: Option<Running>,
}

impl<D: Device> CommandSlot<D> {
    /// Makes a command queue, tells the device where it is, and gives its first and last slots.
    /// A command may take as long as `limit`.
    pub(super) fn first_and_last(device: &Arc<D>, limit: Duration) -> Result<[Self; 2], Error> {
        let shape = device.read32(initial_seg::LOG_CMDQ_SIZE.register());
        let slots = 1 << initial_seg::LOG_CMDQ_SIZE.extract(shape);
        let stride = 1 << initial_seg::LOG_CMDQ_STRIDE.extract(shape);
        if !(2..=32).contains(&slots) || stride < cmd_queue_entry::BYTES || slots * stride > PAGE {
            return Err(Error::impossible("the command queue's shape", shape));
        }
        let memory = Arc::new(DmaBuffer::new(device, PAGE + 2 * MAILBOXES * MAILBOX_ALIGN)?);
        device.write32(initial_seg::CMDQ_PHY_ADDR_63_32.register(), (memory.iova() >> 32) as u32);
        device.write32(initial_seg::CMDQ_PHY_ADDR_31_12.register(), memory.iova() as u32);
        Ok([(0, 0), (slots - 1, MAILBOXES)].map(|(index, first_mailbox)| Self {
            device: Arc::clone(device),
            memory: Arc::clone(&memory),
            index,
            entry: index * stride,
            mailboxes: PAGE + first_mailbox * MAILBOX_ALIGN,
            overflow: None,
            token: 0,
            limit,
            running: None,
        }))
    }

    /// Hands `command` to the device. The slot must be free.
    pub(super) fn start(&mut self, command: Command) -> Result<(), Error> {
        debug_assert!(self.running.is_none(), "the slot is in use");
        Error::unless_within("a command", command.bytes.len() as u64, u32::MAX.into())?;
        let for_request = mailboxes(command.bytes.len());
        let needed = for_request + mailboxes(command.reply_len);
        self.overflow = (needed > MAILBOXES)
            .then(|| DmaBuffer::new(&self.device, needed * MAILBOX_ALIGN))
            .transpose()?;
        self.token = self.token.checked_add(1).unwrap_or(1);
        let entry = Entry {
            input: self.write_chain(0, &command.bytes),
            output: self.write_chain(for_request, &vec![0; command.reply_len]),
            token: self.token,
            delivery: delivery::OK,
            device_owns: true,
        };
        self.memory.span().publish(self.entry, &entry.encode());
        self.device.write32(initial_seg::COMMAND_DOORBELL_VECTOR.register(), 1 << self.index);
        let deadline = self.device.now() + self.limit;
        self.running = Some(Running { command, deadline, was_renewed: false });
        Ok(())
    }

    /// The reply or the refusal, once the device has given it. An error is fatal to the NIC.
    pub(super) fn finish(&mut self) -> Result<Option<Answer>, Error> {
        let done = |last: [u8; 8]| last[7] & 1 == 0;
        let Some(entry) = self.memory.span().acquire(self.entry, done) else { return Ok(None) };
        self.running.take().map(|running| self.read_answer(&running.command, &entry)).transpose()
    }

    /// Fails if the command was overdue at `now`. Read `now` before [`Self::finish`] looks, so
    /// that a process that was itself stopped does not blame the device.
    pub(super) fn check_deadline(&self, now: Duration) -> Result<(), Error> {
        match &self.running {
            Some(running) if now >= running.deadline => {
                Err(Error::Timeout { what: running.command.name(), limit: self.limit })
            }
            _ => Ok(()),
        }
    }

    /// Gives an overdue command its time again, but only once.
    pub(super) fn renew_deadline(&mut self, now: Duration) {
        if let Some(running) = &mut self.running
            && now >= running.deadline
            && !running.was_renewed
        {
            (running.deadline, running.was_renewed) = (now + self.limit, true);
        }
    }

    /// Like Linux, it relies on nothing in the entry but the status and the reply.
    fn read_answer(
        &self,
        command: &Command,
        entry: &[u8; cmd_queue_entry::BYTES],
    ) -> Result<Answer, Error> {
        let refused = |refusal| Err(Error::Refused { command: command.name(), refusal });
        match cmd_queue_entry::STATUS.get(entry) as u8 {
            delivery::OK => {}
            delivery::FIRMWARE_ERROR => {
                return Ok(refused(Refusal { status: status::INT_ERR, syndrome: 0 }));
            }
            other => return Err(Error::impossible("a command's delivery status", other)),
        }
        let (memory, start) = self.chain(mailboxes(command.bytes.len()));
        let mut reply = vec![0; command.reply_len];
        let (inline, rest) = reply.split_at_mut(INLINE);
        inline.copy_from_slice(cmd_queue_entry::COMMAND_OUTPUT_INLINE_DATA.of(entry));
        for (number, data) in rest.chunks_mut(MAILBOX_DATA).enumerate() {
            memory.span().read(start + number * MAILBOX_ALIGN, data);
        }
        Ok(Refusal::parse(&reply)?.map_or(Ok(reply), refused))
    }

    /// The memory of mailbox number `first`, and its offset there.
    fn chain(&self, first: usize) -> (&DmaBuffer<D>, usize) {
        match &self.overflow {
            Some(memory) => (memory, first * MAILBOX_ALIGN),
            None => (&self.memory, self.mailboxes + first * MAILBOX_ALIGN),
        }
    }

    fn write_chain(&self, first: usize, bytes: &[u8]) -> Message {
        let (memory, start) = self.chain(first);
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
}

/// How many mailboxes a request or a reply of `len` bytes takes.
fn mailboxes(len: usize) -> usize {
    len.saturating_sub(INLINE).div_ceil(MAILBOX_DATA)
}
