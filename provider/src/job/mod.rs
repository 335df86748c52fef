//! What the provider does for the job that it is in.

mod launcher;
mod mpi;
pub mod mpich;
pub mod open_mpi;

pub use self::launcher::report_loaded;
pub use self::mpi::end_rank;

/// Called for each endpoint that has opened.
pub fn join() {
    launcher::report_used();
    mpich::recognise();
    open_mpi::take_route();
}
