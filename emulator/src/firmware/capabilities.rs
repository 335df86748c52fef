//! What the NIC says that it can do, which is no more than it does.

use tagwire_hal::MELLANOX;
use tagwire_ring::codes::{
    atomic_op, caps, event, fixed_caps, port_type, query_caps, roce_l3_type, roce_version, status,
};
use tagwire_ring::ethernet::FIRST_SOURCE_PORT;
use tagwire_ring::ifc::{
    atomic_caps, cmd_hca_cap as cap, device_event_cap, query_adapter_out,
    query_adapter_param_block as adapter, query_hca_cap_out, roce_cap, set_hca_cap_in, unnumbered,
};
use tagwire_ring::{Field, PAGE_SHIFT};

use super::netdev;
use super::reply::{
    Reply, at_least, clear, done, emulated, modifier, nested, not_emulated, parameter, require,
};
use crate::config::Config;
use crate::host::ROCE_GIDS;
use crate::registers::BAR_LEN;

pub(super) const LOG_MAX_OBJECTS: u32 = 18;
pub(super) const LOG_MAX_USERS: u32 = 15;
pub(super) const LOG_MAX_EQS: u32 = 7;
/// Of a send or receive queue's entries.
pub(super) const LOG_MAX_WORK: u32 = 15;
/// Of a completion or event queue's entries.
pub(super) const LOG_MAX_REPORTS: u32 = 22;
pub(super) const LOG_MAX_READS: u32 = 4;
pub(super) const LOG_MAX_MESSAGE: u32 = 30;
pub(super) const MAX_RECEIVE_STRIDE: u32 = 512;
/// A card's two send doorbells in a pair lie 256 bytes apart.
const LOG_DOORBELL_PAIR: u32 = 9;
const MELLANOX_OUI: u64 = 0x02c9;
const BOARD: &[u8] = b"TAGWIRE_EMULATOR";

const ATOMIC_OPERATIONS: u32 = atomic_op::CMP_SWAP
    | atomic_op::FETCH_ADD
    | atomic_op::EXTENDED_CMP_SWAP
    | atomic_op::EXTENDED_FETCH_ADD;
/// Atomic operations are on four or eight bytes. A result of eight is in the host's byte order.
const ATOMIC: [(Field, u64); 4] = [
    (atomic_caps::ATOMIC_OPERATIONS, ATOMIC_OPERATIONS as u64),
    (atomic_caps::ATOMIC_SIZE_QP, 4 | 8),
    (atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE, 1),
    (atomic_caps::SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1, 1),
];

/// The events that are about one object.
const OBJECT_EVENTS: [u8; 8] = [
    event::CQ_ERROR,
    event::WQ_CATAS_ERROR,
    event::WQ_INVAL_REQ_ERROR,
    event::WQ_ACCESS_ERROR,
    event::SRQ_CATAS_ERROR,
    event::SRQ_LAST_WQE,
    event::SRQ_RQ_LIMIT,
    event::XRQ_ERROR,
];

fn event_capabilities() -> Vec<(Field, u64)> {
    let first_word = |field| Field { width: 64, ..field };
    let of_objects = OBJECT_EVENTS.iter().fold(0, |mask, kind| mask | 1 << kind);
    vec![
        (first_word(device_event_cap::USER_AFFILIATED_EVENTS), of_objects),
        (first_word(device_event_cap::USER_UNAFFILIATED_EVENTS), 1 << event::PORT_CHANGE),
    ]
}

/// The NIC's capabilities. Its fields are those that a driver can set.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capabilities {
    log_max_qps: u32,
    /// Whether the port waits for the driver to bring it up.
    link_down: bool,
    /// Whether the driver has switched RoCE off.
    without_roce: bool,
    /// Whether each path chooses its UDP source port.
    chooses_source_ports: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            log_max_qps: LOG_MAX_OBJECTS,
            link_down: false,
            without_roce: false,
            chooses_source_ports: false,
        }
    }
}

impl Capabilities {
    pub(super) fn log_max_qps(self) -> u32 {
        self.log_max_qps
    }

    pub(super) fn keeps_link_down(self) -> bool {
        self.link_down
    }

