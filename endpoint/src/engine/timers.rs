//! What is done by the clock: health checks, repeated handshakes, and knocks on silent peers.

use std::time::Duration;

use tagwire_hal::Device;

use super::Engine;
use super::connection::{Errand, Phase};

const TICK: Duration = Duration::from_millis(25);
/// A card gives no notice of a death, so a peer that we wait for is knocked on this often.
const KNOCK_INTERVAL: Duration = Duration::from_secs(1);

impl Engine {
    #[cold]
    pub(super) fn run_timers(&mut self) {
        // The lane's messages have not been reported to the NIC's list.
        self.settle_list();
        let now = self.nic.device().now();
        if now < self.next_tick || self.failure.is_some() {
            return;
        }
        self.next_tick = now + TICK;
        self.merge_lane();
        // With a helper to serve it, named contexts need not meet at the firmware's lock.
        if let Err(error) = if self.options.helped { self.nic.check() } else { self.nic.serve() } {
            return self.fail_device(error.into());
        }
        self.schedule_all();
        if !self.matcher.has_removals_pending() {
            self.free_numbers.append(&mut self.stale_numbers);
        }
        // The ring for handshakes may fill, so the next tick begins where this one ran out of room.
        let first = self.first_to_remind.min(self.connections.capacity());
        for index in (first..self.connections.capacity()).chain(0..first) {
            if self.datagrams.has_room() {
                self.first_to_remind = index + 1;
            }
            match self.connections.get(index).map(|connection| connection.phase) {
                Some(Phase::Calling | Phase::Wired) => self.remind(index, now),
                Some(Phase::Ready | Phase::Parting) => self.knock(index, now),
                Some(Phase::Failed(_)) | None => {}
            }
        }
        self.tidy_up();
    }

    fn knock(&mut self, index: usize, now: Duration) {
        let connection = &mut self.connections[index];
        if now < connection.next_reminder {
            return;
        }
        connection.next_reminder = now + KNOCK_INTERVAL;
        let waiting = std::mem::take(&mut connection.probed)
            || connection.awaited > 0
            || connection.phase == Phase::Parting;
        if waiting && !connection.outbox.expects_completion() {
            self.run_errand(index, Errand::Knock);
        }
    }
}
