//! Making a connection on first use.
//!
//! Each side repeats its [`Hello`] until it knows that both are wired, and
//! answers any Hello from a peer that does not know that yet. So it makes no
//! difference who starts, whether both do, or which datagrams are lost.
//!
//! An address names the first of its endpoint's contexts, which passes the
//! others their Hellos.

use std::time::Duration;

use tagwire_driver::{QueuePair, Remote};
use tagwire_hal::Device;
use tagwire_ring::counter::Psn;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Engine;
use super::connection::{Connection, Phase};
use super::credit::Account;
use super::links::Link;
use super::outbox::{Outbox, SEND_BLOCKS};
use super::protocol::{Hello, Terms, stage};
use crate::{Address, Error, MAX_NAMED_CONTEXTS, Peer, PeerFailure};

const FIRST_REPEAT: Duration = Duration::from_millis(50);
const SLOWEST_REPEAT: Duration = Duration::from_secs(1);

impl Engine {
    /// The connection to `peer`, which is begun if there is none.
    #[inline]
    pub(super) fn connection_to(&mut self, peer: Peer) -> Result<usize, Error> {
        self.links.recall(peer).map_or_else(|| self.call(peer), Ok)
    }

    #[cold]
    fn call(&mut self, peer: Peer) -> Result<usize, Error> {
        let index = self.open_connection(peer)?;
        self.say_hello(index);
        Ok(index)
    }

    fn open_connection(&mut self, peer: Peer) -> Result<usize, Error> {
        if self.refusal.is_some() || self.links.get(peer).is_some() {
            return Err(self.failure_of(peer));
        }
        let address = self.book.address(peer)?;
        if self.connections.len() == self.options.connections {
            return Err(Error::TooManyConnections(self.options.connections));
        }
        let sending =
            QueuePair::reliable(&self.cq, &self.shared, SEND_BLOCKS).map_err(Error::device)?;
        let outbox = Outbox::new(&self.nic, sending).map_err(Error::device)?;
        let receiving = QueuePair::reliable(&self.cq, &self.shared, 0).map_err(Error::device)?;
        let qpns = [outbox.pair.number(), receiving.number()];
        let (account, credit) = Account::open(&mut self.budget);
        let our_terms = Terms {
            number: self.free_numbers.pop().unwrap_or(0),
            mtu: self.nic.port().mtu,
            log_reads_served: self.nic.capabilities().log_reads_served,
            sending_qpn: qpns[0].into(),
            receiving_qpn: qpns[1].into(),
            psn: self.first_psn().get().into(),
            credit: credit.into(),
        };
        let now = self.nic.device().now();
        let index = self.connections.insert(Connection {
            peer,
            address,
            phase: Phase::Calling,
            outbox,
            receiving,
            channel: None,
            gate: None,
            notices: None,
            route: None,
            our_terms,
            our_number: 0,
            opened: now,
            next_reminder: now + FIRST_REPEAT,
            errands: Default::default(),
            backlog: Default::default(),
            pushes: Default::default(),
            unconfirmed: Default::default(),
            confirming: 0,
            flagged: false,
            purse: Default::default(),
            account,
            remarks: Default::default(),
            unremarked: Default::default(),
            sends_unread: 0,
            injects_kept: 0,
            awaited: 0,
            probed: false,
            farewell: Default::default(),
        });
        qpns.into_iter().for_each(|qpn| self.connection_of_qp.add(qpn, index));
        self.links.set(peer, Link::Open(index as u16));
        Ok(index)
    }

    /// It is random, so that a queue pair takes no packet of an earlier one with its number.
    pub(super) fn first_psn(&self) -> Psn {
        Psn::new(match self.nic.device().counter_origin() {
            0 => fastrand::u32(..),
            origin => origin - fastrand::u32(..8),
        })
    }

    fn say_hello(&mut self, index: usize) {
        let connection = &self.connections[index];
        let stage = match connection.phase {
            Phase::Calling => stage::CALLING,
            Phase::Wired => stage::WIRED,
            Phase::Ready | Phase::Parting => stage::READY,
            Phase::Failed(_) => return,
        };
        let hello = Hello {
            from: self.book.own.to_bytes(),
            to: connection.address.nonce(),
            from_context: self.context,
            to_context: connection.peer.context() as u8,
            tag_bits: self.options.max_tag.count_ones() as u8,
            stage,
            terms: connection.our_terms,
        };
        self.datagrams.send(connection.address.port(), connection.address.qpn(), hello.as_bytes());
    }

    /// The answer bears the address and the context that were called, which is how the caller knows it.
    fn refuse(&mut self, caller: &Address, call: &Hello, stage: u8) {
        let hello = Hello {
            from: Address::new(self.book.own.port(), self.book.own.qpn(), call.to).to_bytes(),
            to: caller.nonce(),
            from_context: call.to_context,
            to_context: call.from_context,
            stage,
            ..Hello::new_zeroed()
        };
        self.datagrams.send(caller.port(), caller.qpn(), hello.as_bytes());
    }

