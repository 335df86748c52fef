# shellcheck shell=bash disable=SC2154
# UCX's own mlx5 driver, rc_mlx5, with its tag offload on.
load_mlx5

export UCX_TLS=rc_x,self UCX_RC_MLX5_TM_ENABLE=y UCX_RNDV_THRESH=16k
# Each page that UCX registers is a message to the emulator, so its pools are kept small.
export UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=64 UCX_RC_MLX5_TM_SEG_SIZE=8k
export UCX_MODULES=ib,mlx5 UCX_VFS_ENABLE=n

# Runs a command, and adds up what the emulators say of the tag lists that it used.
with_tally() { # COMMAND...
    local before
    before=$(tally)
    "$@" || return
    echo "$before $(tally)" | awk '{ print $4 - $1, "matches,", $5 - $2, "stale appends,", $6 - $3, "removals" }'
}
tally() { awk '$2 == "XRQ" { a += $4; b += $6; c += $9 } END { print a + 0, b + 0, c + 0 }' /media/nic?.log; }

# Without a terminal to read from, ucx_perftest takes itself for an MPI program.
perftest() { # ARGUMENT...
    # shellcheck disable=SC2016 # the inner shell expands it
    local run=(sh -c 'UCX_NET_DEVICES=$0:1 exec ucx_perftest "$@" </dev/ptmx')
    serve_and_call 13337 "${run[@]}" mlx5_0 -- "${run[@]}" mlx5_1 127.0.0.1 -n 50 -w 2 "$@"
}

two_ranks() { # PROGRAM
    # shellcheck disable=SC2016 # each rank's shell expands it
    HOME=/tmp timeout 600 mpirun --allow-run-as-root -n 2 -H localhost:2 --bind-to none --mca pml ucx --mca btl self \
        sh -c 'UCX_NET_DEVICES=mlx5_$OMPI_COMM_WORLD_RANK:1 exec "$0"' "$1" </dev/null
}

some='[1-9][0-9]*'
passes "ucx_perftest tag_lat, eager, matched by the NIC" "^$some matches" with_tally perftest -t tag_lat -s 2048
passes "ucx_perftest tag_lat, rendezvous, matched by the NIC" "^$some matches" with_tally perftest -t tag_lat -s 262144
passes "ucx_perftest tag_bw" '^Final: +1000 ' perftest -t tag_bw -s 2048 -n 1000
passes "Open MPI over UCX, racing appends with arrivals" "^$some matches, $some stale appends, $some removals" \
    with_tally two_ranks append_race
