//! Our Rust API beside UCX's `ucp_tag_*`, both on the guest's two emulated NICs.
//!
//! This program runs there too, once for each stack and setting, and prints what it has counted.

mod messages;
mod stacks;
mod stepper;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

pub use self::messages::count_in_guest;
use crate::counts::instructions_for_a_key;
use crate::mpi::{Output, output_of};
use crate::report::{Report, Target};

pub fn measure(folder: &Path, report: &mut Report) -> Result<()> {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guest/run.sh"));
    command.arg(folder.join("bin/tagwire")).arg("versus-ucx");
    let text = output_of(command.env("TAGWIRE_BENCH", std::env::current_exe()?))?.0;
    let lines_of = |stack: &str| {
        let own = text.lines().filter(|line| line.starts_with(&format!("stack={stack} ")));
        Vec::from_iter(own.map(|line| Output(line.into())))
    };
    let (ours, theirs) = (lines_of("tagwire"), lines_of("ucx"));
    ensure!(!ours.is_empty() && ours.len() == theirs.len(), "cases are missing:\n{text}");
    let key = instructions_for_a_key(folder)?;
    ours.iter().zip(&theirs).try_for_each(|(ours, theirs)| compare(ours, theirs, key, report))
}

/// A message with a `key` has that many instructions, and its revocation, listed apart.
fn compare(ours: &Output, theirs: &Output, key: f64, report: &mut Report) -> Result<()> {
    let [offload, bytes, order] =
        ["offload", "bytes", "order"].map(|key| String::from_iter(ours.words(key)));
    let case = format!("{bytes} B, {order}, offload {offload}");
    let has_key = ours.last("key_doorbells").is_ok();
    let of_key = |what: &str| match what {
        "instructions" if has_key => key,
        _ => ours.last(&format!("key_{what}")).unwrap_or(0.0),
    };
    for (what, target) in [
        ("instructions", Target::AtMost(1.0)),
        ("doorbells", Target::AtMost(1.0)),
        ("completions", Target::AtMost(1.0)),
        ("dma_bytes", Target::None),
    ] {
        let pairs = ours.all(what)?.into_iter().zip(theirs.all(what)?);
        let pairs = Vec::from_iter(pairs.map(|(ours, theirs)| [ours - of_key(what), theirs]));
        report.ratio(&format!("{case}: {what}, ours / UCX"), &pairs, target);
        if what == "instructions" {
            report.aim(Target::AtMost(0.7));
            let pair = [ours.last("sender")? - of_key(what), theirs.last("sender")?];
            report.ratio("  the sender's", &[pair], Target::None);
            for (name, stack) in [("ours", ours), ("UCX's", theirs)] {
                let calls = [stack.last("system_calls")?];
                report.value(&format!("  system calls among {name}"), calls, Target::None);
            }
        }
        if of_key(what) > 0.0 {
            report.value("  besides, for its key", [of_key(what)], Target::None);
        }
    }
    Ok(())
}
