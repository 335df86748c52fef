//! One function: what it is, and what keeps VFIO from opening it. Nothing here changes anything.

use std::path::PathBuf;

use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::{
    MELLANOX, PciAddress, Sysfs, VFIO_PCI, addresses_in, joined, link_name, names_in, number, text,
    usage,
};
use crate::Error;

const NETWORK_CLASS: u32 = 0x02;
const ETHERNET_CLASS: u32 = 0x0200;
/// ConnectX-3 and older have another interface altogether.
const FIRST_MLX5_ID: u32 = 0x1011;

/// A ConnectX function of this host.
#[derive(Clone, Copy, Debug)]
pub struct Function<'a> {
    pub(super) sysfs: &'a Sysfs,
    pub(super) address: PciAddress,
}

/// A port, as the kernel's driver sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelPort {
    /// Whether its link layer is Ethernet.
    pub ethernet: bool,
    /// Its logical state, in InfiniBand's code.
    pub state: u8,
}

impl<'a> Function<'a> {
    pub(super) fn at(sysfs: &'a Sysfs, address: PciAddress) -> Result<Self, Error> {
        let function = Self { sysfs, address };
        if !sysfs.folder(address).exists() {
            return Err(Error::NoSuchDevice(address));
        }
        let [vendor, class] = ["vendor", "class"].map(|name| function.number(name).unwrap_or(0));
        if vendor != u32::from(MELLANOX) || class >> 16 != NETWORK_CLASS {
            return Err(Error::NotConnectX { address, vendor, class });
        }
        Ok(function)
    }

    /// Where it is.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// Its product name, or its device ID if that is not a known one.
    pub fn model(&self) -> String {
        let name = match self.number("device").unwrap_or(0) {
            0x1003 | 0x1004 | 0x1007 => "ConnectX-3",
            0x1011 | 0x1012 => "Connect-IB",
            0x1013 | 0x1014 => "ConnectX-4",
            0x1015 | 0x1016 => "ConnectX-4 Lx",
            0x1017 | 0x1018 => "ConnectX-5",
            0x1019 | 0x101a => "ConnectX-5 Ex",
            0x101b | 0x101c => "ConnectX-6",
            0x101d => "ConnectX-6 Dx",
            0x101e => "ConnectX",
            0x101f => "ConnectX-6 Lx",
            0x1021 => "ConnectX-7",
            0x1023 => "ConnectX-8",
            id => &format!("{MELLANOX:04x}:{id:04x}"),
        };
        if self.path("physfn").exists() { format!("{name} VF") } else { name.into() }
    }

    /// The driver that holds it.
    pub fn driver(&self) -> Option<String> {
        self.sysfs.driver(self.address)
    }

    /// Whether that is vfio-pci.
    pub fn is_bound(&self) -> bool {
        self.driver().as_deref() == Some(VFIO_PCI)
    }

    /// Its NUMA node, on a host that has several.
    pub fn numa_node(&self) -> Option<u32> {
        self.number("numa_node")
    }

    /// Its IOMMU group.
    pub fn group(&self) -> Result<u32, Error> {
        let group = link_name(&self.path("iommu_group")).and_then(|name| name.parse().ok());
        group.ok_or(Error::NoIommu(self.address))
    }

    /// Whether its PCI class, which follows the link type, is Ethernet's.
    pub fn is_ethernet(&self) -> bool {
        self.number("class").is_some_and(|class| class >> 8 == ETHERNET_CLASS)
    }

    /// The physical function that it is or belongs to.
    pub fn physical_function(&self) -> PciAddress {
        let parent = link_name(&self.path("physfn")).and_then(|name| PciAddress::parse(&name));
        parent.unwrap_or(self.address)
    }

    /// Which of its physical function's virtual functions it is, if it is one.
    pub fn virtual_number(&self) -> Option<u32> {
        let (parent, own) = (self.path("physfn"), Some(self.address.to_string()));
        let mut links =
            names_in(&parent).into_iter().filter(|name| link_name(&parent.join(name)) == own);
        links.find_map(|name| name.strip_prefix("virtfn")?.parse().ok())
    }

    /// Its port, while `mlx5_ib` has it.
    pub fn kernel_port(&self) -> Option<KernelPort> {
        let device = names_in(&self.path("infiniband")).into_iter().next()?;
        let port = self.path("infiniband").join(device).join("ports/1");
        Some(KernelPort {
            ethernet: text(&port.join("link_layer"))? == "Ethernet",
            state: text(&port.join("state"))?.split(':').next()?.parse().ok()?,
        })
    }

