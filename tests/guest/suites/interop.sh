# shellcheck shell=bash disable=SC2154
# Our driver on vfio-pci at one end, and stock verbs on mlx5_ib at the other.
load_vfio
bind_to vfio-pci "$first"
load_mlx5
eventually test -e /dev/infiniband/uverbs0

meet() { timeout 600 interop "$first" verbs_peer "$(verbs_device "$second")" >/tmp/checked && echo closed; }

passes "both ends connect, and close cleanly" '^closed$' meet
for kind in SEND WRITE READ {unexpected,matched}\ {eager,rendezvous}; do
    for direction in "tagwire to verbs" "verbs to tagwire"; do
        passes "$kind, $direction" "^$kind, $direction: [1-9][0-9]* messages intact$" cat /tmp/checked
    done
done
