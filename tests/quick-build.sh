# shellcheck shell=bash
# For scripts that build copies of the crates. Speed is not in question there, and optimised builds
# would take minutes. They share one folder, so that each dependency is built once.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")/quick
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
