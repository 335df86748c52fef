//! Creating queue pairs, and their transitions.

use std::collections::VecDeque;

use tagwire_ring::Field;
use tagwire_ring::codes::{optional, qp as code, rq_type, status, syndrome, timestamp};
use tagwire_ring::counter::Psn;
use tagwire_ring::ifc::{
    ads, create_qp_in, create_qp_out, destroy_qp_in, init2rtr_qp_in, qp_2err_in, qpc,
    rst2init_qp_in,
};
use tagwire_ring::wqe::{BLOCK, SEGMENT};

use super::capabilities::{
    LOG_MAX_MESSAGE, LOG_MAX_OBJECTS, LOG_MAX_READS, LOG_MAX_WORK, MAX_RECEIVE_STRIDE,
};
use super::objects::{below_limit, known, ring};
use super::port::PORT;
use super::{Failure, Reply, at_least, created, done, parameter, require};
use crate::host::Accessor;
use crate::nic::Nic;
use crate::table::Table;
use crate::transport::{Buffers, Qp, ReceiveQueue, SendQueue, Settings, Source, State};

const MISSING: &str = "the queue pair does not exist";

fn path(field: Field, context: &[u8]) -> u64 {
    field.within(qpc::PRIMARY_ADDRESS_PATH).get(context)
}

/// The queue pair that a transition names, if it is in the state `from`, and the context given.
fn transition<'a>(
    qps: &'a mut Table<Qp, 0x100>,
    input: &'a [u8],
    from: State,
) -> Result<(&'a mut Qp, &'a [u8]), Failure> {
    at_least(input, rst2init_qp_in::BYTES)?;
    let qp = known(qps.get_mut(rst2init_qp_in::QPN.get32(input)), MISSING)?;
    require(qp.state == from, status::BAD_QP_STATE_ERR, "the queue pair is in another state")?;
    Ok((qp, rst2init_qp_in::QPC.of(input)))
}

impl Nic {
    pub(super) fn create_qp(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_qp_in::BYTES)?;
        let context = create_qp_in::QPC.of(input);
        let byte = |field: Field| field.get(context) as u8;
        parameter(
            matches!(byte(qpc::ST), code::ST_RC | code::ST_UD),
            "only RC and UD are emulated",
        )?;
        parameter(
            byte(qpc::PM_STATE) == code::PM_STATE_MIGRATED,
            "path migration is not emulated",
        )?;
        parameter(byte(qpc::TS_FORMAT) <= timestamp::DEFAULT, "the NIC has no real-time clock")?;
        let domain = self.known_domain(qpc::PD, context)?;
        let (buffers, source) = self.work_queues(input, domain)?;

