//! What firmware says of the port.

use tagwire_ring::Field;
use tagwire_ring::codes::{access_register, port_admin, port_state, qp, register, status};
use tagwire_ring::command::mad;
use tagwire_ring::ifc::{
    access_register_in, access_register_out, hca_vport_context as vport, mad_ifc_in, mad_ifc_out,
    paos_reg, pmtu_reg, query_hca_vport_context_out, query_hca_vport_gid_in,
    query_hca_vport_gid_out,
};

use super::{Failure, Reply, at_least, modifier, parameter, reply, require};
use crate::nic::Nic;

pub(super) const PORT: u64 = 1;
const MTU: u64 = 4096;
const PHYSICAL_LINK_UP: u64 = 5;
const PHYSICAL_DISABLED: u64 = 3;
const REGISTER_LEN: usize = 16;

/// A reply of `len` bytes whose fields all lie within `outer`.
fn nested(len: usize, outer: Field, fields: &[(Field, u64)]) -> Reply {
    reply(
        len,
        &fields.iter().map(|&(field, value)| (field.within(outer), value)).collect::<Vec<_>>(),
    )
}

impl Nic {
    /// The port's logical state, its LID once it has one, and the halves of its GID.
    fn port_facts(&self) -> [u64; 4] {
        let state = match (self.firmware.port_is_up, self.config.managed) {
            (false, _) => port_state::DOWN,
            (true, false) => port_state::INIT,
            (true, true) => port_state::ACTIVE,
        };
        let lid = if state == port_state::ACTIVE { self.port.lid() } else { 0 };
        let gid = u128::from_be_bytes(self.port.gid());
        [state.into(), lid.into(), (gid >> 64) as u64, gid as u64]
    }

    pub(super) fn access_register(&mut self, input: &[u8]) -> Reply {
        at_least(input, access_register_in::BYTES + REGISTER_LEN)?;
        let data = access_register_in::REGISTER_DATA.of(input);
        let write = modifier(input) == access_register::WRITE;
        let fields = match access_register_in::REGISTER_ID.get(input) as u16 {
            // It concerns only atomics, which are not advertised.
            register::HOST_ENDIANNESS => Vec::new(),
            register::PAOS => self.access_admin_state(data, write)?,
            register::PMTU => {
                parameter(
                    pmtu_reg::LOCAL_PORT.get(data) == PORT && !write,
                    "only port 1's MTU can be read",
                )?;
                [pmtu_reg::MAX_MTU, pmtu_reg::ADMIN_MTU, pmtu_reg::OPER_MTU]
                    .map(|field| (field, MTU))
                    .to_vec()
            }
            _ => return Err(Failure::Wrong(status::BAD_PARAM_ERR, "the register is not emulated")),
        };
        nested(
            access_register_out::BYTES + REGISTER_LEN,
            access_register_out::REGISTER_DATA,
            &fields,
        )
    }

    fn access_admin_state(
        &mut self,
        data: &[u8],
        write: bool,
    ) -> Result<Vec<(Field, u64)>, Failure> {
        parameter(paos_reg::LOCAL_PORT.get(data) == PORT, "there is only port 1")?;
        if write && self.config.virtual_function {
            return Err(Failure::Denied(status::BAD_OP_ERR));
        }
        if write && paos_reg::ASE.is_set(data) {
            self.firmware.port_is_up =
                paos_reg::ADMIN_STATUS.get(data) == u64::from(port_admin::UP);
        }
        let state = if self.firmware.port_is_up { port_admin::UP } else { port_admin::DOWN }.into();
        Ok(vec![
            (paos_reg::LOCAL_PORT, PORT),
            (paos_reg::ADMIN_STATUS, state),
            (paos_reg::OPER_STATUS, state),
        ])
    }

    fn require_virtual_ports(&self) -> Result<(), Failure> {
        require(self.config.virtual_ports, status::BAD_OP_ERR, "the NIC has no virtual ports")
    }

    pub(super) fn query_virtual_port(&mut self, _: &[u8]) -> Reply {
        self.require_virtual_ports()?;
        let [state, lid, _, guid] = self.port_facts();
        let physical = if self.firmware.port_is_up { PHYSICAL_LINK_UP } else { PHYSICAL_DISABLED };
        let fields = [
            (vport::GRH_REQUIRED, self.config.virtual_function.into()),
            (vport::PORT_PHYSICAL_STATE, physical),
            (vport::PORT_STATE, state),
            (vport::VPORT_STATE, state),
            (vport::PORT_GUID, guid),
            (vport::NODE_GUID, guid),
            (vport::LID, lid),
        ];
        nested(
            query_hca_vport_context_out::BYTES,
            query_hca_vport_context_out::HCA_VPORT_CONTEXT,
            &fields,
        )
    }

    pub(super) fn query_gid(&mut self, input: &[u8]) -> Reply {
        self.require_virtual_ports()?;
        parameter(!query_hca_vport_gid_in::GID_INDEX.is_set(input), "there is only GID 0")?;
        let mut bytes =
            reply(query_hca_vport_gid_out::BYTES, &[(query_hca_vport_gid_out::GIDS_NUM, 1)])?;
        bytes.extend(self.port.gid());
        Ok(bytes)
    }

    pub(super) fn query_agent(&mut self, input: &[u8]) -> Reply {
        at_least(input, mad_ifc_in::BYTES)?;
        let request = mad_ifc_in::MAD.of(input);
        let is_get = mad_ifc_in::PORT.get(input) == PORT && mad::KIND.get32(request) == mad::GET;
        parameter(is_get, "only a Get on port 1 is emulated")?;
        let [state, lid, prefix, guid] = self.port_facts();
        let attribute = mad::ATTRIBUTE.get(request);
        let mut fields = vec![(mad::KIND, mad::RESPONSE.into()), (mad::ATTRIBUTE, attribute)];
        match attribute as u16 {
            mad::NODE_INFO => fields.push((mad::PORT_GUID, guid)),
            mad::PORT_INFO => fields.extend([
                (mad::GID_PREFIX, prefix),
                (mad::LID, lid),
                (mad::PORT_STATE, state),
                (mad::NEIGHBOUR_MTU, qp::MTU_4K_BYTES.into()),
            ]),
            _ => {
                return Err(Failure::Wrong(status::BAD_PARAM_ERR, "the attribute is not emulated"));
            }
        }
        nested(mad_ifc_out::BYTES, mad_ifc_out::RESPONSE_MAD_PACKET, &fields)
    }
}
