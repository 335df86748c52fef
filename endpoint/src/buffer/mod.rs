//! Memory that changes hands between the application and the NIC.

#![allow(unsafe_code)]

mod backoff;
mod cache;
mod loan;
mod parts;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use tagwire_hal::{DmaBuffer, ProcessLocal, Span};

pub(crate) use self::backoff::{Backoff, RETRY_EVERY};
pub(crate) use self::cache::MappingCache;
pub(crate) use self::loan::{Body, Loan, Purpose, Unpinned};
use self::parts::Parts;
use crate::Error;
use crate::backend::{Backend, Nic};
use crate::host::Host;

/// Pages that the NIC can reach for as long as they exist.
struct Registered {
    // Fields drop in order: the memory goes before the device.
    memory: DmaBuffer<Backend>,
    host: Arc<Host>,
}

enum Owner {
    Vec,
    Registered(Arc<ProcessLocal<Registered>>),
    Caller,
    /// The bytes are a part of this buffer's, which nothing reads while it is shared.
    Whole(Arc<Buffer>),
    /// The bytes are those of other buffers, and this one's own length is 0.
    Parts(Box<Parts>),
}

/// The bytes of a message. An operation takes it and its completion gives it
/// back, so nothing can touch or free it while the NIC has it.
///
/// Any `Vec<u8>` is one. [`crate::Context::allocate`] gives registered ones,
/// which the NIC reads and writes with no copy and no system call.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    owner: ManuallyDrop<Owner>,
}

// SAFETY: a buffer is the only way to its bytes, like a `Vec`, and its owners are `Send`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads its bytes.
unsafe impl Sync for Buffer {}

/// Where the NIC finds a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    pub(crate) iova: u64,
}

impl Buffer {
    pub(crate) fn registered(host: &Arc<Host>, len: usize) -> Result<Self, Error> {
        host.check_process()?;
        let memory = DmaBuffer::inheritable(host.nic.device(), len).map_err(Error::device)?;
        let start = memory.span().start();
        let pages = Registered { memory, host: Arc::clone(host) };
        let owner = Owner::Registered(Arc::new(ProcessLocal::new(pages)));
        Ok(Self { start, len, capacity: len, owner: ManuallyDrop::new(owner) })
    }

