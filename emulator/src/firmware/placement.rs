//! Where a create command puts a ring: on a list of pages, or in a UMEM.

use std::sync::Arc;

use tagwire_ring::codes::{page_right, status};
use tagwire_ring::ifc::{
    cqc, create_cq_in, create_eq_in, create_qp_in, create_umem_in, create_umem_out,
    create_xrc_srq_in, destroy_umem_in, eqc, qpc, umem, unnamed, wq, xrc_srqc,
};
use tagwire_ring::{Field, PAGE_SHIFT};

use super::capabilities::LOG_MAX_OBJECTS;
use super::reply::{
    Failure, Reply, at_least, below_limit, created, done, known, parameter, unused,
};
use crate::table::Table;
use crate::translation::{Placement, Ring};

/// A UMEM: pages that later commands name by a number.
#[derive(Debug)]
struct Umem {
    pages: Vec<u64>,
    shift: u32,
    skip: u64,
}

impl Umem {
    /// The pages from the one that holds the byte at `offset`, and how far into it that is.
    fn pages_from(&self, offset: u64) -> (&[u64], usize) {
        let at = self.skip.saturating_add(offset);
        let pages = self.pages.get((at >> self.shift) as usize..).unwrap_or_default();
        (pages, (at % (1 << self.shift)) as usize)
    }
}

/// The fields of a command that place a ring.
pub(super) struct Place {
    /// Relative to 4 KiB.
    log_page_size: Field,
    /// In sixty-fourths of a page.
    page_offset: Field,
    pages: Field,
    record: Option<Field>,
    umems: Option<InUmems>,
}

struct InUmems {
    /// Whether the ring is in a region, which one, and at what offset.
    ring: [Field; 3],
    /// Whether the record is in one, and which. Its address is then an offset.
    record: [Field; 2],
}

impl Place {
    pub(super) fn of_eq() -> Self {
        let at = |field: Field| field.within(create_eq_in::EQ_CONTEXT_ENTRY);
        Self {
            log_page_size: at(eqc::LOG_PAGE_SIZE),
            page_offset: at(eqc::PAGE_OFFSET),
            pages: create_eq_in::PAS,
            record: None,
            umems: None,
        }
    }

    pub(super) fn of_cq() -> Self {
        let at = |field: Field| field.within(create_cq_in::CQ_CONTEXT);
        Self {
            log_page_size: at(cqc::LOG_PAGE_SIZE),
            page_offset: at(cqc::PAGE_OFFSET),
            pages: create_cq_in::PAS,
            record: Some(at(cqc::DBR_ADDR)),
            umems: Some(InUmems {
                ring: [create_cq_in::CQ_UMEM_VALID, unnamed::CQ_UMEM_ID, unnamed::CQ_UMEM_OFFSET],
                record: [cqc::DBR_UMEM_VALID, unnamed::CQC_DBR_UMEM_ID].map(at),
            }),
        }
    }

    pub(super) fn of_qp() -> Self {
        let at = |field: Field| field.within(create_qp_in::QPC);
        Self {
            log_page_size: at(qpc::LOG_PAGE_SIZE),
            page_offset: at(qpc::PAGE_OFFSET),
            pages: create_qp_in::PAS,
            record: Some(at(qpc::DBR_ADDR)),
            umems: Some(InUmems {
                ring: [
                    create_qp_in::WQ_UMEM_VALID,
                    create_qp_in::WQ_UMEM_ID,
                    create_qp_in::WQ_UMEM_OFFSET,
                ],
                record: [qpc::DBR_UMEM_VALID, unnamed::QPC_DBR_UMEM_ID].map(at),
            }),
        }
    }

    pub(super) fn of_work_queue(work_queue: Field) -> Self {
        let at = |field: Field| field.within(work_queue);
        Self {
            log_page_size: at(wq::LOG_WQ_PG_SZ),
            page_offset: at(wq::PAGE_OFFSET),
            pages: at(wq::PAS),
            record: Some(at(wq::DBR_ADDR)),
            umems: Some(InUmems {
                ring: [wq::WQ_UMEM_VALID, wq::WQ_UMEM_ID, wq::WQ_UMEM_OFFSET].map(at),
                record: [wq::DBR_UMEM_VALID, wq::DBR_UMEM_ID].map(at),
            }),
        }
    }

