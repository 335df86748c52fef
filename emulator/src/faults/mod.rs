//! Faults on request: when each strikes, and what it does to the NIC.
//!
//! A NIC without a plan has no [`Faults`], and its message path tests for that once.

mod plan;
mod rigging;
mod wire;

use std::time::Duration;

use fastrand::Rng;
use tagwire_ring::codes::{cq_error, status};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::{health_buffer, initial_seg};

use self::plan::Trigger;
pub use self::plan::{Fault, FaultPlan, PlanError};
pub use self::rigging::Report;
use self::rigging::Tamperer;
use crate::nic::Nic;
use crate::transport::Timer;

/// Those that need no particular packet, command or mapping. Each arriving packet is an occasion.
const OF_THE_DEVICE: [Fault; 6] =
    [Fault::CqError, Fault::LinkDown, Fault::Fatal, Fault::Vanish, Fault::Stall, Fault::Renumber];
/// What Linux calls an internal error of firmware.
const FIRMWARE_ERROR: u32 = 1;
/// What it calls a processor of the NIC that does not respond.
const PROCESSOR_SILENT: u32 = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    #[default]
    Working,
    Dead,
    Vanished,
}

#[derive(Default)]
pub(crate) struct Faults {
    plan: FaultPlan,
    rng: Rng,
    born: Duration,
    occasions: [u64; Fault::ALL.len()],
    injected: [u64; Fault::ALL.len()],
    condition: Condition,
    /// They change the port's links, so they wait until nothing is walking those.
    due: Vec<Fault>,
    /// When the queue pairs will have spent their retries, and when the link returns.
    outage: Option<(Duration, Duration)>,
    /// When stalled firmware goes on.
    stall_ends: Option<Duration>,
    /// The slots of slow commands, and when each is to run.
    slow: Vec<(u32, Duration)>,
    /// NICs whose next packet is late, and until when.
    late: Vec<(u16, Duration)>,
    tamperer: Option<Tamperer>,
}

impl Faults {
    /// Counts an occasion for `fault`, and says whether it strikes.
    fn draw(&mut self, fault: Fault, now: Duration) -> bool {
        self.occasions[fault as usize] += 1;
        let strikes = match self.plan.trigger(fault) {
            None => false,
            Some(Trigger::Chance(millionths)) => Trigger::draw(millionths, &mut self.rng),
            Some(Trigger::At(count)) => self.occasions[fault as usize] == count,
            Some(Trigger::After(_)) => self.is_overdue(fault, now),
        };
        if strikes {
            self.count(fault);
        }
        strikes
    }

    fn is_overdue(&self, fault: Fault, now: Duration) -> bool {
        matches!(self.plan.trigger(fault), Some(Trigger::After(age)) if now >= self.born + age)
            && self.injected[fault as usize] == 0
    }

    fn count(&mut self, fault: Fault) {
        self.injected[fault as usize] += 1;
        let is_routine = matches!(
            fault,
            Fault::Delay | Fault::Loss | Fault::NotReady | Fault::Abort | Fault::SlowCommand
        );
        log::log!(if is_routine { log::Level::Debug } else { log::Level::Info }, "fault: {fault}");
    }
}

/// What becomes of a command whose doorbell has rung.
pub(crate) enum Fate {
    Run,
    /// It gets this status, and has no effect.
    Fail(u8),
    Ignore,
}

impl Nic {
    /// Begins to follow the configuration's plan, if that has a fault.
    pub(crate) fn with_planned_faults(mut self) -> Self {
        if !self.config.faults.is_empty() {
            let born = self.faults().born;
            for fault in OF_THE_DEVICE {
                if let Some(Trigger::After(age)) = self.config.faults.trigger(fault) {
                    self.wake_at(born + age);
                }
            }
        }
        self
    }

    fn faults(&mut self) -> &mut Faults {
        let (plan, born) = (self.config.faults, self.transport.clock.now());
        let rng = Rng::with_seed(plan.seed);
        self.faults.get_or_insert_with(|| Box::new(Faults { plan, rng, born, ..Faults::default() }))
    }

    /// Has [`Nic::attend_to_faults`] called at that time. No queue pair has the number 0.
    fn wake_at(&mut self, due: Duration) {
        self.transport.timers.push(Timer { due, qpn: 0, epoch: 0 });
    }

    fn condition(&self) -> Condition {
        self.faults.as_ref().map_or(Condition::Working, |faults| faults.condition)
    }

    pub(crate) fn injected(&self, fault: Fault) -> u64 {
        self.faults.as_ref().map_or(0, |faults| faults.injected[fault as usize])
    }

    /// Counts an occasion for `fault`, and says whether it strikes.
    pub(crate) fn suffers(&mut self, fault: Fault) -> bool {
        self.faults.as_mut().is_some_and(|faults| faults.draw(fault, self.transport.clock.now()))
    }

    pub(crate) fn fate_of_command(&mut self) -> Fate {
        if self.condition() != Condition::Working || self.suffers(Fault::CommandHang) {
            Fate::Ignore
        } else if self.suffers(Fault::CommandError) {
            Fate::Fail(status::INT_ERR)
        } else {
            Fate::Run
        }
    }

