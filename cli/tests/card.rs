//! The commands for a card, as far as they go without one. None of this binds anything.

use std::process::Command;

use serde_json::{Value, json};

/// Whether the program succeeded, and its one JSON object.
fn tagwire(device: &str, arguments: &str) -> (bool, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tagwire"));
    command.args(arguments.split_whitespace()).arg("--json");
    let output = command.env_clear().env("TAGWIRE_DEVICE", device).output().unwrap();
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn info_follows_the_argument_the_flag_or_the_variable() {
    for (variable, arguments, tags) in [
        (" EMU ", "info", 127),
        ("emu:tags=0", "info", 0),
        ("nonsense", "info emu:tags=7", 7),
        ("emu", "info --device emu:tags=15", 15),
    ] {
        let (succeeded, info) = tagwire(variable, arguments);
        assert!(succeeded, "{info}");
        let facts = ["tags", "tag_matching", "port_state", "mtu"].map(|key| info[key].clone());
        assert_eq!(facts, [json!(tags), json!(tags > 0), json!("ACTIVE"), json!(4096)]);
    }
}

#[test]
fn selftest_skips_only_what_the_list_is_too_short_for() {
    for (device, skipped) in [("emu", 1), ("emu:tags=1", 2), ("emu:tags=0", 10)] {
        let (succeeded, result) = tagwire(device, "selftest");
        assert!(succeeded && result["failed"] == 0, "{result}");
        let checks = result["checks"].as_array().unwrap();
        let count = checks.iter().filter(|check| check["verdict"] == "skipped").count();
        assert_eq!((checks.len(), count), (21, skipped), "{result}");
        let offloaded = checks.iter().find(|check| check["name"] == "traffic_offloaded").unwrap();
        let none_matched = offloaded["observed"].as_str().unwrap().contains(" 0 of them");
        assert_eq!(none_matched, device == "emu:tags=0", "{offloaded}");
    }
}

#[test]
fn selftest_passes_on_ethernet_alone_and_between_two_ports() {
    for (arguments, way) in [("", "to itself"), ("--peer-device emu:link=eth", "to the other port")]
    {
        let (succeeded, result) = tagwire("emu:link=ethernet", &format!("selftest {arguments}"));
        assert!(succeeded && result["link_type"] == "Ethernet", "{result}");
        let checks = result["checks"].as_array().unwrap().iter();
        let observed = checks.map(|check| check["observed"].as_str().unwrap());
        assert_eq!(observed.filter(|text| text.contains(way)).count(), 4, "{result}");
    }
}

#[test]
fn list_succeeds_with_or_without_a_card() {
    let (succeeded, result) = tagwire("emu", "list");
    assert!(succeeded && result["functions"].is_array(), "{result}");
}

#[test]
fn bad_input_names_the_cause_and_the_remedy() {
    let absent = ["no PCI device ffff:ff:1f.7", "tagwire list"];
    for (arguments, parts) in [
        ("bind --dry-run FFFF:ff:1f.7", absent),
        ("unbind --dry-run ffff:ff:1f.7", absent),
        ("doctor ffff:ff:1f.7", absent),
        ("info ffff:ff:1f.7", absent),
        ("selftest --device ffff:ff:1f.7", absent),
        ("bind --dry-run mlx5_0", ["mlx5_0", "a PCI address"]),
        ("bind --dry-run", ["required", "<ADDR>"]),
        ("bind --dry-run ffff:ff:1f.7 --user no:body", ["no such user", "login name"]),
        ("bind --dry-run ffff:ff:1f.7 --user 4294967295", ["no such user", "user ID"]),
        ("selftest emu --peer-device emu", ["only for Ethernet", "leave it out"]),
        ("selftest emu --peer-device ffff:ff:1f.7", ["--peer-device", "an emulator for one"]),
        ("info", ["TAGWIRE_DEVICE", "emu:tags=N"]),
    ] {
        let (succeeded, result) = tagwire("nonsense", arguments);
        let message = result["error"].as_str().unwrap();
        assert!(!succeeded && parts.iter().all(|part| message.contains(part)), "{message}");
    }
}
