//! The values that describe messages and operations.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use tagwire_matching::{Label, Pattern};

use crate::{Buffer, Error, MAX_NAMED_CONTEXTS, Number, Plain};

/// Another endpoint, or one of its named contexts, as one endpoint knows it.
///
/// Once its endpoint has been removed or forgotten it is stale: calls refuse it, and it differs
/// from whoever gets its [`Peer::index`] next.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The index, and above it the context.
    bits: u32,
    /// Which occupant of the index it is, or [`Peer::PRESENT`].
    generation: u32,
}

impl Peer {
    const INDEX_BITS: u32 = 24;
    const PRESENT: u32 = 0;
    pub(crate) const MAX_INDEXES: usize = 1 << Self::INDEX_BITS;
    /// Stands where there is no message.
    pub(crate) const NOBODY: Self = Self { bits: !Label::UNTAGGED, generation: Self::PRESENT };

    /// Endpoints are numbered from 0 as they become known, by being inserted or by sending. The
    /// number of one that was removed or forgotten is used again.
    #[inline]
    pub fn index(self) -> usize {
        self.bits as usize % Self::MAX_INDEXES
    }

    /// Whichever peer has this [`Peer::index`] at the time of each call, if any endpoint could
    /// have one. It is equal to every peer with that index and context.
    #[inline]
    pub fn from_index(index: usize) -> Option<Self> {
        (index < Self::MAX_INDEXES).then_some(Self::new(index as u32, Self::PRESENT))
    }

    /// Which of its endpoint's named contexts this is. It is 0 unless [`Peer::at`] chose another.
    pub fn context(self) -> usize {
        self.bits as usize >> Self::INDEX_BITS
    }

    /// The named context number `context` of the same endpoint.
    ///
    /// # Panics
    /// Unless `context` is below [`MAX_NAMED_CONTEXTS`].
    #[must_use]
    pub fn at(self, context: usize) -> Self {
        assert!(context < MAX_NAMED_CONTEXTS, "no endpoint has a named context {context}");
        Self { bits: (context << Self::INDEX_BITS | self.index()) as u32, ..self }
    }

    #[inline]
    pub(crate) const fn new(index: u32, generation: u32) -> Self {
        Self { bits: index, generation }
    }

    /// What the matcher knows it by. No two occupants of an index are in the matcher at once.
    #[inline]
    pub(crate) fn source(self) -> u32 {
        self.bits
    }

    /// Whether this means `known`, which came from the address table.
    #[inline]
    pub(crate) fn means(self, known: Self) -> bool {
        self.bits == known.bits && [known.generation, Self::PRESENT].contains(&self.generation)
    }
}

impl Ord for Peer {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        match self.means(*other) || other.means(*self) {
            true => Ordering::Equal,
            false => (self.bits, self.generation).cmp(&(other.bits, other.generation)),
        }
    }
}

impl PartialOrd for Peer {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Peer {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits.hash(state);
    }
}

/// What a message is sent under. A `u64` is a plain tag.
///
/// ```
/// let header = tagwire::Header::tag(7).data(42).synchronous();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Header {
    pub(crate) tag: u64,
    /// Zero unless `has_data`.
    pub(crate) data: u64,
    pub(crate) has_data: bool,
    pub(crate) tagged: bool,
    pub(crate) synchronous: bool,
    pub(crate) confirmed: bool,
    pub(crate) buffered: bool,
    pub(crate) more: bool,
}

impl Header {
    /// A message with this tag.
    pub const fn tag(tag: u64) -> Self {
        let [has_data, synchronous, confirmed, buffered, more] = [false; _];
        Self { tag, data: 0, has_data, tagged: true, synchronous, confirmed, buffered, more }
    }

    /// A message for the oldest receive of [`Selector::untagged`].
    pub const fn untagged() -> Self {
        Self { tagged: false, ..Self::tag(0) }
    }

    /// Adds 32 bits that the receiver finds in [`Envelope::data`], also when it probes.
    pub const fn data(self, data: u32) -> Self {
        self.wide_data(data as u64)
    }

    /// Like [`Header::data`], with 64 bits for [`Envelope::wide_data`].
    ///
    /// If the upper half is from `0xa7c3_5e10` to `0xa7c3_5e18`, the message is delivered as any
    /// other, but its send completes only once a receive has taken it.
    pub const fn wide_data(self, data: u64) -> Self {
        Self { data, has_data: true, ..self }
    }

