//! An operation's token: the caller's context, and above it what its completion needs to know.

use std::ffi::c_void;
use std::sync::Mutex;

use slab::Slab;

use crate::boundary::lock;

/// The rest is an index in the table, because the context uses the top bits itself.
const FILED: u64 = 1 << 63;
/// Its success is not reported.
pub const SILENT: u64 = 1 << 62;
pub const UNTAGGED: u64 = 1 << 61;
/// It is a buffer for many messages.
pub const MANY: u64 = 1 << 60;
const CONTEXT: u64 = MANY - 1;

/// The contexts that are not pointers into a process, which is all that most callers have.
#[derive(Default)]
pub struct Tokens(Mutex<Slab<u64>>);

impl Tokens {
    #[inline(always)]
    pub fn issue(&self, context: *mut c_void, marks: u64) -> u64 {
        let context = context.expose_provenance() as u64;
        marks | if context <= CONTEXT { context } else { self.file(context) }
    }

    #[cold]
    fn file(&self, context: u64) -> u64 {
        FILED | lock(&self.0).insert(context) as u64
    }

    /// The context of a token that is nothing more.
    #[inline(always)]
    pub fn unmarked(token: u64) -> Option<*mut c_void> {
        (token <= CONTEXT).then(|| std::ptr::with_exposed_provenance_mut(token as usize))
    }

    /// The context of a token. If this is the `last` use of it, the token ends.
    #[inline(always)]
    pub fn redeem(&self, token: u64, last: bool) -> *mut c_void {
        let context = if token & FILED == 0 { token & CONTEXT } else { self.fetch(token, last) };
        std::ptr::with_exposed_provenance_mut(context as usize)
    }

    #[cold]
    fn fetch(&self, token: u64, last: bool) -> u64 {
        let (mut filed, index) = (lock(&self.0), (token & CONTEXT) as usize);
        if last { filed.remove(index) } else { filed[index] }
    }

    /// Every token that a receive with this context may have.
    pub fn of_receives(&self, context: *mut c_void) -> impl Iterator<Item = u64> {
        let context = context.addr() as u64;
        let bare: Vec<_> = match context {
            ..=CONTEXT => vec![context],
            _ => (lock(&self.0).iter().filter(|(_, filed)| **filed == context))
                .map(|(index, _)| FILED | index as u64)
                .collect(),
        };
        let marks =
            [0, SILENT].map(|silent| [0, UNTAGGED, UNTAGGED | MANY].map(|kind| kind | silent));
        bare.into_iter()
            .flat_map(move |bare| marks.into_iter().flatten().map(move |own| bare | own))
    }
}
