//! The port as it was last read, and reading it again after a change.

use std::task::{Poll, ready};
use std::time::Duration;
use std::vec;

use tagwire_hal::Device;
use tagwire_ring::codes::port_state;

use crate::firmware::{Command, Firmware, Ticket, TimedWait};
use crate::{Capabilities, Error, Port};

/// The port at one time.
pub(crate) struct Reading {
    port: Port,
    /// What [`Firmware::port_changes`] gave before the first query.
    changes: u64,
}

impl Reading {
    /// Asks firmware about the port, until it is active or `limit` has passed.
    pub(crate) fn when_active<D: Device>(
        firmware: &Firmware<D>,
        capabilities: &Capabilities,
        limit: Duration,
    ) -> Result<Self, Error> {
        let device = &**firmware.device();
        let mut wait = TimedWait::new(device, limit);
        loop {
            let mut query = Query::new(firmware, capabilities);
            let reading = firmware.wait(|| query.poll(firmware, capabilities))?;
            if reading.port.state == port_state::ACTIVE || !wait.pause(device) {
                return Ok(reading);
            }
        }
    }
}

/// A reading that is being taken, one command after the other.
struct Query {
    changes: u64,
    commands: vec::IntoIter<Command>,
    ticket: Option<Ticket>,
    replies: Vec<Vec<u8>>,
}

impl Query {
    fn new(firmware: &Firmware<impl Device>, capabilities: &Capabilities) -> Self {
        let commands = Port::queries(capabilities).into_iter();
        Self { changes: firmware.port_changes(), commands, ticket: None, replies: Vec::new() }
    }

    fn poll(
        &mut self,
        firmware: &Firmware<impl Device>,
        capabilities: &Capabilities,
    ) -> Poll<Result<Reading, Error>> {
        loop {
            if let Some(ticket) = &self.ticket {
                self.replies.push(ready!(firmware.poll(ticket))?);
            }
            let Some(command) = self.commands.next() else {
                let port = Port::parse(capabilities, &self.replies)?;
                return Poll::Ready(Ok(Reading { port, changes: self.changes }));
            };
            self.ticket = Some(firmware.post(command)?);
        }
    }
}

/// The latest reading. All queue pairs that need a newer one share one query.
pub(crate) struct PortCache {
    capabilities: Capabilities,
    latest: Reading,
    query: Option<Query>,
    /// Why the last query failed.
    failure: Option<Error>,
}

impl PortCache {
    pub(crate) fn new(latest: Reading, capabilities: Capabilities) -> Self {
        Self { capabilities, latest, query: None, failure: None }
    }

    pub(crate) fn port(&self) -> Port {
        self.latest.port
    }

    /// Keeps `reading` unless a newer one has overtaken it, and gives its port.
    pub(crate) fn store(&mut self, reading: Reading) -> Port {
        let port = reading.port;
        if reading.changes >= self.latest.changes {
            (self.latest, self.failure) = (reading, None);
        }
        port
    }

    /// For one who begins to wait. The last query may have failed long ago, with nobody to tell.
    pub(crate) fn forget_failure(&mut self) {
        self.failure = None;
    }

    /// The port, once it has been read since [`Firmware::port_changes`] gave `changes`.
    pub(crate) fn poll_since(
        &mut self,
        firmware: &Firmware<impl Device>,
        changes: u64,
    ) -> Poll<Result<Port, Error>> {
        while self.latest.changes < changes {
            self.failure.take().map_or(Ok(()), Err)?;
            self.query.get_or_insert_with(|| Query::new(firmware, &self.capabilities));
            self.advance(firmware);
            if self.query.is_some() {
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(self.port()))
    }

    /// Goes on with the query, which may have outlived the queue pair that began it.
    pub(crate) fn advance(&mut self, firmware: &Firmware<impl Device>) {
        if let Some(query) = &mut self.query
            && let Poll::Ready(outcome) = query.poll(firmware, &self.capabilities)
        {
            self.query = None;
            match outcome {
                Ok(reading) => _ = self.store(reading),
                Err(error) => self.failure = Some(error),
            }
        }
    }
}
