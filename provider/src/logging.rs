//! The log, on standard error.

use crate::errno::{Result, refuse};
use crate::sys::FI_EINVAL;

/// It takes no lock, which a thread of the parent might hold for ever in a forked child.
struct StandardError;

impl log::Log for StandardError {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = format!("tagwire: {}\n", record.args());
        _ = rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), line.as_bytes()));
    }

    fn flush(&self) {}
}

/// Sends the log to standard error.
pub fn start_logging() -> Result {
    let level = tagwire::plumbing::log_level();
    // It is set already if this is not the first fabric.
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(*level.as_ref().unwrap_or(&log::LevelFilter::Warn));
    }
    level.map(drop).map_err(|error| refuse(FI_EINVAL, error))
}
