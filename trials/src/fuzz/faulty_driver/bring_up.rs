//! A correct start, with small rings, so that the script has something to break.

use tagwire_hal::{Access, Device};
use tagwire_ring::codes::{
    access_mode, manage_pages, opcode, qp, roce_version, rq_type, shared_queue,
};
use tagwire_ring::ethernet::{FIRST_SOURCE_PORT, Mac};
use tagwire_ring::ifc::*;
use tagwire_ring::wqe::{AddressVector, DataSegment, LinkSegment, SEGMENT};
use tagwire_ring::{Field, PAGE};
use zerocopy::IntoBytes;

use super::Driver;
use crate::fuzz::script::Script;

/// That of a simulation's first NIC.
pub(super) const LID: u16 = 1;
pub(super) const MAC: Mac = Mac([0x76, 0x74, 0, 0, 0, LID as u8]);
/// The low half of the GID of 10.0.0.1.
const GID: u64 = 0xffff_0a00_0001;
pub(super) const QKEY: u32 = 7;
/// Each queue has a page: a receive ring, a send ring, and a doorbell record at the very end.
pub(super) const SEND_RING: usize = BUFFERS * ENTRY;
pub(super) const RING_BLOCKS: u16 = 16;
pub(super) const RECORD: usize = PAGE - 8;
const BUFFERS: usize = 8;
const ENTRY: usize = 2 * SEGMENT;
const DATA: usize = 4 * PAGE;
const FIRMWARE_PAGES: usize = 28;
/// Where every reply has the number of what it created.
const CREATED: Field = create_qp_out::QPN;

#[derive(Default)]
pub(super) struct Objects {
    /// Where the doorbells lie in the BAR.
    pub(super) uar: usize,
    /// Numbers, each with its page.
    pub(super) cq: (u32, u64),
    pub(super) pairs: Vec<(u32, u64)>,
    pub(super) keys: Vec<u32>,
    pub(super) data: (u64, usize),
}

type Fields = Vec<(Field, u64)>;

fn within(outer: Field, fields: &[(Field, u64)]) -> Fields {
    fields.iter().map(|&(field, value)| (field.within(outer), value)).collect()
}

/// The low half of the GID in `field`, with its value.
fn gid(field: Field) -> (Field, u64) {
    (Field { offset: 64, width: 64 }.within(field), GID)
}

/// A vector that leads back to an Ethernet port.
pub(super) fn ethernet_vector(mac: Mac, qpn: u32) -> AddressVector {
    let gid = Some(u128::from(GID).to_be_bytes());
    AddressVector { mac: mac.0, ..AddressVector::new(FIRST_SOURCE_PORT, gid, qpn, QKEY) }
}

fn start_roce(driver: &mut Driver, mac: Mac) {
    use modify_nic_vport_context_in as modify;
    let enable = [
        (modify_nic_vport_field_select::ROCE_EN.within(modify::FIELD_SELECT), 1),
        (nic_vport_context::ROCE_EN.within(modify::NIC_VPORT_CONTEXT), 1),
    ];
    create(driver, opcode::MODIFY_NIC_VPORT_CONTEXT, modify::BYTES, &enable, &[]);
    let entry = [
        gid(roce_addr_layout::SOURCE_L3_ADDRESS),
        (Mac::field(roce_addr_layout::SOURCE_MAC_47_32), mac.into()),
        (roce_addr_layout::ROCE_VERSION, roce_version::VERSION_2.into()),
    ];
    let entry = within(set_roce_address_in::ROCE_ADDRESS, &entry);
    create(driver, opcode::SET_ROCE_ADDRESS, set_roce_address_in::BYTES, &entry, &[]);
}

/// A path that leads back to the port.
fn path(driver: &Driver) -> Fields {
    let mut path = vec![(ads::VHCA_PORT_NUM, 1)];
    if let Some([_, mac]) = driver.macs {
        path.extend([gid(ads::RGID_RIP), (Mac::field(ads::RMAC_47_32), mac.into())]);
        path.extend([(ads::UDP_SPORT, FIRST_SOURCE_PORT.into()), (ads::HOP_LIMIT, 1)]);
        // About a millisecond.
        path.push((ads::ACK_TIMEOUT, 8));
    } else {
        path.push((ads::RLID, LID.into()));
    }
    path
}

