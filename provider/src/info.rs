//! What the provider offers, and whether that meets a caller's hints.

use std::ffi::{CStr, c_char, c_int};

use tagwire::{Address, HostPort, MAX_INJECT, MAX_NAMED_CONTEXTS, MAX_TAG, Rights};

use crate::NAME;
use crate::boundary::status;
use crate::domain::Domain;
use crate::errno::{Errno, Result, refuse, require};
use crate::job::open_mpi;
use crate::object::{Object, is_ours};
use crate::service::{ANY_ADDRESS, Service, address_in};
use crate::sys::*;

const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const KINDS: u64 = FI_MSG | FI_TAGGED | ONE_SIDED;
const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
const RMA_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const DIRECTIONS: u64 = MESSAGE_DIRECTIONS | RMA_DIRECTIONS;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = KINDS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
const RX_CAPS: u64 = KINDS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_RMA_EVENT
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_SOURCE
    | FI_SOURCE_ERR;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;
/// One turns successes into errors, and the other costs each access a message.
const ON_REQUEST: u64 = FI_SOURCE_ERR | FI_RMA_EVENT;
/// A NIC may carry out a READ after requests that follow it. An atomic read is no READ.
const ONE_SIDED_ORDER: u64 = FI_ORDER_RAW
    | FI_ORDER_WAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAW
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

pub const TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
/// When a send completes.
pub const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// A receive completes once its bytes are in place, which meets both of these levels.
pub const RX_LEVELS: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | RX_LEVELS;
/// The NIC chooses a region's key, and keeps to the pages that it has when it is registered.
const RMA_MODES: c_int = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
pub const NO_AUTH_KEYS: &str = "authorization keys are not supported; leave auth_key_size at 0";

const DEFAULT_QUEUE: usize = 1 << 20;
const MAX_QUEUE: usize = 1 << 30;
pub const MAX_PARTS: usize = 1024;
/// All of a process's address space.
pub const MAX_MESSAGE: usize = 1 << 47;
/// Each number takes a request or more, so a caller does better to send a longer array.
pub const MAX_ATOMIC_COUNT: usize = 256;
pub const MAX_ERROR_TEXT: usize = 512;
/// Nothing but memory limits most objects.
const MANY: usize = 1 << 16;
/// libfabric's way to say that a tag has no fields.
const PLAIN_TAG: u64 = 0xaaaa_aaaa_aaaa_aaaa;
const VERSION_WITH_MR_BITS: u32 = 1 << 16 | 5;

fn meets(holds: bool) -> Result {
    if holds { Ok(()) } else { Err(Errno(FI_ENODATA)) }
}

/// `most`, unless more is wanted.
fn up_to(wanted: usize, most: usize) -> Result<usize> {
    meets(wanted <= most).map(|()| most)
}

/// What is wanted, unless that is nothing or too much.
fn exactly(wanted: usize, default: usize, most: usize) -> Result<usize> {
    meets(wanted <= most).map(|()| if wanted == 0 { default } else { wanted })
}

fn or<T: Default + PartialEq>(wanted: T, default: T) -> T {
    if wanted == T::default() { default } else { wanted }
}

