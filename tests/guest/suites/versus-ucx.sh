# shellcheck shell=bash disable=SC2154
# What a message costs UCX's rc_mlx5 and our driver, on the same two NICs.
export UCX_TLS=rc_x UCX_MODULES=ib,mlx5 UCX_VFS_ENABLE=n
# Each page that UCX registers is a message to the emulator, so its pools are kept small.
export UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=64 UCX_RC_MLX5_TM_SEG_SIZE=8k
# A string instruction would count once for each byte that it copies.
export GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x10000000

count() { # STACK
    for offload in off on; do
        timeout 900 speed workload guest "$1" $offload >/tmp/counts 2>&1
        passes "$1, offload $offload" '^stack=.* bytes=1048576 order=unexpected' cat /tmp/counts
        cat /tmp/counts
    done
}

load_mlx5
count ucx
load_vfio
bind_to vfio-pci "$first" "$second"
count tagwire
