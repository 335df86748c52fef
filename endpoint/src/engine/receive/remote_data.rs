//! Pairing one peer's offers with the remote data that was sent ahead of them.
//!
//! Shared buffers are reported in order, so there the data comes first. A match in the NIC may be
//! reported before it.

use std::collections::VecDeque;

use crate::engine::handles::ReceiveId;
use crate::engine::protocol::{OfferId, Violation, require};

#[derive(Default)]
pub(super) struct RemoteData {
    /// Data whose offer has not been seen.
    early: VecDeque<(OfferId, u64)>,
    /// Receives that the NIC has matched, and whose data has not been seen.
    awaited: VecDeque<(OfferId, ReceiveId)>,
}

fn take<T>(pairs: &mut VecDeque<(OfferId, T)>, offer: OfferId) -> Option<T> {
    pairs.remove(pairs.iter().position(|pair| pair.0 == offer)?).map(|pair| pair.1)
}

impl RemoteData {
    /// Gives the receive that was waiting for `data`, or else keeps that. The NIC's list has `tags` slots.
    pub(super) fn add(
        &mut self,
        offer: OfferId,
        data: u64,
        tags: u16,
    ) -> Result<Option<ReceiveId>, Violation> {
        let receive = take(&mut self.awaited, offer);
        if receive.is_none() {
            // Each but the newest is for an offer that is landing in a slot of the list.
            let is_expected = self.early.len() <= usize::from(tags) + 1 && offer.has_data();
            require(is_expected, "remote data comes for no message")?;
            self.early.push_back((offer, data));
        }
        Ok(receive)
    }

    pub(super) fn take(&mut self, offer: OfferId) -> Option<u64> {
        take(&mut self.early, offer)
    }

    /// Like [`RemoteData::take`]. If there is none yet, `receive` waits for it.
    pub(super) fn take_or_await(&mut self, offer: OfferId, receive: ReceiveId) -> Option<u64> {
        let data = self.take(offer);
        self.awaited.extend(data.is_none().then_some((offer, receive)));
        data
    }

    pub(super) fn is_awaited_by(&self, receive: ReceiveId) -> bool {
        self.awaited.iter().any(|pair| pair.1 == receive)
    }
}
