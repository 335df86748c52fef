//! Endpoints on stepped NICs, for the project's own tests and fuzzers. This is no stable interface.
//!
//! They have no helper thread, and one thread runs them all. So nothing here blocks.

use std::sync::Arc;

use tagwire_emulator::EmulatedDevice;

use crate::backend::Backend;
use crate::emulator_options::EmulatorOptions;
use crate::engine::Engine;
use crate::host::Host;
use crate::settings::Choice;
use crate::{Builder, Endpoint, Error, ProtectionDomain};

/// Opens an endpoint with a list of up to `tags` entries.
pub fn open(builder: Builder, device: EmulatedDevice, tags: u16) -> Result<Endpoint, Error> {
    let ethernet = device.ethernet().is_some();
    let choice = Choice::Emulated(EmulatorOptions { tags, ethernet, ..Default::default() }.into());
    // What a mapping cache holds depends on the allocator, and so would not replay.
    let host = || Host::start(Backend::Emulated(device), choice, false, 0);
    builder.open_with(|| Ok(ProtectionDomain::default_of(Arc::new(host().map_err(Error::device)?))))
}

/// Opens another endpoint on the NIC of `other`.
pub fn open_beside(builder: Builder, other: &Endpoint) -> Result<Endpoint, Error> {
    builder.open_with(|| Ok(other.domain().protection().clone()))
}

/// Takes one turn as the helper thread would.
pub fn attend(endpoint: &Endpoint) {
    let _ = endpoint.host().nic.serve();
    endpoint.domains().for_each(|domain| _ = domain.with(Engine::serve_unattended));
}

/// Does the first part of [`Endpoint::close`].
pub fn begin_close(endpoint: &Endpoint) {
    endpoint.domains().for_each(|domain| domain.with(Engine::begin_close));
}

/// Goes on with closing, and says whether [`Endpoint::close`] would return at once.
pub fn advance_close(endpoint: &Endpoint) -> bool {
    endpoint.domains().filter(|domain| !domain.advance_close()).count() == 0
}

/// Does what [`Endpoint::close`] does at its deadline.
pub fn give_up_closing(endpoint: &Endpoint) {
    endpoint.domains().for_each(|domain| _ = domain.finish_close());
}
