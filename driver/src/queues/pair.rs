//! Creating queue pairs, and taking them through their states.

use std::time::Duration;

use tagwire_hal::{Device, DmaRing};
use tagwire_ring::Field;
use tagwire_ring::codes::{any_state_to, opcode, optional, qp, rq_type};
use tagwire_ring::counter::Psn;
use tagwire_ring::ifc::{ads, create_qp_in, init2rtr_qp_in, qp_2err_in, qpc, rst2init_qp_in};
use tagwire_ring::wqe::BLOCK;

use super::send::SendRing;
use super::{CompletionQueue, SharedQueue};
use crate::firmware::{Command, Patience};
use crate::object::{Kind, Object};
use crate::path::RETRIES;
use crate::{Destination, Error, ProtectionDomain, Rights, port};

/// A peer without buffers is slow, not dead.
const RNR_RETRY_FOR_EVER: u8 = 7;
/// The code for 0.08 ms.
const RNR_DELAY: u8 = 6;
/// Ask for an acknowledgement at least every 256 packets, as Linux does.
const LOG_ACK_INTERVAL: u8 = 8;
const NO_USER_INDEX: u32 = 0xff_ffff;
const LAST_WQE_LIMIT: Duration = Duration::from_secs(1);

/// The other end of a reliable connection.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// Its port.
    pub address: Destination,
    /// Its queue pair.
    pub qpn: u32,
    /// Its port's MTU, coded as [`crate::Port::mtu`].
    pub mtu: u8,
    /// Its [`crate::Capabilities::log_reads_served`].
    pub log_reads_served: u8,
    /// The first sequence number that it sends.
    pub its_psn: Psn,
    /// The first sequence number that it expects.
    pub our_psn: Psn,
}

/// A queue pair's context. Each command gets the fields that Linux gives it, and no others.
#[derive(Clone)]
pub(super) struct Context([u8; qpc::BYTES]);

impl Context {
    /// What creation and every transition have in common.
    pub(super) fn new(service: u8, cq: &CompletionQueue<impl Device>) -> Self {
        let mut context = Self([0; qpc::BYTES]);
        context
            .set(qpc::ST, service)
            .set(qpc::PM_STATE, qp::PM_STATE_MIGRATED)
            .set(qpc::PD, cq.nic().resources.domain)
            .set(qpc::CQN_SND, cq.number())
            .set(qpc::CQN_RCV, cq.number());
        context
    }

    pub(super) fn set(&mut self, field: Field, value: impl Into<u64>) -> &mut Self {
        field.set(&mut self.0, value);
        self
    }

    fn path(&mut self, field: Field, value: impl Into<u64>) -> &mut Self {
        self.set(field.within(qpc::PRIMARY_ADDRESS_PATH), value)
    }
}

/// A queue pair, with a note of type `T` for each request in flight.
/// Drop it before its completion queue and shared queue.
pub struct QueuePair<D: Device, T> {
    pub(super) object: Object<D>,
    /// The receive ring if any, the send ring, and the doorbell record.
    pub(super) memory: DmaRing<D, BLOCK>,
    pub(super) send: SendRing<T>,
    /// What every transition is given.
    pub(super) common: Box<Context>,
    /// What the peer may do with remote keys.
    serves: Option<Rights>,
    log_ack_timeout: u8,
}

impl<D: Device, T> QueuePair<D, T> {
    /// A reliable queue pair that receives into `shared`, and lets its peer use remote keys.
    ///
    /// With no `blocks` of send ring, and a tag list, the NIC uses the send side for rendezvous.
    pub fn reliable<const LEN: usize>(
        cq: &CompletionQueue<D>,
        shared: &SharedQueue<D, LEN>,
        blocks: u32,
    ) -> Result<Self, Error> {
        let mut context = Context::new(qp::ST_RC, cq);
        context.set(qpc::RQ_TYPE, rq_type::SRQ_RQ).set(qpc::SRQN_RMPN_XRQN, shared.number());
        if blocks == 0 && shared.tags() > 0 {
            context.set(qpc::OFFLOAD_TYPE, qp::OFFLOAD_TYPE_RNDV);
        }
        let mut pair = Self::create(cq, context, 0, blocks)?;
        pair.serves = Some(Rights::ReadWrite);
        pair.initialise(cq, &[])?;
        cq.nic().firmware().await_last_wqe(pair.number(), cq.nic().resources.uar)?;
        Ok(pair)
    }

