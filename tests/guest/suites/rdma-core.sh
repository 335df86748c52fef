# shellcheck shell=bash disable=SC2154
# rdma-core's own tests: on the kernel's driver, and on its own driver over VFIO.

load_vfio
bind_to vfio-pci "$second"
load_mlx5

passes "test_tag_matching" '^Ran 4 tests OK$' rdma_core_tests --dev mlx5_0 tests.test_tag_matching
passes "test_mlx5_vfio, RC traffic" '^Ran 1 test OK$' rdma_core_tests --pci-dev "$second" -k send_imm_traffic tests.test_mlx5_vfio
passes "test_mlx5_mkey, keys that list ranges of others" '^Ran 3 tests OK$' \
    rdma_core_tests --dev mlx5_0 -k '*.test_mkey_list*' tests.test_mlx5_mkey
passes "test_mr, memory windows of type 1" '^Ran 2 tests OK$' rdma_core_tests --dev mlx5_0 -k _mw_type1 tests.test_mr
passes "test_atomic" '^Ran 9 tests OK$' rdma_core_tests --dev mlx5_0 tests.test_atomic
