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

use super::reply::{Failure, Reply, at_least, done, modifier, parameter, reply};
use crate::host::Host;
use crate::transport::Transport;

const BOOT: usize = 6;
const INIT: usize = 10;
const OBJECTS_PER_PAGE: usize = 4;
/// Pages are asked for this many at a time, and offered back when twice as many are spare.
const STEP: usize = 4;

/// How many objects there are of the kinds that firmware would keep in pages.
pub(super) fn objects_in_pages(host: &Host, transport: &Transport) -> usize {
    let queues = transport.qps().len() + transport.shared_queues().table().len();
    queues + host.cqs().len() + host.translation().keys().len()
}

/// The pages that running firmware needs for so many `objects`.
pub(super) fn needed(objects: usize) -> usize {
    BOOT + INIT + objects / OBJECTS_PER_PAGE
}

/// The pages that firmware holds.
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

    /// Succeeds if it has the pages that are `needed`, and otherwise asks for more.
    pub(super) fn require(
        &mut self,
        host: &mut Host,
        function: u16,
        needed: usize,
    ) -> Result<(), Failure> {
        let denied = std::mem::take(&mut self.denied);
        if self.held() >= needed {
            Ok(())
        } else if !denied && self.ask(host, function, STEP as i32) {
            Err(Failure::NeedsPages)
        } else {
            Err(Failure::Denied(status::NO_RES_ERR))
        }
    }

    pub(super) fn offer_spare(&mut self, host: &mut Host, function: u16, needed: usize) {
        if self.held() >= needed + 2 * STEP {
            self.ask(host, function, -(STEP as i32));
        }
    }

    /// Says whether an answer can be expected.
    fn ask(&mut self, host: &mut Host, function: u16, count: i32) -> bool {
        self.asking = self.asking || host.raise(Event::Pages { function, count });
        self.asking
    }

    pub(super) fn query(&self, function: u16, needed: usize, input: &[u8]) -> Reply {
        let wanted = match modifier(input) {
            query_pages::BOOT_PAGES => BOOT,
            query_pages::INIT_PAGES => BOOT + INIT,
            _ => needed,
        };
        let missing = (query_pages_out::NUM_PAGES, wanted.saturating_sub(self.held()) as u64);
        reply(query_pages_out::BYTES, &[(query_pages_out::FUNCTION_ID, function.into()), missing])
    }

    /// Any answer ends a request, even one that is refused.
    pub(super) fn end_request(&mut self) {
        self.asking = false;
    }

    /// Runs `MANAGE_PAGES`. A denial fails the next command that needs pages, if commands `wait`.
    pub(super) fn manage(
        &mut self,
        host: &Host,
        (function, needed, wait): (u16, usize, bool),
        input: &[u8],
        reply_room: usize,
    ) -> Reply {
        let count = manage_pages_in::INPUT_NUM_ENTRIES.get(input) as usize;
        let is_ours = manage_pages_in::FUNCTION_ID.get(input) == u64::from(function);
        parameter(is_ours, "it names another function than firmware did")?;
        match modifier(input) {
            manage_pages::ALLOCATION_SUCCESS => self.accept(host, input, count),
            manage_pages::HCA_RETURN_PAGES => {
                let fitting = reply_room.saturating_sub(manage_pages_out::BYTES) / 8;
                self.give_back(host, count.min(fitting).min(self.held().saturating_sub(needed)))
            }
            other => {
                parameter(other == manage_pages::ALLOCATION_FAIL, "its modifier is unknown")?;
                self.denied = wait;
                done()
            }
        }
    }

    fn accept(&mut self, host: &Host, input: &[u8], count: usize) -> Reply {
        at_least(input, manage_pages_in::BYTES + 8 * count)?;
        for iova in manage_pages_in::PAS.entries(input).take(count) {
            parameter(
                iova.is_multiple_of(PAGE as u64) && scribble(host, iova),
                "a page is misaligned or not mapped",
            )?;
            parameter(self.iovas.insert(iova), "a page is given twice")?;
        }
        done()
    }

    fn give_back(&mut self, host: &Host, count: usize) -> Reply {
        let returned: Vec<u64> = (0..count).filter_map(|_| self.iovas.pop_last()).collect();
        parameter(
            returned.iter().all(|&iova| scribble(host, iova)),
            "a page was unmapped while firmware had it",
        )?;
        let entries = (manage_pages_out::OUTPUT_NUM_ENTRIES, count as u64);
        let mut bytes = reply(manage_pages_out::BYTES + 8 * count, &[entries])?;
        manage_pages_out::PAS.set_entries(&mut bytes, returned);
        Ok(bytes)
    }
}

/// Writes to a page, and says whether it could.
fn scribble(host: &Host, iova: u64) -> bool {
    host.iommu().span(iova, PAGE, Access::ReadWrite).map(|page| page.store(0, &iova)).is_ok()
}