    /// What a read of the register at `offset` gives, in place of its `value`.
    pub(crate) fn read_under_faults(&mut self, offset: usize, value: u32) -> u32 {
        let [syndrome, wants_reset] = [health_buffer::SYND, health_buffer::RFR]
            .map(|field| field.within(initial_seg::HEALTH_BUFFER));
        let mut bytes = u32::to_be_bytes(match self.condition() {
            Condition::Vanished => u32::MAX,
            Condition::Dead if offset == syndrome.register() => syndrome.place(FIRMWARE_ERROR),
            Condition::Dead if offset == wants_reset.register() => wants_reset.place(1),
            Condition::Working if offset == syndrome.register() && self.is_stalled() => {
                syndrome.place(PROCESSOR_SILENT)
            }
            Condition::Dead | Condition::Working => value,
        });
        self.tamper(Report::Register, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    /// Does what was waiting for a timer.
    #[cold]
    pub(crate) fn attend_to_faults(&mut self) {
        let Some(faults) = &mut self.faults else { return };
        let now = self.transport.clock.now();
        for fault in OF_THE_DEVICE {
            // With no queue to fail yet, it strikes on a later occasion.
            let possible = fault != Fault::CqError || self.transport.host.cqs.len() > 0;
            if possible && faults.is_overdue(fault, now) {
                faults.count(fault);
                faults.due.push(fault);
            }
        }
        for fault in std::mem::take(&mut faults.due) {
            self.inflict(fault);
        }
        self.follow_outage();
        self.follow_firmware();
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.faults.as_ref().is_some_and(|faults| faults.stall_ends.is_some())
    }

    fn begin_stall(&mut self) {
        let end = self.transport.clock.now() + self.config.faults.length(Fault::Stall);
        self.faults().stall_ends = Some(end);
        // The counter moves only when it is read, but firmware has run until now.
        self.firmware.heartbeats += 1;
        self.wake_at(end);
    }

    /// Takes note of the command doorbell, which has a bit for each slot.
    pub(crate) fn ring_commands(&mut self, slots: u32) {
        for slot in (0..u32::BITS).filter(|slot| slots >> slot & 1 != 0) {
            if self.suffers(Fault::SlowCommand) {
                let due =
                    self.transport.clock.now() + self.config.faults.length(Fault::SlowCommand);
                self.faults().slow.push((slot, due));
                self.wake_at(due);
            } else {
                self.firmware.rung |= 1 << slot;
            }
        }
    }

    /// Runs the commands that have waited long enough, for a stall to end or for being slow.
    pub(crate) fn follow_firmware(&mut self) {
        let Some(faults) = &mut self.faults else { return };
        let now = self.transport.clock.now();
        let due = faults.slow.extract_if(.., |slow| slow.1 <= now);
        let slots = due.fold(0, |slots, (slot, _)| slots | 1 << slot);
        self.firmware.rung |= slots;
        if faults.stall_ends.take_if(|end| *end <= now).is_some() || slots != 0 {
            while self.run_commands() {}
        }
    }

    /// Strikes now with a fault of the device as a whole, whatever the plan says.
    pub(crate) fn strike(&mut self, fault: Fault) {
        assert!(OF_THE_DEVICE.contains(&fault), "{fault} needs a packet, a command or a mapping");
        self.faults().count(fault);
        self.inflict(fault);
    }

    fn inflict(&mut self, fault: Fault) {
        match fault {
            Fault::CqError => self.break_a_cq(),
            Fault::LinkDown => self.begin_outage(),
            Fault::Renumber => self.renumber(),
            Fault::Stall => self.begin_stall(),
            Fault::Fatal => self.die(Condition::Dead),
            _ => self.die(Condition::Vanished),
        }
    }

    fn break_a_cq(&mut self) {
        let numbers: Vec<u32> = self.transport.host.cqs.iter().map(|(cqn, _)| cqn).collect();
        let chosen = self.faults().rng.choice(numbers);
        let host = &mut self.transport.host;
        if let Some(cqn) = chosen
            && let Some(cq) = host.cqs.get_mut(cqn)
        {
            cq.reports.failed = true;
            host.raise(Event::CqError { cqn, syndrome: cq_error::CQ_ACCESS_VIOLATION_ERROR });
        }
    }

    /// Stops all DMA and all traffic, and tells nobody.
    fn die(&mut self, how: Condition) {
        self.faults().condition = how.max(self.condition());
        self.forget_objects();
        (self.transport.host.firmware_hung, self.transport.host.dead) = (true, true);
        self.sever();
    }

    /// A reset revives dead firmware, but does not reach a function that has vanished.
    pub(crate) fn reset_faults(&mut self) {
        self.faults
            .iter_mut()
            .for_each(|faults| (faults.stall_ends, faults.slow) = (None, Vec::new()));
        match self.condition() {
            Condition::Working => {}
            Condition::Dead => {
                self.faults().condition = Condition::Working;
                self.follow_outage();
            }
            Condition::Vanished => self.die(Condition::Vanished),
        }
    }
}
