//! What libfabric calls an endpoint: a plain one, a scalable one, a context of that, or an alias.

/// Defines calls that move data. Each body is given the port, and may rely on the contract.
macro_rules! data_calls {
    ($(fn $name:ident($port:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name(handle: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: by the contract, which keeps a buffer until its operation completes.
            $crate::boundary::counted(|| unsafe {
                let $port = <$crate::port::Port as $crate::object::Object>::at(handle)?;
                #[allow(clippy::redundant_closure_call)]
                let outcome: $crate::errno::Result = (|| $body)();
                outcome.map(|()| 0).inspect_err(|_| $port.start_delayed_sends())
            })
        }
    )*};
}

mod atomic;
mod bindings;
mod buffers;
mod control;
mod messages;
mod receiving;
mod rma;
mod sending;
mod side;
mod state;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tagwire::{Builder, MAX_TAG};

pub use self::atomic::query as query_atomic;
use self::state::{PortState, Role};
use crate::boundary::{given, status};
use crate::directory::Directory;
use crate::domain::Domain;
use crate::errno::{Errno, Result, refuse, require};
use crate::info::{Attributes, RX_FLAGS, TX_FLAGS};
use crate::job::{mpich, open_mpi};
use crate::object::{Head, Object, table};
use crate::sys::*;

/// Indexes of what a port has one of for each direction.
const TX: usize = 0;
const RX: usize = 1;

#[repr(C)]
pub struct Port {
    head: Head<fid_ep>,
    /// The flags of calls that take none.
    flags: [AtomicU64; 2],
    /// What stands in for the first of those in a tagged send.
    tagged_flags: AtomicU64,
    state: Arc<PortState>,
    /// The port that this is a context or an alias of, which cannot be closed first.
    _parent: Option<Arc<Port>>,
    /// What the caller keeps in the header.
    context: usize,
}

// SAFETY: it begins with its header.
unsafe impl Object for Port {
    type Header = fid_ep;

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.state.bind(other, flags) }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: as the caller promises.
        unsafe {
            match command {
                FI_ENABLE => self.state.enable(),
                FI_GETOPSFLAG => {
                    let flags = self.default_flags(direction_of(*given(argument.cast())?)?);
                    argument.cast::<u64>().write(flags);
                    Ok(())
                }
                FI_SETOPSFLAG => self.set_flags(*given(argument.cast())?),
                _ => Err(Errno(FI_ENOSYS)),
            }
        }
    }

    fn alias(self: Arc<Self>, flags: u64) -> Result<Self> {
        let inherited = [TX, RX].map(|direction| self.default_flags(direction));
        let context = std::ptr::with_exposed_provenance_mut(self.context);
        let alias = Self::new(Arc::clone(&self.state), inherited, Some(self), context);
        alias.set_flags(flags).map(|()| alias)
    }
}

/// A table of collective calls, with more slots than that has.
#[repr(C)]
struct Absent(usize, [Option<unsafe extern "C" fn() -> isize>; 16]);

static ABSENT: Absent = Absent(size_of::<Absent>(), [crate::boundary::unsupported!(); 16]);

fn direction_of(flags: u64) -> Result<usize> {
    match flags & (FI_SEND | FI_RECV) {
        FI_SEND => Ok(TX),
        FI_RECV => Ok(RX),
        _ => Err(refuse(FI_EINVAL, "give either FI_TRANSMIT or FI_RECV")),
    }
}

impl Port {
    fn new(
        state: Arc<PortState>,
        flags: [u64; 2],
        parent: Option<Arc<Self>>,
        context: *mut c_void,
    ) -> Self {
        let head = Head::new(fid_ep {
            fid: Self::fid(state.class(), context),
            ops: table(&control::CALLS),
            cm: table(&control::NAMING),
            msg: table(&messages::UNTAGGED_CALLS),
            rma: table(&rma::CALLS),
            tagged: table(&messages::TAGGED_CALLS),
            atomic: table(&atomic::CALLS),
            collective: table(&ABSENT).cast(),
        });
        let context = context.expose_provenance();
        let tagged_flags = mpich::for_tagged_sends(flags[TX]).into();
        let flags = flags.map(AtomicU64::new);
        Self { head, flags, tagged_flags, state, _parent: parent, context }
    }

    fn open(
        domain: Arc<Domain>,
        wanted: &Attributes,
        role: Role,
        context: *mut c_void,
    ) -> Result<Self> {
        let (tx, rx) = wanted.check_endpoint()?;
        let source = wanted.check_source()?;
        let named = match role {
            Role::Scalable(counts) if wanted.caps() & FI_NAMED_RX_CTX != 0 => counts[RX],
            _ => 1,
        };
        let endpoint = domain.open_endpoint(wanted.caps(), |builder: Builder| {
            builder
                .send_limit(tx.size)
                .receive_limit(rx.size)
                .wide_tags(wanted.ep.mem_tag_format > MAX_TAG)
                .named_contexts(named)
                .remote_rights(wanted.remote_rights(rx.caps))
        })?;
        let directory = Arc::new(Directory::new(endpoint, wanted.caps(), source)?);
        let state = PortState::new(role, tx.caps | rx.caps, directory, domain);
        let flags = [open_mpi::with_usual_level(tx.op_flags), rx.op_flags];
        Ok(Self::new(Arc::new(state), flags, None, context))
    }

    /// One context of a scalable endpoint, with its own capabilities and flags if they are given.
    fn context(
        self: Arc<Self>,
        direction: usize,
        index: c_int,
        own: Option<(u64, u64)>,
        context: *mut c_void,
    ) -> Result<Self> {
        let mut flags = [TX, RX].map(|direction| self.default_flags(direction));
        let caps;
        (caps, flags[direction]) = own.unwrap_or((self.state.directory().caps(), flags[direction]));
        flags[TX] = open_mpi::with_usual_level(flags[TX]);
        let state = Arc::new(self.state.context(direction, index, caps)?);
        Ok(Self::new(state, flags, Some(self), context))
    }

    #[inline]
    fn default_flags(&self, direction: usize) -> u64 {
        self.flags[direction].load(Ordering::Relaxed)
    }

    #[inline]
    fn default_send_flags(&self, is_tagged: bool) -> u64 {
        if is_tagged { self.tagged_flags.load(Ordering::Relaxed) } else { self.default_flags(TX) }
    }

    /// A call that fails must start the sends that came with `FI_MORE`.
    #[cold]
    fn start_delayed_sends(&self) {
        self.state.enabled_side(TX).inspect(|side| side.source().context().start_delayed());
    }

    fn set_flags(&self, flags: u64) -> Result {
        let (direction, flags) = (direction_of(flags)?, flags & !(FI_SEND | FI_RECV));
        let known = flags & ![TX_FLAGS, RX_FLAGS][direction] == 0;
        require(known, FI_EBADFLAGS, "one of those flags is not supported")?;
        self.flags[direction].store(flags, Ordering::Relaxed);
        if direction == TX {
            self.tagged_flags.store(flags, Ordering::Relaxed);
        }
        Ok(())
    }
}

pub unsafe extern "C" fn open_plain(
    domain: *mut fid_domain,
    info: *mut fi_info,
    place: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        Port::open(Domain::share(domain)?, &Attributes::read(info), Role::Plain, context)?
            .publish(place)
    })
}

pub unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    place: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let wanted = Attributes::read(info);
        let counts = [wanted.ep.tx_ctx_cnt, wanted.ep.rx_ctx_cnt].map(|count| count.max(1));
        Port::open(Domain::share(domain)?, &wanted, Role::Scalable(counts), context)?.publish(place)
    })
}
