//! The queue pair through which the host closes windows.

use tagwire_hal::Device;
use tagwire_ring::wqe::{Operation, Request};

use super::{CompletionQueue, Data, QueuePair};
use crate::{Error, Window};

/// One page. A revocation takes two.
const BLOCKS: u32 = 64;

/// It has no peer, so neither a failed connection nor a slow one holds a revocation up. Each has a
/// note of type `T`. Drop it before its completion queue.
pub struct RevocationQueue<D: Device, T: Copy + Default>(QueuePair<D, T>);

impl<D: Device, T: Copy + Default> RevocationQueue<D, T> {
    /// The most completions that it can have waiting.
    pub const MAX_COMPLETIONS: usize = BLOCKS as usize / 2;

    /// One that is ready. It waits for firmware.
    pub fn new(cq: &CompletionQueue<D>) -> Result<Self, Error> {
        let mut pair = QueuePair::for_keys(cq, BLOCKS)?;
        pair.start_unconnected().map(|()| Self(pair))
    }

    /// The number in its completions.
    pub fn qpn(&self) -> u32 {
        self.0.number()
    }

    /// Whether another revocation would fit.
    pub fn has_room(&self) -> bool {
        self.0.has_room()
    }

    /// Whether all have completed.
    pub fn is_idle(&self) -> bool {
        self.0.outstanding() == 0
    }

    /// Begins to close `window`. Once that completes, the NIC no longer reads its bytes. The
    /// binding must have completed, or its queue pair have failed or been destroyed.
    ///
    /// # Panics
    /// Without [`RevocationQueue::has_room`].
    pub fn revoke(&mut self, window: &Window<D>, note: T) {
        let operation = Operation::ChangeKey(window.revocation());
        self.0.post(&Request { operation, signalled: true, fenced: false }, Data::default(), note);
        self.0.ring();
    }

    /// Takes the successful completion for `counter`, which must be that of the oldest.
    pub fn complete(&mut self, counter: u16) -> Result<T, Error> {
        let note = (self.0.ended_by(counter)? == 1).then(|| self.0.retire()).flatten();
        note.ok_or_else(|| Error::impossible("the revocation that a completion names", counter))
    }

    /// Does [`QueuePair::destroy`].
    pub fn destroy(&mut self) {
        self.0.destroy();
    }

    /// Forgets the oldest, once the NIC has been stopped.
    pub fn abandon(&mut self) -> Option<T> {
        self.0.retire()
    }
}
