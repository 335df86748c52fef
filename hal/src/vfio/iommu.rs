//! DMA mappings in a type-1 container.
//!
//! `vfio-ioctls` can neither make a read-only mapping nor ask for the usable
//! ranges, so those two requests are made here.

#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::ops::{Range, RangeInclusive};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, getrlimit};
use vfio_bindings::bindings::vfio::{
    VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE,
    vfio_iommu_type1_dma_map, vfio_iommu_type1_info,
};
use vfio_ioctls::VfioContainer;
use zerocopy::{FromBytes, IntoBytes};

use super::fork_safety::ForkSafety;
use super::{copy_on_write, request};
use crate::{Access, Error, IovaSpace, Sysfs, areas};

pub(super) struct Iommu {
    container: Arc<VfioContainer>,
    space: Mutex<IovaSpace>,
    fork_safety: Option<Mutex<ForkSafety>>,
}

impl Iommu {
    /// The IOMMU of a container that has a group.
    pub(super) fn new(container: Arc<VfioContainer>) -> Result<Self, Error> {
        let ranges = usable_ranges(&container).map_err(Error::system("read the IOMMU's ranges"))?;
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let fork_safety = ForkSafety::for_kernel(&release).map(Mutex::new);
        let space = IovaSpace::new(ranges).without(Sysfs::default().memory_windows());
        Ok(Self { container, space: Mutex::new(space), fork_safety })
    }

    /// # Safety
    /// As for [`crate::Device::map`].
    pub(super) unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<u64, Error> {
        let iova = self.space().allocate(len)?;
        let address = start.as_ptr().expose_provenance();
        let pages = address..address + len;
        let guarded = self.fork_safety().map_or(Ok(()), |mut it| it.add(iova, pages.clone()));
        // SAFETY: the caller makes the same promises. The kernel checks what may be written.
        let map_whole = |()| unsafe { self.map_run(pages.clone(), iova, access != Access::Read) };
        let outcome = match guarded.and_then(map_whole) {
            Err(cause)
                if access == Access::ReadLive && cause.raw_os_error() == Some(libc::EFAULT) =>
            {
                // SAFETY: as above.
                unsafe { self.map_in_runs(pages, iova) }
            }
            other => other,
        };
        let Err(cause) = outcome else { return Ok(iova) };
        let needed = self.space().mapped();
        self.release(iova, len);
        Err(match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::ENOMEM), Some(limit)) => Error::Memlock { limit, needed },
            (Some(libc::ENOSPC), _) => Error::TooManyMappings,
            _ => Error::System { action: "map memory for DMA", cause },
        })
    }

    /// Maps for writing only those of `pages` that a write would copy.
    ///
    /// # Safety
    /// As for [`crate::Device::map`].
    unsafe fn map_in_runs(&self, pages: Range<usize>, iova: u64) -> io::Result<()> {
        for (run, writable) in copy_on_write::runs(&areas::current(), pages.clone()) {
            let done = run.start - pages.start;
            // SAFETY: the run is a part of the caller's pages.
            let outcome = unsafe { self.map_run(run, iova + done as u64, writable) };
            if outcome.is_err() && done > 0 {
                self.container.vfio_dma_unmap(iova, done).map_err(io::Error::other)?;
            }
            outcome?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`crate::Device::map`].
    unsafe fn map_run(&self, pages: Range<usize>, iova: u64, writable: bool) -> io::Result<()> {
        let map = vfio_iommu_type1_dma_map {
            argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
            flags: VFIO_DMA_MAP_FLAG_READ | if writable { VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
            vaddr: pages.start as u64,
            iova,
            size: pages.len() as u64,
        };
        // SAFETY: the argument is the one that the request reads, and the
        // caller answers for the memory that it describes.
        match unsafe { libc::ioctl(self.container.as_raw_fd(), request::MAP_DMA, &raw const map) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(super) fn unmap(&self, iova: u64, len: usize) -> Result<(), vfio_ioctls::VfioError> {
        self.container.vfio_dma_unmap(iova, len)?;
        self.release(iova, len);
        Ok(())
    }

    pub(super) fn hides_pages_from_children(&self) -> bool {
        self.fork_safety.is_some()
    }

    fn release(&self, iova: u64, len: usize) {
        self.fork_safety().into_iter().for_each(|mut safety| safety.remove(iova));
        self.space().release(iova, len);
    }

    fn fork_safety(&self) -> Option<MutexGuard<'_, ForkSafety>> {
        Some(self.fork_safety.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn space(&self) -> MutexGuard<'_, IovaSpace> {
        self.space.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn usable_ranges(container: &VfioContainer) -> io::Result<Vec<RangeInclusive<u64>>> {
    let mut info = [0u64; 1024];
    let room = size_of_val(&info) as u32;
    info.as_mut_bytes()[..4].copy_from_slice(room.as_bytes());
    // SAFETY: the kernel writes no more than the size in the buffer's first word.
    if unsafe { libc::ioctl(container.as_raw_fd(), request::IOMMU_INFO, info.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    ranges_in(info.as_bytes())
        .ok_or_else(|| io::Error::other("the kernel reports none; Linux 5.4 or later is needed"))
}

/// Walks the capability chain of a `vfio_iommu_type1_info`.
fn ranges_in(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    fn at<T: FromBytes>(info: &[u8], offset: usize) -> Option<T> {
        Some(T::read_from_prefix(info.get(offset..)?).ok()?.0)
    }
    let mut capability = at::<u32>(info, offset_of!(vfio_iommu_type1_info, cap_offset))? as usize;
    while capability != 0 {
        if u32::from(at::<u16>(info, capability)?) == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            let range =
                |n| at(info, capability + 16 + 16 * n).map(|[start, end]: [u64; 2]| start..=end);
            return (0..at::<u32>(info, capability + 8)? as usize).map(range).collect();
        }
        capability = at::<u32>(info, capability + 4)? as usize;
    }
    None
}
