//! Rewriting what a NIC tells its driver, which only tests and fuzzers ask for.

use std::collections::HashMap;

use tagwire_hal::Access;
use tagwire_ring::counter::EntryCounter;

use crate::host::Host;

/// Something that a NIC tells its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Report {
    /// An entry of a completion queue.
    Completion,
    /// An entry of an event queue.
    Event,
    /// A command's reply.
    Reply,
    /// A command's entry in the command queue, as it is handed back.
    CommandEntry,
    /// A register.
    Register,
}

pub(crate) type Change = Box<dyn FnMut(Report, &mut [u8]) + Send>;

pub(super) struct Tamperer {
    change: Change,
    /// How far each ring had come at the last look.
    positions: HashMap<(Report, u32), EntryCounter>,
}

impl Tamperer {
    pub(super) fn new(change: Change) -> Self {
        Self { change, positions: HashMap::new() }
    }

    pub(super) fn rewrite(&mut self, report: Report, bytes: &mut [u8]) {
        (self.change)(report, bytes);
    }

    /// Rewrites the completions and events that have been written since the last call.
    pub(super) fn rewrite_rings(&mut self, host: &Host) {
        let before = std::mem::take(&mut self.positions);
        let cqs = host.cqs().iter().map(|(cqn, cq)| ((Report::Completion, cqn), cq.ring()));
        let eqs = host.eqs().iter().map(|(eqn, eq)| ((Report::Event, eqn), eq.ring()));
        for (name, ring) in cqs.chain(eqs) {
            let start = before.get(&name).copied().unwrap_or(ring.produced());
            for position in (0..ring.produced().since(start)).map(|step| start.plus(step)) {
                if let Ok(place) = ring.entry(host.iommu(), position, Access::ReadWrite) {
                    let mut entry: [u8; 64] = place.load(0);
                    self.rewrite(name.0, &mut entry);
                    place.store(0, &entry);
                }
            }
            self.positions.insert(name, ring.produced());
        }
    }
}
