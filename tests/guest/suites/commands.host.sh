# shellcheck shell=bash disable=SC2034,SC2154
emulator_log=trace
# selftest overflows listed buffers on purpose.
expected_breaches='the buffer is shorter than the message'

# The files hold the reasons for differences.
compare_commands() { # FILE...
    cargo run --quiet --package tagwire-ring --example commands -- \
        <(cat "$root"/usr/src/linux/include/linux/mlx5/mlx5_ifc*.h) "$results"/nic{0,1}.log >"$results/fields" || return
    ! awk '$1 != "both" { print $1, $2, $3 }' "$results/fields" |
        grep -vxE -f <(grep --no-filename '^[^#]' "$@")
}

differences_are_explained() {
    compare_commands "$here/suites/commands.txt" || return
    grep -q '^both CREATE_XRQ ' "$results/fields" && grep -q '^both CREATE_QP qpc.offload_type ' "$results/fields" || return
    echo "$(grep -c ^both "$results/fields") fields are set by both drivers"
}

after_guest() { verdict "each field that only one driver sets is explained" differences_are_explained; }
