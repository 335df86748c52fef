//! The sorts of object that firmware keeps.

use tagwire_ring::Field;
use tagwire_ring::codes::opcode;
use tagwire_ring::ifc::*;

use super::command::Command;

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
