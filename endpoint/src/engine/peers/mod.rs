//! Who we talk to. Time and datagrams go in and [`Action`]s come out: it does no I/O.
//!
//! - A *peer* is an address in the [`AddressTable`], from its insertion or its first message on.
//! - An *association* lasts from first contact until a failure or a close. Operations belong to it.
//! - A *connection* is the queue pairs, the credit and the tag number that an association uses.
//!
//! A failure ends the association and sticks to the peer, so that no later message is delivered
//! behind a lost one.

mod addresses;
mod connection;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use zerocopy::TryFromBytes;

pub(crate) use self::addresses::AddressTable;
use self::connection::Connection;
use crate::engine::credit::{Budget, Grant, LEAST_GRANT, cost};
use crate::engine::handles::{AssociationId, ConnectionId, Handle, WrContext};
use crate::engine::protocol::{Control, EAGER_MAX, Hello, Stage, Terms, Violation, require};
use crate::engine::table::SideTable;
use crate::{Address, Error, MAX_NAMED_CONTEXTS, MAX_TAG, Peer, PeerFailure};

const _: () = assert!(cost(EAGER_MAX) == LEAST_GRANT);
/// Ends a chain of associations.
const NONE: u32 = u32::MAX;

/// A peer that has an association, under each of its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerRef {
    pub(crate) peer: Peer,
    pub(crate) association: AssociationId,
    pub(crate) connection: ConnectionId,
}

impl Default for PeerRef {
    fn default() -> Self {
        Self { peer: Peer::NOBODY, association: AssociationId::default(), connection: 0.into() }
    }
}

/// What the engine is to do for this part.
#[derive(Debug)]
pub(crate) enum Action {
    /// To the queue pair that the address names.
    SendHello {
        to: Address,
        hello: Hello,
    },
    /// Connect our queue pairs, which start at `psn`, and then call [`Peers::on_connected`].
    Connect {
        connection: ConnectionId,
        address: Address,
        remote: Terms,
        psn: u32,
    },
    /// What waits to be sent can now go.
    Resume(ConnectionId),
    Send(ConnectionId, Control, WrContext),
    Keepalive(ConnectionId),
    /// Destroy its queue pairs, fail its operations, and then call [`Peers::remove`].
    TearDown(ConnectionId),
}

pub(crate) struct Config {
    /// Which of its endpoint's named contexts this is.
    pub(crate) context: u8,
    pub(crate) max_connections: usize,
    /// The same, with those that are being torn down.
    pub(crate) max_connections_held: usize,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) max_tag: u64,
    pub(crate) unexpected_budget: usize,
}

/// What each of our Hellos says of us.
struct Identity {
    address: Address,
    context: u8,
    tag_bits: u8,
}

struct Association {
    peer: PeerRef,
    /// The index of our association with another of this peer's named contexts, or [`NONE`].
    next: u32,
    /// Operations that only this peer can finish.
    awaited: usize,
    /// Whether a probe has looked for its messages in vain since the last keepalive was due.
    probed: bool,
}

/// A Hello from a peer that has no association. It is for [`Peers::accept`].
pub(crate) struct ConnectRequest {
    from: Address,
    hello: Hello,
}

pub(crate) struct Peers {
    config: Config,
    own: Identity,
    addresses: Arc<AddressTable>,
    /// An address names the first context, which passes Hellos on to these queue pairs of the others.
    siblings: Vec<u32>,
    /// By [`Peer::index`], the first of its associations.
    first: Vec<u32>,
    associations: Slab<Association>,
    generation: u32,
    connections: SideTable<ConnectionId, Connection>,
    failures: HashMap<Peer, PeerFailure>,
    /// Why nothing new may start with anybody.
    refusal: Option<Error>,
    budget: Budget,
    /// Numbers that the NIC can tell a new peer by.
    free_numbers: Vec<u8>,
    /// Those of failed peers, until their entries have left the NIC's list.
    stale_numbers: Vec<u8>,
    first_to_retry: usize,
    actions: VecDeque<Action>,
}

