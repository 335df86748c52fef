//! The subnet of one user's emulated NICs on one host.
//!
//! A NIC's LID is the abstract Unix socket that it listens on, so LIDs are
//! unique and nothing outlives a process. A connection carries a link's memfd
//! once, and after that only wake-ups and, by closing, news of a death. So a forked
//! child must not keep one open.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::event::{Timespec, epoll};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use slab::Slab;
use tagwire_hal::{Access, CloseOnFork, Pages};

use super::{Subnet, SubnetEvent};
use crate::shared_memory::{Channel, LINK_BYTES};

/// Changes with the layout of a link, so that unlike builds never meet.
const WIRE_VERSION: u32 = 3;
const UNICAST_LIDS: u16 = 0xbfff;
const LISTENER: u64 = u64::MAX;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

struct Connection {
    socket: Arc<CloseOnFork>,
    /// Whether its link's memory is still to come.
    expects_memory: bool,
}

pub(crate) struct SocketSubnet {
    lid: u16,
    identity: u32,
    listener: CloseOnFork,
    epoll: OwnedFd,
    connections: Slab<Connection>,
}

fn name(lid: u16) -> io::Result<SocketAddrUnix> {
    let name = format!("tagwire/{WIRE_VERSION}/{}/{lid}", geteuid().as_raw());
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn new_socket() -> io::Result<CloseOnFork> {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
    Ok(CloseOnFork::open(open)?)
}

/// Anyone can take an abstract name or connect to one, so both ends check.
fn check_user(socket: &OwnedFd) -> io::Result<()> {
    let same = net::sockopt::socket_peercred(socket)?.uid == geteuid();
    if same { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Differs between NICs that cannot reach each other: by host, boot, network namespace or user.
fn identity() -> io::Result<u32> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let namespace = std::fs::metadata("/proc/thread-self/ns/net")?.ino();
    let all = format!("{boot} {namespace} {} {WIRE_VERSION}", geteuid().as_raw());
    Ok(crc32fast::hash(all.as_bytes()))
}

impl SocketSubnet {
    /// Takes a free LID, at random so that a stale one is seldom in use again.
    pub(crate) fn join() -> io::Result<Self> {
        let listener = new_socket()?;
        let first = fastrand::u16(1..=UNICAST_LIDS);
        for lid in (first..=UNICAST_LIDS).chain(1..first) {
            match net::bind(&listener, &name(lid)?) {
                Err(Errno::ADDRINUSE) => continue,
                bound => bound?,
            }
            net::listen(&listener, 4096)?;
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(
                &epoll,
                &listener,
                epoll::EventData::new_u64(LISTENER),
                epoll::EventFlags::IN,
            )?;
            return Ok(Self {
                lid,
                identity: identity()?,
                listener,
                epoll,
                connections: Slab::new(),
            });
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    /// Readable when there is an event, or a wake-up.
    pub(crate) fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn watch(&mut self, socket: CloseOnFork, expects_memory: bool) -> io::Result<usize> {
        let id = epoll::EventData::new_u64(self.connections.vacant_key() as u64);
        epoll::add(&self.epoll, &socket, id, epoll::EventFlags::IN)?;
        Ok(self.connections.insert(Connection { socket: Arc::new(socket), expects_memory }))
    }

    fn channel(&self, id: usize, pages: Pages) -> Channel {
        Channel::new(id, pages, Some(Arc::clone(&self.connections[id].socket)))
    }

    fn accept(&mut self) -> io::Result<()> {
        let socket = CloseOnFork::open(|| net::accept_with(&self.listener, FLAGS))?;
        check_user(&socket)?;
        self.watch(socket, true).map(drop)
    }

    fn receive_memory(&mut self, id: usize) -> io::Result<SubnetEvent> {
        let (mut lid, mut space) =
            ([0; 2], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let connection = &mut self.connections[id];
        net::recvmsg(
            &connection.socket,
            &mut [IoSliceMut::new(&mut lid)],
            &mut extra,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let memory = extra.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let memory = memory.ok_or(io::ErrorKind::UnexpectedEof)?;
        // Memory that could shrink would kill this process with SIGBUS.
        let sealed = fs::fcntl_get_seals(&memory)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(&memory)?.st_size != LINK_BYTES as i64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let pages = Pages::shared(&memory, 0, LINK_BYTES, Access::ReadWrite)?;
        connection.expects_memory = false;
        Ok(SubnetEvent::Opened(self.channel(id, pages), u16::from_ne_bytes(lid)))
    }

    fn read(&mut self, id: usize) -> io::Result<Option<SubnetEvent>> {
        match self.connections.get(id) {
            None => Ok(None),
            Some(connection) if connection.expects_memory => self.receive_memory(id).map(Some),
            Some(connection) => {
                match net::recv(&connection.socket, &mut [0], RecvFlags::empty())?.0 {
                    0 => Err(io::ErrorKind::UnexpectedEof.into()),
                    _ => Ok(None),
                }
            }
        }
    }
}

impl Subnet for SocketSubnet {
    fn lid(&self) -> u16 {
        self.lid
    }

    fn renumber(&mut self) -> io::Result<()> {
        let Self { lid, listener, .. } = Self::join()?;
        let id = epoll::EventData::new_u64(LISTENER);
        epoll::add(&self.epoll, &listener, id, epoll::EventFlags::IN)?;
        let old = std::mem::replace(&mut self.listener, listener);
        self.lid = lid;
        Ok(epoll::delete(&self.epoll, &old)?)
    }

    fn identity(&self) -> u32 {
        self.identity
    }

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        let socket = new_socket()?;
        net::connect(&socket, &name(lid)?)?;
        check_user(&socket)?;
        let memory =
            fs::memfd_create("tagwire-link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&memory, LINK_BYTES as u64)?;
        fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let pages = Pages::shared(&memory, 0, LINK_BYTES, Access::ReadWrite)?;

        let (files, mut space) =
            ([memory.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut extra = SendAncillaryBuffer::new(&mut space);
        extra.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(
            &socket,
            &[IoSlice::new(&self.lid.to_ne_bytes())],
            &mut extra,
            SendFlags::NOSIGNAL,
        )?;
        let id = self.watch(socket, false)?;
        Ok(self.channel(id, pages))
    }

    fn events(&mut self) -> Vec<SubnetEvent> {
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            return Vec::new();
        };
        let mut events = Vec::new();
        for id in ready.iter().map(|event| event.data.u64()) {
            if id == LISTENER {
                self.accept().unwrap_or_else(|error| tagwire_hal::warn!("refused a link: {error}"));
                continue;
            }
            match self.read(id as usize) {
                Ok(item) => events.extend(item),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => events.push(SubnetEvent::Closed(id as usize)),
            }
        }
        events
    }

    fn close(&mut self, id: usize) {
        if let Some(connection) = self.connections.try_remove(id) {
            // A channel may keep the descriptor open a little longer.
            let _ = epoll::delete(&self.epoll, &connection.socket);
            let _ = net::shutdown(&connection.socket, net::Shutdown::Both);
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::thread::{Uid, set_thread_res_uid};

    use super::*;

    /// Runs `action` on a thread that belongs to the user nobody.
    fn as_another_user<T: Send>(action: impl FnOnce() -> T + Send) -> T {
        let nobody = Uid::from_raw(65_534);
        let changed = || set_thread_res_uid(nobody, nobody, nobody).map(|()| action());
        std::thread::scope(|scope| scope.spawn(changed).join()).unwrap().expect("it needs root")
    }

    #[test]
    #[ignore = "needs root"]
    fn another_user_can_neither_link_to_a_nic_nor_pose_as_one() {
        let mut subnet = SocketSubnet::join().unwrap();
        let own = name(subnet.lid).unwrap();
        let dial = || new_socket().inspect(|socket| net::connect(socket, &own).unwrap()).unwrap();
        let stranger = as_another_user(dial);
        assert!(subnet.events().is_empty() && subnet.connections.is_empty());
        assert_eq!(net::recv(&stranger, &mut [0], RecvFlags::empty()).unwrap().0, 0);
        let _friend = dial();
        assert!(subnet.events().is_empty() && subnet.connections.len() == 1);

        let lid = SocketSubnet::join().unwrap().lid;
        let (vacant, squatter) = (name(lid).unwrap(), new_socket().unwrap());
        as_another_user(|| net::bind(&squatter, &vacant).and_then(|()| net::listen(&squatter, 1)))
            .unwrap();
        assert_eq!(subnet.connect(lid).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }
}
