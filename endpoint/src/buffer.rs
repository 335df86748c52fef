//! Memory that changes hands between the application and the NIC.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use tagwire_driver::{RemoteKey, Rights};
use tagwire_hal::{Access, DmaBuffer, Mapping, Span};

use crate::Error;
use crate::backend::{Backend, Nic};
use crate::host::Host;

/// Pages that the NIC can reach, and that peers can read, for as long as they exist.
struct Region {
    // Fields drop in order: the key goes before its memory, and both before the device.
    key: RemoteKey<Backend>,
    memory: DmaBuffer<Backend>,
    host: Arc<Host>,
}

enum Owner {
    Vec,
    Region(Arc<Region>),
    Caller,
}

/// The bytes of a message. An operation takes it and its completion gives it
/// back, so nothing can touch or free it while the NIC has it.
///
/// Any `Vec<u8>` is one. [`crate::Endpoint::allocate`] gives registered ones,
/// which the NIC reads and writes with no copy and no system call.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    owner: Owner,
}

// SAFETY: a buffer is the only way to its bytes, like a `Vec`, and its owners are `Send`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads its bytes.
unsafe impl Sync for Buffer {}

/// Where the NIC, and with `key` a peer, finds a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    pub(crate) iova: u64,
    pub(crate) key: u32,
}

impl Buffer {
    pub(crate) fn registered(host: &Arc<Host>, len: usize) -> Result<Self, Error> {
        let memory = DmaBuffer::new(host.nic.device(), len).map_err(Error::device)?;
        let key = RemoteKey::new(&host.nic, memory.iova(), len.max(1), Rights::Read)
            .map_err(Error::device)?;
        let start = memory.span().start();
        let owner = Owner::Region(Arc::new(Region { key, memory, host: Arc::clone(host) }));
        Ok(Self { start, len, capacity: len, owner })
    }

    /// A buffer over memory that the caller manages, for runtimes that are handed pointers.
    ///
    /// # Safety
    /// The `len` bytes at `start` stay allocated and initialised until the
    /// buffer is dropped: for one in an operation, until that completes or the
    /// endpoint has closed. Meanwhile nothing else writes them, nor reads them
    /// if the buffer is received into. Unless they are writable, the buffer is
    /// only read or sent. `start` may be null if `len` is 0.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        Self { start, len, capacity: len, owner: Owner::Caller }
    }

    /// Whether it came from [`crate::Endpoint::allocate`].
    pub fn is_registered(&self) -> bool {
        matches!(self.owner, Owner::Region(_))
    }

    /// The longest that [`Buffer::resize`] can make it.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length that is sent or received into. Bytes that it gains are zeros or older contents.
    ///
    /// # Panics
    /// If `len` is above [`Buffer::capacity`].
    pub fn resize(&mut self, len: usize) {
        assert!(len <= self.capacity, "a buffer of {} bytes cannot hold {len}", self.capacity);
        if matches!(self.owner, Owner::Vec) && len > self.len {
            // SAFETY: this is the vector's own spare room, which may be uninitialised.
            unsafe { self.start.add(self.len).write_bytes(0, len - self.len) };
        }
        self.len = len;
    }

    /// The bytes as a vector. That costs a copy unless the buffer was one.
    pub fn into_vec(self) -> Vec<u8> {
        if !matches!(self.owner, Owner::Vec) {
            return self.to_vec();
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: these are a vector's parts, its first `len` bytes are initialised, and `drop` will not run.
        unsafe { Vec::from_raw_parts(this.start.as_ptr(), this.len, this.capacity) }
    }

    /// Its length, without a reference to bytes that the NIC may be writing.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.len
    }

    /// Copies `source` in, as much as fits after `offset`.
    #[inline]
    pub(crate) fn fill(&mut self, offset: usize, source: Span<'_>) {
        if let Some(rest) = self.get_mut(offset..) {
            let len = rest.len().min(source.size());
            source.read(0, &mut rest[..len]);
        }
    }

    /// Where `nic` finds it, if it is registered with that NIC.
    #[inline]
    pub(crate) fn registration(&self, nic: &Arc<Nic>) -> Option<Registration> {
        match &self.owner {
            Owner::Region(region) if Arc::ptr_eq(&region.host.nic, nic) => {
                Some(Registration { iova: region.memory.iova(), key: region.key.value() })
            }
            _ => None,
        }
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        let (start, len, capacity) = bytes.into_raw_parts();
        Self {
            start: NonNull::new(start).unwrap_or(NonNull::dangling()),
            len,
            capacity,
            owner: Owner::Vec,
        }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours. The engine takes no
        // reference while the NIC may write them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if matches!(self.owner, Owner::Vec) {
            // SAFETY: these are a vector's parts, which nothing else owns.
            drop(unsafe { Vec::from_raw_parts(self.start.as_ptr(), 0, self.capacity) });
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("registered", &self.is_registered())
            .finish()
    }
}

/// An unregistered buffer's pages, mapped for one operation.
struct Pin {
    key: Option<RemoteKey<Backend>>,
    mapping: Mapping<Backend>,
}

/// A buffer for as long as an operation has it.
pub(crate) struct Loan {
    // Fields drop in order: the NIC loses the pages before they can be freed.
    pin: Option<Box<Pin>>,
    pub(crate) buffer: Buffer,
}

impl Loan {
    #[inline]
    pub(crate) fn new(buffer: Buffer) -> Self {
        Self { pin: None, buffer }
    }

    /// Maps the buffer: for the NIC to write, or for a peer to read under a key of its own.
    pub(crate) fn pin(
        &mut self,
        nic: &Arc<Nic>,
        access: Access,
    ) -> Result<(), tagwire_driver::Error> {
        let Buffer { start, len, .. } = self.buffer;
        // SAFETY: the loan owns the bytes and drops the mapping first. Only
        // receives, whose buffers are writable, ask for writing, and the NIC is
        // given exact lengths.
        let mapping = unsafe { Mapping::new(nic.device(), start, len, access) }?;
        let key = (access == Access::Read)
            .then(|| RemoteKey::new(nic, mapping.iova(), len, Rights::Read));
        self.pin = Some(Box::new(Pin { key: key.transpose()?, mapping }));
        Ok(())
    }

    /// Where `nic` finds the buffer, if it is registered or pinned.
    #[inline]
    pub(crate) fn registration(&self, nic: &Arc<Nic>) -> Option<Registration> {
        let Some(pin) = &self.pin else { return self.buffer.registration(nic) };
        Some(Registration {
            iova: pin.mapping.iova(),
            key: pin.key.as_ref().map_or(0, RemoteKey::value),
        })
    }

    /// Unmaps the buffer, and says whether it was pinned.
    #[inline]
    pub(crate) fn unpin(&mut self) -> bool {
        self.pin.is_some() && self.pin.take().is_some()
    }

    /// Gives the buffer back.
    #[inline]
    pub(crate) fn end(self) -> Buffer {
        if let Some(pin) = self.pin {
            drop(pin);
        }
        self.buffer
    }
}
