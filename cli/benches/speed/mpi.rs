//! Running a program on two ranks of one Open MPI 5, over each transport.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Tagwire,
    Ob1,
    Ucx,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Tagwire, Self::Ob1, Self::Ucx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tagwire => "tagwire",
            Self::Ob1 => "ob1",
            Self::Ucx => "UCX",
        }
    }

    /// The `mpirun` in `folder`, set to use it.
    pub fn launcher(self, folder: &Path) -> Command {
        let mpirun = folder.join("openmpi/bin/mpirun");
        let mut command = match self {
            Self::Tagwire => Command::new(folder.join("bin/tagwire")),
            Self::Ob1 | Self::Ucx => Command::new(&mpirun),
        };
        match self {
            Self::Tagwire => command.arg("run").arg(mpirun),
            Self::Ob1 => command.args("--mca pml ob1 --mca btl self,sm".split(' ')),
            // Open MPI keeps UCX for RDMA cards, unless it is told otherwise.
            Self::Ucx => command.args(
                "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self"
                    .split(' '),
            ),
        };
        command.arg("--allow-run-as-root");
        command
    }

    /// Runs a `job`, which is the name of a program in `folder` and its arguments.
    pub fn run(self, folder: &Path, job: &str) -> Result<Output> {
        let (program, arguments) = job.split_once(' ').unwrap_or((job, ""));
        let mut command = self.launcher(folder);
        command.args(["-n", "2"]).arg(folder.join(program)).args(arguments.split_whitespace());
        let (text, log) =
            output_of(command.env("TAGWIRE_DEVICE", "emu").env("TAGWIRE_STATS", "1"))?;
        let ranks = Vec::from_iter(log.lines().filter_map(|line| serde_json::from_str(line).ok()));
        let took_its_route = match self {
            Self::Tagwire => has_matched_tags(&ranks),
            Self::Ob1 | Self::Ucx => ranks.is_empty(),
        };
        ensure!(took_its_route, "{command:?} did not leave matching to {}:\n{log}", self.name());
        Ok(Output(text))
    }
}

/// By each rank's counters. Only a tagged receive can be matched by the NIC, or be declined for it.
fn has_matched_tags(ranks: &[Map<String, Value>]) -> bool {
    let counts = |rank: &Map<_, _>, start: &str| {
        rank.iter().any(|(name, count)| name.starts_with(start) && *count != 0)
    };
    // Each has a second endpoint, for windows.
    ranks.iter().filter(|rank| counts(rank, "matched_")).count() == 2
        && ranks.iter().any(|rank| counts(rank, "matched_hardware") || counts(rank, "declined_"))
}

/// What a command that succeeds has printed, and what it has logged.
pub fn output_of(command: &mut Command) -> Result<(String, String)> {
    let output = command.output().with_context(|| format!("could not run {command:?}"))?;
    let [text, log] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} failed:\n{text}{log}");
    Ok((text, log))
}

/// Lines of `key=value` words.
pub struct Output(pub String);

impl Output {
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.split_whitespace().filter_map(move |word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn all(&self, key: &str) -> Result<Vec<f64>> {
        let values: Vec<_> = self.words(key).filter_map(|word| word.parse().ok()).collect();
        ensure!(!values.is_empty(), "there is no {key} in {:?}", self.0);
        Ok(values)
    }

    pub fn last(&self, key: &str) -> Result<f64> {
        self.all(key).map(|values| values[values.len() - 1])
    }
}
