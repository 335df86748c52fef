//! Sends and injects.

use std::ffi::c_void;

use tagwire::{Buffer, Header};

use super::{Port, TX, buffers};
use crate::boundary::{Result, require};
use crate::info::TX_FLAGS;
use crate::source::SENDS;
use crate::sys::*;
use crate::token::UNTAGGED;

/// A message, apart from its bytes.
#[derive(Clone, Copy)]
pub struct Label {
    pub to: fi_addr_t,
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

impl Label {
    #[inline(always)]
    fn header(self) -> Header {
        let header = self.tag.map_or(Header::untagged(), Header::tag);
        // Bits past `cq_data_size` are not sent.
        self.data.map_or(header, |data| header.data(data as u32))
    }
}

/// The remote data of a call that takes flags, once those are found to be supported.
#[inline(always)]
pub fn remote_data(flags: u64, data: u64) -> Result<Option<u64>> {
    let known = flags & !(TX_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE | FI_SEND) == 0;
    require(known, FI_EBADFLAGS, "a send or a write has a flag that is not supported")?;
    Ok((flags & FI_REMOTE_CQ_DATA != 0).then_some(data))
}

impl Port {
    /// Every level of completion below `FI_MATCH_COMPLETE` is met by the peer's NIC having it.
    #[inline(always)]
    pub(super) fn send(
        &self,
        label: Label,
        mut buffer: Buffer,
        context: *mut c_void,
        flags: Option<u64>,
    ) -> Result {
        let (side, flags) = (self.side(TX)?, flags.unwrap_or_else(|| self.default_flags(TX)));
        let (peer, mut header) = (self.directory.destination(label.to)?, label.header());
        if flags & FI_INJECT != 0 {
            buffer = buffers::injected(buffer)?;
        }
        if flags & FI_MATCH_COMPLETE != 0 {
            header = header.synchronous();
        }
        let marks = if label.tag.is_some() { 0 } else { UNTAGGED };
        side.post(
            context,
            flags,
            marks,
            #[inline(always)]
            |own, token| own.send(peer, header, buffer, token),
        )
    }

    #[inline(always)]
    pub(super) fn inject(&self, label: Label, bytes: &[u8]) -> Result {
        let source = &self.side(TX)?.source;
        source.context.inject(self.directory.destination(label.to)?, label.header(), bytes)?;
        source.tallies[SENDS].iter().for_each(|tally| tally.count(true));
        Ok(())
    }
}
