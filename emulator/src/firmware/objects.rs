//! Creating and destroying every object but queue pairs.

use tagwire_ring::codes::{access_mode, page_right, shared_queue, status};
use tagwire_ring::ifc::*;
use tagwire_ring::wqe::SEGMENT;
use tagwire_ring::{Field, PAGE, PAGE_SHIFT};

use super::capabilities::{
    LOG_MAX_EQS, LOG_MAX_OBJECTS, LOG_MAX_REPORTS, LOG_MAX_WORK, MAX_RECEIVE_STRIDE,
};
use super::{Failure, Reply, at_least, created, done, parameter, require};
use crate::host::{Cq, Eq, Key, PageTable, Placement, ReportRing, Ring, VECTORS};
use crate::nic::Nic;
use crate::registers::BAR_LEN;
use crate::transport::{ReceiveQueue, SharedQueue, TagList};

const REPORT: usize = 64;
const ANY_QP: u64 = 0xff_ffff;

pub(super) fn known<T>(object: Option<T>, otherwise: &'static str) -> Result<T, Failure> {
    object.ok_or(Failure::Wrong(status::BAD_RES_ERR, otherwise))
}

fn unused(in_use: bool) -> Result<(), Failure> {
    require(!in_use, status::BAD_RES_STATE_ERR, "another object still uses it")
}

pub(super) fn below_limit(count: usize, log_limit: u32) -> Result<(), Failure> {
    if count < 1 << log_limit { Ok(()) } else { Err(Failure::Denied(status::LIM_ERR)) }
}

/// The ring of `len` bytes that `context` places, by its page size and page offset, on `pages`.
pub(super) fn ring(
    context: &[u8],
    [log_page_size, page_offset]: [Field; 2],
    pages: impl Iterator<Item = u64>,
    record: u64,
    len: usize,
) -> Result<Ring, Failure> {
    let (log_page_size, page_offset) = (log_page_size.get32(context), page_offset.get32(context));
    Ring::new(Placement { pages, log_page_size, page_offset, record }, len)
        .map_err(|why| Failure::Wrong(status::BAD_PARAM_ERR, why))
}

impl Nic {
    pub(super) fn known_uar(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let uar = field.get32(context);
        known(self.firmware.uars.get(uar), "its UAR does not exist").map(|()| uar)
    }

    pub(super) fn known_domain(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let domain = field.get32(context);
        known(self.firmware.domains.get(domain), "its protection domain does not exist")
            .map(|()| domain)
    }

    pub(super) fn known_cq(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let cqn = field.get32(context);
        known(self.transport.host.cqs.get(cqn), "its completion queue does not exist").map(|_| cqn)
    }

    pub(super) fn allocate_uar(&mut self, _: &[u8]) -> Reply {
        below_limit(self.firmware.uars.next_number() as usize, (BAR_LEN / PAGE).ilog2())?;
        created(alloc_uar_out::UAR, self.firmware.uars.insert(()))
    }

    pub(super) fn free_uar(&mut self, input: &[u8]) -> Reply {
        let (uar, host) = (self.known_uar(dealloc_uar_in::UAR, input)?, &self.transport.host);
        unused(self.qps.any(|qp| qp.uar == uar) || host.cqs.any(|cq| cq.reports.uar == uar))?;
        unused(host.eqs.any(|eq| eq.reports.uar == uar))?;
        self.firmware.uars.remove(uar);
        done()
    }

    pub(super) fn allocate_domain(&mut self, _: &[u8]) -> Reply {
        below_limit(self.firmware.domains.len(), LOG_MAX_OBJECTS)?;
        created(alloc_pd_out::PD, self.firmware.domains.insert(()))
    }

    pub(super) fn free_domain(&mut self, input: &[u8]) -> Reply {
        let (domain, transport) = (self.known_domain(dealloc_pd_in::PD, input)?, &self.transport);
        unused(self.qps.any(|qp| qp.accessor.domain == domain))?;
        unused(transport.host.keys.any(|key| key.domain == domain))?;
        unused(transport.shared_queues.any(|queue| queue.buffers.accessor.domain == domain))?;
        self.firmware.domains.remove(domain);
        done()
    }

