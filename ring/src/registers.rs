//! The words of BAR0 that are not whole fields of the init segment: doorbells
//! and the interface state. Values are in host order; the device seam swaps them.

use bitfield_struct::bitfield;

use crate::Field;
use crate::codes::doorbell;

/// The only command interface revision that ConnectX-4 and later have.
pub const COMMAND_REVISION: u32 = 5;
/// `mlx5_ifc.h` gives this field two bits, but the reset state needs three.
pub const INTERFACE_STATE: Field = Field { offset: 0xb5, width: 3 };
/// The EQ doorbell that reports progress without arming.
pub const EQ_UPDATE: usize = doorbell::EQ_DOORBEL_OFFSET + 8;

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
