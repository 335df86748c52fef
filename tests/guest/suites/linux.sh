# shellcheck shell=bash disable=SC2154
# Linux's drivers on both NICs, with rdma-core's tools and perftest between them.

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
passes "ib_atomic_lat, fetch-and-add" '^ 8 +100 ' between_nics ib_atomic_lat --iters 100 --CPU-freq
passes "ib_atomic_lat, compare-and-swap" '^ 8 +100 ' \
    between_nics ib_atomic_lat --atomic_type CMP_AND_SWAP --iters 100 --CPU-freq

passes "mlx5_core unbinds" '' unbind_both
passes "mlx5_core and mlx5_ib probe again" mlx5_ probe_again
passes "ibv_rc_pingpong, after the second probe" '^200 iters' ping_pong ibv_rc_pingpong
passes "no command of the kernel's failed" '^none$' failed_commands

fails "ibv_uc_pingpong is refused" "Couldn't create QP" ibv_uc_pingpong -d "$(verbs_device "$first")"
passes "the emulator names what it refused" 'not emulated: .* CREATE_QP' cat /media/nic0.log
