# shellcheck shell=bash disable=SC2154
# The mapping cache on the kernel's VFIO, where a mapping keeps the pages that it has pinned.
load_vfio
bind_to vfio-pci "$first" "$second"
chown 1000 /dev/vfio/[0-9]*

as_user() ( # COMMAND...
    set -o pipefail
    timeout 600 setpriv --reuid 1000 --regid 1000 --clear-groups "$@" 2>&1 | tee /tmp/remapping.log
)

passes "pages are replaced by every call, across a fork, and by racing threads" '^no stale page' as_user remapping "$first" "$second"
passes "a buffer that is used again is not mapped again" 'kept: 100% without a copy, 9.% from' cat /tmp/remapping.log
passes "it gives way when another function is refused locked memory" 'gave way' cat /tmp/remapping.log
grep 'without a copy' /tmp/remapping.log
