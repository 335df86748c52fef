//! The MPI library in this process: what it is, and ending its job.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;

use crate::boundary::library_of;

/// The largest `MPI_MAX_LIBRARY_VERSION_STRING`, which is MPICH's.
const VERSION_ROOM: usize = 8192;

/// What `MPI_Get_library_version` says, if there is an MPI.
pub fn description() -> Option<String> {
    type Describe = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
    let symbol = symbol(c"PMPI_Get_library_version")?;
    let (mut text, mut len) = (vec![0u8; VERSION_ROOM], 0);
    // SAFETY: MPI defines the call so, and allows it at any time.
    unsafe {
        let describe = std::mem::transmute::<NonNull<c_void>, Describe>(symbol);
        describe(text.as_mut_ptr().cast(), &raw mut len);
    }
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
}

/// Whether there is an MPI whose `MPI_Init` has not ended. Open MPI would wait for that to end.
pub fn is_uninitialised() -> bool {
    type Ask = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut is_initialised = 1;
    if let Some(symbol) = symbol(c"PMPI_Initialized") {
        // SAFETY: MPI defines the call so, and allows it at any time.
        unsafe { std::mem::transmute::<NonNull<c_void>, Ask>(symbol)(&raw mut is_initialised) };
    }
    is_initialised == 0
}

/// Whether the call that is running has come from the MPI library, and not from the program.
pub fn is_calling() -> bool {
    let mut frames = [std::ptr::null_mut(); 16];
    // SAFETY: the array has that much room.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    symbol(c"PMPI_Get_library_version").is_some_and(|known| {
        frames.iter().take(count as usize).any(|&it| library_of(it) == library_of(known.as_ptr()))
    })
}

/// Python and Julia load their MPI privately, so the global scope is not enough.
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name ends in a NUL.
    let global = NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    global.or_else(|| {
        libraries().iter().find_map(|path| {
            // SAFETY: this loads nothing. The handle is left open, which keeps the symbol valid.
            unsafe {
                let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                NonNull::new(libc::dlsym(NonNull::new(library)?.as_ptr(), name.as_ptr()))
            }
        })
    })
}

/// The loaded libraries whose names are an MPI's.
fn libraries() -> Vec<CString> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid record, and hands back the list that it was given.
        let (path, all) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *all.cast::<Vec<CString>>()) };
        let file = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        all.extend(file.filter(|file| file.starts_with(b"libmpi")).map(|_| path.to_owned()));
        0
    }
    let mut all = Vec::new();
    // SAFETY: `note` takes this list, and only during the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

/// Ends this process, and with it the job, where the MPI would ignore an error.
pub fn end_rank(otherwise: &str) -> ! {
    log::error!("ending this rank, or the MPI would {otherwise}");
    // SAFETY: it does not return. Exit handlers would meet an MPI that is in the middle of a call.
    unsafe { libc::_exit(1) }
}