    /// Has the send complete only once a receive has taken its message.
    pub const fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }

    /// Has the send complete only once the peer's endpoint, and not just its NIC, has the message.
    /// A receive that was posted in time then holds the bytes. It costs a round trip.
    pub const fn confirmed(self) -> Self {
        Self { confirmed: true, ..self }
    }

    /// Lets a send below 64 KiB complete as soon as its bytes have been copied, as an MPI's does. If it
    /// fails after that, it has a second completion, like a failed [`crate::Context::inject`].
    /// One that cannot start at once is an ordinary send, and may wait for its receive.
    /// It means nothing for a send that is synchronous or confirmed.
    pub const fn buffered(self) -> Self {
        Self { buffered: true, ..self }
    }

    /// Says that another message follows at once, so that this one may wait for its doorbell. It
    /// starts with the next accepted message that does not say so, or the next poll. See [`crate::Batch`].
    pub const fn more(self) -> Self {
        Self { more: true, ..self }
    }

    #[inline]
    pub(crate) fn envelope(self, peer: Peer, len: usize) -> Envelope {
        let (data, data_high) =
            (self.has_data.then_some(self.data as u32), (self.data >> 32) as u32);
        Envelope { peer, tag: self.tag, len, data, data_high, tagged: self.tagged }
    }
}

impl From<u64> for Header {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// Which messages a receive or a probe is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    tag: u64,
    ignore: u64,
    pub(crate) source: Option<Peer>,
    pub(crate) tagged: bool,
    pub(crate) passive: bool,
}

impl Selector {
    /// Messages with this tag, from anyone.
    pub const fn tag(tag: u64) -> Self {
        Self { tag, ignore: 0, source: None, tagged: true, passive: false }
    }

    /// All tagged messages.
    pub const fn any() -> Self {
        Self::tag(0).ignore(u64::MAX)
    }

    /// All untagged messages.
    pub const fn untagged() -> Self {
        Self { tagged: false, ..Self::any() }
    }

    /// Lets the tag differ in the bits that are set in `mask`.
    #[must_use]
    pub const fn ignore(self, mask: u64) -> Self {
        Self { ignore: mask, ..self }
    }

    /// Only messages from `peer`.
    #[must_use]
    pub const fn from(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }

    /// Has a probe or a claim that is not awaited make no contact with its source. It then costs no
    /// handshake, but cannot tell that a peer died before it first spoke.
    #[must_use]
    pub const fn passive(self) -> Self {
        Self { passive: true, ..self }
    }

    #[inline]
    pub(crate) fn pattern(&self, max_tag: u64) -> Result<Pattern, Box<Error>> {
        if self.tag & !self.ignore > max_tag {
            return Err(Error::TagTooWide(self.tag).boxed());
        }
        let source = self.source.map(Peer::source);
        Ok(match self.tagged {
            true => Pattern::new(self.tag, self.ignore | !max_tag, source),
            false => Pattern::untagged(source),
        })
    }
}

/// A message, apart from its bytes.
///
/// For a one-sided transfer only `peer`, `len` and `data` have a meaning, and for a task or a
/// [`Kind::Release`] only `len`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Who sent it, or for a send whom it went to.
    pub peer: Peer,
    /// The sender's tag, or 0 if it is untagged.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// What the sender gave to [`Header::data`], or the lower half of [`Envelope::wide_data`].
    pub data: Option<u32>,
    /// The upper half, or 0.
    pub(crate) data_high: u32,
    /// Whether it has a tag.
    pub tagged: bool,
}

impl Envelope {
    /// Stands for no message.
    pub(crate) const BLANK: Self =
        Self { peer: Peer::NOBODY, tag: 0, len: 0, data: None, data_high: 0, tagged: false };

    #[inline]
    pub(crate) fn new(peer: Peer, label: Label, len: usize, data: Option<u64>) -> Self {
        let tagged = label.source & Label::UNTAGGED == 0;
        Self { peer, tag: label.tag, len, tagged, ..Self::BLANK }.with_data(data)
    }

    /// What the sender gave to [`Header::wide_data`], or to [`Header::data`].
    #[inline]
    pub fn wide_data(&self) -> Option<u64> {
        self.data.map(|low| u64::from(self.data_high) << 32 | u64::from(low))
    }

