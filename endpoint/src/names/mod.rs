//! Reaching an endpoint by `HOST:PORT`. Its address is fetched over TCP, on any device.

mod error;
mod exchange;
mod host_port;
mod listener;
mod lookup;
mod resolver;

pub use error::{NameError, NameFailure};
pub use host_port::HostPort;
pub(crate) use listener::Listener;
pub use lookup::Lookup;
pub(crate) use resolver::pending;

/// How often a thread that waits reads the clock, which [`tagwire_hal::running_time`] needs.
const TICK: std::time::Duration = std::time::Duration::from_millis(100);
