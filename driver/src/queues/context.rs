//! The commands that create a queue pair and take it through its states.
//!
//! Each gets the fields of the context that Linux gives it, and no others.

use tagwire_hal::{Device, DmaRing};
use tagwire_ring::Field;
use tagwire_ring::codes::{atomic_mode, opcode, optional, qp, rq_type};
use tagwire_ring::counter::Psn;
use tagwire_ring::ifc::{ads, create_qp_in, init2rtr_qp_in, qpc, rst2init_qp_in};
use tagwire_ring::wqe::BLOCK;

use super::CompletionQueue;
use crate::firmware::Command;
use crate::path::{Addressing, RETRIES};
use crate::{Destination, Nic, Rights, port};

/// A peer without buffers is slow, not dead.
const RNR_RETRY_FOR_EVER: u8 = 7;
/// The code for 0.08 ms.
const RNR_DELAY: u8 = 6;
/// Ask for an acknowledgement at least every 256 packets, as Linux does.
const LOG_ACK_INTERVAL: u8 = 8;
const NO_USER_INDEX: u32 = 0xff_ffff;
/// The base-2 logarithm of the longest datagram.
const LOG_MAX_DATAGRAM: u8 = 12;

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

/// Where a queue pair's receive buffers come from, which also settles its service.
#[derive(Clone, Copy)]
pub(super) enum Receives {
    /// A reliable one that takes no messages.
    Nothing,
    /// A reliable one on a shared queue. With `rendezvous`, the NIC uses its send side for that.
    Shared { queue: u32, rendezvous: bool },
    /// An unreliable one, with a ring of its own.
    Datagrams { qkey: u32, buffers: u32 },
    /// One that has no peer, and only changes keys.
    NoPeer,
}

/// What a queue pair's commands are made from.
pub(super) struct QpContext {
    receives: Receives,
    domain: u32,
    /// What the peer may do with remote keys.
    serves: Option<Rights>,
    cqn: u32,
    log_ack_timeout: u8,
    mtu: u8,
    addressing: Addressing,
}

impl QpContext {
    pub(super) fn new(
        cq: &CompletionQueue<impl Device>,
        receives: Receives,
        domain: u32,
        serves: Option<Rights>,
    ) -> Self {
        let (cqn, log_ack_timeout) = (cq.number(), cq.path().log_ack_timeout());
        let (mtu, addressing) = (cq.path().port().mtu, cq.path().addressing());
        Self { receives, domain, serves, cqn, log_ack_timeout, mtu, addressing }
    }

    pub(super) fn receives(&self) -> Receives {
        self.receives
    }

    pub(super) fn create<D: Device>(
        &self,
        nic: &Nic<D>,
        memory: &DmaRing<D, BLOCK>,
        blocks: u32,
    ) -> Command {
        let mut fields = self.for_any_command();
        match self.receives {
            Receives::Nothing => fields.set(qpc::RQ_TYPE, rq_type::ZERO_LEN_RQ),
            Receives::NoPeer => fields
                .set(qpc::RQ_TYPE, rq_type::ZERO_LEN_RQ)
                .set(qpc::PD, 0u8)
                .set(qpc::LATENCY_SENSITIVE, true)
                .set(qpc::FRE, true),
            Receives::Shared { queue, rendezvous } => {
                if rendezvous {
                    fields.set(qpc::OFFLOAD_TYPE, qp::OFFLOAD_TYPE_RNDV);
                }
                // Its send queue opens windows.
                fields.set(qpc::FRE, blocks > 0);
                fields.set(qpc::RQ_TYPE, rq_type::SRQ_RQ).set(qpc::SRQN_RMPN_XRQN, queue)
            }
            Receives::Datagrams { buffers, .. } => fields
                .set(qpc::RQ_TYPE, rq_type::NON_ZERO_RQ)
                .set(qpc::LOG_RQ_SIZE, buffers.ilog2()),
        };
        fields
            .set(qpc::UAR_PAGE, nic.resources.uar)
            .set(qpc::USER_INDEX, NO_USER_INDEX)
            .set(qpc::TS_FORMAT, nic.capabilities().clock_format)
            .set(qpc::NO_SQ, blocks == 0)
            .set(qpc::LOG_SQ_SIZE, blocks.checked_ilog2().unwrap_or(0))
            .set(qpc::DBR_ADDR, memory.record_iova());
        Command::new(opcode::CREATE_QP, create_qp_in::BYTES)
            .with_bytes(create_qp_in::QPC, &fields.0)
            .with_ring(create_qp_in::PAS, memory.memory(), memory.size())
    }

    /// From reset to init. [`with_pkey_index`] completes it.
    pub(super) fn initialise(&self, doorbell_record: u64) -> Command {
        let mut fields = self.for_transition();
        fields.path(ads::VHCA_PORT_NUM, port::NUMBER).set(qpc::RWE, self.serves_writes());
        if let Receives::Datagrams { qkey, .. } = self.receives {
            fields.set(qpc::Q_KEY, qkey).set(qpc::DBR_ADDR, doorbell_record);
        }
        fields.transition(opcode::RST2INIT_QP, 0)
    }

