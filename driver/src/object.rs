//! Objects in firmware, destroyed when their handles are dropped.

use std::sync::Arc;

use tagwire_hal::Device;

use crate::firmware::{Command, Kind};
use crate::{Error, Nic};

/// Declare it before the memory that it uses, so that it is dropped first.
pub(crate) struct Object<D: Device> {
    pub(crate) nic: Arc<Nic<D>>,
    pub(crate) number: u32,
    kind: &'static Kind,
}

impl<D: Device> Object<D> {
    pub(crate) fn create(
        nic: &Arc<Nic<D>>,
        kind: &'static Kind,
        command: Command,
    ) -> Result<Self, Error> {
        nic.execute(command).map(|reply| Self::from_reply(nic, kind, &reply))
    }

    /// Takes over the object that firmware has created with this `reply`.
    pub(crate) fn from_reply(nic: &Arc<Nic<D>>, kind: &'static Kind, reply: &[u8]) -> Self {
        Self { nic: Arc::clone(nic), number: kind.number_in(reply), kind }
    }
}

impl<D: Device> Drop for Object<D> {
    fn drop(&mut self) {
        // Its IOVAs are about to be reused, so an object that stays must not run.
        if let Err(error) = self.nic.execute(self.kind.destroy(self.number)) {
            self.nic.stop(error.to_string());
        }
    }
}
