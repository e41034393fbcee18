#!/usr/bin/env bash
# `bigfair nightly` for a scheduler that has variables and no TOML file. See docs/guides/nightly.md.
#
#   nightly.sh [DAY]     takes in the events before that UTC day; by default, before today
#   nightly.sh --back    returns to the model, and the run, that were in production before
#
# Exit status: 0 promoted, 3 held back by a health check or a gate. Otherwise a step failed.
set -euo pipefail

: "${STORE:?a folder or URI for the dataset, the runs, the reports and the models}"
: "${PRODUCTION_FILE:=}" # a local file that is kept naming the run in production
: "${MIN_COLD_AUC:=0.55}" "${MAX_UNFAIRNESS:=0.005}" "${MAX_AUC_DROP:=0.005}" "${KEEP_VERSIONS:=14}"
: "${KEEP_NIGHTS:=}" # if set, the runs and models of older nights are removed
: "${LAST_DAYS:=28}" # how many of the latest training days a run learns from
: "${REFIT:=0}"      # 1: after the gates, go on training up to the newest day, and ship that
: "${CHECK:=1}"      # 0: health checks only warn

# How each cluster starts bigfair, and more flags for each step. They are split at spaces.
read -ra on_spark <<<"${ON_SPARK:-}"       # spark-submit --master yarn cli.py
read -ra on_gpus <<<"${ON_GPUS:-}"         # deepspeed --module bigfair.cli
read -ra here <<<"${ON_ONE_MACHINE:-}"     # for export and promote, which need no launcher
read -ra etl_flags <<<"${ETL_FLAGS:-}"     # --test-days 1 --column user_id=uid
read -ra train_flags <<<"${TRAIN_FLAGS:-}" # --ranker --batch-size 128 --epochs 1
read -ra plugin_flags <<<"${PLUGIN_FLAGS:-}" # --plugin my_model.py, for every step that needs it

if [[ ${1:-} == --back ]]; then
  arguments=(--back) EVENTS=${EVENTS:-unused} NEWS=${NEWS:-unused}
else
  : "${EVENTS:?the path of the events}" "${NEWS:?the path of the news table}"
  arguments=(--day "${1:-$(date -u +%F)}")
fi

if command -v bigfair >/dev/null; then
  bigfair=(bigfair)
elif ((${#here[@]})) && command -v "${here[0]}" >/dev/null; then
  bigfair=("${here[@]}") here=()
else
  echo "error: there is no bigfair here to run the night. Put it on PATH, or set ON_ONE_MACHINE." >&2
  exit 2
fi

plugins=()
for word in "${plugin_flags[@]}"; do
  if [[ $word != --plugin ]]; then plugins+=("${word#--plugin=}"); fi
done

text() { printf '"%s"' "$(sed 's/[\\"]/\\&/g' <<<"$1")"; }
list() { printf '['; for word; do text "$word" && printf ', '; done; printf ']'; }
number() { if [[ $1 =~ ^[0-9]+$ ]]; then echo $((10#$1)); else text "$1"; fi; }
is_on() { if [[ $1 == 0 ]]; then echo false; else echo true; fi; }

# With exec, a scheduler's signal reaches the night, which stops its steps.
exec "${bigfair[@]}" nightly /dev/stdin "${arguments[@]}" <<TOML
events = $(text "$EVENTS")
news = $(text "$NEWS")
store = $(text "$STORE")
${PRODUCTION_FILE:+production_file = $(text "$PRODUCTION_FILE")}
${KEEP_NIGHTS:+keep_nights = $(number "$KEEP_NIGHTS")}
keep_versions = $(number "$KEEP_VERSIONS")
check = $(is_on "$CHECK")
refit = $(is_on "$REFIT")
plugins = $(list "${plugins[@]}")
etl = $(list "${etl_flags[@]}")
train = $(list --last-days "$LAST_DAYS" "${train_flags[@]}")
evaluate.min_cold_auc = $(text "$MIN_COLD_AUC")
evaluate.max_unfairness = $(text "$MAX_UNFAIRNESS")
evaluate.max_auc_drop = $(text "$MAX_AUC_DROP")
launchers.spark = $(list "${on_spark[@]}")
launchers.gpus = $(list "${on_gpus[@]}")
launchers.one_machine = $(list "${here[@]}")
TOML
