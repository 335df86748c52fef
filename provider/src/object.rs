//! Objects that C holds by a handle.
//!
//! Each lives in an `Arc`, and begins with the header that libfabric defines. Whatever depends on
//! an object has a clone of that `Arc`, so the object cannot be closed first.
//!
//! A forked child has copies of its parent's objects, whose locks may be held for ever and whose
//! NIC is the parent's. So every call checks the process before it touches anything else.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use tagwire::plumbing::Process;

use crate::boundary::{given, library_of, status, unsupported};
use crate::errno::{Errno, Result, refuse, require};
use crate::sys::*;

const INHERITED: &str = "this object was opened before a fork, and belongs to the parent; open a \
                         new fabric in the child";

/// A header, which only C uses once the object is open, and the process that opened it.
#[repr(C)]
pub struct Head<T>(UnsafeCell<T>, Process);

// SAFETY: Rust never reads or writes a header that C can reach, and its tables are constant.
unsafe impl<T> Send for Head<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Head<T> {}

impl<T> Head<T> {
    pub fn new(header: T) -> Self {
        Self(UnsafeCell::new(header), Process::current())
    }
}

/// A table of calls, as a header holds it. libfabric never writes to one.
pub fn table<T>(calls: &'static T) -> *mut T {
    std::ptr::from_ref(calls).cast_mut()
}

/// # Safety
/// The type is `repr(C)`, and begins with a [`Head`] of its [`Object::Header`], whose first field
/// is [`Object::fid`].
pub unsafe trait Object: Send + Sync + Sized {
    type Header;

    const CALLS: &'static fi_ops = &fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close::<Self>),
        bind: Some(bind::<Self>),
        control: Some(control::<Self>),
        ops_open: unsupported!(_ _ _ _ _),
        tostr: None,
        ops_set: None,
    };

    fn fid(class: c_int, context: *mut c_void) -> fid {
        fid { fclass: class as usize, context, ops: table(Self::CALLS) }
    }

    /// # Safety
    /// The contract of `fi_bind`.
    unsafe fn bind(&self, _other: *mut fid, _flags: u64) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    /// # Safety
    /// The contract of `fi_control`.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    /// Another handle for the same object, with other default `flags`.
    fn alias(self: Arc<Self>, _flags: u64) -> Result<Self> {
        Err(Errno(FI_ENOSYS))
    }

    /// Hands the object over to C.
    ///
    /// # Safety
    /// `place` is null or can be written.
    unsafe fn publish<Handle>(self, place: *mut *mut Handle) -> Result {
        require(!place.is_null(), FI_EINVAL, "there is no place for the new handle")?;
        // SAFETY: as the caller promises.
        unsafe { place.write(Arc::into_raw(Arc::new(self)).cast_mut().cast()) };
        Ok(())
    }

    /// Whether a parent of this process opened it.
    ///
    /// # Safety
    /// `handle` is an open one of this type.
    #[inline]
    unsafe fn is_inherited<Handle>(handle: *mut Handle) -> bool {
        // SAFETY: the object begins with this.
        !unsafe { &*handle.cast::<Head<Self::Header>>() }.1.is_current()
    }

    /// The object, unless it is inherited.
    ///
    /// # Safety
    /// `handle` is an open one of this type, and stays so while the result is used.
    #[inline]
    unsafe fn at<'a, Handle>(handle: *mut Handle) -> Result<&'a Self> {
        // SAFETY: as the caller promises.
        unsafe {
            require(!Self::is_inherited(handle), FI_EOPBADSTATE, INHERITED)?;
            Ok(&*handle.cast())
        }
    }

    /// A share of the object, which keeps it from being closed.
    ///
    /// # Safety
    /// `handle` is an open one of this type.
    unsafe fn share<Handle>(handle: *mut Handle) -> Result<Arc<Self>> {
        // SAFETY: `publish` made the handle from an `Arc`, and C still has that count.
        unsafe {
            Self::at(handle)?;
            Arc::increment_strong_count(handle.cast::<Self>());
            Ok(Arc::from_raw(handle.cast()))
        }
    }

    /// Like [`Object::share`], for a handle that may be another provider's.
    ///
    /// # Safety
    /// `handle` is open, and has this type's class.
    unsafe fn recognise(handle: *mut fid) -> Result<Arc<Self>> {
        // SAFETY: an object of ours is of the type that its class says.
        unsafe {
            let why = "that object is another provider's; open one on this domain";
            require(is_ours(given(handle)?), FI_EINVAL, why)?;
            Self::share(handle)
        }
    }
}

/// Whether an object's calls are in this library.
pub fn is_ours(header: &fid) -> bool {
    library_of(header.ops.cast()) == library_of(crate::NAME.as_ptr().cast())
}

unsafe extern "C" fn close<T: Object>(handle: *mut fid) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        if unsafe { T::is_inherited(handle) } {
            // It is only forgotten, as dropping it would act on what the parent still uses.
            return Ok(());
        }
        // SAFETY: by the contract, C gives up the count that `publish` gave it.
        match Arc::try_unwrap(unsafe { Arc::from_raw(handle.cast::<T>()) }) {
            Ok(_closed) => Ok(()),
            Err(used) => {
                std::mem::forget(used);
                Err(refuse(FI_EBUSY, "an object is still in use; first close what depends on it"))
            }
        }
    })
}

unsafe extern "C" fn bind<T: Object>(handle: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe { T::at(handle)?.bind(other, flags) })
}

unsafe extern "C" fn control<T: Object>(
    handle: *mut fid,
    command: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        if command != FI_ALIAS {
            return T::at(handle)?.control(command, argument);
        }
        let fi_alias { fid, flags } = *given(argument.cast())?;
        T::share(handle)?.alias(flags)?.publish(fid)
    })
}
