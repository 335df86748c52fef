//! The sender of a message whose entry waits in a queue.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tagwire::Address;
use tagwire::plumbing::running_time;

use super::Entries;
use crate::boundary::lock;
use crate::sys::*;

/// How long a reader waits for names to say whether they are the sender's. A name that takes
/// longer is never waited for again.
const PROBE_WAIT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(100);

/// It is given a number only when the entry is read, as numbers may change hands until then.
pub struct Sender {
    address: Address,
    entries: Arc<Mutex<Entries>>,
    /// Whether its endpoint has `FI_SOURCE_ERR`.
    must_be_known: bool,
}

impl Sender {
    pub fn new(address: Address, entries: Arc<Mutex<Entries>>, must_be_known: bool) -> Self {
        Self { address, entries, must_be_known }
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn must_be_known(&self) -> bool {
        self.must_be_known
    }

    pub fn number(&self) -> Option<fi_addr_t> {
        let (mut start, mut may_wait) = (None, true);
        loop {
            if let Some(found) = lock(&self.entries).find_sender(&self.address, may_wait) {
                return found.map(u64::from);
            }
            let start = *start.get_or_insert_with(running_time);
            std::thread::sleep(PAUSE);
            may_wait = running_time() - start < PROBE_WAIT;
        }
    }
}
