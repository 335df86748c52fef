//! Objects that C holds by a handle.
//!
//! Each lives in an `Arc`, and begins with the header that libfabric defines. Whatever depends on
//! an object has a clone of that `Arc`, so the object cannot be closed first.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::boundary::{Errno, Result, given, refuse, require, status, unsupported};
use crate::sys::*;

/// A header. Only C uses it once the object is open.
#[repr(transparent)]
pub struct Head<T>(UnsafeCell<T>);

// SAFETY: Rust never reads or writes one that C can reach, and its tables are constant.
unsafe impl<T> Send for Head<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Head<T> {}

impl<T> Head<T> {
    pub fn new(header: T) -> Self {
        Self(UnsafeCell::new(header))
    }
}

/// A table of calls, as a header holds it. libfabric never writes to one.
pub fn table<T>(calls: &'static T) -> *mut T {
    std::ptr::from_ref(calls).cast_mut()
}

/// # Safety
/// The type is `repr(C)`, and begins with a [`Head`] whose first field is [`Object::fid`].
pub unsafe trait Object: Send + Sync + Sized {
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
    unsafe fn publish<Header>(self, place: *mut *mut Header) -> Result {
        require(!place.is_null(), FI_EINVAL, "there is no place for the new handle")?;
        // SAFETY: as the caller promises.
        unsafe { place.write(Arc::into_raw(Arc::new(self)).cast_mut().cast()) };
        Ok(())
    }

    /// # Safety
    /// `handle` is an open one of this type, and stays so while the result is used.
    #[inline]
    unsafe fn at<'a, Header>(handle: *mut Header) -> &'a Self {
        // SAFETY: as the caller promises.
        unsafe { &*handle.cast() }
    }

    /// A share of the object, which keeps it from being closed.
    ///
    /// # Safety
    /// `handle` is an open one of this type.
    unsafe fn share<Header>(handle: *mut Header) -> Arc<Self> {
        // SAFETY: `publish` made the handle from an `Arc`, and C still has that count.
        unsafe {
            Arc::increment_strong_count(handle.cast::<Self>());
            Arc::from_raw(handle.cast())
        }
    }

    /// Like [`Object::share`], for a handle that may be anybody's.
    ///
    /// # Safety
    /// `handle` is null or open.
    unsafe fn recognise(handle: *mut fid, class: c_int) -> Option<Arc<Self>> {
        // SAFETY: an object of ours is of the type that its class says.
        unsafe {
            let header = given(handle).ok()?;
            (header.fclass == class as usize && is_ours(header)).then(|| Self::share(handle))
        }
    }
}

/// Whether an object's calls are in this library.
fn is_ours(header: &fid) -> bool {
    let library_of = |address: *const c_void| {
        // SAFETY: all zeros are a valid `Dl_info`, and `dladdr` takes any address.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &raw mut found);
            found.dli_fbase
        }
    };
    library_of(header.ops.cast()) == library_of(crate::NAME.as_ptr().cast())
}

unsafe extern "C" fn close<T: Object>(handle: *mut fid) -> c_int {
    status(|| {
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
    status(|| unsafe { T::at(handle).bind(other, flags) })
}

unsafe extern "C" fn control<T: Object>(
    handle: *mut fid,
    command: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        if command != FI_ALIAS {
            return T::at(handle).control(command, argument);
        }
        let fi_alias { fid, flags } = *given(argument.cast())?;
        T::share(handle).alias(flags)?.publish(fid)
    })
}
