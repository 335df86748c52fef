//! One open device, which all endpoints of a process that name it share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use tagwire_emulator::{Config, EmulatedDevice};
use tagwire_hal::{Device as _, LockError, Locked, PerProcess, ProcessLocal, Sysfs, Vfio};

use crate::backend::{Backend, Nic};
use crate::buffer::MappingCache;
use crate::counter::RegionCounters;
use crate::domain::Domain;
use crate::helper::Helper;
use crate::protection::Pd;
use crate::settings::{Choice, or_variable, parse_cache_size};
use crate::simulation::WorldId;
use crate::{Device, Error, Stats};

/// How long a wait polls before it begins to pause, and the longest pause.
const SPIN: Duration = Duration::from_millis(1);
/// What a device's mapping cache keeps by default.
const CACHED: usize = 256 << 20;

/// The devices of this process. An entry outlasts its host until the device is closed.
static OPEN: PerProcess<Mutex<OpenDevices>> = PerProcess::new();

type OpenDevices = Vec<(Choice, Weak<Host>)>;

fn open_devices() -> Locked<'static, OpenDevices> {
    Locked::new(OPEN.get())
}

/// Takes a device off the list when it is dropped.
struct Listing(Choice);

impl Drop for Listing {
    fn drop(&mut self) {
        MappingCache::forget_closed();
        open_devices().retain(|(choice, host)| *choice != self.0 || host.strong_count() > 0);
    }
}

pub(crate) struct Host {
    // Fields drop in order: the thread stops, the device closes, and only then may it be opened again.
    /// A simulated NIC has no thread, and its `simulation` does that work.
    pub(crate) helper: ProcessLocal<Option<Helper>>,
    pub(crate) cache: ProcessLocal<Option<Arc<MappingCache>>>,
    pub(crate) default_pd: Arc<ProcessLocal<Pd>>,
    pub(crate) nic: ProcessLocal<Arc<Nic>>,
    /// Never `auto`.
    pub(crate) device: Device,
    pub(crate) counters: RegionCounters,
    pub(crate) simulation: Option<WorldId>,
    regions: AtomicU64,
    /// The helper shares it, as that outlasts the host if a callback on its thread drops the host.
    _listing: ProcessLocal<Arc<OnceLock<Listing>>>,
}

impl Host {
    pub(crate) fn open(device: &Device) -> Result<Arc<Self>, Error> {
        let candidates = match device.0.clone() {
            Choice::Auto => Self::candidates(),
            named => vec![named],
        };
        let cached =
            or_variable(None, "TAGWIRE_MAPPING_CACHE", parse_cache_size)?.unwrap_or(CACHED);
        let mut outcome = Self::share(&candidates[0], cached);
        for next in &candidates[1..] {
            if let Err(tagwire_driver::Error::Host(tagwire_hal::Error::InUse { .. })) = outcome {
                outcome = Self::share(next, cached);
            }
        }
        outcome.map_err(Error::device)
    }

    /// What `auto` may mean, best first.
    fn candidates() -> Vec<Choice> {
        let mut functions: Vec<_> =
            Sysfs::default().bound_functions().into_iter().map(Choice::Pci).collect();
        if functions.is_empty() {
            tagwire_hal::warn!("using the emulator, as no ConnectX function is bound to vfio-pci");
            return vec![Device::emulated().0];
        }
        let open = open_devices();
        functions.sort_by_key(|function| !open.iter().any(|(choice, _)| choice == function));
        functions
    }

    fn share(choice: &Choice, cached: usize) -> Result<Arc<Self>, tagwire_driver::Error> {
        loop {
            let mut open = open_devices();
            let Some(position) = open.iter().position(|(other, _)| other == choice) else {
                let host = Self::start(open_backend(choice)?, choice.clone(), None, cached)?;
                host._listing.get_or_init(|| Listing(choice.clone()));
                let host = Arc::new(host);
                open.push((choice.clone(), Arc::downgrade(&host)));
                return Ok(host);
            };
            let host = open[position].1.upgrade();
            drop(open);
            match host {
                // A device that has failed is closed when its last user lets go.
                Some(host) => return host.nic.check().map(|()| host),
                // It is closing, under its driver's deadlines.
                None => std::thread::sleep(SPIN),
            }
        }
    }

