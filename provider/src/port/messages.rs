//! The tables of tagged and untagged calls.

use std::ffi::c_void;

use tagwire::Selector;

use super::buffers::{single, slice, vector};
use super::receiving::{peek, receive_claimed, receive_tagged, receive_untagged};
use super::sending::{self, Label, remote_data};
use crate::boundary::given;
use crate::errno::{Result, require};
use crate::info::RX_LEVELS;
use crate::sys::*;

pub(super) type Bytes = *const c_void;
/// The caller's context, or a descriptor, of which none is needed.
pub(super) type Opaque = *mut c_void;

pub static TAGGED_CALLS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvv: Some(trecvv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendv: Some(tsendv),
    sendmsg: Some(tsendmsg),
    inject: Some(tinject),
    senddata: Some(tsenddata),
    injectdata: Some(tinjectdata),
};

pub static UNTAGGED_CALLS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

fn check_receive_flags(flags: u64, own: u64) -> Result {
    let known =
        flags & !(own | RX_LEVELS | FI_COMPLETION | FI_MORE | FI_RECV | FI_REMOTE_CQ_DATA) == 0;
    require(known, FI_EBADFLAGS, "a receive has a flag that is not supported")
}

data_calls! {
    fn trecv(port, start: Opaque, len: usize, _desc: Opaque, from: u64, tag: u64, ignore: u64, context: Opaque) {
        receive_tagged(port, Selector::tag(tag).ignore(ignore), from, single(start, len)?, context, None)
    }

    fn trecvv(port, parts: *const iovec, _desc: *mut Opaque, count: usize, from: u64, tag: u64, ignore: u64, context: Opaque) {
        receive_tagged(port, Selector::tag(tag).ignore(ignore), from, vector(parts, count)?, context, None)
    }

    fn trecvmsg(port, message: *const fi_msg_tagged, flags: u64) {
        check_receive_flags(flags, FI_PEEK | FI_CLAIM | FI_DISCARD)?;
        let message = given(message)?;
        let buffer = || vector(message.msg_iov, message.iov_count);
        if flags & FI_PEEK != 0 {
            peek(port, message, flags)
        } else if flags & FI_CLAIM != 0 {
            receive_claimed(port, (flags & FI_DISCARD == 0).then(buffer).transpose()?, message.context, flags)
        } else {
            require(flags & FI_DISCARD == 0, FI_EBADFLAGS, "FI_DISCARD goes with FI_PEEK or FI_CLAIM")?;
            let selector = Selector::tag(message.tag).ignore(message.ignore);
            receive_tagged(port, selector, message.addr, buffer()?, message.context, Some(flags))
        }
    }

    fn tsend(port, start: Bytes, len: usize, _desc: Opaque, to: u64, tag: u64, context: Opaque) {
        sending::send(port, Label { to, tag: Some(tag), data: None }, single(start, len)?, context, None)
    }

    fn tsenddata(port, start: Bytes, len: usize, _desc: Opaque, data: u64, to: u64, tag: u64, context: Opaque) {
        sending::send(port, Label { to, tag: Some(tag), data: Some(data) }, single(start, len)?, context, None)
    }

    fn tsendv(port, parts: *const iovec, _desc: *mut Opaque, count: usize, to: u64, tag: u64, context: Opaque) {
        sending::send(port, Label { to, tag: Some(tag), data: None }, vector(parts, count)?, context, None)
    }

    fn tsendmsg(port, message: *const fi_msg_tagged, flags: u64) {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, context, data, .. } = *given(message)?;
        let label = Label { to: addr, tag: Some(tag), data: remote_data(flags, data)? };
        sending::send(port, label, vector(msg_iov, iov_count)?, context, Some(flags))
    }

    fn tinject(port, start: Bytes, len: usize, to: u64, tag: u64) {
        sending::inject(port, Label { to, tag: Some(tag), data: None }, slice(start, len)?)
    }

    fn tinjectdata(port, start: Bytes, len: usize, data: u64, to: u64, tag: u64) {
        sending::inject(port, Label { to, tag: Some(tag), data: Some(data) }, slice(start, len)?)
    }

    fn recv(port, start: Opaque, len: usize, _desc: Opaque, from: u64, context: Opaque) {
        receive_untagged(port, from, single(start, len)?, context, None)
    }

    fn recvv(port, parts: *const iovec, _desc: *mut Opaque, count: usize, from: u64, context: Opaque) {
        receive_untagged(port, from, vector(parts, count)?, context, None)
    }

    fn recvmsg(port, message: *const fi_msg, flags: u64) {
        check_receive_flags(flags, FI_MULTI_RECV)?;
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *given(message)?;
        receive_untagged(port, addr, vector(msg_iov, iov_count)?, context, Some(flags))
    }

    fn send(port, start: Bytes, len: usize, _desc: Opaque, to: u64, context: Opaque) {
        sending::send(port, Label { to, tag: None, data: None }, single(start, len)?, context, None)
    }

    fn senddata(port, start: Bytes, len: usize, _desc: Opaque, data: u64, to: u64, context: Opaque) {
        sending::send(port, Label { to, tag: None, data: Some(data) }, single(start, len)?, context, None)
    }

    fn sendv(port, parts: *const iovec, _desc: *mut Opaque, count: usize, to: u64, context: Opaque) {
        sending::send(port, Label { to, tag: None, data: None }, vector(parts, count)?, context, None)
    }

    fn sendmsg(port, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *given(message)?;
        let label = Label { to: addr, tag: None, data: remote_data(flags, data)? };
        sending::send(port, label, vector(msg_iov, iov_count)?, context, Some(flags))
    }

    fn inject(port, start: Bytes, len: usize, to: u64) {
        sending::inject(port, Label { to, tag: None, data: None }, slice(start, len)?)
    }

    fn injectdata(port, start: Bytes, len: usize, data: u64, to: u64) {
        sending::inject(port, Label { to, tag: None, data: Some(data) }, slice(start, len)?)
    }
}
