//! The variables that put each MPI on the provider.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;

pub type Setting = (&'static str, OsString);

/// Each MPI takes another transport, and says nothing, if one of its settings is missing.
const COMMON: [(&str, &str); 10] = [
    ("FI_PROVIDER", "tagwire"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_mtl_ofi_provider_include", "tagwire"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_coll", "^hcoll,ucc"),
    // What Open MPI 5 passes on to other hosts.
    ("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,FI_*,TAGWIRE_*"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("I_MPI_FABRICS", "ofi"),
    ("I_MPI_OFI_PROVIDER", "tagwire"),
];

/// Right for any Open MPI, because the provider then offers itself to the one route that suits
/// each rank's library. Shared memory and TCP are there for windows. The provider knows this
/// route by the first two values.
const EITHER_ROUTE: [(&str, &str); 3] = [
    // That leaves `cm` and `ob1`. Given those as a list, Open MPI tries only the first.
    ("OMPI_MCA_pml", "^ucx,yalla"),
    ("OMPI_MCA_btl", "self,ofi,vader,tcp"),
    ("OMPI_MCA_btl_ofi_mode", "1"),
];

/// Open MPI 5's messages need no `btl/ofi`, so it can have that one-sided, for windows.
const TAGGED_ROUTE: [(&str, &str); 3] =
    [("OMPI_MCA_pml", "cm"), ("OMPI_MCA_btl", "^openib,uct,usnic"), ("OMPI_MCA_btl_ofi_mode", "0")];

/// The settings for whichever MPI `program` may start.
pub fn of_mpi(program: Option<&OsStr>) -> impl Iterator<Item = Setting> + use<> {
    let is_new = program.and_then(open_mpi_version).is_some_and(|version| version >= 5);
    let route: &[_] = if is_new { &TAGGED_ROUTE } else { &EITHER_ROUTE };
    COMMON.iter().chain(route).map(|&(name, value)| (name, value.into()))
}

/// The major version of the Open MPI whose launcher `program` is.
fn open_mpi_version(program: &OsStr) -> Option<u32> {
    let program = Path::new(program);
    program.file_stem().filter(|&stem| stem == "mpirun" || stem == "mpiexec")?;
    let launcher = match program.components().count() {
        1 => std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|folder| Path::new(".").join(folder).join(program))
            .find(|path| path.is_file())?,
        _ => program.to_owned(),
    };
    // A script of that name could start the job, whatever it is asked.
    let mut magic = [0; 4];
    File::open(&launcher).and_then(|mut file| file.read_exact(&mut magic)).ok()?;
    (magic == *b"\x7fELF").then_some(())?;
    let answer = Command::new(launcher).arg("--version").output().ok()?.stdout;
    str::from_utf8(&answer).ok()?.split_once("(Open MPI) ")?.1.split('.').next()?.parse().ok()
}

/// Has Open MPI 4 pass our variables on to other hosts, as its tuning files do. Its documented
/// setting would make `mpirun -x` an error, and a user who has set that one is left to it.
pub fn forwarding(settings: &[Setting]) -> Option<Setting> {
    // Given only its name, Open MPI 4 drops a variable whose value has an equals sign.
    let entry = |name: String| {
        let own = settings.iter().find(|setting| setting.0 == name).map(|it| it.1.clone());
        match own.or_else(|| std::env::var_os(&name)).and_then(|it| it.into_string().ok()) {
            Some(value) if value.contains('=') && !value.contains(';') => format!("{name}={value}"),
            _ => name,
        }
    };
    let list = Vec::from_iter(names(settings).filter(|name| is_ours(name)).map(entry)).join(";");
    let is_free = std::env::var_os("OMPI_MCA_mca_base_env_list").is_none();
    is_free.then(|| ("OMPI_MCA_mca_base_env_list_internal", list.into()))
}

/// Has `srun` pass `settings` and our other variables on, in a job that was told to export only some.
pub fn slurm_export(settings: &[Setting]) -> Vec<Setting> {
    let extend = |variable| {
        let given = std::env::var(variable).ok()?;
        let mut list = Vec::from_iter(given.split(',').map(String::from));
        if list.iter().any(|name| name.eq_ignore_ascii_case("all")) {
            return None;
        }
        list.retain(|name| !matches!(&*name.to_ascii_lowercase(), "" | "none" | "nil"));
        list.extend(
            names(settings).filter(|name| is_ours(name) || settings.iter().any(|it| it.0 == name)),
        );
        Some((variable, list.join(",").into()))
    };
    ["SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"].into_iter().filter_map(extend).collect()
}

/// The name of each variable that the command will have.
fn names(settings: &[Setting]) -> impl Iterator<Item = String> + use<> {
    let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    BTreeSet::from_iter(settings.iter().map(|(name, _)| name.to_string()).chain(inherited))
        .into_iter()
}

fn is_ours(name: &str) -> bool {
    ["FI_", "TAGWIRE_"].iter().any(|start| name.starts_with(start))
}
