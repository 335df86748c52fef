#!/usr/bin/env bash
# Usage: hosts.sh judges.sh TAGWIRE EVERY_OPCODE
#
# Has tshark decode the emulator's packets, and scapy check their ICRCs: as the kernel put them on
# a wire, and as `capture=` wrote them for either link.
set -euo pipefail

tagwire=$(realpath "$1")
every_opcode=$(realpath "$2")
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The kernel then cuts up each batch before the wire, and gives the datagrams their IPv4 IDs.
for host in 1 2; do ip -n "$HOSTS-$host" link set eth0 gso_max_segs 1; done
dumpcap -q -P -B 64 -i eth0 -f udp -w wire.pcap 2>dumpcap.log &
dumpcap=$!
until [ -s wire.pcap ]; do kill -0 $dumpcap && sleep 0.1; done
options=(--messages 30 --device)
"$RSH" 10.77.0.2 "$tagwire" exchange --listen 10.77.0.2:7000 "${options[@]}" emu:net=eth0,faults=loss=1% >/dev/null &
listener=$!
"$tagwire" exchange --connect 10.77.0.2:7000 "${options[@]}" emu:net=eth0,faults=loss=1%,capture=udp.pcap >/dev/null
wait $listener
sleep 1
kill $dumpcap && wait $dumpcap
"$tagwire" exchange "${options[@]}" emu:capture=memory.pcap >/dev/null
"$every_opcode" opcodes.pcap

# Payloads are ours, so tshark is not to guess at protocols in them.
mapfile -t no_guesses < <(tshark -G heuristic-decodes 2>/dev/null | awk '$1 == "infiniband.payload" { print "--disable-protocol=" $2 }' | grep -v '=infiniband$')
decode() { tshark "${no_guesses[@]}" -o ip.check_checksum:TRUE -r "$@" 2>/dev/null; }

for file in wire.pcap udp.pcap memory.pcap opcodes.pcap; do
    decode $file -Y '_ws.malformed || _ws.expert.severity >= warning || !infiniband.bth' >bad
    [ ! -s bad ] || { echo "FAILED: tshark finds fault with $file:" && head bad && exit 1; }
    echo "$file: opcodes $(decode $file -T fields -e infiniband.bth.opcode | sort -nu | xargs)"
done
[ "$(decode opcodes.pcap -T fields -e infiniband.bth.opcode | sort -u | wc -l)" = 23 ] ||
    { echo "FAILED: not every opcode of RC and UD was sent" && exit 1; }
[ -n "$(decode wire.pcap -Y 'ip.id > 1')" ] || { echo "FAILED: no datagram was part of a batch" && exit 1; }

# Debian's scapy is for Debian's Python.
/usr/bin/python3 "$here/icrc.py" wire.pcap udp.pcap memory.pcap opcodes.pcap
echo "ok: tshark and scapy find no fault"
