//! The order in which a ring entry changes hands. `trials/tests/models.rs` checks this very file.

use super::barrier;

/// Writes an entry's body, and then the flag that hands it over.
#[inline(always)]
pub(crate) fn give(write_body: impl FnOnce(), write_flag: impl FnOnce()) {
    write_body();
    barrier::to_device();
    write_flag();
}

/// Reads an entry's body, if its flag has just been seen to be `ready`.
#[inline(always)]
pub(crate) fn take<T>(ready: bool, read_body: impl FnOnce() -> T) -> Option<T> {
    if !ready {
        return None;
    }
    barrier::from_device();
    Some(read_body())
}
