//! A receive and a waiting message that were probably meant for each other.

use super::LASTING;
use crate::inspect::{Party, PostedReceive, ReceiveKind, Snapshot, WaitingMessage};

/// Tags with no known fields are near if they are this far apart at most, or differ in two bits.
const NEAR_NUMBERS: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Closeness {
    /// The sender is right, and the rest nearly so.
    Near,
    /// Only the sender differs, as it also does in a right program that takes senders in turn.
    OtherSender,
    /// One other thing differs, as it often does in a program that is right.
    Distant,
}

/// The first such pair, and what differs. It passes over receives whose source `is_halted`.
pub(super) fn find(
    snapshot: &Snapshot,
    wanted: Closeness,
    is_halted: impl Fn(&Party) -> bool,
) -> Option<(&PostedReceive, &WaitingMessage, String)> {
    let mut receives = snapshot.receives.items.iter().filter(|receive| {
        let has_lasted = receive.kind != ReceiveKind::Matched && receive.age_seconds >= LASTING;
        has_lasted && !receive.peer.as_ref().is_some_and(&is_halted)
    });
    receives.find_map(|receive| {
        let mut messages = snapshot.messages.items.iter().filter(|it| it.age_seconds >= LASTING);
        messages.find_map(|message| {
            let (_, what) = compare(snapshot, receive, message).filter(|it| it.0 == wanted)?;
            Some((receive, message, format!("they differ only in the {what}")))
        })
    })
}

/// The one thing in which the two differ, if there is just one.
fn compare<'a>(
    snapshot: &'a Snapshot,
    receive: &PostedReceive,
    message: &WaitingMessage,
) -> Option<(Closeness, &'a str)> {
    let is_other = |peer: &Party| {
        (&peer.address, peer.context) != (&message.peer.address, message.peer.context)
    };
    let is_from_other = receive.peer.as_ref().is_some_and(is_other);
    let (wanted, sent) = match (receive.tag, message.tag) {
        (Some(wanted), Some(sent)) => (wanted & !receive.ignore, sent & !receive.ignore),
        (None, None) => (0, 0),
        _ => return None,
    };
    let bits = wanted ^ sent;
    match (is_from_other, receive.context != message.context, bits) {
        (true, false, 0) => Some((Closeness::OtherSender, "sender")),
        (false, true, 0) => Some((Closeness::Near, "named context")),
        (false, false, 1..) if snapshot.tag_fields.is_empty() => {
            let is_near = bits.count_ones() <= 2 || wanted.abs_diff(sent) <= NEAR_NUMBERS;
            Some((if is_near { Closeness::Near } else { Closeness::Distant }, "tag"))
        }
        (false, false, 1..) => {
            let field = snapshot.tag_fields.iter().find(|field| bits & !field.mask() == 0)?;
            let closeness =
                if field.sets_apart(bits) { Closeness::Distant } else { Closeness::Near };
            Some((closeness, field.name()))
        }
        _ => None,
    }
}
