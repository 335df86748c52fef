//! Faults on request: what each does to packets, to commands and to the device as a whole.

mod dice;
mod tamper;

use std::time::Duration;

use tagwire_ring::codes::{cq_error, port_change, status};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::{health_buffer, initial_seg};

use self::dice::Dice;
pub(crate) use self::tamper::Change;
pub use self::tamper::Report;
use self::tamper::Tamperer;
use crate::clock::Clock;
use crate::fault_plan::{Fault, FaultPlan};
use crate::hardware::Hardware;
use crate::host::Host;
use crate::link::{AckStatus, Opcode, Packet};
use crate::port::LinkState;
use crate::transport::Transport;

/// Those that need no particular packet, command or mapping. Each arriving packet is an occasion.
const OF_THE_DEVICE: [Fault; 6] =
    [Fault::CqError, Fault::LinkDown, Fault::Fatal, Fault::Vanish, Fault::Stall, Fault::Renumber];
/// What Linux calls an internal error of firmware.
const FIRMWARE_ERROR: u32 = 1;
/// What it calls a processor of the NIC that does not respond.
const PROCESSOR_SILENT: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Working,
    Dead,
    Vanished,
}

/// What becomes of a command whose doorbell has rung.
#[derive(Clone, Copy)]
pub(crate) enum CommandFault {
    /// It gets this status, and has no effect.
    Fail(u8),
    Hang,
}

/// What becomes of a packet that has arrived.
#[derive(Clone, Copy)]
pub(crate) enum PacketFault {
    /// It stays where it is for now, and so do those behind it.
    Hold,
    /// It gets this answer, and its queue pair never sees it.
    Answer(AckStatus),
}

/// What becomes of a packet from a network.
#[derive(Clone, Copy, Default)]
pub(crate) struct NetworkFault {
    /// Whether it is not taken now.
    pub(crate) is_missed: bool,
    /// When it arrives again.
    pub(crate) returns: Option<Duration>,
}

/// The faults of one NIC.
pub(crate) struct Faults {
    /// Whether a fault is planned or has struck, or packets are captured. If not, the message path
    /// asks nothing else.
    is_active: bool,
    dice: Dice,
    clock: Clock,
    health: Health,
    /// When [`Faults::run_alarms`] has something to do.
    alarms: Vec<Duration>,
    /// They change the port's links, so they wait until nothing is walking those.
    due: Vec<Fault>,
    /// When the queue pairs will have spent their retries, and when the link returns.
    outage: Option<(Duration, Duration)>,
    /// When stalled firmware goes on.
    stall_ends: Option<Duration>,
    stalls: u32,
    /// The slots of slow commands, and when each is to run.
    slow: Vec<(u32, Duration)>,
    /// NICs whose next packet is late, and until when.
    late: Vec<(u16, Duration)>,
    tamperer: Option<Tamperer>,
}