/// Runs a command that ends with the list of `pages`, and gives the number in its reply.
fn create(
    driver: &mut Driver,
    code: u16,
    len: usize,
    fields: &[(Field, u64)],
    pages: &[u64],
) -> u64 {
    let mut bytes = vec![0; len];
    nop_in::OPCODE.set(&mut bytes, code);
    fields.iter().for_each(|&(field, value)| field.set(&mut bytes, value));
    bytes.extend(pages.iter().flat_map(|page| page.to_be_bytes()));
    let reply = driver.command(&bytes, 16, &mut Script(&[]));
    driver.commands.push(bytes);
    CREATED.get(&reply.unwrap_or_else(|| panic!("{} was refused", opcode::name(code))))
}

fn short(driver: &mut Driver, code: u16, fields: &[(Field, u64)]) -> u64 {
    create(driver, code, nop_in::BYTES, fields, &[])
}

fn new_page(driver: &mut Driver) -> u64 {
    driver.arena.map(PAGE, Access::ReadWrite)
}

/// A page whose receive ring is full of buffers.
fn receive_ring(driver: &mut Driver, linked: bool) -> u64 {
    let (page, key) = (new_page(driver), driver.objects.keys[0]);
    for index in 0..BUFFERS {
        let buffer = DataSegment::new(driver.objects.data.0 + 1024 * index as u64, 5000, key);
        let link = LinkSegment::to((index + 1) as u16 % BUFFERS as u16);
        let first = if linked { link.as_bytes() } else { buffer.as_bytes() };
        driver.arena.write(page + (index * ENTRY) as u64, &[first, buffer.as_bytes()].concat());
    }
    driver.arena.write(page + RECORD as u64, &(BUFFERS as u32 - 1).to_be_bytes());
    page
}

pub(super) fn bring_up(driver: &mut Driver) {
    let high = (driver.queue >> 32) as u32;
    driver.arena.device.write32(initial_seg::CMDQ_PHY_ADDR_63_32.register(), high);
    driver.arena.device.write32(initial_seg::CMDQ_PHY_ADDR_31_12.register(), driver.queue as u32);
    short(driver, opcode::ENABLE_HCA, &[]);
    short(driver, opcode::SET_ISSI, &[(set_issi_in::CURRENT_ISSI, 1)]);
    let start = driver.arena.map(FIRMWARE_PAGES * PAGE, Access::ReadWrite);
    let pages: Vec<_> = (0..FIRMWARE_PAGES).map(|page| start + (page * PAGE) as u64).collect();
    let give = [
        (nop_in::OP_MOD, manage_pages::ALLOCATION_SUCCESS.into()),
        (manage_pages_in::INPUT_NUM_ENTRIES, FIRMWARE_PAGES as u64),
    ];
    create(driver, opcode::MANAGE_PAGES, manage_pages_in::BYTES, &give, &pages);
    create(driver, opcode::INIT_HCA, init_hca_in::BYTES, &[], &[]);
    if let Some([mac, _]) = driver.macs {
        start_roce(driver, mac);
    }
    let [uar, domain, xrc_domain] = [opcode::ALLOC_UAR, opcode::ALLOC_PD, opcode::ALLOC_XRCD]
        .map(|code| short(driver, code, &[]));
    driver.objects.uar = uar as usize * PAGE;
    create_keys(driver, domain);
    let cqn = create_report_queues(driver, uar);
    let [rmp, xrq] = create_shared_queues(driver, domain, xrc_domain, cqn);

    let own = [(qpc::RQ_TYPE, rq_type::NON_ZERO_RQ.into())];
    let shared = |number| [(qpc::RQ_TYPE, rq_type::SRQ_RQ.into()), (qpc::SRQN_RMPN_XRQN, number)];
    let rendezvous = [(qpc::NO_SQ, 1), (qpc::OFFLOAD_TYPE, qp::OFFLOAD_TYPE_RNDV.into())];
    // Each with the place in this list of the one that it is connected to.
    let pairs: [(u8, Fields, u64); _] = [
        (qp::ST_RC, own.into(), 1),
        (qp::ST_RC, shared(rmp).into(), 0),
        (qp::ST_RC, shared(xrq).into(), 3),
        (qp::ST_RC, [shared(xrq), rendezvous].concat(), 2),
        (qp::ST_RC, shared(xrq).into(), 4),
        (qp::ST_UD, own.into(), 5),
        (qp::ST_XRC, own.into(), 7),
        (qp::ST_XRC, vec![(qpc::NO_SQ, 1), (qpc::XRCD, xrc_domain)], 6),
        (qp::ST_REG_UMR, own.into(), 8),
    ];
    for (service, mut fields, peer) in pairs {
        fields.push((qpc::ST, service.into()));
        fields.extend([
            (qpc::PD, domain),
            (qpc::UAR_PAGE, uar),
            (qpc::CQN_SND, cqn),
            (qpc::CQN_RCV, cqn),
        ]);
        create_pair(driver, fields, peer);
    }
}

