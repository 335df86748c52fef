//! BAR0: the init segment, and the doorbells in UAR pages.

use std::time::Duration;

use tagwire_ring::codes::doorbell;
use tagwire_ring::ifc::{health_buffer, initial_seg as init};
use tagwire_ring::registers::{
    COMMAND_REVISION, COMMAND_TIMEOUT, EQ_UPDATE, EqDoorbell, QUEUE_TIMEOUT, timeout_word,
};
use tagwire_ring::wqe::Heading;
use tagwire_ring::{Field, PAGE};

use crate::firmware::{FIRST_UAR, LOG_COMMAND_SLOTS, LOG_COMMAND_STRIDE};
use crate::nic::Nic;

/// The size of BAR0.
pub(crate) const BAR_LEN: usize = 32 << 20;
/// That of a late ConnectX-5.
const FIRMWARE_VERSION: [u32; 3] = [16, 35, 1012];
const DOORBELL_RANGE: usize = 0x100;
const QUEUE_TIME: Duration = Duration::from_secs(2);

const QUEUE_HIGH: usize = init::CMDQ_PHY_ADDR_63_32.register();
const QUEUE_LOW: usize = init::CMDQ_PHY_ADDR_31_12.register();
const COMMAND_DOORBELL: usize = init::COMMAND_DOORBELL_VECTOR.register();

impl Nic {
    pub(crate) fn read32(&mut self, offset: usize) -> u32 {
        if offset >= BAR_LEN {
            return u32::MAX;
        }
        // A driver that waits for a command may do nothing but read registers.
        self.follow_firmware();
        let is_running = !(self.transport.host.firmware_hung || self.is_stalled());
        if offset == init::HEALTH_COUNTER.register() && is_running {
            self.firmware.heartbeats += 1;
        }
        let [major, minor, subminor] = FIRMWARE_VERSION;
        let queue = self.firmware.queue;
        let fields: [(Field, u32); _] = [
            (init::FW_REV_MAJOR, major),
            (init::FW_REV_MINOR, minor),
            (init::FW_REV_SUBMINOR, subminor),
            (init::CMD_INTERFACE_REV, COMMAND_REVISION),
            (init::CMDQ_PHY_ADDR_63_32, (queue >> 32) as u32),
            (init::CMDQ_PHY_ADDR_31_12, queue as u32 >> 12),
            (init::LOG_CMDQ_SIZE, LOG_COMMAND_SLOTS),
            (init::LOG_CMDQ_STRIDE, LOG_COMMAND_STRIDE),
            (
                health_buffer::FW_VERSION.within(init::HEALTH_BUFFER),
                major << 24 | minor << 16 | subminor,
            ),
            (init::HEALTH_COUNTER, self.firmware.heartbeats),
        ];
        let here = fields.iter().filter(|(field, _)| field.register() == offset);
        let value = here.fold(0, |register, (field, value)| register | field.place(*value));
        let value = match (offset, self.config.command_timeout) {
            (COMMAND_TIMEOUT, Some(time)) => timeout_word(time),
            (QUEUE_TIMEOUT, Some(_)) => timeout_word(QUEUE_TIME),
            _ => value,
        };
        self.read_under_faults(offset, value)
    }

    /// Takes a 32-bit store. If `at_once`, the work that it starts is done before this returns.
    pub(crate) fn write32(&mut self, offset: usize, value: u32, at_once: bool) {
        let firmware = &mut self.firmware;
        match (offset, uar_register(offset)) {
            (QUEUE_HIGH, _) => {
                firmware.queue = u64::from(value) << 32 | firmware.queue & 0xffff_ffff
            }
            (QUEUE_LOW, _) => {
                firmware.queue = firmware.queue >> 32 << 32 | u64::from(value >> 12 << 12)
            }
            (COMMAND_DOORBELL, _) => {
                self.ring_commands(value);
                while at_once && self.run_commands() {}
            }
            (_, Some((uar, register @ (doorbell::EQ_DOORBEL_OFFSET | EQ_UPDATE)))) => {
                self.transport.host.ring_eq(
                    uar,
                    EqDoorbell::from_bits(value),
                    register != EQ_UPDATE,
                );
            }
            _ => self.stray_store(offset, 32),
        }
    }

    /// Like [`Nic::write32`], for a 64-bit store.
    #[inline(always)]
    pub(crate) fn write64(&mut self, offset: usize, value: u64, at_once: bool) {
        match uar_register(offset) {
            Some((uar, register @ doorbell::BF_OFFSET..))
                if register.is_multiple_of(DOORBELL_RANGE) =>
            {
                self.ring_send_queue(uar, Heading::from_bits(value.into()), at_once);
            }
            // UCX copies a whole request here. Without write combining, only its heading counts.
            Some((_, doorbell::BF_OFFSET..)) => {}
            Some((uar, doorbell::CQ_DOORBELL)) => self.transport.host.ring_cq(uar, value),
            _ => self.stray_store(offset, 64),
        }
    }

    /// This catches a doorbell that is split in two, which a card may act on half of.
    #[cold]
    pub(crate) fn stray_store(&mut self, offset: usize, bits: usize) {
        self.transport
            .host
            .breach(format_args!("no register takes a {bits}-bit store at {offset:#x}"));
    }
}

/// The UAR that `offset` lies in, and the offset within it.
#[inline]
fn uar_register(offset: usize) -> Option<(u32, usize)> {
    (FIRST_UAR as usize * PAGE..BAR_LEN)
        .contains(&offset)
        .then_some(((offset / PAGE) as u32, offset % PAGE))
}