    pub(super) fn create_eq(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_eq_in::BYTES)?;
        let context = create_eq_in::EQ_CONTEXT_ENTRY.of(input);
        let (log_entries, vector) = (eqc::LOG_EQ_SIZE.get32(context), eqc::INTR.get32(context));
        parameter(
            log_entries <= LOG_MAX_REPORTS && vector < VECTORS,
            "its size or vector is too large",
        )?;
        let (paging, pages) =
            ([eqc::LOG_PAGE_SIZE, eqc::PAGE_OFFSET], create_eq_in::PAS.entries(input));
        let ring = ring(context, paging, pages, 0, REPORT << log_entries)?;
        let reports =
            ReportRing::new(ring, 1 << log_entries, self.known_uar(eqc::UAR_PAGE, context)?);
        let subscribed = create_eq_in::EVENT_BITMASK.entries(input).next().unwrap_or(0);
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
        at_least(input, create_cq_in::BYTES)?;
        let context = create_cq_in::CQ_CONTEXT.of(input);
        let (log_entries, eqn) =
            (cqc::LOG_CQ_SIZE.get32(context), cqc::C_EQN_OR_APU_ELEMENT.get32(context));
        parameter(log_entries <= LOG_MAX_REPORTS, "it is too large")?;
        let plain = !cqc::CQE_SZ.is_set(context) && !cqc::OI.is_set(context);
        parameter(plain, "128-byte entries and ignoring overruns are not emulated")?;
        known(self.transport.host.eqs.get(eqn), "its event queue does not exist")?;
        let (paging, pages) =
            ([cqc::LOG_PAGE_SIZE, cqc::PAGE_OFFSET], create_cq_in::PAS.entries(input));
        let ring = ring(context, paging, pages, cqc::DBR_ADDR.get(context), REPORT << log_entries)?;
        let reports =
            ReportRing::new(ring, 1 << log_entries, self.known_uar(cqc::UAR_PAGE, context)?);
        below_limit(self.transport.host.cqs.len(), LOG_MAX_OBJECTS)?;
        self.make_room()?;
        created(
            create_cq_out::CQN,
            self.transport.host.cqs.insert(Cq { reports, eqn, fired: None, requested: 0 }),
        )
    }

    pub(super) fn destroy_cq(&mut self, input: &[u8]) -> Reply {
        let cqn = self.known_cq(destroy_cq_in::CQN, input)?;
        unused(self.qps.any(|qp| qp.send_cq == cqn || qp.receive_cq == cqn))?;
        unused(
            self.transport
                .shared_queues
                .any(|queue| queue.list.as_ref().is_some_and(|list| list.cqn == cqn)),
        )?;
        self.transport.host.cqs.remove(cqn);
        self.offer_spare_pages()
    }

    pub(super) fn create_key(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_mkey_in::BYTES)?;
        let context = create_mkey_in::MEMORY_KEY_MKEY_ENTRY.of(input);
        let usable = !mkc::FREE.is_set(context)
            && mkc::QPN.get(context) == ANY_QP
            && mkc::LR.is_set(context);
        parameter(usable, "free keys, bound keys and keys without local read are not emulated")?;
        let mode =
            (mkc::ACCESS_MODE_4_2.get(context) << 2 | mkc::ACCESS_MODE_1_0.get(context)) as u8;
        let (start, len) = match mkc::LENGTH64.is_set(context) {
            true => (0, u64::MAX),
            false => (mkc::START_ADDR.get(context), mkc::LEN.get(context)),
        };
        parameter(start.checked_add(len).is_some(), "its range wraps")?;
        parameter(
            matches!(mode, access_mode::PA | access_mode::MTT),
            "its access mode is not emulated",
        )?;
        let key = Key {
            variant: mkc::MKEY_7_0.get(context) as u8,
            domain: self.known_domain(mkc::PD, context)?,
            rights: [mkc::LR, mkc::LW, mkc::RR, mkc::RW].map(|right| right.is_set(context)),
            start,
            len,
            table: (mode == access_mode::MTT).then(|| page_table(input, start, len)).transpose()?,
        };
        below_limit(self.transport.host.keys.len(), LOG_MAX_OBJECTS)?;
        self.make_room()?;
        created(create_mkey_out::MKEY_INDEX, self.transport.host.keys.insert(key))
    }

    pub(super) fn destroy_key(&mut self, input: &[u8]) -> Reply {
        known(
            self.transport.host.keys.remove(destroy_mkey_in::MKEY_INDEX.get32(input)),
            "the key does not exist",
        )?;
        self.offer_spare_pages()
    }

    pub(super) fn create_rmp(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_rmp_in::BYTES)?;
        let state = rmpc::STATE.within(create_rmp_in::CTX).get(input);
        parameter(state == u64::from(shared_queue::RMPC_STATE_RDY), "it is not created ready")?;
        created(
            create_rmp_out::RMPN,
            self.create_shared_queue(input, rmpc::WQ.within(create_rmp_in::CTX), None)?,
        )
    }

    pub(super) fn create_xrq(&mut self, input: &[u8]) -> Reply {
        require(self.config.tags > 0, status::BAD_OP_ERR, "the NIC has no XRQs")?;
        at_least(input, create_xrq_in::BYTES)?;
        let context = create_xrq_in::XRQ_CONTEXT.of(input);
        let tagged =
            xrqc::TOPOLOGY.get(context) == u64::from(shared_queue::XRQC_TOPOLOGY_TAG_MATCHING);
        parameter(tagged, "only the tag-matching topology is emulated")?;
        let topology = xrqc::TAG_MATCHING_TOPOLOGY_CONTEXT.of(context);
        let log_slots = tag_matching_topology_context::LOG_MATCHING_LIST_SZ.get32(topology);
        parameter((1..=self.config.log_list_slots()).contains(&log_slots), "its list is too long")?;
        if self.config.refuses_lists {
            return Err(Failure::Denied(status::NO_RES_ERR));
        }
        let rendezvous = xrqc::OFFLOAD.get(context) == u64::from(shared_queue::XRQC_OFFLOAD_RNDV);
        let list = TagList::new(
            self.known_cq(xrqc::CQN, context)?,
            1 << log_slots,
            rendezvous,
            self.config.race,
        );
        let work_queue = xrqc::WQ.within(create_xrq_in::XRQ_CONTEXT);
        created(create_xrq_out::XRQN, self.create_shared_queue(input, work_queue, Some(list))?)
    }

    fn create_shared_queue(
        &mut self,
        input: &[u8],
        work_queue: Field,
        list: Option<TagList>,
    ) -> Result<u32, Failure> {
        let context = work_queue.of(input);
        let linked = wq::WQ_TYPE.get(context) == u64::from(shared_queue::WQ_TYPE_LINKED_LIST);
        parameter(linked, "only linked lists are emulated")?;
        let (log_entries, stride) =
            (wq::LOG_WQ_SZ.get32(context), 1 << wq::LOG_WQ_STRIDE.get32(context));
        parameter((1..=LOG_MAX_WORK).contains(&log_entries), "its size is out of range")?;
        parameter(
            (2 * SEGMENT..=MAX_RECEIVE_STRIDE as usize).contains(&stride),
            "its stride is out of range",
        )?;
        let (paging, pages) =
            ([wq::LOG_WQ_PG_SZ, wq::PAGE_OFFSET], wq::PAS.within(work_queue).entries(input));
        let ring = ring(context, paging, pages, wq::DBR_ADDR.get(context), stride << log_entries)?;
        let buffers = ReceiveQueue::new(
            ring,
            1 << log_entries,
            stride,
            self.known_domain(wq::PD, context)?,
            true,
        );
        below_limit(self.transport.shared_queues.len(), LOG_MAX_OBJECTS)?;
        self.make_room()?;
        Ok(self.transport.shared_queues.insert(SharedQueue { buffers, list }))
    }

    pub(super) fn destroy_rmp(&mut self, input: &[u8]) -> Reply {
        self.destroy_shared_queue(destroy_rmp_in::RMPN.get32(input), false)
    }

    pub(super) fn destroy_xrq(&mut self, input: &[u8]) -> Reply {
        self.destroy_shared_queue(destroy_xrq_in::XRQN.get32(input), true)
    }

    fn destroy_shared_queue(&mut self, number: u32, tagged: bool) -> Reply {
        let queues = &mut self.transport.shared_queues;
        known(
            queues.get(number).filter(|queue| queue.list.is_some() == tagged),
            "the queue does not exist",
        )?;
        unused(self.qps.any(|qp| qp.shared_queue() == Some(number)))?;
        queues.remove(number);
        self.offer_spare_pages()
    }
}

