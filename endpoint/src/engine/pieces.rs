//! A receive that takes many untagged messages, each into the next piece of its buffer.
//!
//! It stays posted while each message gets a receive of its own for its piece.

use tagwire_matching::{Label, Pattern};

use super::Engine;
use super::completions::Finished;
use super::queues::{Reader, Ticket};
use super::receiving::{Claimed, Step};
use crate::buffer::Cutter;
use crate::{Buffer, Error, Kind, Rejected, Request};

pub(super) struct Pieces {
    cutter: Cutter,
    /// With less room than this, it takes no more.
    least: usize,
    unfinished: usize,
}

impl Engine {
    pub(crate) fn receive_many(
        &mut self,
        buffer: Buffer,
        least: usize,
        ticket: Ticket,
    ) -> Result<Request, Rejected> {
        if let Err(error) = self.check_receive_limit(ticket.queue) {
            return Err(Rejected { error, buffer });
        }
        if buffer.is_vectored() {
            let error =
                Error::Invalid("a vectored buffer takes one message; post its parts singly");
            return Err(Rejected { error, buffer });
        }
        self.queues[ticket.queue as usize].receives += 1;
        let (cutter, pattern) = (Cutter::new(buffer), Pattern::untagged(None));
        let ticket = Ticket { reader: Reader::Pieces, ..ticket };
        let request = self.add_receive(cutter.stub(), ticket, None, 0);
        self.pieces.insert(request.index, Pieces { cutter, least: least.max(1), unfinished: 0 });
        self.matcher.post(request.index, pattern, false, &mut self.receives);
        // A message that is waiting fits no older receive, so `piece_for` finds this one or none.
        while let Some((label, len)) =
            self.matcher.peek(&pattern).map(|(label, message)| (label, message.len()))
            && let Some(piece) = self.piece_for(label, len)
            && let Some((label, message)) = self.matcher.take(&pattern)
        {
            self.stats.matched_software += 1;
            self.give(piece, Claimed(label, message));
        }
        self.pump_flagged();
        Ok(request)
    }

    /// A receive for an untagged message, if the oldest that fits it is one for many.
    pub(super) fn piece_for(&mut self, label: Label, len: usize) -> Option<u32> {
        loop {
            let id = self.matcher.oldest_in_software(label)?;
            let pieces = self.pieces.get_mut(&id)?;
            // Only a message that would not fit the whole buffer either is cut short.
            let fits = len <= pieces.cutter.left() || pieces.cutter.is_unused();
            let buffer = fits.then(|| pieces.cutter.cut(len));
            pieces.unfinished += usize::from(fits);
            let full = !fits || pieces.cutter.left() < pieces.least;
            let queue = self.receives.table[id as usize].ticket.queue;
            let ticket = Ticket { token: id.into(), queue, reader: Reader::Piece };
            let piece = buffer.map(|buffer| self.add_receive(buffer, ticket, None, 0).index);
            if full {
                self.matcher.cancel(id, &mut self.receives);
                self.finish_receive(id);
            }
            if piece.is_some() {
                return piece;
            }
        }
    }

    pub(super) fn deliver_piece(&mut self, finished: Finished, whole: u32) {
        let Ticket { token, queue, .. } = self.receives.table[whole as usize].ticket;
        self.receives.table[finished.id as usize].ticket.token = token;
        self.announce(finished, queue);
        self.pieces.entry(whole).and_modify(|pieces| pieces.unfinished -= 1);
        self.release_when_done(whole);
    }

    /// Completes a receive for many, once it takes no more and all its messages have completed.
    pub(super) fn release_when_done(&mut self, id: u32) {
        let receive = &self.receives.table[id as usize];
        if receive.step == Step::Done && self.pieces[&id].unfinished == 0 {
            self.pieces.remove(&id);
            self.announce(Finished { kind: Kind::Release, id }, receive.ticket.queue);
        }
    }
}
