//! What libfabric calls an endpoint: a plain one, a scalable one, or a context of that.

/// Defines calls that move data. Each body is given the port, and may rely on the contract.
macro_rules! data_calls {
    ($(fn $name:ident($port:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name(handle: *mut fid_ep $(, $argument: $type)*) -> isize {
            $crate::boundary::counted(
                #[inline(always)]
                // SAFETY: by the contract, which keeps a buffer until its operation completes.
                || unsafe {
                    let $port = <$crate::port::Port as $crate::object::Object>::at(handle);
                    $body.map(|()| 0)
                },
            )
        }
    )*};
}

mod binding;
mod buffers;
mod control;
mod messages;
mod receiving;
mod rma;
mod sending;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use hashbrown::HashMap;
use tagwire::{Builder, Claim, MAX_NAMED_CONTEXTS, MAX_TAG};

use self::binding::{Bindings, Side};
use crate::boundary::{Errno, Result, refuse, require, status};
use crate::directory::Directory;
use crate::domain::Domain;
use crate::info::{Attributes, CAPS, DEFAULT_QUEUE, RX_FLAGS, TX_FLAGS, implied};
use crate::object::{Head, Object, table};
use crate::sys::*;

/// Indexes of what a port has one of for each direction.
const TX: usize = 0;
const RX: usize = 1;
const DEFAULT_LEAST_ROOM: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Plain,
    /// It has this many contexts in each direction.
    Scalable([usize; 2]),
    /// It works in this direction, on this one of the endpoint's named contexts.
    Context {
        direction: usize,
        named: usize,
    },
}

