//! `tagwire run`: an MPI job, or any libfabric program, on the provider.

mod settings;
mod witness;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Map;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tagwire::{Device, Offload, SettingError};

use self::settings::Setting;
use self::witness::Witness;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the settings as shell commands, for a job script, and run nothing
    #[arg(long, conflicts_with = "command")]
    print_env: bool,
    /// Each process's NIC: auto, emu, emu:tags=N, emu:net=INTERFACE, emu:faults=PLAN or a PCI address [default: TAGWIRE_DEVICE, or auto]
    #[arg(long)]
    device: Option<Device>,
    /// Which receives the NIC matches: auto, always or off [default: TAGWIRE_OFFLOAD, or auto]
    #[arg(long)]
    offload: Option<Offload>,
    /// Leave the shared memory of MPICH and Intel MPI on, so that tagwire carries only what passes between hosts
    #[arg(long)]
    shared_memory: bool,
    /// The command and its arguments, such as: mpirun -n 4 ./app
    #[arg(trailing_var_arg = true, required_unless_present = "print_env")]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let mut settings = vec![("FI_PROVIDER_PATH", provider_folder()?.into_os_string())];
    settings.extend(settings::of_mpi(arguments.shared_memory));
    settings.extend(flag(arguments.device.as_ref(), ["FI_TAGWIRE_DEVICE", "TAGWIRE_DEVICE"])?);
    settings.extend(flag(arguments.offload.as_ref(), ["FI_TAGWIRE_OFFLOAD", "TAGWIRE_OFFLOAD"])?);
    settings.extend(settings::forwarding(&settings));
    settings.extend(settings::slurm_export(&settings));
    let Some((program, rest)) = arguments.command.split_first() else { return print(&settings) };

    let witness = Witness::new()?;
    let signals = SignalsInfo::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let child = match Command::new(program)
        .args(rest)
        .envs(settings)
        .env("TAGWIRE_RUN", witness.name())
        .spawn()
    {
        Ok(child) => child,
        Err(error) => {
            eprintln!("tagwire: cannot run {program:?}: {error}; check its name and PATH");
            return Ok(Report::status(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    let status = attend(child, signals)?;
    if witness.saw_bypass() {
        eprintln!(
            "tagwire: warning: {program:?} opened libfabric, but no process on this host used \
             tagwire; check that no option chose another transport"
        );
    }
    Ok(Report::status(status.code().or(status.signal().map(|own| 128 + own)).unwrap_or(1) as u8))
}

/// A flag sets both of its variables, so that neither can override it. Without the flag, a bad
/// variable stops the job before it starts.
fn flag<T: FromStr<Err = SettingError> + ToString>(
    given: Option<&T>,
    names: [&'static str; 2],
) -> Result<Vec<Setting>> {
    if let Some(value) = given {
        return Ok(names.map(|name| (name, value.to_string().into())).into());
    }
    let text = |name| Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned());
    let mut set = names.into_iter().filter_map(|name| Some((name, text(name)?)));
    if let Some((name, text)) = set.find(|(_, text)| !text.is_empty()) {
        text.parse::<T>().context(name)?;
    }
    Ok(Vec::new())
}

/// Where `make install` puts the provider, or else beside this program, as Cargo does.
fn provider_folder() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot tell where this program is")?;
    let prefix = program.ancestors().nth(2).unwrap_or(&program);
    let installed = prefix.join("lib/libfabric/libtagwire-fi.so");
    let library = [&installed, &program.with_file_name("libtagwire_fi.so")]
        .into_iter()
        .find(|library| library.is_file())
        .cloned()
        .ok_or_else(|| {
            anyhow!(
                "MPI jobs need the libfabric provider, which `cargo install` cannot install; in a \
                 clone of tagwire's source, run: make install PREFIX={}",
                quoted(&prefix.to_string_lossy())
            )
        })?;
    Ok(library.parent().unwrap_or(&library).to_owned())
}

fn print(settings: &[Setting]) -> Result<Report> {
    let (mut object, mut script) = (Map::new(), String::new());
    for (name, value) in settings {
        let value = value.to_str().with_context(|| format!("{name} is not UTF-8: {value:?}"))?;
        script += &format!("export {name}={}\n", quoted(value));
        object.insert((*name).into(), value.into());
    }
    Ok(Report::default().paragraph("environment", object, script))
}

/// Text that a shell takes as it is.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Waits for the command, and passes signals on to it.
fn attend(mut child: Child, mut signals: SignalsInfo<WithRawSiginfo>) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // A terminal signals the command too, and mpirun takes a second interrupt as an order to stop at once.
        let from_processes = signals.wait().filter(|info| info.si_code <= 0);
        for signal in from_processes.filter_map(|info| Signal::from_named_raw(info.si_signo)) {
            kill_process(Pid::from_child(&child), signal)?;
        }
    }
}
