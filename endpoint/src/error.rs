//! What can go wrong. Each message names the cause and the remedy.

use std::fmt;
use std::sync::Arc;

use crate::{Address, Buffer, Envelope, MAX_INJECT, MAX_TAG, NameError, Peer};

/// Why a call or an operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
// A whole word, so that a completion is copied in aligned pieces.
#[repr(u64)]
pub enum Error {
    /// A limit is reached. Nothing has changed, and the call can be made again.
    #[error("try again: {0}")]
    TryAgain(Limit),

    /// The message was longer than the buffer, which holds its beginning.
    #[error(
        "a message of {} bytes was cut to the {capacity} that its buffer holds; post a larger \
         buffer, or probe for the length first",
        message.len
    )]
    #[non_exhaustive]
    Truncated {
        /// The message, with its full length.
        message: Envelope,
        /// The buffer's length.
        capacity: usize,
    },

    /// The receive was cancelled before it had a message, or the send before it had a receive.
    #[error("the operation was cancelled")]
    Cancelled,

    /// The peer cannot be reached until [`crate::Context::reconnect`]. Other peers are not affected.
    #[error("{} {cause}", name_of(*peer, *rank, location.as_deref()))]
    #[non_exhaustive]
    Peer {
        /// The peer.
        peer: Peer,
        /// What became of it.
        cause: PeerFailure,
        /// What its [`crate::Builder::rank`] was given, if the two have been connected.
        rank: Option<u32>,
        /// Where to look for it. See [`crate::inspect::Party::location`].
        location: Option<Arc<str>>,
    },

    /// The [`Peer`] is not one of this endpoint's, or is stale.
    #[error(
        "this endpoint has no such peer: it was removed, has left without having been inserted, \
         or is another endpoint's; insert its address"
    )]
    UnknownPeer,

    /// A tag is above [`MAX_TAG`], and the endpoint was not opened for wide ones.
    #[error(
        "the tag {0:#x} is too wide; tags go up to {MAX_TAG:#x}, unless all endpoints are opened \
         with `Builder::wide_tags`"
    )]
    TagTooWide(u64),

    /// An inject is longer than [`MAX_INJECT`].
    #[error("{0} bytes are too many to inject; use `send` for more than {MAX_INJECT}")]
    TooLongToInject(usize),

    /// Stopped peers have held all connections up to the hard cap for the connect timeout.
    #[error(
        "the endpoint has its hard cap of {0} connections, and stopped peers do not give theirs \
         up; let them run, disconnect from them, or raise `Builder::connections`"
    )]
    TooManyConnections(usize),

    /// The endpoint knows as many peers as it can number.
    #[error("the endpoint knows its limit of 16,777,216 peers; open another for the rest")]
    TooManyPeers,

    /// The call cannot be made with these arguments. The text says why.
    #[error("{0}")]
    Invalid(&'static str),

    /// The peer's NIC refused a read, a write or an atomic operation.
    #[error(
        "peer {} refused the access: the key is revoked or is not its own, or its region lacks \
         those bytes or that right; ask the peer for the key and the length again",
        .0.index()
    )]
    AccessDenied(Peer),

    /// An atomic operation has failed after it was sent. Each of its numbers was changed once or
    /// not at all, and it is never sent again. So do writes whose order a repeat could break.
    #[error(
        "an atomic operation or a write on peer {} may or may not have been applied: its connection failed, \
         or an access in flight with it was refused; read what is there before you repeat it",
        .0.index()
    )]
    InDoubt(Peer),

    /// A task's callback panicked.
    #[error("the task panicked; see the message that the panic printed")]
    TaskPanicked,

    /// A task failed with an error of its own.
    #[error("{0}")]
    Task(Arc<dyn std::error::Error + Send + Sync>),

    /// The endpoint has closed.
    #[error("the endpoint has closed; finish with its contexts and futures before closing it")]
    Closed,

    /// When the endpoint closed, this many messages were not known to have arrived.
    #[error(
        "{0} messages had not been delivered when the endpoint closed; their peers had failed, \
         or did not post receives in time"
    )]
    Undelivered(u64),

    /// An address cannot be used.
    #[error(transparent)]
    Address(#[from] AddressError),

    /// A name cannot be listened on, or leads to no endpoint.
    #[error(transparent)]
    Name(#[from] NameError),

    /// A setting has a value that it does not accept.
    #[error(transparent)]
    Setting(#[from] SettingError),

    /// The device could not be opened, could not be given memory, or has failed.
    #[error(transparent)]
    Device(DeviceError),
}

/// A bare index would be taken for a rank, and leads to no host.
fn name_of(peer: Peer, rank: Option<u32>, location: Option<&str>) -> String {
    let rank = rank.map_or(String::new(), |rank| format!(" (rank {rank})"));
    let location = location.map_or(String::new(), |location| format!(" at {location}"));
    format!("peer {}{rank}{location}", peer.index())
}

/// The limit behind [`Error::TryAgain`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Limit {
    /// See [`crate::Builder::send_limit`].
    #[error("this peer has its limit of sends; read a completion first")]
    Sends,
    /// See [`crate::Builder::receive_limit`].
    #[error("this context has its limit of receives; read a completion first")]
    Receives,
    /// 65,536 injected messages are waiting at the sender for this peer to take them.
    #[error("65,536 injected messages wait for this peer; poll until it has received some")]
    Injects,
}

/// What became of a peer.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PeerFailure {
    /// It had no connection, and was silent for the connect timeout.
    #[error(
        "never answered: its process is stopped, or has ended and its address is stale; check \
         that it runs and swap addresses again, or raise TAGWIRE_CONNECT_TIMEOUT"
    )]
    NoAnswer,
    /// Another endpoint answers where the address points.
    #[error("has a stale address: a newer endpoint has taken its place; swap addresses again")]
    Stale,
    /// It could not make a connection, or has given up on this endpoint.
    #[error(
        "refused the connection: it is out of locked memory, or has given up on this endpoint and \
         has to reconnect too; see its log"
    )]
    Refused,
    /// This endpoint's own NIC would not connect to it.
    #[error("cannot be reached: this endpoint's own NIC refused to connect to it; see the log")]
    Unconnectable,
    /// Its endpoint has fewer named contexts.
    #[error(
        "has no such named context; open it with more by `Builder::named_contexts`, or name a \
         lower one"
    )]
    NoSuchContext,
    /// One side has 64-bit tags, and the other 56-bit ones.
    #[error("has tags of another width; give all endpoints the same `Builder::wide_tags`")]
    TagWidth,
    /// It closed its endpoint.
    #[error("has closed its endpoint; finish all exchanges with a peer before it closes")]
    Closed,
    /// Its NIC stopped acknowledging.
    #[error("has stopped acknowledging: its process has died or its link is down; check its host")]
    Lost,
    /// It sent something that the protocol does not allow, or either NIC refused a request.
    #[error(
        "broke the protocol; see both sides' logs, and check that they run one release of tagwire"
    )]
    Protocol,
    /// One side has called [`crate::Context::disconnect`], or the peer has given up on this one.
    #[error(
        "is disconnected: one side has asked for that, or has given up on the other; reconnect"
    )]
    Disconnected,
    /// One side has called [`crate::Endpoint::remove`]. That is no failure, and does not stick.
    #[error("was removed, or has removed this endpoint; insert its address to talk to it again")]
    Removed,
}

