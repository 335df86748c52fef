//! Keeps each Open MPI on the route that is right for its version.
//!
//! Before version 5, its tagged route (`pml/cm` over `mtl/ofi`) sends wrong bytes, hangs and
//! crashes. The other (`pml/ob1` over `btl/ofi`) is sound, but does its own matching. Only a
//! rank knows for sure which library it has, so `tagwire run` allows both routes, and the
//! provider is offered to one.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::sync::Once;

use tagwire::inspect::TagField;

use super::{launcher, mpi};
use crate::errno::{Errno, Result};
use crate::info::LEVELS;
use crate::logging::start_logging;
use crate::settings::variable;
use crate::sys::*;

const FIRST_SOUND_VERSION: u32 = 5;
/// `OMPI_MCA_pml`, where `tagwire run` leaves the choice to us.
const EITHER_ROUTE: &str = "^ucx,yalla";
/// `OMPI_MCA_btl`, likewise.
const OUR_TRANSPORTS: &str = "self,ofi,vader,tcp";
/// `ompi_mpi_state` during `MPI_Init`.
const INIT_STARTED: i32 = 1;
/// A transport's rank. TCP has 100, and `btl/ofi` always 1,024.
const BETWEEN_TCP_AND_OFI: c_uint = 512;
/// A value of `btl_ofi_mode`.
const ONE_SIDED: c_uint = 0;
/// What Open MPI 4.1's tagged route asks libfabric for.
const OLD_INTERFACE: u32 = 1 << 16 | 5;
const OLD_CAPS: u64 = FI_TAGGED | FI_DIRECTED_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;

/// The major version of the Open MPI whose `MPI_Init` is running. At any other time our caller
/// is the program itself, which may have what it likes.
fn starting() -> Option<u32> {
    // `MPI_Initialized` would wait for `MPI_Init` to end.
    let state = mpi::symbol(c"ompi_mpi_state")?.cast::<i32>();
    // SAFETY: Open MPI has it as a volatile 32-bit integer.
    (unsafe { state.read_volatile() } == INIT_STARTED).then_some(())?;
    mpi::description()?.strip_prefix("Open MPI v")?.split('.').next()?.parse().ok()
}

/// Whether what opens now is Open MPI's own.
pub fn is_starting() -> bool {
    starting().is_some()
}

/// The layout of the tags on an endpoint that opens now, if that is Open MPI's own.
pub fn tag_fields() -> Option<Vec<TagField>> {
    // Its collectives use negative tags, and a communicator's number is its Fortran handle.
    let communicator = TagField::new("communicator", 34..64);
    is_starting().then(|| {
        vec![
            communicator.naming(0, "MPI_COMM_WORLD").naming(1, "MPI_COMM_SELF"),
            TagField::new("tag", 0..32).signed(),
            TagField::new("protocol", 32..34)
                .unless_zero()
                .naming(1, "MPI_Ssend")
                .naming(2, "MPI_Ssend's answer"),
        ]
    })
}

/// A library that is linked in statically cannot be asked. It is known by what it wants, and by
/// a variable of its runtime.
fn is_hidden_old_one(interface: u32, caps: u64) -> bool {
    interface == OLD_INTERFACE
        && caps & OLD_CAPS == OLD_CAPS
        && variable("OMPI_MCA_ess").is_some()
        && mpi::symbol(c"ompi_mpi_state").is_none()
}

fn is_our_choice() -> bool {
    variable("OMPI_MCA_pml").is_some_and(|routes| routes == EITHER_ROUTE)
}

fn has_our_transports() -> bool {
    variable("OMPI_MCA_btl").is_some_and(|transports| transports == OUR_TRANSPORTS)
}

