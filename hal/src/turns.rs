//! Getting the core soon, for a thread that shares it with one that computes.

#![allow(unsafe_code)]

/// Shorter than any default turn on two cores or more, and long enough for most of its jobs.
const SHORT_TURN_NS: u64 = 1_000_000;

/// Asks for short turns on the core. From Linux 6.12, a thread that has them displaces one
/// with longer turns as soon as it wakes. Its share of the time stays the same.
pub fn ask_for_short_turns() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: the attributes are integers, and the kernel touches only `SIZE` bytes of them.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, SIZE, 0) == 0
            && own.sched_policy == libc::SCHED_OTHER as u32
        {
            own.sched_runtime = SHORT_TURN_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw mut own, 0);
        }
    }
}
