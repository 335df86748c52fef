//! Why a name cannot be listened on, or leads to no endpoint.

use std::sync::Arc;
use std::{fmt, io};

use super::HostPort;

/// What is wrong with a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameFailure {
    /// The system's resolver has no address for the host.
    #[error("has a host that cannot be found; check its spelling, or give an IP address")]
    UnknownHost,
    /// Port 0 was looked up.
    #[error("has no port; give the one that the server's `listen` returned")]
    NoPort,
    /// No connection was accepted before the connect timeout.
    #[error(
        "never answered; check that the server runs and listens on that address, or raise \
         TAGWIRE_CONNECT_TIMEOUT"
    )]
    NoAnswer,
    /// Connections were accepted, but no address came before the connect timeout.
    #[error(
        "accepts connections and sends no address: the server is stopped, or is not tagwire; \
         check what listens on that port"
    )]
    Silent,
    /// Another kind of program answered.
    #[error("is not a tagwire endpoint: another program answers there; check the port")]
    NotTagwire,
    /// A release with another protocol answered.
    #[error("runs a release of tagwire with another protocol; run one release everywhere")]
    OtherRelease,
    /// Another socket listens there.
    #[error("is in use; stop what listens there, or choose another port, or 0 for any")]
    InUse,
    /// Only another host could listen there.
    #[error("is not an address of this host; listen on one of its own, or on 0.0.0.0 for all")]
    NotLocal,
    /// The process may not listen there.
    #[error("is forbidden to this process; choose a port from 1024 up")]
    Forbidden,
    /// The system gave no socket or no thread.
    #[error("needs a socket and a thread, and the system refused; check the limits in `ulimit -a`")]
    System,
}

/// A name cannot be listened on, or leads to no endpoint.
#[derive(Clone, Debug)]
pub struct NameError(Arc<(HostPort, NameFailure, Option<io::Error>)>);

impl NameError {
    pub(super) fn new(name: HostPort, cause: NameFailure, detail: Option<io::Error>) -> Self {
        Self(Arc::new((name, cause, detail)))
    }

    /// The name.
    pub fn name(&self) -> HostPort {
        self.0.0
    }

    /// What is wrong with it.
    pub fn cause(&self) -> NameFailure {
        self.0.1
    }
}

impl fmt::Display for NameError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, cause, detail) = &*self.0;
        write!(f, "{name} {cause}")?;
        detail.iter().try_for_each(|detail| write!(f, " [{detail}]"))
    }
}

impl std::error::Error for NameError {}
