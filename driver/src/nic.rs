//! One running function.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::PAGE;
use tagwire_ring::wqe::DataSegment;

use crate::firmware::{Command, Firmware, Resources, Verdict};
use crate::{Capabilities, Error, Port};

/// A ConnectX function with running firmware.
///
/// Only the control path takes its lock: queues ring their own doorbells.
pub struct Nic<D: Device> {
    firmware: Mutex<Firmware<D>>,
    device: Arc<D>,
    pub(crate) resources: Resources,
    /// Where its UAR page lies in the BAR.
    doorbells: usize,
    port: Port,
    verdict: Verdict,
    key_variant: AtomicU8,
}

impl<D: Device> Nic<D> {
    /// Brings up a device that has just been reset, and waits for its port to be active.
    pub fn open(device: D) -> Result<Arc<Self>, Error> {
        let nic = Self::open_in_any_state(device, Port::ACTIVE_LIMIT)?;
        nic.port.check_active().map(|()| nic)
    }

    /// Like [`Nic::open`], but after `wait` it takes the port as it is, for diagnosis.
    pub fn open_in_any_state(device: D, wait: Duration) -> Result<Arc<Self>, Error> {
        let device = Arc::new(device);
        let (mut firmware, resources) = Firmware::start(&device)?;
        let port = Port::activate(&mut firmware, &*device, &resources.capabilities, wait)?;
        let verdict = firmware.verdict.clone();
        let (firmware, key_variant) =
            (Mutex::new(firmware), AtomicU8::new(device.counter_origin() as u8));
        let doorbells = resources.uar as usize * PAGE;
        Ok(Arc::new(Self { firmware, device, resources, doorbells, port, verdict, key_variant }))
    }

    /// The device underneath.
    #[inline]
    pub fn device(&self) -> &Arc<D> {
        &self.device
    }

    /// What the function can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.resources.capabilities
    }

    /// Its port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Names `len` mapped bytes at `iova` in a work request.
    #[inline]
    pub fn segment(&self, iova: u64, len: usize) -> DataSegment {
        match len {
            // A card would take a length of 0 for 2 GiB.
            0 => DataSegment::END,
            _ => DataSegment::new(iova, len as u32, self.resources.local_key),
        }
    }

    /// Handles events and checks health. Call it after each interrupt, and
    /// several times a second.
    pub fn serve(&self) -> Result<(), Error> {
        self.firmware().serve()
    }

    /// Fails if the NIC has been stopped. If so, it no longer touches memory.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.verdict.check()
    }

    /// Resets the device for good, and gives the error that calls now fail with.
    pub fn stop(&self, reason: String) -> Error {
        self.firmware().stop(reason)
    }

    pub(crate) fn execute(&self, command: Command) -> Result<Vec<u8>, Error> {
        self.firmware().execute(command)
    }

    pub(crate) fn firmware(&self) -> MutexGuard<'_, Firmware<D>> {
        self.firmware.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn ring(&self, doorbell: usize, value: u64) {
        self.device.write64(self.doorbells + doorbell, value);
    }

    /// Makes a key differ from the last that had its index.
    pub(crate) fn next_key_variant(&self) -> u8 {
        self.key_variant.fetch_add(1, Ordering::Relaxed)
    }
}
