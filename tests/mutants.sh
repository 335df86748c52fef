#!/usr/bin/env bash
# Breaks each rule of offload in a copy of the tree, and checks that the
# schedule tests then find a wrong pairing.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r Cargo.* README.md ring matching hal driver emulator endpoint cli "$copy"
matcher=matching/src/matcher.rs

expect_caught() { # RULE SED_SCRIPT
    sed "$2" $matcher >"$copy/$matcher"
    if cmp -s $matcher "$copy/$matcher"; then
        echo "FAILED: the change that breaks $1 no longer applies to $matcher"
        exit 1
    fi
    cargo test --manifest-path "$copy/Cargo.toml" --target-dir target/mutants \
        --package tagwire --lib 5000_schedules >"$copy/log" 2>&1 || true
    if ! grep -m 1 -E "^seed [0-9]+: the pairing is not the model's" "$copy/log"; then
        cat "$copy/log"
        echo "FAILED: no schedule noticed that $1 is broken"
        exit 1
    fi
    echo "ok: the schedules notice that $1 is broken"
}

# Tell the NIC of one more unexpected message than has been dealt with.
expect_caught "the rule on the unexpected count" \
    's/nic.submit(op, self.handled)/nic.submit(op, self.handled.wrapping_add(1))/'
expect_caught "the rule on older software receives" \
    's/^        self.in_software.is_shadowed(receive)$/& \&\& false/'