fn page_table(input: &[u8], start: u64, len: u64) -> Result<PageTable, Failure> {
    let context = create_mkey_in::MEMORY_KEY_MKEY_ENTRY.of(input);
    let shift = mkc::LOG_PAGE_SIZE.get32(context);
    parameter((PAGE_SHIFT..32).contains(&shift), "its page size is out of range")?;
    let pages = (start + len).div_ceil(1 << shift) - (start >> shift);
    let given = 2 * create_mkey_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE.get(input);
    let room = 2 * mkc::TRANSLATIONS_OCTWORD_SIZE.get(context);
    parameter(pages <= given && given <= room, "its page table does not cover its range")?;
    at_least(input, create_mkey_in::BYTES + 8 * given as usize)?;
    let all_rights = page_right::READ | page_right::WRITE;
    let implied = if create_mkey_in::PG_ACCESS.is_set(input) { 0 } else { all_rights };
    let entries: Vec<u64> = create_mkey_in::KLM_PAS_MTT
        .entries(input)
        .take(pages as usize)
        .map(|entry| entry | implied)
        .collect();
    parameter(
        entries.iter().all(|entry| (entry & !all_rights).is_multiple_of(1 << shift)),
        "a page is misaligned",
    )?;
    Ok(PageTable { shift, entries })
}
