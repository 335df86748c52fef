//! Memory that changes hands between the application and the NIC.

#![allow(unsafe_code)]

mod backoff;
mod cache;
mod cutter;
mod loan;
mod parts;
#[cfg(test)]
mod tests;

use std::alloc::{self, Layout};
use std::fmt;
use std::mem::ManuallyDrop;
use std::num::NonZero;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tagwire_hal::{DmaBuffer, ProcessLocal, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::backoff::{Backoff, RETRY_EVERY};
pub(crate) use self::cache::MappingCache;
pub(crate) use self::cutter::Cutter;
pub(crate) use self::loan::{Body, Loan, Purpose, Unpinned};
use self::parts::Parts;
use crate::backend::{Backend, Nic};
use crate::host::Host;
use crate::{Error, Rejected};

/// Plain data: a type without padding, of which any bytes are a value.
///
/// Numbers and arrays of them are. A struct becomes so by deriving `Clone`, `Copy`, and
/// `FromBytes`, `IntoBytes` and `Immutable` from the `zerocopy` crate. Its bytes travel as they
/// are, so both ends need the same layout and byte order.
pub trait Plain: FromBytes + IntoBytes + Immutable + Copy {}

impl<T: FromBytes + IntoBytes + Immutable + Copy> Plain for T {}

const NOT_VALUES: &str = "the bytes are not a whole number of aligned values of that type, in one \
                          piece; check the type and the length, or read them as bytes";

/// Pages that the NIC can reach for as long as they exist.
struct Registered {
    // Fields drop in order: the memory goes before the device.
    memory: DmaBuffer<Backend>,
    host: Arc<Host>,
}

enum Owner {
    /// The global allocator gave the capacity, with this alignment.
    Heap(usize),
    Registered(Arc<ProcessLocal<Registered>>),
    Caller,
    BytesMut(Box<BytesMut>),
    /// The bytes are a part of this buffer's that no other has.
    Piece(Arc<Buffer>),
    /// There are no bytes yet. A receive allocates them with this alignment.
    Unsized(usize),
    /// The bytes are those of other buffers, and this one's own length is 0.
    Parts(Box<Parts>),
    /// Like a piece, but others may have the same bytes. Nothing writes these or the next.
    Shared(Box<Share>),
    Bytes(Box<Bytes>),
}

#[derive(Clone)]
struct Share {
    whole: Arc<Buffer>,
    /// Held by all that may have some of the same bytes. Other pieces of the whole do not.
    sharers: Arc<()>,
}

impl Owner {
    fn shared(whole: Arc<Buffer>) -> Self {
        Self::Shared(Box::new(Share { whole, sharers: Arc::default() }))
    }
}

/// The bytes of a message. An operation takes the buffer and its completion gives it back, so
/// nothing can touch or free the memory while the NIC has it.
///
/// None of these copies the bytes:
///
/// | From | To a buffer | And back |
/// |---|---|---|
/// | `Vec<u8>` | `into()`, or just pass it | [`Buffer::into_vec`] |
/// | `Vec<f64>`, or other [`Plain`] data | [`Buffer::from_values`] | [`Buffer::into_values`] |
/// | `bytes::Bytes` or `BytesMut` | `into()`, or just pass it | [`Buffer::into_bytes`] |
/// | Parts of a buffer | [`Buffer::into_pieces`], [`Buffer::into_range`] | [`Buffer::rejoin`] |
/// | One buffer, for many sends | [`Buffer::share`] | [`Buffer::reclaim`] |
///
/// [`crate::Context::allocate`] gives registered buffers, which the NIC reaches with no system call.
///
/// ```
/// use tagwire::{Buffer, Selector};
/// # let endpoint = tagwire::Endpoint::builder().device(tagwire::Device::emulated()).open()?;
/// # let peer = endpoint.insert(&endpoint.address())?;
/// # let wait = || endpoint.wait(std::time::Duration::from_secs(60)).unwrap();
///
/// // The first cell of a row is sent, and the last is received into, at the same time.
/// let row = Buffer::from_values(vec![1.5_f64, 2.5, 0.0]);
/// let [first, middle, last] = row.into_pieces([8, 8, 8]);
/// endpoint.receive(Selector::tag(7), last, 0)?;
/// endpoint.send(peer, 7, first, 0)?;
///
/// let row = Buffer::rejoin([wait().buffer, wait().buffer, middle]).unwrap();
/// assert_eq!(row.into_values::<f64>()?, [1.5, 2.5, 1.5]);
/// # Ok::<(), tagwire::Error>(())
/// ```
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    owner: ManuallyDrop<Owner>,
}

// SAFETY: a buffer is the only way to any bytes that it can write, and its owners are `Send`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads its bytes.
unsafe impl Sync for Buffer {}

/// Where the NIC finds a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    pub(crate) iova: u64,
}

