#!/usr/bin/env bash
# Usage: hosts.sh slurm.sh COMMAND...
#
# Runs the command while both hosts are the nodes of a Slurm cluster. hosts.sh ends the daemons.
set -euo pipefail

work=$HOSTS_WORK/slurm
mkdir -p "$work"/host{1,2}
export SLURM_CONF=$work/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=tagwire
SlurmctldHost=$(hostname --short)(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation=$work
SlurmctldPidFile=$work/pid
SlurmdPidFile=$work/%n.pid
SlurmdSpoolDir=$work/%n
NodeName=host[1-2] NodeAddr=10.77.0.[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
# No control group is used, and this plugin starts without any.
echo CgroupPlugin=cgroup/v1 >"$work/cgroup.conf"

slurmctld -D >>"$work/log" 2>&1 &
for host in 1 2; do "$RSH" 10.77.0.$host "SLURM_CONF=$SLURM_CONF" slurmd -D >>"$work/log" 2>&1 & done
until [ "$(sinfo --noheader --format '%D %t' 2>/dev/null)" = "2 idle" ]; do
    [ $SECONDS -lt 60 ] || { echo "Slurm has not started:" && cat "$work/log" && exit 1; } >&2
    sleep 0.2
done

# Without these, a launcher takes its hosts from Slurm.
unset PRTE_MCA_prte_default_hostfile OMPI_MCA_orte_default_hostfile HYDRA_LAUNCHER HYDRA_LAUNCHER_EXEC HYDRA_HOST_FILE
"$@"
