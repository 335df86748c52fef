//! What Linux's Ethernet driver makes, without which Linux will not use RoCE.
//!
//! No plain Ethernet frame travels. So these objects are only numbers, their counters stay at
//! zero, and a send queue discards its frames.

use tagwire_ring::Field;
use tagwire_ring::codes::opcode;
use tagwire_ring::ifc::{
    alloc_pd_in, cmd_hca_cap as cap, create_sq_in, create_sq_out, dealloc_q_counter_in,
    destroy_flow_group_in, destroy_flow_table_in, destroy_sq_in, flow_table_nic_cap,
    flow_table_prop_layout as table, nop_in, per_protocol_networking_offload_caps as offload,
    query_q_counter_in, sqc, wq,
};

use super::reply::{Failure, Reply, at_least, below_limit, created, done, emulated, known};
use super::resources::Resources;
use super::vport::ethernet_port;
use crate::host::{FrameQueue, LOG_MAX_FRAME_QUEUES};
use crate::table::Table;

/// Of each kind. A counter's number has 8 bits.
const LOG_MAX_OBJECTS: u32 = 7;
const LOG_MAX_FLOWS: u64 = 16;
/// Where most commands name their object, and where every reply has a new one's number.
const NUMBER: Field = destroy_sq_in::SQN;
const TABLE: Field = destroy_flow_table_in::TABLE_ID;
const MISSING: &str = "its object does not exist";

#[derive(Clone, Copy)]
enum Kind {
    TransportDomain,
    Tis,
    Tir,
    Rq,
    Rqt,
    Counter,
    FlowTable,
    FlowGroup,
}

/// What a command does. The field names its object.
#[derive(Clone, Copy)]
enum Action {
    Create(Kind),
    Use(Kind, Field),
    Destroy(Kind, Field),
    CreateSq,
    ModifySq,
    DestroySq,
    ReadCounters,
}

fn action(code: u16) -> Option<Action> {
    use Action::{Create, Destroy, Use};
    Some(match code {
        opcode::ALLOC_TRANSPORT_DOMAIN => Create(Kind::TransportDomain),
        opcode::DEALLOC_TRANSPORT_DOMAIN => Destroy(Kind::TransportDomain, NUMBER),
        opcode::CREATE_TIS => Create(Kind::Tis),
        opcode::DESTROY_TIS => Destroy(Kind::Tis, NUMBER),
        opcode::CREATE_TIR => Create(Kind::Tir),
        opcode::MODIFY_TIR => Use(Kind::Tir, NUMBER),
        opcode::DESTROY_TIR => Destroy(Kind::Tir, NUMBER),
        opcode::CREATE_RQ => Create(Kind::Rq),
        opcode::MODIFY_RQ => Use(Kind::Rq, NUMBER),
        opcode::DESTROY_RQ => Destroy(Kind::Rq, NUMBER),
        opcode::CREATE_RQT => Create(Kind::Rqt),
        opcode::MODIFY_RQT => Use(Kind::Rqt, NUMBER),
        opcode::DESTROY_RQT => Destroy(Kind::Rqt, NUMBER),
        opcode::ALLOC_Q_COUNTER => Create(Kind::Counter),
        opcode::QUERY_Q_COUNTER => Use(Kind::Counter, query_q_counter_in::COUNTER_SET_ID),
        opcode::DEALLOC_Q_COUNTER => Destroy(Kind::Counter, dealloc_q_counter_in::COUNTER_SET_ID),
        opcode::CREATE_FLOW_TABLE => Create(Kind::FlowTable),
        opcode::MODIFY_FLOW_TABLE
        | opcode::SET_FLOW_TABLE_ROOT
        | opcode::SET_FLOW_TABLE_ENTRY
        | opcode::DELETE_FLOW_TABLE_ENTRY => Use(Kind::FlowTable, TABLE),
        opcode::DESTROY_FLOW_TABLE => Destroy(Kind::FlowTable, TABLE),
        opcode::CREATE_FLOW_GROUP => Create(Kind::FlowGroup),
        opcode::DESTROY_FLOW_GROUP => Destroy(Kind::FlowGroup, destroy_flow_group_in::GROUP_ID),
        opcode::CREATE_SQ => Action::CreateSq,
        opcode::MODIFY_SQ => Action::ModifySq,
        opcode::DESTROY_SQ => Action::DestroySq,
        opcode::QUERY_VPORT_COUNTER => Action::ReadCounters,
        _ => return None,
    })
}