    pub(super) fn of_xrc_queue() -> Self {
        let at = |field: Field| field.within(create_xrc_srq_in::XRC_SRQ_CONTEXT_ENTRY);
        Self {
            log_page_size: at(xrc_srqc::LOG_PAGE_SIZE),
            page_offset: at(xrc_srqc::PAGE_OFFSET),
            pages: create_xrc_srq_in::PAS,
            record: Some(at(Field { width: 64, ..xrc_srqc::DB_RECORD_ADDR_H })),
            umems: None,
        }
    }
}

/// The UMEMs that the driver has created. Each ring that lies in one has a reference to it.
#[derive(Debug, Default)]
pub(super) struct Umems(Table<Arc<Umem>, 0x50>);

impl Umems {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The ring of `len` bytes that `input` places.
    pub(super) fn ring(&self, input: &[u8], place: &Place, len: usize) -> Result<Ring, Failure> {
        let shift = PAGE_SHIFT + place.log_page_size.get32(input);
        parameter(shift < 48, "its page size is out of range")?;
        let mut placement = Placement {
            pages: place.pages.entries(input).collect(),
            shift,
            skip: (place.page_offset.get(input) as usize) << (shift - 6),
            record: place.record.map_or(0, |record| record.get(input)),
            umems: Vec::new(),
        };
        if let Some(InUmems { ring: [valid, id, offset], record }) = place.umems {
            if let Some(region) = self.known([valid, id], input)? {
                let (pages, skip) = region.pages_from(offset.get(input));
                (placement.pages, placement.shift, placement.skip) =
                    (pages.to_vec(), region.shift, skip);
                placement.umems.push(region);
            }
            if let Some(region) = self.known(record, input)? {
                let (pages, skip) = region.pages_from(placement.record);
                parameter(!pages.is_empty(), "its doorbell record lies outside its region")?;
                placement.record = pages[0] + skip as u64;
                placement.umems.push(region);
            }
        }
        Ring::new(placement, len).map_err(|why| Failure::Wrong(status::BAD_PARAM_ERR, why))
    }

    fn known(&self, [valid, id]: [Field; 2], input: &[u8]) -> Result<Option<Arc<Umem>>, Failure> {
        let region = self.0.get(id.get32(input)).cloned();
        valid.is_set(input).then(|| known(region, "its region does not exist")).transpose()
    }

    pub(super) fn create(&mut self, input: &[u8]) -> Reply {
        let at = |field: Field| field.within(create_umem_in::UMEM);
        let count = at(umem::NUM_OF_MTT).get(input) as usize;
        at_least(input, count.saturating_mul(8).saturating_add(create_umem_in::BYTES))?;
        let shift = PAGE_SHIFT + at(umem::LOG_PAGE_SIZE).get32(input);
        let rights = page_right::READ | page_right::WRITE;
        let pages: Vec<u64> =
            at(umem::MTT).entries(input).take(count).map(|entry| entry & !rights).collect();
        parameter(
            pages.iter().all(|page| page.is_multiple_of(1 << shift)),
            "a page is misaligned",
        )?;
        below_limit(self.0.len(), LOG_MAX_OBJECTS)?;
        let region = Umem { pages, shift, skip: at(umem::PAGE_OFFSET).get(input) };
        created(create_umem_out::UMEM_ID, self.0.insert(Arc::new(region)))
    }

    pub(super) fn destroy(&mut self, input: &[u8]) -> Reply {
        let (number, umems) = (destroy_umem_in::UMEM_ID.get32(input), &mut self.0);
        unused(Arc::strong_count(known(umems.get(number), "the region does not exist")?) > 1)?;
        umems.remove(number);
        done()
    }
}
