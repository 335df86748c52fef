//! One running function.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::wqe::DataSegment;
use tagwire_ring::{PAGE, Pkey};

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
    port: Mutex<Port>,
    verdict: Verdict,
    key_variant: AtomicU8,
}

impl<D: Device> Nic<D> {
    /// Brings up a device that has just been reset, and waits for its port to be active.
    pub fn open(device: D) -> Result<Arc<Self>, Error> {
        let nic = Self::open_in_any_state(device, Port::ACTIVE_LIMIT)?;
        nic.port().check_active().map(|()| nic)
    }

    /// Like [`Nic::open`], but after `wait` it takes the port as it is, for diagnosis.
    pub fn open_in_any_state(device: D, wait: Duration) -> Result<Arc<Self>, Error> {
        let device = Arc::new(device);
        let (mut firmware, resources) = Firmware::start(&device)?;
        let port = Port::activate(&mut firmware, &*device, &resources.capabilities, wait)?;
        let port = Mutex::new(port);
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

    /// Its port, as firmware last described it.
    pub fn port(&self) -> Port {
        *self.port.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its port as it is now, once it is active. A subnet manager can change it at any time.
    pub fn current_port(&self) -> Result<Port, Error> {
        let port = self.read_port(Port::ACTIVE_LIMIT)?;
        port.check_active().map(|()| port)
    }

    fn read_port(&self, wait: Duration) -> Result<Port, Error> {
        self.firmware().notices.pkeys_changed = false;
        let execute = &mut |command| self.execute(command);
        let port = Port::await_active(&*self.device, self.capabilities(), wait, execute)
            .inspect_err(|_| self.firmware().notices.pkeys_changed = true)?;
        *self.port.lock().unwrap_or_else(PoisonError::into_inner) = port;
        Ok(port)
    }

    /// Where the partition of `pkey` now is in the port's table.
    pub(crate) fn pkey_index(&self, pkey: Pkey) -> Result<u16, Error> {
        // A port that is not active yet has no partition, and can still be examined.
        if pkey.partition() == 0 {
            return Ok(0);
        }
        let changed = self.firmware().notices.pkeys_changed;
        let table = if changed { self.read_port(Duration::ZERO)? } else { self.port() }.pkeys;
        let missing = || Error::NotInPartition { wanted: pkey.partition(), has: table.to_string() };
        table.index_of(pkey).ok_or_else(missing)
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
