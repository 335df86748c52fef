//! Replaces the pages behind buffers that the mapping cache has, and checks every message.
//!
//! It runs on the functions that its arguments name, or else on the emulator. Only real VFIO shows
//! stale pages in the bytes, so it also checks in the counters that each change cost a mapping.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tagwire::{Buffer, Context, Endpoint, Peer, Selector, Stats};

const PAGE: usize = 4096;
const LEN: usize = 16 * PAGE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const LONG: Duration = Duration::from_secs(120);

/// A context that sends to itself.
struct Loop {
    context: Context,
    own: Peer,
    registered: Option<Buffer>,
}

impl Loop {
    fn new(endpoint: &Endpoint) -> Self {
        let own = endpoint.insert(&endpoint.address()).unwrap();
        Self { context: endpoint.share(), own, registered: Some(endpoint.allocate(LEN).unwrap()) }
    }

    /// Sends one message from the memory at `start`, and receives one into it.
    ///
    /// # Safety
    /// The caller has the `LEN` bytes there to itself.
    unsafe fn check(&mut self, start: *mut c_void) {
        // SAFETY: as the caller promises, and both operations end before this does.
        let theirs = unsafe { Buffer::from_raw_parts(start.cast(), LEN) };
        let ours = self.registered.take().unwrap();
        let [theirs, ours] = self.pass(theirs, ours);
        let [ours, _] = self.pass(ours, theirs);
        self.registered = Some(ours);
    }

    fn pass(&self, mut from: Buffer, into: Buffer) -> [Buffer; 2] {
        static MESSAGES: AtomicU64 = AtomicU64::new(1);
        let tag = MESSAGES.fetch_add(1, Ordering::Relaxed);
        from.chunks_mut(PAGE).for_each(|page| page[..8].copy_from_slice(&tag.to_ne_bytes()));
        self.context.receive(Selector::tag(tag), into, 1).unwrap();
        self.context.send(self.own, tag, from, 0).unwrap();
        let mut done = [(); 2].map(|()| self.context.wait(LONG).expect("a message is stranded"));
        done.sort_by_key(|it| it.token);
        assert!(done[0].bytes().unwrap() == done[1].bytes().unwrap(), "a stale page was used");
        done.map(|it| it.buffer)
    }
}

/// New pages, anywhere or `at` an address that the caller may give `flags` for.
unsafe fn map(at: *mut c_void, len: usize, flags: i32) -> *mut c_void {
    // SAFETY: as the caller promises.
    unsafe { libc::mmap(at, len, WRITABLE, PRIVATE | flags, -1, 0) }
}