/// Whether `fi_getinfo` may answer a caller who wants these capabilities.
pub fn admit(interface: u32, caps: u64) -> Result {
    let is_old = match starting() {
        Some(version) => version < FIRST_SOUND_VERSION,
        None if is_hidden_old_one(interface, caps) => true,
        None => return Ok(()),
    };
    let is_tagged = caps & FI_TAGGED != 0;
    if is_old && is_tagged && !is_our_choice() {
        static REFUSED: Once = Once::new();
        start_logging()?;
        REFUSED.call_once(|| {
            log::error!(
                "refusing Open MPI 4's mtl/ofi, which sends wrong bytes, hangs or crashes in correct \
                 programs; start the job by `tagwire run`, with that MPI's own mpirun and no setting \
                 of pml, or use Open MPI 5"
            );
        });
    }
    if !is_old && is_tagged && has_our_transports() {
        // Its messages need no `btl/ofi`, which starts next. So that can be one-sided, for windows.
        change_setting(c"btl_ofi_mode", ONE_SIDED);
    }
    let is_wrong = if is_old { is_tagged } else { caps == FI_MSG && has_our_transports() };
    if is_wrong { Err(Errno(FI_ENODATA)) } else { Ok(()) }
}

/// The default `flags` of an endpoint that opens now. Open MPI names no completion level for its
/// messages, and an MPI's send promises only that its buffer is free.
pub fn with_usual_level(flags: u64) -> u64 {
    let is_left_to_us = flags & LEVELS == 0 && is_starting();
    if is_left_to_us { flags | FI_INJECT_COMPLETE } else { flags }
}

/// Whether an endpoint that opens now is for the untagged route of an old Open MPI.
pub fn is_opening_old_route() -> bool {
    has_our_transports() && starting().is_some_and(|version| version < FIRST_SOUND_VERSION)
}

/// Makes an old Open MPI send through the endpoint that it has opened, and says what that costs.
pub fn take_route() {
    if !is_opening_old_route() {
        return;
    }
    // That leaves shared memory to windows. In Open MPI 5 it would make them crash.
    change_setting(c"btl_vader_exclusivity", BETWEEN_TCP_AND_OFI);
    demote_rdma_windows();
    if launcher::rank().is_none_or(|rank| rank == 0) {
        log::warn!(
            "Open MPI 4 matches messages itself, so the NIC's matching, transfers without copies \
             and progress in the background are lost; Open MPI 5 has them"
        );
    }
}

/// Ranks `osc/rdma`, which crashes when a rank swaps a number in its own window, below `osc/pt2pt`.
/// That refuses programs with threads, so they are left as they are.
fn demote_rdma_windows() -> Option<()> {
    // Open MPI has yet to read this one, and so cannot be asked to change it.
    const PRIORITY: &CStr = c"OMPI_MCA_osc_rdma_priority";
    let has_threads = mpi::symbol(c"ompi_mpi_thread_multiple")?.cast::<bool>();
    // SAFETY: Open MPI has set that `bool` on this thread. The launcher has set the variable, so
    // only its pointer is replaced, and another thread that reads it finds the old text or the new.
    unsafe {
        let is_to_change = !has_threads.read() && !libc::getenv(PRIORITY.as_ptr()).is_null();
        is_to_change.then(|| _ = libc::setenv(PRIORITY.as_ptr(), c"1".as_ptr(), 1))
    }
}

/// For an integer whose right value depends on the version, which the launcher cannot know.
fn change_setting(name: &CStr, value: c_uint) -> Option<()> {
    type Find = unsafe extern "C" fn(*const c_char, *mut c_int) -> c_int;
    type Locate = unsafe extern "C" fn(c_int, *mut *mut c_uint, *mut c_int, *mut c_void) -> c_int;
    let find = mpi::symbol(c"mca_base_var_find_by_name")?;
    let locate = mpi::symbol(c"mca_base_var_get_value")?;
    let (mut index, mut place) = (0, null_mut());
    // SAFETY: Open MPI declares the calls so, and both settings as integers of this size. It is in
    // `MPI_Init` on this thread, and reads the setting later.
    unsafe {
        let find = transmute::<NonNull<c_void>, Find>(find);
        let locate = transmute::<NonNull<c_void>, Locate>(locate);
        let is_found = find(name.as_ptr(), &raw mut index) == 0
            && locate(index, &raw mut place, null_mut(), null_mut()) == 0;
        is_found.then(|| place.write(value))
    }
}

/// Ends a rank that could not open the provider, where `MPI_Init` would go on without it.
pub fn forbid_bypass(_: &Errno) {
    if is_our_choice() && is_starting() {
        mpi::end_rank("take another transport")
    }
}
