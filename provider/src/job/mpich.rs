//! Keeps MPICH and Intel MPI out of faults of their own.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use tagwire::inspect::TagField;

use super::mpi;
use crate::addresses::NOBODY;
use crate::info::LEVELS;
use crate::settings::variable;
use crate::sys::*;

static IS_MPICH: AtomicBool = AtomicBool::new(false);
static IS_INTEL: AtomicBool = AtomicBool::new(false);

/// The tags of `MPI_Dist_graph_create`, with the lowest bit of the context, which marks collectives.
const EDGE_TAGS: [u32; 2] = [1 << 31 | 26, 1 << 31 | 27];
/// MPICH makes progress after each. One is enough, unless other collectives take that turn.
const HIDDEN_PEEKS: u32 = 63;

pub fn recognise() {
    let description = mpi::description().unwrap_or_default();
    IS_MPICH.store(description.contains("MPICH"), Ordering::Relaxed);
    IS_INTEL.store(description.starts_with("Intel(R) MPI"), Ordering::Relaxed);
}

/// The layout of the tags on an endpoint that opens now, if that is MPICH's own. Intel MPI's is
/// not public.
pub fn tag_fields() -> Option<Vec<TagField>> {
    let is_own = mpi::description()?.starts_with("MPICH") && mpi::is_calling();
    let communicator = TagField::new("communicator", 35..51);
    is_own.then(|| {
        vec![
            communicator.naming(0, "MPI_COMM_WORLD").naming(1, "MPI_COMM_SELF"),
            TagField::new("tag", 0..31),
            TagField::new("traffic", 31..32).unless_zero().naming(1, "of a collective"),
            TagField::new("subcommunicator", 32..35).unless_zero(),
            TagField::new("protocol", 51..56).unless_zero(),
        ]
    })
}

/// Whether an endpoint that has just opened is Intel MPI's own.
pub fn is_intel_starting() -> bool {
    IS_INTEL.load(Ordering::Relaxed) && mpi::is_uninitialised()
}

/// The default flags for tagged sends, of an endpoint that opens now with these default `flags`.
///
/// MPICH asks for `FI_DELIVERY_COMPLETE` because its windows need that, and libfabric has one
/// default for both. Its sends promise only that their buffers are free.
pub fn for_tagged_sends(flags: u64) -> u64 {
    let is_own = IS_MPICH.load(Ordering::Relaxed) && mpi::is_calling();
    if is_own { flags & !LEVELS | FI_INJECT_COMPLETE } else { flags }
}

/// Whether a peek that has found a message must say that it has not yet.
///
/// `MPI_Dist_graph_create` probes any source for a length, and then receives from any source.
/// A rank's message to itself goes through shared memory, which both calls try first. If it
/// arrives between them, it is read with the other's length. The delay lets it arrive before.
pub fn hides(peek: &fi_msg_tagged) -> bool {
    thread_local!(static FOUND: Cell<u32> = const { Cell::new(0) });
    let is_for_edges = IS_MPICH.load(Ordering::Relaxed)
        && peek.addr == NOBODY
        && EDGE_TAGS.contains(&(peek.tag as u32));
    is_for_edges && FOUND.replace((FOUND.get() + 1) % (HIDDEN_PEEKS + 1)) != HIDDEN_PEEKS
}

/// Whether an untagged send must be reported before anything that arrives after it.
///
/// Intel MPI reuses a window request's record for the answer. If the answer is reported first,
/// the request never ends, and `MPI_Win_free` waits for ever.
pub fn needs_sends_reported_first() -> bool {
    IS_INTEL.load(Ordering::Relaxed)
}

/// Whether a question about an atomic operation is to be answered for any family of calls.
///
/// MPICH 5.0 looks its table of those answers up by the wrong index, so that it finds one missing
/// and uses none. That also keeps it from mixing them with the CPU's, so only a user who has asked
/// for them gets this.
pub fn confuses_atomic_families() -> bool {
    IS_MPICH.load(Ordering::Relaxed)
        && variable("MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS").is_some_and(|text| text == "1")
}
