//! What a port shares with its aliases: its bindings, and once it is enabled, its two sides.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use hashbrown::HashMap;
use tagwire::{Claim, Context};

use super::bindings::{Bindings, REMOTE};
use super::side::Side;
use super::{RX, TX};
use crate::addresses::Addresses;
use crate::boundary::{given, lock};
use crate::counter::Counter;
use crate::directory::Directory;
use crate::domain::Domain;
use crate::errno::{Result, refuse, require};
use crate::object::Object;
use crate::queue::Queue;
use crate::source::Source;
use crate::source_set::SourceSet;
use crate::sys::*;

const DEFAULT_MIN_MULTI_RECV: usize = 64;
/// The capabilities whose operations complete here, by direction.
const LOCAL_CAPS: [u64; 2] = [FI_SEND | FI_READ | FI_WRITE, FI_RECV];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// It has this many contexts in each direction.
    Scalable([usize; 2]),
    /// It works in this direction, on this one of the endpoint's named contexts.
    Context {
        direction: usize,
        named: usize,
    },
}

pub struct PortState {
    // Fields drop in order: claims and contexts go before the endpoint.
    /// By the context of the peek that made each.
    claims: Mutex<HashMap<usize, Claim>>,
    /// They exist from `fi_enable` on.
    sides: [OnceLock<Side>; 2],
    /// With whether it is enabled.
    bindings: Mutex<(Bindings, bool)>,
    /// Those of the endpoint and all its contexts.
    sources: Arc<SourceSet>,
    min_multi_recv: AtomicUsize,
    role: Role,
    /// Those that it has in either direction.
    caps: u64,
    directory: Arc<Directory>,
    domain: Arc<Domain>,
}

impl PortState {
    pub fn new(role: Role, caps: u64, directory: Arc<Directory>, domain: Arc<Domain>) -> Self {
        Self {
            claims: Mutex::default(),
            sides: Default::default(),
            bindings: Mutex::default(),
            sources: Arc::default(),
            min_multi_recv: DEFAULT_MIN_MULTI_RECV.into(),
            role,
            caps,
            directory,
            domain,
        }
    }

    /// One context of a scalable endpoint.
    pub fn context(&self, direction: usize, index: c_int, caps: u64) -> Result<Self> {
        let (Role::Scalable(counts), Ok(index)) = (self.role, usize::try_from(index)) else {
            return Err(refuse(FI_EINVAL, "only a scalable endpoint has contexts, from 0 up"));
        };
        require(index < counts[direction], FI_EINVAL, "the endpoint has fewer contexts than that")?;
        // To a peer each named context is a sender of its own, and a directed receive names only
        // the first. Any peer may post such receives, so all transmit contexts send through that.
        let is_named = direction == RX && self.directory.caps() & FI_NAMED_RX_CTX != 0;
        let role = Role::Context { direction, named: if is_named { index } else { 0 } };
        let mut context =
            Self::new(role, caps, Arc::clone(&self.directory), Arc::clone(&self.domain));
        context.sources = Arc::clone(&self.sources);
        context.set_min_multi_recv(self.min_multi_recv());
        Ok(context)
    }

    pub fn class(&self) -> c_int {
        match self.role {
            Role::Plain => FI_CLASS_EP,
            Role::Scalable(_) => FI_CLASS_SEP,
            Role::Context { direction: TX, .. } => FI_CLASS_TX_CTX,
            Role::Context { .. } => FI_CLASS_RX_CTX,
        }
    }

