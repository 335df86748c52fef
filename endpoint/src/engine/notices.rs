//! Telling a peer that a write has reached its memory.
//!
//! A notice follows its write's completion, on the connection that messages take. It needs no
//! receive, so a window of its own bounds how many a peer holds unread.

use std::collections::VecDeque;

use slab::Slab;

use super::Engine;
use super::arrivals::{Violation, require};
use super::completions::Finished;
use super::connection::Errand;
use super::protocol::Control;
use super::queues::Ticket;
use super::sending::Step;
use crate::{Buffer, Completion, Envelope, Header, Kind};

const WINDOW: usize = 4096;
/// How many notices one [`Control::Noted`] stands for.
const BATCH: usize = WINDOW / 4;

/// One connection's notices, in both directions.
#[derive(Default)]
pub(super) struct Window {
    /// Ours that the peer has not said it has read.
    sent: usize,
    /// Writes that are in place, and whose notices wait for room.
    waiting: VecDeque<u32>,
    /// The peer's that we have not said we have read, and how many of those we have.
    received: usize,
    read: usize,
}

#[derive(Default)]
pub(super) struct Notices {
    /// Each with its token.
    unread: Slab<(Envelope, u64)>,
    /// The first takes them, and the others stand in line.
    readers: Vec<Ticket>,
    /// Those that came while there was no reader.
    early: Vec<u32>,
}

impl Engine {
    /// Ends a transfer whose bytes are in place, after its notice if it has one.
    pub(super) fn finish_transfer(&mut self, id: u32, index: usize) {
        let send = &mut self.sends[id as usize];
        if !send.header.has_data {
            return self.finish_send(id, index);
        }
        send.step = Step::Ours;
        self.window(index).waiting.push_back(id);
        self.send_notices(index);
    }

    fn window(&mut self, index: usize) -> &mut Window {
        self.connections[index].notices.get_or_insert_default()
    }

    fn send_notices(&mut self, index: usize) {
        while self.window(index).sent < WINDOW
            && let Some(send) = self.window(index).waiting.pop_front()
        {
            self.window(index).sent += 1;
            self.run_errand(index, Errand::Notice { send });
        }
    }

    pub(super) fn accept_noted(&mut self, index: usize) -> Result<(), Violation> {
        let sent = &mut self.window(index).sent;
        *sent =
            sent.checked_sub(BATCH).ok_or(Violation("it has read notices that were not sent"))?;
        self.send_notices(index);
        Ok(())
    }

    pub(super) fn accept_notice(
        &mut self,
        index: usize,
        data: u32,
        len: u64,
    ) -> Result<(), Violation> {
        let received = &mut self.window(index).received;
        require(*received < WINDOW, "it sends more notices than there is room for")?;
        *received += 1;
        let notice =
            Header::untagged().data(data).envelope(self.connections[index].peer, len as usize);
        let id = self.notices.unread.insert((notice, 0));
        self.deliver_notice(id as u32);
        Ok(())
    }

    fn deliver_notice(&mut self, id: u32) {
        let Some(&Ticket { token, queue, .. }) = self.notices.readers.first() else {
            return self.notices.early.push(id);
        };
        self.notices.unread[id as usize].1 = token;
        self.announce(Finished { kind: Kind::Notice, id }, queue);
    }

    pub(crate) fn take_notices(&mut self, ticket: Ticket) {
        if self.notices.readers.iter().all(|reader| reader.queue != ticket.queue) {
            self.notices.readers.push(ticket);
        }
        for id in std::mem::take(&mut self.notices.early) {
            self.deliver_notice(id);
        }
    }

    /// Passes a queue's notices, the unread ones too, to the next in line.
    pub(super) fn give_up_notices(&mut self, queue: u32) {
        self.notices.readers.retain(|reader| reader.queue != queue);
        for _ in 0..self.queues[queue as usize].completions.len() {
            let completions = &mut self.queues[queue as usize].completions;
            match completions.pop_front() {
                Some(Finished { kind: Kind::Notice, id }) => self.deliver_notice(id),
                other => other.into_iter().for_each(|other| completions.push_back(other)),
            }
        }
    }

    #[inline(never)]
    pub(super) fn take_notice(&mut self, id: u32) -> Completion {
        let (notice, token) = self.notices.unread.remove(id as usize);
        if let Some(index) = self.links.connection(notice.peer) {
            let window = self.window(index);
            window.read += 1;
            if window.read == BATCH {
                (window.received, window.read) = (window.received - BATCH, 0);
                self.run_errand(index, Errand::Control(Control::Noted));
                self.pump_flagged();
            }
        }
        Completion { kind: Kind::Notice, token, result: Ok(notice), buffer: Buffer::default() }
    }
}
