//! How long firmware is waited for.

use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::ifc::dtor_reg;
use tagwire_ring::registers::{COMMAND_TIMEOUT, QUEUE_TIMEOUT, timeout};

/// Firmware could state a century, and every wait must end.
const LONGEST: Duration = Duration::from_secs(3600);

/// Each is what Linux allows by default, or what firmware states if that is longer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timeouts {
    pub(super) start: Duration,
    pub(super) command: Duration,
    pub(super) page_return: Duration,
    /// How long a healthy counter may stand still.
    pub(super) heartbeat: Duration,
    /// Whether firmware states any. If so, it has the register DTOR too.
    pub(super) are_stated: bool,
}

impl Timeouts {
    pub(super) const USUAL: Self = Self {
        start: Duration::from_secs(120),
        command: Duration::from_secs(60),
        page_return: Duration::from_secs(5),
        heartbeat: Duration::from_secs(6),
        are_stated: false,
    };

    /// With those that the init segment states.
    pub(super) fn read(device: &impl Device) -> Self {
        match device.read32(QUEUE_TIMEOUT) {
            0 => Self::USUAL,
            word => Self {
                start: timeout(word).clamp(Self::USUAL.start, LONGEST),
                command: timeout(device.read32(COMMAND_TIMEOUT))
                    .clamp(Self::USUAL.command, LONGEST),
                are_stated: true,
                ..Self::USUAL
            },
        }
    }

    /// With those that the register DTOR states.
    pub(super) fn with_register(self, register: &[u8]) -> Self {
        let [page_return, poll] = [dtor_reg::RECLAIM_PAGES_TO, dtor_reg::HEALTH_POLL_TO]
            .map(|field| timeout(field.get32(register)));
        Self {
            page_return: page_return.clamp(Self::USUAL.page_return, LONGEST),
            heartbeat: (3 * poll).clamp(Self::USUAL.heartbeat, LONGEST),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firmware_can_lengthen_a_timeout_in_any_unit_but_not_without_end() {
        let words = [0, 9000, 1 << 29 | 7, 2 << 29 | 3, 3 << 29 | 1, u32::MAX];
        let seconds = words.map(|word| {
            let mut register = [0; dtor_reg::BYTES];
            dtor_reg::RECLAIM_PAGES_TO.set(&mut register, word);
            Timeouts::USUAL.with_register(&register).page_return.as_secs()
        });
        assert_eq!(seconds, [5, 9, 7, 180, 3600, 3600]);
    }
}