/// The capabilities that those `wanted` stand for.
fn implied(wanted: u64) -> u64 {
    let mut caps = if wanted & KINDS == 0 { wanted | FI_MSG | FI_TAGGED } else { wanted };
    for (kinds, directions) in
        [(FI_MSG | FI_TAGGED, MESSAGE_DIRECTIONS), (ONE_SIDED, RMA_DIRECTIONS)]
    {
        if caps & kinds != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    caps | REACH
}

/// Those of an endpoint's `caps` that one of its sides has, if that asks for `wanted`.
fn narrowed(caps: u64, wanted: u64) -> u64 {
    if wanted & KINDS == 0 { caps } else { caps & (implied(wanted) | !(KINDS | DIRECTIONS)) }
}

/// The rights that capabilities, or a region's access flags, give to peers.
pub fn rights(flags: u64) -> Option<Rights> {
    match (flags & FI_REMOTE_READ != 0, flags & FI_REMOTE_WRITE != 0) {
        (false, false) => None,
        (true, false) => Some(Rights::Read),
        (false, true) => Some(Rights::Write),
        (true, true) => Some(Rights::ReadWrite),
    }
}

/// `FI_SOURCE_ERR` means nothing without `FI_SOURCE`.
fn is_paired(caps: u64) -> bool {
    caps & (FI_SOURCE | FI_SOURCE_ERR) != FI_SOURCE_ERR
}

/// All traffic has one class. That serves a caller who only says what its traffic is like, but not
/// one who asks for a DSCP or for a share of the network.
fn offer_class(wanted: u32) -> Result<u32> {
    match wanted as c_int {
        FI_TC_UNSPEC => Ok(wanted),
        FI_TC_BEST_EFFORT | FI_TC_LOW_LATENCY | FI_TC_BULK_DATA => Ok(FI_TC_BEST_EFFORT as u32),
        _ => Err(Errno(FI_ENODATA)),
    }
}

/// The error for attributes that a caller has made up, or changed since `fi_getinfo`.
fn not_offered(what: &str) -> Errno {
    refuse(
        FI_EINVAL,
        format_args!("{what} asks for more than tagwire has; use what fi_getinfo gave"),
    )
}

/// The order that an endpoint with these `caps` keeps, unless more is `wanted`.
fn offer_order(wanted: u64, caps: u64) -> Result<u64> {
    let kept = FI_ORDER_SAS | if caps & ONE_SIDED == 0 { 0 } else { ONE_SIDED_ORDER };
    meets(wanted & !kept == 0).map(|()| kept)
}

fn offer_tx(wanted: fi_tx_attr, caps: u64) -> Result<fi_tx_attr> {
    meets(wanted.caps & !caps == 0 && wanted.op_flags & !TX_FLAGS == 0)?;
    meets(wanted.comp_order == 0)?;
    Ok(fi_tx_attr {
        tclass: offer_class(wanted.tclass)?,
        caps: narrowed(caps, wanted.caps) & TX_CAPS,
        mode: 0,
        msg_order: offer_order(wanted.msg_order, caps)?,
        inject_size: up_to(wanted.inject_size, MAX_INJECT)?,
        size: exactly(wanted.size, DEFAULT_QUEUE, MAX_QUEUE)?,
        iov_limit: up_to(wanted.iov_limit, MAX_PARTS)?,
        rma_iov_limit: up_to(wanted.rma_iov_limit, 1)?,
        ..wanted
    })
}

fn offer_rx(wanted: fi_rx_attr, caps: u64) -> Result<fi_rx_attr> {
    meets(wanted.caps & !caps == 0 && wanted.op_flags & !RX_FLAGS == 0)?;
    meets(wanted.comp_order == 0)?;
    Ok(fi_rx_attr {
        caps: narrowed(caps, wanted.caps) & RX_CAPS,
        mode: 0,
        msg_order: offer_order(wanted.msg_order, caps)?,
        // The manual lets a provider ignore this one.
        total_buffered_recv: 0,
        size: exactly(wanted.size, DEFAULT_QUEUE, MAX_QUEUE)?,
        iov_limit: up_to(wanted.iov_limit, MAX_PARTS)?,
        ..wanted
    })
}

/// What a transmit side of an endpoint with these `caps` gets, if it can be as `wanted`.
pub fn check_tx(wanted: fi_tx_attr, caps: u64) -> Result<fi_tx_attr> {
    offer_tx(wanted, caps).map_err(|_| not_offered("tx_attr"))
}

/// The same for a receive side.
pub fn check_rx(wanted: fi_rx_attr, caps: u64) -> Result<fi_rx_attr> {
    offer_rx(wanted, caps).map_err(|_| not_offered("rx_attr"))
}

/// A copy of what a caller gave, in which zero means anything.
#[derive(Clone, Copy)]
pub struct Attributes {
    info: fi_info,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    fabric: fi_fabric_attr,
    /// `src_addr` and `dest_addr`.
    source: Result<Option<Address>>,
    destination: Result<Option<Address>>,
}

impl Attributes {
    /// # Safety
    /// `info` and its parts are each null or valid.
    pub unsafe fn read(info: *const fi_info) -> Self {
        unsafe fn copy<T: Copy>(part: *const T) -> T {
            // SAFETY: these are C's structs, of which all zeros are a valid one.
            unsafe { part.as_ref().copied().unwrap_or(std::mem::zeroed()) }
        }
        // SAFETY: as the caller promises.
        unsafe {
            let info = copy(info);
            let (tx, rx, ep) = (copy(info.tx_attr), copy(info.rx_attr), copy(info.ep_attr));
            Self {
                info,
                tx,
                rx,
                ep,
                domain: copy(info.domain_attr),
                fabric: copy(info.fabric_attr),
                source: address_in(info.src_addr, info.src_addrlen),
                destination: address_in(info.dest_addr, info.dest_addrlen),
            }
        }
    }

    /// An endpoint's capabilities. A side can add to them, but takes no direction from the other.
    pub fn caps(&self) -> u64 {
        let sides = self.tx.caps | self.rx.caps;
        implied(self.info.caps | sides & !DIRECTIONS) | sides
    }

    /// Whether peers name memory by its address, rather than by an offset in its region.
    pub fn uses_virtual_addresses(&self) -> bool {
        self.domain.mr_mode & (FI_MR_BASIC as c_int | FI_MR_VIRT_ADDR) != 0
    }

    /// What peers may do through an endpoint whose receive side has these capabilities.
    pub fn remote_rights(&self, rx_caps: u64) -> Option<Rights> {
        let caps = if self.info.caps == 0 { rx_caps } else { rx_caps & implied(self.info.caps) };
        rights(caps)
    }

    /// Fails unless a domain can be as these say.
    pub fn check_domain(&self) -> Result {
        require(self.domain.auth_key_size == 0, FI_EINVAL, NO_AUTH_KEYS)?;
        self.domain(self.domain.mr_mode).map(drop).map_err(|_| not_offered("domain_attr"))
    }

    /// What an endpoint gets in each direction, if it can be as these say.
    pub fn check_endpoint(&self) -> Result<(fi_tx_attr, fi_rx_attr)> {
        let caps = self.caps();
        require(matches!(self.ep.type_, FI_EP_UNSPEC | FI_EP_RDM), FI_ENOSYS, "use FI_EP_RDM")?;
        require(caps & !CAPS == 0, FI_ENOSYS, "the endpoint's caps are not those of fi_getinfo")?;
        require(is_paired(caps), FI_EINVAL, "FI_SOURCE_ERR needs FI_SOURCE too")?;
        require(self.ep.auth_key_size == 0, FI_EINVAL, NO_AUTH_KEYS)?;
        self.ep(caps).map_err(|_| not_offered("ep_attr"))?;
        Ok((check_tx(self.tx, caps)?, check_rx(self.rx, caps)?))
    }

    /// The name that an endpoint is to listen on, if any.
    pub fn check_source(&self) -> Result<Option<HostPort>> {
        self.source_name().map_err(|_| not_offered("src_addr"))
    }

    /// An endpoint cannot take over the address of another, so a source can only be a name.
    fn source_name(&self) -> Result<Option<HostPort>> {
        self.source?.map(|source| source.name().ok_or(Errno(FI_EINVAL))).transpose()
    }

    /// Narrows `mr_mode` to that of a domain in which peers use virtual addresses, or offsets.
    fn keep_addressing(&mut self, is_virtual: bool) -> Result {
        if !is_virtual {
            self.domain.mr_mode &= !FI_MR_VIRT_ADDR;
        }
        meets(self.uses_virtual_addresses() == is_virtual || self.caps() & ONE_SIDED == 0)
    }

    /// Has a node and a service stand in for `src_addr` or for `dest_addr`.
    fn set_service(&mut self, service: &Service, flags: u64) -> Result {
        meets(flags & FI_NUMERICHOST == 0 || service.is_numeric())?;
        let address = || service.address().map(Some).map_err(|_| Errno(FI_EINVAL));
        match flags & FI_SOURCE {
            _ if service.is_empty() => {}
            0 => self.destination = address(),
            // No port was asked for, so none is opened.
            _ if service.is_host_alone() => self.source = Ok(None),
            _ => self.source = address(),
        }
        meets(self.source_name().is_ok() && self.destination.is_ok())
    }

    fn ep(&self, caps: u64) -> Result<fi_ep_attr> {
        let wanted = self.ep;
        meets(matches!(wanted.type_, FI_EP_UNSPEC | FI_EP_RDM) && wanted.protocol == 0)?;
        meets(wanted.auth_key_size == 0)?;
        let most = |kinds: u64, len: usize| if caps & kinds == 0 { 0 } else { len };
        let longest_atomic = most(FI_ATOMIC, MAX_ATOMIC_COUNT * size_of::<u64>());
        Ok(fi_ep_attr {
            type_: FI_EP_RDM,
            protocol_version: up_to(wanted.protocol_version as usize, 1)? as u32,
            max_msg_size: up_to(wanted.max_msg_size, MAX_MESSAGE)?,
            msg_prefix_size: 0,
            max_order_raw_size: up_to(wanted.max_order_raw_size, most(ONE_SIDED, MAX_MESSAGE))?,
            max_order_war_size: up_to(wanted.max_order_war_size, longest_atomic)?,
            max_order_waw_size: up_to(wanted.max_order_waw_size, most(ONE_SIDED, MAX_MESSAGE))?,
            mem_tag_format: or(wanted.mem_tag_format, PLAIN_TAG & MAX_TAG),
            tx_ctx_cnt: exactly(wanted.tx_ctx_cnt, 1, MAX_NAMED_CONTEXTS)?,
            rx_ctx_cnt: exactly(wanted.rx_ctx_cnt, 1, MAX_NAMED_CONTEXTS)?,
            auth_key: std::ptr::null_mut(),
            ..wanted
        })
    }

    fn domain(&self, mr_mode: c_int) -> Result<fi_domain_attr> {
        let wanted = self.domain;
        meets(wanted.caps & !REACH == 0 && wanted.auth_key_size == 0)?;
        Ok(fi_domain_attr {
            tclass: offer_class(wanted.tclass)?,
            name: std::ptr::null_mut(),
            threading: or(wanted.threading, FI_THREAD_SAFE),
            control_progress: or(wanted.control_progress, FI_PROGRESS_AUTO),
            data_progress: or(wanted.data_progress, FI_PROGRESS_AUTO),
            resource_mgmt: FI_RM_ENABLED,
            mr_mode,
            mr_key_size: up_to(wanted.mr_key_size, size_of::<u64>())?,
            cq_data_size: up_to(wanted.cq_data_size, size_of::<u64>())?,
            cq_cnt: up_to(wanted.cq_cnt, MANY)?,
            ep_cnt: up_to(wanted.ep_cnt, MANY)?,
            tx_ctx_cnt: up_to(wanted.tx_ctx_cnt, MANY)?,
            rx_ctx_cnt: up_to(wanted.rx_ctx_cnt, MANY)?,
            max_ep_tx_ctx: up_to(wanted.max_ep_tx_ctx, MAX_NAMED_CONTEXTS)?,
            max_ep_rx_ctx: up_to(wanted.max_ep_rx_ctx, MAX_NAMED_CONTEXTS)?,
            max_ep_stx_ctx: up_to(wanted.max_ep_stx_ctx, 0)?,
            max_ep_srx_ctx: up_to(wanted.max_ep_srx_ctx, 0)?,
            cntr_cnt: up_to(wanted.cntr_cnt, MANY)?,
            mr_iov_limit: up_to(wanted.mr_iov_limit, 1)?,
            caps: REACH,
            mode: 0,
            auth_key: std::ptr::null_mut(),
            max_err_data: up_to(wanted.max_err_data, MAX_ERROR_TEXT)?,
            // VFIO allows 65,535 mappings, and queues take some.
            mr_cnt: up_to(wanted.mr_cnt, MANY / 2)?,
            ..wanted
        })
    }

    /// What the provider offers to a caller with these hints.
    fn offer(&self, version: u32) -> Result<Self> {
        let offered = self.domain.mr_mode;
        let basic =
            offered == FI_MR_BASIC as c_int || (version < VERSION_WITH_MR_BITS && offered == 0);
        let suits_rma = basic || offered & RMA_MODES == RMA_MODES;
        let wanted = self.info.caps | self.tx.caps | self.rx.caps;
        let possible =
            if suits_rma { CAPS } else { CAPS & !(ONE_SIDED | RMA_DIRECTIONS | FI_RMA_EVENT) };
        meets(wanted & !if wanted & ONE_SIDED == 0 { CAPS } else { possible } == 0)?;
        let caps = if wanted == 0 { possible & !ON_REQUEST } else { self.caps() };
        meets(is_paired(caps))?;
        let mr_mode = match offered {
            _ if basic => FI_MR_BASIC as c_int,
            _ if version < VERSION_WITH_MR_BITS => offered,
            _ if caps & ONE_SIDED == 0 => 0,
            _ => offered & (RMA_MODES | FI_MR_VIRT_ADDR),
        };
        meets(self.info.addr_format == FI_FORMAT_UNSPEC as u32)?;
        Ok(Self {
            info: fi_info { caps, ..self.info },
            tx: offer_tx(self.tx, caps)?,
            rx: offer_rx(self.rx, caps)?,
            ep: self.ep(caps)?,
            domain: self.domain(mr_mode)?,
            ..*self
        })
    }

    /// These attributes in memory that libfabric can free.
    fn allocate(&self) -> Result<*mut fi_info> {
        let source = Some(self.source?.map_or(ANY_ADDRESS, |name| name.to_bytes()));
        let destination = self.destination?.map(|address| address.to_bytes());
        // SAFETY: `fi_dupinfo` gives a zeroed info with all its parts, each at least as long as ours.
        unsafe {
            let info = fi_dupinfo(std::ptr::null()).as_mut().ok_or(Errno(FI_ENOMEM))?;
            info.caps = self.info.caps;
            (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (self.tx, self.rx, self.ep);
            *info.domain_attr = fi_domain_attr { name: libc::strdup(NAME.as_ptr()), ..self.domain };
            (*info.fabric_attr).fabric = self.fabric.fabric;
            (*info.fabric_attr).name = libc::strdup(NAME.as_ptr());
            let mut complete =
                !(*info.domain_attr).name.is_null() && !(*info.fabric_attr).name.is_null();
            for (address, place, len) in [
                (source, &mut info.src_addr, &mut info.src_addrlen),
                (destination, &mut info.dest_addr, &mut info.dest_addrlen),
            ] {
                let Some(address) = address else { continue };
                (*place, *len) = (libc::malloc(Address::LEN), Address::LEN);
                complete &= !place.is_null();
                if complete {
                    place.cast::<[u8; Address::LEN]>().write(address);
                }
            }
            if !complete {
                fi_freeinfo(info);
                return Err(Errno(FI_ENOMEM));
            }
            Ok(info)
        }
    }
}

/// `fi_getinfo`. It opens no device.
pub unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    place: *mut *mut fi_info,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let mut wanted = Attributes::read(hints);
        if hints.is_null() && version >= VERSION_WITH_MR_BITS {
            wanted.domain.mr_mode = RMA_MODES;
        }
        for name in [wanted.domain.name, wanted.fabric.name] {
            meets(name.is_null() || CStr::from_ptr(name) == NAME)?;
        }
        meets(wanted.fabric.fabric.as_ref().is_none_or(|open| is_ours(&open.fid)))?;
        // The caller will use this domain, whose way of addressing regions is settled.
        if let Some(open) = wanted.domain.domain.as_ref() {
            meets(is_ours(&open.fid))?;
            wanted.keep_addressing(Domain::at(wanted.domain.domain)?.has_virtual_addresses())?;
        }
        open_mpi::admit(version, wanted.info.caps)?;
        let mut offer = wanted.offer(version)?;
        offer.set_service(&Service::read(node, service), flags)?;
        place.write(offer.allocate()?);
        Ok(())
    })
}
