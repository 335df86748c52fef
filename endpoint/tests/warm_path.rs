//! Once warm, a small message costs no allocation and no system call.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering};

use tagwire::{Buffer, Endpoint, Offload, Peer, Selector};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// From now on, counts each system call of this thread, by having seccomp hand it to another first.
fn count_system_calls() -> &'static AtomicU64 {
    let (calls, listener): &(AtomicU64, AtomicI32) = Box::leak(Box::default());
    // Started first, so that it does not inherit the filter.
    std::thread::spawn(move || {
        while listener.load(Ordering::Acquire) == 0 {
            std::thread::yield_now();
        }
        let listener = listener.load(Ordering::Acquire);
        // SAFETY: each request gets the structure that it is defined with, and zeros are a valid one.
        unsafe {
            loop {
                let mut call: libc::seccomp_notif = std::mem::zeroed();
                if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) != 0 {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                    continue;
                }
                calls.fetch_add(1, Ordering::SeqCst);
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer);
            }
        }
    });
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut always = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &raw mut always };
    // SAFETY: the program outlives the call, and only delays this thread's system calls.
    let descriptor = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    };
    listener.store(descriptor as i32, Ordering::Release);
    assert!(descriptor > 0, "seccomp: {}", std::io::Error::last_os_error());
    calls
}

struct Side {
    endpoint: Endpoint,
    other: Peer,
    buffers: Vec<Buffer>,
}

/// One expected inject and one unexpected send of 100 bytes, from `a` to `b`.
fn two_messages(a: &mut Side, b: &mut Side) {
    let receive = |b: &mut Side| {
        b.endpoint.receive(Selector::tag(1).from(b.other), b.buffers.pop().unwrap(), 0).unwrap()
    };
    let collect = |a: &mut Side, b: &mut Side, sender_has, receiver_has| {
        while (a.buffers.len(), b.buffers.len()) != (sender_has, receiver_has) {
            for side in [&mut *a, &mut *b] {
                side.buffers.extend(
                    side.endpoint.poll().map(|done| done.result.map(|_| done.buffer).unwrap()),
                );
            }
        }
    };
    receive(b);
    a.endpoint.inject(a.other, 1, &[1; 8]).unwrap();
    a.endpoint.send(a.other, 1, a.buffers.pop().unwrap(), 0).unwrap();
    collect(a, b, 1, 1);
    receive(b);
    collect(a, b, 1, 1);
}

#[test]
fn a_warm_small_message_costs_no_allocation_and_no_system_call() {
    // Enough to go round every ring, and to need new credit.
    const WINDOW: usize = 5000;
    let pairs = [Offload::Auto, Offload::Always, Offload::Off].map(|offload| {
        // Two NICs, so that the messages cross a real link.
        let open = |device: &str| {
            Endpoint::builder().device(device.parse().unwrap()).offload(offload).open().unwrap()
        };
        let (a, b) = (open("emu"), open("emu:tags=63"));
        let (to_b, to_a) = (a.insert(&b.address()).unwrap(), b.insert(&a.address()).unwrap());
        [(a, to_b), (b, to_a)].map(|(endpoint, other)| Side {
            endpoint,
            other,
            buffers: vec![vec![0; 100].into()],
        })
    });
    let calls = count_system_calls();
    let count = |work: &mut dyn FnMut()| {
        let before = (ALLOCATIONS.get(), calls.load(Ordering::SeqCst));
        work();
        (ALLOCATIONS.get() - before.0, calls.load(Ordering::SeqCst) - before.1)
    };
    let control = count(&mut || drop(std::hint::black_box(Box::new(std::process::id()))));
    // The allocator may make a call of its own.
    assert!(matches!(control, (1, 1..)), "the counters do not count: {control:?}");

    for [mut a, mut b] in pairs {
        // When the scheduler keeps this thread waiting for a millisecond, the helper takes
        // over, and handing back costs calls. A cost per message would show in every window.
        let mut window = || count(&mut || (0..WINDOW).for_each(|_| two_messages(&mut a, &mut b)));
        let mut last = window();
        let clean = (0..2000).any(|_| (last = window(), last == (0, 0)).1);
        assert!(clean, "allocations and system calls in {WINDOW} rounds: {last:?}");
    }
}
