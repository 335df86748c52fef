//! A receive, from its posting to its completion.

use tagwire_matching::{Cancel, Label};
use tagwire_ring::wqe::RemoteSegment;

use super::Engine;
use super::connection::Errand;
use super::credit::cost;
use super::lane::LANE_SLOTS;
use super::links::Link;
use super::protocol::Control;
use super::queues::{Reader, Ticket};
use super::waiting::{Content, Waiting};
use crate::buffer::{Loan, Purpose};
use crate::{Buffer, Envelope, Error, Limit, Peer, PeerFailure, Rejected, Request, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It has no message. If the NIC is being asked to give it up, this says why.
    Posted(Option<PeerFailure>),
    /// The NIC has matched it, and has more to say.
    Landing { slot: u16, send: u32, how: Landing },
    /// The sender has been asked for the payload.
    Pulling { received: u64 },
    /// We are reading the payload.
    Reading { send: u32 },
    /// It has all but its remote data.
    Unremarked,
    /// Its completion is waiting to be read.
    Done,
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
    pub(super) ticket: Ticket,
    pub(super) error: Option<Box<Error>>,
    pub(super) serial: u64,
    pub(super) step: Step,
    /// The source that it names, and once it is waiting for a payload, the sender.
    pub(super) peer: Option<Peer>,
    /// The number that the NIC knows the named source by.
    pub(super) number: u8,
    /// As much as is known of its message.
    pub(super) message: Envelope,
}

impl Default for Receive {
    fn default() -> Self {
        let (loan, error, serial, peer, number) = Default::default();
        let (ticket, message) = (Ticket::for_nobody(0), Envelope::BLANK);
        Self { loan, ticket, error, serial, step: Step::Done, peer, number, message }
    }
}

/// A message that has left the queue of waiting ones.
pub(crate) struct Claimed(pub(super) Label, pub(super) Waiting);

impl Claimed {
    pub(crate) fn envelope(&self) -> Envelope {
        Envelope::new(self.0, self.1.len(), self.1.data)
    }
}

impl Engine {
    pub(super) fn note_posted(&mut self) {
        let peak = &mut self.stats.posted_receives_peak;
        *peak = ((self.matcher.posted() + self.lane.len()) as u64).max(*peak);
    }

