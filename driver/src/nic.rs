//! One running function.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};
use std::time::Duration;

use tagwire_hal::{Device, Locked};
use tagwire_ring::wqe::DataSegment;
use tagwire_ring::{PAGE, Pkey};

use crate::firmware::{Answer, Command, Firmware, Hca, Resources};
use crate::port_cache::{PortCache, Reading};
use crate::roce::{Route, Vport};
use crate::{Capabilities, Error, Port, RoceSettings};

/// A ConnectX function with running firmware.
///
/// Only the control path takes its locks: queues ring their own doorbells.
pub struct Nic<D: Device> {
    hca: Hca<D>,
    device: Arc<D>,
    pub(crate) resources: Resources,
    /// Where its UAR page lies in the BAR.
    doorbells: usize,
    /// Its lock is taken before the firmware's, and never held during a pause.
    port: Mutex<PortCache>,
    /// Only an Ethernet port has it. Its lock is taken before the firmware's, and only for a new path.
    vport: Option<Mutex<Vport>>,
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
        let mut hca = Hca::boot(&device)?;
        let resources = hca.bring_up()?;
        let vport = resources.capabilities.roce.map(|roce| Vport::start(&mut hca, roce));
        let vport = vport.transpose()?.map(Mutex::new);
        hca.firmware().execute_if_allowed(Port::turn_on())?;
        let reading = Reading::when_active(hca.firmware(), &resources.capabilities, wait)?;
        let port = Mutex::new(PortCache::new(reading, resources.capabilities));
        let key_variant = AtomicU8::new(device.counter_origin() as u8);
        let doorbells = resources.uar as usize * PAGE;
        Ok(Arc::new(Self { hca, device, resources, doorbells, port, vport, key_variant }))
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
        self.port_cache().port()
    }

    /// Its port as it is now, once it is active. A subnet manager can change it at any time.
    pub fn current_port(&self) -> Result<Port, Error> {
        let reading =
            Reading::when_active(self.firmware(), self.capabilities(), Port::ACTIVE_LIMIT)?;
        let port = self.port_cache().store(reading);
        port.check_active().map(|()| port)
    }

    /// See [`Vport::apply`].
    pub(crate) fn apply_roce(
        &self,
        settings: RoceSettings,
        port: Port,
    ) -> Result<(Route, Port), Error> {
        let vport = self.vport.as_ref().ok_or(Error::NotEthernet)?;
        Locked::new(vport).apply(self.firmware(), settings, port)
    }

    /// What to give to [`Self::poll_pkey_index`], for the table as it is from now on.
    pub(crate) fn begin_pkey_lookup(&self) -> u64 {
        self.port_cache().forget_failure();
        self.port_changes()
    }

    /// Where the partition of `pkey` is in the port's table, once the table has been read since
    /// [`Self::begin_pkey_lookup`] gave `changes`.
    pub(crate) fn poll_pkey_index(&self, pkey: Pkey, changes: u64) -> Poll<Result<u16, Error>> {
        // A port that is not active yet has no partition, and can still be examined.
        if pkey.partition() == 0 {
            return Poll::Ready(Ok(0));
        }
        let table = ready!(self.port_cache().poll_since(self.firmware(), changes))?.pkeys;
        let missing = || Error::NotInPartition { wanted: pkey.partition(), has: table.to_string() };
        Poll::Ready(table.index_of(pkey).ok_or_else(missing))
    }

    fn port_cache(&self) -> Locked<'_, PortCache> {
        Locked::new(&self.port)
    }

    /// Grows whenever the subnet manager may have changed the port's P_Key table.
    pub fn port_changes(&self) -> u64 {
        self.firmware().port_changes()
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

    /// Handles events, moves posted commands on and checks health, and waits for nothing. Call it
    /// after each interrupt, and several times a second.
    pub fn serve(&self) -> Result<(), Error> {
        self.firmware().serve()?;
        self.port_cache().advance(self.firmware());
        self.check()
    }

    /// Whether a command is under way, or its answer has yet to be taken. An answer raises no
    /// interrupt, so whoever serves should then look again within a millisecond.
    pub fn has_commands_pending(&self) -> bool {
        self.firmware().has_commands_pending()
    }

    /// How many commands firmware has answered, apart from those that give it pages or take them.
    pub fn commands(&self) -> u64 {
        self.firmware().answered()
    }

    /// Fails if the NIC has been stopped. If so, it no longer touches memory.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.firmware().check()
    }

    /// Resets the device for good, and gives the error that calls now fail with.
    pub fn stop(&self, reason: String) -> Error {
        self.firmware().stop(reason)
    }

    pub(crate) fn execute(&self, command: Command) -> Answer {
        self.firmware().execute(command)
    }

    #[inline]
    pub(crate) fn firmware(&self) -> &Firmware<D> {
        self.hca.firmware()
    }

    #[inline]
    pub(crate) fn ring(&self, doorbell: usize, value: u64) {
        self.device.write64(self.doorbells + doorbell, value);
    }

    /// Makes a key differ from the last that had its index.
    pub(crate) fn next_key_variant(&self) -> u8 {
        self.key_variant.fetch_add(1, Ordering::Relaxed)
    }
}
