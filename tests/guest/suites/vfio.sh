# shellcheck shell=bash disable=SC2154
# Our driver on the kernel's vfio-pci, at both ends.
both=(--device "$first" --peer-device "$second")

exchange() { timeout 300 tagwire exchange --json "$@"; }
exchange_as_user() { # MEMLOCK_KIB ARGUMENT...
    (ulimit -l "$1" && timeout 300 setpriv --reuid 1000 --regid 1000 --clear-groups tagwire exchange --json "${@:2}")
}

matched_by_both='"matched_hardware":[1-9][0-9]*,"matched_software":[1-9].*"errors":0'

fails "vfio-pci is not loaded" 'not loaded.*tagwire bind' exchange "${both[@]}"
load_vfio
fails "the function is not bound" 'not to vfio-pci.*tagwire bind' exchange "${both[@]}"
fails "the function is no ConnectX" 'not a ConnectX.*tagwire list' exchange --device 00:00.0
bind_to vfio-pci "$first" "$second"

passes "exchange" "$matched_by_both" exchange "${both[@]}" --messages 1000
passes "exchange, offload always" "$matched_by_both" exchange "${both[@]}" --messages 500 --seed 2 --offload always
passes "exchange, offload off" '"matched_hardware":0,.*"errors":0' exchange "${both[@]}" --messages 300 --seed 3 --offload off
passes "auto takes one free function each" "\"device\":\"$first\",\"peer_device\":\"$second\"" exchange --messages 20
passes "bench" '"us":[0-9]' timeout 300 tagwire bench latency --json --device 1:0.0
for buffers in registered unregistered; do
    figures=$(TAGWIRE_STATS=1 timeout 300 tagwire bench bandwidth --json "${both[@]}" --buffers $buffers 2>&1)
    passes "bandwidth, $buffers" '"mib_per_s":[0-9]' echo "$figures"
    grep -oE '"(mib_per_s|sent_rendezvous|sent_announced|mappings|mapping_microseconds)":[0-9.]+' <<<"$figures" | xargs
done

fails "the function is in use" 'is in use.*of its own' exchange --device "$first" --peer-device "$first"
fails "the peer is on another host's emulator" 'another host.*emu:net=INTERFACE' exchange --device emu --peer-device "$second"
fails "the group is root's" 'may not open /dev/vfio/.*--user' exchange_as_user unlimited "${both[@]}"
chown 1000 /dev/vfio/[0-9]*
fails "the memlock limit is too low" 'locked memory is too low: it is 1024 KiB.*ulimit -l' exchange_as_user 1024 "${both[@]}"
passes "exchange by an ordinary user, with little memory to lock" '"errors":0' exchange_as_user 6144 "${both[@]}" --messages 200 --buffers unregistered
