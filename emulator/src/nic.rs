//! One NIC: it owns the parts, passes each register access and each packet to the right one, and
//! decides the order of their work.

use std::io;
use std::time::Duration;

use fastrand::Rng;
use tagwire_ring::codes::port_change;
use tagwire_ring::eqe::Event;
use tagwire_ring::registers::{CqDoorbell, EqDoorbell};
use tagwire_ring::wqe::Heading;

use crate::capture::Capture;
use crate::clock::Clock;
use crate::config::{Config, Ethernet};
use crate::fault_plan::Fault;
use crate::faults::{Faults, NetworkFault, PacketFault};
use crate::firmware::Firmware;
use crate::hardware::Hardware;
use crate::host::Host;
use crate::link::{LinkId, LinkRx, Links, Network};
use crate::port::{LinkState, Port};
use crate::registers::{self, BAR_LEN, Doorbell};
use crate::subnet::Subnet;
use crate::translation::Iommu;
use crate::transport::{BATCH, Transport};
use crate::udp::{Socket, UdpLink};

/// Once this much has been copied out of a link, its sender is told at once, so that the two overlap.
const PIPELINED: usize = 4096;
/// This many small packets in a row, with no doorbell between them, are a stream.
const STREAM: usize = 3;
/// After this many packets from a network, their senders are answered before the next are read.
const NETWORK_BATCH: u32 = 32;

/// What a front gives a NIC that is to join a network.
pub(crate) struct Uplink {
    pub(crate) socket: Box<dyn Socket>,
    /// The interface's IP MTU.
    pub(crate) mtu: u16,
    /// Where the numbers of queue pairs and of keys start.
    pub(crate) secrets: [u32; 2],
}

/// How many packets a NIC has had by each kind of link, and what has crossed its bus.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Packets that came through shared memory.
    pub shared_memory: u64,
    /// Those that came over UDP, acknowledgements among them.
    pub udp: u64,
    /// Those that it had to send, or to ask for, again over UDP.
    pub retransmitted: u64,
    /// Send doorbells that its host has rung.
    pub doorbells: u64,
    /// Completions that it has written.
    pub completions: u64,
    /// Bytes of its host's memory that it has read or written, descriptors included.
    pub dma_bytes: u64,
}

/// An emulated NIC. Its fronts decide when it runs.
pub(crate) struct Nic {
    hardware: Hardware,
    firmware: Firmware,
    faults: Faults,
    /// Small packets that have come since the host last rang for a send.
    unanswered: usize,
    /// Whether the last look at the network found nothing.
    is_network_quiet: bool,
    traffic: Traffic,
    /// With the port's first LID, by which it shows packets from shared memory.
    capture: Option<(Capture, u16)>,
}

/// One thing that a stepped NIC could do next.
#[derive(Clone, Copy, Debug)]
enum Action {
    Command,
    Receive(usize),
    ReceiveFromNetwork,
    PollAcks(LinkId),
    Send(u32),
}

impl Nic {
    pub(crate) fn new(
        mut config: Config,
        (subnet, uplink): (Box<dyn Subnet>, Option<Uplink>),
        clock: Clock,
    ) -> io::Result<Self> {
        let capture = config.capture.as_deref().map(Capture::open).transpose()?;
        let (mut faults, mut host) = (Faults::new(config.faults, clock.clone()), Host::default());
        let (mut transport, mut port) =
            (Transport::new(clock.clone())?, Port::new(subnet, clock.clone()));
        if capture.is_some() {
            faults.set_active();
        }
        if let Some((Uplink { socket, mtu, secrets }, net)) = uplink.zip(config.net.as_ref()) {
            let ethernet = config.ethernet.unwrap_or_default();
            let max_mtu = ethernet.max_mtu.min(mtu);
            config.ethernet =
                Some(Ethernet { socket: Some(socket.address()), max_mtu, ..ethernet });
            port.attach(UdpLink::new(socket, clock, net.max_silence, capture.clone()));
            transport.number_qps_from(secrets[0]);
            host.translation_mut().number_keys_from(secrets[1]);
        }
        Ok(Self {
            capture: capture.map(|capture| (capture, port.lid())),
            hardware: Hardware { config, host, transport, port },
            firmware: Firmware::default(),
            faults,
            unanswered: 0,
            is_network_quiet: true,
            traffic: Traffic::default(),
        })
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let Hardware { host, transport, .. } = &self.hardware;
        let (completions, dma_bytes) = (host.completions(), host.iommu().dma_bytes());
        Traffic { retransmitted: transport.retransmitted(), completions, dma_bytes, ..self.traffic }
    }

