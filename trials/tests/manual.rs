//! The manual's links lead somewhere, and its code is compiled.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn pages_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| if path.is_dir() { pages_in(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let (text, mut anchors, mut heading) = (fs::read_to_string(page).unwrap(), Vec::new(), None);
    for event in Parser::new(&text) {
        match (event, &mut heading) {
            (Event::Start(Tag::Heading { .. }), _) => heading = Some(String::new()),
            (Event::Text(words) | Event::Code(words), Some(heading)) => {
                let words = words.to_lowercase().replace(' ', "-");
                heading.extend(words.chars().filter(|&it| it.is_alphanumeric() || it == '-'));
            }
            (Event::End(TagEnd::Heading(_)), _) => anchors.extend(heading.take()),
            _ => {}
        }
    }
    anchors
}

#[test]
fn each_link_has_its_target_and_each_rust_block_its_test() {
    let root = Path::new(ROOT);
    let mut pages = pages_in(&root.join("docs"));
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| root.join(name)));
    let tests = [include_str!("../src/lib.rs"), include_str!("../../tests/outside.sh")].concat();
    let mut faults = Vec::new();
    for page in &pages {
        let name = page.strip_prefix(root).unwrap().to_str().unwrap();
        for event in Parser::new_ext(&fs::read_to_string(page).unwrap(), Options::ENABLE_TABLES) {
            match event {
                Event::Start(
                    Tag::Link { dest_url: url, .. } | Tag::Image { dest_url: url, .. },
                ) if !url.starts_with("https:") => {
                    let (file, anchor) = url.split_once('#').unwrap_or((&url, ""));
                    let target =
                        if file.is_empty() { page.clone() } else { page.with_file_name(file) };
                    let has_anchor = || anchors(&target).iter().any(|it| it == anchor);
                    if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                        faults.push(format!("{name} links to {url}"));
                    }
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language)))
                    if language.starts_with("rust") && !tests.contains(name) =>
                {
                    faults.push(format!("nothing compiles the code in {name}"));
                }
                _ => {}
            }
        }
    }
    assert!(pages.len() > 2 && faults.is_empty(), "{faults:#?}");
}
