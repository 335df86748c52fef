//! What firmware says of the port.

use std::time::Duration;

use tagwire_ring::codes::{access_register, port_admin, port_change, port_state, register, status};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::{
    access_register_in, access_register_out, dtor_reg, hca_vport_context as vport, paos_reg, pkey,
    pmtu_reg, ptys_reg, pvlc_reg, query_hca_vport_context_out, query_hca_vport_gid_in,
    query_hca_vport_gid_out, query_hca_vport_pkey_in, query_hca_vport_pkey_out, query_lag_out,
    set_node_in,
};
use tagwire_ring::registers::timeout_word;
use tagwire_ring::{Field, Pkey};

use super::reply::{
    Failure, Reply, at_least, emulated, modifier, nested, not_emulated, parameter, reply, require,
};
use super::vport::access_mtu;
use crate::config::Config;
use crate::hardware::Hardware;
use crate::link::Links;

pub(super) const PORT: u64 = 1;
const MTU: u64 = 4096;
const PHYSICAL_LINK_UP: u64 = 5;
const PHYSICAL_DISABLED: u64 = 3;
const SHORTEST_REGISTER: usize = 16;
/// The codes for four lanes of EDR, and for one virtual lane.
const WIDTH: u64 = 1 << 2;
const SPEED: u64 = 1 << 5;
/// The bit for 100 Gb/s over four copper lanes.
const ETHERNET_SPEED: u64 = 1 << 20;
const LANES: u64 = 1;
const DESCRIPTION: &[u8] = b"tagwire emulated ConnectX-5";
/// The smallest table that the capabilities can describe. It has one entry in use.
const GIDS: u64 = 8;
/// Seconds, as Linux assumes them of firmware that states none.
const TIMEOUTS: [(Field, u64); 4] = [
    (dtor_reg::HEALTH_POLL_TO, 2),
    (dtor_reg::FLUSH_ON_ERR_TO, 2),
    (dtor_reg::TEAR_DOWN_TO, 3),
    (dtor_reg::RECLAIM_PAGES_TO, 5),
];

/// What the driver has set of the port.
#[derive(Debug, Default)]
pub(super) struct PortAdmin {
    is_up: bool,
    /// Whether firmware runs, and so reports changes.
    is_started: bool,
    /// What the driver has written of the node, if it has.
    description: Option<Vec<u8>>,
}

impl PortAdmin {
    pub(super) fn start(&mut self, is_up: bool) {
        (self.is_started, self.is_up) = (true, is_up);
    }

    pub(super) fn stop(&mut self) {
        self.is_started = false;
    }

    fn state(&self, config: &Config) -> u8 {
        match config.ethernet {
            _ if !self.is_up => port_state::DOWN,
            Some(port) if !port.has_link => port_state::DOWN,
            None if !config.managed => port_state::INIT,
            _ => port_state::ACTIVE,
        }
    }

    pub(super) fn is_active(&self, config: &Config) -> bool {
        self.state(config) == port_state::ACTIVE
    }

    /// The port's logical state, its LID once it has one, and the halves of its GID.
    pub(super) fn facts(&self, hardware: &Hardware) -> [u64; 4] {
        let state = self.state(&hardware.config);
        let lid = if state == port_state::ACTIVE { hardware.port.lid() } else { 0 };
        let gid = u128::from_be_bytes(hardware.port.gid());
        [state.into(), lid.into(), (gid >> 64) as u64, gid as u64]
    }

    pub(super) fn access_register(&mut self, hardware: &mut Hardware, input: &[u8]) -> Reply {
        at_least(input, access_register_in::BYTES + SHORTEST_REGISTER)?;
        let data = access_register_in::REGISTER_DATA.of(input);
        let write = modifier(input) == access_register::WRITE;
        let fixed = |port: Field, fields: &[(Field, u64)]| {
            parameter(port.get(data) == PORT, "there is only port 1")?;
            emulated(!write, "a change to the link").map(|()| [fields, &[(port, PORT)]].concat())
        };
        let (len, fields) = match access_register_in::REGISTER_ID.get(input) as u16 {
            register::HOST_ENDIANNESS if write && hardware.config.virtual_function => {
                return Err(Failure::Denied(status::BAD_OP_ERR));
            }
            register::DTOR => {
                parameter(
                    hardware.config.command_timeout.is_some(),
                    "firmware states no timeouts",
                )?;
                parameter(!write, "firmware's timeouts cannot be changed")?;
                let word = |seconds| timeout_word(Duration::from_secs(seconds)).into();
                (dtor_reg::BYTES, TIMEOUTS.map(|(field, seconds)| (field, word(seconds))).to_vec())
            }
            register::HOST_ENDIANNESS => {
                let ours = u8::from(cfg!(target_endian = "big")) << 7;
                emulated(!write || data[0] == ours, "a host of the other byte order")?;
                (SHORTEST_REGISTER, vec![(Field { offset: 0, width: 8 }, ours.into())])
            }
            register::NODE_DESC => return self.access_description(data, write),
            register::PAOS => (paos_reg::BYTES, self.access_admin_state(hardware, data, write)?),
            register::PMTU if hardware.config.ethernet.is_some() => {
                (pmtu_reg::BYTES, access_mtu(hardware, data, write)?)
            }
            register::PMTU => {
                let mtus = [pmtu_reg::MAX_MTU, pmtu_reg::ADMIN_MTU, pmtu_reg::OPER_MTU];
                (pmtu_reg::BYTES, fixed(pmtu_reg::LOCAL_PORT, &mtus.map(|field| (field, MTU)))?)
            }
            register::PTYS if hardware.config.ethernet.is_some() => {
                let speeds = [ptys_reg::ETH_PROTO_CAPABILITY, ptys_reg::ETH_PROTO_OPER];
                let link = speeds.map(|field| (field, ETHERNET_SPEED));
                (ptys_reg::BYTES, fixed(ptys_reg::LOCAL_PORT, &link)?)
            }
            // Linux's Ethernet driver reads the port's counters, which stay at zero.
            register::PPCNT if hardware.config.ethernet.is_some() => {
                (SHORTEST_REGISTER, Vec::new())
            }
            register::PTYS => {
                let link =
                    [(ptys_reg::IB_LINK_WIDTH_OPER, WIDTH), (ptys_reg::IB_PROTO_OPER, SPEED)];
                (ptys_reg::BYTES, fixed(ptys_reg::LOCAL_PORT, &link)?)
            }
            register::PVLC => {
                let lanes = [(pvlc_reg::VL_HW_CAP, LANES), (pvlc_reg::VL_OPERATIONAL, LANES)];
                (pvlc_reg::BYTES, fixed(pvlc_reg::LOCAL_PORT, &lanes)?)
            }
            _ => return Err(not_emulated("this register")),
        };
        nested(access_register_out::BYTES + len, access_register_out::REGISTER_DATA, &fields)
    }

