//! Passing each completion of the NIC to the part that it is for.

use tagwire_matching::OutOfStep;
use tagwire_ring::cqe::{Cqe, Outcome, Payload, RawCqe, Route};

use crate::engine::credit::Grant;
use crate::engine::handles::{AssociationId, WrContext};
use crate::engine::parts::Parts;
use crate::engine::peers::PeerRef;
use crate::engine::protocol::{Control, Eager, Message, Violation, require};
use crate::engine::receive::Incoming;
use crate::engine::{actions, transport};

/// The NIC reported something impossible, or has failed.
pub(super) struct Fault(pub(super) String);

impl From<tagwire_driver::Error> for Fault {
    #[cold]
    fn from(error: tagwire_driver::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<OutOfStep> for Fault {
    #[cold]
    fn from(_: OutOfStep) -> Self {
        Self("it reported something that its tag list cannot have done".into())
    }
}

#[inline(always)]
pub(super) fn dispatch(parts: &mut Parts, cqe: &RawCqe) -> Result<(), Fault> {
    let qpn = cqe.origin.qpn();
    if let Some(id) = parts.lower.transport.association_of(qpn) {
        if let Some((buffer, payload, route)) = cqe.as_received() {
            parts.lower.transport.check_buffer(buffer, payload.len)?;
            let counted = route == Route::Unexpected;
            if let Err(violation) = on_received(parts, id, buffer, payload, counted) {
                parts.receiver.on_dropped(counted);
                parts.lower.peers.blame(id, violation);
            }
            parts.lower.transport.repost(buffer);
            return Ok(());
        }
        if let Some(count) =
            cqe.as_sent().and_then(|counter| parts.lower.transport.ended_by(id, qpn, counter))
        {
            on_sent(parts, id, count?);
            return Ok(());
        }
    }
    dispatch_other(parts, &{ *cqe })
}

/// A message lies in a shared receive buffer.
#[inline(always)]
fn on_received(
    parts: &mut Parts,
    id: AssociationId,
    buffer: u16,
    payload: Payload,
    counted: bool,
) -> Result<(), Violation> {
    if !parts.lower.peers.is_ready(id) {
        on_early_message(parts, id)?;
    }
    let incoming = Incoming { from: id, buffer, counted };
    match Eager::parse(parts.lower.transport.buffer(buffer).load(0), payload) {
        Some(eager) => parts.receiver.on_eager(&mut parts.lower, incoming, eager),
        None => on_message(parts, incoming, payload),
    }
}

/// A message may show that the peer is ready. The application hears of its arrival first.
#[cold]
#[inline(never)]
fn on_early_message(parts: &mut Parts, id: AssociationId) -> Result<(), Violation> {
    (parts.lower.peers.on_early_message(id), actions::perform_all(parts)).0
}

#[inline(never)]
fn on_message(parts: &mut Parts, incoming: Incoming, payload: Payload) -> Result<(), Violation> {
    let (Parts { sender, receiver, rma, lower, .. }, from) = (&mut *parts, incoming.from);
    let control = match Message::parse(&lower.transport.buffer(incoming.buffer).load(0), payload)? {
        Message::Offer { tag, offer } => {
            return receiver.on_offer(lower, incoming, tag, offer);
        }
        Message::Head { tag, message } => {
            return receiver.on_head(lower, incoming, tag, message);
        }
        Message::Fin(offer) => return sender.on_fin(lower, from, offer),
        Message::Control(control) => control,
    };
    let (peer, is_question) = (lower.peers.peer_of(from), control.is_question());
    let is_early = is_question && lower.transport.has_too_many_replies(from);
    require(!is_early, "it asks again before it has been answered")?;
    lower.peers.note_use(from);
    match control {
        Control::Pull { offer, receive, capacity } => {
            sender.on_pull(lower, from, offer, receive, capacity)?
        }
        Control::Retracted { offer } => sender.on_retracted(lower, from, offer)?,
        Control::Ack => sender.on_ack(lower, from),
        Control::Data { receive, offset, total } => {
            let len = payload.len as usize - Control::LEN;
            receiver.on_data(lower, incoming, receive, (offset, len, total))?;
        }
        Control::Fragment(message) => {
            receiver.on_fragment(lower, incoming, (message, payload.len as usize - Control::LEN))?
        }
        Control::RemoteData { offer, data } => receiver.on_remote_data(lower, from, offer, data)?,
        Control::Retract { offer } => receiver.on_retract(lower, from, offer),
        // Messages are dealt with in order, so all that came before the question have been.
        Control::AckRequest => {
            lower.transport.send_control(from, &Control::Ack.encode(), WrContext::Reply)
        }
        Control::RmaRequest { qpn, psn } => rma.on_request(lower, peer, qpn, psn)?,
        Control::RmaReply { qpn } => rma.on_reply(lower, peer, qpn)?,
        Control::WriteNotify { data, len } => rma.on_write_notify(lower, peer, data, len)?,
        Control::Accessed { key, fetches, changes } => {
            rma.remote_counts().count(&mut lower.completions, key.into(), fetches, changes)
        }
        Control::NotifyAck => rma.on_notify_ack(lower, peer)?,
        Control::Credit { amount, answer } => lower.peers.on_credit(from, Grant { amount, answer }),
        Control::CreditRequest { len } => lower.peers.on_credit_request(from, len),
        Control::CreditRecall { share } => lower.peers.on_credit_recall(from, share),
        Control::CreditReturn { amount } => lower.peers.on_credit_return(from, amount)?,
        Control::Drain { why, step, count } => {
            // A connection that is evicted as soon as it is made still carries something.
            actions::pump(parts, from);
            parts.lower.peers.on_drain(from, (why, step, count))?;
            parts.sender.confirm(&mut parts.lower, from, 0);
        }
    }
    Ok(())
}

/// A connection's oldest `count` work requests have succeeded.
#[inline(never)]
fn on_sent(parts: &mut Parts, id: AssociationId, mut count: usize) {
    let lower = &mut parts.lower;
    while let Some(context) = lower.transport.retire(id, &mut count) {
        match context {
            WrContext::Send(send) => parts.sender.on_sent(lower, send),
            WrContext::LastPiece(send) => parts.sender.on_pushed(lower, send),
            WrContext::Offer(key) => lower.transport.on_offer_sent(key),
            WrContext::Read(receive) => parts.receiver.on_read(lower, receive, id),
            WrContext::Notice(transfer) => parts.rma.finish(lower, transfer, None),
            WrContext::Fence => parts.rma.on_messages_followed(lower, id),
            WrContext::Drain => lower.peers.on_drain_acknowledged(id),
            WrContext::None | WrContext::Reply | WrContext::Inject(_) | WrContext::Transfer(_) => {}
        }
    }
}

/// Handles all but the two commonest kinds of completion.
#[inline(never)]
fn dispatch_other(parts: &mut Parts, raw: &RawCqe) -> Result<(), Fault> {
    let cqe = Cqe::parse(raw).map_err(tagwire_driver::Error::from)?;
    let lower = &mut parts.lower;
    let peer = lower.transport.association_of(cqe.qpn).map(|id| lower.peers.peer_of(id));
    match (peer, cqe.outcome) {
        (Some(from), Outcome::Matched { slot, stage }) => {
            // A peer that has broken the protocol is still heard out, to free the slot.
            if !lower.peers.is_ready(from.association) {
                _ = on_early_message(parts, from.association);
            }
            on_error(parts, from, raw);
            parts.receiver.on_match(&mut parts.lower, from.association, slot, stage)?;
        }
        (Some(to), Outcome::Sent { counter, .. } | Outcome::SendFailed { counter, .. })
            if lower.transport.is_requester(to.association, cqe.qpn) =>
        {
            if parts.rma.on_completion(lower, to, counter, raw.error().map(|(why, _)| why))? {
                on_error(parts, to, raw);
            }
        }
        (Some(to), Outcome::SendFailed { counter, .. }) => {
            on_error(parts, to, raw);
            // The NIC's own requests, for rendezvous, are in no ring of ours.
            if let Some(count) = parts.lower.transport.ended_by(to.association, cqe.qpn, counter) {
                on_send_failed(parts, to.association, count?);
            }
        }
        (Some(from), Outcome::ReceiveFailed { counter, .. }) => {
            lower.transport.check_buffer(counter, 0)?;
            lower.transport.repost(counter);
            on_error(parts, from, raw);
        }
        (_, Outcome::ListDone { op, success, .. }) => {
            parts.receiver.on_list_done(lower, op, success)??
        }
        (None, Outcome::Sent { counter, .. }) if cqe.qpn == lower.transport.revocation_qpn() => {
            let send = lower.transport.on_revoked(counter)?;
            parts.sender.on_revoked(lower, send);
        }
        (None, outcome) if cqe.qpn == lower.transport.datagram_qpn() => {
            if let Some(datagram) = lower.transport.complete_datagram(outcome)? {
                actions::peers_now(parts).on_datagram(&datagram);
                actions::perform_all(parts);
            }
        }
        _ => {
            return Err(Fault(format!("it wrote a completion that nothing explains: {cqe:?}")));
        }
    }
    Ok(())
}

fn on_error(parts: &mut Parts, to: PeerRef, cqe: &RawCqe) {
    if let Some(cause) = transport::failure_in(cqe, to.peer) {
        parts.lower.peers.on_error(to.association, cause);
    }
}

/// Every failed request gets a completion, so those before it that got none have succeeded.
/// The operation that it was for fails with the connection.
fn on_send_failed(parts: &mut Parts, id: AssociationId, count: usize) {
    on_sent(parts, id, count - 1);
    if let Some(WrContext::Inject(context)) = parts.lower.transport.retire_failed(id) {
        parts.lower.peers.note_loss(id);
        parts.lower.completions.fail_inject(context, parts.lower.peers.error_of(id));
    }
}
