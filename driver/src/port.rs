//! Bringing the InfiniBand port up, and learning its address.

use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::Pkey;
use tagwire_ring::codes::{opcode, port_admin, port_state, qp, register};
use tagwire_ring::command::mad;
use tagwire_ring::ifc::{
    access_register_out, hca_vport_context as vport, mad_ifc_in, mad_ifc_out, paos_reg, pkey,
    pmtu_reg, query_hca_vport_context_out, query_hca_vport_gid_out, query_hca_vport_pkey_in,
    query_hca_vport_pkey_out,
};

use crate::firmware::{Command, Firmware, Patience};
use crate::{Capabilities, Error, PkeyTable};

/// A function has one port.
pub(crate) const NUMBER: u8 = 1;

/// Runs a firmware command.
type Execute<'a> = &'a mut dyn FnMut(Command) -> Result<Vec<u8>, Error>;

/// A port's address on its subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    /// What switches forward by.
    pub lid: u16,
    /// The subnet's prefix, then the port's GUID.
    pub gid: [u8; 16],
}

/// A port, as it was when firmware was last asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// One of [`port_state`]. The rest means little unless it is active.
    pub state: u8,
    /// Its address.
    pub address: Destination,
    /// Its MTU: 1 is 256 bytes, and 5 is 4 KiB.
    pub mtu: u8,
    /// Whether packets need a routing header, as those of a virtual function do.
    pub routed: bool,
    /// The partitions that it belongs to.
    pub pkeys: PkeyTable,
}

impl Port {
    /// How long a port gets to become active. Link training and a subnet
    /// manager's sweep each take up to 10 s or so.
    pub const ACTIVE_LIMIT: Duration = Duration::from_secs(45);

    /// Fails unless it became active within [`Port::ACTIVE_LIMIT`].
    pub fn check_active(&self) -> Result<(), Error> {
        if self.state == port_state::ACTIVE {
            return Ok(());
        }
        Err(Error::PortInactive { state: port_state::name(self.state), waited: Self::ACTIVE_LIMIT })
    }

    /// Turns the port on, and waits up to `limit` for it to become active.
    pub(crate) fn activate<D: Device>(
        firmware: &mut Firmware<D>,
        device: &D,
        capabilities: &Capabilities,
        limit: Duration,
    ) -> Result<Self, Error> {
        let mut admin = [0; paos_reg::BYTES];
        paos_reg::LOCAL_PORT.set(&mut admin, NUMBER);
        paos_reg::ADMIN_STATUS.set(&mut admin, port_admin::UP);
        paos_reg::ASE.set(&mut admin, true);
        firmware.execute_if_allowed(Command::register(register::PAOS, true, &admin))?;
        Self::await_active(device, capabilities, limit, &mut |command| firmware.execute(command))
    }

    /// Asks firmware about the port, until it is active or `limit` has passed.
    pub(crate) fn await_active(
        device: &impl Device,
        capabilities: &Capabilities,
        limit: Duration,
        execute: Execute<'_>,
    ) -> Result<Self, Error> {
        let query = if capabilities.virtual_ports { query_virtual_port } else { query_agent };
        let mut patience = Patience::new(device, limit);
        loop {
            let port = query(execute)?;
            if port.state == port_state::ACTIVE || !patience.wait(device) {
                return Ok(Self {
                    mtu: port.mtu.clamp(qp::MTU_256_BYTES, qp::MTU_4K_BYTES),
                    ..port
                });
            }
        }
    }
}

fn query_virtual_port(execute: Execute<'_>) -> Result<Port, Error> {
    let query = Command::short(opcode::QUERY_HCA_VPORT_CONTEXT);
    let reply = execute(query.reply(query_hca_vport_context_out::BYTES))?;
    let context = query_hca_vport_context_out::HCA_VPORT_CONTEXT.of(&reply);

    let mut gid = [0; 16];
    let query = Command::short(opcode::QUERY_HCA_VPORT_GID);
    let reply = execute(query.reply(query_hca_vport_gid_out::BYTES + gid.len()))?;
    gid.copy_from_slice(query_hca_vport_gid_out::GID.of(&reply));

    let mut mtus = [0; pmtu_reg::BYTES];
    pmtu_reg::LOCAL_PORT.set(&mut mtus, NUMBER);
    let reply = execute(Command::register(register::PMTU, false, &mtus))?;
    let mtu_bytes = pmtu_reg::OPER_MTU.get32(access_register_out::REGISTER_DATA.of(&reply));

    let query = Command::short(opcode::QUERY_HCA_VPORT_PKEY)
        .with(query_hca_vport_pkey_in::PKEY_INDEX, Pkey::WHOLE_TABLE)
        .reply(query_hca_vport_pkey_out::BYTES + Pkey::TABLE_SIZE * pkey::BYTES);
    let table = execute(query)?;
    let entries = query_hca_vport_pkey_out::PKEY.of(&table).chunks(pkey::BYTES);

    Ok(Port {
        pkeys: entries.map(|entry| pkey::PKEY.get(entry) as u16).collect(),
        state: vport::VPORT_STATE.get(context) as u8,
        address: Destination { lid: vport::LID.get(context) as u16, gid },
        mtu: (mtu_bytes / 128).checked_ilog2().unwrap_or(0) as u8,
        routed: vport::GRH_REQUIRED.is_set(context),
    })
}

/// Without virtual ports, only the port's management agent knows.
fn query_agent(execute: Execute<'_>) -> Result<Port, Error> {
    let mut get = |attribute: u16, modifier: u8| {
        let query = Command::new(opcode::MAD_IFC, mad_ifc_in::BYTES)
            .modifier(mad::IGNORE_KEYS)
            .with(mad_ifc_in::PORT, NUMBER)
            .with(mad::KIND.within(mad_ifc_in::MAD), mad::GET)
            .with(mad::ATTRIBUTE.within(mad_ifc_in::MAD), attribute)
            .with(mad::MODIFIER.within(mad_ifc_in::MAD), modifier);
        let reply = execute(query.reply(mad_ifc_out::BYTES))?;
        let response = mad_ifc_out::RESPONSE_MAD_PACKET.of(&reply);
        match mad::STATUS.get(response) {
            0 => Ok(response.to_vec()),
            status => Err(Error::impossible("the status of a query to the port's agent", status)),
        }
    };
    let (node, info) = (get(mad::NODE_INFO, 0)?, get(mad::PORT_INFO, NUMBER)?);
    let gid = u128::from(mad::GID_PREFIX.get(&info)) << 64 | u128::from(mad::PORT_GUID.get(&node));
    let mut table = Vec::new();
    for block in 0..Pkey::TABLE_SIZE * 16 / mad::PKEYS.width {
        table.extend_from_slice(mad::PKEYS.of(&get(mad::PKEY_TABLE, block as u8)?));
    }
    Ok(Port {
        pkeys: table.as_chunks().0.iter().map(|&entry| u16::from_be_bytes(entry)).collect(),
        state: mad::PORT_STATE.get(&info) as u8,
        address: Destination { lid: mad::LID.get(&info) as u16, gid: gid.to_be_bytes() },
        mtu: mad::NEIGHBOUR_MTU.get(&info) as u8,
        routed: false,
    })
}
