//! A firmware command, before it is sent.

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::codes::{access_register, opcode};
use tagwire_ring::ifc::{access_register_in, access_register_out, nop_in, nop_out};
use tagwire_ring::{Field, PAGE, command};

use crate::Error;

/// A command's reply, or why it has none.
pub(crate) type Answer = Result<Vec<u8>, Error>;

#[derive(Debug)]
pub(crate) struct Command {
    pub(crate) bytes: Vec<u8>,
    pub(crate) reply_len: usize,
}

impl Command {
    /// A command of `len` bytes, all zero but for its opcode.
    pub(crate) fn new(opcode: u16, len: usize) -> Self {
        Self { bytes: vec![0; len], reply_len: nop_out::BYTES }.with(nop_in::OPCODE, opcode)
    }

    /// A command that fits in its queue entry.
    pub(crate) fn short(opcode: u16) -> Self {
        Self::new(opcode, nop_in::BYTES)
    }

    /// Writes `register`, or reads it with `data` saying which instance.
    pub(crate) fn register(register: u16, write: bool, data: &[u8]) -> Self {
        Self::new(opcode::ACCESS_REG, access_register_in::BYTES + data.len())
            .modifier(if write { access_register::WRITE } else { access_register::READ })
            .with(access_register_in::REGISTER_ID, register)
            .with_bytes(access_register_in::REGISTER_DATA, data)
            .reply(access_register_out::BYTES + data.len())
    }

    pub(crate) fn modifier(self, modifier: u16) -> Self {
        self.with(nop_in::OP_MOD, modifier)
    }

    pub(crate) fn with(mut self, field: Field, value: impl Into<u64>) -> Self {
        field.set(&mut self.bytes, value);
        self
    }

    pub(crate) fn with_bytes(mut self, field: Field, bytes: &[u8]) -> Self {
        field.of_mut(&mut self.bytes)[..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Appends `entries` as the trailing array `field`.
    pub(crate) fn with_list(
        mut self,
        field: Field,
        entries: impl IntoIterator<Item = u64>,
    ) -> Self {
        self.bytes.resize(field.byte(), 0);
        self.bytes.extend(entries.into_iter().flat_map(u64::to_be_bytes));
        self
    }

    /// Appends the pages of the ring that takes up the first `len` bytes of `buffer`.
    pub(crate) fn with_ring(
        self,
        field: Field,
        buffer: &DmaBuffer<impl Device>,
        len: usize,
    ) -> Self {
        self.with_list(field, (0..len as u64).step_by(PAGE).map(|offset| buffer.iova() + offset))
    }

    pub(crate) fn reply(self, reply_len: usize) -> Self {
        Self { reply_len, ..self }
    }

    pub(crate) fn name(&self) -> &'static str {
        command::name(nop_in::OPCODE.get(&self.bytes) as u16)
    }
}
