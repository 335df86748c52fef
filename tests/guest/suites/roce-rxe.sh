# shellcheck shell=bash disable=SC2154
# Stock programs between Linux's Soft-RoCE and an emulated NIC, whose UDP socket is on the host.

emulated_ip=10.78.0.1 soft_ip=10.78.0.2
on_emulated() { ip netns exec emulated "$@"; }

start_soft_roce() {
    modprobe -a virtio_net rdma_rxe && ip address add $soft_ip/24 dev eth0 && ip link set eth0 up &&
        rdma link add rxe0 type rxe netdev eth0
}

# In one namespace the guest would take each end's address for its own, and loop the packets back.
# The programs swap their addresses over a veth pair.
start_emulated() {
    local interface
    load_mlx5 && interface=$(interface_of "$first") && mount -t tmpfs run /run && ip netns add emulated &&
        ip link set "$interface" netns emulated &&
        on_emulated ip address add $emulated_ip/24 dev "$interface" && on_emulated ip link set "$interface" up &&
        on_emulated ip neighbour replace $soft_ip lladdr "$(cat /sys/class/net/eth0/address)" dev "$interface" &&
        ip link add side type veth peer name side netns emulated &&
        ip address add 10.79.0.2/24 dev side && ip link set side up &&
        on_emulated ip address add 10.79.0.1/24 dev side && on_emulated ip link set side up &&
        eventually is_active "$first" && eventually ipv4_gid on_emulated mlx5_0
}

ipv4_gid() { "$1" sh -c "grep -l ffff:0a4e /sys/class/infiniband/$2/ports/1/gids/*" | sed 's|.*/||' | sort -n | tail -n 1 | grep .; }

# The client is the requester. The flag for the GID comes last.
between() { # CLIENT PROGRAM ARGUMENT... GID_FLAG
    local soft=("${@:2}" "$(ipv4_gid env rxe0)" -d rxe0)
    local emulated=(ip netns exec emulated "${@:2}" "$(ipv4_gid on_emulated mlx5_0)" -d mlx5_0)
    if [ "$1" = emulated ]; then
        serve_and_call 18515 "${soft[@]}" -- "${emulated[@]}" 10.79.0.2
    else
        # shellcheck disable=SC2317 # serve_and_call calls it
        is_listening() { [ -n "$(on_emulated ss --listening --tcp --no-header "sport = $1")" ]; }
        serve_and_call 18515 "${emulated[@]}" -- "${soft[@]}" 10.79.0.1
    fi
}

checked_ping_pong() { # CLIENT ITERATIONS
    local output
    output=$(between "$1" ibv_rc_pingpong --size 20000 --iters "$2" --chk --gid-idx 2>&1) || { echo "$output" && return 1; }
    ! grep 'invalid data' <<<"$output" && echo "$output"
}

trade() { # CONDITIONS
    local client program
    for client in emulated soft; do
        passes "ibv_rc_pingpong from the $client end, $1" '^100 iters' checked_ping_pong $client 100
        # Soft-RoCE would otherwise ask for more READs at once than a ConnectX serves.
        for program in ib_send_bw ib_write_bw 'ib_read_bw --outs 16'; do
            # shellcheck disable=SC2086 # a program and its flag
            passes "${program%% *} from the $client end, $1" '^ 100000 +20 ' \
                between $client $program --size 100000 --iters 20 --CPU-freq --gid-index
        done
        passes "ib_atomic_bw from the $client end, $1" '^ 8 +500 ' \
            between $client ib_atomic_bw --outs 16 --iters 500 --CPU-freq --gid-index
    done
}

# A filter that dropped outgoing packets would tell their sender, as no wire does.
lose_packets() {
    tc qdisc add dev eth0 root netem loss 1% && tc qdisc add dev eth0 ingress &&
        tc filter add dev eth0 ingress protocol ip matchall action pass random netrand drop 100
}
dropped() { tc -s qdisc show dev eth0 "$1"; }

passes "Soft-RoCE starts" '' start_soft_roce
passes "Linux's drivers start on the emulated NIC" '' start_emulated
passes "ibv_ud_pingpong" '^100 iters' between emulated ibv_ud_pingpong --iters 100 --gid-idx
trade "without loss"
passes "the guest loses a packet in a hundred, each way" '' lose_packets
trade "with loss"
for way in ingress root; do passes "packets were lost at the $way" 'dropped [1-9][0-9]+' dropped $way; done