    pub(super) fn offers_roce(self, config: &Config) -> bool {
        config.ethernet.is_some_and(|port| port.has_roce) && !self.without_roce
    }

    /// The most that a driver can ask for.
    fn largest() -> Self {
        Self { chooses_source_ports: true, ..Self::default() }
    }

    fn roce(self) -> Vec<(Field, u64)> {
        vec![
            (roce_cap::SW_R_ROCE_SRC_UDP_PORT, self.chooses_source_ports.into()),
            // Linux wants the lowest bit as well, which is for version 1.
            (roce_cap::L3_TYPE, (1 | roce_l3_type::IPV4_CAP | roce_l3_type::IPV6_CAP).into()),
            (roce_cap::ROCE_VERSION, 1 << roce_version::VERSION_2),
            (roce_cap::R_ROCE_MIN_SRC_UDP_PORT, FIRST_SOURCE_PORT.into()),
            (roce_cap::R_ROCE_MAX_SRC_UDP_PORT, u16::MAX.into()),
            (roce_cap::ROCE_ADDRESS_TABLE_SIZE, ROCE_GIDS as u64),
        ]
    }

    fn general(self, config: &Config) -> Vec<(Field, u64)> {
        let matches_tags = u32::from(config.tags > 0);
        let is_ethernet = config.ethernet.is_some();
        let manages_switch = config.ethernet.is_some_and(|port| port.manages_switch);
        let fields: [(Field, u32); _] = [
            (cap::PORT_TYPE, if is_ethernet { port_type::ETH } else { port_type::IB }.into()),
            (cap::NUM_PORTS, 1),
            (cap::IB_VIRT, (config.virtual_ports && !is_ethernet).into()),
            (cap::ROCE, self.offers_roce(config).into()),
            (cap::ROCE_RW_SUPPORTED, is_ethernet.into()),
            (cap::ESWITCH_MANAGER, manages_switch.into()),
            (cap::LOG_MAX_L2_TABLE, manages_switch.into()),
            (cap::EVENT_CAP, config.lists_events.into()),
            (cap::RC, 1),
            (cap::UD, 1),
            (cap::XRC, 1),
            (cap::ATOMIC, 1),
            (cap::CQE_VERSION, 1),
            (cap::CQ_OI, 1),
            (cap::CQ_RESIZE, 1),
            (cap::UMEM_UID_0, 1),
            // So Linux gives each key its pages in a command, and not in a work request.
            (cap::UMR_MODIFY_ENTITY_SIZE_DISABLED, 1),
            // Memory windows, whose tables are plain lists.
            (cap::IMAICL, 1),
            (cap::REPEATED_BLOCK_DISABLED, 1),
            (cap::DISABLE_LINK_UP, self.link_down.into()),
            (cap::LOG_BF_REG_SIZE, LOG_DOORBELL_PAIR),
            (cap::LOG_PG_SZ, PAGE_SHIFT),
            (cap::UAR_SZ, (BAR_LEN >> 20).ilog2()),
            (cap::LOG_MAX_QP, self.log_max_qps),
            (cap::LOG_MAX_CQ, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_MKEY, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_PD, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_RMP, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_SRQ, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_XRCD, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_UMEM, LOG_MAX_OBJECTS),
            (cap::LOG_MAX_UCTX, LOG_MAX_USERS),
            (cap::LOG_MAX_EQ, LOG_MAX_EQS),
            (cap::LOG_MAX_QP_SZ, LOG_MAX_WORK),
            (cap::LOG_MAX_SRQ_SZ, LOG_MAX_WORK),
            (cap::LOG_MAX_WQ_SZ, LOG_MAX_WORK),
            (cap::LOG_MAX_CQ_SZ, LOG_MAX_REPORTS),
            (cap::LOG_MAX_EQ_SZ, LOG_MAX_REPORTS),
            (cap::LOG_MAX_RA_REQ_QP, LOG_MAX_READS),
            (cap::LOG_MAX_RA_RES_QP, LOG_MAX_READS),
            (cap::LOG_MAX_MSG, LOG_MAX_MESSAGE),
            // A request's size field can say 1008. Linux's Ethernet driver insists on a card's figure.
            (cap::MAX_WQE_SZ_SQ, if is_ethernet { 1024 } else { 1008 }),
            (cap::MAX_WQE_SZ_RQ, MAX_RECEIVE_STRIDE),
            (cap::TAG_MATCHING, matches_tags),
            (cap::RNDV_OFFLOAD_RC, matches_tags),
            (cap::LOG_TAG_MATCHING_LIST_SZ, config.log_list_slots()),
            (cap::LOG_MAX_XRQ, matches_tags * LOG_MAX_OBJECTS),
        ];
        let for_netdev = netdev::GENERAL.into_iter().filter(|_| is_ethernet);
        fields.into_iter().chain(for_netdev).map(|(field, value)| (field, value.into())).collect()
    }

