//! One matching domain: its queues, its peers and its operations in flight.
//!
//! Everything here runs under the domain's lock.

mod arrivals;
mod closing;
mod completions;
mod connection;
mod credit;
mod express;
mod handshake;
mod landings;
mod lane;
mod links;
mod notices;
mod offload;
mod outbox;
mod pieces;
mod pins;
mod progress;
mod promises;
mod protocol;
mod queues;
mod recall;
mod receiving;
mod sending;
mod table;
mod tasks;
mod timers;
mod tokens;
mod transfers;
mod transmit;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use tagwire_driver::{CompletionQueue, DatagramQueue, SharedQueue, SharedQueueShape, TagList};
use tagwire_hal::{Device, Idle};
use tagwire_matching::Matcher;

use self::connection::{Connection, Directory};
use self::credit::Budget;
use self::express::Express;
pub(crate) use self::express::ONE_BLOCK;
use self::lane::Lane;
use self::links::Links;
use self::notices::Notices;
use self::offload::Receives;
use self::outbox::{Pools, RESERVED_PLACES, SHARED_PLACES};
use self::pieces::Pieces;
pub(crate) use self::progress::POLLS_PER_CLOCK;
use self::promises::Promise;
pub(crate) use self::protocol::EAGER_MAX;
use self::protocol::{BUFFER_LEN, HANDSHAKE_QKEY};
use self::queues::Queue;
pub(crate) use self::queues::{Injector, Ticket};
pub(crate) use self::receiving::Claimed;
use self::sending::{MAX_KEPT_INJECTS, Send};
use self::table::Table;
use self::tasks::Tasks;
pub(crate) use self::tasks::{Callback, Turn};
use self::tokens::Tokens;
pub(crate) use self::transfers::Transfer;
use self::waiting::{Storage, Waiting};
use crate::backend::{Backend, Nic};
use crate::book::Book;
use crate::deferred::Deferred;
use crate::{Address, Error, Limit, Limits, MAX_TAG, Offload, ProtectionDomain, Rights, Stats};

/// Buffers for messages that the NIC does not match.
const BUFFERS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) offload: Offload,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) path: tagwire_driver::Path,
    pub(crate) send_limit: usize,
    pub(crate) receive_limit: usize,
    pub(crate) connections: usize,
    pub(crate) unexpected_budget: usize,
    pub(crate) max_tag: u64,
    pub(crate) named_contexts: usize,
    pub(crate) remote_rights: Option<Rights>,
    /// Whether the device has a helper thread.
    pub(crate) helped: bool,
}

impl Options {
    pub(crate) fn limits(&self) -> Limits {
        Limits {
            sends: self.send_limit,
            receives: self.receive_limit,
            injects: MAX_KEPT_INJECTS,
            connections: self.connections,
            tag: self.max_tag,
        }
    }
}

pub(crate) struct Engine {
    // Fields drop in order: queue pairs go before the buffers and queues that they use.
    connections: Slab<Connection>,
    receives: Receives,
    lane: Lane,
    sends: Table<Send>,
    datagrams: DatagramQueue<Backend>,
    shared: SharedQueue<Backend, BUFFER_LEN>,
    cq: CompletionQueue<Backend>,
    pools: Pools,
    nic: Arc<Nic>,
    protection: ProtectionDomain,

    options: Options,
    book: Arc<Book>,
    /// Which of its endpoint's named contexts this is.
    context: u8,
    /// If it is the first, the queue pairs that take the others' handshakes.
    siblings: Vec<u32>,
    links: Links,
    connection_of_qp: Directory,
    /// Numbers that the NIC can tell a new peer by.
    free_numbers: Vec<u8>,
    /// Those of failed peers, until their entries have left the NIC's list.
    stale_numbers: Vec<u8>,

    express: Express,
    matcher: Matcher<Waiting>,
    storage: Storage,
    budget: Budget,
    /// By the number of their receive.
    pieces: HashMap<u32, Pieces>,
    /// Where a vectored payload is gathered.
    scratch: Vec<u8>,

    queues: Slab<Queue>,
    promises: Slab<Promise>,
    notices: Notices,
    tokens: Tokens,
    queues_made: u32,
    pub(crate) deferred: Deferred,
    tasks: Tasks,
    /// Calls that came to nothing, and that only trying again will help.
    misses: u64,
    helper_awaits_interrupt: bool,
    /// Whether the last poll that looked was a probe, or found completions of the NIC.
    device_had_turn: bool,
    /// What the device told an express poll, which leaves yielding to a general one.
    owed: Idle,

    /// Connections that may have something to post.
    flagged: Vec<u16>,
    /// Connections to tear down.
    doomed: Vec<u16>,
    /// Handshakes wait until failed connections are gone, whose numbers new ones may get.
    hellos: Vec<Vec<u8>>,
    next_tick: Duration,
    first_to_remind: usize,
    /// Messages that failed with no completion that anybody will read.
    undelivered: u64,
    /// What became of the device.
    failure: Option<Error>,
    /// That, or that the endpoint is closing.
    refusal: Option<Error>,
    stats: Stats,
}

impl Engine {
    /// The domains of one endpoint, and their address book.
    pub(crate) fn family(
        protection: &ProtectionDomain,
        tags: u16,
        options: Options,
    ) -> Result<(Vec<Self>, Arc<Book>), tagwire_driver::Error> {
        let mut engines = vec![Self::new(protection, tags, options, None)?];
        let book = Arc::clone(&engines[0].book);
        for context in 1..options.named_contexts {
            let engine = Self {
                context: context as u8,
                ..Self::new(protection, tags, options, Some(&book))?
            };
            engines[0].siblings.push(engine.datagrams.qpn());
            engines.push(engine);
        }
        Ok((engines, book))
    }

