"""An evaluation's figures, by the names of their files."""

from collections.abc import Iterable

from bigfair.evaluate.report.charts import Point, Series, dot_chart, line_chart
from bigfair.evaluate.results import BucketResult, Evaluation, RunResult

BUCKETS = ["All users", "Heavy", "Cold"]


def figures_of(evaluation: Evaluation) -> dict[str, str]:
    runs = evaluation.runs
    selected = [Series(run.label, _aucs(enumerate(run.selected.buckets.values()))) for run in runs]
    by_history = [Series(run.label, _aucs(enumerate(run.selected.by_history))) for run in runs]
    lengths = [bucket.label for bucket in runs[0].selected.by_history]
    x_label = "Training step" if runs[-1].settings else "Checkpoint"
    figures = {
        "cold": line_chart("Cold users", x_label, [_curve(run, "cold") for run in runs]),
        "heavy": line_chart("Heavy users", x_label, [_curve(run, "heavy") for run in runs]),
        "runs": dot_chart("At the selected checkpoint", "AUC (points)", selected, BUCKETS),
        "history": line_chart("By history length", "Past clicks", by_history, lengths),
    }
    if evaluation.comparisons:
        figures["differences"] = _differences(evaluation)
    if any(run.what_if for run in runs):
        figures["what-if"] = _what_if(runs)
    return figures


def _what_if(runs: list[RunResult]) -> str:
    curves = [run.what_if.curve if run.what_if else [] for run in runs]
    series = [
        Series(run.label, [Point(x, at.auc, at.auc_interval) for x, at in enumerate(curve)])
        for run, curve in zip(runs, curves, strict=True)
    ]
    ticks = [str(at.clicks) for at in max(curves, key=len)]
    return line_chart("Heavy users with a short history", "Latest clicks kept", series, ticks)


def _aucs(buckets: Iterable[tuple[int, BucketResult]]) -> list[Point]:
    return [
        Point(x, bucket.auc, bucket.auc_interval)
        for x, bucket in buckets
        if bucket.auc is not None and bucket.auc_interval
    ]


def _curve(run: RunResult, bucket: str) -> Series:
    points = _aucs((checkpoint.step, checkpoint.buckets[bucket]) for checkpoint in run.checkpoints)
    marks = {"best for all users": run.best_overall_step, "best for cold users": run.best_cold_step}
    return Series(run.label, points, marks)


def _differences(evaluation: Evaluation) -> str:
    # The baseline keeps its place, so that each run has the same colour in every figure.
    series = [Series(evaluation.runs[0].label, [])]
    for run, comparison in zip(evaluation.runs[1:], evaluation.comparisons, strict=True):
        points = [
            Point(row, change.difference, change.interval)
            for row, change in enumerate(comparison.buckets.values())
            if change.difference is not None and change.interval
        ]
        series.append(Series(run.label, points))
    return dot_chart(
        f"Against {evaluation.runs[0].name}",
        "Difference in AUC (points)",
        series,
        BUCKETS,
        zero=True,
    )
