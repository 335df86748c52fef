#!/bin/bash
# What runs inside the guest. Each line that begins with `passes` or `fails` is a case.
export PATH=/mnt:/usr/sbin:/usr/bin
first=0000:01:00.0
second=0000:02:00.0
both=(--device "$first" --peer-device "$second")

run_case() { # STATUS NAME PATTERN COMMAND...
    local output
    output=$("${@:4}" 2>&1)
    if [ $? = "$1" ] && grep -qE -- "$3" <<<"$output"; then echo "ok: guest: $2"; else echo "FAILED: guest: $2"; fi
    echo "    ${output##*$'\n'}"
}
passes() { run_case 0 "$@"; }
fails() { run_case 1 "$@"; }

exchange() { timeout 300 tagwire exchange --json "$@"; }
exchange_as_user() { # MEMLOCK_KIB ARGUMENT...
    (ulimit -l "$1" && timeout 300 setpriv --reuid 1000 --regid 1000 --clear-groups tagwire exchange --json "${@:2}")
}
kernel_complaints() { dmesg | grep -E 'WARNING:|BUG:|DMAR:.*fault' || echo none; }

matched_by_both='"matched_hardware":[1-9][0-9]*,"matched_software":[1-9].*"errors":0'

echo
fails "vfio-pci is not loaded" 'not loaded.*modprobe vfio-pci' exchange "${both[@]}"
modprobe -a vfio-pci vfio_iommu_type1
fails "the function is not bound" 'not to vfio-pci.*driver_override' exchange "${both[@]}"
fails "the function is no ConnectX" 'not a ConnectX.*lspci' exchange --device 00:00.0
for function in $first $second; do
    echo vfio-pci >"/sys/bus/pci/devices/$function/driver_override"
    echo "$function" >/sys/bus/pci/drivers_probe
done

passes "exchange" "$matched_by_both" exchange "${both[@]}" --messages 1000
passes "exchange, offload always" "$matched_by_both" exchange "${both[@]}" --messages 500 --seed 2 --offload always
passes "exchange, offload off" '"matched_hardware":0,.*"errors":0' exchange "${both[@]}" --messages 300 --seed 3 --offload off
passes "auto takes one free function each" "\"device\":\"$first\",\"peer_device\":\"$second\"" exchange --messages 20
passes "bench" '"us":[0-9]' timeout 300 tagwire bench latency --json --device 1:0.0

fails "the function is in use" 'is in use.*of its own' exchange --device "$first" --peer-device "$first"
fails "the peer is on another host's emulator" 'another host.*run both sides there' exchange --device emu --peer-device "$second"
fails "the group is root's" 'may not open /dev/vfio/.*chown' exchange_as_user unlimited "${both[@]}"
chown 1000 /dev/vfio/[0-9]*
fails "the memlock limit is too low" 'locked memory is too low: it is 1024 KiB.*ulimit -l' exchange_as_user 1024 "${both[@]}"
passes "exchange by an ordinary user, with little memory to lock" '"errors":0' exchange_as_user 6144 "${both[@]}" --messages 200 --buffers unregistered
passes "the kernel has no complaint" '^none$' kernel_complaints
