# shellcheck shell=bash disable=SC2034,SC2154
# A network namespace holds QEMU and the emulators. A tap device joins the first emulator's socket
# to the guest's virtio interface. The namespace lasts as long as this descriptor.
command -v ip >/dev/null || { apt-get update && apt-get install -y iproute2; }
ip netns add "tagwire-$$"
exec {namespace}<"/run/netns/tagwire-$$"
ip netns delete "tagwire-$$"
within=(nsenter "--net=/proc/self/fd/$namespace")

"${within[@]}" ip tuntap add tap0 mode tap
"${within[@]}" ip address add 10.78.0.1/24 dev tap0
"${within[@]}" ip link set tap0 up

emulator_arguments=(--net tap0)
qemu_arguments=(-netdev "tap,id=wire,ifname=tap0,script=no,downscript=no,vnet_hdr=off"
    -device "virtio-net-pci,netdev=wire,mac=52:54:00:00:00:02,romfile=")
