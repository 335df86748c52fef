//! What arrives from a peer, whether in a shared buffer or matched by the NIC.
//!
//! A peer's mistake fails that peer alone. Only what the NIC itself cannot
//! have said is an error here.

use tagwire_matching::{Arrival, Label, OutOfStep};
use tagwire_ring::codes::header_op;
use tagwire_ring::cqe::{Payload, Route, Stage};
use tagwire_ring::tag_header::{Headers, TagHeader};
use zerocopy::FromBytes;
use zerocopy::big_endian::U64;

use super::Engine;
use super::connection::{Errand, Phase};
use super::credit::cost;
use super::protocol::{Control, EAGER_MAX, LONG_LENGTH, RawControl};
use super::receiving::{Landing, Step, envelope};
use super::waiting::Waiting;
use crate::{Envelope, Error, MAX_TAG, PeerFailure};

const HEADER: usize = size_of::<TagHeader>();

/// A peer sent something that the protocol does not allow.
pub(super) struct Violation(pub(super) &'static str);

pub(super) fn require(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation(otherwise)) }
}

impl Engine {
    /// Handles the message in a shared buffer that has been taken from the NIC.
    #[inline(always)]
    pub(super) fn accept_buffer(
        &mut self,
        index: usize,
        buffer: u16,
        payload: Payload,
        route: Route,
    ) {
        let (len, counted) = (payload.len as usize, route == Route::Unexpected);
        let head: [u8; Headers::MAX] = self.shared.buffer(buffer).load(0);
        let head = &head[..len.min(head.len())];
        let outcome = match (Headers::parse(head), payload.immediate) {
            _ if self.connections[index].phase == Phase::Failed(PeerFailure::Protocol) => {
                Err(Violation("it goes on after an earlier mistake"))
            }
            (Ok(Headers::Eager(header)), None) => {
                self.accept_eager(index, header, buffer, len - HEADER, counted)
            }
            (Ok(Headers::Eager(header)), Some(immediate)) => {
                announced_len(immediate, &head[HEADER..]).map(|len| {
                    self.accept_offer(
                        index,
                        header,
                        Waiting::Announced { send: header.context.get(), len },
                        counted,
                    );
                })
            }
            (Ok(Headers::Rendezvous(header, source)), _) => {
                let (send, len) = (header.context.get(), source.len.get());
                let message = Waiting::Rendezvous {
                    send,
                    len,
                    key: source.key.get(),
                    address: source.address.get(),
                };
                self.accept_offer(index, header, message, counted);
                Ok(())
            }
            (Ok(Headers::Fin(header)), _) => self.accept_fin(index, header.context.get()),
            (Ok(Headers::NoTag), _) => self.accept_control(index, head, buffer, len),
            (Err(_), _) => Err(Violation("a message has no valid header")),
        };
        if let Err(violation) = outcome {
            if counted {
                self.matcher.discard();
            }
            self.blame(index, violation);
        }
    }

    #[cold]
    fn blame(&mut self, index: usize, Violation(what): Violation) {
        log::warn!("peer {} broke the protocol: {what}", self.connections[index].peer.index());
        self.doom(index, PeerFailure::Protocol);
    }

    #[inline]
    fn label(&self, index: usize, header: TagHeader) -> Label {
        Label { tag: header.tag.get() & MAX_TAG, source: self.connections[index].peer.0 }
    }

    #[inline(always)]
    fn accept_eager(
        &mut self,
        index: usize,
        header: TagHeader,
        buffer: u16,
        len: usize,
        counted: bool,
    ) -> Result<(), Violation> {
        self.charge(index, len)?;
        let (label, payload) =
            (self.label(index, header), self.shared.buffer(buffer).part(HEADER, len));
        let keep = |payload| self.storage.keep(payload);
        if let Arrival::Matched(id, payload) =
            self.matcher.arrive(label, payload, counted, keep, &mut self.receives)
        {
            self.receives.table[id as usize].loan.buffer.fill(0, payload);
            self.finish_receive(id, envelope(label, len));
            self.budget.refund(cost(len));
            self.stats.matched_software += 1;
        } else {
            self.connections[index].account.held += cost(len);
            self.stats.unexpected += 1;
        }
        self.top_up(index);
        Ok(())
    }

    #[inline]
    fn charge(&mut self, index: usize, len: usize) -> Result<(), Violation> {
        let paid = len <= EAGER_MAX && self.connections[index].account.charge(cost(len));
        require(paid, "an eager message is too long, or has no credit")
    }

