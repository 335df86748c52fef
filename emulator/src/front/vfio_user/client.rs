//! One client's session: its register accesses, memory and interrupt lines.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use tagwire_hal::{Access, Pages, Signal};
use vfio_bindings::bindings::vfio::{
    VFIO_DMA_UNMAP_FLAG_ALL, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, ServerBackend};

use super::config_space::ConfigSpace;
use crate::front::runner::Runner;
use crate::host::VECTORS;
use crate::nic::Nic;

/// Register accesses never fail: a client that posts writes expects no reply, even an error.
pub(super) struct Client<'a> {
    runner: &'a Runner,
    config: ConfigSpace,
    /// A guest's memory comes a page at a time, so each file is mapped once, whole.
    files: HashMap<(u64, u64, bool), Pages>,
}

impl<'a> Client<'a> {
    pub(super) fn new(runner: &'a Runner) -> Self {
        runner.route_vectors(0, (0..VECTORS).map(|_| None));
        let is_ethernet = runner.with(|nic| nic.hardware().config.ethernet.is_some());
        Self { runner, config: ConfigSpace::new(is_ethernet), files: HashMap::new() }
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        // The NIC must lose the memory before `files` does.
        self.runner.with(|nic| {
            nic.reset();
            nic.iommu().unmap(0, u64::MAX);
            nic.iommu().set_bus_master(false);
        });
    }
}

impl ServerBackend for Client<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let offset = offset as usize;
        if region == VFIO_PCI_CONFIG_REGION_INDEX {
            self.config.read(offset, data);
            return Ok(());
        }
        self.runner.with(|nic| {
            let words = (offset - offset % 4..=usize::MAX).step_by(4);
            let bytes = words.flat_map(|word| nic.read32(word).to_be_bytes()).skip(offset % 4);
            data.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte);
        });
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let offset = offset as usize;
        self.runner.with(|nic| {
            if region == VFIO_PCI_CONFIG_REGION_INDEX {
                if self.config.write(offset, data) {
                    nic.reset();
                }
                nic.iommu().set_bus_master(self.config.is_bus_master());
            } else if let Ok(word) = data.try_into() {
                nic.write32(offset, u32::from_be_bytes(word), true);
            } else if let Ok(word) = data.try_into() {
                nic.write64(offset, u64::from_be_bytes(word), true);
            } else {
                nic.stray_store(offset, 8 * data.len());
            }
        });
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        iova: u64,
        len: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROMs and other devices' BARs come without a file, and stay out of reach.
        let Some(file) = file.filter(|_| flags.contains(DmaMapFlags::READ)) else { return Ok(()) };
        let writable = flags.contains(DmaMapFlags::WRITE);
        let access = if writable { Access::ReadWrite } else { Access::Read };
        let about = file.metadata()?;
        let pages = match self.files.entry((about.dev(), about.ino(), writable)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Pages::shared(&file, 0, about.len() as usize, access)?)
            }
        };
        if offset.checked_add(len).is_none_or(|end| end > pages.span().size() as u64) {
            return Err(io::Error::other("a mapping reaches past the end of its file"));
        }
        let span = pages.span().part(offset as usize, len as usize);
        // SAFETY: `files` keeps the pages, with this access, until `drop` has unmapped everything.
        self.runner.with(|nic| unsafe { nic.iommu().map(iova, span, access) });
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, iova: u64, len: u64) -> io::Result<()> {
        let all = flags.bits() & VFIO_DMA_UNMAP_FLAG_ALL != 0;
        let (iova, len) = if all { (0, u64::MAX) } else { (iova, len) };
        self.runner.with(|nic| nic.iommu().unmap(iova, len));
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.runner.with(Nic::reset);
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        _: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        if index == VFIO_PCI_MSIX_IRQ_INDEX {
            // A count of 0 clears all vectors, and one without a file clears that vector.
            let (start, count) = if count == 0 { (0, VECTORS) } else { (start, count) };
            let mut signals = files.into_iter().map(|file| Signal::from(OwnedFd::from(file)));
            self.runner.route_vectors(start, (0..count).map(|_| signals.next()));
        }
        Ok(())
    }
}
