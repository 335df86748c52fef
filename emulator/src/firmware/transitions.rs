//! A queue pair's changes of state.
//!
//! Each takes some fields of the context that it is given, and ignores the rest.

use tagwire_ring::codes::{opcode, optional, qp as code, status};
use tagwire_ring::ethernet::Mac;
use tagwire_ring::ifc::{ads, init2rtr_qp_in, nop_in, qp_2err_in, qp_2rst_in, qpc};
use tagwire_ring::wqe::Service;
use tagwire_ring::{Field, Pkey};

use super::capabilities::{LOG_MAX_MESSAGE, LOG_MAX_READS};
use super::paths;
use super::port::PORT;
use super::queue_pairs::MISSING;
use super::reply::{Failure, Reply, at_least, done, emulated, known, parameter, require};
use super::resources::Resources;
use crate::link::Station;
use crate::qp_context::{QpAttributes, QpState};

const fn path(field: Field) -> Field {
    field.within(qpc::PRIMARY_ADDRESS_PATH)
}

const FOR_INIT: &[Field] = &[
    path(ads::VHCA_PORT_NUM),
    path(ads::PKEY_INDEX),
    qpc::Q_KEY,
    qpc::RRE,
    qpc::RWE,
    qpc::RAE,
    qpc::ATOMIC_MODE,
];
const FOR_RECEIVING: &[Field] = &[
    qpc::MTU,
    qpc::LOG_MSG_MAX,
    qpc::REMOTE_QPN,
    qpc::NEXT_RCV_PSN,
    qpc::LOG_RRA_MAX,
    qpc::MIN_RNR_NAK,
    path(ads::RLID),
    path(ads::MLID),
    path(ads::SL),
    path(ads::STAT_RATE),
    path(ads::GRH),
    path(ads::SRC_ADDR_INDEX),
    path(ads::HOP_LIMIT),
    path(ads::TCLASS),
    path(ads::FLOW_LABEL),
    path(ads::RGID_RIP),
    path(ads::DSCP),
    path(ads::ETH_PRIO),
    path(ads::UDP_SPORT),
    path(Mac::field(ads::RMAC_47_32)),
];
const FOR_SENDING: &[Field] = &[
    qpc::NEXT_SEND_PSN,
    qpc::LOG_SRA_MAX,
    qpc::RETRY_COUNT,
    qpc::RNR_RETRY,
    path(ads::ACK_TIMEOUT),
];
/// Taken by any transition that has their bit in its mask.
const OPTIONAL: [(u32, Field); 9] = [
    (optional::RRE, qpc::RRE),
    (optional::RWE, qpc::RWE),
    (optional::RAE, qpc::RAE),
    (optional::RAE, qpc::ATOMIC_MODE),
    (optional::Q_KEY, qpc::Q_KEY),
    (optional::RNR_TIMEOUT, qpc::MIN_RNR_NAK),
    (optional::PM_STATE, qpc::PM_STATE),
    (optional::PKEY_INDEX, path(ads::PKEY_INDEX)),
    (optional::PRI_PORT, path(ads::VHCA_PORT_NUM)),
];

