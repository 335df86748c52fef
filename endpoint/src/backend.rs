//! The two devices as one type, so that the data path has no virtual call.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::Duration;

use tagwire_emulator::EmulatedDevice;
use tagwire_hal::{Access, Device, Error, Idle, Vfio};

pub(crate) type Nic = tagwire_driver::Nic<Backend>;

pub(crate) enum Backend {
    Vfio(Box<Vfio>),
    Emulated(EmulatedDevice),
}

impl Backend {
    /// A number that nobody on the network can guess, unless a simulation has to replay it.
    pub(crate) fn random(&self) -> u32 {
        let mut bytes = fastrand::u32(..).to_ne_bytes();
        if !matches!(self, Self::Emulated(device) if device.is_stepped()) {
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
        unsafe {
            match self {
                Self::Vfio(device) => device.map(start, len, access),
                Self::Emulated(device) => device.map(start, len, access),
            }
        }
    }
}
