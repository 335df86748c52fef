//! A network that exists only inside one simulation. Fault plans make it lose and reorder.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex};

use tagwire_hal::Locked;

use super::kernel::OTHER_PORTS;
use super::{Received, Socket};
use crate::roce::{self, Envelope};

/// The size of a socket's buffer on Linux, if nobody has raised the limit.
const CAPACITY: usize = 416 << 10;
/// As many datagrams with 1 KiB of payload as that holds. Any more are lost.
const MAX_WAITING: usize = 184;

/// What waits at each open socket.
#[derive(Debug, Default)]
pub(crate) struct SteppedNetwork(BTreeMap<SocketAddrV4, VecDeque<(Received, Vec<u8>)>>);

impl SteppedNetwork {
    /// Lets `change` rewrite each datagram that waits, and say whether its ICRC is to be made right.
    pub(crate) fn tamper(&mut self, mut change: impl FnMut(&mut Vec<u8>) -> bool) {
        for (&to, waiting) in &mut self.0 {
            for (received, bytes) in waiting {
                let Received::Datagrams { from, len, segment } = received else { continue };
                if change(bytes) {
                    Envelope { from: *from, to, id: 0 }.seal(bytes);
                }
                (*len, *segment) = (bytes.len(), bytes.len());
            }
        }
    }

    /// Delivers a datagram, or tells its sender that the port is closed.
    fn carry(&mut self, from: SocketAddrV4, to: SocketAddrV4, datagram: &[u8]) {
        let len = datagram.len();
        let (socket, received) = match self.0.contains_key(&to) {
            true => (to, Received::Datagrams { from, len, segment: len }),
            false => (from, Received::Unreachable { to, len }),
        };
        if let Some(waiting) = self.0.get_mut(&socket).filter(|it| it.len() < MAX_WAITING) {
            waiting.push_back((received, datagram.to_vec()));
        }
    }
}

pub(crate) struct SteppedSocket {
    address: SocketAddrV4,
    network: Arc<Mutex<SteppedNetwork>>,
}

impl SteppedSocket {
    /// Takes the first free port on `ip`.
    pub(crate) fn bind(network: &Arc<Mutex<SteppedNetwork>>, ip: Ipv4Addr) -> Option<Self> {
        let sockets = &mut Locked::new(network).0;
        let mut all =
            [roce::PORT].into_iter().chain(OTHER_PORTS).map(|port| SocketAddrV4::new(ip, port));
        let address = all.find(|address| !sockets.contains_key(address))?;
        sockets.insert(address, VecDeque::new());
        Some(Self { address, network: Arc::clone(network) })
    }
}

impl Socket for SteppedSocket {
    fn address(&self) -> SocketAddrV4 {
        self.address
    }

    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn max_segments(&self) -> usize {
        1
    }

    fn is_watched(&self) -> bool {
        true
    }

    fn send(&mut self, to: SocketAddrV4, bytes: &[u8], _: usize) {
        Locked::new(&self.network).carry(self.address, to, bytes);
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        let (received, bytes) = Locked::new(&self.network).0.get_mut(&self.address)?.pop_front()?;
        buffer.get_mut(..bytes.len())?.copy_from_slice(&bytes);
        Some(received)
    }
}

impl Drop for SteppedSocket {
    fn drop(&mut self) {
        Locked::new(&self.network).0.remove(&self.address);
    }
}
