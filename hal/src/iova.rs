//! The addresses by which a device knows memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::Error;

/// Below this lie the host bridge's windows for 32-bit devices, which VFIO does not report.
/// It also makes a zeroed or truncated pointer fault.
const LOWEST: u64 = 1 << 32;
/// A mapping of this size begins at a multiple of it, so that a key over it needs few entries.
const HUGE: u64 = 1 << 30;

/// Hands out IOVAs from the ranges that an IOMMU can translate.
#[derive(Debug)]
pub struct IovaSpace {
    /// The start of each free run, and its end.
    free: BTreeMap<u64, u64>,
    /// The length and the start of each, so that no run which is too short is looked at.
    by_len: BTreeSet<(u64, u64)>,
    page: u64,
    mapped: usize,
}

impl IovaSpace {
    /// A space with all of `ranges` free.
    pub fn new(ranges: impl IntoIterator<Item = RangeInclusive<u64>>) -> Self {
        let page = rustix::param::page_size() as u64;
        let whole_pages = |range: RangeInclusive<u64>| {
            let start = LOWEST.max(*range.start()).checked_next_multiple_of(page)?;
            let end = range.end().saturating_add(1) / page * page;
            (start < end).then_some((start, end))
        };
        let mut space = Self { free: BTreeMap::new(), by_len: BTreeSet::new(), page, mapped: 0 };
        ranges.into_iter().filter_map(whole_pages).for_each(|(start, end)| space.add(start, end));
        space
    }

    fn add(&mut self, start: u64, end: u64) {
        if start < end {
            self.free.insert(start, end);
            self.by_len.insert((end - start, start));
        }
    }

    /// Takes the run that begins at `start`, and gives its end.
    fn take(&mut self, start: u64) -> Option<u64> {
        self.free.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
    }

    /// The space without the `windows` of PCI devices. A switch may send DMA there to the device
    /// that has the window, and not to the IOMMU.
    pub fn without(mut self, windows: impl IntoIterator<Item = RangeInclusive<u64>>) -> Self {
        for window in windows {
            let below = window.start() / self.page * self.page;
            let above = (window.end() | (self.page - 1)).saturating_add(1);
            self.by_len.clear();
            for (start, end) in std::mem::take(&mut self.free) {
                self.add(start, end.min(below));
                self.add(start.max(above), end);
            }
        }
        self
    }

    /// Takes `len` bytes, and a guard page after them so that an overrun faults.
    pub fn allocate(&mut self, len: usize) -> Result<u64, Error> {
        let needed = (len as u64).saturating_add(self.page);
        let alignment = if len as u64 >= HUGE { HUGE } else { 1 };
        let fit = |&(run_len, run): &(u64, u64)| {
            let (start, end) = (run.checked_next_multiple_of(alignment)?, run + run_len);
            (end.checked_sub(start)? >= needed).then_some((run, start, end))
        };
        let shortest = self.by_len.range((needed, 0)..).find_map(fit);
        let (run, start, end) = shortest.ok_or(Error::OutOfAddresses { needed: len })?;
        self.take(run);
        self.add(run, start);
        self.add(start + needed, end);
        self.mapped += len;
        Ok(start)
    }

    /// Gives back what [`IovaSpace::allocate`] took.
    pub fn release(&mut self, iova: u64, len: usize) {
        let end = iova + len as u64 + self.page;
        let end = self.take(end).unwrap_or(end);
        let before = self.free.range(..iova).next_back().filter(|(_, end)| **end == iova);
        let start = before.map_or(iova, |(start, _)| *start);
        self.take(start);
        self.add(start, end);
        self.mapped -= len;
    }

    /// The bytes that are taken, without their guards.
    pub fn mapped(&self) -> usize {
        self.mapped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn addresses_stay_inside_the_reported_ranges() {
        let mut space = IovaSpace::new([0..=0x1_002f_ffff, 0x2_fef0_0000..=0x2_ffff_ffff]);
        assert_eq!(space.allocate(2 * MIB).unwrap(), 0x1_0000_0000);
        assert_eq!(space.allocate(2 * MIB).unwrap(), 0x2_fef0_0000);
        assert!(matches!(space.allocate(16 * MIB), Err(Error::OutOfAddresses { .. })));
    }

    #[test]
    fn addresses_avoid_the_windows_that_sysfs_lists() {
        let root = tempfile::tempdir().unwrap();
        let bridge = root.path().join("sys/bus/pci/devices/0000:3a:00.0");
        std::fs::create_dir_all(&bridge).unwrap();
        let resources = "0x0000000000000000 0x0000000000000000 0x0000000000000000\n\
                         0x00000000c0000000 0x00000000c0ffffff 0x0000000000000200\n\
                         0x0000000100200000 0x00000001402000ff 0x0000000000102201\n";
        std::fs::write(bridge.join("resource"), resources).unwrap();
        let windows = crate::Sysfs::under(root.path()).memory_windows();
        let mut space = IovaSpace::new([0..=u64::MAX]).without(windows);
        let taken = [(); 2].map(|()| space.allocate(MIB).unwrap());
        assert_eq!(taken, [0x1_0000_0000, 0x1_4020_0000 + space.page]);
    }

    #[test]
    fn the_shortest_hole_that_fits_is_filled() {
        let mut space = IovaSpace::new([0..=u64::MAX]);
        let lens = [3, 1, 1, 1, 2, 1].map(|mib| mib * MIB);
        let taken = lens.map(|len| space.allocate(len).unwrap());
        [0, 2, 4].iter().for_each(|&hole| space.release(taken[hole], lens[hole]));
        assert_eq!(
            [4, 2, 0].map(|hole| space.allocate(lens[hole]).unwrap()),
            [4, 2, 0].map(|hole| taken[hole])
        );
        assert_eq!((space.free.len(), space.by_len.len()), (1, 1));
    }

    #[test]
    fn released_runs_join_up_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut space = IovaSpace::new([0..=u64::MAX]);
            let whole = space.free.clone();
            let taken = [(); 3].map(|()| space.allocate(MIB).unwrap());
            order.iter().for_each(|&which| space.release(taken[which], MIB));
            assert_eq!((space.mapped(), &space.free), (0, &whole));
        }
    }
}