    /// Repeats an unanswered Hello, ever more slowly, until the deadline.
    pub(super) fn remind(&mut self, index: usize, now: Duration) {
        let connection = &mut self.connections[index];
        let waited = now - connection.opened;
        if self.options.connect_timeout.is_some_and(|timeout| waited >= timeout) {
            self.doom(index, PeerFailure::NoAnswer);
        } else if now >= connection.next_reminder && self.datagrams.has_room() {
            connection.next_reminder = now + (waited / 4).clamp(FIRST_REPEAT, SLOWEST_REPEAT);
            self.say_hello(index);
        }
    }

    /// Handles a datagram. Anybody on the subnet can send one, so what makes no sense is ignored.
    pub(super) fn accept_hello(&mut self, datagram: &[u8]) {
        let Ok(hello) = Hello::read_from_bytes(datagram) else { return };
        let (own, context) = (self.book.own, usize::from(hello.from_context));
        let is_sound =
            |from: &Address| own.check_reach(from).is_ok() && context < MAX_NAMED_CONTEXTS;
        let Some(from) = Address::from_bytes(&hello.from).ok().filter(is_sound) else { return };
        let refusal = match hello.stage {
            stage::STALE => Some(PeerFailure::Stale),
            stage::REFUSED => Some(PeerFailure::Refused),
            stage::CLOSED => Some(PeerFailure::Closed),
            stage::NO_SUCH_CONTEXT => Some(PeerFailure::NoSuchContext),
            stage::TAG_WIDTH => Some(PeerFailure::TagWidth),
            stage::CALLING | stage::WIRED | stage::READY => None,
            _ => return,
        };
        let known = self.book.find(&from).and_then(|peer| self.links.connection(peer.at(context)));
        let answer = if hello.to != own.nonce() {
            Err(stage::STALE)
        } else if hello.to_context != self.context {
            let sibling = usize::from(hello.to_context).checked_sub(1);
            match sibling.and_then(|sibling| self.siblings.get(sibling)) {
                Some(&qpn) => return self.datagrams.send(own.port(), qpn, datagram),
                None => Err(stage::NO_SUCH_CONTEXT),
            }
        } else if let Some(cause) = refusal {
            let unanswered = known.filter(|&index| !self.connections[index].is_up());
            return unanswered.into_iter().for_each(|index| _ = self.doom(index, cause));
        } else if u32::from(hello.tag_bits) != self.options.max_tag.count_ones() {
            let unanswered = known.filter(|&index| !self.connections[index].is_up());
            unanswered.into_iter().for_each(|index| _ = self.doom(index, PeerFailure::TagWidth));
            Err(stage::TAG_WIDTH)
        } else {
            known.map_or_else(|| self.answer_call(&from, context), Ok)
        };
        match answer {
            Ok(index) => self.advance_handshake(index, &from, &hello),
            Err(stage) if refusal.is_none() => self.refuse(&from, &hello, stage),
            Err(_) => {}
        }
    }

    /// Opens a connection for a caller, or gives the stage that refuses it.
    fn answer_call(&mut self, from: &Address, context: usize) -> Result<usize, u8> {
        if self.refusal.is_some() {
            return Err(stage::CLOSED);
        }
        self.book
            .insert(from)
            .and_then(|peer| self.open_connection(peer.at(context)))
            .inspect_err(|error| log::warn!("refusing a connection: {error}"))
            .map_err(|_| stage::REFUSED)
    }

    fn advance_handshake(&mut self, index: usize, from: &Address, hello: &Hello) {
        if self.connections[index].phase == Phase::Calling
            && let Err(error) = self.connections[index].wire(&hello.terms)
        {
            log::warn!("refusing a connection: {error}");
            self.doom(index, PeerFailure::Unconnectable);
            return self.refuse(from, hello, stage::REFUSED);
        }
        if hello.stage != stage::CALLING {
            self.confirm(index);
        }
        if hello.stage != stage::READY {
            self.say_hello(index);
        }
    }

    /// Takes note that the peer is wired too, as its Hello or any message from it shows.
    #[inline]
    pub(super) fn confirm(&mut self, index: usize) {
        if self.connections[index].phase == Phase::Wired {
            self.connections[index].phase = Phase::Ready;
            self.flag(index);
        }
    }
}

impl Connection {
    fn wire(&mut self, terms: &Terms) -> Result<(), tagwire_driver::Error> {
        let remote = |qpn| Remote {
            address: self.address.port(),
            qpn,
            mtu: terms.mtu,
            log_reads_served: terms.log_reads_served,
            its_psn: Psn::new(terms.psn.get()),
            our_psn: Psn::new(self.our_terms.psn.get()),
        };
        self.outbox.pair.connect(&remote(terms.receiving_qpn.get()))?;
        self.receiving.connect(&remote(terms.sending_qpn.get()))?;
        (self.route, self.our_number) = (Some(remote(0)), terms.number);
        self.purse.add(terms.credit.get(), terms.credit.get() == 0);
        self.phase = Phase::Wired;
        Ok(())
    }
}
