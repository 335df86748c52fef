//! Free-running NICs that speak RoCEv2 to each other over the loopback interface.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tagwire::{Address, Endpoint, Error, PeerFailure, Selector};
use tagwire_trials::World;

const DEVICE: &str = "TAGWIRE_TEST_DEVICE";
const LONG: Duration = Duration::from_secs(120);
const SIZES: [usize; 8] = [0, 8, 1023, 4096, 4097, 8192, 60_000, 500_000];

/// An address on the loopback interface that no other test has, in this process or another.
fn host(number: u8) -> Ipv4Addr {
    Ipv4Addr::from(0x7f80_0000 | (std::process::id() & 0x7fff) << 8 | u32::from(number))
}

fn open(options: &str) -> Endpoint {
    Endpoint::builder().device(format!("emu:{options}").parse().unwrap()).open().unwrap()
}

/// The UDP port in the MAC in an address.
fn port_of(address: &Address) -> u16 {
    let [.., high, low] = *address.to_bytes().first_chunk::<24>().unwrap();
    u16::from_be_bytes([high, low])
}

/// Sends messages of every size both ways at once.
fn trade(ends: &[Endpoint; 2], rounds: usize) {
    for _ in 0..rounds {
        for (from, to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            let peer = from.insert(&to.address()).unwrap();
            for len in SIZES {
                to.receive(Selector::any(), to.allocate(len).unwrap(), len as u64).unwrap();
                from.send(peer, 0, World::contents(0, len).to_vec(), len as u64).unwrap();
            }
        }
        let (mut left, start) = (4 * SIZES.len(), Instant::now());
        while left > 0 {
            for done in ends.iter().filter_map(|end| end.poll()) {
                assert!(done.bytes().unwrap() == World::contents(0, done.token as usize));
                left -= 1;
            }
            assert!(start.elapsed() < LONG, "an operation hangs");
        }
    }
}

#[test]
fn loss_duplication_and_reordering_change_no_result() {
    for plan in ["none", "loss=3%", "duplicate=10%", "reorder=5%", "loss,duplicate,reorder,delay"] {
        let ends = [1, 2].map(|number| open(&format!("net={},faults={plan}", host(number))));
        trade(&ends, 4);
        for stats in ends.iter().map(Endpoint::stats) {
            assert!(stats.packets_udp > 500 && stats.packets_shared_memory == 0, "{stats:?}");
            assert!(stats.packets_retransmitted > 0 || !plan.contains("loss"), "{stats:?}");
        }
    }
}

/// Its last packets wait for company that never comes.
#[test]
fn a_burst_arrives_though_its_sender_makes_no_further_call() {
    const COUNT: u64 = 11;
    let [sender, receiver] = [10, 11].map(|number| open(&format!("net={}", host(number))));
    let peer = sender.insert(&receiver.address()).unwrap();
    for round in 0..40 {
        sender.poll();
        (0..COUNT).for_each(|tag| sender.inject(peer, tag, b"burst").unwrap());
        for tag in 0..COUNT {
            receiver.receive(Selector::any(), vec![0; 8], 0).unwrap();
            let done = receiver.wait(LONG).expect("a message is held back");
            assert_eq!(done.result.unwrap().tag, tag, "round {round}");
        }
    }
}

#[test]
fn nics_of_one_address_take_a_port_each_and_share_memory_unless_told_not_to() {
    for shm in ["on", "off"] {
        // Devices that are named alike are one NIC.
        let ends = [0, 127].map(|tags| open(&format!("net={},shm={shm},tags={tags}", host(3))));
        assert_ne!(port_of(&ends[0].address()), port_of(&ends[1].address()));
        trade(&ends, 1);
        for stats in ends.iter().map(Endpoint::stats) {
            let links = (stats.packets_shared_memory > 0, stats.packets_udp > 0);
            assert_eq!(links, (shm == "on", shm == "off"));
        }
    }
}

#[test]
fn a_port_is_open_only_on_its_own_address_and_noise_does_no_harm() {
    let ends = [4, 5].map(|number| open(&format!("net={}", host(number))));
    let target = SocketAddrV4::new(host(4), port_of(&ends[0].address()));
    assert!(UdpSocket::bind(target).is_err());
    let stranger = UdpSocket::bind((host(6), target.port())).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..4 {
        for _ in 0..200 {
            let mut noise = vec![0; rng.usize(..65_000) >> rng.u8(..16)];
            rng.fill(&mut noise);
            stranger.send_to(&noise, target).unwrap();
        }
        trade(&ends, 1);
    }
}

#[test]
fn a_capture_has_the_messages_of_either_link() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("All.pcap");
    std::fs::write(&path, "what was there before").unwrap();
    for net in ["".into(), format!("net={},shm=off", host(7))] {
        trade(
            &[0, 127].map(|tags| open(&format!("{net},tags={tags},capture={}", path.display()))),
            1,
        );
        let bytes = std::fs::read(&path).unwrap();
        let (mut rest, mut payload) =
            (bytes.strip_prefix(&0xa1b2_c3d4_u32.to_ne_bytes()).unwrap()[20..].iter(), 0);
        while let Some(record) = rest.as_slice().first_chunk::<16>() {
            let len = u32::from_ne_bytes(*record.last_chunk().unwrap()) as usize;
            assert_eq!(rest.as_slice()[16 + 12..][..3], [0x08, 0x00, 0x45], "IPv4 on Ethernet");
            assert!(rest.nth(16 + len - 1).is_some());
            payload += len;
        }
        assert!(rest.len() == 0 && payload > 2 * SIZES.iter().sum::<usize>(), "{net}: {payload}");
    }
}

/// A process with an endpoint that posts nothing.
struct Idler(Child, Address);

impl Idler {
    fn start(options: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command.env(DEVICE, options).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self(child, line.parse().unwrap())
    }
}

impl Drop for Idler {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Silence alone would take ten minutes.
#[test]
fn a_killed_peer_fails_what_waits_for_it_also_if_another_has_taken_its_port() {
    if let Ok(options) = std::env::var(DEVICE) {
        let endpoint = open(&options);
        eprintln!("{}", endpoint.address());
        std::io::stdin().lines().for_each(drop);
        return;
    }
    let (endpoint, far) = (open(&format!("net={}", host(8))), format!("net={}", host(9)));
    for has_successor in [false, true] {
        let victim = Idler::start(&far);
        let peer = endpoint.insert(&victim.1).unwrap();
        endpoint.send(peer, 0, vec![0; 4000], 0).unwrap();
        endpoint.wait(LONG).unwrap().result.unwrap();
        drop(victim);
        let _successor = has_successor.then(|| Idler::start(&far));

        endpoint.send(peer, 0, vec![0; 4000], 0).unwrap();
        let result = endpoint.wait(LONG).expect("an operation outlasts its peer").result;
        assert!(matches!(result, Err(Error::Peer { cause: PeerFailure::Lost, .. })), "{result:?}");
    }
}
