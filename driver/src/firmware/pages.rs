//! Host memory that firmware keeps its own state in.

use std::collections::HashSet;

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::codes::{manage_pages, opcode};
use tagwire_ring::ifc::{manage_pages_in, manage_pages_out, query_pages_out};

use super::{Command, Firmware, Lane};
use crate::Error;

/// Pages in one command.
const BATCH: usize = 1024;
/// 16 GiB. Firmware that asks for more has gone wrong.
const MAX_PAGES: usize = 1 << 22;

pub(super) struct PagePool<D: Device> {
    memory: Vec<DmaBuffer<D>>,
    spare: Vec<u64>,
    lent: HashSet<u64>,
}

impl<D: Device> PagePool<D> {
    pub(super) fn new() -> Self {
        Self { memory: Vec::new(), spare: Vec::new(), lent: HashSet::new() }
    }
}

fn manage(modifier: u16, count: usize) -> Command {
    Command::short(opcode::MANAGE_PAGES)
        .modifier(modifier)
        .with(manage_pages_in::INPUT_NUM_ENTRIES, count as u64)
}

impl<D: Device> Firmware<D> {
    /// Gives firmware what it needs for one stage of bring-up.
    pub(super) fn give_startup_pages(&mut self, stage: u16) -> Result<(), Error> {
        let reply = self.execute(Command::short(opcode::QUERY_PAGES).modifier(stage))?;
        let wanted = query_pages_out::NUM_PAGES.get32(&reply).cast_signed();
        self.give_pages(wanted.try_into().unwrap_or(0))
    }

    /// Answers a page event.
    pub(super) fn serve_page_request(&mut self, count: i32) -> Result<(), Error> {
        let pages = count.unsigned_abs() as usize;
        if count < 0 {
            return self.take_pages(pages).map(drop);
        }
        match self.give_pages(pages) {
            Err(Error::Host(cause)) => {
                self.page_shortage = Some(cause);
                self.run(Lane::Pages, manage(manage_pages::ALLOCATION_FAIL, 0)).map(drop)
            }
            other => other,
        }
    }

    fn give_pages(&mut self, mut count: usize) -> Result<(), Error> {
        let pool = &mut self.pages;
        if pool.lent.len() + count > MAX_PAGES {
            return Err(Error::impossible("the number of pages that firmware wants", count as u64));
        }
        let missing = count.saturating_sub(pool.spare.len());
        if missing > 0 {
            let buffer = DmaBuffer::new(&self.device, missing * PAGE)?;
            pool.spare.extend((0..missing).map(|page| buffer.iova() + (page * PAGE) as u64));
            pool.memory.push(buffer);
        }
        while count > 0 {
            let kept = self.pages.spare.len() - count.min(BATCH);
            let batch = self.pages.spare.split_off(kept);
            let give = manage(manage_pages::ALLOCATION_SUCCESS, batch.len());
            self.run(Lane::Pages, give.with_list(manage_pages_in::PAS, batch.iter().copied()))?;
            count -= batch.len();
            self.pages.lent.extend(batch);
        }
        Ok(())
    }

    /// Asks for up to `count` pages back, and says whether firmware now has none.
    pub(super) fn take_pages(&mut self, count: usize) -> Result<bool, Error> {
        let mut count = count.min(self.pages.lent.len());
        while count > 0 {
            let asked = count.min(BATCH);
            let take = manage(manage_pages::HCA_RETURN_PAGES, asked);
            let reply = self.run(Lane::Pages, take.reply(manage_pages_out::BYTES + 8 * asked))?;
            let returned = manage_pages_out::OUTPUT_NUM_ENTRIES.get32(&reply) as usize;
            if returned > asked {
                return Err(Error::impossible("the number of pages returned", returned as u64));
            }
            for page in manage_pages_out::PAS.entries(&reply).take(returned) {
                if !self.pages.lent.remove(&page) {
                    return Err(Error::impossible("a returned page", page));
                }
                self.pages.spare.push(page);
            }
            count = if returned == 0 { 0 } else { count - returned };
        }
        Ok(self.pages.lent.is_empty())
    }
}
