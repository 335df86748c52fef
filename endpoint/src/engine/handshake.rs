//! Making a connection on first use.
//!
//! Each side repeats its [`Hello`] until it knows that both are wired, and
//! answers any Hello from a peer that does not know that yet. So it makes no
//! difference who starts, whether both do, or which datagrams are lost.

use std::time::Duration;

use tagwire_driver::{QueuePair, Remote};
use tagwire_hal::Device;
use tagwire_ring::counter::Psn;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Engine;
use super::connection::{Connection, Phase};
use super::credit::Account;
use super::outbox::{Outbox, SEND_BLOCKS};
use super::peers::Link;
use super::protocol::{Hello, Terms, stage};
use crate::{Address, Error, Peer, PeerFailure};

const FIRST_REPEAT: Duration = Duration::from_millis(50);
const SLOWEST_REPEAT: Duration = Duration::from_secs(1);

impl Engine {
    /// The connection to `peer`, which is begun if there is none.
    #[inline]
    pub(super) fn connection_to(&mut self, peer: Peer) -> Result<usize, Error> {
        match self.peers.link(peer) {
            Some(Link::Open(index)) => Ok(index.into()),
            Some(Link::Idle) => self.call(peer),
            Some(Link::Failed(_)) | None => Err(self.failure_of(peer)),
        }
    }

    #[cold]
    fn call(&mut self, peer: Peer) -> Result<usize, Error> {
        let index = self.open_connection(peer)?;
        self.say_hello(index);
        Ok(index)
    }

    fn open_connection(&mut self, peer: Peer) -> Result<usize, Error> {
        self.check()?;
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
            psn: Psn::new(fastrand::u32(..)).get().into(),
            credit: credit.into(),
        };
        let now = self.nic.device().now();
        let index = self.connections.insert(Connection {
            peer,
            phase: Phase::Calling,
            outbox,
            receiving,
            our_terms,
            our_number: 0,
            opened: now,
            next_reminder: now + FIRST_REPEAT,
            errands: Default::default(),
            backlog: Default::default(),
            pushes: Default::default(),
            flagged: false,
            purse: Default::default(),
            account,
            sends_unread: 0,
            injects_kept: 0,
            awaited: 0,
            probed: false,
            farewell: Default::default(),
        });
        self.connection_of_qp.add(qpns, index);
        self.peers.set_link(peer, Link::Open(index as u16));
        Ok(index)
    }

    fn say_hello(&mut self, index: usize) {
        let connection = &self.connections[index];
        let stage = match connection.phase {
            Phase::Calling => stage::CALLING,
            Phase::Wired => stage::WIRED,
            Phase::Ready | Phase::Parting => stage::READY,
            Phase::Failed(_) => return,
        };
        if let Ok(to) = self.peers.address(connection.peer) {
            self.send_hello(self.address, &to, stage, connection.our_terms);
        }
    }

    fn send_hello(&mut self, from: Address, to: &Address, stage: u8, terms: Terms) {
        let hello = Hello { from: from.to_bytes(), to: to.nonce(), stage, terms };
        self.datagrams.send(to.port(), to.qpn(), hello.as_bytes());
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
        let Some(from) = Address::from_bytes(&hello.from)
            .ok()
            .filter(|from| self.address.check_reach(from).is_ok())
        else {
            return;
        };
        let refusal = match hello.stage {
            stage::STALE => Some(PeerFailure::Stale),
            stage::REFUSED => Some(PeerFailure::Refused),
            stage::CLOSED => Some(PeerFailure::Closed),
            stage::CALLING | stage::WIRED | stage::READY => None,
            _ => return,
        };
        let known = self.peers.find(&from).and_then(|peer| self.peers.connection(peer));
        match (refusal, hello.to == self.address.nonce()) {
            (Some(cause), true) => {
                if let Some(index) = known.filter(|&index| !self.connections[index].is_up()) {
                    self.doom(index, cause);
                }
            }
            (Some(_), false) => {}
            // The answer bears the address that the caller used, which is how it knows the peer.
            (None, false) => {
                let called = Address::new(self.address.port(), self.address.qpn(), hello.to);
                self.send_hello(called, &from, stage::STALE, Terms::new_zeroed());
            }
            (None, true) => match known.map_or_else(|| self.answer_call(&from), Ok) {
                Ok(index) => self.advance_handshake(index, &from, &hello),
                Err(stage) => self.send_hello(self.address, &from, stage, Terms::new_zeroed()),
            },
        }
    }

    /// Opens a connection for a caller, or gives the stage that refuses it.
    fn answer_call(&mut self, from: &Address) -> Result<usize, u8> {
        if self.closing {
            return Err(stage::CLOSED);
        }
        let peer = self.peers.insert(from);
        let opened = match self.peers.link(peer) {
            Some(Link::Idle) => self.open_connection(peer),
            _ => Err(self.failure_of(peer)),
        };
        opened
            .inspect_err(|error| log::warn!("refusing a connection: {error}"))
            .map_err(|_| stage::REFUSED)
    }

    fn advance_handshake(&mut self, index: usize, from: &Address, hello: &Hello) {
        if self.connections[index].phase == Phase::Calling
            && let Err(error) = self.connections[index].wire(from, &hello.terms)
        {
            log::warn!("refusing a connection: {error}");
            self.doom(index, PeerFailure::Protocol);
            return self.send_hello(self.address, from, stage::REFUSED, Terms::new_zeroed());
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
    fn wire(&mut self, to: &Address, terms: &Terms) -> Result<(), tagwire_driver::Error> {
        let remote = |qpn| Remote {
            address: to.port(),
            qpn,
            mtu: terms.mtu,
            log_reads_served: terms.log_reads_served,
            its_psn: Psn::new(terms.psn.get()),
            our_psn: Psn::new(self.our_terms.psn.get()),
        };
        self.outbox.pair.connect(&remote(terms.receiving_qpn.get()))?;
        self.receiving.connect(&remote(terms.sending_qpn.get()))?;
        self.our_number = terms.number;
        self.purse.add(terms.credit.get(), terms.credit.get() == 0);
        self.phase = Phase::Wired;
        Ok(())
    }
}
