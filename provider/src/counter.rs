//! A counter of completed operations.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::alarm::Alarm;
use crate::boundary::{Errno, Result, given, lock, require, status};
use crate::domain::Domain;
use crate::object::{Head, Object, table};
use crate::queue::Queue;
use crate::source::Source;
use crate::sys::*;

const SUCCESSES: usize = 0;
const FAILURES: usize = 1;

/// The part of a counter that its sources hold.
pub struct Tally {
    counts: [AtomicU64; 2],
    alarm: Alarm,
}

impl Tally {
    #[inline(never)]
    pub fn count(&self, succeeded: bool) {
        self.counts[if succeeded { SUCCESSES } else { FAILURES }].fetch_add(1, Ordering::AcqRel);
        self.alarm.ring();
    }

    fn read(&self) -> [u64; 2] {
        self.counts.each_ref().map(|count| count.load(Ordering::Acquire))
    }
}

#[repr(C)]
pub struct Counter {
    head: Head<fid_cntr>,
    pub tally: Arc<Tally>,
    /// An operation is counted as its completion leaves its context, for the queue beside it.
    sources: Mutex<Vec<(Arc<Source>, Arc<Queue>)>>,
    /// The counts when the caller last asked whether it may sleep.
    seen: Mutex<[u64; 2]>,
    _domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Counter {
    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.tally.alarm.control(command, argument) }
    }
}

impl Counter {
    pub fn attach(&self, source: &Arc<Source>, queue: &Arc<Queue>) -> Result {
        self.tally.alarm.watch(&source.context)?;
        self.detach(source);
        lock(&self.sources).push((Arc::clone(source), Arc::clone(queue)));
        Ok(())
    }

    pub fn detach(&self, source: &Arc<Source>) {
        lock(&self.sources).retain(|(other, _)| !Arc::ptr_eq(other, source));
    }

    fn update(&self, waker: Option<&Waker>) -> [u64; 2] {
        lock(&self.sources).iter().for_each(|(source, queue)| queue.collect(source, waker));
        self.tally.read()
    }

    /// Says whether the caller may sleep on the descriptor.
    pub fn prepare_to_sleep(&self) -> bool {
        self.tally.alarm.quieten();
        let counts = self.update(None);
        lock(&self.sources).iter().for_each(|(source, _)| source.context.hand_over());
        std::mem::replace(&mut *lock(&self.seen), counts) == counts
    }
}

static CALLS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read::<SUCCESSES>),
    readerr: Some(read::<FAILURES>),
    add: Some(add::<SUCCESSES>),
    set: Some(set::<SUCCESSES>),
    wait: Some(wait),
    adderr: Some(add::<FAILURES>),
    seterr: Some(set::<FAILURES>),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    place: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let fi_cntr_attr { events, wait_obj, flags, .. } = *given(attributes)?;
        let plain = events == FI_CNTR_EVENTS_COMP && flags == 0;
        require(plain, FI_ENOSYS, "a counter counts completions, and takes no flags")?;
        let fid = Counter::fid(FI_CLASS_CNTR, context);
        let counter = Counter {
            head: Head::new(fid_cntr { fid, ops: table(&CALLS) }),
            tally: Arc::new(Tally { counts: Default::default(), alarm: Alarm::new(wait_obj)? }),
            sources: Mutex::default(),
            seen: Mutex::default(),
            _domain: Domain::share(domain),
        };
        counter.publish(place)
    })
}

unsafe extern "C" fn read<const WHICH: usize>(handle: *mut fid_cntr) -> u64 {
    // SAFETY: by the contract.
    let counter = unsafe { Counter::at(handle) };
    let update = || {
        counter.update(None);
        Ok(())
    };
    // This call has no other way to tell of a panic.
    if status(update) != 0 {
        counter.tally.counts[FAILURES].fetch_add(1, Ordering::AcqRel);
    }
    counter.tally.read()[WHICH]
}

unsafe extern "C" fn add<const WHICH: usize>(handle: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: by the contract.
    let tally = unsafe { &Counter::at(handle).tally };
    tally.counts[WHICH].fetch_add(amount, Ordering::AcqRel);
    tally.alarm.ring();
    0
}

unsafe extern "C" fn set<const WHICH: usize>(handle: *mut fid_cntr, count: u64) -> c_int {
    // SAFETY: by the contract.
    let tally = unsafe { &Counter::at(handle).tally };
    tally.counts[WHICH].store(count, Ordering::Release);
    tally.alarm.ring();
    0
}

unsafe extern "C" fn wait(handle: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: by the contract.
    let counter = unsafe { Counter::at(handle) };
    let failed_before = counter.tally.read()[FAILURES];
    let look = |waker: Option<&Waker>| match counter.update(waker) {
        [successes, _] if successes >= threshold => Some(Ok(())),
        [_, failures] => (failures != failed_before).then_some(Err(Errno(FI_EAVAIL))),
    };
    status(|| counter.tally.alarm.wait(timeout, look)?.unwrap_or(Err(Errno(FI_ETIMEDOUT))))
}
