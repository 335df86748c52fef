//! An operation's token: the caller's context, and above it what its completion needs to know.

use std::ffi::c_void;
use std::sync::Mutex;

use slab::Slab;

use crate::boundary::lock;

/// The rest is an index in the table, because the context uses the top bits itself.
const INDEXED: u64 = 1 << 63;
/// Its success is not reported.
pub const SILENT: u64 = 1 << 62;
pub const UNTAGGED: u64 = 1 << 61;
/// It is a buffer for many messages.
pub const MULTI_RECV: u64 = 1 << 60;
const CONTEXT: u64 = MULTI_RECV - 1;

/// The contexts that are not pointers into a process, which is all that most callers have.
#[derive(Default)]
pub struct Tokens(Mutex<Slab<u64>>);

impl Tokens {
    #[inline]
    pub fn encode(&self, context: *mut c_void, marks: u64) -> u64 {
        let context = context.expose_provenance() as u64;
        marks | if context <= CONTEXT { context } else { self.store(context) }
    }

    #[cold]
    fn store(&self, context: u64) -> u64 {
        INDEXED | lock(&self.0).insert(context) as u64
    }

    /// The context of a token. If this is the `last` use of it, the token ends.
    #[inline]
    pub fn decode(&self, token: u64, last: bool) -> *mut c_void {
        let context = if token & INDEXED == 0 { token & CONTEXT } else { self.fetch(token, last) };
        std::ptr::with_exposed_provenance_mut(context as usize)
    }

    #[cold]
    fn fetch(&self, token: u64, last: bool) -> u64 {
        let (mut table, index) = (lock(&self.0), (token & CONTEXT) as usize);
        if last { table.remove(index) } else { table[index] }
    }

    /// Every token that an operation with this context may have, if it has one of these `marks`.
    pub fn candidates(&self, context: *mut c_void, marks: &[u64]) -> Vec<u64> {
        let context = context.addr() as u64;
        let unmarked: Vec<_> = match context {
            ..=CONTEXT => vec![context],
            _ => (lock(&self.0).iter().filter(|(_, stored)| **stored == context))
                .map(|(index, _)| INDEXED | index as u64)
                .collect(),
        };
        let marked =
            |token| marks.iter().flat_map(move |mark| [token | mark, token | mark | SILENT]);
        unmarked.into_iter().flat_map(marked).collect()
    }
}