/// Why an address cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// Its length or checksum is wrong.
    #[error(
        "the address is damaged; pass on all 32 bytes (or 64 hex digits) of the peer's address \
         unchanged, or give its name as HOST:PORT"
    )]
    Damaged,
    /// It looks like a name, and is none.
    #[error(
        "the name is not HOST:PORT; write it as node1:7471, 10.0.0.1:7471, [::1]:7471, or 7471 for \
         this host, with a port of at most 65535"
    )]
    BadName,
    /// Its host had to be looked up at once, and was not found. See [`crate::HostPort`].
    #[error("the name's host cannot be found; check its spelling, or give an IP address")]
    UnknownHost,
    /// It comes from a release with another protocol.
    #[error("the address is from a release with another protocol; run one release everywhere")]
    OtherRelease,
    /// It is an emulated NIC's that ours cannot reach.
    #[error(
        "the address is that of an emulated NIC on another host, in another network namespace or \
         of another user; to reach it, give both sides `--device emu:net=INTERFACE` or \
         TAGWIRE_DEVICE=emu:net=INTERFACE, such as net=eth0"
    )]
    OtherEmulator,
    /// It is a card's, and this endpoint is on the emulator.
    #[error(
        "the address is that of a card, and this endpoint is on the emulator; bind a card to \
         vfio-pci and name it in TAGWIRE_DEVICE, or run both sides on the emulator"
    )]
    CardFromEmulator,
    /// It is an emulated NIC's, and this endpoint is on a card.
    #[error(
        "the address is that of an emulated NIC, and this endpoint is on a card; give the peer a \
         card in its TAGWIRE_DEVICE, or run both sides on the emulator"
    )]
    EmulatorFromCard,
    /// It is on another InfiniBand subnet.
    #[error(
        "the address is on another InfiniBand subnet; use ports that one subnet manager serves"
    )]
    OtherSubnet,
    /// One of the two ports is InfiniBand, and the other Ethernet.
    #[error(
        "one end's port is InfiniBand and the other's is Ethernet; `tagwire info` shows each link \
         type, so choose ports of one type in TAGWIRE_DEVICE; with emulated NICs, give both or \
         neither `emu:net=INTERFACE`"
    )]
    OtherLinkLayer,
    /// Only one of the two Ethernet ports has an IPv4 address.
    #[error(
        "one end has an IPv4 address and the other only a link-local one; set TAGWIRE_IP at both \
         ends, or at neither"
    )]
    OtherIpVersion,
}

