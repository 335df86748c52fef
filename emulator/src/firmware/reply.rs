//! A command's outcome, and the checks and the builders that every command uses.

use tagwire_ring::Field;
use tagwire_ring::codes::status;
use tagwire_ring::ifc::{nop_in, nop_out};

/// Why a command did not succeed.
#[derive(Debug)]
pub(super) enum Failure {
    /// The driver is at fault: the status to answer, and what it did.
    Wrong(u8, &'static str),
    /// A card might grant it. The status to answer, and what is missing here.
    NotEmulated(u8, &'static str),
    /// A correct command that this NIC cannot grant, with its status.
    Denied(u8),
    /// It is to be tried again when the driver has answered for pages.
    NeedsPages,
}

pub(super) type Reply = Result<Vec<u8>, Failure>;

pub(super) fn require(holds: bool, status: u8, otherwise: &'static str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Wrong(status, otherwise)) }
}

pub(super) fn parameter(holds: bool, otherwise: &'static str) -> Result<(), Failure> {
    require(holds, status::BAD_PARAM_ERR, otherwise)
}

pub(super) fn emulated(holds: bool, missing: &'static str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(not_emulated(missing)) }
}

pub(super) fn not_emulated(missing: &'static str) -> Failure {
    Failure::NotEmulated(status::BAD_PARAM_ERR, missing)
}

pub(super) fn known<T>(object: Option<T>, otherwise: &'static str) -> Result<T, Failure> {
    object.ok_or(Failure::Wrong(status::BAD_RES_ERR, otherwise))
}

pub(super) fn unused(in_use: bool) -> Result<(), Failure> {
    require(!in_use, status::BAD_RES_STATE_ERR, "another object still uses it")
}

pub(super) fn below_limit(count: usize, log_limit: u32) -> Result<(), Failure> {
    if count < 1 << log_limit { Ok(()) } else { Err(Failure::Denied(status::LIM_ERR)) }
}

/// Whether none of these `fields` is set in `layout`.
pub(super) fn clear(layout: &[u8], fields: &[Field]) -> bool {
    !fields.iter().any(|field| field.is_set(layout))
}

pub(super) fn at_least(input: &[u8], len: usize) -> Result<(), Failure> {
    require(input.len() >= len, status::BAD_INP_LEN_ERR, "it is too short")
}

pub(super) fn modifier(input: &[u8]) -> u16 {
    nop_in::OP_MOD.get(input) as u16
}

pub(super) fn done() -> Reply {
    Ok(Vec::new())
}

/// A reply of `len` bytes with some fields set.
pub(super) fn reply(len: usize, fields: &[(Field, u64)]) -> Reply {
    let mut bytes = vec![0; len];
    fields.iter().for_each(|(field, value)| field.set(&mut bytes, *value));
    Ok(bytes)
}

/// A reply of `len` bytes whose fields all lie within `outer`.
pub(super) fn nested(len: usize, outer: Field, fields: &[(Field, u64)]) -> Reply {
    let fields: Vec<_> =
        fields.iter().map(|&(field, value)| (field.within(outer), value)).collect();
    reply(len, &fields)
}

pub(super) fn created(field: Field, number: u32) -> Reply {
    reply(nop_out::BYTES, &[(field, number.into())])
}

/// The reply to a command that failed a check.
pub(super) fn refusal(status: u8, why: &str) -> Vec<u8> {
    let mut reply = vec![0; nop_out::BYTES];
    nop_out::STATUS.set(&mut reply, status);
    // Like firmware's, the syndrome tells one check from another and means nothing else.
    nop_out::SYNDROME.set(&mut reply, crc32fast::hash(why.as_bytes()) >> 8);
    reply
}
