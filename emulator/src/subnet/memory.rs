//! Passing sealed memory over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tagwire_hal::{Access, CloseOnFork, Pages};

pub(super) fn new_memory(name: &str, len: usize) -> io::Result<(CloseOnFork, Pages)> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = CloseOnFork::open(|| fs::memfd_create(name, flags))?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let pages = Pages::shared(&file, 0, len, Access::ReadWrite)?;
    Ok((file, pages))
}

pub(super) fn send(
    socket: &CloseOnFork,
    message: &[u8],
    file: Option<&CloseOnFork>,
) -> io::Result<()> {
    let (file, mut space) =
        (file.map(AsFd::as_fd), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut extra = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        extra.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(message)], &mut extra, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Reads a message, and maps the `len` bytes of memory that come with it, if any do. After a
/// failure the message is still there.
pub(super) fn receive(
    socket: &CloseOnFork,
    message: &mut [u8],
    len: usize,
) -> io::Result<Option<Pages>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
    let got = net::recvmsg(socket, &mut [IoSliceMut::new(message)], &mut extra, flags)?;
    if got.bytes != message.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let file = extra.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if file.is_none() && got.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    let pages = file.map(|file| {
        // Memory that could shrink would kill this process with SIGBUS.
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(&file)?.st_size != len as i64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Pages::shared(&file, 0, len, Access::ReadWrite)
    });
    let pages = pages.transpose()?;
    net::recv(socket, &mut [0], RecvFlags::empty())?;
    Ok(pages)
}

pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