impl Peers {
    pub(crate) fn new(config: Config, addresses: Arc<AddressTable>) -> Self {
        let (address, tag_bits) = (addresses.own(), config.max_tag.count_ones() as u8);
        let numbers = if config.max_tag == MAX_TAG { u8::MAX } else { 0 };
        Self {
            own: Identity { address, context: config.context, tag_bits },
            addresses,
            siblings: Vec::new(),
            first: Vec::new(),
            associations: Slab::new(),
            generation: 0,
            connections: SideTable::default(),
            failures: HashMap::new(),
            refusal: None,
            budget: Budget::new(config.unexpected_budget),
            free_numbers: (1..=numbers).rev().collect(),
            stale_numbers: Vec::new(),
            first_to_retry: 0,
            actions: VecDeque::new(),
            config,
        }
    }

    pub(crate) fn add_sibling(&mut self, qpn: u32) {
        self.siblings.push(qpn);
    }

    pub(crate) fn len(&self) -> usize {
        self.associations.len()
    }

    #[inline]
    pub(crate) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    pub(crate) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    // Looking peers up.

    #[inline]
    pub(crate) fn find(&self, peer: Peer) -> Option<PeerRef> {
        let mut index = *self.first.get(peer.index())?;
        loop {
            let association = self.associations.get(index as usize)?;
            if association.peer.peer == peer {
                return Some(association.peer);
            }
            std::hint::cold_path();
            index = association.next;
        }
    }

    #[inline]
    pub(crate) fn of_connection(&self, id: ConnectionId) -> PeerRef {
        self.connections[id].peer()
    }

    pub(crate) fn of_association(&self, id: AssociationId) -> PeerRef {
        self.associations[id.index()].peer
    }

    /// Why `peer` has no association and can have no new one, if so.
    pub(crate) fn failure_of(&self, peer: Peer) -> Option<Error> {
        let failure = || self.failures.get(&peer).map(|&cause| Error::Peer { peer, cause });
        self.refusal.clone().or_else(failure)
    }

    /// Why nothing new may start: the endpoint is closing, or its device has failed.
    #[inline]
    pub(crate) fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    pub(crate) fn refuse_all(&mut self, error: Error) {
        self.refusal = Some(error);
    }

    /// Fails if the connection is ending.
    #[inline]
    pub(crate) fn check_sendable(&self, to: PeerRef) -> Result<(), Box<Error>> {
        match self.connections[to.connection].refusal() {
            None => Ok(()),
            Some(cause) => Err(Error::Peer { peer: to.peer, cause }.boxed()),
        }
    }

    pub(crate) fn is_up(&self, id: ConnectionId) -> bool {
        self.connections[id].is_up()
    }

    pub(crate) fn is_closing(&self, id: ConnectionId) -> bool {
        self.connections[id].peer_is_closing()
    }

    pub(crate) fn has_broken_protocol(&self, id: ConnectionId) -> bool {
        self.connections[id].failure() == Some(PeerFailure::Protocol)
    }

    /// What the NIC can tell this peer's messages by, or 0.
    pub(crate) fn number_given(&self, id: ConnectionId) -> u8 {
        self.connections[id].number_given()
    }

    /// What goes on top of our tags, if new messages may start.
    pub(crate) fn number_if_ready(&self, id: ConnectionId) -> Option<u8> {
        self.connections[id].number_if_ready()
    }

    // Operations that wait for a peer. It gets keepalives while there are any.

    #[inline]
    pub(crate) fn begin_waiting(&mut self, id: AssociationId) {
        self.associations[id.index()].awaited += 1;
    }

    #[inline]
    pub(crate) fn end_waiting(&mut self, id: AssociationId) {
        self.associations[id.index()].awaited -= 1;
    }

    pub(crate) fn is_awaited(&self, id: AssociationId) -> bool {
        self.associations[id.index()].awaited > 0
    }

    #[inline]
    pub(crate) fn note_probe(&mut self, id: AssociationId) {
        self.associations[id.index()].probed = true;
    }

    // Credit.

    /// Spends the credit for an eager message, if one may start. Gives the number for its tag.
    #[inline]
    pub(crate) fn spend_credit(&mut self, id: ConnectionId, len: usize) -> Option<u8> {
        let connection = &mut self.connections[id];
        connection.number_if_ready().filter(|_| connection.tx().spend(cost(len)))
    }

    /// Whether an eager message of `len` bytes would wait for credit in vain.
    pub(crate) fn is_denied_credit(&mut self, id: ConnectionId, len: usize) -> bool {
        self.connections[id].tx().is_denied(cost(len))
    }

    /// Whether the peer's budget for unexpected messages is full.
    pub(crate) fn is_far_behind(&mut self, id: ConnectionId) -> bool {
        self.connections[id].tx().is_exhausted()
    }

