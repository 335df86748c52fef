"""Usage: icrc.py FILE...

Has scapy compute the ICRC of every packet in these captures again, and compares.
"""

import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.packet import bind_layers
from scapy.utils import RawPcapReader


def is_right(frame: bytes) -> bool:
    packet = Ether(frame)[IP]
    return bool(packet[BTH].compute_icrc(b"") == frame[-4:])


def main() -> int:
    # A second NIC of one address has another port.
    bind_layers(UDP, BTH)
    failed = False
    for name in sys.argv[1:]:
        verdicts = [is_right(frame) for frame, _ in RawPcapReader(name)]
        print(
            f"{name}: {len(verdicts)} packets, {verdicts.count(False)} with a wrong ICRC"
        )
        failed |= not verdicts or not all(verdicts)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
