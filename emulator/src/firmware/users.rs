//! User contexts, under which Linux passes a program's own commands (DEVX) to firmware.
//!
//! A command's context must exist, but may name any context's objects.

use tagwire_ring::codes::user;
use tagwire_ring::ifc::{alloc_pd_in, create_uctx_in, create_uctx_out, destroy_uctx_in, uctx};

use super::capabilities::LOG_MAX_USERS;
use super::{Failure, Reply, at_least, below_limit, created, done, known, parameter};
use crate::nic::Nic;

const MISSING: &str = "its user context does not exist";
/// The driver's own commands have this context.
const DRIVER: u32 = 0;

impl Nic {
    /// Every command has its context in the same place.
    pub(super) fn check_user(&self, input: &[u8]) -> Result<(), Failure> {
        match alloc_pd_in::UID.get32(input) {
            DRIVER | user::SHARED_RESOURCE_UID => Ok(()),
            other => known(self.firmware.users.get(other).copied(), MISSING),
        }
    }

    pub(super) fn create_user(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_uctx_in::BYTES)?;
        let privileged = uctx::CAP.within(create_uctx_in::UCTX).is_set(input);
        parameter(!privileged, "it asks for privileges that the NIC does not offer")?;
        below_limit(self.firmware.users.len(), LOG_MAX_USERS)?;
        created(create_uctx_out::UID, self.firmware.users.insert(()))
    }

    pub(super) fn destroy_user(&mut self, input: &[u8]) -> Reply {
        known(self.firmware.users.remove(destroy_uctx_in::UID.get32(input)), MISSING)?;
        done()
    }
}
