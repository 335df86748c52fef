# shellcheck shell=bash disable=SC2154
# All of rdma-core's tests that use the kernel's driver. It runs only on request.
load_vfio
bind_to vfio-pci "$second"
load_mlx5
echo 16 >/proc/sys/vm/nr_hugepages

rdma_core_tests --dev mlx5_0 --verbose >/media/survey.log

# Each test is named, and then has its outcome at the end of a line.
by_module() {
    awk '/^(=====|-----)/ { exit }
        match($0, /\(tests\.test_[a-z0-9_]+\./) { module = substr($0, RSTART + 12, RLENGTH - 13); seen[module] }
        /(^|\.\.\. )ok$/ { passed[module]++ }
        /(^|\.\.\. )skipped / { skipped[module]++ }
        /(^|\.\.\. )(ERROR|FAIL)$/ { failed[module]++ }
        END { for (module in seen) printf "%s %d %d %d\n", module, passed[module], skipped[module], failed[module] }
    ' /media/survey.log | sort
}

# These use UC queue pairs, signed or interleaved keys, or the NIC's clock without asking whether
# there are any. Linux offers windows of type 2 wherever there are those of type 1.
other_failures() {
    grep -E '^(ERROR|FAIL): ' /media/survey.log | grep -vE '_uc_qp|test_mlx5_(mkey|timestamp)|_mw_type2|_bind_mw' || echo none
}

echo "module passed skipped failed"
by_module
passes "rdma-core's tests ran" '^Ran [0-9]{3} tests' tail -n 1 /media/survey.log
passes "none failed in a feature that the NIC has" '^none$' other_failures