/// Every transition with a context has the same layout.
pub(super) fn advance_qp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    at_least(input, init2rtr_qp_in::BYTES)?;
    let (from, to, required) = match nop_in::OPCODE.get(input) as u16 {
        opcode::RST2INIT_QP => (QpState::Reset, QpState::Init, FOR_INIT),
        opcode::INIT2INIT_QP => (QpState::Init, QpState::Init, &[][..]),
        opcode::INIT2RTR_QP => (QpState::Init, QpState::Rtr, FOR_RECEIVING),
        opcode::RTR2RTS_QP => (QpState::Rtr, QpState::Rts, FOR_SENDING),
        _ => (QpState::Rts, QpState::Rts, &[][..]),
    };
    let qpn = init2rtr_qp_in::QPN.get32(input);
    let qp = known(nic.transport.qps().get(qpn), MISSING)?.context();
    require(qp.state == from, status::BAD_QP_STATE_ERR, "the queue pair is in another state")?;

    let mask = init2rtr_qp_in::OPT_PARAM_MASK.get32(input);
    let all = OPTIONAL.iter().fold(0, |all, (bit, _)| all | bit);
    emulated(mask & !all == 0, "an optional parameter, such as an alternate path")?;
    let chosen = OPTIONAL.iter().filter(|(bit, _)| mask & bit != 0).map(|(_, field)| field);
    let mut context = qp.raw.clone();
    for field in required.iter().chain(chosen) {
        copy(*field, init2rtr_qp_in::QPC.of(input), &mut context);
    }
    check(&context)?;
    let mut peer = (qp.attributes.remote_lid, qp.attributes.station);
    if to == QpState::Rtr {
        let mtus = code::MTU_256_BYTES..=code::MTU_4K_BYTES;
        parameter(mtus.contains(&(qpc::MTU.get(&context) as u8)), "its MTU is out of range")?;
        if matches!(qp.service, Service::Connected | Service::Extended) {
            peer = paths::follow(nic, &context)?;
        }
    }

    let pkey = nic.config.pkey(path(ads::PKEY_INDEX).get(&context) as usize);
    known(nic.transport.modify_qp(qpn, to, attributes(&context, pkey, peer), context), MISSING)?;
    done()
}

pub(super) fn fail_qp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    known(nic.transport.fail_qp(nic.host, nic.port, qp_2err_in::QPN.get32(input)), MISSING)?;
    done()
}

pub(super) fn reset_qp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    known(nic.transport.reset_qp(qp_2rst_in::QPN.get32(input)), MISSING)?;
    done()
}

fn copy(field: Field, from: &[u8], to: &mut [u8]) {
    match field.width {
        ..=64 => field.set(to, field.get(from)),
        _ => field.of_mut(to).copy_from_slice(field.of(from)),
    }
}

fn check(context: &[u8]) -> Result<(), Failure> {
    parameter(path(ads::VHCA_PORT_NUM).get(context) == PORT, "there is only port 1")?;
    parameter(
        path(ads::PKEY_INDEX).get(context) < Pkey::TABLE_SIZE as u64,
        "its P_Key is past the end of the table",
    )?;
    emulated(qpc::PM_STATE.get(context) == u64::from(code::PM_STATE_MIGRATED), "path migration")?;
    parameter(
        qpc::LOG_MSG_MAX.get32(context) <= LOG_MAX_MESSAGE,
        "its longest message is too long",
    )?;
    parameter(qpc::LOG_RRA_MAX.get32(context) <= LOG_MAX_READS, "it would serve too many READs")?;
    parameter(qpc::LOG_SRA_MAX.get32(context) <= LOG_MAX_READS, "it would issue too many READs")
}

fn attributes(
    context: &[u8],
    pkey: Pkey,
    (remote_lid, station): (u16, Option<Station>),
) -> QpAttributes {
    let byte = |field: Field| field.get(context) as u8;
    QpAttributes {
        pkey,
        qkey: qpc::Q_KEY.get32(context),
        allows_read: qpc::RRE.is_set(context),
        allows_write: qpc::RWE.is_set(context),
        atomic_mode: if qpc::RAE.is_set(context) { byte(qpc::ATOMIC_MODE) } else { 0 },
        remote_lid,
        station,
        remote_qpn: qpc::REMOTE_QPN.get32(context),
        mtu: 128 << byte(qpc::MTU),
        max_message: 1 << byte(qpc::LOG_MSG_MAX),
        reads_served: 1 << byte(qpc::LOG_RRA_MAX),
        reads_issued: 1 << byte(qpc::LOG_SRA_MAX),
        rnr_delay: byte(qpc::MIN_RNR_NAK),
        log_ack_timeout: byte(path(ads::ACK_TIMEOUT)),
        retries: byte(qpc::RETRY_COUNT),
        rnr_retries: byte(qpc::RNR_RETRY),
    }
}
