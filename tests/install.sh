#!/usr/bin/env bash
# Installs tagwire from this repository's last commit, and from its packaged
# crates, and runs each from another folder.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
source tests/quick-build.sh
export CARGO_INCREMENTAL=0

try() { # NAME INSTALL_ARGUMENT...
    cargo install --quiet --debug --root "$work/$1" "${@:2}"
    (cd / && "$work/$1/bin/tagwire" exchange --messages 200 --json) | grep '"errors":0'
    # It has no provider, and says in one line how to get that.
    if "$work/$1/bin/tagwire" run true 2>"$work/said"; then exit 1; fi
    [ "$(wc -l <"$work/said")" = 1 ]
    grep -F "make install PREFIX='$work/$1'" "$work/said"
    echo "ok: installed from $1"
}

try git --git "file://$PWD" tagwire-cli

cargo package --quiet --workspace --allow-dirty --no-verify
version=$(cargo pkgid --package tagwire | sed 's/.*@//')
patches=()
for crate in "$CARGO_TARGET_DIR"/package/*-"$version".crate; do
    tar -xmf "$crate" -C "$work"
    name=$(basename "$crate" "-$version.crate")
    # The crates are in no registry yet, so each is told where its siblings lie.
    [ "$name" = tagwire-cli ] || patches+=(--config "patch.crates-io.$name.path='$work/$name-$version'")
done
try packages --path "$work/tagwire-cli-$version" "${patches[@]}"
