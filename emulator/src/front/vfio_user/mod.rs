//! The NIC as a vfio-user server, for a virtual machine to attach.

mod client;
mod config_space;

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire_ring::ethernet::Mac;
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX,
    VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ,
    VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{IrqInfo, ServerRegion};

use self::client::Client;
use super::Inspector;
use super::runner::Runner;
use crate::clock::Clock;
use crate::config::Config;
use crate::firmware::own_mac;
use crate::host::VECTORS;
use crate::registers::BAR_LEN;

/// Why a server could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the variant's documentation")]
pub enum ServerError {
    #[error("{} is a file or a running server's socket already; choose another path", .0.display())]
    PathTaken(PathBuf),
    #[error("could not listen on {}: {cause}; choose a short path in a folder that you can write to", path.display())]
    Listen { path: PathBuf, cause: io::Error },
    #[error("could not run the emulated NIC: {0}")]
    System(#[from] io::Error),
}

/// Serves one NIC to one client at a time. Clients are trusted, and must share their memory as files.
pub struct Server {
    socket: vfio_user::Server,
    runner: Arc<Runner>,
}

impl Server {
    /// Listens on `path`, in place of any socket that a dead server left there.
    pub fn bind(path: &Path, config: Config) -> Result<Self, ServerError> {
        let runner = Arc::new(Runner::join(config, Clock::Real(Instant::now()))?);
        let is_socket = path.symlink_metadata().is_ok_and(|about| about.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            std::fs::remove_file(path)?;
        }
        let (irqs, regions) =
            ((0..VFIO_PCI_NUM_IRQS).map(irq), (0..VFIO_PCI_NUM_REGIONS).map(region));
        match vfio_user::Server::new(path, true, irqs.collect(), regions.collect()) {
            Ok(socket) => Ok(Self { socket, runner }),
            Err(vfio_user::Error::SocketBind(cause)) => {
                Err(ServerError::Listen { path: path.into(), cause })
            }
            Err(_) => Err(ServerError::PathTaken(path.into())),
        }
    }

    /// The NIC's LID on the subnet of this user's emulated NICs.
    pub fn lid(&self) -> u16 {
        self.runner.with(|nic| nic.hardware().port.lid())
    }

    /// A way to look at the NIC while it is served.
    pub fn inspector(&self) -> Inspector {
        Inspector::of(&self.runner)
    }

    /// The MAC of its port, if that is Ethernet.
    pub fn mac(&self) -> Option<Mac> {
        self.runner.with(|nic| nic.hardware().config.ethernet.map(|_| own_mac(nic.hardware())))
    }

    /// Serves clients until the socket fails. Each finds the NIC freshly reset.
    pub fn serve(self) -> ServerError {
        // No driver polls in this process, so a thread runs the NIC between register accesses.
        let runner = Arc::downgrade(&self.runner);
        std::thread::spawn(move || {
            while let Some(runner) = runner.upgrade() {
                runner.wait(Duration::from_secs(1));
            }
        });
        loop {
            // The library panics on some malformed messages.
            let session = AssertUnwindSafe(|| self.socket.run(&mut Client::new(&self.runner)));
            match std::panic::catch_unwind(session) {
                Ok(Ok(())) => tagwire_hal::info!("the client has left"),
                Ok(Err(vfio_user::Error::SocketAccept(cause))) => return cause.into(),
                Ok(Err(error)) => tagwire_hal::warn!("dropped the client: {error}"),
                Err(_) => tagwire_hal::warn!("dropped a client that sent a malformed message"),
            }
        }
    }
}

fn irq(index: u32) -> IrqInfo {
    let count = if index == VFIO_PCI_MSIX_IRQ_INDEX { VECTORS } else { 0 };
    IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count }
}

/// No part of the BAR can be mapped: with one, QEMU stops posting writes, and doorbells are 20 times slower.
fn region(index: u32) -> ServerRegion {
    let size = match index {
        VFIO_PCI_BAR0_REGION_INDEX => BAR_LEN,
        VFIO_PCI_CONFIG_REGION_INDEX => config_space::LEN,
        _ => 0,
    };
    let region_info = vfio_region_info {
        argsz: size_of::<vfio_region_info>() as u32,
        flags: if size == 0 { 0 } else { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE },
        index,
        size: size as u64,
        ..Default::default()
    };
    ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
}