impl Buffer {
    #[inline]
    fn new(start: NonNull<u8>, len: usize, owner: Owner) -> Self {
        Self { start, len, capacity: len, owner: ManuallyDrop::new(owner) }
    }

    pub(crate) fn registered(host: &Arc<Host>, len: usize) -> Result<Self, Error> {
        host.check_process()?;
        let memory = DmaBuffer::inheritable(host.nic.device(), len).map_err(Error::device)?;
        let start = memory.span().start();
        let pages = Registered { memory, host: Arc::clone(host) };
        let owner = Owner::Registered(Arc::new(ProcessLocal::new(pages)));
        Ok(Self::new(start, len, owner))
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
        Self::new(NonNull::new(start).unwrap_or(NonNull::dangling()), len, Owner::Caller)
    }

    /// The memory of a vector of plain data.
    #[inline]
    pub fn from_values<T: Plain>(values: Vec<T>) -> Self {
        let (start, len, capacity) = values.into_raw_parts();
        Self {
            start: NonNull::new(start).unwrap_or(NonNull::dangling()).cast(),
            len: len * size_of::<T>(),
            capacity: capacity * size_of::<T>(),
            owner: ManuallyDrop::new(Owner::Heap(align_of::<T>())),
        }
    }

    /// An empty buffer that a receive allocates at the length of its message, as a `Vec<T>`.
    ///
    /// Such a receive is matched in software. Only a message for which there is no memory is
    /// truncated. To refuse long ones, ask [`crate::Context::probe_async`] for the length first.
    pub fn sized_on_arrival<T: Plain>() -> Self {
        Self::new(NonNull::<T>::dangling().cast(), 0, Owner::Unsized(align_of::<T>()))
    }

