//! The words of BAR0 that are not whole fields of the init segment: doorbells
//! and the interface state. Values are in host order; the device seam swaps them.

use core::time::Duration;

use bitfield_struct::bitfield;

use crate::Field;
use crate::codes::doorbell;
use crate::ifc::default_timeout;

/// The only command interface revision that ConnectX-4 and later have.
pub const COMMAND_REVISION: u32 = 5;
/// `mlx5_ifc.h` gives this field two bits, but the reset state needs three.
pub const INTERFACE_STATE: Field = Field { offset: 0xb5, width: 3 };
/// The EQ doorbell that reports progress without arming.
pub const EQ_UPDATE: usize = doorbell::EQ_DOORBEL_OFFSET + 8;
/// How long firmware may take over a command, as a [`timeout`].
pub const COMMAND_TIMEOUT: usize = 0xff8;
/// How long it may take to accept a command queue. It is 0 if firmware states no timeouts.
pub const QUEUE_TIMEOUT: usize = 0xffc;

/// The time that a `default_timeout` word stands for.
pub fn timeout(word: u32) -> Duration {
    let milliseconds = [1, 1000, 60_000, 3_600_000];
    let unit = milliseconds[default_timeout::TO_MULTIPLIER.extract(word) as usize % 4];
    Duration::from_millis(unit * u64::from(default_timeout::TO_VALUE.extract(word)))
}

/// The `default_timeout` word for the whole seconds of `time`.
pub fn timeout_word(time: Duration) -> u32 {
    default_timeout::TO_MULTIPLIER.place(1) | default_timeout::TO_VALUE.place(time.as_secs() as u32)
}

/// What a host writes to an event queue's doorbell.
#[bitfield(u32, order = Msb)]
pub struct EqDoorbell {
    /// The event queue.
    pub eqn: u8,
    /// Entries consumed.
    #[bits(24)]
    pub consumed: u32,
}

/// What a host writes to arm a completion queue. The top half also goes into
/// the queue's doorbell record.
#[bitfield(u64, order = Msb)]
pub struct CqDoorbell {
    #[bits(2)]
    __: u8,
    /// Completion events so far, which tells a new request from a repeated one.
    #[bits(2)]
    pub sequence: u8,
    #[bits(3)]
    __: u8,
    /// Whether only solicited completions count.
    pub solicited_only: bool,
    /// Entries consumed.
    #[bits(24)]
    pub consumed: u32,
    __: u8,
    /// The completion queue.
    #[bits(24)]
    pub cqn: u32,
}
