//! What arrives from a peer in a shared buffer.
//!
//! A peer's mistake fails that peer alone. Only what the NIC itself cannot
//! have said is an error here.

use std::collections::VecDeque;
use std::convert::identity;

use tagwire_matching::{Arrival, Label};
use tagwire_ring::cqe::{Payload, Route};
use tagwire_ring::tag_header::{Headers, TagHeader};
use zerocopy::FromBytes;
use zerocopy::big_endian::U64;

use super::Engine;
use super::connection::{Errand, Phase};
use super::credit::cost;
use super::protocol::{
    Control, EAGER_MAX, HEADER, LONG_LENGTH, REMARKED, RawControl, WITH_DATA, unmask,
};
use super::receiving::{Claimed, Step};
use super::waiting::{Content, Waiting};
use crate::{Envelope, PeerFailure};

/// A peer sent something that the protocol does not allow.
pub(super) struct Violation(pub(super) &'static str);

pub(super) fn require(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation(otherwise)) }
}

/// A message in a shared buffer.
#[derive(Clone, Copy)]
struct Parcel {
    /// Its connection.
    index: usize,
    buffer: u16,
    payload: Payload,
    /// Whether the NIC counted it as unexpected.
    counted: bool,
    tagged: bool,
}

impl Engine {
    /// Handles the message in a shared buffer that has been taken from the NIC.
    #[inline(never)]
    pub(super) fn accept_buffer(
        &mut self,
        index: usize,
        buffer: u16,
        payload: Payload,
        route: Route,
    ) {
        let counted = route == Route::Unexpected;
        let parcel = Parcel { index, buffer, payload, counted, tagged: true };
        let head: [u8; Headers::MAX] = self.shared.buffer(buffer).load(0);
        let head = &head[..head.len().min(payload.len as usize)];
        self.confirm(index);
        let blameless = self.connections[index].phase != Phase::Failed(PeerFailure::Protocol);
        let outcome = require(blameless, "it goes on after an earlier mistake")
            .and_then(|()| self.accept_parcel(parcel, head));
        if let Err(violation) = outcome {
            self.matcher.pass(counted);
            self.blame(index, violation);
        }
    }

    fn accept_parcel(&mut self, parcel: Parcel, head: &[u8]) -> Result<(), Violation> {
        let headers =
            Headers::parse(head).map_err(|_| Violation("a message has no valid header"))?;
        match (headers, parcel.payload.immediate) {
            (Headers::Eager(header), None | Some(WITH_DATA)) => self.accept_eager(parcel, header),
            (Headers::Eager(header), Some(immediate)) => {
                let (send, len) =
                    (header.context.get(), announced_len(immediate, &head[HEADER..])?);
                self.accept_offer(parcel, header, Content::Announced { send, len })
            }
            (Headers::Rendezvous(header, source), _) => {
                let content = Content::Rendezvous {
                    send: header.context.get(),
                    len: source.len.get(),
                    key: source.key.get(),
                    address: source.address.get(),
                };
                self.accept_offer(parcel, header, content)
            }
            _ if !parcel.tagged => Err(Violation("an untagged message has no valid header")),
            (Headers::Fin(header), _) => self.accept_fin(parcel.index, header.context.get()),
            (Headers::NoTag, _) => {
                let unmasked = &mut [0; Headers::MAX][..head.len()];
                unmasked.copy_from_slice(head);
                match unmask(unmasked) {
                    true => self.accept_parcel(Parcel { tagged: false, ..parcel }, unmasked),
                    false => self.accept_control(parcel, head),
                }
            }
        }
    }

    #[cold]
    pub(super) fn blame(&mut self, index: usize, Violation(what): Violation) {
        log::warn!("peer {} broke the protocol: {what}", self.connections[index].peer.index());
        self.doom(index, PeerFailure::Protocol);
    }

    /// A message's label, and if it is for a receive of many, the receive for its piece.
    fn identify(&mut self, parcel: Parcel, header: TagHeader, len: usize) -> (Label, Option<u32>) {
        let source = self.connections[parcel.index].peer.0;
        if parcel.tagged {
            return (Label { tag: header.tag.get() & self.options.max_tag, source }, None);
        }
        let label = Label { tag: 0, source: source | Label::UNTAGGED };
        (label, self.piece_for(label, len))
    }

    fn accept_eager(&mut self, parcel: Parcel, header: TagHeader) -> Result<(), Violation> {
        let Parcel { index, counted, .. } = parcel;
        let len = parcel.payload.len as usize - HEADER;
        self.charge(index, len)?;
        let (label, piece) = self.identify(parcel, header, len);
        let data = parcel.payload.immediate.map(|_| header.context.get());
        let payload = self.shared.buffer(parcel.buffer).part(HEADER, len);
        let keep = |payload| Waiting { data, content: self.storage.keep(payload) };
        let arrival = match piece {
            Some(id) => Arrival::Matched(id, payload),
            None => self.matcher.arrive(label, payload, counted, keep, &mut self.receives),
        };
        if let Arrival::Matched(id, payload) = arrival {
            let receive = &mut self.receives.table[id as usize];
            receive.loan.buffer.fill(0, payload);
            receive.message = Envelope::new(label, len, data);
            self.finish_receive(id);
            self.budget.refund(cost(len));
            self.stats.matched_software += 1;
        } else {
            self.hold(index, cost(len));
        }
        self.top_up(index);
        Ok(())
    }