    /// One buffer that is sent from, or received into, all of `parts` in turn.
    ///
    /// Its bytes are always copied. As a slice it is empty: see [`Buffer::parts`].
    pub fn vectored(parts: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let parts = Parts::new(parts.into_iter().flat_map(|part| part.into().into_parts()));
        Self::new(NonNull::dangling(), 0, Owner::Parts(Box::new(parts)))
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

    /// Cuts it into consecutive pieces of `lens` bytes, which operations can have at the same time.
    ///
    /// # Panics
    /// If they add up to more than its length, or it is vectored.
    pub fn into_pieces<const N: usize>(mut self, lens: [usize; N]) -> [Self; N] {
        let mut end = 0_usize;
        lens.map(|len| {
            let start = end;
            end = end.saturating_add(len);
            self.view(start..end)
        })
    }

    /// Cuts it into pieces of `len` bytes, of which the last may be shorter.
    ///
    /// # Panics
    /// If `len` is 0, or it is vectored.
    pub fn into_chunks(mut self, len: usize) -> Vec<Self> {
        let size = self.size();
        (0..size)
            .step_by(len)
            .map(|start| self.view(start..start + len.min(size - start)))
            .collect()
    }

    /// The one piece with these bytes. [`Buffer::reclaim`] gives the whole back.
    ///
    /// # Panics
    /// If they are not all within its length, or it is vectored.
    pub fn into_range(mut self, range: Range<usize>) -> Self {
        self.view(range)
    }

    /// Another buffer with the same bytes, so that several sends can have them at once.
    ///
    /// Whichever of the two is then written, or received into, first gets a copy of its own,
    /// unless the other has been dropped. Like a piece, neither can grow beyond its length.
    ///
    /// # Panics
    /// If it is vectored.
    #[must_use]
    pub fn share(&mut self) -> Self {
        self.become_piece();
        if let Owner::Piece(whole) = &*self.owner {
            *self.owner = Owner::shared(Arc::clone(whole));
        }
        self.view(0..self.len)
    }

    /// Moves its memory to an owner that pieces can have in common.
    fn become_piece(&mut self) {
        assert!(!self.is_vectored(), "a vectored buffer cannot be cut or shared; use its parts");
        if matches!(&*self.owner, Owner::Bytes(bytes) if bytes.is_unique()) {
            *self = self.take().unshared();
        }
        if self.whole().is_none() {
            *self = self.take().into_sole_piece();
        }
    }

    /// The one piece that has all its bytes.
    fn into_sole_piece(self) -> Self {
        let owner = if self.is_read_only() { Owner::shared } else { Owner::Piece };
        Self::new(self.start, self.len, owner(Arc::new(self)))
    }

    /// A second way to some of its bytes. Unless those are read-only, the caller makes no other
    /// that overlaps it, and uses them through `self` no more.
    fn view(&mut self, range: Range<usize>) -> Self {
        self.become_piece();
        let is_within = range.start <= range.end && range.end <= self.len;
        assert!(is_within, "a buffer of {} bytes has no piece {range:?}", self.len);
        let owner = match &*self.owner {
            Owner::Piece(whole) => Owner::Piece(Arc::clone(whole)),
            Owner::Shared(share) => Owner::Shared(share.clone()),
            _ => unreachable!("it has just become a piece"),
        };
        // SAFETY: the range lies within the buffer.
        Self::new(unsafe { self.start.add(range.start) }, range.len(), owner)
    }

    fn whole(&self) -> Option<&Arc<Self>> {
        match &*self.owner {
            Owner::Piece(whole) => Some(whole),
            Owner::Shared(share) => Some(&share.whole),
            _ => None,
        }
    }

    /// The buffer that this is the last piece or share of, such as one that was given to
    /// [`crate::Context::receive_many`]. Any other is given back as the error.
    pub fn reclaim(self) -> Result<Self, Self> {
        match self.whole().filter(|whole| Arc::strong_count(whole) == 1).cloned() {
            Some(whole) => {
                drop(self);
                Ok(Arc::into_inner(whole).expect("there is no other piece"))
            }
            None => Err(self),
        }
    }

    /// The buffer that `pieces` were cut from, in whatever order they come. They are given back
    /// unless they are all the pieces that are left of one buffer.
    pub fn rejoin(pieces: impl IntoIterator<Item = Self>) -> Result<Self, Vec<Self>> {
        let mut pieces = Vec::from_iter(pieces);
        let are_all = pieces.first().and_then(Self::whole).is_some_and(|whole| {
            let is_of_it = |piece: &Self| piece.whole().is_some_and(|it| Arc::ptr_eq(it, whole));
            Arc::strong_count(whole) == pieces.len() && pieces.iter().all(is_of_it)
        });
        if !are_all {
            return Err(pieces);
        }
        pieces.truncate(1);
        pieces.remove(0).reclaim().map_err(|piece| vec![piece])
    }

    /// Whether its memory came from [`crate::Context::allocate`].
    pub fn is_registered(&self) -> bool {
        matches!(*self.owner, Owner::Registered(_))
            || self.whole().is_some_and(|it| it.is_registered())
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
        if matches!(*self.owner, Owner::Heap(_)) && len > self.len {
            // SAFETY: this is the vector's own spare room, which may be uninitialised.
            unsafe { self.start.add(self.len).write_bytes(0, len - self.len) };
        }
        self.len = len;
    }

    /// The bytes as values. It fails unless they are a whole number of them, and aligned.
    pub fn values<T: Plain>(&self) -> Result<&[T], Error> {
        self.values_in(self.size())
    }

    /// The same for the first `len` bytes.
    pub(crate) fn values_in<T: Plain>(&self, len: usize) -> Result<&[T], Error> {
        let values =
            |bytes| if len == 0 { Some(&[][..]) } else { <[T]>::ref_from_bytes(bytes).ok() };
        self.get(..len).and_then(values).ok_or(Error::Invalid(NOT_VALUES))
    }

    /// Like [`Buffer::values`], to be changed.
    pub fn values_mut<T: Plain>(&mut self) -> Result<&mut [T], Error> {
        if self.values::<T>()?.is_empty() {
            return Ok(&mut []);
        }
        <[T]>::mut_from_bytes(self).map_err(|_| Error::Invalid(NOT_VALUES))
    }

    /// The bytes as a vector of values, if they are a whole number of them. That costs a copy
    /// unless the buffer was such a vector.
    pub fn into_values<T: Plain>(self) -> Result<Vec<T>, Rejected> {
        let size = const { NonZero::new(size_of::<T>()).expect("the type has no bytes") };
        if self.size() % size != 0 {
            return Err(Rejected { error: Error::Invalid(NOT_VALUES), buffer: self });
        }
        let (len, capacity) = (self.size() / size, self.capacity / size);
        if matches!(*self.owner, Owner::Heap(align) if align == align_of::<T>())
            && self.capacity % size == 0
        {
            let start = ManuallyDrop::new(self).start.cast().as_ptr();
            // SAFETY: the allocation has this vector's layout, its first `len` values are
            // initialised, any bytes are a `T`, and `drop` will not run.
            return Ok(unsafe { Vec::from_raw_parts(start, len, capacity) });
        }
        let mut values = vec![T::new_zeroed(); len];
        let mut rest = values.as_mut_bytes();
        for part in self.parts() {
            rest.split_off_mut(..part.len).into_iter().for_each(|it| it.copy_from_slice(part));
        }
        Ok(values)
    }

    /// The bytes as a vector. That costs a copy unless the buffer was one.
    pub fn into_vec(self) -> Vec<u8> {
        self.into_values().expect("any length is a whole number of bytes")
    }

    /// The bytes as `Bytes`. That costs a copy only if the buffer is vectored.
    pub fn into_bytes(mut self) -> Bytes {
        match &mut *self.owner {
            Owner::Bytes(bytes) => bytes.slice(..self.len),
            Owner::BytesMut(bytes) => std::mem::take(&mut **bytes).freeze().slice(..self.len),
            Owner::Heap(1) | Owner::Parts(_) => self.into_vec().into(),
            _ => Bytes::from_owner(self),
        }
    }

    /// The same bytes, where nothing else can see them change. That may drop the owner of some
    /// `Bytes`, which is the user's code, so no lock may be held.
    #[inline]
    pub(crate) fn writable(buffer: impl Into<Self>) -> Self {
        let buffer = buffer.into();
        match *buffer.owner {
            Owner::Parts(_) | Owner::Shared(_) | Owner::Bytes(_) => buffer.unshared(),
            _ => buffer,
        }
    }

    #[cold]
    #[inline(never)]
    fn unshared(mut self) -> Self {
        if self.is_vectored() {
            if !self.parts().iter().any(Self::is_read_only) {
                return self;
            }
            return Self::vectored(self.into_parts().into_iter().map(Self::writable));
        }
        // The copy is aligned for any number.
        let copy = |bytes: &[u8]| {
            let mut copy = Self::from_values(vec![0_u128; bytes.len().div_ceil(16)]);
            copy.len = bytes.len();
            copy.copy_from_slice(bytes);
            copy
        };
        let len = std::mem::replace(&mut self.len, self.capacity);
        let mut own = match std::mem::replace(&mut *self.owner, Owner::Caller) {
            Owner::Shared(mut share) => match Arc::get_mut(&mut share.sharers) {
                Some(()) if !share.whole.is_read_only() => {
                    Self::new(self.start, self.len, Owner::Piece(share.whole))
                }
                _ => copy(&self),
            },
            Owner::Bytes(bytes) => bytes.try_into_mut().map_or_else(|it| copy(&it), Self::from),
            other => Self::new(self.start, self.len, other),
        };
        own.len = len;
        own
    }

    /// Whether others may have the same bytes, so that nothing may write them.
    #[inline]
    pub(crate) fn is_read_only(&self) -> bool {
        matches!(*self.owner, Owner::Shared(_) | Owner::Bytes(_))
    }

    #[inline]
    pub(crate) fn is_unsized(&self) -> bool {
        matches!(*self.owner, Owner::Unsized(_))
    }

    /// Gives a buffer that is sized on arrival the `len` of its message. Without the memory, it
    /// stays empty.
    #[inline(never)]
    pub(crate) fn size_for(&mut self, len: usize) {
        let Owner::Unsized(align) = *self.owner else { return };
        *self.owner = Owner::Heap(align);
        let layout = Layout::from_size_align(len, align).ok().filter(|_| len > 0);
        // SAFETY: the size is not 0.
        if let Some(start) = layout.and_then(|it| NonNull::new(unsafe { alloc::alloc_zeroed(it) }))
        {
            (self.start, self.len, self.capacity) = (start, len, len);
        }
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
        if self.is_unsized() || self.is_vectored() || self.is_read_only() {
            std::hint::cold_path();
            if let Owner::Parts(parts) = &mut *self.owner {
                return parts.scatter(offset, len, &{ copy });
            }
            assert!(!self.is_read_only(), "it was made writable");
            self.size_for(len);
        }
        // SAFETY: as for `deref_mut`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) };
        if let Some(rest) = bytes.get_mut(offset..) {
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
            _ => {
                let whole = self.whole()?;
                let offset = self.start.addr().get() - whole.start.addr().get();
                Some(Registration { iova: whole.registration(nic)?.iova + offset as u64 })
            }
        }
    }
}

// A second `Vec` here would make `vec![0; 64]` a vector of `i32`.
impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_values(bytes)
    }
}

/// To be received into or written, bytes that other `Bytes` share are copied first.
impl From<Bytes> for Buffer {
    fn from(bytes: Bytes) -> Self {
        Self::new(NonNull::from(&*bytes).cast(), bytes.len(), Owner::Bytes(Box::new(bytes)))
    }
}

impl From<BytesMut> for Buffer {
    fn from(mut bytes: BytesMut) -> Self {
        Self::new(NonNull::from(&mut *bytes).cast(), bytes.len(), Owner::BytesMut(Box::new(bytes)))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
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
        if self.is_read_only() {
            *self = self.take().unshared();
        }
        // SAFETY: as for `deref`. The borrow is exclusive, and no other buffer has these bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // By value, so that a buffer which owns nothing can live in registers.
        #[inline(never)]
        fn release(owner: Owner, start: NonNull<u8>, capacity: usize) {
            if let (Owner::Heap(align), 1..) = (owner, capacity) {
                // SAFETY: it was allocated with this layout, and nothing else owns it.
                unsafe {
                    alloc::dealloc(
                        start.as_ptr(),
                        Layout::from_size_align_unchecked(capacity, align),
                    );
                }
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
