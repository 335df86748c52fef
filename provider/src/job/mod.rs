//! What the provider does for the job that it is in.

mod launcher;
mod mpi;
pub mod mpich;
pub mod open_mpi;

use tagwire::Builder;

pub use self::launcher::report_loaded;
pub use self::mpi::end_rank;

/// Tells an endpoint that is about to open what `tagwire inspect` is to show of the job.
pub fn describe(builder: Builder) -> Builder {
    let fields = open_mpi::tag_fields().or_else(mpich::tag_fields);
    let builder = builder.tag_fields(fields.unwrap_or_default());
    launcher::rank().into_iter().fold(builder, Builder::rank)
}

/// Called for each endpoint that has opened.
pub fn join() {
    launcher::report_used();
    mpich::recognise();
    open_mpi::take_route();
}
