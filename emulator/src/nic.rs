//! One NIC, and the order in which it does its work.

use std::time::Duration;

use fastrand::Rng;
use tagwire_ring::codes::syndrome;
use tagwire_ring::wqe::Heading;

use crate::Config;
use crate::clock::Clock;
use crate::faults::Faults;
use crate::firmware::Firmware;
use crate::table::Table;
use crate::transport::{Note, Qp, Scratch, Sent, State, Transport, Turn};
use crate::wire::{Consumer, Garbled, Port, Subnet, Verdict};

/// Packets that one link or queue pair handles before the others, and the host, get a turn.
const BATCH: usize = 32;
/// Once this much has been copied out of a link, its producer is told at once, so that the two overlap.
const PIPELINED: usize = 4096;
const STREAM: usize = 3;

type Qps = Table<Qp, 0x100>;

pub(crate) struct Nic {
    pub(crate) config: Config,
    pub(crate) firmware: Firmware,
    pub(crate) transport: Transport,
    pub(crate) qps: Qps,
    pub(crate) port: Port<Note>,
    pub(crate) faults: Option<Box<Faults>>,
    scratch: Box<Scratch>,
    /// Small packets that have come since the host last rang for a send.
    unanswered: usize,
}

/// One thing that a stepped NIC could do next.
#[derive(Clone, Copy, Debug)]
enum Action {
    Commands,
    Receive(usize),
    Judge(usize),
    Send(usize),
}

impl Nic {
    pub(crate) fn new(config: Config, subnet: Box<dyn Subnet>, clock: Clock) -> Self {
        Self {
            transport: Transport::new(clock, config.virtual_function),
            config,
            firmware: Firmware::default(),
            qps: Table::default(),
            port: Port::new(subnet),
            unanswered: 0,
            faults: None,
            scratch: Box::new([[0; _]; _]),
        }
        .with_planned_faults()
    }

    /// A function-level reset. The port keeps its LID and its links.
    pub(crate) fn reset(&mut self) {
        self.forget_objects();
        self.firmware = Firmware::default();
        self.reset_faults();
    }

    pub(crate) fn forget_objects(&mut self) {
        for number in self.qps.iter().map(|(number, _)| number).collect::<Vec<_>>() {
            self.remove_qp(number);
        }
        self.transport.shared_queues = Table::default();
        self.transport.limits.clear();
        self.transport.host.reset();
    }

    pub(crate) fn remove_qp(&mut self, number: u32) -> Option<()> {
        let mut qp = self.qps.remove(number)?;
        self.transport.abort_responses(&mut qp, syndrome::TRANSPORT_RETRY_EXC_ERR);
        self.transport.ready.retain(|&other| other != number);
        Some(())
    }

    /// Takes note of a send doorbell and, if `at_once`, sends what the link has room for.
    #[inline(always)]
    pub(crate) fn ring_send_queue(&mut self, uar: u32, heading: Heading, at_once: bool) {
        let Some(qp) = self.qps.get_mut(heading.qpn()).filter(|qp| qp.uar == uar) else {
            return self
                .transport
                .host
                .breach(format_args!("UAR {uar} has no queue pair {:#x}", heading.qpn()));
        };
        if let Some(link) = qp.link.and_then(|link| self.port.outgoing.get(link)) {
            link.expect_to_send();
        }
        self.unanswered = 0;
        self.transport.ring_send_queue(qp, heading);
        if !at_once {
            return self.transport.schedule(qp);
        }
        if self.transport.send_short::<1>(qp, &mut self.port).is_none() || qp.send.has_unsent() {
            self.send_all(heading.qpn());
        }
    }

    #[inline(never)]
    fn send_all(&mut self, qpn: u32) {
        // A host that only sends never polls, so its verdicts are collected here.
        if self.send(qpn, BATCH).1 == Turn::Blocked {
            self.collect_verdicts(qpn);
            self.send(qpn, BATCH);
        }
    }

    pub(crate) fn collect_verdicts(&mut self, qpn: u32) {
        if let Some(link) = self.qps.get(qpn).and_then(|qp| qp.link) {
            self.judge(link, usize::MAX);
        }
    }

    /// Does a batch of whatever there is to do, and says whether there was any.
    #[inline(always)]
    pub(crate) fn run(&mut self) -> bool {
        self.take_packets() | self.do_the_rest()
    }

    /// The first half of [`Nic::run`].
    #[inline(always)]
    pub(crate) fn take_packets(&mut self) -> bool {
        let mut progress = false;
        for link in (0..self.port.incoming.len()).rev() {
            if self.port.incoming[link].has_packet() {
                progress |= self.receive(link, BATCH);
            }
        }
        progress
    }

