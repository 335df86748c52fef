# shellcheck shell=bash disable=SC2154,SC2016
# The commands for someone with a card, as root and as an ordinary user.
mount -t tmpfs run /run
sibling=0000:02:00.1
devices=/sys/bus/pci/devices

user=(setpriv --reuid nobody --regid nogroup --clear-groups)
as_user() { "${user[@]}" "$@"; }
with_memlock() { (ulimit -l "$1" && "${@:2}"); }

# Runs a command with --json, keeps its status, and prints what FILTER makes of its one object.
json() { # FILTER COMMAND...
    "${@:2}" --json | jq --slurp --compact-output "if length == 1 then .[0] | $1 else error end"
    return "${PIPESTATUS[0]}"
}
complaints='[.findings[] | select(.status != "ok") | "\(.status) \(.check)"] | join(", ")'

# As the kernel has it, not as tagwire reports it.
holder() { # FUNCTION
    echo "$(basename "$(readlink "$devices/$1/driver")")/$(cat "$devices/$1/driver_override")"
}
and_holder() { # FUNCTION COMMAND...
    local output status
    output=$("${@:2}" 2>&1)
    status=$?
    echo "${output//$'\n'/ } => $(holder "$1")"
    return $status
}

# Runs, as root, each cure that the doctor gives for one function.
follow_the_doctor() { # FUNCTION AS_WHOM
    # shellcheck disable=SC2317 # the cures call it
    sudo() { "$@"; }
    eval "$("$2" tagwire doctor "$1" --json | jq -r '.findings[].cure // empty')"
    json "$complaints" "$2" tagwire doctor "$1"
}

by_hand() { as_user tagwire "$@" --dry-run --json | jq -r '.steps[]' | sh -e; }

while_held() { # FILE COMMAND...
    "${@:2}" 3<"$1"
}
while_an_endpoint_is_open() { # COMMAND...
    local status listener
    TAGWIRE_CONNECT_TIMEOUT=0 tagwire exchange --device "$first" --listen 127.0.0.1:0 2>/tmp/listener &
    listener=$!
    eventually grep -q 127.0.0.1 /tmp/listener
    "$@"
    status=$?
    kill $listener 2>/dev/null
    wait $listener
    rm /tmp/listener
    return $status
}
# The kernel logs its request once the unbinding has begun to wait.
force_unbind_and_end_the_process() {
    tagwire unbind "$first" --force &
    eventually sh -c 'dmesg | grep -q "No device request channel"'
    kill "$listener"
    wait $!
}
while_vfio_pci_refuses() { # COMMAND...
    unshare --mount sh -c 'mount --bind /dev/full /sys/bus/pci/drivers/vfio-pci/bind && "$@"' - "$@"
}
without_device_files() { # COMMAND...
    unshare --mount sh -c 'mount -t tmpfs none /dev/vfio && "$@"' - "$@"
}
# By unbind's second write, the function has no driver.
with_signal_half_way() { # SIGNAL COMMAND...
    strace -o /dev/null -e "inject=write:signal=$1:when=2" "${@:2}"
}

passes "the IOMMU has 39 bits" 'Host address width 39$' dmesg
passes "list, with no driver loaded" "^$first +ConnectX-5 +- +[0-9]+ +- +no: it has no driver$" as_user tagwire list
fails "doctor, with no driver loaded" '^"problem modules, problem driver, unknown port_state"$' json "$complaints" tagwire doctor "$first"
echo vfio-pci >"$devices/$first/driver_override"
passes "bind loads VFIO, which then takes the function by itself" 'modprobe vfio-pci.* => vfio-pci/vfio-pci$' and_holder "$first" tagwire bind 1:0.0
passes "unbind restores even a lone override" ' => /vfio-pci$' and_holder "$first" tagwire unbind "$first"
echo >"$devices/$first/driver_override"
passes "the steps of bind --dry-run work in a shell" ' => vfio-pci/vfio-pci$' and_holder "$first" by_hand bind "$first"
passes "so do those of unbind" ' => /\(null\)$' and_holder "$first" by_hand unbind "$first"

