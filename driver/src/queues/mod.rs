//! The data path. Nothing here takes a lock or makes a system call once a
//! queue exists.

mod completion;
mod datagram;
mod pair;
mod send;
mod shared;
mod tag_list;

pub use completion::CompletionQueue;
pub use datagram::DatagramQueue;
pub use pair::{QueuePair, Remote};
pub use send::Data;
pub use shared::{SharedQueue, SharedQueueShape};
pub use tag_list::TagList;
