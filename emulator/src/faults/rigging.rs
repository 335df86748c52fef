//! What only tests and fuzzers ask of a NIC: to lie, and to count from just below a wrap.

use std::collections::HashMap;

use tagwire_hal::Access;
use tagwire_ring::codes::opcode;
use tagwire_ring::counter::{EntryCounter, WorkCounter};
use tagwire_ring::ifc::{create_cq_out, create_eq_out, create_qp_out, create_rmp_out};

use crate::host::{Memory, ReportRing};
use crate::nic::Nic;
use crate::transport::Buffers;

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

type Change = Box<dyn FnMut(Report, &mut [u8]) + Send>;

pub(super) struct Tamperer {
    change: Change,
    /// How far each ring had come before the last step.
    positions: HashMap<(Report, u32), EntryCounter>,
}

impl Nic {
    pub(crate) fn set_tamperer(&mut self, change: Change) {
        self.faults().tamperer = Some(Tamperer { change, positions: HashMap::new() });
    }

    pub(crate) fn tamper(&mut self, report: Report, bytes: &mut [u8]) {
        if let Some(tamperer) = self.faults.as_mut().and_then(|faults| faults.tamperer.as_mut()) {
            (tamperer.change)(report, bytes);
        }
    }

    /// Takes a step, and rewrites what it reported before the host can look.
    pub(crate) fn step_and_tamper(&mut self, rng: &mut fastrand::Rng) -> bool {
        let progress = self.step(rng);
        if progress {
            self.tamper_with_rings();
        }
        progress
    }

    fn tamper_with_rings(&mut self) {
        let Some(tamperer) = self.faults.as_mut().and_then(|faults| faults.tamperer.as_mut())
        else {
            return;
        };
        let (host, before) = (&self.transport.host, std::mem::take(&mut tamperer.positions));
        let cqs = host.cqs.iter().map(|(cqn, cq)| ((Report::Completion, cqn), &cq.reports));
        let eqs = host.eqs.iter().map(|(eqn, eq)| ((Report::Event, eqn), &eq.reports));
        for (name, ring) in cqs.chain(eqs) {
            let start = before.get(&name).copied().unwrap_or(ring.produced);
            for position in (0..ring.produced.since(start)).map(|step| start.plus(step)) {
                rewrite(ring, &host.memory, position, |bytes| (tamperer.change)(name.0, bytes));
            }
            tamperer.positions.insert(name, ring.produced);
        }
    }

    /// Sets the counters of an object that a command has just created to [`crate::Config::origin`].
    pub(crate) fn count_from_origin(&mut self, code: u16, reply: &[u8]) -> Option<()> {
        let (origin, transport) = (self.config.origin, &mut self.transport);
        let (work, entry) = (WorkCounter::new(origin), EntryCounter::new(origin));
        match code {
            opcode::CREATE_EQ => {
                let ring =
                    &mut transport.host.eqs.get_mut(create_eq_out::EQ_NUMBER.get32(reply))?;
                (ring.reports.produced, ring.reports.consumed) = (entry, entry);
            }
            opcode::CREATE_CQ => {
                let ring = &mut transport.host.cqs.get_mut(create_cq_out::CQN.get32(reply))?;
                (ring.reports.produced, ring.reports.consumed) = (entry, entry);
            }
            // Both replies have their number in one place.
            opcode::CREATE_RMP | opcode::CREATE_XRQ => {
                let queue = transport.shared_queues.get_mut(create_rmp_out::RMPN.get32(reply))?;
                (queue.buffers.taken, queue.buffers.posted) = (work, work);
                let list = queue.list.as_mut()?;
                (list.delivered, list.handled) = (origin as u16, origin as u16);
            }
            opcode::CREATE_QP => {
                let qp = self.qps.get_mut(create_qp_out::QPN.get32(reply))?;
                (qp.send.announced, qp.send.next, qp.send.finished) = (work, work, origin);
                if let Buffers::Own(queue) = &mut qp.buffers {
                    (queue.taken, queue.posted) = (work, work);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn rewrite(ring: &ReportRing, memory: &Memory, at: EntryCounter, change: impl FnOnce(&mut [u8])) {
    if let Ok(place) = ring.ring.entry(memory, ring.offset(at), 64, Access::ReadWrite) {
        let mut entry: [u8; 64] = place.load(0);
        change(&mut entry);
        place.store(0, &entry);
    }
}
