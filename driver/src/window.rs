//! Memory windows: keys that work requests open on some bytes and close again, with no firmware
//! command.
//!
//! A window is an indirect key with one entry, which names its bytes under the local key.

use std::sync::Arc;
use std::task::{Poll, ready};

use tagwire_hal::Device;
use tagwire_ring::PAGE;
use tagwire_ring::codes::{key_flag, key_mask, key_right};
use tagwire_ring::wqe::{DataSegment, KeyChange, RemoteSegment};

use crate::firmware::{Kind, Ticket};
use crate::object::Object;
use crate::{Error, Nic, key};

/// Lets peers read one range of IOVAs at a time. Drop it before the mapping, unless it is revoked.
pub struct Window<D: Device> {
    object: Object<D>,
    variant: u8,
}

/// A window that firmware has been asked for.
pub struct PendingWindow<D: Device> {
    nic: Arc<Nic<D>>,
    ticket: Option<Ticket>,
}

/// The work request that opens a window, for [`crate::QueuePair::post_binding`].
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub(crate) change: KeyChange,
    pub(crate) entry: DataSegment,
}

impl Binding {
    /// Where a peer finds the first byte.
    pub fn remote(&self) -> RemoteSegment {
        let KeyChange { key, variant, start, .. } = self.change;
        RemoteSegment::new(start, key & !0xff | u32::from(variant))
    }
}

impl<D: Device> Window<D> {
    /// One that opens nothing yet. It waits for firmware.
    pub fn new(nic: &Arc<Nic<D>>) -> Result<Self, Error> {
        let object = Object::create(nic, &Kind::KEY, key::free_window(nic.resources.domain))?;
        Ok(Self { object, variant: 0 })
    }

    /// Asks for one, and does not wait.
    pub fn begin(nic: &Arc<Nic<D>>) -> Result<PendingWindow<D>, Error> {
        let ticket = nic.firmware().post(key::free_window(nic.resources.domain))?;
        Ok(PendingWindow { nic: Arc::clone(nic), ticket: Some(ticket) })
    }

    fn value(&self) -> u32 {
        self.object.number << 8 | u32::from(self.variant)
    }

    /// Gives the window a new value, under which peers may read the `len` mapped bytes at `iova`.
    /// It must be new or revoked, and `len` from 1 to [`crate::Capabilities::max_message`].
    ///
    /// A value comes round again after 256 uses. So `range` chooses the upper half of the addresses,
    /// where a stale key finds nothing.
    pub fn bind(&mut self, iova: u64, len: usize, range: u32) -> Binding {
        use key_mask::{FREE, KEY, LEN, LW, RR, RW, START_ADDR};
        let key = self.value();
        self.variant = self.variant.wrapping_add(1);
        let change = KeyChange {
            key,
            flags: key_flag::INLINE | key_flag::TRNSLATION_OFFSET | key_flag::CHECK_FREE,
            mask: FREE | KEY | LEN | START_ADDR | LW | RR | RW,
            rights: key_right::REMOTE_READ,
            qpn: KeyChange::ANY_QP,
            variant: self.variant,
            start: u64::from(range) << 32 | (iova % PAGE as u64),
            len: len as u64,
            entries: KeyChange::ENTRY_GROUP,
            ..KeyChange::default()
        };
        Binding { change, entry: self.object.nic.segment(iova, len) }
    }

    /// The change that closes it, whether or not its binding was carried out.
    pub(crate) fn revocation(&self) -> KeyChange {
        KeyChange {
            key: self.value(),
            flags: key_flag::INLINE,
            mask: key_mask::FREE,
            is_free: true,
            qpn: KeyChange::ANY_QP,
            variant: self.variant,
            ..KeyChange::default()
        }
    }
}

impl<D: Device> PendingWindow<D> {
    /// Takes firmware's answer, if that has come.
    ///
    /// # Panics
    /// If it has been ready before.
    pub fn advance(&mut self) -> Poll<Result<Window<D>, Error>> {
        let answer = ready!(self.nic.firmware().poll(self.ticket.as_ref().expect("it is pending")));
        self.ticket = None;
        let object = Object::from_reply(&self.nic, &Kind::KEY, &answer?);
        Poll::Ready(Ok(Window { object, variant: 0 }))
    }
}

impl<D: Device> Drop for PendingWindow<D> {
    /// A window that firmware has begun to make is waited for, and destroyed.
    fn drop(&mut self) {
        let nic = Arc::clone(&self.nic);
        if self.ticket.as_ref().is_some_and(|ticket| !nic.firmware().withdraw(ticket)) {
            drop(nic.firmware().wait(|| self.advance()));
        }
    }
}
