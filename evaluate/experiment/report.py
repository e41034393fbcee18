"""An experiment as tables, in a terminal, and as a page with its files."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from bigfair.core.console import print_table, say
from bigfair.evaluate.experiment import wording
from bigfair.evaluate.experiment.results import (
    ArmResult,
    ExperimentFindings,
    GroupLift,
    Lift,
    SegmentLift,
)
from bigfair.evaluate.report.page_tables import JudgedCell
from bigfair.evaluate.report.sheets import as_csv
from bigfair.inputs.files import NamedFile
from bigfair.report.page import PAGE, publish_page, report_folder
from bigfair.report.tables import Table
from bigfair.store.location import Location, Place

GROUPS = {"overall": "All readers", "cold": "Cold readers", "heavy": "Heavy readers"}

_FILES = ("metrics.json", "arms.csv", "segments.csv", "lifts.svg")
_MOST_ROWS = 12  # of a segment, besides its harmed values
_WIDTH = 100


def sentences_of(experiment: ExperimentFindings) -> list[str]:
    return [
        experiment.answer,
        *experiment.problems,
        *experiment.leading.warnings,
        f"Next: {experiment.next_step}",
        *filter(None, [experiment.command]),
        audience_of(experiment),
        *experiment.notes,
    ]


def audience_of(experiment: ExperimentFindings) -> str:
    sizes = [experiment.control_arm, *experiment.arms]
    days = dict.fromkeys(map(str, (experiment.first_day, experiment.last_day)))
    return (
        f"{sum(size.users for size in sizes):,} readers and "
        f"{sum(size.impressions for size in sizes):,} impressions in {len(sizes)} arms, "
        f"{' to '.join(days)}."
    )


def print_experiment(experiment: ExperimentFindings) -> None:
    for sentence in sentences_of(experiment):
        lines = textwrap.fill(sentence, _WIDTH, break_long_words=False, break_on_hyphens=False)
        say(f"  {sentence}\n" if sentence == experiment.command else f"{lines}\n")
    for table in tables_of(experiment):
        if table.rows:
            print_table(table.title, table.header, table.rows)


def tables_of(experiment: ExperimentFindings) -> list[Table]:
    return [
        *lift_tables(experiment),
        *segment_tables(experiment),
        arms_table(experiment),
        rows_table(experiment),
    ]


def lift_tables(experiment: ExperimentFindings) -> list[Table]:
    """Of the arm that the decision is about."""
    arm, control = experiment.leading, experiment.control
    groups = {GROUPS[name]: group for name, group in arm.groups.items()}
    per_reader = [
        [label, *_change(g.per_user), _rate(g.clicks_per_user), _rate(g.control_clicks_per_user)]
        for label, g in groups.items()
    ]
    per_reader.append(["All, after their first day", *_change(arm.later), "", ""])
    return [
        _per_impression("Clicks per impression", "Group", arm, control, groups),
        Table("Clicks per reader", ["Group", "Lift", "Outcome", arm.arm, control], per_reader),
    ]


def segment_tables(experiment: ExperimentFindings) -> list[Table]:
    arm, tables = experiment.leading, []
    for name, values in arm.segments.items():
        shown = _most_telling(values)
        title = f"Clicks per impression, by {name} at entry"
        if len(shown) < len(values):
            title += f": the harmed and the largest of {len(values):,} values"
        groups: dict[str, GroupLift] = {value.value: value for value in shown}
        tables.append(_per_impression(title, name, arm, experiment.control, groups))
    return tables


def _most_telling(values: Sequence[SegmentLift]) -> list[SegmentLift]:
    harmed = [value for value in values if value.outcome == "worse"]
    return harmed + [value for value in values if value.outcome != "worse"][:_MOST_ROWS]


def _per_impression(
    title: str, label: str, arm: ArmResult, control: str, groups: dict[str, GroupLift]
) -> Table:
    rows = [
        [
            name,
            *_change(group),
            _rate(group.clicks_per_impression),
            _rate(group.control_clicks_per_impression),
            f"{group.users + group.control_users:,}",
        ]
        for name, group in groups.items()
    ]
    return Table(title, [label, "Lift", "Outcome", arm.arm, control, "Readers"], rows)


def arms_table(experiment: ExperimentFindings) -> Table:
    sizes = [experiment.control_arm, *experiment.arms]
    header = ["Arm", "Readers", "Share", "Expected", "Impressions", "Clicks"]
    rows = [
        [
            s.arm,
            f"{s.users:,}",
            f"{s.share:.1%}",
            f"{s.planned_share:.1%}",
            f"{s.impressions:,}",
            f"{s.clicks:,}",
        ]
        for s in sizes
    ]
    if len(experiment.arms) > 1:
        header[1:1] = ["Decision", "Lift", "Cold lift"]
        rows[0][1:1] = ["control", "-", "-"]
        for row, arm in zip(rows[1:], experiment.arms, strict=True):
            row[1:1] = [arm.decision, _change(arm.overall)[0], _change(arm.cold)[0]]
    return Table("Arms", header, rows)


def rows_table(experiment: ExperimentFindings) -> Table:
    counts = {f"rows rejected for {reason}": n for reason, n in experiment.rejected.items()}
    rows = [[what, f"{count:,}"] for what, count in (counts | experiment.noted).items()]
    return Table(f"Among the log's {experiment.rows:,} rows", ["What", "Count"], rows)


def _change(change: Lift) -> list[str]:
    if change.lift is None or change.interval is None:
        return ["-", "too few"]
    low, high = map(wording.signed, change.interval)
    outcome = "cannot tell" if change.outcome == "unknown" else change.outcome
    cell = JudgedCell(f"{wording.signed(change.lift)} [{low}, {high}]")
    cell.outcome = change.outcome
    return [cell, outcome]


def _rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:,.{3 if rate >= 0.01 or not rate else 5}f}"


def folder_for_experiment(out: Place, inputs: Sequence[NamedFile]) -> Location:
    """Refuses, before any work, a folder where these files would not be safe to write."""
    folder = Location.of(out)
    report_folder(folder).refuse_taken([PAGE, *_FILES], [file.location for file in inputs])
    return folder


def write_report(experiment: ExperimentFindings, folder: Location) -> Location:
    from bigfair.evaluate.report.page import render_page

    files = {"metrics.json": experiment.model_dump_json(indent=1)}
    arms = experiment.arms
    files["arms.csv"] = as_csv(
        [{"arm": a.arm, "group": name, **_flat(g)} for a in arms for name, g in a.groups.items()]
    )
    if rows := list(_segment_rows(arms)):
        files["segments.csv"] = as_csv(rows)
    if chart := _chart(experiment):
        files["lifts.svg"] = chart
    text = render_page(
        "bigfair.evaluate.experiment",
        "experiment.html.jinja",
        experiment=experiment,
        arm=experiment.leading,
        groups=GROUPS,
        wording=wording,
        audience=audience_of(experiment),
        lift_tables=lift_tables(experiment),
        segment_tables=segment_tables(experiment),
        arms_table=arms_table(experiment),
        rows_table=rows_table(experiment),
        chart=chart,
        files=files,
    )
    return publish_page(folder, text, files)


def _segment_rows(arms: Sequence[ArmResult]) -> Iterator[dict[str, Any]]:
    for arm in arms:
        for name, values in arm.segments.items():
            for value in values:
                yield {"arm": arm.arm, "segment": name, "value": value.value, **_flat(value)}


def _flat(group: GroupLift) -> dict[str, Any]:
    row = group.model_dump()
    per_user = row.pop("per_user")
    return row | {f"per_user_{name}": figure for name, figure in per_user.items()}


def _chart(experiment: ExperimentFindings) -> str | None:
    from bigfair.evaluate.report.charts import Point, Series, dot_chart

    arm = experiment.leading
    points = [
        Point(row, group.lift, group.interval)
        for row, group in enumerate(arm.groups.values())
        if group.lift is not None and group.interval
    ]
    if not points:
        return None
    series = [Series(f"{arm.arm} against {experiment.control}", points)]
    return dot_chart(
        "Cold against heavy",
        "Change in clicks per impression (%)",
        series,
        [*GROUPS.values()],
        zero=True,
    )
