#!/usr/bin/env bash
# The paper's set-ups on V100s: fp16, ZeRO 2 and its Table 3. Repeat a command to resume its run.
#
#   v100.sh 4   DATASET RUN [FLAGS]   MIND: 4 GPUs, batch 32
#   v100.sh 8   DATASET RUN [FLAGS]   Industry: 8 GPUs in one node, batch 128
#   v100.sh 2x4 DATASET RUN [FLAGS]   the same on two nodes, named in ./hostfile or $HOSTFILE
set -euo pipefail

layout=${1:?4, 8 or 2x4} dataset=${2:?a dataset} run=${3:?a folder or URI for the run}
shift 3

on_this_node() {
  launcher=(deepspeed --num_gpus "$1")
  if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    if ((${#visible[@]} < $1)); then
      echo "error: CUDA_VISIBLE_DEVICES names ${#visible[@]} GPUs, and this layout needs $1." >&2
      exit 2
    fi
    # DeepSpeed's launcher would take the machine's first GPUs, whoever they belong to.
    launcher=(torchrun --nproc-per-node "$1")
  fi
  launcher+=(--module bigfair.cli)
}

here=$(dirname "$0")
case $layout in
  4) on_this_node 4 && batch=32 ;;
  8) on_this_node 8 && batch=128 ;;
  2x4) launcher=("$here/nodes.sh" "${HOSTFILE:-$here/hostfile}") batch=128 ;;
  *) echo "error: there is no layout $layout. Choose 4, 8 or 2x4." >&2 && exit 2 ;;
esac

# To stop it with a saved state, signal its whole process group, as schedulers and Ctrl-C do.
exec "${launcher[@]}" train "$dataset" --out "$run" --batch-size "$batch" --eval-every 30000 "$@"