#[repr(C)]
pub struct Port {
    head: Head<fid_ep>,
    // Fields drop in order: claims and contexts go before the endpoint.
    /// By the context of the peek that made each.
    claims: Mutex<HashMap<usize, Claim>>,
    /// They exist from `fi_enable` on.
    sides: [OnceLock<Side>; 2],
    bindings: Mutex<Bindings>,
    /// The flags of calls that take none.
    flags: [AtomicU64; 2],
    /// `FI_OPT_MIN_MULTI_RECV`.
    least_room: AtomicUsize,
    role: Role,
    directory: Arc<Directory>,
    _scalable: Option<Arc<Port>>,
    domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Port {
    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.bind_to(other, flags) }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        match command {
            FI_ENABLE => self.enable(),
            // SAFETY: as the caller promises.
            FI_GETOPSFLAG | FI_SETOPSFLAG => unsafe {
                self.control_flags(command, argument.cast())
            },
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

/// A table of atomic or collective calls, with more slots than either has.
#[repr(C)]
struct Absent(usize, [Option<unsafe extern "C" fn() -> isize>; 16]);

static ABSENT: Absent = Absent(size_of::<Absent>(), [crate::boundary::unsupported!(); 16]);

impl Port {
    fn new(
        role: Role,
        directory: Arc<Directory>,
        flags: [u64; 2],
        domain: Arc<Domain>,
        scalable: Option<Arc<Self>>,
        context: *mut c_void,
    ) -> Result<Self> {
        let known = flags[TX] & !TX_FLAGS == 0 && flags[RX] & !RX_FLAGS == 0;
        require(known, FI_EBADFLAGS, "op_flags has a flag that is not supported")?;
        let class = match role {
            Role::Plain => FI_CLASS_EP,
            Role::Scalable(_) => FI_CLASS_SEP,
            Role::Context { direction: TX, .. } => FI_CLASS_TX_CTX,
            Role::Context { .. } => FI_CLASS_RX_CTX,
        };
        let head = Head::new(fid_ep {
            fid: Self::fid(class, context),
            ops: table(&control::CALLS),
            cm: table(&control::NAMING),
            msg: table(&messages::UNTAGGED_CALLS),
            rma: table(&rma::CALLS),
            tagged: table(&messages::TAGGED_CALLS),
            atomic: table(&ABSENT).cast(),
            collective: table(&ABSENT).cast(),
        });
        let least_room = scalable.as_ref().map(|parent| parent.least_room.load(Ordering::Relaxed));
        Ok(Self {
            head,
            claims: Mutex::default(),
            sides: Default::default(),
            bindings: Mutex::default(),
            flags: flags.map(AtomicU64::new),
            least_room: least_room.unwrap_or(DEFAULT_LEAST_ROOM).into(),
            role,
            directory,
            _scalable: scalable,
            domain,
        })
    }

    fn open(
        domain: Arc<Domain>,
        wanted: &Attributes,
        role: Role,
        context: *mut c_void,
    ) -> Result<Self> {
        let caps = implied(wanted.info.caps);
        require(matches!(wanted.ep.type_, FI_EP_UNSPEC | FI_EP_RDM), FI_ENOSYS, "use FI_EP_RDM")?;
        require(caps & !CAPS == 0, FI_ENOSYS, "the endpoint's caps are not those of fi_getinfo")?;
        let named = match role {
            Role::Scalable(counts) if caps & FI_NAMED_RX_CTX != 0 => counts[RX],
            _ => 1,
        };
        let size = |wanted| if wanted == 0 { DEFAULT_QUEUE } else { wanted };
        let endpoint = domain.open_endpoint(|builder: Builder| {
            builder
                .send_limit(size(wanted.tx.size))
                .receive_limit(size(wanted.rx.size))
                .wide_tags(wanted.ep.mem_tag_format > MAX_TAG)
                .named_contexts(named)
        })?;
        let flags = [wanted.tx.op_flags, wanted.rx.op_flags];
        Self::new(role, Arc::new(Directory::new(endpoint, caps)), flags, domain, None, context)
    }

    /// One context of a scalable endpoint, with its `size` and flags if they are given.
    fn context(
        self: Arc<Self>,
        direction: usize,
        index: c_int,
        wanted: Option<(usize, u64)>,
        context: *mut c_void,
    ) -> Result<Self> {
        let (Role::Scalable(counts), Ok(index)) = (self.role, usize::try_from(index)) else {
            return Err(refuse(FI_EINVAL, "only a scalable endpoint has contexts, from 0 up"));
        };
        require(index < counts[direction], FI_EINVAL, "the endpoint has fewer contexts than that")?;
        let Directory { endpoint, caps, .. } = &*self.directory;
        let mut flags = self.flags.each_ref().map(|flags| flags.load(Ordering::Relaxed));
        if let Some((size, own)) = wanted {
            let most = [endpoint.limits().sends, endpoint.limits().receives][direction];
            require(size <= most, FI_EINVAL, "give a context's size to its scalable endpoint")?;
            flags[direction] = own;
        }
        let named = match direction {
            _ if caps & FI_NAMED_RX_CTX == 0 => 0,
            // Each named context is a sender of its own, and a directed receive names only one.
            TX if caps & FI_DIRECTED_RECV != 0 => 0,
            _ => index % counts[RX],
        };
        let (directory, domain) = (Arc::clone(&self.directory), Arc::clone(&self.domain));
        Self::new(Role::Context { direction, named }, directory, flags, domain, Some(self), context)
    }

    #[inline(always)]
    fn side(&self, direction: usize) -> Result<&Side> {
        let why =
            "the endpoint is not enabled for that; bind a queue or a counter, and fi_enable it";
        self.sides[direction].get().ok_or_else(|| refuse(FI_EOPBADSTATE, why))
    }

    #[inline(always)]
    fn default_flags(&self, direction: usize) -> u64 {
        self.flags[direction].load(Ordering::Relaxed)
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
        Port::open(Domain::share(domain), &Attributes::read(info), Role::Plain, context)?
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
        let allowed = counts.iter().all(|&count| count <= MAX_NAMED_CONTEXTS);
        require(allowed, FI_EINVAL, "an endpoint has at most 64 contexts in each direction")?;
        Port::open(Domain::share(domain), &wanted, Role::Scalable(counts), context)?.publish(place)
    })
}