    pub(crate) fn on_credit(&mut self, id: ConnectionId, amount: u32, exhausted: bool) {
        self.connections[id].tx().add(Grant { amount, exhausted });
        self.actions.push_back(Action::Resume(id));
    }

    /// Takes note of any message on a connection, and says whose it is.
    #[inline]
    pub(crate) fn on_message(&mut self, id: ConnectionId) -> Result<PeerRef, Violation> {
        let connection = &mut self.connections[id];
        if !connection.is_ready() {
            std::hint::cold_path();
            connection.confirm(&mut self.actions);
            let blameless = connection.failure() != Some(PeerFailure::Protocol);
            require(blameless, "it goes on after an earlier mistake")?;
        }
        Ok(connection.peer())
    }

    /// Charges for an eager message. [`Peers::on_delivered`] or [`Peers::on_stored`] follows.
    #[inline]
    pub(crate) fn charge(&mut self, id: ConnectionId, len: usize) -> Result<(), Violation> {
        let paid = len <= EAGER_MAX && self.connections[id].rx().charge(cost(len));
        require(paid, "an eager message is too long, or has no credit")
    }

    /// An eager message has gone straight to its receive.
    #[inline]
    pub(crate) fn on_delivered(&mut self, id: ConnectionId, len: usize) {
        self.budget.refund(cost(len));
        self.top_up(id);
    }

    /// An eager message has to wait for its receive.
    #[inline]
    pub(crate) fn on_stored(&mut self, id: ConnectionId, len: usize) {
        self.connections[id].rx().hold(cost(len));
        self.top_up(id);
    }

    /// It has been received. Its sender may have gone since.
    #[inline]
    pub(crate) fn on_released(&mut self, peer: Peer, len: usize) {
        self.budget.refund(cost(len));
        if let Some(sender) = self.find(peer) {
            self.connections[sender.connection].rx().release(cost(len));
            self.top_up(sender.connection);
        }
    }

    /// Tells a sender whose credit is low how much more there is.
    #[inline]
    pub(crate) fn top_up(&mut self, id: ConnectionId) {
        if self.connections[id].rx().is_low() {
            self.grant(id);
        }
    }

    #[cold]
    fn grant(&mut self, id: ConnectionId) {
        if let Some(Grant { amount, exhausted }) = self.connections[id].rx().grant(&mut self.budget)
        {
            self.actions.push_back(Action::Send(
                id,
                Control::Credit { amount, exhausted },
                WrContext::None,
            ));
        }
    }

    // Making a connection.

    /// The address of a peer that has no association, if it may have one.
    pub(crate) fn admit(&self, peer: Peer) -> Result<Address, Error> {
        self.failure_of(peer).map_or(Ok(()), Err)?;
        let (address, limit) = (self.addresses.address(peer)?, self.config.max_connections);
        let has_room = self.len() < limit
            || (self.len() < self.config.max_connections_held && self.live() < limit);
        if has_room { Ok(address) } else { Err(Error::TooManyConnections(limit)) }
    }

    /// The connections that are not being torn down.
    fn live(&self) -> usize {
        let connections =
            self.associations.iter().map(|(_, it)| &self.connections[it.peer.connection]);
        connections.filter(|connection| connection.failure().is_none()).count()
    }

    /// Begins an association over queue pairs that are being made. `terms` has the MTU, the limit of READs
    /// and the first sequence number.
    pub(crate) fn open(
        &mut self,
        (peer, address): (Peer, Address),
        connection: ConnectionId,
        terms: Terms,
    ) -> PeerRef {
        if self.first.len() <= peer.index() {
            self.first.resize(peer.index() + 1, NONE);
        }
        let index = self.associations.vacant_key() as u32;
        self.generation = self.generation.wrapping_add(1);
        let association = AssociationId::new(index, self.generation);
        let next = std::mem::replace(&mut self.first[peer.index()], index);
        let peer = PeerRef { peer, association, connection };
        self.associations.insert(Association { peer, next, awaited: 0, probed: false });
        let terms = Terms { number: self.free_numbers.pop().unwrap_or(0), ..terms };
        self.connections
            .insert(connection, Connection::new(peer, address, terms, &mut self.budget));
        peer
    }

