#!/usr/bin/env bash
# One night's work: ETL, train, score, evaluate. Any scheduler can call it, and call it again
# after a failure: each step keeps what is finished.
#
#   nightly.sh [DAY]     takes in the events before that UTC day; by default, before today
#
# Exit status: 0 the new run passed its gates and is named in $PRODUCTION_FILE, 3 it failed one.
set -euo pipefail

: "${EVENTS:?the path of the events}" "${NEWS:?the path of the news table}"
: "${STORE:?a folder or URI for the dataset, the runs and the reports}"
: "${PRODUCTION_FILE:?a local file that names the run in production; the first night writes it}"
: "${MIN_COLD_AUC:=0.55}" "${MAX_UNFAIRNESS:=0.005}" "${MAX_AUC_DROP:=0.005}" "${KEEP_VERSIONS:=14}"

# How each cluster starts bigfair, and more flags for each step. They are split at spaces.
read -ra on_spark <<<"${ON_SPARK:-bigfair}" # spark-submit --master yarn cli.py
read -ra on_gpus <<<"${ON_GPUS:-bigfair}"   # deepspeed --module bigfair.cli
read -ra etl_flags <<<"${ETL_FLAGS:-}"      # --check --column user_id=uid --since 2024-01-01
read -ra train_flags <<<"${TRAIN_FLAGS:-}"  # --batch-size 128 --epochs 1

day=${1:-$(date -u +%F)}
dataset=$STORE/dataset run=$STORE/runs/$day

baseline=() gates=(--min-cold-auc "$MIN_COLD_AUC" --max-unfairness "$MAX_UNFAIRNESS")
if [[ -s $PRODUCTION_FILE ]]; then
  production=$(<"$PRODUCTION_FILE")
  if [[ $production == "$run" ]]; then
    echo "$run is in production already: nothing to do."
    exit 0
  fi
  baseline=("$production")
  train_flags+=(--init-from "$production")
  gates+=(--max-auc-drop "$MAX_AUC_DROP")
fi

"${on_spark[@]}" etl events --events "$EVENTS" --news "$NEWS" --until "$day" --out "$dataset" \
  "${etl_flags[@]}"
"${on_gpus[@]}" train "$dataset" --out "$run" "${train_flags[@]}"
for each in "${baseline[@]}" "$run"; do
  "${on_gpus[@]}" score "$each" --dataset "$dataset"
done
"${on_spark[@]}" etl prune "$dataset" --keep "$KEEP_VERSIONS"
"${on_spark[@]}" evaluate "${baseline[@]}" "$run" --dataset "$dataset" \
  --out "$STORE/reports/$day" "${gates[@]}"

echo "$run" >"$PRODUCTION_FILE.new"
mv "$PRODUCTION_FILE.new" "$PRODUCTION_FILE"
