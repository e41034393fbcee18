"""An evaluation's tables as text, with metrics in points (×100)."""

from collections.abc import Iterator, Sequence

from bigfair.core.console import duration, points
from bigfair.core.metrics import METRICS
from bigfair.evaluate.results import (
    BucketResult,
    Evaluation,
    Interval,
    ListShape,
    RunEvaluation,
    SegmentValue,
    Spread,
)
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS
from bigfair.report.tables import Table

POPULARITY_ALONE = "Popularity alone"

_FEW_VALUES = 4


def with_interval(value: float | None, interval: Interval | None, signed: bool = False) -> str:
    if value is None or interval is None:
        return "-"
    sign = "+" if signed else ""
    shown, low, high = (f"{100 * number:{sign}z.2f}" for number in (value, *interval))
    return f"{shown} [{low}, {high}]"


def audience_of(evaluation: Evaluation) -> str:
    selected = evaluation.candidate.selected
    overall = selected.overall
    text = (
        f"{overall.impressions - overall.logged_out_impressions:,} impressions of {overall.users:,} "
        f"readers, {selected.cold.users:,} of them cold, with at most "
        f"{evaluation.cold_threshold} past clicks."
    )
    if logged_out := overall.logged_out_impressions:
        text += (
            f" Another {logged_out:,} are of logged-out visitors, who are not counted as readers."
        )
    if skipped := selected.skipped_impressions:
        text += f" Impressions skipped for having no click or no non-click: {skipped:,}."
    return text


def listed_values(values: Sequence[SegmentValue]) -> list[SegmentValue]:
    """The worst come first, and those too small to judge last. Of many, the worst and the largest."""

    def standing(value: SegmentValue) -> tuple[bool, float, bool, float]:
        change = value.against_baseline
        loss = change.difference if change and change.outcome == "worse" else None
        is_small = value.readers < FEWEST_USERS or bool(value.pooled_values)
        return is_small, loss or 0, value.against_rest.outcome != "worse", value.auc or 0

    ordered = sorted(values, key=standing)
    if len(values) <= 3 * _FEW_VALUES:
        return ordered
    lowest = sorted(ordered, key=lambda value: (standing(value)[0], *standing(value)[2:]))
    largest = sorted(values, key=lambda value: -value.impressions)
    kept = {each.value for few in (ordered, lowest, largest) for each in few[:_FEW_VALUES]}
    return [value for value in ordered if value.value in kept]


def segment_tables(evaluation: Evaluation) -> Iterator[Table]:
    """Of the run that is judged."""
    header = ["Impressions", "Readers", "Cold", "AUC", "Against the rest", "Like for like"]
    if evaluation.comparisons:
        header.append(f"{evaluation.metric_name} against {evaluation.runs[0].name}")
    for name, values in evaluation.candidate.segments.items():
        title, listed = f"{evaluation.candidate.name} by {name}", listed_values(values)
        if len(listed) < len(values):
            title += f": the worst and the largest of {len(values):,} values"
        yield Table(title, [name, *header], list(map(_value_row, listed)))


def _value_row(value: SegmentValue) -> list[str]:
    differences = [value.against_rest, value.like_for_like, value.against_baseline]
    return [
        value.label,
        f"{value.impressions:,}",
        f"{value.users:,}",
        "-" if value.cold_share is None else f"{value.cold_share:.0%}",
        with_interval(value.auc, value.auc_interval),
        *(
            with_interval(each.difference, each.interval, signed=True)
            for each in differences
            if each
        ),
    ]


def variety_table(evaluation: Evaluation) -> Table:
    spreads = {
        f"{run.name}, {bucket}": spread
        for bucket in evaluation.candidate.selected.buckets
        for run in reversed(evaluation.runs)
        if run.variety and (spread := run.variety.buckets[bucket])
    }
    has_ages = any(spread.median_age_hours is not None for spread in spreads.values())

    def figures(spread: Spread) -> list[str]:
        hours = spread.median_age_hours
        age = "-" if hours is None else duration(3_600 * hours)
        return [f"{spread.concentration:.1%}", f"{spread.coverage:.1%}", *[age] * has_ages]

    return Table(
        "What gets into the top three",
        ["Model and readers", "Crowding", "Coverage", *["Median age"] * has_ages],
        [[label, *figures(spread)] for label, spread in spreads.items()],
    )


