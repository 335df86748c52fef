//! Firmware's appetite for host memory.
//!
//! The model keeps its state elsewhere, but it asks for pages as objects come
//! and go, holds a command until it has them, and writes to each, so that a
//! driver has to get all of that right.

use std::collections::BTreeSet;

use tagwire_hal::Access;
use tagwire_ring::PAGE;
use tagwire_ring::codes::{manage_pages, query_pages, status};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::{manage_pages_in, manage_pages_out, query_pages_out};

use super::{Failure, Reply, Stage, at_least, done, modifier, parameter, reply};
use crate::host::Tlb;
use crate::nic::Nic;

const BOOT: usize = 6;
const INIT: usize = 10;
const OBJECTS_PER_PAGE: usize = 4;
/// Pages are asked for this many at a time, and offered back when twice as many are spare.
const STEP: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Pages {
    iovas: BTreeSet<u64>,
    /// Whether an event is waiting for the driver's answer.
    asking: bool,
    /// Whether that answer was no.
    denied: bool,
}

impl Pages {
    pub(super) fn held(&self) -> usize {
        self.iovas.len()
    }

    pub(super) fn suffice_to_start(&self) -> bool {
        self.held() >= BOOT + INIT
    }
}

impl Nic {
    pub(super) fn objects_in_pages(&self) -> usize {
        let transport = &self.transport;
        self.qps.len()
            + transport.shared_queues.len()
            + transport.host.cqs.len()
            + transport.host.keys.len()
    }

    fn pages_needed(&self, more_objects: usize) -> usize {
        match self.firmware.stage {
            Stage::Running => {
                BOOT + INIT + (self.objects_in_pages() + more_objects) / OBJECTS_PER_PAGE
            }
            _ => 0,
        }
    }

    /// Succeeds if there are pages for one more object.
    pub(super) fn make_room(&mut self) -> Result<(), Failure> {
        let denied = std::mem::take(&mut self.firmware.pages.denied);
        if self.firmware.pages.held() >= self.pages_needed(1) {
            Ok(())
        } else if !denied && self.ask(STEP as i32) {
            Err(Failure::NeedsPages)
        } else {
            Err(Failure::Denied(status::NO_RES_ERR))
        }
    }

    /// Ends a command that destroyed an object.
    pub(super) fn offer_spare_pages(&mut self) -> Reply {
        if self.firmware.pages.held() >= self.pages_needed(0) + 2 * STEP {
            self.ask(-(STEP as i32));
        }
        done()
    }

    /// Says whether an answer can be expected.
    fn ask(&mut self, count: i32) -> bool {
        let (asking, function) = (&mut self.firmware.pages.asking, self.config.function_id);
        *asking = *asking || self.transport.host.raise(Event::Pages { function, count });
        *asking
    }

    pub(super) fn query_pages(&mut self, input: &[u8]) -> Reply {
        let wanted = match modifier(input) {
            query_pages::BOOT_PAGES => BOOT,
            query_pages::INIT_PAGES => BOOT + INIT,
            _ => self.pages_needed(0),
        };
        let missing = wanted.saturating_sub(self.firmware.pages.held());
        let function = (query_pages_out::FUNCTION_ID, self.config.function_id.into());
        reply(query_pages_out::BYTES, &[function, (query_pages_out::NUM_PAGES, missing as u64)])
    }

    /// Any answer ends a request, even one that is refused. Commands that still lack pages ask again.
    pub(super) fn end_page_request(&mut self) {
        self.firmware.pages.asking = false;
        self.firmware.rung |= std::mem::take(&mut self.firmware.held);
    }

    pub(super) fn manage_pages(&mut self, input: &[u8], reply_room: usize) -> Reply {
        let count = manage_pages_in::INPUT_NUM_ENTRIES.get(input) as usize;
        self.end_page_request();
        let is_ours = manage_pages_in::FUNCTION_ID.get(input) == u64::from(self.config.function_id);
        parameter(is_ours, "it names another function than firmware did")?;
        match modifier(input) {
            manage_pages::ALLOCATION_SUCCESS => self.accept_pages(input, count),
            manage_pages::HCA_RETURN_PAGES => {
                self.return_pages(count.min(reply_room.saturating_sub(manage_pages_out::BYTES) / 8))
            }
            other => {
                parameter(other == manage_pages::ALLOCATION_FAIL, "its modifier is unknown")?;
                self.firmware.pages.denied = self.firmware.rung != 0;
                done()
            }
        }
    }

    fn accept_pages(&mut self, input: &[u8], count: usize) -> Reply {
        at_least(input, manage_pages_in::BYTES + 8 * count)?;
        for iova in manage_pages_in::PAS.entries(input).take(count) {
            parameter(
                iova.is_multiple_of(PAGE as u64) && self.scribble(iova),
                "a page is misaligned or not mapped",
            )?;
            parameter(self.firmware.pages.iovas.insert(iova), "a page is given twice")?;
        }
        done()
    }

    fn return_pages(&mut self, most: usize) -> Reply {
        let count = most.min(self.firmware.pages.held().saturating_sub(self.pages_needed(0)));
        let returned: Vec<u64> =
            (0..count).filter_map(|_| self.firmware.pages.iovas.pop_last()).collect();
        parameter(
            returned.iter().all(|&iova| self.scribble(iova)),
            "a page was unmapped while firmware had it",
        )?;
        let entries = (manage_pages_out::OUTPUT_NUM_ENTRIES, count as u64);
        let mut bytes = reply(manage_pages_out::BYTES + 8 * count, &[entries])?;
        manage_pages_out::PAS.set_entries(&mut bytes, returned);
        Ok(bytes)
    }

    /// Writes to a page, and says whether it could.
    fn scribble(&self, iova: u64) -> bool {
        let page = self.transport.host.memory.exact(&Tlb::default(), iova, PAGE, Access::ReadWrite);
        page.map(|page| page.store(0, &iova)).is_ok()
    }
}