fn create_keys(driver: &mut Driver, domain: u64) {
    let data = driver.arena.map(DATA, Access::ReadWrite);
    driver.objects.data = (data, DATA);
    driver.arena.map(PAGE, Access::Read);
    let pages: Vec<_> = (0..DATA as u64).step_by(PAGE).map(|offset| data + offset).collect();
    let region = within(create_umem_in::UMEM, &[(umem::NUM_OF_MTT, pages.len() as u64)]);
    create(driver, opcode::CREATE_UMEM, create_umem_in::BYTES, &region, &pages);

    let rights = [mkc::LR, mkc::LW, mkc::RR, mkc::RW, mkc::A, mkc::UMR_EN].map(|right| (right, 1));
    let everything = vec![(mkc::LENGTH64, 1)];
    let paged = vec![
        (mkc::ACCESS_MODE_1_0, access_mode::MTT.into()),
        (mkc::START_ADDR, data),
        (mkc::LEN, DATA as u64),
        (mkc::LOG_PAGE_SIZE, 12),
        (mkc::TRANSLATIONS_OCTWORD_SIZE, 2),
    ];
    for kind in [everything, paged] {
        let context = [&kind[..], &rights, &[(mkc::PD, domain), (mkc::QPN, 0xff_ffff)]].concat();
        let mut fields = within(create_mkey_in::MEMORY_KEY_MKEY_ENTRY, &context);
        fields.push((create_mkey_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE, 2));
        let index = create(driver, opcode::CREATE_MKEY, create_mkey_in::BYTES, &fields, &pages);
        driver.objects.keys.push((index as u32) << 8);
    }
    let window = [
        (mkc::ACCESS_MODE_1_0, access_mode::KLMS.into()),
        (mkc::FREE, 1),
        (mkc::TRANSLATIONS_OCTWORD_SIZE, 4),
        (mkc::PD, domain),
        (mkc::QPN, 0xff_ffff),
    ];
    let fields = within(create_mkey_in::MEMORY_KEY_MKEY_ENTRY, &[&window[..], &rights].concat());
    let window = create(driver, opcode::CREATE_MKEY, create_mkey_in::BYTES, &fields, &[]) as u32;
    // The last is for the first key that the script creates.
    driver.objects.keys.extend([driver.objects.keys[0], window << 8, (window + 1) << 8]);
}

fn create_report_queues(driver: &mut Driver, uar: u64) -> u64 {
    let (events, completions) = (new_page(driver), new_page(driver));
    let mut fields =
        within(create_eq_in::EQ_CONTEXT_ENTRY, &[(eqc::LOG_EQ_SIZE, 6), (eqc::UAR_PAGE, uar)]);
    // Every event but the end of a command.
    fields.push((
        Field { width: 64, ..create_eq_in::EVENT_BITMASK },
        !(1 << tagwire_ring::codes::event::CMD),
    ));
    let eqn = create(driver, opcode::CREATE_EQ, create_eq_in::BYTES, &fields, &[events]);
    let context = [
        (cqc::LOG_CQ_SIZE, 5),
        (cqc::UAR_PAGE, uar),
        (cqc::C_EQN_OR_APU_ELEMENT, eqn),
        (cqc::DBR_ADDR, completions + RECORD as u64),
    ];
    let fields = within(create_cq_in::CQ_CONTEXT, &context);
    let cqn = create(driver, opcode::CREATE_CQ, create_cq_in::BYTES, &fields, &[completions]);
    driver.objects.cq = (cqn as u32, completions);
    cqn
}