    fn access_admin_state(
        &mut self,
        hardware: &mut Hardware,
        data: &[u8],
        write: bool,
    ) -> Result<Vec<(Field, u64)>, Failure> {
        parameter(paos_reg::LOCAL_PORT.get(data) == PORT, "there is only port 1")?;
        if write && hardware.config.virtual_function {
            return Err(Failure::Denied(status::BAD_OP_ERR));
        }
        if write && paos_reg::ASE.is_set(data) {
            self.set_up(hardware, paos_reg::ADMIN_STATUS.get(data) == u64::from(port_admin::UP));
        }
        let state = if self.is_up { port_admin::UP } else { port_admin::DOWN }.into();
        Ok(vec![
            (paos_reg::LOCAL_PORT, PORT),
            (paos_reg::ADMIN_STATUS, state),
            (paos_reg::OPER_STATUS, state),
        ])
    }

    fn set_up(&mut self, hardware: &mut Hardware, up: bool) {
        let before = self.state(&hardware.config);
        self.is_up = up;
        let after = self.state(&hardware.config);
        if after != before && self.is_started {
            hardware.host.raise(Event::Port(match after {
                port_state::DOWN => port_change::DOWN,
                port_state::INIT => port_change::INITIALIZED,
                _ => port_change::ACTIVE,
            }));
        }
    }

    fn access_description(&mut self, data: &[u8], write: bool) -> Reply {
        if write {
            self.description = Some(set_node_in::NODE_DESCRIPTION.of(data).to_vec());
        }
        let mut bytes = vec![0; access_register_out::BYTES];
        bytes.extend(self.description.as_deref().unwrap_or(DESCRIPTION));
        Ok(bytes)
    }

    pub(super) fn query_virtual_port(&self, hardware: &Hardware) -> Reply {
        require_virtual_ports(hardware)?;
        let [state, lid, _, guid] = self.facts(hardware);
        let physical = if self.is_up { PHYSICAL_LINK_UP } else { PHYSICAL_DISABLED };
        let fields = [
            (vport::GRH_REQUIRED, hardware.config.virtual_function.into()),
            (vport::PORT_PHYSICAL_STATE, physical),
            (vport::PORT_STATE, state),
            (vport::VPORT_STATE, state),
            (vport::PORT_GUID, guid),
            (vport::NODE_GUID, guid),
            (vport::SYSTEM_IMAGE_GUID, guid),
            (vport::LID, lid),
        ];
        nested(
            query_hca_vport_context_out::BYTES,
            query_hca_vport_context_out::HCA_VPORT_CONTEXT,
            &fields,
        )
    }
}

/// The one port is bonded with no other, which is all zeros.
pub(super) fn query_aggregation() -> Reply {
    reply(query_lag_out::BYTES, &[])
}

pub(super) fn require_infiniband(hardware: &Hardware) -> Result<(), Failure> {
    require(hardware.config.ethernet.is_none(), status::BAD_OP_ERR, "the port is Ethernet")
}

fn require_virtual_ports(hardware: &Hardware) -> Result<(), Failure> {
    require_infiniband(hardware)?;
    require(hardware.config.virtual_ports, status::BAD_OP_ERR, "the NIC has no virtual ports")
}

pub(super) fn query_gid(hardware: &Hardware, input: &[u8]) -> Reply {
    require_virtual_ports(hardware)?;
    let index = query_hca_vport_gid_in::GID_INDEX.get(input);
    parameter(index < GIDS, "it is past the end of the table")?;
    let mut bytes =
        reply(query_hca_vport_gid_out::BYTES, &[(query_hca_vport_gid_out::GIDS_NUM, 1)])?;
    bytes.extend(if index == 0 { hardware.port.gid() } else { [0; 16] });
    Ok(bytes)
}

/// Linux asks an Ethernet port too.
pub(super) fn query_partition(hardware: &Hardware, input: &[u8]) -> Reply {
    if hardware.config.ethernet.is_none() {
        require_virtual_ports(hardware)?;
    }
    let indexes = match query_hca_vport_pkey_in::PKEY_INDEX.get(input) as u16 {
        Pkey::WHOLE_TABLE => 0..Pkey::TABLE_SIZE,
        index => usize::from(index)..usize::from(index) + 1,
    };
    parameter(indexes.end <= Pkey::TABLE_SIZE, "it is past the end of the table")?;
    let mut bytes = vec![0; query_hca_vport_pkey_out::BYTES];
    for index in indexes {
        bytes
            .extend(reply(pkey::BYTES, &[(pkey::PKEY, hardware.config.pkey(index).get().into())])?);
    }
    Ok(bytes)
}
