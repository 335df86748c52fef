//! The commands of an Ethernet port: its context, its GID table, its MTU and its link.

use tagwire_ring::Field;
use tagwire_ring::codes::{roce_l3_type, roce_version, status, vport_state};
use tagwire_ring::ethernet::{FRAME_OVERHEAD, Mac};
use tagwire_ring::ifc::{
    delete_l2_table_entry_in, mac_address_layout, modify_nic_vport_context_in as modify,
    modify_nic_vport_field_select as select, nic_vport_context as context, pmtu_reg,
    query_nic_vport_context_in, query_nic_vport_context_out, query_vport_state_out,
    roce_addr_layout as entry, set_l2_table_entry_in, set_roce_address_in,
};

use super::port::PORT;
use super::reply::{
    Failure, Reply, at_least, done, emulated, modifier, nested, parameter, reply, require,
};
use crate::config::{Config, Ethernet};
use crate::ethernet::{self, Interface};
use crate::hardware::Hardware;
use crate::host::{Gid, ROCE_GIDS};
use crate::link::Links;

/// The shortest frame that IPv4 allows.
const MIN_MTU: u16 = 68 + FRAME_OVERHEAD;

pub(super) fn ethernet_port(config: &Config) -> Result<Ethernet, Failure> {
    config.ethernet.ok_or(Failure::Wrong(status::BAD_OP_ERR, "the port is InfiniBand"))
}

pub(crate) fn own_mac(Hardware { config, port, .. }: &Hardware) -> Mac {
    let ethernet = config.ethernet.filter(|ethernet| ethernet.has_mac);
    let udp_port = |ethernet: Ethernet| ethernet.socket.map(|socket| socket.port());
    let lid = if config.net.as_ref().is_none_or(|net| net.shares_memory) { port.lid() } else { 0 };
    ethernet.map_or(Mac::default(), |it| ethernet::mac(udp_port(it), port.gid(), lid))
}

pub(super) fn query_state(hardware: &Hardware, is_active: bool, input: &[u8]) -> Reply {
    ethernet_port(&hardware.config)?;
    emulated(modifier(input) == 0, "the state of the card's own switch")?;
    let state = if is_active { vport_state::UP } else { vport_state::DOWN };
    let admin = (query_vport_state_out::ADMIN_STATE, vport_state::UP.into());
    reply(query_vport_state_out::BYTES, &[admin, (query_vport_state_out::STATE, state.into())])
}

pub(super) fn query_context(hardware: &Hardware, input: &[u8]) -> Reply {
    ethernet_port(&hardware.config)?;
    emulated(!query_nic_vport_context_in::OTHER_VPORT.is_set(input), "another function's port")?;
    let (vport, mac) = (hardware.host.vport(), own_mac(hardware));
    let address = mac_address_layout::MAC_ADDR_47_32.within(context::PERMANENT_ADDRESS);
    let fields = [
        (context::ROCE_EN, vport.has_roce.into()),
        (context::MTU, vport.mtu.into()),
        (context::SYSTEM_IMAGE_GUID, mac.eui64()),
        (context::PORT_GUID, mac.eui64()),
        (context::NODE_GUID, mac.eui64()),
        (Mac::field(address), mac.into()),
    ];
    let place = query_nic_vport_context_out::NIC_VPORT_CONTEXT;
    nested(query_nic_vport_context_out::BYTES, place, &fields)
}

/// `offers_roce` is the current capability.
pub(super) fn modify_context(hardware: &mut Hardware, offers_roce: bool, input: &[u8]) -> Reply {
    let port = ethernet_port(&hardware.config)?;
    at_least(input, modify::BYTES)?;
    let (chosen, asked) = (modify::FIELD_SELECT.of(input), modify::NIC_VPORT_CONTEXT.of(input));
    // The last two filter plain Ethernet frames, and none arrives here.
    let known = [select::ROCE_EN, select::MTU, select::PROMISC, select::ADDRESSES_LIST];
    let known = known.iter().fold(0, |all, bit| all | bit.place(1));
    emulated(modify::FIELD_SELECT.get32(input) & !known == 0, "this part of a port's context")?;
    let has_roce = select::ROCE_EN.is_set(chosen).then(|| context::ROCE_EN.is_set(asked));
    parameter(offers_roce || has_roce != Some(true), "RoCE is off in the capabilities")?;
    let mtu = select::MTU.is_set(chosen).then(|| checked_mtu(port, context::MTU, asked));
    let vport = hardware.host.vport_mut();
    vport.mtu = mtu.unwrap_or(Ok(vport.mtu))?;
    vport.has_roce = has_roce.unwrap_or(vport.has_roce);
    done()
}

