//! Doing what `peers` asks for, and telling every part when a connection begins or ends.

use tagwire_hal::Device;
use zerocopy::IntoBytes;

use crate::engine::handles::{AssociationId, WrContext};
use crate::engine::index::Key as By;
use crate::engine::lower::Lower;
use crate::engine::parts::Parts;
use crate::engine::peers::{Action, Aftermath, PeerRef, Peers, Readiness, Unfinished};
use crate::engine::protocol::Terms;
use crate::engine::transport::{JobDone, RemoteEnd};
use crate::{Error, Peer, PeerFailure};

/// `peers`, for an event that may set a deadline.
pub(super) fn peers_now(parts: &mut Parts) -> &mut Peers {
    parts.lower.peers.set_time(parts.nic.device().now());
    &mut parts.lower.peers
}

pub(super) fn perform_all(parts: &mut Parts) {
    while let Some(action) = parts.lower.peers.poll_action() {
        perform(parts, action);
    }
}

fn perform(parts: &mut Parts, action: Action) {
    let Lower { transport, completions, .. } = &mut parts.lower;
    match action {
        Action::Begin(id) => {
            transport.add_association(id);
            completions.add_association(id);
            parts.sender.add_association(id);
            parts.receiver.add_association(id);
            parts.rma.add_association(id);
        }
        Action::SendHello { to, hello } => {
            transport.send_datagram(to.port(), to.qpn(), hello.as_bytes())
        }
        Action::Create(id) => {
            transport.open(id).unwrap_or_else(|error| on_unconnectable(parts, id, &error));
        }
        Action::Connect { id, address, remote, psn } => {
            let Terms { mtu, log_reads_served, sending_qpn, receiving_qpn, .. } = remote;
            let (port, qpns) = (address.port(), [sending_qpn.get(), receiving_qpn.get()]);
            let end = RemoteEnd { port, qpns, mtu, log_reads_served, psn: remote.psn.get() };
            transport.connect(id, &end, psn);
        }
        Action::Announce(peer) => {
            tagwire_hal::debug!("peer {} has arrived", peer.index());
            completions.report_peer(peer, None);
        }
        Action::Resume(id) => transport.schedule(id),
        Action::Send(id, control, context) => {
            transport.send_control(id, &control.encode(), context)
        }
        Action::Keepalive(id) => transport.keep_alive(id),
        Action::TearDown(id) => transport.destroy(id),
    }
}

/// Posts what waits for a peer, with one doorbell, or asks for a connection to post it on.
pub(super) fn pump(parts: &mut Parts, id: AssociationId) {
    let Parts { sender, rma, lower, .. } = parts;
    match lower.peers.readiness(id) {
        Readiness::Ready => {
            lower.peers.note_use(id);
            lower.peers.top_up(id);
            lower.transport.empty_outbox(id);
            lower.transport.post_pending(id);
            rma.pump(lower, lower.peers.peer_of(id));
            sender.pump(lower, id);
            if sender.is_at_fence(id) && rma.try_lift_fence(lower, id) {
                sender.lift_fence(lower, id);
                lower.transport.schedule(id);
            }
        }
        Readiness::Draining => {
            lower.transport.post_pending(id);
            rma.pump(lower, lower.peers.peer_of(id));
            let business = lower.transport.has_outbox(id) || rma.has_notices(id);
            lower.peers.advance_drain(id, Unfinished { transfers: rma.has_work(id), business });
        }
        Readiness::Unconnected => {
            if sender.has_work(id) || rma.has_work(id) || lower.transport.has_outbox(id) {
                peers_now(parts).want_connection(id);
            }
            return;
        }
        Readiness::Unusable => return,
    }
    lower.transport.ring(id);
}

fn on_unconnectable(parts: &mut Parts, id: AssociationId, error: &tagwire_driver::Error) {
    let peer = parts.lower.peers.peer_of(id).peer.index();
    tagwire_hal::warn!("could not connect to peer {peer}: {error}");
    parts.lower.peers.on_unconnectable(id);
}

