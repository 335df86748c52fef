//! The parts of the control path, behind one lock.
//!
//! A command takes milliseconds on a card. So it is posted, and whoever comes next moves it on.
//! Nothing pauses while it holds the lock.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use tagwire_hal::{Device, Locked};

use super::backoff::Backoff;
use super::command::{Answer, Command};
use super::command_queue::{CommandQueue, Priority, Ticket};
use super::events::Events;
use super::health::{Health, VANISHED, has_vanished};
use super::kind::Kind;
use super::last_wqe::LastWqeEvents;
use super::pages::Pages;
use super::slot::CommandSlot;
use super::timeouts::Timeouts;
use crate::Error;

struct Parts<D: Device> {
    commands: CommandQueue<D>,
    pages: Pages<D>,
    events: Events<D>,
    last_wqes: LastWqeEvents<D>,
    /// Present while firmware is up.
    health: Option<Health>,
    timeouts: Timeouts,
}

/// A function's firmware. Unless it merely refuses a command, its failure stops the NIC.
pub(crate) struct Firmware<D: Device> {
    device: Arc<D>,
    parts: Mutex<Parts<D>>,
    /// Why the NIC was stopped. It is set under the lock, and can be read without.
    stop_reason: OnceLock<String>,
}

impl<D: Device> Firmware<D> {
    pub(super) fn new(device: &Arc<D>, timeouts: Timeouts) -> Result<Self, Error> {
        let [general, for_pages] = CommandSlot::first_and_last(device, timeouts.command)?;
        let parts = Mutex::new(Parts {
            commands: CommandQueue::new(general),
            pages: Pages::new(device, for_pages),
            events: Events::new(),
            last_wqes: LastWqeEvents::new(device),
            health: None,
            timeouts,
        });
        Ok(Self { device: Arc::clone(device), parts, stop_reason: OnceLock::new() })
    }

    pub(crate) fn device(&self) -> &Arc<D> {
        &self.device
    }

