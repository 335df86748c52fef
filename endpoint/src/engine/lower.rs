//! The parts that sends, receives and one-sided transfers all work through.

use crate::engine::completions::Completions;
use crate::engine::memory::Memory;
use crate::engine::peers::Peers;
use crate::engine::transport::Transport;

/// The engine lends these together to the parts above. It has no state or behaviour of its own.
pub(crate) struct Lower {
    pub(crate) transport: Transport,
    pub(crate) memory: Memory,
    pub(crate) peers: Peers,
    pub(crate) completions: Completions,
}
