//! The links that come to a port: those that it polls, and those that are parked behind its bell.

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use super::sweep::Sweep;
use super::{FEW, MANY};
use crate::link::Ended;
use crate::shared_memory::{BELL_BITS, BellPage, Channel, Closing, Consumer};

pub(super) struct RxLinks {
    polled: Vec<Consumer>,
    /// A place for every link, by its number. It is empty while the link is polled.
    parked: Slab<Option<Consumer>>,
    bell: BellPage,
    sweep: Sweep,
}

impl RxLinks {
    pub(super) fn new(bell: BellPage) -> Self {
        Self { polled: Vec::new(), parked: Slab::new(), bell, sweep: Sweep::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.parked.len()
    }

    #[inline]
    pub(super) fn polled(&self) -> &[Consumer] {
        &self.polled
    }

    #[inline]
    pub(super) fn polled_mut(&mut self) -> &mut [Consumer] {
        &mut self.polled
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Consumer> {
        self.polled.iter().chain(self.parked.iter().filter_map(|(_, link)| link.as_ref()))
    }

    pub(super) fn insert(&mut self, channel: Channel, lid: u16) {
        let number = self.parked.insert(None);
        self.polled.push(Consumer::new(channel, lid, number as u32));
        self.sweep.add(number, self.len());
    }

    /// Takes out a polled link. The last one takes its index.
    pub(super) fn remove(&mut self, index: usize) -> Consumer {
        let link = self.polled.swap_remove(index);
        self.parked.remove(link.number() as usize);
        link
    }

    /// Polls the links that the bell has rung for from now on. Says whether there were any.
    #[inline]
    pub(super) fn answer_bell(&mut self) -> bool {
        self.bell.bell().has_rung() && self.unpark_rung()
    }

    #[cold]
    fn unpark_rung(&mut self) -> bool {
        if self.polled.len() > MANY {
            self.park();
        }
        let Self { polled, parked, bell, .. } = self;
        let before = polled.len();
        bell.bell().take(|bit| {
            for number in (bit as usize..parked.capacity()).step_by(BELL_BITS as usize) {
                polled.extend(parked.get_mut(number).and_then(Option::take));
            }
        });
        polled.iter_mut().take(MANY).skip(before).for_each(Consumer::resume_polling);
        polled.len() > before
    }

    fn park(&mut self) {
        for link in self.polled.extract_if(.., |link| link.can_be_parked()) {
            let number = link.number() as usize;
            self.parked[number] = Some(link);
        }
    }

    pub(super) fn unpark_all(&mut self) {
        self.polled.extend(self.parked.iter_mut().filter_map(|(_, link)| link.take()));
    }

    /// Drops the polled links whose producers have left, once they are empty.
    pub(super) fn remove_ended(&mut self, ended: &mut VecDeque<Ended>) {
        for index in (0..self.polled.len()).rev() {
            if let Some(how) = self.polled[index].end() {
                let link = self.remove(index);
                ended.extend((how == Closing::Broken).then_some(Ended::Incoming(link.lid())));
                // If garbage said that the producer has left, it would otherwise wait for ever.
                link.close(None);
            }
        }
    }

    /// One round: it goes on with the sweep, drops what has ended, and parks what is quiet.
    pub(super) fn tend(&mut self, now: Duration, ended: &mut VecDeque<Ended>) {
        let due = self.sweep.advance(now);
        for link in self.polled.iter_mut().filter(|link| due.contains(&(link.number() as usize))) {
            // A busy link is spared the system call.
            if !link.has_moved() {
                link.check();
            }
        }
        for number in due {
            let needy = self.parked.get_mut(number).and_then(|link| link.take_if(Consumer::check));
            self.polled.extend(needy);
        }
        self.remove_ended(ended);
        if self.len() > FEW {
            self.polled.iter_mut().enumerate().for_each(|(at, link)| link.end_round(at >= MANY));
            self.park();
        } else {
            self.polled.iter_mut().for_each(Consumer::resume_polling);
        }
    }

    /// Asks the producers to wake us, or not. Says whether any link was told something new.
    pub(super) fn set_asleep(&mut self, asleep: bool) -> bool {
        // It comes first, so that a producer which finds a flag up also finds this.
        self.bell.bell().set_asleep(asleep);
        self.polled.iter_mut().fold(false, |any, link| any | link.set_asleep(asleep))
    }
}
