//! What peers have done to counted regions. A NIC gives the target no completion, so the
//! initiator tells it.

use crate::counter::RegionCounters;
use crate::engine::completions::Completions;
use crate::{Counter, Key};

#[derive(Default)]
pub(crate) struct RemoteCounts {
    regions: RegionCounters,
    reads: Counter,
    writes: Counter,
}

impl RemoteCounts {
    pub(super) fn new(regions: RegionCounters) -> Self {
        Self { regions, ..Self::default() }
    }

    pub(crate) fn reads(&self) -> Counter {
        self.reads.clone()
    }

    pub(crate) fn writes(&self) -> Counter {
        self.writes.clone()
    }

    /// The region may have been revoked since, and the access then counts only for the endpoint.
    pub(crate) fn count(
        &self,
        completions: &mut Completions,
        key: Key,
        fetches: bool,
        changes: bool,
    ) {
        let region = changes.then(|| self.regions.get(key)).flatten();
        for counter in region.iter().chain([if fetches { &self.reads } else { &self.writes }]) {
            let mut wakers = counter.increment();
            if !wakers.is_empty() {
                completions.defer().wake(wakers.drain());
            }
        }
        // This may be the last use of a counter, and so of a waker that came just now.
        if let Some(region) = region {
            completions.defer().drop_later(region);
        }
    }
}
