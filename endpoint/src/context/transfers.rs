//! The calls for one-sided transfers.

use super::Context;
use crate::engine::Transfer;
use crate::{Buffer, Key, Kind, Peer, Region, Rejected, Rights};

impl Context {
    /// Lets peers that are given the region's key reach `buffer`, with these `rights`.
    /// That takes a firmware command, and for an unregistered buffer a system call.
    pub fn expose(&self, buffer: impl Into<Buffer>, rights: Rights) -> Result<Region, Rejected> {
        Region::new(&self.domain.protection, buffer.into(), rights, 0)
    }

    /// Starts to fill `buffer` from `offset` in a region of `peer`. Its completion carries `token`.
    ///
    /// Reads, writes and messages that are in flight together take effect in any order.
    pub fn read(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        self.transfer(
            Transfer { kind: Kind::Read, peer, key, offset, notice: None },
            buffer.into(),
            token,
        )
    }

    /// Starts to copy `buffer` to `offset` in a region of `peer`. Its completion carries
    /// `token`, and a message that is sent after that finds the bytes in place.
    pub fn write(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        self.transfer(
            Transfer { kind: Kind::Write, peer, key, offset, notice: None },
            buffer.into(),
            token,
        )
    }

    /// Like [`Context::write`], and once the bytes are in place the peer gets a [`Kind::Notice`]
    /// with `data`. While it has 4,096 of ours unread, further ones wait to complete.
    pub fn write_with_notice(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        data: u32,
        token: u64,
    ) -> Result<(), Rejected> {
        let write = Transfer { kind: Kind::Write, peer, key, offset, notice: Some(data) };
        self.transfer(write, buffer.into(), token)
    }

    fn transfer(&self, transfer: Transfer, buffer: Buffer, token: u64) -> Result<(), Rejected> {
        self.domain.with(|engine| engine.transfer(transfer, buffer, self.ticket(token)))
    }

    /// Has peers' notices complete here, with `token`, once no context that this shares with
    /// and that asked earlier is left. They wait until one takes them.
    pub fn take_notices(&self, token: u64) {
        self.domain.with(|engine| engine.take_notices(self.ticket(token)));
    }
}