    #[inline]
    pub(crate) fn with_data(self, data: Option<u64>) -> Self {
        let data_high = data.map_or(0, |data| (data >> 32) as u32);
        Self { data: data.map(|data| data as u32), data_high, ..self }
    }
}

/// A posted receive, for [`crate::Context::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub(crate) index: u32,
    /// Tells it from a later receive with the same index, and from those of other domains.
    pub(crate) serial: u64,
}

/// What sort of operation has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// A receive, or one message in a buffer of [`crate::Context::receive_many`].
    Receive,
    /// A buffer of [`crate::Context::receive_many`] has had its last message.
    Release,
    /// A one-sided read.
    Read,
    /// A one-sided write.
    Write,
    /// An operation of [`crate::Context::atomic`].
    Atomic,
    /// An operation of [`crate::Context::fetch_atomic`].
    FetchAtomic,
    /// All that came before a [`crate::Context::flush`] has ended.
    Flush,
    /// A task of [`crate::Context::start`].
    Task,
    /// A peer's [`crate::Context::write_with_notice`] has put its bytes in place.
    Notice,
    /// An inject that failed, with the token [`Completion::INJECTED`]. One that succeeds has no
    /// completion.
    Inject,
    /// A peer has arrived, for [`crate::Context::watch_peers`]. The result's envelope names it.
    Arrival,
    /// A peer has left. The result is an [`Error::Peer`], which says who and why.
    Departure,
    /// A [`crate::Context::probe_async`]. The result's envelope is that of the message that waits.
    Probe,
}

/// The end of an operation. Each one that was accepted has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What sort of operation it was.
    pub kind: Kind,
    /// The caller's own number for it. That of a future is 0.
    pub token: u64,
    /// The message, or why there is none.
    pub result: Result<Envelope, Error>,
    /// The operation's buffer, at the length that it was given with, unless it is sized on arrival.
    pub buffer: Buffer,
}

impl Completion {
    /// The token of a receive whose future was dropped after it had taken a message.
    pub const ABANDONED: u64 = u64::MAX;
    /// The token of an inject that failed.
    pub const INJECTED: u64 = u64::MAX - 1;

    /// The bytes that were sent or received. For a vectored buffer, see [`Buffer::parts`].
    #[inline]
    pub fn bytes(&self) -> Result<&[u8], Error> {
        let message = self.result.as_ref().map_err(Error::clone)?;
        let misuse = Error::Invalid(
            "a probe has no bytes, and a vectored buffer's are not in one slice; use `result` or `parts`",
        );
        self.buffer.get(..message.len).ok_or(misuse)
    }

    /// Like [`Completion::bytes`], as values. See [`Buffer::values`].
    pub fn values<T: Plain>(&self) -> Result<&[T], Error> {
        self.buffer.values_in(self.bytes()?.len())
    }

    /// The one number that a [`crate::Context::fetch_atomic`] found, or that a read has brought.
    pub fn number<T: Number>(&self) -> Result<T, Error> {
        match (self.bytes()?.as_chunks(), T::DATATYPE.size()) {
            ((&[eight], []), 8) => Ok(T::of_bits(u64::from_ne_bytes(eight))),
            (([], &[a, b, c, d]), 4) => Ok(T::of_bits(u32::from_ne_bytes([a, b, c, d]).into())),
            _ => Err(Error::Invalid("the bytes are not one number of that type; use `bytes`")),
        }
    }
}

/// A whole message, from [`crate::Context::receive_whole`] or [`crate::Context::messages`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// Its sender and its tag.
    pub envelope: Envelope,
    /// Its bytes, and no more.
    pub buffer: Buffer,
}

impl Received {
    pub(crate) fn of(Completion { result, buffer, .. }: Completion) -> Result<Self, Error> {
        result.map(|envelope| Self { envelope, buffer })
    }
}

/// What a context accepts. Each figure is exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Sends and one-sided operations to one peer whose completions have not been read.
    pub sends: usize,
    /// Receives and claims on one context whose completions have not been read.
    pub receives: usize,
    /// Injects that wait at the sender for one peer.
    pub injects: usize,
    /// Peers that are connected at once. More than that take turns.
    pub connections: usize,
    /// The largest tag.
    pub tag: u64,
}
