//! The links that leave a port: those whose acknowledgements it polls, and those that are parked.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;

use super::sweep::{CROWD, Sweep};
use super::{FEW, MANY};
use crate::link::{LinkId, LinkTx};
use crate::shared_memory::{BellPage, Producer};

/// How often the other end is asked after while it takes no packet, and how often a link that
/// could not be opened is tried again.
const RETRY: Duration = Duration::from_millis(20);

/// What a round has found a link to be, which the port acts on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Finding {
    Dead,
    /// It is quiet, and no queue pair is connected to its LID.
    Unneeded,
    /// It is a stand-in for one to this LID, which a queue pair waits for.
    Unopened(u16),
}

struct Record {
    /// The link, while it is parked.
    parked: Option<Producer>,
    is_open: bool,
    /// Its [`Producer::counts`] at the last round.
    counts: (u32, u32),
    /// The same, when the sweep last came by.
    swept: (u32, u32),
}

#[derive(Default)]
pub(super) struct TxLinks {
    /// The links that are not parked, by [`LinkId`].
    unparked: Vec<Option<Producer>>,
    /// Their names.
    polled: Vec<LinkId>,
    /// One for every link, by [`LinkId`].
    records: Slab<Record>,
    routes: HashMap<u16, LinkId>,
    sweep: Sweep,
    next_retry: Duration,
    /// Whether a link has joined the polled ones since [`TxLinks::set_asleep`].
    has_grown: bool,
}

impl TxLinks {
    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    #[inline]
    pub(super) fn polled(&self) -> &[LinkId] {
        &self.polled
    }

    pub(super) fn has_grown(&self) -> bool {
        self.has_grown
    }

