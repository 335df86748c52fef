//! The PCI configuration space of a ConnectX-5.

use tagwire_hal::MELLANOX;

use crate::host::VECTORS;
use crate::registers::BAR_LEN;

pub(super) const LEN: usize = 4096;
const CONNECTX_5: u32 = 0x1017;
const INFINIBAND_CLASS: u32 = 0x02_0700;
const ETHERNET_CLASS: u32 = 0x02_0000;
const CLASS: usize = 0x08;
const COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;
const EXPRESS: usize = 0x60;
/// The byte of Device Control whose top bit starts a function-level reset.
const RESET_BYTE: usize = EXPRESS + 9;
const MSIX: usize = 0x9c;

/// Each register's offset, value at power-on, and writable bits.
const REGISTERS: [(usize, u32, u32); 17] = [
    (0x00, CONNECTX_5 << 16 | MELLANOX as u32, 0),
    // The status half says that there is a capability list.
    (COMMAND, 0x0010_0000, 0x0546),
    (CLASS, INFINIBAND_CLASS << 8, 0),
    (0x0c, 0, 0xff),
    // BAR0 is 64-bit and prefetchable.
    (0x10, 0xc, !(BAR_LEN as u32 - 1)),
    (0x14, 0, !0),
    (0x2c, 1 << 16 | MELLANOX as u32, 0),
    (0x34, EXPRESS as u32, 0),
    (0x3c, 0, 0xff),
    // A version 2 endpoint that can reset itself, on a link of 16 lanes at 8 GT/s.
    (EXPRESS, 0x0002_0010 | (MSIX as u32) << 8, 0),
    (EXPRESS + 0x04, 1 << 28 | 2, 0),
    (EXPRESS + 0x08, 0x2810, 0x7fff),
    (EXPRESS + 0x0c, 0x103, 0),
    (EXPRESS + 0x10, 0x103 << 16, 0),
    // The client keeps the MSI-X table and its pending bits, at these places in BAR0.
    (MSIX, (VECTORS - 1) << 16 | 0x11, 0xc000_0000),
    (MSIX + 4, 0x2000, 0),
    (MSIX + 8, 0x3000, 0),
];

pub(super) struct ConfigSpace {
    bytes: Vec<u8>,
    writable: Vec<u8>,
}

impl ConfigSpace {
    pub(super) fn new(is_ethernet: bool) -> Self {
        let mut space = Self { bytes: vec![0; LEN], writable: vec![0; LEN] };
        for (offset, value, writable) in REGISTERS {
            space.bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
            space.writable[offset..][..4].copy_from_slice(&writable.to_le_bytes());
        }
        if is_ethernet {
            space.bytes[CLASS..][..4].copy_from_slice(&(ETHERNET_CLASS << 8).to_le_bytes());
        }
        space
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        data.fill(0xff);
        data.iter_mut()
            .zip(self.bytes.iter().skip(offset))
            .for_each(|(place, byte)| *place = *byte);
    }

    /// Takes a write, and says whether it asks for a reset.
    pub(super) fn write(&mut self, offset: usize, data: &[u8]) -> bool {
        let mut reset = false;
        for (at, byte) in (offset..LEN).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            reset |= at == RESET_BYTE && byte & 0x80 != 0;
        }
        reset
    }

    pub(super) fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }
}