    /// A reliable queue pair that receives nothing: it issues READs and WRITEs,
    /// or with no `blocks` of send ring it serves its peer's.
    pub fn one_sided(cq: &CompletionQueue<D>, blocks: u32) -> Result<Self, Error> {
        let serves = (blocks == 0).then_some(Rights::ReadWrite);
        Self::without_receives(cq, blocks, cq.nic().resources.domain, serves)
    }

    /// One that only serves its peer's READs and WRITEs, with the keys of `domain`, as far as
    /// `rights` allow.
    pub fn responder(
        cq: &CompletionQueue<D>,
        domain: &ProtectionDomain<D>,
        rights: Option<Rights>,
    ) -> Result<Self, Error> {
        Self::without_receives(cq, 0, domain.number(), rights)
    }

    fn without_receives(
        cq: &CompletionQueue<D>,
        blocks: u32,
        domain: u32,
        serves: Option<Rights>,
    ) -> Result<Self, Error> {
        let mut context = Context::new(qp::ST_RC, cq);
        context.set(qpc::RQ_TYPE, rq_type::ZERO_LEN_RQ).set(qpc::PD, domain);
        let mut pair = Self::create(cq, context, 0, blocks)?;
        pair.serves = serves;
        pair.initialise(cq, &[])?;
        Ok(pair)
    }

    pub(super) fn create(
        cq: &CompletionQueue<D>,
        mut context: Context,
        receive_ring: usize,
        blocks: u32,
    ) -> Result<Self, Error> {
        let nic = cq.nic();
        Error::unless_within("a send queue", blocks.into(), nic.capabilities().max_send_blocks)?;
        let blocks = if blocks == 0 { 0 } else { blocks.next_power_of_two() };
        let send = SendRing::new(blocks, nic.device().counter_origin());
        let memory = DmaRing::new(nic.device(), receive_ring, blocks)?;
        context
            .set(qpc::UAR_PAGE, nic.resources.uar)
            .set(qpc::USER_INDEX, NO_USER_INDEX)
            .set(qpc::TS_FORMAT, nic.capabilities().clock_format)
            .set(qpc::NO_SQ, blocks == 0)
            .set(qpc::LOG_SQ_SIZE, blocks.checked_ilog2().unwrap_or(0))
            .set(qpc::DBR_ADDR, memory.record_iova());
        let command = Command::new(opcode::CREATE_QP, create_qp_in::BYTES)
            .with_bytes(create_qp_in::QPC, &context.0)
            .with_ring(create_qp_in::PAS, memory.memory(), memory.size());
        let object = Object::create(nic, &Kind::QP, command)?;
        let mut common = Box::new(Context::new(qpc::ST.get(&context.0) as u8, cq));
        common.set(qpc::LOG_ACK_REQ_FREQ, LOG_ACK_INTERVAL).set(qpc::PD, qpc::PD.get(&context.0));
        let log_ack_timeout = cq.path().log_ack_timeout();
        Ok(Self { object, memory, send, common, serves: None, log_ack_timeout })
    }

    /// The number that peers and completions know it by.
    #[inline]
    pub fn number(&self) -> u32 {
        self.object.number
    }

    pub(super) fn initialise(
        &self,
        cq: &CompletionQueue<D>,
        more: &[(Field, u64)],
    ) -> Result<(), Error> {
        let mut context = Context::clone(&self.common);
        context
            .path(ads::VHCA_PORT_NUM, port::NUMBER)
            .path(ads::PKEY_INDEX, cq.nic().pkey_index(cq.path().pkey())?)
            .set(qpc::RWE, self.serves.is_some_and(|rights| rights != Rights::Read));
        more.iter().for_each(|&(field, value)| _ = context.set(field, value));
        self.transition(opcode::RST2INIT_QP, 0, &context)
    }

