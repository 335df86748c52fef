//! What an engine is opened with.

use std::time::Duration;

use tagwire_driver::Path;

use crate::engine::protocol::Hello;
use crate::engine::send::MAX_KEPT_INJECTS;
use crate::engine::{peers, transport};
use crate::{Limits, Offload, Rights};

/// The settings of an endpoint, checked and with their defaults filled in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) offload: Offload,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) path: Path,
    pub(crate) send_limit: usize,
    pub(crate) receive_limit: usize,
    pub(crate) connections: usize,
    pub(crate) unexpected_budget: usize,
    pub(crate) max_tag: u64,
    pub(crate) named_contexts: usize,
    pub(crate) remote_rights: Option<Rights>,
    /// Whether the device has a helper thread.
    pub(crate) helped: bool,
}

impl Options {
    pub(crate) fn limits(&self) -> Limits {
        Limits {
            sends: self.send_limit,
            receives: self.receive_limit,
            injects: MAX_KEPT_INJECTS,
            connections: self.connections,
            tag: self.max_tag,
        }
    }

    /// Connections that are being torn down do not count against the limit, but need room too.
    fn connections_held(&self) -> usize {
        self.connections + self.connections.min(1024)
    }

    /// For a NIC whose list may have `tags` entries.
    pub(super) fn for_transport(&self, tags: u16) -> transport::Config {
        transport::Config {
            path: self.path,
            tags: if self.offload == Offload::Off { 0 } else { tags },
            max_connections: self.connections_held(),
            datagram_qkey: Hello::QKEY,
            remote_rights: self.remote_rights.map(Rights::for_driver),
        }
    }

    /// For the named context with this number.
    pub(super) fn for_peers(&self, context: usize) -> peers::Config {
        peers::Config {
            context: context as u8,
            max_connections: self.connections,
            max_connections_held: self.connections_held(),
            connect_timeout: self.connect_timeout,
            max_tag: self.max_tag,
            unexpected_budget: self.unexpected_budget / self.named_contexts,
        }
    }
}
