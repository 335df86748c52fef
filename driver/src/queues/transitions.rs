//! Taking a queue pair from creation to destruction, one posted command at a time.

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::Pkey;
use tagwire_ring::codes::any_state_to;
use tagwire_ring::ifc::{qp_2err_in, rst2init_qp_in};

use super::context::with_pkey_index;
use crate::firmware::{Command, Kind, Ticket};
use crate::{Error, Nic};

const LAST_WQE_LIMIT: Duration = Duration::from_secs(1);

/// Something that is still to be done.
enum Step {
    /// Wait until the event queue has room for its last-WQE event.
    AwaitEventRoom,
    Create(Command),
    /// Go from reset to init, once the P_Key table has been read since the port's last change.
    Initialise {
        command: Command,
        pkey: Pkey,
        port_changes: Option<u64>,
    },
    Modify(Command),
    /// Go to the error state. Destroying it outright would lose a shared buffer that it is filling.
    Fail,
    /// Wait for the NIC to return that buffer.
    AwaitLastWqe {
        deadline: Duration,
    },
    Destroy,
}

/// Which step a posted command is for.
#[derive(Clone, Copy)]
enum Posted {
    Create,
    Initialise,
    Modify,
    Fail,
    Destroy,
}

/// What firmware has done for one queue pair, and what it has yet to do.
pub(super) struct Transitions {
    steps: VecDeque<Step>,
    posted: Option<(Posted, Ticket)>,
    /// It stays after destruction.
    number: u32,
    exists: bool,
    is_ending: bool,
    /// Its completion queue, for as long as it has a claim to room for a last-WQE event.
    event_room: Option<u32>,
    /// The failure that is yet to be reported.
    failure: Option<Error>,
}

impl Transitions {
    /// Plans creation. `event_room` names the completion queue of one that draws shared buffers.
    pub(super) fn new(
        nic: &Nic<impl Device>,
        [create, initialise]: [Command; 2],
        pkey: Pkey,
        event_room: Option<u32>,
    ) -> Self {
        let mut steps = VecDeque::new();
        if let Some(cqn) = event_room {
            nic.firmware().claim_last_wqe_room(cqn);
            steps.push_back(Step::AwaitEventRoom);
        }
        steps.push_back(Step::Create(create));
        steps.push_back(Step::Initialise { command: initialise, pkey, port_changes: None });
        let (exists, is_ending) = (false, false);
        Self { steps, posted: None, number: 0, exists, is_ending, event_room, failure: None }
    }

    pub(super) fn number(&self) -> u32 {
        self.number
    }

    /// Plans these transitions after all others. A failure that is yet to be reported drops them.
    pub(super) fn modify(&mut self, commands: [Command; 2]) {
        if self.is_ending {
            self.failure = Some(Error::NoQueuePair);
        } else if self.failure.is_none() {
            self.steps.extend(commands.map(Step::Modify));
        }
    }

    /// Plans destruction, in place of all that the device has not seen.
    pub(super) fn end(&mut self, nic: &Nic<impl Device>) {
        self.failure = None;
        if !std::mem::replace(&mut self.is_ending, true) {
            self.posted.take_if(|(_, ticket)| nic.firmware().withdraw(ticket));
            self.steps = [Step::Fail, Step::Destroy].into();
        }
    }

    /// Ready when nothing is left to do, with any failure that has not been reported.
    pub(super) fn outcome(&mut self) -> Poll<Result<(), Error>> {
        if self.posted.is_some() || !self.steps.is_empty() {
            return Poll::Pending;
        }
        Poll::Ready(self.failure.take().map_or(Ok(()), Err))
    }

    /// Does all that needs no waiting.
    pub(super) fn advance(&mut self, nic: &Nic<impl Device>) {
        while let Poll::Ready(outcome) = self.step(nic) {
            match outcome {
                Ok(()) => {}
                Err(error) if self.is_ending => {
                    tagwire_hal::debug!(
                        "while queue pair {:#x} is destroyed: {error}",
                        self.number
                    );
                }
                Err(error) => (self.steps, self.failure) = (VecDeque::new(), Some(error)),
            }
        }
    }

