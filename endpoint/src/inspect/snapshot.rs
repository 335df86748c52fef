//! What one endpoint holds at one moment.

use serde::{Deserialize, Serialize};

use super::TagField;
use crate::{Address, Peer, PeerFailure, Stats};

/// What an endpoint waits for, and what waits for it. It prints as `tagwire inspect` shows it.
///
/// Ages leave out any time for which the process was stopped. They are right to about a tenth of a
/// second, unless background progress is off: then they count from the last poll before.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The endpoint's address.
    pub address: String,
    /// What [`crate::Builder::rank`] was given.
    pub rank: Option<u32>,
    /// Its NIC.
    pub device: String,
    /// What the bits of its tags mean, if that is known.
    pub tag_fields: Vec<TagField>,
    /// Why it accepts no operation, if it does not: it is closing, or its device has failed.
    pub refusal: Option<String>,
    /// The time since it last started a send or got a message.
    pub quiet_seconds: f64,
    /// Whether the program polls it or sleeps on it. If not, it computes or blocks elsewhere.
    pub is_waiting: bool,
    /// Its memory for messages that come before their receives. [`Stats::held_bytes`] is in use.
    pub budget_bytes: usize,
    /// Receives that have not completed, and probes that are awaited or repeated in vain.
    pub receives: Sample<PostedReceive>,
    /// Messages that no receive has taken, oldest first.
    pub messages: Sample<WaitingMessage>,
    /// Sends and one-sided operations that have not completed.
    pub sends: Sample<Outgoing>,
    /// The peers that it is in contact with.
    pub sessions: Sample<Session>,
    /// The last few peers that have left or failed, newest first.
    pub departures: Vec<Departure>,
    /// Its counters.
    pub counters: Stats,
}

/// The beginning of a list that may be long. Taking more would hold the endpoint up.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample<T> {
    /// The length of the whole list.
    pub total: usize,
    /// Up to 1,024 of its items, for each named context.
    pub items: Vec<T>,
}

impl<T> Sample<T> {
    const MOST: usize = 1024;

    pub(crate) fn of(total: usize, items: impl Iterator<Item = T>) -> Self {
        let items = Vec::from_iter(items.take(Self::MOST));
        // A count may include a few records that are not shown, such as fences.
        Self { total: if total < Self::MOST { items.len() } else { total }, items }
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.total += other.total;
        self.items.extend(other.items);
    }
}

impl<T> Default for Sample<T> {
    fn default() -> Self {
        Self { total: 0, items: Vec::new() }
    }
}

/// Another endpoint, as the one in a snapshot knows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Party {
    /// Its address.
    pub address: String,
    /// The IP address, MAC or LID of its port, unless that is emulated and on this host alone.
    pub location: Option<String>,
    /// Its rank, once the two have been connected, if it has one.
    pub rank: Option<u32>,
    /// See [`crate::Peer::index`].
    pub index: usize,
    /// See [`crate::Peer::context`].
    pub context: usize,
}

impl Party {
    pub(crate) fn new(peer: Peer, address: &Address, rank: Option<u32>) -> Self {
        let (index, context) = (peer.index(), peer.context());
        Self { address: address.to_string(), location: address.location(), rank, index, context }
    }
}

/// A receive that has not completed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PostedReceive {
    /// How far it has come.
    pub kind: ReceiveKind,
    /// Whom it waits for, unless anyone will do.
    pub peer: Option<Party>,
    /// The tag that it asks for, unless it is for untagged messages.
    pub tag: Option<u64>,
    /// The bits of a tag that it ignores.
    pub ignore: u64,
    /// The length of its buffer, unless it takes a message of any length.
    pub len: Option<usize>,
    /// The time since it was posted.
    pub age_seconds: f64,
    /// The named context that it is on.
    pub context: usize,
}

/// What a receive waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReceiveKind {
    /// A message.
    Posted,
    /// A message, which it will not take.
    Probe,
    /// The bytes of the message that it has matched.
    Matched,
}

/// A message that has come before its receive.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingMessage {
    /// Its sender.
    pub peer: Party,
    /// Its tag, if it has one.
    pub tag: Option<u64>,
    /// Its length.
    pub len: usize,
    /// Whether its bytes are still at the sender, which waits for the receive.
    pub is_at_sender: bool,
    /// The time since it came.
    pub age_seconds: f64,
    /// The named context that it has come to.
    pub context: usize,
}

/// A send or a one-sided operation that has not completed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outgoing {
    /// What it is.
    pub kind: OutgoingKind,
    /// Whom it is for.
    pub peer: Party,
    /// Its tag, if it is a message that has one.
    pub tag: Option<u64>,
    /// Its length.
    pub len: usize,
    /// The time since it was accepted.
    pub age_seconds: f64,
    /// What has to happen next.
    pub waits_for: Wait,
}

/// A sort of operation on a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OutgoingKind {
    /// A send or an inject.
    Send,
    /// A one-sided read.
    Read,
    /// A one-sided write.
    Write,
    /// An atomic operation.
    Atomic,
    /// A fence or a flush.
    Fence,
}

/// What an operation on a peer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wait {
    /// A connection, which needs the peer's process to run.
    Connection,
    /// The peer's answer on whether it has room for the message.
    Credit,
    /// Room in the NIC's send queue.
    SendQueue,
    /// The end of all that came before a fence.
    Fence,
    /// The peer's program, to post a receive that fits.
    Receive,
    /// The peer's NIC, to acknowledge the bytes.
    Acknowledgement,
    /// The peer's endpoint, to confirm the message.
    Confirmation,
    /// The peer's program, to read the notices of earlier writes.
    Notices,
    /// Our own NIC, to revoke the key by which the peer has read the message.
    Revocation,
}

/// The contact with one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Session {
    /// The peer.
    pub peer: Party,
    /// How its connection stands.
    pub state: SessionState,
    /// For how long it has left our questions unanswered, if it has.
    pub silent_seconds: Option<f64>,
    /// How many operations wait for it.
    pub awaited_by: usize,
    /// Whether a probe has looked for its messages in vain within the last second.
    pub is_probed: bool,
    /// The bytes that we may send it without waiting for its receives.
    pub send_credit: usize,
    /// The bytes that it may send us so.
    pub granted_credit: usize,
    /// What its waiting messages take of our budget.
    pub held_bytes: usize,
    /// Whether its budget was full when we last asked it for credit.
    pub is_denied_credit: bool,
    /// Whether ours was when it last asked.
    pub denies_credit: bool,
}

/// How the connection to a peer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SessionState {
    /// There is none, and none is needed now.
    Idle,
    /// It is being made.
    Connecting,
    /// It carries messages.
    Connected,
    /// It is being taken down.
    Disconnecting,
    /// The peer has failed, and its operations are about to.
    Failing,
}

/// A peer that has left or failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Departure {
    /// The peer.
    pub peer: Party,
    /// What became of it.
    pub cause: PeerFailure,
    /// The time since then.
    pub age_seconds: f64,
}
