#!/usr/bin/env bash
# Runs a bigfair command on every node of a DeepSpeed hostfile, over SSH, and ends if any node fails.
#
#   nodes.sh HOSTFILE doctor --storage s3://bucket/runs
#   nodes.sh HOSTFILE train DATASET --out RUN
#
# DeepSpeed's own SSH launcher drops most variables, and lets a shell split a URI at its &. Here
# arguments and variables go through SSH's input, so no secret is in a command line or a log.
# The nodes need this working directory and this PATH.
set -euo pipefail

hostfile=$(realpath "${1:?a hostfile}")
shift
: "${FORWARD:=}" # further variables for the ranks, split at spaces
read -ra ssh <<<"${SSH:-ssh -o BatchMode=yes}"
mapfile -t hosts < <(awk '$1 !~ /^#/ && NF { print $1 }' "$hostfile")
mapfile -t variables < <(compgen -e | grep -E \
  "^(PATH|LD_LIBRARY_PATH|CLASSPATH|JAVA_HOME|(AWS|AZURE|GOOGLE|HADOOP|ARROW|HF|BIGFAIR|NCCL|GLOO|TORCH|OMP|MLFLOW)_.*|PYTHON.*${FORWARD:+|${FORWARD// /|}})$")
meeting=(--master_addr "${MASTER_ADDR:-${hosts[0]}}" --master_port "${MASTER_PORT:-29500}")

slots=$(<"$hostfile")
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then # The same GPUs on each node. They must be among its slots.
  slots=$(printf '%s slots=64\n' "${hosts[@]}")
  meeting+=(--include "$(IFS=@ && echo "${hosts[*]/%/:$CUDA_VISIBLE_DEVICES}")")
fi

script_for() {
  echo '{'
  declare -p "${variables[@]}"
  printf 'cd %q || exit\n' "$PWD"
  printf 'hostfile=$(mktemp) && echo %q >"$hostfile"\n' "$slots"
  # The job gets a process group of its own, which is signalled once this input ends.
  echo -n 'set -m; deepspeed --hostfile "$hostfile" '
  printf '%q ' --no_ssh --node_rank "$1" "${meeting[@]}" --module bigfair.cli "${@:2}"
  echo '</dev/null & job=$!'
  echo '(cat; kill -TERM -- -$job) >/dev/null 2>&1 & set +m'
  echo 'wait $job; status=$?; rm "$hostfile"; exit $status; }'
  exec sleep infinity
}

feeders=()
trap 'kill "${feeders[@]}" 2>/dev/null || true; wait' EXIT
for rank in "${!hosts[@]}"; do
  exec {input}< <(script_for "$rank" "$@")
  feeders+=($!)
  "${ssh[@]}" "${hosts[rank]}" bash <&"$input" &
  exec {input}<&-
done
for _ in "${hosts[@]}"; do wait -n; done
