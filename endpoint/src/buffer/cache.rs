//! The mapping cache: DMA mappings of unregistered buffers, kept for their next use.
//!
//! Each entry pins the pages that were there when it was made. So it is used only once the memory
//! monitor has shown that they still are, and memory that the monitor cannot watch is never kept.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tagwire_hal::{Access, Device, Locked, Mapping, PerProcess, Unwatched, Watched, Watcher};

use super::Backoff;
use crate::backend::Backend;

/// VFIO allows 65,535 mappings, and registered buffers and queues need theirs.
const MAX_ENTRIES: usize = 2048;
/// What a budget that the host has cut gains with each sweep, beside an eighth of itself.
const REGAINED: usize = 64 << 10;

fn all_caches() -> Locked<'static, Vec<Weak<MappingCache>>> {
    static CACHES: PerProcess<Mutex<Vec<Weak<MappingCache>>>> = PerProcess::new();
    Locked::new(CACHES.get())
}

/// The mapping of a buffer's pages, and where the NIC finds its first byte.
pub(crate) struct Found {
    pub(super) mapping: Arc<Mapping<Backend>>,
    pub(super) iova: u64,
    /// How long mapping took, unless the cache had it already.
    pub(super) took: Option<Duration>,
}

struct Entry {
    end: usize,
    /// An operation that has it keeps it past the entry's end.
    mapping: Arc<Mapping<Backend>>,
    watched: Watched,
    /// The length of the buffer that it was made for, until it is used again.
    unproven: Option<usize>,
    last_used: u64,
}

/// The entries by their first address. None contains another, so their ends are in order too.
#[derive(Default)]
struct Mappings {
    by_start: BTreeMap<usize, Entry>,
    bytes: usize,
    uses: u64,
    /// Keeping a mapping does not pay if its buffer is freed, or forgotten, after one use.
    backoff: Backoff,
}

impl Mappings {
    fn covering(&mut self, pages: &Range<usize>) -> Option<(usize, &mut Entry)> {
        let (&start, entry) = self.by_start.range_mut(..=pages.start).next_back()?;
        (entry.end >= pages.end).then_some((start, entry))
    }

    fn remove(&mut self, start: usize) {
        if let Some(entry) = self.by_start.remove(&start) {
            self.bytes -= entry.end - start;
            entry.unproven.into_iter().for_each(|len| self.backoff.note(len, false));
        }
    }

    fn remove_overlapping(&mut self, range: Range<usize>) {
        while let Some((&start, entry)) = self.by_start.range(..range.end).next_back()
            && entry.end > range.start
        {
            self.remove(start);
        }
    }

    /// Evicts the least recently used, until there is room for one more of `len` bytes.
    fn make_room(&mut self, len: usize, budget: usize) {
        while (self.bytes + len > budget || self.by_start.len() >= MAX_ENTRIES)
            && let Some((&oldest, _)) = self.by_start.iter().min_by_key(|(_, it)| it.last_used)
        {
            self.remove(oldest);
        }
    }

    /// Adds `entry`, unless another thread has just added one that covers it.
    fn insert(&mut self, start: usize, entry: Entry) {
        if self.covering(&(start..entry.end)).is_some() {
            return;
        }
        while let Some((&inner, other)) = self.by_start.range(start..).next()
            && other.end <= entry.end
        {
            self.remove(inner);
        }
        self.bytes += entry.end - start;
        self.by_start.insert(start, entry);
    }
}

struct State {
    entries: Mappings,
    budget: usize,
    /// It is started for the first buffer, and has none inside if that failed.
    watcher: Option<Option<Watcher>>,
}

impl State {
    fn take_changes(&mut self) {
        if let Some(Some(watcher)) = &mut self.watcher {
            watcher.take_changes(|range| self.entries.remove_overlapping(range));
        }
    }

    /// The mapping that covers `pages`, with its first address.
    fn find(&mut self, pages: &Range<usize>) -> Option<(usize, Arc<Mapping<Backend>>)> {
        let (start, entry) = self.entries.covering(pages)?;
        let is_current = self.watcher.as_ref()?.as_ref()?.is_current(&entry.watched);
        if !is_current {
            // That may be through no fault of its own, so it counts as no loss.
            entry.unproven = None;
            self.entries.remove(start);
        }
        self.take_changes();
        self.entries.uses += 1;
        let now = self.entries.uses;
        let entry = self.entries.by_start.get_mut(&start)?;
        entry.last_used = now;
        entry.unproven.take().into_iter().for_each(|len| self.entries.backoff.note(len, true));
        Some((start, Arc::clone(&entry.mapping)))
    }

    /// Watches the pages of a buffer of `len` bytes and makes room for them, if they are to be kept.
    fn admit(&mut self, pages: &Range<usize>, len: usize) -> Option<Watched> {
        if pages.len() > self.budget || !self.entries.backoff.allows(len) {
            return None;
        }
        let start = || {
            let complain =
                |error: &_| tagwire_hal::info!("keeping no mappings: userfaultfd: {error}");
            Watcher::new().inspect_err(complain).ok()
        };
        let watcher = self.watcher.get_or_insert_with(start).as_ref();
        let watched = watcher.map_or(Err(Unwatched::Unfit), |it| it.watch(pages.clone()));
        if matches!(watched, Err(Unwatched::Unfit)) {
            self.entries.backoff.note(len, false);
        }
        let watched = watched.ok()?;
        self.take_changes();
        self.entries.make_room(pages.len(), self.budget);
        Some(watched)
    }
}

/// One device's cache, which all its endpoints share.
pub(crate) struct MappingCache {
    state: Mutex<State>,
    device: Arc<Backend>,
    limit: usize,
}