    /// Connects to `remote`, ready to receive and to send.
    pub fn connect(&mut self, remote: &Remote) -> Result<(), Error> {
        let (port, capabilities) = (self.object.nic.port(), *self.object.nic.capabilities());
        let mut context = Context::clone(&self.common);
        context
            .set(qpc::MTU, remote.mtu.clamp(qp::MTU_256_BYTES, port.mtu))
            .set(qpc::LOG_MSG_MAX, capabilities.max_message.ilog2())
            .set(qpc::REMOTE_QPN, remote.qpn)
            .set(qpc::NEXT_RCV_PSN, remote.its_psn.get())
            .set(qpc::MIN_RNR_NAK, RNR_DELAY)
            .set(qpc::LOG_RRA_MAX, capabilities.log_reads_served)
            .set(qpc::RRE, self.serves.is_some_and(|rights| rights != Rights::Write))
            .set(qpc::RWE, self.serves.is_some_and(|rights| rights != Rights::Read))
            .path(ads::VHCA_PORT_NUM, port::NUMBER)
            .path(ads::RLID, remote.address.lid);
        if port.routed {
            context.path(ads::GRH, true).path(ads::HOP_LIMIT, 1u8);
            let gid = ads::RGID_RIP.within(qpc::PRIMARY_ADDRESS_PATH);
            gid.of_mut(&mut context.0).copy_from_slice(&remote.address.gid);
        }
        self.transition(opcode::INIT2RTR_QP, optional::RRE | optional::RWE, &context)?;

        let mut context = Context::clone(&self.common);
        context
            .set(qpc::NEXT_SEND_PSN, remote.our_psn.get())
            .set(qpc::LOG_SRA_MAX, capabilities.log_reads_issued.min(remote.log_reads_served))
            .set(qpc::RETRY_COUNT, RETRIES)
            .set(qpc::RNR_RETRY, RNR_RETRY_FOR_EVER)
            .path(ads::ACK_TIMEOUT, self.log_ack_timeout);
        self.transition(opcode::RTR2RTS_QP, 0, &context)
    }

    /// The three forward transitions have one layout.
    pub(super) fn transition(
        &self,
        opcode: u16,
        optional: u32,
        context: &Context,
    ) -> Result<(), Error> {
        let command = Command::new(opcode, rst2init_qp_in::BYTES)
            .with(rst2init_qp_in::QPN, self.number())
            .with(init2rtr_qp_in::OPT_PARAM_MASK, optional)
            .with_bytes(rst2init_qp_in::QPC, &context.0);
        self.object.nic.execute(command).map(drop)
    }

    /// Fails the queue pair, and waits for the NIC to return any shared buffer
    /// that it was filling. Destroying it outright would lose that buffer.
    fn return_shared_buffer(&self) -> Result<(), Error> {
        let nic = &self.object.nic;
        let drawing = || nic.firmware().notices.drawing_buffers.contains(&self.number());
        if !drawing() {
            return Ok(());
        }
        nic.execute(Command::short(any_state_to::ERR_QP).with(qp_2err_in::QPN, self.number()))?;
        let mut patience = Patience::new(&**nic.device(), LAST_WQE_LIMIT);
        while nic.serve().map(|()| drawing())? {
            if !patience.wait(&**nic.device()) {
                return Err(Error::Timeout {
                    what: "draining a queue pair",
                    limit: LAST_WQE_LIMIT,
                });
            }
        }
        Ok(())
    }

    /// Ends the queue pair's DMA and completions. Those already written can
    /// still be retired, but nothing more may be posted.
    pub fn destroy(&mut self) {
        if !self.object.exists() {
            return;
        }
        if let Err(error) = self.return_shared_buffer() {
            log::debug!("queue pair {:#x} may keep a receive buffer: {error}", self.number());
        }
        self.object.nic.firmware().notices.drawing_buffers.remove(&self.number());
        self.object.destroy();
    }
}

impl<D: Device, T> Drop for QueuePair<D, T> {
    fn drop(&mut self) {
        self.destroy();
    }
}