/// The numbers that have been given out, for each [`Kind`].
#[derive(Debug, Default)]
pub(super) struct Netdev([Table<(), 1>; 8]);

impl Netdev {
    pub(super) fn len(&self) -> usize {
        self.0.iter().map(Table::len).sum()
    }

    fn of(&mut self, kind: Kind) -> &mut Table<(), 1> {
        &mut self.0[kind as usize]
    }
}

/// Whether [`execute`] knows this opcode.
pub(super) fn handles(code: u16) -> bool {
    action(code).is_some()
}

pub(super) fn execute(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    ethernet_port(nic.config)?;
    // A program would wait for frames that never come.
    emulated(!alloc_pd_in::UID.is_set(input), "plain Ethernet frames for a program")?;
    let (netdev, queues) = (&mut *nic.netdev, &mut nic.host.vport_mut().frame_queues);
    match known(action(nop_in::OPCODE.get(input) as u16), MISSING)? {
        Action::Create(kind) => {
            below_limit(netdev.of(kind).len(), LOG_MAX_OBJECTS)?;
            return created(create_sq_out::SQN, netdev.of(kind).insert(()));
        }
        Action::CreateSq => return created(create_sq_out::SQN, create_sq(nic, input)?),
        Action::Use(kind, field) => *known(netdev.of(kind).get(field.get32(input)), MISSING)?,
        Action::Destroy(kind, field) => known(netdev.of(kind).remove(field.get32(input)), MISSING)?,
        Action::ModifySq => _ = known(queues.get(NUMBER.get32(input)), MISSING)?,
        Action::DestroySq => _ = known(queues.remove(NUMBER.get32(input)), MISSING)?,
        Action::ReadCounters => {}
    }
    done()
}

fn create_sq(nic: &mut Resources<'_>, input: &[u8]) -> Result<u32, Failure> {
    at_least(input, create_sq_in::BYTES)?;
    let context = create_sq_in::CTX.of(input);
    let uar = nic.handles.known_uar(wq::UAR_PAGE.within(sqc::WQ), context)?;
    let queue = FrameQueue { uar, cqn: nic.known_cq(sqc::CQN, context)? };
    let queues = &mut nic.host.vport_mut().frame_queues;
    below_limit(queues.len(), LOG_MAX_FRAME_QUEUES).map(|()| queues.insert(queue))
}

/// The general capabilities that Linux's Ethernet driver asks for.
pub(super) const GENERAL: [(Field, u32); 5] = [
    (cap::ETH_NET_OFFLOADS, 1),
    (cap::NIC_FLOW_TABLE, 1),
    (cap::LOG_MAX_RQT_SIZE, 8),
    (cap::LOG_MAX_CURRENT_UC_LIST, 7),
    (cap::LOG_MAX_CURRENT_MC_LIST, 7),
];

/// The offloads that it insists on.
pub(super) const OFFLOADS: [(Field, u64); 5] = [
    (offload::CSUM_CAP, 1),
    (offload::VLAN_CAP, 1),
    (offload::SELF_LB_EN_MODIFIABLE, 1),
    (offload::MAX_LSO_CAP, 16),
    (offload::RSS_IND_TBL_CAP, 8),
];

/// Its receive tables, which it chains.
pub(super) fn flow_tables() -> Vec<(Field, u64)> {
    let fields = [
        (table::FT_SUPPORT, 1),
        (table::FLOW_MODIFY_EN, 1),
        (table::MODIFY_ROOT, 1),
        (table::IDENTIFIED_MISS_TABLE_MODE, 1),
        (table::FLOW_TABLE_MODIFY, 1),
        (table::LOG_MAX_FT_SIZE, LOG_MAX_FLOWS),
        (table::MAX_FT_LEVEL, u8::MAX.into()),
    ];
    let receive = flow_table_nic_cap::FLOW_TABLE_PROPERTIES_NIC_RECEIVE;
    fields.map(|(field, value)| (field.within(receive), value)).to_vec()
}