impl MappingCache {
    /// One that keeps up to `limit` bytes pinned.
    pub(crate) fn new(device: &Arc<Backend>, limit: usize) -> Arc<Self> {
        let state = State { entries: Mappings::default(), budget: limit, watcher: None };
        let cache = Arc::new(Self { state: Mutex::new(state), device: Arc::clone(device), limit });
        all_caches().push(Arc::downgrade(&cache));
        cache
    }

    /// On return, [`MappingCache::give_way`] no longer keeps a device open that has no other user.
    pub(crate) fn forget_closed() {
        all_caches().retain(|cache| cache.strong_count() > 0);
    }

    pub(crate) fn bytes(&self) -> usize {
        Locked::new(&self.state).entries.bytes
    }

    /// A mapping of `len` bytes at `start` for reading and writing, if one is or can be kept.
    ///
    /// # Safety
    /// As for [`Mapping::new`], for as long as the result is kept.
    pub(super) unsafe fn get(&self, start: NonNull<u8>, len: usize) -> Option<Found> {
        let (address, page) = (start.addr().get(), rustix::param::page_size());
        let pages = address / page * page..(address + len).next_multiple_of(page);
        let mut state = Locked::new(&self.state);
        if let Some((first, mapping)) = state.find(&pages) {
            let iova = mapping.iova() + (address - first) as u64;
            return Some(Found { mapping, iova, took: None });
        }
        let began = self.device.now();
        let watched = state.admit(&pages, len)?;
        // If the host refuses, the device asks this cache to give way.
        drop(state);
        let first = NonNull::new(start.as_ptr().with_addr(pages.start))?;
        // A pin for reading alone may take a page that the next write replaces.
        // SAFETY: the caller answers for this use. Each later one has a buffer of its own on these
        // pages, and between uses the NIC is given no address in them.
        let mapping = unsafe { Mapping::new(&self.device, first, pages.len(), Access::ReadWrite) };
        let (mapping, mut state) = (mapping.map(Arc::new), Locked::new(&self.state));
        let mapping = mapping.inspect_err(|_| state.entries.backoff.note(len, false)).ok()?;
        let (kept, last_used) = (Arc::clone(&mapping), state.entries.uses);
        let entry =
            Entry { end: pages.end, mapping: kept, watched, unproven: Some(len), last_used };
        state.entries.insert(pages.start, entry);
        let iova = mapping.iova() + (address - pages.start) as u64;
        Some(Found { mapping, iova, took: Some(self.device.now() - began) })
    }

    /// The host has refused a mapping. Empties the cache of each device that `competes` with it,
    /// and says whether that has made any room.
    pub(crate) fn give_way(competes: impl Fn(&Backend) -> bool) -> bool {
        let caches = all_caches();
        let rivals = caches.iter().filter_map(Weak::upgrade).filter(|it| competes(&it.device));
        rivals.filter(|cache| cache.shrink()).count() > 0
    }

    /// Drops all entries, keeps to half as much from now on, and says whether there were any.
    fn shrink(&self) -> bool {
        let mut state = Locked::new(&self.state);
        let held = state.entries.bytes;
        if held > 0 {
            state.budget = held / 2;
            state.entries.remove_overlapping(0..usize::MAX);
        }
        held > 0
    }

    /// Unpins the memory that has been freed. To be called about once a second.
    pub(crate) fn sweep(&self) {
        let mut state = Locked::new(&self.state);
        state.take_changes();
        state.budget = state.budget.saturating_add(state.budget / 8 + REGAINED).min(self.limit);
    }
}

#[cfg(test)]
mod tests {
    use tagwire_emulator::{Config, EmulatedDevice};
    use tagwire_hal::{DmaBuffer, Pages};

    use super::*;

    const LEN: usize = 64 << 10;

    /// A cache of four buffers, on a host that lets six be pinned, which has seen ten.
    fn full() -> Option<(Arc<Backend>, Arc<MappingCache>, Pages)> {
        if let Err(error) = Watcher::new() {
            eprintln!("skipped: userfaultfd: {error}");
            return None;
        }
        let mut config = Config::default();
        config.pin_limit = 6 * LEN;
        let device = Arc::new(Backend::Emulated(EmulatedDevice::new(config).unwrap()));
        let (cache, pages) =
            (MappingCache::new(&device, 4 * LEN), Pages::zeroed(10 * LEN).unwrap());
        for number in 0..10 {
            let start = pages.span().part(number * LEN, LEN).start();
            // SAFETY: the pages outlast the result, and the NIC is given no address.
            let is_hit = || unsafe { cache.get(start, LEN) }.is_some_and(|it| it.took.is_none());
            // It misses while another test frees memory that lies in a watched area.
            assert!((0..1_000_000).any(|_| is_hit()) && cache.bytes() <= 4 * LEN);
        }
        Some((device, cache, pages))
    }

    #[test]
    fn it_keeps_to_its_limit_and_gives_way_to_a_mapping_that_the_host_would_refuse() {
        let Some((device, cache, _pages)) = full() else { return };
        assert!(cache.bytes() > 0);
        let _needed = DmaBuffer::new(&device, 6 * LEN).unwrap();
        assert_eq!(cache.bytes(), 0);
    }

    #[test]
    fn a_sweep_unpins_what_has_been_freed() {
        let Some((_device, cache, pages)) = full() else { return };
        drop(pages);
        let is_empty = |_| (cache.sweep(), std::thread::yield_now(), cache.bytes() == 0).2;
        assert!((0..10_000_000).any(is_empty));
    }
}
