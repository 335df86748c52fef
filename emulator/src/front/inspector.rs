//! Looking into a NIC, and tampering with it, from outside its driver.

use std::sync::Arc;

use tagwire_hal::Span;

use super::runner::Runner;
use crate::fault_plan::Fault;
use crate::faults::Report;
use crate::nic::Traffic;
use crate::translation::OpenWindow;

/// What a driver has left in a NIC, and how often it broke a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Audit {
    /// Pages that firmware holds.
    pub pages: usize,
    /// Objects that have not been destroyed.
    pub objects: usize,
    /// DMA mappings.
    pub mappings: usize,
    /// The driver's mistakes, and its requests that are not emulated. Each was logged.
    pub breaches: u64,
}

/// A view of a NIC that outlasts its driver.
pub struct Inspector(Arc<Runner>);

impl Inspector {
    pub(super) fn of(runner: &Arc<Runner>) -> Self {
        Self(Arc::clone(runner))
    }

    /// What it has carried so far.
    pub fn traffic(&self) -> Traffic {
        self.0.with(|nic| nic.traffic())
    }

    /// The NIC's state now.
    pub fn audit(&self) -> Audit {
        self.0.with(|nic| Audit {
            pages: nic.firmware().pages_held(),
            objects: nic.firmware().objects(nic.hardware()),
            mappings: nic.iommu().mappings(),
            breaches: nic.hardware().host.breaches(),
        })
    }

    /// How often `fault` has struck.
    pub fn injected(&self, fault: Fault) -> u64 {
        self.0.with(|nic| nic.faults().injected(fault))
    }

    /// Strikes now, with a fault that needs no packet, command or mapping.
    #[doc(hidden)]
    pub fn strike(&self, fault: Fault) {
        self.0.with(|nic| nic.strike(fault));
    }

    /// Rewrites the port's P_Key table. Queue pairs that are connected keep their P_Keys.
    #[doc(hidden)]
    pub fn set_pkeys(&self, pkeys: &[u16]) {
        self.0.with(|nic| nic.set_pkeys(pkeys));
    }

    /// The context of each queue pair, as firmware keeps it.
    #[doc(hidden)]
    pub fn qp_contexts(&self) -> Vec<Vec<u8>> {
        self.0.with(|nic| {
            nic.hardware().transport.qps().iter().map(|(_, qp)| qp.context().raw.to_vec()).collect()
        })
    }

    /// The windows that a peer could use now.
    #[doc(hidden)]
    pub fn open_windows(&self) -> Vec<OpenWindow> {
        self.0.with(|nic| nic.hardware().host.translation().open_windows().collect())
    }

    /// Whether a window is open on the `bytes` that begin there, or on any that are not mapped.
    #[doc(hidden)]
    pub fn has_stale_window(&self, bytes: *const u8) -> bool {
        self.open_windows().iter().any(|it| it.bytes.is_none_or(|first| first == bytes.addr()))
    }

    /// Gives `write` the memory of each of its links, and whether that is an outgoing one.
    #[doc(hidden)]
    pub fn scribble(&self, mut write: impl FnMut(bool, Span<'_>)) {
        self.0.with(|nic| {
            nic.hardware().port.memories().for_each(|(outgoing, link)| write(outgoing, link))
        });
    }

    /// Lets `change` rewrite whatever a stepped NIC tells its driver.
    #[doc(hidden)]
    pub fn tamper(&self, change: impl FnMut(Report, &mut [u8]) + Send + 'static) {
        self.0.with(|nic| nic.faults().set_tamperer(Box::new(change)));
    }
}
