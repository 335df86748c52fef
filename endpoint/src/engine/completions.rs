//! Operations that have ended, until the application reads their completions.
//!
//! Such an operation stays in its table, which is how it holds its place under
//! the limits, and its buffer is moved only once.

use super::outbox::Meaning;
use super::queues::{Injector, Reader, Ticket};
use super::{Engine, receiving, sending};
use crate::{Buffer, Completion, Envelope, Error, Header, Kind, Peer};

#[derive(Clone, Copy, Debug)]
pub(super) struct Finished {
    pub(super) kind: Kind,
    pub(super) id: u32,
}

impl Engine {
    /// Ends a receive whose buffer the NIC has finished with.
    pub(super) fn finish_receive(&mut self, id: u32) {
        let receive = &mut self.receives.table[id as usize];
        if let Some(index) = receive.peer.take().and_then(|peer| self.links.connection(peer)) {
            self.connections[index].awaited -= 1;
        }
        self.end_receive(id);
    }

    /// The same, once it counts as waiting for no peer.
    #[inline(always)]
    pub(super) fn end_receive(&mut self, id: u32) {
        let receive = &mut self.receives.table[id as usize];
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
    #[inline(always)]
    pub(super) fn finish_send(&mut self, id: u32, index: usize) {
        let (send, connection) = (&mut self.sends[id as usize], &mut self.connections[index]);
        self.receives.pins.release(&mut send.loan);
        send.step = sending::Step::Done;
        connection.awaited -= 1;
        self.stats.unfinished_sends -= 1;
        let (kind, ticket) = (send.kind, send.ticket);
        if ticket.reader == Reader::Inject {
            connection.injects_kept -= 1;
            self.forget_inject(id);
        } else {
            self.deliver(Finished { kind, id }, ticket);
        }
    }

    #[cold]
    fn forget_inject(&mut self, id: u32) {
        let send = self.sends.vacate(id);
        drop(send.loan.end());
        let injector = Injector { queue: send.ticket.queue, serial: send.ticket.token as u32 };
        if let Some(error) = send.error.take() {
            self.fail_inject(injector, *error);
        }
    }

    /// Gives an inject the completion that it has only if it fails.
    #[cold]
    pub(super) fn fail_inject(&mut self, Injector { queue, serial }: Injector, error: Error) {
        let Some(own) = self.queues.get_mut(queue as usize).filter(|own| own.serial == serial)
        else {
            self.undelivered += 1;
            return;
        };
        own.others += 1;
        let ((id, send), ticket) = (self.sends.occupy(), Ticket::new(queue, Completion::INJECTED));
        send.begin(Kind::Inject, Peer::NOBODY, Header::untagged(), &mut Buffer::default(), ticket);
        (send.step, send.error) = (sending::Step::Done, Some(Box::new(error)));
        self.announce(Finished { kind: Kind::Inject, id }, queue);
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
    #[inline(never)]
    pub(super) fn take(&mut self, Finished { kind, id }: Finished) -> Completion {
        match kind {
            Kind::Receive | Kind::Release => self.take_receive(kind, id),
            Kind::Send | Kind::Read | Kind::Write | Kind::Inject => self.take_send(kind, id),
            Kind::Task => self.take_task(id),
            Kind::Notice => self.take_notice(id),
        }
    }

    /// Gives a queue's completions to `each`, oldest first, while it says to go on.
    ///
    /// A completion is large, and copying it stalls on the stores that made it. So the
    /// common kinds each have a call of their own, into which their fields go directly.
    #[inline(always)]
    pub(crate) fn hand_out(&mut self, queue: u32, mut each: impl FnMut(Completion) -> bool) {
        while let Some(finished) = self.next_finished(queue) {
            let goes_on = match finished.kind {
                Kind::Receive => each(self.take_receive(Kind::Receive, finished.id)),
                Kind::Send => each(self.take_send(Kind::Send, finished.id)),
                _ => each(self.take(finished)),
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Gives `each` the sends that the NIC's next completion ends, while they are plainly for
    /// `queue`, which has no others waiting. Says whether to go on, unless the rest is not so plain.
    #[inline(always)]
    pub(super) fn hand_out_sent(
        &mut self,
        qpn: u32,
        counter: u16,
        queue: u32,
        mut each: impl FnMut(Completion) -> bool,
    ) -> Option<bool> {
        let index = self.connection_of_qp.recent(qpn)?;
        let pair = &self.connections.get(index)?.outbox.pair;
        // Until it is passed, the completion stands for whatever it has yet to end.
        let mut left = pair.ended_by(counter).ok().filter(|_| pair.number() == qpn)?;
        loop {
            let connection = &mut self.connections[index];
            let id = match connection.outbox.oldest_meaning() {
                Some(Meaning::Sent(id)) => id,
                None | Some(Meaning::Injected(_) | Meaning::Nothing) => {
                    left -= connection.outbox.retire_unawaited(&mut self.pools, left);
                    if left == 0 {
                        self.pass_sent(index);
                        return Some(true);
                    }
                    continue;
                }
                Some(_) => return None,
            };
            let send = &self.sends[id as usize];
            if (send.ticket.queue, send.ticket.reader, send.kind)
                != (queue, Reader::Queue, Kind::Send)
                || send.loan.is_pinned()
                || send.header.confirmed
            {
                return None;
            }
            connection.outbox.retire(&mut self.pools);
            connection.awaited -= 1;
            connection.sends_unread -= 1;
            self.stats.unfinished_sends -= 1;
            self.queues[queue as usize].others -= 1;
            left -= 1;
            if left == 0 {
                self.pass_sent(index);
            }
            let send = self.sends.vacate(id);
            let buffer = send.loan.end();
            let result = Ok(send.header.envelope(send.peer, buffer.size()));
            let goes_on =
                each(Completion { kind: Kind::Send, token: send.ticket.token, result, buffer });
            if left == 0 || !goes_on {
                return Some(goes_on);
            }
        }
    }

    #[inline(never)]
    fn pass_sent(&mut self, index: usize) {
        self.cq.pass();
        self.stats.nic_completions += 1;
        self.use_freed_room(index);
        self.pump_flagged();
    }

    #[inline(always)]
    fn take_receive(&mut self, kind: Kind, id: u32) -> Completion {
        let receive = self.receives.table.vacate(id);
        let Ticket { token, queue, reader } = receive.ticket;
        self.queues[queue as usize].receives -= usize::from(reader != Reader::Piece);
        if receive.message.len > receive.loan.buffer.size() {
            note_truncation(receive);
        }
        let Envelope { peer, tag, len, data, tagged } = receive.message;
        let buffer = receive.loan.end();
        let result = outcome(&mut receive.error, Envelope { peer, tag, len, data, tagged });
        Completion { kind, token, result, buffer }
    }

    #[inline(always)]
    fn take_send(&mut self, kind: Kind, id: u32) -> Completion {
        let send = self.sends.vacate(id);
        self.queues[send.ticket.queue as usize].others -= 1;
        if let Some(index) = self.links.connection(send.peer) {
            self.connections[index].sends_unread -= 1;
        }
        let buffer = send.loan.end();
        let result = outcome(&mut send.error, send.header.envelope(send.peer, buffer.size()));
        Completion { kind, token: send.ticket.token, result, buffer }
    }
}

#[inline(always)]
fn outcome(error: &mut Option<Box<Error>>, message: Envelope) -> Result<Envelope, Error> {
    match error.take() {
        None => Ok(message),
        Some(error) => Err(*error),
    }
}

#[cold]
fn note_truncation(receive: &mut receiving::Receive) {
    let (message, capacity) = (receive.message, receive.loan.buffer.size());
    receive.error.get_or_insert_with(|| Box::new(Error::Truncated { message, capacity }));
}
