#!/usr/bin/env bash
# Usage: hosts.sh COMMAND...
#
# Makes two hosts out of network namespaces, 10.77.0.1 and 10.77.0.2, and joins their eth0 by a
# veth pair. Runs the command on the first, where an MPI launcher spreads its ranks over both.
# $RSH starts a command on either, as ssh would. Needs root.
set -euo pipefail

work=$(mktemp -d)
export HOSTS=tagwire-$$ HOSTS_WORK=$work TAGWIRE_TEST_FAR_HOST=tagwire-$$-2 RSH
RSH=$(dirname "$(realpath "$0")")/rsh.sh

clean_up() {
    trap '' INT TERM
    for host in 1 2; do
        ip netns pids "$HOSTS-$host" | xargs -r kill -KILL || true
        ip netns delete "$HOSTS-$host" || true
    done
    rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 143' INT TERM

for host in 1 2; do ip netns add "$HOSTS-$host"; done
ip link add eth0 netns "$HOSTS-1" type veth peer name eth0 netns "$HOSTS-2"
for host in 1 2; do
    ip -n "$HOSTS-$host" address add "10.77.0.$host/24" dev eth0
    for interface in lo eth0; do ip -n "$HOSTS-$host" link set $interface up; done
    echo "10.77.0.$host slots=32" >>"$work/open-mpi"
    echo "10.77.0.$host" >>"$work/hydra"
done

# Open MPI 4, Open MPI 5, and MPICH. Each host would bind its first rank to the same core.
export OMPI_MCA_plm_rsh_agent=$RSH OMPI_MCA_orte_default_hostfile=$work/open-mpi
export OMPI_MCA_rmaps_base_mapping_policy=node OMPI_MCA_hwloc_base_binding_policy=none
export PRTE_MCA_plm_ssh_agent=$RSH PRTE_MCA_prte_default_hostfile=$work/open-mpi
export PRTE_MCA_rmaps_default_mapping_policy=node PRTE_MCA_hwloc_default_binding_policy=none
export OMPI_MCA_btl_tcp_if_include=eth0
export HYDRA_LAUNCHER=ssh HYDRA_LAUNCHER_EXEC=$RSH HYDRA_HOST_FILE=$work/hydra HYDRA_IFACE=eth0
export I_MPI_HYDRA_IFACE=eth0 I_MPI_PERHOST=1

# In the background, so that a signal is acted on at once.
ip netns exec "$HOSTS-1" "$@" <&0 &
wait $!
