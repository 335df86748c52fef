//! A send, from its posting to its completion.

use tagwire_ring::wqe::Operation;
use zerocopy::IntoBytes;

use super::Engine;
use super::arrivals::Violation;
use super::connection::Phase;
use super::outbox::{Body, Meaning};
use super::protocol::{REMARKED, eager};
use super::queues::{Injector, Reader, Ticket};
use crate::buffer::Loan;
use crate::{Buffer, Error, Header, Key, Kind, Limit, MAX_INJECT, Peer, PeerFailure, Rejected};

/// Injects that may wait at the sender for one peer.
pub(super) const MAX_KEPT_INJECTS: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It is in the backlog, or its last work request will complete it.
    Ours,
    /// It is first in the backlog, and its remark has gone ahead of its offer.
    Remarked,
    /// The receiver will pull the payload, or if it is `readable` may read it and send a FIN.
    Offered { readable: bool },
    /// The payload is going to the peer's `receive`.
    Pushing { receive: u32, sent: usize, wanted: usize },
    /// It is a one-sided transfer.
    Moving { key: Key, offset: u64, posted: usize, done: usize },
    /// Its completion is waiting to be read.
    Done,
}

pub(super) struct Send {
    pub(super) loan: Loan,
    pub(super) ticket: Ticket,
    pub(super) error: Option<Box<Error>>,
    pub(super) kind: Kind,
    pub(super) peer: Peer,
    pub(super) header: Header,
    pub(super) step: Step,
    /// Whether the application has asked to take it back.
    pub(super) cancelled: bool,
}

impl Default for Send {
    fn default() -> Self {
        let (loan, ticket, header) = (Loan::default(), Ticket::for_nobody(0), Header::untagged());
        Self {
            loan,
            ticket,
            error: None,
            kind: Kind::Send,
            peer: Peer::NOBODY,
            header,
            step: Step::Done,
            cancelled: false,
        }
    }
}

impl Send {
    /// Fills in a vacant record, and leaves `buffer` empty.
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        kind: Kind,
        peer: Peer,
        header: Header,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) {
        self.loan.begin(buffer);
        (self.ticket, self.kind, self.peer, self.header) = (ticket, kind, peer, header);
        (self.step, self.cancelled) = (Step::Ours, false);
    }

    /// What the offer of the send `id` carries as its context.
    pub(super) fn context(&self, id: u32) -> u32 {
        if self.header.has_data { id | REMARKED } else { id }
    }
}

