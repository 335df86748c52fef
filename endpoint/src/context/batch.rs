//! Messages that share their doorbells.

use super::Context;
use crate::{Buffer, Error, Header, Peer, Rejected};

/// Messages that start together when this is dropped, with one doorbell for each peer.
///
/// On a card a doorbell is a store across PCIe, which costs more than a short message does.
///
/// ```
/// # let endpoint = tagwire::Endpoint::builder().device(tagwire::Device::emulated()).open()?;
/// # let peer = endpoint.insert(&endpoint.address())?;
/// let batch = endpoint.batch();
/// for tag in 0..16 {
///     batch.inject(peer, tag, b"one of many")?;
/// }
/// drop(batch);
/// # Ok::<(), tagwire::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "it is empty until messages are added"]
pub struct Batch<'a>(&'a Context);

impl<'a> Batch<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        Self(context)
    }

    /// Like [`Context::send`].
    #[inline]
    pub fn send(
        &self,
        peer: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        self.0.send(peer, header.into().more(), buffer, token)
    }

    /// Like [`Context::inject`].
    #[inline]
    pub fn inject(&self, peer: Peer, header: impl Into<Header>, bytes: &[u8]) -> Result<(), Error> {
        self.0.inject(peer, header.into().more(), bytes)
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.0.start_delayed();
    }
}