        let serves_rendezvous = byte(qpc::OFFLOAD_TYPE) == code::OFFLOAD_TYPE_RNDV;
        if serves_rendezvous {
            let Buffers::Shared(number) = buffers else {
                return Err(Failure::Wrong(
                    status::BAD_PARAM_ERR,
                    "rendezvous offload needs an XRQ",
                ));
            };
            let tagged =
                self.transport.shared_queues.get(number).is_some_and(|queue| queue.list.is_some());
            parameter(
                tagged && qpc::NO_SQ.is_set(context),
                "rendezvous offload needs an XRQ and no send queue",
            )?;
        }
        let qp = Qp {
            number: self.qps.next_number(),
            datagram: byte(qpc::ST) == code::ST_UD,
            state: State::Reset,
            uar: self.known_uar(qpc::UAR_PAGE, context)?,
            send_cq: self.known_cq(qpc::CQN_SND, context)?,
            receive_cq: self.known_cq(qpc::CQN_RCV, context)?,
            serves_rendezvous,
            accessor: Accessor::new(domain),
            settings: Settings::default(),
            send: SendQueue::new(source),
            link: None,
            epoch: self.transport.new_epoch(),
            scheduled: false,
            backing_off: false,
            retries_used: 0,
            buffers,
            expected: Psn::default(),
            landing: None,
            responses: VecDeque::new(),
        };
        below_limit(self.qps.len(), LOG_MAX_OBJECTS)?;
        self.make_room()?;
        created(create_qp_out::QPN, self.qps.insert(qp))
    }

    /// The receive ring comes first in a queue pair's pages, and the send ring follows.
    fn work_queues(&self, input: &[u8], domain: u32) -> Result<(Buffers, Source), Failure> {
        let context = create_qp_in::QPC.of(input);
        let (log_entries, log_blocks) =
            (qpc::LOG_RQ_SIZE.get32(context), qpc::LOG_SQ_SIZE.get32(context));
        let stride = SEGMENT << qpc::LOG_RQ_STRIDE.get(context);
        parameter(log_entries.max(log_blocks) <= LOG_MAX_WORK, "a ring is too long")?;
        parameter(stride <= MAX_RECEIVE_STRIDE as usize, "its receive stride is too large")?;
        let kind = qpc::RQ_TYPE.get(context) as u8;
        let start = if kind == rq_type::NON_ZERO_RQ { stride << log_entries } else { 0 };
        let blocks = if qpc::NO_SQ.is_set(context) { 0 } else { 1 << log_blocks };
        parameter(blocks == 0 || start.is_multiple_of(BLOCK), "its send ring is misaligned")?;

        let (paging, pages) =
            ([qpc::LOG_PAGE_SIZE, qpc::PAGE_OFFSET], create_qp_in::PAS.entries(input));
        let ring = ring(
            context,
            paging,
            pages,
            qpc::DBR_ADDR.get(context),
            start + blocks as usize * BLOCK,
        )?;
        let buffers = match kind {
            rq_type::NON_ZERO_RQ => Buffers::Own(Box::new(ReceiveQueue::new(
                ring.clone(),
                1 << log_entries,
                stride,
                domain,
                false,
            ))),
            rq_type::ZERO_LEN_RQ => Buffers::None,
            rq_type::SRQ_RQ => {
                let number = qpc::SRQN_RMPN_XRQN.get32(context);
                known(
                    self.transport.shared_queues.get(number),
                    "its shared receive queue does not exist",
                )?;
                Buffers::Shared(number)
            }
            _ => {
                return Err(Failure::Wrong(
                    status::BAD_PARAM_ERR,
                    "its kind of receive queue is not emulated",
                ));
            }
        };
        Ok((
            buffers,
            if blocks == 0 {
                Source::Own(VecDeque::new())
            } else {
                Source::Host { ring, start, blocks }
            },
        ))
    }

    pub(super) fn initialise_qp(&mut self, input: &[u8]) -> Reply {
        let (qp, context) = transition(&mut self.qps, input, State::Reset)?;
        parameter(path(ads::VHCA_PORT_NUM, context) == PORT, "there is only port 1")?;
        parameter(path(ads::PKEY_INDEX, context) == 0, "there is only the default partition")?;
        qp.settings.qkey = qpc::Q_KEY.get32(context);
        qp.settings.allows_read = qpc::RRE.is_set(context);
        qp.settings.allows_write = qpc::RWE.is_set(context);
        qp.state = State::Initialised;
        done()
    }

    pub(super) fn make_qp_receive(&mut self, input: &[u8]) -> Reply {
        let (qp, context) = transition(&mut self.qps, input, State::Initialised)?;
        let (mtu, log_message) = (qpc::MTU.get(context) as u8, qpc::LOG_MSG_MAX.get32(context));
        parameter(
            (code::MTU_256_BYTES..=code::MTU_4K_BYTES).contains(&mtu),
            "its MTU is out of range",
        )?;
        parameter(log_message <= LOG_MAX_MESSAGE, "its longest message is too long")?;
        parameter(
            qpc::LOG_RRA_MAX.get32(context) <= LOG_MAX_READS,
            "it would serve too many READs",
        )?;
        if !qp.datagram {
            parameter(path(ads::RLID, context) != 0, "its path has no LID")?;
            let routed = path(ads::GRH, context) != 0 || !self.config.virtual_function;
            parameter(routed, "its path lacks the routing header that this port requires")?;
        }
        let given = init2rtr_qp_in::OPT_PARAM_MASK.get32(input);
        let right =
            |bit, field: Field, old| if given & bit != 0 { field.is_set(context) } else { old };
        qp.settings = Settings {
            allows_read: right(optional::RRE, qpc::RRE, qp.settings.allows_read),
            allows_write: right(optional::RWE, qpc::RWE, qp.settings.allows_write),
            remote_lid: path(ads::RLID, context) as u16,
            remote_qpn: qpc::REMOTE_QPN.get32(context),
            mtu: 128 << mtu,
            max_message: 1 << log_message,
            reads_served: 1 << qpc::LOG_RRA_MAX.get(context),
            rnr_delay: qpc::MIN_RNR_NAK.get(context) as u8,
            ..qp.settings
        };
        qp.expected = Psn::new(qpc::NEXT_RCV_PSN.get32(context));
        qp.state = State::ReadyToReceive;
        done()
    }

    pub(super) fn make_qp_send(&mut self, input: &[u8]) -> Reply {
        let (qp, context) = transition(&mut self.qps, input, State::ReadyToReceive)?;
        parameter(
            qpc::LOG_SRA_MAX.get32(context) <= LOG_MAX_READS,
            "it would issue too many READs",
        )?;
        qp.settings = Settings {
            reads_issued: 1 << qpc::LOG_SRA_MAX.get(context),
            log_ack_timeout: path(ads::ACK_TIMEOUT, context) as u8,
            retries: qpc::RETRY_COUNT.get(context) as u8,
            rnr_retries: qpc::RNR_RETRY.get(context) as u8,
            ..qp.settings
        };
        qp.send.psn = Psn::new(qpc::NEXT_SEND_PSN.get32(context));
        qp.state = State::ReadyToSend;
        self.transport.schedule(qp);
        done()
    }

    pub(super) fn fail_qp(&mut self, input: &[u8]) -> Reply {
        // A card would have heard the acknowledgements that are waiting.
        self.collect_verdicts(qp_2err_in::QPN.get32(input));
        let qp = known(self.qps.get_mut(qp_2err_in::QPN.get32(input)), MISSING)?;
        self.transport.fail(qp, syndrome::WR_FLUSH_ERR);
        done()
    }

    pub(super) fn destroy_qp(&mut self, input: &[u8]) -> Reply {
        known(self.remove_qp(destroy_qp_in::QPN.get32(input)), MISSING)?;
        self.offer_spare_pages()
    }
}