fn create_shared_queues(driver: &mut Driver, domain: u64, xrc_domain: u64, cqn: u64) -> [u64; 2] {
    let pages = [(); 3].map(|()| receive_ring(driver, true));
    let work_queue = |page: u64| {
        [
            (wq::WQ_TYPE, shared_queue::WQ_TYPE_LINKED_LIST.into()),
            (wq::PD, domain),
            (wq::DBR_ADDR, page + RECORD as u64),
            (wq::LOG_WQ_STRIDE, ENTRY.ilog2().into()),
            (wq::LOG_WQ_SZ, BUFFERS.ilog2().into()),
            (wq::LWM, 4),
        ]
    };
    let mut context = within(rmpc::WQ, &work_queue(pages[0]));
    context.push((rmpc::STATE, shared_queue::RMPC_STATE_RDY.into()));
    let fields = within(create_rmp_in::CTX, &context);
    let rmp = create(driver, opcode::CREATE_RMP, create_rmp_in::BYTES, &fields, &pages[..1]);

    let mut context = within(xrqc::WQ, &work_queue(pages[1]));
    context.extend([
        (xrqc::TOPOLOGY, shared_queue::XRQC_TOPOLOGY_TAG_MATCHING.into()),
        (xrqc::OFFLOAD, shared_queue::XRQC_OFFLOAD_RNDV.into()),
        (xrqc::CQN, cqn),
        (
            tag_matching_topology_context::LOG_MATCHING_LIST_SZ
                .within(xrqc::TAG_MATCHING_TOPOLOGY_CONTEXT),
            3,
        ),
    ]);
    let fields = within(create_xrq_in::XRQ_CONTEXT, &context);
    let xrq = create(driver, opcode::CREATE_XRQ, create_xrq_in::BYTES, &fields, &pages[1..2]);

    let context = [
        (xrc_srqc::LOG_XRC_SRQ_SIZE, BUFFERS.ilog2().into()),
        (xrc_srqc::LOG_RQ_STRIDE, 1),
        (xrc_srqc::PD, domain),
        (xrc_srqc::XRCD, xrc_domain),
        (xrc_srqc::CQN, cqn),
        (Field { width: 64, ..xrc_srqc::DB_RECORD_ADDR_H }, pages[2] + RECORD as u64),
    ];
    let fields = within(create_xrc_srq_in::XRC_SRQ_CONTEXT_ENTRY, &context);
    create(driver, opcode::CREATE_XRC_SRQ, create_xrc_srq_in::BYTES, &fields, &pages[2..]);
    [rmp, xrq]
}

/// Creates a queue pair, and takes it through to sending. Its peer is the one that is
/// created as number `peer`.
fn create_pair(driver: &mut Driver, mut context: Fields, peer: u64) {
    let has_ring = context.contains(&(qpc::RQ_TYPE, rq_type::NON_ZERO_RQ.into()));
    let page = receive_ring(driver, false);
    context.extend([qpc::RRE, qpc::RWE, qpc::RAE, qpc::LOG_RQ_STRIDE].map(|field| (field, 1)));
    context.push((qpc::ATOMIC_MODE, tagwire_ring::codes::atomic_mode::MODE_8B.into()));
    context.extend(
        [qpc::LOG_RRA_MAX, qpc::LOG_SRA_MAX, qpc::RETRY_COUNT, qpc::RNR_RETRY]
            .map(|field| (field, 1)),
    );
    context.extend([
        (qpc::PM_STATE, qp::PM_STATE_MIGRATED.into()),
        (qpc::LOG_RQ_SIZE, BUFFERS.ilog2().into()),
        (qpc::LOG_SQ_SIZE, RING_BLOCKS.ilog2().into()),
        (qpc::PAGE_OFFSET, if has_ring { 0 } else { (SEND_RING / 64) as u64 }),
        (qpc::DBR_ADDR, page + RECORD as u64),
        (qpc::Q_KEY, QKEY.into()),
        (qpc::MTU, 2),
        (qpc::LOG_MSG_MAX, 20),
    ]);
    context.extend(within(qpc::PRIMARY_ADDRESS_PATH, &path(driver)));
    let fields = within(create_qp_in::QPC, &context);
    let qpn = create(driver, opcode::CREATE_QP, create_qp_in::BYTES, &fields, &[page]);
    context.push((qpc::REMOTE_QPN, qpn + peer - driver.objects.pairs.len() as u64));
    context.extend(driver.macs.map(|_| (qpc::RETRY_COUNT, 7)));
    let mut fields = within(rst2init_qp_in::QPC, &context);
    fields.push((rst2init_qp_in::QPN, qpn));
    for code in [opcode::RST2INIT_QP, opcode::INIT2RTR_QP, opcode::RTR2RTS_QP] {
        create(driver, code, rst2init_qp_in::BYTES, &fields, &[]);
    }
    driver.objects.pairs.push((qpn as u32, page));
}
