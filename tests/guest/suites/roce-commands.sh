# shellcheck shell=bash disable=SC2154
# Like commands.sh, on Ethernet ports. Both drivers are asked for the same addresses and marks.
load_vfio
bind_to vfio-pci "$second"
load_mlx5

in_loopback() { serve_and_call 18515 "$@" -- "$@" 127.0.0.1; }

interface=$(interface_of "$first")
ip link set "$interface" up
ip link add link "$interface" name tagged type vlan id 100
ip address add 10.0.0.1/24 dev tagged
ip link set tagged mtu 1500 up
eventually is_active "$first"
gid=$(eventually gid_index "$first" ffff:0a00)
ip link set "$interface" mtu 9000

passes "stock: a plain shared queue" '^16 iters' in_loopback ibv_srq_pingpong --iters 16 --gid-idx "$gid"
passes "stock: marked READs" '^ 64 +16 ' \
    in_loopback ib_read_bw --size 64 --iters 16 --CPU-freq --gid-index "$gid" --tclass 104 --sl 3
passes "stock: WRITEs" '^ 64 +16 ' in_loopback ib_write_bw --size 64 --iters 16 --CPU-freq --gid-index "$gid"
passes "stock: atomics" '^ 8 +16 ' in_loopback ib_atomic_bw --iters 16 --CPU-freq --gid-index "$gid"
passes "stock: datagrams" '^1 iters' in_loopback ibv_ud_pingpong --iters 1 --gid-idx "$gid"
passes "stock: a memory window" '^Ran 1 test OK$' \
    rdma_core_tests --dev "$(verbs_device "$first")" --gid "$gid" -k test_mw_type1 tests.test_mr
passes "ours: every kind of queue" '' env TAGWIRE_IP=10.0.0.1/24 TAGWIRE_VLAN=100 TAGWIRE_DSCP=26 TAGWIRE_PRIORITY=3 \
    timeout 600 tagwire selftest --device "$second"
