//! The names by which the parts speak of each other's records.

/// A dense number, by which a table finds a record.
pub(crate) trait Handle: Copy {
    fn index(self) -> usize;
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub(crate) struct $name(u32);

        impl Handle for $name {
            #[inline]
            fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl From<u32> for $name {
            #[inline]
            fn from(index: u32) -> Self {
                Self(index)
            }
        }

        impl From<$name> for u32 {
            #[inline]
            fn from(handle: $name) -> Self {
                handle.0
            }
        }
    )*};
}

handles! {
    /// A context's queue of completions.
    ContextId,
    SendId,
    ReceiveId,
    /// A one-sided read, write or atomic operation, or a fence.
    TransferId,
    /// A key in the pool for offers.
    KeyId,
    TaskId,
    FutureId,
    /// Pages for the payloads of waiting messages.
    ChunkId,
    /// A fragmented message, until a receive has all of it.
    AssemblyId,
}

/// A peer, from first contact until a failure, a disconnect or a close. It has one connection at
/// most, so this names that too.
///
/// Its index is used again only when no record names it, and then with another generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AssociationId(u32);

impl AssociationId {
    pub(crate) const MAX_INDEXES: usize = 1 << 24;

    pub(crate) fn in_generation(self, generation: u8) -> Self {
        Self(u32::from(generation) << 24 | self.index() as u32)
    }
}

impl Handle for AssociationId {
    #[inline]
    fn index(self) -> usize {
        self.0 as usize % Self::MAX_INDEXES
    }
}

impl From<u32> for AssociationId {
    #[inline]
    fn from(bits: u32) -> Self {
        Self(bits)
    }
}

impl From<AssociationId> for u32 {
    #[inline]
    fn from(handle: AssociationId) -> Self {
        handle.0
    }
}

/// A context that may be gone when it is next looked for, as an inject does not keep it alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WeakContext {
    id: ContextId,
    generation: u32,
}

impl WeakContext {
    pub(crate) fn new(id: ContextId, generation: u32) -> Self {
        Self { id, generation }
    }

    #[inline]
    pub(crate) fn id(self) -> ContextId {
        self.id
    }
}

/// What a work request is for, and so which part hears of its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum WrContext {
    /// Nobody waits for it.
    #[default]
    None,
    /// The same, for an answer of which a peer may ask for only one at a time.
    Reply,
    /// Only its failure is reported, to this context.
    Inject(WeakContext),
    /// The one request of this eager send.
    Send(SendId),
    /// The last piece of this send's payload, which was pulled.
    LastPiece(SendId),
    /// An offer, which follows the binding of this key.
    Offer(KeyId),
    /// The READ of this receive's payload.
    Read(ReceiveId),
    /// This many bytes of the peer's oldest one-sided transfer.
    Transfer(u32),
    /// The notice that follows this transfer.
    Notice(TransferId),
    /// It has nothing to do but follow the messages before the peer's oldest fence.
    Fence,
    /// A step of taking the connection down.
    Drain,
}

impl WrContext {
    /// Whether anything has to be done when the request succeeds.
    #[inline]
    pub(crate) fn is_awaited(self) -> bool {
        !matches!(self, Self::None | Self::Reply | Self::Inject(_))
    }
}
