//! Faults of packets and of the link. They act where packets arrive.

use std::time::Duration;

use tagwire_ring::codes::port_change;
use tagwire_ring::eqe::Event;

use super::{Condition, Fault, OF_THE_DEVICE};
use crate::nic::Nic;
use crate::transport::State;
use crate::wire::{Header, Kind, LinkState, Verdict};

enum Treatment {
    Deliver,
    Hold,
    Answer(Verdict),
}

impl Nic {
    /// Takes the place of [`Nic::receive`].
    #[cold]
    pub(crate) fn receive_under_faults(&mut self, link: usize, budget: usize) -> bool {
        for taken in 0..budget {
            let next = self.port.incoming[link].peek();
            let next = next.map(|next| next.map(|packet| (packet.from_lid, packet.header)));
            let treatment = match next {
                Ok(Some((lid, header))) => self.treat(lid, &header),
                Ok(None) => return taken > 0,
                Err(_) => Treatment::Deliver,
            };
            match treatment {
                Treatment::Hold => return taken > 0,
                Treatment::Answer(verdict) => {
                    self.port.incoming[link].pass(verdict);
                    self.port.incoming[link].report();
                }
                Treatment::Deliver => {
                    let (faults, links) = (self.faults.take(), self.port.incoming.len());
                    self.receive(link, 1);
                    self.faults = faults;
                    if self.port.incoming.len() != links {
                        break;
                    }
                }
            }
        }
        true
    }

    fn treat(&mut self, lid: u16, header: &Header) -> Treatment {
        let now = self.transport.clock.now();
        // No request waits on these, so the wire cannot have them sent again.
        let is_answer = matches!(header.kind, Kind::ReadData | Kind::ReadAborted);
        match self.port.state() {
            LinkState::Up => {}
            LinkState::Down if is_answer => return Treatment::Hold,
            LinkState::Down | LinkState::Severed => return Treatment::Answer(Verdict::Dropped),
        }
        let late = &mut self.faults().late;
        if let Some(position) = late.iter().position(|late| late.0 == lid) {
            if now < late[position].1 {
                return Treatment::Hold;
            }
            late.swap_remove(position);
            return Treatment::Deliver;
        }
        for fault in OF_THE_DEVICE {
            if self.suffers(fault) {
                self.faults().due.push(fault);
                self.wake_at(now);
            }
        }
        if !self.faults().due.is_empty() {
            self.hold(lid, now + Duration::from_micros(1))
        } else if self.suffers(Fault::Loss) {
            match is_answer {
                true => {
                    let retry = self.qps.get(header.to_qpn).map(|qp| qp.settings.ack_timeout());
                    self.hold(lid, now + retry.unwrap_or_default())
                }
                false => Treatment::Answer(Verdict::Dropped),
            }
        } else if header.kind == Kind::Send
            && header.first
            && (self.suffers(Fault::NotReady) || self.aborts_receive(header.to_qpn))
        {
            let qp = self.qps.get(header.to_qpn);
            Treatment::Answer(
                qp.map_or(Verdict::Dropped, |qp| Verdict::NotReady(qp.settings.rnr_delay)),
            )
        } else if self.suffers(Fault::Delay) {
            let longest = self.config.faults.length(Fault::Delay).as_nanos() as u64;
            let delay = Duration::from_nanos(self.faults().rng.u64(..=longest));
            self.hold(lid, now + delay)
        } else {
            Treatment::Deliver
        }
    }

    fn aborts_receive(&mut self, qpn: u32) -> bool {
        self.suffers(Fault::Abort)
            && self.qps.get_mut(qpn).is_some_and(|qp| self.transport.abort_receive(qp))
    }

    /// How long the least patient queue pair goes on retrying, if any retries.
    fn retry_span(&self) -> Option<Duration> {
        let senders = self.qps.iter().filter(|(_, qp)| qp.state == State::ReadyToSend);
        let timed = senders.map(|(_, qp)| qp.settings).filter(|it| it.log_ack_timeout > 0);
        timed.map(|it| it.ack_timeout() * (u32::from(it.retries) + 1)).min()
    }

    fn hold(&mut self, lid: u16, until: Duration) -> Treatment {
        self.faults().late.push((lid, until));
        self.wake_at(until);
        Treatment::Hold
    }

    pub(super) fn begin_outage(&mut self) {
        let (now, length) =
            (self.transport.clock.now(), self.config.faults.length(Fault::LinkDown));
        if self.port.state() == LinkState::Up {
            let patience = self.retry_span().unwrap_or(2 * length);
            self.faults().outage = Some((now + patience, now + length));
            self.port.set_state(LinkState::Down);
            self.transport.host.raise(Event::Port(port_change::DOWN));
            self.wake_at(now + length.min(patience));
            self.wake_at(now + length);
        }
    }

    /// Fails the connections that an outage has outlasted, and ends it when its time is up.
    pub(super) fn follow_outage(&mut self) {
        let (now, outage) = (self.transport.clock.now(), self.faults().outage);
        if let Some((given_up, end)) = outage {
            if now.min(end) >= given_up && self.port.state() == LinkState::Down {
                self.sever();
            }
            if now < end {
                return;
            }
            self.faults().outage = None;
            self.transport.host.raise(Event::Port(port_change::ACTIVE));
        }
        if self.condition() == Condition::Working {
            self.port.set_state(LinkState::Up);
        }
    }

    /// Packets for the old LID reach nobody, and no queue pair listens to those from the new one.
    pub(super) fn renumber(&mut self) {
        let state = self.port.state();
        self.sever();
        match self.port.renumber() {
            Ok(()) => drop(self.transport.host.raise(Event::Port(port_change::LID))),
            Err(error) => log::warn!("could not take another LID: {error}"),
        }
        self.port.set_state(state);
    }

    /// Ends every link. What was under way on one fails at both its ends.
    pub(super) fn sever(&mut self) {
        self.port.set_state(LinkState::Severed);
        (0..self.port.outgoing_bound).for_each(|link| self.lose_link(link));
        (0..self.port.incoming.len()).rev().for_each(|link| self.port.drop_incoming(link));
        self.fail_readers();
    }
}
