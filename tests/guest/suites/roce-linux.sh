# shellcheck shell=bash disable=SC2154
# Linux's drivers on two Ethernet ports, with rdma-core's tools and tests, and perftest.

link_local_of() { ip -j -6 address show "$(interface_of "$1")" | jq -r '.[0].addr_info[0].local'; }

# No ARP or neighbour discovery reaches a port, so each is told the other's MAC.
introduce() { # FUNCTION OTHER OTHERS_IPV4
    local address
    for address in "$3" "$(link_local_of "$2")"; do
        ip neighbour replace "$address" lladdr "$(mac_of "$2")" dev "$(interface_of "$1")" || return
    done
}

bring_up() { # FUNCTION IPV4
    ip address add "$2/24" dev "$(interface_of "$1")" && ip link set "$(interface_of "$1")" up &&
        eventually is_active "$1" && eventually gid_index "$1" ffff:0a00 && eventually has_link_local "$1"
}
has_link_local() { ip -6 address show "$(interface_of "$1")" -tentative | grep -q fe80; }

connect() {
    bring_up "$first" 10.0.0.1 && bring_up "$second" 10.0.0.2 &&
        introduce "$first" "$second" 10.0.0.2 && introduce "$second" "$first" 10.0.0.1
}
set_mtu() { ip link set "$(interface_of "$first")" mtu "$1" && ip link set "$(interface_of "$second")" mtu "$1" && describe; }

passes "mlx5_core, its Ethernet driver and mlx5_ib probe" mlx5_1 probe
passes "the port is down with its interface" 'state: PORT_DOWN .* link_layer: Ethernet' describe
passes "the interfaces come up" '' connect
passes "ibv_devinfo shows an active port" 'state: PORT_ACTIVE .* active_mtu: 1024 .*::ffff:10.0.0.1, RoCE v2' describe

for kind in link-local:^fe80 IPv4:ffff:0a00; do
    gid=$(gid_index "$first" "${kind#*:}") kind=${kind%%:*}
    passes "ibv_rc_pingpong, $kind" '^200 iters' ping_pong ibv_rc_pingpong --size 20000 --gid-idx "$gid"
    passes "ibv_ud_pingpong, $kind" '^200 iters' ping_pong ibv_ud_pingpong --gid-idx "$gid"
    passes "rdma-core's RC and UD tests, $kind" '^Ran 18 tests OK$' rdma_core_tests --dev mlx5_0 --gid "$gid" \
        -k ex_ud_ -k ex_rc_send -k ex_rc_rdma -k rc_atomic_cmp -k rc_atomic_fetch -k traffic_cq_ex -k _ah \
        tests.test_qpex tests.test_cqex tests.test_addr
done
passes "jumbo frames give the largest path MTU" 'active_mtu: 4096' set_mtu 9000
for program in ib_send_bw ib_write_bw ib_read_bw; do
    passes "$program, 2 B to 8 MiB" "$sizes" all_sizes $program --gid-index "$gid"
done

passes "mlx5_core unbinds" '' unbind_both
passes "no command of the kernel's failed" '^none$' failed_commands
