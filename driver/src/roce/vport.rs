//! The function's side of an Ethernet port: switching RoCE on, its MTU, its GIDs and its state.

use tagwire_hal::Device;
use tagwire_ring::codes::{
    opcode, port_state, qp, register, roce_l3_type, roce_version, vport_state,
};
use tagwire_ring::ethernet::{FRAME_OVERHEAD, Mac, STANDARD_MTU, path_mtu};
use tagwire_ring::ifc::{
    access_register_out, delete_l2_table_entry_in, mac_address_layout,
    modify_nic_vport_context_in as modify, modify_nic_vport_field_select as select,
    nic_vport_context as context, pmtu_reg, query_nic_vport_context_out, query_vport_state_out,
    roce_addr_layout as entry, set_l2_table_entry_in, set_roce_address_in,
};
use tagwire_ring::{Field, Pkey};

use super::{RoceSettings, Route};
use crate::capabilities::RoceCapabilities;
use crate::firmware::{Command, Firmware, Hca};
use crate::port::{self, NUMBER};
use crate::{Error, EthernetAddress, Port};

/// Ethernet has no partitions, and every packet has this P_Key.
const PKEY: Pkey = Pkey::new(0xffff);

/// What the driver has set of an Ethernet port. It only grows, as endpoints ask for more.
pub(crate) struct Vport {
    capabilities: RoceCapabilities,
    /// The address and VLAN at each index of the GID table.
    gids: Vec<(EthernetAddress, Option<u16>)>,
    /// The largest IP MTU that firmware has granted.
    mtu: u16,
}

impl Vport {
    /// Switches RoCE on, for the default [`Route`].
    pub(crate) fn start<D: Device>(
        hca: &mut Hca<D>,
        capabilities: RoceCapabilities,
    ) -> Result<Self, Error> {
        let mac = mac_in(&hca.firmware().execute(query_context())?);
        let mut vport = Self { capabilities, gids: Vec::new(), mtu: 0 };
        let enable = |on: bool| change(select::ROCE_EN, context::ROCE_EN, on.into());
        hca.do_for_life(enable(true), enable(false))?;
        vport.raise_mtu(hca.firmware(), STANDARD_MTU)?;
        // A port without a MAC can still be examined.
        if mac.is_unicast() {
            vport.gid_index(hca.firmware(), EthernetAddress { mac, ipv4: None }, None)?;
            if capabilities.has_l2_table {
                let place = mac_address_layout::MAC_ADDR_47_32;
                let place = Mac::field(place.within(set_l2_table_entry_in::MAC_ADDRESS));
                hca.do_for_life(
                    Command::new(opcode::SET_L2_TABLE_ENTRY, set_l2_table_entry_in::BYTES)
                        .with(place, mac),
                    Command::new(opcode::DELETE_L2_TABLE_ENTRY, delete_l2_table_entry_in::BYTES),
                )?;
            }
        }
        Ok(vport)
    }

    /// Makes the port ready for `settings`. Gives their route, and `port` as they make it.
    pub(crate) fn apply(
        &mut self,
        firmware: &Firmware<impl Device>,
        settings: RoceSettings,
        port: Port,
    ) -> Result<(Route, Port), Error> {
        let wanted = settings.mtu.unwrap_or(STANDARD_MTU);
        self.raise_mtu(firmware, wanted)?;
        let mac = port.address.ethernet().unwrap_or_default().mac;
        let address = EthernetAddress { mac, ipv4: settings.ipv4.map(|(own, _)| own) };
        let route = Route::new(settings, self.gid_index(firmware, address, settings.vlan)?);
        let mtu = path_mtu(wanted.min(self.mtu)).unwrap_or(qp::MTU_256_BYTES);
        Ok((route, Port { address: address.into(), mtu, ..port }))
    }