    /// Its sending and its receiving queue pair exist.
    pub(crate) fn on_created(&mut self, id: ConnectionId, qpns: [u32; 2], now: Duration) {
        self.connections[id].on_created(qpns, now, &self.own, &mut self.actions);
    }

    pub(crate) fn on_connected(&mut self, id: ConnectionId, now: Duration) {
        self.connections[id].on_connected(now, &self.own, &mut self.actions);
    }

    /// Our NIC could not make its queue pairs, or could not connect them.
    pub(crate) fn on_unconnectable(&mut self, id: ConnectionId) {
        self.connections[id].give_up(&self.own, &mut self.actions);
    }

    /// Handles a datagram. Anybody on the subnet can send one, so what makes no sense is ignored.
    pub(crate) fn on_datagram(&mut self, datagram: &[u8]) -> Option<ConnectRequest> {
        let (hello, own) = (Hello::try_read_from_bytes(datagram).ok()?, self.own.address);
        let context = Some(hello.from_context.into()).filter(|&it| it < MAX_NAMED_CONTEXTS)?;
        let from =
            Address::from_bytes(&hello.from).ok().filter(|it| own.check_reach(it).is_ok())?;
        let known = self.addresses.find(&from).and_then(|peer| self.find(peer.at(context)));
        let (known, request) = (known.map(|peer| peer.connection), ConnectRequest { from, hello });
        if hello.to != own.nonce() {
            self.refuse(&request, Stage::Stale);
        } else if hello.to_context != self.own.context {
            self.pass_to_sibling(&request);
        } else if let Some(cause) = self.failure_in(&hello) {
            if let Some(id) = known.filter(|&id| !self.is_up(id)) {
                self.fail(id, cause);
            }
            self.refuse(&request, Stage::TagWidth);
        } else if let Some(id) = known {
            self.connections[id].on_hello(&hello, &self.own, &mut self.actions);
        } else if self.refusal.is_some() {
            self.refuse(&request, Stage::Closed);
        } else if self.len() < self.config.max_connections_held
            || self.live() >= self.config.max_connections
        {
            // Otherwise there will soon be room, and the Hello will be repeated.
            return Some(request);
        }
        None
    }

    fn failure_in(&self, hello: &Hello) -> Option<PeerFailure> {
        let is_too_wide = hello.tag_bits != self.own.tag_bits;
        refusal_in(hello.stage).or(is_too_wide.then_some(PeerFailure::TagWidth))
    }

    fn pass_to_sibling(&mut self, request: &ConnectRequest) {
        let (own, sibling) =
            (self.own.address, usize::from(request.hello.to_context).checked_sub(1));
        match sibling.and_then(|sibling| self.siblings.get(sibling)) {
            Some(&qpn) => {
                let to = Address::new(own.port(), qpn, own.nonce());
                self.actions.push_back(Action::SendHello { to, hello: request.hello });
            }
            None => self.refuse(request, Stage::NoSuchContext),
        }
    }

    /// The peer that is calling, which becomes known by that.
    pub(crate) fn requester(&self, request: &ConnectRequest) -> Result<Peer, Error> {
        Ok(self.addresses.insert(&request.from)?.at(request.hello.from_context.into()))
    }

    /// Goes on with the association that was `opened` for a request, or refuses that.
    pub(crate) fn accept(&mut self, request: &ConnectRequest, opened: Option<PeerRef>) {
        match opened.map(|peer| &mut self.connections[peer.connection]) {
            Some(connection) => connection.on_hello(&request.hello, &self.own, &mut self.actions),
            None => self.refuse(request, Stage::Refused),
        }
    }

    /// The answer bears the address and the context that were called, which is how the caller
    /// knows it. A refusal is never answered.
    fn refuse(&mut self, ConnectRequest { from, hello }: &ConnectRequest, stage: Stage) {
        let own = self.own.address;
        let answer = Hello {
            from: Address::new(own.port(), own.qpn(), hello.to).to_bytes(),
            to: from.nonce(),
            from_context: hello.to_context,
            to_context: hello.from_context,
            tag_bits: 0,
            stage,
            terms: Terms::default(),
        };
        if refusal_in(hello.stage).is_none() {
            self.actions.push_back(Action::SendHello { to: *from, hello: answer });
        }
    }

