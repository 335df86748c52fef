//! The parts that carry traffic, as firmware and faults are handed them.

use crate::config::Config;
use crate::host::Host;
use crate::port::Port;
use crate::transport::Transport;

/// It has no behaviour of its own: each part keeps its state to itself.
pub(crate) struct Hardware {
    pub(crate) config: Config,
    pub(crate) host: Host,
    pub(crate) transport: Transport,
    pub(crate) port: Port,
}
