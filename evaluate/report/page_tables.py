"""The page's own tables. Each has a few columns, with the most useful first, to fit a phone."""

from bigfair.evaluate.decision.verdicts import READERS, changes_of
from bigfair.evaluate.report.tables import POPULARITY_ALONE, listed_values, with_interval
from bigfair.evaluate.results import (
    BucketResult,
    Evaluation,
    JudgedDifference,
    SegmentValue,
)
from bigfair.report.tables import Table

_NO_FIGURE = "-"


class JudgedCell(str):
    """A difference as text, which the page colours by its outcome."""

    outcome: str

    @classmethod
    def of(cls, change: JudgedDifference) -> "JudgedCell":
        cell = cls(with_interval(change.difference, change.interval, signed=True))
        cell.outcome = change.outcome
        return cell


def answer_table(evaluation: Evaluation) -> Table:
    """The run that is judged, beside the baseline."""
    run, baseline, changes = evaluation.candidate, evaluation.runs[0], changes_of(evaluation)
    metric = evaluation.metric

    def figure(bucket: BucketResult) -> str:
        return with_interval(getattr(bucket, metric), getattr(bucket, f"{metric}_interval"))

    rows = []
    for name, bucket in run.selected.buckets.items():
        cells = [figure(bucket)]
        if changes:
            cells = [JudgedCell.of(changes[name]), *cells, figure(baseline.selected.buckets[name])]
        rows.append([f"{READERS[name].capitalize()}\n{bucket.users:,} tested", *cells])
    if apart := run.logged_out:
        cells = [
            _auc(each) if each and metric == "auc" else _NO_FIGURE
            for each in (apart, baseline.logged_out)
        ]
        cells = (
            [JudgedCell.of(apart.against_baseline), *cells] if apart.against_baseline else cells[:1]
        )
        rows.append([f"Logged out\n{apart.impressions:,} impressions", *cells])
    columns = ["Difference", "This model", "Baseline"] if changes else ["This model"]
    return Table(evaluation.metric_name, [evaluation.metric_name, *columns], rows)


def runs_table(evaluation: Evaluation) -> Table:
    entries = [(run.label, run.selected.buckets) for run in reversed(evaluation.runs)]
    if evaluation.popularity_alone:
        entries.append((POPULARITY_ALONE, evaluation.popularity_alone))
    rows = [[label, *map(_auc, buckets.values())] for label, buckets in entries]
    return Table("Side by side", ["AUC", "All readers", "Heavy", "Cold"], rows)


def segment_table(evaluation: Evaluation, name: str) -> Table:
    def row(value: SegmentValue) -> list[str]:
        readers = [f"{value.users:,} readers, {value.cold_share:.0%} cold"] if value.users else []
        if value.logged_out_impressions:
            readers.append(f"{value.logged_out_impressions:,} logged out")
        return [
            f"{' '.join(value.label.splitlines())}\n{', '.join(readers)}",
            *([JudgedCell.of(value.against_baseline)] if value.against_baseline else []),
            _auc(value),
            JudgedCell.of(value.against_rest),
            JudgedCell.of(value.like_for_like),
        ]

    metric = "" if evaluation.metric == "auc" else f" ({evaluation.metric_name})"
    against = [f"Against baseline{metric}"] if evaluation.comparisons else []
    values = listed_values(evaluation.candidate.segments[name])
    header = [name, *against, "AUC", "Against the rest", "Like for like"]
    return Table(name, header, list(map(row, values)))


def _auc(readers: BucketResult | SegmentValue) -> str:
    return with_interval(readers.auc, readers.auc_interval)
