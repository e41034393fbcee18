#!/usr/bin/env bash
# sbatch deploy/train.sbatch DATASET RUN [FLAGS]
#
# Five minutes before its time limit the job saves its state, is queued again, and resumes on
# whichever nodes it gets. Preemption may give no notice: if the cluster then requeues the job,
# it resumes from the last state that save_minutes gave it.
#SBATCH --job-name=bigfair
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

dataset=${1:?a dataset} run=${2:?a folder on a shared disk, or a URI}
shift 2

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NTASKS

# srun would kill the ranks if it got a SIGTERM itself, so they get theirs through Slurm.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# One task for each GPU. A rank that has saved exits with 1, and the others get time to do so.
# In Slurm 22.05, srun does not inherit --cpus-per-task, and would give each rank one core.
srun --wait=240 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec bigfair "$@"' rank \
  train "$dataset" --out "$run" --batch-size 128 "$@" &
step=$!
wait "$step"
status=$?

if $out_of_time; then
  wait "$step"
  status=$?
  if ((status != 0)); then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit "$status"
