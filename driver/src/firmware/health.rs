//! Whether firmware is still alive.

use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::Field;
use tagwire_ring::codes::interface;
use tagwire_ring::ifc::{health_buffer, initial_seg};
use tagwire_ring::registers::INTERFACE_STATE;

const INTERVAL: Duration = Duration::from_secs(1);
/// Linux allows the counter six seconds too.
const MAX_STALLS: u32 = 6;
pub(super) const VANISHED: &str = "it has vanished from the PCI bus";

#[derive(Default)]
pub(super) struct Health {
    next_check: Duration,
    counter: u32,
    stalls: u32,
}

/// Reads one field of the init segment.
pub(super) fn read(device: &impl Device, field: Field) -> u32 {
    field.extract(device.read32(field.register()))
}

/// Reads of a device that has left the bus give all ones.
pub(super) fn has_vanished(device: &impl Device) -> bool {
    read(device, health_buffer::FW_VERSION.within(initial_seg::HEALTH_BUFFER)) == u32::MAX
}

impl Health {
    /// What is wrong, if it is time to look and something is.
    pub(super) fn diagnose(&mut self, device: &impl Device) -> Option<String> {
        let now = device.now();
        if now < self.next_check {
            return None;
        }
        self.next_check = now + INTERVAL;
        if has_vanished(device) {
            return Some(VANISHED.into());
        }
        let state = read(device, INTERFACE_STATE) as u8;
        if matches!(state, interface::DISABLED | interface::SW_RESET) {
            return Some(format!("its interface went to the state {}", interface::name(state)));
        }
        let counter = read(device, initial_seg::HEALTH_COUNTER);
        let stalled = std::mem::replace(&mut self.counter, counter) == counter;
        self.stalls = if stalled { self.stalls + 1 } else { 0 };
        (self.stalls >= MAX_STALLS).then(|| {
            let syndrome = read(device, health_buffer::SYND.within(initial_seg::HEALTH_BUFFER));
            format!("its firmware hangs, with health syndrome {syndrome:#x}")
        })
    }
}