    /// Other functions share the physical port, so its MTU is never lowered. The port may have
    /// no link yet, so what counts is the MTU that is set, not the one in use.
    fn raise_mtu(&mut self, firmware: &Firmware<impl Device>, wanted: u16) -> Result<(), Error> {
        if wanted <= self.mtu {
            return Ok(());
        }
        let read = |field| firmware.execute(port::query_mtu()).map(|reply| mtu_in(&reply, field));
        if read(pmtu_reg::ADMIN_MTU)? < wanted {
            let mut mtus = [0; pmtu_reg::BYTES];
            pmtu_reg::LOCAL_PORT.set(&mut mtus, NUMBER);
            let most = read(pmtu_reg::MAX_MTU)?;
            pmtu_reg::ADMIN_MTU.set(&mut mtus, wanted.min(most) + FRAME_OVERHEAD);
            firmware.execute_if_allowed(Command::register(register::PMTU, true, &mtus))?;
        }
        let granted = read(pmtu_reg::ADMIN_MTU)?.min(wanted);
        if granted < wanted {
            tagwire_hal::warn!(
                "the port allows an MTU of {granted}, not {wanted}; for a virtual function, \
                 raise that of its physical function with `ip link set INTERFACE mtu {wanted}`"
            );
        }
        firmware.execute(change(select::MTU, context::MTU, granted + FRAME_OVERHEAD))?;
        self.mtu = granted;
        Ok(())
    }

    /// Finds an entry of the GID table, or adds it.
    fn gid_index(
        &mut self,
        firmware: &Firmware<impl Device>,
        address: EthernetAddress,
        vlan: Option<u16>,
    ) -> Result<u8, Error> {
        if let Some(index) = self.gids.iter().position(|known| *known == (address, vlan)) {
            return Ok(index as u8);
        }
        let (index, room) = (self.gids.len() as u64, self.capabilities.gids.into());
        Error::unless_within("the port's table of addresses and VLANs", index + 1, room)?;
        let at = |field: Field| field.within(set_roce_address_in::ROCE_ADDRESS);
        let l3_type = if address.ipv4.is_some() { roce_l3_type::IPV4 } else { roce_l3_type::IPV6 };
        let port = if self.capabilities.numbers_ports { NUMBER } else { 0 };
        firmware.execute(
            Command::new(opcode::SET_ROCE_ADDRESS, set_roce_address_in::BYTES)
                .with(set_roce_address_in::ROCE_ADDRESS_INDEX, index)
                .with(set_roce_address_in::VHCA_PORT_NUM, port)
                .with_bytes(at(entry::SOURCE_L3_ADDRESS), &address.gid().octets())
                .with(at(Mac::field(entry::SOURCE_MAC_47_32)), address.mac)
                .with(at(entry::VLAN_VALID), vlan.is_some())
                .with(at(entry::VLAN_ID), vlan.unwrap_or(0))
                .with(at(entry::ROCE_L3_TYPE), l3_type)
                .with(at(entry::ROCE_VERSION), roce_version::VERSION_2),
        )?;
        self.gids.push((address, vlan));
        Ok(index as u8)
    }
}

/// The commands whose replies describe an Ethernet port.
pub(crate) fn port_queries() -> Vec<Command> {
    vec![Command::short(opcode::QUERY_VPORT_STATE), query_context(), port::query_mtu()]
}

/// Reads the replies to [`port_queries`], as the default [`Route`] has the port.
pub(crate) fn parse_port(replies: &[Vec<u8>]) -> Port {
    let is_up = query_vport_state_out::STATE.get(&replies[0]) == u64::from(vport_state::UP);
    Port {
        state: if is_up { port_state::ACTIVE } else { port_state::DOWN },
        address: EthernetAddress { mac: mac_in(&replies[1]), ipv4: None }.into(),
        mtu: path_mtu(mtu_in(&replies[2], pmtu_reg::OPER_MTU).min(STANDARD_MTU)).unwrap_or(0),
        routed: false,
        pkeys: [PKEY.get()].into_iter().collect(),
    }
}

fn query_context() -> Command {
    Command::short(opcode::QUERY_NIC_VPORT_CONTEXT).reply(query_nic_vport_context_out::BYTES)
}

fn mac_in(reply: &[u8]) -> Mac {
    let address =
        context::PERMANENT_ADDRESS.of(query_nic_vport_context_out::NIC_VPORT_CONTEXT.of(reply));
    Mac::read(mac_address_layout::MAC_ADDR_47_32, address)
}

/// One of the port's MTUs, as an IP MTU.
fn mtu_in(reply: &[u8], field: Field) -> u16 {
    (field.get(access_register_out::REGISTER_DATA.of(reply)) as u16).saturating_sub(FRAME_OVERHEAD)
}

/// Changes one field of the context.
fn change(selector: Field, field: Field, value: u16) -> Command {
    Command::new(opcode::MODIFY_NIC_VPORT_CONTEXT, modify::BYTES)
        .with(selector.within(modify::FIELD_SELECT), true)
        .with(field.within(modify::NIC_VPORT_CONTEXT), value)
}
