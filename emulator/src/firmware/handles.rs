//! The objects that are only numbers: user contexts, UARs and domains.

use tagwire_ring::codes::user;
use tagwire_ring::ifc::{
    alloc_pd_in, alloc_pd_out, alloc_uar_out, alloc_xrcd_out, create_uctx_in, create_uctx_out,
    dealloc_pd_in, dealloc_uar_in, dealloc_xrcd_in, destroy_uctx_in, uctx,
};
use tagwire_ring::{Field, PAGE};

use super::capabilities::{LOG_MAX_OBJECTS, LOG_MAX_USERS};
use super::reply::{
    Failure, Reply, at_least, below_limit, created, done, known, parameter, unused,
};
use crate::host::Host;
use crate::registers::{BAR_LEN, FIRST_UAR};
use crate::table::{Parent, Table};
use crate::transport::Transport;

const NO_USER: &str = "its user context does not exist";
/// The driver's own commands have this user context.
const DRIVER: u32 = 0;

/// The numbers that firmware has given out.
#[derive(Debug, Default)]
pub(super) struct Handles {
    /// Linux passes a program's own commands (DEVX) to firmware under one of these.
    users: Table<(), 1>,
    uars: Table<(), FIRST_UAR>,
    domains: Table<(), 0x20>,
    xrc_domains: Table<(), 0x30>,
}

impl Handles {
    pub(super) fn len(&self) -> usize {
        self.users.len() + self.uars.len() + self.domains.len() + self.xrc_domains.len()
    }

    /// A command's user context must exist, but it may name any context's objects. Every command
    /// has its context in the same place.
    pub(super) fn check_user(&self, input: &[u8]) -> Result<(), Failure> {
        match alloc_pd_in::UID.get32(input) {
            DRIVER | user::SHARED_RESOURCE_UID => Ok(()),
            other => known(self.users.get(other).copied(), NO_USER),
        }
    }

    pub(super) fn known_uar(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let uar = field.get32(context);
        known(self.uars.get(uar), "its UAR does not exist").map(|()| uar)
    }

    pub(super) fn known_domain(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let domain = field.get32(context);
        known(self.domains.get(domain), "its protection domain does not exist").map(|()| domain)
    }

    pub(super) fn known_xrc_domain(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let domain = field.get32(context);
        known(self.xrc_domains.get(domain), "its XRC domain does not exist").map(|()| domain)
    }

    pub(super) fn create_user(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_uctx_in::BYTES)?;
        let privileged = uctx::CAP.within(create_uctx_in::UCTX).is_set(input);
        parameter(!privileged, "it asks for privileges that the NIC does not offer")?;
        below_limit(self.users.len(), LOG_MAX_USERS)?;
        created(create_uctx_out::UID, self.users.insert(()))
    }

    pub(super) fn destroy_user(&mut self, input: &[u8]) -> Reply {
        known(self.users.remove(destroy_uctx_in::UID.get32(input)), NO_USER)?;
        done()
    }

    pub(super) fn allocate_uar(&mut self) -> Reply {
        below_limit(self.uars.next_number() as usize, (BAR_LEN / PAGE).ilog2())?;
        created(alloc_uar_out::UAR, self.uars.insert(()))
    }

    /// Queues may outlast their UAR: libmlx5 frees a context's before Linux destroys what is left.
    pub(super) fn free_uar(&mut self, host: &Host, input: &[u8]) -> Reply {
        let uar = self.known_uar(dealloc_uar_in::UAR, input)?;
        unused(host.eqs().any(|eq| eq.ring().uar() == uar))?;
        self.uars.remove(uar);
        done()
    }

    pub(super) fn allocate_domain(&mut self) -> Reply {
        below_limit(self.domains.len(), LOG_MAX_OBJECTS)?;
        created(alloc_pd_out::PD, self.domains.insert(()))
    }

    pub(super) fn free_domain(
        &mut self,
        host: &Host,
        transport: &Transport,
        input: &[u8],
    ) -> Reply {
        let domain = self.known_domain(dealloc_pd_in::PD, input)?;
        unused(transport.uses(Parent::Domain(domain)))?;
        unused(host.translation().uses(Parent::Domain(domain)))?;
        self.domains.remove(domain);
        done()
    }

    pub(super) fn allocate_xrc_domain(&mut self) -> Reply {
        below_limit(self.xrc_domains.len(), LOG_MAX_OBJECTS)?;
        created(alloc_xrcd_out::XRCD, self.xrc_domains.insert(()))
    }

    pub(super) fn free_xrc_domain(&mut self, transport: &Transport, input: &[u8]) -> Reply {
        let domain = self.known_xrc_domain(dealloc_xrcd_in::XRCD, input)?;
        unused(transport.qps().any(|qp| qp.context().xrc_domain == Some(domain)))?;
        unused(transport.shared_queues().table().any(|queue| queue.xrc_domain == Some(domain)))?;
        self.xrc_domains.remove(domain);
        done()
    }
}
