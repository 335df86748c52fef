//! A port on which an endpoint gives out its address.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown, sockopt};
use tagwire_hal::{CloseOnFork, spawn_without_signals};

use super::exchange::{SOCKET_FLAGS, greeting, socket_for};
use super::{HostPort, NameError, NameFailure, TICK};
use crate::Address;

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

/// Dropping it frees the port. A forked child must not drop it.
pub(crate) struct Listener {
    socket: Arc<CloseOnFork>,
    name: HostPort,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    /// Listens on the first of the name's addresses that this host has.
    pub(crate) fn open(name: HostPort, address: &Address) -> Result<Self, NameError> {
        let failure = |error| match error {
            Errno::ADDRINUSE => NameError::new(name, NameFailure::InUse, None),
            Errno::ACCESS | Errno::PERM => NameError::new(name, NameFailure::Forbidden, None),
            Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL | Errno::NODEV => {
                NameError::new(name, NameFailure::NotLocal, None)
            }
            _ => NameError::new(name, NameFailure::System, Some(error.into())),
        };
        let (socket, bound) = (name.socket_addresses()?.into_iter().map(bind))
            .find(|outcome| !matches!(outcome, Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)))
            .unwrap_or(Err(Errno::ADDRNOTAVAIL))
            .map_err(failure)?;
        let (socket, greeting) = (Arc::new(socket), greeting(address));
        let served = Arc::clone(&socket);
        let thread = spawn_without_signals("tagwire-listen", move || serve(&served, &greeting))
            .map_err(|error| NameError::new(name, NameFailure::System, Some(error)))?;
        Ok(Self { socket, name: bound.into(), thread: Some(thread) })
    }

    /// The IP address and the port that it has.
    pub(crate) fn name(&self) -> HostPort {
        self.name
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This wakes the thread. It also frees the port while a child that is about to exec has a copy.
        if net::shutdown(&*self.socket, Shutdown::Both).is_ok() {
            _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

fn bind(address: SocketAddr) -> Result<(CloseOnFork, SocketAddr), Errno> {
    let socket = socket_for(address)?;
    // A restarted server need not wait for the connections of the last one to time out.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

fn serve(socket: &CloseOnFork, greeting: &[u8]) {
    loop {
        match CloseOnFork::open(|| net::accept_with(socket, SOCKET_FLAGS)) {
            // A new socket has room for it. A client that does not get it asks again.
            Ok(client) => _ = net::send(&client, greeting, SendFlags::NOSIGNAL),
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(socket, PollFlags::IN)], None),
            Err(Errno::CONNABORTED) => {}
            Err(_) if sockopt::socket_acceptconn(socket) != Ok(true) => return,
            // The process is out of descriptors or memory, and the client waits in the backlog.
            Err(_) => std::thread::sleep(TICK),
        }
    }
}
