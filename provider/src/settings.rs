//! The `FI_TAGWIRE_` variables.

use std::ffi::CString;
use std::time::Duration;

use tagwire::{Builder, Endpoint, Error};

use crate::errno::{Errno, Result, refuse};
use crate::sys::*;

struct Variable {
    /// What follows `FI_TAGWIRE_`.
    name: &'static str,
    meaning: &'static str,
    accepts: &'static str,
    apply: fn(Builder, &str) -> Option<Builder>,
}

const VARIABLES: [Variable; 5] = [
    Variable {
        name: "DEVICE",
        meaning: "The NIC (default: TAGWIRE_DEVICE, or auto)",
        accepts: "auto, emu, emu:net=INTERFACE, emu:tags=N, emu:faults=PLAN or a PCI address",
        apply: |builder, text| Some(builder.device(text.parse().ok()?)),
    },
    Variable {
        name: "OFFLOAD",
        meaning: "Which receives the NIC matches (default: TAGWIRE_OFFLOAD, or auto)",
        accepts: "auto, always or off",
        apply: |builder, text| Some(builder.offload(text.parse().ok()?)),
    },
    Variable {
        name: "CONNECT_TIMEOUT",
        meaning: "How long a peer has to answer (default: TAGWIRE_CONNECT_TIMEOUT, or 60)",
        accepts: "a number of seconds, or 0 to wait for ever",
        apply: |builder, text| {
            let seconds = text.trim_end_matches(['s', 'S']).trim_end().parse().ok()?;
            Some(builder.connect_timeout(Duration::try_from_secs_f64(seconds).ok()?))
        },
    },
    Variable {
        name: "CONNECTIONS",
        meaning: "The connections that an endpoint keeps; past that, idle ones make way (default: 1024)",
        accepts: "1 to 32768",
        apply: |builder, text| {
            Some(
                builder.connections(text.parse().ok().filter(|most| (1..=1 << 15).contains(most))?),
            )
        },
    },
    Variable {
        name: "UNEXPECTED_MIB",
        meaning: "An endpoint's memory for messages that come before their receives (default: 64)",
        accepts: "a whole number of MiB",
        apply: |builder, text| {
            Some(builder.unexpected_budget(text.parse::<usize>().ok()?.checked_mul(1 << 20)?))
        },
    },
];

/// Has `fi_info -e` list the variables.
///
/// # Safety
/// `provider` lasts as long as libfabric does.
pub unsafe fn define(provider: *const fi_provider) {
    for Variable { name, meaning, accepts, .. } in VARIABLES {
        let [name, help] = [name.to_lowercase(), format!("{meaning}. It accepts {accepts}")]
            .map(|text| CString::new(text).expect("it has no NUL"));
        // SAFETY: libfabric copies both, and the help has no `%` to ask for more arguments.
        unsafe { fi_param_define(provider, name.as_ptr(), FI_PARAM_STRING, help.as_ptr()) };
    }
}

pub fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
        .filter(|text| !text.is_empty())
}

/// An endpoint's settings, as the variables have them.
pub fn builder() -> Result<Builder> {
    VARIABLES.iter().try_fold(
        Endpoint::builder(),
        |builder, Variable { name, accepts, apply, .. }| {
            let name = format!("FI_TAGWIRE_{name}");
            let Some(text) = variable(&name) else { return Ok(builder) };
            apply(builder, &text).ok_or_else(|| {
                refuse(FI_EINVAL, format_args!("{name} cannot be {text:?}; it accepts {accepts}"))
            })
        },
    )
}

/// Reports why an endpoint did not open, and which variable chose a device that failed.
pub fn blame(error: Error) -> Errno {
    let mut names = ["FI_TAGWIRE_DEVICE", "TAGWIRE_DEVICE"].into_iter();
    match (&error, names.find(|name| variable(name).is_some())) {
        (Error::Device(_), Some(name)) => {
            refuse(Errno::of(&error).0, format_args!("{name}: {error}"))
        }
        _ => error.into(),
    }
}
