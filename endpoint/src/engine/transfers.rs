//! One-sided reads and writes.
//!
//! A NIC fails both queue pairs when it refuses an access. So transfers have a
//! *channel* of their own, to a *gate* at the peer, made on first use and again
//! after each refusal. Messages never notice.

use std::collections::VecDeque;

use tagwire_driver::{QueuePair, Remote};
use tagwire_ring::codes::syndrome;
use tagwire_ring::counter::Psn;
use tagwire_ring::wqe::Operation;

use super::Engine;
use super::arrivals::{Violation, require};
use super::connection::Errand;
use super::outbox::{Body, Meaning, Outbox, SEND_BLOCKS};
use super::progress::Fault;
use super::protocol::{Control, EAGER_MAX};
use super::queues::Ticket;
use super::sending::Step;
use super::transmit::body;
use crate::buffer::Purpose;
use crate::{Buffer, Error, Header, Key, Kind, Peer, PeerFailure, Rejected, Rights};

/// What a caller asks to be moved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) kind: Kind,
    pub(crate) peer: Peer,
    pub(crate) key: Key,
    pub(crate) offset: u64,
    /// The data of a write's notice.
    pub(crate) notice: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Down,
    /// The peer has been asked for a gate, which will expect this sequence number.
    Calling(Psn),
    Up,
    /// A request has failed, and the others are being flushed.
    Broken,
}

#[derive(Default)]
pub(super) struct Channel {
    pub(super) outbox: Option<Outbox>,
    state: State,
    /// The transfers that have not finished, oldest first.
    transfers: VecDeque<u32>,
    /// How many of them are wholly posted.
    posted: usize,
    /// A NIC may report a refusal on an earlier request than the one refused.
    /// So this many are tried again one at a time, to find the right one.
    suspects: usize,
}