    /// The second half.
    #[inline(always)]
    pub(crate) fn do_the_rest(&mut self) -> bool {
        let mut progress = false;
        for link in 0..self.port.outgoing_bound {
            if self.port.outgoing.get_mut(link).is_some_and(|producer| producer.needs_verdicts()) {
                progress |= self.judge(link, usize::MAX);
            }
        }
        if !(self.transport.timers.is_empty() && self.transport.aborts.is_empty()) {
            progress |= self.run_timers() | self.send_aborts();
        }
        for _ in 0..self.transport.ready.len() {
            progress |= self.send_from_ready(0, BATCH);
        }
        progress
    }

    /// Whether it is in a stream, and has taken all that has come.
    #[inline(always)]
    pub(crate) fn has_caught_up_with_a_stream(&self) -> bool {
        self.is_in_a_stream() && !self.port.incoming.iter().any(|link| link.has_packet())
    }

    /// Whether small packets keep coming, and the host does not answer.
    #[inline(always)]
    pub(crate) fn is_in_a_stream(&self) -> bool {
        self.unanswered >= STREAM
    }

    /// Does one small thing, chosen by `rng`, and says whether there was any.
    pub(crate) fn step(&mut self, rng: &mut Rng) -> bool {
        self.read_news();
        self.run_timers();
        self.send_aborts();
        let Port { incoming, outgoing, .. } = &self.port;
        let mut actions: Vec<_> = (0..self.transport.ready.len()).map(Action::Send).collect();
        actions.extend(
            (0..incoming.len()).filter(|&link| incoming[link].has_packet()).map(Action::Receive),
        );
        actions.extend(
            outgoing
                .iter()
                .filter(|link| link.1.has_packets_in_flight())
                .map(|link| Action::Judge(link.0)),
        );
        actions.extend(self.firmware.has_commands().then_some(Action::Commands));
        rng.shuffle(&mut actions);
        actions.into_iter().any(|action| match action {
            Action::Commands => self.run_commands(),
            Action::Receive(link) => self.receive(link, 1),
            Action::Judge(link) => self.judge(link, 1),
            Action::Send(position) => self.send_from_ready(position, 1),
        })
    }

    /// Takes up to `budget` packets from a link that has one.
    #[inline(never)]
    pub(crate) fn receive(&mut self, link: usize, budget: usize) -> bool {
        if self.faults.is_some() {
            return self.receive_under_faults(link, budget);
        }
        let Self { port, qps, transport, scratch, unanswered, .. } = self;
        let consumer = &mut port.incoming[link];
        for taken in 1.. {
            let len = match take_whole(consumer, qps, transport) {
                Some(len) => len,
                None => match take_any(consumer, qps, transport, scratch) {
                    Ok(len) => len,
                    Err(Garbled) => return self.drop_garbled(link),
                },
            };
            *unanswered += 1;
            if len >= PIPELINED {
                *unanswered = 0;
                consumer.report();
            }
            if taken == budget || !consumer.has_another() {
                break;
            }
        }
        consumer.report();
        if !self.transport.limits.is_empty() {
            self.transport.check_limits();
        }
        true
    }

    #[cold]
    fn drop_garbled(&mut self, link: usize) -> bool {
        log::warn!("dropping a link whose sender wrote garbage");
        self.port.drop_incoming(link);
        self.fail_readers();
        true
    }

    #[inline(never)]
    fn judge(&mut self, link: usize, budget: usize) -> bool {
        let Some(producer) = self.port.outgoing.get_mut(link) else { return false };
        let Ok(ready) = producer.look_for_verdicts() else {
            log::warn!("dropping a link whose receiver wrote garbage");
            self.lose_link(link);
            return true;
        };
        if budget >= ready
            && let Some(Some(Sent { qpn, .. })) = producer.next_judged()
            && let Some(qp) = self.qps.get_mut(qpn)
        {
            self.transport.judge_accepted(qp, producer);
        }
        for (note, verdict) in std::iter::from_fn(|| producer.take_verdict()).take(budget) {
            if let Some(sent) = note
                && let Some(qp) = self.qps.get_mut(sent.qpn)
            {
                self.transport.judge(qp, sent, verdict);
            }
        }
        ready > 0
    }

    #[inline(never)]
    fn send_from_ready(&mut self, position: usize, budget: usize) -> bool {
        let Some(number) = self.transport.ready.remove(position) else { return false };
        if let Some(qp) = self.qps.get_mut(number) {
            qp.scheduled = false;
        }
        self.send(number, budget).0
    }

    /// Gives a queue pair up to `budget` turns. Says whether any came to something, and how the last went.
    #[inline(never)]
    fn send(&mut self, number: u32, budget: usize) -> (bool, Turn) {
        let Some(qp) = self.qps.get_mut(number) else { return (false, Turn::Idle) };
        let (mut progress, mut turn) = (false, Turn::Idle);
        for _ in 0..budget {
            turn = match self.transport.send_short::<4>(qp, &mut self.port) {
                Some(()) => Turn::Progress,
                None => self.transport.take_turn(qp, &mut self.port, &mut self.scratch),
            };
            if turn != Turn::Progress {
                break;
            }
            progress = true;
            if !qp.send.has_unsent() && qp.responses.is_empty() {
                return (true, Turn::Idle);
            }
        }
        if turn != Turn::Idle {
            self.transport.schedule(qp);
        }
        (progress, turn)
    }