    #[inline]
    pub(crate) fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    pub(crate) fn firmware(&self) -> &Firmware {
        &self.firmware
    }

    pub(crate) fn faults(&mut self) -> &mut Faults {
        &mut self.faults
    }

    pub(crate) fn iommu(&mut self) -> &mut Iommu {
        self.hardware.host.translation_mut().iommu_mut()
    }

    /// See [`Host::take_interrupts`].
    pub(crate) fn take_interrupts(&mut self) -> u64 {
        self.hardware.host.take_interrupts()
    }

    /// See [`Port::set_asleep`].
    pub(crate) fn set_asleep(&mut self, asleep: bool) -> bool {
        self.hardware.port.set_asleep(asleep)
    }

    /// See [`Faults::strike`].
    pub(crate) fn strike(&mut self, fault: Fault) {
        self.faults.strike(&mut self.hardware, fault);
    }

    /// Does what a subnet manager does when the partitions are changed.
    pub(crate) fn set_pkeys(&mut self, pkeys: &[u16]) {
        self.hardware.config.pkeys = pkeys.into();
        self.hardware.host.raise(Event::Port(port_change::PKEY));
    }

    /// A function-level reset. The port keeps its LID and its links.
    pub(crate) fn reset(&mut self) {
        self.hardware.transport.clear();
        self.hardware.transport.send_last_answers(&mut self.hardware.port);
        self.hardware.host.reset();
        self.firmware = Firmware::default();
        self.faults.reset(&mut self.hardware);
    }

    pub(crate) fn read32(&mut self, offset: usize) -> u32 {
        if offset >= BAR_LEN {
            return u32::MAX;
        }
        // A driver that waits for a command may do nothing but read registers.
        self.release_commands();
        let is_running = !(self.hardware.host.is_cut_off() || self.faults.is_stalled());
        if offset == registers::HEALTH_COUNTER && is_running {
            self.firmware.beat();
        }
        // The counter moves only when it is read, but firmware has run until each stall began.
        let heartbeats = self.firmware.heartbeats().wrapping_add(self.faults.stalls());
        let queue = self.firmware.queue().iova();
        let value = registers::init_segment(offset, &self.hardware.config, queue, heartbeats);
        self.faults.of_register(offset, value)
    }

    /// Takes a 32-bit store. If `at_once`, the work that it starts is done before this returns.
    pub(crate) fn write32(&mut self, offset: usize, value: u32, at_once: bool) {
        match (offset, registers::doorbell_at(offset)) {
            (registers::COMMAND_QUEUE_HIGH, _) => self.firmware.queue().set_high(value),
            (registers::COMMAND_QUEUE_LOW, _) => self.firmware.queue().set_low(value),
            (registers::COMMAND_DOORBELL, _) => {
                self.firmware.queue().ring(self.faults.hold_slow_commands(value));
                while at_once && self.run_command() {}
            }
            (_, Some((uar, Doorbell::Eq { arm }))) => {
                self.hardware.host.update_eq(uar, EqDoorbell::from_bits(value), arm);
            }
            _ => self.stray_store(offset, 32),
        }
    }

    /// Like [`Nic::write32`], for a 64-bit store.
    #[inline]
    pub(crate) fn write64(&mut self, offset: usize, value: u64, at_once: bool) {
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        match registers::doorbell_at(offset) {
            Some((uar, Doorbell::Send)) => {
                (self.unanswered, self.traffic.doorbells) = (0, self.traffic.doorbells + 1);
                transport.ring(host, port, (uar, Heading::from_bits(value.into())), at_once);
            }
            Some((_, Doorbell::SendBuffer)) => {}
            Some((uar, Doorbell::Cq)) => host.arm_cq(uar, CqDoorbell::from_bits(value)),
            _ => self.stray_store(offset, 64),
        }
    }

    /// This catches a doorbell that is split in two, which a card may act on half of.
    #[cold]
    pub(crate) fn stray_store(&mut self, offset: usize, bits: usize) {
        let host = &mut self.hardware.host;
        host.breach(format_args!("no register takes a {bits}-bit store at {offset:#x}"));
    }

    fn run_command(&mut self) -> bool {
        let has_run = !self.faults.is_stalled()
            && self.firmware.run_command(&mut self.hardware, &mut self.faults);
        self.hardware.transport.send_last_answers(&mut self.hardware.port);
        has_run
    }

    /// Runs the commands that a fault has held up for long enough.
    pub(crate) fn release_commands(&mut self) {
        if let Some(slots) = self.faults.release_commands() {
            self.firmware.queue().ring(slots);
            while self.run_command() {}
        }
    }

