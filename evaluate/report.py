"""An evaluation as its answer, its tables, its charts and its page."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bigfair.core.console import duration
from bigfair.evaluate.bootstrap import DRAWS, FEWEST_USERS
from bigfair.evaluate.findings import READERS, gravest_first
from bigfair.evaluate.gates import summary_of_checks
from bigfair.evaluate.kernel import GROUPS
from bigfair.evaluate.results import (
    Comparison,
    Evaluation,
    JudgedDifference,
    RunEvaluation,
    SegmentValue,
    Spread,
)
from bigfair.report.charts import Point, Series, line_chart, row_chart
from bigfair.report.findings import Answer, Finding, Result, counted, period
from bigfair.report.page import write_report
from bigfair.report.tables import Entry, Record, Table, in_points
from bigfair.store.location import Location
from bigfair.store.run import WHAT_IF_CLICKS

FILES = [
    *(f"{name}.csv" for name in ("unfairness", "checkpoints", "history", "what-if")),
    *(f"{name}.csv" for name in ("popularity", "comparisons", "segments", "variety")),
    *(f"{name}.svg" for name in ("cold", "heavy", "runs", "history", "differences", "what-if")),
]

_BUCKETS = ["All readers", "Heavy", "Cold"]
_FEW_VALUES = 4


class EvaluationResult(Result[Evaluation]):
    @property
    def evaluation(self) -> Evaluation:
        return self.figures


def result_of(evaluation: Evaluation, folder: Location | None = None) -> EvaluationResult:
    """Of an evaluation that is decided. With a folder, it writes the report."""
    run = evaluation.candidate
    tables = {
        "main": _main_table(evaluation),
        **{f"by {name}": _segment_table(evaluation, name) for name in run.segments},
        "variety": _variety_table(evaluation),
        "front page": _front_page_table(evaluation),
        "unfairness": _unfairness_table(evaluation),
        "signals": _signals_table(run),
    }
    # The reason and the main table tell each change, and what was never measured is no news.
    findings = [
        each
        for each in gravest_first(evaluation)
        if each.is_warning or not each.topic.endswith(" change")
        if each.topic != "unfairness" or len(run.checkpoints) > 1
    ]
    answer = Answer(
        decision=evaluation.decision,
        headline=_headline(evaluation, findings),
        reason=("" if evaluation.decision else "No decision: ") + evaluation.reason,
        findings=findings,
        next_steps=evaluation.next_steps,
        tables=tables,
        data=_data_of(evaluation),
        caveats=evaluation.caveats,
        notes=evaluation.notes,
    )
    if not folder:
        return EvaluationResult(evaluation, answer, None)
    sheets, charts = _sheets(evaluation), _charts(evaluation)
    values = {"checks": summary_of_checks(evaluation.gates), "groups": GROUPS, "draws": DRAWS}
    page = write_report(folder, "evaluate", answer, evaluation, sheets, charts, values=values)
    return EvaluationResult(evaluation, answer, page)


def _headline(evaluation: Evaluation, findings: Sequence[Finding]) -> str:
    """The decision, and the worst finding that no gate has stopped. Good news comes only without one."""
    name, worst = evaluation.candidate.name, findings[0]
    if evaluation.decision == "hold":
        return f"Hold {name}"
    if evaluation.decision == "ship":
        return f"Ship {name}, but it {worst.claim}" if worst.is_warning else f"Ship {name}"
    if worst.is_warning:
        return f"{name} {worst.claim}"
    if not (changes := evaluation.changes):
        if claim := next(finding.claim for finding in findings if finding.topic == "gap"):
            return f"{name} {claim}"
        return f"Too few readers to tell whether {name} is fair to cold ones"
    outcomes, baseline = {each.outcome for each in changes.values()}, evaluation.runs[0].name
    if {"better", "worse"} <= outcomes:
        return f"{name} is better for some readers, and worse for others"
    for outcome in {"better", "worse"} & outcomes:
        some = "" if changes["overall"].outcome == outcome else " for some readers"
        return f"{name} ranks {outcome} than {baseline}{some}"
    return f"No clear difference between {name} and {baseline}"


def _data_of(evaluation: Evaluation) -> str:
    selected, split = evaluation.candidate.selected, evaluation.split
    days = period(evaluation.first_day, evaluation.last_day)
    place = ", ".join(filter(None, [evaluation.data, split and f"{split} split", days]))
    logged_out = selected.overall.logged_out_impressions
    text = (
        f"Tested on {place}: {selected.overall.impressions - logged_out:,} impressions of "
        f"{selected.overall.users:,} readers, {selected.cold.users:,} of them cold."
    )
    if logged_out:
        text += f" Another {logged_out:,} are of logged-out visitors, who count as no readers."
    if skipped := selected.skipped_impressions:
        text += f" Impressions skipped for having no click or no non-click: {skipped:,}."
    return text


def _change(change: JudgedDifference | None) -> str:
    return in_points(change.difference, change.interval, change.outcome) if change else "-"


def _share(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _age(hours: float | None) -> str:
    return "-" if hours is None else duration(3_600 * hours)


def _main_table(evaluation: Evaluation) -> Table:
    """Each model at its selected checkpoint, with the one that is judged first."""
    metric, judged, rows = evaluation.metric, evaluation.candidate, []
    for run in reversed(evaluation.runs):
        apart = run.logged_out if metric == "auc" else None
        figures = (in_points(*each.of(metric)) for each in run.selected.buckets.values())
        logged_out_auc = in_points(apart.auc, apart.auc_interval) if apart else "-"
        rows.append([run.label, *figures, logged_out_auc])
    if changes := list(evaluation.changes.values()):
        logged_out = judged.logged_out.against_baseline if judged.logged_out else None
        label = "Difference" if len(rows) == 2 else "First less last"
        rows.append([label, *map(_change, [*changes, logged_out])])
    if alone := evaluation.popularity_alone:
        rows.append(["Popularity alone", *(in_points(*b.of(metric)) for b in alone.values()), "-"])
    rows.append(["Readers", *(f"{each.users:,}" for each in judged.selected.buckets.values()), "-"])
    header = ["Model", *_BUCKETS, *(["Logged out"] if judged.logged_out else [])]
    title = f"{evaluation.metric_name} in points, with 95% intervals"
    return Table(title, header, [row[: len(header)] for row in rows])


def _segment_table(evaluation: Evaluation, name: str) -> Table:
    """The worst come first. Of many values it has the worst and the largest."""

    def clear_loss(value: SegmentValue) -> float:
        change = value.against_baseline
        return change.loss if change and change.outcome == "worse" else 0

    every, title, rows = evaluation.candidate.segments[name], f"By {name}", []
    lowest = sorted(every, key=lambda v: (v.against_rest.outcome != "worse", v.auc or 0))
    values = sorted(lowest, key=clear_loss, reverse=True)
    if len(values) > 3 * _FEW_VALUES:
        title += f": the worst and the largest of {len(values):,} values"
        largest = sorted(values, key=lambda value: -value.impressions)
        kept = [value for order in (values, lowest, largest) for value in order[:_FEW_VALUES]]
        values = [value for value in values if value in kept]
    for value in values:
        sizes = [f"{counted(value.users, 'reader')}, {value.cold_share or 0:.0%} cold"]
        sizes.append(f"{value.logged_out_impressions:,} logged out")
        size = ", ".join(itertools.compress(sizes, [value.users, value.logged_out_impressions]))
        change = [_change(value.against_baseline)] if evaluation.baseline else []
        gaps = map(_change, (value.against_rest, value.like_for_like))
        auc = in_points(value.auc, value.auc_interval)
        rows.append([Entry(value.label, size), *change, auc, *gaps])
    metric = "" if evaluation.metric == "auc" else f" ({evaluation.metric_name})"
    against = [f"Against baseline{metric}"] if evaluation.baseline else []
    return Table(title, [name, *against, "AUC", "Against the rest", "Like for like"], rows)


def _variety_table(evaluation: Evaluation) -> Table:
    rows = []
    for bucket, run in itertools.product(READERS, reversed(evaluation.runs)):
        if run.variety and (each := run.variety.buckets[bucket]):
            shares = map(_share, (each.concentration, each.coverage))
            rows.append([f"{run.name}, {bucket}", *shares, _age(each.median_age_hours)])
    header = ["Model and readers", "Crowding", "Coverage", "Median age"]
    return Table("What gets into the top three", header, rows)


def _front_page_table(evaluation: Evaluation) -> Table:
    rows: list[list[str]] = []
    for run in reversed(evaluation.runs):
        if not (page := run.front_page):
            continue
        apart = {"on article pages": page.on_article_pages} if page.on_article_pages else {}
        for bucket, hits in (page.buckets | apart).items():
            label = Entry(f"{run.name}, {bucket}", counted(hits.clicks, "click"))
            gain = in_points(hits.gain, hits.interval, outcome="")
            rows.append([label, gain, _share(hits.hit_rate), _share(hits.most_read)])
        lists = page, page.most_read_lists
        rows.append([f"{run.name}, crowding", "", *(_share(each.concentration) for each in lists)])
        rows.append([f"{run.name}, median age", "", *(_age(e.median_age_hours) for e in lists)])
    header = ["Model and readers", "Gain", "Its front page", "Most read"]
    return Table("How often the front page held the clicked story", header, rows)


def _unfairness_table(evaluation: Evaluation) -> Table:
    rows = []
    for run in (run for run in reversed(evaluation.runs) if len(run.checkpoints) > 1):
        held = run.held_out
        held_out = in_points(held.unfairness, held.interval) if held else "-"
        rows.append([run.label, held_out, in_points(run.unfairness, run.unfairness_interval)])
    return Table("Unfairness", ["Model", "Held-out unfairness", "The paper's unfairness"], rows)


def _signals_table(run: RunEvaluation) -> Table:
    rows = [[name.capitalize(), *map(_change, by.values())] for name, by in run.signals.items()]
    title = f"What each group of signals adds to {run.name}'s AUC, given all the others"
    return Table(title, ["Group", *_BUCKETS], rows)


def _sheets(evaluation: Evaluation) -> dict[str, list[Record]]:
    """The CSV files, with metrics as unrounded fractions."""
    sheets: dict[str, list[Record]] = defaultdict(list)
    for run in evaluation.runs:
        for name, record in _records(run):
            sheets[name].append({"run": run.name, **record})
    for name, bucket in (evaluation.popularity_alone or {}).items():
        sheets["popularity"].append({"bucket": name, **dict(bucket)})
    for each in evaluation.comparisons:
        for name, change in each.buckets.items():
            record = {"run": each.run, "baseline": each.baseline, "bucket": name}
            record |= change.model_dump(exclude={"outcome"})
            sheets["comparisons"].append(record | {"metric": evaluation.metric})
    return sheets | {"findings": [finding.record() for finding in evaluation.verdicts]}


def _records(run: RunEvaluation) -> Iterator[tuple[str, Record]]:
    """Each with the name of its file."""
    table_2 = {"drop_ratio": run.settings.get("drop_ratio")}
    for name, step in (("best_overall", run.best_overall_step), ("best_cold", run.best_cold_step)):
        table_2[f"{name}_step"] = step
        for whom in READERS:
            table_2[f"{name}_{whom}_auc"] = None if step is None else run.at(step).buckets[whom].auc
    table_2 |= {
        "unfairness": run.unfairness,
        "unfairness_interval": run.unfairness_interval,
        "held_out_unfairness": run.held_out and run.held_out.unfairness,
        "held_out_interval": run.held_out and run.held_out.interval,
        "selected_step": run.selected_step,
        "gap": run.gap.difference,
        "gap_interval": run.gap.interval,
    }
    yield "unfairness", table_2
    for checkpoint in run.checkpoints:
        for name, bucket in checkpoint.buckets.items():
            yield "checkpoints", {"step": checkpoint.step, "bucket": name, **dict(bucket)}
    for each in run.selected.by_history:
        yield "history", {"step": run.selected_step, "min": each.min, "max": each.max, **dict(each)}
    if run.what_if:
        for at in run.what_if.curve:
            loss = {"loss": at.loss.difference, "loss_interval": at.loss.interval}
            yield "what-if", {"step": run.what_if.step, **dict(at), **loss}
    for name, values in run.segments.items():
        for record in (value.model_dump() for value in values):
            for field in ("against_rest", "like_for_like", "against_baseline"):
                record[field] = record.pop(field) or dict.fromkeys(JudgedDifference.model_fields)
            yield "segments", {"segment": name, **record}
    for name, spread in (run.variety.buckets if run.variety else {}).items():
        if spread:
            yield "variety", {"bucket": name, **spread.model_dump(include={*Spread.model_fields})}


def _charts(evaluation: Evaluation) -> dict[str, str]:
    """By the names of their files."""
    judged, baseline = evaluation.candidate, evaluation.baseline
    pairs = zip(evaluation.runs, [None, *evaluation.comparisons], strict=True)
    series = [_series(run, comparison, run is baseline) for run, comparison in pairs]
    of = {name: [each[name] for each in series] for name in series[0]}
    sides = [
        f"{name} ({each.readers:,})" if each.readers >= FEWEST_USERS else f"{name} (too few)"
        for name, each in (("Cold", judged.selected.cold), ("Heavy", judged.selected.heavy))
    ]
    x_label = "AUC with its 95% interval. 50 is chance."
    charts = {"runs": row_chart("Cold against heavy readers", x_label, of["runs"], sides, 50)}
    lengths = [each.label for each in judged.selected.by_history]
    charts["history"] = line_chart("By history length", "Past clicks", of["history"], lengths)
    if any(each.points for each in of["cold"]):
        x_label = "Training step" if judged.settings else "Checkpoint"
        for name in ("cold", "heavy"):
            charts[name] = line_chart(READERS[name].capitalize(), x_label, of[name])
    if baseline:
        title, x_label = f"Against {baseline.name}", f"{evaluation.metric_name} (points)"
        charts["differences"] = row_chart(title, x_label, of["differences"], _BUCKETS, 0)
    if any(each.points for each in of["what-if"]):
        title, ticks = "Heavy readers with a short history", list(map(str, WHAT_IF_CLICKS))
        charts["what-if"] = line_chart(title, "Latest clicks kept", of["what-if"], ticks)
    return charts


def _series(
    run: RunEvaluation, comparison: Comparison | None, is_baseline: bool
) -> dict[str, Series]:
    """A run has one in every chart, also an empty one, and so the same colour in all."""
    sides, curve = (run.selected.cold, run.selected.heavy), run.what_if.curve if run.what_if else []
    # One checkpoint is no curve, and a baseline's file has no step to draw it at.
    checkpoints = run.checkpoints if len(run.checkpoints) > 1 else []
    changes = comparison.buckets.values() if comparison else []
    points: dict[str, list[Point]] = {
        # An interval of very few readers would mislead.
        "runs": [(x, *b.of("auc")) for x, b in enumerate(sides) if b.readers >= FEWEST_USERS],
        "history": [(x, *b.of("auc")) for x, b in enumerate(run.selected.by_history)],
        "cold": [(each.step, *each.cold.of("auc")) for each in checkpoints],
        "heavy": [(each.step, *each.heavy.of("auc")) for each in checkpoints],
        "differences": [(x, each.difference, each.interval) for x, each in enumerate(changes)],
        "what-if": [(x, at.auc, at.auc_interval) for x, at in enumerate(curve)],
    }
    for_cold = (run.held_out or run).best_cold_step
    label = f"{run.name} (baseline)" if is_baseline else run.name
    marks = {"the judged checkpoint": run.selected_step, "the one for cold readers": for_cold}
    return {
        name: Series(label, own, marks if name in READERS else {}, is_baseline)
        for name, own in points.items()
    }
