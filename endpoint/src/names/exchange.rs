//! What is said over TCP: the server sends a greeting with its address, and hangs up.
//!
//! It reads nothing, so it keeps nothing for a client and waits for none.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use tagwire_hal::{CloseOnFork, running_time};

use super::{NameFailure, TICK};
use crate::Address;

/// Every release begins its greeting with this.
const MAGIC: &[u8] = b"tagwire\n";
const GREETING_LEN: usize = MAGIC.len() + Address::LEN;
/// A server of another kind may wait for its client to speak. Most answer this with an error.
const PROMPT: &[u8] = b"tagwire?\r\n\r\n";
const PROMPT_AFTER: Duration = Duration::from_millis(500);
/// How long one socket address gets, before the next has its turn.
const ATTEMPT: Duration = Duration::from_secs(5);

pub(super) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) type Failure = (NameFailure, Option<io::Error>);

pub(super) fn greeting(address: &Address) -> Vec<u8> {
    [MAGIC, &address.to_bytes()].concat()
}

/// The address in a greeting, or nothing if `bytes` are only the beginning of one.
fn read_greeting(bytes: &[u8]) -> Result<Option<Address>, NameFailure> {
    match bytes.strip_prefix(MAGIC) {
        Some(rest) if rest.len() < Address::LEN => Ok(None),
        Some(rest) => match Address::from_bytes(rest) {
            Ok(address) if address.name().is_none() => Ok(Some(address)),
            _ => Err(NameFailure::OtherRelease),
        },
        None if MAGIC.starts_with(bytes) => Ok(None),
        None => Err(NameFailure::NotTagwire),
    }
}

/// A TCP socket that does not block, and that no child keeps.
pub(super) fn socket_for(address: SocketAddr) -> Result<CloseOnFork, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    CloseOnFork::open(|| net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None))
}

/// Asks `server` for its address once, for as long as that `is_wanted`.
pub(super) fn fetch(server: SocketAddr, is_wanted: impl Fn() -> bool) -> Result<Address, Failure> {
    let start = running_time();
    let goes_on = || is_wanted() && running_time() - start < ATTEMPT;
    let socket = socket_for(server).map_err(|error| match error {
        Errno::AFNOSUPPORT => (NameFailure::NoAnswer, Some(error.into())),
        _ => (NameFailure::System, Some(error.into())),
    })?;
    connect(&socket, server, goes_on)
        .map_err(|error| (NameFailure::NoAnswer, Some(error.into())))?;

    let (mut bytes, mut len, mut has_prompted) = ([0; GREETING_LEN], 0, false);
    loop {
        becomes(&socket, PollFlags::IN);
        match net::recv(&socket, &mut bytes[len..], RecvFlags::empty()) {
            Ok((more @ 1.., _)) => len += more,
            Err(Errno::AGAIN) if goes_on() => {}
            _ => return Err((NameFailure::Silent, None)),
        }
        if let Some(address) = read_greeting(&bytes[..len]).map_err(|cause| (cause, None))? {
            return Ok(address);
        }
        if len == 0 && !has_prompted && running_time() - start >= PROMPT_AFTER {
            has_prompted = net::send(&socket, PROMPT, SendFlags::NOSIGNAL).is_ok();
        }
    }
}

fn connect(
    socket: &CloseOnFork,
    server: SocketAddr,
    goes_on: impl Fn() -> bool,
) -> Result<(), Errno> {
    // Closing then resets the connection, so that neither host keeps it in TIME_WAIT.
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
    match net::connect(socket, &server) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error),
    }
    while !becomes(socket, PollFlags::OUT) {
        if !goes_on() {
            return Err(Errno::TIMEDOUT);
        }
    }
    sockopt::socket_error(socket)??;
    // On one host, TCP connects a socket to itself if it happens to be given the absent server's port.
    let is_itself = net::getpeername(socket)? == Some(net::getsockname(socket)?);
    if is_itself { Err(Errno::CONNREFUSED) } else { Ok(()) }
}

/// Whether `socket` is ready, or has failed, within a tick.
fn becomes(socket: &CloseOnFork, ready: PollFlags) -> bool {
    poll(&mut [PollFd::new(socket, ready)], Timespec::try_from(TICK).ok().as_ref()) == Ok(1)
}
