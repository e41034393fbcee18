#!/usr/bin/env bash
# sbatch deploy/train.sbatch DATASET RUN [FLAGS]
#
# A job that is preempted or nears its time limit saves its state, is queued again, and resumes on
# whichever nodes it gets. Slurm starts one task for each GPU, so every rank gets the signal itself.
#SBATCH --job-name=bigfair
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

dataset=${1:?a dataset} run=${2:?a folder on a shared disk, or a URI}
shift 2

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NTASKS

srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec bigfair "$@"' rank \
  train "$dataset" --out "$run" --batch-size 128 "$@"
status=$?

if ((status != 0 && ${SLURM_JOB_END_TIME:-0} > 0 && SLURM_JOB_END_TIME - $(date +%s) < 600)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
