//! libfabric's error numbers, and which of them each of our errors is.

use std::ffi::c_int;
use std::fmt::Display;

use tagwire::{Error, NameFailure, PeerFailure, Rejected};

use crate::sys::*;

/// One of libfabric's positive error numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Errno>;

impl Errno {
    pub fn of(error: &Error) -> Self {
        Self(match error {
            Error::TryAgain(_) => FI_EAGAIN,
            Error::Truncated { .. } => FI_ETRUNC,
            Error::Cancelled => FI_ECANCELED,
            Error::Peer { cause, .. } => match cause {
                PeerFailure::NoAnswer => FI_ETIMEDOUT,
                PeerFailure::Removed => FI_ECANCELED,
                PeerFailure::Closed | PeerFailure::Disconnected => FI_ECONNRESET,
                PeerFailure::Lost => FI_EHOSTUNREACH,
                PeerFailure::Protocol => FI_ECONNABORTED,
                _ => FI_ECONNREFUSED,
            },
            Error::TooLongToInject(_) => FI_EMSGSIZE,
            Error::TooManyConnections(_) | Error::TooManyPeers => FI_ENOSPC,
            Error::AccessDenied(_) => FI_EACCES,
            Error::InDoubt(_) => FI_EREMOTEIO,
            Error::Closed => FI_EOPBADSTATE,
            Error::Address(_) => FI_EADDRNOTAVAIL,
            Error::Name(error) => match error.cause() {
                NameFailure::NoAnswer | NameFailure::Silent => FI_ETIMEDOUT,
                NameFailure::NotTagwire | NameFailure::OtherRelease => FI_ECONNREFUSED,
                NameFailure::InUse => FI_EADDRINUSE,
                NameFailure::Forbidden => FI_EACCES,
                NameFailure::System => FI_EIO,
                _ => FI_EADDRNOTAVAIL,
            },
            Error::UnknownPeer | Error::TagTooWide(_) | Error::Invalid(_) | Error::Setting(_) => {
                FI_EINVAL
            }
            _ => FI_EIO,
        })
    }
}

/// An error's text, with its remedy in libfabric's terms.
pub fn explanation(error: &Error) -> String {
    let remedy = match error {
        Error::TooManyConnections(_) => " (FI_TAGWIRE_CONNECTIONS)",
        Error::Peer {
            cause:
                PeerFailure::NoAnswer
                | PeerFailure::Lost
                | PeerFailure::Refused
                | PeerFailure::Disconnected,
            ..
        } => " (to reconnect, fi_av_remove its address and insert it again)",
        _ => "",
    };
    format!("{error}{remedy}")
}

/// A number says little, so the reason is logged.
#[cold]
pub fn refuse(number: c_int, reason: impl Display) -> Errno {
    log::error!("{reason}");
    Errno(number)
}

#[inline]
pub fn require(holds: bool, number: c_int, reason: &'static str) -> Result {
    if holds { Ok(()) } else { Err(refuse(number, reason)) }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        match Self::of(&error) {
            Self(FI_EAGAIN) => Self(FI_EAGAIN),
            Self(number) => refuse(number, explanation(&error)),
        }
    }
}

impl From<Rejected> for Errno {
    #[cold]
    fn from(rejected: Rejected) -> Self {
        rejected.error.into()
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        refuse(error.raw_os_error().unwrap_or(FI_EIO), error)
    }
}
