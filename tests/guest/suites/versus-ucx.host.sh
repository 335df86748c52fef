# shellcheck shell=bash disable=SC2034,SC2154
cp "${TAGWIRE_BENCH:?run this suite by make bench SECTIONS=ucx}" "$programs/speed"
# The guest's UCX runs what was built with the host's.
dpkg --status libucx-dev >/dev/null 2>&1 || { apt-get update && apt-get install -y libucx-dev; }
gcc -O2 -Wall -Wextra -Werror -shared -fPIC "$here/suites/ucx_tags.c" -lucp -o "$programs/ucx_tags"
emulator_arguments=(--counters "$results/NIC.json")
