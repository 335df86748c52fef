//! A real PCI function, through the kernel's vfio-pci.

#![allow(unsafe_code)]

mod bar;
mod copy_on_write;
mod fork_safety;
mod iommu;

use std::fs::{DirEntry, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use vfio_bindings::bindings::vfio::{VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX};
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use self::bar::Bar;
use self::iommu::Iommu;
use crate::{Access, CloseOnFork, Device, Error, Pages, PciAddress, Signal, Sysfs};

/// Requests that `vfio-ioctls` lacks, or whose result it drops.
mod request {
    use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};

    const fn number(offset: u32) -> libc::Ioctl {
        ((VFIO_TYPE as u32) << 8 | (VFIO_BASE + offset)) as libc::Ioctl
    }

    pub const RESET: libc::Ioctl = number(11);
    pub const IOMMU_INFO: libc::Ioctl = number(12);
    pub const MAP_DMA: libc::Ioctl = number(13);
}

const COMMAND_REGISTER: u64 = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;

/// A function that this process owns. Dropping it has the kernel reset the function.
pub struct Vfio {
    bar: Bar,
    /// A child that kept these would keep the function running, and taken, after our death.
    files: CloseOnFork<Files>,
    interrupt: Signal,
}

struct Files {
    /// A second descriptor of the device, for I/O whose errors we can see.
    file: File,
    device: VfioDevice,
    iommu: Iommu,
}

impl Files {
    /// Also gives the numbers of all their descriptors.
    fn open(address: PciAddress, folder: &Path, group: u32) -> Result<(Vec<RawFd>, Self), Error> {
        let explain = |error| explain(address, group, error);
        let container = Arc::new(VfioContainer::new(None).map_err(explain)?);
        let device = VfioDevice::new(folder, container.clone(), true).map_err(explain)?;
        let file = File::from(duplicate(&device)?);
        let group = group_descriptor(group).map_err(Error::system("read /proc/self/fd"))?;
        let descriptors = vec![container.as_raw_fd(), group, device.as_raw_fd(), file.as_raw_fd()];
        Ok((descriptors, Self { file, device, iommu: Iommu::new(container)? }))
    }
}

/// `vfio-ioctls` keeps this to itself. A group can be open only once, so there is no other.
fn group_descriptor(group: u32) -> io::Result<RawFd> {
    let node = std::fs::metadata(format!("/dev/vfio/{group}"))?.rdev();
    let is_node = |entry: &DirEntry| {
        let about = entry.path().metadata();
        about.is_ok_and(|about| about.file_type().is_char_device() && about.rdev() == node)
    };
    let entry = std::fs::read_dir("/proc/self/fd")?.flatten().find(is_node);
    entry
        .and_then(|entry| entry.file_name().to_str()?.parse().ok())
        .ok_or(io::ErrorKind::NotFound.into())
}

impl Vfio {
    /// Takes the ConnectX function at `address`, which must be bound to vfio-pci.
    pub fn open(address: PciAddress) -> Result<Self, Error> {
        let sysfs = Sysfs::default();
        let function = sysfs.function(address)?;
        function.check_set_up()?;
        let group = function.group()?;
        let files = CloseOnFork::open_many(|| Files::open(address, &function.folder(), group))?;
        let Files { file, device, .. } = &*files;

        let offset = device.get_region_offset(VFIO_PCI_BAR0_REGION_INDEX);
        let len = device.get_region_size(VFIO_PCI_BAR0_REGION_INDEX) as usize;
        let bar = Pages::shared(file, offset, len, Access::ReadWrite);
        let bar = Bar(bar.map_err(Error::system("map the device's registers"))?);

        let vector = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC);
        let vector = vector.map_err(Error::system("create an eventfd"))?;
        device.enable_msix(vec![&vector]).map_err(|error| explain(address, group, error))?;
        let interrupt = Signal::from(duplicate(&vector)?);

