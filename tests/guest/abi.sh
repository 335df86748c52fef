#!/usr/bin/env bash
# Compares every layout and code of tagwire-ring with the headers in the guest's
# root folder, which is the argument. Prints the differences, and fails on any.
set -euo pipefail

root=$1
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

ours() { cargo run --quiet --package tagwire-ring --example abi -- "$1"; }
ours questions >"$work/questions.h"
ours answers >"$work/ours"

# These sources compile only inside their own projects, so each definition is lifted out by name.
sources=("$root"/usr/include/infiniband/{verbs,mlx5dv,tm_types}.h
    "$root"/usr/src/linux/include/linux/mlx5/*.h "$root"/usr/src/rdma-core/{*.h,cq.c})
{
    for name in $(sed -n 's/^CODE(\(.*\))$/\1/p' "$work/questions.h") MLX5_NIC_IFC_OFFSET; do
        grep -hE "^\s*($name\s*=|#define\s+$name\s)" "${sources[@]}" |
            sed -nE "1s/.*${name}[[:space:]=]*([^,/]*).*/#define THEIR_$name (\1)/p"
    done
    sed -n '/^struct mlx5_wqe_xrc_seg {/,/^}/p' "$root/usr/src/rdma-core/wqe.h"
    sed -nE '/^struct (health_buffer|mlx5_init_seg) \{/,/^\}/p' "$root/usr/src/linux/include/linux/mlx5/device.h"
    echo '#define __packed __attribute__((packed))'
    echo '#define cpu_to_be16(value) (value)'
    grep -E '^#define IB_SMP_(DATA_SIZE|MAX_PATH_HOPS|ATTR_)' "$root/usr/src/linux/include/ib_smi.h"
    sed -nE '/^struct ib_(smp|port_info|node_info) \{/,/^\}/p' "$root/usr/src/linux/include/ib_smi.h"
} >"$work/extracted.h"

mkdir "$work/include"
ln -s "$root/usr/include/"{infiniband,rdma} "$work/include/"
gcc -o "$work/theirs" -I "$work" -isystem "$work/include" -idirafter "$root/usr/src/linux/include" "$here/abi.c"
"$work/theirs" | diff --label ours --label theirs --unified=0 "$work/ours" -
echo "$(wc -l <"$work/ours") sizes, fields, codes and descriptors agree"
