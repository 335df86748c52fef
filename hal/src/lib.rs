//! The seam between the driver and a device: registers, DMA memory,
//! interrupts, reset and time. [`Vfio`] is the back end for a real function.
//!
//! This crate is a part of `tagwire`, which pins its exact version.

mod areas;
pub mod barrier;
mod clock;
mod copy;
mod dma;
mod dma_ring;
mod error;
mod fork;
mod hand_off;
mod hand_over;
mod heap;
mod iova;
mod lock;
pub mod logging;
mod memory;
mod monitor;
mod pages;
mod pci;
mod signal;
mod thread;
mod vfio;

use std::ptr::NonNull;
use std::time::Duration;

pub use clock::running_time;
pub use dma::{DmaBuffer, Mapping};
pub use dma_ring::DmaRing;
pub use error::{Error, remedy};
pub use fork::{CloseOnFork, PerProcess, Process, ProcessLocal};
pub use hand_off::HandOff;
pub use heap::trim_heap;
pub use iova::IovaSpace;
pub use lock::{BiasedLock, LockError};
pub use logging::Locked;
pub use memory::Span;
pub use monitor::{Unwatched, Watched, Watcher};
pub use pages::{Pages, Window};
pub use pci::{Function, KernelPort, MELLANOX, PciAddress, Plan, Sysfs};
pub use signal::Signal;
pub use thread::{ask_for_prompt_turns, spawn_without_signals};
pub use vfio::Vfio;

/// What a device may do with mapped memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read it. The device may miss what the host writes after it was mapped.
    Read,
    /// Read it, with whatever the host writes later. The memory itself need not be writable.
    ReadLive,
    /// Read and write it.
    ReadWrite,
}

/// What a polling thread should do after [`Device::idle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idle {
    /// Keep polling.
    Poll,
    /// Offer its core to others, once it holds no lock.
    Yield,
}

/// One PCI function.
///
/// Registers are big-endian words of BAR0, given here in host order. Outside
/// the BAR, and on a device that has gone, reads give all ones and writes vanish.
#[allow(unsafe_code)]
pub trait Device: Send + Sync + 'static {
    /// The size of BAR0.
    fn bar_len(&self) -> usize;

    /// Reads a register.
    fn read32(&self, offset: usize) -> u32;

    /// Writes a register, after all earlier writes to memory.
    fn write32(&self, offset: usize, value: u32);

    /// Like [`Device::write32`], in one indivisible 64-bit store.
    fn write64(&self, offset: usize, value: u64);

    /// Lets the device reach `len` bytes at `start`, and gives their IOVA.
    ///
    /// # Safety
    /// The bytes are whole pages that are mapped in this process, with `access`, now and whenever
    /// the device has an address in them. No reference covers bytes that the device is told to
    /// write, while it may write them.
    unsafe fn map(&self, start: NonNull<u8>, len: usize, access: Access) -> Result<u64, Error>;

    /// Undoes one [`Device::map`]. On return, the device cannot reach that memory.
    fn unmap(&self, iova: u64, len: usize);

    /// Whether a forked child lacks the pages that are mapped, with all else that is on them.
    fn hides_pages_from_children(&self) -> bool {
        false
    }

    /// Blocks until vector 0 fires, [`Device::wake`] is called or `timeout` passes.
    /// One thread at a time may wait.
    fn wait_interrupt(&self, timeout: Duration);

    /// Ends the current or the next [`Device::wait_interrupt`].
    fn wake(&self);

    /// Stops the function and all its DMA, and returns it to its state at power-on.
    fn reset(&self) -> Result<(), Error>;

    /// Called by a thread that polled and found nothing.
    #[inline]
    fn idle(&self) -> Idle {
        Idle::Poll
    }

    /// What new queues count from. A card has 0; tests have an emulated one start just below a wrap.
    #[doc(hidden)]
    fn counter_origin(&self) -> u32 {
        0
    }

    /// The time, from an arbitrary start. Every deadline is measured by this, and time
    /// for which the process was stopped is left out: see [`running_time`].
    fn now(&self) -> Duration;

    /// Lets `time` pass.
    fn pause(&self, time: Duration) {
        std::thread::sleep(time);
    }
}
