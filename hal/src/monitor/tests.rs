#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::time::{Duration, Instant};

use super::*;

const LEN: usize = 64 << 10;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Maps `LEN` bytes at `at`, or anywhere if that is 0. The tests never free them.
fn map(at: usize, flags: i32) -> Range<usize> {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a fixed address is always that of one of the test's own mappings.
    let start = unsafe { libc::mmap(without_provenance_mut(at), LEN, rights, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.addr()..start.addr() + LEN
}

/// A container may forbid the system call. Any other refusal is a failure.
macro_rules! watcher_or_skip {
    () => {
        match Watcher::new() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return eprintln!("skipped: userfaultfd is forbidden here");
            }
            watcher => watcher.unwrap(),
        }
    };
}

/// Repeats `attempt`, which fails while another test changes what it watches.
fn soon<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    std::iter::repeat_with(&mut attempt)
        .take_while(|_| start.elapsed() < Duration::from_secs(5))
        .find_map(|outcome| outcome)
}

fn has_changed(watcher: &mut Watcher, pages: &Range<usize>) -> bool {
    let mut is_hit = false;
    watcher.take_changes(|range| is_hit |= range.start < pages.end && pages.start < range.end);
    is_hit
}

fn watch(watcher: &mut Watcher, pages: &Range<usize>) -> Watched {
    let watched = soon(|| watcher.watch(pages.clone()).ok()).expect("it is private and anonymous");
    has_changed(watcher, pages);
    watched
}

fn would_hit(watcher: &mut Watcher, watched: &Watched, pages: &Range<usize>) -> bool {
    watcher.is_current(watched) & !has_changed(watcher, pages)
}

