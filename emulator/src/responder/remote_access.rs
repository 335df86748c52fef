//! Serving a peer's WRITEs, READs and atomic operations.

use std::collections::VecDeque;

use tagwire_hal::Span;
use tagwire_ring::counter::Psn;

use super::{Accepted, Rejection, atomic};
use crate::link::{Flags, Header, Opcode, Outgoing, Packet, Reth};
use crate::qp_context::{Path, QpContext};
use crate::translation::{Accessor, Right, Translation};
use crate::way::Way;

/// What the peer is owed.
#[derive(Clone, Copy, Debug)]
enum Owed {
    /// What is left of a READ, and the protection domain that it is made in.
    Read(Reth, u32),
    /// What an atomic operation found.
    Atomic(u64),
}

/// A response that has not all been sent.
#[derive(Clone, Copy, Debug)]
struct Response {
    /// That of its next packet.
    psn: Psn,
    owed: Owed,
    has_begun: bool,
    /// Whether its request had come before. The peer may have all that it wants by now.
    is_repeat: bool,
}

impl Response {
    fn new(psn: Psn, owed: Owed) -> Self {
        Self { psn, owed, has_begun: false, is_repeat: false }
    }

    fn bytes_left(&self) -> u32 {
        match self.owed {
            Owed::Read(rest, _) => rest.len,
            Owed::Atomic(old) => size_of_val(&old) as u32,
        }
    }
}

/// What is left of a WRITE, and how many of its bytes have come.
#[derive(Clone, Copy, Debug)]
pub(super) struct Write {
    rest: Reth,
    pub(super) written: u32,
}

/// The part of a responder that reaches memory by the peer's keys.
#[derive(Debug)]
pub(crate) struct RemoteAccess {
    accessor: Accessor,
    /// The WRITE that is half in. Only its first packet says where it goes.
    write: Option<Write>,
    responses: VecDeque<Response>,
    /// What the latest atomic operations from a network found, so that none is carried out twice.
    results: VecDeque<(Psn, u64)>,
}

impl RemoteAccess {
    pub(super) fn new(domain: u32) -> Self {
        let (responses, results) = Default::default();
        Self { accessor: Accessor::new(domain), write: None, responses, results }
    }

    pub(super) fn set_domain(&mut self, domain: u32) {
        self.accessor = Accessor::new(domain);
    }

    /// Checks all that is left of a request. An empty one touches nothing, so any key will do.
    fn check(
        &self,
        qp: &QpContext,
        translation: &Translation,
        reth: Reth,
        right: Right,
    ) -> Result<(), Rejection> {
        if reth.len > 0 {
            let key =
                self.accessor.check(translation, (reth.key, right), reth.address, reth.len.into());
            key.map_err(|error| Rejection::remote_access(qp, error))?;
        }
        Ok(())
    }

