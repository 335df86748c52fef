//! The variables that put each MPI on the provider.

use std::collections::BTreeSet;
use std::ffi::OsString;

pub type Setting = (&'static str, OsString);

/// Each MPI takes another transport, and says nothing, if one of its settings is missing.
const COMMON: [(&str, &str); 8] = [
    ("FI_PROVIDER", "tagwire"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_mtl_ofi_provider_include", "tagwire"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_coll", "^hcoll,ucc"),
    // What Open MPI 5 passes on to other hosts.
    ("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,FI_*,TAGWIRE_*"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("I_MPI_OFI_PROVIDER", "tagwire"),
];

/// How the ranks of one host talk: through the provider, or through the MPI's own shared memory.
const WITHIN_A_HOST: [[(&str, &str); 2]; 2] = [
    [("MPIR_CVAR_NOLOCAL", "1"), ("I_MPI_FABRICS", "ofi")],
    [("MPIR_CVAR_NOLOCAL", "0"), ("I_MPI_FABRICS", "shm:ofi")],
];

/// Right for any Open MPI, because the provider then offers itself to the one route that suits
/// each rank's library. Shared memory and TCP are there for the windows of version 4. The
/// provider knows this route by the first two values.
const EITHER_ROUTE: [(&str, &str); 4] = [
    // That leaves `cm` and `ob1`. Given those as a list, Open MPI tries only the first.
    ("OMPI_MCA_pml", "^ucx,yalla"),
    ("OMPI_MCA_btl", "self,ofi,vader,tcp"),
    ("OMPI_MCA_btl_ofi_mode", "1"),
    // The default of version 5. The provider lowers it for version 4.
    ("OMPI_MCA_osc_rdma_priority", "20"),
];

/// MPICH gives short, contiguous accumulates to the NIC and the others to the target's CPU. Where
/// the two meet, an update can be lost. Only the user can know that they never do.
const NO_NIC_ATOMICS: (&str, &str) = ("MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS", "0");

/// The settings for whichever MPI the command may start.
pub fn of_mpi(keeps_shared_memory: bool) -> impl Iterator<Item = Setting> {
    let (name, off) = NO_NIC_ATOMICS;
    let atomics = std::env::var_os(name).filter(|own| !own.is_empty()).unwrap_or(off.into());
    COMMON
        .iter()
        .chain(&WITHIN_A_HOST[usize::from(keeps_shared_memory)])
        .chain(&EITHER_ROUTE)
        .map(|&(name, value)| (name, value.into()))
        .chain([(name, atomics)])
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