    pub(super) fn ids(&self) -> Vec<LinkId> {
        self.records.iter().map(|(index, _)| LinkId(index as u32)).collect()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Producer> {
        self.records.iter().filter_map(|(index, _)| self.get(LinkId(index as u32)))
    }

    pub(super) fn find(&self, lid: u16) -> Option<LinkId> {
        self.routes.get(&lid).copied()
    }

    pub(super) fn find_if(&self, lid: u16, test: impl Fn(&Producer) -> bool) -> Option<LinkId> {
        self.find(lid).filter(|&link| self.get(link).is_some_and(test))
    }

    pub(super) fn get(&self, LinkId(index): LinkId) -> Option<&Producer> {
        let parked = self.records.get(index as usize)?.parked.as_ref();
        parked.or(self.unparked[index as usize].as_ref())
    }

    #[inline]
    pub(super) fn polled_mut(&mut self, link: LinkId) -> Option<&mut Producer> {
        self.unparked.get_mut(link.0 as usize)?.as_mut()
    }

    /// A link to send on, which is polled from now on.
    #[inline]
    pub(super) fn unparked(&mut self, link: LinkId) -> Option<&mut Producer> {
        if self.polled_mut(link).is_none() {
            return self.unpark(link);
        }
        self.polled_mut(link)
    }

    #[cold]
    fn unpark(&mut self, link: LinkId) -> Option<&mut Producer> {
        let producer = self.records.get_mut(link.0 as usize)?.parked.take()?;
        self.polled.push(link);
        self.has_grown = true;
        Some(self.unparked[link.0 as usize].insert(producer))
    }

    /// Adds a link, or a stand-in for one that could not be opened yet.
    pub(super) fn insert(&mut self, producer: Producer, is_open: bool) -> LinkId {
        let link = LinkId(self.records.vacant_key() as u32);
        self.routes.insert(producer.lid(), link);
        let record = Record { parked: Some(producer), is_open, counts: (0, 0), swept: (0, 0) };
        let index = self.records.insert(record);
        self.unparked.resize_with(self.unparked.len().max(index + 1), || None);
        self.sweep.add(index, self.len());
        self.unpark(link);
        link
    }

    /// Puts an open link in the place of its stand-in.
    pub(super) fn replace(&mut self, link: LinkId, producer: Producer) {
        if let Some(stand_in) = self.unparked(link) {
            *stand_in = producer;
            (self.records[link.0 as usize].is_open, self.has_grown) = (true, true);
        }
    }

    pub(super) fn remove(&mut self, link: LinkId) -> Option<Producer> {
        let producer = self.records.try_remove(link.0 as usize)?.parked.or_else(|| {
            // A link that was unparked to be closed is the last.
            let position = self.polled.iter().rposition(|&other| other == link)?;
            self.polled.swap_remove(position);
            self.unparked[link.0 as usize].take()
        })?;
        self.routes.remove(&producer.lid());
        Some(producer)
    }

    pub(super) fn take_answer(&mut self, lid: u16, bell: Option<BellPage>) {
        if let Some(producer) = self.find(lid).and_then(|link| self.unparked(link)) {
            producer.take_answer(bell);
        }
    }

    pub(super) fn set_up(&mut self, up: bool) {
        for (index, record) in &mut self.records {
            let producer = record.parked.as_mut().or(self.unparked[index].as_mut());
            producer.into_iter().for_each(|producer| producer.set_up(up && record.is_open));
        }
    }

    /// Asks the consumers to wake us, or not. Says whether any link was told something new.
    pub(super) fn set_asleep(&mut self, asleep: bool) -> bool {
        self.has_grown = false;
        let polled = self.polled.iter().filter_map(|link| self.unparked[link.0 as usize].as_ref());
        polled.fold(false, |any, link| any | link.set_asleep(asleep))
    }

    /// Parks the newest links as soon as all their packets have been answered.
    #[inline(never)]
    pub(super) fn thin_out(&mut self) {
        let park = |&mut LinkId(index): &mut LinkId| {
            let (record, place) =
                (&mut self.records[index as usize], &mut self.unparked[index as usize]);
            let Some(producer) = place.as_mut().filter(|_| record.is_open) else { return false };
            producer.request_ack();
            if producer.packets_in_flight() == 0 {
                producer.set_asleep(false);
                record.parked = place.take();
            }
            place.is_none()
        };
        self.polled.extract_if(MANY.., park).for_each(drop);
    }

    /// One round: it parks what is quiet, and goes on with the sweep. `is_used` says whether a
    /// queue pair is connected to a LID.
    pub(super) fn tend(
        &mut self,
        now: Duration,
        is_used: impl Fn(u16) -> bool,
    ) -> Vec<(LinkId, Finding)> {
        let (may_retry, mut findings) = (now >= self.next_retry, Vec::new());
        if may_retry {
            self.next_retry = now + RETRY;
        }
        let mut polled = std::mem::take(&mut self.polled);
        polled.retain(|&link| {
            findings.extend(self.review(link, may_retry, &is_used).map(|it| (link, it)));
            self.polled_mut(link).is_some()
        });
        self.polled = polled;
        for link in self.sweep.advance(now).map(|index| LinkId(index as u32)) {
            findings.extend(self.visit(link, &is_used).map(|it| (link, it)));
        }
        findings.sort_by_key(|(link, _)| link.0);
        findings.dedup_by_key(|(link, _)| *link);
        findings
    }

    /// Looks at a polled link, and parks it if it is quiet and nobody waits for an answer on it.
    fn review(
        &mut self,
        LinkId(index): LinkId,
        may_retry: bool,
        is_used: impl Fn(u16) -> bool,
    ) -> Option<Finding> {
        let may_park = self.len() > FEW;
        let (record, place) =
            (&mut self.records[index as usize], &mut self.unparked[index as usize]);
        let producer = place.as_mut()?;
        let (lid, counts) = (producer.lid(), producer.counts());
        if !record.is_open {
            let finding = if is_used(lid) { Finding::Unopened(lid) } else { Finding::Unneeded };
            return may_retry.then_some(finding);
        }
        if producer.is_closed() {
            return Some(Finding::Dead);
        }
        if std::mem::replace(&mut record.counts, counts) != counts {
            return None;
        }
        if producer.packets_in_flight() > 0 && is_used(lid) {
            // A signalled request has done this already. The others would keep the link polled.
            producer.request_ack();
            return (may_retry && producer.channel().has_lost_other_end()).then_some(Finding::Dead);
        }
        if may_park {
            producer.set_asleep(false);
            record.parked = place.take();
        }
        None
    }

    /// The sweep's look at a link.
    fn visit(&mut self, LinkId(index): LinkId, is_used: impl Fn(u16) -> bool) -> Option<Finding> {
        let is_crowded = self.len() > CROWD;
        let record = self.records.get_mut(index as usize).filter(|record| record.is_open)?;
        let is_parked = record.parked.is_some();
        let producer = record.parked.as_mut().or(self.unparked[index as usize].as_mut())?;
        let (sent, acked) = producer.counts();
        let (sent_before, acked_before) = std::mem::replace(&mut record.swept, (sent, acked));
        // A busy link is spared the system call.
        let is_busy = !is_parked && acked != acked_before;
        if producer.is_closed() || !is_busy && producer.channel().has_lost_other_end() {
            return Some(Finding::Dead);
        }
        if sent != sent_before || is_used(producer.lid()) {
            return None;
        }
        // A NIC that is stopped would otherwise be offered a new link with each datagram.
        let is_empty =
            producer.poll_acks(u32::MAX, drop).is_err() || producer.packets_in_flight() == 0;
        (is_empty || is_crowded).then_some(Finding::Unneeded)
    }
}
