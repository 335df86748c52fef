//! The side channel between a command's two processes: lines of JSON on a socket.
//!
//! Addresses, barriers and results go this way, so that the endpoints' counters
//! count nothing but the job's own messages.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use tagwire::HostPort;
use tagwire::plumbing::running_time;

use crate::patience::Patience;

/// The hidden flag that makes a process the second of a pair.
pub const SECOND: &str = "second-process";
const LONGEST_LINE: u64 = 64 << 10;
const RETRY: Duration = Duration::from_millis(20);
const GONE: &str = "the other process has gone; see what it printed";
const STRANGER: &str =
    "the other side is not this command of this release of tagwire; check the address and port";

pub struct Line {
    writer: Box<dyn Write>,
    items: Receiver<Value>,
    /// Why nothing more will come.
    ended: Arc<OnceLock<String>>,
    child: Option<Child>,
}

impl Line {
    fn over(reader: impl Read + Send + 'static, writer: impl Write + 'static) -> Self {
        let (sender, items) = mpsc::sync_channel(16);
        let ended = Arc::new(OnceLock::new());
        let reason = Arc::clone(&ended);
        std::thread::spawn(move || {
            let mut reader = BufReader::new(reader);
            let why = loop {
                let mut line = Vec::new();
                if reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).unwrap_or(0) == 0
                {
                    break GONE.into();
                }
                match serde_json::from_slice::<Result<Value, String>>(&line) {
                    Ok(Ok(item)) => drop(sender.send(item)),
                    Ok(Err(message)) => break format!("the other process failed: {message}"),
                    Err(_) => break STRANGER.into(),
                }
            };
            reason.get_or_init(|| why);
        });
        Self { writer: Box::new(writer), items, ended, child: None }
    }

    /// Starts this same command again, as the second process, on `device`.
    pub fn to_child(device: &tagwire::Device) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(std::env::current_exe()?)
            .arg(format!("--{SECOND}={device}"))
            .args(std::env::args_os().skip(1))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .context("could not start the second process")?;
        let mut line = Self::over(ours.try_clone()?, ours);
        line.child = Some(child);
        Ok(line)
    }

    pub fn to_parent() -> Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(Self::over(socket.try_clone()?, socket))
    }

    /// Nothing authenticates a caller, so a bare port is open to this host only.
    pub fn listen(address: &str, limit: Option<Duration>) -> Result<Self> {
        let listener = TcpListener::bind(&*resolve(address)?).with_context(|| {
            format!("could not listen on {address}; choose a free port on an address of this host")
        })?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        eprintln!("tagwire: listening on {address}");
        let stream = keep_trying(limit, || speaks_first(listener.accept()?.0)).map_err(|_| {
            anyhow!("nobody connected to {address} in time; start the other side with --connect, or raise TAGWIRE_CONNECT_TIMEOUT")
        })?;
        Self::over_tcp(stream)
    }

    pub fn connect(address: &str, limit: Option<Duration>) -> Result<Self> {
        let candidates = resolve(address)?;
        let each = limit.unwrap_or(Duration::MAX).min(Duration::from_secs(5));
        let attempt = || {
            let untried = Err(io::ErrorKind::AddrNotAvailable.into());
            candidates.iter().fold(untried, |result, to| {
                result.or_else(|_| TcpStream::connect_timeout(to, each))
            })
        };
        Self::over_tcp(keep_trying(limit, attempt).with_context(|| {
            format!("{address} never answered; start the other side with --listen, or raise TAGWIRE_CONNECT_TIMEOUT")
        })?)
    }

    fn over_tcp(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::over(stream.try_clone()?, stream))
    }

    /// Sends `ours`, and waits up to `limit` for what the other side sends at the same point.
    pub fn swap<T: Serialize + DeserializeOwned>(
        &mut self,
        ours: &T,
        limit: Option<Duration>,
    ) -> Result<T> {
        self.write(Ok(serde_json::to_value(ours)?));
        let mut patience = Patience::new(limit);
        loop {
            match self.items.recv_timeout(RETRY) {
                Ok(item) => return serde_json::from_value(item).map_err(|_| anyhow!(STRANGER)),
                Err(RecvTimeoutError::Timeout) => patience.check()?,
                Err(RecvTimeoutError::Disconnected) => return self.check().and(Err(anyhow!(GONE))),
            }
        }
    }

    /// Fails if the other side has failed or gone.
    pub fn check(&self) -> Result<()> {
        self.ended.get().map_or(Ok(()), |why| Err(anyhow!("{why}")))
    }

    /// Tells the other side why this one stops, and gives the error to report.
    /// If this side only saw its peer vanish, the other's reason is the better one.
    pub fn give_up(mut self, error: anyhow::Error) -> anyhow::Error {
        if let Some(tagwire::Error::Peer { .. }) = error.downcast_ref() {
            // At most a barrier comes before the reason.
            (0..2).for_each(|_| drop(self.items.recv_timeout(Duration::from_secs(1))));
            if let Err(theirs) = self.check() {
                return theirs;
            }
        }
        self.write(Err(format!("{error:#}")));
        error
    }

    /// Waits for the second process, if this one started it, to finish by itself.
    pub fn finish(mut self) -> Result<()> {
        match self.child.take().map(|mut child| child.wait()).transpose()? {
            Some(status) if !status.success() => bail!("the second process ended with {status}"),
            _ => Ok(()),
        }
    }

    fn write(&mut self, item: Result<Value, String>) {
        // If the other side has gone, reading says so, and says why.
        let _ = self.writer.write_all(format!("{}\n", serde_json::json!(item)).as_bytes());
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let name: HostPort =
        address.parse().with_context(|| format!("{address:?} is not an address"))?;
    Ok(name.socket_addresses()?)
}

/// Tells a run with `--connect`, which greets at once, from a stray connection.
fn speaks_first(stream: TcpStream) -> io::Result<TcpStream> {
    let mut first = [0];
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.peek(&mut first)?;
    stream.set_read_timeout(None)?;
    if first == *b"{" { Ok(stream) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn keep_trying<T>(
    limit: Option<Duration>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let start = running_time();
    loop {
        match attempt() {
            Err(_) if limit.is_none_or(|limit| running_time() - start < limit) => {
                std::thread::sleep(RETRY)
            }
            outcome => return outcome,
        }
    }
}
