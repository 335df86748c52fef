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
    /// A set of queue pairs to one peer, with its credit.
    ConnectionId,
    /// A context's queue of completions.
    ContextId,
    SendId,
    ReceiveId,
    /// A one-sided read or write.
    TransferId,
    TaskId,
    FutureId,
}

/// A peer, from first contact until a failure or a close. No later association has an equal handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AssociationId {
    index: u32,
    generation: u32,
}

impl AssociationId {
    pub(crate) fn new(index: u32, generation: u32) -> Self {
        Self { index, generation }
    }
}

impl Handle for AssociationId {
    #[inline]
    fn index(self) -> usize {
        self.index as usize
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
    /// The last request of this send.
    Send(SendId),
    /// The READ of this receive's payload.
    Read(ReceiveId),
    /// This many bytes of the peer's oldest one-sided transfer.
    Transfer(u32),
    /// The notice that follows this write.
    WriteNotify(TransferId),
    Disconnect,
}

impl WrContext {
    /// Whether anything has to be done when the request succeeds.
    #[inline]
    pub(crate) fn is_awaited(self) -> bool {
        !matches!(self, Self::None | Self::Reply | Self::Inject(_))
    }
}
