//! The data path. Only making, connecting and destroying a queue take a lock
//! or make a system call.

mod completion;
mod context;
mod datagram;
mod pair;
mod revocation;
mod send;
mod shared;
mod tag_list;
mod transitions;

pub use completion::CompletionQueue;
pub use context::Remote;
pub use datagram::DatagramQueue;
pub use pair::QueuePair;
pub use revocation::RevocationQueue;
pub use send::Data;
pub use shared::{SharedQueue, SharedQueueShape};
pub use tag_list::TagList;