#[test]
fn pages_stay_trusted_until_any_call_replaces_one_of_them() {
    type Change = unsafe fn(*mut c_void, usize) -> bool;
    // SAFETY: each is given one page of a mapping that nothing else uses.
    let changes: [(&str, Change); 6] = unsafe {
        [
            ("MAP_FIXED", |at, len| libc::mmap(at, len, 3, PRIVATE | libc::MAP_FIXED, -1, 0) == at),
            ("MADV_DONTNEED", |at, len| libc::madvise(at, len, libc::MADV_DONTNEED) == 0),
            ("MADV_FREE", |at, len| libc::madvise(at, len, libc::MADV_FREE) == 0),
            ("mremap away", |at, len| {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
                libc::mremap(at, len, len, flags, null_mut::<c_void>()) != libc::MAP_FAILED
            }),
            ("mremap over", |at, len| {
                let (other, flags) = (map(0, PRIVATE), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
                libc::mremap(without_provenance_mut(other.start), len, len, flags, at) == at
            }),
            ("shmat", |at, len| {
                let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
                let is_attached = libc::shmat(id, at, libc::SHM_REMAP) == at;
                libc::shmctl(id, libc::IPC_RMID, null_mut());
                is_attached && libc::mmap(at, len, 3, PRIVATE | libc::MAP_FIXED, -1, 0) == at
            }),
        ]
    };
    let (mut watcher, page) = (watcher_or_skip!(), rustix::param::page_size());
    for (name, change) in changes {
        let pages = map(0, PRIVATE);
        let watched = watch(&mut watcher, &pages);
        assert!(
            soon(|| would_hit(&mut watcher, &watched, &pages).then_some(())).is_some(),
            "{name}"
        );
        // SAFETY: as above.
        assert!(unsafe { change(without_provenance_mut(pages.start + page), page) }, "{name}");
        // Another user watches the new page, so that its area is registered again.
        watch(&mut Watcher::new().unwrap(), &pages);
        assert!(soon(|| has_changed(&mut watcher, &pages).then_some(())).is_some(), "{name}");
    }
}

#[test]
fn an_address_that_another_thread_has_just_replaced_is_never_trusted() {
    let (mut watcher, pages) = (watcher_or_skip!(), map(0, PRIVATE));
    let word = std::ptr::with_exposed_provenance_mut::<u64>(pages.start);
    for round in 0..300 {
        let watched = watch(&mut watcher, &pages);
        // SAFETY: the word stays mapped, as `MAP_FIXED` replaces it in one step.
        unsafe { word.write_volatile(1) };
        std::thread::scope(|scope| {
            scope.spawn(|| map(pages.start, PRIVATE | libc::MAP_FIXED));
            // The new page shows before the event is queued.
            // SAFETY: as above.
            while unsafe { word.read_volatile() } == 1 {}
            assert!(!would_hit(&mut watcher, &watched, &pages), "round {round}");
        });
    }
}

#[test]
fn shared_and_read_only_memory_is_not_watched() {
    let (watcher, page) = (watcher_or_skip!(), rustix::param::page_size());
    let constant = "constant".as_ptr().addr() / page * page;
    for pages in [map(0, libc::MAP_SHARED | libc::MAP_ANONYMOUS), constant..constant + page] {
        let answer =
            || Some(watcher.watch(pages.clone()).err()).filter(|it| *it != Some(Unwatched::Busy));
        assert_eq!(soon(answer), Some(Some(Unwatched::Unfit)));
    }
}

#[test]
fn watching_a_part_leaves_the_whole_free_to_move() {
    let (mut watcher, pages, to) = (watcher_or_skip!(), map(0, PRIVATE), map(0, PRIVATE));
    watch(&mut watcher, &(pages.start + LEN / 4..pages.end - LEN / 4));
    let areas = areas::current();
    assert!(areas.iter().any(|it| it.range.start <= pages.start && pages.end <= it.range.end));
    let [from, to] = [pages.start, to.start].map(without_provenance_mut::<c_void>);
    // SAFETY: both mappings are the test's own.
    let moved =
        unsafe { libc::mremap(from, LEN, LEN, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to) };
    assert_eq!(moved, to);
}

#[test]
fn a_forked_child_frees_watched_memory_without_a_monitor() {
    let (mut watcher, pages) = (watcher_or_skip!(), map(0, PRIVATE));
    let watched = watch(&mut watcher, &pages);
    // SAFETY: the mapping is the child's own copy.
    let unmap = || unsafe { libc::munmap(without_provenance_mut(pages.start), LEN) } == 0;
    assert!(crate::fork::holds_in_child(unmap));
    assert!(soon(|| would_hit(&mut watcher, &watched, &pages).then_some(())).is_some());
}

fn protect(pages: &Range<usize>, rights: i32) {
    let start = without_provenance_mut(pages.start);
    // SAFETY: the pages are the test's own, and nothing refers to them.
    assert_eq!(unsafe { libc::mprotect(start, pages.len(), rights) }, 0);
}

/// Pages with these `rights` between two read-only ones, so that they never share an area.
fn map_apart(rights: i32) -> Range<usize> {
    // SAFETY: the kernel chooses a free address.
    let start = unsafe { libc::mmap(null_mut(), LEN, libc::PROT_READ, PRIVATE, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    let page = rustix::param::page_size();
    let inner = start.addr() + page..start.addr() + LEN - page;
    protect(&inner, rights);
    inner
}

#[test]
fn a_heap_that_grows_into_its_reserve_stays_one_area_and_its_changes_are_seen() {
    let (mut watcher, heap, page) =
        (watcher_or_skip!(), map_apart(libc::PROT_NONE), rustix::param::page_size());
    for start in heap.clone().step_by(page) {
        let pages = start..start + page;
        protect(&pages, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the page is the test's own, and writable.
        unsafe { libc::memset(without_provenance_mut(start), 1, page) };
        let watched = watch(&mut watcher, &pages);
        // SAFETY: nothing refers to the page.
        unsafe { libc::madvise(without_provenance_mut(start), page, libc::MADV_DONTNEED) };
        assert!(!would_hit(&mut watcher, &watched, &pages));
    }
    assert!(areas::current().iter().any(|area| area.range == heap));
}

#[test]
fn a_process_with_very_many_areas_gets_no_more_registered() {
    let (watcher, pages) = (watcher_or_skip!(), map_apart(libc::PROT_READ | libc::PROT_WRITE));
    let mut crowded = areas::current();
    crowded.extend(areas::parse(&"0-0 ---p 0 00:00 0\n".repeat(MAX_AREAS)));
    let settled = |areas: &[Area]| {
        let attempt = || watcher.monitor.register_each(areas, &pages).map(drop);
        soon(|| Some(attempt()).filter(|it| *it != Err(Unwatched::Busy)))
    };
    assert_eq!(settled(&crowded), Some(Err(Unwatched::Unfit)));
    assert_eq!(settled(&areas::current()), Some(Ok(())));
    assert_eq!(settled(&crowded), Some(Ok(())));
}
