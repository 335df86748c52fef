//! Creating, resizing and destroying event queues and completion queues.

use tagwire_ring::Field;
use tagwire_ring::codes::{event, modify_cq};
use tagwire_ring::ifc::{
    cqc, create_cq_in, create_cq_out, create_eq_in, create_eq_out, destroy_cq_in, destroy_eq_in,
    eqc, modify_cq_in, qpc,
};

use super::capabilities::{LOG_MAX_EQS, LOG_MAX_OBJECTS, LOG_MAX_REPORTS};
use super::placement::Place;
use super::{
    Failure, Reply, at_least, below_limit, clear, created, done, emulated, known, modifier,
    parameter, unused,
};
use crate::host::{Cq, Eq, LOG_REPORT, ReportRing, VECTORS};
use crate::nic::Nic;

impl Nic {
    pub(super) fn known_cq(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let cqn = field.get32(context);
        known(self.transport.host.cqs.get(cqn), "its completion queue does not exist").map(|_| cqn)
    }

    pub(super) fn create_eq(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_eq_in::BYTES)?;
        let context = create_eq_in::EQ_CONTEXT_ENTRY.of(input);
        let (log_entries, vector) = (eqc::LOG_EQ_SIZE.get32(context), eqc::INTR.get32(context));
        parameter(
            log_entries <= LOG_MAX_REPORTS && vector < VECTORS,
            "its size or vector is too large",
        )?;
        let ring = self.ring(input, &Place::of_eq(), 1 << (log_entries + LOG_REPORT))?;
        let uar = self.known_uar(eqc::UAR_PAGE, context)?;
        let reports = ReportRing::new(ring, 1 << log_entries, LOG_REPORT, uar);
        let subscribed = create_eq_in::EVENT_BITMASK.entries(input).next().unwrap_or(0);
        let is_offered = self.config.lists_events || subscribed >> event::XRQ_ERROR & 1 == 0;
        parameter(is_offered, "it subscribes to an event that the capabilities do not list")?;
        let eqs = &mut self.transport.host.eqs;
        below_limit(eqs.len(), LOG_MAX_EQS)?;
        created(create_eq_out::EQ_NUMBER, eqs.insert(Eq { reports, vector, subscribed }))
    }

    pub(super) fn destroy_eq(&mut self, input: &[u8]) -> Reply {
        let (eqn, host) = (destroy_eq_in::EQ_NUMBER.get32(input), &mut self.transport.host);
        unused(host.cqs.any(|cq| cq.eqn == eqn))?;
        known(host.eqs.remove(eqn), "the event queue does not exist")?;
        done()
    }

    pub(super) fn create_cq(&mut self, input: &[u8]) -> Reply {
        let context = create_cq_in::CQ_CONTEXT.of(input);
        let reports = self.completion_ring(input, self.known_uar(cqc::UAR_PAGE, context)?)?;
        let plain = clear(context, &[cqc::CC, cqc::CQE_COMP_EN, cqc::CQ_PERIOD, cqc::CQ_MAX_COUNT]);
        emulated(plain, "collapsed, compressed or moderated completions")?;
        let eqn = cqc::C_EQN_OR_APU_ELEMENT.get32(context);
        known(self.transport.host.eqs.get(eqn), "its event queue does not exist")?;
        below_limit(self.transport.host.cqs.len(), LOG_MAX_OBJECTS)?;
        self.make_room()?;
        let cq = Cq::new(reports, eqn, cqc::OI.is_set(context));
        created(create_cq_out::CQN, self.transport.host.cqs.insert(cq))
    }

    /// Creating and resizing describe the ring alike.
    fn completion_ring(&self, input: &[u8], uar: u32) -> Result<ReportRing, Failure> {
        at_least(input, create_cq_in::BYTES)?;
        let context = create_cq_in::CQ_CONTEXT.of(input);
        let (log_entries, wide) = (cqc::LOG_CQ_SIZE.get32(context), cqc::CQE_SZ.get32(context));
        parameter(log_entries <= LOG_MAX_REPORTS, "it is too large")?;
        emulated(wide <= 1, "padded completions")?;
        let ring = self.ring(input, &Place::of_cq(), 1 << (log_entries + LOG_REPORT + wide))?;
        Ok(ReportRing::new(ring, 1 << log_entries, LOG_REPORT + wide, uar))
    }

    pub(super) fn resize_cq(&mut self, input: &[u8]) -> Reply {
        emulated(modifier(input) == modify_cq::RESIZE_CQ, "moderated completions")?;
        let cqn = modify_cq_in::CQN.get32(input);
        let cq = known(self.transport.host.cqs.get(cqn), "the completion queue does not exist")?;
        let reports = self.completion_ring(input, cq.reports.uar)?;
        parameter(self.transport.host.resize_cq(cqn, reports), "its completions would not fit")?;
        done()
    }

    pub(super) fn destroy_cq(&mut self, input: &[u8]) -> Reply {
        let cqn = self.known_cq(destroy_cq_in::CQN, input)?;
        unused(self.qps.any(|qp| qp.send_cq == cqn || qpc::CQN_RCV.get32(&qp.context) == cqn))?;
        unused(
            self.transport
                .shared_queues
                .any(|queue| queue.inbox.is_some_and(|inbox| inbox.cqn == cqn)),
        )?;
        self.transport.host.cqs.remove(cqn);
        self.offer_spare_pages()
    }
}