    #[inline]
    pub(super) fn top_up(&mut self, index: usize) {
        if let Some(credit) = self.connections[index].account.top_up(&mut self.budget) {
            self.run_errand(index, Errand::Control(credit));
        }
    }

    /// Handles a message whose sender still holds the payload.
    #[inline(never)]
    fn accept_offer(&mut self, index: usize, header: TagHeader, message: Waiting, counted: bool) {
        let label = self.label(index, header);
        match self.matcher.arrive(label, message, counted, |message| message, &mut self.receives) {
            Arrival::Matched(id, message) => {
                self.stats.matched_software += 1;
                self.fetch_payload(id, label, &message);
            }
            Arrival::Queued => self.stats.unexpected += 1,
        }
        self.top_up(index);
    }

    #[inline(never)]
    fn accept_control(
        &mut self,
        index: usize,
        head: &[u8],
        buffer: u16,
        len: usize,
    ) -> Result<(), Violation> {
        match Control::parse(head).ok_or(Violation("a control message is malformed"))? {
            Control::Pull { send, receive, capacity } => {
                self.accept_pull(index, send, receive, capacity)?
            }
            Control::Data { receive, offset, total } => {
                self.accept_data(
                    index,
                    receive,
                    offset,
                    total,
                    buffer,
                    len - size_of::<RawControl>(),
                )?;
            }
            Control::Credit { amount, dry } => {
                self.connections[index].purse.add(amount, dry);
                self.flag(index);
            }
            Control::Bye { fins } => self.accept_bye(index, fins),
        }
        Ok(())
    }

    fn accept_data(
        &mut self,
        index: usize,
        id: u32,
        offset: u64,
        total: u64,
        buffer: u16,
        len: usize,
    ) -> Result<(), Violation> {
        let peer = self.connections[index].peer;
        let receive = self.receives.table.get_mut(id as usize);
        let receive = receive
            .filter(|receive| {
                receive.peer == Some(peer) && receive.step == Step::Pulling { received: offset }
            })
            .ok_or(Violation("data comes that was not asked for"))?;
        let (received, wanted) =
            (offset + len as u64, total.min(receive.loan.buffer.size() as u64));
        require(received <= wanted, "more data comes than was asked for")?;
        receive
            .loan
            .buffer
            .fill(offset as usize, self.shared.buffer(buffer).part(size_of::<RawControl>(), len));
        receive.step = Step::Pulling { received };
        if received == wanted {
            let message = Envelope { peer, tag: receive.tag, len: total as usize };
            self.finish_receive(id, message);
        }
        Ok(())
    }

    /// Handles the NIC's word on the entry in `slot`, which a message of this connection has matched.
    #[inline(never)]
    pub(super) fn accept_match(
        &mut self,
        index: usize,
        slot: u16,
        stage: Stage,
    ) -> Result<(), OutOfStep> {
        let kind = |header: TagHeader| {
            if header.opcode == header_op::RNDV { Landing::Rendezvous } else { Landing::Eager }
        };
        match stage {
            Stage::Consumed(header) => self.begin_landing(index, slot, header, kind(header)),
            Stage::Landed(payload) => self.end_landing(index, slot, payload),
            Stage::Whole(header, payload) => {
                self.begin_landing(index, slot, header, kind(header))?;
                self.end_landing(index, slot, payload)
            }
            Stage::LeftToHost { header, last } => {
                self.continue_landing(index, slot, header, Landing::LeftToHost)?;
                if !last {
                    return Ok(());
                }
                let (id, send, _) = self.release_slot(index, slot)?;
                self.pull(id, index, send);
                Ok(())
            }
            Stage::Abandoned => {
                self.continue_landing(index, slot, TagHeader::new(0, 0, 0), Landing::Eager)?;
                let (id, ..) = self.release_slot(index, slot)?;
                let (peer, cause) =
                    (self.connections[index].peer, self.doom(index, PeerFailure::Lost));
                self.fail_receive(id, Error::Peer { peer, cause });
                Ok(())
            }
        }
    }

