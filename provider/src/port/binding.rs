//! Binding a port to queues and counters, and enabling it.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use tagwire::Rejected;

use super::{Port, RX, Role, TX};
use crate::addresses::Addresses;
use crate::boundary::{Result, given, lock, refuse, require};
use crate::counter::Counter;
use crate::object::Object;
use crate::queue::Queue;
use crate::source::{COUNTED, Source};
use crate::sys::*;
use crate::token::{SILENT, Tokens};

#[derive(Default)]
pub struct Bindings {
    /// Each with whether its completions are selective.
    queues: [Option<(Arc<Queue>, bool)>; 2],
    counters: [Option<Arc<Counter>>; COUNTED.len()],
    enabled: bool,
}

/// One direction of a port that is enabled.
pub struct Side {
    pub source: Arc<Source>,
    pub queue: Arc<Queue>,
    /// The mark of an operation that does not ask for a completion.
    unasked: u64,
}

impl Side {
    /// Starts an operation, given its token.
    #[inline(always)]
    pub fn post<T>(
        &self,
        context: *mut c_void,
        flags: u64,
        marks: u64,
        start: impl FnOnce(&tagwire::Context, u64) -> std::result::Result<T, Rejected>,
    ) -> Result {
        let silent = if flags & FI_COMPLETION == 0 { self.unasked } else { 0 };
        let token = self.source.tokens.issue(context, marks | silent);
        start(&self.source.context, token).map(drop).map_err(|rejected| {
            self.source.tokens.redeem(token, true);
            rejected.into()
        })
    }
}

impl Port {
    /// Whether it works in a direction, and is yet to be enabled in it.
    fn lacks(&self, wanted: usize) -> bool {
        self.sides[wanted].get().is_none()
            && !matches!(self.role, Role::Context { direction, .. } if direction != wanted)
    }

    /// # Safety
    /// `other` is null or open.
    pub(super) unsafe fn bind_to(&self, other: *mut fid, flags: u64) -> Result {
        let mut bindings = lock(&self.bindings);
        require(!bindings.enabled, FI_EOPBADSTATE, "bind an endpoint before it is enabled")?;
        let foreign = || refuse(FI_EINVAL, "that object cannot be bound to this endpoint");
        let is_scalable = matches!(self.role, Role::Scalable(_));
        // SAFETY: as the caller promises.
        unsafe {
            match given(other)?.fclass as c_int {
                FI_CLASS_EQ => Ok(()),
                FI_CLASS_AV => self
                    .directory
                    .bind(&Addresses::recognise(other, FI_CLASS_AV).ok_or_else(foreign)?),
                FI_CLASS_CQ if !is_scalable => {
                    let queue = Queue::recognise(other, FI_CLASS_CQ).ok_or_else(foreign)?;
                    let bound = (queue, flags & FI_SELECTIVE_COMPLETION != 0);
                    let flags = flags & !FI_SELECTIVE_COMPLETION;
                    fill(&mut bindings.queues, [FI_SEND, FI_RECV], flags, &bound)
                }
                FI_CLASS_CNTR if !is_scalable => {
                    let counter = Counter::recognise(other, FI_CLASS_CNTR).ok_or_else(foreign)?;
                    fill(&mut bindings.counters, COUNTED, flags, &counter)
                }
                _ => Err(foreign()),
            }
        }
    }

    pub(super) fn enable(&self) -> Result {
        let mut bindings = lock(&self.bindings);
        if !matches!(self.role, Role::Context { .. }) {
            self.directory.addresses()?;
        }
        if !bindings.enabled && !matches!(self.role, Role::Scalable(_)) {
            for direction in [TX, RX].into_iter().filter(|&direction| self.lacks(direction)) {
                self.enable_side(&bindings, direction)?;
            }
            let any = self.sides.iter().any(|side| side.get().is_some());
            require(any, FI_ENOCQ, "the endpoint has no completion queue; bind one first")?;
        }
        bindings.enabled = true;
        Ok(())
    }

    fn enable_side(&self, bindings: &Bindings, direction: usize) -> Result {
        let counters = (bindings.counters.iter().zip(COUNTED))
            .filter(|&(_, counted)| (counted == FI_RECV) == (direction == RX))
            .filter_map(|(counter, _)| counter.as_ref());
        let (queue, selective) = match bindings.queues[direction].clone() {
            Some(bound) => bound,
            None if counters.clone().next().is_some() => {
                (Arc::new(Queue::unread(&self.domain)?), true)
            }
            None => return Ok(()),
        };
        // One context serves both directions of one queue, so their completions stay in order.
        let shared = self.sides[TX].get().filter(|tx| Arc::ptr_eq(&tx.queue, &queue));
        let source = shared.map_or_else(|| self.source(bindings), |tx| Arc::clone(&tx.source));
        let attach = || {
            counters.clone().try_for_each(|counter| counter.attach(&source, &queue))?;
            if shared.is_none() { queue.attach(&source) } else { Ok(()) }
        };
        attach().inspect_err(|_| counters.clone().for_each(|counter| counter.detach(&source)))?;
        if direction == RX && self.directory.caps & FI_REMOTE_WRITE != 0 {
            source.context.take_notices(0);
        }
        let unasked = if selective { SILENT } else { 0 };
        self.sides[direction].get_or_init(|| Side { source, queue, unasked });
        Ok(())
    }

    fn source(&self, bindings: &Bindings) -> Arc<Source> {
        let named = if let Role::Context { named, .. } = self.role { named } else { 0 };
        let context = self.directory.endpoint.named(named).expect("it was opened with that many");
        let tally = |counter: &Arc<Counter>| Arc::clone(&counter.tally);
        Arc::new(Source {
            context: context.share(),
            directory: Arc::clone(&self.directory),
            tokens: Tokens::default(),
            is_counted: bindings.counters.iter().any(Option::is_some),
            tallies: bindings.counters.each_ref().map(|counter| counter.as_ref().map(tally)),
        })
    }
}

/// Puts `value` in the place of each flag that is among `flags`.
fn fill<T: Clone, const N: usize>(
    places: &mut [Option<T>; N],
    meanings: [u64; N],
    flags: u64,
    value: &T,
) -> Result {
    let known = meanings.iter().fold(0, |all, flag| all | flag);
    require(
        flags != 0 && flags & !known == 0,
        FI_EBADFLAGS,
        "those flags do not go with that object",
    )?;
    let chosen = places.iter_mut().zip(meanings).filter(|(_, flag)| flags & flag != 0);
    let chosen: Vec<_> = chosen.map(|(place, _)| place).collect();
    let free = chosen.iter().all(|place| place.is_none());
    require(free, FI_EINVAL, "another object is bound for those operations already")?;
    chosen.into_iter().for_each(|place| *place = Some(value.clone()));
    Ok(())
}

impl Drop for Port {
    fn drop(&mut self) {
        let bindings = lock(&self.bindings);
        for Side { source, queue, .. } in self.sides.iter().filter_map(|side| side.get()) {
            queue.detach(source);
            bindings.counters.iter().flatten().for_each(|counter| counter.detach(source));
        }
    }
}
