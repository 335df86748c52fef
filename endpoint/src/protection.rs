//! Which endpoints a region's key works through.

use std::fmt;
use std::sync::Arc;

use tagwire_hal::ProcessLocal;

use crate::Error;
use crate::backend::Backend;
use crate::host::Host;

pub(crate) type Pd = tagwire_driver::ProtectionDomain<Backend>;

/// A set of endpoints and regions on one device. Peers reach a [`crate::Region`] only through
/// the endpoints of its own domain.
///
/// Each device has a default one. [`crate::Builder::protection_domain`] makes others.
#[derive(Clone)]
pub struct ProtectionDomain {
    // Fields drop in order: the domain goes before its device.
    pd: Arc<ProcessLocal<Pd>>,
    host: Arc<Host>,
}

impl ProtectionDomain {
    pub(crate) fn new(host: Arc<Host>) -> Result<Self, Error> {
        let pd = Pd::new(&host.nic).map_err(Error::device)?;
        Ok(Self { pd: Arc::new(ProcessLocal::new(pd)), host })
    }

    pub(crate) fn default_of(host: Arc<Host>) -> Self {
        Self { pd: Arc::clone(&host.default_pd), host }
    }

    /// Whether its NIC does the operations of [`crate::Context::atomic`].
    pub fn has_atomics(&self) -> bool {
        self.host.nic.capabilities().atomics.is_some()
    }

    pub(crate) fn pd(&self) -> &Pd {
        &self.pd
    }

    pub(crate) fn host(&self) -> &Arc<Host> {
        &self.host
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProtectionDomain(on {})", self.host.device)
    }
}