load_mlx5
eventually test -e "$devices/$first/infiniband_verbs"
uverbs=/dev/infiniband/$(ls "$devices/$first/infiniband_verbs")
with_kernel=' => mlx5_core/\(null\)$'
passes "list, on mlx5_core" '^\["mlx5_core",false,"it is bound to mlx5_core"\]$' json '.functions[0] | [.driver, .usable, .reason]' as_user tagwire list
fails "doctor reads the port from mlx5_ib" '^"problem driver"$' json "$complaints" as_user tagwire doctor "$first"
fails "selftest leaves mlx5_core alone" "sudo tagwire bind $first.*$with_kernel" and_holder "$first" tagwire selftest "$first"
passes "bind --dry-run, as a user" "would run:.*mlx5_core/unbind.*vfio-pci/bind.*$with_kernel" and_holder "$first" as_user tagwire bind "$first" --dry-run
fails "bind, as a user" "only root.*sudo.*$with_kernel" and_holder "$first" as_user tagwire bind "$first"
fails "bind refuses what a verbs program has open" "has $uverbs open.*--force.*$with_kernel" while_held "$uverbs" and_holder "$first" tagwire bind "$first"
modprobe -a ib_ipoib bonding
interface=$(ls "$devices/$first/net")
ip link set "$interface" up
fails "bind refuses an interface that is up" "$interface is up.*--force.*$with_kernel" and_holder "$first" tagwire bind "$first"
ip link set "$interface" down
ip link add upper type bond mode active-backup
ip link set "$interface" master upper
ip link set "$interface" down
fails "bind refuses an interface under a bond" ": $interface is under upper;.*$with_kernel" and_holder "$first" tagwire bind "$first"
ip link delete upper
ip netns add elsewhere
ip link set "$interface" netns elsewhere
fails "bind refuses an interface that it cannot see" "another network namespace.*$with_kernel" and_holder "$first" tagwire bind "$first"
passes "bind --force takes it" ' => vfio-pci/vfio-pci$' while_held "$uverbs" and_holder "$first" tagwire bind "$first" --force
modprobe -r ib_ipoib
passes "unbind gives it back, even if interrupted" "$with_kernel" and_holder "$first" with_signal_half_way INT tagwire unbind "$first"
fails "a bind that fails half-way is undone" "vfio-pci/bind. failed.*as it was.*$with_kernel" and_holder "$first" while_vfio_pci_refuses tagwire bind "$first"
passes "bind, from mlx5_core" '^\[false,4,"vfio-pci",true\]$' json '[.dry_run, (.steps | length), (.functions[0] | .driver, .usable)]' tagwire bind "$first"
passes "bind again changes nothing" '^\[\]$' json .steps as_user tagwire bind "$first"

passes "list, as root" '^\[true,false\]$' json '[.functions[].usable]' tagwire list
passes "doctor, as root" '^""$' json "$complaints" tagwire doctor "$first"
fails "doctor, for a user who may not open it" '^"problem permissions, unknown port_state"$' json "$complaints" as_user tagwire doctor "$first"
fails "info, for that user" 'may not open /dev/vfio/.*--user' as_user tagwire info "$first"
fails "doctor, in a container" '^"problem permissions, unknown port_state"$' json "$complaints" without_device_files tagwire doctor "$first"
fails "info, in a container" 'missing from /dev.*--device /dev/vfio/[0-9]' without_device_files tagwire info "$first"
echo 1 >/sys/module/vfio_iommu_type1/parameters/dma_entry_limit
fails "info, with too few mappings" 'as many DMA mappings as it may.*dma_entry_limit' tagwire info "$first"
passes "the doctor's cure for that works" '^""$' follow_the_doctor "$first" env
passes "bind --user" "chown 65534 /dev/vfio/" tagwire bind "$first" --user nobody
fails "doctor, with little memory to lock" '^"problem memlock, problem memlock"$' json "$complaints" with_memlock 64 as_user tagwire doctor "$first"
passes "info, as the user" "^\[\"$first\",\"ConnectX-5\",\"ACTIVE\",127\]$" json '[.device, .model, .port_state, .tags]' as_user tagwire info
passes "selftest, as the user, under the usual memlock limit" '^\[0,15\]$' json '[.failed, ([.checks[] | select(.verdict == "passed")] | length)]' with_memlock 8192 as_user tagwire selftest

fails "bind names what shares the group" "$sibling with virtio-pci" tagwire bind "$second" --force
passes "the doctor's cures work" '^""$' follow_the_doctor "$second" as_user
passes "list shows a function that is open" '^\["another process has it open",null\]$' while_an_endpoint_is_open json '[.functions[].reason]' tagwire list
fails "unbind refuses it" 'a process has .* open.*--force.* => vfio-pci/' while_an_endpoint_is_open and_holder "$first" tagwire unbind "$first"
passes "auto passes over it" "^\"$second\"$" while_an_endpoint_is_open json .device tagwire info
passes "exchange, as between two hosts" '"messages":10,.*"errors":0' serve_and_call 7000 \
    "${user[@]}" tagwire exchange --json --messages 10 --device "$first" --listen 7000 -- \
    "${user[@]}" tagwire exchange --json --messages 10 --device "$second" --connect 127.0.0.1:7000
tagwire bind "$first" --user root >/dev/null
passes "auto passes over another user's function" "^\"$second\"$" json .device as_user tagwire info

fails "unbind, as a user" 'only root.* => vfio-pci/' and_holder "$first" as_user tagwire unbind "$first"
passes "unbind --force waits for the process" "$with_kernel" and_holder "$first" while_an_endpoint_is_open force_unbind_and_end_the_process
passes "unbind both, of which one is back already" '^\["mlx5_core","mlx5_core"\]$' json '[.functions[].driver]' tagwire unbind "$first" "$second"
passes "stock verbs have the port again" 'PORT_ACTIVE' ibv_devinfo -d "$(verbs_device "$first")"
passes "no note is left" '^0$' sh -c 'ls /run/tagwire | wc -l'
