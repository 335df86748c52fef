#!/usr/bin/env bash
# Follows the tutorial as a user would: in a crate of its own, outside the workspace.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/quick-build.sh
root=$PWD
export TAGWIRE_DEVICE=emu CARGO_INCREMENTAL=0
unset TAGWIRE_SEED

code() { # FENCE
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$root/docs/tutorial.md"
}

work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$work"' EXIT
cargo new --quiet --vcs none "$work/shout"
cd "$work/shout"
# The versions that the workspace has fetched already.
cp "$root/Cargo.lock" .
cargo add --quiet --offline --path "$root/endpoint"
cargo add --quiet --offline anyhow
cargo add --quiet --offline tokio --features macros,rt
code rust >src/main.rs
cargo build --quiet --offline

exec 3< <(exec "$CARGO_TARGET_DIR/debug/shout" 0)
server=$!
read -r -t 60 _ _ name <&3
"$CARGO_TARGET_DIR/debug/shout" "$name" hello | grep -x HELLO

if cargo test --quiet --offline >log 2>&1; then
    echo "the tutorial's test has not found its bug" >&2 && exit 1
fi
grep -A1 '^server failed' log | grep TAGWIRE_SEED || { cat log && exit 1; }
code rust,ignore >fix
sed -i -e '/send_whole(client/{r fix' -e 'd}' src/main.rs
cargo test --quiet --offline
