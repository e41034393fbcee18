#!/usr/bin/env bash
# The paper's set-ups on V100s: fp16, ZeRO 2 and its Table 3. Repeat a command to resume its run.
#
#   v100.sh 4   DATASET RUN [FLAGS]   MIND: 4 GPUs, batch 32
#   v100.sh 8   DATASET RUN [FLAGS]   Industry: 8 GPUs in one node, batch 128
#   v100.sh 2x4 DATASET RUN [FLAGS]   the same on two nodes, named in ./hostfile or $HOSTFILE
set -euo pipefail

layout=${1:?4, 8 or 2x4} dataset=${2:?a dataset} run=${3:?a folder or URI for the run}
shift 3

case $layout in
  4) launcher=(--num_gpus 4) batch=32 ;;
  8) launcher=(--num_gpus 8) batch=128 ;;
  2x4) launcher=(--hostfile "${HOSTFILE:-$(dirname "$0")/hostfile}") batch=128 ;;
  *) echo "error: there is no layout $layout. Choose 4, 8 or 2x4." >&2 && exit 2 ;;
esac

# To stop it with a saved state, signal its whole process group, as schedulers and Ctrl-C do.
exec deepspeed "${launcher[@]}" --module bigfair.cli \
  train "$dataset" --out "$run" --batch-size "$batch" --eval-every 30000 "$@"
