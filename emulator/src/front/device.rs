//! The NIC as a [`Device`] in this process.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tagwire_hal::{Access, Device, Error, Idle, IovaSpace, Locked, Span};

use super::runner::Runner;
use super::{Inspector, Simulation};
use crate::clock::{Clock, HostTime};
use crate::config::{Config, Ethernet};
use crate::nic::{Nic, Traffic};
use crate::registers::BAR_LEN;

/// What a 39-bit IOMMU reports, around the hole for interrupt messages.
const IOVA_RANGES: [std::ops::RangeInclusive<u64>; 2] =
    [0..=0xfedf_ffff, 0xfef0_0000..=0x7f_ffff_ffff];

/// An emulated NIC, with the limits that VFIO would put on its DMA.
pub struct EmulatedDevice {
    runner: Arc<Runner>,
    iovas: Mutex<IovaSpace>,
    clock: Clock,
    host_time: Mutex<HostTime>,
    /// What steps the NIC, if it is not free-running.
    simulation: Option<Simulation>,
}

impl EmulatedDevice {
    /// A free-running NIC, on the subnet of this user's emulated NICs on this host.
    pub fn new(config: Config) -> io::Result<Self> {
        let clock = Clock::Real(Instant::now());
        Ok(Self::around(Arc::new(Runner::join(config, clock.clone())?), clock, None))
    }

    pub(super) fn around(
        runner: Arc<Runner>,
        clock: Clock,
        simulation: Option<Simulation>,
    ) -> Self {
        runner.with(|nic| nic.iommu().set_bus_master(true));
        let iovas = Mutex::new(IovaSpace::new(IOVA_RANGES));
        Self { runner, iovas, clock, host_time: Mutex::default(), simulation }
    }

    /// A way to look at this NIC, which keeps it on its subnet.
    pub fn inspector(&self) -> Inspector {
        Inspector::of(&self.runner)
    }

    /// What steps it, unless it is free-running.
    pub fn simulation(&self) -> Option<&Simulation> {
        self.simulation.as_ref()
    }

    /// Says that its simulated host has been stopped since it last read [`Device::now`], which
    /// then leaves that time out.
    pub fn skip_host_time(&self) {
        Locked::new(&self.host_time).skip(&self.clock);
    }

    /// What it has carried so far.
    pub fn traffic(&self) -> Traffic {
        self.runner.with(|nic| nic.traffic())
    }

    /// Its port, if that is Ethernet.
    pub fn ethernet(&self) -> Option<Ethernet> {
        self.runner.with(|nic| nic.hardware().config.ethernet)
    }

    fn iovas(&self) -> Locked<'_, IovaSpace> {
        Locked::new(&self.iovas)
    }
}

impl Device for EmulatedDevice {
    fn bar_len(&self) -> usize {
        BAR_LEN
    }

    fn read32(&self, offset: usize) -> u32 {
        self.runner.with(|nic| nic.read32(offset))
    }

    fn write32(&self, offset: usize, value: u32) {
        self.runner.with(|nic| nic.write32(offset, value, self.simulation.is_none()));
    }

    // Kept out of line, so that a profile tells the NIC's work from the host's.
    #[inline(never)]
    fn write64(&self, offset: usize, value: u64) {
        self.runner.with(|nic| nic.write64(offset, value, self.simulation.is_none()));
    }

    unsafe fn map(&self, start: NonNull<u8>, len: usize, access: Access) -> Result<u64, Error> {
        let mut iovas = self.iovas();
        self.runner.with(|nic| {
            if nic.faults().refuses_mapping() {
                let (limit, needed) = (iovas.mapped() as u64, iovas.mapped().saturating_add(len));
                return Err(Error::Memlock { limit, needed });
            }
            let Config { pin_limit, max_mappings, stale_pins, .. } = nic.hardware().config;
            let (iommu, needed) = (nic.iommu(), iovas.mapped().saturating_add(len));
            if needed > pin_limit {
                return Err(Error::Memlock { limit: pin_limit as u64, needed });
            }
            if iommu.mappings() >= max_mappings {
                return Err(Error::TooManyMappings);
            }
            let iova = iovas.allocate(len)?;
            // SAFETY: the caller keeps the pages, with `access`, while the NIC has an address in them.
            let pages = unsafe { Span::from_raw(start, len) };
            if stale_pins && access == Access::Read {
                let copied = iommu.map_copy(iova, pages).inspect_err(|_| iovas.release(iova, len));
                copied.map_err(Error::system("copy pinned pages"))?;
            } else {
                // SAFETY: as above.
                unsafe { iommu.map(iova, pages, access) };
            }
            Ok(iova)
        })
    }

    fn unmap(&self, iova: u64, len: usize) {
        self.runner.with(|nic| {
            nic.iommu().unmap_copy(iova);
            nic.iommu().unmap(iova, len as u64);
        });
        self.iovas().release(iova, len);
    }

    fn hides_pages_from_children(&self) -> bool {
        self.runner.with(|nic| nic.hardware().config.hides_pages)
    }

    fn wait_interrupt(&self, timeout: Duration) {
        match &self.simulation {
            Some(simulation) => simulation.pass(timeout),
            None => self.runner.wait(timeout),
        }
    }

    fn wake(&self) {
        self.runner.wake();
    }

    fn reset(&self) -> Result<(), Error> {
        self.runner.with(Nic::reset);
        Ok(())
    }

    #[inline(never)]
    fn idle(&self) -> Idle {
        let Some(simulation) = &self.simulation else { return self.runner.idle() };
        simulation.dawdle();
        Idle::Poll
    }

    fn counter_origin(&self) -> u32 {
        self.runner.with(|nic| nic.hardware().config.origin)
    }

    fn now(&self) -> Duration {
        // The model's own clock goes on while its process is stopped, as a card's does.
        match self.simulation {
            Some(_) => Locked::new(&self.host_time).read(&self.clock),
            None => tagwire_hal::running_time(),
        }
    }

    fn pause(&self, time: Duration) {
        match &self.simulation {
            Some(simulation) => simulation.pass(time),
            None => {
                self.clock.pause(time);
                // A driver that waits for a slow command may have no other thread to run the NIC.
                self.runner.with(Nic::release_commands);
            }
        }
    }
}
