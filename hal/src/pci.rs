//! PCI addresses, and what sysfs knows of the functions at them.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::Error;

/// The vendor ID of every ConnectX.
pub const MELLANOX: u16 = 0x15b3;
const NETWORK_CLASS: u32 = 0x02;
const VFIO_PCI: &str = "vfio-pci";

/// Where a function is on a host's PCI buses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// Reads `0000:3b:00.1`, in either case, with or without its domain and leading zeros.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = |digits: &str, limit: u32| {
            let value = u32::from_str_radix(digits, 16).ok()?;
            (value <= limit && !digits.starts_with('+')).then_some(value)
        };
        let (rest, function) = text.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: hex(domain, u32::MAX)?,
            bus: hex(bus, 0xff)? as u8,
            device: hex(device, 0x1f)? as u8,
            function: hex(function, 7)? as u8,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

/// The PCI part of sysfs.
#[derive(Debug)]
pub struct Sysfs {
    bus: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self { bus: "/sys/bus/pci".into() }
    }
}

impl Sysfs {
    /// The ConnectX functions that are bound to vfio-pci, in order.
    pub fn bound_functions(&self) -> Vec<PciAddress> {
        let mut found = addresses_in(&self.bus.join("drivers").join(VFIO_PCI));
        found.retain(|&address| self.check_identity(address).is_ok());
        found
    }

    /// The folder of a function that VFIO can open, or why it cannot.
    pub(crate) fn ready_function(&self, address: PciAddress) -> Result<PathBuf, Error> {
        let folder = self.folder(address);
        if !folder.exists() {
            return Err(Error::NoSuchDevice(address));
        }
        self.check_identity(address)?;
        if !folder.join("iommu_group").exists() {
            return Err(Error::NoIommu(address));
        }
        if !self.bus.join("drivers").join(VFIO_PCI).exists() {
            return Err(Error::NoVfioPci(address));
        }
        match self.driver(address).unwrap_or_else(|| "no driver".into()) {
            driver if driver == VFIO_PCI => Ok(folder),
            driver => Err(Error::NotBound { address, driver }),
        }
    }

    /// The members of a function's IOMMU group that keep VFIO from taking it.
    pub(crate) fn blockers(&self, address: PciAddress) -> String {
        let blocker = |member| {
            let driver = self.driver(member)?;
            let harmless = [VFIO_PCI, "pci-stub", "pcieport"].contains(&driver.as_str());
            (!harmless).then(|| format!("{member} with {driver}"))
        };
        let members = addresses_in(&self.folder(address).join("iommu_group/devices"));
        members.into_iter().filter_map(blocker).collect::<Vec<_>>().join(", ")
    }

    /// Keeps the driver's first writes away from a disk, a GPU or a bridge.
    fn check_identity(&self, address: PciAddress) -> Result<(), Error> {
        let number = |name| {
            let text = fs::read_to_string(self.folder(address).join(name)).ok()?;
            u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
        };
        let (vendor, class) = (number("vendor").unwrap_or(0), number("class").unwrap_or(0));
        if vendor == u32::from(MELLANOX) && class >> 16 == NETWORK_CLASS {
            return Ok(());
        }
        Err(Error::NotConnectX { address, vendor, class })
    }

    fn driver(&self, address: PciAddress) -> Option<String> {
        let target = fs::read_link(self.folder(address).join("driver")).ok()?;
        Some(target.file_name()?.to_string_lossy().into_owned())
    }

    fn folder(&self, address: PciAddress) -> PathBuf {
        self.bus.join("devices").join(address.to_string())
    }
}

fn addresses_in(folder: &Path) -> Vec<PciAddress> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter_map(|entry| PciAddress::parse(entry.file_name().to_str()?)).collect();
    found.sort();
    found
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for text in ["0000:3b:00.1", "3B:00.1", " 3b:0.1\n", "0:3B:00.1"] {
            assert_eq!(PciAddress::parse(text).unwrap().to_string(), "0000:3b:00.1", "{text:?}");
        }
        for text in ["", "3b:00", "3b:20.0", "100:00.0", "3b:00.8", "+3b:00.1", "0:0:3b:00.1"] {
            assert_eq!(PciAddress::parse(text), None, "{text:?}");
        }
    }

    #[test]
    fn each_missing_step_of_the_set_up_is_named_with_its_remedy() {
        let root = tempfile::tempdir().unwrap();
        let sysfs = Sysfs { bus: root.path().into() };
        let address = PciAddress::parse("3b:00.0").unwrap();
        let folder = sysfs.folder(address);
        let expect = |cause: &str, remedy: &str| {
            let message = sysfs.ready_function(address).unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains(remedy), "{message}");
        };

        expect("no PCI device 0000:3b:00.0", "lspci");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("vendor"), "0x8086\n").unwrap();
        fs::write(folder.join("class"), "0x020700\n").unwrap();
        expect("not a ConnectX", "lspci");
        fs::write(folder.join("vendor"), "0x15b3\n").unwrap();
        expect("no IOMMU group", "intel_iommu=on");
        fs::create_dir_all(folder.join("iommu_group/devices/0000:3b:00.0")).unwrap();
        expect("not loaded", "modprobe vfio-pci");
        fs::create_dir_all(root.path().join("drivers/vfio-pci/0000:3b:00.0")).unwrap();
        symlink("../../drivers/mlx5_core", folder.join("driver")).unwrap();
        expect("bound to mlx5_core", "driver_override");
        assert_eq!(sysfs.blockers(address), "0000:3b:00.0 with mlx5_core");

        fs::remove_file(folder.join("driver")).unwrap();
        symlink("../../drivers/vfio-pci", folder.join("driver")).unwrap();
        assert_eq!(sysfs.ready_function(address).unwrap(), folder);
        assert_eq!(sysfs.bound_functions(), [address]);
    }
}
