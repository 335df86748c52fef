//! The ways in which a driver reaches the model, and what makes the model run.

mod device;
mod inspector;
mod latch;
mod runner;
mod simulation;
mod vfio_user;

use std::sync::atomic;

pub use self::device::EmulatedDevice;
pub use self::inspector::{Audit, Inspector};
pub use self::simulation::Simulation;
pub use self::vfio_user::{Server, ServerError};