    pub(super) fn query(self, config: &Config, input: &[u8]) -> Reply {
        let asked = if modifier(input) & 1 == query_caps::GET_CUR { self } else { Self::largest() };
        let fields = match modifier(input) >> 1 {
            caps::GENERAL_DEVICE => asked.general(config),
            caps::ATOMIC => ATOMIC.to_vec(),
            caps::ROCE if asked.offers_roce(config) => asked.roce(),
            unnumbered::ETHERNET_OFFLOADS if config.ethernet.is_some() => netdev::OFFLOADS.to_vec(),
            unnumbered::FLOW_TABLE if config.ethernet.is_some() => netdev::flow_tables(),
            fixed_caps::DEV_EVENT if config.lists_events => event_capabilities(),
            // UCX and rdma-core's tests ask for any group, and read zeros as a lack of it.
            _ => Vec::new(),
        };
        // rdma-core's tests leave room for one group only, and not for the whole union.
        let groups = query_hca_cap_out::CAPABILITY;
        nested(groups.byte() + cap::BYTES, groups, &fields)
    }

    /// Apart from the fields here, the driver may only ask for what it has, or less.
    pub(super) fn set(&mut self, config: &Config, input: &[u8], in_time: bool) -> Reply {
        at_least(input, set_hca_cap_in::BYTES)?;
        require(in_time, status::BAD_SYS_STATE_ERR, "it comes after INIT_HCA")?;
        let asked = set_hca_cap_in::CAPABILITY.of(input);
        match modifier(input) >> 1 {
            caps::GENERAL_DEVICE => {
                let most = Self { link_down: true, ..Self::default() }.general(config);
                let within = most.iter().all(|(field, most)| field.get(asked) <= *most);
                parameter(within, "it asks for more than the NIC has")?;
                let plain = clear(asked, &[cap::CMDIF_CHECKSUM, cap::LOG_UAR_PAGE_SZ]);
                emulated(plain, "mailbox checksums and larger UAR pages")?;
                *self = Self {
                    log_max_qps: cap::LOG_MAX_QP.get32(asked),
                    link_down: cap::DISABLE_LINK_UP.is_set(asked),
                    without_roce: !cap::ROCE.is_set(asked),
                    ..*self
                };
            }
            caps::ROCE if self.offers_roce(config) => {
                let most = Self::largest().roce();
                let within = most.iter().all(|(field, most)| field.get(asked) <= *most);
                parameter(within, "it asks for more than the NIC has")?;
                self.chooses_source_ports = roce_cap::SW_R_ROCE_SRC_UDP_PORT.is_set(asked);
            }
            caps::ATOMIC => {
                let host_order = atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE.get(asked) == 1;
                emulated(host_order, "big-endian results of atomic operations")?;
            }
            _ => return Err(not_emulated("this group of capabilities")),
        }
        done()
    }
}

pub(super) fn query_adapter() -> Reply {
    let block = query_adapter_out::QUERY_ADAPTER_STRUCT;
    let vendor =
        [(adapter::IEEE_VENDOR_ID, MELLANOX_OUI), (adapter::VSD_VENDOR_ID, MELLANOX.into())];
    let mut bytes = nested(query_adapter_out::BYTES, block, &vendor)?;
    adapter::VSD_CONTD_PSID.within(block).of_mut(&mut bytes).copy_from_slice(BOARD);
    Ok(bytes)
}
