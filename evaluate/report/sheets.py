"""An evaluation's tables as CSV, with metrics as unrounded fractions."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bigfair.evaluate.results import (
    Evaluation,
    JudgedDifference,
    RunEvaluation,
    SegmentValue,
    Spread,
)

Row = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+@-]")


def sheets_of(evaluation: Evaluation) -> dict[str, str]:
    runs = evaluation.runs
    sheets = {
        "unfairness": [_summary(run) for run in runs],
        "checkpoints": [
            {"run": run.name, "step": checkpoint.step, "bucket": name, **bucket.model_dump()}
            for run in runs
            for checkpoint in run.checkpoints
            for name, bucket in checkpoint.buckets.items()
        ],
        "history": [
            {
                "run": run.name,
                "step": run.selected_step,
                "min": b.min,
                "max": b.max,
                **b.model_dump(),
            }
            for run in runs
            for b in run.selected.by_history
        ],
        "what-if": [
            {"run": run.name, "step": run.what_if.step, **at.model_dump(exclude={"loss"})}
            | {"loss": at.loss.difference, "loss_interval": at.loss.interval}
            for run in runs
            if run.what_if
            for at in run.what_if.curve
        ],
        "popularity": [
            {"bucket": name, **bucket.model_dump()}
            for name, bucket in (evaluation.popularity_alone or {}).items()
        ],
        "comparisons": [
            {"run": each.run, "baseline": each.baseline, "bucket": name, **change.model_dump()}
            | {"metric": evaluation.metric}
            for each in evaluation.comparisons
            for name, change in each.buckets.items()
        ],
        "segments": [
            {"run": run.name, "segment": name, **_flat(value)}
            for run in runs
            for name, values in run.segments.items()
            for value in values
        ],
        "variety": [
            {"run": run.name, "bucket": name, **spread.model_dump(include=set(Spread.model_fields))}
            for run in runs
            if run.variety
            for name, spread in run.variety.buckets.items()
            if spread
        ],
        "findings": [each.model_dump(exclude={"question"}) for each in evaluation.verdicts],
    }
    return {name: as_csv(rows) for name, rows in sheets.items() if rows}


def _flat(value: SegmentValue) -> Row:
    row = value.model_dump()
    for name in ("against_rest", "like_for_like", "against_baseline"):
        change = row.pop(name) or dict.fromkeys(JudgedDifference.model_fields)
        row |= {f"{name}_{field}": figure for field, figure in change.items()}
    return row


def _summary(run: RunEvaluation) -> Row:
    row: Row = {"run": run.name, "drop_ratio": run.settings.get("drop_ratio")}
    for name, step in (("best_overall", run.best_overall_step), ("best_cold", run.best_cold_step)):
        row[f"{name}_step"] = step
        for bucket in run.selected.buckets:
            row[f"{name}_{bucket}_auc"] = None if step is None else run.at(step).buckets[bucket].auc
    return row | {
        "unfairness": run.unfairness,
        "unfairness_interval": run.unfairness_interval,
        "held_out_unfairness": run.held_out and run.held_out.unfairness,
        "held_out_interval": run.held_out and run.held_out.interval,
        "selected_step": run.selected_step,
        "gap": run.gap.difference,
        "gap_interval": run.gap.interval,
    }


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    flat = [dict(_cells(row)) for row in rows]
    writer = csv.DictWriter(text := io.StringIO(), flat[0])
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _cells(row: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in row.items():
        if name.endswith("interval"):
            ends = (name.replace("interval", end) for end in ("low", "high"))
            yield from zip(ends, value or (None, None), strict=True)
        elif isinstance(value, str) and _FORMULA.match(value):
            yield name, f"'{value}"  # A spreadsheet would run it as a formula.
        else:
            yield name, value
