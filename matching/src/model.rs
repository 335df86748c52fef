//! MPI's matching rules as two plain lists: the oracle for tests and fuzzing.

use crate::{Label, Pattern};

/// Receives and messages that wait for each other, each under the caller's number.
#[derive(Clone, Debug, Default)]
pub struct Linear {
    /// Posted receives, oldest first.
    pub receives: Vec<(u32, Pattern)>,
    /// Waiting messages, oldest first.
    pub messages: Vec<(u32, Label)>,
}

impl Linear {
    /// Posts a receive, or gives the message that it takes at once.
    pub fn post(&mut self, receive: u32, pattern: Pattern) -> Option<u32> {
        let found = self.messages.iter().position(|(_, label)| pattern.fits(*label));
        if found.is_none() {
            self.receives.push((receive, pattern));
        }
        Some(self.messages.remove(found?).0)
    }

    /// Queues a message, or gives the receive that it takes at once.
    pub fn arrive(&mut self, message: u32, label: Label) -> Option<u32> {
        let found = self.receives.iter().position(|(_, pattern)| pattern.fits(label));
        if found.is_none() {
            self.messages.push((message, label));
        }
        Some(self.receives.remove(found?).0)
    }
}
