//! All parts of one engine.

use std::sync::Arc;

use crate::backend::Nic;
use crate::engine::lower::Lower;
use crate::engine::receive::Receiver;
use crate::engine::rma::Rma;
use crate::engine::send::Sender;

/// The engine lends these to what joins them up. It has no behaviour of its own.
pub(super) struct Parts {
    // Fields drop in order: the NIC's list goes before the queues that it belongs to.
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    pub(super) rma: Rma,
    pub(super) lower: Lower,
    pub(super) nic: Arc<Nic>,
    /// Whether the NIC has been stopped.
    pub(super) has_failed: bool,
}