    /// A buffer over memory that the caller manages, for runtimes that are handed pointers.
    ///
    /// # Safety
    /// The `len` bytes at `start` stay allocated and initialised until the
    /// buffer is dropped: for one in an operation, until that completes or the
    /// endpoint has closed. Meanwhile nothing else writes them, nor reads them
    /// if the buffer is received into; but those of a [`crate::Region`] may be
    /// used as the program's own protocol allows. Unless they are writable, the
    /// buffer is only read, sent, or exposed for reading. `start` may be null if
    /// `len` is 0.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        Self { start, len, capacity: len, owner: ManuallyDrop::new(Owner::Caller) }
    }

    /// One buffer that is sent from, or received into, all of `parts` in turn.
    ///
    /// Its bytes are always copied. As a slice it is empty: see [`Buffer::parts`].
    pub fn vectored(parts: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let parts = Parts::new(parts.into_iter().flat_map(|part| part.into().into_parts()));
        let owner = Owner::Parts(Box::new(parts));
        Self { start: NonNull::dangling(), len: 0, capacity: 0, owner: ManuallyDrop::new(owner) }
    }

    /// The parts of a vectored buffer. Any other is its own one part.
    pub fn parts(&self) -> &[Self] {
        match &*self.owner {
            Owner::Parts(parts) => &parts.buffers,
            _ => std::slice::from_ref(self),
        }
    }

    /// Takes the buffer apart into its [`Buffer::parts`].
    pub fn into_parts(mut self) -> Vec<Self> {
        match &mut *self.owner {
            Owner::Parts(parts) => std::mem::take(&mut parts.buffers),
            _ => vec![self],
        }
    }

    /// The buffer of [`crate::Context::receive_many`] that this is the last piece of.
    /// While other pieces exist, or if it is no piece, it is given back as the error.
    pub fn reclaim(mut self) -> Result<Self, Self> {
        match std::mem::replace(&mut *self.owner, Owner::Caller) {
            Owner::Whole(whole) => Arc::try_unwrap(whole).map_err(Owner::Whole),
            other => Err(other),
        }
        .map_err(|owner| {
            *self.owner = owner;
            self
        })
    }

    /// Whether its memory came from [`crate::Context::allocate`].
    pub fn is_registered(&self) -> bool {
        match &*self.owner {
            Owner::Whole(whole) => whole.is_registered(),
            owner => matches!(owner, Owner::Registered(_)),
        }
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
        if matches!(*self.owner, Owner::Vec) && len > self.len {
            // SAFETY: this is the vector's own spare room, which may be uninitialised.
            unsafe { self.start.add(self.len).write_bytes(0, len - self.len) };
        }
        self.len = len;
    }

    /// The bytes as a vector. That costs a copy unless the buffer was one.
    pub fn into_vec(self) -> Vec<u8> {
        if !matches!(*self.owner, Owner::Vec) {
            return self.parts().iter().map(Deref::deref).collect::<Vec<_>>().concat();
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: these are a vector's parts, its first `len` bytes are initialised, and `drop` will not run.
        unsafe { Vec::from_raw_parts(this.start.as_ptr(), this.len, this.capacity) }
    }

    /// Leaves an empty buffer that owns nothing.
    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        let owner = std::mem::replace(&mut *self.owner, Owner::Caller);
        let (len, capacity) = (std::mem::take(&mut self.len), std::mem::take(&mut self.capacity));
        Self { start: self.start, len, capacity, owner: ManuallyDrop::new(owner) }
    }

    /// The length of all its parts, without a reference to bytes that the NIC may be writing.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        if let Owner::Parts(parts) = &*self.owner { parts.len() } else { self.len }
    }

    #[inline]
    pub(crate) fn is_vectored(&self) -> bool {
        matches!(*self.owner, Owner::Parts(_))
    }

    /// Where its bytes begin.
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Copies `source` in, as much as fits after `offset`.
    #[inline]
    pub(crate) fn fill(&mut self, offset: usize, source: Span<'_>) {
        self.scatter(offset, source.size(), move |from, place| source.read(from, place));
    }

    /// Copies `source` in, as much as fits.
    #[inline]
    pub(crate) fn fill_from(&mut self, source: &[u8]) {
        self.scatter(0, source.len(), |from, place| {
            place.copy_from_slice(&source[from..from + place.len()]);
        });
    }

    /// Has `copy` fill each stretch of `len` bytes after `offset`, given how many came before it.
    #[inline(always)]
    fn scatter(&mut self, offset: usize, len: usize, copy: impl Fn(usize, &mut [u8])) {
        if let Owner::Parts(parts) = &mut *self.owner {
            parts.scatter(offset, len, &{ copy });
        } else if let Some(rest) = self.get_mut(offset..) {
            let len = rest.len().min(len);
            copy(0, &mut rest[..len]);
        }
    }

    /// The bytes in `range`, which are gathered in `scratch` if the buffer is vectored.
    #[inline(always)]
    pub(crate) fn stretch<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        match &*self.owner {
            Owner::Parts(parts) => parts.gather(range, scratch),
            _ => &self[range],
        }
    }

    /// Where `nic` finds it, if it is registered with that NIC.
    #[inline]
    pub(crate) fn registration(&self, nic: &Arc<Nic>) -> Option<Registration> {
        match &*self.owner {
            Owner::Registered(pages) if Arc::ptr_eq(&pages.host.nic, nic) => {
                Some(Registration { iova: pages.memory.iova() })
            }
            Owner::Whole(whole) => whole.registration(nic).map(|place| {
                let offset = self.start.addr().get() - whole.start.addr().get();
                Registration { iova: place.iova + offset as u64 }
            }),
            _ => None,
        }
    }
}

/// Cuts a buffer into pieces that each have their bytes to themselves.
pub(crate) struct Cutter {
    whole: Arc<Buffer>,
    used: usize,
}

impl Cutter {
    /// Pieces begin at multiples of this, and take at least as much.
    const GRAIN: usize = 8;

    pub(crate) fn new(whole: Buffer) -> Self {
        Self { whole: Arc::new(whole), used: 0 }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.used == 0
    }

    pub(crate) fn left(&self) -> usize {
        self.whole.len - self.used
    }

    /// A piece of no bytes, which takes no room.
    pub(crate) fn stub(&self) -> Buffer {
        let owner = Owner::Whole(Arc::clone(&self.whole));
        // SAFETY: `used` is at most the whole buffer's length.
        let start = unsafe { self.whole.start.add(self.used) };
        Buffer { start, len: 0, capacity: 0, owner: ManuallyDrop::new(owner) }
    }

    /// The next `len` bytes, or as many as are left.
    pub(crate) fn cut(&mut self, len: usize) -> Buffer {
        let (mut piece, len) = (self.stub(), len.min(self.left()));
        (piece.len, piece.capacity) = (len, len);
        self.used += len.max(1).next_multiple_of(Self::GRAIN).min(self.left());
        piece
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
            owner: ManuallyDrop::new(Owner::Vec),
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
        // By value, so that a buffer which owns nothing can live in registers.
        #[inline(never)]
        fn release(owner: Owner, start: NonNull<u8>, capacity: usize) {
            if matches!(owner, Owner::Vec) {
                // SAFETY: these are a vector's parts, which nothing else owns.
                drop(unsafe { Vec::from_raw_parts(start.as_ptr(), 0, capacity) });
            }
        }
        if !matches!(*self.owner, Owner::Caller) {
            release(std::mem::replace(&mut *self.owner, Owner::Caller), self.start, self.capacity);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.size())
            .field("registered", &self.is_registered())
            .finish()
    }
}
