//! Compares the commands of two drivers, field by field.
//!
//! Usage: `commands MLX5_IFC_H STOCK_LOG OUR_LOG`, with the logs of `TAGWIRE_LOG=trace tagwire
//! emulate`. Layouts come from the header, so fields that tagwire has never heard of count too.
//! For each kind of command that we send, it prints each field that either driver ever sets:
//! who sets it, and to what.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs::read_to_string;

use tagwire_ring::Field;

/// Commands with different values in these fields are of different kinds.
const KINDS: [&str; 4] = ["op_mod", "register_id", "st", "access_mode_1_0"];

type Fields = Vec<(String, Field)>;
/// For each kind of command, the values other than zero that each field has had.
type Record = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

fn main() -> Result<(), Box<dyn Error>> {
    let files: Vec<_> = std::env::args().skip(1).map(read_to_string).collect::<Result<_, _>>()?;
    let [header, stock, ours] = &files[..] else { return Err("it takes three files".into()) };
    let sent: BTreeSet<_> = commands(ours).map(|(name, _)| name).collect();
    let stock = record(header, commands(stock).filter(|(name, _)| sent.contains(name)))?;
    let ours = record(header, commands(ours))?;
    for (kind, ours) in &ours {
        let Some(stock) = stock.get(kind) else {
            println!("ours {kind} all");
            continue;
        };
        for name in stock.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
            let who = match (stock.get(name), ours.get(name)) {
                (None, _) => "ours",
                (_, None) => "stock",
                _ => "both",
            };
            let [stock, ours] = [stock, ours].map(|fields| {
                let values = fields.get(name).into_iter().flatten();
                values.take(4).map(String::as_str).collect::<Vec<_>>().join(",")
            });
            println!("{who} {kind} {name} stock={stock} ours={ours}");
        }
    }
    Ok(())
}

/// The name of each command in a log, and its bytes in hexadecimal.
fn commands(log: &str) -> impl Iterator<Item = (&str, &str)> {
    log.lines().filter_map(|line| line.strip_prefix("tagwire: command ")?.split_once(' '))
}

fn record<'a>(
    header: &str,
    commands: impl Iterator<Item = (&'a str, &'a str)>,
) -> Result<Record, Box<dyn Error>> {
    let (mut record, mut layouts) = (Record::new(), BTreeMap::new());
    for (name, bytes) in commands {
        let bytes = hex::decode(bytes)?;
        let fields = layouts.entry(name).or_insert_with(|| {
            let layout = match name.strip_prefix('2').and_then(|rest| rest.strip_suffix("_QP")) {
                Some(state) => format!("qp_2{state}_in"),
                None => format!("{}_in", name.replace("_REG", "_REGISTER")),
            };
            flatten(header, &layout.to_lowercase()).map(|(fields, _)| fields)
        });
        let fields = fields.as_ref().ok_or(format!("the header has no layout for {name}"))?;
        let mut kind = name.to_owned();
        let mut set = Vec::new();
        for (path, field) in fields {
            let value = match field.width {
                ..=64 => format!("{:x}", field.get(&bytes)),
                _ => hex::encode(field.of(&bytes)),
            };
            let (leaf, value) =
                (path.rsplit('.').next().unwrap_or(path), value.trim_start_matches('0'));
            match value {
                "" => {}
                _ if KINDS.contains(&leaf) => kind += &format!(",{leaf}={value}"),
                _ => set.push((path.clone(), value.to_owned())),
            }
        }
        let values = record.entry(kind).or_default();
        set.into_iter().for_each(|(path, value)| _ = values.entry(path).or_default().insert(value));
    }
    Ok(record)
}

/// The innermost fields of `mlx5_ifc_{name}_bits`, and its width. A union is read as its first
/// member, and an array of no fixed length as its first element.
fn flatten(header: &str, name: &str) -> Option<(Fields, usize)> {
    let (before, rest) = header.split_once(&format!(" mlx5_ifc_{name}_bits {{"))?;
    let body = rest.split_once("\n};")?.0;
    let (mut fields, mut offset, mut end) = (Fields::new(), 0, 0);
    // Within a union, the place where it began and whether it has had a member.
    let mut union = before.ends_with("union").then_some((0, false));
    for line in body.lines().filter_map(|line| line.split("/*").next()) {
        let words: Vec<_> =
            line.split([' ', '\t', ';', '[', ']']).filter(|word| !word.is_empty()).collect();
        let open_ended = line.contains("[]") || line.contains("[0]");
        let (member, (inner, each), counts) = match words[..] {
            ["union", "{"] => {
                union = Some((offset, false));
                continue;
            }
            ["}", ..] => {
                (union, offset) = (None, end);
                continue;
            }
            ["u8", member, ref counts @ ..] => (member, (Fields::new(), 1), counts),
            ["struct" | "union", kind, member, ref counts @ ..] => {
                let kind = kind.strip_prefix("mlx5_ifc_")?.strip_suffix("_bits")?;
                (member, flatten(header, kind)?, counts)
            }
            _ => continue,
        };
        let width =
            counts.iter().try_fold(each, |width, count| Some(width * number(count)?.max(1)))?;
        let here = Field { offset, width };
        if union.is_none_or(|(_, had_member)| !had_member) {
            let nested =
                inner.iter().map(|(path, field)| (format!("{member}.{path}"), field.within(here)));
            fields.extend(nested.chain(inner.is_empty().then(|| (member.to_owned(), here))));
        }
        end = end.max(offset + if open_ended { 0 } else { width });
        union = union.map(|(start, _)| (start, true));
        offset = union.map_or(end, |(start, _)| start);
    }
    Some((fields, end))
}

fn number(text: &str) -> Option<usize> {
    match text.strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
