//! What the NIC says that it can do, which is no more than it does.

use tagwire_ring::codes::{port_type, query_caps, status};
use tagwire_ring::ifc::{cmd_hca_cap as cap, query_hca_cap_out, set_hca_cap_in};
use tagwire_ring::{Field, PAGE_SHIFT};

use super::{Reply, Stage, at_least, done, modifier, parameter, reply, require};
use crate::nic::Nic;

pub(super) const LOG_MAX_OBJECTS: u32 = 18;
pub(super) const LOG_MAX_EQS: u32 = 7;
/// Of a send or receive queue's entries.
pub(super) const LOG_MAX_WORK: u32 = 15;
/// Of a completion or event queue's entries.
pub(super) const LOG_MAX_REPORTS: u32 = 22;
pub(super) const LOG_MAX_READS: u32 = 4;
pub(super) const LOG_MAX_MESSAGE: u32 = 30;
pub(super) const MAX_RECEIVE_STRIDE: u32 = 512;

impl Nic {
    fn capabilities(&self) -> Vec<(Field, u64)> {
        let config = &self.config;
        let matches_tags = u32::from(config.tags > 0);
        let fields: [(Field, u32); _] = [
            (cap::PORT_TYPE, if config.ethernet { port_type::ETH } else { port_type::IB }.into()),
            (cap::NUM_PORTS, 1),
            (cap::IB_VIRT, config.virtual_ports.into()),
            (cap::RC, 1),
            (cap::UD, 1),
            (cap::LOG_PG_SZ, PAGE_SHIFT),
            (cap::UAR_SZ, (crate::registers::BAR_LEN >> 20).ilog2()),
            (cap::LOG_MAX_QP, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_CQ, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_MKEY, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_PD, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_RMP, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_EQ, LOG_MAX_EQS),
            (cap::LOG_MAX_QP_SZ, LOG_MAX_WORK),
            (cap::LOG_MAX_SRQ_SZ, LOG_MAX_WORK),
            (cap::LOG_MAX_WQ_SZ, LOG_MAX_WORK),
            (cap::LOG_MAX_CQ_SZ, LOG_MAX_REPORTS),
            (cap::LOG_MAX_EQ_SZ, LOG_MAX_REPORTS),
            (cap::LOG_MAX_RA_REQ_QP, LOG_MAX_READS),
            (cap::LOG_MAX_RA_RES_QP, LOG_MAX_READS),
            (cap::LOG_MAX_MSG, LOG_MAX_MESSAGE),
            (cap::MAX_WQE_SZ_SQ, 1008),
            (cap::MAX_WQE_SZ_RQ, MAX_RECEIVE_STRIDE),
            (cap::TAG_MATCHING, matches_tags),
            (cap::RNDV_OFFLOAD_RC, matches_tags),
            (cap::LOG_TAG_MATCHING_LIST_SZ, config.log_list_slots()),
            (cap::LOG_MAX_XRQ, matches_tags * LOG_MAX_OBJECTS),
        ];
        fields
            .map(|(field, value)| (field.within(query_hca_cap_out::CAPABILITY), value.into()))
            .to_vec()
    }

    pub(super) fn query_capabilities(&mut self, input: &[u8]) -> Reply {
        let general = matches!(modifier(input), query_caps::GET_MAX | query_caps::GET_CUR);
        parameter(general, "only the general capabilities are emulated")?;
        reply(query_hca_cap_out::BYTES, &self.capabilities())
    }

    /// Nothing that can be set is emulated, so the driver may only ask for what it has, or less.
    pub(super) fn set_capabilities(&mut self, input: &[u8]) -> Reply {
        at_least(input, set_hca_cap_in::BYTES)?;
        parameter(modifier(input) == 0, "only the general capabilities are emulated")?;
        require(
            self.firmware.stage == Stage::Enabled,
            status::BAD_SYS_STATE_ERR,
            "it comes after INIT_HCA",
        )?;
        let within = self.capabilities().iter().all(|(field, most)| field.get(input) <= *most);
        parameter(within, "it asks for more than the NIC has")?;
        let caps = set_hca_cap_in::CAPABILITY.of(input);
        let plain = !cap::CMDIF_CHECKSUM.is_set(caps) && !cap::LOG_UAR_PAGE_SZ.is_set(caps);
        parameter(plain, "mailbox checksums and larger UAR pages are not emulated")?;
        done()
    }
}
