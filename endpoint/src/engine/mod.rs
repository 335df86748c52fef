//! One matching domain: its queues, its peers and its operations in flight.
//!
//! Everything here runs under the domain's lock.

mod arrivals;
mod closing;
mod completions;
mod connection;
mod credit;
mod handshake;
mod offload;
mod outbox;
mod peers;
mod pins;
mod progress;
mod protocol;
mod receiving;
mod sending;
mod transmit;
mod waiting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tagwire_driver::{CompletionQueue, DatagramQueue, SharedQueue, SharedQueueShape, TagList};
use tagwire_matching::Matcher;

use self::completions::Finished;
use self::connection::{Connection, Directory};
use self::credit::Budget;
use self::offload::Receives;
use self::outbox::{Pools, RESERVED_PLACES, SHARED_PLACES};
use self::peers::Peers;
use self::protocol::{BUFFER_LEN, HANDSHAKE_QKEY};
pub(crate) use self::receiving::Claimed;
use self::sending::Send;
use self::waiting::{Storage, Waiting};
use crate::backend::{Backend, Nic};
use crate::{Address, Error, Offload, Peer, Stats};

/// Buffers for messages that the NIC does not match.
const BUFFERS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) offload: Offload,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) send_limit: usize,
    pub(crate) receive_limit: usize,
    pub(crate) connections: usize,
    pub(crate) unexpected_budget: usize,
}

pub(crate) struct Engine {
    // Fields drop in order: queue pairs go before the buffers and queues that they use.
    connections: Slab<Connection>,
    receives: Receives,
    sends: Slab<Send>,
    datagrams: DatagramQueue<Backend>,
    shared: SharedQueue<Backend>,
    cq: CompletionQueue<Backend>,
    pools: Pools,
    nic: Arc<Nic>,

    options: Options,
    address: Address,
    peers: Peers,
    connection_of_qp: Directory,
    /// Numbers that the NIC can tell a new peer by.
    free_numbers: Vec<u8>,
    /// Those of failed peers, until their entries have left the NIC's list.
    stale_numbers: Vec<u8>,

    matcher: Matcher<Waiting>,
    storage: Storage,
    budget: Budget,
    completions: VecDeque<Finished>,
    receives_unread: usize,

    /// Connections that may have something to post.
    flagged: Vec<u16>,
    /// Connections to tear down.
    doomed: Vec<u16>,
    /// Handshakes wait until failed connections are gone, whose numbers new ones may get.
    hellos: Vec<Vec<u8>>,
    next_tick: Duration,
    first_to_remind: usize,
    closing: bool,
    /// Messages that failed with no completion that anybody will read.
    undelivered: u64,
    warned_of_injects: bool,
    failure: Option<Error>,
    stats: Stats,
}

impl Engine {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        tags: u16,
        options: Options,
    ) -> Result<Self, tagwire_driver::Error> {
        let tags = if options.offload == Offload::Off { 0 } else { tags };
        // Room for a completion for everything at once, as when every queue pair is flushed.
        let requests = SHARED_PLACES + RESERVED_PLACES * options.connections;
        let fixed = BUFFERS
            + DatagramQueue::<Backend>::MAX_COMPLETIONS
            + TagList::<Backend>::max_completions(tags);
        let cq = CompletionQueue::new(nic, requests + fixed)?;
        let (list, shared) = match shared_queue(&cq, tags) {
            Err(refusal @ tagwire_driver::Error::Refused { .. }) if tags > 0 => {
                log::warn!("matching in software: {refusal}");
                shared_queue(&cq, 0)?
            }
            other => other?,
        };
        let receives = Receives::new(nic, list, shared.tags(), options.offload)?;
        let datagrams = DatagramQueue::new(&cq, HANDSHAKE_QKEY)?;
        let address = Address::new(
            nic.port().address,
            datagrams.qpn(),
            std::array::from_fn(|_| fastrand::u8(..)),
        );
        Ok(Self {
            connections: Slab::new(),
            pools: Pools::new(nic)?,
            matcher: Matcher::new(shared.tags()),
            receives,
            sends: Slab::new(),
            datagrams,
            shared,
            cq,
            nic: Arc::clone(nic),
            options,
            address,
            peers: Peers::new(&address),
            connection_of_qp: Directory::default(),
            free_numbers: (1..=u8::MAX).rev().collect(),
            stale_numbers: Vec::new(),
            storage: Storage::new(),
            budget: Budget::new(options.unexpected_budget),
            completions: VecDeque::new(),
            receives_unread: 0,
            flagged: Vec::new(),
            doomed: Vec::new(),
            hellos: Vec::new(),
            next_tick: Duration::ZERO,
            first_to_remind: 0,
            closing: false,
            undelivered: 0,
            warned_of_injects: false,
            failure: None,
            stats: Stats::default(),
        })
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn connect_timeout(&self) -> Option<Duration> {
        self.options.connect_timeout
    }

    pub(crate) fn insert(&mut self, address: &Address) -> Peer {
        self.peers.insert(address)
    }

    pub(crate) fn address_of(&self, peer: Peer) -> Result<Address, Error> {
        self.peers.address(peer)
    }

    pub(crate) fn stats(&self) -> Stats {
        let declines = self.matcher.declines();
        Stats {
            declined_mapping: self.receives.unmappable,
            declined_list_full: declines.list_full,
            declined_order: declines.order,
            ..self.stats
        }
    }

    /// Fails if the device has.
    #[inline]
    fn check(&self) -> Result<(), Error> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.clone()))
    }
}

type Queues = (Option<TagList<Backend>>, SharedQueue<Backend>);

fn shared_queue(cq: &CompletionQueue<Backend>, tags: u16) -> Result<Queues, tagwire_driver::Error> {
    let shared =
        SharedQueue::new(cq, SharedQueueShape { buffers: BUFFERS, buffer_len: BUFFER_LEN, tags })?;
    Ok(((tags > 0).then(|| TagList::new(cq, &shared)).transpose()?, shared))
}
