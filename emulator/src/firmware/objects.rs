//! The objects that are only numbers: UARs and domains.

use tagwire_ring::ifc::{
    alloc_pd_out, alloc_uar_out, alloc_xrcd_out, dealloc_pd_in, dealloc_uar_in, dealloc_xrcd_in,
    qpc,
};
use tagwire_ring::{Field, PAGE};

use super::capabilities::LOG_MAX_OBJECTS;
use super::{Failure, Reply, below_limit, created, done, known, unused};
use crate::nic::Nic;
use crate::registers::BAR_LEN;

impl Nic {
    pub(super) fn known_uar(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let uar = field.get32(context);
        known(self.firmware.uars.get(uar), "its UAR does not exist").map(|()| uar)
    }

    pub(super) fn known_domain(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let domain = field.get32(context);
        known(self.firmware.domains.get(domain), "its protection domain does not exist")
            .map(|()| domain)
    }

    pub(super) fn known_xrc_domain(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let domain = field.get32(context);
        known(self.firmware.xrc_domains.get(domain), "its XRC domain does not exist")
            .map(|()| domain)
    }

    pub(super) fn allocate_uar(&mut self, _: &[u8]) -> Reply {
        below_limit(self.firmware.uars.next_number() as usize, (BAR_LEN / PAGE).ilog2())?;
        created(alloc_uar_out::UAR, self.firmware.uars.insert(()))
    }

    /// Queues may outlast their UAR: libmlx5 frees a context's before Linux destroys what is left.
    pub(super) fn free_uar(&mut self, input: &[u8]) -> Reply {
        let uar = self.known_uar(dealloc_uar_in::UAR, input)?;
        unused(self.transport.host.eqs.any(|eq| eq.reports.uar == uar))?;
        self.firmware.uars.remove(uar);
        done()
    }

    pub(super) fn allocate_domain(&mut self, _: &[u8]) -> Reply {
        below_limit(self.firmware.domains.len(), LOG_MAX_OBJECTS)?;
        created(alloc_pd_out::PD, self.firmware.domains.insert(()))
    }

    pub(super) fn free_domain(&mut self, input: &[u8]) -> Reply {
        let (domain, transport) = (self.known_domain(dealloc_pd_in::PD, input)?, &self.transport);
        unused(self.qps.any(|qp| qpc::PD.get32(&qp.context) == domain))?;
        unused(transport.host.keys.any(|key| key.domain == domain))?;
        unused(transport.shared_queues.any(|queue| queue.buffers.accessor.domain == domain))?;
        self.firmware.domains.remove(domain);
        done()
    }

    pub(super) fn allocate_xrc_domain(&mut self, _: &[u8]) -> Reply {
        below_limit(self.firmware.xrc_domains.len(), LOG_MAX_OBJECTS)?;
        created(alloc_xrcd_out::XRCD, self.firmware.xrc_domains.insert(()))
    }

    pub(super) fn free_xrc_domain(&mut self, input: &[u8]) -> Reply {
        let domain = self.known_xrc_domain(dealloc_xrcd_in::XRCD, input)?;
        unused(self.qps.any(|qp| qp.xrc_domain == Some(domain)))?;
        unused(self.transport.shared_queues.any(|queue| queue.xrc_domain == Some(domain)))?;
        self.firmware.xrc_domains.remove(domain);
        done()
    }
}