        let vfio = Self { bar, files, interrupt };
        vfio.set_command(MEMORY_SPACE | BUS_MASTER)?;
        Ok(vfio)
    }

    fn set_command(&self, bits: u16) -> Result<(), Error> {
        let config = self.files.device.get_region_offset(VFIO_PCI_CONFIG_REGION_INDEX);
        let written = self.files.file.write_all_at(&bits.to_le_bytes(), config + COMMAND_REGISTER);
        written.map_err(Error::system("write the PCI command register"))
    }
}

fn duplicate(owner: &impl AsRawFd) -> Result<OwnedFd, Error> {
    // SAFETY: `owner` keeps its descriptor open while it is borrowed.
    let descriptor = unsafe { BorrowedFd::borrow_raw(owner.as_raw_fd()) };
    descriptor.try_clone_to_owned().map_err(Error::system("duplicate a descriptor"))
}

fn explain(address: PciAddress, group: u32, error: VfioError) -> Error {
    match error {
        VfioError::OpenGroup(cause, _) if cause.kind() == io::ErrorKind::ResourceBusy => {
            Error::InUse { address, group }
        }
        VfioError::ContainerSetIOMMU(cause) if cause.errno() == libc::EPERM => Error::IommuRefused,
        VfioError::VfioExtension => Error::System {
            action: "get a type-1 IOMMU",
            cause: io::Error::other("its driver is not loaded; run `modprobe vfio_iommu_type1`"),
        },
        other => {
            Error::System { action: "open the device through VFIO", cause: io::Error::other(other) }
        }
    }
}

impl Device for Vfio {
    fn bar_len(&self) -> usize {
        self.bar.len()
    }

    fn read32(&self, offset: usize) -> u32 {
        self.bar.read32(offset)
    }

    #[inline]
    fn write32(&self, offset: usize, value: u32) {
        self.bar.write(offset, value.to_be());
    }

    #[inline]
    fn write64(&self, offset: usize, value: u64) {
        self.bar.write(offset, value.to_be());
    }

    unsafe fn map(&self, start: NonNull<u8>, len: usize, access: Access) -> Result<u64, Error> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.files.iommu.map(start, len, access) }
    }

    fn unmap(&self, iova: u64, len: usize) {
        if let Err(error) = self.files.iommu.unmap(iova, len) {
            // The caller is about to free the memory, so the device must stop instead.
            let stopped = self.set_command(MEMORY_SPACE);
            crate::error!("could not unmap {iova:#x} ({error}); turning DMA off: {stopped:?}");
        }
    }

    fn hides_pages_from_children(&self) -> bool {
        self.files.iommu.hides_pages_from_children()
    }

    fn wait_interrupt(&self, timeout: Duration) {
        self.interrupt.wait([None; 2], timeout);
    }

    fn wake(&self) {
        self.interrupt.raise();
    }

    fn reset(&self) -> Result<(), Error> {
        // First, so that DMA stays off even if the reset fails.
        self.set_command(MEMORY_SPACE)?;
        // The kernel would wait a minute for a function that has left the bus.
        if self.read32(0) == u32::MAX {
            let cause = io::Error::from_raw_os_error(libc::ENODEV);
            return Err(Error::System { action: "reset the device", cause });
        }
        // SAFETY: the request takes no argument.
        if unsafe { libc::ioctl(self.files.file.as_raw_fd(), request::RESET) } != 0 {
            return Err(Error::System {
                action: "reset the device",
                cause: io::Error::last_os_error(),
            });
        }
        self.set_command(MEMORY_SPACE | BUS_MASTER)
    }

    fn now(&self) -> Duration {
        crate::running_time()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guest's IOMMU remaps interrupts, so it cannot show this.
    #[test]
    fn only_a_forbidden_iommu_is_blamed_on_interrupt_remapping() {
        for (errno, is_blamed) in [(libc::EPERM, true), (libc::EINVAL, false)] {
            let refusal = VfioError::ContainerSetIOMMU(vmm_sys_util::errno::Error::new(errno));
            let message = explain(PciAddress::parse("3b:00.0").unwrap(), 7, refusal).to_string();
            assert_eq!(message.contains("interrupt remapping"), is_blamed, "{message}");
        }
    }
}
