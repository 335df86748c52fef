# shellcheck shell=bash
# What every suite can use inside the guest. run.sh puts this in front of the suite.
export PATH=/mnt:/usr/sbin:/usr/bin
export first=0000:01:00.0
export second=0000:02:00.0

# A case passes if its command exits with STATUS and prints a line that matches PATTERN.
run_case() { # STATUS NAME PATTERN COMMAND...
    local output status began=$SECONDS
    output=$("${@:4}" 2>&1)
    status=$?
    if [ $status = "$1" ] && grep -qE -- "$3" <<<"$output"; then
        echo "ok: $SUITE: $2 ($((SECONDS - began)) s)"
    else
        echo "FAILED: $SUITE: $2 (status $status, wanted $1 and /$3/)"
        tail -n 60 <<<"$output" | sed 's/^/    /'
    fi
}
passes() { run_case 0 "$@"; }
fails() { run_case 1 "$@"; }

command_not_found_handle() {
    echo "FAILED: $SUITE: no command $1" >&2
    return 127
}

# Retries a command for five minutes, which is ample even on a loaded host.
eventually() { # COMMAND...
    local deadline=$((SECONDS + 300))
    until "$@"; do
        [ $SECONDS -lt $deadline ] || return 1
        sleep 0.2
    done
}

# Loading mlx5_core makes it probe every function that has no driver and no override.
load_mlx5() { modprobe -a mlx5_core mlx5_ib ib_uverbs; }
load_vfio() { modprobe -a vfio-pci vfio_iommu_type1; }

unbind() { # FUNCTION
    local driver=/sys/bus/pci/devices/$1/driver
    [ ! -e "$driver" ] || echo "$1" >"$driver/unbind"
}

bind_to() { # DRIVER FUNCTION...
    local function
    for function in "${@:2}"; do
        unbind "$function"
        echo "$1" >"/sys/bus/pci/devices/$function/driver_override"
        echo "$function" >/sys/bus/pci/drivers_probe
        [ -e "/sys/bus/pci/drivers/$1/$function" ] || return 1
    done
}

# The name, such as mlx5_0, that verbs programs know a function by.
verbs_device() { ls "/sys/bus/pci/devices/$1/infiniband"; }

is_listening() { [ -n "$(ss --listening --tcp --no-header "sport = $1")" ]; }
is_listening_or_gone() { is_listening "$1" || ! kill -0 "$2"; }

# Runs a server, and its client once TCP port PORT is open. Succeeds if both do.
serve_and_call() { # PORT SERVER... -- CLIENT...
    local port=$1 server=() process status
    shift
    while [ "$1" != -- ]; do server+=("$1") && shift; done
    timeout 300 "${server[@]}" &
    process=$!
    eventually is_listening_or_gone "$port" $process
    timeout 300 "${@:2}"
    status=$?
    [ $status = 0 ] || kill $process
    wait $process && return $status
}

# For Linux's drivers on both NICs.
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
all_sizes() { # PROGRAM ARGUMENT...
    local output
    output=$(between_nics "$@" --all --iters 8 --CPU-freq 2>&1) || { echo "$output" && return 1; }
    awk '$2 == 8 { print $1 }' <<<"$output" | sort -nu | xargs
}
export sizes
sizes="^$(for shift in $(seq 23); do echo $((1 << shift)); done | xargs)\$"

interface_of() { ls "/sys/bus/pci/devices/$1/net"; }
mac_of() { cat "/sys/bus/pci/devices/$1"/net/*/address; }
is_active() { grep -q ACTIVE "/sys/bus/pci/devices/$1"/infiniband/*/ports/1/state; }

# The index of the first GID of an Ethernet function that matches PATTERN.
gid_index() { # FUNCTION PATTERN
    grep -l -- "$2" "/sys/bus/pci/devices/$1"/infiniband/*/ports/1/gids/* | sed 's|.*/||' | sort -n | grep -m1 .
}

# Runs rdma-core's tests. The last line counts skips too: `Ran 4 tests OK` if there was none.
rdma_core_tests() { # ARGUMENT...
    local output status
    output=$(cd /opt/rdma-core/tests && timeout 1500 python3 run_tests.py "$@" 2>&1)
    status=$?
    echo "$output"
    sed -nE -e 's/^(Ran [0-9]+ tests?) .*/\1/p' -e '/^(OK|FAILED)/p' <<<"$output" | xargs
    return $status
}

kernel_complaints() { dmesg | grep -E 'WARNING:|BUG:|Oops|DMAR:.*fault' || echo none; }

ip link set lo up
ulimit -l unlimited
echo