fn max_mtu(port: Ethernet) -> u16 {
    port.max_mtu.saturating_add(FRAME_OVERHEAD)
}

fn checked_mtu(port: Ethernet, field: Field, layout: &[u8]) -> Result<u16, Failure> {
    let mtu = field.get(layout) as u16;
    parameter((MIN_MTU..=max_mtu(port)).contains(&mtu), "its MTU is out of range").map(|()| mtu)
}

/// The register PMTU.
pub(super) fn access_mtu(
    hardware: &mut Hardware,
    data: &[u8],
    write: bool,
) -> Result<Vec<(Field, u64)>, Failure> {
    let port = ethernet_port(&hardware.config)?;
    parameter(pmtu_reg::LOCAL_PORT.get(data) == PORT, "there is only port 1")?;
    if write && hardware.config.virtual_function {
        return Err(Failure::Denied(status::BAD_OP_ERR));
    }
    let vport = hardware.host.vport_mut();
    if write {
        vport.port_mtu = checked_mtu(port, pmtu_reg::ADMIN_MTU, data)?;
    }
    let mtu = vport.port_mtu.min(max_mtu(port)).into();
    Ok(vec![
        (pmtu_reg::LOCAL_PORT, PORT),
        (pmtu_reg::MAX_MTU, max_mtu(port).into()),
        (pmtu_reg::ADMIN_MTU, mtu),
        (pmtu_reg::OPER_MTU, mtu),
    ])
}

/// An address of all zeros clears its entry.
pub(super) fn set_gid(hardware: &mut Hardware, input: &[u8]) -> Reply {
    ethernet_port(&hardware.config)?;
    at_least(input, set_roce_address_in::BYTES)?;
    let index = set_roce_address_in::ROCE_ADDRESS_INDEX.get(input) as usize;
    parameter(index < ROCE_GIDS, "it is past the end of the table")?;
    parameter(!set_roce_address_in::VHCA_PORT_NUM.is_set(input), "the NIC numbers no ports")?;
    let asked = set_roce_address_in::ROCE_ADDRESS.of(input);
    let address = entry::SOURCE_L3_ADDRESS.of(asked).try_into().unwrap_or_default();
    let interface = Interface::new(Mac::read(entry::SOURCE_MAC_47_32, asked), address);
    let gid = (address != [0; 16]).then(|| checked_gid(interface, own_mac(hardware), asked));
    hardware.host.vport_mut().gids[index] = gid.transpose()?;
    done()
}

fn checked_gid(interface: Interface, own: Mac, asked: &[u8]) -> Result<Gid, Failure> {
    let version = entry::ROCE_VERSION.get(asked) as u8;
    let is_version_2 = version == roce_version::VERSION_2;
    parameter(is_version_2 || version == roce_version::VERSION_1, "RoCE has no such version")?;
    let l3_type = if interface.ip.is_ipv4() { roce_l3_type::IPV4 } else { roce_l3_type::IPV6 };
    let is_typed = entry::ROCE_L3_TYPE.get(asked) == u64::from(l3_type);
    parameter(is_typed || !is_version_2, "its address is of the other version of IP")?;
    parameter(interface.mac.is_unicast(), "its MAC is zero, or a group's")?;
    emulated(interface.mac == own, "a GID with another MAC than the port's")?;
    let vlan = entry::VLAN_VALID.is_set(asked).then(|| entry::VLAN_ID.get(asked) as u16);
    Ok(Gid { interface, vlan, is_version_2 })
}

/// Only one entry of the card's own switch is modelled, for the function's MAC.
pub(super) fn set_l2_entry(hardware: &mut Hardware, input: &[u8]) -> Reply {
    require_switch(hardware, set_l2_table_entry_in::TABLE_INDEX, input)?;
    let address = set_l2_table_entry_in::MAC_ADDRESS.of(input);
    let mac = Mac::read(mac_address_layout::MAC_ADDR_47_32, address);
    hardware.host.vport_mut().is_unlisted = mac != own_mac(hardware);
    done()
}

pub(super) fn delete_l2_entry(hardware: &mut Hardware, input: &[u8]) -> Reply {
    require_switch(hardware, delete_l2_table_entry_in::TABLE_INDEX, input)?;
    hardware.host.vport_mut().is_unlisted = true;
    done()
}

fn require_switch(hardware: &Hardware, index: Field, input: &[u8]) -> Result<(), Failure> {
    let allowed = ethernet_port(&hardware.config)?.manages_switch;
    require(allowed, status::BAD_OP_ERR, "the function does not manage the card's switch")?;
    at_least(input, set_l2_table_entry_in::BYTES)?;
    emulated(!index.is_set(input), "a second entry of the L2 table")
}
