//! Ending sends early, or late: cancelling them, and having the peer confirm them.

use tagwire_matching::Label;

use super::Engine;
use super::arrivals::{Violation, require};
use super::connection::Errand;
use super::protocol::Control;
use super::queues::{Reader, Ticket};
use super::receiving;
use super::sending::{Send, Step};
use super::waiting::{Content, Waiting};
use crate::{Error, Kind, PeerFailure};

impl Engine {
    pub(crate) fn cancel_send(&mut self, ticket: Ticket) -> bool {
        let fits = |send: &Send| {
            (send.ticket.queue, send.ticket.token, send.ticket.reader)
                == (ticket.queue, ticket.token, Reader::Queue)
                && (send.kind == Kind::Send && send.step != Step::Done && !send.cancelled)
        };
        let found = self.sends.iter().find(|(_, send)| fits(send)).map(|(id, _)| id as u32);
        found.into_iter().for_each(|id| self.recall(id));
        self.pump_flagged();
        found.is_some()
    }

    /// Cancels a send that has not started, or asks its peer to give an offer back.
    pub(super) fn recall(&mut self, id: u32) {
        let send = &mut self.sends[id as usize];
        let Some(index) = self.links.connection(send.peer) else { return };
        send.cancelled = true;
        let backlog = &mut self.connections[index].backlog;
        match send.step {
            Step::Offered { .. } => {
                let (tag, tagged) = (send.header.tag, send.header.tagged);
                let retract = Control::Retract { send: send.context(id), tag, tagged };
                self.run_errand(index, Errand::Control(retract));
            }
            Step::Ours if let Some(at) = backlog.iter().position(|&other| other == id) => {
                backlog.remove(at);
                self.fail_send(id, index, Error::Cancelled);
                self.flag(index);
            }
            _ => {}
        }
    }

    pub(super) fn accept_retract(&mut self, index: usize, id: u32, tag: u64, tagged: bool) {
        let source = self.connections[index].peer.0 | if tagged { 0 } else { Label::UNTAGGED };
        let is_it = |message: &Waiting| {
            matches!(message.content,
                Content::Announced { send, .. } | Content::Rendezvous { send, .. } if send == id)
        };
        if self.matcher.retract(Label { tag, source }, is_it).is_some() {
            self.run_errand(index, Errand::Control(Control::Retracted { send: id }));
        }
    }

    /// Ends a send that the peer's NIC has, unless the peer itself is to confirm it. A peer
    /// that has said Bye has no receive left that the message could be on its way to.
    pub(super) fn finish_or_confirm(&mut self, id: u32, index: usize) {
        let connection = &mut self.connections[index];
        if !self.sends[id as usize].header.confirmed || connection.farewell.fins_promised.is_some()
        {
            return self.finish_send(id, index);
        }
        connection.unconfirmed.push_back(id);
        self.request_ack(index);
    }

    fn request_ack(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        if connection.confirming == 0 && !connection.unconfirmed.is_empty() {
            connection.confirming = connection.unconfirmed.len();
            self.run_errand(index, Errand::Control(Control::AckRequest));
        }
    }

    pub(super) fn accept_ack_request(&mut self, index: usize) -> Result<(), Violation> {
        let is_answer = |errand: &Errand| matches!(errand, Errand::Control(Control::Ack));
        let is_first = !self.connections[index].errands.iter().any(is_answer);
        require(is_first, "it asks for two acknowledgements at once")?;
        self.run_errand(index, Errand::Control(Control::Ack));
        Ok(())
    }

    /// Completes the oldest `count` sends that wait for the peer's word, or as many as there are.
    pub(super) fn confirm_sends(&mut self, index: usize, count: usize) {
        for _ in 0..count {
            let Some(id) = self.connections[index].unconfirmed.pop_front() else { break };
            self.finish_send(id, index);
        }
        self.connections[index].confirming = 0;
        self.request_ack(index);
    }

    fn unfinished_sends(&self, queue: u32) -> impl Iterator<Item = (usize, &Send)> {
        self.sends.iter().filter(move |(_, send)| {
            send.step != Step::Done
                && (send.ticket.queue == queue && send.ticket.reader != Reader::Inject)
        })
    }

    pub(crate) fn withdraw_receives(&mut self, queue: u32) {
        self.give_up_notices(queue);
        for id in self.unfinished_receives(|ticket| ticket.queue == queue) {
            self.withdraw(id, None);
        }
        self.settle_list();
    }

    pub(crate) fn recall_sends(&mut self, queue: u32) {
        let sends = self.unfinished_sends(queue).filter(|(_, send)| !send.cancelled);
        sends
            .map(|(id, _)| id as u32)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.recall(id));
        self.pump_flagged();
    }

    /// Ends the connections over which the NIC may still reach a queue's buffers.
    pub(crate) fn cut_off(&mut self, queue: u32) {
        let receives = self.receives.table.iter().filter(|(_, receive)| {
            receive.ticket.queue == queue && !matches!(receive.step, receiving::Step::Posted(_))
        });
        let peers = (receives.filter_map(|(_, receive)| receive.peer))
            .chain(self.unfinished_sends(queue).map(|(_, send)| send.peer));
        for index in peers.filter_map(|peer| self.links.connection(peer)).collect::<Vec<_>>() {
            self.doom(index, PeerFailure::Lost);
        }
        self.reap();
    }

    pub(crate) fn has_buffers_of(&self, queue: u32) -> bool {
        self.unfinished_sends(queue).next().is_some()
            || !self.unfinished_receives(|ticket| ticket.queue == queue).is_empty()
    }
}
