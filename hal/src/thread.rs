//! Threads of the library's own, in a process that belongs to the user.

#![allow(unsafe_code)]

use std::io;
use std::thread::JoinHandle;

/// A thread raises these itself, and the kernel kills the process if it has blocked them.
const FAULTS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Shorter than any default turn on two cores or more, and long enough for most of its jobs.
const SHORT_TURN_NS: u64 = 1_000_000;

const HIGHEST_PRIORITY: i32 = -20;

/// Starts a thread that takes none of the signals that are sent to the process.
pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    // A thread is born with its creator's mask, so no signal can slip in before it starts.
    // SAFETY: a signal set is plain integers, and the calls touch only these two.
    unsafe {
        let (mut blocked, mut before): (libc::sigset_t, libc::sigset_t) = std::mem::zeroed();
        libc::sigfillset(&raw mut blocked);
        FAULTS.into_iter().for_each(|fault| _ = libc::sigdelset(&raw mut blocked, fault));
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const blocked, &raw mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        thread
    }
}

/// Asks for short turns on the core, and for a high priority if the process may have one.
///
/// From Linux 6.12, a thread with short turns mostly displaces another as soon as it wakes.
/// Without the priority, it waits for the scheduler's next tick once it has had its share.
pub fn ask_for_prompt_turns() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: the attributes are integers, and the kernel touches only `SIZE` bytes of them.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, SIZE, 0) == 0
            && own.sched_policy == libc::SCHED_OTHER as u32
        {
            // A thread or a process that a task starts here must not inherit the priority.
            own.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
            own.sched_runtime = SHORT_TURN_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw mut own, 0);
            own.sched_nice = HIGHEST_PRIORITY;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw mut own, 0);
        }
    }
}
