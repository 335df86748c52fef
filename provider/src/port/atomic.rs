//! Atomic operations. Each completes once the peer's NIC has applied it.

use std::ffi::c_int;
use std::ptr::null_mut;

use tagwire::{Atomic, AtomicOp, Buffer, Datatype, MAX_INJECT, Rejected};

use super::buffers;
use super::messages::{Bytes, Opaque};
use super::sending::remote_data;
use super::{Port, TX};
use crate::boundary::{array, given, status};
use crate::domain::Domain;
use crate::errno::{Errno, Result, refuse, require};
use crate::info::{MAX_ATOMIC_COUNT, MAX_PARTS};
use crate::job::mpich;
use crate::object::Object;
use crate::sys::*;
use crate::token::SILENT;

pub static CALLS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(readwrite),
    readwritev: Some(readwritev),
    readwritemsg: Some(readwritemsg),
    compwrite: Some(compwrite),
    compwritev: Some(compwritev),
    compwritemsg: Some(compwritemsg),
    writevalid: Some(valid::<0>),
    readwritevalid: Some(valid::<FI_FETCH_ATOMIC>),
    compwritevalid: Some(valid::<FI_COMPARE_ATOMIC>),
};

/// Our names for an operation, if the calls of its `family` support it. That is 0,
/// `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
fn translate(family: u64, datatype: fi_datatype, op: fi_op) -> Option<(Datatype, AtomicOp)> {
    let datatype = match datatype {
        FI_INT32 => Datatype::I32,
        FI_UINT32 => Datatype::U32,
        FI_INT64 => Datatype::I64,
        FI_UINT64 => Datatype::U64,
        FI_FLOAT => Datatype::F32,
        FI_DOUBLE => Datatype::F64,
        _ => return None,
    };
    let op = match (family, op) {
        (FI_COMPARE_ATOMIC, FI_CSWAP) => AtomicOp::CompareSwap,
        (FI_COMPARE_ATOMIC, FI_MSWAP) => AtomicOp::MaskedSwap,
        (FI_COMPARE_ATOMIC, FI_CSWAP_NE) => AtomicOp::SwapIfNotEqual,
        // libfabric's names have the comparand on the left, and ours the target.
        (FI_COMPARE_ATOMIC, FI_CSWAP_LE) => AtomicOp::SwapIfAtLeast,
        (FI_COMPARE_ATOMIC, FI_CSWAP_LT) => AtomicOp::SwapIfGreater,
        (FI_COMPARE_ATOMIC, FI_CSWAP_GE) => AtomicOp::SwapIfAtMost,
        (FI_COMPARE_ATOMIC, FI_CSWAP_GT) => AtomicOp::SwapIfLess,
        (FI_COMPARE_ATOMIC, _) => return None,
        (FI_FETCH_ATOMIC, FI_ATOMIC_READ) => AtomicOp::Read,
        (_, FI_ATOMIC_WRITE) => AtomicOp::Swap,
        (_, FI_SUM) => AtomicOp::Add,
        (_, FI_PROD) => AtomicOp::Product,
        (_, FI_MIN) => AtomicOp::Min,
        (_, FI_MAX) => AtomicOp::Max,
        (_, FI_BAND) => AtomicOp::And,
        (_, FI_BOR) => AtomicOp::Or,
        (_, FI_BXOR) => AtomicOp::Xor,
        (_, FI_LAND) => AtomicOp::LogicalAnd,
        (_, FI_LOR) => AtomicOp::LogicalOr,
        (_, FI_LXOR) => AtomicOp::LogicalXor,
        _ => return None,
    };
    datatype.supports(op).then_some((datatype, op))
}

/// Fails unless the domain's NIC has atomic operations. It opens the device.
fn check_nic(domain: &Domain) -> Result {
    if domain.protection()?.has_atomics() { Ok(()) } else { Err(Errno(FI_EOPNOTSUPP)) }
}

/// `fi_query_atomic`. Callers ask about everything, so a no is not logged.
pub unsafe extern "C" fn query(
    domain: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    place: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    status(|| {
        let is_known = matches!(flags & !FI_TAGGED, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC);
        require(is_known, FI_EBADFLAGS, "give FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC or neither")?;
        let found = translate(flags, datatype, op).filter(|_| flags & FI_TAGGED == 0);
        let size = found.ok_or(Errno(FI_EOPNOTSUPP))?.0.size();
        // SAFETY: by the contract.
        check_nic(unsafe { Domain::at(domain)? })?;
        // SAFETY: by the contract.
        if let Some(place) = unsafe { place.as_mut() } {
            *place = fi_atomic_attr { count: MAX_ATOMIC_COUNT, size };
        }
        Ok(())
    })
}