    /// Takes one answer, or does one step. Pending if it can do neither.
    fn step(&mut self, nic: &Nic<impl Device>) -> Poll<Result<(), Error>> {
        if let Some((posted, ticket)) = &self.posted {
            let (posted, answer) = (*posted, ready!(nic.firmware().poll(ticket)));
            self.posted = None;
            return Poll::Ready(match answer {
                Ok(reply) => {
                    self.record(nic, posted, &reply);
                    Ok(())
                }
                // Its IOVAs are about to be reused, so a queue pair that stays must not run.
                Err(error) if matches!(posted, Posted::Destroy) => Err(nic.stop(error.to_string())),
                Err(error) => Err(error),
            });
        }
        let Some(step) = self.steps.pop_front() else {
            // A queue pair spends its life here, so it keeps no memory for steps.
            self.steps.shrink_to_fit();
            return Poll::Pending;
        };
        self.begin(nic, step)
    }

    /// Posts the command of `step`, if it has one. A step that must wait is put back.
    fn begin(&mut self, nic: &Nic<impl Device>, step: Step) -> Poll<Result<(), Error>> {
        let (firmware, qpn) = (nic.firmware(), self.number);
        let (posted, command) = match step {
            Step::AwaitEventRoom => match firmware.poll_last_wqe_room(nic.resources.uar) {
                Poll::Pending => return self.put_back(step),
                ready => return ready,
            },
            Step::Create(command) => (Posted::Create, command),
            Step::Initialise { command, pkey, port_changes } => {
                // The count is taken once, so that a port that keeps changing cannot hold it up.
                let changes = port_changes.unwrap_or_else(|| nic.begin_pkey_lookup());
                let Poll::Ready(index) = nic.poll_pkey_index(pkey, changes)? else {
                    let port_changes = Some(changes);
                    return self.put_back(Step::Initialise { command, pkey, port_changes });
                };
                (Posted::Initialise, with_pkey_index(command, index).with(rst2init_qp_in::QPN, qpn))
            }
            Step::Modify(_) if !self.exists => return Poll::Ready(Err(Error::NoQueuePair)),
            Step::Modify(command) => (Posted::Modify, command.with(rst2init_qp_in::QPN, qpn)),
            Step::Fail if self.exists && firmware.is_last_wqe_awaited(qpn) => {
                (Posted::Fail, Command::short(any_state_to::ERR_QP).with(qp_2err_in::QPN, qpn))
            }
            Step::Fail => return Poll::Ready(Ok(())),
            Step::AwaitLastWqe { deadline } => {
                // Judged before the look, so that a process that was itself stopped looks once more.
                let in_time = nic.device().now() < deadline;
                firmware.serve()?;
                let (what, limit) = ("returning a receive buffer", LAST_WQE_LIMIT);
                return match firmware.is_last_wqe_awaited(qpn) {
                    false => Poll::Ready(Ok(())),
                    true if in_time => self.put_back(step),
                    true => Poll::Ready(Err(Error::Timeout { what, limit })),
                };
            }
            Step::Destroy => {
                if let Some(cqn) = self.event_room.take() {
                    firmware.release_last_wqe_room(cqn);
                }
                if !std::mem::take(&mut self.exists) {
                    return Poll::Ready(Ok(()));
                }
                firmware.set_last_wqe_awaited(qpn, false);
                (Posted::Destroy, Kind::QP.destroy(qpn))
            }
        };
        self.posted = Some((posted, firmware.post(command)?));
        Poll::Ready(Ok(()))
    }

    fn put_back(&mut self, step: Step) -> Poll<Result<(), Error>> {
        self.steps.push_front(step);
        Poll::Pending
    }

    /// Takes note of a command that has succeeded.
    fn record(&mut self, nic: &Nic<impl Device>, posted: Posted, reply: &[u8]) {
        match posted {
            Posted::Create => (self.number, self.exists) = (Kind::QP.number_in(reply), true),
            Posted::Initialise if self.event_room.is_some() => {
                nic.firmware().set_last_wqe_awaited(self.number, true);
            }
            Posted::Fail => {
                let deadline = nic.device().now() + LAST_WQE_LIMIT;
                self.steps.push_front(Step::AwaitLastWqe { deadline });
            }
            Posted::Initialise | Posted::Modify | Posted::Destroy => {}
        }
    }
}
