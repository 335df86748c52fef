//! Shell completions and manual pages, both made from the program's own `--help`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::report::Report;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManPages {
    /// Where they go, such as ~/.local/share/man/man1. It is made if it is missing
    folder: PathBuf,
}

pub fn completions(arguments: &Completions, mut program: Command) -> Result<Report> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut program, "tagwire", &mut script);
    let script = String::from_utf8(script)?;
    Ok(Report::default().paragraph("script", script.clone(), script))
}

pub fn man_pages(ManPages { folder }: &ManPages, program: Command) -> Result<Report> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(program, folder))
        .with_context(|| {
            format!("cannot write to {}; name a folder of your own", folder.display())
        })?;
    Ok(Report::default().paragraph("folder", folder.to_string_lossy(), String::new()))
}
