//! The shape of the emulator's source: parts in an order, a seam, and one file for each type's methods.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Each group is listed from the bottom up. A part may use only those before it in its own group,
/// and those of the groups that its group stands on.
const BELOW_ALL: &[&str] =
    &["clock", "table", "fault_plan", "config", "registers", "ethernet", "link"];
/// RC's rules, which must not know what carries their packets.
const RULES: &[&str] = &[
    "translation",
    "host",
    "tag_list",
    "receive_queue",
    "qp_context",
    "way",
    "shared_queues",
    "scheduler",
    "requester",
    "responder",
    "queue_pair",
    "transport",
];
/// What carries packets, which must not know what they mean.
const WIRE: &[&str] = &["roce", "capture", "udp", "shared_memory", "subnet", "port"];
const ABOVE_ALL: &[&str] = &["hardware", "faults", "firmware", "nic", "front"];

fn may_use(part: &str) -> Vec<&'static str> {
    let orders = [[BELOW_ALL, RULES].concat(), [BELOW_ALL, WIRE].concat()];
    let all = [BELOW_ALL, RULES, WIRE, ABOVE_ALL].concat();
    let order = orders.into_iter().chain([all]).find(|order| order.contains(&part));
    let order = order.unwrap_or_else(|| panic!("{part} has no place in the order"));
    order.into_iter().take_while(|&other| other != part).collect()
}

/// Every source file but the crate's root, by its path in `src`, without comments and unit tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut paths, mut files) = (vec![root.clone()], BTreeMap::new());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path != root.join("lib.rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.lines().take_while(|&line| line != "mod tests {");
            let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
            files.insert(path.strip_prefix(&root).unwrap().into(), code.join("\n"));
        }
    }
    files
}

fn first_word(text: &str) -> &str {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap_or("")
}

#[test]
fn imports_go_downwards_and_never_across_the_seam() {
    let mut imports = 0;
    for (path, code) in sources() {
        let part = first_word(path.to_str().unwrap());
        for used in code.split("crate::").skip(1).map(first_word) {
            let is_allowed = used == part || may_use(part).contains(&used);
            assert!(is_allowed, "{} may not use `crate::{used}`", path.display());
            imports += 1;
        }
        // Or a file could reach the crate's root without naming it.
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        assert!(!code.contains(&"super::".repeat(depth)), "{} climbs out", path.display());
    }
    assert!(imports > 50, "only {imports} imports were found");
}

/// The type that a line begins an inherent `impl` block for.
fn inherent_impl(line: &str) -> Option<&str> {
    let rest =
        line.trim_start().strip_prefix("impl").filter(|rest| rest.starts_with([' ', '<']))?;
    let mut depth = 0;
    let after_generics = rest.trim_start_matches(|letter| {
        depth += i32::from(letter == '<') - i32::from(letter == '>');
        depth > 0 || matches!(letter, '>' | ' ')
    });
    let path = after_generics.split(['<', ' ']).next()?;
    (!line.contains(" for ")).then(|| path.rsplit("::").next())?
}

#[test]
fn no_type_has_methods_in_two_files() {
    let (sources, mut homes) = (sources(), BTreeMap::<_, BTreeSet<_>>::new());
    for (path, code) in &sources {
        for name in code.lines().filter_map(inherent_impl) {
            homes.entry(name).or_default().insert(path);
        }
    }
    for name in ["Nic", "Firmware", "Translation", "Requester", "Responder", "TagList", "Table"] {
        assert!(homes.contains_key(name), "the methods of {name} were not found");
    }
    homes.retain(|_, files| files.len() > 1);
    assert!(homes.is_empty(), "{homes:?}");
}