fn fresh() -> *mut c_void {
    // SAFETY: the kernel chooses a free address.
    let start = unsafe { map(null_mut(), LEN, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start
}

/// Each takes a buffer of the caller's own, and leaves other pages in it.
type Change = unsafe fn(*mut c_void);

// SAFETY: each touches only that buffer, and mappings that it has made.
const CHANGES: [(&str, Change); 5] = unsafe {
    [
        ("mmap over one page", |at| _ = map(at.add(PAGE), PAGE, libc::MAP_FIXED)),
        ("mmap over all", |at| _ = map(at, LEN, libc::MAP_FIXED)),
        ("madvise", |at| _ = libc::madvise(at.add(PAGE), PAGE, libc::MADV_DONTNEED)),
        ("mremap away", |at| {
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
            libc::mremap(at, LEN, LEN, flags, null_mut::<c_void>());
        }),
        ("mremap over", |at| {
            libc::mremap(fresh(), LEN, LEN, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, at);
        }),
    ]
};

struct Trial {
    endpoint: Endpoint,
    main: Loop,
    has_cache: bool,
}

impl Trial {
    /// Has the buffer at `start` cached. Unless `change` declines, it must then be mapped anew.
    ///
    /// # Safety
    /// As for [`Loop::check`], before and after.
    unsafe fn replace(
        &mut self,
        name: &str,
        start: *mut c_void,
        change: impl Fn() -> bool,
    ) -> bool {
        // SAFETY: as the caller promises.
        let mut check = || unsafe { self.main.check(start) };
        check();
        let hits = self.endpoint.stats().mapping_hits;
        check();
        let before = self.endpoint.stats();
        assert!(before.mapping_hits > hits || !self.has_cache, "nothing was cached for {name}");
        let has_changed = change();
        check();
        let is_new = self.endpoint.stats().mappings > before.mappings;
        assert!(is_new || !(has_changed && self.has_cache), "{name} went unnoticed");
        has_changed
    }

    /// A message is copied until there is a key to offer it with. And after buffers that were not
    /// used again, the cache takes a while to try another.
    fn warm_up(&mut self) {
        let (start, before) = (fresh(), self.endpoint.stats());
        let is_warm = |_| {
            // SAFETY: the mapping is ours.
            unsafe { self.main.check(start) };
            let now = self.endpoint.stats();
            now.sent_rendezvous > 0 && (now.mapping_hits > before.mapping_hits || !self.has_cache)
        };
        assert!((0..10_000).any(is_warm), "the cache never took a buffer");
    }

    fn each_call_that_replaces_pages(&mut self) {
        for (name, change) in CHANGES {
            let start = fresh();
            // SAFETY: the mapping is ours, and stays.
            unsafe { self.replace(name, start, || (change(start), true).1) };
        }
    }

    fn the_heap_shrinks_and_grows(&mut self) {
        const GROWTH: isize = (LEN + PAGE) as isize;
        // SAFETY: the heap's end is ours unless the allocator has moved it, which only this thread does.
        let once = |_| unsafe {
            let end = libc::sbrk(GROWTH);
            let is_ours = || libc::sbrk(0) == end.offset(GROWTH);
            let cycle = || is_ours() && (libc::sbrk(-GROWTH), libc::sbrk(GROWTH) == end).1;
            self.replace("brk", end.add(end.align_offset(PAGE)), cycle)
        };
        assert!((0..10).any(once));
    }

    /// A child that shares the pages must not take them from the parent, nor wait for a monitor.
    fn a_fork(&mut self) {
        let (start, mut status) = (fresh(), 0);
        // SAFETY: the mapping is ours, and the child makes only system calls.
        unsafe {
            self.main.check(start);
            let child = libc::fork();
            if child == 0 {
                libc::raise(libc::SIGSTOP);
                start.write_bytes(0xff, LEN);
                libc::_exit(libc::munmap(start, LEN));
            }
            libc::waitpid(child, &raw mut status, libc::WUNTRACED);
            self.main.check(start);
            libc::kill(child, libc::SIGCONT);
            assert!(libc::waitpid(child, &raw mut status, 0) == child && status == 0);
            self.main.check(start);
        }
    }

    /// One thread takes an address while another is still inside the call that frees it.
    fn threads_race_for_addresses_under_signals(&self) {
        let race = || {
            let (mut own, mut start) = (Loop::new(&self.endpoint), fresh());
            for _ in 0..25 {
                let address = start.expose_provenance();
                // SAFETY: a mapping is used only by the thread that made it, until it is freed.
                std::thread::scope(|scope| unsafe {
                    own.check(start);
                    let freeing = scope.spawn(move || libc::munmap(address as *mut c_void, LEN));
                    start = loop {
                        let is_last_try = freeing.is_finished();
                        match map(start, LEN, libc::MAP_FIXED_NOREPLACE) {
                            libc::MAP_FAILED if is_last_try => break fresh(),
                            libc::MAP_FAILED => std::thread::yield_now(),
                            taken => break taken,
                        }
                    };
                    own.check(start);
                });
            }
        };
        let before = self.endpoint.stats().mapping_hits;
        signal_every(Duration::from_millis(5));
        std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(race)));
        signal_every(Duration::ZERO);
        let hits = self.endpoint.stats().mapping_hits - before;
        println!("racing threads had {hits} hits");
        assert!(hits > 0 || !self.has_cache);
    }

    /// Prints what became of the messages of 100 steps, and gives the percentage of hits.
    fn report(&mut self, name: &str, mut step: impl FnMut(&mut Loop)) -> u64 {
        self.warm_up();
        let before = self.endpoint.stats();
        (0..100).for_each(|_| step(&mut self.main));
        let after = self.endpoint.stats();
        let sent = |it: &Stats| it.sent_rendezvous + it.sent_announced;
        let percent = |count| 100 * count / (sent(&after) - sent(&before));
        let hits = after.mapping_hits - before.mapping_hits;
        let mapped = percent(hits + after.mappings - before.mappings);
        println!("{name}: {mapped}% without a copy, {}% from the cache", percent(hits));
        percent(hits)
    }

    fn report_shares(&mut self) {
        let kept = [(); 4].map(|()| fresh());
        let mut turns = kept.iter().cycle();
        // SAFETY: the mappings are ours.
        let hits = self.report("buffers that are kept", |main| unsafe {
            main.check(*turns.next().unwrap());
        });
        assert!(hits >= 90 || !self.has_cache);
        self.report("buffers that are freed after one message", |main| {
            let ours = main.registered.take().unwrap();
            let [_, ours] = main.pass(vec![0; LEN].into(), ours);
            main.registered = Some(ours);
        });
        // SAFETY: the mapping is ours until the message has gone.
        self.report("buffers that are unmapped after one message", |main| unsafe {
            let (start, ours) = (fresh(), main.registered.take().unwrap());
            let [_, ours] = main.pass(Buffer::from_raw_parts(start.cast(), LEN), ours);
            main.registered = Some(ours);
            libc::munmap(start, LEN);
        });
    }

    /// The kernel has one limit on locked memory for all functions of a process.
    fn gives_way_to(&mut self, other: &Endpoint) {
        let (start, hits) = (fresh(), self.endpoint.stats().mapping_hits);
        while self.endpoint.stats().mapping_hits == hits {
            // SAFETY: the pages are new, and are never unmapped.
            unsafe { self.main.check(start) };
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let locked = status.split_whitespace().skip_while(|&word| word != "VmLck:").nth(1);
        let locked = locked.unwrap().parse::<u64>().unwrap() << 10;
        let limit = getrlimit(Resource::Memlock);
        setrlimit(Resource::Memlock, Rlimit { current: Some(locked), ..limit }).unwrap();
        other.allocate(PAGE).expect("the first function's cache makes room");
        setrlimit(Resource::Memlock, limit).unwrap();
        assert_eq!(self.endpoint.stats().cached_bytes, 0);
        println!("the cache gave way to another function");
    }
}

/// Interrupts whichever system call is under way. A `period` of zero ends that.
fn signal_every(period: Duration) {
    extern "C" fn ignore(_: i32) {}
    let time = libc::timeval { tv_sec: 0, tv_usec: period.as_micros() as i64 };
    // SAFETY: the handler does nothing, and all zeros are a valid action.
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGALRM, &raw const action, null_mut());
        let timer = libc::itimerval { it_interval: time, it_value: time };
        libc::setitimer(libc::ITIMER_REAL, &raw const timer, null_mut());
    }
}

fn has_monitor() -> bool {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.filter_map(name).any(|name| name.trim() == "tagwire-monitor")
}

fn main() {
    let mut functions = std::env::args().skip(1).filter(|word| word.contains(':'));
    let open = |name: &str| Endpoint::builder().device(name.parse().unwrap()).open().unwrap();
    let endpoint = open(functions.next().as_deref().unwrap_or("emu"));
    let has_cache = tagwire_hal::Watcher::new()
        .inspect_err(|error| println!("skipped: the cache, as userfaultfd fails: {error}"))
        .is_ok();
    let mut trial = Trial { main: Loop::new(&endpoint), endpoint, has_cache };
    trial.warm_up();
    trial.each_call_that_replaces_pages();
    trial.the_heap_shrinks_and_grows();
    trial.a_fork();
    trial.threads_race_for_addresses_under_signals();
    trial.report_shares();
    functions.for_each(|name| trial.gives_way_to(&open(&name)));
    assert_eq!(has_monitor(), has_cache);
    drop(trial);
    let has_ended = |_| (std::thread::sleep(Duration::from_millis(1)), !has_monitor()).1;
    assert!((0..60_000).any(has_ended), "the monitor outlives the last endpoint");
    println!("no stale page was used");
}
