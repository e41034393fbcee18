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
  4) gpus=4 batch=32 ;;
  8) gpus=8 batch=128 ;;
  2x4) gpus=4 batch=128 ;;
  *) echo "error: there is no layout $layout. Choose 4, 8 or 2x4." >&2 && exit 2 ;;
esac

launcher=(deepspeed --num_gpus "$gpus" --module bigfair.cli)
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
  IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
  if ((${#visible[@]} < gpus)); then
    echo "error: CUDA_VISIBLE_DEVICES names ${#visible[@]} GPUs, and this layout needs $gpus." >&2
    exit 2
  fi
  CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${visible[*]:0:gpus}")
  launcher=(deepspeed --module bigfair.cli) # With --num_gpus it would take the machine's first.
fi
if [[ $layout == 2x4 ]]; then
  launcher=("$(dirname "$0")/nodes.sh" "${HOSTFILE:-$(dirname "$0")/hostfile}")
fi

# To stop it with a saved state, signal its whole process group, as schedulers and Ctrl-C do.
exec "${launcher[@]}" train "$dataset" --out "$run" --batch-size "$batch" --eval-every 30000 "$@"
