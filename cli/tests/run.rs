//! `tagwire run`, around commands that need no MPI. tests/mpi has the jobs that do.

use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// The program as `make install` leaves it, in a folder whose name a shell would trip over.
struct Installed(TempDir);

impl Installed {
    fn new() -> Self {
        let mut builder = tempfile::Builder::new();
        let this =
            Self(builder.prefix("it's $HOME ").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        std::fs::create_dir_all(this.library().parent().unwrap()).unwrap();
        std::fs::write(this.library(), "").unwrap();
        std::fs::create_dir(this.0.path().join("bin")).unwrap();
        // A copy could still be open for writing, in another test's child, when it is run.
        std::fs::hard_link(env!("CARGO_BIN_EXE_tagwire"), this.0.path().join("bin/tagwire"))
            .unwrap();
        this
    }

    fn library(&self) -> PathBuf {
        self.0.path().canonicalize().unwrap().join("lib/libfabric/libtagwire-fi.so")
    }

    fn run(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.0.path().join("bin/tagwire"));
        command
            .arg("run")
            .args(arguments)
            .env_remove("TAGWIRE_DEVICE")
            .env_remove("TAGWIRE_OFFLOAD");
        command
    }
}

#[test]
fn arguments_are_passed_on_untouched() {
    let installed = Installed::new();
    for start in [&["--", "printf"][..], &["printf"]] {
        let mut command = installed.run(start);
        command.args(["[%s]", "--json", "a b", "", "$HOME", "--", "--help"]);
        let output = command.arg(std::ffi::OsStr::from_bytes(b"\xff")).output().unwrap();
        assert_eq!(output.stdout, b"[--json][a b][][$HOME][--][--help][\xff]");
    }
}

#[test]
fn a_command_that_never_opens_libfabric_gets_no_warning() {
    let output = Installed::new().run(&["true"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn the_mpis_shared_memory_is_off_unless_it_is_asked_for() {
    for (flags, values) in [(&[][..], "1\nofi\n"), (&["--shared-memory"], "0\nshm:ofi\n")] {
        let installed = Installed::new();
        let mut command = installed.run(flags);
        let output = command.args(["printenv", "MPIR_CVAR_NOLOCAL", "I_MPI_FABRICS"]).output();
        assert_eq!(String::from_utf8_lossy(&output.unwrap().stdout), values);
    }
}

#[test]
fn a_flag_beats_both_of_its_variables() {
    let installed = Installed::new();
    for (flag, setting, value) in [("--device", "DEVICE", "emu"), ("--offload", "OFFLOAD", "off")] {
        let names = [format!("FI_TAGWIRE_{setting}"), format!("TAGWIRE_{setting}")];
        let mut command = installed.run(&[flag, value, "printenv", &names[0], &names[1]]);
        let output = command.envs(names.iter().map(|name| (name, "other"))).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{value}\n{value}\n"));
    }
}

#[test]
fn a_bad_variable_is_named_and_nothing_runs() {
    let installed = Installed::new();
    for name in ["TAGWIRE_DEVICE", "TAGWIRE_OFFLOAD", "FI_TAGWIRE_DEVICE", "FI_TAGWIRE_OFFLOAD"] {
        let output = installed.run(&["echo", "ran"]).env(name, "what").output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            message.contains(&format!(" {name}: ")) && message.contains("accepts"),
            "{message}"
        );
    }
}

#[test]
fn the_exit_status_is_the_commands() {
    let installed = Installed::new();
    let cases: [(&[&str], i32); 5] = [
        (&["true"], 0),
        (&["sh", "-c", "exit 42"], 42),
        (&["sh", "-c", "kill -KILL $$"], 137),
        (&["no-such-command"], 127),
        (&[], 2),
    ];
    for (command, status) in cases {
        assert_eq!(
            installed.run(command).output().unwrap().status.code(),
            Some(status),
            "{command:?}"
        );
    }
}

#[test]
fn a_signal_reaches_the_command() {
    let installed = Installed::new();
    let script = "trap 'exit 7' TERM; echo ready; for i in $(seq 600); do sleep 0.1; done";
    let mut child = installed.run(&["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
fn a_job_script_gets_the_settings_that_a_command_does() {
    let installed = Installed::new();
    let show = "printenv FI_PROVIDER_PATH FI_PROVIDER OMPI_MCA_pml TAGWIRE_OFFLOAD";
    let script = installed.run(&["--offload", "OFF", "--print-env"]).output().unwrap().stdout;
    let script = String::from_utf8(script).unwrap() + show;
    let expected =
        format!("{}\ntagwire\n^ucx,yalla\noff\n", installed.library().parent().unwrap().display());
    for command in [
        Command::new("sh").args(["-c", &script]),
        &mut installed.run(&["--offload", "off", "sh", "-c", show]),
    ] {
        let output = command.env("OMPI_MCA_pml", "ucx").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    }
}

#[test]
fn slurm_is_told_to_export_the_settings_unless_it_exports_all() {
    let installed = Installed::new();
    let list = |given| {
        let mut command =
            installed.run(&["--device", "emu:net=eth0", "printenv", "SLURM_EXPORT_ENV"]);
        let output = command.env("SLURM_EXPORT_ENV", given).env("TAGWIRE_LOG", "warn").output();
        Vec::from_iter(
            str::from_utf8(&output.unwrap().stdout).unwrap().trim().split(',').map(String::from),
        )
    };
    assert_eq!(list("ALL,A=1"), ["ALL", "A=1"]);
    for (given, first) in [("NONE", "FI_PROVIDER"), ("A=1", "A=1")] {
        let list = list(given);
        let wanted = ["FI_PROVIDER_PATH", "FI_TAGWIRE_DEVICE", "OMPI_MCA_pml", "TAGWIRE_LOG"];
        assert!(
            list[0] == first && wanted.iter().all(|&name| list.contains(&name.into())),
            "{list:?}"
        );
        assert!(!list.contains(&"PATH".into()), "{list:?}");
    }
}

#[test]
fn nothing_runs_without_the_provider() {
    let installed = Installed::new();
    std::fs::remove_file(installed.library()).unwrap();
    let output = installed.run(&["echo", "ran"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("make install"));
}
