//! Processes with one endpoint each, which do what they are told and nothing else.
//!
//! Between orders a puppet makes no call, so it is the application that is away.
//! The tests of the guarantees and the benchmarks both direct them.

// Each of the two uses a part.
#![allow(dead_code)]

mod player;

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tagwire::Address;

const IS_PUPPET: &str = "TAGWIRE_TEST_PUPPET";
const PATIENCE: Duration = Duration::from_secs(240);

/// `count` messages of `len` bytes, to or from a peer. Each bears its number.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub peer: usize,
    pub len: usize,
    pub count: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub device: String,
    pub offload: String,
    pub send_limit: usize,
    pub named_contexts: usize,
    /// The one core that all its threads may use, counted among those that are allowed.
    pub core: Option<usize>,
    /// The network namespace that it runs in, if not in ours.
    pub host: Option<String>,
}

impl Default for Setup {
    fn default() -> Self {
        let (device, offload) = ("emu".into(), "auto".into());
        Self { device, offload, send_limit: 1 << 20, named_contexts: 1, core: None, host: None }
    }
}

/// What a puppet is to do, and what it answers. Times are seconds of the host's monotonic clock.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Opens an endpoint, which later orders are for. Answers its address.
    Open(Setup),
    /// Closes the endpoints that it has.
    Close,
    /// Inserts an address, and answers the peer's number.
    Meet(String),
    /// Inserts this many addresses of nobody.
    MeetStrangers(u32),
    /// Makes the buffers of later sends or receives, so that their pages exist.
    Prepare(Batch),
    /// Posts sends, as many as are accepted. Answers when it began, and how many were.
    Send(Batch),
    /// Posts receives.
    Receive(Batch),
    /// Waits for all that it has posted, and checks it. Answers when the last completed.
    Finish,
    /// Answers at once, and then computes until the next order.
    Compute,
    /// Sends with 256 in flight. Answers when it first runs out of credit, and again at the end.
    Flood(Batch),
    /// Receives with 256 in flight, and checks the order.
    Drain(Batch),
    /// Answers the seconds that this many round trips took, serving or not.
    PingPong {
        rounds: usize,
        serves: bool,
    },
    /// Sends or receives this many words on each named context, a thread to each. Answers the seconds.
    StreamOnEachContext {
        count: usize,
        sends: bool,
    },
    /// Sends this many words with distinct tags, of which the last is 0.
    Scatter(u64),
    /// Answers the seconds of an any-source probe for tag 0, and for one that no message has.
    Probe,
    /// Answers the seconds of a poll that finds nothing.
    IdlePoll,
    Background(bool),
    /// Answers the endpoint's counters.
    Stats,
    /// Answers its resident bytes, now and at most.
    Memory,
    /// Answers the seconds of processor time that it has used.
    Effort,
}

pub struct Puppet {
    child: Child,
    line: BufReader<UnixStream>,
    pub address: String,
}

