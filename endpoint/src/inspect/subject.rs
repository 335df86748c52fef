//! What is needed to look at an endpoint, by one who does not own it.

use std::sync::Arc;
use std::time::Duration;

use super::{Snapshot, TagField};
use crate::domain::Domain;
use crate::engine::{AddressTable, Options};
use crate::host::Host;
use crate::{Address, Stats};

pub(crate) struct Subject {
    /// One for each named context.
    domains: Vec<Arc<Domain>>,
    addresses: Arc<AddressTable>,
    rank: Option<u32>,
    budget_bytes: usize,
    tag_fields: Vec<TagField>,
}

impl Subject {
    pub(crate) fn new(
        domains: Vec<Arc<Domain>>,
        addresses: Arc<AddressTable>,
        options: &Options,
        tag_fields: Vec<TagField>,
    ) -> Self {
        let Options { rank, unexpected_budget: budget_bytes, .. } = *options;
        Self { domains, addresses, rank, budget_bytes, tag_fields }
    }

    pub(crate) fn domains(&self) -> &[Arc<Domain>] {
        &self.domains
    }

    pub(crate) fn host(&self) -> &Arc<Host> {
        self.domains[0].host()
    }

    pub(crate) fn address(&self) -> Address {
        self.addresses.own()
    }

    pub(super) fn rank(&self) -> Option<u32> {
        self.rank
    }

    /// Waits for each lock in turn to be seen free, and says whether all were by the `deadline`.
    pub(super) fn becomes_free(&self, deadline: Duration) -> bool {
        self.domains.iter().all(|domain| {
            // A thread that polls is outside for only a few nanoseconds at a time.
            while !(0..1000).any(|_| domain.seems_free()) {
                if tagwire_hal::running_time() >= deadline {
                    return false;
                }
                std::thread::sleep(Duration::from_micros(200));
            }
            true
        })
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot {
            address: self.address().to_string(),
            rank: self.rank,
            device: self.host().device.to_string(),
            tag_fields: self.tag_fields.clone(),
            quiet_seconds: u32::MAX.into(),
            budget_bytes: self.budget_bytes,
            ..Snapshot::default()
        };
        self.domains.iter().for_each(|domain| domain.describe(&mut snapshot));
        snapshot.counters = snapshot.counters.plus(self.shared_stats());
        snapshot
    }

    pub(crate) fn stats(&self) -> Stats {
        let each = self.domains.iter().map(|domain| domain.with(|engine| engine.stats()));
        each.fold(self.shared_stats(), Stats::plus)
    }

    /// The counters that belong to no one context.
    fn shared_stats(&self) -> Stats {
        Stats { peers: self.addresses.len() as u64, ..self.host().stats() }
    }
}
