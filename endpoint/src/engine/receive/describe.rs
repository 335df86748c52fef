//! What a snapshot shows of receives and of waiting messages.

use tagwire_matching::{Label, Pattern};

use super::record::{Receive, Role};
use super::unexpected::Unexpected;
use crate::Selector;
use crate::engine::peers::Peers;
use crate::inspect::{PostedReceive, ReceiveKind, WaitingMessage};

/// A receive that has no message yet.
pub(super) fn posted(
    receive: &Receive,
    pattern: Pattern,
    max_tag: u64,
    peers: &Peers,
) -> PostedReceive {
    PostedReceive {
        kind: if receive.role == Role::Probe { ReceiveKind::Probe } else { ReceiveKind::Posted },
        tag: pattern.is_tagged().then_some(pattern.tag()),
        // The bits that tags do not have are ignored too, but not by the user's choice.
        ignore: !pattern.mask() & max_tag,
        ..matched(receive, peers)
    }
}

/// A loop of probes that has lasted for `age_seconds`.
pub(super) fn polled(
    (selector, age_seconds): (Selector, f64),
    max_tag: u64,
    peers: &Peers,
) -> Option<PostedReceive> {
    let pattern = selector.pattern(max_tag).ok()?;
    let peer = match selector.source {
        Some(source) => Some(peers.party_of(source)?),
        None => None,
    };
    Some(PostedReceive {
        kind: ReceiveKind::Probe,
        peer,
        tag: pattern.is_tagged().then_some(pattern.tag()),
        ignore: !pattern.mask() & max_tag,
        len: None,
        age_seconds,
        context: peers.context(),
    })
}

/// One that waits for the payload of its message.
pub(super) fn matched(receive: &Receive, peers: &Peers) -> PostedReceive {
    let has_buffer = receive.role != Role::Probe && !receive.loan.buffer.is_unsized();
    PostedReceive {
        kind: ReceiveKind::Matched,
        peer: receive.waits_for.map(|source| peers.party(source)),
        tag: receive.message.tagged.then_some(receive.message.tag),
        ignore: 0,
        len: has_buffer.then(|| receive.loan.buffer.size()),
        age_seconds: receive.began.age(peers.stamp()),
        context: peers.context(),
    }
}

pub(super) fn waiting((label, message): &(Label, Unexpected), peers: &Peers) -> WaitingMessage {
    WaitingMessage {
        peer: peers.party(message.sender()),
        tag: (label.source & Label::UNTAGGED == 0).then_some(label.tag),
        len: message.len(),
        is_at_sender: message.is_at_sender(),
        age_seconds: message.arrived().age(peers.stamp()),
        context: peers.context(),
    }
}
