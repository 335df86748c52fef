//! The `tagwire` program, as a user runs it.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// The program with `arguments`, on the emulator even on a host with a card.
fn tagwire(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tagwire"));
    command.args(arguments.split_whitespace()).env_clear().env("TAGWIRE_DEVICE", "emu");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn object(output: &Output) -> Value {
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{complaint}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn assert_fails(output: &Output, cause: &str, remedy: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert!(message.contains(cause) && message.contains(remedy), "{message}");
}

/// Starts a run that listens on a free port, and gives its address.
fn listen(arguments: &str) -> (Child, String) {
    listen_at(arguments, "127.0.0.1:0")
}

fn listen_at(arguments: &str, address: &str) -> (Child, String) {
    let mut child = tagwire(&format!("{arguments} --listen {address}")).spawn().unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.split_whitespace().last().unwrap().to_owned())
}

#[test]
fn exchange_passes_with_every_policy_list_and_kind_of_buffer() {
    let mut seed = 0;
    for device in ["emu", "emu:tags=0", "emu:tags=1"] {
        for (offload, buffers) in ["auto", "always", "off"]
            .into_iter()
            .flat_map(|p| [(p, "registered"), (p, "unregistered")])
        {
            for messages in [2, 400] {
                seed += 1;
                let arguments = format!(
                    "exchange --json --seed {seed} --messages {messages} --device {device} --offload {offload} --buffers {buffers}"
                );
                let result = object(&tagwire(&arguments).output().unwrap());
                let count = |key: &str| result[key].as_u64().unwrap();
                let (hardware, software) = (count("matched_hardware"), count("matched_software"));
                assert_eq!(
                    (count("errors"), count("messages"), hardware + software),
                    (0, messages, messages),
                    "{arguments}"
                );
                assert_eq!(hardware > 0, device != "emu:tags=0" && offload != "off", "{arguments}");
                assert!(
                    software > 0 && count("unexpected") > 0 && result["device"] == device,
                    "{arguments}"
                );
            }
        }
    }
}

#[test]
fn the_two_sides_may_have_different_nics_and_each_prints_its_counters_on_request() {
    let mut command = tagwire("exchange --messages 300 --peer-device EMU:tags=0");
    let output =
        command.env("TAGWIRE_STATS", "1").env("TAGWIRE_OFFLOAD", " Always ").output().unwrap();
    assert!(
        output.status.success()
            && String::from_utf8_lossy(&output.stdout).contains("matched by the NIC")
    );
    let lines =
        output.stderr.lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let mut sides: Vec<_> =
        lines.map(|stats| (stats["device"].to_string(), stats["matched_hardware"] == 0)).collect();
    sides.sort();
    assert_eq!(sides, [(r#""emu""#.into(), false), (r#""emu:tags=0""#.into(), true)]);
}

#[test]
fn two_runs_meet_over_tcp_and_report_the_same_totals() {
    let (listener, address) = listen("exchange --json --messages 300");
    // A stray connection does not end the wait.
    drop(TcpStream::connect(&address).unwrap());
    let caller =
        tagwire(&format!("exchange --json --messages 300 --connect {address}")).output().unwrap();
    let result = object(&caller);
    assert_eq!(result, object(&listener.wait_with_output().unwrap()));
    assert!(result["messages"] == 300 && result["errors"] == 0);
}

#[test]
fn a_bare_port_is_on_loopback() {
    for (given, host) in [("0", "127.0.0.1"), (":0", "127.0.0.1"), ("127.0.0.2:0", "127.0.0.2")] {
        let (listener, address) = listen_at("exchange --json --messages 2", given);
        let (bound, port) = address.rsplit_once(':').unwrap();
        let target = if given.contains('.') { &address } else { port };
        let call = format!("exchange --json --messages 2 --connect {target}");
        let caller = tagwire(&call).output().unwrap();
        assert_eq!(object(&caller), object(&listener.wait_with_output().unwrap()));
        assert_eq!(bound, host);
    }
}

#[test]
fn two_runs_with_different_jobs_both_say_so() {
    let (listener, address) = listen("exchange --seed 1");
    let caller = tagwire(&format!("exchange --seed 2 --connect {address}")).output().unwrap();
    for output in [caller, listener.wait_with_output().unwrap()] {
        assert_fails(&output, r#""seed":2"#, "the same command");
    }
}

#[test]
fn a_run_whose_peer_is_killed_fails() {
    const JOB: &str = "exchange --messages 1000000000";
    let (mut victim, address) = listen(JOB);
    let survivor = tagwire(&format!("{JOB} --connect {address}")).spawn().unwrap();
    let maps = format!("/proc/{}/maps", victim.id());
    let linked = || std::fs::read_to_string(&maps).unwrap().contains("tagwire-link");
    let under_way = (0..60_000).any(|_| (std::thread::sleep(Duration::from_millis(1)), linked()).1);
    victim.kill().and_then(|()| victim.wait()).unwrap();
    assert_fails(
        &survivor.wait_with_output().unwrap(),
        "the other process has gone",
        "what it printed",
    );
    assert!(under_way);
}

#[test]
fn a_peer_that_is_silent_or_a_stranger_is_an_error() {
    let impatient = |arguments: &str| {
        tagwire(arguments).env("TAGWIRE_CONNECT_TIMEOUT", "0.2").output().unwrap()
    };
    assert_fails(&impatient("exchange --listen 127.0.0.1:0"), "nobody connected", "--connect");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let call = format!("exchange --connect {}", server.local_addr().unwrap());
    assert_fails(&impatient(&call), "never answered", "TAGWIRE_CONNECT_TIMEOUT");
    drop(server.accept());

    let caller = tagwire(&call).spawn().unwrap();
    let (mut stream, _) = server.accept().unwrap();
    stream.write_all(b"SSH-2.0\n").unwrap();
    assert_fails(&caller.wait_with_output().unwrap(), "is not this command", "check the address");
}

#[test]
fn bad_settings_name_themselves_and_what_they_accept() {
    let run = |arguments: &str| tagwire(arguments).output().unwrap();
    assert_fails(&run("exchange --device mlx5_0"), "mlx5_0", "a PCI address");
    assert_fails(&run("exchange --device ffff:FF:1f.7"), "no PCI device ffff:ff:1f.7", "list");
    assert_fails(&run("exchange --peer-device ffff:ff:1f.7"), "no PCI device", "tagwire list");
    assert_fails(&run("bench rate --offload sometimes"), "sometimes", "auto, always or off");
    assert!(run("exchange --json --device foo").stdout.starts_with(br#"{"error":"#));
    let absent = tagwire("exchange").env("TAGWIRE_DEVICE", "ffff:ff:1f.7").output().unwrap();
    assert_fails(&absent, "TAGWIRE_DEVICE: ", "no PCI device");
    for (name, accepts) in [
        ("DEVICE", "emu:tags=N"),
        ("OFFLOAD", "always"),
        ("CONNECT_TIMEOUT", "seconds"),
        ("PEER_TIMEOUT", "0.001 to 3600"),
        ("PKEY", "hexadecimal"),
        ("STATS", "1 or 0"),
        ("LOG", "debug"),
    ] {
        let name = format!("TAGWIRE_{name}");
        let output = tagwire("exchange --json").env(&name, "\"what\"").output().unwrap();
        assert_fails(&output, &name, accepts);
        assert!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"].is_string());
    }
}

#[test]
fn each_benchmark_gives_its_figure() {
    let shapes = [
        ("latency", "us"),
        ("rate", "mmsg_per_s"),
        ("bandwidth", "mib_per_s"),
        ("depth --depth 10000", "mixed_us"),
    ];
    for (shape, key) in shapes {
        let result = object(&tagwire(&format!("bench {shape} --json")).output().unwrap());
        assert!(result[key].as_f64().is_some_and(|figure| figure > 0.0), "{result}");
    }
}

#[test]
fn emulate_replaces_a_dead_servers_socket_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let serve = |name: &str| {
        tagwire(&format!("emulate --json --socket {name}")).current_dir(&folder).spawn().unwrap()
    };
    for signal in [Signal::KILL, Signal::TERM] {
        let mut server = serve("nic");
        let mut line = String::new();
        BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let rival = line.contains("\"lid\"").then(|| serve("nic").wait_with_output().unwrap());
        kill_process(Pid::from_child(&server), signal).unwrap();
        server.wait().unwrap();
        assert_eq!(folder.path().join("nic").exists(), signal == Signal::KILL);
        assert_fails(&rival.expect("the server starts"), "already", "another path");
    }
    std::fs::write(folder.path().join("notes"), "precious").unwrap();
    assert_fails(&serve("notes").wait_with_output().unwrap(), "already", "another path");
    assert_eq!(std::fs::read(folder.path().join("notes")).unwrap(), b"precious");
}

#[test]
fn emulate_keeps_its_counters_in_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let serve = |file: &str| {
        let mut command = tagwire(&format!("emulate --json --socket nic --counters {file}"));
        command.current_dir(&folder).spawn().unwrap()
    };
    assert_fails(&serve("no/such").wait_with_output().unwrap(), "no/such", "can write to");
    let mut server = serve("counts");
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let counts = std::fs::read_to_string(folder.path().join("counts"));
    kill_process(Pid::from_child(&server), Signal::TERM).unwrap();
    server.wait().unwrap();
    assert_eq!(counts.unwrap(), "{\"doorbells\":0,\"completions\":0,\"dma_bytes\":0}\n");
}

#[test]
fn completions_and_manual_pages_know_every_command() {
    for shell in ["bash", "ZSH", "fish"] {
        let script = tagwire(&format!("completions {shell}")).output().unwrap().stdout;
        assert!(
            ["inspect", "shared-memory"]
                .iter()
                .all(|it| str::from_utf8(&script).unwrap().contains(it))
        );
    }
    assert_fails(&tagwire("completions csh").output().unwrap(), "csh", "bash");
    let folder = tempfile::tempdir().unwrap();
    assert!(tagwire("man-pages").arg(folder.path().join("man1")).status().unwrap().success());
    let page = |name: &str| std::fs::read_to_string(folder.path().join("man1").join(name)).unwrap();
    assert!(page("tagwire.1").contains("inspect") && page("tagwire-run.1").contains("print\\-env"));
}
