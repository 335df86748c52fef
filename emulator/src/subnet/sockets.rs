//! The subnet of one user's emulated NICs on one host.
//!
//! A NIC's LID is the abstract Unix socket that it listens on, so LIDs are unique and nothing
//! outlives a process. A forked child must not keep one open. A connection carries a link's memory
//! one way and the consumer's bell the other, and is then closed.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketAddrUnix, SocketType};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use slab::Slab;
use tagwire_hal::{CloseOnFork, Pages, remedy};
use zerocopy::IntoBytes;

use super::memory::{is_shortage, new_memory, receive, send};
use super::neighbours::{FLAGS, SocketNeighbours, WIRE_VERSION, new_socket};
use super::{Subnet, SubnetEvent, UNICAST_LIDS};
use crate::shared_memory::{BELL_BYTES, BellPage, Channel, LINK_BYTES, NicId};

// What epoll calls each socket. A caller has its key added, and an offer its LID.
const OFFER: u64 = 0;
const CALLER: u64 = 1 << 32;
const LISTENER: u64 = u64::MAX;
const MAILBOX: u64 = u64::MAX - 1;
/// How many events, callers or messages are taken at a time.
const BATCH: usize = 64;

pub(crate) struct SocketSubnet {
    lid: u16,
    id: NicId,
    identity: u32,
    listener: CloseOnFork,
    /// Where [`SocketNeighbours`] of other NICs reach this one.
    mailbox: CloseOnFork,
    neighbours: Arc<SocketNeighbours>,
    bell: BellPage,
    bell_file: CloseOnFork,
    epoll: OwnedFd,
    /// Connections whose link's memory is still to come.
    callers: Slab<CloseOnFork>,
    /// Connections whose answer is still to come, by LID.
    offers: BTreeMap<u16, CloseOnFork>,
    /// Whether callers wait for descriptors or memory, of which epoll says nothing.
    is_short: bool,
}

