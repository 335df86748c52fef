//! Finding a receive by its token, for callers who do not keep their requests.

use hashbrown::HashMap;

use super::Engine;
use super::lane::LANE_SLOTS;
use super::queues::{Reader, Ticket};
use super::receiving::{Receive, Step};
use crate::Request;

/// A table this short is simply searched.
const SHORT: usize = LANE_SLOTS + 32;

/// The newest receive that was posted with each queue and token, which may have ended since.
/// It exists only for a while after a long table was searched, so other callers never pay for it.
pub(super) type Tokens = Option<HashMap<(u32, u64), u32>>;

fn key(ticket: Ticket) -> (u32, u64) {
    (ticket.queue, ticket.token)
}

fn can_be_cancelled(receive: &Receive) -> bool {
    receive.step == Step::Posted(None)
        && matches!(receive.ticket.reader, Reader::Queue | Reader::Pieces)
}

impl Engine {
    #[cold]
    pub(super) fn note_token(&mut self, id: u32) {
        let most = 2 * self.receives.table.capacity();
        self.tokens.take_if(|tokens| tokens.len() > most);
        if let Some(tokens) = &mut self.tokens {
            tokens.insert(key(self.receives.table[id as usize].ticket), id);
        }
    }

    pub(crate) fn cancel_token(&mut self, ticket: Ticket) -> bool {
        let table = &self.receives.table;
        let fits =
            |receive: &Receive| can_be_cancelled(receive) && key(receive.ticket) == key(ticket);
        let search = || table.iter().find(|(_, receive)| fits(receive)).map(|(id, _)| id as u32);
        let index = || {
            let posted = table.iter().filter(|(_, receive)| can_be_cancelled(receive));
            posted.map(|(id, receive)| (key(receive.ticket), id as u32)).collect()
        };
        let found = match table.capacity() {
            ..=SHORT => search(),
            _ => match self.tokens.get_or_insert_with(index).get(&key(ticket)) {
                Some(&id) if table.get(id as usize).is_some_and(fits) => Some(id),
                // An older receive may have the same token.
                Some(_) => search(),
                None => None,
            },
        };
        let request = found.map(|index| Request { index, serial: table[index as usize].serial });
        request.map(|request| self.cancel(request)).is_some()
    }
}
