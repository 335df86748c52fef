//! An endpoint, and which of its peers each number of its address vector is.

use std::sync::{Arc, OnceLock};

use tagwire::{Address, Endpoint, Error, HostPort, MAX_NAMED_CONTEXTS, Peer};

use crate::addresses::{Addresses, NOBODY, Sender};
use crate::atomic_map::AtomicMap;
use crate::boundary::lock;
use crate::errno::{Errno, Result, refuse, require};
use crate::job::{self, mpich, open_mpi};
use crate::sys::*;

/// What has been looked up. It changes only under the address vector's lock.
#[derive(Default)]
struct PeerCache {
    peers: AtomicMap,
    /// By peer. It counts only while `peers` agrees.
    numbers: AtomicMap,
}

pub struct Directory {
    endpoint: Endpoint,
    /// What `fi_getname` gives.
    name: Address,
    caps: u64,
    cache: PeerCache,
    addresses: OnceLock<Arc<Addresses>>,
    /// Open MPI 4 takes any refusal of a send to mean that it should try again, and Intel MPI
    /// ignores it.
    hangs_if_refused: bool,
}

impl Directory {
    /// Has the endpoint listen on `source`, if there is one.
    pub fn new(endpoint: Endpoint, caps: u64, source: Option<HostPort>) -> Result<Self> {
        let bound = source.map(|source| endpoint.listen(&source.to_string())).transpose()?;
        // A caller has no other way to learn a port that was picked for it.
        let picked = bound.filter(|&bound| Some(bound.port()) != source.map(|own| own.port()));
        let name = picked.map_or(endpoint.address(), Address::from);
        Ok(Self {
            endpoint,
            name,
            caps,
            cache: PeerCache::default(),
            addresses: OnceLock::new(),
            hangs_if_refused: open_mpi::is_opening_old_route() || mpich::is_intel_starting(),
        })
    }

    pub fn name(&self) -> Address {
        self.name
    }

    /// The caller holds the address vector's lock.
    pub fn forget(&self, number: u64) {
        self.cache.peers.set(number as usize, None);
    }

    /// Has the endpoint forget `address`, which may be a peer of it without having been looked up.
    pub fn remove(&self, address: &Address) {
        // This fails for an address that it cannot reach, or if it has failed itself. Then there
        // is nothing to forget.
        _ = self.endpoint.insert(address).and_then(|peer| self.endpoint.remove(peer));
    }

    /// The address of a completion's sender. If that was removed since, its `Peer` is stale, but
    /// the completion has kept the index for the same address.
    fn address_of(&self, sender: Peer) -> Option<Address> {
        self.endpoint.address_of(Peer::from_index(sender.index())?).ok()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn caps(&self) -> u64 {
        self.caps
    }

    pub fn bind(self: &Arc<Self>, addresses: &Arc<Addresses>) -> Result {
        let bound = self.addresses.get_or_init(|| {
            lock(&addresses.entries).bind(self);
            Arc::clone(addresses)
        });
        require(Arc::ptr_eq(bound, addresses), FI_EINVAL, "an endpoint has one address vector")
    }

    pub fn addresses(&self) -> Result<&Addresses> {
        let missing = || refuse(FI_ENOAV, "the endpoint has no address vector; bind one first");
        self.addresses.get().map(Arc::as_ref).ok_or_else(missing)
    }

    #[inline]
    fn known(&self, number: fi_addr_t) -> Option<Peer> {
        self.cache.peers.get(number as usize).and_then(Peer::from_index)
    }

    /// The peer, and the context of it, that a message for `number` goes to.
    #[inline]
    pub fn destination(&self, number: fi_addr_t) -> Result<Peer> {
        Ok(match self.known(number) {
            Some(peer) => peer,
            None => self.look_up(number, self.caps & FI_NAMED_RX_CTX != 0)?,
        })
    }

    /// The peer that a receive from `number` is kept for, if any.
    #[inline]
    pub fn source(&self, number: fi_addr_t) -> Result<Option<Peer>> {
        if number == NOBODY || self.caps & FI_DIRECTED_RECV == 0 {
            return Ok(None);
        }
        Ok(Some(match self.known(number) {
            Some(peer) => peer,
            None => self.look_up(number, false)?,
        }))
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self, number: fi_addr_t, named: bool) -> Result<Peer> {
        let addresses = self.addresses()?;
        let (number, context) = addresses.split(number);
        let peer = match self.known(number) {
            Some(peer) => peer,
            None => {
                let mut entries = lock(&addresses.entries);
                let address = entries.resolve(number, self.endpoint.connect_timeout())?;
                match self.remember(number as usize, &address).map_err(Errno::from) {
                    Err(_) if self.hangs_if_refused => job::end_rank("wait for ever"),
                    peer => peer?,
                }
            }
        };
        let context = if named { context as usize } else { 0 };
        require(context < MAX_NAMED_CONTEXTS, FI_EINVAL, "no endpoint has that receive context")?;
        Ok(peer.at(context))
    }

    /// Inserting keeps the peer's index its own, so the cache holds until the number is removed.
    /// The caller holds the address vector's lock.
    fn remember(&self, number: usize, address: &Address) -> std::result::Result<Peer, Error> {
        let peer = self.endpoint.insert(address)?;
        self.cache.peers.set(number, Some(peer.index()));
        if self.caps & FI_SOURCE != 0 && self.cached_number(peer).is_none() {
            self.cache.numbers.set(peer.index(), Some(number));
        }
        Ok(peer)
    }

    fn cached_number(&self, peer: Peer) -> Option<usize> {
        let PeerCache { peers, numbers } = &self.cache;
        numbers.get(peer.index()).filter(|&own| peers.get(own) == Some(peer.index()))
    }

    /// A sender's number, unless it is unknown and must be looked for as a [`Sender`].
    pub fn number_of(&self, peer: Peer) -> Option<fi_addr_t> {
        if self.caps & FI_SOURCE == 0 {
            return Some(NOBODY);
        }
        let look_up = || {
            let address = self.address_of(peer)?;
            let entries = lock(&self.addresses.get()?.entries);
            let number = entries.find(&address).filter(|_| !entries.is_leaving(&address))? as usize;
            self.remember(number, &address).ok().map(|_| number)
        };
        self.cached_number(peer).or_else(look_up).map(|number| number as u64)
    }

    /// What an entry keeps of its sender until it is read, if the caller asked for `FI_SOURCE`.
    pub fn sender(&self, peer: Peer) -> Option<Box<Sender>> {
        let addresses = self.addresses.get().filter(|_| self.caps & FI_SOURCE != 0)?;
        let (address, entries) = (self.address_of(peer)?, &addresses.entries);
        Some(Box::new(Sender::new(address, Arc::clone(entries), self.caps & FI_SOURCE_ERR != 0)))
    }
}