    #[inline]
    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn claims(&self) -> MutexGuard<'_, HashMap<usize, Claim>> {
        lock(&self.claims)
    }

    pub fn min_multi_recv(&self) -> usize {
        self.min_multi_recv.load(Ordering::Relaxed)
    }

    pub fn set_min_multi_recv(&self, bytes: usize) {
        self.min_multi_recv.store(bytes, Ordering::Relaxed);
    }

    pub fn enabled_side(&self, direction: usize) -> Option<&Side> {
        self.sides[direction].get()
    }

    #[inline]
    pub fn side(&self, direction: usize) -> Result<&Side> {
        let why =
            "the endpoint is not enabled for that; bind a queue or a counter, and fi_enable it";
        self.sides[direction].get().ok_or_else(|| refuse(FI_EOPBADSTATE, why))
    }

    /// # Safety
    /// `other` is null or open.
    pub unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        let (bindings, enabled) = &mut *lock(&self.bindings);
        let is_scalable = matches!(self.role, Role::Scalable(_));
        // SAFETY: as the caller promises.
        unsafe {
            let class = given(other)?.fclass as c_int;
            // OpenSHMEM binds its counters late.
            let why = "bind an endpoint before it is enabled";
            require(!*enabled || class == FI_CLASS_CNTR, FI_EOPBADSTATE, why)?;
            match class {
                FI_CLASS_EQ => Ok(()),
                FI_CLASS_AV => self.directory.bind(&Addresses::recognise(other)?),
                FI_CLASS_CQ if !is_scalable => {
                    let queue = Queue::recognise(other)?;
                    bindings.bind_queue(queue, flags)
                }
                FI_CLASS_CNTR if !is_scalable => {
                    self.bind_counter(bindings, &Counter::recognise(other)?, flags)?;
                    if *enabled { self.enable_sides(bindings) } else { Ok(()) }
                }
                _ => Err(refuse(FI_EINVAL, "that object cannot be bound to this endpoint")),
            }
        }
    }

    fn bind_counter(&self, bindings: &mut Bindings, counter: &Arc<Counter>, flags: u64) -> Result {
        let why = "to count remote accesses, open the domain with FI_RMA_EVENT in its caps";
        require(flags & REMOTE == 0 || self.domain.counts_accesses(), FI_EINVAL, why)?;
        bindings.bind_counter(counter, flags)?;
        // What has ended already is not for this counter.
        for side in self.sides.iter().filter_map(OnceLock::get) {
            side.queue().collect(side.source(), None);
        }
        if flags & FI_REMOTE_READ != 0 {
            counter.follow(&self.named_context().remote_reads());
        }
        if flags & FI_REMOTE_WRITE != 0 {
            counter.follow(&self.named_context().remote_writes());
        }
        Ok(())
    }

    fn directions(&self) -> &[usize] {
        match &self.role {
            Role::Plain => &[TX, RX],
            Role::Scalable(_) => &[],
            Role::Context { direction, .. } => std::slice::from_ref(direction),
        }
    }

    pub fn enable(&self) -> Result {
        let (bindings, enabled) = &mut *lock(&self.bindings);
        if !matches!(self.role, Role::Context { .. }) {
            self.directory.addresses()?;
        }
        self.enable_sides(bindings)?;
        // The target of reads and writes has no completions, and so needs no queue.
        let needs_side = self.directions().iter().any(|&own| self.caps & LOCAL_CAPS[own] != 0);
        let has_side = self.sides.iter().any(|side| side.get().is_some());
        let why = "the endpoint has no completion queue; bind one first";
        require(has_side || !needs_side, FI_ENOCQ, why)?;
        if !std::mem::replace(enabled, true) && self.is_target() {
            self.domain.targets().insert(&self.directory);
        }
        Ok(())
    }

    /// Makes each side that has a queue or a counter, and gives it its counters. It can be repeated.
    fn enable_sides(&self, bindings: &Bindings) -> Result {
        for &direction in self.directions() {
            if self.sides[direction].get().is_none() {
                self.enable_side(bindings, direction)?;
            }
            let Some(side) = self.sides[direction].get() else { continue };
            side.source().count_with(bindings.counts());
            bindings
                .counters(direction)
                .try_for_each(|it| it.attach(side.source(), side.queue()))?;
        }
        Ok(())
    }

    fn enable_side(&self, bindings: &Bindings, direction: usize) -> Result {
        let is_counted = bindings.counters(direction).next().is_some();
        let (queue, selective) = match bindings.queue(direction) {
            Some(bound) => bound,
            None if is_counted => (Arc::new(Queue::unread(&self.domain)?), true),
            None => return Ok(()),
        };
        // One context serves both directions of one queue, so their completions stay in order.
        let shared = self.sides[TX].get().filter(|tx| Arc::ptr_eq(tx.queue(), &queue));
        let source = shared.map_or_else(|| self.new_source(), |tx| Arc::clone(tx.source()));
        if shared.is_none() {
            queue.attach(&source)?;
        }
        self.sources.insert(&source, &queue);
        if direction == RX && self.caps & FI_REMOTE_WRITE != 0 {
            source.context().take_notices(0);
        }
        let siblings = Arc::clone(&self.sources);
        self.sides[direction].get_or_init(|| Side::new(source, queue, selective, siblings));
        Ok(())
    }

    fn is_target(&self) -> bool {
        self.caps & REMOTE != 0 && !matches!(self.role, Role::Context { .. })
    }

    fn named_context(&self) -> &Context {
        let named = if let Role::Context { named, .. } = self.role { named } else { 0 };
        self.directory.endpoint().named(named).expect("it was opened with that many")
    }

    fn new_source(&self) -> Arc<Source> {
        Arc::new(Source::new(self.named_context().share(), Arc::clone(&self.directory)))
    }
}

impl Drop for PortState {
    fn drop(&mut self) {
        self.claims().clear();
        if self.is_target() {
            self.domain.targets().remove(&self.directory);
        }
        let (bindings, _) = &*lock(&self.bindings);
        let mut closing = Vec::new();
        // Receives are withdrawn before sends are waited for.
        for direction in [RX, TX] {
            let Some(side) = self.sides[direction].get() else { continue };
            side.queue().detach(side.source());
            self.sources.remove(side.source());
            for counter in bindings.counters(direction) {
                counter.detach(side.source());
                side.queue().collect(side.source(), None);
            }
            closing.push(side.source());
        }
        closing.dedup_by_key(|source| Arc::as_ptr(source));
        closing.into_iter().for_each(|source| source.close());
    }
}
