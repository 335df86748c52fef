//! `tagwire run`: an MPI job, or any libfabric program, on the provider.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Map;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tagwire::{Device, Offload};

use crate::report::Report;

/// Each MPI takes another transport, and says nothing, if one of its settings is missing.
const SETTINGS: [(&str, &str); 10] = [
    ("FI_PROVIDER", "tagwire"),
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_mtl_ofi_provider_include", "tagwire"),
    // Open MPI's windows do not go through libfabric's tagged calls, and need a transport.
    ("OMPI_MCA_btl", "^ofi,openib,uct,usnic"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_coll", "^hcoll,ucc"),
    // What Open MPI 5 passes on to other hosts.
    ("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,FI_*,TAGWIRE_*"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the settings as shell commands, for a job script, and run nothing
    #[arg(long, conflicts_with = "command")]
    print_env: bool,
    /// Each process's NIC: auto, emu, emu:tags=N, emu:faults=PLAN or a PCI address
    #[arg(long, env = "TAGWIRE_DEVICE")]
    device: Option<Device>,
    /// Which receives the NIC matches: auto, always or off
    #[arg(long, env = "TAGWIRE_OFFLOAD")]
    offload: Option<Offload>,
    /// The command and its arguments, such as: mpirun -n 4 ./app
    #[arg(trailing_var_arg = true, required_unless_present = "print_env")]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let mut settings = vec![("FI_PROVIDER_PATH", provider_folder()?.into_os_string())];
    settings.extend(SETTINGS.map(|(name, value)| (name, value.into())));
    settings.extend(arguments.device.iter().map(|own| ("TAGWIRE_DEVICE", own.to_string().into())));
    settings.extend(arguments.offload.map(|own| ("TAGWIRE_OFFLOAD", own.to_string().into())));
    settings.extend(forwarding(&settings));
    let Some((program, rest)) = arguments.command.split_first() else { return print(&settings) };

    // A process that opens an endpoint sends a byte here.
    let name = format!("{:016x}", fastrand::u64(..));
    let witness =
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("tagwire-run-{name}"))?)?;
    witness.set_nonblocking(true)?;

    let signals = SignalsInfo::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let child = match Command::new(program)
        .args(rest)
        .envs(settings)
        .env("TAGWIRE_RUN", name)
        .spawn()
    {
        Ok(child) => child,
        Err(error) => {
            eprintln!("tagwire: cannot run {program:?}: {error}; check its name and PATH");
            return Ok(Report::status(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    let status = attend(child, signals)?;
    if witness.recv(&mut [0]).is_err() {
        eprintln!(
            "tagwire: warning: no process on this host used tagwire. If {program:?} ran ranks \
             here, check that its MPI was built with libfabric, and that no option chose another \
             transport"
        );
    }
    Ok(Report::status(status.code().or(status.signal().map(|own| 128 + own)).unwrap_or(1) as u8))
}

/// Has Open MPI 4 pass our variables on to other hosts, as its tuning files do. Its documented
/// setting would make `mpirun -x` an error, and a user who has set that one is left to it.
fn forwarding(settings: &[(&str, OsString)]) -> Option<(&'static str, OsString)> {
    let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = settings.iter().map(|(name, _)| name.to_string()).chain(inherited);
    let ours = |name: &String| ["FI_", "TAGWIRE_"].iter().any(|start| name.starts_with(start));
    let list = Vec::from_iter(names.filter(ours).collect::<BTreeSet<_>>()).join(";");
    let is_free = std::env::var_os("OMPI_MCA_mca_base_env_list").is_none();
    is_free.then(|| ("OMPI_MCA_mca_base_env_list_internal", list.into()))
}

/// Where `make install` puts the provider, or else beside this program, as Cargo does.
fn provider_folder() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot tell where this program is")?;
    let installed =
        program.ancestors().nth(2).unwrap_or(&program).join("lib/libfabric/libtagwire-fi.so");
    let library = [&installed, &program.with_file_name("libtagwire_fi.so")]
        .into_iter()
        .find(|library| library.is_file())
        .cloned()
        .ok_or_else(|| {
            anyhow!(
                "the provider is not at {}; install both with `make install`",
                installed.display()
            )
        })?;
    Ok(library.parent().unwrap_or(&library).to_owned())
}

fn print(settings: &[(&str, OsString)]) -> Result<Report> {
    let (mut object, mut script) = (Map::new(), String::new());
    for (name, value) in settings {
        let value = value.to_str().with_context(|| format!("{name} is not UTF-8: {value:?}"))?;
        script += &format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
        object.insert((*name).into(), value.into());
    }
    Ok(Report::default().paragraph("environment", object, script))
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