impl Puppet {
    /// Starts this program again, and in it this test. There, this call obeys orders and never returns.
    pub fn start(setup: Setup) -> Self {
        obey_if_puppet();
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let enter = setup.host.iter().flat_map(|host| ["ip", "netns", "exec", host]);
        let child = Command::new("env")
            .args(enter)
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
            .env(IS_PUPPET, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let mut puppet = Self { child, line: BufReader::new(ours), address: String::new() };
        puppet.open(setup);
        puppet
    }

    /// Two that know each other as peer 0.
    pub fn pair(setups: [Setup; 2]) -> [Self; 2] {
        let [mut first, mut second] = setups.map(Self::start);
        first.meet(&second);
        second.meet(&first);
        [first, second]
    }

    /// Gives a pair new devices and endpoints, which have not connected yet.
    pub fn reopen([first, second]: &mut [Self; 2], setups: [Setup; 2]) {
        for (side, setup) in [&mut *first, &mut *second].into_iter().zip(setups) {
            side.have(Order::Close);
            side.open(setup);
        }
        first.meet(second);
        second.meet(first);
    }

    fn open(&mut self, setup: Setup) {
        self.address = self.ask(Order::Open(setup));
    }

    pub fn meet(&mut self, other: &Self) -> usize {
        self.ask(Order::Meet(other.address.clone()))
    }

    /// Gives an order, and does not wait for the answer.
    pub fn tell(&mut self, order: Order) {
        let text = serde_json::to_string(&order).unwrap() + "\n";
        self.line.get_ref().write_all(text.as_bytes()).unwrap();
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> T {
        let mut text = String::new();
        self.line.read_line(&mut text).expect("the puppet is stuck");
        serde_json::from_str(&text).expect("the puppet has failed")
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: Order) -> T {
        self.tell(order);
        self.answer()
    }

    /// Like [`Puppet::ask`], where the answer is of no interest.
    pub fn have(&mut self, order: Order) {
        self.ask::<serde::de::IgnoredAny>(order);
    }

    pub fn counter(&mut self, name: &str) -> u64 {
        self.ask::<serde_json::Value>(Order::Stats)[name].as_u64().unwrap()
    }

    /// Returns once all its threads have stopped.
    pub fn stop(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).unwrap();
        assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Never returns in a process that [`Puppet::start`] started.
pub fn obey_if_puppet() {
    if std::env::var_os(IS_PUPPET).is_some() {
        player::obey();
        std::process::exit(0);
    }
}

/// The bytes of this process that `/proc/self/status` gives under `key`.
pub fn resident(key: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

/// A valid address that nobody has: `own` with another nonce.
pub fn stranger(own: Address, number: u32) -> Address {
    let mut bytes = own.to_bytes();
    bytes[6..10].iter_mut().zip((number + 1).to_le_bytes()).for_each(|(byte, flip)| *byte ^= flip);
    let checksum = crc32fast::hash(&bytes[..28]);
    bytes[28..].copy_from_slice(&checksum.to_be_bytes());
    Address::from_bytes(&bytes).unwrap()
}

/// The messages of the progress guarantee, as lengths and counts.
pub const PROGRESS_SHAPES: [(usize, usize); 4] = [(8, 1), (64 << 10, 1), (4 << 20, 1), (8, 900)];

/// One transfer, in which one side posts and then makes no call until the other has finished.
/// Gives the seconds from the first send until then.
pub fn transfer_with_one_away(
    [sender, receiver]: &mut [Puppet; 2],
    (len, count): (usize, usize),
    sender_is_away: bool,
    computes: bool,
) -> f64 {
    let batch = Batch { peer: 0, len, count };
    sender.have(Order::Prepare(batch));
    receiver.have(Order::Prepare(batch));
    receiver.have(Order::Receive(batch));
    let (away, present) = if sender_is_away { (sender, receiver) } else { (receiver, sender) };
    // Orders queue up, so that each side goes from posting straight on to its part.
    if sender_is_away {
        present.tell(Order::Finish);
        away.tell(Order::Send(batch));
    }
    if computes {
        away.tell(Order::Compute);
    }
    if !sender_is_away {
        present.tell(Order::Send(batch));
        present.tell(Order::Finish);
    }
    let (began, _): (f64, usize) = if sender_is_away { away.answer() } else { present.answer() };
    let finished: f64 = present.answer();
    if computes {
        away.answer::<()>();
    }
    away.have(Order::Finish);
    finished - began
}

/// A sender floods a receiver that posts nothing until the sender has run out of credit.
pub fn flood([sender, receiver]: &mut [Puppet; 2], len: usize, count: usize) {
    let batch = Batch { peer: 0, len, count };
    assert!(sender.ask::<bool>(Order::Flood(batch)), "the receiver took the whole flood");
    receiver.have(Order::Drain(batch));
    sender.answer::<()>();
}

/// The floods of the limits guarantee, as lengths and counts.
pub const FLOODS: [(usize, usize); 2] = [(8, 1_000_000), (4096, 1 << 19)];
