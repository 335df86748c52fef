//! What passes between a rank and its launchers. `tagwire run` is told how far its command came,
//! so that it can point out a bypass.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::settings::variable;

/// This process's rank in `MPI_COMM_WORLD`. The innermost launcher is asked first.
pub fn rank() -> Option<u32> {
    let names = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
    names.into_iter().find_map(variable)?.parse().ok()
}

pub fn report_loaded() {
    report("loaded");
}

pub fn report_used() {
    report("used");
}

fn report(stage: &str) {
    let send = |name: String| {
        let address = SocketAddr::from_abstract_name(format!("tagwire-run-{name}-{stage}"))?;
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&[0], &address)
    };
    // Nobody listens if the job was started on another host, and a full socket has been told.
    let _ = variable("TAGWIRE_RUN").map(send);
}
