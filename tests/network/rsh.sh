#!/usr/bin/env bash
# Usage: rsh.sh [OPTION...] HOST COMMAND...
#
# What ssh does, for the hosts of hosts.sh: the command gets that host's network and name, and
# none of our settings. With $SECOND_CORE it runs on that core alone.
set -euo pipefail

while [[ $1 == -* ]]; do shift; done
host=${1##*.}
shift
exec ip netns exec "$HOSTS-$host" unshare --uts ${SECOND_CORE:+taskset --cpu-list "$SECOND_CORE"} \
    env -i "PATH=$PATH" "HOME=$HOME" "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}" sh -c "hostname host$host; $*"
