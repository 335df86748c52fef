//! Operations that have ended, until the application reads their completions.
//!
//! Such an operation stays in its table, which is how it holds its place under
//! the limits, and its buffer is moved only once.

use super::queues::{Reader, Ticket};
use super::{Engine, receiving, sending};
use crate::{Completion, Error, Kind};

#[derive(Clone, Copy, Debug)]
pub(super) struct Finished {
    pub(super) kind: Kind,
    pub(super) id: u32,
}

impl Engine {
    /// Ends a receive whose buffer the NIC has finished with.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, id: u32) {
        let receive = &mut self.receives.table[id as usize];
        if let Some(index) = receive.peer.take().and_then(|peer| self.links.connection(peer)) {
            self.connections[index].awaited -= 1;
        }
        self.receives.pins.release(&mut receive.loan);
        receive.step = receiving::Step::Done;
        let ticket = receive.ticket;
        self.deliver(Finished { kind: Kind::Receive, id }, ticket);
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, id: u32, error: Error) {
        self.receives.table[id as usize].error = Some(Box::new(error));
        self.finish_receive(id);
    }

    /// Ends a send or a transfer whose buffer the NIC has finished with.
    #[inline]
    pub(super) fn finish_send(&mut self, id: u32, index: usize) {
        let (send, connection) = (&mut self.sends[id as usize], &mut self.connections[index]);
        self.receives.pins.release(&mut send.loan);
        send.step = sending::Step::Done;
        connection.awaited -= 1;
        self.stats.unfinished_sends -= 1;
        let (kind, ticket) = (send.kind, send.ticket);
        if ticket.reader == Reader::Inject {
            connection.injects_kept -= 1;
            self.undelivered += u64::from(self.sends.remove(id as usize).error.is_some());
        } else {
            self.deliver(Finished { kind, id }, ticket);
        }
    }

    #[cold]
    pub(super) fn fail_send(&mut self, id: u32, index: usize, error: Error) {
        self.sends[id as usize].error = Some(Box::new(error));
        self.finish_send(id, index);
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, finished: Finished, ticket: Ticket) {
        let queue = &mut self.queues[ticket.queue as usize];
        if ticket.reader == Reader::Queue && !queue.watched {
            queue.completions.push_back(finished);
        } else {
            self.deliver_rarer(finished, ticket);
        }
    }

    #[inline(never)]
    fn deliver_rarer(&mut self, finished: Finished, ticket: Ticket) {
        match ticket.reader {
            Reader::Queue => self.announce(finished, ticket.queue),
            Reader::Future => self.keep_promise(finished, ticket),
            Reader::Inject | Reader::Nobody => self.discard(finished, ticket.queue),
            Reader::Pieces => self.release_when_done(finished.id),
            Reader::Piece => self.deliver_piece(finished, ticket.token as u32),
        }
    }

    /// Takes an operation that has ended out of its table.
    #[inline(always)]
    pub(super) fn take(&mut self, Finished { kind, id }: Finished) -> Completion {
        match kind {
            Kind::Receive | Kind::Release => self.take_receive(kind, id),
            Kind::Send | Kind::Read | Kind::Write => self.take_send(id),
            Kind::Task => self.take_task(id),
            Kind::Notice => self.take_notice(id),
        }
    }

    #[inline(always)]
    fn take_receive(&mut self, kind: Kind, id: u32) -> Completion {
        let receiving::Receive { loan, ticket, message, error, .. } =
            self.receives.table.remove(id as usize);
        self.queues[ticket.queue as usize].receives -= usize::from(ticket.reader != Reader::Piece);
        let buffer = loan.end();
        let result = match error {
            Some(error) => Err(*error),
            None if message.len > buffer.size() => {
                Err(Error::Truncated { message, capacity: buffer.size() })
            }
            None => Ok(message),
        };
        Completion { kind, token: ticket.token, result, buffer }
    }

    #[inline]
    fn take_send(&mut self, id: u32) -> Completion {
        let sending::Send { loan, ticket, kind, peer, header, error, .. } =
            self.sends.remove(id as usize);
        self.queues[ticket.queue as usize].others -= 1;
        if let Some(index) = self.links.connection(peer) {
            self.connections[index].sends_unread -= 1;
        }
        let buffer = loan.end();
        let message = header.envelope(peer, buffer.size());
        let result = error.map_or(Ok(message), |error| Err(*error));
        Completion { kind, token: ticket.token, result, buffer }
    }
}
