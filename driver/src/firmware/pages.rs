//! Host memory that firmware keeps its own state in.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::codes::{manage_pages, opcode};
use tagwire_ring::ifc::{manage_pages_in, manage_pages_out};

use super::command::{Answer, Command};
use super::slot::CommandSlot;
use crate::Error;

/// Pages in one command.
const BATCH: usize = 1024;
/// 16 GiB. Firmware that asks for more has gone wrong.
const MAX_PAGES: usize = 1 << 22;
/// Firmware awaits the answer to a request, so this many at once means that it has gone wrong.
const MAX_REQUESTS: usize = 4096;

/// What is left to do of a request.
#[derive(Clone, Copy)]
enum Work {
    Give(usize),
    Take(usize),
    /// Say that the host has no pages to give.
    Deny,
}

struct Request {
    function: u16,
    work: Work,
    /// Whether firmware made it by an event. Otherwise bring-up or teardown waits for it.
    is_event: bool,
}

/// The pages, and the commands that move them.
///
/// Firmware may hold a command until it gets pages, so these commands have a slot of their own.
pub(super) struct Pages<D: Device> {
    device: Arc<D>,
    slot: CommandSlot<D>,
    memory: Vec<DmaBuffer<D>>,
    /// A command that gives pages names the last of these.
    spare: Vec<u64>,
    /// By firmware's number for the function that has them.
    lent: BTreeMap<u16, HashSet<u64>>,
    waiting: VecDeque<Request>,
    /// The request whose next batch is in the slot.
    running: Option<Request>,
    shortage: Option<tagwire_hal::Error>,
    /// Why a request of the driver's own failed.
    failure: Option<Error>,
}

impl<D: Device> Pages<D> {
    pub(super) fn new(device: &Arc<D>, slot: CommandSlot<D>) -> Self {
        Self {
            device: Arc::clone(device),
            slot,
            memory: Vec::new(),
            spare: Vec::new(),
            lent: BTreeMap::new(),
            waiting: VecDeque::new(),
            running: None,
            shortage: None,
            failure: None,
        }
    }

    /// Queues the answer to a page event. A negative `count` offers pages back.
    pub(super) fn on_event(&mut self, function: u16, count: i32) -> Result<(), Error> {
        if self.waiting.len() >= MAX_REQUESTS {
            return Err(Error::impossible("the number of requests for pages", MAX_REQUESTS as u64));
        }
        let pages = count.unsigned_abs() as usize;
        let work = if count < 0 { Work::Take(pages) } else { Work::Give(pages) };
        self.waiting.push_back(Request { function, work, is_event: true });
        Ok(())
    }

    /// Begins to give firmware `count` pages.
    pub(super) fn give(&mut self, function: u16, count: usize) {
        self.waiting.push_back(Request { function, work: Work::Give(count), is_event: false });
    }

    /// Begins to ask for every page back.
    pub(super) fn take_all(&mut self) {
        let all = |&function| Request { function, work: Work::Take(usize::MAX), is_event: false };
        self.waiting.extend(self.lent.keys().map(all));
    }