def paper_table(evaluation: Evaluation) -> Table:
    """The paper's Table 2."""

    def aucs(run: RunEvaluation, step: int | None) -> list[str]:
        if step is None:
            return ["-"] * 4
        return [f"{step:,}", *(points(bucket.auc) for bucket in run.at(step).buckets.values())]

    buckets = ["Overall", "Heavy", "Cold"]
    return Table(
        "AUC at the checkpoints best for all readers and best for cold readers",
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
            if len(run.checkpoints) > 1
        ],
    )


def selected_table(evaluation: Evaluation) -> Table:
    def shown(bucket: BucketResult, metric: str) -> str:
        value, interval = getattr(bucket, metric), getattr(bucket, f"{metric}_interval")
        return with_interval(value, interval) if metric == "auc" else points(value)

    entries = [
        (run.label, f"{run.selected_step:,}", run.selected.buckets) for run in evaluation.runs
    ]
    if evaluation.popularity_alone:
        entries.append((POPULARITY_ALONE, "-", evaluation.popularity_alone))
    rows = [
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
    ]
    for run in evaluation.runs:
        if apart := run.logged_out:
            auc = with_interval(apart.auc, apart.auc_interval)
            step, impressions = f"{run.selected_step:,}", f"{apart.impressions:,}"
            rows.append([run.label, step, "logged out", impressions, "-", auc, "-", "-", "-"])
    return Table(
        "The selected checkpoint, with 95% intervals over readers",
        ["Run", "Step", "Bucket", "Impressions", "Readers", "AUC", "MRR", "nDCG@5", "nDCG@10"],
        rows,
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
    real = ["Real cold readers", *(with_interval(each.auc, each.auc_interval) for each in cold)]
    return Table(
        "What if heavy readers had only their latest clicks? AUC at the checkpoint best on validation",
        ["Readers and clicks", *(run.label for run, _ in curves)],
        [*rows, real] if rows else [],
    )


def front_page_table(evaluation: Evaluation) -> Table:
    """It has no rows unless the front page was asked for."""
    return Table(
        "The front page: how often ten stories from the whole catalogue held the clicked one",
        ["Model and readers", "Gain", "Hit rate", "Most read", "Clicks"],
        [
            [
                f"{run.name}, {bucket}",
                with_interval(hits.gain, hits.interval, signed=True),
                *(
                    "-" if rate is None else f"{rate:.1%}"
                    for rate in (hits.hit_rate, hits.most_read)
                ),
                f"{hits.clicks:,}",
            ]
            for run in reversed(evaluation.runs)
            if run.front_page
            for bucket, hits in run.front_page.buckets.items()
        ],
    )


def front_page_shape_of(evaluation: Evaluation) -> str:
    if not (page := evaluation.candidate.front_page):
        return ""

    def shape(lists: ListShape) -> str:
        hours, share = lists.median_age_hours, lists.concentration or 0
        age = "not known" if hours is None else duration(3_600 * hours)
        return f"the median age is {age}, and ten articles take {share:.0%} of the places"

    text = (
        f"On {evaluation.candidate.name}'s front pages {shape(page)}. For most read, which goes by "
        f"the last hour's clicks, {shape(page.most_read_lists)}."
    )
    if page.in_pool is not None:
        text += f" The pool that it chooses from held {page.in_pool:.0%} of the clicks."
    return text


def signals_table(evaluation: Evaluation) -> Table:
    """It has no rows unless the run that is judged has a ranker."""
    return Table(
        f"What each group of signals adds to {evaluation.candidate.name}'s AUC, given all the others",
        ["Group", "Overall", "Heavy", "Cold"],
        [
            [
                group.capitalize(),
                *(with_interval(d.difference, d.interval, True) for d in gains.values()),
            ]
            for group, gains in evaluation.candidate.signals.items()
        ],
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
    """It has no rows unless some run has checkpoints to choose among."""
    return Table(
        "Unfairness, with 95% intervals",
        ["Model", "Held-out unfairness", "The paper's unfairness"],
        [
            [
                run.label,
                with_interval(run.held_out.unfairness, run.held_out.interval)
                if run.held_out
                else "-",
                with_interval(run.unfairness, run.unfairness_interval),
            ]
            for run in evaluation.runs
            if len(run.checkpoints) > 1
        ],
    )
