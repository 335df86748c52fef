//! Running a program on two ranks of one Open MPI, over each transport.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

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

    /// Runs a `job`, which is the name of a program in `folder` and its arguments.
    pub fn run(self, folder: &Path, job: &str) -> Result<Output> {
        let (launcher, choice) = match self {
            Self::Tagwire => (folder.join("bin/tagwire"), "run -- mpirun"),
            Self::Ob1 => ("mpirun".into(), "--mca pml ob1 --mca btl self,vader"),
            // Open MPI keeps UCX for RDMA cards, unless it is told otherwise.
            Self::Ucx => (
                "mpirun".into(),
                "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self",
            ),
        };
        let (program, arguments) = job.split_once(' ').unwrap_or((job, ""));
        let mut command = Command::new(launcher);
        command.args(choice.split(' ')).args(["--allow-run-as-root", "-n", "2"]);
        command.arg(folder.join(program)).args(arguments.split_whitespace());
        let (text, log) =
            output_of(command.env("TAGWIRE_DEVICE", "emu").env("TAGWIRE_STATS", "1"))?;
        let used_tagwire = log.contains("matched_software");
        ensure!(used_tagwire == (self == Self::Tagwire), "{command:?} took another transport");
        Ok(Output(text))
    }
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
pub struct Output(String);

impl Output {
    pub fn all(&self, key: &str) -> Result<Vec<f64>> {
        let value = |word: &str| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok();
        let values: Vec<_> = self.0.split_whitespace().filter_map(value).collect();
        ensure!(!values.is_empty(), "there is no {key} in {:?}", self.0);
        Ok(values)
    }

    pub fn last(&self, key: &str) -> Result<f64> {
        self.all(key).map(|values| values[values.len() - 1])
    }
}
