//! Reaching any NIC of this user's subnet by name, so that a link needs no descriptor.
//!
//! Each NIC has a datagram socket that is named after its [`NicId`]. The name lasts exactly as long
//! as the NIC. Anyone can send to it, so a message only ever makes the NIC look at its links.

use std::io;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use tagwire_hal::{CloseOnFork, Locked};

use crate::shared_memory::{Neighbours, NicId};

/// Changes with the layout of a link, so that unlike builds never meet.
pub(super) const WIRE_VERSION: u32 = 4;
pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) fn new_socket(kind: SocketType) -> io::Result<CloseOnFork> {
    Ok(CloseOnFork::open(|| net::socket_with(AddressFamily::UNIX, kind, FLAGS, None))?)
}

#[derive(Debug)]
pub(super) struct SocketNeighbours {
    /// What the names of this user's NICs begin with.
    prefix: String,
    sender: Mutex<Option<CloseOnFork>>,
}

impl SocketNeighbours {
    pub(super) fn new() -> io::Result<Self> {
        let prefix = format!("tagwire/{WIRE_VERSION}/{}/nic/", geteuid().as_raw());
        Ok(Self { prefix, sender: Mutex::new(Some(new_socket(SocketType::DGRAM)?)) })
    }

    pub(super) fn name(&self, NicId(id): NicId) -> Result<SocketAddrUnix, Errno> {
        let (mut name, len) = ([0; 64], self.prefix.len());
        name[..len].copy_from_slice(self.prefix.as_bytes());
        for (place, digit) in name[len..len + 16].iter_mut().zip(0..) {
            *place = b"0123456789abcdef"[(id >> (4 * digit)) as usize % 16];
        }
        SocketAddrUnix::new_abstract_name(&name[..len + 16])
    }

    fn send(&self, nic: NicId, message: &[u8]) {
        let Ok(name) = self.name(nic) else { return };
        let is_refused = |sender: &CloseOnFork| {
            net::sendto(sender, message, SendFlags::NOSIGNAL, &name) == Err(Errno::AGAIN)
        };
        let mut sender = Locked::new(&self.sender);
        // Messages that other NICs have not read count against the socket that sent them, and a
        // new one has none. If that is refused too, the NIC has enough messages to wake it.
        if sender.as_ref().is_none_or(is_refused) {
            *sender = None;
            *sender = new_socket(SocketType::DGRAM).ok();
            sender.iter().for_each(|sender| _ = is_refused(sender));
        }
    }
}

impl Neighbours for SocketNeighbours {
    fn wake(&self, nic: NicId) {
        self.send(nic, &[0]);
    }

    fn tell_of_closing(&self, nic: NicId, lid: u16) {
        self.send(nic, &lid.to_ne_bytes());
    }

    fn is_alive(&self, nic: NicId) -> bool {
        let mut sender = Locked::new(&self.sender);
        *sender = sender.take().or_else(|| new_socket(SocketType::DGRAM).ok());
        // Connecting a datagram socket only looks the name up.
        let look_up = |sender| self.name(nic).and_then(|name| net::connect(sender, &name));
        sender.as_ref().is_none_or(|sender| look_up(sender) != Err(Errno::CONNREFUSED))
    }
}
