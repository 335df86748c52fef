//! Fetching commands from the command queue, and writing their replies.

use tagwire_hal::{Access, Span};
use tagwire_ring::codes::{event, opcode, status};
use tagwire_ring::command::{
    self, Entry, INLINE, MAILBOX_ALIGN, MAILBOX_DATA, MailboxLink, Message, delivery,
};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::{cmd_if_box, cmd_queue_entry, nop_in, nop_out};

use super::{Failure, LOG_COMMAND_STRIDE, require};
use crate::faults::{Fate, Report};
use crate::host::{Memory, Tlb};
use crate::nic::Nic;

/// Room for the page list of a key over 8 GiB.
const MAX_LEN: u32 = 16 << 20;

/// How much of each command the trace shows: all of any context, but little of a page list.
const TRACED: usize = 512;

/// The data areas of a message's mailboxes, or the delivery status that says what is wrong.
fn chain<'a>(
    memory: &'a Memory,
    message: &Message,
    token: u8,
    access: Access,
) -> Result<Vec<Span<'a>>, u8> {
    if message.len > MAX_LEN {
        return Err(delivery::DESCRIPTOR);
    }
    let (tlb, mut iova) = (Tlb::default(), message.mailbox);
    let count = (message.len as usize).saturating_sub(INLINE).div_ceil(MAILBOX_DATA);
    let next = |number| {
        let mailbox = memory.exact(&tlb, iova, cmd_if_box::BYTES, access).ok();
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

impl Nic {
    /// Runs the command in one slot whose doorbell has rung, and says whether there was one.
    pub(crate) fn run_commands(&mut self) -> bool {
        let rung = if self.is_stalled() { 0 } else { self.firmware.rung };
        let Some(slot) = (0..u32::BITS).find(|slot| rung >> slot & 1 != 0) else {
            return false;
        };
        self.firmware.rung &= !(1 << slot);
        let fate = self.fate_of_command();
        if matches!(fate, Fate::Ignore) {
            return true;
        }
        let iova = self.firmware.queue + u64::from(slot << LOG_COMMAND_STRIDE);
        let Some(mut bytes) =
            self.entry(iova).map(|span| span.load::<[u8; cmd_queue_entry::BYTES]>(0))
        else {
            self.transport
                .host
                .breach(format_args!("the command queue at {iova:#x} is not mapped"));
            return true;
        };
        // The command that creates the queue for these events is polled for, and gets none.
        let announced = self.transport.host.subscriber(event::CMD).is_some();
        match self.deliver(&bytes, fate) {
            Ok(Some(inline)) => cmd_queue_entry::COMMAND_OUTPUT_INLINE_DATA
                .of_mut(&mut bytes)
                .copy_from_slice(&inline),
            Ok(None) => {
                self.firmware.held |= 1 << slot;
                return true;
            }
            Err(status) => {
                self.transport
                    .host
                    .breach(format_args!("a command has delivery status {status:#x}"));
                cmd_queue_entry::STATUS.set(&mut bytes, status);
            }
        }
        cmd_queue_entry::OWNERSHIP.set(&mut bytes, false);
        self.tamper(Report::CommandEntry, &mut bytes);
        self.entry(iova).inspect(|span| span.publish(0, &bytes));
        if announced {
            self.transport.host.raise(Event::Commands(1 << slot));
        }
        true
    }

    fn entry(&self, iova: u64) -> Option<Span<'_>> {
        self.transport
            .host
            .memory
            .exact(&Tlb::default(), iova, cmd_queue_entry::BYTES, Access::ReadWrite)
            .ok()
    }

    /// Runs a command. Gives the start of its reply, unless it has to wait.
    fn deliver(
        &mut self,
        bytes: &[u8; cmd_queue_entry::BYTES],
        fate: Fate,
    ) -> Result<Option<[u8; INLINE]>, u8> {
        let entry = Entry::parse(bytes)
            .ok()
            .filter(|entry| entry.device_owns)
            .ok_or(delivery::DESCRIPTOR)?;
        if !Entry::signature_is_acceptable(bytes) {
            return Err(delivery::SIGNATURE);
        }
        let memory = &self.transport.host.memory;
        let mut input = entry.input.inline.to_vec();
        for mailbox in chain(memory, &entry.input, entry.token, Access::Read)? {
            input.extend(mailbox.load::<[u8; MAILBOX_DATA]>(0));
        }
        input.truncate(entry.input.len as usize);
        chain(memory, &entry.output, entry.token, Access::ReadWrite)?;

        let room = entry.output.len as usize;
        let code = nop_in::OPCODE.get(&input) as u16;
        let outcome = match fate {
            Fate::Fail(status) => {
                if code == opcode::MANAGE_PAGES {
                    self.end_page_request();
                }
                Err(Failure::Denied(status))
            }
            _ => self.execute(&input, room),
        };
        let outcome = outcome.and_then(|reply| {
            if self.config.origin != 0 {
                self.count_from_origin(code, &reply);
            }
            require(reply.len() <= room, status::BAD_OUTP_LEN_ERR, "its reply does not fit")
                .map(|()| reply)
        });
        let (host, name) =
            (&mut self.transport.host, || format!("{} ({code:#x})", command::name(code)));
        let mut reply = match outcome {
            Ok(reply) => reply,
            Err(Failure::Wrong(status, why)) => {
                host.breach(format_args!("command {} is refused: {why}", name()));
                refusal(status, why)
            }
            Err(Failure::NotEmulated(status, missing)) => {
                host.lack(format_args!("{missing}, so {} is refused", name()));
                refusal(status, missing)
            }
            Err(Failure::Denied(status)) => vec![status],
            Err(Failure::NeedsPages) => return Ok(None),
        };
        log::trace!("command {} {}", command::name(code), hex(&input[..input.len().min(TRACED)]));
        reply.resize(room.max(INLINE), 0);
        self.tamper(Report::Reply, &mut reply);
        let (inline, rest) = reply.split_first_chunk().ok_or(delivery::DESCRIPTOR)?;
        let mailboxes =
            chain(&self.transport.host.memory, &entry.output, entry.token, Access::ReadWrite)?;
        mailboxes
            .iter()
            .zip(rest.chunks(MAILBOX_DATA))
            .for_each(|(mailbox, data)| mailbox.write(0, data));
        Ok(Some(*inline))
    }
}

fn refusal(status: u8, why: &str) -> Vec<u8> {
    let mut reply = vec![0; nop_out::BYTES];
    nop_out::STATUS.set(&mut reply, status);
    // Like firmware's, the syndrome tells one check from another and means nothing else.
    nop_out::SYNDROME.set(&mut reply, crc32fast::hash(why.as_bytes()) >> 8);
    reply
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
