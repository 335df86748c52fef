//! The control path: commands, with the events, pages and health checks that
//! must go on while they run.

mod backoff;
mod command;
mod command_queue;
mod control;
mod event_queue;
mod events;
mod health;
mod kind;
mod last_wqe;
mod lifecycle;
mod pages;
mod slot;
mod timeouts;

pub(crate) use self::backoff::TimedWait;
pub(crate) use self::command::{Answer, Command};
pub(crate) use self::command_queue::Ticket;
pub(crate) use self::control::Firmware;
pub(crate) use self::kind::Kind;
pub(crate) use self::lifecycle::{Hca, Resources};
