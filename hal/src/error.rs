//! Why a device could not be opened or given memory, and what to do about it.

use std::io;

use crate::PciAddress;

/// A failure at the device seam.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the variant's documentation")]
pub enum Error {
    #[error("this host has no PCI device {0}; `tagwire list` shows its ConnectX functions")]
    NoSuchDevice(PciAddress),

    #[error(
        "{address} is not a ConnectX network function (vendor {vendor:04x}, class {class:06x}); \
         `tagwire list` shows those of this host"
    )]
    NotConnectX { address: PciAddress, vendor: u32, class: u32 },

    #[error("{address} is a {model}, which is too old; tagwire needs a ConnectX-5 or later")]
    TooOld { address: PciAddress, model: String },

    #[error(
        "the vfio-pci driver is not loaded; `sudo tagwire bind {0}` loads it, and binds {0} to it"
    )]
    NoVfioPci(PciAddress),

    #[error("{address} is bound to {driver}, not to vfio-pci; run `sudo tagwire bind {address}`")]
    NotBound { address: PciAddress, driver: String },

    #[error(
        "{0} is in no IOMMU group; turn the IOMMU on in the firmware settings, and on Intel \
         boot with `intel_iommu=on`"
    )]
    NoIommu(PciAddress),

    #[error(
        "{address} shares its IOMMU group with devices that other drivers hold ({blockers}); \
         if the host can spare them, run `{cure}`, or else move the card to another slot"
    )]
    GroupNotViable { address: PciAddress, blockers: String, cure: String },

    #[error(
        "{address} is in use: another process holds its IOMMU group (`fuser /dev/vfio/{group}` \
         names it); each process needs a function and a group of its own, which SR-IOV provides"
    )]
    InUse { address: PciAddress, group: u32 },

    #[error(
        "this user may not open /dev/vfio/{group}; run `sudo tagwire bind {address} --user $USER`"
    )]
    Forbidden { address: PciAddress, group: u32 },

    #[error("this user may not open /dev/vfio/vfio; run `sudo chmod 666 /dev/vfio/vfio`")]
    ContainerForbidden,

    #[error(
        "VFIO's files for IOMMU group {group} are missing from /dev; start a container with \
         `--device /dev/vfio/vfio --device /dev/vfio/{group}`"
    )]
    NodeMissing { group: u32 },

    #[error(
        "the kernel will not let VFIO use the IOMMU, most likely because interrupt remapping is \
         off (`dmesg` says); turn it on in the firmware settings, and do not boot with \
         `intremap=off`"
    )]
    IommuRefused,

    #[error("the host is using {address}: {uses}; end that first, or add --force to cut it off")]
    Busy { address: PciAddress, uses: String },

    #[error(
        "a process has {address} open (`fuser /dev/vfio/{group}` names it); end it first, or add \
         --force to wait until it ends"
    )]
    StillOpen { address: PciAddress, group: u32 },

    #[error("`{step}` failed: {cause}; everything is as it was before, and `dmesg` may say more")]
    Undone { step: String, cause: io::Error },

    #[error(
        "`{step}` failed: {cause}, and so did going back; see `dmesg`, then restore the old \
         state as root with `{left}`"
    )]
    HalfDone { step: String, cause: io::Error, left: String },

    #[error(
        "the limit on locked memory is too low: it is {} KiB, and {} KiB or more are needed; \
         raise it with `ulimit -l unlimited`, or for memlock in /etc/security/limits.conf",
        limit / 1024,
        needed.div_ceil(1024)
    )]
    Memlock { limit: u64, needed: usize },

    #[error(
        "the device has as many DMA mappings as it may; use fewer and larger registered \
         buffers, or raise the parameter dma_entry_limit of vfio_iommu_type1 (65,535 by default)"
    )]
    TooManyMappings,

    #[error(
        "the IOMMU has no free run of addresses for {needed} bytes; drop some registered buffers"
    )]
    OutOfAddresses { needed: usize },

    #[error("could not {action}: {cause}{}", remedy(cause))]
    System { action: &'static str, cause: io::Error },
}

/// What to add to the message of a system call that ran into one of the host's limits.
pub fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ETOOMANYREFS) => "; raise `ulimit -n`",
        Some(libc::ENOMEM) => "; free some memory, or raise `ulimit -v`",
        _ => "",
    }
}

impl Error {
    /// Turns the failure of a system call into an error that says what it was for.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}