    /// What came of [`Self::give`] or [`Self::take_all`].
    pub(super) fn outcome(&mut self) -> Poll<Result<(), Error>> {
        if self.waiting.iter().chain(&self.running).any(|request| !request.is_event) {
            return Poll::Pending;
        }
        Poll::Ready(self.failure.take().map_or(Ok(()), Err))
    }

    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some() || !self.waiting.is_empty()
    }

    pub(super) fn count_lent(&self) -> usize {
        self.lent.values().map(HashSet::len).sum()
    }

    /// Why pages were denied, if any were since the last call.
    pub(super) fn take_shortage(&mut self) -> Option<tagwire_hal::Error> {
        self.shortage.take()
    }

    /// Takes the answer that has come and starts the next command, for as long as it can.
    /// An error is fatal to the NIC.
    pub(super) fn advance(&mut self, now: Duration) -> Result<(), Error> {
        loop {
            let (is_event, outcome) = if self.running.is_none() {
                let Some(request) = self.waiting.pop_front() else { return Ok(()) };
                (request.is_event, self.start(request))
            } else if let Some(answer) = self.slot.finish()?
                && let Some(request) = self.running.take()
            {
                (request.is_event, self.finish(request, answer))
            } else {
                return self.slot.check_deadline(now);
            };
            match outcome {
                Ok(()) => {}
                Err(error) if !is_event => self.failure = Some(error),
                // Firmware's needs can change before the answer comes. It asks again if it must.
                Err(error @ Error::Refused { .. }) => tagwire_hal::debug!("{error}"),
                Err(error) => return Err(error),
            }
        }
    }

    /// Starts the command for the next batch of `request`, if it has one.
    fn start(&mut self, mut request: Request) -> Result<(), Error> {
        let function = request.function;
        match &mut request.work {
            Work::Give(count) => match self.allocate(*count) {
                Err(Error::Host(cause)) if request.is_event => {
                    (self.shortage, request.work) = (Some(cause), Work::Deny);
                }
                other => other?,
            },
            Work::Take(count) => {
                *count = self.lent.get(&function).map_or(0, HashSet::len).min(*count);
            }
            Work::Deny => {}
        }
        self.slot.start(match request.work {
            Work::Give(0) | Work::Take(0) => return Ok(()),
            Work::Give(count) => {
                let batch = &self.spare[self.spare.len() - count.min(BATCH)..];
                manage(function, manage_pages::ALLOCATION_SUCCESS, batch.len())
                    .with_list(manage_pages_in::PAS, batch.iter().copied())
            }
            Work::Take(count) => manage(function, manage_pages::HCA_RETURN_PAGES, count.min(BATCH))
                .reply(manage_pages_out::BYTES + 8 * count.min(BATCH)),
            Work::Deny => manage(function, manage_pages::ALLOCATION_FAIL, 0),
        })?;
        self.running = Some(request);
        Ok(())
    }

    /// Records the batch that has moved, and puts the rest of `request` first in line.
    fn finish(&mut self, request: Request, answer: Answer) -> Result<(), Error> {
        let reply = answer?;
        let work = match request.work {
            Work::Give(count) => {
                let batch = self.spare.drain(self.spare.len() - count.min(BATCH)..);
                self.lent.entry(request.function).or_default().extend(batch);
                Work::Give(count.saturating_sub(BATCH))
            }
            Work::Take(count) => match self.reclaim(request.function, count.min(BATCH), &reply)? {
                0 => return Ok(()),
                returned => Work::Take(count - returned),
            },
            Work::Deny => return Ok(()),
        };
        self.waiting.push_front(Request { work, ..request });
        Ok(())
    }

    /// Makes sure that `count` pages are spare.
    fn allocate(&mut self, count: usize) -> Result<(), Error> {
        if self.count_lent() + count > MAX_PAGES {
            return Err(Error::impossible("the number of pages that firmware wants", count as u64));
        }
        let missing = count.saturating_sub(self.spare.len());
        if missing > 0 {
            let buffer = DmaBuffer::new(&self.device, missing * PAGE)?;
            self.spare.extend((0..missing).map(|page| buffer.iova() + (page * PAGE) as u64));
            self.memory.push(buffer);
        }
        Ok(())
    }

    /// Makes the pages in `reply` spare, and says how many they are.
    fn reclaim(&mut self, function: u16, asked: usize, reply: &[u8]) -> Result<usize, Error> {
        let returned = manage_pages_out::OUTPUT_NUM_ENTRIES.get32(reply) as usize;
        if returned > asked {
            return Err(Error::impossible("the number of pages returned", returned as u64));
        }
        for page in manage_pages_out::PAS.entries(reply).take(returned) {
            if !self.lent.entry(function).or_default().remove(&page) {
                return Err(Error::impossible("a returned page", page));
            }
            self.spare.push(page);
        }
        Ok(returned)
    }
}

fn manage(function: u16, modifier: u16, count: usize) -> Command {
    Command::short(opcode::MANAGE_PAGES)
        .modifier(modifier)
        .with(manage_pages_in::FUNCTION_ID, function)
        .with(manage_pages_in::INPUT_NUM_ENTRIES, count as u64)
}
