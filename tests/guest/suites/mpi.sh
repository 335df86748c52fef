# shellcheck shell=bash disable=SC2154
# Two MPI ranks of an ordinary user, each on a function of its own through vfio-pci.
load_vfio
bind_to vfio-pci "$first" "$second"
chown 1000 /dev/vfio/[0-9]*
chmod 1777 /tmp /dev/shm

# Succeeds if the job does, each rank had its own function, and both ranks' counters meet CONDITION.
job() ( # MEMLOCK_KIB CONDITION CASE...
    set -o pipefail
    ulimit -l "$1"
    HOME=/tmp TAGWIRE_DEVICE=auto TAGWIRE_STATS=1 timeout 600 setpriv --reuid 1000 --regid 1000 --clear-groups \
        tagwire run -- mpirun.openmpi --oversubscribe -n 2 mpi_checks "${@:3}" 2>&1 | tee /tmp/job.log &&
        grep -o '{"matched_hardware"[^}]*}' /tmp/job.log |
        jq --slurp --exit-status "map(select(.matched_hardware + .matched_software > 0)) |
            (map(.device) | sort) == [\"$first\", \"$second\"] and all($2)"
)

passes "0 B to 4 MiB, also from read-only pages" 'read-only result=ok' \
    job unlimited '.matched_hardware > 0 and .sent_rendezvous > 0 and .declined_mapping == 0' sizes read-only
passes "the same with too little locked memory to map the buffers" 'read-only result=ok' \
    job 6144 '.declined_mapping > 0' sizes read-only
passes "windows, which the NIC reads and writes" 'windows result=ok' job unlimited true windows
passes "their counters" '"writes":[1-9]' cat /tmp/job.log
