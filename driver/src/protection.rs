//! Protection domains, beside the one that all queues and local keys are in.

use std::sync::Arc;

use tagwire_hal::Device;
use tagwire_ring::codes::opcode;

use crate::firmware::{Command, Kind};
use crate::object::Object;
use crate::{Error, Nic};

/// A key opens memory only to queue pairs of its own domain. Drop those before this.
pub struct ProtectionDomain<D: Device>(Object<D>);

impl<D: Device> ProtectionDomain<D> {
    /// A new one.
    pub fn new(nic: &Arc<Nic<D>>) -> Result<Self, Error> {
        Object::create(nic, &Kind::PD, Command::short(opcode::ALLOC_PD)).map(Self)
    }

    pub(crate) fn nic(&self) -> &Arc<Nic<D>> {
        &self.0.nic
    }

    pub(crate) fn number(&self) -> u32 {
        self.0.number
    }
}