impl Engine {
    pub(crate) fn transfer(
        &mut self,
        Transfer { kind, peer, key, offset, notice }: Transfer,
        buffer: Buffer,
        ticket: Ticket,
    ) -> Result<(), Rejected> {
        let admitted = match Key::can_reach(offset, buffer.size()) {
            true => self.admit_send(peer, 0, ticket),
            false => Err(Error::Invalid("no region is that long; count offsets from its start")),
        };
        let index = match admitted {
            Ok(index) => index,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        let header = notice.into_iter().fold(Header::untagged(), Header::data);
        let id = self.add_send(index, kind, header, buffer, ticket);
        let (count, purpose) = match kind {
            Kind::Read => (&mut self.stats.reads, Purpose::Landing),
            _ => (&mut self.stats.writes, Purpose::Source),
        };
        *count += 1;
        let send = &mut self.sends[id as usize];
        send.step = Step::Moving { key, offset, posted: 0, done: 0 };
        let len = send.loan.buffer.size();
        self.receives.pins.reach_if_it_pays(&mut send.loan, purpose, len);
        self.channel(index).transfers.push_back(id);
        self.pump(index);
        Ok(())
    }

    fn channel(&mut self, index: usize) -> &mut Channel {
        self.connections[index].channel.get_or_insert_default()
    }

    #[inline(never)]
    pub(super) fn pump_channel(&mut self, index: usize) {
        let channel = self.channel(index);
        let flushed = |outbox: &Outbox| outbox.pair.outstanding() == 0;
        if channel.state == State::Broken && channel.outbox.as_ref().is_none_or(flushed) {
            self.close_channel(index);
        }
        let channel = self.channel(index);
        match channel.state {
            State::Down if !channel.transfers.is_empty() => {
                if let Err(error) = self.open_channel(index) {
                    self.fail_transfers(index, &Error::device(error));
                }
            }
            State::Up => {
                while self.post_transfer(index).is_some() {}
                self.channel(index).outbox.iter_mut().for_each(|outbox| outbox.pair.ring());
            }
            State::Down | State::Calling(_) | State::Broken => {}
        }
    }

    fn open_channel(&mut self, index: usize) -> Result<(), tagwire_driver::Error> {
        let outbox = Outbox::new(&self.nic, QueuePair::one_sided(&self.cq, SEND_BLOCKS)?)?;
        let (qpn, psn) = (outbox.pair.number(), self.first_psn());
        self.connection_of_qp.add(qpn, index);
        let channel = self.channel(index);
        (channel.outbox, channel.state) = (Some(outbox), State::Calling(psn));
        let call = Control::Channel { qpn, psn: psn.get() };
        self.connections[index].errands.push_back(Errand::Control(call));
        Ok(())
    }

    /// Destroys a channel that has no request outstanding. What was not done will be posted again.
    fn close_channel(&mut self, index: usize) {
        let channel = self.connections[index].channel.get_or_insert_default();
        if let Some(outbox) = channel.outbox.take() {
            self.connection_of_qp.remove(outbox.pair.number());
        }
        for &id in channel.transfers.iter().take(channel.posted + 1) {
            if let Step::Moving { posted, done, .. } = &mut self.sends[id as usize].step {
                *posted = *done;
            }
        }
        (channel.state, channel.posted) = (State::Down, 0);
    }

    fn fail_transfers(&mut self, index: usize, error: &Error) {
        self.close_channel(index);
        while let Some(id) = self.channel(index).transfers.pop_front() {
            self.fail_send(id, index, error.clone());
        }
    }

    fn remote(&self, index: usize, qpn: u32, psn: Psn) -> Option<Remote> {
        let route = self.connections[index].route.filter(|_| self.connections[index].is_up())?;
        Some(Remote { qpn, its_psn: psn, our_psn: psn, ..route })
    }

    /// Gives the peer's new channel a gate, in place of any earlier one.
    pub(super) fn accept_channel(
        &mut self,
        index: usize,
        qpn: u32,
        psn: u32,
    ) -> Result<(), Violation> {
        let Some(remote) = self.remote(index, qpn, Psn::new(psn)) else { return Ok(()) };
        let connection = &mut self.connections[index];
        let is_answer = |errand: &Errand| matches!(errand, Errand::Control(Control::Gate { .. }));
        require(!connection.errands.iter().any(is_answer), "it asks for two gates at once")?;
        connection.gate = None;
        let rights = self.options.remote_rights.map(Rights::for_driver);
        let gate = QueuePair::responder(&self.cq, self.protection.pd(), rights)
            .and_then(|mut gate| gate.connect(&remote).map(|()| gate));
        connection.gate =
            gate.inspect_err(|error| log::warn!("refusing one-sided access: {error}")).ok();
        let qpn = connection.gate.as_ref().map(QueuePair::number);
        self.run_errand(index, Errand::Control(Control::Gate { qpn }));
        Ok(())
    }

    pub(super) fn accept_gate(&mut self, index: usize, qpn: Option<u32>) -> Result<(), Violation> {
        let State::Calling(psn) = self.channel(index).state else {
            return Err(Violation("it offers a gate that was not asked for"));
        };
        let Some(remote) = self.remote(index, qpn.unwrap_or(0), psn) else { return Ok(()) };
        let peer = self.connections[index].peer;
        let connected = match (&mut self.channel(index).outbox, qpn) {
            (Some(outbox), Some(_)) => outbox.pair.connect(&remote).map_err(Error::device),
            _ => Err(Error::Peer { peer, cause: PeerFailure::Refused }),
        };
        match connected {
            Ok(()) => self.channel(index).state = State::Up,
            Err(error) => self.fail_transfers(index, &error),
        }
        self.flag(index);
        Ok(())
    }

    /// Posts the next stretch of the oldest transfer that has one, if there is room.
    fn post_transfer(&mut self, index: usize) -> Option<()> {
        let channel = self.connections[index].channel.as_deref_mut()?;
        let (outbox, &id) = (channel.outbox.as_mut()?, channel.transfers.get(channel.posted)?);
        let send = &mut self.sends[id as usize];
        let Step::Moving { key, offset, posted, done } = send.step else { return None };
        let (place, size) = (send.loan.registration(&self.nic), send.loan.buffer.size());
        let most = place.map_or(EAGER_MAX, |_| self.nic.capabilities().max_message as usize);
        let (len, far) = (most.min(size - posted), key.at(offset + posted as u64));
        let (operation, body) = match (send.kind, place) {
            (Kind::Read, _) if len == 0 => (Operation::Read(far), Body::Inline(&[])),
            (Kind::Read, None) => (Operation::Read(far), Body::Landing(len)),
            (Kind::Read, Some(place)) => {
                let into = self.nic.segment(place.iova + posted as u64, len);
                (Operation::Read(far), Body::Registered(into))
            }
            _ => {
                let stretch = posted..posted + len;
                (
                    Operation::Write(far),
                    body::<()>(&self.nic, &send.loan, stretch, &mut self.scratch),
                )
            }
        };
        let may_go = channel.suspects == 0 || outbox.pair.outstanding() == 0;
        if !(may_go && outbox.has_room(&self.pools) && outbox.can_carry(&self.pools, body)) {
            return None;
        }
        outbox.post(&mut self.pools, operation, &[], body, Meaning::Moved(len as u32));
        send.step = Step::Moving { key, offset, posted: posted + len, done };
        channel.posted += usize::from(posted + len == size);
        Some(())
    }

    /// Handles the end of a channel's oldest request, each of which has a completion.
    pub(super) fn complete_transfer(
        &mut self,
        index: usize,
        counter: u16,
        error: Option<(u8, u8)>,
    ) -> Result<(), Fault> {
        let channel = self.connections[index].channel.get_or_insert_default();
        let Some(outbox) = &mut channel.outbox else { return Ok(()) };
        if outbox.pair.ended_by(counter)? != 1 {
            return Err(Fault("it left out the completion of a one-sided transfer".into()));
        }
        let outstanding = outbox.pair.outstanding();
        if let (State::Up, None, Some(&id)) = (channel.state, error, channel.transfers.front())
            && let Some((Meaning::Moved(len), chunk)) = outbox.oldest(&self.pools)
            && let send = &mut self.sends[id as usize]
            && let Step::Moving { done, .. } = &mut send.step
        {
            if let Some(chunk) = chunk.filter(|_| send.kind == Kind::Read) {
                send.loan.buffer.fill(*done, chunk.part(0, len as usize));
            }
            *done += len as usize;
            let finished = *done == send.loan.buffer.size();
            outbox.retire(&mut self.pools);
            channel.suspects = channel.suspects.saturating_sub(1);
            if finished {
                channel.transfers.pop_front();
                channel.posted -= 1;
                self.finish_transfer(id, index);
            }
        } else {
            outbox.retire(&mut self.pools);
            if let (State::Up, Some(error)) = (channel.state, error) {
                self.break_channel(index, error, outstanding);
            }
        }
        self.flag(index);
        Ok(())
    }

    #[cold]
    fn break_channel(&mut self, index: usize, (why, vendor_code): (u8, u8), outstanding: usize) {
        let peer = self.connections[index].peer;
        let channel = self.channel(index);
        channel.state = State::Broken;
        match why {
            syndrome::REMOTE_ACCESS_ERR | syndrome::REMOTE_INVAL_REQ_ERR if outstanding == 1 => {
                channel.suspects = 0;
                if let Some(id) = channel.transfers.pop_front() {
                    self.fail_send(id, index, Error::AccessDenied(peer));
                }
            }
            // The gate's refusal may have been lost. If the peer is dead, its connection will tell.
            syndrome::REMOTE_ACCESS_ERR
            | syndrome::REMOTE_INVAL_REQ_ERR
            | syndrome::TRANSPORT_RETRY_EXC_ERR => channel.suspects = outstanding,
            _ => self.note_error(index, why, vendor_code),
        }
    }
}
