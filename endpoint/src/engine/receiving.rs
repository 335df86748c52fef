//! A receive, from its posting to its completion.

use tagwire_hal::Access;
use tagwire_matching::{Cancel, Label};
use tagwire_ring::wqe::RemoteSegment;

use super::Engine;
use super::connection::Errand;
use super::credit::cost;
use super::peers::Link;
use super::pins::WORTH_PINNING;
use super::protocol::Control;
use super::waiting::Waiting;
use crate::buffer::Loan;
use crate::{Buffer, Envelope, Error, Limit, Peer, PeerFailure, Rejected, Request, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It has no message. If the NIC is being asked to give it up, this says why.
    Posted(Option<PeerFailure>),
    /// The NIC has matched it, and has more to say.
    Landing { slot: u16, send: u32, how: Landing },
    /// The sender has been asked for the payload.
    Pulling { received: u64 },
    /// We are reading the payload of a message of `len`.
    Reading { send: u32, len: u32 },
    /// Its completion is waiting to be read.
    Done { from: Peer, len: usize },
}

/// What the NIC is doing with a matched message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Landing {
    Eager,
    Rendezvous,
    LeftToHost,
}

pub(super) struct Receive {
    pub(super) loan: Loan,
    /// A discarded claim has none, and no completion.
    pub(super) token: Option<u64>,
    pub(super) error: Option<Box<Error>>,
    serial: u64,
    pub(super) step: Step,
    /// The source that it names, and once it is waiting for a payload, the sender.
    pub(super) peer: Option<Peer>,
    /// The number that the NIC knows the named source by.
    pub(super) number: u8,
    /// The message's tag, once it has one.
    pub(super) tag: u64,
}

/// A message that has left the queue of waiting ones.
pub(crate) struct Claimed(Label, Waiting);

impl Claimed {
    pub(crate) fn envelope(&self) -> Envelope {
        envelope(self.0, self.1.len())
    }
}

#[inline]
pub(super) fn envelope(label: Label, len: usize) -> Envelope {
    Envelope { peer: Peer(label.source), tag: label.tag, len }
}