impl Faults {
    pub(crate) fn new(plan: FaultPlan, clock: Clock) -> Self {
        let dice = Dice::new(plan, clock.clone());
        Self {
            is_active: !plan.is_empty(),
            alarms: OF_THE_DEVICE.iter().filter_map(|&fault| dice.due(fault)).collect(),
            dice,
            clock,
            health: Health::Working,
            due: Vec::new(),
            outage: None,
            stall_ends: None,
            stalls: 0,
            slow: Vec::new(),
            late: Vec::new(),
            tamperer: None,
        }
    }

    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active
    }

    /// Has the message path take its slow way, as it would for a fault.
    pub(crate) fn set_active(&mut self) {
        self.is_active = true;
    }

    pub(crate) fn injected(&self, fault: Fault) -> u64 {
        self.dice.injected(fault)
    }

    /// Whether the host refuses the DMA mapping that is being asked for.
    pub(crate) fn refuses_mapping(&mut self) -> bool {
        self.dice.draw(Fault::MapError)
    }

    /// Takes the command doorbell, which has a bit for each slot. Gives those that are not slow.
    pub(crate) fn hold_slow_commands(&mut self, mut slots: u32) -> u32 {
        for slot in 0..u32::BITS {
            if slots >> slot & 1 != 0 && self.dice.draw(Fault::SlowCommand) {
                let due = self.set_alarm(self.dice.length(Fault::SlowCommand));
                self.slow.push((slot, due));
                slots &= !(1 << slot);
            }
        }
        slots
    }

    /// Gives the slots of the slow commands that have waited long enough, if there are any or if a
    /// stall has just ended.
    pub(crate) fn release_commands(&mut self) -> Option<u32> {
        let now = self.is_active.then(|| self.clock.now())?;
        let due = self.slow.extract_if(.., |slow| slow.1 <= now);
        let slots = due.fold(0, |slots, (slot, _)| slots | 1 << slot);
        (self.stall_ends.take_if(|end| *end <= now).is_some() || slots != 0).then_some(slots)
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.stall_ends.is_some()
    }

    /// How many stalls have begun.
    pub(crate) fn stalls(&self) -> u32 {
        self.stalls
    }

    /// What goes wrong with the command that firmware is about to run.
    pub(crate) fn of_command(&mut self) -> Option<CommandFault> {
        if self.health != Health::Working || self.dice.draw(Fault::CommandHang) {
            return Some(CommandFault::Hang);
        }
        self.dice.draw(Fault::CommandError).then_some(CommandFault::Fail(status::INT_ERR))
    }

    /// What a read of the register at `offset` gives, in place of its `value`.
    pub(crate) fn of_register(&mut self, offset: usize, value: u32) -> u32 {
        let [syndrome, wants_reset] = [health_buffer::SYND, health_buffer::RFR]
            .map(|field| field.within(initial_seg::HEALTH_BUFFER));
        let mut bytes = u32::to_be_bytes(match self.health {
            Health::Vanished => u32::MAX,
            Health::Dead if offset == syndrome.register() => syndrome.place(FIRMWARE_ERROR),
            Health::Dead if offset == wants_reset.register() => wants_reset.place(1),
            Health::Working if offset == syndrome.register() && self.is_stalled() => {
                syndrome.place(PROCESSOR_SILENT)
            }
            Health::Dead | Health::Working => value,
        });
        self.tamper(Report::Register, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    /// What goes wrong with a packet that has arrived at a port in this `state`.
    #[cold]
    pub(crate) fn of_packet(
        &mut self,
        (transport, host): (&mut Transport, &mut Host),
        state: LinkState,
        &Packet { source_lid: lid, header, .. }: &Packet<'_>,
    ) -> Option<PacketFault> {
        const DROP: Option<PacketFault> = Some(PacketFault::Answer(AckStatus::Dropped));
        // No request waits for the acknowledgement of these, so nobody would send them again.
        let is_response = header.opcode.is_response();
        match state {
            LinkState::Up => {}
            LinkState::Down if is_response => return Some(PacketFault::Hold),
            LinkState::Down | LinkState::Severed => return DROP,
        }
        if let Some(position) = self.late.iter().position(|late| late.0 == lid) {
            if self.clock.now() < self.late[position].1 {
                return Some(PacketFault::Hold);
            }
            self.late.swap_remove(position);
            return None;
        }
        self.draw_for_device();
        let attributes = transport.qps().get(header.dest_qpn).map(|qp| qp.context().attributes);
        if !self.due.is_empty() {
            self.hold(lid, Duration::from_micros(1))
        } else if self.dice.draw(Fault::Loss) {
            let retry = attributes.map(|it| it.ack_timeout()).unwrap_or_default();
            if is_response { self.hold(lid, retry) } else { DROP }
        } else if header.opcode == Opcode::Send
            && header.is_first()
            && (self.dice.draw(Fault::NotReady)
                || self.dice.draw(Fault::Abort) && transport.abort_receive(host, header.dest_qpn))
        {
            attributes.map(|it| PacketFault::Answer(AckStatus::RnrNak(it.rnr_delay))).or(DROP)
        } else if self.dice.draw(Fault::Delay) {
            let delay = self.any_length(Fault::Delay);
            self.hold(lid, delay)
        } else {
            None
        }
    }

    /// What goes wrong with a packet that a network has brought for the first time.
    #[cold]
    pub(crate) fn of_arrival(&mut self) -> NetworkFault {
        self.draw_for_device();
        if self.dice.draw(Fault::Loss) {
            return NetworkFault { is_missed: true, returns: None };
        }
        let mut kinds = [Fault::Delay, Fault::Reorder, Fault::Duplicate].into_iter();
        let Some(fault) = kinds.find(|&fault| self.dice.draw(fault)) else {
            return NetworkFault::default();
        };
        let after = self.any_length(fault);
        // The alarm wakes a sleeper for it.
        NetworkFault { is_missed: fault != Fault::Duplicate, returns: Some(self.set_alarm(after)) }
    }

    fn draw_for_device(&mut self) {
        for fault in OF_THE_DEVICE {
            if self.dice.draw(fault) {
                self.due.push(fault);
                self.set_alarm(Duration::ZERO);
            }
        }
    }

    fn any_length(&mut self, fault: Fault) -> Duration {
        let longest = self.dice.length(fault).as_nanos() as u64;
        Duration::from_nanos(self.dice.rng().u64(..=longest))
    }

    fn hold(&mut self, lid: u16, time: Duration) -> Option<PacketFault> {
        let until = self.set_alarm(time);
        self.late.push((lid, until));
        Some(PacketFault::Hold)
    }

    /// Gives the time at which it will be due.
    fn set_alarm(&mut self, after: Duration) -> Duration {
        let due = self.clock.now() + after;
        self.alarms.push(due);
        due
    }

    pub(crate) fn time_to_next_alarm(&self) -> Option<Duration> {
        Some(self.alarms.iter().min()?.saturating_sub(self.clock.now()))
    }

    /// Does what was waiting for its time, and says whether an alarm was due.
    pub(crate) fn run_alarms(&mut self, hardware: &mut Hardware) -> bool {
        if self.time_to_next_alarm() != Some(Duration::ZERO) {
            return false;
        }
        let now = self.clock.now();
        self.alarms.retain(|&due| due > now);
        for fault in OF_THE_DEVICE {
            // With no queue to fail yet, it strikes on a later occasion.
            let is_possible = fault != Fault::CqError || hardware.host.cqs().len() > 0;
            if is_possible && self.dice.is_overdue(fault) {
                self.dice.count(fault);
                self.due.push(fault);
            }
        }
        for fault in std::mem::take(&mut self.due) {
            self.inflict(hardware, fault);
        }
        self.follow_outage(hardware);
        true
    }

    /// Strikes now with a fault of the device as a whole, whatever the plan says.
    pub(crate) fn strike(&mut self, hardware: &mut Hardware, fault: Fault) {
        assert!(OF_THE_DEVICE.contains(&fault), "{fault} needs a packet, a command or a mapping");
        self.is_active = true;
        self.dice.count(fault);
        self.inflict(hardware, fault);
    }

    fn inflict(&mut self, hardware: &mut Hardware, fault: Fault) {
        match fault {
            Fault::CqError => {
                let numbers: Vec<u32> = hardware.host.cqs().iter().map(|(cqn, _)| cqn).collect();
                if let Some(cqn) = self.dice.rng().choice(numbers) {
                    hardware.host.fail_cq(cqn, cq_error::CQ_ACCESS_VIOLATION_ERROR);
                }
            }
            Fault::LinkDown => self.begin_outage(hardware),
            Fault::Renumber => renumber(hardware),
            Fault::Stall => {
                self.stall_ends = Some(self.set_alarm(self.dice.length(Fault::Stall)));
                self.stalls += 1;
            }
            Fault::Fatal => self.die(hardware, Health::Dead),
            _ => self.die(hardware, Health::Vanished),
        }
    }

    fn begin_outage(&mut self, Hardware { host, transport, port, .. }: &mut Hardware) {
        if port.state() == LinkState::Up {
            let length = self.dice.length(Fault::LinkDown);
            let patience = transport.retry_span().unwrap_or(2 * length);
            let end = self.set_alarm(length);
            let given_up = end - length + patience;
            self.alarms.push(given_up.min(end));
            self.outage = Some((given_up, end));
            port.set_state(LinkState::Down);
            host.raise(Event::Port(port_change::DOWN));
        }
    }

    /// Fails the connections that an outage has outlasted, and ends it when its time is up.
    fn follow_outage(&mut self, hardware: &mut Hardware) {
        if let Some((given_up, end)) = self.outage {
            let now = self.clock.now();
            if now.min(end) >= given_up && hardware.port.state() == LinkState::Down {
                sever(hardware);
            }
            if now < end {
                return;
            }
            self.outage = None;
            hardware.host.raise(Event::Port(port_change::ACTIVE));
        }
        if self.health == Health::Working {
            hardware.port.set_state(LinkState::Up);
        }
    }

    /// Stops all DMA and ends every link. The host gets no event.
    fn die(&mut self, hardware: &mut Hardware, how: Health) {
        self.health = how.max(self.health);
        hardware.transport.clear();
        hardware.host.reset();
        hardware.host.set_dead();
        sever(hardware);
    }

    /// A reset revives dead firmware, but does not reach a function that has vanished.
    pub(crate) fn reset(&mut self, hardware: &mut Hardware) {
        (self.stall_ends, self.stalls, self.slow) = Default::default();
        match self.health {
            Health::Working => {}
            Health::Dead => {
                self.health = Health::Working;
                self.follow_outage(hardware);
            }
            Health::Vanished => self.die(hardware, Health::Vanished),
        }
    }

    pub(crate) fn set_tamperer(&mut self, change: Change) {
        self.tamperer = Some(Tamperer::new(change));
    }

    /// Lets a test rewrite something that the driver is about to be told.
    pub(crate) fn tamper(&mut self, report: Report, bytes: &mut [u8]) {
        self.tamperer.iter_mut().for_each(|tamperer| tamperer.rewrite(report, bytes));
    }

    /// Lets a test rewrite the completions and events of the last step, before the host can look.
    pub(crate) fn tamper_with_rings(&mut self, host: &Host) {
        self.tamperer.iter_mut().for_each(|tamperer| tamperer.rewrite_rings(host));
    }
}

/// Packets for the old LID reach nobody, and no queue pair listens to those from the new one.
fn renumber(hardware: &mut Hardware) {
    let state = hardware.port.state();
    sever(hardware);
    match hardware.port.renumber() {
        Ok(()) => _ = hardware.host.raise(Event::Port(port_change::LID)),
        Err(error) => tagwire_hal::warn!("could not take another LID: {error}"),
    }
    hardware.port.set_state(state);
}

/// Ends every link. What was under way on one fails at both its ends.
fn sever(Hardware { host, transport, port, .. }: &mut Hardware) {
    port.set_state(LinkState::Severed);
    transport.follow_ended_links(host, port);
    transport.lose_network(host);
}
