//! Writing a port's packets to a pcap file, as Ethernet frames.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use tagwire_hal::CloseOnFork;

use crate::link::{AckStatus, Aeth, Header, Opcode, Outgoing, Packet};
use crate::roce::{self, Envelope};

const IPV4: [u8; 2] = [0x08, 0x00];
/// Room for the longest datagram and its headers.
const SNAP_LEN: u32 = 1 << 17;

/// A pcap file. Each frame is added by one write, so processes can share the file, and it is whole
/// however they end.
#[derive(Clone)]
pub(crate) struct Capture {
    file: Arc<CloseOnFork>,
    has_failed: Arc<AtomicBool>,
}

impl Capture {
    /// Opens the file, with this process's number in place of any `%p` in its name.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let pid = std::process::id().to_string();
        let path: PathBuf = path.to_str().map_or(path.into(), |it| it.replace("%p", &pid).into());
        Self::join(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot capture to {}: {error}", path.display()))
        })
    }

    /// The file starts afresh, unless another NIC is capturing to it.
    fn join(path: &Path) -> io::Result<Self> {
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
        // It will hold the messages, and the keys to memory.
        let file = CloseOnFork::open(|| fs::open(path, flags, Mode::RUSR | Mode::WUSR))?;
        let capture = Self { file: Arc::new(file), has_failed: Arc::default() };
        if fs::flock(&capture.file, FlockOperation::NonBlockingLockExclusive).is_ok() {
            fs::ftruncate(&capture.file, 0)?;
            capture.write(&writer()?.into_inner())?;
        }
        rustix::io::retry_on_intr(|| fs::flock(&capture.file, FlockOperation::LockShared))?;
        Ok(capture)
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let is_whole = rustix::io::write(&self.file, bytes)? == bytes.len();
        is_whole.then_some(()).ok_or(io::ErrorKind::StorageFull.into())
    }

    /// Records a datagram of a network. The headers in front of it are made up from `envelope`.
    pub(crate) fn record(&self, envelope: Envelope, datagram: &[u8]) {
        if self.has_failed.load(Ordering::Relaxed) {
            return;
        }
        let mac = |socket: SocketAddrV4| [&[0x02, 0][..], &socket.ip().octets()].concat();
        let headers = envelope.headers(datagram.len());
        let frame = [&mac(envelope.to)[..], &mac(envelope.from), &IPV4, &headers, datagram];
        if let Err(error) = record_of(&frame.concat()).and_then(|record| self.write(&record)) {
            tagwire_hal::warn!("the capture ends here, because it cannot be written: {error}");
            self.has_failed.store(true, Ordering::Relaxed);
        }
    }

    /// Records a packet that came through shared memory, as RoCE would have carried it. Each LID
    /// becomes the end of an address in 127.1.0.0/16.
    pub(crate) fn record_packet(&self, own_lid: u16, packet: &Packet<'_>) {
        let [from, to] = [packet.source_lid, own_lid]
            .map(|lid| SocketAddrV4::new(Ipv4Addr::from(0x7f01_0000 | u32::from(lid)), roce::PORT));
        let envelope = Envelope { from, to, id: 0 };
        let Packet { mut header, mut payload, .. } = *packet;
        let status = match header.opcode {
            Opcode::RoutedDatagram => {
                let routing = tagwire_ring::ROUTING_HEADER.min(payload.size());
                payload = payload.part(routing, payload.size() - routing);
                None
            }
            Opcode::ReadAborted => Some(AckStatus::Nak(header.immediate as u8)),
            opcode => opcode.is_response().then_some(AckStatus::Ack),
        };
        if let Some(status) = status {
            header = Header { immediate: Aeth::new(status, 0).0, ..header };
        }
        let reth = Some(packet.reth());
        let outgoing = Outgoing { reth, ..Outgoing::unacknowledged(header, payload.size()) };
        let mut datagram = vec![0; roce::encoded_len(&outgoing)];
        payload.read(0, roce::encode(&outgoing, &mut datagram));
        envelope.seal(&mut datagram);
        self.record(envelope, &datagram);
    }
}

fn writer() -> io::Result<PcapWriter<Vec<u8>>> {
    let header = PcapHeader {
        snaplen: SNAP_LEN,
        endianness: Endianness::native(),
        ts_resolution: PcapTsResolution::MicroSecond,
        ..PcapHeader::default()
    };
    PcapWriter::with_header(Vec::new(), header).map_err(io::Error::other)
}

/// The bytes that `frame` adds to a file.
fn record_of(frame: &[u8]) -> io::Result<Vec<u8>> {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let packet = PcapPacket::new(time, frame.len() as u32, frame).map_err(io::Error::other)?;
    let mut writer = writer()?;
    let len = writer.write_packet(&packet).map_err(io::Error::other)?;
    let mut bytes = writer.into_inner();
    Ok(bytes.split_off(bytes.len() - len))
}
