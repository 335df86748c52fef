//! The puppet's own side: carrying out orders.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tagwire::{Address, Buffer, Completion, Context, Endpoint, Error, Kind, Peer, Selector};

use super::{Batch, Order, PATIENCE, Setup, resident, stranger};

const DATA: u64 = 1;
const WINDOW: usize = 256;

struct Player {
    line: BufReader<UnixStream>,
    /// The last is the one in use.
    endpoints: Vec<Endpoint>,
    peers: Vec<Peer>,
    /// How many messages have been posted for each peer.
    serials: HashMap<(usize, bool), u64>,
    spare: Vec<Buffer>,
    unfinished: usize,
}

pub fn obey() {
    let line = BufReader::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    let (endpoints, peers, serials, spare) = Default::default();
    let mut player = Player { line, endpoints, peers, serials, spare, unfinished: 0 };
    let mut text = String::new();
    while player.line.read_line(&mut text).unwrap() > 0 {
        let order = serde_json::from_str(&std::mem::take(&mut text)).unwrap();
        let computes = matches!(order, Order::Compute);
        let answer = player.carry_out(order);
        player.say(&answer);
        while computes && !player.has_order() {
            (0..100_000).for_each(|step| _ = std::hint::black_box(step));
        }
    }
}

fn seconds(clock: ClockId) -> f64 {
    Duration::try_from(clock_gettime(clock)).unwrap().as_secs_f64()
}

/// The seconds that `step` takes, as the mean of many.
fn time(mut step: impl FnMut()) -> f64 {
    const STEPS: u32 = 50_000;
    let start = Instant::now();
    (0..STEPS).for_each(|_| step());
    start.elapsed().as_secs_f64() / f64::from(STEPS)
}

fn next(context: &Context) -> Completion {
    context.wait(PATIENCE).expect("an operation is stranded")
}

/// Puts a message's number at both its ends.
fn stamp(mut buffer: Buffer, serial: u64) -> Buffer {
    *buffer.first_chunk_mut().unwrap() = serial.to_le_bytes();
    *buffer.last_chunk_mut().unwrap() = serial.to_le_bytes();
    buffer
}

/// Gives the buffer back, if it holds the message that the token names.
fn checked(completion: Completion) -> Buffer {
    let (bytes, serial) = (completion.bytes().unwrap(), completion.token.to_le_bytes());
    assert!(bytes.len() == completion.buffer.len());
    assert!(bytes.starts_with(&serial) && bytes.ends_with(&serial), "{completion:?} is misplaced");
    completion.buffer
}

/// Sends or receives a batch with a window in flight, and calls `pause` when none completes soon.
fn stream(context: &Context, peer: Peer, batch: Batch, sends: bool, mut pause: impl FnMut()) {
    let post = |buffer: Buffer, serial| match sends {
        true => context.send(peer, DATA, stamp(buffer, serial), serial).unwrap(),
        false => _ = context.receive(Selector::tag(DATA).from(peer), buffer, serial).unwrap(),
    };
    let mut serials = 0..batch.count as u64;
    serials.by_ref().take(WINDOW).for_each(|serial| post(vec![1; batch.len].into(), serial));
    for _ in 0..batch.count {
        let completion = context.wait(Duration::from_millis(20)).unwrap_or_else(|| {
            pause();
            next(context)
        });
        let buffer = checked(completion);
        serials.next().into_iter().zip([buffer]).for_each(|(serial, buffer)| post(buffer, serial));
    }
}

/// Has this thread, and those that it starts, run on the `core`th of the cores that it may use.
fn keep_to(core: usize) {
    let allowed = sched_getaffinity(rustix::process::getppid()).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let mut own = CpuSet::new();
    own.set(cores[core % cores.len()]);
    sched_setaffinity(None, &own).unwrap();
}

impl Player {
    fn endpoint(&self) -> &Endpoint {
        self.endpoints.last().unwrap()
    }

    fn say(&self, answer: &Value) {
        self.line.get_ref().write_all(format!("{answer}\n").as_bytes()).unwrap();
    }

    fn has_order(&self) -> bool {
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        !self.line.buffer().is_empty()
            || rustix::net::recv(self.line.get_ref(), &mut [0; 1], flags).is_ok()
    }

