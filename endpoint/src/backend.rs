//! The two devices as one type, so that the data path has no virtual call.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::Duration;

use tagwire_emulator::EmulatedDevice;
use tagwire_hal::{Access, Device, Error, Idle, Vfio};

use crate::address::Nonce;
use crate::buffer::MappingCache;

pub(crate) type Nic = tagwire_driver::Nic<Backend>;

pub(crate) enum Backend {
    Vfio(Box<Vfio>),
    Emulated(EmulatedDevice),
}

impl Backend {
    pub(crate) fn emulated(&self) -> Option<&EmulatedDevice> {
        if let Self::Emulated(device) = self { Some(device) } else { None }
    }

    /// Whether a mapping of `other` counts towards the limit that made this device give `error`.
    fn competes_with(&self, other: &Self, error: &Error) -> bool {
        let is_own = std::ptr::eq(self, other);
        match error {
            // The kernel counts locked memory for the whole process.
            Error::Memlock { .. } => {
                is_own || matches!((self, other), (Self::Vfio(_), Self::Vfio(_)))
            }
            Error::TooManyMappings | Error::OutOfAddresses { .. } => is_own,
            _ => false,
        }
    }

    /// Bytes that nobody on the network can guess, unless a simulation has to replay them. They
    /// come from the kernel: a generator in the process may be seeded, or copied by a fork.
    pub(crate) fn nonce(&self) -> Result<Nonce, Error> {
        let mut nonce = Nonce::default();
        match self.emulated().and_then(EmulatedDevice::simulation) {
            Some(simulation) => {
                nonce.copy_from_slice(&simulation.random().to_le_bytes()[..size_of::<Nonce>()]);
            }
            None => {
                rustix::rand::getrandom(&mut nonce, rustix::rand::GetRandomFlags::empty())
                    .map_err(Error::system("get random bytes"))?;
            }
        }
        Ok(nonce)
    }

    /// The same, as a number.
    pub(crate) fn random(&self) -> u32 {
        // No endpoint opens unless this call works.
        let [a, b, c, d, ..] = self.nonce().unwrap_or_default();
        u32::from_le_bytes([a, b, c, d])
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[inline]
        fn $name(&self, $($argument: $type),*) $(-> $output)? {
            match self {
                Self::Vfio(device) => device.$name($($argument),*),
                Self::Emulated(device) => device.$name($($argument),*),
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
            match self {
                Self::Vfio(device) => device.map(start, len, access),
                Self::Emulated(device) => device.map(start, len, access),
            }
        };
        map().or_else(|error| {
            let has_room = MappingCache::give_way(|other| self.competes_with(other, &error));
            if has_room { map() } else { Err(error) }
        })
    }
}
