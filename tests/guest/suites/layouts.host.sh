# shellcheck shell=bash disable=SC2154
verdict "ring/ agrees with Linux's and rdma-core's headers" "$here/abi.sh" "$root"
