//! The control path: commands, with the events and health checks that must go
//! on while one waits.

mod channel;
mod command;
mod event_queue;
mod events;
mod health;
mod lifecycle;
mod pages;
mod timeouts;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tagwire_hal::Device;

use self::channel::{Channel, Lane};
pub(crate) use self::command::Command;
use self::event_queue::EventQueue;
use self::events::Notices;
use self::health::{Health, VANISHED, has_vanished};
pub(crate) use self::lifecycle::Resources;
use self::pages::PagePool;
use self::timeouts::Timeouts;
use crate::Error;

/// Why a NIC was stopped. It can be read without the firmware's lock.
#[derive(Clone, Default)]
pub(crate) struct Verdict(Arc<OnceLock<String>>);

impl Verdict {
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.0.get().map_or(Ok(()), |reason| Err(Error::Stopped(reason.clone())))
    }
}

/// Paces a wait that has a deadline.
pub(crate) struct Patience {
    deadline: Duration,
    pause: Duration,
}

impl Patience {
    pub(crate) fn new(device: &impl Device, limit: Duration) -> Self {
        Self { deadline: device.now() + limit, pause: Duration::from_micros(2) }
    }

    /// Pauses, a little longer each time, and says whether to look again.
    pub(crate) fn wait(&mut self, device: &impl Device) -> bool {
        // Judged before the pause, so that a process that was itself stopped looks once more.
        let in_time = device.now() < self.deadline;
        device.pause(self.pause);
        self.pause = (self.pause * 5 / 4).min(Duration::from_millis(20));
        in_time
    }
}

pub(crate) struct Firmware<D: Device> {
    device: Arc<D>,
    channel: Channel<D>,
    pages: PagePool<D>,
    /// Why pages were last denied, to explain the refusal that follows.
    page_shortage: Option<tagwire_hal::Error>,
    events: Option<EventQueue<D>>,
    /// Takes only the last-WQE events, and has room for one from each queue pair.
    last_wqes: Option<EventQueue<D>>,
    timeouts: Timeouts,
    pub(crate) notices: Notices,
    /// Present once firmware is up.
    health: Option<Health>,
    /// The commands that undo bring-up, to be run last first.
    undo: Vec<Command>,
    enabled: bool,
    pub(crate) verdict: Verdict,
}

impl<D: Device> Firmware<D> {
    /// Runs a command. Unless firmware merely refuses it, a failure stops the NIC.
    pub(crate) fn execute(&mut self, command: Command) -> Result<Vec<u8>, Error> {
        self.page_shortage = None;
        match self.run(Lane::General, command) {
            Err(error @ Error::Refused { .. }) => {
                Err(self.page_shortage.take().map_or(error, Error::Host))
            }
            other => other,
        }
    }

    /// Runs a command that a virtual function may be refused, and can do without.
    pub(crate) fn execute_if_allowed(&mut self, command: Command) -> Result<(), Error> {
        match self.execute(command) {
            Err(error @ Error::Refused { .. }) => log::debug!("{error}"),
            other => drop(other?),
        }
        Ok(())
    }

    fn run(&mut self, lane: Lane, command: Command) -> Result<Vec<u8>, Error> {
        self.verdict.check()?;
        self.channel.start(lane, &command)?;
        let limit = self.timeouts.command;
        let mut patience = Patience::new(&*self.device, limit);
        let mut in_time = true;
        loop {
            match self.channel.finish(lane, &command) {
                Ok(Some(reply)) => return Ok(reply),
                Err(refused @ Error::Refused { .. }) => return Err(refused),
                Err(error) => return Err(self.stop(error.to_string())),
                Ok(None) if !in_time => {
                    let error = Error::Timeout { what: command.name(), limit };
                    return Err(self.stop(error.to_string()));
                }
                Ok(None) => {}
            }
            // A page command is itself the answer to an event.
            if lane == Lane::General {
                self.serve()?;
            } else {
                self.check_health()?;
            }
            in_time = patience.wait(&*self.device);
        }
    }

    /// Handles events, and now and then checks the firmware's health.
    pub(crate) fn serve(&mut self) -> Result<(), Error> {
        self.verdict.check()?;
        self.serve_events().map_err(|error| self.stop(error.to_string()))?;
        self.check_health()
    }

    fn check_health(&mut self) -> Result<(), Error> {
        let trouble = match &mut self.health {
            Some(health) => health.diagnose(&*self.device, &self.timeouts),
            // Firmware that is starting or ending has no heartbeat.
            None => has_vanished(&*self.device).then(|| VANISHED.into()),
        };
        trouble.map_or(Ok(()), |reason| Err(self.stop(reason)))
    }

    /// Resets the device, so that all its memory is the host's again, and
    /// fails every later call. The first reason given is the one kept.
    pub(crate) fn stop(&mut self, reason: String) -> Error {
        let reason = self.verdict.0.get_or_init(|| {
            log::error!("stopping the NIC because {reason}");
            if let Err(error) = self.device.reset() {
                log::error!("{error}");
            }
            reason
        });
        Error::Stopped(reason.clone())
    }
}
