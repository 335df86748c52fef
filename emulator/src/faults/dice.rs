//! When each fault of a plan strikes.

use std::time::Duration;

use fastrand::Rng;
use tagwire_hal::logging::Level;

use crate::clock::Clock;
use crate::fault_plan::{Fault, FaultPlan, Trigger};

/// The draws of one NIC's plan, and the count of what has struck.
pub(super) struct Dice {
    plan: FaultPlan,
    rng: Rng,
    clock: Clock,
    born: Duration,
    occasions: [u64; Fault::ALL.len()],
    injected: [u64; Fault::ALL.len()],
}

impl Dice {
    pub(super) fn new(plan: FaultPlan, clock: Clock) -> Self {
        let (rng, born) = (Rng::with_seed(plan.seed()), clock.now());
        Self { plan, rng, clock, born, occasions: [0; _], injected: [0; _] }
    }

    pub(super) fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    pub(super) fn length(&self, fault: Fault) -> Duration {
        self.plan.length(fault)
    }

    /// Counts an occasion for `fault`, and says whether it strikes.
    pub(super) fn draw(&mut self, fault: Fault) -> bool {
        self.occasions[fault as usize] += 1;
        let strikes = match self.plan.trigger(fault) {
            None => false,
            Some(Trigger::Chance(millionths)) => Trigger::draw(millionths, &mut self.rng),
            Some(Trigger::At(count)) => self.occasions[fault as usize] == count,
            Some(Trigger::After(_)) => self.is_overdue(fault),
        };
        if strikes {
            self.count(fault);
        }
        strikes
    }

    /// The time at which `fault` is to strike, if the plan gives one.
    pub(super) fn due(&self, fault: Fault) -> Option<Duration> {
        let Some(Trigger::After(age)) = self.plan.trigger(fault) else { return None };
        Some(self.born + age)
    }

    pub(super) fn is_overdue(&self, fault: Fault) -> bool {
        self.injected(fault) == 0 && self.due(fault).is_some_and(|due| self.clock.now() >= due)
    }

    /// Counts a strike, and logs it.
    pub(super) fn count(&mut self, fault: Fault) {
        self.injected[fault as usize] += 1;
        let is_routine = matches!(
            fault,
            Fault::Delay
                | Fault::Loss
                | Fault::NotReady
                | Fault::Abort
                | Fault::SlowCommand
                | Fault::Duplicate
                | Fault::Reorder
        );
        tagwire_hal::log!(if is_routine { Level::Debug } else { Level::Info }, "fault: {fault}");
    }

    pub(super) fn injected(&self, fault: Fault) -> u64 {
        self.injected[fault as usize]
    }
}
