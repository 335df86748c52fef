//! A counter of completed operations.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;

use crate::boundary::{given, status};
use crate::domain::Domain;
use crate::errno::{Errno, Result, require};
use crate::object::{Head, Object, table};
use crate::queue::Queue;
use crate::source::Source;
use crate::source_set::SourceSet;
use crate::sys::*;
use crate::wait::{OnSignal, WaitObject};

const SUCCESSES: usize = 0;
const FAILURES: usize = 1;

/// The part of a counter that its sources hold.
pub struct Counts {
    values: [AtomicU64; 2],
    /// Since the caller last asked whether it may sleep. The values cannot tell: they can be set back.
    changed: AtomicBool,
    wait: WaitObject,
}

impl Counts {
    #[inline(never)]
    pub fn count(&self, succeeded: bool) {
        self.add(if succeeded { SUCCESSES } else { FAILURES }, 1);
    }

    fn add(&self, which: usize, amount: u64) {
        self.values[which].fetch_add(amount, Ordering::AcqRel);
        self.announce();
    }

    fn set(&self, which: usize, value: u64) {
        self.values[which].store(value, Ordering::Release);
        self.announce();
    }

    fn announce(&self) {
        self.changed.store(true, Ordering::Release);
        self.wait.notify();
    }

    fn read(&self) -> [u64; 2] {
        self.values.each_ref().map(|value| value.load(Ordering::Acquire))
    }
}

#[repr(C)]
pub struct Counter {
    head: Head<fid_cntr>,
    counts: Arc<Counts>,
    /// An operation is counted as its completion leaves its context, for the queue beside it.
    sources: SourceSet,
    /// Whether it counts accesses by peers.
    is_remote: AtomicBool,
    domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Counter {
    type Header = fid_cntr;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.counts.wait.control(command, argument) }
    }
}

impl Counter {
    pub fn counts(&self) -> Arc<Counts> {
        Arc::clone(&self.counts)
    }

    pub fn attach(&self, source: &Arc<Source>, queue: &Arc<Queue>) -> Result {
        self.counts.wait.watch(source.context())?;
        self.sources.insert(source, queue);
        Ok(())
    }

    pub fn detach(&self, source: &Arc<Source>) {
        self.sources.remove(source);
    }

    /// Adds each later step of `remote`, once, however many bindings lead to it.
    pub fn follow(&self, remote: &tagwire::Counter) {
        let counts = self.counts();
        self.is_remote.store(true, Ordering::Relaxed);
        remote.follow_under_lock(Arc::as_ptr(&counts).addr(), move || counts.count(true));
    }

    fn poll_targets(&self, will_sleep: bool) {
        if self.is_remote.load(Ordering::Relaxed) {
            self.domain.targets().poll(will_sleep);
        }
    }

    fn update(&self, waker: Option<&Waker>) -> [u64; 2] {
        self.sources.for_each(|source, queue| queue.collect(source, waker));
        self.poll_targets(waker.is_some());
        self.counts.read()
    }

    /// Says whether the caller may sleep on the descriptor.
    pub fn prepare_to_sleep(&self) -> bool {
        self.counts.wait.reset();
        self.update(None);
        self.poll_targets(true);
        self.sources.for_each(|source, _| source.context().hand_over());
        !self.counts.changed.swap(false, Ordering::AcqRel)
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
        // Programs wait on counters that they opened with no wait object, and other providers let them.
        let wait =
            WaitObject::new(if wait_obj == FI_WAIT_NONE { FI_WAIT_UNSPEC } else { wait_obj })?;
        let counter = Counter {
            head: Head::new(fid_cntr { fid, ops: table(&CALLS) }),
            counts: Arc::new(Counts { values: Default::default(), changed: false.into(), wait }),
            sources: SourceSet::default(),
            is_remote: false.into(),
            domain: Domain::share(domain)?,
        };
        counter.publish(place)
    })
}

unsafe extern "C" fn read<const WHICH: usize>(handle: *mut fid_cntr) -> u64 {
    let updated = status(|| {
        // SAFETY: by the contract.
        unsafe { Counter::at(handle)? }.update(None);
        Ok(())
    });
    // SAFETY: by the contract. A forked child can use its own copy of the values too.
    let counts = unsafe { &(*handle.cast::<Counter>()).counts };
    // This call has no other way to tell of an error.
    if updated != 0 {
        counts.values[FAILURES].fetch_add(1, Ordering::AcqRel);
    }
    counts.read()[WHICH]
}

unsafe extern "C" fn add<const WHICH: usize>(handle: *mut fid_cntr, amount: u64) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        unsafe { Counter::at(handle)? }.counts.add(WHICH, amount);
        Ok(())
    })
}

unsafe extern "C" fn set<const WHICH: usize>(handle: *mut fid_cntr, value: u64) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        unsafe { Counter::at(handle)? }.counts.set(WHICH, value);
        Ok(())
    })
}

unsafe extern "C" fn wait(handle: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let counter = unsafe { Counter::at(handle)? };
        let failed_before = counter.counts.read()[FAILURES];
        let look = |waker: Option<&Waker>| match counter.update(waker) {
            [successes, _] if successes >= threshold => Some(Ok(())),
            [_, failures] => (failures != failed_before).then_some(Err(Errno(FI_EAVAIL))),
        };
        // The manual gives it no early return, and OpenSHMEM aborts on one.
        let outcome = counter.counts.wait.wait(timeout, OnSignal::KeepWaiting, look)?;
        outcome.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
