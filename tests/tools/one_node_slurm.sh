#!/usr/bin/env bash
# one_node_slurm.sh FOLDER SBATCH_ARGUMENTS: runs one job on a Slurm of its own, to its end.
# Start it under `unshare --net --uts`, where there is nothing but loopback to listen on.
set -euo pipefail

folder=$1
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, glibc tells Slurm that there is no IPv4.
hostname localhost
mkdir -p "$folder/state" "$folder/spool"
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/node.pid
SchedulerParameters=sched_interval=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
END

slurmctld -D >"$folder/controller.log" 2>&1 &
controller=$!
slurmd -D >"$folder/node.log" 2>&1 &
trap "kill $controller $!" EXIT

until [[ $(sinfo --noheader --format %T) == idle ]]; do
  kill -0 "$controller" # or it would wait for ever
  sleep 1
done
job=$(sbatch --parsable --output "$folder/job.log" "$@")
while [[ $(squeue --noheader --jobs "$job") ]]; do sleep 1; done
scontrol show job "$job"