    fn carry_out(&mut self, order: Order) -> Value {
        match order {
            Order::Open(setup) => json!(self.open(&setup).to_string()),
            Order::Close => json!(self.endpoints.clear()),
            Order::Meet(address) => {
                self.peers.push(self.endpoint().insert(&address.parse().unwrap()).unwrap());
                json!(self.peers.len() - 1)
            }
            Order::MeetStrangers(count) => {
                let endpoint = self.endpoint();
                let meet =
                    |number| _ = endpoint.insert(&stranger(endpoint.address(), number)).unwrap();
                json!((0..count).for_each(meet))
            }
            Order::Prepare(Batch { len, count, .. }) => {
                self.spare.retain(|buffer| buffer.len() == len);
                json!(self.spare.resize_with(count, || vec![1; len].into()))
            }
            Order::Send(batch) => json!((seconds(ClockId::Monotonic), self.post(batch, true))),
            Order::Receive(batch) => json!(assert_eq!(self.post(batch, false), batch.count)),
            Order::Finish => {
                for _ in 0..std::mem::take(&mut self.unfinished) {
                    self.spare.push(checked(next(self.endpoint())));
                }
                json!(seconds(ClockId::Monotonic))
            }
            Order::Compute => json!(()),
            Order::Flood(batch) => json!(self.flood(batch)),
            Order::Drain(batch) => {
                json!(stream(self.endpoint(), self.peers[batch.peer], batch, false, || ()))
            }
            Order::PingPong { rounds, serves } => json!(self.ping_pong(rounds, serves)),
            Order::StreamOnEachContext { count, sends } => json!(self.stream_on_each(count, sends)),
            Order::Scatter(count) => {
                let (endpoint, peer) = (self.endpoint(), self.peers[0]);
                (0..count).rev().for_each(|tag| endpoint.send(peer, tag, vec![0; 8], 0).unwrap());
                json!((0..count).for_each(|_| assert_eq!(next(endpoint).kind, Kind::Send)))
            }
            Order::Probe => {
                let finds = |tag| self.endpoint().probe(Selector::tag(tag)).unwrap().is_some();
                while !finds(0) {}
                json!([time(|| assert!(finds(0))), time(|| assert!(!finds(1 << 40)))])
            }
            Order::IdlePoll => json!(time(|| assert!(self.endpoint().poll().is_none()))),
            Order::Background(on) => json!(self.endpoint().set_background_progress(on)),
            Order::Stats => json!(self.endpoint().stats()),
            Order::Memory => json!([resident("VmRSS:"), resident("VmHWM:")]),
            Order::Effort => json!(seconds(ClockId::ProcessCPUTime)),
        }
    }

    fn open(&mut self, setup: &Setup) -> Address {
        setup.core.into_iter().for_each(keep_to);
        let builder = Endpoint::builder()
            .device(setup.device.parse().unwrap())
            .offload(setup.offload.parse().unwrap())
            .send_limit(setup.send_limit)
            .named_contexts(setup.named_contexts);
        self.endpoints.push(builder.open().unwrap());
        self.peers.clear();
        self.serials.clear();
        self.endpoint().address()
    }

    /// Says how many were accepted.
    fn post(&mut self, Batch { peer, len, count }: Batch, sends: bool) -> usize {
        let (endpoint, serial) =
            (self.endpoints.last().unwrap(), self.serials.entry((peer, sends)).or_default());
        let peer = self.peers[peer];
        for accepted in 0..count {
            let buffer = self.spare.pop().filter(|buffer| buffer.len() == len);
            let buffer = buffer.unwrap_or_else(|| vec![1; len].into());
            let outcome = match sends {
                true => endpoint.send(peer, DATA, stamp(buffer, *serial), *serial),
                // From any source, so that the receiver does not connect ahead of a first message.
                false => {
                    endpoint.receive(Selector::tag(DATA), stamp(buffer, !0), *serial).map(drop)
                }
            };
            match outcome.map_err(Error::from) {
                Err(Error::TryAgain(_)) => return accepted,
                outcome => outcome.unwrap(),
            }
            *serial += 1;
            self.unfinished += 1;
        }
        count
    }

    fn flood(&self, batch: Batch) {
        let (endpoint, mut told) = (self.endpoint(), false);
        let before = endpoint.stats().sent_announced;
        let is_dry = || endpoint.stats().sent_announced > before;
        stream(endpoint, self.peers[batch.peer], batch, true, || {
            // A pause may have another cause, and is not reported twice.
            while !told && endpoint.stats().unread_completions == 0 {
                told = is_dry();
                std::thread::sleep(Duration::from_millis(1));
                told.then(|| self.say(&json!(true)));
            }
        });
        if !told {
            self.say(&json!(false));
        }
    }

    fn ping_pong(&self, rounds: usize, serves: bool) -> f64 {
        let (endpoint, peer, start) = (self.endpoint(), self.peers[0], Instant::now());
        let mut buffer = Buffer::from(vec![0; 8]);
        for serial in 0..rounds as u64 {
            let send = || endpoint.inject(peer, DATA, &serial.to_le_bytes()).unwrap();
            serves.then(send);
            endpoint.receive(Selector::tag(DATA).from(peer), buffer, serial).unwrap();
            buffer = checked(std::iter::repeat_with(|| endpoint.poll()).flatten().next().unwrap());
            (!serves).then(send);
        }
        start.elapsed().as_secs_f64()
    }

    fn stream_on_each(&self, count: usize, sends: bool) -> f64 {
        let (endpoint, peer, start) = (self.endpoint(), self.peers[0], Instant::now());
        let batch = Batch { peer: 0, len: 8, count };
        std::thread::scope(|scope| {
            for (number, context) in (0..).map_while(|number| endpoint.named(number)).enumerate() {
                scope.spawn(move || stream(context, peer.at(number), batch, sends, || ()));
            }
        });
        start.elapsed().as_secs_f64()
    }
}
