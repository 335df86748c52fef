//! Keeping a forked child away from what its parent has open.
//!
//! A child shares its parent's descriptors, and has copies of its locks and objects but none of
//! its other threads. It must not use or destroy any of that, nor keep it open: peers learn of a
//! death when the descriptors close.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The count of forks lies above every address.
const ONE_FORK: usize = 1 << 48;

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicUsize = AtomicUsize::new(0);
/// The descriptors that a child closes. A fork waits for this lock.
static PRIVATE: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Held = ManuallyDrop<MutexGuard<'static, BTreeSet<RawFd>>>;

thread_local! {
    /// That lock, while this thread forks.
    static HELD: Cell<Option<Held>> = const { Cell::new(None) };
}

fn watch_for_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    // Two threads may both register, and the handlers allow for that. A `Once` that was under
    // way at a fork would block the child for ever.
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handlers are functions of this library, which glibc forgets if it is unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        WATCHING.store(true, Ordering::Release);
    }
}

fn lock_private() -> MutexGuard<'static, BTreeSet<RawFd>> {
    PRIVATE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(HELD.take().or_else(|| Some(ManuallyDrop::new(lock_private()))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut private) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    GENERATION.fetch_add(ONE_FORK, Ordering::Relaxed);
    crate::logging::forget_other_threads();
    // The set is leaked, as a child of many threads should not call the allocator here.
    for &descriptor in &*ManuallyDrop::new(std::mem::take(&mut *private)) {
        // SAFETY: its owner is a `CloseOnFork`, which a child neither uses nor drops.
        unsafe { libc::close(descriptor) };
    }
}

/// Runs `action` while no thread can fork.
pub(crate) fn without_forks<R>(action: impl FnOnce() -> R) -> R {
    watch_for_forks();
    let _held = lock_private();
    action()
}

/// A process, as distinct from the children that it forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    /// The one that is running.
    pub fn current() -> Self {
        watch_for_forks();
        Self(Self::high_bits())
    }

    /// Whether this is the one that is running. It takes no system call.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == Self::high_bits()
    }

    /// Differs from a parent's, in bits that no address has.
    #[inline]
    pub(crate) fn high_bits() -> usize {
        GENERATION.load(Ordering::Relaxed)
    }
}

/// A value that only the process which made it drops. A forked child leaks its copy.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    process: Process,
    value: ManuallyDrop<T>,
}

impl<T> ProcessLocal<T> {
    /// Ties `value` to the running process.
    pub fn new(value: T) -> Self {
        Self { process: Process::current(), value: ManuallyDrop::new(value) }
    }

    /// Whether this is a forked child's copy.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessLocal<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: this is the value's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A static that each process has to itself: a forked child starts with a new default value.
pub struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    /// One with no value yet.
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&self) -> &'static T {
        loop {
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or a box that was leaked below.
            match unsafe { known.as_ref() } {
                Some((process, value)) if process.is_current() => return value,
                _ => {
                    let new = Box::into_raw(Box::new((Process::current(), T::default())));
                    let (set, failed) = (Ordering::Release, Ordering::Relaxed);
                    if self.0.compare_exchange(known, new, set, failed).is_err() {
                        // SAFETY: another thread was first, so nobody has seen this box.
                        drop(unsafe { Box::from_raw(new) });
                    }
                }
            }
        }
    }
}

/// An owner of descriptors that every forked child closes at once.
#[derive(Debug)]
pub struct CloseOnFork<T = OwnedFd> {
    process: Process,
    descriptors: Vec<RawFd>,
    owner: ManuallyDrop<T>,
}

impl CloseOnFork {
    /// Has `open` make a descriptor, with no fork in between.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        Self::open_many(|| open().map(|descriptor| (vec![descriptor.as_raw_fd()], descriptor)))
    }
}

impl<T> CloseOnFork<T> {
    /// The same, for an `open` that lists the descriptors of the owner that it makes.
    pub(crate) fn open_many<E>(
        open: impl FnOnce() -> Result<(Vec<RawFd>, T), E>,
    ) -> Result<Self, E> {
        let process = Process::current();
        let mut private = lock_private();
        let (descriptors, owner) = open()?;
        private.extend(&descriptors);
        Ok(Self { process, descriptors, owner: ManuallyDrop::new(owner) })
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        assert!(self.process.is_current(), "a forked child has closed its parent's descriptors");
        &self.owner
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        OwnedFd::as_fd(self)
    }
}

impl<T> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut private = lock_private();
            self.descriptors.iter().for_each(|descriptor| _ = private.remove(descriptor));
            // SAFETY: this is the owner's last use.
            unsafe { ManuallyDrop::drop(&mut self.owner) }
        }
    }
}

/// Whether `check` holds in a forked child.
#[cfg(test)]
pub(crate) fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child takes no lock that another test may hold, and never returns.
    unsafe {
        match libc::fork() {
            0 => {
                let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
                libc::_exit((!held.unwrap_or(false)).into())
            }
            child => libc::waitpid(child, &raw mut status, 0) == child && status == 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_closes_private_descriptors_and_has_statics_of_its_own() {
        static COUNT: PerProcess<AtomicUsize> = PerProcess::new();
        COUNT.get().store(7, Ordering::Relaxed);
        let file = CloseOnFork::open(|| std::fs::File::open("/dev/null").map(OwnedFd::from));
        let file = file.unwrap();
        let number = file.as_fd().as_raw_fd();
        // SAFETY: this only asks about a descriptor.
        let is_open = || unsafe { libc::fcntl(number, libc::F_GETFD) } >= 0;
        assert!(holds_in_child(|| !is_open() && COUNT.get().load(Ordering::Relaxed) == 0));
        assert!(is_open() && COUNT.get().load(Ordering::Relaxed) == 7);
    }
}
