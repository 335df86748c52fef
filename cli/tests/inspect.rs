//! `tagwire inspect`, on jobs of real processes that hang. tests/mpi has those of MPI.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::net;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tagwire::{Device, Endpoint, Header, Lookup, Peer, Selector};

const RANK: &str = "TAGWIRE_TEST_RANK";
const LONG: Duration = Duration::from_secs(120);
const SECRET: &[u8] = b"s3cret payload";

/// Its ranks are this test again, in which [`Job::start`] runs the `body` and never returns.
struct Job(Vec<Child>);

impl Job {
    fn start(ranks: usize, body: fn(&Endpoint, &[Peer], usize)) -> Self {
        if let Ok(rank) = std::env::var(RANK) {
            Self::be_rank(rank.parse().unwrap(), body);
        }
        let (mut job, mut lines, mut addresses) = (Self(Vec::new()), Vec::new(), String::new());
        for rank in 0..ranks {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(this_test());
            command.env(RANK, rank.to_string()).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            job.0.push(command.spawn().unwrap());
            BufReader::new(&ours).read_line(&mut addresses).unwrap();
            lines.push(ours);
        }
        for mut line in lines {
            line.write_all(addresses.as_bytes()).unwrap();
            line.shutdown(std::net::Shutdown::Write).unwrap();
        }
        job
    }

    fn be_rank(rank: usize, body: fn(&Endpoint, &[Peer], usize)) -> ! {
        let builder = Endpoint::builder().device(Device::emulated()).unexpected_budget(1 << 20);
        let endpoint = builder.rank(rank as u32).open().unwrap();
        let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        writeln!(&line, "{}", endpoint.address()).unwrap();
        let insert = |line: String| endpoint.insert(&line.parse().unwrap()).unwrap();
        let peers = Vec::from_iter(BufReader::new(line).lines().map(Result::unwrap).map(insert));
        body(&endpoint, &peers, rank);
        std::thread::sleep(LONG);
        std::process::exit(0)
    }

    fn pids(&self) -> String {
        Vec::from_iter(self.0.iter().map(|child| child.id().to_string())).join(",")
    }

    fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.0[rank]), signal).unwrap();
    }

    /// Looks until a report `is_ripe`. A cause is named only once a wait has lasted.
    fn report_once(&self, is_ripe: impl Fn(&Value) -> bool) -> Value {
        let began = Instant::now();
        loop {
            let output = inspect(&["--json", &self.pids()]);
            let report = serde_json::from_slice(&output.stdout).unwrap();
            if is_ripe(&report) {
                return report;
            }
            assert!(began.elapsed() < LONG / 2, "{}", self.text());
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// Waits for `cause` to be the first, and checks that it says each of the `parts`.
    #[track_caller]
    fn diagnose(&self, cause: &str, parts: &[&str]) -> Value {
        self.report_once(|report| {
            let (first, text) = (&report["findings"][0], report["findings"][0]["text"].as_str());
            first["cause"] == cause && parts.iter().all(|part| text.unwrap().contains(part))
        })
    }

    fn text(&self) -> String {
        String::from_utf8(inspect(&[&self.pids()]).stdout).unwrap()
    }

    /// Waits until every rank has had a message.
    fn await_greetings(&self) {
        let has_had =
            |process: &Value| process["snapshots"][0]["counters"]["matched_software"] == 1;
        self.report_once(|report| report["processes"].as_array().unwrap().iter().all(has_had));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}

fn this_test() -> [String; 3] {
    ["--exact", "--include-ignored", std::thread::current().name().unwrap()].map(String::from)
}

fn inspect(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_tagwire")).arg("inspect").args(arguments).output().unwrap()
}

fn receive(endpoint: &Endpoint, selector: Selector) {
    endpoint.receive(selector, vec![0; 64], 0).unwrap();
    endpoint.wait(LONG);
}

/// Two ranks trade a message.
fn greet(endpoint: &Endpoint, peers: &[Peer], rank: usize) {
    endpoint.inject(peers[1 - rank], 0, &[]).unwrap();
    receive(endpoint, Selector::tag(0));
}

#[test]
fn a_tag_that_nearly_matches_is_pointed_out_while_a_thread_polls_and_no_payload_is_shown() {
    let job = Job::start(2, |endpoint, peers, rank| {
        if rank == 0 {
            return endpoint.inject(peers[1], Header::tag(42).data(987_654_321), SECRET).unwrap();
        }
        endpoint.receive(Selector::tag(43).from(peers[0]), SECRET.to_vec(), 0).unwrap();
        while endpoint.poll().is_none() {}
    });
    let report = job.diagnose("near_match", &["rank 1", "tag 43", "tag 42", "only in the tag"]);
    let message = &report["processes"][1]["snapshots"][0]["messages"]["items"][0];
    assert_eq!((&message["tag"], &message["peer"]["rank"]), (&42.into(), &0.into()));
    assert!((1.0..60.0).contains(&message["age_seconds"].as_f64().unwrap()));

    let text = job.text();
    assert!(
        text.contains("tag 43: room for 14 bytes") && text.contains("tag 42: 14 bytes"),
        "{text}"
    );
    for shown in [text, report.to_string()] {
        assert!(!shown.contains("s3cret") && !shown.contains("987654321"));
    }
    // One process is enough for this, and it knows its peer's rank.
    let alone = String::from_utf8(inspect(&[&job.0[1].id().to_string()]).stdout).unwrap();
    assert!(alone.contains("a message waits there from rank 0, tag 42"), "{alone}");
}

#[test]
fn a_cycle_of_three_is_followed() {
    let job = Job::start(3, |endpoint, peers, rank| {
        endpoint.send(peers[(rank + 1) % 3], 5, vec![0; 1 << 20], 0).unwrap();
        endpoint.wait(LONG);
    });
    let steps = [1, 2, 0]
        .map(|to| format!("send to rank {to} (pid {}), tag 5, for a receive", job.0[to].id()));
    job.diagnose("cycle", &steps.each_ref().map(String::as_str));
}

#[test]
fn a_stopped_peer_is_named_and_goes_on_unharmed() {
    let job = Job::start(2, |endpoint, peers, rank| {
        greet(endpoint, peers, rank);
        (rank == 0).then(|| receive(endpoint, Selector::tag(1).from(peers[1])));
    });
    job.await_greetings();
    job.signal(1, Signal::STOP);
    job.diagnose("stopped", &["rank 0", "waits for it", &format!("kill -CONT {}", job.0[1].id())]);
    job.signal(1, Signal::CONT);
    job.diagnose("waiting", &["rank 1", "it computes"]);
}

#[test]
fn a_dead_peer_is_named_to_one_who_waits_for_anyone() {
    let mut job = Job::start(2, |endpoint, peers, rank| {
        greet(endpoint, peers, rank);
        receive(endpoint, Selector::tag(1));
    });
    job.await_greetings();
    job.0[1].kill().and_then(|()| job.0[1].wait()).unwrap();
    let report = job.diagnose("dead_peer", &["from anyone", "rank 1 died"]);
    assert!(report["skipped"][0].as_str().unwrap().contains("has ended"));
}

#[test]
fn a_name_that_nothing_answers_is_shown_whether_its_port_is_silent_or_closed() {
    let job = Job::start(2, |endpoint, _, rank| {
        // The port stays ours. At rank 0 it listens, and at rank 1 it refuses.
        let socket = net::socket(net::AddressFamily::INET, net::SocketType::STREAM, None).unwrap();
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        (rank == 0).then(|| net::listen(&socket, 64).unwrap());
        let name = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
        drop(Lookup::start(name.into(), None));
        endpoint.insert(&name.to_string().parse().unwrap()).unwrap();
    });
    job.diagnose("dead_peer", &["rank 0", "has looked for 127.0.0.1:", "check the name"]);
    job.report_once(|report| report["findings"][1]["cause"] == "dead_peer");
    let text = job.text();
    assert_eq!(text.matches("names being looked up: 1\n    127.0.0.1:").count(), 2, "{text}");
}

#[test]
fn a_full_budget_is_named_and_its_long_lists_are_summarised() {
    let job = Job::start(2, |endpoint, peers, rank| {
        if rank == 1 {
            return receive(endpoint, Selector::tag(1 << 40).from(peers[0]));
        }
        (0..50_000).for_each(|tag| endpoint.send(peers[1], tag, vec![0; 100], 0).unwrap());
        while endpoint.wait(LONG).is_some() {}
    });
    let report =
        job.diagnose("full_budget", &["the budget of rank 1", "50000 unexpected messages"]);
    assert_eq!(
        report["processes"][1]["snapshots"][0]["messages"]["items"].as_array().unwrap().len(),
        1024
    );
    let text = job.text();
    assert!(text.lines().count() < 40 && text.contains("... and 48976 more"), "{text}");
}

#[test]
fn a_lock_that_is_not_given_up_is_reported_each_time() {
    let job = Job::start(1, |endpoint, peers, _| {
        endpoint.send(peers[0], 0, vec![], 0).unwrap();
        loop {
            endpoint.poll_under_lock(|_| (std::thread::sleep(LONG), false).1);
        }
    });
    (0..2).for_each(|_| _ = job.diagnose("lock_held", &["rank 0", "debugger"]));
}

#[test]
fn a_job_that_makes_progress_gets_no_finding_and_goes_on() {
    let job = Job::start(2, |endpoint, peers, rank| {
        endpoint.receive(Selector::tag(1 << 30).from(peers[1 - rank]), vec![], 1).unwrap();
        loop {
            greet(endpoint, peers, rank);
        }
    });
    let first = |report: &Value| report["processes"][0]["snapshots"][0].clone();
    let count = |report: &Value| first(report)["counters"]["sent_eager"].as_u64().unwrap();
    let report = job.report_once(|report| {
        let has_lasted = first(report)["receives"]["items"][0]["age_seconds"].as_f64() > Some(1.5);
        has_lasted && report["findings"] == Value::Array(Vec::new())
    });
    job.report_once(|later| count(later) > count(&report));
}

#[test]
fn a_process_that_cannot_be_inspected_gets_its_reason() {
    let own = std::process::id().to_string();
    for (argument, said) in [
        (&*own, "no tagwire endpoint"),
        ("4294967295", "no process"),
        ("app", "pgrep"),
        (" ", "--all"),
    ] {
        let output = inspect(&[argument]);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(said), "{message}");
    }
}

/// It runs in a namespace with its own /proc, so that it meets no process that it has not started.
#[test]
#[ignore = "it needs root"]
fn all_finds_our_processes_and_another_user_is_refused() {
    if std::process::id() != 1 && std::env::var_os(RANK).is_none() {
        let mut unshare = Command::new("unshare");
        unshare.args(["--pid", "--fork", "--mount-proc"]).arg(std::env::current_exe().unwrap());
        return assert!(unshare.args(this_test()).status().unwrap().success());
    }
    let job = Job::start(2, |_, _, _| ());
    let all: Value = serde_json::from_slice(&inspect(&["--all", "--json"]).stdout).unwrap();
    let pids = all["processes"].as_array().unwrap().iter().map(|it| it["pid"].to_string());
    assert_eq!(Vec::from_iter(pids).join(","), job.pids());

    // The other user may not be able to reach the build's folder.
    let program = std::fs::File::open(env!("CARGO_BIN_EXE_tagwire")).unwrap();
    for (argument, said) in [("--all", "no process of this user"), (&job.pids(), "another user's")]
    {
        let mut command = Command::new("/proc/self/fd/0");
        command.stdin(program.try_clone().unwrap()).uid(65_534).gid(65_534);
        let output = command.args(["inspect", argument]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(said), "{output:?}");
        assert!(output.stdout.is_empty());
    }
}
