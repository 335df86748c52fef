//! The port, the command that brings it up, and those that describe an InfiniBand one.

use std::time::Duration;

use tagwire_ring::Pkey;
use tagwire_ring::codes::{opcode, port_admin, port_state, qp, register};
use tagwire_ring::command::mad;
use tagwire_ring::ifc::{
    access_register_out, hca_vport_context as vport, mad_ifc_in, mad_ifc_out, paos_reg, pkey,
    pmtu_reg, query_hca_vport_context_out, query_hca_vport_gid_out, query_hca_vport_pkey_in,
    query_hca_vport_pkey_out,
};

use crate::firmware::Command;
use crate::{Capabilities, Destination, Error, PkeyTable, roce};

/// A function has one port.
pub(crate) const NUMBER: u8 = 1;
/// The management agent gives the P_Key table in this many parts.
const PKEY_BLOCKS: usize = Pkey::TABLE_SIZE * 16 / mad::PKEYS.width;

/// A port, as it was when firmware was last asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// One of [`port_state`]. The rest means little unless it is active.
    pub state: u8,
    /// Its address.
    pub address: Destination,
    /// Its path MTU: 1 is 256 bytes, and 5 is 4 KiB.
    pub mtu: u8,
    /// Whether packets need a routing header, as an InfiniBand virtual function's do.
    pub routed: bool,
    /// The partitions that it belongs to.
    pub pkeys: PkeyTable,
}

impl Port {
    /// How long a port gets to become active. Link training and a subnet
    /// manager's sweep each take up to 10 s or so.
    pub const ACTIVE_LIMIT: Duration = Duration::from_secs(45);

    /// Fails unless it has an address, and became active within [`Port::ACTIVE_LIMIT`].
    pub fn check_active(&self) -> Result<(), Error> {
        let waited = Self::ACTIVE_LIMIT;
        match self.address.ethernet() {
            Some(address) if !address.mac.is_unicast() => Err(Error::NoMac),
            _ if self.state == port_state::ACTIVE => Ok(()),
            Some(_) => Err(Error::LinkDown { waited }),
            None => Err(Error::PortInactive { state: port_state::name(self.state), waited }),
        }
    }

    /// The command that turns the port on.
    pub(crate) fn turn_on() -> Command {
        let mut admin = [0; paos_reg::BYTES];
        paos_reg::LOCAL_PORT.set(&mut admin, NUMBER);
        paos_reg::ADMIN_STATUS.set(&mut admin, port_admin::UP);
        paos_reg::ASE.set(&mut admin, true);
        Command::register(register::PAOS, true, &admin)
    }

    /// The commands whose replies describe the port.
    pub(crate) fn queries(capabilities: &Capabilities) -> Vec<Command> {
        match capabilities.roce {
            Some(_) => roce::port_queries(),
            None if capabilities.virtual_ports => virtual_port_queries(),
            None => agent_queries(),
        }
    }

    /// Reads the replies to all of [`Port::queries`].
    pub(crate) fn parse(capabilities: &Capabilities, replies: &[Vec<u8>]) -> Result<Self, Error> {
        let port = match capabilities.roce {
            Some(_) => roce::parse_port(replies),
            None if capabilities.virtual_ports => parse_virtual_port(replies),
            None => parse_agent(replies)?,
        };
        Ok(Self { mtu: port.mtu.clamp(qp::MTU_256_BYTES, qp::MTU_4K_BYTES), ..port })
    }
}

pub(crate) fn query_mtu() -> Command {
    let mut mtus = [0; pmtu_reg::BYTES];
    pmtu_reg::LOCAL_PORT.set(&mut mtus, NUMBER);
    Command::register(register::PMTU, false, &mtus)
}

fn virtual_port_queries() -> Vec<Command> {
    vec![
        Command::short(opcode::QUERY_HCA_VPORT_CONTEXT).reply(query_hca_vport_context_out::BYTES),
        Command::short(opcode::QUERY_HCA_VPORT_GID).reply(query_hca_vport_gid_out::BYTES + 16),
        query_mtu(),
        Command::short(opcode::QUERY_HCA_VPORT_PKEY)
            .with(query_hca_vport_pkey_in::PKEY_INDEX, Pkey::WHOLE_TABLE)
            .reply(query_hca_vport_pkey_out::BYTES + Pkey::TABLE_SIZE * pkey::BYTES),
    ]
}

fn parse_virtual_port(replies: &[Vec<u8>]) -> Port {
    let context = query_hca_vport_context_out::HCA_VPORT_CONTEXT.of(&replies[0]);
    let mut gid = [0; 16];
    gid.copy_from_slice(query_hca_vport_gid_out::GID.of(&replies[1]));
    let mtu_bytes = pmtu_reg::OPER_MTU.get32(access_register_out::REGISTER_DATA.of(&replies[2]));
    let entries = query_hca_vport_pkey_out::PKEY.of(&replies[3]).chunks(pkey::BYTES);
    Port {
        pkeys: entries.map(|entry| pkey::PKEY.get(entry) as u16).collect(),
        state: vport::VPORT_STATE.get(context) as u8,
        address: Destination { lid: vport::LID.get(context) as u16, gid },
        mtu: (mtu_bytes / 128).checked_ilog2().unwrap_or(0) as u8,
        routed: vport::GRH_REQUIRED.is_set(context),
    }
}

/// Without virtual ports, only the port's management agent knows.
fn agent_queries() -> Vec<Command> {
    let get = |(attribute, modifier): (u16, u8)| {
        Command::new(opcode::MAD_IFC, mad_ifc_in::BYTES)
            .modifier(mad::IGNORE_KEYS)
            .with(mad_ifc_in::PORT, NUMBER)
            .with(mad::KIND.within(mad_ifc_in::MAD), mad::GET)
            .with(mad::ATTRIBUTE.within(mad_ifc_in::MAD), attribute)
            .with(mad::MODIFIER.within(mad_ifc_in::MAD), modifier)
            .reply(mad_ifc_out::BYTES)
    };
    let table = (0..PKEY_BLOCKS).map(|block| (mad::PKEY_TABLE, block as u8));
    [(mad::NODE_INFO, 0), (mad::PORT_INFO, NUMBER)].into_iter().chain(table).map(get).collect()
}

fn parse_agent(replies: &[Vec<u8>]) -> Result<Port, Error> {
    let responses: Vec<_> =
        replies.iter().map(|reply| mad_ifc_out::RESPONSE_MAD_PACKET.of(reply)).collect();
    if let Some(status) = responses.iter().map(|it| mad::STATUS.get(it)).find(|&it| it != 0) {
        return Err(Error::impossible("the status of a query to the port's agent", status));
    }
    let (node, info) = (responses[0], responses[1]);
    let gid = u128::from(mad::GID_PREFIX.get(info)) << 64 | u128::from(mad::PORT_GUID.get(node));
    let table = responses[2..].iter().flat_map(|block| mad::PKEYS.of(block).as_chunks().0);
    Ok(Port {
        pkeys: table.map(|&entry| u16::from_be_bytes(entry)).collect(),
        state: mad::PORT_STATE.get(info) as u8,
        address: Destination { lid: mad::LID.get(info) as u16, gid: gid.to_be_bytes() },
        mtu: mad::NEIGHBOUR_MTU.get(info) as u8,
        routed: false,
    })
}