    /// Its mapping cache is to keep up to `cached` bytes.
    pub(crate) fn start(
        backend: Backend,
        choice: Choice,
        simulation: Option<WorldId>,
        cached: usize,
    ) -> Result<Self, tagwire_driver::Error> {
        let nic = Nic::open(backend)?;
        let (default_pd, listing) = (Arc::new(ProcessLocal::new(Pd::new(&nic)?)), Arc::default());
        // A kernel that hides mapped pages from children would hide them for as long as they are kept.
        let may_cache = cached > 0 && !nic.device().hides_pages_from_children();
        let cache = may_cache.then(|| MappingCache::new(nic.device(), cached));
        let helper =
            simulation.is_none().then(|| Helper::spawn(&nic, cache.clone(), Arc::clone(&listing)));
        let helper =
            helper.transpose().map_err(tagwire_hal::Error::system("start the helper thread"))?;
        let cache = ProcessLocal::new(cache);
        let device = Device(choice);
        tagwire_hal::info!("opened {device}, whose port has {}", nic.port().address);
        let (helper, nic) = (ProcessLocal::new(helper), ProcessLocal::new(nic));
        let (counters, _listing) = (RegionCounters::default(), ProcessLocal::new(listing));
        let regions = u64::from(nic.device().random()).into();
        Ok(Self { helper, cache, default_pd, nic, device, counters, simulation, regions, _listing })
    }

    /// Counts from a random start, so that a key of an earlier process is unlikely to fit.
    pub(crate) fn number_region(&self) -> u64 {
        self.regions.fetch_add(1, Ordering::Relaxed)
    }

    /// Fails in a simulation, where a real port would be out of its control.
    pub(crate) fn check_names(&self) -> Result<(), Error> {
        let why = "a simulation has no HOST:PORT names; get the address from `Node::find`";
        self.simulation.map_or(Ok(()), |_| Err(Error::Invalid(why)))
    }

    /// Has the helper look at its domains now.
    pub(crate) fn wake_helper(&self) {
        self.helper.iter().filter(|_| !self.helper.is_inherited()).for_each(Helper::wake);
    }

    /// Has the helper look at these domains no more.
    pub(crate) fn dismiss(&self, domains: &[Arc<Domain>]) {
        self.helper.iter().for_each(|helper| domains.iter().for_each(|it| helper.dismiss(it)));
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        if self.nic.is_inherited() { Err(Error::locked_out(LockError::Inherited)) } else { Ok(()) }
    }

    /// Calls `is_done` until it says so or `timeout` passes, and says which. After a while it
    /// has the helper do the work of `domains`, and sleeps in between.
    pub(crate) fn wait_until(
        &self,
        domains: &[Arc<Domain>],
        timeout: Duration,
        mut is_done: impl FnMut() -> bool,
    ) -> bool {
        let device = self.nic.device();
        let start = device.now();
        while !is_done() {
            let waited = device.now() - start;
            if waited >= timeout {
                return false;
            }
            if waited >= SPIN {
                domains.iter().for_each(|domain| domain.hand_over());
                let is_served = self.simulation.is_some_and(WorldId::take_turn);
                if !(is_served || self.helper.iter().any(Helper::serve_if_current)) {
                    device.pause((waited / 8).min(SPIN));
                }
            }
        }
        true
    }

    /// The counters that are kept for the NIC as a whole.
    pub(crate) fn stats(&self) -> Stats {
        let Ok(()) = self.check_process() else { return Stats::default() };
        let cached_bytes = self.cache.as_ref().map_or(0, |cache| cache.bytes() as u64);
        let of_any =
            Stats { firmware_commands: self.nic.commands(), cached_bytes, ..Stats::default() };
        let Some(device) = self.nic.device().emulated() else { return of_any };
        let traffic = device.traffic();
        Stats {
            packets_shared_memory: traffic.shared_memory,
            packets_udp: traffic.udp,
            packets_retransmitted: traffic.retransmitted,
            ..of_any
        }
    }

    /// The entries that a tag list may have. An emulator's capability rounds its size up.
    pub(crate) fn tags(&self) -> u16 {
        let wanted = if let Choice::Emulated(options) = &self.device.0 {
            options.tags
        } else {
            Config::MAX_TAGS
        };
        wanted.min(self.nic.capabilities().tags)
    }
}

fn open_backend(choice: &Choice) -> Result<Backend, tagwire_hal::Error> {
    if let Choice::Pci(address) = *choice {
        return Vfio::open(address).map(|device| Backend::Vfio(Box::new(device)));
    }
    EmulatedDevice::new(choice.config().unwrap_or_default())
        .map(Backend::Emulated)
        .map_err(tagwire_hal::Error::system("start the emulator"))
}