    /// Repeats Hellos, at most as many as there is `room` for, and has keepalives sent.
    pub(crate) fn on_timer(&mut self, now: Duration, mut room: usize) {
        // Room may run out, so the next tick begins where this one did so.
        let first = self.first_to_retry.min(self.associations.capacity());
        for index in (first..self.associations.capacity()).chain(0..first) {
            if room > 0 {
                self.first_to_retry = index + 1;
            }
            let Some(association) = self.associations.get_mut(index) else { continue };
            let connection = &mut self.connections[association.peer.connection];
            if connection.is_up() {
                let is_awaited =
                    || std::mem::take(&mut association.probed) || association.awaited > 0;
                connection.keep_alive(now, is_awaited, &mut self.actions);
            } else {
                let time = (now, self.config.connect_timeout);
                let sent = connection.retry_handshake(time, room > 0, &self.own, &mut self.actions);
                room -= usize::from(sent);
            }
        }
    }

    // Ending a connection.

    pub(crate) fn on_fin_sent(&mut self, id: ConnectionId) {
        self.connections[id].on_fin_sent();
    }

    pub(crate) fn on_fin_received(&mut self, id: ConnectionId) {
        self.connections[id].on_fin_received(&mut self.actions);
    }

    pub(crate) fn on_disconnect(&mut self, id: ConnectionId, fins: u64) {
        self.connections[id].on_disconnect(fins, &mut self.actions);
    }

    pub(crate) fn on_disconnect_acknowledged(&mut self, id: ConnectionId) {
        self.connections[id].on_disconnect_acknowledged(&mut self.actions);
    }

    /// Disconnects from each peer that nothing waits for.
    pub(crate) fn close_idle(&mut self) {
        for (_, idle) in self.associations.iter().filter(|(_, it)| it.awaited == 0) {
            self.connections[idle.peer.connection].close(&mut self.actions);
        }
    }

    /// Has a connection torn down, and gives the cause that stands: the first.
    #[cold]
    pub(crate) fn fail(&mut self, id: ConnectionId, cause: PeerFailure) -> PeerFailure {
        self.connections[id].fail(cause, &mut self.actions)
    }

    pub(crate) fn fail_all(&mut self, cause: PeerFailure) {
        for (_, association) in &self.associations {
            self.connections[association.peer.connection].fail(cause, &mut self.actions);
        }
    }

    /// A peer's mistake fails that peer alone.
    #[cold]
    pub(crate) fn blame(&mut self, id: ConnectionId, Violation(what): Violation) {
        crate::warn!("peer {} broke the protocol: {what}", self.of_connection(id).peer.index());
        self.fail(id, PeerFailure::Protocol);
    }

    /// What an operation on a connection that has failed, or now fails, ends with.
    #[cold]
    pub(crate) fn error_of(&mut self, id: ConnectionId) -> Error {
        let (peer, cause) = (self.of_connection(id).peer, self.fail(id, PeerFailure::Lost));
        match &self.refusal {
            Some(error @ Error::Device(_)) => error.clone(),
            _ => Error::Peer { peer, cause },
        }
    }

    /// Ends the association of a connection that has been torn down.
    pub(crate) fn remove(&mut self, id: ConnectionId) {
        let Some(mut connection) = self.connections.remove(id) else { return };
        let PeerRef { peer, association, .. } = connection.peer();
        connection.rx().close(&mut self.budget);
        self.stale_numbers.extend(Some(connection.number_given()).filter(|&number| number != 0));
        self.failures.insert(peer, connection.failure().unwrap_or(PeerFailure::Lost));

        let next = self.associations.remove(association.index()).next;
        let mut before = self.first[peer.index()] as usize;
        if before == association.index() {
            return self.first[peer.index()] = next;
        }
        while self.associations[before].next as usize != association.index() {
            before = self.associations[before].next as usize;
        }
        self.associations[before].next = next;
    }

    /// To be called when no entry in the NIC's list bears the number of a peer that has gone.
    pub(crate) fn reuse_numbers(&mut self) {
        self.free_numbers.append(&mut self.stale_numbers);
    }
}

fn refusal_in(stage: Stage) -> Option<PeerFailure> {
    match stage {
        Stage::Calling | Stage::Connected | Stage::Ready => None,
        Stage::Stale => Some(PeerFailure::Stale),
        Stage::Refused => Some(PeerFailure::Refused),
        Stage::Closed => Some(PeerFailure::Closed),
        Stage::NoSuchContext => Some(PeerFailure::NoSuchContext),
        Stage::TagWidth => Some(PeerFailure::TagWidth),
    }
}
