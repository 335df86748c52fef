# shellcheck shell=bash disable=SC2154
# rdma-core's own tests: on the kernel's driver, and on its own driver over VFIO.

# Prints one line, which counts skips too: `Ran 4 tests OK` if there was none.
run_tests() { # ARGUMENT...
    local output status
    output=$(cd /opt/rdma-core/tests && timeout 900 python3 run_tests.py "$@" 2>&1)
    status=$?
    echo "$output"
    sed -nE -e 's/^(Ran [0-9]+ tests?) .*/\1/p' -e '/^(OK|FAILED)/p' <<<"$output" | xargs
    return $status
}

load_vfio
bind_to vfio-pci "$second"
load_mlx5

passes "test_tag_matching" '^Ran 4 tests OK$' run_tests --dev mlx5_0 tests.test_tag_matching
passes "test_mlx5_vfio, RC traffic" '^Ran 1 test OK$' run_tests --pci-dev "$second" -k send_imm_traffic tests.test_mlx5_vfio
