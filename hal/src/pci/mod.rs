//! A host's ConnectX functions, as sysfs shows them, and moving them between drivers.

mod address;
mod binding;
mod function;
#[cfg(test)]
mod tests;
mod usage;

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

pub use address::PciAddress;
pub use binding::Plan;
pub use function::{Function, KernelPort};

use crate::Error;

/// The vendor ID of every ConnectX.
pub const MELLANOX: u16 = 0x15b3;
const VFIO_PCI: &str = "vfio-pci";

/// Sysfs, and the parts of `/dev`, `/proc` and `/run` that go with it.
#[derive(Debug)]
pub struct Sysfs {
    root: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self::under("/")
    }
}

impl Sysfs {
    /// The one whose `sys`, `dev`, `proc` and `run` are in `root`.
    pub fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Every ConnectX function, in order.
    pub fn functions(&self) -> Vec<Function<'_>> {
        let addresses = addresses_in(&self.root.join("sys/bus/pci/devices"));
        addresses.filter_map(|address| self.function(address).ok()).collect()
    }

    /// The ConnectX functions that are bound to vfio-pci, with the free ones first.
    ///
    /// Those that are not set up for this user count only if none is, so that opening one says why.
    pub fn bound_functions(&self) -> Vec<PciAddress> {
        let (ready, others): (Vec<_>, Vec<_>) = self
            .functions()
            .into_iter()
            .filter(Function::is_bound)
            .partition(|function| function.check_set_up().is_ok());
        let mut functions = if ready.is_empty() { others } else { ready };
        functions.sort_by_cached_key(|function| function.check_free().is_err());
        functions.iter().map(Function::address).collect()
    }

    /// The modules that VFIO needs and the kernel has not loaded.
    pub fn missing_modules(&self) -> Vec<&'static str> {
        let iommu = "vfio_iommu_type1";
        [
            (VFIO_PCI, self.driver_folder(VFIO_PCI)),
            (iommu, self.root.join("sys/module").join(iommu)),
        ]
        .into_iter()
        .filter_map(|(module, sign)| (!sign.exists()).then_some(module))
        .collect()
    }

    /// The addresses that PCI devices answer to, and that bridges pass on to them.
    pub(crate) fn memory_windows(&self) -> Vec<RangeInclusive<u64>> {
        let window = |line: &str| {
            let mut numbers =
                line.split(' ').map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
            Some(numbers.next()??..=numbers.next()??).filter(|window| !window.is_empty())
        };
        addresses_in(&self.root.join("sys/bus/pci/devices"))
            .filter_map(|address| text(&self.folder(address).join("resource")))
            .flat_map(|lines| lines.lines().filter_map(window).collect::<Vec<_>>())
            .collect()
    }

    fn folder(&self, address: PciAddress) -> PathBuf {
        self.root.join("sys/bus/pci/devices").join(address.to_string())
    }

    fn driver_folder(&self, driver: &str) -> PathBuf {
        self.root.join("sys/bus/pci/drivers").join(driver)
    }

    fn driver(&self, address: PciAddress) -> Option<String> {
        link_name(&self.folder(address).join("driver"))
    }

    /// The function at `address`. Keeps all else away from a disk, a GPU or a bridge.
    pub fn function(&self, address: PciAddress) -> Result<Function<'_>, Error> {
        Function::at(self, address)
    }
}

/// An attribute's text, or nothing if it cannot be read.
fn text(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// An attribute that is decimal, or hexadecimal after `0x`.
fn number(path: &Path) -> Option<u32> {
    let text = text(path)?;
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
}

fn link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_string_lossy().into_owned())
}

/// A folder's entries, in order. One that is missing has none.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn addresses_in(folder: &Path) -> impl Iterator<Item = PciAddress> + use<> {
    names_in(folder).into_iter().filter_map(|name| PciAddress::parse(&name))
}

/// `items`, with `separator` between them.
fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