unsafe extern "C" fn valid<const FAMILY: u64>(
    port: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        check_nic(unsafe { Port::at(port)? }.state.domain())?;
        let is_in = |family| translate(family, datatype, op).is_some();
        let is_in_any = [FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC].into_iter().any(is_in);
        if !(is_in(FAMILY) || (is_in_any && mpich::confuses_atomic_families())) {
            return Err(Errno(FI_EOPNOTSUPP));
        }
        // SAFETY: by the contract.
        unsafe { count.as_mut() }.into_iter().for_each(|count| *count = MAX_ATOMIC_COUNT);
        Ok(())
    })
}

/// What all the calls have.
#[derive(Clone, Copy)]
struct Call {
    peer: fi_addr_t,
    offset: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Opaque,
    /// Unless they are the port's.
    flags: Option<u64>,
    marks: u64,
    /// How many numbers the remote part has.
    room: usize,
}

impl Call {
    fn new(
        (peer, offset, key): (fi_addr_t, u64, u64),
        datatype: fi_datatype,
        op: fi_op,
        context: Opaque,
    ) -> Self {
        Self { peer, offset, key, datatype, op, context, flags: None, marks: 0, room: usize::MAX }
    }

    /// Also gives the operands.
    ///
    /// # Safety
    /// The contract of `fi_atomicmsg`.
    unsafe fn read<'a>(message: *const fi_msg_atomic, flags: u64) -> Result<(Self, &'a [fi_ioc])> {
        let why = "an atomic operation has no remote data";
        require(remote_data(flags, 0)?.is_none(), FI_EBADFLAGS, why)?;
        // SAFETY: as the caller promises.
        unsafe {
            let fi_msg_atomic { datatype, op, context, .. } = *given(message)?;
            let message = &*message;
            let [fi_rma_ioc { addr, count, key }] = *array(message.rma_iov, message.rma_iov_count)
            else {
                return Err(refuse(FI_EINVAL, "an atomic operation has one remote part"));
            };
            let call = Self::new((message.addr, addr, key), datatype, op, context);
            let operands = array(message.msg_iov, message.iov_count);
            Ok((Self { flags: Some(flags), room: count, ..call }, operands))
        }
    }
}

fn one(start: Bytes, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: start.cast_mut(), count }]
}

/// How many numbers `parts` have.
fn count_of(parts: &[fi_ioc]) -> Result<usize> {
    require(parts.len() <= MAX_PARTS, FI_EINVAL, "a vector has at most 1,024 parts")?;
    let is_null = |part: &fi_ioc| part.count > 0 && part.addr.is_null();
    require(!parts.iter().any(is_null), FI_EINVAL, "a buffer is a null pointer")?;
    Ok(parts.iter().fold(0, |count, part| count.saturating_add(part.count)))
}

/// The bits of each number in `parts`, and then zeros for ever.
///
/// # Safety
/// Each part has its count of numbers of this `size`, while the result is in use.
unsafe fn numbers(parts: &[fi_ioc], size: usize) -> impl Iterator<Item = u64> {
    // SAFETY: as the caller promises.
    let read = move |part: &fi_ioc, nth| unsafe {
        match size {
            4 => part.addr.cast::<u32>().add(nth).read_unaligned().into(),
            _ => part.addr.cast::<u64>().add(nth).read_unaligned(),
        }
    };
    let all = parts.iter().flat_map(move |part| (0..part.count).map(move |nth| read(part, nth)));
    all.chain(std::iter::repeat(0))
}

