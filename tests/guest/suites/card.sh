# shellcheck shell=bash disable=SC2154,SC2016
# The commands for someone with a card, as root and as an ordinary user.
mount -t tmpfs run /run
sibling=0000:02:00.1
devices=/sys/bus/pci/devices

as_user() { setpriv --reuid nobody --regid nogroup --clear-groups "$@"; }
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

# Runs, as root, each cure that the doctor gives the user for one function.
follow_the_doctor() { # FUNCTION
    # shellcheck disable=SC2317 # the cures call it
    sudo() { "$@"; }
    eval "$(as_user tagwire doctor "$1" --json | jq -r '.findings[].cure // empty')"
    json "$complaints" as_user tagwire doctor "$1"
}

while_held() { # FILE COMMAND...
    "${@:2}" 3<"$1"
}
while_an_endpoint_is_open() { # COMMAND...
    local status
    TAGWIRE_CONNECT_TIMEOUT=0 tagwire exchange --device "$first" --listen 127.0.0.1:0 2>/tmp/listener &
    eventually grep -q 127.0.0.1 /tmp/listener
    "$@"
    status=$?
    kill $! && wait $!
    rm /tmp/listener
    return $status
}
while_vfio_pci_refuses() { # COMMAND...
    unshare --mount sh -c 'mount --bind /dev/full /sys/bus/pci/drivers/vfio-pci/bind && "$@"' - "$@"
}

passes "list, with no driver loaded" "^$first +ConnectX-5 +- +[0-9]+ +- +no: it has no driver$" as_user tagwire list
fails "doctor, with no driver loaded" '^"problem modules, problem driver, unknown port_state"$' json "$complaints" tagwire doctor "$first"
echo vfio-pci >"$devices/$first/driver_override"
passes "bind loads VFIO, which then takes the function by itself" 'modprobe vfio-pci.* => vfio-pci/vfio-pci$' and_holder "$first" tagwire bind 1:0.0
passes "list, as root" '^\[true,false\]$' json '[.functions[].usable]' tagwire list
passes "doctor, as root" '^""$' json "$complaints" tagwire doctor "$first"
fails "doctor, for a user who may not open it" '^"problem permissions, unknown port_state"$' json "$complaints" as_user tagwire doctor "$first"
fails "info, for that user" 'may not open /dev/vfio/.*--user' as_user tagwire info "$first"
passes "bind --user" "chown 65534 /dev/vfio/" tagwire bind "$first" --user nobody
fails "doctor, with little memory to lock" '^"problem memlock, problem memlock"$' json "$complaints" with_memlock 64 as_user tagwire doctor "$first"
passes "info, as the user" "^\[\"$first\",\"ConnectX-5\",\"ACTIVE\",127\]$" json '[.device, .model, .port_state, .tags]' as_user tagwire info
passes "selftest, as the user" '^\[0,8\]$' json '[.failed, ([.checks[] | select(.verdict == "passed")] | length)]' as_user tagwire selftest

fails "bind names what shares the group" "$sibling with virtio-pci" tagwire bind "$second" --force
passes "the doctor's cures work" '^""$' follow_the_doctor "$second"
passes "list shows a function that is open" '^\["another process has it open",null\]$' while_an_endpoint_is_open json '[.functions[].reason]' tagwire list
fails "unbind refuses it" 'a process has .* open.*--force.* => vfio-pci/' while_an_endpoint_is_open and_holder "$first" tagwire unbind "$first"
passes "auto passes over it" "^\"$second\"$" while_an_endpoint_is_open json .device tagwire info
