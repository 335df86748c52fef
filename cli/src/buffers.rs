//! The kinds of buffer that a command can use.

use std::collections::HashMap;

use tagwire::{Buffer, Endpoint, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Buffers {
    /// From the endpoint, so that the NIC reaches them directly
    Registered,
    /// Plain vectors, as MPI programs have
    Unregistered,
    /// Some of each
    Mixed,
}

impl Buffers {
    /// Whether to register a buffer, given what `mixed` would choose.
    pub fn registers(self, if_mixed: bool) -> bool {
        self == Self::Registered || (self == Self::Mixed && if_mixed)
    }
}

/// Keeps registered buffers for reuse, because registering is slow on a card.
#[derive(Default)]
pub struct Pool(HashMap<usize, Vec<Buffer>>);

impl Pool {
    pub fn take(
        &mut self,
        endpoint: &Endpoint,
        len: usize,
        registered: bool,
    ) -> Result<Buffer, Error> {
        if !registered {
            return Ok(vec![0; len].into());
        }
        let capacity = len.max(4096).next_power_of_two();
        let spare = self.0.get_mut(&capacity).and_then(Vec::pop);
        let mut buffer = spare.map_or_else(|| endpoint.allocate(capacity), Ok)?;
        buffer.resize(len);
        Ok(buffer)
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        if buffer.is_registered() {
            self.0.entry(buffer.capacity()).or_default().push(buffer);
        }
    }
}