impl Engine {
    #[inline]
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        header: Header,
        buffer: Buffer,
        ticket: Ticket,
    ) -> Result<(), Rejected> {
        match self.admit_send(peer, header.tag, ticket) {
            Ok(index) => {
                self.enqueue(index, header, buffer, ticket);
                Ok(())
            }
            Err(error) => Err(Rejected { error, buffer }),
        }
    }

    /// Gives an operation its place under the limit, and the index of its connection.
    #[inline]
    pub(super) fn admit_send(
        &mut self,
        peer: Peer,
        tag: u64,
        ticket: Ticket,
    ) -> Result<usize, Error> {
        let index = self.connection_for_sending(peer, tag)?;
        if self.connections[index].sends_unread == self.options.send_limit {
            return Err(self.try_again(Limit::Sends));
        }
        self.connections[index].sends_unread += 1;
        self.queues[ticket.queue as usize].others += 1;
        Ok(index)
    }

    pub(crate) fn send_room(&self, peer: Peer) -> usize {
        let taken = self.links.connection(peer).map(|index| self.connections[index].sends_unread);
        self.options.send_limit - taken.unwrap_or(0)
    }

    #[inline]
    pub(crate) fn inject(
        &mut self,
        peer: Peer,
        header: Header,
        bytes: &[u8],
        injector: Injector,
    ) -> Result<(), Error> {
        if bytes.len() > MAX_INJECT {
            return Err(Error::TooLongToInject(bytes.len()));
        }
        if header.synchronous || header.confirmed {
            return Err(Error::Invalid(
                "an inject has no completion to be synchronous or confirmed; use `send`",
            ));
        }
        let index = self.connection_for_sending(peer, header.tag)?;
        self.inject_at_once(index, header, bytes, injector)
            .map_or_else(|| self.inject_later(index, header, bytes, injector), Ok)
    }

    /// Unlike an express inject, this makes do with scarce room.
    fn inject_at_once(
        &mut self,
        index: usize,
        header: Header,
        bytes: &[u8],
        injector: Injector,
    ) -> Option<()> {
        let connection = &mut self.connections[index];
        let clear = connection.phase == Phase::Ready
            && connection.backlog.is_empty()
            && connection.outbox.has_room(&self.pools);
        clear.then(|| connection.purse.pay(bytes.len()))??;
        let (immediate, header) = eager(header, connection.our_number);
        let (send, body) = (Operation::Send(immediate), Body::Inline(bytes));
        connection.outbox.post(
            &mut self.pools,
            send,
            header.as_bytes(),
            body,
            Meaning::Injected(injector),
        );
        connection.outbox.pair.ring();
        self.stats.sent_eager += 1;
        Some(())
    }

    #[cold]
    fn inject_later(
        &mut self,
        index: usize,
        header: Header,
        bytes: &[u8],
        injector: Injector,
    ) -> Result<(), Error> {
        // An application that only injects never polls, and room or credit may be waiting to be seen.
        let peer = self.connections[index].peer;
        self.catch_up();
        let index = self.connection_for_sending(peer, header.tag)?;
        if self.inject_at_once(index, header, bytes, injector).is_some() {
            return Ok(());
        }
        let kept = &mut self.connections[index].injects_kept;
        if *kept == MAX_KEPT_INJECTS {
            if self.stats.again_injects == 0 {
                log::warn!("peer {}: {}", peer.index(), Limit::Injects);
            }
            return Err(self.try_again(Limit::Injects));
        }
        *kept += 1;
        let ticket =
            Ticket { token: injector.serial.into(), queue: injector.queue, reader: Reader::Inject };
        self.enqueue(index, header, bytes.to_vec().into(), ticket);
        Ok(())
    }

    #[inline]
    fn connection_for_sending(&mut self, peer: Peer, tag: u64) -> Result<usize, Error> {
        if tag > self.options.max_tag {
            return Err(Error::TagTooWide(tag));
        }
        self.check()?;
        let index = self.connection_to(peer)?;
        match self.connections[index].phase {
            Phase::Parting => Err(Error::Peer { peer, cause: PeerFailure::Closed }),
            _ => Ok(index),
        }
    }

    #[inline]
    fn enqueue(&mut self, index: usize, header: Header, buffer: Buffer, ticket: Ticket) {
        let id = self.add_send(index, Kind::Send, header, buffer, ticket);
        self.connections[index].backlog.push_back(id);
        self.pump(index);
    }

    #[inline(always)]
    pub(super) fn add_send(
        &mut self,
        index: usize,
        kind: Kind,
        header: Header,
        buffer: Buffer,
        ticket: Ticket,
    ) -> u32 {
        let connection = &mut self.connections[index];
        connection.awaited += 1;
        self.stats.unfinished_sends += 1;
        let (id, send) = self.sends.occupy();
        send.begin(kind, connection.peer, header, &mut { buffer }, ticket);
        id
    }

    /// The send that a peer names, if it is one that was offered to that peer.
    fn offered(&mut self, index: usize, id: u32) -> Result<&mut Send, Violation> {
        let peer = self.connections[index].peer;
        let send = self.sends.get_mut((id & !REMARKED) as usize);
        send.filter(|send| send.peer == peer && matches!(send.step, Step::Offered { .. }))
            .ok_or(Violation("it names a message that it was not offered"))
    }

    pub(super) fn accept_pull(
        &mut self,
        index: usize,
        id: u32,
        receive: u32,
        capacity: u64,
    ) -> Result<(), Violation> {
        let send = self.offered(index, id)?;
        send.step = Step::Pushing {
            receive,
            sent: 0,
            wanted: send.loan.buffer.size().min(capacity as usize),
        };
        self.connections[index].pushes.push_back(id & !REMARKED);
        self.flag(index);
        Ok(())
    }

    pub(super) fn accept_retracted(&mut self, index: usize, id: u32) -> Result<(), Violation> {
        if !self.offered(index, id)?.cancelled {
            return Err(Violation("it gives back a message that was not asked for"));
        }
        self.fail_send(id & !REMARKED, index, Error::Cancelled);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn accept_fin(&mut self, index: usize, id: u32) -> Result<(), Violation> {
        if self.offered(index, id)?.step != (Step::Offered { readable: true }) {
            return Err(Violation("it claims to have read a message that it could not"));
        }
        self.finish_send(id & !REMARKED, index);
        self.connections[index].farewell.fins_received += 1;
        self.advance_farewell(index);
        Ok(())
    }
}

// With the table's slack and a short payload, 65,536 kept injects stay within 16 MiB.
const _: () = assert!(size_of::<Send>() <= 160);
