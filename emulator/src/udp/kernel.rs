//! The kernel's UDP socket, set up so that every byte that the ICRC covers is known.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use rustix::net::sockopt::Ipv4PathMtuDiscovery;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tagwire_hal::CloseOnFork;

use super::{Received, Socket};
use crate::roce;

/// For all NICs of an address but the first. Linux gives none of these to a socket that names no port.
pub(crate) const OTHER_PORTS: Range<u16> = 24_576..32_768;
/// The kernel grants no more than `net.core.rmem_max` and `wmem_max`.
const BUFFER: usize = 4 << 20;
/// The least that any kernel with `UDP_SEGMENT` allows.
const MAX_SEGMENTS: usize = 64;

/// A socket's descriptor, and how many threads are ready to serve it.
pub(crate) struct Readiness {
    /// A forked child would keep the port open, and a dead peer would then seem slow.
    socket: CloseOnFork,
    watchers: AtomicU32,
}

impl Readiness {
    /// Counts this thread as a watcher for the length of `wait`.
    pub(crate) fn watch(&self, wait: impl FnOnce()) {
        self.watchers.fetch_add(1, Ordering::Relaxed);
        wait();
        self.watchers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(crate) struct KernelSocket {
    socket: Arc<Readiness>,
    address: SocketAddrV4,
    capacity: usize,
    max_segments: usize,
    /// Whether ICMP errors may be waiting.
    has_errors: bool,
    has_warned: bool,
}

impl KernelSocket {
    /// Takes RoCE's own port on `ip` if that is free, and otherwise another.
    pub(crate) fn bind(ip: Ipv4Addr) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None);
        let socket = CloseOnFork::open(open)?;
        // With this, and no `connect`, the IPv4 ID starts from 0 in each call.
        net::sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
        net::sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
        net::sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
        // Without these two it is only slower.
        _ = setsockopt(&socket, sockopt::UdpGroSegment, &true);
        let segments = setsockopt(&socket, sockopt::UdpGsoSegment, &0).map_or(1, |()| MAX_SEGMENTS);

        let first = fastrand::u16(OTHER_PORTS);
        for port in
            [roce::PORT].into_iter().chain(first..OTHER_PORTS.end).chain(OTHER_PORTS.start..first)
        {
            let address = SocketAddrV4::new(ip, port);
            match net::bind(&socket, &address) {
                Err(rustix::io::Errno::ADDRINUSE) => continue,
                bound => bound?,
            }
            return Ok(Self {
                capacity: net::sockopt::socket_recv_buffer_size(&socket)?,
                socket: Arc::new(Readiness { socket, watchers: AtomicU32::new(0) }),
                address,
                max_segments: segments,
                has_errors: false,
                has_warned: false,
            });
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    /// Readable when something has come.
    pub(crate) fn readiness(&self) -> Arc<Readiness> {
        Arc::clone(&self.socket)
    }

    /// Gives nothing for an error that is not a closed port.
    fn read(&self, buffer: &mut [u8], flags: MsgFlags) -> Result<Option<Received>, Errno> {
        #[repr(align(8))]
        struct Control([u8; 128]);
        let (mut buffers, mut control) = ([IoSliceMut::new(buffer)], Control([0; _]));
        let socket = self.socket.as_fd().as_raw_fd();
        let message = recvmsg::<SockaddrIn>(socket, &mut buffers, Some(&mut control.0), flags)?;
        let (Some(peer), len) = (message.address.map(SocketAddrV4::from), message.bytes) else {
            return Ok(None);
        };
        Ok(match message.cmsgs().ok().and_then(|mut all| all.find(is_of_udp_or_icmp)) {
            Some(ControlMessageOwned::Ipv4RecvErr(error, _)) => {
                let is_closed = error.ee_errno == Errno::ECONNREFUSED as u32;
                is_closed.then_some(Received::Unreachable { to: peer, len })
            }
            _ if flags.contains(MsgFlags::MSG_ERRQUEUE) => None,
            Some(ControlMessageOwned::UdpGroSegments(segment)) => {
                Some(Received::Datagrams { from: peer, len, segment: segment as usize })
            }
            _ => Some(Received::Datagrams { from: peer, len, segment: len }),
        })
    }

    #[cold]
    fn report(&mut self, to: SocketAddrV4, error: Errno, was_segmented: bool) {
        match error {
            // The interface cannot segment, or the route is too narrow. Single datagrams will tell.
            Errno::EIO | Errno::EINVAL if was_segmented => self.max_segments = 1,
            Errno::EAGAIN | Errno::ENOBUFS | Errno::ECONNREFUSED => {}
            _ if std::mem::replace(&mut self.has_warned, true) => {}
            Errno::EMSGSIZE => tagwire_hal::warn!(
                "the route to {to} has a smaller MTU than its interface; lower the interface's"
            ),
            _ => tagwire_hal::warn!(
                "cannot send from {} to {to}: {}; check the route and the firewall",
                self.address,
                error.desc()
            ),
        }
    }
}

fn is_of_udp_or_icmp(message: &ControlMessageOwned) -> bool {
    matches!(message, ControlMessageOwned::UdpGroSegments(_) | ControlMessageOwned::Ipv4RecvErr(..))
}

impl Socket for KernelSocket {
    fn address(&self) -> SocketAddrV4 {
        self.address
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn max_segments(&self) -> usize {
        self.max_segments
    }

    fn is_watched(&self) -> bool {
        self.socket.watchers.load(Ordering::Relaxed) > 0
    }

    fn send(&mut self, to: SocketAddrV4, bytes: &[u8], segment: usize) {
        let size = segment as u16;
        let control = (bytes.len() > segment).then_some(ControlMessage::UdpGsoSegments(&size));
        let (socket, address) = (self.socket.as_fd().as_raw_fd(), SockaddrIn::from(to));
        let send = || {
            let buffers = [IoSlice::new(bytes)];
            sendmsg(socket, &buffers, control.as_slice(), MsgFlags::empty(), Some(&address))
        };
        // An ICMP error about any earlier datagram fails one call.
        if send().is_err() {
            self.has_errors = true;
            _ = send().map_err(|error| self.report(to, error, control.is_some()));
        }
    }

    /// What a peer sent before it went comes ahead of the news that it has gone.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        // The bound is for a flood of errors.
        for _ in 0..64 {
            match self.read(buffer, MsgFlags::empty()) {
                Ok(received) => return received,
                Err(Errno::EAGAIN) if !self.has_errors => break,
                Err(Errno::EAGAIN) => match self.read(buffer, MsgFlags::MSG_ERRQUEUE) {
                    Ok(None) => {}
                    Ok(received) => return received,
                    Err(_) => self.has_errors = false,
                },
                Err(_) => self.has_errors = true,
            }
        }
        None
    }
}
