//! Whether firmware is still alive.

use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::Field;
use tagwire_ring::codes::interface;
use tagwire_ring::ifc::{health_buffer, initial_seg};
use tagwire_ring::registers::INTERFACE_STATE;

use super::timeouts::Timeouts;

const INTERVAL: Duration = Duration::from_secs(1);
pub(super) const VANISHED: &str = "it has vanished from the PCI bus";

#[derive(Default)]
pub(super) struct Health {
    next_check: Duration,
    counter: u32,
    /// When the counter was last seen to move.
    moved: Option<Duration>,
    stall_is_reported: bool,
    syndrome: u32,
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
    /// What is fatally wrong, if it is time to look and something is. Lesser trouble is logged.
    pub(super) fn diagnose(&mut self, device: &impl Device, timeouts: &Timeouts) -> Option<String> {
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
        self.check_syndrome(device).or_else(|| self.check_counter(device, now, timeouts))
    }

    fn check_syndrome(&mut self, device: &impl Device) -> Option<String> {
        let report = |field: Field| read(device, field.within(initial_seg::HEALTH_BUFFER));
        let syndrome = report(health_buffer::SYND);
        let is_new = std::mem::replace(&mut self.syndrome, syndrome) != syndrome;
        if syndrome == 0 {
            return None;
        }
        let codes =
            format!("health syndrome {syndrome:#x} ({:#x})", report(health_buffer::EXT_SYND));
        if report(health_buffer::RFR) != 0 {
            return Some(format!("its firmware asks for a reset, with {codes}"));
        }
        if is_new {
            tagwire_hal::warn!(
                "the NIC's firmware reports {codes}; check the card's cooling and firmware"
            );
        }
        None
    }

    /// Traffic needs no firmware, so a stall is borne for as long as a command would be.
    fn check_counter(
        &mut self,
        device: &impl Device,
        now: Duration,
        timeouts: &Timeouts,
    ) -> Option<String> {
        let counter = read(device, initial_seg::HEALTH_COUNTER);
        if std::mem::replace(&mut self.counter, counter) != counter {
            (self.moved, self.stall_is_reported) = (None, false);
        }
        let stalled = now.saturating_sub(*self.moved.get_or_insert(now));
        if stalled < timeouts.heartbeat {
            return None;
        }
        let seconds = stalled.as_secs();
        if !std::mem::replace(&mut self.stall_is_reported, true) {
            tagwire_hal::warn!(
                "the NIC's firmware has stood still for {seconds} s; new connections wait for it"
            );
        }
        (stalled >= timeouts.command)
            .then(|| format!("its firmware has stood still for {seconds} s"))
    }
}