/// A setting's value is not one that it accepts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting} cannot be {explanation}")]
pub struct SettingError {
    setting: &'static str,
    explanation: Box<str>,
}

impl SettingError {
    pub(crate) fn new(setting: &'static str, value: &str, accepts: &str) -> Self {
        Self { setting, explanation: format!("{value:?}; it accepts {accepts}").into() }
    }

    /// The same mistake, in the setting that is called `setting`.
    pub(crate) fn of(self, setting: &'static str) -> Self {
        Self { setting, ..self }
    }
}

/// A failure of the device. Its message says what to do.
#[derive(Clone, Debug)]
pub struct DeviceError(Arc<dyn std::error::Error + Send + Sync>);

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for DeviceError {}

impl Error {
    #[cold]
    #[inline(never)]
    pub(crate) fn boxed(self) -> Box<Self> {
        Box::new(self)
    }

    #[cold]
    pub(crate) fn of_peer(
        peer: Peer,
        address: &Address,
        rank: Option<u32>,
        cause: PeerFailure,
    ) -> Self {
        Self::Peer { peer, cause, rank, location: address.location().map(Arc::from) }
    }

    #[cold]
    pub(crate) fn locked_out(cause: tagwire_hal::LockError) -> Self {
        Self::Invalid(cause.explain())
    }

    pub(crate) fn device(cause: impl Into<tagwire_driver::Error>) -> Self {
        Self::Device(DeviceError(Arc::new(cause.into())))
    }
}

/// An operation that was not accepted, and its buffer.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why.
    pub error: Error,
    /// The buffer, with its bytes unchanged. If it was to be written and shared them, it is a copy.
    pub buffer: Buffer,
}

/// For an operation that has no buffer.
impl From<Error> for Rejected {
    fn from(error: Error) -> Self {
        Self { error, buffer: Buffer::default() }
    }
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}
