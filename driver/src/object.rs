//! Objects in firmware, destroyed when their handles are dropped.

use std::sync::Arc;

use tagwire_hal::Device;
use tagwire_ring::Field;
use tagwire_ring::codes::opcode;
use tagwire_ring::ifc::*;

use crate::firmware::Command;
use crate::{Error, Nic};

/// How one sort of object is numbered and destroyed.
pub(crate) struct Kind {
    created: Field,
    destroy: u16,
    destroyed: Field,
}

impl Kind {
    pub(crate) const UAR: Self =
        Self::new(alloc_uar_out::UAR, opcode::DEALLOC_UAR, dealloc_uar_in::UAR);
    pub(crate) const PD: Self = Self::new(alloc_pd_out::PD, opcode::DEALLOC_PD, dealloc_pd_in::PD);
    pub(crate) const EQ: Self =
        Self::new(create_eq_out::EQ_NUMBER, opcode::DESTROY_EQ, destroy_eq_in::EQ_NUMBER);
    pub(crate) const CQ: Self =
        Self::new(create_cq_out::CQN, opcode::DESTROY_CQ, destroy_cq_in::CQN);
    pub(crate) const QP: Self =
        Self::new(create_qp_out::QPN, opcode::DESTROY_QP, destroy_qp_in::QPN);
    pub(crate) const RMP: Self =
        Self::new(create_rmp_out::RMPN, opcode::DESTROY_RMP, destroy_rmp_in::RMPN);
    pub(crate) const XRQ: Self =
        Self::new(create_xrq_out::XRQN, opcode::DESTROY_XRQ, destroy_xrq_in::XRQN);
    pub(crate) const KEY: Self =
        Self::new(create_mkey_out::MKEY_INDEX, opcode::DESTROY_MKEY, destroy_mkey_in::MKEY_INDEX);

    const fn new(created: Field, destroy: u16, destroyed: Field) -> Self {
        Self { created, destroy, destroyed }
    }

    pub(crate) fn number_in(&self, reply: &[u8]) -> u32 {
        self.created.get32(reply)
    }

    pub(crate) fn destroy(&self, number: u32) -> Command {
        Command::short(self.destroy).with(self.destroyed, number)
    }
}

/// Declare it before the memory that it uses, so that it is dropped first.
pub(crate) struct Object<D: Device> {
    pub(crate) nic: Arc<Nic<D>>,
    pub(crate) number: u32,
    /// Gone once the object is destroyed.
    kind: Option<&'static Kind>,
}

impl<D: Device> Object<D> {
    pub(crate) fn create(
        nic: &Arc<Nic<D>>,
        kind: &'static Kind,
        command: Command,
    ) -> Result<Self, Error> {
        let number = kind.number_in(&nic.execute(command)?);
        Ok(Self { nic: Arc::clone(nic), number, kind: Some(kind) })
    }

    pub(crate) fn exists(&self) -> bool {
        self.kind.is_some()
    }

    pub(crate) fn destroy(&mut self) {
        // Its IOVAs are about to be reused, so an object that stays must not run.
        if let Some(kind) = self.kind.take()
            && let Err(error) = self.nic.execute(kind.destroy(self.number))
        {
            self.nic.stop(error.to_string());
        }
    }
}

impl<D: Device> Drop for Object<D> {
    fn drop(&mut self) {
        self.destroy();
    }
}
