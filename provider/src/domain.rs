//! A domain, from which everything else is opened. All of a process's domains share one device.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use tagwire::{Builder, Endpoint, Error, ProtectionDomain};

use crate::boundary::{given, status, unsupported};
use crate::errno::{Errno, Result, require};
use crate::fabric::Fabric;
use crate::info::Attributes;
use crate::job::open_mpi::forbid_bypass;
use crate::object::{Head, Object, table};
use crate::sys::*;
use crate::targets::Targets;
use crate::{addresses, counter, job, memory, port, queue, settings};

#[repr(C)]
pub struct Domain {
    head: Head<fid_domain>,
    builder: Builder,
    /// It keeps the keys of this domain from working through another. Making it opens the device.
    protection: OnceLock<ProtectionDomain>,
    /// Whether peers reach a region by its addresses, instead of by offsets.
    virtual_addresses: bool,
    /// Whether it has `FI_RMA_EVENT`, so that any of its regions may be counted.
    counts_accesses: bool,
    targets: Targets,
    fabric: Arc<Fabric>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Domain {
    type Header = fid_domain;

    unsafe fn bind(&self, _events: *mut fid, flags: u64) -> Result {
        require(flags & FI_REG_MR == 0, FI_ENOSYS, "memory is registered at once, with no event")
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        match command {
            // SAFETY: as the caller promises.
            FI_MAP_RAW_MR => unsafe { memory::map_raw_key(given(argument.cast())?) },
            FI_UNMAP_KEY => Ok(()),
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

impl Domain {
    /// The version of libfabric that the caller was written for.
    #[inline]
    pub fn api_version(&self) -> u32 {
        self.fabric.version
    }

    pub fn has_virtual_addresses(&self) -> bool {
        self.virtual_addresses
    }

    pub fn counts_accesses(&self) -> bool {
        self.counts_accesses
    }

    pub fn targets(&self) -> &Targets {
        &self.targets
    }

    /// What peers give as the address of a region that begins at `start`.
    pub fn origin_of(&self, start: *mut c_void) -> u64 {
        if self.virtual_addresses { start.addr() as u64 } else { 0 }
    }

    pub fn protection(&self) -> std::result::Result<&ProtectionDomain, Error> {
        match self.protection.get() {
            Some(made) => Ok(made),
            None => self.builder.protection_domain().map(|new| self.protection.get_or_init(|| new)),
        }
    }

    pub fn builder(&self) -> std::result::Result<Builder, Error> {
        Ok(self.builder.clone().within(self.protection()?))
    }

    /// An MPI can do without one whose `caps` have no messages, and then does its windows otherwise.
    pub fn open_endpoint(
        &self,
        caps: u64,
        choose: impl FnOnce(Builder) -> Builder,
    ) -> Result<Endpoint> {
        let opened = self.builder().and_then(|builder| choose(job::describe(builder)).open());
        let endpoint = opened.map_err(settings::blame).inspect_err(|error| {
            if caps & (FI_MSG | FI_TAGGED) != 0 {
                forbid_bypass(error);
            }
        })?;
        job::join();
        Ok(endpoint)
    }
}

static CALLS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(addresses::open),
    cq_open: Some(queue::open),
    endpoint: Some(port::open_plain),
    scalable_ep: Some(port::open_scalable),
    cntr_open: Some(counter::open),
    poll_open: unsupported!(_ _ _),
    stx_ctx: unsupported!(_ _ _ _),
    srx_ctx: unsupported!(_ _ _ _),
    query_atomic: Some(port::query_atomic),
    query_collective: unsupported!(_ _ _ _),
    endpoint2: unsupported!(_ _ _ _ _),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    place: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let wanted = Attributes::read(info);
        wanted.check_domain()?;
        let fid = Domain::fid(FI_CLASS_DOMAIN, context);
        let domain = Domain {
            head: Head::new(fid_domain { fid, ops: table(&CALLS), mr: table(&memory::CALLS) }),
            builder: settings::builder().inspect_err(forbid_bypass)?,
            protection: OnceLock::new(),
            virtual_addresses: wanted.uses_virtual_addresses(),
            counts_accesses: wanted.caps() & FI_RMA_EVENT != 0,
            targets: Targets::default(),
            fabric: Fabric::share(fabric)?,
        };
        domain.publish(place)
    })
}
