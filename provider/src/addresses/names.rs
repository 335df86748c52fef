//! The entries of an address vector that were inserted as `HOST:PORT`, by their numbers.

use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use tagwire::{Address, HostPort, Lookup};

use crate::errno::{Errno, Result};
use crate::sys::*;

/// Past this many, the senders that were probed for are forgotten, and cost a probe again.
const MAX_STRANGERS: usize = 4096;
/// A server that is up answers within this, and some programs do not try their first call again.
const FIRST_WAIT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Names {
    all: HashMap<u32, HostPort>,
    /// Each has a lookup from its first use on. One that failed stays, and gives its error again.
    unresolved: HashMap<u32, Option<Lookup>>,
    /// Single attempts under way, which look for an unknown sender behind the unresolved names.
    probes: HashMap<u32, Lookup>,
    /// Their probes kept a reader waiting once, and are not waited for again.
    slow: HashSet<u32>,
    /// The senders for which every unresolved name has been probed.
    strangers: HashSet<Address>,
}

impl Names {
    pub fn name(&self, number: u32) -> Option<HostPort> {
        self.all.get(&number).copied()
    }

    pub fn insert(&mut self, number: u32, name: HostPort) {
        self.all.insert(number, name);
        self.unresolved.insert(number, None);
        self.strangers.clear();
    }

    pub fn remove(&mut self, number: u32) {
        self.all.remove(&number);
        self.end_lookups(number);
    }

    fn end_lookups(&mut self, number: u32) {
        self.unresolved.remove(&number);
        self.probes.remove(&number);
        self.slow.remove(&number);
    }

    /// The address behind an unresolved name, which is then resolved.
    pub fn resolve(&mut self, number: u32, timeout: Option<Duration>) -> Result<Address> {
        let lookup = self.unresolved.entry(number).or_default();
        let patience = if lookup.is_none() { FIRST_WAIT } else { Duration::ZERO };
        let lookup = lookup.get_or_insert_with(|| Lookup::start(self.all[&number], timeout));
        let address = lookup.wait(patience).ok_or(Errno(FI_EAGAIN))??;
        self.end_lookups(number);
        Ok(address)
    }

    /// Asks every unresolved name, the first time that `sender` is seen. It listened before it
    /// sent, so one attempt is enough. Gives the names that probes have resolved since the last call.
    pub fn probe(&mut self, sender: &Address) -> Vec<(u32, Address)> {
        let mut resolved = Vec::new();
        self.probes.retain(|&number, probe| {
            let outcome = probe.outcome();
            resolved.extend(outcome.iter().flatten().map(|&address| (number, address)));
            outcome.is_none()
        });
        resolved.iter().for_each(|&(number, _)| self.end_lookups(number));

        if !self.unresolved.is_empty() && !self.strangers.contains(sender) {
            if self.strangers.len() == MAX_STRANGERS {
                self.strangers.clear();
            }
            self.strangers.insert(*sender);
            for &number in self.unresolved.keys() {
                if !(self.slow.contains(&number) && self.probes.contains_key(&number)) {
                    self.probes.insert(number, Lookup::once(self.all[&number]));
                }
            }
        }
        resolved
    }

    pub fn awaits_probe(&self) -> bool {
        self.probes.keys().any(|number| !self.slow.contains(number))
    }

    pub fn stop_waiting(&mut self) {
        self.slow.extend(self.probes.keys());
    }
}