    /// The lane need not have been merged.
    pub(crate) fn receive(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        ticket: Ticket,
    ) -> Result<Request, Rejected> {
        let allowed = self.check_receive_limit(ticket.queue);
        let pattern = match allowed.and_then(|()| selector.pattern(self.options.max_tag)) {
            Ok(pattern) => pattern,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        if let Some((label, message)) = self.matcher.take(&pattern) {
            self.stats.matched_software += 1;
            self.queues[ticket.queue as usize].receives += 1;
            return Ok(self.receive_claimed(Claimed(label, message), buffer, ticket));
        }
        // Naming a source connects to it, so that its silence or death ends the receive.
        let source = match selector.source.map(|peer| self.connection_to(peer)).transpose() {
            Ok(source) => source,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        let is_short = selector.tagged && self.receives.is_too_short(buffer.size());
        let request = if is_short && ticket.reader == Reader::Queue {
            if self.lane.queue != ticket.queue || self.lane.len() == LANE_SLOTS {
                self.merge_lane();
            }
            self.lane.queue = ticket.queue;
            self.lane.push(pattern, &mut { buffer }, ticket.token)
        } else {
            self.merge_lane();
            self.queues[ticket.queue as usize].receives += 1;
            let number = source.map_or(0, |index| {
                self.connections[index].awaited += 1;
                self.connections[index].our_terms.number
            });
            let request = self.add_receive(buffer, ticket, selector.source, number);
            let offload =
                selector.tagged && self.receives.wants_offload(request.index, &mut self.stats);
            self.matcher.post(request.index, pattern, offload, &mut self.receives);
            self.receives.ring();
            request
        };
        self.note_posted();
        Ok(request)
    }

    #[inline]
    pub(crate) fn receive_room(&self, queue: u32) -> usize {
        let in_lane = if self.lane.queue == queue { self.lane.len() } else { 0 };
        self.options.receive_limit - self.queues[queue as usize].receives - in_lane
    }

    #[inline]
    pub(super) fn check_receive_limit(&mut self, queue: u32) -> Result<(), Error> {
        self.check()?;
        if self.receive_room(queue) == 0 { Err(self.try_again(Limit::Receives)) } else { Ok(()) }
    }

    pub(super) fn add_receive(
        &mut self,
        buffer: Buffer,
        ticket: Ticket,
        peer: Option<Peer>,
        number: u8,
    ) -> Request {
        self.receives.posted += 1;
        let request =
            Request { index: self.receives.table.reserve(), serial: self.receives.posted };
        self.fill_in_receive(request, buffer, ticket, peer, number);
        request
    }

    /// Makes the record of a receive whose number is reserved.
    #[inline(always)]
    pub(super) fn fill_in_receive(
        &mut self,
        Request { index, serial }: Request,
        buffer: Buffer,
        ticket: Ticket,
        peer: Option<Peer>,
        number: u8,
    ) {
        let receive = self.receives.table.fill(index);
        receive.loan.begin(&mut { buffer });
        (receive.ticket, receive.serial, receive.peer, receive.number) =
            (ticket, serial, peer, number);
        (receive.step, receive.message) = (Step::Posted(None), Envelope::BLANK);
        if self.tokens.is_some() {
            self.note_token(index);
        }
    }

    pub(crate) fn probe(&mut self, selector: Selector) -> Result<Option<Envelope>, Error> {
        match self.matcher.peek(&selector.pattern(self.options.max_tag)?) {
            Some((label, message)) => Ok(Some(Envelope::new(label, message.len(), message.data))),
            None => self.check_source(selector).map(|()| None),
        }
    }

    pub(crate) fn claim(
        &mut self,
        selector: Selector,
        queue: u32,
    ) -> Result<Option<Claimed>, Error> {
        self.check_receive_limit(queue)?;
        let Some((label, message)) = self.matcher.take(&selector.pattern(self.options.max_tag)?)
        else {
            return self.check_source(selector).map(|()| None);
        };
        self.stats.matched_software += 1;
        self.queues[queue as usize].receives += 1;
        Ok(Some(Claimed(label, message)))
    }

    /// Fails if no message for `selector` can come any more, so that a loop of probes ends.
    fn check_source(&mut self, selector: Selector) -> Result<(), Error> {
        self.check()?;
        self.misses += 1;
        let is_watched = |&peer: &Peer| !selector.passive || self.links.get(peer).is_some();
        if let Some(peer) = selector.source.filter(is_watched) {
            let index = self.connection_to(peer)?;
            self.connections[index].probed = true;
        }
        Ok(())
    }

    /// Gives a message that has waited to a receive, which has its place under the limit already.
    pub(crate) fn receive_claimed(
        &mut self,
        claimed: Claimed,
        buffer: Buffer,
        ticket: Ticket,
    ) -> Request {
        let request = self.add_receive(buffer, ticket, None, 0);
        self.give(request.index, claimed);
        self.pump_flagged();
        request
    }

    #[inline]
    pub(super) fn give(&mut self, id: u32, claimed: Claimed) {
        let Some(payload) = claimed.1.payload() else { return self.fetch_payload(id, &claimed) };
        let (message, cost) = (claimed.envelope(), cost(payload.len()));
        let receive = &mut self.receives.table[id as usize];
        receive.loan.buffer.fill_from(payload);
        receive.message = message;
        self.finish_receive(id);
        self.budget.refund(cost);
        self.stats.held_bytes -= cost as u64;
        if let Some(index) = self.links.connection(message.peer) {
            self.connections[index].account.held -= cost;
            self.top_up(index);
        }
        self.storage.recycle(claimed.1);
    }

    /// Starts to get the payload of a message that its sender still holds.
    pub(super) fn fetch_payload(&mut self, id: u32, claimed: &Claimed) {
        let message = claimed.envelope();
        let Some(index) = self.links.connection(message.peer) else {
            return self.fail_receive(id, self.failure_of(message.peer));
        };
        self.bind(id, index, message);
        let receive = &mut self.receives.table[id as usize];
        let wanted = message.len.min(receive.loan.buffer.size());
        match claimed.1.content {
            Content::Rendezvous { send, len, key, address }
                if wanted > 0 && len <= self.nic.capabilities().max_message =>
            {
                let pins = &mut self.receives.pins;
                let Some(place) =
                    pins.reach_if_it_pays(&mut receive.loan, Purpose::Landing, wanted)
                else {
                    return self.pull(id, index, send);
                };
                receive.step = Step::Reading { send };
                let (from, into) =
                    (RemoteSegment::new(address, key), self.nic.segment(place.iova, wanted));
                self.run_errand(index, Errand::Read { receive: id, from, into });
            }
            Content::Rendezvous { send, .. } | Content::Announced { send, .. } => {
                self.pull(id, index, send)
            }
            Content::Tiny { .. } | Content::Stored { .. } => {
                unreachable!("an eager payload is here already")
            }
        }
    }

    /// Records that a receive has its message, and now waits for that message's sender.
    pub(super) fn bind(&mut self, id: u32, index: usize, message: Envelope) {
        let (receive, connection) =
            (&mut self.receives.table[id as usize], &mut self.connections[index]);
        receive.message = message;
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
        if let Step::Reading { send } = self.receives.table[id as usize].step {
            self.connections[index].farewell.fins_sent += 1;
            self.run_errand(index, Errand::Fin { send });
            self.finish_receive(id);
        }
    }

    /// The receives that have not ended, among those whose tickets are `wanted`.
    pub(super) fn unfinished_receives(&self, wanted: impl Fn(Ticket) -> bool) -> Vec<u32> {
        debug_assert!(self.lane.is_empty(), "the lane was not merged");
        let receives = self.receives.table.iter();
        let found =
            receives.filter(|(_, receive)| receive.step != Step::Done && wanted(receive.ticket));
        found.map(|(id, _)| id as u32).collect()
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
        // After the device has failed, the matcher still lists receives that have ended.
        if !matches!(self.receives.table[id as usize].step, Step::Posted(_)) {
            return;
        }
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
            _ => self.refusal.clone().unwrap_or(Error::Cancelled),
        };
        self.fail_receive(id, error);
    }

    /// Why there is no connection to a peer that once had one.
    pub(super) fn failure_of(&self, peer: Peer) -> Error {
        match (&self.refusal, self.links.get(peer)) {
            (Some(refusal), _) => refusal.clone(),
            (None, Some(Link::Failed(cause))) => Error::Peer { peer, cause },
            (None, _) => Error::UnknownPeer,
        }
    }
}
