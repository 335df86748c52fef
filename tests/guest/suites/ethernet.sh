# shellcheck shell=bash disable=SC2154
# Our driver on the kernel's vfio-pci, on two Ethernet ports.
load_vfio
bind_to vfio-pci "$first" "$second"

exchange() { timeout 300 tagwire exchange --json --device "$first" --peer-device "$second" --messages 100; }
with_settings() { TAGWIRE_IP=10.0.0.1/24 TAGWIRE_VLAN=100 TAGWIRE_DSCP=26 TAGWIRE_PRIORITY=3 TAGWIRE_MTU=9000 "$@"; }

passes "doctor" '"detail":"Ethernet".*"check":"mac".*"problems":0' tagwire doctor --json "$first"
passes "exchange, with no setting" '"errors":0' exchange
passes "exchange, with settings" '"errors":0' with_settings exchange
