//! Real processes on free-running NICs: their deaths, their leaks, and plans that they are given.

use std::fs::File;
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tagwire::{Address, Completion, Endpoint, Error, Kind, Peer, PeerFailure, Selector};
use tagwire_trials::World;

const ROLE: &str = "TAGWIRE_TEST_ROLE";
const LONG: Duration = Duration::from_secs(120);
const SIZES: [usize; 5] = [8, 3000, 8192, 60_000, 400_000];
/// The tag of what a peer sends back, and one that it ignores.
const ECHO: u64 = 1;
const IGNORED: u64 = 2;

fn open(device: &str) -> Endpoint {
    Endpoint::builder().device(device.parse().unwrap()).open().unwrap()
}

/// This test, in a new process where `ROLE` is set.
fn again(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(ROLE, role).stdout(Stdio::null());
    command
}

/// Runs `test` where no other test adds to what it measures.
fn alone(test: fn()) {
    match std::env::var_os(ROLE) {
        Some(_) => test(),
        None => assert!(again("alone").status().unwrap().success()),
    }
}

/// A process that sends each message with the tag [`ECHO`] back.
struct Echo {
    child: Child,
    says: Lines<BufReader<ChildStderr>>,
    address: Address,
}

impl Echo {
    /// Two with one `seed` ask for the same LID.
    fn start(seed: u64, folder: &Path) -> Self {
        let mut command = again(&seed.to_string());
        command.envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|name| (name, folder)));
        let command = command.current_dir(folder).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut says = BufReader::new(child.stderr.take().unwrap()).lines();
        let address = says.next().unwrap().unwrap().parse().unwrap();
        Self { child, says, address }
    }

    fn serve(seed: u64) -> ! {
        fastrand::seed(seed);
        let endpoint = open("emu");
        eprintln!("{}", endpoint.address());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in std::io::stdin().lines() {
                    let stats = endpoint.stats();
                    eprintln!(
                        "{}",
                        stats.matched_hardware + stats.matched_software + stats.waiting_messages
                    );
                }
                std::process::exit(0);
            });
            let listen = || endpoint.receive(Selector::tag(ECHO), vec![0; 400_000], 0).unwrap();
            (0..4).for_each(|_| _ = listen());
            loop {
                let Some(done) = endpoint.wait(LONG).filter(|done| done.kind == Kind::Receive)
                else {
                    continue;
                };
                listen();
                if let (Ok(message), Ok(bytes)) = (&done.result, done.bytes()) {
                    let _ = endpoint.send(message.peer, ECHO, bytes.to_vec(), 0);
                }
            }
        })
    }

    fn messages_heard(&mut self) -> u64 {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        self.says.next().unwrap().unwrap().parse().unwrap()
    }

    /// The files that it has open, or shares with others through a mapping.
    fn files(&self) -> Vec<String> {
        let process = Path::new("/proc").join(self.child.id().to_string());
        let links = process.join("fd").read_dir().unwrap().flatten();
        let open =
            links.flat_map(|link| link.path().read_link()).map(|path| path.display().to_string());
        let maps = std::fs::read_to_string(process.join("maps")).unwrap();
        let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
        let all = open.chain(shared.filter_map(|line| Some(line[line.find('/')?..].into())));
        all.filter(|name| {
            name.starts_with('/') && !name.starts_with("/memfd:") && name != "/dev/null"
        })
        .collect()
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Posts a send and the receive for its echo. Echoes leave in the order in which they arrive whole.
fn ping(endpoint: &Endpoint, peer: Peer, len: usize) {
    let selector = Selector::tag(ECHO).from(peer);
    endpoint.receive(selector, vec![0; 400_000], ECHO).unwrap();
    endpoint.send(peer, ECHO, World::contents(0, len).to_vec(), ECHO).unwrap();
}

fn is_whole(done: &Completion) -> bool {
    done.bytes()
        .is_ok_and(|bytes| SIZES.contains(&bytes.len()) && bytes == World::contents(0, bytes.len()))
}

fn expect_successes(endpoint: &Endpoint, count: usize) {
    for done in (0..count).map(|_| endpoint.wait(LONG).expect("an operation hangs")) {
        assert!(is_whole(&done), "{done:?}");
    }
}

#[test]
fn a_peer_that_is_killed_at_any_moment_fails_what_waits_for_it_and_leaves_nothing() {
    if let Ok(seed) = std::env::var(ROLE) {
        Echo::serve(seed.parse().unwrap());
    }
    let (folder, endpoint) = (tempfile::tempdir().unwrap(), open("emu"));
    let mut bystander = Echo::start(fastrand::u64(..), folder.path());
    let spared = endpoint.insert(&bystander.address).unwrap();
    const ROUNDS: u64 = 16;
    for seed in 0..ROUNDS {
        let (mut rng, lid) = (fastrand::Rng::with_seed(seed), fastrand::u64(..));
        let victim = Echo::start(lid, folder.path());
        let (address, peer) = (victim.address, endpoint.insert(&victim.address).unwrap());
        ping(&endpoint, peer, 8);
        expect_successes(&endpoint, 2);
        assert_eq!(victim.files(), [""; 0]);

        // A rendezvous that waits for its FIN, a receive that is never fed, and traffic both ways.
        endpoint.send(peer, IGNORED, endpoint.allocate(100_000).unwrap(), 0).unwrap();
        endpoint.receive(Selector::tag(IGNORED).from(peer), vec![0; 8], 0).unwrap();
        let pings = if seed == 0 { 0 } else { 30 };
        (0..pings).for_each(|_| ping(&endpoint, peer, SIZES[rng.usize(..SIZES.len())]));
        let early = if seed == 0 { 0 } else { rng.usize(..2 * pings) };
        expect_successes(&endpoint, early);
        std::thread::sleep(Duration::from_micros(if seed == 0 { 100_000 } else { rng.u64(..300) }));
        drop(victim);
        let deadline = Instant::now() + Duration::from_secs(5);
        let mut successor = Echo::start(lid, folder.path());

        for _ in early..2 * pings + 2 {
            let done = endpoint.wait(deadline.saturating_duration_since(Instant::now()));
            let done =
                done.unwrap_or_else(|| panic!("seed {seed}: an operation outlasts its peer"));
            let is_lost = matches!(done.result, Err(Error::Peer { cause: PeerFailure::Lost, .. }));
            assert!(is_lost || (done.token == ECHO && is_whole(&done)), "seed {seed}: {done:?}");
        }
        assert!(endpoint.inject(peer, ECHO, &[]).is_err() && endpoint.poll().is_none());

        // The successor has the same LID and queue pair, and not even a newcomer reaches it by the old address.
        assert_eq!(successor.address.to_bytes()[..6], address.to_bytes()[..6]);
        let newcomer = open("emu");
        newcomer.send(newcomer.insert(&address).unwrap(), ECHO, vec![0], 0).unwrap();
        let outcome = newcomer.wait(LONG).unwrap().result;
        assert!(
            matches!(outcome, Err(Error::Peer { cause: PeerFailure::Stale, .. })),
            "{outcome:?}"
        );
        for peer in [endpoint.insert(&successor.address).unwrap(), spared] {
            ping(&endpoint, peer, 60_000);
            expect_successes(&endpoint, 2);
        }
        assert_eq!(successor.messages_heard(), 1);
    }
    assert_eq!(bystander.messages_heard(), ROUNDS);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

fn status(key: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Sends messages of each length from one endpoint to the other.
fn transfer(sender: &Endpoint, receiver: &Endpoint, lengths: &[usize]) {
    let peer = sender.insert(&receiver.address()).unwrap();
    for &len in lengths {
        receiver.receive(Selector::any(), receiver.allocate(len).unwrap(), len as u64).unwrap();
        sender.send(peer, 0, World::contents(0, len).to_vec(), len as u64).unwrap();
    }
    // One thread has both ends, so it does not wait on either alone.
    let (mut left, start) = (2 * lengths.len(), Instant::now());
    while left > 0 {
        for done in [sender, receiver].into_iter().filter_map(|endpoint| endpoint.poll()) {
            assert!(done.bytes().unwrap() == World::contents(0, done.token as usize));
            left -= 1;
        }
        assert!(start.elapsed() < LONG, "an operation hangs");
    }
}

#[test]
fn a_thousand_cycles_of_open_traffic_and_close_leave_nothing_behind() {
    alone(|| {
        // It stays throughout, so that what a survivor keeps of each peer is counted too.
        let survivor = open("emu:tags=15");
        // The survivor would start the memory monitor with its first long message, and keep it.
        let _monitor = tagwire_hal::Watcher::new();
        let cycles = |count| {
            for _ in 0..count {
                let endpoint = open("emu");
                transfer(&endpoint, &survivor, &[8, 20_000]);
                transfer(&survivor, &endpoint, &[270_000]);
                survivor.hand_over();
                endpoint.close().unwrap();
            }
        };
        let count = || {
            let descriptors = Path::new("/proc/self/fd").read_dir().unwrap().count();
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let links = maps.matches("tagwire-link").count();
            (
                [descriptors, status("Threads:"), links],
                [maps.lines().count(), status("VmSize:"), status("VmRSS:")],
            )
        };
        let (idle, _) = count();
        // The survivor lets go of a link when it next hears from the subnet.
        let settled = || {
            let start = Instant::now();
            while count().0 != idle || survivor.stats().connections > 0 {
                assert!(
                    start.elapsed() < LONG,
                    "descriptors, threads and links: {:?}, not {idle:?}",
                    count().0
                );
                std::thread::sleep(Duration::from_millis(10));
            }
            count().1
        };
        cycles(50);
        let before = settled();
        cycles(1000);
        let after = settled();
        // Slack for the allocator, whose arenas are 64 MiB. A page a cycle would be 4,000 KiB resident.
        let within = before
            .iter()
            .zip([12, 140_000, 2000])
            .zip(after)
            .all(|((old, slack), new)| new <= old + slack);
        assert!(within, "mappings, and mapped and resident KiB: {before:?}, then {after:?}");
    });
}

#[test]
fn links_take_no_descriptors_and_new_ones_wait_while_there_are_none() {
    alone(|| {
        let descriptors = || Path::new("/proc/self/fd").read_dir().unwrap().count();
        let hub = open("emu");
        let spokes: Vec<_> = (1..=12).map(|tags| open(&format!("emu:tags={tags}"))).collect();
        let (before, start) = (descriptors(), Instant::now());
        spokes[1..].iter().for_each(|spoke| transfer(spoke, &hub, &[8]));
        while descriptors() > before {
            assert!(start.elapsed() < LONG, "{} descriptors, not {before}", descriptors());
            std::thread::sleep(Duration::from_millis(1));
        }

        let limit = Rlimit { current: Some(before as u64 + 8), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        spokes[1..].iter().for_each(|spoke| transfer(&hub, spoke, &[8, 20_000]));
        hub.send(hub.insert(&spokes[0].address()).unwrap(), 0, vec![0], 0).unwrap();
        spokes[0].receive(Selector::any(), vec![0], 0).unwrap();
        assert!(spokes[0].wait(Duration::from_millis(100)).is_none());
        drop(hoard);
        for endpoint in [&hub, &spokes[0]] {
            endpoint.wait(LONG).expect("an operation hangs").result.unwrap();
        }
    });
}

#[test]
fn a_hundred_thousand_unexpected_bytes_take_a_small_header_each() {
    alone(|| {
        let (sender, receiver) = (open("emu"), open("emu:tags=15"));
        transfer(&sender, &receiver, &[8; 600]);
        let (peer, before) = (sender.insert(&receiver.address()).unwrap(), status("VmRSS:"));
        for tag in 1..=100_000 {
            sender.inject(peer, tag, &[1]).unwrap();
            while tag % 100 == 0 && receiver.stats().waiting_messages < tag {
                assert!(sender.poll().or(receiver.poll()).is_none());
            }
        }
        assert!(receiver.probe(Selector::tag(100_000)).unwrap().is_some());
        let each = (status("VmRSS:") - before) * 1024 / 100_000;
        assert!(each <= 200, "each message takes {each} bytes");
    });
}

#[test]
fn a_plan_in_the_devices_name_works_on_a_free_running_nic() {
    let sound = open("emu:tags=7");
    let lossy = open("emu:faults=loss@3,delay=20%/200us,rnr=20%,link-down@40/50ms");
    transfer(&sound, &lossy, &SIZES.repeat(4));
    transfer(&lossy, &sound, &SIZES.repeat(4));

    // Nobody polls, so it is the helper thread that meets the fault.
    let doomed = open("emu:faults=vanish@20");
    doomed.receive(Selector::tag(ECHO), vec![], 0).unwrap();
    let peer = sound.insert(&doomed.address()).unwrap();
    sound.receive(Selector::any().from(peer), vec![], 0).unwrap();
    (0..40).for_each(|_| _ = sound.inject(peer, IGNORED, &[]));
    let error = doomed.wait(LONG).unwrap().result.unwrap_err().to_string();
    assert!(error.contains("vanished"), "{error}");
    assert!(matches!(sound.wait(LONG).unwrap().result, Err(Error::Peer { .. })));
}