fn name(lid: u16) -> io::Result<SocketAddrUnix> {
    let name = format!("tagwire/{WIRE_VERSION}/{}/{lid}", geteuid().as_raw());
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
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

/// Takes a free LID, at random so that a stale one is seldom in use again.
fn listen() -> io::Result<(u16, CloseOnFork)> {
    let listener = new_socket(SocketType::SEQPACKET)?;
    let first = fastrand::u16(1..=UNICAST_LIDS);
    for lid in (first..=UNICAST_LIDS).chain(1..first) {
        match net::bind(&listener, &name(lid)?) {
            Err(Errno::ADDRINUSE) => continue,
            bound => bound?,
        }
        net::listen(&listener, 4096)?;
        return Ok((lid, listener));
    }
    Err(io::ErrorKind::AddrInUse.into())
}

impl SocketSubnet {
    pub(crate) fn join() -> io::Result<Self> {
        // It comes from the kernel: the process's generator may be seeded.
        let mut id = NicId(0);
        getrandom(id.0.as_mut_bytes(), GetRandomFlags::empty())?;
        let (neighbours, mailbox) = (SocketNeighbours::new()?, new_socket(SocketType::DGRAM)?);
        net::bind(&mailbox, &neighbours.name(id)?)?;
        let (bell_file, bell) = new_memory("tagwire-bell", BELL_BYTES)?;
        let (lid, listener) = listen()?;
        let subnet = Self {
            lid,
            id,
            identity: identity()?,
            listener,
            mailbox,
            neighbours: Arc::new(neighbours),
            bell: BellPage::new(bell),
            bell_file,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            callers: Slab::new(),
            offers: BTreeMap::new(),
            is_short: false,
        };
        subnet.watch(&subnet.listener, LISTENER)?;
        let data = epoll::EventData::new_u64(MAILBOX);
        epoll::add(&subnet.epoll, &subnet.mailbox, data, epoll::EventFlags::IN)?;
        Ok(subnet)
    }

    /// Readable when there is an event, or a wake-up.
    pub(crate) fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Each arrival is reported once, so that one which has to wait keeps nobody awake.
    fn watch(&self, socket: &CloseOnFork, name: u64) -> io::Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, epoll::EventData::new_u64(name), flags)?)
    }

    /// Closing is not enough while a child that is being forked has the descriptor too.
    fn forget(&self, socket: CloseOnFork) {
        let _ = epoll::delete(&self.epoll, &socket);
    }

    fn channel(&self, pages: Pages) -> Channel {
        Channel::new(pages, Some(Arc::clone(&self.neighbours) as _))
    }

    /// Takes the links that wait at the listener. It fails only for a shortage.
    fn accept(&mut self, events: &mut Vec<SubnetEvent>) -> io::Result<()> {
        for _ in 0..BATCH {
            let socket = match CloseOnFork::open(|| net::accept_with(&self.listener, FLAGS)) {
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::CONNABORTED | Errno::INTR) => continue,
                socket => socket?,
            };
            let name = CALLER + self.callers.vacant_key() as u64;
            match check_user(&socket).and_then(|()| self.watch(&socket, name)) {
                Ok(()) => {
                    let key = self.callers.insert(socket);
                    self.hear_caller(key, events)?;
                }
                Err(error) => tagwire_hal::warn!("refused a link: {error}"),
            }
        }
        // This has epoll report the listener again, if more wait.
        let (data, flags) = (epoll::EventData::new_u64(LISTENER), epoll::EventFlags::IN);
        Ok(epoll::modify(&self.epoll, &self.listener, data, flags | epoll::EventFlags::ET)?)
    }

    /// Takes a caller's link, if it has come. It fails only for a shortage.
    fn hear_caller(&mut self, key: usize, events: &mut Vec<SubnetEvent>) -> io::Result<()> {
        let Some(socket) = self.callers.get(key) else { return Ok(()) };
        let mut offer = [0u64; 2];
        match receive(socket, offer.as_mut_bytes(), LINK_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            Err(error) if is_shortage(&error) => return Err(error),
            Ok(Some(pages)) => {
                let [lid, producer] = offer;
                let channel = self.channel(pages).accepted(self.id, NicId(producer));
                events.push(SubnetEvent::Opened(lid as u16, channel));
                // A user may have only so many descriptors on their way at once.
                _ = send(socket, &[0], Some(&self.bell_file)).or_else(|_| send(socket, &[0], None));
            }
            Ok(None) | Err(_) => {}
        }
        let socket = self.callers.remove(key);
        self.forget(socket);
        Ok(())
    }

    fn hear_answer(&mut self, lid: u16) -> Option<SubnetEvent> {
        let event = match receive(self.offers.get(&lid)?, &mut [0], BELL_BYTES) {
            Ok(bell) => SubnetEvent::Answered(lid, bell.map(BellPage::new)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            Err(error) if is_shortage(&error) => SubnetEvent::Answered(lid, None),
            Err(_) => SubnetEvent::Refused(lid),
        };
        self.withdraw(lid);
        Some(event)
    }

    fn read_mailbox(&self, events: &mut Vec<SubnetEvent>) {
        for _ in 0..BATCH {
            let mut lid = [0; 2];
            match net::recv(&self.mailbox, &mut lid, RecvFlags::empty()) {
                Ok((2, _)) => events.push(SubnetEvent::Closed(u16::from_ne_bytes(lid))),
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }

    fn retry_callers(&mut self, events: &mut Vec<SubnetEvent>) -> io::Result<()> {
        let keys: Vec<_> = self.callers.iter().map(|(key, _)| key).collect();
        keys.into_iter().try_for_each(|key| self.hear_caller(key, events))?;
        self.accept(events)
    }
}

impl Subnet for SocketSubnet {
    fn lid(&self) -> u16 {
        self.lid
    }

    fn renumber(&mut self) -> io::Result<()> {
        let (lid, listener) = listen()?;
        self.watch(&listener, LISTENER)?;
        let old = std::mem::replace(&mut self.listener, listener);
        self.forget(old);
        self.lid = lid;
        Ok(())
    }

    fn identity(&self) -> u32 {
        self.identity
    }

    fn bell(&self) -> BellPage {
        self.bell.clone()
    }

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        let socket = new_socket(SocketType::SEQPACKET)?;
        net::connect(&socket, &name(lid)?)?;
        check_user(&socket)?;
        let (file, pages) = new_memory("tagwire-link", LINK_BYTES)?;
        self.watch(&socket, OFFER + u64::from(lid))?;
        send(&socket, [self.lid.into(), self.id.0].as_bytes(), Some(&file))?;
        self.offers.insert(lid, socket);
        Ok(self.channel(pages))
    }

    fn withdraw(&mut self, lid: u16) {
        if let Some(socket) = self.offers.remove(&lid) {
            self.forget(socket);
        }
    }

    fn events(&mut self) -> Vec<SubnetEvent> {
        let (mut space, mut events) = ([MaybeUninit::uninit(); BATCH], Vec::new());
        let ready = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()));
        let mut taken = if self.is_short { self.retry_callers(&mut events) } else { Ok(()) };
        for name in ready.iter().flat_map(|ready| ready.0.iter()).map(|event| event.data.u64()) {
            match name {
                MAILBOX => self.read_mailbox(&mut events),
                LISTENER => taken = taken.and_then(|()| self.accept(&mut events)),
                CALLER.. => {
                    let key = (name - CALLER) as usize;
                    taken = taken.and_then(|()| self.hear_caller(key, &mut events));
                }
                _ => events.extend(self.hear_answer((name - OFFER) as u16)),
            }
        }
        if let (false, Err(error)) = (std::mem::replace(&mut self.is_short, taken.is_err()), taken)
        {
            tagwire_hal::warn!("links from other NICs have to wait: {error}{}", remedy(&error));
        }
        events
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
        let new_socket = || new_socket(SocketType::SEQPACKET);
        let dial = || new_socket().inspect(|socket| net::connect(socket, &own).unwrap()).unwrap();
        let stranger = as_another_user(dial);
        assert!(subnet.events().is_empty() && subnet.callers.is_empty());
        assert_eq!(net::recv(&stranger, &mut [0], RecvFlags::empty()).unwrap().0, 0);
        let _friend = dial();
        assert!(subnet.events().is_empty() && subnet.callers.len() == 1);

        let lid = SocketSubnet::join().unwrap().lid;
        let (vacant, squatter) = (name(lid).unwrap(), new_socket().unwrap());
        as_another_user(|| net::bind(&squatter, &vacant).and_then(|()| net::listen(&squatter, 1)))
            .unwrap();
        assert_eq!(subnet.connect(lid).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }
}
