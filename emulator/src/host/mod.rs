//! The NIC's side of the PCI bus: host memory, and the rings it reports on.

mod keys;
mod last_buffer;
mod memory;
mod reports;
mod ring;

use std::fmt;

pub(crate) use keys::{Accessor, Key, PageTable, Right};
pub(crate) use last_buffer::LastBuffer;
pub(crate) use memory::{Fault, Grant, Memory, Tlb};
pub(crate) use reports::{Cq, Eq, LOG_REPORT, ReportRing};
pub(crate) use ring::{Placement, Ring};

use crate::table::Table;

/// MSI-X vectors.
pub(crate) const VECTORS: u32 = 64;

#[derive(Debug, Default)]
pub(crate) struct Host {
    pub(crate) memory: Memory,
    pub(crate) keys: Table<Key, 0x10>,
    pub(crate) cqs: Table<Cq, 0x40>,
    pub(crate) eqs: Table<Eq, 4>,
    /// A bit for each vector that has fired and is yet to be delivered.
    pub(crate) interrupts: u64,
    /// Stops the health counter.
    pub(crate) firmware_hung: bool,
    /// Set when a fault has killed the NIC, which then notices nothing.
    pub(crate) dead: bool,
    pub(crate) breaches: u64,
}

impl Host {
    /// Records something that the driver should not have done.
    #[cold]
    pub(crate) fn breach(&mut self, what: fmt::Arguments<'_>) {
        if !self.dead {
            self.breaches += 1;
            log::warn!("the driver broke a rule: {what}");
        }
    }

    /// Records a request that a card might grant, but that this model cannot.
    #[cold]
    pub(crate) fn lack(&mut self, what: fmt::Arguments<'_>) {
        self.breaches += 1;
        log::warn!("not emulated: {what}");
    }

    /// Forgets all that a function-level reset does, which leaves the IOMMU alone.
    pub(crate) fn reset(&mut self) {
        let memory = std::mem::take(&mut self.memory);
        *self = Self { memory, breaches: self.breaches, ..Self::default() };
    }
}
