//! Counting a call's instructions, by a trap after each. The guest has no performance counters.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

static STEPS: AtomicU32 = AtomicU32::new(0);
static SYSTEM_CALLS: AtomicU32 = AtomicU32::new(0);

#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
extern "C" fn on_trap(_: i32, _: *const libc::siginfo_t, context: &libc::ucontext_t) {
    STEPS.fetch_add(1, Relaxed);
    #[cfg(target_arch = "x86_64")]
    {
        let next = context.uc_mcontext.gregs[libc::REG_RIP as usize] as *const u8;
        // SAFETY: it points to an instruction, and one that begins so has a second byte.
        let is_system_call = unsafe { *next == 0x0f && *next.add(1) == 0x05 };
        SYSTEM_CALLS.fetch_add(is_system_call.into(), Relaxed);
    }
}

#[inline(never)]
fn traps(call: &mut dyn FnMut()) -> f64 {
    // SAFETY: the handler only counts. Each flip changes no flag but the processor's trap flag.
    unsafe {
        let (sa_sigaction, sa_flags) = (on_trap as *const () as usize, libc::SA_SIGINFO);
        let action = libc::sigaction { sa_sigaction, sa_flags, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGTRAP, &raw const action, std::ptr::null_mut());
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("pushfq", "bts qword ptr [rsp], 8", "popfq");
        call();
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("pushfq", "btr qword ptr [rsp], 8", "popfq");
    }
    STEPS.swap(0, Relaxed).into()
}

/// Those that `call` runs outside the kernel, less those of a call that does nothing.
pub fn instructions(call: &mut dyn FnMut()) -> f64 {
    traps(call) - traps(std::hint::black_box(&mut || {}))
}

pub fn system_calls(call: &mut dyn FnMut()) -> f64 {
    SYSTEM_CALLS.store(0, Relaxed);
    traps(call);
    SYSTEM_CALLS.load(Relaxed).into()
}
