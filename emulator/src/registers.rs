//! The layout of BAR0: the init segment, and the doorbells in UAR pages.

use std::time::Duration;

use tagwire_ring::codes::doorbell;
use tagwire_ring::ifc::{health_buffer, initial_seg as init};
use tagwire_ring::registers::{
    COMMAND_REVISION, COMMAND_TIMEOUT, EQ_UPDATE, QUEUE_TIMEOUT, timeout_word,
};
use tagwire_ring::{Field, PAGE};

use crate::config::Config;

/// The size of BAR0.
pub(crate) const BAR_LEN: usize = 32 << 20;
/// The pages below hold the init segment and the MSI-X table.
pub(crate) const FIRST_UAR: u32 = 16;
pub(crate) const LOG_COMMAND_STRIDE: u32 = 6;
const LOG_COMMAND_SLOTS: u32 = 5;
/// That of a late ConnectX-5.
const FIRMWARE_VERSION: [u32; 3] = [16, 35, 1012];
const DOORBELL_RANGE: usize = 0x100;
const QUEUE_TIME: Duration = Duration::from_secs(2);

pub(crate) const HEALTH_COUNTER: usize = init::HEALTH_COUNTER.register();
pub(crate) const COMMAND_QUEUE_HIGH: usize = init::CMDQ_PHY_ADDR_63_32.register();
pub(crate) const COMMAND_QUEUE_LOW: usize = init::CMDQ_PHY_ADDR_31_12.register();
pub(crate) const COMMAND_DOORBELL: usize = init::COMMAND_DOORBELL_VECTOR.register();

/// A register of a UAR page.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Doorbell {
    Send,
    /// The rest of a send doorbell's buffer, where UCX copies a whole request. Without write
    /// combining, only the request's heading counts.
    SendBuffer,
    Cq,
    Eq {
        arm: bool,
    },
}

/// The UAR that `offset` lies in, and its doorbell there.
#[inline]
pub(crate) fn doorbell_at(offset: usize) -> Option<(u32, Doorbell)> {
    let doorbell = match offset % PAGE {
        _ if !(FIRST_UAR as usize * PAGE..BAR_LEN).contains(&offset) => return None,
        at @ doorbell::BF_OFFSET.. if at.is_multiple_of(DOORBELL_RANGE) => Doorbell::Send,
        doorbell::BF_OFFSET.. => Doorbell::SendBuffer,
        doorbell::CQ_DOORBELL => Doorbell::Cq,
        doorbell::EQ_DOORBEL_OFFSET => Doorbell::Eq { arm: true },
        EQ_UPDATE => Doorbell::Eq { arm: false },
        _ => return None,
    };
    Some(((offset / PAGE) as u32, doorbell))
}

/// The register at `offset`, given the command queue's IOVA and the health counter.
pub(crate) fn init_segment(offset: usize, config: &Config, queue: u64, heartbeats: u32) -> u32 {
    let [major, minor, subminor] = FIRMWARE_VERSION;
    let version = major << 24 | minor << 16 | subminor;
    let fields: [(Field, u32); _] = [
        (init::FW_REV_MAJOR, major),
        (init::FW_REV_MINOR, minor),
        (init::FW_REV_SUBMINOR, subminor),
        (init::CMD_INTERFACE_REV, COMMAND_REVISION),
        (init::CMDQ_PHY_ADDR_63_32, (queue >> 32) as u32),
        (init::CMDQ_PHY_ADDR_31_12, queue as u32 >> 12),
        (init::LOG_CMDQ_SIZE, LOG_COMMAND_SLOTS),
        (init::LOG_CMDQ_STRIDE, LOG_COMMAND_STRIDE),
        (health_buffer::FW_VERSION.within(init::HEALTH_BUFFER), version),
        (init::HEALTH_COUNTER, heartbeats),
    ];
    let here = fields.iter().filter(|(field, _)| field.register() == offset);
    match (offset, config.command_timeout) {
        (COMMAND_TIMEOUT, Some(time)) => timeout_word(time),
        (QUEUE_TIMEOUT, Some(_)) => timeout_word(QUEUE_TIME),
        _ => here.fold(0, |register, (field, value)| register | field.place(*value)),
    }
}
