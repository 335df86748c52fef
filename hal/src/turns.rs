//! Getting the core soon, for a thread that shares it with one that computes.

#![allow(unsafe_code)]

/// Shorter than any default turn on two cores or more, and long enough for most of its jobs.
const SHORT_TURN_NS: u64 = 1_000_000;

const HIGHEST_PRIORITY: i32 = -20;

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
            own.sched_runtime = SHORT_TURN_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw mut own, 0);
            own.sched_nice = HIGHEST_PRIORITY;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw mut own, 0);
        }
    }
}