    #[inline(never)]
    fn run_timers(&mut self) -> bool {
        let now = self.transport.clock.now();
        let mut any = false;
        while let Some(position) = self.transport.timers.iter().position(|timer| timer.due <= now) {
            let timer = self.transport.timers.swap_remove(position);
            if let Some(qp) = self.qps.get_mut(timer.qpn).filter(|qp| qp.epoch == timer.epoch) {
                if qp.state == State::Failed {
                    self.transport.flush_receives(qp);
                    continue;
                }
                qp.backing_off = false;
                self.transport.schedule(qp);
            }
            any = true;
        }
        if any {
            self.attend_to_faults();
        }
        any
    }

    #[inline(never)]
    fn send_aborts(&mut self) -> bool {
        let waiting = self.transport.aborts.len();
        self.transport.aborts.retain(|(lid, header)| {
            let Some(link) = self.port.route(*lid) else { return false };
            let link = &mut self.port.outgoing[link];
            link.reserve(0, None).map(|room| link.commit(room, header, None, false)).is_none()
        });
        self.transport.aborts.len() < waiting
    }

    /// How long until a queue pair wants to send again.
    pub(crate) fn time_to_next_timer(&self) -> Option<Duration> {
        let due = self.transport.timers.iter().map(|timer| timer.due).min()?;
        Some(due.saturating_sub(self.transport.clock.now()))
    }

    /// Whether there is work that no other NIC would wake a sleeper for.
    pub(crate) fn needs_attention(&mut self) -> bool {
        let Transport { ready, timers, aborts, .. } = &self.transport;
        std::mem::take(&mut self.port.needs_attention)
            || !(ready.is_empty() && timers.is_empty() && aborts.is_empty())
            || self.port.has_looped_packet()
    }

    /// Takes in new links, and fails what was under way to NICs that have gone.
    #[inline(never)]
    pub(crate) fn read_news(&mut self) {
        for link in self.port.read_news() {
            // What it sent and acknowledged before it went still counts.
            for _ in 0..8 {
                self.run();
            }
            self.judge(link, usize::MAX);
            self.lose_link(link);
        }
        self.fail_readers();
    }

    /// Fails the READs whose answers were to come on links that have ended. On a card they time out.
    pub(crate) fn fail_readers(&mut self) {
        while let Some(lid) = self.port.silenced.pop() {
            let waits = |qp: &Qp| qp.settings.remote_lid == lid && qp.send.reads > 0;
            let readers = self.qps.iter().filter(|(_, qp)| waits(qp));
            for number in readers.map(|(number, _)| number).collect::<Vec<_>>() {
                let Some(qp) = self.qps.get_mut(number) else { continue };
                self.transport.fail(qp, syndrome::TRANSPORT_RETRY_EXC_ERR);
            }
        }
    }

    #[cold]
    pub(crate) fn lose_link(&mut self, link: usize) {
        let lid = self.port.lid_behind(link);
        self.port.drop_outgoing(link);
        let users = self.qps.iter().filter(|(_, qp)| Some(qp.settings.remote_lid) == lid);
        for number in users.map(|(number, _)| number).collect::<Vec<_>>() {
            let Some(qp) = self.qps.get_mut(number) else { continue };
            (qp.link, qp.has_lost_link) = (None, true);
            qp.responses.clear();
            if !qp.send.in_flight.is_empty() {
                self.transport.fail(qp, syndrome::TRANSPORT_RETRY_EXC_ERR);
            }
        }
    }
}

/// Takes a link's next packet if it is of the commonest kind, and gives its length.
#[inline(always)]
fn take_whole(link: &mut Consumer, qps: &mut Qps, transport: &mut Transport) -> Option<usize> {
    let packet = link.peek_whole_send()?;
    transport.receive_whole(qps.get_mut(packet.header.to_qpn)?, &packet)?;
    let len = packet.payload().size();
    link.pass(Verdict::Accepted);
    Some(len)
}

#[inline(never)]
fn take_any(
    link: &mut Consumer,
    qps: &mut Qps,
    transport: &mut Transport,
    scratch: &mut Scratch,
) -> Result<usize, Garbled> {
    let Some(packet) = link.peek()? else { return Ok(0) };
    let (qp, len) = (qps.get_mut(packet.header.to_qpn), packet.payload().size());
    link.pass(qp.map_or(Verdict::Unknown, |qp| transport.receive(qp, &packet, scratch)));
    Ok(len)
}
