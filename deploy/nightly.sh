#!/usr/bin/env bash
# One night's work, from events to production. Any scheduler can call it, and call it again after
# a failure: each step keeps what is finished. `bigfair serve $STORE/production` picks up the result.
#
#   nightly.sh [DAY]     takes in the events before that UTC day; by default, before today
#   nightly.sh --back    returns to the model, and the run, that were in production before
#
# Exit status: 0 promoted, 3 held back by a health check or a gate. Otherwise a step failed.
set -euo pipefail

: "${STORE:?a folder or URI for the dataset, the runs, the reports and the models}"
: "${PRODUCTION_FILE:?a local file that names the run in production; the first night writes it}"
: "${MIN_COLD_AUC:=0.55}" "${MAX_UNFAIRNESS:=0.005}" "${MAX_AUC_DROP:=0.005}" "${KEEP_VERSIONS:=14}"
: "${LAST_DAYS:=28}" # how many of the latest training days a run learns from
: "${REFIT:=0}"      # 1: after the gates, go on training up to the newest day, and ship that
: "${CHECK:=1}"      # 0: health checks only warn

# How each cluster starts bigfair, and more flags for each step. They are split at spaces.
read -ra on_spark <<<"${ON_SPARK:-bigfair}" # spark-submit --master yarn cli.py
read -ra on_gpus <<<"${ON_GPUS:-bigfair}"   # deepspeed --module bigfair.cli
read -ra here <<<"${ON_ONE_MACHINE:-bigfair}" # for export and promote, which need no launcher
read -ra etl_flags <<<"${ETL_FLAGS:-}"      # --test-days 1 --column user_id=uid
read -ra train_flags <<<"${TRAIN_FLAGS:-}"  # --ranker --batch-size 128 --epochs 1
read -ra plugins <<<"${PLUGIN_FLAGS:-}"     # --plugin my_model.py, for every step that needs it

name_in_production() {
  echo "$1" >"$PRODUCTION_FILE.new"
  mv "$PRODUCTION_FILE.new" "$PRODUCTION_FILE"
}

if [[ ${1:-} == --back ]]; then
  model=$("${here[@]}" promote --back --to "$STORE/production" "${plugins[@]}")
  if [[ $model =~ /models/([0-9-]{10})$ ]]; then
    cp "$PRODUCTION_FILE" "$PRODUCTION_FILE.withdrawn"
    name_in_production "$STORE/runs/${BASH_REMATCH[1]}"
  else
    echo "warning: no night made $model. Name its run in $PRODUCTION_FILE yourself." >&2
  fi
  exit 0
fi

: "${EVENTS:?the path of the events}" "${NEWS:?the path of the news table}"
day=${1:-$(date -u +%F)}
dataset=$STORE/dataset run=$STORE/runs/$day model=$STORE/models/$day

if [[ -s $PRODUCTION_FILE.withdrawn && $(<"$PRODUCTION_FILE.withdrawn") == "$run" ]]; then
  echo "error: $run was withdrawn. To promote it again, remove $PRODUCTION_FILE.withdrawn" >&2
  exit 3
fi

train_flags=(--last-days "$LAST_DAYS" "${train_flags[@]}" "${plugins[@]}")
check=() held=$PRODUCTION_FILE.held
if [[ $CHECK != 0 ]]; then check=(--check); fi

baseline=() warm_start=() gates=(--min-cold-auc "$MIN_COLD_AUC" --max-unfairness "$MAX_UNFAIRNESS")
if [[ -s $PRODUCTION_FILE ]]; then
  production=$(<"$PRODUCTION_FILE")
  if [[ $production == "$run" ]]; then
    echo "$run is in production already: nothing to do."
    exit 0
  fi
  baseline=("$production")
  warm_start=(--init-from "$production")
  gates+=(--max-auc-drop "$MAX_AUC_DROP")
fi

etl() {
  "${on_spark[@]}" etl events --events "$EVENTS" --news "$NEWS" --out "$dataset" \
    "${etl_flags[@]}" "$@"
}

# A day that held an earlier night back has had its alarm. It is taken in as it is by now, or it
# would hold every later night too. If that fails, tonight's own ETL says why.
if [[ -s $held && $(<"$held") < $day ]]; then etl --until "$(<"$held")" || true; fi
etl --until "$day" "${check[@]}" || {
  status=$?
  if ((status == 3)); then echo "$day" >"$held"; fi
  exit "$status"
}
rm -f "$held"

"${on_gpus[@]}" train "$dataset" --out "$run" "${train_flags[@]}" "${warm_start[@]}"
for each in "${baseline[@]}" "$run"; do
  "${on_gpus[@]}" score "$each" --dataset "$dataset" "${plugins[@]}"
done
"${on_spark[@]}" etl prune "$dataset" --keep "$KEEP_VERSIONS"
"${on_spark[@]}" evaluate "${baseline[@]}" "$run" --dataset "$dataset" \
  --out "$STORE/reports/$day" "${gates[@]}"

# A refit has seen the test days. So tomorrow starts from, and is judged against, tonight's run.
shipped=$run
if [[ $REFIT != 0 ]]; then
  shipped=$run-refit
  "${on_gpus[@]}" train "$dataset" --out "$shipped" "${train_flags[@]}" --init-from "$run" --refit
fi
if command -v "${here[0]}" >/dev/null; then
  "${here[@]}" export "$shipped" --dataset "$dataset" --out "$model" "${plugins[@]}"
  "${here[@]}" promote "$model" --to "$STORE/production" "${plugins[@]}"
else
  echo "warning: there is no ${here[0]} here, so no model is exported. Set ON_ONE_MACHINE." >&2
fi
name_in_production "$run"
