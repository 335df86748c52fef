//! The values that describe messages and operations.

use tagwire_matching::Pattern;

use crate::{Buffer, Error, MAX_TAG};

/// Another endpoint, as one endpoint knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub(crate) u32);

impl Peer {
    /// Peers are numbered from 0 as they become known, by being inserted or by sending.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Which messages a receive or a probe is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    tag: u64,
    ignore: u64,
    pub(crate) source: Option<Peer>,
}

impl Selector {
    /// Messages with this tag, from anyone.
    pub const fn tag(tag: u64) -> Self {
        Self { tag, ignore: 0, source: None }
    }

    /// All messages.
    pub const fn any() -> Self {
        Self::tag(0).ignore(u64::MAX)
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

    #[inline]
    pub(crate) fn pattern(&self) -> Result<Pattern, Error> {
        if self.tag & !self.ignore > MAX_TAG {
            return Err(Error::TagTooWide(self.tag));
        }
        Ok(Pattern::new(self.tag, self.ignore | !MAX_TAG, self.source.map(|peer| peer.0)))
    }
}

/// A message, apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Who sent it, or for a send whom it went to.
    pub peer: Peer,
    /// The sender's tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// A posted receive, for [`crate::Endpoint::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub(crate) index: u32,
    /// Tells it from a later receive with the same index.
    pub(crate) serial: u64,
}

/// What sort of operation has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// A receive.
    Receive,
}

/// The end of an operation. Each one that was accepted has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What sort of operation it was.
    pub kind: Kind,
    /// The caller's own number for it.
    pub token: u64,
    /// The message, or why there is none.
    pub result: Result<Envelope, Error>,
    /// The operation's buffer, at the length that it was given with.
    pub buffer: Buffer,
}

impl Completion {
    /// The bytes that were sent or received.
    #[inline]
    pub fn bytes(&self) -> Result<&[u8], Error> {
        self.result.as_ref().map(|message| &self.buffer[..message.len]).map_err(Error::clone)
    }
}