    /// Counts a message that has to wait.
    #[inline(never)]
    pub(super) fn hold(&mut self, index: usize, cost: usize) {
        self.connections[index].account.held += cost;
        let stats = &mut self.stats;
        stats.unexpected += 1;
        stats.held_bytes += cost as u64;
        stats.held_bytes_peak = stats.held_bytes_peak.max(stats.held_bytes);
        stats.waiting_messages_peak =
            stats.waiting_messages_peak.max(self.matcher.waiting() as u64);
    }

    #[inline]
    pub(super) fn charge(&mut self, index: usize, len: usize) -> Result<(), Violation> {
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
    fn accept_offer(
        &mut self,
        parcel: Parcel,
        header: TagHeader,
        content: Content,
    ) -> Result<(), Violation> {
        // Shared buffers are reported in order, so a remark is here before its offer.
        let send = header.context.get();
        let data = take_pair(&mut self.connections[parcel.index].remarks, send);
        require(data.is_some() == (send & REMARKED != 0), "an offer lacks its remote data")?;
        let message = Waiting { data, content };
        let (label, piece) = self.identify(parcel, header, message.len());
        let arrival = match piece {
            Some(id) => Arrival::Matched(id, message),
            None => {
                self.matcher.arrive(label, message, parcel.counted, identity, &mut self.receives)
            }
        };
        match arrival {
            Arrival::Matched(id, message) => {
                self.stats.matched_software += 1;
                self.fetch_payload(id, &Claimed(label, message));
            }
            Arrival::Queued => self.hold(parcel.index, 0),
        }
        self.top_up(parcel.index);
        Ok(())
    }

    fn accept_control(&mut self, parcel: Parcel, head: &[u8]) -> Result<(), Violation> {
        let index = parcel.index;
        match Control::parse(head).ok_or(Violation("a control message is malformed"))? {
            Control::Pull { send, receive, capacity } => {
                self.accept_pull(index, send, receive, capacity)?;
            }
            Control::Data { receive, offset, total } => {
                self.accept_data(parcel, receive, offset, total)?;
            }
            Control::Credit { amount, dry } => {
                self.connections[index].purse.add(amount, dry);
                self.flag(index);
            }
            Control::Bye { fins } => self.accept_bye(index, fins),
            Control::Remark { send, data } => self.accept_remark(index, send, data)?,
            Control::Channel { qpn, psn } => self.accept_channel(index, qpn, psn)?,
            Control::Gate { qpn } => self.accept_gate(index, qpn)?,
            Control::Notice { data, len } => self.accept_notice(index, data, len)?,
            Control::Noted => self.accept_noted(index)?,
            Control::Retract { send, tag, tagged } => self.accept_retract(index, send, tag, tagged),
            Control::Retracted { send } => self.accept_retracted(index, send)?,
            Control::AckRequest => self.accept_ack_request(index)?,
            Control::Ack => self.confirm_sends(index, self.connections[index].confirming),
        }
        Ok(())
    }

    fn accept_data(
        &mut self,
        parcel: Parcel,
        id: u32,
        offset: u64,
        total: u64,
    ) -> Result<(), Violation> {
        let connection = &self.connections[parcel.index];
        let receive = self.receives.table.get_mut(id as usize);
        let receive = receive
            .filter(|receive| {
                receive.peer == Some(connection.peer)
                    && receive.step == Step::Pulling { received: offset }
            })
            .ok_or(Violation("data comes that was not asked for"))?;
        let len = parcel.payload.len as usize - size_of::<RawControl>();
        let (received, wanted) =
            (offset + len as u64, total.min(receive.loan.buffer.size() as u64));
        require(received <= wanted, "more data comes than was asked for")?;
        let piece = self.shared.buffer(parcel.buffer).part(size_of::<RawControl>(), len);
        receive.loan.buffer.fill(offset as usize, piece);
        (receive.step, receive.message.len) = (Step::Pulling { received }, total as usize);
        if received == wanted {
            self.finish_if_remarked(id, parcel.index);
        }
        Ok(())
    }
}

/// Takes the oldest pair that begins with `send`, and gives its other half.
pub(super) fn take_pair(pairs: &mut VecDeque<(u32, u32)>, send: u32) -> Option<u32> {
    pairs.remove(pairs.iter().position(|pair| pair.0 == send)?).map(|pair| pair.1)
}

fn announced_len(immediate: u32, payload: &[u8]) -> Result<u64, Violation> {
    if immediate != LONG_LENGTH {
        return Ok(immediate.into());
    }
    U64::read_from_bytes(payload)
        .map(U64::get)
        .map_err(|_| Violation("an announcement has no length"))
}
