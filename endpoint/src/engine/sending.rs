//! A send, from its posting to its completion.

use tagwire_ring::codes::header_op;
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::Operation;
use zerocopy::IntoBytes;

use super::Engine;
use super::arrivals::Violation;
use super::connection::Phase;
use super::outbox::{Body, Meaning};
use super::protocol::wire_tag;
use crate::buffer::Loan;
use crate::{Buffer, Error, Limit, MAX_INJECT, MAX_TAG, Peer, PeerFailure, Rejected};

/// Injects that may wait at the sender for one peer.
const MAX_KEPT_INJECTS: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It is in the backlog, or its last work request will complete it.
    Ours,
    /// The receiver will pull the payload, or if it is `readable` may read it and send a FIN.
    Offered { readable: bool },
    /// The payload is going to the peer's `receive`.
    Pushing { receive: u32, sent: usize, wanted: usize },
    /// Its completion is waiting to be read.
    Done,
}

pub(super) struct Send {
    pub(super) loan: Loan,
    /// An inject has none, and no completion.
    pub(super) token: Option<u64>,
    pub(super) error: Option<Box<Error>>,
    pub(super) peer: Peer,
    pub(super) tag: u64,
    pub(super) step: Step,
}

impl Engine {
    #[inline]
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        tag: u64,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Rejected> {
        let index = match self.connection_for_sending(peer, tag) {
            Ok(index) if self.connections[index].sends_unread < self.options.send_limit => index,
            Ok(_) => return Err(Rejected { error: Error::TryAgain(Limit::Sends), buffer }),
            Err(error) => return Err(Rejected { error, buffer }),
        };
        self.connections[index].sends_unread += 1;
        self.enqueue(index, tag, buffer, Some(token));
        Ok(())
    }

    #[inline]
    pub(crate) fn inject(&mut self, peer: Peer, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > MAX_INJECT {
            return Err(Error::TooLongToInject(bytes.len()));
        }
        let index = self.connection_for_sending(peer, tag)?;
        if !self.inject_at_once(index, tag, bytes) {
            return self.inject_later(index, tag, bytes);
        }
        Ok(())
    }

    #[inline(always)]
    fn inject_at_once(&mut self, index: usize, tag: u64, bytes: &[u8]) -> bool {
        let connection = &mut self.connections[index];
        let clear = connection.phase == Phase::Ready
            && connection.backlog.is_empty()
            && connection.purse.covers(bytes.len())
            && connection.outbox.has_room(&self.pools);
        if clear {
            let header = TagHeader::new(header_op::EAGER, 0, wire_tag(tag, connection.our_number));
            let (operation, body) = (Operation::Send(None), Body::Inline(bytes));
            connection.outbox.post(
                &mut self.pools,
                operation,
                header.as_bytes(),
                body,
                Meaning::Injected,
            );
            connection.outbox.pair.ring();
            connection.purse.spend(bytes.len());
            self.stats.sent_eager += 1;
        }
        clear
    }

    #[cold]
    fn inject_later(&mut self, index: usize, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        // An application that only injects never polls, and room or credit may be waiting to be seen.
        let peer = self.connections[index].peer;
        self.catch_up();
        let index = self.connection_for_sending(peer, tag)?;
        if self.inject_at_once(index, tag, bytes) {
            return Ok(());
        }
        let kept = &mut self.connections[index].injects_kept;
        if *kept == MAX_KEPT_INJECTS {
            if !std::mem::replace(&mut self.warned_of_injects, true) {
                log::warn!("peer {}: {}", peer.index(), Limit::Injects);
            }
            return Err(Error::TryAgain(Limit::Injects));
        }
        *kept += 1;
        self.enqueue(index, tag, bytes.to_vec().into(), None);
        Ok(())
    }

    #[inline]
    fn connection_for_sending(&mut self, peer: Peer, tag: u64) -> Result<usize, Error> {
        if tag > MAX_TAG {
            return Err(Error::TagTooWide(tag));
        }
        let index = self.connection_to(peer)?;
        match self.connections[index].phase {
            Phase::Parting => Err(Error::Peer { peer, cause: PeerFailure::Closed }),
            _ => Ok(index),
        }
    }

    #[inline]
    fn enqueue(&mut self, index: usize, tag: u64, buffer: Buffer, token: Option<u64>) {
        let connection = &mut self.connections[index];
        let send = Send {
            loan: Loan::new(buffer),
            token,
            error: None,
            peer: connection.peer,
            tag,
            step: Step::Ours,
        };
        connection.backlog.push_back(self.sends.insert(send) as u32);
        connection.awaited += 1;
        self.pump(index);
    }

    /// The send that a peer names, if it is one that was offered to that peer.
    fn offered(&mut self, index: usize, id: u32) -> Result<&mut Send, Violation> {
        let peer = self.connections[index].peer;
        let send = self.sends.get_mut(id as usize);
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
        self.connections[index].pushes.push_back(id);
        self.flag(index);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn accept_fin(&mut self, index: usize, id: u32) -> Result<(), Violation> {
        if self.offered(index, id)?.step != (Step::Offered { readable: true }) {
            return Err(Violation("it claims to have read a message that it could not"));
        }
        self.finish_send(id, index);
        self.connections[index].farewell.fins_received += 1;
        self.advance_farewell(index);
        Ok(())
    }
}