    fn new(
        protection: &ProtectionDomain,
        tags: u16,
        options: Options,
        book: Option<&Arc<Book>>,
    ) -> Result<Self, tagwire_driver::Error> {
        let nic: &Arc<Nic> = &protection.host().nic;
        let tags = if options.offload == Offload::Off { 0 } else { tags };
        // Room for a completion for everything at once, as when every queue pair is flushed.
        let requests = SHARED_PLACES + 2 * RESERVED_PLACES * options.connections;
        let fixed = BUFFERS
            + DatagramQueue::<Backend>::MAX_COMPLETIONS
            + TagList::<Backend>::max_completions(tags);
        let cq = CompletionQueue::on_path(nic, requests + fixed, options.path)?;
        let (list, shared) = match shared_queue(&cq, tags) {
            Err(refusal @ tagwire_driver::Error::Refused { .. }) if tags > 0 => {
                log::warn!("matching in software: {refusal}");
                shared_queue(&cq, 0)?
            }
            other => other?,
        };
        let mut receives = Receives::new(nic, list, shared.tags(), options.offload)?;
        let datagrams = DatagramQueue::new(&cq, HANDSHAKE_QKEY)?;
        let nonce = crate::address::new_nonce()?;
        let book = book.cloned().unwrap_or_else(|| {
            Arc::new(Book::new(Address::new(options.path.port().address, datagrams.qpn(), nonce)))
        });
        let numbers = if options.max_tag == MAX_TAG { u8::MAX } else { 0 };
        Ok(Self {
            connections: Slab::new(),
            pools: Pools::new(nic)?,
            matcher: Matcher::new(shared.tags())
                .counting_from(nic.device().counter_origin() as u16),
            lane: Lane::new(&mut receives.table, shared.tags() > 0),
            express: Express::CLOSED,
            receives,
            sends: Table::new(),
            datagrams,
            shared,
            cq,
            nic: Arc::clone(nic),
            options,
            book,
            context: 0,
            siblings: Vec::new(),
            links: Links::new(),
            connection_of_qp: Directory::new(),
            free_numbers: (1..=numbers).rev().collect(),
            stale_numbers: Vec::new(),
            storage: Storage::new(),
            budget: Budget::new(options.unexpected_budget / options.named_contexts),
            pieces: HashMap::new(),
            scratch: Vec::new(),
            queues: Slab::new(),
            promises: Slab::new(),
            notices: Notices::default(),
            tokens: None,
            queues_made: 0,
            deferred: Deferred::default(),
            protection: protection.clone(),
            tasks: Tasks::default(),
            misses: 0,
            helper_awaits_interrupt: false,
            device_had_turn: false,
            owed: Idle::Poll,
            flagged: Vec::new(),
            doomed: Vec::new(),
            hellos: Vec::new(),
            next_tick: Duration::ZERO,
            first_to_remind: 0,
            undelivered: 0,
            failure: None,
            refusal: None,
            stats: Stats::default(),
        })
    }

    pub(crate) fn stats(&self) -> Stats {
        let declines = self.matcher.declines();
        let (pushed, taken) = self.lane.totals();
        let (declined_small, declined_no_list) = self.receives.declined_at_once(pushed);
        Stats {
            matched_software: self.stats.matched_software + taken,
            nic_completions: self.stats.nic_completions + taken,
            declined_small,
            declined_no_list,
            declined_mapping: self.receives.unmappable,
            declined_list_full: declines.list_full,
            declined_order: declines.order,
            posted_receives: self.matcher.posted() as u64,
            waiting_messages: self.matcher.waiting() as u64,
            unread_completions: self
                .queues
                .iter()
                .map(|(_, own)| own.completions.len() as u64)
                .sum(),
            mappings: self.receives.pins.mappings,
            mapping_microseconds: self.receives.pins.time.as_micros() as u64,
            pinned_bytes: self.receives.pins.pinned as u64,
            connections: self.connections.len() as u64,
            ..self.stats
        }
    }

    /// Changes whenever a receive is posted.
    pub(crate) fn receives_posted(&self) -> u64 {
        self.receives.posted + self.lane.end
    }

    #[cold]
    fn try_again(&mut self, limit: Limit) -> Error {
        *match limit {
            Limit::Sends => &mut self.stats.again_sends,
            Limit::Receives => &mut self.stats.again_receives,
            Limit::Injects => &mut self.stats.again_injects,
        } += 1;
        self.misses += 1;
        Error::TryAgain(limit)
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.refusal.is_some()
    }

    /// Fails if the device has, or the endpoint is closing.
    #[inline(always)]
    fn check(&self) -> Result<(), Error> {
        if self.refusal.is_some() { self.refused() } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn refused(&self) -> Result<(), Error> {
        self.refusal.clone().map_or(Ok(()), Err)
    }
}

type Queues = (Option<TagList<Backend>>, SharedQueue<Backend, BUFFER_LEN>);

fn shared_queue(cq: &CompletionQueue<Backend>, tags: u16) -> Result<Queues, tagwire_driver::Error> {
    let shared = SharedQueue::new(cq, SharedQueueShape { buffers: BUFFERS, tags })?;
    Ok(((tags > 0).then(|| TagList::new(cq, &shared)).transpose()?, shared))
}