    /// Does a batch of whatever there is to do, and says whether there was any.
    pub(crate) fn run(&mut self) -> bool {
        self.run_receiving() | self.run_sending()
    }

    /// The first half of [`Nic::run`]: the packets that have come.
    #[inline]
    pub(crate) fn run_receiving(&mut self) -> bool {
        // A link that leaves its parking counts, as it has not been asked to wake a sleeper.
        let mut progress = self.hardware.port.answer_bell();
        for link in (0..self.hardware.port.incoming().len()).rev() {
            if self.hardware.port.incoming()[link].has_packet() {
                progress |= self.receive(link, BATCH);
            }
        }
        if self.hardware.port.has_network() {
            std::hint::cold_path();
            progress |= self.receive_from_network(NETWORK_BATCH);
        }
        progress
    }

    /// The second half: acknowledgements, timers, and the queue pairs that have something to send.
    #[inline(always)]
    pub(crate) fn run_sending(&mut self) -> bool {
        let (mut progress, mut position) = (false, 0);
        while let Some(&link) = self.hardware.port.outgoing().get(position) {
            position += 1;
            if self.hardware.port.needs_acks(link) {
                progress |= self.poll_acks(link, u32::MAX);
            }
        }
        self.hardware.port.thin_out();
        if self.hardware.transport.has_deferred() || self.faults.is_active() {
            progress |= self.run_deferred();
        }
        for _ in 0..self.hardware.transport.ready() {
            progress |= self.send_ready(0, BATCH);
        }
        progress
    }

    /// Does one small thing, chosen by `rng`, and says whether there was any.
    pub(crate) fn step(&mut self, rng: &mut Rng) -> bool {
        self.poll_subnet();
        self.tend(false);
        self.hardware.port.answer_bell();
        self.hardware.port.thin_out();
        self.run_deferred();
        let Hardware { transport, port, .. } = &self.hardware;
        let mut actions: Vec<_> = transport.ready_pairs().map(Action::Send).collect();
        let incoming = port.incoming().iter().enumerate();
        actions.extend(
            incoming.filter(|link| link.1.has_packet()).map(|link| Action::Receive(link.0)),
        );
        actions.extend(port.busy_links().map(Action::PollAcks));
        actions.extend(self.firmware.queue().has_commands().then_some(Action::Command));
        actions.extend(port.has_network().then_some(Action::ReceiveFromNetwork));
        rng.shuffle(&mut actions);
        let progress = actions.into_iter().any(|action| match action {
            Action::Command => self.run_command(),
            Action::Receive(link) => self.receive(link, 1),
            Action::ReceiveFromNetwork => self.receive_from_network(1),
            Action::PollAcks(link) => self.poll_acks(link, 1),
            // An earlier action that came to nothing may have shortened the queue.
            Action::Send(qpn) => {
                let position = self.hardware.transport.ready_pairs().position(|it| it == qpn);
                position.is_some_and(|position| self.send_ready(position, 1))
            }
        });
        if progress {
            self.faults.tamper_with_rings(&self.hardware.host);
        }
        progress
    }

    /// Takes up to `budget` packets from an incoming link, and says whether it took any.
    #[inline(never)]
    fn receive(&mut self, link: usize, budget: u32) -> bool {
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        let (state, rx) = (port.state(), port.incoming_mut(link));
        let mut taken = 0;
        loop {
            let packet = match rx.peek() {
                Ok(Some(packet)) => packet,
                Ok(None) => break,
                Err(_) => return self.drop_garbled(link),
            };
            let fault = match self.faults.is_active() {
                false => None,
                true => {
                    let fault = self.faults.of_packet((transport, host), state, &packet);
                    if let Some((capture, lid)) = &self.capture
                        && !matches!(fault, Some(PacketFault::Hold))
                    {
                        capture.record_packet(*lid, &packet);
                    }
                    fault
                }
            };
            let (len, status) = match fault {
                None => (packet.payload.size(), transport.receive(host, &packet)),
                Some(PacketFault::Answer(status)) => (0, status),
                Some(PacketFault::Hold) => break,
            };
            rx.acknowledge(status);
            (taken, self.unanswered) = (taken + 1, self.unanswered + 1);
            if len >= PIPELINED {
                self.unanswered = 0;
                rx.flush_acks();
            }
            if taken == budget || !rx.has_another() {
                break;
            }
        }
        if taken > 0 {
            rx.flush_acks();
            transport.check_limits(host);
            self.traffic.shared_memory += u64::from(taken);
        }
        taken > 0
    }