    /// Takes a reliable queue pair to ready to receive, and then to ready to send. `qpn` is its
    /// number, or 0 if it has none yet, and serves only to spread connections over a network.
    pub(super) fn connect(
        &self,
        nic: &Nic<impl Device>,
        qpn: u32,
        remote: &Remote,
    ) -> [Command; 2] {
        let capabilities = nic.capabilities();
        let mut receive = self.for_transition();
        receive
            .set(qpc::MTU, remote.mtu.clamp(qp::MTU_256_BYTES, self.mtu))
            .set(qpc::LOG_MSG_MAX, capabilities.max_message.ilog2())
            .set(qpc::REMOTE_QPN, remote.qpn)
            .set(qpc::NEXT_RCV_PSN, remote.its_psn.get())
            .set(qpc::MIN_RNR_NAK, RNR_DELAY)
            .set(qpc::LOG_RRA_MAX, capabilities.log_reads_served)
            .set(qpc::RRE, self.serves.is_some_and(|rights| rights != Rights::Write))
            .set(qpc::RWE, self.serves_writes())
            .path(ads::VHCA_PORT_NUM, port::NUMBER);
        if self.serves == Some(Rights::ReadWrite) && capabilities.atomics.is_some() {
            receive.set(qpc::RAE, true).set(qpc::ATOMIC_MODE, atomic_mode::MODE_8B);
        }
        let path = qpc::PRIMARY_ADDRESS_PATH.of_mut(&mut receive.0);
        self.addressing.write_path(path, remote.address, [qpn, remote.qpn]);
        let mut send = self.for_transition();
        send.set(qpc::NEXT_SEND_PSN, remote.our_psn.get())
            .set(qpc::LOG_SRA_MAX, capabilities.log_reads_issued.min(remote.log_reads_served))
            .set(qpc::RETRY_COUNT, RETRIES)
            .set(qpc::RNR_RETRY, RNR_RETRY_FOR_EVER)
            .path(ads::ACK_TIMEOUT, self.log_ack_timeout);
        [
            receive.transition(opcode::INIT2RTR_QP, optional::RRE | optional::RWE | optional::RAE),
            send.transition(opcode::RTR2RTS_QP, 0),
        ]
    }

    /// The same two transitions for a queue pair that has no peer to be told of.
    pub(super) fn start_unconnected(&self) -> [Command; 2] {
        [opcode::INIT2RTR_QP, opcode::RTR2RTS_QP].map(|to| self.for_transition().transition(to, 0))
    }

    fn serves_writes(&self) -> bool {
        self.serves.is_some_and(|rights| rights != Rights::Read)
    }

    fn service(&self) -> u8 {
        match self.receives {
            Receives::Nothing | Receives::Shared { .. } => qp::ST_RC,
            Receives::Datagrams { .. } => qp::ST_UD,
            Receives::NoPeer => qp::ST_REG_UMR,
        }
    }

    fn for_any_command(&self) -> Fields {
        let mut fields = Fields([0; qpc::BYTES]);
        fields
            .set(qpc::ST, self.service())
            .set(qpc::PM_STATE, qp::PM_STATE_MIGRATED)
            .set(qpc::PD, self.domain)
            .set(qpc::CQN_SND, self.cqn)
            .set(qpc::CQN_RCV, self.cqn);
        fields
    }

    fn for_transition(&self) -> Fields {
        let mut fields = self.for_any_command();
        fields.set(qpc::LOG_ACK_REQ_FREQ, LOG_ACK_INTERVAL);
        if self.service() != qp::ST_RC {
            fields.set(qpc::MTU, qp::MTU_4K_BYTES).set(qpc::LOG_MSG_MAX, LOG_MAX_DATAGRAM);
        }
        if matches!(self.receives, Receives::NoPeer) {
            fields.set(qpc::CQN_RCV, 0u8);
        }
        fields
    }
}

/// Completes the command of [`QpContext::initialise`].
pub(super) fn with_pkey_index(command: Command, index: u16) -> Command {
    let path = qpc::PRIMARY_ADDRESS_PATH.within(rst2init_qp_in::QPC);
    command.with(ads::PKEY_INDEX.within(path), index)
}

/// A context, as firmware reads it.
struct Fields([u8; qpc::BYTES]);

impl Fields {
    fn set(&mut self, field: Field, value: impl Into<u64>) -> &mut Self {
        field.set(&mut self.0, value);
        self
    }

    fn path(&mut self, field: Field, value: impl Into<u64>) -> &mut Self {
        self.set(field.within(qpc::PRIMARY_ADDRESS_PATH), value)
    }

    /// The three forward transitions have one layout. The number is filled in once it is known.
    fn transition(&self, opcode: u16, optional: u32) -> Command {
        Command::new(opcode, rst2init_qp_in::BYTES)
            .with(init2rtr_qp_in::OPT_PARAM_MASK, optional)
            .with_bytes(rst2init_qp_in::QPC, &self.0)
    }
}
