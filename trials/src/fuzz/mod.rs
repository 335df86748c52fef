//! The bodies of the fuzz targets.
//!
//! Each takes any bytes, and says how much of what they asked for took effect,
//! so that a test can tell when the seeds have gone stale.

mod arena;
mod faulty_device;
mod faulty_driver;
mod faulty_peer;
mod matching;
mod script;

pub use faulty_device::faulty_device;
pub use faulty_driver::{capture_any_requests, faulty_driver, faulty_network};
pub use faulty_peer::faulty_peer;
pub use matching::matching;
pub use tagwire_ring::round_trip::check as descriptors;
