# shellcheck shell=bash disable=SC2154
# Has Linux with libmlx5, on the first NIC, and our driver, on the second, each set up every
# kind of queue. The emulators record the commands, and commands.host.sh compares them.
load_vfio
bind_to vfio-pci "$second"
load_mlx5

in_loopback() { serve_and_call 18515 "$@" -- "$@" 127.0.0.1; }

passes "stock: tag lists" '^Ran 4 tests OK$' rdma_core_tests --dev mlx5_0 tests.test_tag_matching
passes "stock: a plain shared queue" '^16 iters' in_loopback ibv_srq_pingpong --iters 16
passes "stock: many READs at once" '^ 64 +16 ' in_loopback ib_read_bw --size 64 --iters 16 --CPU-freq
passes "stock: atomics" '^ 8 +16 ' in_loopback ib_atomic_bw --iters 16 --CPU-freq
passes "stock: datagrams" '^1 iters' in_loopback ibv_ud_pingpong --iters 1
passes "stock: a memory window" '^Ran 1 test OK$' rdma_core_tests --dev mlx5_0 -k test_mw_type1 tests.test_mr
passes "ours: every kind of queue" '' timeout 600 tagwire selftest --device "$second"
