//! Creating, resizing and destroying event queues and completion queues.

use tagwire_ring::codes::{event, modify_cq};
use tagwire_ring::ifc::{
    cqc, create_cq_in, create_cq_out, create_eq_in, create_eq_out, destroy_cq_in, destroy_eq_in,
    eqc, modify_cq_in,
};

use super::capabilities::{LOG_MAX_EQS, LOG_MAX_OBJECTS, LOG_MAX_REPORTS};
use super::placement::Place;
use super::reply::{
    Failure, Reply, at_least, below_limit, clear, created, done, emulated, known, modifier,
    parameter, unused,
};
use super::resources::Resources;
use crate::host::{Cq, EntryRing, Eq, LOG_ENTRY, VECTORS};
use crate::table::Parent;

pub(super) fn create_eq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    at_least(input, create_eq_in::BYTES)?;
    let context = create_eq_in::EQ_CONTEXT_ENTRY.of(input);
    let (log_entries, vector) = (eqc::LOG_EQ_SIZE.get32(context), eqc::INTR.get32(context));
    parameter(
        log_entries <= LOG_MAX_REPORTS && vector < VECTORS,
        "its size or vector is too large",
    )?;
    let ring = nic.umems.ring(input, &Place::of_eq(), 1 << (log_entries + LOG_ENTRY))?;
    let uar = nic.handles.known_uar(eqc::UAR_PAGE, context)?;
    let entries = EntryRing::new(ring, 1 << log_entries, LOG_ENTRY, uar, nic.config.origin);
    let subscribed = create_eq_in::EVENT_BITMASK.entries(input).next().unwrap_or(0);
    let is_offered = nic.config.lists_events || subscribed >> event::XRQ_ERROR & 1 == 0;
    parameter(is_offered, "it subscribes to an event that the capabilities do not list")?;
    let eqs = nic.host.eqs_mut();
    below_limit(eqs.len(), LOG_MAX_EQS)?;
    created(create_eq_out::EQ_NUMBER, eqs.insert(Eq::new(entries, vector, subscribed)))
}

pub(super) fn destroy_eq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let (eqn, host) = (destroy_eq_in::EQ_NUMBER.get32(input), &mut *nic.host);
    unused(host.cqs().any(|cq| cq.eqn() == eqn))?;
    known(host.eqs_mut().remove(eqn), "the event queue does not exist")?;
    done()
}

pub(super) fn create_cq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let context = create_cq_in::CQ_CONTEXT.of(input);
    let entries = completion_ring(nic, input, nic.handles.known_uar(cqc::UAR_PAGE, context)?)?;
    let plain = clear(context, &[cqc::CC, cqc::CQE_COMP_EN, cqc::CQ_PERIOD, cqc::CQ_MAX_COUNT]);
    emulated(plain, "collapsed, compressed or moderated completions")?;
    let eqn = cqc::C_EQN_OR_APU_ELEMENT.get32(context);
    known(nic.host.eqs().get(eqn), "its event queue does not exist")?;
    below_limit(nic.host.cqs().len(), LOG_MAX_OBJECTS)?;
    nic.make_room()?;
    let cq = Cq::new(entries, eqn, cqc::OI.is_set(context));
    created(create_cq_out::CQN, nic.host.cqs_mut().insert(cq))
}

/// Creating and resizing describe the ring alike.
fn completion_ring(nic: &Resources<'_>, input: &[u8], uar: u32) -> Result<EntryRing, Failure> {
    at_least(input, create_cq_in::BYTES)?;
    let context = create_cq_in::CQ_CONTEXT.of(input);
    let (log_entries, wide) = (cqc::LOG_CQ_SIZE.get32(context), cqc::CQE_SZ.get32(context));
    parameter(log_entries <= LOG_MAX_REPORTS, "it is too large")?;
    emulated(wide <= 1, "padded completions")?;
    let ring = nic.umems.ring(input, &Place::of_cq(), 1 << (log_entries + LOG_ENTRY + wide))?;
    Ok(EntryRing::new(ring, 1 << log_entries, LOG_ENTRY + wide, uar, nic.config.origin))
}

pub(super) fn resize_cq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    emulated(modifier(input) == modify_cq::RESIZE_CQ, "moderated completions")?;
    let cqn = modify_cq_in::CQN.get32(input);
    let cq = known(nic.host.cqs().get(cqn), "the completion queue does not exist")?;
    let entries = completion_ring(nic, input, cq.ring().uar())?;
    parameter(nic.host.resize_cq(cqn, entries), "its completions would not fit")?;
    done()
}

pub(super) fn destroy_cq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let cqn = nic.known_cq(destroy_cq_in::CQN, input)?;
    unused(nic.transport.uses(Parent::Cq(cqn)))?;
    nic.host.cqs_mut().remove(cqn);
    nic.offer_spare_pages()
}
