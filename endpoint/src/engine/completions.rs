//! Operations that have ended, until the application reads their completions.
//!
//! Such an operation stays in its table, which is how it holds its place under
//! the limits, and its buffer is moved only once.

use super::{Engine, receiving, sending};
use crate::{Completion, Envelope, Error, Kind};

#[derive(Clone, Copy, Debug)]
pub(super) struct Finished {
    kind: Kind,
    id: u32,
}

impl Engine {
    /// Whether a thread that sleeps in this domain has something to wake for.
    pub(crate) fn has_news(&self) -> bool {
        !self.completions.is_empty() || self.closing
    }

    /// Ends a receive whose buffer the NIC has finished with.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, id: u32, message: Envelope) {
        let receive = &mut self.receives.table[id as usize];
        if let Some(index) = receive.peer.and_then(|peer| self.peers.connection(peer)) {
            self.connections[index].awaited -= 1;
        }
        self.receives.pins.release(&mut receive.loan);
        (receive.peer, receive.tag) = (None, message.tag);
        receive.step = receiving::Step::Done { from: message.peer, len: message.len };
        if receive.token.is_some() {
            self.completions.push_back(Finished { kind: Kind::Receive, id });
        } else {
            self.take_receive(id);
        }
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, id: u32, error: Error) {
        self.receives.table[id as usize].error = Some(Box::new(error));
        self.finish_receive(id, Envelope { peer: crate::Peer(0), tag: 0, len: 0 });
    }

    /// Ends a send whose buffer the NIC has finished with.
    #[inline]
    pub(super) fn finish_send(&mut self, id: u32, index: usize) {
        let (send, connection) = (&mut self.sends[id as usize], &mut self.connections[index]);
        self.receives.pins.release(&mut send.loan);
        send.step = sending::Step::Done;
        connection.awaited -= 1;
        if send.token.is_some() {
            self.completions.push_back(Finished { kind: Kind::Send, id });
        } else {
            connection.injects_kept -= 1;
            self.undelivered += u64::from(self.sends.remove(id as usize).error.is_some());
        }
    }

    #[cold]
    pub(super) fn fail_send(&mut self, id: u32, index: usize, error: Error) {
        self.sends[id as usize].error = Some(Box::new(error));
        self.finish_send(id, index);
    }

    /// Hands out the oldest completion.
    #[inline(always)]
    pub(crate) fn next_completion(&mut self) -> Option<Completion> {
        match self.completions.pop_front()? {
            Finished { kind: Kind::Receive, id } => self.take_receive(id),
            Finished { kind: Kind::Send, id } => self.take_send(id),
        }
    }

    #[inline(always)]
    fn take_receive(&mut self, id: u32) -> Option<Completion> {
        self.receives_unread -= 1;
        let receiving::Receive { loan, token, step, tag, error, .. } =
            self.receives.table.remove(id as usize);
        let receiving::Step::Done { from: peer, len } = step else { unreachable!("it has ended") };
        let (message, buffer) = (Envelope { peer, tag, len }, loan.end());
        let result = match error {
            Some(error) => Err(*error),
            None if len > buffer.size() => {
                Err(Error::Truncated { message, capacity: buffer.size() })
            }
            None => Ok(message),
        };
        Some(Completion { kind: Kind::Receive, token: token?, result, buffer })
    }

    #[inline]
    fn take_send(&mut self, id: u32) -> Option<Completion> {
        let sending::Send { loan, token, peer, tag, error, .. } = self.sends.remove(id as usize);
        if let Some(index) = self.peers.connection(peer) {
            self.connections[index].sends_unread -= 1;
        }
        let buffer = loan.end();
        let result =
            error.map_or(Ok(Envelope { peer, tag, len: buffer.size() }), |error| Err(*error));
        Some(Completion { kind: Kind::Send, token: token?, result, buffer })
    }
}
