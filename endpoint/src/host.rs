//! One open device, which all endpoints of a process that name it share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tagwire_emulator::{Config, EmulatedDevice};
use tagwire_hal::{Sysfs, Vfio};

use crate::backend::{Backend, Nic};
use crate::helper::Helper;
use crate::settings::Choice;
use crate::{Device, Error};

/// The devices of this process. An entry outlasts its host until the device is closed.
static OPEN: Mutex<Vec<(Choice, Weak<Host>)>> = Mutex::new(Vec::new());

fn open_devices() -> MutexGuard<'static, Vec<(Choice, Weak<Host>)>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes a device off the list when it is dropped.
struct Listing(Choice);

impl Drop for Listing {
    fn drop(&mut self) {
        open_devices().retain(|(choice, host)| *choice != self.0 || host.strong_count() > 0);
    }
}

pub(crate) struct Host {
    // Fields drop in order: the thread stops, the device closes, and only then may it be opened again.
    /// A stepped NIC has no thread.
    pub(crate) helper: Option<Helper>,
    pub(crate) nic: Arc<Nic>,
    /// Never `auto`.
    pub(crate) device: Device,
    _listing: Option<Listing>,
}

impl Host {
    pub(crate) fn open(device: &Device) -> Result<Arc<Self>, Error> {
        let candidates = match device.0 {
            Choice::Auto => Self::candidates(),
            named => vec![named],
        };
        let mut outcome = Self::share(candidates[0]);
        for &next in &candidates[1..] {
            if let Err(tagwire_driver::Error::Host(tagwire_hal::Error::InUse { .. })) = outcome {
                outcome = Self::share(next);
            }
        }
        outcome.map_err(Error::device)
    }

    /// What `auto` may mean, best first.
    fn candidates() -> Vec<Choice> {
        let mut functions: Vec<_> =
            Sysfs::default().bound_functions().into_iter().map(Choice::Pci).collect();
        if functions.is_empty() {
            log::warn!("using the emulator, as no ConnectX function is bound to vfio-pci");
            return vec![Device::emulated().0];
        }
        let open = open_devices();
        functions.sort_by_key(|function| !open.iter().any(|(choice, _)| choice == function));
        functions
    }

    fn share(choice: Choice) -> Result<Arc<Self>, tagwire_driver::Error> {
        loop {
            let mut open = open_devices();
            let Some(position) = open.iter().position(|(other, _)| *other == choice) else {
                let mut host = Self::start(open_backend(choice)?, choice, true)?;
                host._listing = Some(Listing(choice));
                let host = Arc::new(host);
                open.push((choice, Arc::downgrade(&host)));
                return Ok(host);
            };
            let host = open[position].1.upgrade();
            drop(open);
            match host {
                // A device that has failed is closed when its last user lets go.
                Some(host) => return host.nic.check().map(|()| host),
                // It is closing, under its driver's deadlines.
                None => std::thread::sleep(std::time::Duration::from_millis(1)),
            }
        }
    }

    pub(crate) fn start(
        backend: Backend,
        choice: Choice,
        helped: bool,
    ) -> Result<Self, tagwire_driver::Error> {
        let nic = Nic::open(backend)?;
        let helper = helped.then(|| Helper::spawn(&nic)).transpose();
        let helper = helper.map_err(tagwire_hal::Error::system("start the helper thread"))?;
        let device = Device(choice);
        log::info!("opened {device}, whose port has LID {}", nic.port().address.lid);
        Ok(Self { helper, nic, device, _listing: None })
    }

    /// The entries that a tag list may have. An emulator's capability rounds its size up.
    pub(crate) fn tags(&self) -> u16 {
        let wanted =
            if let Choice::Emulated { tags, .. } = self.device.0 { tags } else { Config::MAX_TAGS };
        wanted.min(self.nic.capabilities().tags)
    }
}

fn open_backend(choice: Choice) -> Result<Backend, tagwire_hal::Error> {
    let mut config = Config::default();
    match choice {
        Choice::Pci(address) => return Ok(Backend::Vfio(Box::new(Vfio::open(address)?))),
        Choice::Emulated { tags, faults } => (config.tags, config.faults) = (tags, faults),
        Choice::Auto => {}
    }
    EmulatedDevice::new(config)
        .map(Backend::Emulated)
        .map_err(tagwire_hal::Error::system("start the emulator"))
}
