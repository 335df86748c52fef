#!/usr/bin/env bash
# Breaks each rule of offload in a copy of the tree, and checks that the
# schedule tests then fail.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r Cargo.* README.md ring matching hal driver emulator endpoint provider cli trials "$copy"
source tests/quick-build.sh
matcher=matching/src/matcher.rs

expect_caught() { # RULE SED_SCRIPT
    sed "$2" $matcher >"$copy/$matcher"
    if cmp -s $matcher "$copy/$matcher"; then
        echo "FAILED: the change that breaks $1 no longer applies to $matcher"
        exit 1
    fi
    cargo test --manifest-path "$copy/Cargo.toml" \
        --package tagwire --lib 5000_schedules >"$copy/log" 2>&1 || true
    # The NIC and software pair wrongly, or both take one receive, which may cost a message.
    local symptoms="the pairing is not the model's|something that its tag list cannot have done|a message is stranded"
    if ! grep -m 1 -oE "$symptoms" "$copy/log"; then
        cat "$copy/log"
        echo "FAILED: no schedule noticed that $1 is broken"
        exit 1
    fi
    echo "ok: the schedules notice that $1 is broken"
}

# Report a count that includes a message before the removal of the receive that it took.
expect_caught "the rule on the unexpected count" \
    's/^        if let Some(slot) = self.in_nic.find(label) {$/& self.submit(ListOp::Sync, nic);/'
expect_caught "the rule on older software receives" \
    's/^        self.in_software.is_shadowed(receive)$/& \&\& false/'
