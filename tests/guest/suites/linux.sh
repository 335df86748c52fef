# shellcheck shell=bash disable=SC2154
# Linux's drivers on both NICs, with rdma-core's tools and perftest between them.

has_verbs_devices() { verbs_device "$first" && verbs_device "$second"; }
probe() { load_mlx5 && has_verbs_devices; }
unbind_both() { unbind "$first" && unbind "$second" && ! has_verbs_devices; }
probe_again() { bind_to mlx5_core "$first" "$second" && has_verbs_devices; }
describe() { ibv_devinfo -v -d "$(verbs_device "$first")" | tr -s '\t\n ' ' '; }
failed_commands() { dmesg | grep -E 'mlx5.*(cmd_out_err|timeout|leak)' || echo none; }

between_nics() { # PROGRAM ARGUMENT...
    serve_and_call 18515 "$@" -d "$(verbs_device "$first")" -- "$@" -d "$(verbs_device "$second")" 127.0.0.1
}

# The data check reports a bad page, but does not change the exit status.
ping_pong() { # PROGRAM ARGUMENT...
    local output
    output=$(between_nics "$@" --iters 200 --chk 2>&1) || { echo "$output" && return 1; }
    ! grep 'invalid data' <<<"$output" && echo "$output"
}

# Prints the sizes that the client has a result for.
all_sizes() { # PROGRAM
    local output
    output=$(between_nics "$1" --all --iters 8 --CPU-freq 2>&1) || { echo "$output" && return 1; }
    awk '$2 == 8 { print $1 }' <<<"$output" | sort -nu | xargs
}
sizes="^$(for shift in $(seq 23); do echo $((1 << shift)); done | xargs)\$"

passes "mlx5_core and mlx5_ib probe" mlx5_1 probe
passes "ibv_devinfo shows an active port" 'state: PORT_ACTIVE .* port_lid: [1-9].* link_layer: InfiniBand' describe
passes "ibv_devinfo shows the limits of tag matching" \
    'max_rndv_hdr_size: 64 max_num_tags: 127 max_ops: 32768 max_sge: 1 flags: IBV_TM_CAP_RC' describe

passes "ibv_rc_pingpong, polling" '^200 iters' ping_pong ibv_rc_pingpong --size 20000
passes "ibv_rc_pingpong, events" '^200 iters' ping_pong ibv_rc_pingpong --size 20000 --events
passes "ibv_srq_pingpong" '^200 iters' ping_pong ibv_srq_pingpong
passes "ibv_ud_pingpong" '^200 iters' ping_pong ibv_ud_pingpong
passes "ibv_xsrq_pingpong" '^success' between_nics ibv_xsrq_pingpong --num_tests 50
passes "ib_send_bw, 2 B to 8 MiB" "$sizes" all_sizes ib_send_bw
passes "ib_write_bw, 2 B to 8 MiB" "$sizes" all_sizes ib_write_bw
passes "ib_read_bw, 2 B to 8 MiB" "$sizes" all_sizes ib_read_bw
passes "ib_atomic_bw" '^ 8 +100 ' between_nics ib_atomic_bw --iters 100 --CPU-freq

passes "mlx5_core unbinds" '' unbind_both
passes "mlx5_core and mlx5_ib probe again" mlx5_ probe_again
passes "ibv_rc_pingpong, after the second probe" '^200 iters' ping_pong ibv_rc_pingpong
passes "no command of the kernel's failed" '^none$' failed_commands

fails "ibv_uc_pingpong is refused" "Couldn't create QP" ibv_uc_pingpong -d "$(verbs_device "$first")"
passes "the emulator names what it refused" 'not emulated: .* CREATE_QP' cat /media/nic0.log
