//! Host memory that firmware keeps its own state in.

use std::collections::{BTreeMap, HashSet};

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
    /// By firmware's number for the function that has them.
    lent: BTreeMap<u16, HashSet<u64>>,
}

impl<D: Device> PagePool<D> {
    pub(super) fn new() -> Self {
        Self { memory: Vec::new(), spare: Vec::new(), lent: BTreeMap::new() }
    }

    fn count_lent(&self) -> usize {
        self.lent.values().map(HashSet::len).sum()
    }
}

fn manage(function: u16, modifier: u16, count: usize) -> Command {
    Command::short(opcode::MANAGE_PAGES)
        .modifier(modifier)
        .with(manage_pages_in::FUNCTION_ID, function)
        .with(manage_pages_in::INPUT_NUM_ENTRIES, count as u64)
}

impl<D: Device> Firmware<D> {
    /// Gives firmware what it needs for one stage of bring-up.
    pub(super) fn give_startup_pages(&mut self, stage: u16) -> Result<(), Error> {
        let reply = self.execute(Command::short(opcode::QUERY_PAGES).modifier(stage))?;
        let wanted = query_pages_out::NUM_PAGES.get32(&reply).cast_signed();
        self.give_pages(
            query_pages_out::FUNCTION_ID.get(&reply) as u16,
            wanted.try_into().unwrap_or(0),
        )
    }

    /// Answers a page event.
    pub(super) fn serve_page_request(&mut self, function: u16, count: i32) -> Result<(), Error> {
        let pages = count.unsigned_abs() as usize;
        let answer = if count < 0 { Self::take_pages } else { Self::give_pages };
        let outcome = match answer(self, function, pages) {
            Err(Error::Host(cause)) => {
                self.page_shortage = Some(cause);
                self.run(Lane::Pages, manage(function, manage_pages::ALLOCATION_FAIL, 0)).map(drop)
            }
            other => other,
        };
        match outcome {
            // Firmware's needs can change before the answer comes. It asks again if it must.
            Err(error @ Error::Refused { .. }) => log::debug!("{error}"),
            other => other?,
        }
        Ok(())
    }

    fn give_pages(&mut self, function: u16, mut count: usize) -> Result<(), Error> {
        let pool = &mut self.pages;
        if pool.count_lent() + count > MAX_PAGES {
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
            let give = manage(function, manage_pages::ALLOCATION_SUCCESS, batch.len());
            let give = give.with_list(manage_pages_in::PAS, batch.iter().copied());
            self.run(Lane::Pages, give).inspect_err(|_| self.pages.spare.extend(&batch))?;
            count -= batch.len();
            self.pages.lent.entry(function).or_default().extend(batch);
        }
        Ok(())
    }

    /// Asks for every page back, and says whether firmware now has none.
    pub(super) fn take_all_pages(&mut self) -> Result<bool, Error> {
        let functions: Vec<u16> = self.pages.lent.keys().copied().collect();
        functions.into_iter().try_for_each(|function| self.take_pages(function, usize::MAX))?;
        Ok(self.pages.count_lent() == 0)
    }

    /// Asks for up to `count` of a function's pages back.
    fn take_pages(&mut self, function: u16, count: usize) -> Result<(), Error> {
        let mut count = count.min(self.pages.lent.get(&function).map_or(0, HashSet::len));
        while count > 0 {
            let asked = count.min(BATCH);
            let take = manage(function, manage_pages::HCA_RETURN_PAGES, asked);
            let reply = self.run(Lane::Pages, take.reply(manage_pages_out::BYTES + 8 * asked))?;
            let returned = manage_pages_out::OUTPUT_NUM_ENTRIES.get32(&reply) as usize;
            if returned > asked {
                return Err(Error::impossible("the number of pages returned", returned as u64));
            }
            for page in manage_pages_out::PAS.entries(&reply).take(returned) {
                if !self.pages.lent.entry(function).or_default().remove(&page) {
                    return Err(Error::impossible("a returned page", page));
                }
                self.pages.spare.push(page);
            }
            count = if returned == 0 { 0 } else { count - returned };
        }
        Ok(())
    }
}
