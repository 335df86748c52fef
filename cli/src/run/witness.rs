//! Hears from the provider how far the command's processes on this host came.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Each stage has a socket of its own, so that news of one cannot crowd out the other's.
pub struct Witness {
    name: String,
    loaded: UnixDatagram,
    used: UnixDatagram,
}

impl Witness {
    pub fn new() -> io::Result<Self> {
        let name = format!("{:016x}", fastrand::u64(..));
        let listen = |stage| {
            let address = SocketAddr::from_abstract_name(format!("tagwire-run-{name}-{stage}"))?;
            let socket = UnixDatagram::bind_addr(&address)?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        Ok(Self { loaded: listen("loaded")?, used: listen("used")?, name })
    }

    /// What the provider needs to find it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether libfabric loaded the provider, and yet no endpoint was opened.
    pub fn saw_bypass(&self) -> bool {
        self.loaded.recv(&mut [0]).is_ok() && self.used.recv(&mut [0]).is_err()
    }
}
