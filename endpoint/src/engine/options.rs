//! What an engine is opened with.

use std::time::Duration;

use tagwire_driver::Path;

use crate::engine::protocol::Hello;
use crate::engine::send::MAX_KEPT_INJECTS;
use crate::engine::{peers, transport};
use crate::{Limits, Offload, Rights};

pub(crate) const DEFAULT_SEND_LIMIT: usize = 1 << 20;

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
    pub(crate) rank: Option<u32>,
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

    /// Connections that are being made or taken down do not count against the limit, but need room.
    fn hard_cap(&self) -> usize {
        self.connections + self.connections.clamp(32, 1024)
    }

    /// For a NIC whose list may have `tags` entries.
    pub(super) fn for_transport(&self, tags: u16) -> transport::Config {
        transport::Config {
            path: self.path,
            tags: if self.offload == Offload::Off { 0 } else { tags },
            max_connections: self.hard_cap(),
            datagram_qkey: Hello::QKEY,
            remote_rights: self.remote_rights.map(Rights::for_driver),
        }
    }

    /// For the named context with this number.
    pub(super) fn for_peers(&self, context: usize, seed: u64) -> peers::Config {
        peers::Config {
            context: context as u8,
            max_connections: self.connections,
            hard_cap: self.hard_cap(),
            connect_timeout: self.connect_timeout,
            max_tag: self.max_tag,
            unexpected_budget: self.unexpected_budget / self.named_contexts,
            // No sender with our limit, or the default one, can have more than this unfinished.
            max_offers: (self.send_limit.max(DEFAULT_SEND_LIMIT) + MAX_KEPT_INJECTS) as u32,
            rank: self.rank,
            seed,
        }
    }
}
