//! The port's management agents, as `MAD_IFC` reaches them.

use tagwire_ring::Field;
use tagwire_ring::codes::qp;
use tagwire_ring::command::mad;
use tagwire_ring::ifc::{mad_ifc_in, mad_ifc_out};

use super::port::{PORT, PortAdmin, require_infiniband};
use super::reply::{Reply, at_least, nested, not_emulated, parameter};
use crate::hardware::Hardware;

pub(super) fn query_agent(admin: &PortAdmin, hardware: &Hardware, input: &[u8]) -> Reply {
    at_least(input, mad_ifc_in::BYTES)?;
    parameter(mad_ifc_in::PORT.get(input) == PORT, "there is only port 1")?;
    let request = mad_ifc_in::MAD.of(input);
    let (kind, attribute) = (mad::KIND.get32(request), mad::ATTRIBUTE.get(request));
    // Linux asks an Ethernet port about its counters too.
    if kind != mad::PERFORMANCE_GET {
        require_infiniband(hardware)?;
    }
    let [state, lid, prefix, guid] = admin.facts(hardware);
    let mut fields = match (kind, attribute as u16) {
        (mad::GET, mad::NODE_INFO) => vec![(mad::PORT_GUID, guid)],
        (mad::GET, mad::PORT_INFO) => vec![
            (mad::GID_PREFIX, prefix),
            (mad::LID, lid),
            (mad::PORT_STATE, state),
            (mad::NEIGHBOUR_MTU, qp::MTU_4K_BYTES.into()),
        ],
        (mad::GET, mad::PKEY_TABLE) => {
            let count = mad::PKEYS.width / 16;
            let first = mad::MODIFIER.get(request) as u16 as usize * count;
            let entry = |at: usize| {
                let field = Field { offset: 16 * at, width: 16 }.within(mad::PKEYS);
                (field, hardware.config.pkey(first + at).get().into())
            };
            (0..count).map(entry).collect()
        }
        // Linux asks which optional counters there are. The answer is none.
        (mad::PERFORMANCE_GET, mad::CLASS_PORT_INFO) => vec![(mad::CLASS_VERSIONS, 0x0101)],
        _ => return Err(not_emulated("this management datagram")),
    };
    let response = kind | (mad::RESPONSE ^ mad::GET);
    fields.extend([(mad::KIND, response.into()), (mad::ATTRIBUTE, attribute)]);
    nested(mad_ifc_out::BYTES, mad_ifc_out::RESPONSE_MAD_PACKET, &fields)
}