    fn lock(&self) -> Locked<'_, Parts<D>> {
        Locked::new(&self.parts)
    }

    /// Takes the lock, unless the NIC has been stopped.
    fn running(&self) -> Result<Locked<'_, Parts<D>>, Error> {
        let parts = self.lock();
        self.check().map(|()| parts)
    }

    // Commands.

    /// Queues a command. [`Self::poll`] starts it in its turn, and gives its answer.
    pub(crate) fn post(&self, command: Command) -> Result<Ticket, Error> {
        Ok(self.running()?.commands.post(command, Priority::Background))
    }

    /// Takes a command back, unless the device has seen it. Says whether it did.
    pub(crate) fn withdraw(&self, ticket: &Ticket) -> bool {
        self.lock().commands.withdraw(ticket)
    }

    /// Takes the answer to a command if that has come, and otherwise does what it may wait for.
    pub(crate) fn poll(&self, ticket: &Ticket) -> Poll<Answer> {
        let parts = &mut *self.running()?;
        let take = |parts: &mut Parts<D>| parts.commands.take(ticket).map_err(|it| self.fatal(it));
        if let Some(answer) = take(parts)? {
            return Poll::Ready(answer);
        }
        self.serve_locked(parts)?;
        take(parts)?.map_or(Poll::Pending, Poll::Ready)
    }

    /// Runs a command, and waits for its answer.
    pub(crate) fn execute(&self, command: Command) -> Answer {
        let ticket = self.running()?.commands.post(command, Priority::Blocking);
        self.wait(|| self.poll(&ticket))
    }

    /// Runs a command that a virtual function may be refused, and can do without.
    pub(crate) fn execute_if_allowed(&self, command: Command) -> Result<(), Error> {
        match self.execute(command) {
            Err(error @ Error::Refused { .. }) => tagwire_hal::debug!("{error}"),
            other => drop(other?),
        }
        Ok(())
    }

    /// Pauses until `poll` is ready. That must serve the firmware, whose deadlines end the wait.
    pub(crate) fn wait<T>(&self, mut poll: impl FnMut() -> Poll<T>) -> T {
        let (mut backoff, mut answered) = (Backoff::new(), 0);
        loop {
            if let Poll::Ready(outcome) = poll() {
                return outcome;
            }
            // Each command in a series gets short pauses at first.
            let latest = self.answered();
            if std::mem::replace(&mut answered, latest) != latest {
                backoff = Backoff::new();
            }
            backoff.pause(&*self.device);
        }
    }

    /// How many commands have ended so far.
    pub(crate) fn answered(&self) -> u64 {
        self.lock().commands.answered()
    }

    pub(crate) fn has_commands_pending(&self) -> bool {
        self.running().is_ok_and(|parts| {
            parts.commands.is_busy() || parts.commands.has_answers() || parts.pages.is_busy()
        })
    }

    /// Waits until firmware has answered all that was posted.
    pub(super) fn finish_commands(&self) -> Result<(), Error> {
        self.wait(|| {
            let parts = self.served()?;
            let is_busy = parts.commands.is_busy() || parts.last_wqes.is_growing();
            if is_busy { Poll::Pending } else { Poll::Ready(Ok(())) }
        })
    }

    // Serving, and stopping.

    /// Handles events, moves commands on, and now and then checks the firmware's health.
    pub(crate) fn serve(&self) -> Result<(), Error> {
        self.served().map(drop)
    }

    /// Serves, and keeps the lock.
    fn served(&self) -> Result<Locked<'_, Parts<D>>, Error> {
        let mut parts = self.running()?;
        self.serve_locked(&mut parts).map(|()| parts)
    }

    fn serve_locked(&self, parts: &mut Parts<D>) -> Result<(), Error> {
        let (device, now) = (&*self.device, self.device.now());
        parts.events.serve(device, &mut parts.pages).map_err(|reason| self.stop_locked(reason))?;
        let wanted_pages = parts.pages.is_busy();
        parts.pages.advance(now).map_err(|error| self.fatal(error))?;
        if let Some(cause) = parts.pages.take_shortage() {
            parts.commands.note_page_shortage(cause);
        }
        (parts.commands.advance())
            .and_then(|()| parts.last_wqes.advance(&mut parts.commands))
            .and_then(|()| parts.commands.check_deadline(now, wanted_pages))
            .map_err(|error| self.fatal(error))?;
        let trouble = match &mut parts.health {
            Some(health) => health.diagnose(device, &parts.timeouts),
            // Firmware that is starting or ending has no heartbeat.
            None => has_vanished(device).then(|| VANISHED.into()),
        };
        trouble.map_or(Ok(()), |reason| Err(self.stop_locked(reason)))
    }

    pub(super) fn expect_heartbeat(&self, is_expected: bool) {
        self.lock().health = is_expected.then(Health::default);
    }

    pub(super) fn timeouts(&self) -> Timeouts {
        self.lock().timeouts
    }

    pub(super) fn set_timeouts(&self, timeouts: Timeouts) {
        self.lock().timeouts = timeouts;
    }

    /// Fails if the NIC has been stopped.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.stop_reason.get().map_or(Ok(()), |reason| Err(Error::Stopped(reason.clone())))
    }

    /// Resets the device, so that all its memory is the host's again, and
    /// fails every later call. The first reason given is the one kept.
    pub(crate) fn stop(&self, reason: String) -> Error {
        // No command may be started during the reset.
        let _parts = self.lock();
        self.stop_locked(reason)
    }

    fn fatal(&self, error: Error) -> Error {
        self.stop_locked(error.to_string())
    }

    fn stop_locked(&self, reason: String) -> Error {
        let reason = self.stop_reason.get_or_init(|| {
            tagwire_hal::error!("stopping the NIC because {reason}");
            if let Err(error) = self.device.reset() {
                tagwire_hal::error!("{error}");
            }
            reason
        });
        Error::Stopped(reason.clone())
    }

    // Pages, at bring-up and teardown.

    pub(super) fn give_pages(&self, function: u16, count: usize) -> Result<(), Error> {
        self.lock().pages.give(function, count);
        self.wait(|| self.served()?.pages.outcome())
    }

    /// Asks for every page back, and says whether firmware now has none.
    pub(super) fn take_all_pages(&self) -> Result<bool, Error> {
        self.lock().pages.take_all();
        self.wait(|| self.served()?.pages.outcome())?;
        let pages = &self.lock().pages;
        Ok(pages.count_lent() == 0 && !pages.is_busy())
    }

    // The general event queue.

    /// Gives the command that creates the queue.
    pub(super) fn prepare_events(&self, uar: u32, xrq_errors: bool) -> Result<Command, Error> {
        self.lock().events.prepare(&self.device, uar, xrq_errors)
    }

    pub(super) fn start_events(&self, number: u32) {
        self.lock().events.start(&self.device, number);
    }

    /// Runs the `command` that destroys the queue, and only then frees its ring.
    pub(super) fn destroy_event_queue(&self, command: Command) -> Result<(), Error> {
        let _ring = self.lock().events.retire();
        self.execute(command).map(drop).map_err(|error| self.stop(error.to_string()))
    }

    /// Gives the count of the events of completion queue `cqn`.
    pub(crate) fn add_cq(&self, cqn: u32) -> Arc<AtomicU32> {
        self.lock().events.add_cq(cqn)
    }

    pub(crate) fn remove_cq(&self, cqn: u32) {
        let mut parts = self.lock();
        parts.events.remove_cq(cqn);
        parts.last_wqes.remove_cq(cqn);
    }

    /// How often the subnet manager may have rewritten the port's P_Key table.
    pub(crate) fn port_changes(&self) -> u64 {
        self.lock().events.port_changes()
    }

    // Last-WQE events.

    /// Waits until there is room for the events of `pairs` more queue pairs on `cqn`.
    pub(crate) fn reserve_last_wqe_room(
        &self,
        cqn: u32,
        pairs: u32,
        uar: u32,
    ) -> Result<(), Error> {
        let before = self.lock().last_wqes.reserve(cqn, pairs);
        self.wait(|| self.poll_last_wqe_room(uar))
            .inspect_err(|_| self.lock().last_wqes.restore_reservation(cqn, before))
    }

    /// Counts a queue pair on `cqn` that will have an event.
    pub(crate) fn claim_last_wqe_room(&self, cqn: u32) {
        self.lock().last_wqes.add_pair(cqn);
    }

    pub(crate) fn release_last_wqe_room(&self, cqn: u32) {
        self.lock().last_wqes.remove_pair(cqn);
    }

    /// Ready once there is all the room that has been claimed or reserved.
    pub(crate) fn poll_last_wqe_room(&self, uar: u32) -> Poll<Result<(), Error>> {
        let parts = &mut *self.running()?;
        if let ready @ Poll::Ready(_) = parts.last_wqes.poll_room(&mut parts.commands, uar) {
            return ready;
        }
        self.serve_locked(parts)?;
        parts.last_wqes.poll_room(&mut parts.commands, uar)
    }

    /// Notes whether the event of queue pair `qpn` is still to come.
    pub(crate) fn set_last_wqe_awaited(&self, qpn: u32, is_awaited: bool) {
        self.lock().last_wqes.set_awaited(qpn, is_awaited);
    }

    pub(crate) fn is_last_wqe_awaited(&self, qpn: u32) -> bool {
        self.lock().last_wqes.is_awaited(qpn)
    }

    pub(super) fn destroy_last_wqe_queue(&self) -> Result<(), Error> {
        let number = self.lock().last_wqes.retire();
        number.map_or(Ok(()), |number| self.execute(Kind::EQ.destroy(number)).map(drop))
    }
}
