//! What the provider does for the job that it is in, when its first endpoint opens.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Once;

use crate::settings::variable;

/// The first Open MPI whose persistent sends over libfabric heed a datatype's lower bound.
const SOUND_OPEN_MPI: [u32; 3] = [4, 1, 6];
/// The largest `MPI_MAX_LIBRARY_VERSION_STRING`, which is MPICH's.
const VERSION_ROOM: usize = 8192;

pub fn join() {
    static JOINED: Once = Once::new();
    JOINED.call_once(|| {
        // Nobody listens if the job was started on another host.
        let _ = variable("TAGWIRE_RUN").map(|name| report_to(&name));
        if variable("OMPI_COMM_WORLD_RANK").is_some_and(|rank| rank == "0")
            && open_mpi_version().is_some_and(|version| version < SOUND_OPEN_MPI)
        {
            log::warn!(
                "warning: over any libfabric provider, Open MPI before 4.1.6 sends the wrong bytes \
                 for MPI_Send_init and MPI_Alltoallw of a contiguous datatype that starts at an \
                 offset; if the program has those, use a newer Open MPI"
            );
        }
    });
}

/// Tells `tagwire run` that the provider is in use.
fn report_to(name: &str) -> std::io::Result<usize> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(&[0], &SocketAddr::from_abstract_name(format!("tagwire-run-{name}"))?)
}

fn open_mpi_version() -> Option<[u32; 3]> {
    type Describe = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
    let (mut text, mut len) = (vec![0u8; VERSION_ROOM], 0);
    // SAFETY: MPI defines the call so, and allows it at any time. A null pointer becomes `None`.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"PMPI_Get_library_version".as_ptr());
        let describe = std::mem::transmute::<*mut c_void, Option<Describe>>(symbol)?;
        describe(text.as_mut_ptr().cast(), &raw mut len);
    }
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?;
    let mut numbers = text.strip_prefix("Open MPI v")?.split(|next: char| !next.is_ascii_digit());
    let mut next = || numbers.next()?.parse().ok();
    Some([next()?, next()?, next()?])
}