    /// Takes about `budget` packets from the network, and says whether it took any.
    #[inline(never)]
    fn receive_from_network(&mut self, budget: u32) -> bool {
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        let (state, Some(network)) = (port.state(), port.network()) else { return false };
        // A host that has been waiting gets its message without one more system call.
        let (budget, mut taken) = (if self.is_network_quiet { 1 } else { budget }, 0);
        while network.has_datagram() || taken < budget && network.poll() {
            taken += 1;
            let is_exposed = self.faults.is_active() && network.is_fresh();
            let Some(arrival) = network.take() else { continue };
            let fault = if is_exposed { self.faults.of_arrival() } else { NetworkFault::default() };
            self.traffic.udp += 1;
            tagwire_hal::log!(
                tagwire_hal::logging::Level::Trace,
                "from {}: {:x?}",
                arrival.from,
                arrival.packet.header
            );
            let is_known = match state {
                LinkState::Up => fault.is_missed || transport.receive_from_network(host, &arrival),
                LinkState::Down => true,
                LinkState::Severed => false,
            };
            if let (from, false, Some(refusal)) = (arrival.from, is_known, arrival.refusal()) {
                network.send_answer(from, refusal);
            }
            fault.returns.into_iter().for_each(|due| network.repeat(due));
        }
        self.is_network_quiet = taken == 0;
        if taken > 0 {
            network.flush();
            transport.check_limits(host);
        }
        taken > 0
    }

    #[cold]
    fn drop_garbled(&mut self, link: usize) -> bool {
        tagwire_hal::warn!("dropping a link whose sender wrote garbage");
        self.hardware.port.close_incoming(link);
        self.follow_ended_links();
        true
    }

    #[inline]
    fn poll_acks(&mut self, link: LinkId, most: u32) -> bool {
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        transport.poll_acks(host, port, link, most)
    }

    #[inline]
    fn send_ready(&mut self, position: usize, budget: u32) -> bool {
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        transport.send_ready(host, port, position, budget)
    }

    /// Does what has been waiting for its time, and says whether there was any.
    #[inline(never)]
    fn run_deferred(&mut self) -> bool {
        let alarmed = self.faults.run_alarms(&mut self.hardware);
        if alarmed {
            self.release_commands();
        }
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        (transport.has_deferred() && transport.run_deferred(host, port)) | alarmed
    }

    /// Takes in new links, and fails what was under way to NICs that have gone.
    #[inline(never)]
    pub(crate) fn poll_subnet(&mut self) {
        let dead = self.hardware.port.poll_subnet();
        self.close_dead(dead);
    }

    /// Looks after the links, if it is time to. A front calls this now and then, busy or not.
    #[inline(never)]
    pub(crate) fn tend(&mut self, polls_subnet: bool) {
        if self.hardware.port.needs_tending() {
            if polls_subnet {
                self.poll_subnet();
            }
            let Hardware { transport, port, .. } = &mut self.hardware;
            let dead = port.tend(|lid| transport.is_connected_to(lid));
            self.close_dead(dead);
        }
    }

    fn close_dead(&mut self, dead: Vec<LinkId>) {
        // What they sent and acknowledged before they went still counts.
        for _ in 0..if dead.is_empty() { 0 } else { 8 } {
            self.run();
        }
        for link in dead {
            self.poll_acks(link, u32::MAX);
            self.hardware.port.close(link);
        }
        self.follow_ended_links();
    }

    fn follow_ended_links(&mut self) {
        let Hardware { host, transport, port, .. } = &mut self.hardware;
        transport.follow_ended_links(host, port);
    }

    /// Whether small packets keep coming, and the host does not answer.
    #[inline]
    pub(crate) fn is_in_a_stream(&self) -> bool {
        self.unanswered >= STREAM
    }

    /// Whether it is in a stream, and has taken all that has come.
    #[inline]
    pub(crate) fn has_caught_up_with_a_stream(&self) -> bool {
        self.is_in_a_stream() && !self.hardware.port.incoming().iter().any(LinkRx::has_packet)
    }

    /// How long until a queue pair or a fault has something to do.
    pub(crate) fn time_to_next_timer(&self) -> Option<Duration> {
        let timer = self.hardware.transport.time_to_next_timer();
        timer.into_iter().chain(self.faults.time_to_next_alarm()).min()
    }

    /// Whether there is work that no other NIC would wake a sleeper for.
    #[inline(never)]
    pub(crate) fn needs_attention(&self) -> bool {
        let Hardware { transport, port, .. } = &self.hardware;
        port.needs_attention()
            || transport.ready() > 0
            || transport.has_deferred()
            || self.faults.time_to_next_alarm().is_some()
    }
}
