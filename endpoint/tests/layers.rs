//! The engine's structure, checked by reading its sources.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Records and their tables, which every part may use.
const COMMON: [&str; 5] = ["handles", "table", "list", "index", "stamp"];
const LOWER: [&str; 7] =
    ["lower", "peers", "credit", "transport", "memory", "completions", "protocol"];
/// Each module of the engine, and the others that it may import.
const MODULES: [(&str, &[&str]); 20] = [
    (
        "dispatch",
        &["actions", "parts", "receive", "lower", "peers", "credit", "transport", "protocol"],
    ),
    ("actions", &["parts", "lower", "peers", "transport", "protocol"]),
    ("parts", &["send", "receive", "rma", "lower"]),
    ("options", &["send", "peers", "transport", "protocol"]),
    ("send", &LOWER),
    ("receive", &LOWER),
    ("rma", &LOWER),
    ("lower", &["peers", "transport", "memory", "completions"]),
    ("peers", &["credit", "protocol"]),
    ("credit", &[]),
    ("transport", &[]),
    ("memory", &[]),
    ("completions", &[]),
    ("protocol", &[]),
    ("activity", &["stamp"]),
    ("stamp", &[]),
    ("index", &[]),
    ("list", &[]),
    ("table", &[]),
    ("handles", &[]),
];
/// These do no I/O and read no clock, so they name none of the ways to.
const PURE: [&str; 3] = ["peers", "credit", "protocol"];
const IMPURE: [&str; 7] =
    ["tagwire_hal", "tagwire_driver", "backend", "rustix", "Instant", "std::io", "std::thread"];

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The files at or under `path`, each without its tests.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return Vec::new();
    }
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            let text = std::fs::read_to_string(path).unwrap();
            vec![(path.into(), text.split("#[cfg(test)]\nmod tests {").next().unwrap().into())]
        }
    }
}

fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|next: char| !next.is_alphanumeric() && next != '_').filter(|it| !it.is_empty())
}

/// The modules of the engine that `text` names by their paths.
fn imports(text: &str) -> impl Iterator<Item = &str> {
    text.split("engine::").skip(1).flat_map(|rest| {
        let group = rest.strip_prefix('{').and_then(|group| group.split('}').next());
        identifiers(group.unwrap_or(rest)).take(if group.is_some() { usize::MAX } else { 1 })
    })
}

#[test]
fn a_part_imports_only_those_below_it() {
    let engine = source_folder().join("engine");
    for (path, text) in sources(&engine).into_iter().filter(|it| it.0 != engine.join("mod.rs")) {
        let inside = path.strip_prefix(&engine).unwrap().with_extension("");
        let module = inside.iter().next().unwrap().to_str().unwrap();
        let listed = MODULES.iter().find(|(name, _)| *name == module);
        let (_, allowed) = listed.unwrap_or_else(|| panic!("{module} has no place in the order"));
        for import in imports(&text) {
            let is_below = allowed.contains(&import) || COMMON.contains(&import);
            assert!(is_below, "{path:?} imports {import}");
        }
        // By these, a file could reach the rest of the engine unseen.
        let is_root = inside.iter().count() == 1 || inside.ends_with("mod");
        let way_up = if is_root { "super::" } else { "super::super" };
        assert!(!text.contains(way_up) && !text.contains("crate::domain"), "{path:?} reaches up");
        for name in IMPURE.iter().filter(|_| PURE.contains(&module)) {
            assert!(!text.contains(name), "{path:?} names {name}");
        }
    }
}

#[test]
fn each_type_has_all_of_its_impl_in_one_file() {
    let mut files = BTreeMap::new();
    for (path, text) in sources(&source_folder()) {
        let inherent = text.lines().filter(|it| it.starts_with("impl") && !it.contains(" for "));
        for line in inherent {
            // The type's name is the last word before its own parameters.
            let name = line.trim_end_matches([' ', '{']);
            let name =
                name.rsplit_once('<').filter(|_| name.ends_with('>')).map_or(name, |it| it.0);
            let name = identifiers(name).last().unwrap().to_owned();
            let first = files.entry(name.clone()).or_insert_with(|| path.clone());
            assert_eq!(*first, path, "{name} has an impl in two files");
        }
    }
    assert!(["Engine", "Context", "Table"].iter().all(|name| files.contains_key(*name)));
}