    /// Places a packet of a WRITE, and gives the WRITE as it then stands. That counts only after
    /// [`RemoteAccess::set_write`], because the packet may yet have to be sent again.
    pub(super) fn accept_write(
        &self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> Result<Write, Rejection> {
        let Packet { header, payload, .. } = *packet;
        let Write { rest: reth, written } = match (self.write, header.is_first()) {
            (None, true) => Write { rest: packet.reth(), written: 0 },
            (Some(write), false) => write,
            _ => return Err(Rejection::invalid_request(qp)),
        };
        let len = payload.size() as u32;
        if !qp.attributes.allows_write || len > reth.len || header.is_last() != (len == reth.len) {
            return Err(Rejection::invalid_request(qp));
        }
        self.check(qp, translation, reth, Right::RemoteWrite)?;
        if payload.size() > 0 {
            let key = (reth.key, Right::RemoteWrite);
            let copied = self.accessor.copy(translation, key, reth.address, payload);
            copied.map_err(|error| Rejection::remote_access(qp, error))?;
        }
        let address = reth.address.wrapping_add(len.into());
        Ok(Write { rest: Reth { address, len: reth.len - len, ..reth }, written: written + len })
    }

    pub(super) fn set_write(&mut self, write: Write) {
        self.write = Some(write).filter(|write| write.rest.len > 0);
    }

    pub(super) fn is_full(&self, qp: &QpContext) -> bool {
        self.responses.len() >= qp.attributes.reads_served
    }

    pub(super) fn accept_read(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let reth = packet.reth();
        if !qp.attributes.allows_read || self.is_full(qp) {
            return Err(Rejection::invalid_request(qp));
        }
        self.check(qp, translation, reth, Right::RemoteRead)?;
        let owed = Owed::Read(reth, self.accessor.domain());
        self.responses.push_back(Response::new(packet.header.psn(), owed));
        Ok(Accepted::ResponseOwed)
    }

    pub(super) fn accept_atomic(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let (reth, attributes) = (packet.reth(), &qp.attributes);
        let asked = packet.atomic().filter(|asked| {
            atomic::is_served(attributes.atomic_mode, asked)
                && reth.address.is_multiple_of(asked.width().size() as u64)
                && !self.is_full(qp)
        });
        let asked = asked.ok_or_else(|| Rejection::invalid_request(qp))?;
        let change = |old| atomic::apply(&asked, old);
        let old = self.accessor.update(translation, reth.key, reth.address, asked.width(), change);
        let old = old.map_err(|error| Rejection::remote_access(qp, error))?;
        self.responses.push_back(Response::new(packet.header.psn(), Owed::Atomic(old)));
        if attributes.station.is_some() {
            self.results.truncate(attributes.reads_served - 1);
            self.results.push_front((packet.header.psn(), old));
        }
        Ok(Accepted::ResponseOwed)
    }

    /// Takes a READ or an atomic operation that has come before. A READ is carried out again, and
    /// the other gets the result that it had. Says whether the READ is still allowed.
    pub(super) fn repeat(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> bool {
        let (psn, reth) = (packet.header.psn(), packet.reth());
        let owed = if packet.header.opcode == Opcode::Read {
            let key = (reth.key, Right::RemoteRead);
            let is_valid =
                || self.accessor.check(translation, key, reth.address, reth.len.into()).is_ok();
            if !(qp.attributes.allows_read && (reth.len == 0 || is_valid())) {
                return false;
            }
            Owed::Read(reth, self.accessor.domain())
        } else {
            let Some(&(_, old)) = self.results.iter().find(|it| it.0 == psn) else { return true };
            Owed::Atomic(old)
        };
        // The peer has gone back, so it will ask again for all from here on.
        self.responses.retain(|response| {
            (qp.attributes.packets_for(response.bytes_left())..1 << 23)
                .contains(&psn.since(response.psn))
        });
        if !self.is_full(qp) {
            self.responses.push_back(Response { is_repeat: true, ..Response::new(psn, owed) });
        }
        true
    }

    #[inline]
    pub(crate) fn owes_response(&self) -> bool {
        !self.responses.is_empty()
    }

    /// Sends the next packet of the oldest response that the peer is owed, or forgets them all if
    /// the peer has gone. Gives `false` if the link is full.
    pub(crate) fn respond<W: Way>(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        (path, way): (&mut Path, &mut W),
    ) -> Result<bool, Rejection> {
        let (Some(max_payload), Some(response)) = (way.open(qp, path), self.responses.front_mut())
        else {
            self.responses.clear();
            return Ok(true);
        };
        let (left, owed) = (response.bytes_left(), &mut response.owed);
        let len = max_payload.min(left);
        let opcode = match owed {
            Owed::Read(..) => Opcode::ReadResponse,
            Owed::Atomic(_) => Opcode::AtomicResponse,
        };
        let header =
            qp.header(opcode, Flags::new(!response.has_begun, len == left, false), response.psn);
        let fill = |payload: Span<'_>| {
            match owed {
                Owed::Atomic(old) => payload.write(0, &old.to_be_bytes()),
                Owed::Read(..) if len == 0 => {}
                Owed::Read(rest, domain) => {
                    // On an XRC queue pair, a later request may have named another domain.
                    let other = Accessor::new(*domain);
                    let accessor =
                        if *domain == self.accessor.domain() { &self.accessor } else { &other };
                    accessor.copy(
                        translation,
                        (rest.key, Right::RemoteRead),
                        rest.address,
                        payload,
                    )?;
                    (rest.address, rest.len) = (rest.address.wrapping_add(len.into()), left - len);
                }
            }
            Ok(())
        };
        match way.send(path, Outgoing::unacknowledged(header, len as usize), fill) {
            Some(Ok(false)) => return Ok(false),
            Some(Err(error)) if !response.is_repeat => {
                return Err(Rejection::remote_access(qp, error));
            }
            Some(Ok(true)) if len < left => {
                (response.psn, response.has_begun) =
                    (response.psn.plus(W::IS_NETWORK.into()), true);
            }
            _ => _ = self.responses.pop_front(),
        }
        Ok(true)
    }

    /// Forgets the responses that are owed. If there were any, gives the packet that fails the
    /// peer's oldest request with `syndrome`. On a card that request would time out.
    pub(crate) fn abort(&mut self, qp: &QpContext, syndrome: u8) -> Option<Header> {
        (self.write, self.results) = Default::default();
        let Response { psn, .. } = self.responses.drain(..).next()?;
        Some(qp.header(Opcode::ReadAborted, Flags::ONLY, psn).with_immediate(Some(syndrome.into())))
    }
}
