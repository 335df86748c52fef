//! The two devices as one type, so that the data path has no virtual call.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tagwire_emulator::EmulatedDevice;
use tagwire_hal::{Access, Device, Error, Idle, Vfio};

use crate::buffer::MappingCache;

pub(crate) type Nic = tagwire_driver::Nic<Backend>;

enum Kind {
    Vfio(Box<Vfio>),
    Emulated(EmulatedDevice),
}

pub(crate) struct Backend {
    kind: Kind,
    /// It gives way when the host refuses a mapping.
    cache: OnceLock<Weak<MappingCache>>,
}

impl From<Vfio> for Backend {
    fn from(device: Vfio) -> Self {
        Self { kind: Kind::Vfio(Box::new(device)), cache: OnceLock::new() }
    }
}

impl From<EmulatedDevice> for Backend {
    fn from(device: EmulatedDevice) -> Self {
        Self { kind: Kind::Emulated(device), cache: OnceLock::new() }
    }
}

impl Backend {
    pub(crate) fn emulated(&self) -> Option<&EmulatedDevice> {
        if let Kind::Emulated(device) = &self.kind { Some(device) } else { None }
    }

    /// Makes its mapping cache, which keeps up to `limit` bytes.
    pub(crate) fn add_cache(self: &Arc<Self>, limit: usize) -> Arc<MappingCache> {
        let cache = Arc::new(MappingCache::new(self, limit));
        self.cache.get_or_init(|| Arc::downgrade(&cache));
        cache
    }

    /// A number that nobody on the network can guess, unless a simulation has to replay it.
    pub(crate) fn random(&self) -> u32 {
        let mut bytes = fastrand::u32(..).to_ne_bytes();
        if !self.emulated().is_some_and(EmulatedDevice::is_stepped) {
            // No endpoint opens unless this call works.
            let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
        }
        u32::from_ne_bytes(bytes)
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[inline]
        fn $name(&self, $($argument: $type),*) $(-> $output)? {
            match &self.kind {
                Kind::Vfio(device) => device.$name($($argument),*),
                Kind::Emulated(device) => device.$name($($argument),*),
            }
        }
    )*};
}

impl Device for Backend {
    forward! {
        bar_len() -> usize;
        read32(offset: usize) -> u32;
        write32(offset: usize, value: u32);
        write64(offset: usize, value: u64);
        unmap(iova: u64, len: usize);
        hides_pages_from_children() -> bool;
        wait_interrupt(timeout: Duration);
        wake();
        reset() -> Result<(), Error>;
        idle() -> Idle;
        counter_origin() -> u32;
        now() -> Duration;
        pause(time: Duration);
    }

    unsafe fn map(&self, start: NonNull<u8>, len: usize, access: Access) -> Result<u64, Error> {
        // SAFETY: the caller makes the same promises.
        let map = || unsafe {
            match &self.kind {
                Kind::Vfio(device) => device.map(start, len, access),
                Kind::Emulated(device) => device.map(start, len, access),
            }
        };
        let gives_way = || self.cache.get().and_then(Weak::upgrade).is_some_and(|it| it.give_way());
        match map() {
            Err(Error::Memlock { .. } | Error::TooManyMappings | Error::OutOfAddresses { .. })
                if gives_way() =>
            {
                map()
            }
            outcome => outcome,
        }
    }
}