/// A connection's queue pairs are gone, or an association that had none has failed.
fn on_destroyed(parts: &mut Parts, PeerRef { peer, association: id }: PeerRef) {
    // No action may outlast the connection that it names.
    perform_all(parts);
    let lower = &mut parts.lower;
    let unfinished = lower.transport.release(id);
    let Aftermath { is_drained, is_released, failure } = lower.peers.on_destroyed(id);
    parts.rma.on_disconnected(id, is_released);
    if is_drained {
        parts.sender.on_drained(lower, id);
    }
    if is_released {
        let error = parts.lower.peers.peer_error(id, peer, PeerFailure::Removed);
        report_departure(parts, id, peer, &error);
    }
    if let Some(cause) = failure {
        end_association(parts, id, cause, &unfinished);
    }
    if !parts.has_failed {
        parts.receiver.settle(&mut parts.lower);
    }
}

/// Fails all that depends on an association, and the work requests that it left `unfinished`.
/// If its peer still has keys, it has them revoked, and is called again after that.
fn end_association(
    parts: &mut Parts,
    id: AssociationId,
    cause: PeerFailure,
    unfinished: &[WrContext],
) {
    let (error, lower) = (parts.lower.peers.error(id, cause), &mut parts.lower);
    for &request in unfinished {
        if let WrContext::Inject(context) = request {
            lower.peers.note_loss(id);
            lower.completions.fail_inject(context, error.clone());
        }
    }
    if lower.peers.is_awaited(id) && !parts.has_failed && parts.sender.recall_keys(lower, id) {
        return;
    }
    if lower.peers.is_awaited(id) {
        lower.peers.note_loss(id);
        parts.receiver.fail_all(lower, id, &error);
        parts.sender.fail_all(lower, id, &error);
        parts.rma.fail_all(lower, id, &error);
    }
    parts.receiver.abandon_fragments(&mut lower.peers, id);
    lower.peers.end(id, cause);
    report_departure(parts, id, parts.lower.peers.peer_of(id).peer, &error);
    retire(parts, id);
}

/// Frees an association that has ended, unless something still names it. Its offers are lost,
/// but stay as failures while a whole message could otherwise be received in their place.
pub(super) fn retire(parts: &mut Parts, id: AssociationId) {
    let Lower { peers, completions, .. } = &mut parts.lower;
    if !peers.has_whole_messages(id) {
        parts.receiver.drop_offers(peers, id);
    }
    peers.retire(id, completions.has_unread_of(id));
}

pub(super) fn report_departure(parts: &mut Parts, id: AssociationId, peer: Peer, why: &Error) {
    if parts.lower.peers.take_arrival(id) {
        tagwire_hal::debug!("{why}");
        parts.lower.completions.report_peer(peer, Some(why));
    }
}

pub(super) fn part_from(parts: &mut Parts, id: AssociationId, error: &Error) {
    if parts.lower.peers.is_live(id) && parts.lower.peers.is_awaited(id) {
        parts.receiver.withdraw_all(&mut parts.lower, Some(By::Association(id)), |_| true, error);
    }
    parts.lower.peers.advance_parting(id);
}

/// Firmware has finished a job for a connection, whose port has this `mtu`.
pub(super) fn on_job_done(parts: &mut Parts, id: AssociationId, done: JobDone, mtu: u8) {
    let (peer, lower) = (peers_now(parts).peer_of(id), &mut parts.lower);
    match done {
        JobDone::Created(Ok(qpns)) => {
            let [sending_qpn, receiving_qpn] = qpns.map(Into::into);
            let terms = Terms {
                mtu,
                log_reads_served: parts.nic.capabilities().log_reads_served,
                psn: lower.transport.first_psn().into(),
                sending_qpn,
                receiving_qpn,
                ..Terms::default()
            };
            lower.peers.on_created(id, terms);
        }
        JobDone::Connected(Ok(())) => lower.peers.on_connected(id),
        JobDone::Created(Err(error)) | JobDone::Connected(Err(error)) => {
            on_unconnectable(parts, id, &error);
        }
        JobDone::RequesterCreated(qpn) => {
            parts.rma.on_requester_created(lower, peer, qpn.map_err(Error::device))
        }
        JobDone::RequesterConnected(outcome) => {
            parts.rma.on_requester_connected(lower, peer, outcome.map_err(Error::device))
        }
        JobDone::ResponderCreated(qpn) => {
            parts.rma.on_responder_created(lower, peer, qpn.map_err(Error::device))
        }
        JobDone::Destroyed => on_destroyed(parts, peer),
    }
}