impl Engine {
    #[inline]
    pub(crate) fn receive(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        token: u64,
    ) -> Result<Request, Rejected> {
        let pattern = match self.check_receive_limit().and_then(|()| selector.pattern()) {
            Ok(pattern) => pattern,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        if let Some((label, message)) = self.matcher.take(&pattern) {
            self.stats.matched_software += 1;
            self.receives_unread += 1;
            return Ok(self.receive_claimed(Claimed(label, message), buffer, Some(token)));
        }
        // Naming a source connects to it, so that its silence or death ends the receive.
        let source = match selector.source.map(|peer| self.connection_to(peer)).transpose() {
            Ok(source) => source,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        self.receives_unread += 1;
        let number = source.map_or(0, |index| {
            self.connections[index].awaited += 1;
            self.connections[index].our_terms.number
        });
        let request = self.add_receive(buffer, Some(token), selector.source, number);
        let offload = self
            .receives
            .wants_offload(&self.receives.table[request.index as usize], &mut self.stats);
        self.matcher.post(request.index, pattern, offload, &mut self.receives);
        self.receives.ring();
        Ok(request)
    }

    #[inline]
    fn check_receive_limit(&self) -> Result<(), Error> {
        self.check()?;
        if self.receives_unread < self.options.receive_limit {
            Ok(())
        } else {
            Err(Error::TryAgain(Limit::Receives))
        }
    }

    #[inline(always)]
    fn add_receive(
        &mut self,
        buffer: Buffer,
        token: Option<u64>,
        peer: Option<Peer>,
        number: u8,
    ) -> Request {
        self.receives.posted += 1;
        let serial = self.receives.posted;
        let receive = Receive {
            loan: Loan::new(buffer),
            token,
            error: None,
            serial,
            step: Step::Posted(None),
            peer,
            number,
            tag: 0,
        };
        Request { index: self.receives.table.insert(receive) as u32, serial }
    }

    pub(crate) fn probe(&mut self, selector: Selector) -> Result<Option<Envelope>, Error> {
        let found = self
            .matcher
            .peek(&selector.pattern()?)
            .map(|(label, message)| envelope(label, message.len()));
        found.map_or_else(|| self.check_source(selector).map(|()| None), |found| Ok(Some(found)))
    }

    pub(crate) fn claim(&mut self, selector: Selector) -> Result<Option<Claimed>, Error> {
        self.check_receive_limit()?;
        let Some((label, message)) = self.matcher.take(&selector.pattern()?) else {
            return self.check_source(selector).map(|()| None);
        };
        self.stats.matched_software += 1;
        self.receives_unread += 1;
        Ok(Some(Claimed(label, message)))
    }

    /// Fails if no message for `selector` can come any more, so that a loop of probes ends.
    fn check_source(&mut self, selector: Selector) -> Result<(), Error> {
        self.check()?;
        if let Some(peer) = selector.source {
            let index = self.connection_to(peer)?;
            self.connections[index].probed = true;
        }
        Ok(())
    }

    /// Gives a message that has waited to a receive, which has its place under the limit already.
    pub(crate) fn receive_claimed(
        &mut self,
        Claimed(label, message): Claimed,
        buffer: Buffer,
        token: Option<u64>,
    ) -> Request {
        let request = self.add_receive(buffer, token, None, 0);
        if let Some(payload) = message.payload() {
            let buffer = &mut self.receives.table[request.index as usize].loan.buffer;
            let fitting = payload.len().min(buffer.size());
            buffer[..fitting].copy_from_slice(&payload[..fitting]);
            self.finish_receive(request.index, envelope(label, payload.len()));
            self.budget.refund(cost(payload.len()));
            if let Some(index) = self.peers.connection(Peer(label.source)) {
                self.connections[index].account.held -= cost(payload.len());
                self.top_up(index);
            }
            self.storage.recycle(message);
        } else {
            self.fetch_payload(request.index, label, &message);
        }
        self.pump_flagged();
        request
    }

    /// Starts to get the payload of a message that its sender still holds.
    pub(super) fn fetch_payload(&mut self, id: u32, label: Label, message: &Waiting) {
        let peer = Peer(label.source);
        let Some(index) = self.peers.connection(peer) else {
            return self.fail_receive(id, self.failure_of(peer));
        };
        self.bind(id, index, label.tag);
        let receive = &mut self.receives.table[id as usize];
        let wanted = message.len().min(receive.loan.buffer.size());
        match *message {
            Waiting::Rendezvous { send, len, key, address }
                if wanted > 0 && len <= self.nic.capabilities().max_message =>
            {
                let least = if wanted < WORTH_PINNING { usize::MAX } else { 0 };
                let Some(place) =
                    self.receives.pins.reach(&mut receive.loan, Access::ReadWrite, least)
                else {
                    return self.pull(id, index, send);
                };
                receive.step = Step::Reading { send, len };
                let (from, into) =
                    (RemoteSegment::new(address, key), self.nic.segment(place.iova, wanted));
                self.run_errand(index, Errand::Read { receive: id, from, into });
            }
            Waiting::Rendezvous { send, .. } | Waiting::Announced { send, .. } => {
                self.pull(id, index, send)
            }
            Waiting::Tiny { .. } | Waiting::Stored { .. } => {
                unreachable!("an eager payload is here already")
            }
        }
    }

    /// Records that a receive has its message, and now waits for that message's sender.
    pub(super) fn bind(&mut self, id: u32, index: usize, tag: u64) {
        let (receive, connection) =
            (&mut self.receives.table[id as usize], &mut self.connections[index]);
        receive.tag = tag;
        if receive.peer.replace(connection.peer).is_none() {
            connection.awaited += 1;
        }
    }

    pub(super) fn pull(&mut self, id: u32, index: usize, send: u32) {
        let receive = &mut self.receives.table[id as usize];
        receive.step = Step::Pulling { received: 0 };
        let capacity = receive.loan.buffer.size() as u64;
        self.run_errand(index, Errand::Control(Control::Pull { send, receive: id, capacity }));
    }

    /// Completes a receive whose READ is done.
    pub(super) fn finish_read(&mut self, id: u32, index: usize) {
        let receive = &self.receives.table[id as usize];
        if let Step::Reading { send, len } = receive.step {
            let message = Envelope {
                peer: self.connections[index].peer,
                tag: receive.tag,
                len: len as usize,
            };
            self.connections[index].farewell.fins_sent += 1;
            self.run_errand(index, Errand::Fin { send });
            self.finish_receive(id, message);
        }
    }

    pub(crate) fn cancel(&mut self, request: Request) {
        if self
            .receives
            .table
            .get(request.index as usize)
            .is_some_and(|receive| receive.serial == request.serial)
        {
            self.withdraw(request.index, None);
            self.settle_list();
        }
    }

    /// Takes back a receive unless it has a message. It fails with its source's `cause`, or as cancelled.
    pub(super) fn withdraw(&mut self, id: u32, cause: Option<PeerFailure>) {
        let outcome = self.matcher.cancel(id, &mut self.receives);
        if outcome != Cancel::TooLate {
            self.receives.table[id as usize].step = Step::Posted(cause);
        }
        if outcome == Cancel::Done {
            self.finish_withdrawn(id);
        }
    }

    pub(super) fn finish_withdrawn(&mut self, id: u32) {
        let error = match self.receives.table[id as usize] {
            Receive { step: Step::Posted(Some(cause)), peer: Some(peer), .. } => {
                Error::Peer { peer, cause }
            }
            _ => Error::Cancelled,
        };
        self.fail_receive(id, error);
    }

    /// Why there is no connection to a peer that once had one.
    pub(super) fn failure_of(&self, peer: Peer) -> Error {
        match (&self.failure, self.peers.link(peer)) {
            (Some(failure), _) => failure.clone(),
            (None, Some(Link::Failed(cause))) => Error::Peer { peer, cause },
            (None, _) => Error::UnknownPeer,
        }
    }
}