    fn begin_landing(
        &mut self,
        index: usize,
        slot: u16,
        header: TagHeader,
        how: Landing,
    ) -> Result<(), OutOfStep> {
        let id = self.matcher.consumed(slot)?;
        self.stats.matched_hardware += 1;
        let (receive, peer) = (&mut self.receives.table[id as usize], self.connections[index].peer);
        receive.step = Step::Landing { slot, send: header.context.get(), how };
        if let Some(named) = receive.peer.take_if(|named| *named != peer) {
            if let Some(other) = self.peers.connection(named) {
                self.connections[other].awaited -= 1;
            }
            self.blame(index, Violation("a message bears another peer's number"));
        }
        self.bind(id, index, header.tag.get() & MAX_TAG);
        Ok(())
    }

    /// For a report that a card may make with or without an earlier one of the match.
    fn continue_landing(
        &mut self,
        index: usize,
        slot: u16,
        header: TagHeader,
        now: Landing,
    ) -> Result<(), OutOfStep> {
        let Some(id) = self.matcher.consumer(slot) else {
            return self.begin_landing(index, slot, header, now);
        };
        if let Step::Landing { how, .. } = &mut self.receives.table[id as usize].step {
            *how = now;
        }
        Ok(())
    }

    /// Gives the receive that was landing in `slot`, the sender's number for it, and how it landed.
    fn release_slot(&mut self, index: usize, slot: u16) -> Result<(u32, u32, Landing), OutOfStep> {
        let id = self.matcher.release(slot)?;
        let receive = &self.receives.table[id as usize];
        match receive.step {
            Step::Landing { send, how, .. }
                if receive.peer == Some(self.connections[index].peer) =>
            {
                Ok((id, send, how))
            }
            _ => Err(OutOfStep),
        }
    }

    fn end_landing(&mut self, index: usize, slot: u16, payload: Payload) -> Result<(), OutOfStep> {
        let (id, send, how) = self.release_slot(index, slot)?;
        let (len, peer) = (payload.len as usize, self.connections[index].peer);
        match (how, payload.immediate) {
            (Landing::LeftToHost, _) | (Landing::Eager, Some(_)) => self.pull(id, index, send),
            _ if !self.receives.accept_landed(id, slot, len) => return Err(OutOfStep),
            _ => {
                if how == Landing::Rendezvous {
                    self.connections[index].farewell.fins_sent += 1;
                } else {
                    match self.charge(index, len) {
                        Ok(()) => self.budget.refund(cost(len)),
                        Err(violation) => self.blame(index, violation),
                    }
                }
                let tag = self.receives.table[id as usize].tag;
                match self.connections[index].phase {
                    Phase::Failed(cause @ PeerFailure::Protocol) => {
                        self.fail_receive(id, Error::Peer { peer, cause })
                    }
                    _ => self.finish_receive(id, Envelope { peer, tag, len }),
                }
            }
        }
        self.top_up(index);
        Ok(())
    }
}

fn announced_len(immediate: u32, payload: &[u8]) -> Result<u64, Violation> {
    if immediate != LONG_LENGTH {
        return Ok(immediate.into());
    }
    U64::read_from_bytes(payload)
        .map(U64::get)
        .map_err(|_| Violation("an announcement has no length"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::World;
    use crate::{Offload, Selector};

    /// Reports that the emulator never makes, and that a card may.
    #[test]
    fn every_order_of_reports_on_a_rendezvous_that_a_card_gives_up_is_understood() {
        let header = TagHeader::new(header_op::RNDV, 0, 1);
        let [first, last] = [false, true].map(|last| Stage::LeftToHost { header, last });
        let (consumed, landed) =
            (Stage::Consumed(header), Stage::Landed(Payload { len: 32, immediate: None }));
        let cases: [(&[Stage], bool); 5] = [
            (&[first, landed], true),
            (&[consumed, first, landed], true),
            (&[consumed, last], true),
            (&[Stage::Abandoned], false),
            (&[consumed, first, Stage::Abandoned], false),
        ];
        for (stages, pulls) in cases {
            let world = World::pair(Offload::Always);
            world.endpoints[0]
                .receive(Selector::tag(1).from(world.peer(0, 1)), vec![0; 64], 0)
                .unwrap();
            world.endpoints[0].domain.with(|engine| {
                stages.iter().for_each(|&stage| engine.accept_match(0, 0, stage).unwrap());
                let receive = &engine.receives.table[0];
                assert_eq!(receive.step == Step::Pulling { received: 0 }, pulls, "{stages:?}");
                assert_eq!(
                    matches!(receive.error.as_deref(), Some(Error::Peer { .. })),
                    !pulls,
                    "{stages:?}"
                );
            });
        }
    }
}