/// The operands and comparands are copied at once, so any call can be an inject.
///
/// # Safety
/// The parts are as the contract of `fi_compare_atomicv` has them.
unsafe fn start(
    port: &Port,
    call: Call,
    operands: &[fi_ioc],
    comparands: Option<&[fi_ioc]>,
    results: Option<&[fi_ioc]>,
) -> Result {
    let (side, peer) = (port.state.side(TX)?, port.state.directory().destination(call.peer)?);
    let family = comparands.map_or(results.map_or(0, |_| FI_FETCH_ATOMIC), |_| FI_COMPARE_ATOMIC);
    let (datatype, op) = translate(family, call.datatype, call.op).ok_or_else(|| {
        refuse(FI_EOPNOTSUPP, "that call has no such operation on that type; ask fi_query_atomic")
    })?;
    let (size, flags) = (datatype.size(), call.flags.unwrap_or_else(|| port.default_flags(TX)));
    // A read has no operands, whatever the caller has passed for them.
    let (operands, count) = match results.filter(|_| op == AtomicOp::Read) {
        Some(results) => (&[][..], count_of(results)?),
        None => (operands, count_of(operands)?),
    };
    let most = if flags & FI_INJECT == 0 { MAX_ATOMIC_COUNT } else { MAX_INJECT / size };
    let why = "that is more numbers than fi_query_atomic gave, or than fit in inject_size";
    require(count <= most, FI_EMSGSIZE, why)?;
    require(count <= call.room, FI_EINVAL, "the remote part is shorter than the local")?;
    for parts in comparands.into_iter().chain(results) {
        let why = "there are fewer comparands or results than operands";
        require(count_of(parts)? >= count, FI_EINVAL, why)?;
    }
    // SAFETY: as the caller promises.
    let (atomic, buffer) = unsafe {
        let pairs = numbers(operands, size).zip(numbers(comparands.unwrap_or(&[]), size));
        let part = |part: &fi_ioc| buffers::single(part.addr, part.count.saturating_mul(size));
        let buffer = results.map(|parts| match parts {
            [only] => part(only),
            many => many.iter().map(part).collect::<Result<Vec<_>>>().map(Buffer::vectored),
        });
        (Atomic::from_bits(op, datatype, pairs.take(count)), buffer.transpose()?)
    };
    side.fence_if_asked(peer, flags)?;
    let Call { key, offset, .. } = call;
    side.post(call.context, flags, call.marks, |own, token| match buffer {
        Some(buffer) => own.fetch_atomic(peer, key.into(), offset, atomic, buffer, token),
        None => own.atomic(peer, key.into(), offset, atomic, token).map_err(Rejected::from),
    })
}

data_calls! {
    fn write(port, operands: Bytes, count: usize, _desc: Opaque, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) {
        start(port, Call::new((peer, offset, key), datatype, op, context), &one(operands, count), None, None)
    }

    fn writev(port, operands: *const fi_ioc, _desc: *mut Opaque, count: usize, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) {
        start(port, Call::new((peer, offset, key), datatype, op, context), array(operands, count), None, None)
    }

    fn writemsg(port, message: *const fi_msg_atomic, flags: u64) {
        let (call, operands) = Call::read(message, flags)?;
        start(port, call, operands, None, None)
    }

    fn inject(port, operands: Bytes, count: usize, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op) {
        let call = Call::new((peer, offset, key), datatype, op, null_mut());
        start(port, Call { flags: Some(FI_INJECT), marks: SILENT, ..call }, &one(operands, count), None, None)
    }

    fn readwrite(port, operands: Bytes, count: usize, _desc: Opaque, results: Opaque, _result_desc: Opaque, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) {
        let call = Call::new((peer, offset, key), datatype, op, context);
        start(port, call, &one(operands, count), None, Some(&one(results, count)))
    }

    fn readwritev(port, operands: *const fi_ioc, _desc: *mut Opaque, count: usize, results: *mut fi_ioc, _result_desc: *mut Opaque, result_count: usize, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) {
        let call = Call::new((peer, offset, key), datatype, op, context);
        start(port, call, array(operands, count), None, Some(array(results, result_count)))
    }

    fn readwritemsg(port, message: *const fi_msg_atomic, results: *mut fi_ioc, _result_desc: *mut Opaque, result_count: usize, flags: u64) {
        let (call, operands) = Call::read(message, flags)?;
        start(port, call, operands, None, Some(array(results, result_count)))
    }

    fn compwrite(port, operands: Bytes, count: usize, _desc: Opaque, comparands: Bytes, _compare_desc: Opaque, results: Opaque, _result_desc: Opaque, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) {
        let call = Call::new((peer, offset, key), datatype, op, context);
        start(port, call, &one(operands, count), Some(&one(comparands, count)), Some(&one(results, count)))
    }

    fn compwritev(port, operands: *const fi_ioc, _desc: *mut Opaque, count: usize, comparands: *const fi_ioc, _compare_desc: *mut Opaque, compare_count: usize, results: *mut fi_ioc, _result_desc: *mut Opaque, result_count: usize, peer: u64, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) {
        let call = Call::new((peer, offset, key), datatype, op, context);
        start(port, call, array(operands, count), Some(array(comparands, compare_count)), Some(array(results, result_count)))
    }

    fn compwritemsg(port, message: *const fi_msg_atomic, comparands: *const fi_ioc, _compare_desc: *mut Opaque, compare_count: usize, results: *mut fi_ioc, _result_desc: *mut Opaque, result_count: usize, flags: u64) {
        let (call, operands) = Call::read(message, flags)?;
        start(port, call, operands, Some(array(comparands, compare_count)), Some(array(results, result_count)))
    }
}
