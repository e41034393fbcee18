"""An evaluation's tables as text, with metrics in points (×100)."""

from dataclasses import dataclass

from bigfair.core.console import points
from bigfair.core.metrics import METRICS
from bigfair.evaluate import popularity
from bigfair.evaluate.results import BucketResult, Evaluation, RunResult
from bigfair.evaluate.totals import Interval


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def with_interval(value: float | None, interval: Interval | None, signed: bool = False) -> str:
    if value is None or interval is None:
        return "-"
    sign = "+" if signed else ""
    shown, low, high = (f"{100 * number:{sign}z.2f}" for number in (value, *interval))
    return f"{shown} [{low}, {high}]"


def paper_table(evaluation: Evaluation) -> Table:
    """The paper's Table 2."""

    def aucs(run: RunResult, step: int | None) -> list[str]:
        if step is None:
            return ["-"] * 4
        return [f"{step:,}", *(points(bucket.auc) for bucket in run.at(step).buckets.values())]

    buckets = ["Overall", "Heavy", "Cold"]
    return Table(
        "AUC at the checkpoints best for all users and best for cold users",
        [
            "Run",
            "Best for all\nat step",
            *buckets,
            "Best for cold\nat step",
            *buckets,
            "Unfairness",
        ],
        [
            [
                run.label,
                *aucs(run, run.best_overall_step),
                *aucs(run, run.best_cold_step),
                points(run.unfairness),
            ]
            for run in evaluation.runs
        ],
    )


def selected_table(evaluation: Evaluation, all_intervals: bool = False) -> Table:
    def shown(bucket: BucketResult, metric: str) -> str:
        value, interval = getattr(bucket, metric), getattr(bucket, f"{metric}_interval")
        return with_interval(value, interval) if all_intervals or metric == "auc" else points(value)

    entries = [
        (run.label, f"{run.selected_step:,}", run.selected.buckets) for run in evaluation.runs
    ]
    if evaluation.popularity_alone:
        entries.append((popularity.NAME, "-", evaluation.popularity_alone))
    return Table(
        "The selected checkpoint, with 95% intervals over users",
        ["Run", "Step", "Bucket", "Impressions", "Users", "AUC", "MRR", "nDCG@5", "nDCG@10"],
        [
            [
                label,
                step,
                name,
                f"{bucket.impressions:,}",
                f"{bucket.users:,}",
                *(shown(bucket, metric) for metric in METRICS),
            ]
            for label, step, buckets in entries
            for name, bucket in buckets.items()
        ],
    )


def what_if_table(evaluation: Evaluation) -> Table:
    """It has no rows if no run has the curve."""
    curves = [(run, run.what_if) for run in evaluation.runs if run.what_if]
    rows = [
        [
            f"Heavy, latest {points_at[0].clicks}",
            *(with_interval(p.auc, p.auc_interval) for p in points_at),
        ]
        for points_at in zip(*(what_if.curve for _, what_if in curves), strict=True)
    ]
    cold = (run.at(what_if.step).cold for run, what_if in curves)
    real = ["Real cold users", *(with_interval(each.auc, each.auc_interval) for each in cold)]
    return Table(
        "What if heavy users had only their latest clicks? AUC at the checkpoint best on validation",
        ["Users and clicks", *(run.label for run, _ in curves)],
        [*rows, real] if rows else [],
    )


def history_table(evaluation: Evaluation) -> Table:
    by_run = [run.selected.by_history for run in evaluation.runs]
    return Table(
        "AUC by history length, at the selected checkpoint",
        ["Past clicks", "Impressions", *(run.label for run in evaluation.runs)],
        [
            [
                buckets[0].label,
                f"{buckets[0].impressions:,}",
                *(with_interval(bucket.auc, bucket.auc_interval) for bucket in buckets),
            ]
            for buckets in zip(*by_run, strict=True)
        ],
    )


def unfairness_table(evaluation: Evaluation) -> Table:
    return Table(
        "Unfairness and the gap, with 95% intervals",
        ["Run", "The paper's unfairness", "Held-out unfairness", "Heavy less cold"],
        [
            [
                run.label,
                with_interval(run.unfairness, run.unfairness_interval),
                with_interval(run.held_out.unfairness, run.held_out.interval)
                if run.held_out
                else "-",
                with_interval(run.gap.difference, run.gap.interval),
            ]
            for run in evaluation.runs
        ],
    )


def comparison_table(evaluation: Evaluation) -> Table:
    return Table(
        f"Difference in AUC from {evaluation.runs[0].label}, on the same impressions",
        ["Run", "Overall", "Heavy", "Cold"],
        [
            [
                run.label,
                *(with_interval(d.difference, d.interval, True) for d in each.buckets.values()),
            ]
            for run, each in zip(evaluation.runs[1:], evaluation.comparisons, strict=True)
        ],
    )


def settings_table(evaluation: Evaluation) -> Table:
    runs = evaluation.runs
    names = {
        name: None for run in runs for name, value in run.settings.items() if value is not None
    }
    rows = [[name, *(str(run.settings.get(name)) for run in runs)] for name in names]
    return Table("Settings", ["Setting", *(run.name for run in runs)], rows)
