"""An evaluation's figures, by the names of their files."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from bigfair.evaluate.report.charts import Point, Series, bar_chart, dot_chart, line_chart
from bigfair.evaluate.results import BucketResult, Evaluation, RunEvaluation
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS

_BUCKETS = ["All readers", "Heavy", "Cold"]


def figures_of(evaluation: Evaluation) -> dict[str, str]:
    runs = evaluation.runs

    def each_run(points_of: Callable[[RunEvaluation], list[Point]]) -> list[Series]:
        """A run has the same colour in every figure."""
        series = [Series(run.name, points_of(run)) for run in runs]
        if evaluation.comparisons:
            series[0] = replace(series[0], label=f"{runs[0].name} (baseline)", is_baseline=True)
        return series

    selected = each_run(lambda run: _aucs(_enough([run.selected.cold, run.selected.heavy])))
    judged = evaluation.candidate.selected
    rows = [_with_count("Cold", judged.cold), _with_count("Heavy", judged.heavy)]
    by_history = each_run(lambda run: _aucs(enumerate(run.selected.by_history)))
    lengths = [bucket.label for bucket in runs[0].selected.by_history]
    figures = {
        "runs": bar_chart("Cold against heavy readers", selected, rows),
        "history": line_chart("By history length", "Past clicks", by_history, lengths),
    }
    if any(len(run.checkpoints) > 1 for run in runs):
        x_label = "Training step" if runs[-1].settings else "Checkpoint"
        for bucket in ("cold", "heavy"):
            curves = [
                replace(series, marks=_best_steps(run))
                for series, run in zip(each_run(partial(_curve, bucket)), runs, strict=True)
            ]
            figures[bucket] = line_chart(f"{bucket.capitalize()} readers", x_label, curves)
    if evaluation.comparisons:
        figures["differences"] = dot_chart(
            f"Against {runs[0].name}",
            f"Difference in {evaluation.metric_name} (points)",
            each_run(partial(_differences, evaluation)),
            _BUCKETS,
            zero=True,
        )
    if curves_by_clicks := [run.what_if.curve for run in runs if run.what_if]:
        ticks = [str(at.clicks) for at in max(curves_by_clicks, key=len)]
        title = "Heavy readers with a short history"
        figures["what-if"] = line_chart(title, "Latest clicks kept", each_run(_what_if), ticks)
    return figures


def _enough(buckets: Iterable[BucketResult]) -> Iterable[tuple[int, BucketResult]]:
    """Numbered, and without those of so few readers that their interval would mislead."""
    return ((row, each) for row, each in enumerate(buckets) if each.readers >= FEWEST_USERS)


def _with_count(label: str, bucket: BucketResult) -> str:
    count = f"{bucket.readers:,}" if bucket.readers >= FEWEST_USERS else "too few"
    return f"{label}\n({count})"


def _what_if(run: RunEvaluation) -> list[Point]:
    curve = run.what_if.curve if run.what_if else []
    return [Point(x, at.auc, at.auc_interval) for x, at in enumerate(curve)]


def _aucs(buckets: Iterable[tuple[int, BucketResult]]) -> list[Point]:
    return [
        Point(x, bucket.auc, bucket.auc_interval)
        for x, bucket in buckets
        if bucket.auc is not None and bucket.auc_interval
    ]


def _curve(bucket: str, run: RunEvaluation) -> list[Point]:
    """One checkpoint is no curve, and a baseline's file has no step to draw it at."""
    checkpoints = run.checkpoints if len(run.checkpoints) > 1 else []
    return _aucs((checkpoint.step, checkpoint.buckets[bucket]) for checkpoint in checkpoints)


def _best_steps(run: RunEvaluation) -> dict[str, float | None]:
    return {"best for all": run.best_overall_step, "best for cold readers": run.best_cold_step}


def _differences(evaluation: Evaluation, run: RunEvaluation) -> list[Point]:
    return [
        Point(row, change.difference, change.interval)
        for comparison in evaluation.comparisons
        if comparison.run == run.name
        for row, change in enumerate(comparison.buckets.values())
        if change.difference is not None and change.interval
    ]