    /// Each use that the host makes of it, in words. Only root sees other users' processes.
    pub fn uses(&self) -> Vec<String> {
        let mut uses = usage::of_interfaces(self);
        if let Some(count @ 1..) = self.number("sriov_numvfs") {
            uses.push(format!("it has {count} virtual functions"));
        }
        uses.extend(usage::of_verbs(self));
        uses
    }

    /// Fails with the first thing that must be set up before this user can open it.
    pub fn check_set_up(&self) -> Result<(), Error> {
        self.check_model()?;
        self.group()?;
        self.check_driver()?;
        self.check_group()?;
        self.check_permissions()
    }

    /// Fails for a card that the driver's first writes would mean something else to.
    pub fn check_model(&self) -> Result<(), Error> {
        match self.number("device") {
            Some(..FIRST_MLX5_ID) => {
                Err(Error::TooOld { address: self.address, model: self.model() })
            }
            _ => Ok(()),
        }
    }

    /// Fails unless it is bound to vfio-pci.
    pub fn check_driver(&self) -> Result<(), Error> {
        match self.driver().unwrap_or_else(|| "no driver".into()) {
            driver if driver == VFIO_PCI => Ok(()),
            _ if !self.sysfs.driver_folder(VFIO_PCI).exists() => {
                Err(Error::NoVfioPci(self.address))
            }
            driver => Err(Error::NotBound { address: self.address, driver }),
        }
    }

    /// Fails if the rest of its IOMMU group would keep VFIO from taking it.
    pub fn check_group(&self) -> Result<(), Error> {
        self.check_group_without(&[self.address])
    }

    /// Like [`Function::check_group`], once `moving` are bound to vfio-pci.
    pub(super) fn check_group_without(&self, moving: &[PciAddress]) -> Result<(), Error> {
        let harmless = |driver: &str| {
            [VFIO_PCI, "pci-stub", "pcieport"].contains(&driver) || driver.ends_with("_vfio_pci")
        };
        let blockers: Vec<_> = self
            .members()
            .filter(|member| !moving.contains(member))
            .filter_map(|member| Some((member, self.sysfs.driver(member)?)))
            .filter(|(_, driver)| !harmless(driver))
            .collect();
        if blockers.is_empty() {
            return Ok(());
        }
        let (ours, foreign): (Vec<_>, Vec<_>) = blockers
            .iter()
            .map(|blocker| blocker.0)
            .partition(|&at| self.sysfs.function(at).is_ok());
        let releases = foreign
            .iter()
            .map(|at| format!("echo {at} | sudo tee /sys/bus/pci/devices/{at}/driver/unbind"));
        let bind = format!("sudo tagwire bind {}", joined(moving.iter().chain(&ours), " "));
        Err(Error::GroupNotViable {
            address: self.address,
            blockers: joined(
                blockers.iter().map(|(at, driver)| format!("{at} with {driver}")),
                ", ",
            ),
            cure: joined(releases.chain([bind]), " && "),
        })
    }

    /// Fails unless this user may open its group, once it is bound.
    pub fn check_permissions(&self) -> Result<(), Error> {
        let denied = |node: &PathBuf| {
            let access = Access::READ_OK | Access::WRITE_OK;
            accessat(CWD, node, access, AtFlags::EACCESS) == Err(rustix::io::Errno::ACCESS)
        };
        let group = self.group_node()?;
        let container = group.with_file_name("vfio");
        // A container sees the host's sysfs, but only the device files that it was given.
        if [&container, &group].iter().any(|node| matches!(node.try_exists(), Ok(false))) {
            return Err(Error::NodeMissing { group: self.group()? });
        }
        if denied(&container) {
            return Err(Error::ContainerForbidden);
        }
        if denied(&group) {
            return Err(Error::Forbidden { address: self.address, group: self.group()? });
        }
        Ok(())
    }

    /// Fails if a process has its group.
    ///
    /// Opening the group would tell too, but could turn away a job that starts at that moment.
    pub fn check_free(&self) -> Result<(), Error> {
        let is_open = |member| {
            self.sysfs.driver(member).as_deref() == Some(VFIO_PCI)
                && number(&self.sysfs.folder(member).join("enable")).is_some_and(|users| users > 0)
        };
        if self.members().any(is_open) {
            return Err(Error::InUse { address: self.address, group: self.group()? });
        }
        Ok(())
    }

    pub(super) fn group_node(&self) -> Result<PathBuf, Error> {
        Ok(self.sysfs.root.join("dev/vfio").join(self.group()?.to_string()))
    }

    fn members(&self) -> impl Iterator<Item = PciAddress> {
        addresses_in(&self.path("iommu_group/devices"))
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.sysfs.folder(self.address)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub(super) fn number(&self, name: &str) -> Option<u32> {
        number(&self.path(name))
    }
}
