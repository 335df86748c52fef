# shellcheck shell=bash disable=SC2154
cargo build --quiet --example remapping
cp "${CARGO_TARGET_DIR:-$here/../../target}/debug/examples/remapping" "$programs/"
