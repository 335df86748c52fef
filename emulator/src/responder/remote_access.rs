//! Serving a peer's WRITEs, READs and atomic operations.

use std::collections::VecDeque;

use tagwire_hal::Span;
use tagwire_ring::counter::Psn;
use tagwire_ring::wqe::AtomicSegment;

use super::{Accepted, Rejection};
use crate::link::{Flags, Header, LinkTx, Links, Opcode, Outgoing, Packet, Reth};
use crate::qp_context::{Path, QpContext};
use crate::translation::{Accessor, Right, Translation};

/// What the peer is owed.
#[derive(Clone, Copy, Debug)]
enum Owed {
    /// What is left of a READ, and the protection domain that it is made in.
    Read(Reth, u32),
    /// What an atomic operation found.
    Atomic(u64),
}

/// The part of a responder that reaches memory by the peer's keys.
#[derive(Debug)]
pub(crate) struct RemoteAccess {
    accessor: Accessor,
    /// The bytes so far of the WRITE that is arriving.
    written: u32,
    /// Each with the sequence number of its request.
    responses: VecDeque<(Psn, Owed)>,
}

impl RemoteAccess {
    pub(super) fn new(domain: u32) -> Self {
        Self { accessor: Accessor::new(domain), written: 0, responses: VecDeque::new() }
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

    /// Places a packet of a WRITE, and gives the WRITE's length so far. That counts only after
    /// [`RemoteAccess::set_written`], because the packet may yet have to be sent again.
    pub(super) fn accept_write(
        &self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> Result<u32, Rejection> {
        let (reth, payload) = (packet.reth(), packet.payload);
        if !qp.attributes.allows_write || payload.size() > reth.len as usize {
            return Err(Rejection::invalid_request(qp));
        }
        self.check(qp, translation, reth, Right::RemoteWrite)?;
        if payload.size() > 0 {
            let key = (reth.key, Right::RemoteWrite);
            let copied = self.accessor.copy(translation, key, reth.address, payload);
            copied.map_err(|error| Rejection::remote_access(qp, error))?;
        }
        let before = if packet.header.is_first() { 0 } else { self.written };
        Ok(before.saturating_add(payload.size() as u32))
    }

    pub(super) fn set_written(&mut self, len: u32) {
        self.written = len;
    }

    pub(super) fn accept_read(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let reth = packet.reth();
        if !qp.attributes.allows_read || self.responses.len() >= qp.attributes.reads_served {
            return Err(Rejection::invalid_request(qp));
        }
        self.check(qp, translation, reth, Right::RemoteRead)?;
        self.responses.push_back((packet.header.psn(), Owed::Read(reth, self.accessor.domain())));
        Ok(Accepted::ResponseOwed)
    }

    pub(super) fn accept_atomic(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let (reth, attributes) = (packet.reth(), &qp.attributes);
        let is_allowed = attributes.allows_atomic && self.responses.len() < attributes.reads_served;
        let has_operands = packet.payload.size() == size_of::<AtomicSegment>();
        if !(is_allowed && has_operands && reth.address.is_multiple_of(8)) {
            return Err(Rejection::invalid_request(qp));
        }
        let AtomicSegment { value, expected } = packet.head.load(0);
        let change = |old: u64| match packet.header.opcode {
            Opcode::FetchAdd => old.wrapping_add(value.get()),
            _ if old == expected.get() => value.get(),
            _ => old,
        };
        let old = self.accessor.update(translation, reth.key, reth.address, change);
        let old = old.map_err(|error| Rejection::remote_access(qp, error))?;
        self.responses.push_back((packet.header.psn(), Owed::Atomic(old)));
        Ok(Accepted::ResponseOwed)
    }

    #[inline]
    pub(crate) fn owes_response(&self) -> bool {
        !self.responses.is_empty()
    }

    /// Sends the next packet of the oldest response that the peer is owed, or forgets them all if
    /// the peer has gone. Gives `false` if the link is full.
    pub(crate) fn respond(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        (path, links): (&mut Path, &mut impl Links),
    ) -> Result<bool, Rejection> {
        let (Some(tx), Some((psn, owed))) = (path.tx(qp, links), self.responses.front_mut()) else {
            self.responses.clear();
            return Ok(true);
        };
        let left = match owed {
            Owed::Read(rest, _) => rest.len,
            Owed::Atomic(old) => size_of_val(old) as u32,
        };
        let len = path.max_payload().min(left);
        let header = qp.header(Opcode::ReadResponse, Flags::new(true, len == left, false), *psn);
        let fill = |payload: Span<'_>| {
            match owed {
                Owed::Atomic(old) => payload.write(0, &old.to_ne_bytes()),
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
        let sent = tx.send(Outgoing::unacknowledged(header, len as usize), fill);
        if !sent.map_err(|error| Rejection::remote_access(qp, error))? {
            return Ok(false);
        }
        if len == left {
            self.responses.pop_front();
        }
        Ok(true)
    }

    /// Forgets the responses that are owed. If there were any, gives the packet that fails the
    /// peer's oldest request with `syndrome`. On a card that request would time out.
    pub(crate) fn abort(&mut self, qp: &QpContext, syndrome: u8) -> Option<Header> {
        let (psn, _) = self.responses.drain(..).next()?;
        Some(qp.header(Opcode::ReadAborted, Flags::ONLY, psn).with_immediate(Some(syndrome.into())))
    }
}
