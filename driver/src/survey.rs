//! What any function says of itself, even one that the driver cannot use.

use std::sync::Arc;

use tagwire_hal::Device;
use tagwire_ring::Field;
use tagwire_ring::codes::caps;
use tagwire_ring::ifc::initial_seg;

use crate::Error;
use crate::capabilities::is_ethernet;
use crate::firmware::Hca;

/// A function's firmware version and general capabilities.
#[derive(Clone, Debug)]
pub struct Survey {
    /// Major, minor and subminor.
    pub firmware: [u32; 3],
    capabilities: Vec<u8>,
}

impl Survey {
    /// Asks a device that has just been reset. Its port is left alone.
    pub fn take(device: impl Device) -> Result<Self, Error> {
        let device = Arc::new(device);
        let capabilities = Hca::boot(&device)?.query_capabilities(caps::GENERAL_DEVICE)?;
        let words = [0, 4].map(|offset| device.read32(offset).to_be_bytes());
        let firmware =
            [initial_seg::FW_REV_MAJOR, initial_seg::FW_REV_MINOR, initial_seg::FW_REV_SUBMINOR]
                .map(|field| field.get32(words.as_flattened()));
        Ok(Self { firmware, capabilities })
    }

    /// Whether its port is Ethernet.
    pub fn is_ethernet(&self) -> bool {
        is_ethernet(&self.capabilities)
    }

    /// A field of [`tagwire_ring::ifc::cmd_hca_cap`], as firmware gave it.
    pub fn capability(&self, field: Field) -> u32 {
        field.get32(&self.capabilities)
    }
}
