#!/usr/bin/env bash
# Builds and runs an example as a user would: in a crate of its own, outside the workspace.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")/outside
export CARGO_TARGET_DIR

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cargo new --quiet --vcs none "$work/runtime"
cd "$work/runtime"
# The versions that the workspace has fetched already.
cp "$root/Cargo.lock" .
cp "$root/endpoint/examples/all_reduce.rs" src/main.rs
cargo add --quiet --offline --path "$root/endpoint"
TAGWIRE_DEVICE=emu cargo run --quiet --offline | grep 'rank 3 has the sum 1111'
